"""What the loop does, as the lines that `backtest --json` and `demo --json` print."""

from collections.abc import Callable, Collection
from typing import Any

import msgspec

from calmon.jobs.monitor import Monitor
from calmon.schemas.alerts import Alert
from calmon.schemas.runs import Run
from calmon.schemas.times import iso

Event = dict[str, Any]
"""One JSON line: a `time`, a `type`, and the fields of that type's record."""

# These say nothing in a replay: its links lead nowhere, and its times are the event's own.
_LIVE_ALERT_FIELDS = ("since", "fired_at", "runbook_url", "dashboard_url")
_LIVE_RUN_FIELDS = ("dry_run", "candidates", "incidents")


def watch(monitor: Monitor, emit: Callable[[Event], object]) -> None:
    """Call `emit` with each alert, rollback and refit from now on."""

    def alerted(now: float, alert: Alert) -> None:
        if alert.state != "notice":
            emit({"time": iso(now), "type": "alert"} | _without(alert, _LIVE_ALERT_FIELDS))
        elif alert.rule == "calibrator_rolled_back":
            event = {"time": iso(now), "type": "rollback", "model_version": alert.model_version}
            emit(event | {"reason": alert.summary} | alert.details)

    def refitted(run: Run) -> None:
        emit({"time": run.time, "type": "refit"} | _without(run, _LIVE_RUN_FIELDS))

    monitor.alert_store.event_listeners.append(alerted)
    monitor.runs.listeners.append(refitted)


def _without(record: msgspec.Struct, names: Collection[str]) -> Event:
    return {name: value for name, value in msgspec.to_builtins(record).items() if name not in names}
