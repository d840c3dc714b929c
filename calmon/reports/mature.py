"""Keeping the labels of immature hours out of published estimates."""

from collections.abc import Callable, Sequence

from calmon.calibration.cells import MEASURES, Cells
from calmon.data.cube import Cube

PublishedUntil = Callable[[str], int | None]
"""`Maturity.published_until` for each model version."""

RAW_FIGURES = ("accuracy_labelled", "ece_labelled")
"""These describe the labels as they stand, and estimate nothing, so they take those of every hour."""

_FROM_LABELS = [MEASURES.index(name) for name in ("labels", "correct", "label_confidence", "scored", "nll", "brier")]


def mature_cube(read: Callable[[Sequence[int]], Cube], edges: Sequence[int], until: int | None) -> Cube:
    """The cube that `read` gives for `edges`, with all its requests but only the labels of the hours before `until`."""
    cube = read(edges)
    if until is None or until >= edges[-1]:
        return cube
    mature = read([min(edge, max(until, edges[0])) for edge in edges])
    data = cube.cells.data.copy()
    data[_FROM_LABELS] = mature.pick(cube.slices).data[_FROM_LABELS]
    return Cube(cube.slices, Cells(data))
