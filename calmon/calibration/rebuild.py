"""Recovering logits from what logs hold in their place: rounded probabilities, or only the top two."""

import numpy as np

from calmon.calibration.scores import LOG_ZERO, Array, TopTwo, softmax

LIKELY, EXTREME = 0.25, 0.005
"""Two guesses at a value that was rounded to 0, as fractions of the rounding step."""


def rounding_step(values: Array) -> float:
    """The coarsest power of ten that all the values are multiples of."""
    values = values[np.isfinite(values)]
    exact = (10.0**-digits for digits in range(1, 12) if np.abs(values - values.round(digits)).max(initial=0) < 1e-13)
    return next(exact, 1e-12)


def lift_zeros(logits: Array, guess: float = LIKELY) -> Array:
    """Give the probabilities that were logged as 0 a value below the smallest that was not."""
    zeros = logits == LOG_ZERO
    if not zeros.any():
        return logits
    smallest = logits[zeros.any(1)[:, None] & ~zeros].min(initial=0)
    return np.where(zeros, min(smallest, np.log(0.01)) + np.log(guess), logits).astype(logits.dtype)


def spread_top_two(
    two: TopTwo, classes: int, least: float = 0.0, tail: int | None = None, labels: Array | None = None
) -> Array:
    """Probabilities for all classes, with what the top two leave spread evenly, and none of the parts below `least`.

    A second class of -1 or a second confidence of NaN is unknown. With `tail`, only that many classes share what is
    left, the true one among them.
    """
    rows, others = np.arange(len(two.top)), classes - 2
    left = np.maximum(1 - two.confidence, least)
    unknown = np.isnan(two.second_confidence) | (others == 0)
    runner_up = np.where(unknown, left / (others + 1), np.maximum(two.second_confidence, least))
    second = np.where((two.second < 0) | (two.second == two.top), (two.top + 1) % classes, two.second)
    sharing = np.ones((len(rows), classes), bool)
    sharing[rows, two.top] = sharing[rows, second] = False
    if tail is not None and labels is not None and tail < others:
        true_in_tail = sharing[rows, labels]
        sharing[rows, labels] = False
        sharing &= sharing.cumsum(1) <= (tail - true_in_tail)[:, None]
        sharing[rows, labels] = true_in_tail
    each = np.maximum(left - runner_up, least) / np.maximum(sharing.sum(1), 1)
    probabilities = sharing * np.minimum(each, two.confidence)[:, None]
    probabilities[rows, second], probabilities[rows, two.top] = runner_up, two.confidence
    return probabilities


def tail_size(logits: Array, temperature: float) -> int:
    """How many equal classes the mass beyond the top two behaves like: the perplexity of that tail.

    Among many classes, a few hold most of it. Spreading it over all of them would bias a refitted temperature.
    """
    if logits.shape[1] <= 3:
        return 1
    ranked = np.sort(logits[:20_000], axis=1) / temperature
    mass, tail = softmax(ranked)[:, :-2].sum(1) + 1e-300, softmax(ranked[:, :-2])
    return round(float(np.exp(np.average(-(tail * np.log(tail + 1e-300)).sum(1), weights=mass))))
