"""An alert in each service's own format."""

import re
from typing import Any

import msgspec

from calmon.schemas.alerts import Alert
from calmon.schemas.times import iso, parse_time

# Alertmanager knows only alerts that fire and end, so a notice fires for long enough to outlast its grouping.
_NOTICE_SECONDS = 15 * 60
# Slack advises at most 4,000 characters to a message. Four parts and two links of these lengths fit.
_SLACK_PART_LENGTH = 700
_SLACK_LINK_LENGTH = 500
# PagerDuty's limits on these fields.
_PAGERDUTY_SUMMARY_LENGTH = 1024
_PAGERDUTY_SOURCE_LENGTH = 255
_PAGERDUTY_SEVERITIES = {"page": "critical", "ticket": "warning", "notice": "info"}


def webhook(alert: Alert) -> dict[str, Any]:
    """The whole alert, for a webhook or a Kafka topic.

    `key` is the same for a firing, its repeats and its resolution; with `fired_at` it names one incident.
    """
    return {"type": "notice" if alert.state == "notice" else "alert", "key": alert.key} | msgspec.to_builtins(alert)


def slack(alert: Alert) -> dict[str, Any]:
    """A Slack message in plain text, so that a name from the logs cannot format it or mention anyone."""
    facts = "; ".join(f"{name.replace('_', ' ')}: {text}" for name, text in _facts(alert).items())
    parts = [f"{alert.title} ({alert.severity})", alert.summary, facts]
    if alert.action and alert.state != "resolved":
        parts.append(f"Next: {alert.action}")
    lines = [_escaped(part, _SLACK_PART_LENGTH) for part in parts if part]
    lines += [_escaped(f"{name}: {url}", _SLACK_LINK_LENGTH) for name, url in _links(alert).items()]
    return {"text": "\n".join(lines), "mrkdwn": False}


def pagerduty(alert: Alert, routing_key: str) -> dict[str, Any]:
    """An Events API v2 trigger or resolve. Each spell of firing has its own `dedup_key`."""
    event = {"routing_key": routing_key, "dedup_key": f"calmon-{alert.incident}"}
    if alert.state == "resolved":
        return event | {"event_action": "resolve"}
    return event | {
        "event_action": "trigger",
        "payload": {
            "summary": f"{alert.rule}: {alert.scope}. {alert.summary}"[:_PAGERDUTY_SUMMARY_LENGTH],
            "source": (alert.model_version or "calmon")[:_PAGERDUTY_SOURCE_LENGTH],
            "severity": _PAGERDUTY_SEVERITIES[alert.severity],
            "class": alert.rule,
            "custom_details": _facts(alert) | {"segment": alert.segment, "action": alert.action},
        },
        "links": [{"href": url, "text": name} for name, url in _links(alert).items()],
    }


def alertmanager(alert: Alert, now: float, lasts: float) -> dict[str, Any]:
    """An alert for Alertmanager's API v2. It resolves a firing one that is not sent again within `lasts` seconds."""
    start = alert.fired_at or alert.since
    labels = {
        "alertname": alert.rule,
        "severity": alert.severity,
        "service": "calmon",
        "model_version": alert.model_version,
        "segment": ",".join(f"{field}={value}" for field, value in alert.segment.items()),
    }
    if alert.state == "notice":  # or the notices of two calibrators would count as one alert
        labels["calibrator_version"] = alert.details.get("calibrator_version", "")
    notes = {"summary": alert.summary, "action": alert.action, "runbook_url": alert.runbook_url} | _facts(alert)
    message = {
        "labels": _without_empty(labels),
        "annotations": _without_empty(notes),
        "startsAt": start,
        "endsAt": iso(max(_ends_at(alert, now, lasts), parse_time(start))),
    }
    if alert.dashboard_url:
        message["generatorURL"] = alert.dashboard_url
    return message


def _ends_at(alert: Alert, now: float, lasts: float) -> float:
    if alert.state == "resolved":
        return parse_time(alert.since)
    seconds = _NOTICE_SECONDS if alert.state == "notice" else lasts
    return now + seconds + 1  # times are sent in whole seconds, and must not be cut short


def _facts(alert: Alert) -> dict[str, str]:
    """The figures that the alert has, as text."""
    facts = {}
    if alert.value is not None:
        facts["value"] = f"{alert.value:.4g}"
    if alert.threshold is not None:
        facts["threshold"] = f"{alert.threshold:.4g}"
    if alert.interval:
        low, high = alert.interval
        facts["interval"] = f"{low:.4g} to {high:.4g}"
    if alert.labels is not None:
        facts["labels"] = f"{alert.labels:,}"
    worst = [
        f"{field}={value} (ECE {row['ece']:.3f})"
        for row in alert.worst_segments
        for field, value in row["segment"].items()
    ]
    if worst:
        facts["worst_segments"] = ", ".join(worst)
    return facts


def _links(alert: Alert) -> dict[str, str]:
    return _without_empty({"Dashboard": alert.dashboard_url, "Runbook": alert.runbook_url})


def _without_empty(texts: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in texts.items() if text}


def _escaped(text: str, most: int) -> str:
    """Escape for Slack and cut to length, never in the middle of an entity."""
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    if len(escaped) <= most:
        return escaped
    return re.sub(r"&\w*$", "", escaped[:most]) + "…"
