"""Textbook calibration metrics on rows. Labels are class indices; -1 is a class outside the model's list."""

import numpy as np

from calmon.calibration.scores import TINY, Array, ratio

BINS = 10


def bin_of(confidence: Array) -> Array:
    """Ten equal bins, the last one closed."""
    return np.minimum((confidence * BINS).astype(np.intp), BINS - 1)


def _bin_gaps(confidence: Array, correct: Array, weights: Array | None) -> tuple[Array, Array]:
    bins, weights = bin_of(confidence), np.ones(len(confidence)) if weights is None else weights
    return np.bincount(bins, weights * (confidence - correct), BINS), np.bincount(bins, weights, BINS)


def ece(confidence: Array, correct: Array, weights: Array | None = None) -> float:
    """Expected calibration error; NaN with no rows."""
    gaps, sizes = _bin_gaps(confidence, correct, weights)
    return float(ratio(np.abs(gaps).sum(), sizes.sum()))


def mce(confidence: Array, correct: Array, weights: Array | None = None) -> float:
    """The largest gap of any bin; NaN with no rows."""
    gaps, sizes = _bin_gaps(confidence, correct, weights)
    return float(np.fmax.reduce(ratio(np.abs(gaps), sizes)))


def log_losses(probabilities: Array, labels: Array) -> Array:
    return -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], TINY))


def brier_scores(probabilities: Array, labels: Array) -> Array:
    """Squared error summed over the classes; for a binary model, that of the positive class alone."""
    errors = np.einsum("nk,nk->n", probabilities, probabilities) - 2 * probabilities[np.arange(len(labels)), labels] + 1
    return errors / 2 if probabilities.shape[1] == 2 else errors


def auc(score: Array, positive: Array, weights: Array | None = None) -> float:
    """Area under the ROC curve, ties counting half; NaN unless both classes occur."""
    weights = np.ones(len(score)) if weights is None else weights
    ranks = np.unique(score, return_inverse=True)[1]
    positives, negatives = np.bincount(ranks, weights * positive), np.bincount(ranks, weights * ~positive)
    return float(ratio(positives @ (negatives.cumsum() - negatives / 2), positives.sum() * negatives.sum()))


def kl_divergence(counts: Array, baseline: Array, smoothing: float = 0.5, known: Array | None = None) -> Array:
    """KL(mix of `counts`, mix of `baseline`) in nats along the last axis, with `smoothing` added to the baseline.

    `known` marks the categories that the baseline's mix is spread over; any other is as rare as an unseen one.
    """
    smoothed = baseline + smoothing
    expected = smoothed / (smoothed if known is None else smoothed * known).sum(-1, keepdims=True)
    mix = ratio(counts, counts.sum(-1, keepdims=True))
    return (mix * np.log(np.where(mix > 0, mix, 1) / expected)).sum(-1)


def ece_kind(binary: bool) -> str:
    """What the estimates of ECE measure."""
    return "positive_class" if binary else "top_label"
