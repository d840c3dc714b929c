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
"""Each segment field's values, with their shares of traffic."""

_LEAD_SHAPE = 4  # of the gamma distribution of the favoured class's lead: some requests are easy, and some hard
_RIVAL_BETA = (1, 3)  # a rival class gets a quarter of that lead on average, and now and then nearly all of it
_LOGGED_DIGITS = 3  # logits are rounded, as in a service's log
# The shares of requests that get a label. A user who is asked often answers, but an auto-route needs an audit.
_AUDIT_RATE = 0.15
_FOLLOWUP_RATE = 0.5


@dataclass(frozen=True)
class Simulator:
    """A classifier whose logits are honest at `temperature`.

    Each true class is drawn from the probabilities that the logits give at that temperature.
    """

    classes: tuple[str, ...] = INTENTS
    temperature: float = 1.6
    skill: float = 4.6
    """How far the favoured class stands out. The default gives an accuracy near 0.91."""
    mix: tuple[float, ...] | None = None
    """How often each class is the favoured one, if not equally often."""

    def draw(self, rng: np.random.Generator, size: int, drift: Array | float = 1.0) -> tuple[Array, Array]:
        """Logits and true classes. Under `drift`, the honest temperature is that many times higher."""
        width = len(self.classes)
        rows = np.arange(size)
        scores = rng.standard_normal((size, width), np.float32)
        lead = np.log(width) + rng.gamma(_LEAD_SHAPE, self.skill / _LEAD_SHAPE, size)
        favoured, rival = rng.integers(0, width, (2, size))
        if self.mix:
            favoured, rival = rng.choice(width, (2, size), p=self.mix)
        scores[rows, rival] += lead * rng.beta(*_RIVAL_BETA, size)
        scores[rows, favoured] += lead
        cumulative = softmax(scores / np.reshape(drift, (-1, 1))).cumsum(1)
        labels = np.minimum((cumulative < rng.random((size, 1))).sum(1), width - 1)
        logits = (scores * self.temperature).astype(float).round(_LOGGED_DIGITS)
        return logits, labels

    def segments(self, rng: np.random.Generator, size: int) -> dict[str, Array]:
        """Draw each request's value of every field in `SEGMENTS`. They have no bearing on its logits."""
        return {name: rng.choice(list(mix), size, p=list(mix.values())) for name, mix in SEGMENTS.items()}

    def validation(self, rng: np.random.Generator, size: int = 4000) -> Sample:
        """Draw a fully labelled sample with no drift, to make a baseline from."""
        logits, labels = self.draw(rng, size)
        return Sample.of(logits, labels, self.classes, segments=self.segments(rng, size))


def simulated_records(
    simulator: Simulator, router: Router, rng: np.random.Generator, times: Array, drift: float
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """What a shop would log for requests at `times`. Clarifications get most of the labels, as in real life."""
    logits, truth = simulator.draw(rng, len(times), drift)
    routed = router.route_batch(logits, simulator.segments(rng, len(times)))
    ids = [f"req_{number:016x}" for number in rng.integers(0, 2**63, len(times)).tolist()]
    inferences = [routed[i].record(ids[i], datetime.fromtimestamp(time, UTC)) for i, time in enumerate(times.tolist())]
    auto_routed = routed.decision == "auto_route"
    labelled = rng.random(len(times)) < np.where(auto_routed, _AUDIT_RATE, _FOLLOWUP_RATE)
    feedback = [
        {
            "request_id": ids[i],
            "resolved_intent": simulator.classes[truth[i]],
            "label_source": "audit" if auto_routed[i] else "user_followup",
        }
        for i in np.flatnonzero(labelled)
    ]
    return inferences, feedback
