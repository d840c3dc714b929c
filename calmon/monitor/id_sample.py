"""Choosing the requests whose ids are kept as text. `storage.sampled_ids` says why these."""

import numpy as np
import pyarrow as pa

from calmon.calibration.scores import Array
from calmon.data.columns import categories, factorize, numbers
from calmon.schemas.times import HOUR_MS
from calmon.storage.sampled_ids import PER_HOUR


def has_lowest_key(rows: pa.Table) -> Array:
    """Which requests are among the `PER_HOUR` with the lowest keys in their hour and model version."""
    lowest = np.ones(len(rows), bool)
    if len(rows) <= PER_HOUR:
        return lowest
    versions = categories(rows["model_version"])
    hours = factorize(numbers(rows["time"]) // HOUR_MS * len(versions.names) + versions.codes)[1]
    keys = numbers(rows["key"])
    for hour in np.split(np.argsort(hours, kind="stable"), np.bincount(hours).cumsum()[:-1]):
        if len(hour) > PER_HOUR:
            lowest[hour[keys[hour].argpartition(PER_HOUR)[PER_HOUR:]]] = False
    return lowest
