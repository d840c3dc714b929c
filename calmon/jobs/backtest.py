"""What would have paged me? The whole loop on event time, in a scratch store, notifying no one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from calmon.errors import CalmonError
from calmon.jobs.loop import Loop
from calmon.jobs.replay import Replay
from calmon.monitor.catalog import Activation, Catalog, Model
from calmon.monitor.reading.parsed import Parsed
from calmon.monitor.store.database import Database
from calmon.monitor.store.queries import span_of
from calmon.monitor.store.store import Store
from calmon.monitor.tally import TallySettings
from calmon.schemas.alerts import Alert
from calmon.schemas.config import Config
from calmon.schemas.records import Counts
from calmon.schemas.runs import Run
from calmon.schemas.times import HOUR, HOUR_MS, iso

Event = dict[str, Any]


class Backtest:
    """Load the logs with `add`, in any order, then take `events`."""

    def __init__(self, folder: Path, models: Mapping[str, Model], settings: TallySettings, config: Config) -> None:
        self.store = Store(Database(folder / "backtest.duckdb", config.server.memory_mb), keeps_sums=False)
        self.store.settings = settings
        # Each model starts from its baseline. Its later calibrators stay known, since the logs may name them.
        first = {
            name: msgspec.structs.replace(
                model.standing, activations=(Activation(model.standing.baseline, 0, "baseline"),), pinned=False
            )
            for name, model in models.items()
        }
        self.store.catalog = Catalog(
            {name: Model(first[name], model.artifacts, model.references) for name, model in models.items()}
        )
        self.config = msgspec.structs.replace(config, receivers={}, routes=[])
        self.untimed_labels = 0
        with self.store.database.write() as transaction:
            transaction.run("CREATE TABLE sent_labels AS SELECT * EXCLUDE (received, matched) FROM labels")

    def __enter__(self) -> "Backtest":
        return self

    def __exit__(self, *_: object) -> None:
        self.store.database.close()

    @property
    def swaps(self) -> int:
        return sum(len(model.standing.activations) - 1 for model in self.store.catalog.models.values())

    def add(self, batches: list[Parsed], now: float) -> dict[str, Counts]:
        """All goes through the store's own join. Labels are also kept as sent, since each counts until corrected."""
        for batch in batches:
            if batch.kind == "feedback":
                with self.store.database.write() as transaction:
                    transaction.append("sent_labels", batch.rows)
                self.untimed_labels += batch.rows["label_time"].null_count
        return self.store.apply(batches, now)

    @property
    def span(self) -> tuple[int, int]:
        span = span_of(
            self.store.database.rows(f"SELECT time // {HOUR_MS}, count(*) FROM requests GROUP BY 1 ORDER BY 1")
        )
        if span is None:
            raise CalmonError("there is no usable request to replay")
        return span

    def events(self, keep_sums: bool = False, progress: Callable[[], object] = lambda: None) -> Iterator[Event]:
        replay, found = Replay(self.store, keep_sums), list[Event]()
        self.loop = Loop(self.store, self.config, history=replay)
        watch(self.loop, found.append)
        for hour in replay.hours(*self.span):
            self.loop.tick(hour * HOUR)
            yield from found
            found.clear()
            progress()


def watch(loop: Loop, emit: Callable[[Event], object]) -> None:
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

    loop.book.listeners.append(alerted)
    loop.runs.listeners.append(refitted)


def _without(record: msgspec.Struct, names: Iterable[str]) -> Event:
    return {name: value for name, value in msgspec.to_builtins(record).items() if name not in names}
