"""The 64-bit key that stands for a request id.

Stored rows are matched by it, so the function is part of the database format. That rules out DuckDB's `hash`, which
may change between its releases; its `md5` would take as long as half of the parsing.
"""

import numpy as np
import pyarrow as pa

from calmon.calibration.scores import Array

_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)


def keys_of(ids: pa.StringArray) -> Array:
    """Fold each id's length and bytes, eight at a time, through the SplitMix64 finaliser."""
    if not len(ids):
        return np.empty(0, np.uint64)
    _, offsets, data = ids.buffers()
    bounds = np.frombuffer(offsets, np.int32)[ids.offset : ids.offset + len(ids) + 1]
    padded = data.to_pybytes() + bytes(8)
    words = np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,))
    starts, lengths = bounds[:-1], np.diff(bounds)
    keys = _mixed(lengths.astype(np.uint64))
    for done in range(0, lengths.max(), 8):
        rows = slice(None) if done < lengths.min() else np.flatnonzero(lengths > done)
        keys[rows] = _mixed(keys[rows] ^ (words[starts[rows] + done] & _MASKS[np.minimum(lengths[rows] - done, 8)]))
    return keys


def _mixed(keys: Array) -> Array:
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
