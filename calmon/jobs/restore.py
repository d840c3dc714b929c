"""Restoring a backup, and telling on-call that it may have moved the routers."""

import shutil
from pathlib import Path

from calmon.errors import CalmonError
from calmon.jobs.registry import described, notice_of
from calmon.schemas.alerts import Alert
from calmon.storage import alerts, calibrators, outbox
from calmon.storage.database import Database
from calmon.storage.folder import StateFolder
from calmon.storage.formats.runner import format_of

_ACTION = "If a later calibrator was in service, run `calmon refit`, or publish it again with `calmon fit --promote`."


def restore(backup: Path, folder: StateFolder, memory_mb: int, now: float) -> list[Alert]:
    """Put a backup into a folder that has no database, and return the notices that the next daemon will send.

    A backup holds no config, so the receivers are not known yet.
    """
    format_of(backup)
    folder.create()
    if not folder.try_lock() or any(folder.path.glob(f"{folder.database.name}*")):
        raise CalmonError(f"{folder.path} already holds a database; restore into a new folder")
    partial = folder.database.with_name("restoring.duckdb")
    try:
        partial.with_suffix(".duckdb.wal").unlink(missing_ok=True)
        shutil.copyfile(backup, partial)
        partial.chmod(0o600)
        notices = _queue_notices(Database(partial, memory_mb), now)
        partial.rename(folder.database)
    finally:
        partial.unlink(missing_ok=True)
        folder.unlock()
    return notices


def _queue_notices(database: Database, now: float) -> list[Alert]:
    notices = []
    try:
        catalog = calibrators.read_catalog(database)
        with database.write() as transaction:
            for name in sorted(catalog.versions.keys() - catalog.retired):
                model = catalog.versions[name]
                summary = (
                    f"A backup was restored, so routers now get {described(model.active)}. "
                    "Any swap since the backup is undone."
                )
                notice = notice_of("calibrator_restored", model, model.active.calibrator_version, summary, _ACTION, now)
                alerts.add_event(transaction, notice, now)
                outbox.add(transaction, outbox.UNROUTED, notice, now)
                notices.append(notice)
    finally:
        database.close()
    return notices
