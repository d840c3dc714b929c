"""By how much one calibrator's NLL is lower than another's on the same labels, and how sure that is."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from calmon.alerts.context import Context
from calmon.calibration.assess import Assessment
from calmon.calibration.metrics import BINS
from calmon.calibration.sample import Categories, Sample, effective_size
from calmon.calibration.scores import Array, ratio
from calmon.calibration.series import DAY
from calmon.reports.past import RECENT_HOURS

# Some labels are simply wrong, so none counts for more than odds of 20 to 1.
_MOST_NATS_OF_A_QUERY = 3
# Equal rows can differ in the last bits of a matrix product.
_FINGERPRINT_DIGITS = 9


class Noise(NamedTuple):
    """How a model's days usually differ, in the figures that a calibrator's gain follows."""

    inflation: float
    """Their variance, as a multiple of sampling's."""
    is_steady: bool


def noise_of(context: Context, methods: Iterable[str], change_age: int = RECENT_HOURS) -> Noise:
    """The noise in the gains of some methods, learned from before a change of this age."""
    past = context.labelled_past
    end = context.labelled.end()
    daily_labels = context.labelled.counts()[-RECENT_HOURS:].sum() * DAY / RECENT_HOURS
    left_out = max(min(change_age, past.hours // 2), RECENT_HOURS)
    inflation = past.inflation("gaps", DAY, end, daily_labels, left_out)[BINS:].max()
    if any(method != "temperature" for method in methods):
        inflation = max(inflation, past.inflation("true_rates", DAY, end, daily_labels, left_out).max())
    return Noise(float(inflation), past.is_steady("gaps", left_out))


class Gain(NamedTuple):
    """The weighted mean drop in NLL, and its standard error: for the whole sample, or for each group."""

    mean: Array
    error: Array

    @property
    def sigmas(self) -> Array:
        """The gain in standard errors. A loss is negative."""
        return ratio(self.mean, self.error, 0)


class GainSums(NamedTuple):
    """For each group, sums over its labels of their weight w and their drop in loss g."""

    w: Array
    wg: Array
    ww: Array
    wwg: Array
    wwgg: Array

    @classmethod
    def of(cls, before: Assessment, after: Assessment, groups: Categories) -> "GainSums":
        """Add up two assessments of one sample. Labels outside the class list have no weight."""
        w = before.sample.weights * (before.sample.labels >= 0)
        g = before.losses - after.losses
        terms = (w, w * g, w**2, w**2 * g, (w * g) ** 2)
        return cls(*(np.bincount(groups.codes, term, len(groups.names)) for term in terms))

    def of_the_rest(self) -> "GainSums":
        """For each group, the sums of all the other groups."""
        return GainSums(*(sums.sum() - sums for sums in self))

    def gain(self) -> Gain:
        """Each group's gain. That of an empty group is 0."""
        mean = ratio(self.wg, self.w, 0)
        squared_deviations = self.wwgg - 2 * mean * self.wwg + mean**2 * self.ww
        return Gain(mean, ratio(np.sqrt(np.maximum(squared_deviations, 0)), self.w, 0))


def overall_gain(before: Assessment, after: Assessment) -> Gain:
    """The gain from `before` to `after` over the whole sample."""
    one_group = Categories(np.zeros(len(before.sample), np.intp), ["all"])
    gain = GainSums.of(before, after, one_group).gain()
    return Gain(gain.mean[0], gain.error[0])


def evidence(before: Assessment, after: Assessment, rows: Array, noise: Noise) -> float:
    """The log of the odds, in nats, that these rows give to `after` being the better calibrator for good.

    It is their summed gain, which is a likelihood ratio, counted at what labels with this much noise are worth. It is
    no more than the gain's own spread bears out, so one confident mistake or one popular query proves little.
    """
    sample = before.sample
    rows = rows & (sample.labels >= 0)
    weights = sample.weights[rows]
    gains = (before.losses - after.losses)[rows]
    mean = float(ratio(weights @ gains, weights.sum(), 0))
    if mean <= 0:
        return 0.0
    queries = _queries(sample.logits[rows], sample.labels[rows])
    deviations = weights * (gains - mean) / weights.sum()
    by_query = np.bincount(queries, deviations)
    variance = max(noise.inflation * (deviations @ deviations), by_query @ by_query)
    # The variance of a true likelihood ratio is twice its mean.
    borne_out = float(ratio(2 * mean**2, variance, np.inf))
    if noise.is_steady:
        borne_out = max(borne_out, _capped_nats(weights, gains, queries))
    return min(mean * effective_size(weights) / noise.inflation, borne_out)


def repeat_inflation(sample: Sample) -> float:
    """By how many times the variance of a mean grows because some queries were asked again and again."""
    by_query = np.bincount(_queries(sample.logits, sample.labels), sample.weights)
    return float(by_query @ by_query / (sample.weights @ sample.weights))


def _capped_nats(weights: Array, gains: Array, queries: Array) -> float:
    """The summed gain with each query counted once and for little, which many confident mistakes still make large."""
    _, firsts = np.unique(queries, return_index=True)
    capped = np.average(np.minimum(gains[firsts], _MOST_NATS_OF_A_QUERY), weights=weights[firsts])
    return float(capped * effective_size(weights[firsts]))


def _queries(logits: Array, labels: Array) -> Array:
    """A number for each row, which rows share if they are one query asked again.

    Those have the same logits and all the same label. Equal logits with mixed labels are a model with few outputs.
    """
    fingerprints = logits @ np.random.default_rng(0).random(logits.shape[1])
    _, first, group = np.unique(fingerprints.round(_FINGERPRINT_DIGITS), return_index=True, return_inverse=True)
    is_mixed = np.bincount(group, labels != labels[first][group]) > 0
    return np.where(is_mixed[group], len(first) + np.arange(len(group)), group)
