"""Files of any supported kind, as chunks of records."""

import glob
import io
import json
import lzma
import os
import shutil
import sys
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import local
from typing import IO, Any

import numpy as np
import pyarrow as pa
from xopen import xopen

from calmon.data.catalog import Catalog
from calmon.data.parsed import Parsed
from calmon.errors import CalmonError
from calmon.monitor.reading.chunks import CHUNK_RECORDS, Chunk, line_chunks
from calmon.monitor.reading.documents import document_chunk, json_shape
from calmon.monitor.reading.mapping import FieldMap
from calmon.monitor.reading.parser import Parser
from calmon.monitor.reading.tables import Layout
from calmon.schemas import limits
from calmon.schemas.config import Config

STDIN = "-"
_HEAD_BYTES = 1 << 20
_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".log"}

Progress = Callable[[int], object]


def expand(patterns: Iterable[str]) -> list[str]:
    """The files that paths, folders and globs name. One that names none is an error."""
    paths: list[str] = []
    for pattern in patterns:
        if os.path.isdir(pattern):
            inside = (
                path for path in Path(pattern).rglob("[!._~]*") if _DATA_SUFFIXES & {s.lower() for s in path.suffixes}
            )
            found = [str(path) for path in inside if path.is_file()]
        elif pattern == STDIN or os.path.exists(pattern):
            found = [pattern]
        else:
            found = [path for path in glob.glob(os.path.expanduser(pattern), recursive=True) if os.path.isfile(path)]
        if not found:
            raise CalmonError(f"{pattern}: no such file")
        paths += sorted(found)
    return paths


def file_chunks(path: str, kind: str, config: Config, progress: Progress | None = None) -> Iterator[Chunk]:
    """The kind of file, and its compression, are told from its content. `progress` is given bytes as they are read."""
    source, fields = "stdin" if path == STDIN else os.fsencode(path).decode(errors="replace"), FieldMap(kind, config)
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if path == STDIN else stack.enter_context(open(path, "rb"))
            stream: Any = stack.enter_context(xopen(raw, "rb", threads=0))
            done = 0
            for chunk in _chunks(stream, source, fields):
                if progress and raw.seekable() and not raw.closed:
                    progress(raw.tell() - done)
                    done = raw.tell()
                yield chunk
    except (CalmonError, OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise CalmonError(f"{source}: {getattr(error, 'strerror', None) or error}") from None


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)  # type: ignore[attr-defined]


def _chunks(stream: IO[bytes], source: str, fields: FieldMap) -> Iterator[Chunk]:
    head = stream.read(_HEAD_BYTES)
    stream = io.BufferedReader(_Rewound(head, stream), 1 << 16)
    if head.startswith(b"PAR1"):
        yield from _parquet_chunks(stream, source, fields)
    elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CalmonError("it is a workbook or a zip archive; save the sheet as CSV, or unpack the archive")
    elif shape := json_shape(head):
        encoding = json.detect_encoding(head)
        if not encoding.startswith("utf-8"):
            stream = io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8"))
        if shape == "lines":
            yield from line_chunks(stream, source)
        elif len(document := stream.read(limits.JSON_DOCUMENT_BYTES + 1)) > limits.JSON_DOCUMENT_BYTES:
            raise CalmonError(f"JSON that is not one record a line is limited to {limits.JSON_DOCUMENT_BYTES:,} bytes")
        else:
            yield from document_chunk(document, source).split()
    else:
        from calmon.monitor.reading.delimited import csv_chunks  # its imports are slow, and JSON needs none

        whole_lines = head if len(head) < _HEAD_BYTES or b"\x00" in head else head.rpartition(b"\n")[0]
        yield from csv_chunks(stream, whole_lines, source, fields)


def _parquet_chunks(stream: IO[bytes], source: str, fields: FieldMap) -> Iterator[Chunk]:
    import pyarrow.parquet as pq

    # Parquet is read from its end, which a pipe or a compressed file cannot offer.
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        file, first = pq.ParquetFile(copy), 1
        layout = Layout(file.schema_arrow.names, fields)
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        values = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
        for batch in file.iter_batches(min(max(500_000 * file.metadata.num_rows // max(values, 1), 1), CHUNK_RECORDS)):
            yield Chunk(layout.records(batch.columns), source, np.arange(first, first + len(batch)))
            first += len(batch)


def parse_ahead(chunks: Iterable[Chunk], kind: str, config: Config, catalog: Catalog, now: float) -> Iterator[Parsed]:
    """Parse on other threads, a few chunks ahead of the caller, in order."""
    workers, mine = min(os.cpu_count() or 1, 4), local()
    pending: deque[Future[Parsed]] = deque()

    def parse(chunk: Chunk) -> Parsed:
        if not hasattr(mine, "parser"):
            mine.parser = Parser(kind, config)
        return mine.parser.parse(chunk, catalog, now)

    with ThreadPoolExecutor(workers) as pool:
        for chunk in chunks:
            pending.append(pool.submit(parse, chunk))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
