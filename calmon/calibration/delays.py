"""How long labels take, and whether that depends on what they say.

Young requests have had time for quick labels only, so delays are right-truncated. They are estimated by reverse hazards
(Lynden-Bell): of the labels that came by the end of a bucket of delay, the share that came within it. That share is
the same whatever a cohort's error rate is, so a drift does not look like errors that come first.

Counts have one row for each cohort of requests and one column for each bucket. Ages and delays are in hours.
"""

import math
from typing import NamedTuple

import numpy as np

from calmon.calibration.scores import Array, ratio

# Each bucket is about 12% wider than the last, and the last begins at over a year.
_BUCKETS_PER_DOUBLING = 6
_DOUBLINGS = 14
EDGES = np.unique(np.r_[0, np.exp2(np.arange(_DOUBLINGS * _BUCKETS_PER_DOUBLING) / _BUCKETS_PER_DOUBLING).round()])
"""Where each bucket of delay begins. They are whole hours, as the edges of cohorts are."""
_ENDS = np.r_[EDGES[1:], np.inf]

# Two outcomes are as complete as each other if they are within a tenth, and that moves their shares by under a point.
_MOST_RELATIVE_GAP = 0.10
_MOST_SHARE_BIAS = 0.01
# The test is made at every age and on every pass, so it takes what the rules take.
_DEPENDENCE_SIGMAS = 4.0

# The oldest ages are the last fifth of those that can be seen.
_OLDEST_AGES_FROM = 0.8
# Labels are still arriving if those ages bring over a tenth of them, the same share that two outcomes may differ by.
_ARRIVING_SHARE = 0.10
# While all labels say the same, the other outcome may be yet to come, so they must have all but stopped.
_ONE_SIDED_ARRIVING_SHARE = 0.01
# Where labels are few, more ages count as oldest, until a tenth would be this many. Fewer could not be told from none.
_FEWEST_EXPECTED = 6
# The count must be over its limit by two Poisson deviations and a few labels, so that stragglers show nothing.
_ARRIVING_SIGMAS = 2.0
_STRAGGLERS = 3


class Cohorts(NamedTuple):
    """The least and the greatest age of each cohort's requests."""

    youngest: Array
    oldest: Array

    def later(self, hours: float) -> "Cohorts":
        """The same cohorts, some hours on."""
        return Cohorts(self.youngest + hours, self.oldest + hours)


def bucket_of(delays: Array) -> Array:
    """The bucket of each delay. A label that is dated before its request has none to speak of."""
    return np.maximum(np.searchsorted(EDGES, delays, "right") - 1, 0)


def mature_age(first: Array, second: Array, cohorts: Cohorts) -> float:
    """The age from which two outcomes' labels are equally complete. It is 0 unless their delays plainly differ.

    Hazards are compared within each cohort and pooled with Mantel-Haenszel weights, so a batch or an outage that
    delays both outcomes alike shows nothing. The evidence is a log-rank test of the buckets from each age on.
    """
    width = first.shape[1]
    observed = _ENDS[:width] <= cohorts.youngest[:, None]
    came_first = first.cumsum(1) * observed
    came_second = second.cumsum(1) * observed
    came = came_first + came_second
    # The counts are whole, so these divisors are wrong only where the weight is 0.
    weights = came_first * came_second / np.maximum(came, 1)
    hazard_first = (weights * first / np.maximum(came_first, 1)).sum(0)
    hazard_second = (weights * second / np.maximum(came_second, 1)).sum(0)
    hazard = (first + second) / np.maximum(came, 1)
    variance = (weights * hazard * (1 - hazard) * came / np.maximum(came - 1, 1)).sum(0)

    complete_first = _completeness(ratio(hazard_first, weights.sum(0), 0))
    complete_second = _completeness(ratio(hazard_second, weights.sum(0), 0))
    gap = ratio(np.abs(complete_first - complete_second), np.maximum(complete_first, complete_second), 0)
    share = first.sum() / max(first.sum() + second.sum(), 1)
    tolerated = _MOST_SHARE_BIAS / max(share * (1 - share), _MOST_SHARE_BIAS / _MOST_RELATIVE_GAP)

    # Bernstein's bound, since a normal one would make much of a single late label.
    excess = np.abs(_from_each_on(hazard_first - hazard_second))
    plain = excess**2 > _DEPENDENCE_SIGMAS**2 * (_from_each_on(variance) + excess / 3)
    shown = np.flatnonzero(plain & (gap > tolerated))
    if not len(shown):
        return 0.0
    # Once a difference is shown, its end is taken as measured: few labels are no reason to wait less.
    gap = np.r_[gap, 0]
    end = shown[-1] + int(np.argmax(gap[shown[-1] :] <= tolerated))
    if gap[end] < tolerated / 2:  # it closed at a stroke, somewhere within the bucket
        return float(EDGES[end])
    return float(np.interp(tolerated, gap[[end, end - 1]], EDGES[[end, end - 1]]))


def still_arriving(labels: Array, cohorts: Cohorts, longest: float = math.inf, one_sided: bool = False) -> bool:
    """Whether even the oldest requests go on getting labels, so that nobody can know what the rest will say.

    `longest` is the greatest delay that could be seen at any age. `one_sided` says that all labels have one outcome.
    """
    width = labels.shape[1]
    starts = EDGES[1:width]
    ages = np.minimum((cohorts.youngest + cohorts.oldest) / 2, longest)
    # How much of each bucket each cohort has lived through, in lengths of "the last fifth" on a log scale.
    lived = np.log(np.clip(ages[:, None], starts, _ENDS[1:width]) / starts) / -math.log(_OLDEST_AGES_FROM)
    exposure = _from_each_on((labels.cumsum(1)[:, 1:] * lived).sum(0))
    arrived = _from_each_on(labels[:, 1:].sum(0))
    oldest_from = _OLDEST_AGES_FROM * min(cohorts.oldest.max(), longest)
    first = int(np.searchsorted(starts, oldest_from))
    enough = np.flatnonzero(exposure * _ARRIVING_SHARE >= _FEWEST_EXPECTED)
    first = min(first, enough[-1] if len(enough) else 0)
    if first >= len(starts):
        return False
    expected = exposure[first] * (_ONE_SIDED_ARRIVING_SHARE if one_sided else _ARRIVING_SHARE)
    return bool(arrived[first] > expected + _ARRIVING_SIGMAS * math.sqrt(expected) + _STRAGGLERS)


def _completeness(hazards: Array) -> Array:
    """The share of labels that have come by the start of each bucket."""
    return (1 - hazards)[::-1].cumprod()[::-1]


def _from_each_on(values: Array) -> Array:
    return values[::-1].cumsum()[::-1]
