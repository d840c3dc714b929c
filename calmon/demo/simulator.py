"""A simulated classifier with a known truth, for the demo, the example stack, tests and benchmarks."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from calmon.calibration.sample import Sample
from calmon.calibration.scores import Array, softmax
from calmon.client.router import Router

MODEL = "manga_router_simulated"
INTENTS = (
    "recommendation",
    "product_discovery",
    "product_question",
    "faq",
    "order_tracking",
    "return_request",
    "escalation",
    "chitchat",
    "promotion",
    "checkout_help",
)
SEGMENTS: Mapping[str, Mapping[str, float]] = {
    "text_language": {"en": 0.72, "ja": 0.16, "ja-en": 0.08, "es": 0.04},
    "traffic_source": {"web": 0.55, "app": 0.33, "promo": 0.12},
}


@dataclass(frozen=True)
class Simulator:
    """Its logits are honest at `temperature`: each true class is drawn from the probabilities that they then give."""

    classes: tuple[str, ...] = INTENTS
    temperature: float = 1.6
    skill: float = 4.6
    """How far the favoured class stands out. The default gives an accuracy near 0.85."""

    def draw(self, rng: np.random.Generator, size: int, drift: Array | float = 1.0) -> tuple[Array, Array]:
        """Logits and true classes. Under `drift`, the honest temperature is that many times higher."""
        width, rows = len(self.classes), np.arange(size)
        scores = rng.standard_normal((size, width), np.float32)
        lead = np.log(width) + rng.gamma(4, self.skill / 4, size)
        favoured, rival = rng.integers(0, width, (2, size))
        scores[rows, rival] += lead * rng.beta(1, 3, size)
        scores[rows, favoured] += lead
        chances = softmax(scores / np.reshape(drift, (-1, 1))).cumsum(1)
        labels = np.minimum((chances < rng.random((size, 1))).sum(1), width - 1)
        return (scores * self.temperature).astype(float).round(3), labels

    def segments(self, rng: np.random.Generator, size: int) -> dict[str, Array]:
        return {name: rng.choice(list(mix), size, p=list(mix.values())) for name, mix in SEGMENTS.items()}

    def validation(self, rng: np.random.Generator, size: int = 4000) -> Sample:
        return Sample.of(*self.draw(rng, size), self.classes, segments=self.segments(rng, size))


def simulated_records(
    simulator: Simulator, router: Router, rng: np.random.Generator, times: Array, drift: float
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """What a shop would log for requests at `times`. Clarifications get most of the labels, as in real life."""
    logits, truth = simulator.draw(rng, len(times), drift)
    routed = router.route_batch(logits, simulator.segments(rng, len(times)))
    ids = [f"req_{number:016x}" for number in rng.integers(0, 2**63, len(times)).tolist()]
    inferences = [routed[i].record(ids[i], datetime.fromtimestamp(time, UTC)) for i, time in enumerate(times.tolist())]
    audited = routed.decision == "auto_route"
    feedback = [
        {
            "request_id": ids[i],
            "resolved_intent": simulator.classes[truth[i]],
            "label_source": "audit" if audited[i] else "user_followup",
        }
        for i in np.flatnonzero(rng.random(len(times)) < np.where(audited, 0.15, 0.5))
    ]
    return inferences, feedback
