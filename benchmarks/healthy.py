"""A simulated model that never changes, under each condition of real traffic and labelling."""

from functools import cache

import numpy as np

from calmon.calibration.temperature import fit_temperature
from calmon.demo.simulator import Simulator
from tests.support import conditions, labelling
from tests.support.traffic import traffic_under

CONDITIONS = ("steady", *conditions.NAMES, *labelling.NAMES, "few-labels")
CONFIG = "retention_days = 90\n"
"""The slowest labels need it."""
SLIP_RATE = 0.016


class Imperfect(Simulator):
    """As in a real model, a few sure answers are wrong whatever the temperature.

    Its logits are scaled so that it is served at its best temperature all the same, or a swap would be right.
    """

    def draw(self, rng, size, drift=1.0):
        logits, truth = self.with_slips(rng, size, drift)
        return (logits * self.temperature / best_temperature(self)).round(3), truth

    def with_slips(self, rng, size, drift=1.0):
        logits, truth = super().draw(rng, size, drift)
        slips = rng.random(size) < SLIP_RATE
        truth[slips] = rng.integers(0, len(self.classes), slips.sum())
        return logits, truth


@cache
def best_temperature(simulator):
    return fit_temperature(*simulator.with_slips(np.random.default_rng(0), 300_000)).temperature


def healthy_traffic(condition, days, per_hour, label_rate, seed=0):
    """Each condition has a seed, and so a baseline, of its own."""
    traffic = traffic_under(condition, days, seed * len(CONDITIONS) + CONDITIONS.index(condition), per_hour, label_rate)
    return traffic.but(simulator=Imperfect(**vars(traffic.simulator)))
