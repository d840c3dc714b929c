"""From format 1 to format 2. Every figure stays as it was.

Format 1 stored derived values as if they had been logged, so they are carried over as logged. It joined each label to
every request with its id, and those matches are carried over too.
"""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.data.columns import SEGMENT, replaced
from calmon.data.parsed import Parsed
from calmon.storage import inbox, quarantine, requests
from calmon.storage.session import Session, identifier

# Format 1 marked the rejects that a replay cannot mend by how their reason began.
_NOT_REPLAYABLE = "the row "
# A reject is at most 1 MiB, so this many fit in memory.
_REJECTS_AT_ONCE = 2048

_COPIES = """
    INSERT INTO documents FROM old.documents
    WHERE name IN ('standings', 'retired', 'alerts', 'silences', 'kafka', 'gaps', 'tally_settings', 'widest');
    INSERT INTO calibrators FROM old.calibrators ORDER BY id;
    INSERT INTO runs FROM old.runs ORDER BY id;
    INSERT INTO events FROM old.events ORDER BY id;
    INSERT INTO outbox FROM old.outbox ORDER BY id;
    INSERT INTO published FROM old.published;
    INSERT INTO vocabulary FROM old.vocabulary;
    INSERT INTO intake BY NAME FROM old.intake;

    INSERT INTO purged_hours SELECT DISTINCT model, hour, NULL FROM old.purged;
    INSERT INTO sums FROM old.sums ANTI JOIN old.purged USING (model, hour) ORDER BY field, hour;
    INSERT INTO archived_sums
    SELECT * EXCLUDE (merged) FROM old.sums SEMI JOIN old.purged USING (model, hour) ORDER BY field, hour;

    INSERT INTO labels BY NAME SELECT * EXCLUDE (matched), matched::TINYINT AS outcome FROM old.labels;
    INSERT INTO matches BY NAME
    SELECT serial, key, time, requests.model_version, label_time, label, source, true AS latest
    FROM requests JOIN labels USING (key) ORDER BY serial;

    INSERT INTO seen_classes
    SELECT DISTINCT model_version, if(value IN ('(none)', '(other)'), '', value) FROM sums
    WHERE field IN ('', 'top_intent') AND model_version NOT IN (SELECT model_version FROM calibrators)"""


def migrate(session: Session, schema: str) -> None:
    """Fill the session's empty database from the one attached as `old`."""
    tables = ("calibrators", "runs", "events", "outbox")
    last_id = max(session.rows(f"SELECT coalesce(max(id), 0) FROM old.{table}")[0][0] for table in tables)
    session.run(f"CREATE SEQUENCE ids START {last_id + 1}")
    session.run(schema)
    _copy_requests(session)
    session.run(_COPIES)
    _copy_inbox(session)
    _copy_quarantine(session)


def _copy_requests(session: Session) -> None:
    """Their arrival was not stored, so all count as received when the last record was."""
    segments = [name for name, *_ in session.rows("DESCRIBE old.requests") if name.startswith(SEGMENT)]
    requests.add_segment_columns(session, segments)
    renames = ["model AS model_version"]
    renames += [f"{identifier(name)} AS {identifier(requests.column_for(name))}" for name in segments]
    ((received,),) = session.rows("SELECT coalesce(max(hour) + 1, 0) * 3600 FROM old.intake")
    query = f"SELECT * RENAME ({', '.join(renames)}), rowid AS serial, {received} AS received FROM old.requests"
    session.run(f"INSERT INTO requests BY NAME {query}")


def _copy_inbox(session: Session) -> None:
    for number, packed in session.rows("SELECT id, batch FROM old.inbox ORDER BY id"):
        kind, *streams, empty, _ = msgspec.msgpack.decode(packed)
        rows, rejects = (pa.ipc.open_stream(stream).read_all() for stream in streams)
        if kind == "inference":
            rows = rows.rename_columns({"model": "model_version"})
            rows = replaced(rows, request_id=pa.nulls(len(rows), pa.string()))
        else:
            unnamed = pa.nulls(len(rows), rows["label"].type)
            rows = replaced(rows, model=unnamed, model_version=unnamed, dated=pa.nulls(len(rows), pa.bool_()))
        inbox.add(session, {number: Parsed(kind, rows, _with_replayable(rejects), empty)})


def _copy_quarantine(session: Session) -> None:
    ids = np.array([number for (number,) in session.rows("SELECT id FROM old.quarantine ORDER BY id")])
    for start in range(0, len(ids), _REJECTS_AT_ONCE):
        wanted = ids[start : start + _REJECTS_AT_ONCE].tolist()
        query = "SELECT * EXCLUDE (id) FROM old.quarantine WHERE id BETWEEN $1 AND $2 ORDER BY id"
        quarantine.append(session, _with_replayable(session.table(query, wanted[0], wanted[-1])))


def _with_replayable(rejects: pa.Table) -> pa.Table:
    return replaced(rejects, replayable=pc.invert(pc.starts_with(rejects["reason"], _NOT_REPLAYABLE)))
