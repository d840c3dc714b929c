"""What the stored requests say about the calibrator that served them."""

from calmon.schemas.times import HOUR_MS
from calmon.storage.session import Reader


def any_named(reader: Reader, model_version: str, start: int) -> bool:
    """Whether a request from the hour `start` on logs its calibrator. The sums cannot tell, as they also presume."""
    statement = "SELECT 1 FROM requests WHERE model_version = $1 AND time >= $2 AND calibrator IS NOT NULL LIMIT 1"
    return bool(reader.rows(statement, model_version, start * HOUR_MS))
