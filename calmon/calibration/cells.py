"""Counts and sums by stratum. They add up, so any window or group of segments is a sum of these."""

from typing import Any

import numpy as np

from calmon.calibration.metrics import BINS, bin_of
from calmon.calibration.scores import Array, ratio
from calmon.schemas.records import DECISIONS

CELLS = len(DECISIONS) * BINS
MEASURES = (
    "requests",
    "confidence",  # sum over requests
    "margin_count",  # requests with a known margin
    "margin_sum",
    "covered",  # requests that are auto-routed at their calibrator's own threshold
    "matched",  # requests with any label
    "labels",  # those whose label counts: it is from no excluded source, and the prediction has a name
    "correct",
    "label_confidence",  # sum over the requests in `labels`
    "scored",  # those in `labels` whose probability for the true class is known
    "nll",
    "brier",
)


def cell_of(decision: Array, confidence: Array, negative: Array | None = None) -> Array:
    """The stratum of each request: its decision and its calibration bin.

    That bin is of the top confidence. A binary model's is of the positive class's probability, so `negative` marks
    the requests that it gave to the other class.
    """
    binned = confidence if negative is None else np.where(negative, (1 - confidence).round(12), confidence)
    return decision.astype(np.intp) * BINS + bin_of(binned)


def by_bin(values: Array) -> Array:
    """Add up each bin's three decisions, along the last axis."""
    return values[..., :BINS] + values[..., BINS : 2 * BINS] + values[..., 2 * BINS :]


def of_decision(decision: int) -> Array:
    """Which cells are of this decision."""
    return np.arange(CELLS) // BINS == decision


class _Measure:
    """One of `MEASURES`, as an attribute of `Cells`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._index = MEASURES.index(name)

    def __get__(self, cells: "Cells", owner: type) -> Array:
        return cells.data[self._index]


class Cells:
    """The measures over any leading axes (periods, slices), then the cells. Indexing addresses the leading axes."""

    requests = _Measure()
    confidence = _Measure()
    margin_count = _Measure()
    margin_sum = _Measure()
    covered = _Measure()
    matched = _Measure()
    labels = _Measure()
    correct = _Measure()
    label_confidence = _Measure()
    scored = _Measure()
    nll = _Measure()
    brier = _Measure()

    def __init__(self, data: Array) -> None:
        self.data = data

    @classmethod
    def empty(cls, *shape: int) -> "Cells":
        """All zeros, with these leading axes."""
        return cls(np.zeros((len(MEASURES), *shape, CELLS)))

    def __getitem__(self, index: Any) -> "Cells":
        return Cells(self.data[(slice(None), *np.index_exp[index])])

    def only(self, mask: Array) -> "Cells":
        """These sums with zeros in the cells outside `mask`."""
        return Cells(self.data * mask)

    def combined(self, weights: Array) -> "Cells":
        """Sums over the first axis: one for a vector of weights, or one for each row of a matrix."""
        flat = weights @ self.data.reshape(*self.data.shape[:2], -1)
        return Cells(flat.reshape(len(MEASURES), *weights.shape[:-1], *self.data.shape[2:]))

    @property
    def weights(self) -> Array:
        """How many requests each label stands for."""
        return ratio(self.requests, self.labels, 0)
