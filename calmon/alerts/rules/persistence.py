"""Whether ECE has stayed above a level for a whole window, and whether it has come back down.

The window is four blocks, each of which must be over the level, so that one bad day is not "two days" wherever
midnight falls. The evidence is pooled over the four. Where labels are few, longer blocks are tried as well.
"""

from functools import cache

import numpy as np

from calmon.alerts.context import LOOKBACK_HOURS, Context
from calmon.alerts.rules.rule import Rule
from calmon.calibration.estimates import Estimate
from calmon.calibration.evidence import Gaps
from calmon.calibration.scores import Array, ratio

_STRETCHES = (1, 2, 4, 7)
_END_SIGMAS = 2.0
_RECOVERY_SIGMAS = 1.5
_MAX_BLIND = 0.25


@cache
def _windows(stretches: tuple[int, ...]) -> Array:
    """Weights over the base blocks. For each stretch: four blocks, their sum, and the sum of the newer two."""
    age, rows = np.arange(4 * stretches[-1])[::-1], []
    for stretch in stretches:
        rows += [age // stretch == block for block in (3, 2, 1, 0)] + [age < 4 * stretch, age < 2 * stretch]
    return np.array(rows, float)


def recovered(estimate: Estimate, level: Array | float, min_labels: int) -> Array:
    """Over ever longer windows on the first axis: one is surely under `level`, and no newer one is over it."""
    gaps, enough = estimate.gaps, estimate.labels >= min_labels
    over = (gaps.debiased >= level) & enough
    under = (gaps.debiased + _RECOVERY_SIGMAS * gaps.sd < level) & enough & (estimate.unlabelled_share <= _MAX_BLIND)
    return (under & ~np.logical_or.accumulate(over)).any(0)


class Persistence:
    """Arrays have the axes stretch and slice."""

    def __init__(self, context: Context, rule: Rule, fields: list[str]) -> None:
        block = max(round(rule.window_hours / 4), 1)
        stretches = tuple(stretch for stretch in _STRETCHES if 4 * stretch * block <= LOOKBACK_HOURS)
        self.hours = [4 * stretch * block for stretch in stretches]
        self.cube = context.periods(range(self.hours[-1], 0, -block), fields)
        cells = self.cube.cells.combined(_windows(stretches))
        self._seen, self._min_labels = context.seen, rule.min_labels
        every = Estimate(cells)
        self._blocks = [every.gaps[i::6] for i in range(4)]
        self._labelled = np.all([every.labels[i::6] >= rule.min_labels for i in range(4)], axis=0)
        self.pooled, self._newer = every[4::6], every[5::6]
        self._recent = every[np.array([5, *range(4, 6 * len(stretches), 6)])]

    def lasting(
        self, level: Array | float, sigmas: Array | float, baseline: Gaps | None, absolute: Array | bool
    ) -> Array:
        """`absolute` marks the slices where being over the level beyond doubt is enough, whatever the baseline."""
        gaps = self.pooled.gaps
        sure = absolute & (gaps.at_least(sigmas) > level)
        if baseline is not None:
            sure |= (gaps.excess_over(baseline) > sigmas) & (gaps.debiased > level + gaps.sd)
        throughout = np.all([block.along(gaps) > level for block in self._blocks], axis=0)
        # A change shorter than half the window misses one end of it, and there luck alone must not clear the level.
        usual = 0 if baseline is None else np.minimum(np.abs(baseline.net), np.divide(level, 2))
        ends = [
            ratio(block.along(gaps) - usual, block.sd, 0) > np.minimum(sigmas, _END_SIGMAS)
            for block in self._blocks[::3]
        ]
        return self._labelled & sure & throughout & ends[0] & ends[1]

    def begun(self, level: Array | float, sigmas: Array | float, baseline: Gaps | None) -> Array:
        """The newer half of the window looks as `lasting` would want all of it to."""
        gaps = self._newer.gaps
        sure = gaps.at_least(sigmas) > level if baseline is None else gaps.excess_over(baseline) > sigmas
        return ((self._newer.labels >= 2 * self._min_labels) & sure & (gaps.debiased > level)).any(0)

    def recovered(self, level: Array | float) -> Array:
        return recovered(self._recent, level, 2 * self._min_labels)

    @property
    def known(self) -> Array:
        return (self._labelled & self.pooled.known).any(0)

    def shown(self, lasting: Array, index: int) -> tuple[Estimate, int]:
        """The estimate that an alert on this slice should quote, and its hours."""
        stretch = int(np.argmax(lasting[:, index] if lasting[:, index].any() else self._labelled[:, index]))
        return self.pooled[stretch, index], self._seen(self.hours[stretch])
