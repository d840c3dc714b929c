"""How much a model's figures usually vary, learned from its own past.

Requests are not independent draws: nights have their own mix, and one storm or one popular query moves a whole day.
So a figure's noise is its sampling variance times an inflation, which is learned here for any window and time of week.
On steady traffic the inflation is 1.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calmon.calibration.evidence import chi_squared_mean, sigmas_for
from calmon.calibration.scores import Array, ratio

DAY = 24
WEEK = 7 * DAY

# The hours that stand in for a day in a young series: enough to hold some labels, and the first day has several.
_SHORT_STEP = 3
# With fewer days than this, their spread says too little.
_FEWEST_DAYS = 4
# A window is compared with those 1, 2 and 3 steps before it. Near ones share any slow drift, which so stays a signal.
_LAGS = (1, 2, 3)
# A longer window than this share of the past has too few others to be compared with.
_LONGEST_SHARE = 1 / 6
# Steadiness is judged without one fault in every three weeks. A lasting one moves 2 steps in a row, and a spike 3.
_DAYS_PER_FAULT = 21
_FAULT_STEPS = 3
# Once all the steps have shown more than chance, those without the faults need less evidence.
_CALM_SIGMAS = 2.5
# A change is a lasting one when all the hours after it differ by this much from all before, in deviations of a step.
_LASTING_SIGMAS = 5
# Its hour is known to about this share of a step either way.
_CHANGE_SHARE = 1 / 3
# A handful of steps is the least that can show anything.
_FEWEST_STEPS = 3
# The evidence that steps, or times of day, differ by more than chance.
_SIGMAS = 3.0
# Neighbouring steps share a window, so each is worth this much of an independent one.
_WORTH_OF_A_STEP = 2 / 3
# The week is the period if like weekdays differ by under this share of what neighbouring days do.
_WEEKLY_SHARE = 0.5
# The pattern is known in advance, so it needs less room than noise does. At 4 sigmas this allows for twice its size.
_PATTERN_SHARE = 0.5
# Student's t with n degrees of freedom is about 1 + this / n times as wide as a normal, 3.5 sigmas out.
_STUDENT_WIDENING = 3.3


class Series(NamedTuple):
    """Hourly sums of some figures, oldest first. Over any hours, a figure is its sum divided by the size."""

    sums: Array
    """By hour and figure."""
    variances: Array
    """The sampling variance of each of the `sums`."""
    sizes: Array
    """The requests that each hour's sums stand for."""
    counts: Array
    """The requests or labels that they rest on."""
    eras: Array
    """Hours are compared only within one era, such as the turn of one calibrator. -1 leaves an hour out."""

    def until(self, hour: int) -> "Series":
        """The hours before this index."""
        return Series(*(column[: max(hour, 0)] for column in self))

    @property
    def days(self) -> float:
        """For how long there has been data."""
        busy = np.flatnonzero(self.sizes)
        return (busy[-1] - busy[0] + 1) / DAY if len(busy) else 0.0


def shares_series(counts: Array, eras: Array) -> Series:
    """The series of a histogram's shares, from its counts by hour and category."""
    sizes = counts.sum(1)
    shares = ratio(counts.sum(0), sizes.sum(), 0)
    return Series(counts, np.outer(sizes, shares * (1 - shares)), sizes, sizes, eras)


class _Windows(NamedTuple):
    """The figures of every run of some hours, by the hour in which it ends."""

    values: Array
    variances: Array
    sizes: Array
    eras: Array


class _Steps(NamedTuple):
    """Squared differences between pairs of windows, and what sampling alone would give, both weighted by size."""

    seen: Array
    expected: Array

    @property
    def inflation(self) -> Array:
        """For each figure, how many times larger the differences are than sampling explains."""
        return ratio(self.seen.sum(0), self.expected.sum(0), 1)

    @property
    def typical(self) -> float:
        """The mean inflation of the figures that have data."""
        has_data = self.expected.any(0)
        return float(self.inflation[has_data].mean()) if has_data.any() else 1.0

    @property
    def tail_inflation(self) -> Array:
        """The same, or that of the large differences where they are rare and far out.

        The fourth moment over three times the second is the variance of a normal, and more for heavier tails.
        """
        squares = ratio(self.seen, self.expected.mean(0), 0)
        return np.maximum(self.inflation, ratio((squares**2).sum(0), 3 * squares.sum(0), 0))

    def without_worst_run(self, length: int) -> "_Steps":
        """These steps but for the run of `length` that holds the most."""
        sizes = ratio(self.seen, self.expected.mean(0), 0).sum(1)
        first = int(np.convolve(sizes, np.ones(length), "valid").argmax())
        return _Steps(*(np.delete(column, slice(first, first + length), 0) for column in self))


class Variation:
    """The usual variation of a series' figures. `start` is the hour, since the epoch, of its first row.

    The last `recent_hours` are left out, as they may hold the change that is being judged. A young series has nothing
    to spare, and is judged on all its short steps, of which a change moves only one or two. A figure can take weeks to
    show that it varies, so its series is not `may_be_steady` once the traffic has shown that in another.
    """

    def __init__(self, series: Series, start: int, recent_hours: int, may_be_steady: bool = True) -> None:
        earlier = series.until(len(series.sizes) - recent_hours)
        is_young = earlier.days < _FEWEST_DAYS
        series = series if is_young else earlier
        self._series = series
        self._start = start
        self._may_be_steady = may_be_steady
        self._step = _SHORT_STEP if is_young else DAY
        self._learned: dict[tuple[int, bool], tuple[Array, float]] = {}
        self._patterns: dict[int, Array] = {}
        kept = series.eras >= 0
        self._running = [_running_total(column, kept) for column in series[:4]]
        self._eras = series.eras
        self._eras = self._eras_around_lasting_change()

    def inflation(self, hours: int, end: int, count: float, spikes: bool = True) -> Array:
        """For each figure, its variance over the `hours` before `end` as a multiple of its sampling variance.

        `count` is how many requests or labels that window has: the more, the less of its noise is sampling.
        `spikes` allows for rare, far ones, which a test that asks for two odd days in a row need not.
        """
        if self.is_steady:
            return np.ones(self._series.sums.shape[1])
        excess, usual_count = self._excess(hours, spikes)
        size = count / usual_count
        noise = np.sqrt(1 + excess * size)
        pattern = self._pattern(hours)[(end - 1 - self._start) % self._period] * size**0.5
        return (noise + _PATTERN_SHARE * pattern) ** 2

    def _eras_around_lasting_change(self) -> Array:
        """The eras, with a new one from where the figures changed for good, if they did. That is no variation."""
        sums, variances, sizes, _ = self._running
        splits = np.arange(self._step, len(self._eras) - self._step + 1)
        before = ratio(1.0, sizes[splits], 0)[:, None]
        after = ratio(1.0, sizes[-1] - sizes[splits], 0)[:, None]
        change = sums[splits] * before - (sums[-1] - sums[splits]) * after
        noise = variances[-1] / max(sizes[-1], 1) * (before + after)
        usual = np.maximum(self._steps(self._step, [self._step], stride=self._step).inflation, 1)
        squared_sigmas = ratio(change**2 * (before * after > 0), noise * usual, 0).max(1)
        if squared_sigmas.max(initial=0) < _LASTING_SIGMAS**2:
            return self._eras
        hours_after = np.arange(len(self._eras)) - splits[squared_sigmas.argmax()]
        eras = np.where(hours_after < 0, self._eras, self._eras + self._eras.max() + 1)
        return np.where((self._eras < 0) | (np.abs(hours_after) <= _CHANGE_SHARE * self._step), -1, eras)

    @cached_property
    def is_steady(self) -> bool:
        """Whether all hours are alike, as with independent draws."""
        return self._repeats_itself and not self._has_pattern

    @cached_property
    def _repeats_itself(self) -> bool:
        """Whether like times differ by no more than sampling explains, apart from a fault or two."""
        if not self._may_be_steady:
            return False
        lag = WEEK if self._period == WEEK else self._step
        steps = self._steps(self._step, [lag], stride=self._step)
        if len(steps.seen) < _FEWEST_STEPS:
            return True
        calm = steps
        # Among short steps, the start and the end of a spike are apart.
        for _ in range(math.ceil(self._series.days / _DAYS_PER_FAULT) if self._step == DAY else 2):
            calm = calm.without_worst_run(min(_FAULT_STEPS, (len(calm.seen) + 1) // 2))
        figures = int(steps.expected.any(0).sum())
        if _is_beyond_chance(calm.typical, len(calm.seen) * figures):
            return False
        # One figure may vary alone, and would be lost in the mean of many.
        varies = _is_beyond_chance(steps.inflation, len(steps.seen), sigmas_for(_SIGMAS, figures))
        return not np.any(varies & _is_beyond_chance(calm.inflation, len(calm.seen), sigmas_for(_CALM_SIGMAS, figures)))

    @cached_property
    def _period(self) -> int:
        """A week where weekdays differ from each other, and otherwise a day."""
        weekly = self._steps(DAY, [WEEK], stride=DAY)
        if len(weekly.seen) < _FEWEST_STEPS:
            return DAY
        daily = self._steps(DAY, [DAY * lag for lag in _LAGS], stride=DAY)
        return WEEK if max(weekly.typical, 1) < _WEEKLY_SHARE * daily.typical else DAY

    @cached_property
    def _has_pattern(self) -> bool:
        """Whether times of the day or week differ from each other in the same way each time."""
        if self._step != DAY:
            return False
        if self._period == WEEK:
            return True
        quarter_day = DAY // 4
        unlike = self._steps(quarter_day, [DAY // 2], stride=quarter_day)
        like = self._steps(quarter_day, [DAY], stride=quarter_day)
        tests = len(unlike.seen) * int(unlike.expected.any(0).sum())
        return bool(_is_beyond_chance(unlike.typical / max(like.typical, 1), tests))

    def _excess(self, hours: int, spikes: bool) -> tuple[Array, float]:
        """The variance beyond sampling, as a multiple of sampling's, and the count of a window for which that holds."""
        if (hours, spikes) not in self._learned:
            longest = max(int(self._series.days * _LONGEST_SHARE), 1) * DAY if self._step == DAY else self._step
            measured = min(hours, longest)
            # Spells only add to a longer window's inflation, so that of one step is the least that is believed.
            excess = np.maximum(self._measure(measured, spikes), self._measure(min(hours, self._step), spikes))
            # What moves some hours may move their whole day. Beyond that, windows are taken to average out.
            lasting = max(min(hours, DAY) / measured, 1)
            hourly_count = self._running[3][-1] / max(self._kept_hours, 1)
            self._learned[hours, spikes] = (excess * lasting, max(hourly_count * hours, 1))
        return self._learned[hours, spikes]

    @cached_property
    def _kept_hours(self) -> int:
        busy = np.flatnonzero(self._series.sizes)
        return int((self._series.eras[busy[0] : busy[-1] + 1] >= 0).sum()) if len(busy) else 0

    def _measure(self, hours: int, spikes: bool) -> Array:
        if self._repeats_itself:
            return np.zeros(self._series.sums.shape[1])
        apart = math.ceil(hours / self._step) * self._step
        lags = [WEEK] if self._period == WEEK else [apart * lag for lag in _LAGS]
        steps = self._steps(hours, lags, stride=min(hours, _SHORT_STEP))
        if not len(steps.seen):
            return np.zeros(self._series.sums.shape[1])
        freedom = max(len(steps.seen) * min(hours, _SHORT_STEP) / len(lags) / max(hours, self._step), 1)
        inflation = steps.tail_inflation if spikes else steps.inflation
        return np.maximum(inflation, 1) * (1 + _STUDENT_WIDENING / freedom) ** 2 - 1

    def _pattern(self, hours: int) -> Array:
        """By time of the period and figure: how far such a window usually is from the mean, in sampling deviations."""
        if hours not in self._patterns:
            pattern = np.zeros((self._period, self._series.sums.shape[1]))
            if self._has_pattern and hours % self._period:
                pattern = self._measure_pattern(hours)
            self._patterns[hours] = pattern
        return self._patterns[hours]

    def _measure_pattern(self, hours: int) -> Array:
        windows = self._windows(hours)
        sizes = windows.sizes * (windows.eras >= 0)
        departures = np.zeros_like(windows.values)
        for era in np.unique(windows.eras[sizes > 0]):
            inside = windows.eras == era
            mean = np.average(windows.values[inside], axis=0, weights=sizes[inside])
            departures[inside] = windows.values[inside] - mean
        usual = ratio(self._folded(departures * sizes[:, None]), self._folded(sizes[:, None]), 0)
        _, variances, all_sizes, _ = (running[-1] for running in self._running)
        usual_size = all_sizes / max(self._kept_hours, 1) * hours
        return ratio(np.abs(usual), np.sqrt(ratio(variances, all_sizes * usual_size, 0)), 0)

    def _folded(self, hourly: Array) -> Array:
        """Add up the rows that are at the same time of the period."""
        padded = np.pad(hourly, ((0, -len(hourly) % self._period), (0, 0)))
        return padded.reshape(-1, self._period, hourly.shape[1]).sum(0)

    def _windows(self, hours: int) -> _Windows:
        last = np.arange(len(self._series.sizes))
        first = np.maximum(last + 1 - hours, 0)
        sums, variances, sizes, _ = (running[last + 1] - running[first] for running in self._running)
        eras = self._eras
        busy_from = np.argmax(self._series.sizes > 0) if len(last) else 0
        is_whole = (last + 1 - hours >= busy_from) & (eras[first] == eras) & (sizes > 0)
        per_size = ratio(1.0, sizes, 0)[:, None]
        return _Windows(sums * per_size, variances * per_size**2, sizes, np.where(is_whole, eras, -1))

    def _steps(self, hours: int, lags: list[int], stride: int) -> _Steps:
        """Compare every `stride`th window of some hours with those that end `lags` hours before it."""
        windows = self._windows(hours)
        ends = np.arange(len(windows.sizes) - 1, -1, -stride)
        later = np.concatenate([ends[ends >= lag] for lag in lags])
        earlier = np.concatenate([ends[ends >= lag] - lag for lag in lags])
        alike = (windows.eras[later] >= 0) & (windows.eras[later] == windows.eras[earlier])
        later = later[alike]
        earlier = earlier[alike]
        weights = 1 / (1 / windows.sizes[later] + 1 / windows.sizes[earlier])[:, None]
        seen = (windows.values[later] - windows.values[earlier]) ** 2
        return _Steps(weights * seen, weights * (windows.variances[later] + windows.variances[earlier]))


def _running_total(column: Array, kept: Array) -> Array:
    """The sum of the kept rows before each row, and of all of them."""
    totals = np.zeros((len(column) + 1, *column.shape[1:]))
    np.cumsum((column.T * kept).T, axis=0, out=totals[1:])
    return totals


def _is_beyond_chance(inflation: Array | float, tests: int, sigmas: float = _SIGMAS) -> Array:
    """Whether a mean of this many squared steps, each in its own standard deviations, is surely over 1."""
    return np.asarray(inflation > chi_squared_mean(max(tests * _WORTH_OF_A_STEP, 1), sigmas))
