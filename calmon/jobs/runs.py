"""The record of the refit job's runs."""

import logging
from collections.abc import Callable

import msgspec

from calmon.schemas.runs import Run
from calmon.storage.database import Database, Transaction

log = logging.getLogger(__name__)


class RunLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.latest: dict[str, Run] = {}
        """By model version."""
        self.listeners: list[Callable[[Run], object]] = []

    def load(self) -> None:
        rows = self._database.rows("SELECT model, arg_max(body, id) FROM runs GROUP BY model")
        self.latest = {name: msgspec.json.decode(body, type=Run) for name, body in rows}

    def recent(self, name: str | None = None, limit: int = 50) -> list[Run]:
        """Oldest first."""
        statement = "SELECT body FROM runs WHERE $1::VARCHAR IS NULL OR model = $1 ORDER BY id DESC LIMIT $2"
        rows = self._database.rows(statement, name, limit)
        return [msgspec.json.decode(body, type=Run) for (body,) in reversed(rows)]

    def record(self, transaction: Transaction, run: Run, now: float) -> None:
        def recorded() -> None:
            self.latest = {**self.latest, run.model_version: run}
            log.info("refit of %s (%s): %s. %s", run.model_version, run.trigger, run.outcome, run.reason)
            for listener in self.listeners:
                listener(run)

        body = msgspec.json.encode(run).decode()
        transaction.run("INSERT INTO runs (model, time, body) VALUES ($1, $2, $3)", run.model_version, now, body)
        transaction.callbacks.insert(0, recorded)  # the run is told before the notices that it caused
