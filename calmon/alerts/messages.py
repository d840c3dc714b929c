"""An alert in each service's own format."""

import re
from typing import Any

import msgspec

from calmon.schemas.alerts import Alert
from calmon.schemas.times import iso, parse_time

_NOTICE_SECONDS = 15 * 60


def webhook(alert: Alert) -> dict[str, Any]:
    """`key` is the same for a firing, its repeats and its resolution; with `fired_at` it names one incident."""
    return {"type": "notice" if alert.state == "notice" else "alert", "key": alert.key} | msgspec.to_builtins(alert)


def _facts(alert: Alert) -> dict[str, str]:
    worst = [
        f"{field}={value} (ECE {row['ece']:.3f})"
        for row in alert.worst_segments
        for field, value in row["segment"].items()
    ]
    facts = {
        "value": alert.value is not None and f"{alert.value:.4g}",
        "threshold": alert.threshold is not None and f"{alert.threshold:.4g}",
        "interval": alert.interval and "{:.4g} to {:.4g}".format(*alert.interval),
        "labels": alert.labels is not None and f"{alert.labels:,}",
        "worst_segments": ", ".join(worst),
    }
    return {name: text for name, text in facts.items() if text}


def slack(alert: Alert) -> dict[str, Any]:
    facts = "; ".join(f"{name.replace('_', ' ')}: {text}" for name, text in _facts(alert).items())
    action = alert.action if alert.state != "resolved" else ""
    parts = [f"{alert.title} ({alert.severity})", alert.summary, facts, action and f"Next: {action}"]
    links = [
        f"{name}: {url}" for name, url in (("Dashboard", alert.dashboard_url), ("Runbook", alert.runbook_url)) if url
    ]
    lines = [_escaped(part, 700) for part in parts if part] + [_escaped(link, 500) for link in links]
    return {"text": "\n".join(lines), "mrkdwn": False}


def _escaped(text: str, most: int) -> str:
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return escaped if len(escaped) <= most else re.sub(r"&\w*$", "", escaped[:most]) + "…"


def pagerduty(alert: Alert, routing_key: str) -> dict[str, Any]:
    event = {"routing_key": routing_key, "dedup_key": f"calmon-{alert.incident}"}
    if alert.state == "resolved":
        return event | {"event_action": "resolve"}
    links = (("Dashboard", alert.dashboard_url), ("Runbook", alert.runbook_url))
    return event | {
        "event_action": "trigger",
        "payload": {
            "summary": f"{alert.rule}: {alert.scope}. {alert.summary}"[:1024],
            "source": (alert.model_version or "calmon")[:255],
            "severity": {"page": "critical", "ticket": "warning", "notice": "info"}[alert.severity],
            "class": alert.rule,
            "custom_details": _facts(alert) | {"segment": alert.segment, "action": alert.action},
        },
        "links": [{"href": url, "text": text} for text, url in links if url],
    }


def alertmanager(alert: Alert, now: float, lasts: float) -> dict[str, Any]:
    """Alertmanager resolves a firing alert that is not sent again within `lasts` seconds."""
    start = alert.fired_at or alert.since
    end = (
        parse_time(alert.since)
        if alert.state == "resolved"
        else now + (_NOTICE_SECONDS if alert.state == "notice" else lasts) + 1
    )
    labels = {
        "alertname": alert.rule,
        "severity": alert.severity,
        "service": "calmon",
        "model_version": alert.model_version,
    }
    labels |= {"segment": ",".join(f"{field}={value}" for field, value in alert.segment.items())}
    labels |= {"calibrator_version": alert.details.get("calibrator_version", "")} if alert.state == "notice" else {}
    notes = {"summary": alert.summary, "action": alert.action, "runbook_url": alert.runbook_url} | _facts(alert)
    return {
        "labels": {name: value for name, value in labels.items() if value},
        "annotations": {name: text for name, text in notes.items() if text},
        "startsAt": start,
        "endsAt": iso(max(end, parse_time(start))),
    } | ({"generatorURL": alert.dashboard_url} if alert.dashboard_url else {})
