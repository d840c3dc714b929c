"""The hourly records, and the same figures over a range."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from calmon.calibration.cells import Cells, of_decision
from calmon.calibration.metrics import auc, ece_kind
from calmon.calibration.sample import NO_VALUE, Categories
from calmon.calibration.scores import Array
from calmon.calibration.thresholds import daily_cost
from calmon.data.catalog import CalibratorFilter, ModelVersion
from calmon.data.columns import SEGMENT, categories, numbers
from calmon.data.cube import MARGIN, OUTSIDE, OVERALL, SOURCE, STEP, TOP_LABEL, Cube
from calmon.errors import CalmonError
from calmon.monitor.aggregate import cells_of
from calmon.monitor.classes import class_of
from calmon.monitor.derive import derived
from calmon.monitor.pipeline import Pipeline
from calmon.reports.figures import figures, records, reliability, risk_curve, shift_figures, unlabelled_strata
from calmon.schemas.config import CLASS_FIELD, GROUP_FIELD, Config
from calmon.schemas.records import DECISIONS
from calmon.schemas.times import HOUR, iso
from calmon.storage.alerts import firing_spans

Record = dict[str, Any]
_HOURS_AT_ONCE = 24 * 14
_AUC_LABELS = 200_000


def _ece_kind(model: ModelVersion | None) -> str:
    return ece_kind(bool(model and model.binary))


def series(pipeline: Pipeline, name: str, edges: Sequence[int]) -> dict[str, Array]:
    """The whole model's figures for each period."""
    model = pipeline.catalog.versions.get(name)
    cube = pipeline.history.cube(name, [TOP_LABEL], edges)
    mix = pipeline.history.cube(name, [CLASS_FIELD, STEP, MARGIN], edges, flat=True)
    reference = model.references[model.state.baseline] if model else None
    shifts = shift_figures(mix, model.classes if model else (), model.state.prior if model else {}, reference)
    return figures(cube.overall, _top_label(cube, OVERALL, [""], model, 0)) | shifts


def hourly(
    pipeline: Pipeline, model: str | None = None, start: int | None = None, end: int | None = None
) -> list[Record]:
    """One record for each hour and model version with requests."""
    result = []
    for name, hours in pipeline.history.hours(model).items():
        firing, kind = firing_spans(pipeline.database, name), _ece_kind(pipeline.catalog.versions.get(name))
        hours = [hour for hour in hours if (start is None or hour >= start) and (end is None or hour < end)]
        for _, group in groupby(hours, lambda hour: hour // _HOURS_AT_ONCE):
            wanted = np.array(list(group))
            columns = series(pipeline, name, range(wanted[0], wanted[-1] + 2))
            rows = records({field: values[wanted - wanted[0]] for field, values in columns.items()})
            for hour, row in zip(wanted.tolist(), rows, strict=True):
                alert = any(since < (hour + 1) * HOUR and until > hour * HOUR for since, until in firing)
                result.append(_window(name, hour, hour + 1) | row | {"ece_kind": kind, "alert": alert})
    return sorted(result, key=lambda record: record["window_start"])


def metrics(
    pipeline: Pipeline,
    config: Config,
    model: str | None = None,
    start: int | None = None,
    end: int | None = None,
    by: str | None = None,
) -> Iterator[Record]:
    """One record for each model version, or for each of its values of `by`."""
    if by:
        _check_field(pipeline, config, by)
    for name, hours in pipeline.history.hours(model).items():
        edges = (hours[0] if start is None else start, hours[-1] + 1 if end is None else end)
        if any(edges[0] <= hour < edges[1] for hour in hours):
            alert = any(
                since < edges[1] * HOUR and until > edges[0] * HOUR
                for since, until in firing_spans(pipeline.database, name)
            )
            for row in (
                _by(pipeline, name, edges, by) if by else [_overall(pipeline, config, name, edges) | {"alert": alert}]
            ):
                yield _window(name, *edges) | row | {"ece_kind": _ece_kind(pipeline.catalog.versions.get(name))}


def _check_field(pipeline: Pipeline, config: Config, by: str) -> None:
    stored = [
        row[0].removeprefix(SEGMENT)
        for row in pipeline.database.rows("DESCRIBE requests")
        if row[0].startswith(SEGMENT)
    ]
    known = [
        *dict.fromkeys([*config.segments, *stored]),
        CLASS_FIELD,
        GROUP_FIELD,
        "decision",
        "calibrator_version",
        "label_source",
    ]
    if by not in known:
        raise CalmonError(
            f"cannot group by {by!r}; choose from {', '.join(known)}, or add it to `segments` before ingesting"
        )


def _window(model: str, start: int, end: int) -> Record:
    return {"window_start": iso(start * HOUR), "window_end": iso(end * HOUR), "model_version": model}


def _top_label(cube: Cube, field: str, values: Sequence[str], model: ModelVersion | None, axis: int) -> Cells | None:
    """A binary model's cells by top confidence, over periods (`axis` 0) or over values (1)."""
    if not (model and model.binary):
        return None
    cells = cube.field(TOP_LABEL + field, values)
    return cells[0] if axis else cells[:, 0]


def _overall(pipeline: Pipeline, config: Config, name: str, edges: tuple[int, int]) -> Record:
    model, cube = pipeline.catalog.versions.get(name), pipeline.history.cube(name, [STEP], edges)
    row, curve = next(records(series(pipeline, name, edges))), risk_curve(cube)
    step, risk = curve.best_step(config.target_risk), row["estimated_auto_route_accuracy"]
    per_day = row["requests"] * 24 / (edges[1] - edges[0])
    return row | {
        "coverage_at_target_risk": None
        if row["ece_estimate"] is None
        else 0.0
        if step is None
        else float(curve.coverage[step]),
        "daily_cost": None if risk is None else float(daily_cost(per_day, row["coverage"], 1 - risk, config.costs)),
        "auc": _aucs(pipeline, name, edges, None).get(""),
        "unlabelled_strata": unlabelled_strata(cube.overall[0]),
        "labels_outside_classes": pipeline.history.counts(name, OUTSIDE, *edges),
        "reliability": reliability(cube.overall[0], bool(model and model.binary)),
    }


def _by(pipeline: Pipeline, name: str, edges: tuple[int, int], by: str) -> Iterator[Record]:
    model, history = pipeline.catalog.versions.get(name), pipeline.history
    if by in ("decision", "calibrator_version"):
        values: list[str] = list(DECISIONS) if by == "decision" else history.calibrators(name, *edges)
        whole = history.cube(name, [TOP_LABEL], edges)
        parts = [
            whole.cells.only(of_decision(i)).data if by == "decision"
            else history.cube(name, [TOP_LABEL], edges, CalibratorFilter((value,), False)).pick(whole.slices).data
            for i, value in enumerate(values)
        ]  # fmt: skip
        cube = Cube(whole.slices, Cells(np.concatenate(parts, axis=1)))
        cells, top_label = cube.overall, _top_label(cube, OVERALL, [""], model, 0)
    else:
        field = SOURCE if by == "label_source" else by
        cube = history.cube(name, [field, TOP_LABEL + field], edges)
        values = cube.values(field)
        cells, top_label = cube.field(field, values)[0], _top_label(cube, field, values, model, 1)
    columns, aucs = figures(cells, top_label), _aucs(pipeline, name, edges, by)
    if by == "label_source":  # a source has labels but no traffic of its own to estimate
        columns = {key: columns[key] for key in ("labels", "accuracy_labelled")}
    for i, (value, row) in enumerate(zip(values, records(columns), strict=True)):
        named = {by: value or NO_VALUE, "segment": {by: value or NO_VALUE}}
        if by == "label_source":
            yield named | row | {"excluded": not pipeline.settings.counted(Categories.of([value]))[0]}
        elif row["requests"]:
            yield (
                named
                | row
                | {"auc": aucs.get(value), "reliability": reliability(cells[i], bool(model and model.binary))}
            )


def _aucs(pipeline: Pipeline, name: str, edges: tuple[int, int], by: str | None) -> dict[str, float | None]:
    """A binary model's AUC overall or by segment. Ranks do not add up, so it comes from the retained raw rows."""
    model = pipeline.catalog.versions.get(name)
    if not (model and model.binary):
        return {}
    overall = pipeline.history.cube(name, [], edges).overall[0]
    rows = pipeline.history.labelled(name, *edges, one_in=int(overall.labels.sum() // _AUC_LABELS) + 1)
    rows = rows.filter(pipeline.settings.counted(categories(rows["source"])))
    if not len(rows) or (by and SEGMENT + by not in rows.column_names):
        return {}
    score, weights = np.empty(len(rows)), np.empty(len(rows))
    for group in derived(rows, pipeline.catalog, pipeline.settings.policy):
        confidence = numbers(group.rows["confidence"])
        score[group.places] = np.where(
            class_of(categories(group.rows["top"]), model.classes) == 1, confidence, 1 - confidence
        )
        weights[group.places] = overall.weights[cells_of(group)]
    truth = class_of(categories(rows["label"]), model.classes)
    groups = categories(rows[SEGMENT + by]) if by else None
    masks = (
        {value: groups.codes == i for i, value in enumerate(groups.names)} if groups else {"": np.ones(len(rows), bool)}
    )
    found = {
        value: auc(score[m], truth[m] == 1, weights[m])
        for value, mask in masks.items()
        if (m := mask & (truth >= 0)).any()
    }
    return {value: None if np.isnan(area) else area for value, area in found.items()}
