"""Choosing routing thresholds: the coverage-risk curve, a risk target, and the least cost."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from calmon.calibration.assess import Assessment
from calmon.calibration.scores import Array, ratio
from calmon.schemas.artifact import NEVER, Policy
from calmon.schemas.config import Costs
from calmon.schemas.records import AUTO_ROUTE

GRID = np.r_[np.arange(0, 50, 5) / 100, np.arange(50, 100) / 100, 0.995, 0.999, 0.9999]
"""The thresholds that are tried. The monitor keeps its fine confidence histogram on the same edges."""


def step_of(confidence: Array) -> Array:
    """The index of the highest threshold in `GRID` that each confidence reaches."""
    return _STEPS[(confidence * 10_000 + 1e-9).astype(np.intp)]


_STEPS = np.searchsorted((GRID * 10_000).round(), np.arange(10_001), "right") - 1


def daily_cost(requests: float, coverage: Array | float, risk: Array | float, costs: Costs) -> Array:
    """`risk` is the error rate of what is auto-routed; all the rest costs a clarification."""
    return requests * (coverage * np.nan_to_num(risk) * costs.wrong_route + (1 - coverage) * costs.clarification)


@dataclass(frozen=True)
class Curve:
    """What auto-routing at each threshold of `GRID` would give. `labels` is the effective count behind `risk`."""

    coverage: Array
    risk: Array
    labels: Array

    @classmethod
    def of(cls, traffic: Array, total: float, weight: Array, weight_squared: Array, wrong: Array) -> "Curve":
        """From sums for each step: of requests, and of the labels' weights, squared weights and wrong weights."""
        traffic, weight, weight_squared, wrong = map(_from_the_top, (traffic, weight, weight_squared, wrong))
        return cls(ratio(traffic, total), ratio(wrong, weight), ratio(weight**2, weight_squared, 0))

    def risk_bound(self, confidence: float) -> Array:
        """The one-sided Clopper-Pearson upper bound on the risk."""
        from scipy.special import betaincinv  # slow to import, and ingestion needs only the grid

        wrong = np.nan_to_num(self.risk) * self.labels
        return np.nan_to_num(betaincinv(wrong + 1, np.maximum(self.labels - wrong, 1e-9), confidence), nan=1)

    def best_step(self, risk: float) -> int | None:
        """The step with the most coverage whose estimated risk is within `risk`."""
        return next(iter(np.flatnonzero(self.risk <= risk).tolist()), None)


def _from_the_top(values: Array) -> Array:
    return values[::-1].cumsum()[::-1]


class Outcome(NamedTuple):
    policy: Policy
    coverage: float
    risk: float
    cost_per_request: float


class Tuner:
    """Tries thresholds on a sample. The policy's margin, fallback level and high-risk classes stay as they are."""

    def __init__(self, assessment: Assessment, policy: Policy, costs: Costs | None = None) -> None:
        self._assessed, self._policy, self._costs = assessment, policy, costs or Costs()
        self._classes, self._weights = assessment.sample.classes, assessment.sample.weights
        self._eligible = assessment.decisions(replace(policy, threshold=0, class_thresholds={})) == AUTO_ROUTE
        prices = [self._costs.wrong_route_by_class.get(name, self._costs.wrong_route) for name in self._classes]
        self._wrong_price = np.array(prices)[assessment.two.top] * ~assessment.correct
        self._steps = step_of(assessment.two.confidence)

    def curve(self, rows: Array | bool = True) -> Curve:
        weights = self._weights * rows
        mass = self._by_step(weights)
        wrong = self._by_step(weights * ~self._assessed.correct)
        return Curve.of(mass, weights.sum(), mass, self._by_step(weights**2), wrong)

    def costs(self, rows: Array | bool = True) -> Array:
        """The cost per request at each threshold of `GRID`."""
        weights = self._weights * rows
        saved = _from_the_top(self._by_step(weights * (self._costs.clarification - self._wrong_price)))
        return self._costs.clarification - ratio(saved, weights.sum(), 0)

    def for_risk(self, risk: float, confidence: float = 0.95, per_class: bool = False) -> Outcome:
        """The lowest thresholds whose risk is within `risk` at this confidence, for all classes at once.

        Thresholds are tested from the top down and the first failure stops the search, so trying many costs no
        confidence. The search starts where there are labels enough to pass with a third of the allowed errors.
        """
        groups = self._groups(per_class)
        level = 1 - (1 - confidence) / len(groups)
        enough = -3.5 * np.log(1 - level) / risk

        def lowest(rows: Array | bool) -> float:
            curve, chosen = self.curve(rows), NEVER
            passes = curve.risk_bound(level) <= risk
            for step in np.flatnonzero(curve.labels >= min(enough, curve.labels[0] / 2))[::-1]:
                if not passes[step]:
                    break
                chosen = float(GRID[step])
            return chosen

        return self._choose([lowest(rows) for rows in groups], per_class)

    def for_cost(self, per_class: bool = False) -> Outcome:
        """The thresholds with the least expected cost. A class with under 50 labels takes the global one."""

        def cheapest(rows: Array | bool) -> float:
            costs = self.costs(rows if np.sum(rows) >= 50 else True)
            return float(GRID[costs.argmin()]) if costs.min() < self._costs.clarification else NEVER

        return self._choose([cheapest(rows) for rows in self._groups(per_class)], per_class)

    def outcome(self, policy: Policy) -> Outcome:
        routed, mean = self._assessed.decisions(policy) == AUTO_ROUTE, self._assessed.mean
        cost = mean(np.where(routed, self._wrong_price, self._costs.clarification))
        return Outcome(policy, mean(routed), mean(~self._assessed.correct, routed), cost)

    def _by_step(self, values: Array) -> Array:
        return np.bincount(self._steps, values * self._eligible, len(GRID))

    def _groups(self, per_class: bool) -> list[Array | bool]:
        return [self._assessed.two.top == index for index in range(len(self._classes))] if per_class else [True]

    def _choose(self, thresholds: list[float], per_class: bool) -> Outcome:
        thresholds = [max(threshold, self._policy.fallback_below) for threshold in thresholds]
        if per_class:
            return self.outcome(
                replace(self._policy, class_thresholds=dict(zip(self._classes, thresholds, strict=True)))
            )
        return self.outcome(replace(self._policy, threshold=thresholds[0], class_thresholds={}))
