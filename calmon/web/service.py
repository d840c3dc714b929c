"""An open state folder. Whoever holds its lock, daemon or command, works through one of these."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from calmon.alerts.rules.table import configured_rules
from calmon.errors import CalmonError, NotFoundError, UnavailableError
from calmon.jobs.loop import Loop
from calmon.monitor.state import StateFolder
from calmon.monitor.store.database import Database
from calmon.monitor.store.inbox import Inbox
from calmon.monitor.store.store import Store
from calmon.monitor.tally import TallySettings
from calmon.schemas.config import Config
from calmon.schemas.times import hour_after, hour_of, parse_time


class Service:
    def __init__(self, folder: StateFolder, config: Config, config_path: Path | None, read_only: bool = False) -> None:
        """With no `config_path`, the settings that the sums depend on stay as they were last given."""
        configured_rules(config)
        self.folder, self.config_path, self._read_only = folder, config_path, read_only
        self.store = Store(Database(folder.database, config.server.memory_mb, read_only))
        self.inbox = Inbox(self.store)
        self.loop = Loop(self.store, config, None if read_only else folder.path)
        if config_path and not read_only:
            self.store.use_settings(TallySettings.of(config))
        self.runtime: Callable[[], dict[str, Any]] = dict
        """What only a running daemon knows."""
        self.reload: Callable[[], None] = _not_running

    @property
    def config(self) -> Config:
        return self.loop.config

    def catch_up(self, now: float) -> None:
        """Make all that was acknowledged visible. While the disk is full, reads go on without it."""
        if not self._read_only:
            with suppress(UnavailableError):
                self.inbox.settle(now)

    def recover(self) -> None:
        """Open the database again after DuckDB has given up on it, and trust only what is on disk."""
        with self.store.database.lock:
            self.store.database.reopen()
            self.store.load()
            self.inbox.load()
            self.loop.load()

    def model_name(self, given: str | None) -> str:
        """The only model version, when none is named."""
        catalog = self.store.catalog
        if given in catalog.models:
            return str(given)
        names = sorted({*catalog.models, *self.store.history.hours()})
        current = [name for name in catalog.models if name not in catalog.retired] or names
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
        if not (span := self.store.history.span(name)):
            raise NotFoundError(f"{name} has no requests yet")
        last = span[1] if last is None else min(last, span[1])
        first = max(last - default_hours if first is None else first, span[0])
        if first >= last:
            raise NotFoundError(f"{name} has no requests in that range")
        return first, last

    def close(self) -> None:
        self.store.database.close()


def hours_between(start: str | None, end: str | None) -> tuple[int | None, int | None]:
    """Sums are hourly, so a range grows to whole hours."""
    first, last = hour_of(parse_time(start)) if start else None, hour_after(parse_time(end)) if end else None
    if first is not None and last is not None and first >= last:
        raise CalmonError(f"the range is empty: {start} is not before {end}")
    return first, last


def _not_running() -> None:
    raise CalmonError("no daemon is running on this state folder")
