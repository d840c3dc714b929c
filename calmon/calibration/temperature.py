"""Fitting a temperature by weighted maximum likelihood."""

from typing import NamedTuple

import numpy as np

from calmon.calibration.sample import Categories, Sample
from calmon.calibration.scores import Array
from calmon.schemas.artifact import GroupTemperature

BOUNDS = (0.01, 100.0)
SHRINKAGE_ROWS = 50
_BLOCK_VALUES = 40_000  # a block and its scratch copy stay in the processor's cache
_WARM_UP_ROWS = 20_000


class TemperatureFit(NamedTuple):
    temperature: float
    converged: bool
    """False when the best temperature lies at or beyond a bound, as it does when no label is wrong."""


class Likelihood:
    """The NLL of labelled logits as a function of the temperature. It is convex in 1 / T."""

    def __init__(self, logits: Array, labels: Array) -> None:
        rows, classes = logits.shape
        self._step = max(_BLOCK_VALUES // classes, 64)
        self._blocks = []
        self._truth = np.empty(rows)
        for start in range(0, rows, self._step):
            part = slice(start, start + self._step)
            block = logits[part].T.astype(np.float32, order="C")
            block -= block.max(0)
            self._truth[part] = block[labels[part], np.arange(block.shape[1])]
            self._blocks.append(block)

    def losses(self, temperature: float) -> Array:
        """Each row's NLL."""
        beta = np.float32(1 / temperature)
        return np.concatenate([np.log(np.exp(block * beta).sum(0)) for block in self._blocks]) - self._truth * beta

    def slope(self, beta: float, weights: Array) -> tuple[float, float]:
        """First and second derivative of the summed NLL at 1 / T = `beta`."""
        first, second = -float(weights @ self._truth), 0.0
        for start, block in zip(range(0, len(weights), self._step), self._blocks, strict=True):
            weight = weights[start : start + self._step]
            if not weight.any():
                continue
            mass = block * np.float32(beta)
            total = np.exp(mass, out=mass).sum(0)
            mass *= block
            mean = mass.sum(0) / total
            mass *= block
            first += weight @ mean
            second += weight @ (mass.sum(0) / total - mean * mean)
        return first, second

    def fit(self, weights: Array, start: float = 1.0, pull: float = 0.0) -> TemperatureFit:
        """Newton's method, kept inside a shrinking bracket. `pull` is the precision of a prior at 1 / `start`."""
        low, high = 1 / BOUNDS[1], 1 / BOUNDS[0]
        beta = prior = min(max(1 / start, low), high)
        if not pull and not weights[self._truth < 0].any():
            return TemperatureFit(BOUNDS[0], False)
        for _ in range(60):
            first, second = self.slope(beta, weights)
            first, second = first + pull * (beta - prior), second + pull
            low, high = (low, beta) if first > 0 else (beta, high)
            step = -first / second if second > 0 else np.inf
            # Newton squares the error, so a step of a thousandth lands within about a millionth.
            if abs(step) < 1e-3 * beta and 1 / BOUNDS[1] < beta + step < 1 / BOUNDS[0]:
                return TemperatureFit(float(1 / (beta + step)), True)
            if high / low < 1 + 1e-6:
                break
            beta = beta + step if low < beta + step < high else (low * high) ** 0.5
        return TemperatureFit(float(1 / beta), bool(BOUNDS[0] * 1.001 < 1 / beta < BOUNDS[1] / 1.001))


def fit_temperature(logits: Array, labels: Array, weights: Array | None = None) -> TemperatureFit:
    """The T that minimises the weighted NLL of softmax(logits / T). `labels` are class indices."""
    weights = np.ones(len(labels)) if weights is None else weights
    start = 1.0
    if (stride := len(labels) // _WARM_UP_ROWS) > 2:
        start = fit_temperature(logits[::stride], labels[::stride], weights[::stride]).temperature
    return Likelihood(logits, labels).fit(weights, start)


def fit_group_temperatures(sample: Sample, by: str, groups: Categories) -> GroupTemperature:
    """A temperature for each group, pulled toward the global one with the weight of `SHRINKAGE_ROWS` rows."""
    weights = sample.weights / sample.weights.mean()
    whole = Likelihood(sample.logits, sample.labels)
    overall = whole.fit(weights).temperature
    pull = max(SHRINKAGE_ROWS * whole.slope(1 / overall, weights)[1] / len(sample), 1e-9)
    temperatures = {}
    for code in np.unique(groups.codes):
        rows = groups.codes == code
        fit = Likelihood(sample.logits[rows], sample.labels[rows]).fit(weights[rows], overall, pull)
        temperatures[groups.names[code]] = fit.temperature if fit.converged else overall
    return GroupTemperature(by, temperatures, overall)
