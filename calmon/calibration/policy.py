"""The routing policy: from the top two confidences to a decision."""

from collections.abc import Sequence

import numpy as np

from calmon.calibration.scores import Array
from calmon.schemas.artifact import Policy
from calmon.schemas.records import AUTO_ROUTE, CLARIFY, FALLBACK


class Decider:
    """Applies a routing policy to predictions given by class index. A decision is an index into `DECISIONS`."""

    def __init__(self, policy: Policy, classes: Sequence[str]) -> None:
        self.thresholds = [policy.class_thresholds.get(name, policy.threshold) for name in classes]
        self._min_margin = policy.min_margin
        # A high-risk class falls back wherever it would not reach its threshold.
        self._floors = [
            max(policy.fallback_below, threshold) if name in policy.high_risk else policy.fallback_below
            for name, threshold in zip(classes, self.thresholds, strict=True)
        ]

    def one(self, top: int, confidence: float, margin: float) -> int:
        """Decide one request: fall back under its class's floor, auto-route if sure enough, and else clarify."""
        if confidence < self._floors[top]:
            return FALLBACK
        if confidence >= self.thresholds[top] and margin >= self._min_margin:
            return AUTO_ROUTE
        return CLARIFY

    def many(self, top: Array, confidence: Array, margin: Array) -> Array:
        """Decide an array of requests, each as `one` would."""
        floors = np.array(self._floors)[top]
        thresholds = np.array(self.thresholds)[top]
        falls_back = confidence < floors
        routes = (confidence >= floors) & (confidence >= thresholds) & (margin >= self._min_margin)
        # At most one mask holds for a request. Adding them up is faster than choosing by them.
        decisions = CLARIFY + falls_back * (FALLBACK - CLARIFY) + routes * (AUTO_ROUTE - CLARIFY)
        return decisions.astype(np.int8)
