"""The serving-side client. It loads no DuckDB, Kafka or web-server code."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from math import exp, isfinite, nan
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from calmon.calibration.calibrators import calibrate
from calmon.calibration.policy import Decider
from calmon.calibration.sample import Categories
from calmon.calibration.scores import LOGIT_LIMIT, binary_logits, top_two
from calmon.client.following import Follower, log
from calmon.client.routed import Routed, RoutedBatch
from calmon.errors import CalmonError
from calmon.schemas.artifact import Artifact
from calmon.schemas.records import DECISIONS

_FEW_CLASSES = 30  # up to here, plain Python beats the fixed cost of calling numpy
_DECISIONS = np.array(DECISIONS, object)


class _Serving:
    """One artifact, prepared. A call reads the router's current one once, so it never mixes two."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.decider = Decider(artifact.policy, artifact.classes)
        self.names, self.thresholds = np.array(artifact.classes, object), np.array(self.decider.thresholds)
        self.beta = 1 / artifact.temperature if artifact.temperature else None

    def batch(self, logits: ArrayLike, segments: Mapping[str, Iterable[Any]]) -> RoutedBatch:
        artifact, scores = self.artifact, np.asarray(logits, float)
        if scores.ndim != 2 or scores.shape[1] != len(artifact.classes):
            raise ValueError(f"expected {len(artifact.classes)} logits for each request, got shape {scores.shape}")
        if not np.isfinite(scores).all():
            if not np.isfinite(scores.max(1)).all():
                raise ValueError("logits must be finite numbers; only -inf, for a masked class, is allowed")
            scores = np.maximum(scores, -LOGIT_LIMIT)
        values = {
            name: column.tolist() if isinstance(column, np.ndarray) else list(column)
            for name, column in segments.items()
        }
        if any(len(column) != len(scores) for column in values.values()):
            raise ValueError("each segment needs one value for each request")
        by = getattr(artifact.parameters, "by", None)
        groups = {name: Categories.of(column) for name, column in values.items() if name == by}
        two = top_two(calibrate(artifact.parameters, scores, artifact.classes, groups))
        margin = two.margin
        return RoutedBatch(
            intent=self.names[two.top],
            confidence=two.confidence,
            margin=margin,
            decision=_DECISIONS[self.decider.many(two.top, two.confidence, margin)],
            calibrator_version=artifact.calibrator_version,
            second_intent=self.names[two.second],
            second_confidence=two.second_confidence,
            threshold=self.thresholds[two.top],
            model_version=artifact.model_version,
            logits=scores,
            segments=values,
        )


class Router:
    """Turns raw logits into a routing decision with the active calibrator. Safe to share between threads."""

    def __init__(self, artifact: Artifact) -> None:
        """Serve one fixed artifact. `connect` makes a router that follows swaps."""
        self._serving = _Serving(artifact)
        self._closed = threading.Event()

    @classmethod
    def connect(
        cls,
        source: str | Path,
        model_version: str,
        *,
        token: str | None = None,
        poll_seconds: float = 2.0,
        cache_dir: str | Path | None = None,
    ) -> Self:
        """Follow a monitor's URL, its state folder, or an artifact file.

        This call waits for the first calibrator, and takes the cached one if the source has none to give. Later ones
        arrive on a background thread, which keeps the last good one whatever goes wrong.
        """

        def follow() -> None:
            if (alive := reference()) and not alive._closed.is_set():
                follower = Follower(source, model_version, token, cache_dir)
                arguments = (reference, follower, alive._closed, poll_seconds)
                threading.Thread(target=_follow, args=arguments, name="calmon-router", daemon=True).start()

        first = Follower(source, model_version, token, cache_dir)
        try:
            router = cls(first.first())
        finally:
            first.close()
        reference = weakref.ref(router)
        follow()
        if hasattr(os, "register_at_fork"):  # a pre-forking server's workers inherit no threads
            os.register_at_fork(after_in_child=follow)
        return router

    @property
    def artifact(self) -> Artifact:
        return self._serving.artifact

    @property
    def calibrator_version(self) -> str:
        return self.artifact.calibrator_version

    @property
    def temperature(self) -> float | None:
        return self.artifact.temperature

    def route(self, logits: Any, segments: Mapping[str, Any] | None = None) -> Routed:
        """Route one request. `logits` are in class order, or a map by class name."""
        serving = self._serving
        artifact, beta = serving.artifact, serving.beta
        classes = artifact.classes
        if isinstance(logits, np.ndarray):
            values = logits.tolist() if logits.size <= _FEW_CLASSES else logits.astype(float)
        elif hasattr(logits, "tolist"):
            values = logits.tolist()
        else:
            values = _in_order(logits, classes) if hasattr(logits, "keys") else list(logits)
        if beta and len(values) == len(classes):
            top, second, odds, total = (_scan_few if len(classes) <= _FEW_CLASSES else _scan_many)(values, beta)
            if isfinite(total) and 0 < odds < 1:  # ties, extremes and faulty logits take the general path
                confidence, runner_up = 1 / total, odds / total
                margin = confidence - runner_up
                # The nudge matches the rounding in `top_two`, so a value on a threshold is decided as in a batch.
                decision = DECISIONS[serving.decider.one(top, confidence + 5e-13, margin + 5e-13)]
                return Routed(
                    classes[top],
                    confidence,
                    margin,
                    decision,
                    artifact.calibrator_version,
                    classes[second],
                    runner_up,
                    serving.decider.thresholds[top],
                    artifact.model_version,
                    values,
                    segments,
                )
        return serving.batch([values], {name: [value] for name, value in (segments or {}).items()})[0]

    def route_score(self, score: float, segments: Mapping[str, Any] | None = None) -> Routed:
        """Route one request of a binary model, from the uncalibrated probability of its positive class."""
        if len(self.artifact.classes) != 2:
            raise ValueError(f"one score is for a binary model, and this one has {len(self.artifact.classes)} classes")
        if not 0 <= score <= 1:
            raise ValueError(f"a score is a probability, not {score}")
        return self.route(binary_logits(np.array(score, float)), segments)

    def route_batch(self, logits: ArrayLike, segments: Mapping[str, Iterable[Any]] | None = None) -> RoutedBatch:
        """Route a matrix of logits, one row per request."""
        return self._serving.batch(logits, segments or {})

    def close(self) -> None:
        """Stop following. Routing goes on with the last calibrator."""
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _scan_few(logits: Any, beta: float) -> tuple[int, int, float, float]:
    """The top two classes, and the second's and all classes' probability as multiples of the top one's."""
    ranked = sorted(logits)
    best, total = ranked[-1], 0.0
    for logit in logits:
        total += exp((logit - best) * beta) if logit <= best else nan
    return logits.index(best), logits.index(ranked[-2]), exp(min(ranked[-2] - best, 0) * beta), total


def _scan_many(logits: Any, beta: float) -> tuple[int, int, float, float]:
    """The same, in numpy."""
    logits = np.asarray(logits)
    best = logits.item(top := logits.argmax())
    if not isfinite(best):
        return 0, 0, nan, nan
    odds = np.exp((logits - best) * beta)
    odds[top] = 0
    return top, (second := odds.argmax()), odds.item(second), 1 + float(np.add.reduce(odds))


def _in_order(logits: Mapping[Any, float], classes: Sequence[str]) -> list[float]:
    named = {str(name): value for name, value in logits.items()}
    if named.keys() != set(classes):
        raise ValueError(
            f"the logits' names differ from the classes in: {', '.join(sorted(named.keys() ^ set(classes)))}"
        )
    return [named[name] for name in classes]


def _follow(reference: "weakref.ref[Router]", follower: Follower, closed: threading.Event, seconds: float) -> None:
    problem = ""
    while not closed.wait(seconds) and (router := reference()):
        try:
            if (artifact := follower.changed()) and artifact != router.artifact:
                if artifact.classes != router.artifact.classes:
                    raise CalmonError("the new calibrator has other classes; restart the service to accept it")
                router._serving = _Serving(artifact)
                log.info("now serving calibrator %s", artifact.calibrator_version)
            problem = ""
        except Exception as error:  # this thread must outlive any fault, or the router would stop following
            if str(error) != problem:
                log.warning("keeping calibrator %s: %s", router.calibrator_version, problem := str(error))
        del router
    follower.close()
