"""A model's calibrators, as the CLI, the API and the dashboard list them."""

from collections.abc import Iterator
from typing import Any

from calmon.data.catalog import ModelVersion
from calmon.schemas.times import iso


def calibrator_rows(model: ModelVersion) -> Iterator[dict[str, Any]]:
    steps = model.state.activations
    for version, artifact in model.artifacts.items():
        turn = max((i for i, step in enumerate(steps) if step.version == version), default=None)
        if turn is None:
            status, reason = "proposed", ""
        elif turn == len(steps) - 1:
            status, reason = "pinned" if model.state.pinned else "active", steps[turn].reason
        elif steps[turn + 1].kind == "rollback":
            status, reason = "rolled_back", steps[turn + 1].reason
        else:
            status, reason = "replaced", steps[turn].reason
        yield {
            "model_version": artifact.model_version,
            "calibrator_version": version,
            "status": status,
            "baseline": version == model.state.baseline,
            "method": artifact.method,
            "temperature": artifact.temperature,
            "threshold": artifact.policy.threshold,
            "expected_coverage": model.references[version].coverage,
            "created_at": artifact.created_at,
            "activated_at": None if turn is None else iso(steps[turn].time),
            "reason": reason,
            "evidence": artifact.evidence,
        }
