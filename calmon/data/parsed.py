"""A parsed chunk, and its form in the inbox and between processes."""

from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
import pyarrow as pa

from calmon.calibration.scores import Array


@dataclass(frozen=True)
class Parsed:
    kind: str
    rows: pa.Table
    rejects: pa.Table
    good: Array
    """Which of the chunk's records are in `rows`."""
    rejected: Array
    """The index in the chunk of each reject."""
    empty: int = 0
    request_ids: tuple[str, ...] = ()
    """A few, to show beside labels that match nothing."""

    @cached_property
    def size(self) -> int:
        """Bytes in memory."""
        return self.rows.get_total_buffer_size() + self.rejects.get_total_buffer_size()

    def pack(self) -> bytes:
        return msgspec.msgpack.encode(
            (self.kind, _stream(self.rows), _stream(self.rejects), self.empty, self.request_ids)
        )

    @classmethod
    def unpack(cls, packed: bytes) -> "Parsed":
        """Which of the chunk's records each row came from is not kept."""
        kind, *streams, empty, ids = msgspec.msgpack.decode(packed)
        rows, rejects = (pa.ipc.open_stream(stream).read_all() for stream in streams)
        return cls(kind, rows, rejects, np.empty(0, bool), np.empty(0, np.intp), empty, tuple(ids))


def _stream(table: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue())
