"""For a backtest's scratch database: when each record would have arrived.

A label arrives in the hour of its timestamp, or with none, in its request's. It leaves when a later one replaces it.
One that comes after its request would have been purged has no events.
"""

import pyarrow as pa

from calmon.data.columns import LabelOutcome
from calmon.schemas.times import HOUR_MS
from calmon.storage import requests
from calmon.storage.matches import THINNED
from calmon.storage.purged_ids import DELAY_QUANTILE
from calmon.storage.sampled_ids import REUSED
from calmon.storage.session import Reader, Session

_HOUR_US = 1000 * HOUR_MS
_NEVER = 1 << 40  # an hour that no replay reaches
_ARRIVES = f"greatest(if(dated, label_time, 0) // {_HOUR_US}, time // {HOUR_MS})"
_DELAY = f"{_ARRIVES} - time // {HOUR_MS}"


def sources(reader: Reader) -> pa.Table:
    """Each `model_version` with each `source` that has labelled it."""
    return reader.table("SELECT DISTINCT model_version, source FROM matches")


def create(session: Session, uncounted: pa.Table, retention_hours: int) -> None:
    """Work out the events from the matches. `uncounted` are the `sources` whose labels displace no other's."""
    statement = f"""
        CREATE OR REPLACE TABLE label_events AS
        SELECT requests.*, label, source, said_at AS label_time, true AS dated, arrives, leaves FROM requests JOIN (
            SELECT serial, label, source, if(dated, label_time, time * 1000) AS said_at, {_ARRIVES} AS arrives,
                coalesce(min(arrives) OVER (
                    PARTITION BY serial ORDER BY counts, said_at, coalesce(last_time, label_time), label, source
                    ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING
                ), {_NEVER}) AS leaves
            FROM (
                SELECT matches.*, uncounted.model_version IS NULL AS counts FROM matches LEFT JOIN uncounted
                ON matches.model_version = uncounted.model_version
                AND matches.source IS NOT DISTINCT FROM uncounted.source
            ) WHERE {_DELAY} < {retention_hours} QUALIFY leaves > arrives
        ) USING (serial)"""
    session.run(statement, uncounted=uncounted)


def late_by_hour(reader: Reader, retention_hours: int) -> list[tuple[int, int, float]]:
    """For each hour, how many labels arrive after their request's purge, and the days that nearly all of them took."""
    return reader.rows(f"""
        SELECT arrives, count(*), quantile_cont(delay, {DELAY_QUANTILE}) / 24 FROM (
            SELECT min({_ARRIVES}) AS arrives, min({_DELAY}) AS delay FROM matches
            WHERE {_DELAY} >= {retention_hours} GROUP BY key, label_time
        ) GROUP BY arrives""")


def arriving(reader: Reader, start: int, end: int) -> pa.Table:
    """The requests whose label arrives in a range of hours, with that label."""
    return requests.typed(reader.table("FROM label_events WHERE arrives >= $1 AND arrives < $2", start, end))


def leaving(reader: Reader, start: int, end: int) -> pa.Table:
    """The requests whose label is replaced in a range of hours, with the old label."""
    return requests.typed(reader.table("FROM label_events WHERE leaves >= $1 AND leaves < $2", start, end))


def labelled(reader: Reader, model_version: str, start: int, end: int, one_in: int, silent: bool, now: int) -> pa.Table:
    """As `matches.labelled`, with the labels that stood before the hour `now`."""
    wanted = f"model_version = $1 AND time >= $2 AND time < $3 AND {THINNED}"
    query = f"FROM label_events WHERE {wanted} AND arrives < $5 AND leaves >= $5"
    if silent:
        query = f"""
            SELECT requests.*, label, source, label_time, dated, arrives FROM requests
            LEFT JOIN (SELECT serial, label, source, label_time, dated, arrives {query}) USING (serial)
            WHERE {wanted}"""
    times = (int(start) * HOUR_MS, int(min(end, now)) * HOUR_MS)
    return requests.typed(reader.table(query, model_version, *times, one_in, now))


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
