"""Reading the store's history."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import pyarrow as pa

from calmon.calibration.cells import CELLS, MEASURES
from calmon.data.catalog import CalibratorFilter
from calmon.data.columns import categories, factorize, numbers
from calmon.data.cube import OVERALL, Cube
from calmon.data.history import ALL_TRAFFIC, Arrivals, Gap, Timeline, Unmatched
from calmon.monitor.join import JOINED, as_requests
from calmon.schemas.times import HOUR_MS
from calmon.storage.database import Database
from calmon.storage.session import Session

SUMMED = ", ".join(f"sum({name}) AS {name}" for name in MEASURES)
_STRAYS = 50


class StoredHistory:
    """`History` from the database."""

    def __init__(self, database: Database, session: Session | None = None) -> None:
        """With a `session`, cubes are read within its transaction."""
        self._database, self._session = database, session

    def cube(
        self,
        model: str,
        fields: Sequence[str],
        edges: Sequence[int],
        served: CalibratorFilter = ALL_TRAFFIC,
        flat: bool = False,
        only: str | None = None,
    ) -> Cube:
        """`only` keeps one value of the fields."""
        first, widths = int(edges[0]), np.diff(edges)
        period = f"(hour - $2) // {max(int(widths[0]), 1)}"
        if (widths != widths[0]).any():
            period = " + ".join(f"(hour >= {int(edge)})::INT" for edge in edges[1:-1])
        wanted, calibrators = [*fields, OVERALL], served.names or ("\0",)  # no name has this character
        places = iter(range(5, 5 + len(wanted) + len(calibrators)))
        statement = f"""
            SELECT {period} AS period, field, value, {"0" if flat else "cell"} AS stratum, {SUMMED} FROM sums
            WHERE model = $1 AND hour >= $2 AND hour < $3 AND field IN ({", ".join(f"${next(places)}" for _ in wanted)})
            AND (calibrator IN ({", ".join(f"${place}" for place in places)})) <> {served.others}
            AND ($4::VARCHAR IS NULL OR value = $4 OR field = '')
            GROUP BY ALL HAVING sum(requests) + sum(matched) + sum(labels) + sum(label_confidence) > 1e-9"""
        with nullcontext(self._session) if self._session else self._database.read() as session:
            sums = session.table(statement, model, first, int(edges[-1]), only, *wanted, *calibrators)
        field, value = categories(sums["field"]), categories(sums["value"])
        pairs, pair = factorize(field.codes * len(value.names) + value.codes)
        slices = [
            (field.names[code // len(value.names)], value.names[code % len(value.names)]) for code in pairs.tolist()
        ]
        index = (numbers(sums["period"]), pair, numbers(sums["stratum"]))
        return Cube.of(
            slices, len(widths), index, np.array([numbers(sums[name]) for name in MEASURES]), 1 if flat else CELLS
        )

    def timeline(self, start: int, end: int) -> Timeline:
        statement = """
            SELECT model, calibrator, list(hour - $1), list(requests), list(labels) FROM (
                SELECT model, calibrator, hour, sum(requests) AS requests, sum(labels) AS labels FROM sums
                WHERE field = '' AND hour >= $1 AND hour < $2 GROUP BY ALL HAVING sum(requests) > 0
            ) GROUP BY ALL ORDER BY model, calibrator"""
        rows = self._database.rows(statement, start, end)
        counts = np.zeros((2, len(rows), end - start))
        for i, (_, _, hours, requests, labels) in enumerate(rows):
            counts[:, i, hours] = requests, labels
        return Timeline([(row[0], row[1]) for row in rows], counts[0], counts[1])

    def arrivals(self, start: int, end: int) -> Arrivals:
        statement = """
            SELECT hour - $1, sum(if(stream = 'inference', stored + repeated, 0)),
                sum(if(stream = 'feedback', stored, 0)), sum(rejected + too_late)
            FROM intake WHERE hour >= $1 AND hour < $2 GROUP BY hour"""
        counts = np.zeros((3, end - start))
        for hour, *values in self._database.rows(statement, start, end):
            counts[:, hour] = values
        return Arrivals(*counts)

    def gaps(self) -> list[Gap]:
        return self._database.get("gaps", list[Gap], [])

    def unmatched(self, since: float, before: float) -> Unmatched:
        statement = """
            SELECT count(*), count(*) FILTER (NOT matched), max(request_id, 3) FILTER (NOT matched)
            FROM labels WHERE received >= $1 AND label_time < $2"""
        labels, unmatched, ids = self._database.rows(statement, int(since), int(before * 1e6))[0]
        return Unmatched(labels, unmatched, ids or [], self._database.get("request_ids", list[str], []))

    def labelled(self, model: str, start: int, end: int, one_in: int = 1) -> pa.Table:
        statement = f"""
            {JOINED} FROM requests r JOIN (FROM labels WHERE matched AND (key >> 8) % $4 = 0) l USING (key)
            WHERE model = $1 AND time >= $2 AND time < $3"""
        with self._database.read() as session:
            return as_requests(session.table(statement, model, int(start) * HOUR_MS, int(end) * HOUR_MS, one_in))

    def hours(self, model: str | None = None) -> dict[str, list[int]]:
        """For each model version, the hours that have requests."""
        statement = """
            SELECT model, list(hour ORDER BY hour) FROM (
                SELECT model, hour FROM sums WHERE field = '' AND ($1::VARCHAR IS NULL OR model = $1)
                GROUP BY ALL HAVING sum(requests) > 0
            ) GROUP BY model ORDER BY model"""
        return dict(self._database.rows(statement, model))

    def span(self, model: str | None = None) -> tuple[int, int] | None:
        """The hours from the first request to the newest, not counting a few strays far outside the rest."""
        statement = """
            SELECT hour, sum(requests) AS n FROM sums WHERE field = '' AND ($1::VARCHAR IS NULL OR model = $1)
            GROUP BY hour HAVING n > 0 ORDER BY hour"""
        return span_of(self._database.rows(statement, model))

    def counts(self, model: str, field: str, start: int, end: int, most: int = 20) -> dict[str, int]:
        """The values of `field` with the most labels."""
        statement = """
            SELECT value, sum(labels)::BIGINT AS n FROM sums
            WHERE model = $1 AND field = $2 AND hour >= $3 AND hour < $4
            GROUP BY value HAVING n > 0 ORDER BY n DESC, value LIMIT $5"""
        return dict(self._database.rows(statement, model, field, start, end, most))

    def calibrators(self, model: str, start: int, end: int) -> list[str]:
        statement = "SELECT DISTINCT calibrator FROM sums WHERE model = $1 AND field = '' AND hour >= $2 AND hour < $3"
        return sorted(name for (name,) in self._database.rows(statement, model, start, end))


def span_of(requests_by_hour: Sequence[tuple[int, float]]) -> tuple[int, int] | None:
    if not requests_by_hour:
        return None
    hours, counts = np.array(requests_by_hour).T
    total = counts.cumsum()
    strays = min(_STRAYS, max(total[-1] / 100, 1 if total[-1] > 10 else 0))
    first, last = hours[np.searchsorted(total, strays, "right")], hours[np.searchsorted(total, total[-1] - strays)]
    return int(hours[hours >= first - 24][0]), int(hours[hours <= last + 24][-1]) + 1
