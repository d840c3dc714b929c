"""Deleting raw rows once they are old. Sums are kept for good."""

from collections.abc import Collection

from calmon.data.columns import SEGMENT
from calmon.monitor.pipeline import Pipeline
from calmon.schemas.config import CLASS_FIELD
from calmon.schemas.times import DAY, HOUR_MS, hour_after, hour_of


def purge(pipeline: Pipeline, days: int, now: float, receivers: Collection[str] = ()) -> int:
    """Delete the requests from over `days` before the newest one, with their labels, and return how many.

    Outbox entries go too once they are that old, if their receiver is no longer among `receivers`.
    """
    if not (span := pipeline.history.span()):
        return 0
    horizon, received = min(span[1], hour_after(now)) - 24 * days, int(now - days * DAY)
    with pipeline.database.write() as transaction:
        run, old = transaction.rows, horizon * HOUR_MS
        run(f"INSERT INTO purged SELECT DISTINCT model, time // {HOUR_MS} FROM requests WHERE time < $1", old)
        # A label stays while any version of the model still has its request.
        gone = transaction.table(
            "SELECT DISTINCT key FROM labels SEMI JOIN (SELECT key FROM requests WHERE time < $1) USING (key)", old
        )
        (deleted,) = run("DELETE FROM requests WHERE time < $1", old)[0]
        if len(gone):
            statement = """
                DELETE FROM labels USING (
                    FROM gone ANTI JOIN (SELECT key FROM requests SEMI JOIN gone USING (key)) USING (key)
                ) orphans WHERE labels.key = orphans.key"""
            transaction.run(statement, gone=gone)
        if expired := run("DELETE FROM labels WHERE NOT matched AND received < $1", received)[0][0]:
            run("INSERT INTO intake VALUES ($1, 'feedback', 0, 0, 0, 0, 0, 0, 0, $2)", hour_of(now), expired)
        run("DELETE FROM quarantine WHERE received < $1", received)
        run(
            "DELETE FROM outbox WHERE time < $1 AND NOT list_contains($2::VARCHAR[], receiver)",
            received,
            list(receivers),
        )
        if deleted:  # values that no retained hour has make room for new ones
            statement = f"""
                DELETE FROM vocabulary WHERE field <> 'source' AND (field, value) NOT IN (
                    SELECT DISTINCT if(field = '{CLASS_FIELD}', 'top', '{SEGMENT}' || field), value
                    FROM sums WHERE hour >= $1
                )"""
            run(statement, horizon)
            transaction.after_commit(pipeline.vocabulary.reload)
    return deleted
