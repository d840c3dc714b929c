"""Fitting the one-against-the-rest calibrators: Platt's sigmoid and isotonic regression."""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import isotonic_regression, minimize
from scipy.special import expit

from calmon.calibration.calibrators import curve_inputs
from calmon.calibration.sample import Sample
from calmon.calibration.scores import Array
from calmon.schemas.artifact import Isotonic, Platt


def _problems(sample: Sample) -> Iterator[tuple[Array, Array, Array]]:
    """Log-odds, whether the class is the true one, and weights, for each class that gets a curve."""
    first = 1 if len(sample.classes) == 2 else 0
    weights = sample.weights / sample.weights.mean()
    for index, odds in enumerate(curve_inputs(sample.logits).T, first):
        yield odds, sample.labels == index, weights


def fit_platt(sample: Sample) -> Platt:
    slopes, intercepts = zip(*(_sigmoid(*problem) for problem in _problems(sample)), strict=True)
    return Platt(list(slopes), list(intercepts))


def _sigmoid(odds: Array, positive: Array, weights: Array) -> list[float]:
    # Platt's softened targets keep the fit finite when the classes separate perfectly.
    positives, negatives = weights[positive].sum(), weights[~positive].sum()
    target = np.where(positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    def loss(line: Array) -> tuple[float, Array]:
        z = line[0] * odds + line[1]
        errors = weights * (expit(z) - target)
        return weights @ (np.logaddexp(0, z) - target * z), np.array([errors @ odds, errors.sum()])

    return minimize(loss, [1.0, 0.0], jac=True, method="L-BFGS-B", options={"ftol": 1e-13}).x.tolist()


def fit_isotonic(sample: Sample) -> Isotonic:
    xs, ys = zip(*(_staircase(*problem) for problem in _problems(sample)), strict=True)
    return Isotonic(list(xs), list(ys))


def _staircase(odds: Array, positive: Array, weights: Array) -> tuple[list[float], list[float]]:
    points, index = np.unique(odds, return_inverse=True)
    mass = np.bincount(index, weights)
    fit = isotonic_regression(np.bincount(index, weights * positive) / mass, weights=mass)
    corners = np.unique(np.r_[fit.blocks[:-1], fit.blocks[1:] - 1])
    return points[corners].tolist(), fit.x[corners].clip(0, 1).tolist()
