"""The 64-bit key that stands for a request id.

Stored rows are matched by it, so the function is part of the database format. That rules out DuckDB's `hash`, which
may change between its releases; its `md5` would take as long as half of the parsing.
"""

import numpy as np
import pyarrow as pa

from calmon.calibration.scores import Array

_WORD_BYTES = 8
# For each number of bytes, the mask that keeps so many of a little-endian word.
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(_WORD_BYTES + 1)], np.uint64)


def keys_of(ids: pa.StringArray) -> Array:
    """Each id's key: its length and then its bytes, a word at a time, folded through SplitMix64."""
    if not len(ids):
        return np.empty(0, np.uint64)
    _, offsets, data = ids.buffers()
    bounds = np.frombuffer(offsets, np.int32)[ids.offset : ids.offset + len(ids) + 1]
    starts = bounds[:-1]
    lengths = np.diff(bounds)
    # Overlapping words, one starting at each byte, so that indexing reads a word from anywhere.
    padded = data.to_pybytes() + bytes(_WORD_BYTES)
    words = np.ndarray((len(padded) - _WORD_BYTES + 1,), "<u8", padded, strides=(1,))
    keys = _mixed(lengths.astype(np.uint64))
    for done in range(0, lengths.max(), _WORD_BYTES):
        rows = slice(None) if done < lengths.min() else np.flatnonzero(lengths > done)
        own_bytes = _MASKS[np.minimum(lengths[rows] - done, _WORD_BYTES)]
        word = words[starts[rows] + done] & own_bytes
        keys[rows] = _mixed(keys[rows] ^ word)
    return keys


def _mixed(keys: Array) -> Array:
    """One step of SplitMix64, with that generator's own constants and shifts."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
