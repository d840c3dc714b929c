"""For a backtest's scratch database: when each record would have arrived.

A label arrives in the hour of its timestamp, or with none, in its request's. It leaves when a later one replaces it.
"""

import pyarrow as pa

from calmon.data.columns import LabelOutcome
from calmon.schemas.times import HOUR_MS
from calmon.storage import requests
from calmon.storage.matches import THINNED
from calmon.storage.sampled_ids import REUSED
from calmon.storage.session import Reader, Session

_HOUR_US = 1000 * HOUR_MS
_NEVER = 1 << 40  # an hour that no replay reaches


def create(session: Session) -> None:
    """Work out the events from the matches."""
    session.run(f"""
        CREATE TABLE label_events AS
        SELECT requests.*, label, source, said_at AS label_time, true AS dated, arrives, leaves FROM requests JOIN (
            SELECT serial, label, source, if(dated, label_time, time * 1000) AS said_at,
                greatest(if(dated, label_time, 0) // {_HOUR_US}, time // {HOUR_MS}) AS arrives,
                lead(arrives, 1, {_NEVER}) OVER (
                    PARTITION BY serial
                    ORDER BY if(dated, label_time, time * 1000), coalesce(last_time, label_time), label, source
                ) AS leaves
            FROM matches QUALIFY leaves > arrives
        ) USING (serial)""")


def arriving(reader: Reader, start: int, end: int) -> pa.Table:
    """The requests whose label arrives in a range of hours, with that label."""
    return requests.typed(reader.table("FROM label_events WHERE arrives >= $1 AND arrives < $2", start, end))


def leaving(reader: Reader, start: int, end: int) -> pa.Table:
    """The requests whose label is replaced in a range of hours, with the old label."""
    return requests.typed(reader.table("FROM label_events WHERE leaves >= $1 AND leaves < $2", start, end))


def labelled(reader: Reader, model_version: str, start: int, end: int, one_in: int, now: int) -> pa.Table:
    """As `matches.labelled`, with the labels that stood before the hour `now`."""
    query = f"""
        FROM label_events WHERE model_version = $1 AND time >= $2 AND time < $3 AND {THINNED}
        AND arrives < $5 AND leaves >= $5"""
    return requests.typed(reader.table(query, model_version, int(start) * HOUR_MS, int(end) * HOUR_MS, one_in, now))


def outcomes_by_hour(reader: Reader) -> list[tuple[int, LabelOutcome, int]]:
    """How many labels with each outcome arrive in each hour. One with neither a time nor a request never does."""
    statement = f"""
        SELECT if(dated, label_time // {_HOUR_US}, request_hour) AS hour, outcome, count(*)
        FROM labels LEFT JOIN (
            SELECT key, max(time) // {HOUR_MS} AS request_hour
            FROM requests SEMI JOIN (SELECT key FROM labels WHERE NOT dated) USING (key) GROUP BY key
        ) USING (key) WHERE hour IS NOT NULL GROUP BY ALL"""
    return [(hour, LabelOutcome(outcome), count) for hour, outcome, count in reader.rows(statement)]


def reuse_by_hour(reader: Reader) -> list[tuple[int, int, int]]:
    """For each hour, how many ids were sampled, and how many of them an earlier request had too."""
    return reader.rows(f"""
        SELECT hour, count(*), count(*) FILTER (reused)
        FROM (SELECT time // {HOUR_MS} AS hour, {REUSED} AS reused FROM sampled_ids) GROUP BY hour""")
