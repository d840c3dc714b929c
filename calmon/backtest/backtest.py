"""What would have paged me? The whole loop on event time, in a scratch store, notifying no one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from calmon.backtest.replay import Replay
from calmon.data.catalog import Activation, Catalog, ModelVersion
from calmon.data.parsed import Parsed
from calmon.errors import CalmonError
from calmon.jobs.monitor import Monitor
from calmon.monitor.aggregate import AggregateSettings
from calmon.monitor.pipeline import Pipeline
from calmon.monitor.queries import span_of
from calmon.schemas.alerts import Alert
from calmon.schemas.config import Config
from calmon.schemas.records import Counts
from calmon.schemas.runs import Run
from calmon.schemas.times import HOUR, HOUR_MS, iso
from calmon.storage.database import Database

Event = dict[str, Any]


class Backtest:
    """Load the logs with `add`, in any order, then take `events`."""

    def __init__(
        self, folder: Path, models: Mapping[str, ModelVersion], settings: AggregateSettings, config: Config
    ) -> None:
        self.pipeline = Pipeline(Database(folder / "backtest.duckdb", config.server.memory_mb), keeps_sums=False)
        self.pipeline.settings = settings
        # Each model starts from its baseline. Its later calibrators stay known, since the logs may name them.
        first = {
            name: msgspec.structs.replace(
                model.state, activations=(Activation(model.state.baseline, 0, "baseline"),), pinned=False
            )
            for name, model in models.items()
        }
        self.pipeline.catalog = Catalog(
            {name: ModelVersion(first[name], model.artifacts, model.references) for name, model in models.items()}
        )
        self.config = msgspec.structs.replace(config, receivers={}, routes=[])
        self.untimed_labels = 0
        with self.pipeline.database.write() as transaction:
            transaction.run("CREATE TABLE sent_labels AS SELECT * EXCLUDE (received, matched) FROM labels")

    def __enter__(self) -> "Backtest":
        return self

    def __exit__(self, *_: object) -> None:
        self.pipeline.database.close()

    @property
    def swaps(self) -> int:
        return sum(len(model.state.activations) - 1 for model in self.pipeline.catalog.versions.values())

    def add(self, batches: list[Parsed], now: float) -> dict[str, Counts]:
        """All goes through the store's own join. Labels are also kept as sent, since each counts until corrected."""
        for batch in batches:
            if batch.kind == "feedback":
                with self.pipeline.database.write() as transaction:
                    transaction.append("sent_labels", batch.rows)
                self.untimed_labels += batch.rows["label_time"].null_count
        return self.pipeline.apply(batches, now)

    @property
    def span(self) -> tuple[int, int]:
        span = span_of(
            self.pipeline.database.rows(f"SELECT time // {HOUR_MS}, count(*) FROM requests GROUP BY 1 ORDER BY 1")
        )
        if span is None:
            raise CalmonError("there is no usable request to replay")
        return span

    def events(self, keep_sums: bool = False, progress: Callable[[], object] = lambda: None) -> Iterator[Event]:
        replay, found = Replay(self.pipeline, keep_sums), list[Event]()
        self.monitor = Monitor(self.pipeline, replay, self.config, publish_in=None)
        watch(self.monitor, found.append)
        for hour in replay.hours(*self.span):
            self.monitor.loop.tick(hour * HOUR)
            yield from found
            found.clear()
            progress()


def watch(monitor: Monitor, emit: Callable[[Event], object]) -> None:
    """Report what the loop does as the lines that `backtest --json` prints."""

    def alerted(now: float, alert: Alert) -> None:
        if alert.state != "notice":
            emit(
                {"time": iso(now), "type": "alert"}
                | _without(alert, ("since", "fired_at", "runbook_url", "dashboard_url"))
            )
        elif alert.rule == "calibrator_rolled_back":
            emit(
                {"time": iso(now), "type": "rollback", "model_version": alert.model_version, "reason": alert.summary}
                | alert.details
            )

    def refitted(run: Run) -> None:
        emit({"time": run.time, "type": "refit"} | _without(run, ("dry_run", "candidates", "incidents")))

    monitor.alert_store.event_listeners.append(alerted)
    monitor.runs.listeners.append(refitted)


def _without(record: msgspec.Struct, names: Iterable[str]) -> Event:
    return {name: value for name, value in msgspec.to_builtins(record).items() if name not in names}
