"""A file of labelled scores, as a sample."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from calmon.calibration.rebuild import lift_zeros
from calmon.calibration.sample import NO_VALUE, Sample
from calmon.calibration.scores import Array
from calmon.data.catalog import Catalog
from calmon.data.columns import categories, lengths_of, numbers, segment_columns, stacked, whole
from calmon.errors import CalmonError
from calmon.monitor.classes import REST, aligned, class_indices, fold
from calmon.monitor.reading.fields import is_placeholder
from calmon.monitor.reading.files import expand, file_chunks
from calmon.monitor.reading.parser import Parser
from calmon.schemas.artifact import check_classes
from calmon.schemas.config import Config


def read_sample(pattern: str, classes: Sequence[str] | None = None, config: Config | None = None) -> Sample:
    """Rows with no label are left out. A bad row is an error, since all later comparisons rest on this sample.

    `classes` may be left out when the scores are named, or the labels are indices.
    """
    config = config or Config()
    parser, tables, places = Parser("validation", config), [], []
    for path in expand([pattern]):
        for chunk in file_chunks(path, "validation", config):
            parsed = parser.parse(chunk, Catalog(), 0)
            for reject in parsed.rejects.slice(0, 1).to_pylist():
                raise CalmonError(f"{reject['source']}, line {reject['position']}: {reject['reason']}")
            tables.append(parsed.rows)
            places += [(chunk.source, position) for position in chunk.positions[parsed.good].tolist()]
    if not places:
        raise CalmonError(f"{pattern}: it has no rows")
    rows = stacked(tables)
    names = tuple(name.strip() for name in classes) if classes else _own_classes(rows)
    check_classes(names)
    fits, logits = aligned(rows, names)
    for row in np.flatnonzero(~fits)[:1].tolist():
        given = rows["names"][row].as_py()
        found = (
            f"scores for {', '.join(n for n in given if n != REST)[:300]}"
            if given
            else f"{lengths_of(rows['logits'])[row]} scores"
        )
        raise CalmonError(
            "{}, line {}: ".format(*places[row])
            + f"it has {found}, but the {len(names)} classes are {', '.join(names)[:300]}"
        )
    labels, labelled = _labels(rows, names, pattern)
    _check_order(names, logits.argmax(1), labels, pattern)
    segments = {field: column for field, column in segment_columns(rows).items() if list(column.names) != [NO_VALUE]}
    return Sample(names, lift_zeros(logits), labels, np.nan_to_num(numbers(rows["weight"]), nan=1), segments).take(
        labelled
    )


def _check_order(classes: tuple[str, ...], predicted: Array, labels: Array, pattern: str) -> None:
    """Classes that mostly take each other's predictions were listed in the wrong order."""
    width = len(classes)
    pairs, counts = np.unique(labels[labels >= 0] * width + predicted[labels >= 0], return_counts=True)
    totals = np.bincount(pairs // width, counts, width)[pairs // width]
    usual = dict(divmod(pair, width) for pair in pairs[(counts > 0.6 * totals) & (counts >= 10)].tolist())
    moved = {true: said for true, said in usual.items() if true != said}
    while stray := [true for true, said in moved.items() if said not in moved]:
        moved = {true: said for true, said in moved.items() if true not in stray}
    if moved:
        swaps = "; ".join(f"{classes[true]} is predicted as {classes[said]}" for true, said in list(moved.items())[:5])
        raise CalmonError(f"{pattern}: the classes seem to be in another order than the scores, since mostly {swaps}")


def _own_classes(rows: pa.Table) -> tuple[str, ...]:
    if rows["names"].null_count < len(rows):
        return tuple(name for name in categories(whole(rows["names"]).flatten()).names if name != REST)
    if not all(
        is_placeholder(name) or fold(name) in ("true", "false") or fold(name).isdecimal()
        for name in categories(rows["label"]).names
    ):
        raise CalmonError("the scores have no names, so give the classes in their order with --classes")
    return tuple(map(str, range(lengths_of(rows["logits"])[0])))


def _labels(rows: pa.Table, classes: tuple[str, ...], pattern: str) -> tuple[Array, Array]:
    column = categories(rows["label"])
    indices = class_indices(column.names, classes)
    given = np.array(
        [index >= 0 or not is_placeholder(name) for name, index in zip(column.names, indices, strict=True)]
    )
    words = [fold(name) for name, keep in zip(column.names, given, strict=True) if keep]
    if not words:
        raise CalmonError(
            f"{pattern}: no row has a `label`; if the field has another name, map it in [input.validation]"
        )
    if (indices < 0).all() and all(word.isdecimal() and int(word) < len(classes) for word in words):
        indices[given] = [int(word) for word in words]
    labels, labelled = indices[column.codes], given[column.codes]
    if labels[-1] < 0 and fold(column.names[column.codes[-1]]) in ("total", "grand_total", "sum", "average"):
        labelled[-1] = False  # a spreadsheet's closing row
    if np.mean(labels[labelled] < 0) > 0.5:
        strangers = [name for name, index, keep in zip(column.names, indices, given, strict=True) if keep and index < 0]
        raise CalmonError(f"{pattern}: most labels are neither classes nor indices from 0: {', '.join(strangers[:5])}")
    return labels, labelled
