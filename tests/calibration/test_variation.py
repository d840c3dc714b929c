"""What is learned from simulated series whose true variation is known."""

import numpy as np
import pytest

from calmon.calibration.series import Series, shares_series
from calmon.calibration.variation import Variation

PER_HOUR = 100
SEEDS = range(20)


def learned(rates, seed=0, eras=None):
    """From a histogram of four categories, the first of which has these hourly `rates`."""
    shares = np.column_stack([rates, *[(1 - rates) / 3] * 3])
    counts = np.random.default_rng(seed).multinomial(PER_HOUR, shares).astype(float)
    return Variation(shares_series(counts, np.zeros(len(rates), int) if eras is None else eras), 0, 48)


def inflation(variation, hours, end):
    return variation.inflation(hours, end, PER_HOUR * hours)[0]


def steady(days):
    return np.full(24 * days, 0.25)


@pytest.mark.parametrize("days", [1, 3, 7, 14, 42])
def test_independent_draws_have_sampling_noise_alone(days):
    assert sum(inflation(learned(steady(days), seed), 24, 24 * days) != 1 for seed in SEEDS) <= 1


@pytest.mark.parametrize(("first", "last"), [(200, 224), (210, 10_000), (400, 10_000)], ids=["spike", "old", "new"])
def test_one_fault_does_not_become_usual(first, last):
    rates = steady(21)
    rates[first:last] = 0.45
    assert sum(inflation(learned(rates, seed), 24, len(rates)) > 2 for seed in SEEDS) <= 1


def test_a_slow_drift_stays_far_beyond_what_is_usual():
    rates = np.linspace(0.25, 0.45, 42 * 24)
    usual_sd = (inflation(learned(rates), 24, len(rates)) * 0.25 / (24 * PER_HOUR)) ** 0.5
    assert usual_sd < 0.2 / 8


@pytest.mark.parametrize("spread", [0.02, 0.05])
def test_days_that_differ_are_allowed_for_without_going_blind(spread):
    truth = 1 + spread**2 / (0.25 * 0.75 / (24 * PER_HOUR))
    found = []
    for seed in SEEDS:
        rates = np.random.default_rng([seed, 1]).normal(0.25, spread, 42).repeat(24)
        found.append(inflation(learned(rates, seed), 24, len(rates)) / truth)
    assert min(found) > 0.4
    assert 0.7 < np.median(found) < 1.6


def test_a_lasting_change_is_left_out_of_days_that_differ():
    rates = np.random.default_rng(1).normal(0.25, 0.02, 42).repeat(24)
    changed = rates + 0.3 * (np.arange(len(rates)) > 30 * 24 + 7)
    assert inflation(learned(changed), 24, len(rates)) < 1.5 * inflation(learned(rates), 24, len(rates))


def test_hours_of_an_incident_are_left_out():
    rates = np.random.default_rng(1).normal(0.25, 0.02, 42).repeat(24)
    usual = inflation(learned(rates), 24, len(rates))
    rates[480:560] = 0.6
    eras = np.r_[np.zeros(480, int), np.full(80, -1), np.ones(len(rates) - 560, int)]
    assert (
        inflation(learned(rates, eras=eras), 24, len(rates)) < 1.5 * usual < inflation(learned(rates), 24, len(rates))
    )


def test_nights_are_allowed_their_own_mix_and_afternoons_are_not():
    hours = np.arange(21 * 24)
    variation = learned(np.where(hours % 24 < 3, 0.6, 0.25))
    assert inflation(variation, 3, len(hours) + 3) > 10 * inflation(variation, 3, len(hours) + 15)


def test_weekends_are_allowed_their_own_mix_and_weekdays_are_not():
    hours = np.arange(28 * 24)
    variation = learned(np.where(hours // 24 % 7 == 6, 0.45, 0.25))
    assert inflation(variation, 24, len(hours) + 7 * 24) > 5 * inflation(variation, 24, len(hours) + 3 * 24)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_series_gives_a_finite_inflation_of_at_least_one(seed):
    rng = np.random.default_rng(seed)
    hours = int(rng.integers(1, 1000))
    sizes = rng.poisson(rng.choice([0.05, 2, 500]), hours) * (rng.random(hours) < rng.random()) * 1.0
    sums = rng.normal(0, 1, (hours, 3)) * sizes[:, None] * [0, 1, 100]
    series = Series(
        sums, np.outer(sizes, [0, 1, 1]), sizes, sizes, rng.integers(-1, 3, hours // 50 + 1).repeat(50)[:hours]
    )
    variation = Variation(series, int(rng.integers(0, 10**6)), 48, may_be_steady=bool(seed % 2))
    for window in (1, 8, 24, 336):
        found = variation.inflation(window, 10**6, float(rng.integers(0, 1000)))
        assert np.isfinite(found).all()
        assert (found >= 1).all()
