"""Fitting the one-against-the-rest calibrators: Platt's sigmoid and isotonic regression."""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import isotonic_regression, minimize
from scipy.special import expit

from calmon.calibration.calibrators import curve_inputs
from calmon.calibration.sample import Sample
from calmon.calibration.scores import Array
from calmon.schemas.artifact import Isotonic, Platt

_LOSS_TOLERANCE = 1e-13  # far under scipy's default: with two parameters, running to the optimum costs little


def _problems(sample: Sample) -> Iterator[tuple[Array, Array, Array]]:
    """Log-odds, whether the class is the true one, and weights, for each class that gets a curve."""
    first = 1 if len(sample.classes) == 2 else 0
    weights = sample.weights / sample.weights.mean()
    for index, odds in enumerate(curve_inputs(sample.logits).T, first):
        yield odds, sample.labels == index, weights


def fit_platt(sample: Sample) -> Platt:
    """Fit a sigmoid to each class's log-odds by weighted maximum likelihood."""
    lines = [_fit_sigmoid(odds, positive, weights) for odds, positive, weights in _problems(sample)]
    slopes, intercepts = zip(*lines, strict=True)
    return Platt(list(slopes), list(intercepts))


def _fit_sigmoid(odds: Array, positive: Array, weights: Array) -> list[float]:
    """One class's slope and intercept."""
    # Platt's softened targets keep the fit finite when the classes separate perfectly.
    positives = weights[positive].sum()
    negatives = weights[~positive].sum()
    target = np.where(positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    def loss_and_gradient(line: Array) -> tuple[float, Array]:
        slope, intercept = line
        fitted_odds = slope * odds + intercept
        loss = weights @ (np.logaddexp(0, fitted_odds) - target * fitted_odds)
        errors = weights * (expit(fitted_odds) - target)
        return loss, np.array([errors @ odds, errors.sum()])

    identity = [1.0, 0.0]
    best = minimize(loss_and_gradient, identity, jac=True, method="L-BFGS-B", options={"ftol": _LOSS_TOLERANCE})
    return best.x.tolist()


def fit_isotonic(sample: Sample) -> Isotonic:
    """Fit a curve that never falls to each class's log-odds, by weighted least squares."""
    curves = [_fit_staircase(odds, positive, weights) for odds, positive, weights in _problems(sample)]
    xs, ys = zip(*curves, strict=True)
    return Isotonic(list(xs), list(ys))


def _fit_staircase(odds: Array, positive: Array, weights: Array) -> tuple[list[float], list[float]]:
    """One class's curve, as the log-odds and the probability at both ends of each flat step."""
    points, index = np.unique(odds, return_inverse=True)
    mass = np.bincount(index, weights)
    fit = isotonic_regression(np.bincount(index, weights * positive) / mass, weights=mass)
    corners = np.unique(np.r_[fit.blocks[:-1], fit.blocks[1:] - 1])
    return points[corners].tolist(), fit.x[corners].clip(0, 1).tolist()
