"""Hourly sums added up into periods, for the slices of traffic that a reader asked for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from calmon.calibration.cells import CELLS, MEASURES, Cells
from calmon.calibration.scores import Array

Slice = tuple[str, str]
"""A field and one of its values."""

OVERALL = ""
WHOLE: Slice = (OVERALL, "")
# Fields that hold histograms and label breakdowns in the same layout as segments.
STEP = "@step"  # confidence on the threshold grid
MARGIN = "@margin"
# By class: `labels` is how often it is true, `label_confidence` its probability, `brier` their squared difference.
TRUTH = "@truth"
SOURCE = "@source"
OUTSIDE = "@outside"  # labels outside the class list
TOP_LABEL = "@top:"  # prefixes a field of a binary model whose cells are bins of top confidence, as other models' are

Packed = list[tuple[str, str, int, list[float]]]


@dataclass(frozen=True)
class Cube:
    """`cells` has the axes period and slice. The whole model is always slice 0."""

    slices: list[Slice]
    cells: Cells

    @classmethod
    def of(
        cls, slices: Sequence[Slice], periods: int, index: tuple[Array, Array, Array], values: Array, width: int = CELLS
    ) -> Self:
        """From distinct (period, slice, cell) positions and a column of measures for each."""
        order = sorted({WHOLE, *slices})
        place = {name: i for i, name in enumerate(order)}
        data = np.zeros((len(MEASURES), periods, len(order), width))
        data[:, index[0], np.array([place[name] for name in slices], np.intp)[index[1]], index[2]] = values
        return cls(order, Cells(data))

    @cached_property
    def _places(self) -> dict[Slice, int]:
        return {name: i for i, name in enumerate(self.slices)}

    @property
    def overall(self) -> Cells:
        return self.cells[:, 0]

    def values(self, field: str) -> list[str]:
        return [value for name, value in self.slices if name == field]

    def pick(self, slices: Iterable[Slice]) -> Cells:
        """These slices in this order, with zeros for those that are not here."""
        places = np.array([self._places.get(name, -1) for name in slices], np.intp)
        return Cells(self.cells.data[:, :, places] * (places >= 0)[:, None])

    def field(self, field: str, values: Iterable[object]) -> Cells:
        return self.pick((field, str(value)) for value in values)

    def pack(self) -> Packed:
        """The first period, in a form that JSON can hold."""
        data = self.cells.data[:, 0]
        return [(*self.slices[s], c, data[:, s, c].tolist()) for s, c in np.argwhere(data.any(0)).tolist()]

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        index = (np.zeros(len(packed), np.intp), np.arange(len(packed)), np.array([row[2] for row in packed], np.intp))
        values = np.array([row[3] for row in packed]).reshape(-1, len(MEASURES)).T
        return cls.of([(row[0], row[1]) for row in packed], 1, index, values)
