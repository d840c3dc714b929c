"""Which messages an evaluation calls for: news, repeats, and alerts whose silence has ended."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from calmon.alerts.routing import receivers_for
from calmon.alerts.threads import ThreadUpdate
from calmon.schemas.alerts import Alert
from calmon.schemas.config import Config
from calmon.schemas.receivers import PagerDuty, Slack
from calmon.storage.alerts import CurrentAlerts, Thread

Delivery = tuple[str, Alert]
"""A receiver's name, and what it is to be told."""


class Dispatch:
    """Works out one evaluation's messages. It stores and sends nothing.

    PagerDuty and Slack reach people directly, so they get threads. Programs get every alert, and so does Alertmanager,
    which groups them itself.
    """

    def __init__(
        self,
        before: CurrentAlerts,
        config: Config,
        silenced: Callable[[Alert], bool],
        is_waiting: Callable[[str, Alert], bool],
        now: float,
    ) -> None:
        """`is_waiting` says whether a message about an alert is still in a receiver's outbox."""
        self._before = before
        self._config = config
        self._silenced = silenced
        self._is_waiting = is_waiting
        self._now = now
        self.notified = {key: dict(told) for key, told in before.notified.items()}
        self.threads: dict[str, list[Thread]] = {}
        self.deliveries: list[Delivery] = []

    def run(self, alerts: Mapping[str, Alert], changes: Sequence[Alert]) -> None:
        """Fill in `deliveries`, and `notified` and `threads` as they are once those are queued."""
        firing = {key: alert for key, alert in alerts.items() if alert.state == "firing"}
        resolved = {alert.key: alert for alert in changes if alert.state == "resolved"}
        repeat_seconds = self._repeat_seconds(firing)
        threaded = self._threaded_receivers()
        for receiver in threaded:
            update = ThreadUpdate(self._before.alerts, firing, resolved, repeat_seconds.get(receiver, {}), self._now)
            update.run(self._open_threads(receiver), partial(self._is_waiting, receiver))
            self.deliveries += [(receiver, message) for message in update.messages]
            if update.threads:
                self.threads[receiver] = update.threads
        for key, alert in resolved.items():
            self.deliveries += [(receiver, alert) for receiver in self.notified.pop(key, ())]
        for receiver, intervals in repeat_seconds.items():
            if receiver not in threaded:
                for key, seconds in intervals.items():
                    self._tell_if_due(receiver, firing[key], seconds)

    def _repeat_seconds(self, firing: Mapping[str, Alert]) -> dict[str, dict[str, float]]:
        """By receiver and key, the repeat interval of each alert that is routed there and not silenced."""
        by_receiver: dict[str, dict[str, float]] = {}
        for key, alert in firing.items():
            if not self._silenced(alert):
                for receiver, seconds in receivers_for(alert, self._config).items():
                    by_receiver.setdefault(receiver, {})[key] = seconds
        return by_receiver

    def _threaded_receivers(self) -> list[str]:
        """One that has left the config is still owed the end of its threads, in case it comes back."""
        configured = self._config.receivers
        names = [name for name, receiver in configured.items() if isinstance(receiver, PagerDuty | Slack)]
        return names + [name for name in self._before.threads if name not in configured]

    def _open_threads(self, receiver: str) -> list[Thread]:
        """Release 0.1.0 told the receiver of each alert by itself. Each such alert becomes a thread, under its key."""
        threads = list(self._before.threads.get(receiver, ()))
        for key, told in self.notified.items():
            if receiver in told:
                threads.append(Thread(self._before.alerts[key].incident, (key,), told.pop(receiver)))
        return threads

    def _tell_if_due(self, receiver: str, alert: Alert, repeat_seconds: float) -> None:
        """Tell a receiver that has not heard of the alert, or is due a repeat and has none waiting."""
        told = self.notified.setdefault(alert.key, {})
        if receiver in told:
            if self._now - told[receiver] < repeat_seconds or self._is_waiting(receiver, alert):
                return
            alert = replace(alert, paged=False)  # a repeat is not the event that paged
        self.deliveries.append((receiver, alert))
        told[receiver] = self._now
