"""Stored logs played back on event time, as a `History` that knows only what had arrived by then."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from scipy.sparse import csc_array

from calmon.alerts.context import LABEL_PATIENCE_HOURS, LOOKBACK_HOURS
from calmon.backtest.rescoring import rescored
from calmon.calibration.cells import CELLS, MEASURES, Cells
from calmon.calibration.scores import Array
from calmon.data.catalog import CalibratorFilter
from calmon.data.columns import categories, factorize, numbers
from calmon.data.cube import OVERALL, WHOLE, Cube
from calmon.data.history import ALL_TRAFFIC, Arrivals, Gap, Timeline, Unmatched
from calmon.monitor.batching import HOUR_SIZES, hour_ranges
from calmon.monitor.join import as_requests
from calmon.monitor.pipeline import Pipeline
from calmon.schemas.times import HOUR_MS

_HOUR_US = 1000 * HOUR_MS
_STEP = 1 << 20  # a tally's "hour" here is step * _STEP + the request's hour
_VALUES_AT_ONCE = 6_000_000
_KEPT_HOURS = LOOKBACK_HOURS + LABEL_PATIENCE_HOURS

_EVENTS = f"""
    CREATE TABLE label_events AS
    SELECT r.*, l.request_id, l.label, l.source, arrives, leaves FROM requests r JOIN (
        SELECT key, model, request_id, label, source,
            greatest(coalesce(label_time, 0) // {_HOUR_US}, time // {HOUR_MS}) AS arrives,
            lead(arrives, 1, {1 << 40}) OVER (
                PARTITION BY key, model
                ORDER BY coalesce(label_time, time * 1000), if(label_time IS NULL, sent.rowid, 0), label, source
            ) AS leaves
        FROM requests JOIN sent_labels sent USING (key) QUALIFY leaves > arrives
    ) l USING (key, model)"""


@dataclass
class _Sums:
    """The changes to one field's sums under one logged calibrator, in the order in which they arrive."""

    values: dict[str, int] = field(default_factory=dict)
    steps: Array = field(default_factory=lambda: np.empty(0, np.int32))
    hours: Array = field(default_factory=lambda: np.empty(0, np.int32))
    places: Array = field(default_factory=lambda: np.empty(0, np.int32))
    measures: Array = field(default_factory=lambda: np.empty((0, len(MEASURES))))

    def keep(self, first: int, end: int) -> None:
        rows = self._between(first, end)
        self.steps, self.hours, self.places, self.measures = (
            part[rows] for part in (self.steps, self.hours, self.places, self.measures)
        )

    def extend(self, steps: Array, hours: Array, values: Array, cells: Array, measures: Array) -> None:
        new = (steps, hours, values * CELLS + cells)
        self.steps, self.hours, self.places = (
            np.r_[old, part.astype(np.int32)]
            for old, part in zip((self.steps, self.hours, self.places), new, strict=True)
        )
        self.measures = np.concatenate([self.measures, measures])

    def summed(self, edges: Sequence[int], now: int, flat: bool) -> Array:
        """Axes: period, value, cell, measure."""
        rows, width = self._between(edges[0], now), 1 if flat else CELLS
        # Hours outside the edges go to a spare period at the end.
        periods = len(edges) - 1
        period_of = np.r_[periods, np.arange(periods).repeat(np.diff(edges)), periods].astype(np.int32) * np.int32(
            len(self.values) * width
        )
        index = period_of.take(self.hours[rows] - (edges[0] - 1), mode="clip") + (
            self.places[rows] // CELLS if flat else self.places[rows]
        )
        shape = ((periods + 1) * len(self.values) * width, len(index))
        spread = csc_array((np.ones(len(index)), index, np.arange(len(index) + 1, dtype=np.int32)), shape)
        return (spread @ self.measures[rows]).reshape(periods + 1, -1, width, len(MEASURES))[:-1]

    def _between(self, first: int, end: int) -> slice:
        return slice(*self.steps.searchsorted(np.array([first, end], np.int32)))


class Replay:
    """The store holds every request once and every label as it was sent."""

    def __init__(self, pipeline: Pipeline, keep_sums: bool) -> None:
        """With `keep_sums`, the store's sums become those of the replay, for a report."""
        self._pipeline, self._keep_sums, self._now = pipeline, keep_sums, 0
        self._sums: dict[tuple[str, str], dict[str, _Sums]] = {}
        database = pipeline.database
        with database.write() as transaction:
            transaction.rows(_EVENTS)
        self._sizes = database.rows(f"SELECT {HOUR_SIZES}, count(*) FROM requests GROUP BY 1 ORDER BY 1")
        self._requests = {hour: count for hour, _, count in self._sizes}
        arrivals = f"""
            SELECT coalesce(label_time // {_HOUR_US}, arrives), count(*), count(*) FILTER (arrives IS NULL)
            FROM sent_labels LEFT JOIN (SELECT key, min(arrives) AS arrives FROM label_events GROUP BY key) USING (key)
            GROUP BY 1"""
        self._labels = {hour: counts for hour, *counts in database.rows(arrivals)}
        self._unmatched_ids = [
            row[0] for row in database.rows("SELECT request_id FROM labels WHERE NOT matched LIMIT 3")
        ]
        self._request_ids = database.get("request_ids", list[str], [])

    def hours(self, first: int, end: int) -> Iterator[int]:
        """Yield each hour's end once its records are in. A calibrator that is swapped in then scores the rest."""
        sizes = {hour: size for hour, size, _ in self._sizes}
        for start, stop in hour_ranges([(hour, sizes.get(hour, 0) + 1) for hour in range(first, end)], _VALUES_AT_ONCE):
            while start < stop:
                swaps = self._swaps()
                sums = self._load(start, stop, from_the_start=start == first)
                while start < stop and swaps == self._swaps():
                    self._now = start = start + 1
                    yield start
                if self._keep_sums:
                    steps = numbers(sums["hour"])
                    with self._pipeline.database.write() as transaction:
                        transaction.append(
                            "sums", sums.set_column(0, "hour", pa.array(steps % _STEP)).filter(steps // _STEP < start)
                        )

    def _swaps(self) -> list[int]:
        return [len(model.state.activations) for model in self._pipeline.catalog.versions.values()]

    def _load(self, start: int, stop: int, from_the_start: bool) -> pa.Table:
        aggregator, since = self._pipeline.aggregator, 0 if from_the_start else start

        def tallied(query: str, when: str, weight: float) -> pa.Table:
            with self._pipeline.database.read() as session:
                rows = rescored(as_requests(session.table(query, since, stop)), aggregator.catalog)
            hours = numbers(rows["time"]) // HOUR_MS
            steps = np.maximum(numbers(rows[when]) if when else hours, start)
            return (aggregator.labels if when else aggregator.requests)(rows, weight, steps * _STEP + hours)

        sums = pa.concat_tables(
            [
                tallied(f"FROM requests WHERE time >= $1::BIGINT * {HOUR_MS} AND time < $2::BIGINT * {HOUR_MS}", "", 1),
                tallied("FROM label_events WHERE arrives >= $1 AND arrives < $2", "arrives", 1),
                tallied("FROM label_events WHERE leaves >= $1 AND leaves < $2", "leaves", -1),
            ]
        )
        for by_calibrator in self._sums.values():
            for held in by_calibrator.values():
                held.keep(start - _KEPT_HOURS, start)
        self._hold(sums)
        return sums

    def _hold(self, sums: pa.Table) -> None:
        if not len(sums):
            return
        models, calibrators, fields, values = (
            categories(sums[name]) for name in ("model", "calibrator", "field", "value")
        )
        shape = (len(models.names), len(calibrators.names), len(fields.names))
        keys, group = factorize(np.ravel_multi_index((models.codes, calibrators.codes, fields.codes), shape))
        (steps, hours), cells = np.divmod(numbers(sums["hour"]), _STEP), numbers(sums["cell"])
        measures, order = np.column_stack([numbers(sums[name]) for name in MEASURES]), np.lexsort((steps, group))
        for rows, *key in zip(
            np.split(order, np.bincount(group).cumsum()[:-1]), *np.unravel_index(keys, shape), strict=True
        ):
            held = self._sums.setdefault((models.names[key[0]], fields.names[key[2]]), {}).setdefault(
                calibrators.names[key[1]], _Sums()
            )
            used, index = factorize(values.codes[rows])
            places = np.array([held.values.setdefault(values.names[code], len(held.values)) for code in used])
            held.extend(steps[rows], hours[rows], places[index], cells[rows], measures[rows])

    def cube(
        self,
        model: str,
        fields: Sequence[str],
        edges: Sequence[int],
        served: CalibratorFilter = ALL_TRAFFIC,
        flat: bool = False,
    ) -> Cube:
        parts = [
            (name, held)
            for name in dict.fromkeys([OVERALL, *fields])
            for logged, held in self._sums.get((model, name), {}).items()
            if served.includes(logged)
        ]
        slices = list(dict.fromkeys([WHOLE, *((name, value) for name, held in parts for value in held.values)]))
        place = {name: i for i, name in enumerate(slices)}
        data = np.zeros((len(edges) - 1, len(slices), 1 if flat else CELLS, len(MEASURES)))
        for name, held in parts:
            data[:, [place[name, value] for value in held.values]] += held.summed(edges, self._now, flat)
        # Values that have not arrived yet, or have left the window, are not slices.
        seen = np.flatnonzero(data.reshape(len(data), len(slices), -1).any((0, 2)) | (np.arange(len(slices)) == 0))
        return Cube(
            [slices[i] for i in seen],
            Cells(np.ascontiguousarray(np.moveaxis(data if len(seen) == len(slices) else data[:, seen], -1, 0))),
        )

    def timeline(self, start: int, end: int) -> Timeline:
        held = {
            (model, logged): sums
            for (model, name), by in self._sums.items()
            if name == OVERALL
            for logged, sums in by.items()
        }
        data = np.zeros((len(held), end - start, len(MEASURES)))
        for i, sums in enumerate(held.values()):
            data[i] = sums.summed(range(start, end + 1), self._now, flat=True)[:, 0, 0]
        return Timeline(list(held), data[..., MEASURES.index("requests")], data[..., MEASURES.index("labels")])

    def span(self, model: str | None = None) -> tuple[int, int] | None:
        return min(self._requests), self._now

    def arrivals(self, start: int, end: int) -> Arrivals:
        requests = np.array([self._requests.get(hour, 0) for hour in range(start, end)])
        return Arrivals(
            requests, np.array([self._labels.get(hour, (0,))[0] for hour in range(start, end)]), np.zeros(end - start)
        )

    def gaps(self) -> list[Gap]:
        return []

    def unmatched(self, since: float, before: float) -> Unmatched:
        counts = [self._labels.get(hour, (0, 0)) for hour in range(int(since * 1000 // HOUR_MS), self._now)]
        return Unmatched(
            sum(count[0] for count in counts), sum(count[1] for count in counts), self._unmatched_ids, self._request_ids
        )

    def labelled(self, model: str, start: int, end: int, one_in: int = 1) -> pa.Table:
        statement = """
            FROM label_events WHERE model = $1 AND time >= $2 AND time < $3 AND (key >> 8) % $4 = 0
            AND arrives < $5 AND leaves >= $5"""
        with self._pipeline.database.read() as session:
            rows = session.table(statement, model, int(start) * HOUR_MS, int(end) * HOUR_MS, one_in, self._now)
        return rescored(as_requests(rows), self._pipeline.catalog)
