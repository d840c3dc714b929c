"""Filling in what a request's record left out. What it logged is never changed, and what is derived is never stored."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.calibration.calibrators import calibrate
from calmon.calibration.policy import Decider
from calmon.calibration.sample import Categories
from calmon.calibration.scores import Array, softmax, top_two
from calmon.data.catalog import Catalog, Group
from calmon.data.columns import (
    ABSENT,
    categories,
    lengths_of,
    matrix_column,
    names_column,
    nullable,
    numbers,
    present,
    replaced,
    segment_columns,
    whole,
)
from calmon.monitor.classes import REST, aligned, canonical, class_of
from calmon.schemas.artifact import Artifact, Policy


def derived(rows: pa.Table, catalog: Catalog, policy: Policy) -> Iterator[Group]:
    """The rows by calibrator, each with a confidence and a decision. `policy` serves models with no baseline."""
    for group in catalog.groups(_with_calibrators(rows, catalog)):
        yield group._replace(rows=_complete(group.rows, group.artifact, policy))


def _with_calibrators(rows: pa.Table, catalog: Catalog) -> pa.Table:
    """A record with only raw scores is taken to be served by the calibrator that was active at its time."""
    if not rows["calibrator"].null_count or not rows["confidence"].null_count:
        return rows
    blank = ~present(rows["calibrator"]) & ~present(rows["confidence"])
    models, (codes, names) = categories(rows["model_version"]), categories(rows["calibrator"])
    for code, name in enumerate(models.names):
        if model := catalog.versions.get(name):
            mine = blank & (models.codes == code)
            codes[mine] = len(names) + model.activation_at(numbers(rows["time"])[mine])
            names = [*names, *(step.version for step in model.state.activations)]
    return replaced(rows, calibrator=_distinct_names(Categories(codes, names)))


def _distinct_names(column: Categories) -> pa.Array:
    return names_column(column).dictionary_decode().dictionary_encode()


def _complete(rows: pa.Table, artifact: Artifact | None, policy: Policy) -> pa.Table:
    if artifact and rows["names"].null_count < len(rows):
        fits, matrix = aligned(rows, artifact.classes)
        if fits[present(rows["logits"])].all():
            rows = replaced(rows, logits=matrix_column(matrix, fits), names=pa.nulls(len(rows), rows["names"].type))
    if not any(rows[name].null_count for name in ("top", "confidence", "margin", "decision")):
        return rows
    top = categories(rows["top"])
    confidence, runner_up = numbers(rows["confidence"]).copy(), numbers(rows["second_confidence"]).copy()
    wanting = ~(present(rows["top"]) & present(rows["confidence"]) & present(rows["margin"]))
    for index, probabilities, logged, names in _distributions(rows, wanting, top, artifact):
        two, each = top_two(probabilities), np.arange(len(index))
        agrees, unnamed = (logged < 0) | (logged == two.top), ~present(rows["top"])[index]
        own = np.where(agrees, two.confidence, probabilities[each, logged].round(12))
        confidence[index] = np.where(np.isnan(confidence[index]), own, confidence[index])
        best_other = np.where(agrees, two.second_confidence, two.confidence)
        runner_up[index] = np.where(np.isnan(runner_up[index]), best_other, runner_up[index])
        if names is not None:
            top.codes[index[unnamed]] = len(top.names) + names.codes[each, two.top][unnamed]
            top = Categories(top.codes, [*top.names, *names.names])
    if artifact and len(artifact.classes) == 2:
        runner_up = np.where(np.isnan(runner_up), 1 - confidence, runner_up)
    margin = numbers(rows["margin"])
    margin = np.where(np.isnan(margin), np.maximum(confidence - runner_up, 0).round(12), margin)
    decider = decider_for(top, artifact, policy)
    decision = pc.coalesce(
        rows["decision"], pa.array(decider.many(top.codes, confidence, least_margin(confidence, margin)))
    )
    return replaced(
        rows, top=_distinct_names(top), confidence=pa.array(confidence), margin=nullable(margin), decision=decision
    )


def decider_for(top: Categories, artifact: Artifact | None, policy: Policy) -> Decider:
    """A decider that takes `top.codes` as class indices."""
    if artifact is None:
        return Decider(policy, top.names)
    spelled = canonical(Categories(np.arange(len(top.names)), top.names), artifact.classes)
    return Decider(artifact.policy, [spelled.names[code] for code in spelled.codes])


def least_margin(confidence: Array, margin: Array) -> Array:
    """The margin, or where it is unknown the least that it can be."""
    return np.where(np.isnan(margin), 2 * confidence - 1, margin)


def _distributions(
    rows: pa.Table, wanting: Array, top: Categories, artifact: Artifact | None
) -> Iterator[tuple[Array, Array, Array, Categories | None]]:
    """Blocks of equal width: their rows, probabilities, the logged class's column or -1, and each column's name."""
    wanting = wanting & present(rows["logits"])
    if artifact and wanting.any():
        fits, matrix = aligned(rows, artifact.classes)
        probabilities = calibrate(artifact.parameters, matrix, artifact.classes, segment_columns(rows.filter(fits)))
        columns = np.broadcast_to(np.arange(matrix.shape[1]), matrix.shape)
        yield (
            np.flatnonzero(fits),
            probabilities,
            class_of(top, artifact.classes)[fits],
            Categories(columns, artifact.classes),
        )
        wanting = wanting & ~fits
    # With no class list the scores are taken as they are, and only named ones can name the prediction.
    shapes = lengths_of(rows["logits"]) * 2 + present(rows["names"])
    for shape in np.unique(shapes[wanting]).tolist():
        index = np.flatnonzero(wanting & (shapes == shape))
        probabilities = softmax(numbers(whole(rows["logits"].take(index)).flatten()).reshape(len(index), -1))
        names, logged = None, np.full(len(index), -1)
        if shape % 2:
            flat = categories(whole(rows["names"].take(index)).flatten())
            names = Categories(
                flat.codes.reshape(probabilities.shape), [ABSENT if n == REST else n for n in flat.names]
            )
            probabilities *= np.array([name != REST for name in flat.names])[names.codes]
        yield index, probabilities, logged, names
