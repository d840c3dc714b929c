"""What became of the records, by the hour in which calmon received them."""

from typing import NamedTuple

import msgspec
import numpy as np

from calmon.data.history import Arrivals
from calmon.schemas.records import Counts
from calmon.schemas.times import hour_of
from calmon.storage.session import Reader, Session


class Fates(NamedTuple):
    """What happened to records after they were counted."""

    matched: int = 0
    """Labels that found their request."""
    delay_seconds: float = 0.0
    """The time from request to label, summed over those."""
    expired: int = 0
    """Labels that were deleted while they still waited for their request."""
    expired_set_aside: int = 0
    """Labels that had been set aside when their requests were purged."""
    evicted: int = 0
    """Rejects that a full quarantine dropped."""


def add(session: Session, now: float, stream: str, counts: Counts, fates: Fates) -> None:
    """Add to an hour's counts."""
    values = (hour_of(now), stream, *msgspec.structs.astuple(counts), *fates)
    session.run(f"INSERT INTO intake VALUES ({', '.join('?' * len(values))})", *values)


def merge(session: Session) -> None:
    """Add up each hour's rows."""
    totals = session.table(
        "SELECT hour, stream, sum(COLUMNS(* EXCLUDE (hour, stream)))::DOUBLE FROM intake GROUP BY ALL"
    )
    session.run("DELETE FROM intake")
    session.append("intake", totals)


def arrivals(reader: Reader, start: int, end: int) -> Arrivals:
    """Requests, labels and unusable records in each hour."""
    statement = """
        SELECT hour - $1, sum(if(stream = 'inference', stored + repeated, 0)),
            sum(if(stream = 'feedback', stored, 0)), sum(rejected + too_late)
        FROM intake WHERE hour >= $1 AND hour < $2 GROUP BY hour"""
    counts = np.zeros((len(Arrivals._fields), end - start))
    for hour, *values in reader.rows(statement, start, end):
        counts[:, hour] = values
    return Arrivals(*counts)


def stream_totals(reader: Reader, stream: str) -> tuple[Counts, int | None]:
    """A stream's counts over all time, and the last hour in which a record of it was stored."""
    sums = ", ".join(f"coalesce(sum({name}), 0)::BIGINT" for name in Counts.__struct_fields__)
    statement = f"SELECT max(hour) FILTER (stored > 0), {sums} FROM intake WHERE stream = $1"
    last_hour, *counts = reader.rows(statement, stream)[0]
    return Counts(*counts), last_hour


def fates(reader: Reader) -> Fates:
    """The fates of all records so far."""
    sums = ", ".join(f"coalesce(sum({name}), 0)" for name in Fates._fields)
    return Fates(*reader.rows(f"SELECT {sums} FROM intake")[0])
