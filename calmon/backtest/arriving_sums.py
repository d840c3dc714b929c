"""The sums of a replay, in memory, with the hour in which each change to them arrives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from scipy.sparse import csc_array

from calmon.calibration.cells import CELLS, MEASURES, Cells
from calmon.calibration.scores import Array
from calmon.data.catalog import CalibratorFilter
from calmon.data.columns import categories, factorize, numbers, row_groups
from calmon.data.cube import OVERALL, WHOLE, Cube
from calmon.data.history import Timeline


def _no_rows() -> Array:
    return np.empty(0, np.int32)


@dataclass
class _Changes:
    """The changes to one field's sums under one logged calibrator, in order of arrival."""

    values: dict[str, int] = field(default_factory=dict)
    arrivals: Array = field(default_factory=_no_rows)
    hours: Array = field(default_factory=_no_rows)
    places: Array = field(default_factory=_no_rows)
    """Each change's value and cell, as one number."""
    measures: Array = field(default_factory=lambda: np.empty((0, len(MEASURES))))

    def keep(self, first: int, end: int) -> None:
        """Drop the changes that arrive outside a range."""
        rows = self._arriving(first, end)
        self.arrivals = self.arrivals[rows]
        self.hours = self.hours[rows]
        self.places = self.places[rows]
        self.measures = self.measures[rows]

    def extend(self, arrivals: Array, hours: Array, places: Array, measures: Array) -> None:
        """Add changes that arrive after all the others."""
        self.arrivals = np.r_[self.arrivals, arrivals.astype(np.int32)]
        self.hours = np.r_[self.hours, hours.astype(np.int32)]
        self.places = np.r_[self.places, places.astype(np.int32)]
        self.measures = np.concatenate([self.measures, measures])

    def summed(self, edges: Sequence[int], now: int, flat: bool) -> Array:
        """What had arrived before `now`, with the axes period, value, cell and measure."""
        rows = self._arriving(edges[0], now)
        cells = 1 if flat else CELLS
        period_size = len(self.values) * cells
        periods = len(edges) - 1
        # Hours outside the edges go to a spare period at the end.
        period_of_hour = np.r_[periods, np.arange(periods).repeat(np.diff(edges)), periods]
        starts = (period_of_hour * period_size).astype(np.int32).take(self.hours[rows] - (edges[0] - 1), mode="clip")
        index = starts + (self.places[rows] // CELLS if flat else self.places[rows])
        shape = ((periods + 1) * period_size, len(index))
        spread = csc_array((np.ones(len(index)), index, np.arange(len(index) + 1, dtype=np.int32)), shape)
        return (spread @ self.measures[rows]).reshape(periods + 1, -1, cells, len(MEASURES))[:-1]

    def _arriving(self, first: int, end: int) -> slice:
        return slice(*self.arrivals.searchsorted(np.array([first, end], np.int32)))


class ArrivingSums:
    """Answers for the sums as they stood at any hour."""

    def __init__(self) -> None:
        self._changes: dict[tuple[str, str], dict[str, _Changes]] = {}
        """By model version and field, then by logged calibrator."""

    def keep(self, first: int, end: int) -> None:
        """Drop the changes that arrive outside a range."""
        for by_calibrator in self._changes.values():
            for changes in by_calibrator.values():
                changes.keep(first, end)

    def extend(self, sums: pa.Table, arrivals: Array) -> None:
        """Add rows of sums, each with its hour of arrival. They must arrive after all that is kept."""
        if not len(sums):
            return
        owners = sums.select(["model_version", "field", "calibrator"])
        groups = row_groups(owners)
        values = categories(sums["value"])
        hours = numbers(sums["hour"])
        cells = numbers(sums["cell"])
        measures = np.column_stack([numbers(sums[name]) for name in MEASURES])
        for rows in np.split(np.lexsort((arrivals, groups)), np.bincount(groups).cumsum()[:-1]):
            name, field_name, calibrator = (column[rows[0]].as_py() for column in owners.columns)
            changes = self._changes.setdefault((name, field_name), {}).setdefault(calibrator, _Changes())
            used, index = factorize(values.codes[rows])
            places = np.array([changes.values.setdefault(values.names[code], len(changes.values)) for code in used])
            changes.extend(arrivals[rows], hours[rows], places[index] * CELLS + cells[rows], measures[rows])

    def cube(
        self, model: str, fields: Sequence[str], edges: Sequence[int], served: CalibratorFilter, flat: bool, now: int
    ) -> Cube:
        """As `History.cube`, before the hour `now`."""
        parts = [
            (name, changes)
            for name in dict.fromkeys([OVERALL, *fields])
            for logged, changes in self._changes.get((model, name), {}).items()
            if served.includes(logged)
        ]
        slices = list(dict.fromkeys([WHOLE, *((name, value) for name, changes in parts for value in changes.values)]))
        place = {name: i for i, name in enumerate(slices)}
        data = np.zeros((len(edges) - 1, len(slices), 1 if flat else CELLS, len(MEASURES)))
        for name, changes in parts:
            data[:, [place[name, value] for value in changes.values]] += changes.summed(edges, now, flat)
        # Values that have not arrived yet, or have left the window, are not slices.
        seen = np.asarray(data.reshape(len(data), len(slices), -1).any((0, 2)))
        seen[0] = True
        if not seen.all():
            data = data[:, seen]
        return Cube([slices[i] for i in np.flatnonzero(seen)], Cells(np.ascontiguousarray(np.moveaxis(data, -1, 0))))

    def timeline(self, start: int, end: int, now: int) -> Timeline:
        """As `History.timeline`, before the hour `now`."""
        hourly = {
            (model, logged): changes.summed(range(start, end + 1), now, flat=True)[:, 0, 0]
            for (model, name), by_calibrator in self._changes.items()
            if name == OVERALL
            for logged, changes in by_calibrator.items()
        }
        requests = MEASURES.index("requests")
        names = sorted(name for name, sums in hourly.items() if sums[:, requests].any())
        data = np.array([hourly[name] for name in names]).reshape(len(names), end - start, len(MEASURES))
        return Timeline(names, data[..., requests], data[..., MEASURES.index("labels")])
