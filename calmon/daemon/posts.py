"""HTTP bodies into the inbox. Bodies that arrive together are parsed and committed together."""

import queue
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from calmon.data.parsed import Parsed
from calmon.errors import CalmonError
from calmon.monitor.inbox import Inbox
from calmon.monitor.reading.chunks import CHUNK_BYTES, Chunk
from calmon.monitor.reading.documents import document_chunk, json_shape
from calmon.schemas import limits
from calmon.schemas.records import STREAMS

_ERRORS_SHOWN = 20


class TooLargeError(CalmonError):
    pass


def body_chunk(body: bytes, encoding: str) -> Chunk:
    if encoding == "gzip":
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
        try:
            body = inflater.decompress(body, limits.BODY_BYTES + 1)
        except zlib.error as error:
            raise CalmonError(f"the body is not gzip: {error}") from None
        if len(body) <= limits.BODY_BYTES and (inflater.unused_data or not inflater.eof):
            raise CalmonError("the body is not one whole gzip stream")
    elif encoding not in ("", "identity"):
        raise CalmonError("the only Content-Encoding taken is gzip")
    if len(body) > limits.BODY_BYTES or (len(body) > limits.BODY_RECORDS and body.count(b"\n") > limits.BODY_RECORDS):
        raise TooLargeError(f"a body is limited to {limits.BODY_BYTES:,} bytes and {limits.BODY_RECORDS:,} lines")
    shape = json_shape(body)
    if not shape and (body.startswith(b"PAR1") or b"request_id" in body[:1000].partition(b"\n")[0]):
        raise CalmonError("the body must be JSON Lines; load CSV and Parquet files with `calmon ingest`")
    return document_chunk(body, "http") if shape == "document" else Chunk.of_lines(body, "http")


class _Waiting(NamedTuple):
    stream: str
    chunk: Chunk
    done: Future[dict[str, Any]]


class PostQueue:
    def __init__(self, inbox: Inbox, parse: Callable[[str, Chunk], Parsed], clock: Callable[[], float]) -> None:
        self._inbox, self._parse, self._clock = inbox, parse, clock
        self._queue: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()

    def submit(self, stream: str, chunk: Chunk) -> Future[dict[str, Any]]:
        """The future resolves to the response once the records are durable."""
        waiting = _Waiting(stream, chunk, Future())
        waiting.done.set_running_or_notify_cancel()
        self._queue.put(waiting)
        return waiting.done

    def wake(self) -> None:
        self._queue.put(None)

    def run(self, stop: threading.Event, report: Callable[[str | None], None]) -> None:
        while not stop.is_set():
            group, size = [self._queue.get()], 0
            while not self._queue.empty() and size < CHUNK_BYTES:
                group.append(waiting := self._queue.get())
                size += waiting.chunk.records.nbytes if waiting else 0
            bodies = [waiting for waiting in group if waiting]
            try:
                self._store(bodies)
            except Exception as error:  # each sender gets the error, and the next body gets a fresh try
                for waiting in bodies:
                    waiting.done.set_exception(error)

    def _store(self, bodies: list[_Waiting]) -> None:
        parsed = []
        for stream in STREAMS:
            if mine := [waiting for waiting in bodies if waiting.stream == stream]:
                chunk = mine[0].chunk
                if len(mine) > 1:
                    records = pa.concat_arrays([waiting.chunk.records for waiting in mine])
                    chunk = Chunk(records, "http", np.concatenate([waiting.chunk.positions for waiting in mine]))
                parsed.append((mine, self._parse(stream, chunk)))
        if parsed:
            self._inbox.stage([batch for _, batch in parsed], self._clock())
        for mine, batch in parsed:
            start = 0
            for waiting in mine:
                waiting.done.set_result(_response(batch, start, start := start + len(waiting.chunk)))


def _response(batch: Parsed, start: int, end: int) -> dict[str, Any]:
    first, last = np.searchsorted(batch.rejected, [start, end]).tolist() if len(batch.rejected) else (0, 0)
    shown = (
        batch.rejects.slice(first, min(last - first, _ERRORS_SHOWN)).select(["position", "reason"]).to_pylist()
        if last > first
        else []
    )
    errors = [{"line": reject["position"], "reason": reject["reason"]} for reject in shown]
    return {"accepted": int(np.count_nonzero(batch.good[start:end])), "rejected": last - first, "errors": errors}
