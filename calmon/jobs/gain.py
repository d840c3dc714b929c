"""By how much one calibrator's NLL is lower than another's on the same labels, and how sure that is."""

from typing import NamedTuple

import numpy as np

from calmon.calibration.assess import Assessment
from calmon.calibration.sample import Categories
from calmon.calibration.scores import Array, ratio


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
