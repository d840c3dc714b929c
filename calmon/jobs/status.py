"""The monitor's own state: what it holds, what it rejected, and what it has yet to deliver."""

from typing import Any

from calmon.jobs.monitor import Monitor
from calmon.monitor import quarantine
from calmon.schemas.records import STREAMS, Counts
from calmon.schemas.times import HOUR, hour_of, iso

NO_RECEIVER = "No receiver is configured, so alerts reach no one. Add one under [receivers] in the config."


def status_of(monitor: Monitor, now: float) -> dict[str, Any]:
    pipeline, rows = monitor.pipeline, monitor.database.rows
    sums = ", ".join(f"sum({name})::BIGINT" for name in Counts.__struct_fields__)
    intake = {
        row[0]: row[1:]
        for row in rows(f"SELECT stream, max(hour) FILTER (stored > 0), {sums} FROM intake GROUP BY stream")
    }
    streams = {}
    for stream in STREAMS:
        last, *counts = intake.get(stream, (None, *[0] * len(Counts.__struct_fields__)))
        streams[stream] = dict(zip(Counts.__struct_fields__, counts, strict=True)) | {
            "last_hour": last and iso(last * HOUR)
        }
    ((matched, delay, expired),) = rows(
        "SELECT sum(matched)::BIGINT, sum(delay_seconds), sum(expired)::BIGINT FROM intake"
    )
    ((waiting,),) = rows("SELECT count(*) FROM labels WHERE NOT matched")
    ((quarantined,),) = rows("SELECT count(*) FROM quarantine")
    outbox = {
        name: (depth, oldest)
        for name, depth, oldest in rows("SELECT receiver, count(*), min(time) FROM outbox GROUP BY ALL")
    }
    return {
        "models": _models(monitor, now),
        "streams": streams,
        "labels": {
            "matched": matched or 0,
            "unmatched": waiting,
            "expired_unmatched": expired or 0,
            "delay_seconds_sum": delay or 0.0,
        },
        "quarantined": quarantined,
        "quarantine_reasons": quarantine.reasons(pipeline.database) if quarantined else {},
        "receivers": {
            name: {"waiting": outbox[name][0], "oldest_seconds": now - outbox[name][1]}
            if name in outbox
            else {"waiting": 0, "oldest_seconds": 0}
            for name in monitor.config.receivers
        },
        "firing": sum(alert.state == "firing" for alert in monitor.alert_store.alerts.values()),
        "warnings": [] if monitor.config.receivers else [NO_RECEIVER],
    }


def _models(monitor: Monitor, now: float) -> list[dict[str, Any]]:
    statement = """
        SELECT model, sum(requests)::BIGINT AS n, sum(matched)::BIGINT, max(hour) FILTER (requests > 0) FROM sums
        WHERE field = '' GROUP BY model HAVING n > 0"""
    catalog, traffic = monitor.catalog, {row[0]: row[1:] for row in monitor.database.rows(statement)}
    recent, result = monitor.history.timeline(hour_of(now) - 1, hour_of(now) + 1), []
    for name in dict.fromkeys([*catalog.versions, *sorted(traffic, key=lambda name: -traffic[name][0])[:100]]):
        model, run = catalog.versions.get(name), monitor.runs.latest.get(name)
        requests, labels, newest = traffic.get(name, (0, 0, None))
        served = {logged: hours.sum() for (owner, logged), hours in zip(*recent[:2], strict=True) if owner == name}
        active = model.active.calibrator_version if model else None
        adopted = sum(
            count for logged, count in served.items() if model and model.calibrator_for(logged) is model.active
        )
        result.append(
            {
                "model_version": name,
                "requests": requests,
                "labels": labels,
                "newest_hour": newest and iso(newest * HOUR),
                "calibrator_version": active,
                "temperature": model.active.temperature if model else None,
                "adopted": float(adopted / sum(served.values())) if model and served else None,
                "pinned": bool(model and model.state.pinned),
                "retired": name in catalog.retired,
                "last_refit": run.time if run else None,
                "last_outcome": run.outcome if run else None,
            }
        )
    return result
