"""Alerts and notices, as they are stored, listed and sent."""

import hashlib
import json
from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import Struct

Severity = Literal["page", "ticket"]
State = Literal["ok", "too_little_data", "pending", "firing", "resolved"]


class Alert(Struct, kw_only=True):
    """The state of one rule, for one model version and segment; or a notice, which has the state `notice`.

    `model_version` is empty for the monitor's own health, and `segment` for the whole model.
    """

    rule: str
    model_version: str = ""
    segment: dict[str, str] = {}
    state: State | Literal["notice"]
    severity: Severity | Literal["notice"]
    since: str
    fired_at: str | None = None
    summary: str = ""
    value: float | None = None
    threshold: float | None = None
    interval: tuple[float, float] | None = None
    labels: int | None = None
    worst_segments: list[dict[str, Any]] = []
    action: str = ""
    runbook_url: str = ""
    dashboard_url: str = ""
    details: dict[str, Any] = {}

    @property
    def key(self) -> str:
        return alert_key(self.rule, self.model_version, self.segment)

    @property
    def incident(self) -> str:
        """Names one spell of firing, or one notice."""
        return f"{self.key}-{self.fired_at or self.since}"

    @property
    def scope(self) -> str:
        """Who is affected, in words."""
        return " ".join([self.model_version or "calmon", *(f"{name}={value}" for name, value in self.segment.items())])

    @property
    def title(self) -> str:
        return f"[{self.state}] {self.rule}: {self.scope}"


def alert_key(rule: str, model_version: str, segment: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps([rule, model_version, sorted(segment.items())]).encode()).hexdigest()[:16]


class Matcher(Struct, kw_only=True, forbid_unknown_fields=True):
    """Selects alerts. A part that is left out matches anything; a segment's value may be `*`."""

    rules: list[str] = []
    severities: list[Literal["page", "ticket", "notice"]] = []
    model_version: str = "*"
    segment: dict[str, str] = {}

    def matches(self, alert: Alert) -> bool:
        return (
            (not self.rules or alert.rule in self.rules)
            and (not self.severities or alert.severity in self.severities)
            and (alert.model_version == self.model_version or fnmatchcase(alert.model_version, self.model_version))
            and all(
                name in alert.segment and value in ("*", alert.segment[name]) for name, value in self.segment.items()
            )
        )


class Silence(Matcher, kw_only=True):
    id: str
    expires_at: str
    comment: str = ""
