"""Grouping the alerts that overlap in time into incidents, and choosing the one firing that pages for each.

An incident pages at most once. So a fault that must page although another alert is still open starts a new one.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec.structs import replace

from calmon.schemas.alerts import Alert
from calmon.storage.alerts import CurrentAlerts, Trouble

_ID_CHARACTERS = 12  # 48 bits of a SHA-256: short enough to quote, and ample for one monitor's incidents


class Urgency(IntEnum):
    """How much an alert asks of a person. One that is open covers later ones of its own urgency or less."""

    TICKET = 1
    SEGMENT_PAGE = 2
    MODEL_PAGE = 3


class Grouped(NamedTuple):
    """An evaluation's result with `incident_id` and `paged` filled in, and what the next one needs to know."""

    alerts: dict[str, Alert]
    changes: list[Alert]
    troubles: dict[str, Trouble]


def urgency_of(alert: Alert) -> Urgency:
    """A page on the whole model ranks above one on a segment, which must not hide it."""
    if alert.severity != "page":
        return Urgency.TICKET
    return Urgency.SEGMENT_PAGE if alert.segment else Urgency.MODEL_PAGE


def highest_urgency(alerts: Iterable[Alert]) -> Urgency:
    """The urgency of the most urgent of `alerts`, or the lowest if there is none."""
    return max(map(urgency_of, alerts), default=Urgency.TICKET)


def most_urgent_first(alerts: Iterable[Alert]) -> list[Alert]:
    """Among equals the oldest comes first, and then the given order holds."""
    return sorted(alerts, key=lambda alert: (-urgency_of(alert), alert.fired_at or ""))


def subject_of(alert: Alert) -> str:
    """What an alert is about: its model version. The monitor's own faults are unrelated, so each stands alone."""
    return alert.model_version or alert.key


def firing_by_subject(alerts: Mapping[str, Alert]) -> dict[str, list[Alert]]:
    """Each subject's firing alerts, the most urgent first."""
    by_subject = defaultdict(list)
    for alert in most_urgent_first(alert for alert in alerts.values() if alert.state == "firing"):
        by_subject[subject_of(alert)].append(alert)
    return dict(by_subject)


def group(
    before: CurrentAlerts, alerts: Mapping[str, Alert], changes: Sequence[Alert], silenced: Callable[[Alert], bool]
) -> Grouped:
    """Place an evaluation's alerts in incidents. One that fires just as another resolves overlaps with it."""
    placed = dict(alerts)
    troubles = {}
    fired_before = firing_by_subject(before.alerts)
    for subject, firing in firing_by_subject(alerts).items():
        earlier = {alert.key: alert for alert in fired_before.get(subject, ())}
        trouble = before.troubles.get(subject) or _trouble_on_record(earlier, before, silenced)
        firing, troubles[subject] = _place(firing, earlier, trouble, silenced)
        placed.update({alert.key: alert for alert in firing})
    events = []
    for alert in changes:
        if alert.state == "firing":
            events.append(placed[alert.key])
            continue
        resolution = replace(alert, incident_id=before.alerts.get(alert.key, alert).incident_id, paged=False)
        events.append(resolution)
        if placed.get(alert.key) is alert:
            placed[alert.key] = resolution
    return Grouped(placed, events, troubles)


def _trouble_on_record(
    earlier: Mapping[str, Alert], before: CurrentAlerts, silenced: Callable[[Alert], bool]
) -> Trouble:
    """For a subject with no stored trouble. If alerts were firing all the same, release 0.1.0 stored them."""
    heard = frozenset(key for key, alert in earlier.items() if key in before.notified or not silenced(alert))
    return Trouble(paged=any(earlier[key].severity == "page" for key in heard), heard=heard)


def _place(
    firing: Sequence[Alert], earlier: Mapping[str, Alert], trouble: Trouble, silenced: Callable[[Alert], bool]
) -> tuple[list[Alert], Trouble]:
    """Place one subject's firing alerts, which come most urgent first. `earlier` fired at the last evaluation."""
    heard = [alert for alert in firing if alert.key in trouble.heard or not silenced(alert)]
    covered = highest_urgency(alert for key, alert in earlier.items() if key in trouble.heard)
    pager = heard[0] if highest_urgency(heard) > covered else None
    newest = max(earlier.values(), key=lambda alert: alert.fired_at or "", default=None)
    incident_id = newest.incident_id if newest else None
    if pager and trouble.paged:
        incident_id = None
    placed = []
    for alert in firing:
        if old := earlier.get(alert.key):
            placed.append(replace(alert, incident_id=old.incident_id, paged=old.paged or alert is pager))
        else:
            incident_id = incident_id or _id_from(alert)
            placed.append(replace(alert, incident_id=incident_id, paged=alert is pager))
    return placed, Trouble(trouble.paged or pager is not None, frozenset(alert.key for alert in heard))


def _id_from(first: Alert) -> str:
    """It depends on the first alert alone, so a backtest gives the same ids each time."""
    return hashlib.sha256(first.incident.encode()).hexdigest()[:_ID_CHARACTERS]
