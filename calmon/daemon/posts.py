"""HTTP bodies into the inbox. Bodies that arrive together are parsed and committed together."""

import queue
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from calmon.calibration.scores import Array
from calmon.data.parsed import Parsed
from calmon.errors import CalmonError
from calmon.monitor.inbox import Inbox
from calmon.monitor.reading.chunks import CHUNK_BYTES, Chunk
from calmon.monitor.reading.documents import document_chunk, json_shape
from calmon.schemas import limits
from calmon.schemas.records import STREAMS
from calmon.schemas.responses import Receipt, Reject

_ERRORS_SHOWN = 20
_TOO_LATE = "the request's hour was purged, so it cannot be told from a repeat; see retention_days"
# A CSV header is within this many bytes of a body's start.
_HEADER_BYTES = 1000


class TooLargeError(CalmonError):
    """A body is past a stated limit."""


def body_chunk(body: bytes, encoding: str) -> Chunk:
    """The records of an HTTP body with this Content-Encoding."""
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
    if not shape and (body.startswith(b"PAR1") or b"request_id" in body[:_HEADER_BYTES].partition(b"\n")[0]):
        raise CalmonError("the body must be JSON Lines; load CSV and Parquet files with `calmon ingest`")
    return document_chunk(body, "http") if shape == "document" else Chunk.of_lines(body, "http")


class _Post(NamedTuple):
    stream: str
    chunk: Chunk
    receipt: Future[Receipt]


class PostQueue:
    """Takes bodies from the server's event loop, and stores them on a thread of its own."""

    def __init__(self, inbox: Inbox, parse: Callable[[str, Chunk], Parsed], clock: Callable[[], float]) -> None:
        self._inbox = inbox
        self._parse = parse
        self._clock = clock
        self._queue: queue.SimpleQueue[_Post | None] = queue.SimpleQueue()

    def submit(self, stream: str, chunk: Chunk) -> Future[Receipt]:
        """Queue a body. The future resolves once its records are durable."""
        post = _Post(stream, chunk, Future())
        post.receipt.set_running_or_notify_cancel()
        self._queue.put(post)
        return post.receipt

    def wake(self) -> None:
        """Make `run` look at its stop event."""
        self._queue.put(None)

    def run(self, stop: threading.Event, report: Callable[[str | None], None]) -> None:
        """Store bodies until told to stop."""
        while not stop.is_set():
            posts = self._next_posts()
            try:
                self._store(posts)
            except Exception as error:  # each sender gets the error, and the next body gets a fresh try
                for post in posts:
                    post.receipt.set_exception(error)

    def _next_posts(self) -> list[_Post]:
        """Wait for one, and take those behind it, up to a chunk's worth."""
        taken = [self._queue.get()]
        size = 0
        while not self._queue.empty() and size < CHUNK_BYTES:
            post = self._queue.get()
            taken.append(post)
            size += post.chunk.records.nbytes if post else 0
        return [post for post in taken if post]

    def _store(self, posts: list[_Post]) -> None:
        by_stream = [mine for stream in STREAMS if (mine := [post for post in posts if post.stream == stream])]
        if not by_stream:
            return
        batches = [self._parse(mine[0].stream, _together(mine)) for mine in by_stream]
        late_rows = self._inbox.stage(batches, self._clock())
        for mine, batch, late in zip(by_stream, batches, late_rows, strict=True):
            late_records = np.flatnonzero(batch.good)[late]
            start = 0
            for post in mine:
                post.receipt.set_result(_receipt(batch, late_records, start, post.chunk))
                start += len(post.chunk)


def _together(posts: list[_Post]) -> Chunk:
    if len(posts) == 1:
        return posts[0].chunk
    records = pa.concat_arrays([post.chunk.records for post in posts])
    return Chunk(records, "http", np.concatenate([post.chunk.positions for post in posts]))


def _receipt(batch: Parsed, late_records: Array, start: int, body: Chunk) -> Receipt:
    """What became of the body whose records are the batch's from `start` on."""
    end = start + len(body)
    parsed = int(np.count_nonzero(batch.good[start:end]))
    if not len(batch.rejected) and not len(late_records):
        return Receipt(parsed, 0, [])
    first, last = np.searchsorted(batch.rejected, [start, end]).tolist()
    rejects = batch.rejects[first:last][:_ERRORS_SHOWN].select(["position", "reason"])
    errors = [Reject(reject["position"], reject["reason"]) for reject in rejects.to_pylist()]
    late = late_records[(late_records >= start) & (late_records < end)] - start
    errors += [Reject(line, _TOO_LATE) for line in body.positions[late[:_ERRORS_SHOWN]].tolist()]
    errors.sort(key=lambda error: error.line)
    return Receipt(parsed - len(late), last - first, errors[:_ERRORS_SHOWN], too_late=len(late))
