"""Labelled windows drawn straight as sums from a simulated population whose truth is known exactly."""

import numpy as np

from calmon.calibration.cells import CELLS, Cells, cell_of
from calmon.calibration.estimates import Estimate
from calmon.calibration.metrics import ece
from calmon.calibration.scores import softmax, top_two


def interval_quality(simulator, labels, drift=1.0, biased=False, windows=1000, seed=0):
    """How often the 95% intervals on accuracy and ECE hold the truth, and the ECE interval's mean half-width."""
    rng = np.random.default_rng(seed)
    logits, truth = simulator.draw(rng, 400_000, drift)
    two = top_two(softmax(logits / simulator.temperature))
    correct, auto = two.top == truth, two.confidence >= 0.8
    cell = cell_of(np.where(auto, 0, 1 + (two.confidence < 0.55)), two.confidence)
    chance = np.where(auto, 0.02, 0.6) if biased else np.ones(len(cell))
    rows = rng.choice(len(cell), (windows, labels), p=chance / chance.sum())
    index, cells = (np.arange(windows)[:, None] * CELLS + cell[rows]).ravel(), Cells.empty(windows)
    cells.requests[:], cells.confidence[:] = (
        np.bincount(cell, minlength=CELLS),
        np.bincount(cell, two.confidence, CELLS),
    )
    for measure, values in (
        (cells.labels, None),
        (cells.correct, correct[rows].ravel()),
        (cells.label_confidence, two.confidence[rows].ravel()),
    ):
        measure[:] = np.bincount(index, values, windows * CELLS).reshape(windows, CELLS)
    estimate = Estimate(cells)

    def covered(interval, value):
        return float(np.mean((interval[:, 0] <= value) & (value <= interval[:, 1])))

    upward = estimate.ece_interval()[:, 1] - estimate.gaps.total
    return (
        covered(estimate.accuracy_interval(), correct.mean()),
        covered(estimate.ece_interval(), ece(two.confidence, correct)),
        float(upward.mean()),
    )
