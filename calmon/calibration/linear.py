"""One fit for the calibrators that are linear in the log-probabilities: bias, vector and Dirichlet."""

import numpy as np
from scipy.optimize import minimize

from calmon.calibration.calibrators import linear_inputs
from calmon.calibration.sample import Sample, effective_size
from calmon.calibration.scores import Array, log_softmax
from calmon.calibration.temperature import fit_temperature
from calmon.schemas.artifact import Linear

# Precisions of Gaussian priors at the plain temperature. They keep a class with no labels finite.
_SCALE_PRIOR = 4.0  # a standard deviation of 0.5
_BIAS_PRIOR = 0.5  # of 1.4: loose, so that a bias can follow a changed base rate
_MIXING_PRIOR = 100.0  # of 0.1: tight, since there is an entry for every pair of classes
_MAX_ITERATIONS = 300  # bounds the time that a full matrix can take


def fit_linear(sample: Sample, form: str) -> Linear:
    """Fit a bias for each class and a scale, by weighted maximum likelihood with a pull to the plain temperature.

    The form `bias` has one scale for all classes, `vector` one each, and `dirichlet` a full matrix (beta, for two).
    """
    classes = len(sample.classes)
    rows = np.arange(len(sample))
    inputs = linear_inputs(sample.logits)
    weights = sample.weights / sample.weights.sum()
    shares_scale = form == "bias"
    has_mixing = form == "dirichlet"

    # The optimiser sees one vector: the scales, then the biases, then the mixing matrix.
    scale_count = 1 if shares_scale else classes
    mixing_count = classes * classes if has_mixing else 0
    sizes = [scale_count, classes, mixing_count]
    splits = [scale_count, scale_count + classes]
    temperature = fit_temperature(inputs, sample.labels, weights).temperature
    start = np.repeat([1 / temperature, 0, 0], sizes)
    prior = np.repeat([_SCALE_PRIOR, _BIAS_PRIOR, _MIXING_PRIOR], sizes) / effective_size(weights)

    def nll_gradient(logs: Array) -> Array:
        errors = np.exp(logs)
        errors[rows, sample.labels] -= 1
        errors *= weights[:, None]
        by_scale = np.einsum("nk,nk->k", errors, inputs)
        if shares_scale:
            by_scale = by_scale.sum(keepdims=True)
        parts = [by_scale, errors.sum(0)]
        if has_mixing:
            parts.append((inputs.T @ errors).ravel())
        return np.concatenate(parts)

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        scale, bias, mixing = np.split(parameters, splits)
        outputs = inputs * scale + bias
        if has_mixing:
            outputs += inputs @ mixing.reshape(classes, classes)
        logs = log_softmax(outputs)
        moved = parameters - start
        loss = prior @ moved**2 / 2 - weights @ logs[rows, sample.labels]
        return loss, nll_gradient(logs) + prior * moved

    best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": _MAX_ITERATIONS}).x
    scale, bias, mixing = np.split(best, splits)
    matrix = mixing.reshape(classes, classes).tolist() if has_mixing else None
    return Linear(np.broadcast_to(scale, classes).tolist(), bias.tolist(), matrix)
