"""Acknowledging quickly: a batch is made durable first, and joined a moment later.

What a crash leaves behind:
1. before `stage` commits: nothing, and the sender has no acknowledgement;
2. after it: the batch and its Kafka offsets, which `join_waiting` picks up at the next start;
3. after `join_waiting` commits: rows and sums, and no batch.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from calmon.data.parsed import Parsed
from calmon.errors import UnavailableError
from calmon.monitor.batching import BATCH_BYTES, batched
from calmon.monitor.pipeline import Pipeline
from calmon.storage.database import Transaction

_MOST_BYTES = 2 * BATCH_BYTES
_PATIENCE_SECONDS = 30


class Inbox:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._staging, self._changed = threading.Lock(), threading.Condition()
        self.load()

    def load(self) -> None:
        with self._staging:
            rows = self._pipeline.database.rows("SELECT id, batch FROM inbox ORDER BY id")
            self._waiting = [(number, Parsed.unpack(blob)) for number, blob in rows]
            self._last = rows[-1][0] if rows else 0

    def __len__(self) -> int:
        return sum(len(batch.rows) + len(batch.rejects) for _, batch in list(self._waiting))

    def stage(
        self, batches: Sequence[Parsed], now: float, extra_writes: Callable[[Transaction], object] | None = None
    ) -> None:
        """Returns once `batches` are durable. It waits while the join is far behind."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._bytes() < _MOST_BYTES, _PATIENCE_SECONDS):
                raise UnavailableError("the join is too far behind to take more records")
        batches = [replace(b, rows=self._pipeline.stamped(b.rows, now)) if b.kind == "feedback" else b for b in batches]
        with self._staging:
            numbered = list(enumerate(batches, self._last + 1))
            with self._pipeline.database.write(exclusive=False) as transaction:
                for number, batch in numbered:
                    transaction.rows("INSERT INTO inbox VALUES ($1, $2)", number, batch.pack())
                if extra_writes:
                    extra_writes(transaction)
            self._last += len(batches)
            with self._changed:
                self._waiting += numbered
                self._changed.notify_all()

    def join_waiting(self, now: float) -> None:
        """Join all that was staged before this call."""
        if not self._waiting:
            return
        with self._pipeline.database.lock:
            for group in batched([batch for _, batch in self._waiting]):
                last = self._waiting[len(group) - 1][0]
                self._pipeline.apply(group, now, lambda t, last=last: t.rows("DELETE FROM inbox WHERE id <= $1", last))  # type: ignore[misc]
                with self._changed:
                    del self._waiting[: len(group)]
                    self._changed.notify_all()

    def wait(self, seconds: float, full: bool = False) -> bool:
        """Until something is staged, or with `full` a whole transaction's worth."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._bytes() >= BATCH_BYTES if full else bool(self._waiting), seconds
            )

    def _bytes(self) -> int:
        return sum(batch.size for _, batch in self._waiting)
