"""Gathering the monitor's own state."""

import msgspec

from calmon.data.serving import recent_shares
from calmon.jobs.monitor import Monitor
from calmon.schemas.records import STREAMS
from calmon.schemas.status import LabelStatus, ReceiverStatus, Status, StreamStatus, VersionStatus
from calmon.schemas.times import HOUR, hour_of, iso
from calmon.storage import intake, labels, outbox, quarantine, sums
from calmon.storage.session import Reader

NO_RECEIVER = "No receiver is configured, so alerts reach no one. Add one under [receivers] in the config."
# A wrong mapping can make thousands of versions, so only the busiest are listed, and all that have a baseline.
_BUSIEST_VERSIONS = 100


def status_of(monitor: Monitor, now: float) -> Status:
    """The state as stored. It does not wait for the join."""
    database = monitor.database
    fates = intake.fates(database)
    stored = labels.tally(database)
    receivers = {name: ReceiverStatus(0, 0) for name in monitor.config.receivers}
    for name, backlog in outbox.backlogs(database).items():
        if name in receivers:
            receivers[name] = ReceiverStatus(backlog.messages, now - backlog.oldest_time)
    return Status(
        models=_versions(monitor, now),
        streams={stream: _stream(database, stream) for stream in STREAMS},
        labels=LabelStatus(
            matched=fates.matched,
            unmatched=stored.waiting,
            expired_unmatched=fates.expired,
            delay_seconds_sum=fates.delay_seconds,
            set_aside=stored.id_reused + stored.model_unclear + fates.expired_set_aside,
        ),
        quarantined=quarantine.count(database),
        quarantine_reasons=quarantine.reasons(database),
        quarantine_dropped=fates.evicted,
        receivers=receivers,
        firing=sum(alert.state == "firing" for alert in monitor.alert_store.alerts.values()),
        warnings=[] if receivers else [NO_RECEIVER],
    )


def _stream(reader: Reader, stream: str) -> StreamStatus:
    counts, last_hour = intake.stream_totals(reader, stream)
    return StreamStatus(**msgspec.structs.asdict(counts), last_hour=_time_of(last_hour))


def _versions(monitor: Monitor, now: float) -> list[VersionStatus]:
    catalog = monitor.catalog
    totals = sums.totals(monitor.database)
    recent = monitor.history.timeline(hour_of(now) - 1, hour_of(now) + 1)
    rows = []
    for name in dict.fromkeys([*catalog.versions, *list(totals)[:_BUSIEST_VERSIONS]]):
        model = catalog.versions.get(name)
        run = monitor.runs.latest.get(name)
        request_count, label_count, newest_hour = totals.get(name, (0, 0, None))
        shares = recent_shares(model, recent) if model else {}
        rows.append(
            VersionStatus(
                model_version=name,
                requests=request_count,
                labels=label_count,
                newest_hour=_time_of(newest_hour),
                calibrator_version=model.active.calibrator_version if model else None,
                temperature=model.active.temperature if model else None,
                adopted=shares.get(model.active.calibrator_version, 0.0) if model and shares else None,
                pinned=bool(model and model.state.pinned),
                retired=name in catalog.retired,
                last_refit=run.time if run else None,
                last_outcome=run.outcome if run else None,
            )
        )
    return rows


def _time_of(hour: int | None) -> str | None:
    return None if hour is None else iso(hour * HOUR)
