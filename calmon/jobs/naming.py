"""The names that calmon gives calibrators, such as `calmon_v3_9f2c41`.

Logs name the calibrator that served them, so a name must never stand for two. The number orders them for people. It
starts again in a new or restored state folder, so a digest of the content follows it.
"""

import hashlib
import re

import msgspec

from calmon.data.catalog import ModelVersion
from calmon.schemas.artifact import Artifact

_ISSUED = re.compile(r"calmon_v(\d+)(_[0-9a-f]+)?")
# Two calibrators with one number then share a name once in 16 million.
_DIGEST_DIGITS = 6


def issued_name(artifact: Artifact, model: ModelVersion | None) -> str:
    """A name for a new calibrator of this model version."""
    known = [*model.artifacts, *model.state.former_temperatures] if model else []
    number = max((int(match[1]) for name in known if (match := _ISSUED.fullmatch(name))), default=0) + 1
    content = msgspec.json.encode([artifact.classes, artifact.parameters, artifact.policy], order="sorted")
    return f"calmon_v{number}_{hashlib.sha256(content).hexdigest()[:_DIGEST_DIGITS]}"


def issued_temperatures(model: ModelVersion) -> dict[str, float | None]:
    """The temperature behind each name that calmon ever gave for this model version; None for other calibrators."""
    current = {name: artifact.temperature for name, artifact in model.artifacts.items() if _ISSUED.fullmatch(name)}
    return model.state.former_temperatures | current
