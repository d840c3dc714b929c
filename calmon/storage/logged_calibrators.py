"""What the stored requests say about the calibrator that served them."""

import pyarrow as pa

from calmon.schemas.times import HOUR_MS
from calmon.storage.requests import typed
from calmon.storage.session import Reader

_UNNAMED_WITH_BOTH_SCORES = """
    FROM requests WHERE model_version = $1 AND time >= $2
    AND calibrator IS NULL AND confidence IS NOT NULL AND logits IS NOT NULL"""


def any_named(reader: Reader, model_version: str, start: int) -> bool:
    """Whether a request from the hour `start` on logs its calibrator. The sums cannot tell, as they also presume."""
    statement = "SELECT 1 FROM requests WHERE model_version = $1 AND time >= $2 AND calibrator IS NOT NULL LIMIT 1"
    return bool(reader.rows(statement, model_version, start * HOUR_MS))


def latest_unnamed(reader: Reader, model_version: str, since: float, most: int) -> pa.Table:
    """The newest requests since a time that log both logits and a confidence, but no calibrator."""
    query = f"{_UNNAMED_WITH_BOTH_SCORES} ORDER BY time DESC LIMIT {most}"
    return typed(reader.table(query, model_version, int(1000 * since)))


def sampled_unnamed(reader: Reader, model_version: str, since: float, most: int) -> pa.Table:
    """A random part of the same requests. A key is a hash, so the lowest ones are as good as any."""
    query = f"{_UNNAMED_WITH_BOTH_SCORES} ORDER BY key LIMIT {most}"
    return typed(reader.table(query, model_version, int(1000 * since)))
