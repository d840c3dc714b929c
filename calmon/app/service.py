"""An open state folder. Whoever holds its lock, daemon or command, works through one of these."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from calmon.alerts.rules.table import configured_rules
from calmon.errors import CalmonError, NotFoundError, UnavailableError
from calmon.jobs.monitor import Monitor
from calmon.monitor.aggregate import AggregateSettings
from calmon.monitor.inbox import Inbox
from calmon.monitor.pipeline import Pipeline
from calmon.schemas.config import Config
from calmon.schemas.times import hours_between
from calmon.storage.database import Database
from calmon.storage.folder import StateFolder


class Service(Monitor):
    """A state folder's monitor, with its inbox."""

    def __init__(self, folder: StateFolder, config: Config, config_path: Path | None, read_only: bool = False) -> None:
        """With no `config_path`, the settings that the sums depend on stay as they were last given."""
        configured_rules(config)
        self.folder = folder
        self.config_path = config_path
        self._read_only = read_only
        pipeline = Pipeline(Database(folder.database, config.server.memory_mb, read_only))
        super().__init__(pipeline, pipeline.history, config, None if read_only else folder.path)
        self.inbox = Inbox(pipeline)
        if config_path and not read_only:
            pipeline.use_settings(AggregateSettings.of(config))
        self.runtime: Callable[[], dict[str, Any]] = dict
        """What only a running daemon knows."""
        self.reload: Callable[[], None] = _not_running

    def catch_up(self, now: float) -> None:
        """Make all that was acknowledged visible. While the disk is full, reads go on without it."""
        if not self._read_only:
            with suppress(UnavailableError):
                self.inbox.join_waiting(now)

    def recover(self) -> None:
        """Open the database again after DuckDB has given up on it, and trust only what is on disk."""
        with self.database.lock:
            self.database.reopen()
            self.pipeline.load()
            self.inbox.load()
            self.load()

    def model_name(self, given: str | None) -> str:
        """The only model version, when none is named."""
        catalog = self.catalog
        if given in catalog.versions:
            return str(given)
        names = sorted({*catalog.versions, *self.history.hours()})
        current = [name for name in catalog.versions if name not in catalog.retired] or names
        if given is None and len(current) > 1:
            raise CalmonError(f"name a model version with --model-version: {', '.join(current[:20])}")
        if (given or next(iter(current), None)) not in names:
            raise NotFoundError(
                f"there is no model version {given!r}; there is {', '.join(names[:20])}"
                if names
                else "there is no model version yet; start with `calmon baseline`"
            )
        return given or current[0]

    def window(self, name: str, start: str | None, end: str | None, default_hours: int) -> tuple[int, int]:
        """A range in hours, cut to the data. By default it ends at the newest request."""
        first, last = hours_between(start, end)
        if not (span := self.history.span(name)):
            raise NotFoundError(f"{name} has no requests yet")
        last = span[1] if last is None else min(last, span[1])
        first = max(last - default_hours if first is None else first, span[0])
        if first >= last:
            raise NotFoundError(f"{name} has no requests in that range")
        return first, last

    def close(self) -> None:
        self.database.close()


def _not_running() -> None:
    raise CalmonError("no daemon is running on this state folder")
