"""Emptying one receiver's outbox, oldest first. A message leaves only once sent, so a crash can repeat one."""

import logging
import threading

from calmon.alerts.receivers import DeliveryError, send
from calmon.alerts.store import AlertStore
from calmon.schemas.alerts import Alert
from calmon.schemas.config import Config
from calmon.schemas.receivers import Alertmanager, Slack
from calmon.storage import outbox
from calmon.storage.database import Database

log = logging.getLogger(__name__)

LONGEST_WAIT_SECONDS = 120.0
_IDLE_SECONDS = 60.0
_RESOLVED_SECONDS = 300


class OutboxSender:
    """Each has a thread of its own in the daemon, so a dead receiver holds up nothing else."""

    def __init__(self, name: str, database: Database, alert_store: AlertStore) -> None:
        self.name, self._database, self._alert_store = name, database, alert_store
        self.wake = threading.Event()
        self.sent = self.refused = self.retried = 0
        self.problem: str | None = None
        self._failures, self._not_before, self._refreshed = 0, 0.0, 0.0
        self._resolved: dict[str, tuple[float, Alert]] = {}

    def step(self, config: Config, now: float) -> float:
        """Send at most one message, and return how many seconds to wait before the next call."""
        receiver = config.receivers.get(self.name)
        if receiver is None or now < self._not_before:
            return self._not_before - now if receiver else _IDLE_SECONDS
        head = outbox.oldest(self._database, self.name)
        if not head:
            return self._refresh(receiver, config, now) if isinstance(receiver, Alertmanager) else _IDLE_SECONDS
        alert = head.alert
        try:
            send(receiver, [alert], config.kafka, now)
        except DeliveryError as error:
            if error.retry:
                return self._back_off(error, now)
            self.refused, self.problem = self.refused + 1, str(error)
            log.error("receiver %s refused %s, which is dropped: %s", self.name, alert.title, error)
        else:
            self.sent, self.problem = self.sent + 1, None
        with self._database.write(exclusive=False) as transaction:
            outbox.remove(transaction, head)
        self._resolved.pop(alert.key, None)
        if alert.state == "resolved" and isinstance(receiver, Alertmanager):
            self._resolved[alert.key] = (now, alert)
        self._failures, self._not_before = 0, now + isinstance(receiver, Slack)  # Slack takes one message a second
        return self._not_before - now

    def _refresh(self, receiver: Alertmanager, config: Config, now: float) -> float:
        """Alertmanager forgets an alert that is not repeated, and all alerts when it restarts."""
        if now - self._refreshed >= receiver.resend_seconds:
            firing = self._alert_store.firing_at(self.name)
            again = {alert.key for alert in firing}
            self._resolved = {
                key: item
                for key, item in self._resolved.items()
                if now - item[0] < _RESOLVED_SECONDS and key not in again
            }
            if alerts := [*firing, *(alert for _, alert in self._resolved.values())]:
                try:
                    send(receiver, alerts, config.kafka, now)
                except DeliveryError as error:
                    return self._back_off(error, now)
                self._failures, self.problem = 0, None
            self._refreshed = now
        return self._refreshed + receiver.resend_seconds - now

    def _back_off(self, error: DeliveryError, now: float) -> float:
        wait = max(error.after, min(2.0 ** min(self._failures, 10), LONGEST_WAIT_SECONDS))
        self._failures, self.retried, self.problem, self._not_before = (
            self._failures + 1,
            self.retried + 1,
            str(error),
            now + wait,
        )
        log.warning("receiver %s: %s; trying again in %.0f s", self.name, error, wait)
        return wait
