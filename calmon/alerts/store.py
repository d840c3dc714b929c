"""Durable alert state. A change, its place in the history and its notifications commit together."""

import logging
import secrets
from collections.abc import Callable, Iterable

import msgspec
from msgspec import Struct

from calmon.alerts.routing import receivers_for
from calmon.errors import NotFoundError
from calmon.schemas.alerts import Alert, Matcher, Silence
from calmon.schemas.config import Config
from calmon.schemas.times import iso
from calmon.storage.database import Database, Transaction

log = logging.getLogger(__name__)


class _Saved(Struct):
    alerts: dict[str, Alert] = {}
    notified: dict[str, dict[str, float]] = {}
    """For each firing alert, when each receiver was last told."""


class AlertStore:
    """Changes are made under the database's write lock. Readers get mappings that are replaced, never changed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._saved, self._silences = _Saved(), list[Silence]()
        self.listeners: list[Callable[[float, Alert], object]] = []
        """Told of each event, once it is stored."""
        self.queued: list[Callable[[], object]] = []
        """Told when the outbox has grown."""

    def load(self) -> None:
        self._saved = self._database.get("alerts", _Saved, _Saved())
        self._silences = self._database.get("silences", list[Silence], [])

    @property
    def alerts(self) -> dict[str, Alert]:
        return self._saved.alerts

    def firing_at(self, receiver: str) -> list[Alert]:
        saved = self._saved
        return [saved.alerts[key] for key, told in saved.notified.items() if receiver in told]

    def record(
        self, alerts: dict[str, Alert], changes: list[Alert], config: Config, now: float, always_store: bool = True
    ) -> None:
        """Take an evaluation's result, and queue what is due: news, repeats, and alerts whose silence has ended."""
        notified = {key: dict(told) for key, told in self._saved.notified.items()}
        outgoing = [
            (name, alert) for alert in changes if alert.state == "resolved" for name in notified.pop(alert.key, ())
        ]
        for key, alert in alerts.items():
            if alert.state == "firing" and config.receivers and not self.silenced(alert, now):
                for name, repeat in receivers_for(alert, config).items():
                    last = notified.setdefault(key, {}).get(name)
                    if last is None or (now - last >= repeat and not self._waiting(name, key)):
                        outgoing.append((name, alert))
                        notified[key][name] = now
        saved = _Saved(alerts, notified)
        if not (always_store or changes or outgoing):
            self._saved = saved
            return
        with self._database.write() as transaction:
            transaction.put("alerts", saved)
            transaction.after_commit(lambda: setattr(self, "_saved", saved))
            self._write(transaction, changes, outgoing, now)

    def announce(self, transaction: Transaction, notice: Alert, config: Config, now: float) -> None:
        receivers = {} if self.silenced(notice, now) else receivers_for(notice, config)
        self._write(transaction, [notice], [(name, notice) for name in receivers], now)

    def events(
        self, limit: int = 200, model: str | None = None, start: float = 0, end: float = float("inf")
    ) -> list[Alert]:
        statement = """
            SELECT body FROM events WHERE ($1::VARCHAR IS NULL OR model IN ($1, '')) AND time >= $2 AND time <= $3
            ORDER BY id DESC LIMIT $4"""
        return [
            msgspec.json.decode(body, type=Alert)
            for (body,) in self._database.rows(statement, model, start, end, limit)
        ][::-1]

    def silences(self, now: float) -> list[Silence]:
        return [silence for silence in self._silences if silence.expires_at > iso(now)]

    def silenced(self, alert: Alert, now: float) -> bool:
        return any(silence.matches(alert) for silence in self.silences(now))

    def add_silence(self, matcher: Matcher, seconds: float, comment: str, now: float) -> Silence:
        silence = Silence(
            id=secrets.token_hex(4), expires_at=iso(now + seconds), comment=comment, **msgspec.structs.asdict(matcher)
        )
        with self._database.lock:
            self._keep_silences([*self.silences(now), silence])
        return silence

    def end_silence(self, silence_id: str, now: float) -> None:
        with self._database.lock:
            if not any(silence.id == silence_id for silence in self.silences(now)):
                raise NotFoundError(f"there is no silence {silence_id!r}")
            self._keep_silences([silence for silence in self.silences(now) if silence.id != silence_id])

    def _keep_silences(self, silences: list[Silence]) -> None:
        with self._database.write() as transaction:
            transaction.put("silences", silences)
        self._silences = silences

    def _waiting(self, receiver: str, key: str) -> bool:
        return bool(self._database.rows("SELECT 1 FROM outbox WHERE receiver = $1 AND key = $2 LIMIT 1", receiver, key))

    def _write(
        self, transaction: Transaction, events: list[Alert], outgoing: Iterable[tuple[str, Alert]], now: float
    ) -> None:
        for alert in events:
            statement = "INSERT INTO events (time, key, model, state, body) VALUES ($1, $2, $3, $4, $5)"
            transaction.rows(
                statement, now, alert.key, alert.model_version, alert.state, msgspec.json.encode(alert).decode()
            )
        for receiver, alert in outgoing:
            statement = "INSERT INTO outbox (receiver, key, time, body) VALUES ($1, $2, $3, $4)"
            transaction.rows(statement, receiver, alert.key, now, msgspec.json.encode(alert).decode())
        transaction.after_commit(lambda: self._tell(events, now))

    def _tell(self, events: list[Alert], now: float) -> None:
        for alert in events:
            log.log(
                logging.WARNING if alert.state == "firing" else logging.INFO,
                "%s (%s). %s",
                alert.title,
                alert.severity,
                alert.summary,
            )
            for listener in self.listeners:
                listener(now, alert)
        for wake in self.queued:
            wake()
