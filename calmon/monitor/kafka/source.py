"""Reading the two topics into the inbox.

Offsets are stored in the transaction that stores their records, and every connection starts from the stored ones. The
consumer group's offsets are written only so that lag tools can see them.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError, OffsetOutOfRangeError

from calmon.data.history import Gap
from calmon.data.parsed import Parsed
from calmon.errors import UnavailableError
from calmon.monitor.inbox import Inbox
from calmon.monitor.kafka.client import TIMEOUT_MS, connection
from calmon.monitor.reading.chunks import Chunk, Envelope
from calmon.schemas.config import Kafka
from calmon.storage.database import Database, Transaction
from calmon.storage.offsets import PROGRESS, TopicProgress, add_gaps

log = logging.getLogger(__name__)

REFRESH_SECONDS = 5.0
BEHIND_SECONDS = 60.0
_POLL_RECORDS = 30_000
_BATCHES_AHEAD = 2
_GATHER_SECONDS = 0.25


class KafkaSource:
    def __init__(
        self,
        settings: Kafka,
        database: Database,
        inbox: Inbox,
        parse: Callable[[str, Chunk], Parsed],
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._database, self._inbox, self._parse, self._clock = settings, database, inbox, parse, clock
        self._streams = {settings.inference_topic: "inference", settings.feedback_topic: "feedback"}
        self.lag: dict[str, int] = {}
        self._goal: tuple[float, dict[TopicPartition, int]] | None = None
        self._reached_at: float | None = None
        self._tried = False
        self._stored: dict[TopicPartition, int] = {}

    def has_backlog(self, now: float) -> bool:
        """Whether a backlog is being read. Rules wait for it, so that they do not judge half of a past incident."""
        if self._goal is None:
            return not self._tried
        # Under steady traffic a goal is set and reached every few seconds.
        return self._reached_at is None or now - self._reached_at > BEHIND_SECONDS

    def run(self, stop: threading.Event, report: Callable[[str | None], None]) -> None:
        """Read until told to stop. On any fault this raises, and the next call starts from what was stored."""
        try:
            options = connection(self._settings)
            with (
                closing(KafkaAdminClient(**options)) as admin,
                ThreadPoolExecutor(1, "calmon-kafka-stage") as self._stager,
            ):
                self._consumer = KafkaConsumer(
                    **options,
                    group_id=self._settings.group,
                    enable_auto_commit=False,
                    auto_offset_reset="none",
                    isolation_level="read_committed",
                    allow_auto_create_topics=False,
                    max_partition_fetch_bytes=2 << 20,
                    fetch_max_bytes=16 << 20,
                    metrics_enabled=False,
                )
                try:
                    self._read(admin, stop, report)
                finally:
                    self._consumer.close(autocommit=False, timeout_ms=1000)
        except (KafkaError, OSError) as error:
            raise UnavailableError(f"Kafka at {','.join(self._settings.brokers)}: {error}") from None
        finally:
            self._tried = True

    def _read(self, admin: KafkaAdminClient, stop: threading.Event, report: Callable[[str | None], None]) -> None:
        self._progress = PROGRESS.read(self._database)
        self._staging: deque[Future[None]] = deque()
        self._committed: dict[TopicPartition, int] = {}
        self._stored, refreshed = self._offsets(), 0.0
        while not stop.is_set():
            if self._clock() - refreshed >= REFRESH_SECONDS:
                report(self._refresh(admin))
                refreshed, self._tried = self._clock(), True
            if not self._consumer.assignment():
                stop.wait(0.5)
                continue
            try:
                self._poll()
            except OffsetOutOfRangeError:
                refreshed = 0.0
        self._finish_staging()
        self._commit_to_group()

    def _poll(self) -> None:
        """Gather for a moment, so that a trickle does not become a transaction for each record."""
        gathered: dict[TopicPartition, list[Any]] = {}
        deadline, size, volume = self._clock() + _GATHER_SECONDS, 0, 0
        try:
            while size < _POLL_RECORDS and volume < 16 << 20 and (left := deadline - self._clock()) > 0:
                for partition, records in self._consumer.poll(left * 1000, _POLL_RECORDS).items():
                    gathered.setdefault(partition, []).extend(records)
                    size, volume = size + len(records), volume + len(records) * records[0].serialized_value_size
        finally:
            before = self._offsets()
            for partition in self._consumer.assignment():
                # The position also passes transaction markers and aborted records, which are never returned.
                if (position := self._consumer.position(partition, TIMEOUT_MS)) is not None:
                    self._progress[partition.topic].offsets[partition.partition] = position
                elif partition in gathered:
                    self._progress[partition.topic].offsets[partition.partition] = gathered[partition][-1].offset + 1
            if gathered or self._offsets() != before:
                self._stage([(self._streams[p.topic], _chunk(p, records)) for p, records in gathered.items()])
        self._finish_staging(leave=_BATCHES_AHEAD + 1)

    def _stage(self, chunks: Sequence[tuple[str, Chunk]], gaps: Sequence[Gap] = ()) -> None:
        """Batches are stored in order while the next is polled. A failed one stops all that would follow it."""
        progress, offsets = (
            {topic: TopicProgress(p.topic_id, dict(p.offsets)) for topic, p in self._progress.items()},
            self._offsets(),
        )

        def note(transaction: Transaction) -> None:
            PROGRESS.write(transaction, progress)
            if gaps:
                add_gaps(transaction, gaps)

        def store(earlier: Sequence[Future[None]]) -> None:
            for batch in earlier:
                batch.result()
            self._inbox.stage([self._parse(stream, chunk) for stream, chunk in chunks], self._clock(), note)
            self._stored = offsets
            self._check_goal()

        self._finish_staging(leave=_BATCHES_AHEAD)
        self._staging.append(self._stager.submit(store, list(self._staging)))

    def _finish_staging(self, leave: int = 0) -> None:
        """A failed batch stays at the head, so that nothing after it is ever stored."""
        while len(self._staging) > leave or (self._staging and self._staging[0].done()):
            self._staging[0].result()
            self._staging.popleft()

    def _refresh(self, admin: KafkaAdminClient) -> str | None:
        """Follow new partitions and recreated topics, and measure the lag. Returns what is wrong, if anything."""
        self._finish_staging()
        present = [topic for topic in admin.list_topics() if topic in self._streams]
        topics = [topic for topic in (admin.describe_topics(present) if present else ()) if topic["partitions"]]
        partitions = [
            TopicPartition(topic["name"], part["partition_index"]) for topic in topics for part in topic["partitions"]
        ]
        known, gaps, now = self._offsets(), [], self._clock()
        for topic in topics:
            name, topic_id = topic["name"], str(topic.get("topic_id"))
            if (old := self._progress.get(name)) is None or old.topic_id != topic_id:
                self._progress[name] = TopicProgress(topic_id)
                gaps += [
                    Gap(now, f"The topic {name} was recreated; what was unread in the old one is lost.", None)
                ] * bool(old)
        reassign = set(partitions) != self._consumer.assignment()
        if reassign:
            self._consumer.assign(partitions)
        ends = self._consumer.end_offsets(partitions, TIMEOUT_MS) if partitions else {}
        firsts = self._consumer.beginning_offsets(partitions, TIMEOUT_MS) if partitions else {}
        for partition, first in firsts.items():
            offsets, where = self._progress[partition.topic].offsets, f"{partition.topic}/{partition.partition}"
            offset = offsets.setdefault(partition.partition, first)
            if offset < first:
                gaps.append(
                    Gap(
                        now,
                        f"{first - offset:,} offsets of {where} were deleted before they were read.",
                        first - offset,
                    )
                )
            elif offset > ends[partition]:
                gaps.append(
                    Gap(now, f"{where} ends {offset - ends[partition]:,} offsets before where it was read to.", None)
                )
            if not first <= offset <= ends[partition]:
                offsets[partition.partition] = first
            if reassign or known.get(partition) != offsets[partition.partition] or gaps:
                self._consumer.seek(partition, offsets[partition.partition])
        for gap in gaps:
            log.error("%s", gap.description)
        if gaps or self._offsets() != known:
            self._stage([], gaps)
            self._finish_staging()
        self.lag = {topic: sum(ends[p] - self._stored[p] for p in partitions if p.topic == topic) for topic in present}
        if self._goal is None or gaps or self._goal[1].keys() != ends.keys():
            self._goal = (now, ends)
        self._check_goal()
        self._commit_to_group()
        missing = self._streams.keys() - {topic["name"] for topic in topics}
        return f"the topic {' and the topic '.join(sorted(missing))} does not exist" if missing else None

    def _check_goal(self) -> None:
        if (goal := self._goal) and all(self._stored.get(partition, 0) >= end for partition, end in goal[1].items()):
            self._goal, self._reached_at = None, goal[0]

    def _offsets(self) -> dict[TopicPartition, int]:
        return {
            TopicPartition(topic, number): offset
            for topic, p in self._progress.items()
            for number, offset in p.offsets.items()
        }

    def _commit_to_group(self) -> None:
        offsets = {
            partition: offset for partition, offset in self._stored.items() if partition in self._consumer.assignment()
        }
        if offsets and offsets != self._committed:
            marks = {partition: OffsetAndMetadata(offset, "", -1) for partition, offset in offsets.items()}
            try:
                self._consumer.commit(marks, 1000)
                self._committed = offsets
            except KafkaError as error:
                log.debug("the consumer group's offsets were not updated: %s", error)


def _chunk(partition: TopicPartition, records: list[Any]) -> Chunk:
    values = list(map(attrgetter("value"), records))
    if records[-1].offset - records[0].offset + 1 == len(records):
        offsets = np.arange(records[0].offset, records[-1].offset + 1)
    else:
        offsets = np.array([record.offset for record in records])
    source = f"kafka:{partition.topic}/{partition.partition}"
    return Chunk(pa.array(values, pa.binary()), source, offsets, partial(_envelope, records))


def _envelope(records: list[Any], row: int) -> Envelope:
    parts = [("@key", records[row].key), *((f"@header.{name}", value) for name, value in records[row].headers)]
    return {name: value.decode(errors="backslashreplace") for name, value in parts if value is not None}
