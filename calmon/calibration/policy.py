"""The routing policy: from the top two confidences to a decision."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calmon.calibration.scores import Array
from calmon.schemas.artifact import Policy
from calmon.schemas.records import AUTO_ROUTE, CLARIFY, FALLBACK


class Decider:
    """A policy laid out by class index."""

    def __init__(self, policy: Policy, classes: Sequence[str]) -> None:
        self.thresholds = [policy.class_thresholds.get(name, policy.threshold) for name in classes]
        self._min_margin = policy.min_margin
        # A high-risk class falls back wherever it would not reach its threshold.
        self._floors = [
            max(policy.fallback_below, threshold) if name in policy.high_risk else policy.fallback_below
            for name, threshold in zip(classes, self.thresholds, strict=True)
        ]

    def one(self, top: int, confidence: float, margin: float) -> int:
        return _decide(confidence, margin, self._floors[top], self.thresholds[top], self._min_margin)

    def many(self, top: Array, confidence: Array, margin: Array) -> Array:
        floors, thresholds = np.array(self._floors)[top], np.array(self.thresholds)[top]
        return _decide(confidence, margin, floors, thresholds, self._min_margin).astype(np.int8)


def _decide(confidence: Any, margin: Any, floor: Any, threshold: Any, min_margin: float) -> Any:
    """Arithmetic in place of branches, so that one expression serves numbers and arrays."""
    falls = confidence < floor
    routes = (confidence >= floor) & (confidence >= threshold) & (margin >= min_margin)
    return CLARIFY + falls * (FALLBACK - CLARIFY) + routes * (AUTO_ROUTE - CLARIFY)
