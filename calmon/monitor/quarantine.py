"""Records that were rejected, kept whole so that they can be read again after a fix."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from calmon.data.columns import numbers, replaced, whole
from calmon.monitor.reading.chunks import CHUNK_BYTES, Chunk
from calmon.schemas.times import iso
from calmon.storage.database import Database, Transaction


def set_aside(transaction: Transaction, stream: str, rejects: pa.Table, now: float) -> None:
    """A record that is already here from the same place, as when a file is loaded twice, is not added again."""
    if len(rejects):
        rows = replaced(rejects, stream=pa.repeat(stream, len(rejects)), received=pa.repeat(int(now), len(rejects)))
        statement = """
            INSERT INTO quarantine BY NAME FROM rejects ANTI JOIN (
                FROM quarantine SEMI JOIN places USING (source, position) WHERE source <> 'http'
            ) USING (stream, source, position, record)"""
        transaction.run(statement, rejects=rows, places=rows.select(["source", "position"]))


def release(transaction: Transaction, ids: pa.Table) -> None:
    transaction.run("DELETE FROM quarantine USING gone WHERE quarantine.id = gone.id", gone=ids)


def listing(database: Database, limit: int) -> list[dict[str, Any]]:
    statement = "SELECT received, stream, source, position, reason, record FROM quarantine ORDER BY id DESC LIMIT $1"
    return [
        {
            "received": iso(at),
            "stream": stream,
            "source": source,
            "position": position,
            "reason": reason,
            "record": record.decode(errors="replace"),
        }
        for at, stream, source, position, reason, record in database.rows(statement, limit)[::-1]
    ]


def reasons(database: Database, since: float = 0) -> dict[str, int]:
    statement = (
        "SELECT reason, count(*) AS n FROM quarantine WHERE received >= $1 GROUP BY ALL ORDER BY n DESC, "
        "reason LIMIT 10"
    )
    return dict(database.rows(statement, int(since)))


def held_chunks(database: Database) -> Iterator[tuple[str, Chunk, pa.Table]]:
    """What is in the quarantine now, oldest first: the stream, a chunk, and the chunk's ids."""
    statement = f"""
        SELECT stream, source, min(id), max(id) FROM (
            SELECT *,
                sum(octet_length(record) + 200) OVER (PARTITION BY stream, source ORDER BY id) // {CHUNK_BYTES} AS part
            FROM quarantine
        ) GROUP BY stream, source, part ORDER BY 3"""
    for stream, source, first, last in database.rows(statement):
        with database.read() as session:
            query = "FROM quarantine WHERE stream = $1 AND source = $2 AND id BETWEEN $3 AND $4 ORDER BY id"
            rows = session.table(query, stream, source, first, last)
        envelopes = [json.loads(text or "{}") for text in rows["envelope"].to_pylist()]
        # Their JSON form no longer shows what was wrong with these rows, so only a corrected file can bring them in.
        refused = {i: reason for i, reason in enumerate(rows["reason"].to_pylist()) if reason.startswith("the row ")}
        chunk = Chunk(
            whole(rows["record"]), source, np.array(numbers(rows["position"])), envelopes.__getitem__, refused
        )
        yield stream, chunk, rows.select(["id"])
