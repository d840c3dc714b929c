"""Operations on a matrix of scores, one row per request and one column per class."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

LOG_ZERO = -745.0
"""Stands for the logarithm of a probability that was logged as exactly 0."""
LOGIT_LIMIT = 1e6
TINY = 1e-15


class TopTwo(NamedTuple):
    top: Array
    confidence: Array
    second: Array
    second_confidence: Array

    @property
    def margin(self) -> Array:
        return (self.confidence - self.second_confidence).round(12)


def softmax(logits: ArrayLike) -> Array:
    values = np.asarray(logits, float)
    shifted = values - np.take_along_axis(values, values.argmax(-1)[..., None], -1)
    np.exp(shifted, out=shifted)
    shifted /= np.einsum("...k->...", shifted)[..., None]
    return shifted


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True).astype(float)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def log_odds(logits: Array) -> Array:
    """Each class against all the others, without the rounding to 1 that probabilities suffer."""
    rows, top = np.arange(len(logits)), logits.argmax(1)
    logs = log_softmax(logits)
    others = logs.copy()
    others[rows, top] = -np.inf
    rest = np.log1p(-np.exp(others))
    rest[rows, top] = np.logaddexp.reduce(others, axis=1)
    return logs - rest


def logits_of(probabilities: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.maximum(np.log(probabilities), LOG_ZERO)


def binary_logits(score: Array) -> Array:
    """Two columns from the positive class's probability."""
    return logits_of(np.stack([1 - score, score], -1))


def top_two(probabilities: Array) -> TopTwo:
    """Ties go to the earlier class, but a binary score of exactly 0.5 is positive."""
    rows, rest = np.arange(len(probabilities)), probabilities.copy()
    top = (rest[:, 1] >= rest[:, 0]).astype(np.intp) if rest.shape[1] == 2 else rest.argmax(1)
    rest[rows, top] = -1
    second = rest.argmax(1)
    # Rounding puts a probability that went through a logarithm back on its bin edge or threshold.
    return TopTwo(top, probabilities[rows, top].round(12), second, probabilities[rows, second].round(12))


def ratio(numerator: ArrayLike, denominator: ArrayLike, otherwise: float = np.nan) -> Array:
    """Division that gives `otherwise` where the denominator is not positive."""
    out = np.full(np.broadcast(numerator, denominator).shape, otherwise, float)
    return np.divide(numerator, denominator, out=out, where=np.greater(denominator, 0))
