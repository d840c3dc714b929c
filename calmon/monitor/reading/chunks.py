"""A run of raw JSON records from one source, with where each came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import pyarrow as pa

from calmon.calibration.scores import Array
from calmon.schemas import limits

CHUNK_BYTES = 4 << 20
CHUNK_RECORDS = 100_000

Envelope = dict[str, str]
"""A Kafka message's `@key` and `@header.NAME` values."""


@dataclass(frozen=True)
class Chunk:
    records: pa.Array
    """Binary. A null is a tombstone."""
    source: str
    positions: Array
    """Line numbers, row numbers or offsets."""
    envelope: Callable[[int], Envelope] | None = None
    refused: dict[int, str] = field(default_factory=dict)
    """Rows that the source already knows to be bad, and why."""

    def __len__(self) -> int:
        return len(self.records)

    @classmethod
    def of(cls, records: Sequence[bytes | None], source: str, first: int = 1) -> "Chunk":
        return cls(pa.array(records, pa.binary()), source, np.arange(first, first + len(records)))

    @classmethod
    def of_lines(cls, data: bytes, source: str, first: int = 1) -> "Chunk":
        """JSON Lines, without copying them. The last line needs no newline."""
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 10) + 1
        offsets = np.concatenate([[0], ends, [len(data)] if data and not data.endswith(b"\n") else []]).astype(np.int32)
        count = len(offsets) - 1
        records = pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
        return cls(records, source, np.arange(first, first + count))

    def take(self, rows: Array) -> "Chunk":
        """These rows alone, without the source's refusals."""
        envelope = self.envelope
        return Chunk(
            self.records.take(rows), self.source, self.positions[rows], envelope and (lambda i: envelope(rows[i]))
        )

    def split(self, size: int = CHUNK_RECORDS) -> Iterator["Chunk"]:
        """Only for a chunk of lines, which has no envelope or refusals."""
        for start in range(0, len(self), size):
            yield Chunk(self.records[start : start + size], self.source, self.positions[start : start + size])


def line_chunks(stream: IO[bytes], source: str) -> Iterator[Chunk]:
    """Cut a stream at line ends. Of a line past the limit, only enough to refuse it is held."""
    line = 1
    while data := stream.read(CHUNK_BYTES):
        if not data.endswith(b"\n"):
            data += (rest := stream.readline(limits.RECORD_BYTES + 3))
            while rest and not rest.endswith(b"\n"):
                rest = stream.readline(CHUNK_BYTES)
        chunk = Chunk.of_lines(data, source, line)
        line += len(chunk)
        yield from chunk.split()
