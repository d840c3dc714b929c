"""Walking each alert through its states. It reads no clock, and stores and sends nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import urlencode

from msgspec.structs import replace

from calmon.alerts.context import Context, Snapshot
from calmon.alerts.rules.rule import Finding, Rule, Verdict
from calmon.schemas import limits
from calmon.schemas.alerts import Alert, State, alert_key
from calmon.schemas.config import CLASS_FIELD
from calmon.schemas.times import DAY, HOUR, iso, parse_time

MIN_REQUESTS_WITHOUT_BASELINE = 100
_SEGMENTS_WAIT = 12 * HOUR
_QUIET: Mapping[Verdict, State] = {
    Verdict.PENDING: "pending",
    Verdict.UNKNOWN: "too_little_data",
    Verdict.HOLD: "ok",
    Verdict.CLEAR: "ok",
}


def judged_models(snapshot: Snapshot) -> list[str]:
    """Those with a baseline, and the busiest of those without."""
    requests: dict[str, float] = {}
    for (name, _), hourly in zip(*snapshot.timeline[:2], strict=True):
        requests[name] = requests.get(name, 0) + hourly.sum()
    unknown = [
        name
        for name, count in requests.items()
        if count >= MIN_REQUESTS_WITHOUT_BASELINE and name not in snapshot.catalog.versions
    ]
    names = [
        *snapshot.catalog.versions,
        *sorted(unknown, key=requests.__getitem__, reverse=True)[: limits.JUDGED_MODELS],
    ]
    return [name for name in names if name not in snapshot.catalog.retired]


class Evaluation:
    """One pass of the rules. It changes `alerts`, which must be the mapping that `snapshot` holds."""

    def __init__(self, snapshot: Snapshot, alerts: dict[str, Alert], url: str) -> None:
        self._snapshot, self._alerts, self._url, self._time = snapshot, alerts, url, iso(snapshot.now)
        self.changes: list[Alert] = []
        """Each alert that fired or resolved."""
        self.failures: list[tuple[str, Exception]] = []

    def tidy(self, rules: Sequence[Rule]) -> None:
        """End the alerts that no rule will judge again."""
        names, retired = {rule.name for rule in rules}, self._snapshot.catalog.retired
        for key, alert in list(self._alerts.items()):
            if alert.rule not in names or alert.model_version in retired:
                self.close(
                    key,
                    "Its model version was retired." if alert.rule in names else "The rule is no longer configured.",
                )
                self._alerts.pop(key, None)
            elif alert.segment and alert.state == "resolved" and alert.since < iso(self._snapshot.now - DAY):
                del self._alerts[key]

    def run(self, rules: Sequence[Rule]) -> None:
        self.tidy(rules)
        for name in [*judged_models(self._snapshot), ""]:
            context = Context(self._snapshot, name)
            for rule in rules:
                if rule.per_model == bool(name):
                    try:
                        self._apply(context, rule, rule.check(context, rule))
                    except Exception as error:  # one broken rule must not blind the others
                        self.failures.append((rule.name, error))

    def close(self, key: str, summary: str) -> None:
        alert = self._alerts[key]
        if alert.state == "firing":
            self._alerts[key] = replace(alert, state="resolved", since=self._time, summary=summary)
            self.changes.append(self._alerts[key])
        elif alert.state != "resolved":
            del self._alerts[key]

    def _apply(self, context: Context, rule: Rule, findings: Iterable[Finding]) -> None:
        """The whole model comes first. While it fires its segments are folded in; while it is pending they wait."""
        seen = set()
        for finding in findings:
            whole = context.alert(rule.name) if finding.segment else None
            if whole and whole.state == "firing":
                break
            key = alert_key(rule.name, context.name, finding.segment)
            if whole and whole.state == "pending" and finding.verdict is Verdict.BREACH:
                old = self._alerts.get(key)
                if not old or old.state != "pending" or self._snapshot.now - parse_time(old.since) < _SEGMENTS_WAIT:
                    finding.verdict = Verdict.PENDING
            seen.add(key)
            self._step(context, rule, finding, key)
        folded = context.firing(rule.name)
        for key, alert in list(self._alerts.items()):
            mine = alert.segment and alert.rule == rule.name and alert.model_version == context.name
            if mine and key not in seen and (folded or alert.state != "firing"):
                self.close(key, "Folded into the alert for the whole model.")

    def _step(self, context: Context, rule: Rule, finding: Finding, key: str) -> None:
        old = self._alerts.get(key)
        was = old.state if old else None
        state: State
        if was == "firing":
            state = "resolved" if finding.verdict is Verdict.CLEAR else "firing"
            if state == "firing" and (finding.verdict is Verdict.UNKNOWN or not finding.summary):
                return
        else:
            state = "firing" if finding.verdict is Verdict.BREACH else _QUIET[finding.verdict]
            if old and was == "resolved" and state == "ok" and old.since >= iso(self._snapshot.now - DAY):
                return
        if finding.segment and state == "ok":
            self._alerts.pop(key, None)
            return
        ongoing = old if was == "firing" else None
        alert = Alert(
            rule=rule.name,
            model_version=context.name,
            segment=finding.segment,
            state=state,
            # Receivers identify an incident partly by its severity, so a reload leaves an open one as it is.
            severity=ongoing.severity if ongoing else finding.severity or rule.severity,
            since=old.since if old and was == state else self._time,
            fired_at=ongoing.fired_at if ongoing else self._time if state == "firing" else None,
            summary=finding.summary,
            value=_number(finding.value),
            threshold=_number(rule.threshold if finding.threshold is None else finding.threshold),
            interval=_pair(finding.interval),
            labels=None if finding.labels is None else round(float(finding.labels)),
            action=rule.action,
            details=finding.details,
        )
        if (
            state == "resolved"
            and "reference" in alert.summary
            and context.model
            and context.serving != context.model.state.baseline
        ):
            alert.summary += f" Since the swap, the reference is that of {context.serving}."
        if state in ("firing", "resolved", "pending"):
            self._add_links(context, rule, alert)
        self._alerts[key] = alert
        if state != was and state in ("firing", "resolved"):
            self.changes.append(alert)

    def _add_links(self, context: Context, rule: Rule, alert: Alert) -> None:
        alert.runbook_url = rule.runbook_url or f"{self._url}/runbooks#{rule.name}"
        view = {"model": alert.model_version}
        for field, value in alert.segment.items():
            view |= {} if (field, value) == (CLASS_FIELD, "*") else {"field": field, "value": value}
        alert.dashboard_url = f"{self._url}/?{urlencode(view)}" if alert.model_version else f"{self._url}/health"
        if window := alert.details.get("labelled_window"):
            alert.details["export_url"] = (
                f"{self._url}/v1/export?{urlencode({'model_version': alert.model_version} | window)}"
            )
        if alert.state == "firing" and alert.model_version and alert.labels and not alert.segment:
            alert.worst_segments = context.worst_segments(24)


def _number(value: object) -> float | None:
    return None if value is None or not math.isfinite(number := float(value)) else number  # type: ignore[arg-type]


def _pair(interval: Sequence[float] | None) -> tuple[float, float] | None:
    if interval is None:
        return None
    low, high = map(_number, interval)
    return None if low is None or high is None else (low, high)
