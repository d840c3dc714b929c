"""The store: parsed batches go in, and rows and sums change together in one transaction."""

import threading
from collections.abc import Callable, Iterable, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from calmon.data.catalog import Catalog, ModelVersion, Reference, VersionState
from calmon.data.columns import SEGMENT, categories, lengths_of, numbers, present, replaced, stacked
from calmon.data.parsed import Parsed
from calmon.monitor import quarantine
from calmon.monitor.aggregate import AggregateSettings, Aggregator
from calmon.monitor.batching import BATCH_BYTES, HOUR_SIZES, hour_ranges
from calmon.monitor.derive import for_storage
from calmon.monitor.join import Join, as_requests
from calmon.monitor.queries import SUMMED, StoredHistory
from calmon.monitor.vocabulary import Vocabulary
from calmon.schemas.artifact import load_artifact
from calmon.schemas.records import STREAMS, Counts
from calmon.schemas.times import HOUR_MS, hour_of
from calmon.storage.database import Database, Transaction
from calmon.storage.session import identifier

_UNMERGED_ROWS = 100_000


class Pipeline:
    def __init__(self, database: Database, keeps_sums: bool = True) -> None:
        """A backtest turns `keeps_sums` off, since it adds up the rows itself as they would have arrived."""
        self._keeps_sums = keeps_sums
        self.database = database
        self.history = StoredHistory(self.database)
        self.vocabulary = Vocabulary(self.database)
        self.version = 0
        """Goes up whenever the sums change."""
        self.in_daemon = False
        self._stamp_lock, self._last_stamp = threading.Lock(), 0
        self.load()

    def load(self) -> None:
        """Read all that is kept in memory."""
        self.settings = self.database.get("tally_settings", AggregateSettings, AggregateSettings())
        self.catalog = self._stored_catalog()
        self.database.make_room(self.database.get("widest", int, 0))
        self.vocabulary.reload()
        self._columns = {row[0].lower(): row[0] for row in self.database.rows("DESCRIBE requests")}

    @property
    def aggregator(self) -> Aggregator:
        return Aggregator(self.catalog, self.settings)

    @property
    def backfilled_at(self) -> float:
        """When a daemon was last sent requests from over a day ago."""
        return self.database.get("backfilled_at", float, 0.0)

    def apply(
        self,
        batches: Sequence[Parsed],
        now: float,
        extra_writes: Callable[[Transaction], object] | None = None,
        replayed: bool = False,
    ) -> dict[str, Counts]:
        """Join and store `batches`. `extra_writes` adds its own writes to the same transaction.

        Records `replayed` from the quarantine were counted as rejected once, and are not counted so again.
        """
        counts: dict[str, Counts] = {}
        self.add_columns(name for batch in batches for name in batch.rows.column_names if name.startswith(SEGMENT))
        with self.database.write() as transaction:
            if extra_writes:
                extra_writes(transaction)
            join = Join(transaction, self.aggregator, now, self._keeps_sums, self.database.width)
            for stream in STREAMS:
                if mine := [batch for batch in batches if batch.kind == stream]:
                    rows, rejects = stacked([batch.rows for batch in mine]), stacked([batch.rejects for batch in mine])
                    quarantine.set_aside(transaction, stream, rejects, now)
                    counts[stream] = Counts(rejected=len(rejects), empty=sum(batch.empty for batch in mine))
                    if len(rows):
                        add = self._add_requests if stream == "inference" else self._add_labels
                        counts[stream] += add(transaction, join, rows.combine_chunks())
            if join.sums:
                transaction.append("sums", pa.concat_tables(join.sums))
            intake = [
                {"hour": hour_of(now), "stream": stream, "matched": 0, "delay_seconds": 0.0}
                | msgspec.structs.asdict(count)
                | ({"rejected": 0} if replayed else {})
                for stream, count in counts.items()
            ]
            for row in intake[:1]:
                row.update(matched=join.matched, delay_seconds=float(join.delay_seconds))
            transaction.append("intake", pa.Table.from_pylist(intake))
            if ids := next((batch.request_ids for batch in batches if batch.request_ids), None):
                transaction.put("request_ids", ids)
            transaction.after_commit(self._changed)
        return counts

    def stamped(self, labels: pa.Table, now: float) -> pa.Table:
        """Labels with no time of their own get their arrival's, a microsecond apart so that their order holds."""
        if not labels["label_time"].null_count:
            return labels
        untimed = ~present(labels["label_time"])
        with self._stamp_lock:
            first = max(int(now * 1e6), self._last_stamp)
            self._last_stamp = first + int(untimed.sum())
        times = np.where(untimed, first + untimed.cumsum(), numbers(labels["label_time"].fill_null(0)))
        return replaced(labels, label_time=pa.array(times))

    def add_columns(self, names: Iterable[str]) -> None:
        with self.database.lock:
            for name in sorted(set(names) - set(self._columns.values())):
                with self.database.write() as transaction:
                    if old := self._columns.get(name.lower()):  # DuckDB's column names ignore letter case
                        transaction.run(f"ALTER TABLE requests RENAME {identifier(old)} TO {identifier(name)}")
                    else:
                        transaction.run(f"ALTER TABLE requests ADD COLUMN {identifier(name)} VARCHAR")
                self._columns[name.lower()] = name

    def use_settings(self, settings: AggregateSettings) -> None:
        if settings != self.settings:
            with self.database.write() as transaction:
                transaction.put("tally_settings", settings)
                self.restate(transaction, Aggregator(self.catalog, settings))
                transaction.after_commit(lambda: setattr(self, "settings", settings))

    def restate(self, transaction: Transaction, aggregator: Aggregator, model: str | None = None) -> None:
        """Work out the sums again from the raw rows, for the hours that still have them."""
        mine = "($1::VARCHAR IS NULL OR model = $1)"
        transaction.run(f"DELETE FROM sums WHERE {mine} AND (model, hour) NOT IN (FROM purged)", model)
        hours = transaction.rows(f"SELECT {HOUR_SIZES} FROM requests WHERE {mine} GROUP BY 1 ORDER BY 1", model)
        for start, end in hour_ranges(hours, BATCH_BYTES // 8):
            query = f"FROM requests WHERE {mine} AND time >= $2 AND time < $3"
            rows = as_requests(transaction.table(query, model, start * HOUR_MS, end * HOUR_MS))
            sums = [aggregator.requests(rows), aggregator.labels(Join(transaction, aggregator, 0).labelled(rows))]
            transaction.append("sums", pa.concat_tables(sums))
        transaction.after_commit(self._changed)

    def compact(self, threshold: int = _UNMERGED_ROWS) -> None:
        """Once enough changes have piled up, merge the rows of the hours that have many."""
        if self.database.rows("SELECT count(*) FROM sums WHERE NOT merged")[0][0] <= threshold:
            return
        with self.database.write() as transaction:
            piled = """
                SELECT hour, count(*) FROM sums GROUP BY hour
                HAVING count(*) FILTER (NOT merged) > count(*) / 4 ORDER BY hour"""
            hours = transaction.rows(piled)
            for start, end in hour_ranges(hours, 500_000, contiguous=True):
                keys = "hour, model, calibrator, field, value, cell"
                query = f"SELECT {keys}, {SUMMED}, true AS merged FROM sums WHERE hour >= $1 AND hour < $2 GROUP BY ALL"
                merged = transaction.table(f"{query} ORDER BY field, hour", start, end)
                transaction.run("DELETE FROM sums WHERE hour >= $1 AND hour < $2", start, end)
                transaction.append("sums", merged)
            totals = transaction.table(
                "SELECT hour, stream, sum(COLUMNS(* EXCLUDE (hour, stream)))::DOUBLE FROM intake GROUP BY ALL"
            )
            transaction.run("DELETE FROM intake")
            transaction.append("intake", totals)

    def _add_requests(self, transaction: Transaction, join: Join, rows: pa.Table) -> Counts:
        sent, rows = len(rows), self._still_open(transaction, rows)
        if not len(rows):
            return Counts(too_late=sent)
        if self.in_daemon and numbers(rows["time"]).min() < (hour_of(join.now) - 24) * HOUR_MS:
            transaction.put("backfilled_at", join.now)
        if self.database.make_room(width := int(lengths_of(rows["logits"]).max())):
            transaction.put("widest", width)
        classes = {name for model in self.catalog.versions.values() for name in model.classes}
        rows = self.vocabulary.pooled(transaction, rows, "top", classes)
        for name in rows.column_names:
            if name.startswith(SEGMENT):
                rows = self.vocabulary.pooled(transaction, rows, name)
        return Counts(too_late=sent - len(rows)) + join.add_requests(
            for_storage(rows, self.catalog, self.settings.policy)
        )

    def _add_labels(self, transaction: Transaction, join: Join, rows: pa.Table) -> Counts:
        rows = self.vocabulary.pooled(
            transaction, self.stamped(rows, join.now), "source", self.settings.exclude_sources
        )
        return join.add_labels(rows)

    def _still_open(self, transaction: Transaction, rows: pa.Table) -> pa.Table:
        """Without its raw rows, an hour cannot tell a new request from a repeat."""
        hours = numbers(rows["time"]) // HOUR_MS
        if purged := transaction.rows(
            "SELECT model, list(hour) FROM purged WHERE hour >= $1 GROUP BY model", int(hours.min())
        ):
            models, late = categories(rows["model"]), np.zeros(len(rows), bool)
            for model, gone in purged:
                late |= np.array([name == model for name in models.names])[models.codes] & np.isin(hours, gone)
            return rows.filter(~late)
        return rows

    def _changed(self) -> None:
        self.version += 1

    def _stored_catalog(self) -> Catalog:
        stored = self.database.rows("SELECT model, version, artifact, reference FROM calibrators ORDER BY id")
        models = {
            name: ModelVersion(
                state,
                {row[1]: load_artifact(row[2].encode()) for row in stored if row[0] == name},
                {row[1]: msgspec.json.decode(row[3], type=Reference) for row in stored if row[0] == name},
            )
            for name, state in self.database.get("standings", dict[str, VersionState], {}).items()
        }
        return Catalog(models, self.database.get("retired", frozenset[str], frozenset()))
