"""Checks on a record's bytes, before it is parsed."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.data.columns import flags, numbers, present
from calmon.monitor.reading.chunks import Chunk
from calmon.monitor.reading.verdicts import Verdicts
from calmon.schemas import limits

_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH = np.zeros(256, np.int8)
_DEPTH[list(b"[{")], _DEPTH[list(b"]}")] = 1, -1


def checked_text(chunk: Chunk, verdicts: Verdicts) -> pa.StringArray:
    """The records as text, with null for each that must not reach the JSON parser."""
    records = chunk.records
    for row, reason in chunk.refused.items():
        verdicts.reject_one(row, reason)
    verdicts.skip(~present(records))
    sizes = numbers(pc.binary_length(records).fill_null(0))
    verdicts.reject(sizes > limits.RECORD_BYTES + 2, f"the record is over the limit of {limits.RECORD_BYTES:,} bytes")
    if (long := np.flatnonzero((sizes > 2 * limits.NESTING) & verdicts.good)).size:
        data = np.frombuffer(records.take(long).buffers()[2], np.uint8)[: sizes[long].sum()]
        places = np.flatnonzero(data | 0x20 == ord("{"))  # that bit is all that tells [ from {
        openers = np.diff(np.searchsorted(places, sizes[long].cumsum()), prepend=0)
        for row in long[openers > limits.NESTING].tolist():
            if (
                _DEPTH[np.frombuffer(_STRINGS.sub(b"", records[row].as_py()), np.uint8)].cumsum().max(initial=0)
                > limits.NESTING
            ):
                verdicts.reject_one(row, f"the record is nested deeper than the limit of {limits.NESTING:,}")
    try:
        text = _good(records, verdicts).cast(pa.string())
    except pa.ArrowInvalid:
        for row, record in enumerate(records.to_pylist()):
            if record and record.decode(errors="ignore").encode() != record:
                verdicts.reject_one(row, "the record is not UTF-8 text")
        text = _good(records, verdicts).cast(pa.string())
    return pc.utf8_ltrim(text, "\ufeff") if flags(pc.starts_with(text, "\ufeff")).any() else text


def _good(records: pa.Array, verdicts: Verdicts) -> pa.Array:
    return records if verdicts.good.all() else records.take(pa.array(np.arange(len(records)), mask=~verdicts.good))
