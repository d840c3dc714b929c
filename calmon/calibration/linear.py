"""One fit for the calibrators that are linear in the log-probabilities: bias, vector and Dirichlet."""

import numpy as np
from scipy.optimize import minimize

from calmon.calibration.calibrators import linear_inputs
from calmon.calibration.sample import Sample, effective_size
from calmon.calibration.scores import Array, log_softmax
from calmon.calibration.temperature import fit_temperature
from calmon.schemas.artifact import Linear

# Precisions of Gaussian priors at the plain temperature. They keep a class with no labels finite.
_SCALE_PRIOR, _BIAS_PRIOR, _MIXING_PRIOR = 4.0, 0.5, 100.0


def fit_linear(sample: Sample, form: str) -> Linear:
    """`bias` has one scale for all classes, `vector` one each, and `dirichlet` a full matrix (beta, for two)."""
    classes, rows = len(sample.classes), np.arange(len(sample))
    inputs, weights = linear_inputs(sample.logits), sample.weights / sample.weights.sum()
    sizes = [1 if form == "bias" else classes, classes, classes * classes if form == "dirichlet" else 0]
    start = np.repeat([1 / fit_temperature(inputs, sample.labels, weights).temperature, 0, 0], sizes)
    prior = np.repeat([_SCALE_PRIOR, _BIAS_PRIOR, _MIXING_PRIOR], sizes) / effective_size(weights)

    def loss(parameters: Array) -> tuple[float, Array]:
        scale, bias, mixing = np.split(parameters, np.cumsum(sizes[:2]))
        logs = log_softmax(inputs * scale + bias + (inputs @ mixing.reshape(classes, -1) if mixing.size else 0))
        errors = np.exp(logs)
        errors[rows, sample.labels] -= 1
        errors *= weights[:, None]
        by_scale = np.einsum("nk,nk->k", errors, inputs)
        gradient = [by_scale.sum(keepdims=True) if form == "bias" else by_scale, errors.sum(0)]
        gradient += [(inputs.T @ errors).ravel()] if mixing.size else []
        moved = parameters - start
        return prior @ moved**2 / 2 - weights @ logs[rows, sample.labels], np.concatenate(gradient) + prior * moved

    best = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 300}).x
    scale, bias, mixing = np.split(best, np.cumsum(sizes[:2]))
    matrix = mixing.reshape(classes, -1).tolist() if mixing.size else None
    return Linear(np.broadcast_to(scale, classes).tolist(), bias.tolist(), matrix)
