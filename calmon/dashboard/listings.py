"""The views that are tables: segments, calibrators and data health."""

from typing import Any

import numpy as np

from calmon.calibration.estimates import Estimate
from calmon.calibration.evidence import sigmas_for
from calmon.calibration.sample import NO_VALUE
from calmon.calibration.scores import ratio
from calmon.dashboard.scope import Scope
from calmon.data.cube import OUTSIDE
from calmon.jobs.status import status_of
from calmon.reports.calibrators import calibrator_rows
from calmon.reports.figures import figures, records
from calmon.reports.ranges import metrics
from calmon.schemas.config import CLASS_FIELD

ROWS_SHOWN = 60
_STATES = ("firing", "miscalibrated", "healthy", "borderline", "too little data")


def segments_view(scope: Scope) -> dict[str, Any]:
    cube = scope.monitor.history.cube(
        scope.name, [*scope.monitor.config.slicings, CLASS_FIELD], [scope.start, scope.end]
    )
    estimate, limit = Estimate(cube.cells[0]), scope.ece_limit
    gaps, enough = estimate.gaps, estimate.known & (estimate.labels >= 50)
    firing = {item for alert in scope.alerts if alert.state == "firing" for item in alert.segment.items()}
    firing |= {
        (CLASS_FIELD, name)
        for alert in scope.alerts
        if alert.state == "firing"
        for name in alert.details.get("classes", ())
    }
    usual = float(scope.model.references[scope.model.state.baseline].overall.gaps.debiased) if scope.model else 0.0
    harm = np.where(enough, np.maximum(gaps.at_least(1) - usual, 0), 0) * ratio(
        estimate.requests * 24, scope.end - scope.start, 0
    )
    bad = enough & (gaps.debiased > limit) & (gaps.at_least(sigmas_for(2, len(cube.slices))) > limit / 2)
    good = enough & (gaps.debiased + 1.5 * gaps.sd < limit)
    state = np.select(
        [[name in firing for name in cube.slices], bad, good, enough & (gaps.sd < limit / 4)], range(4), 4
    )
    columns = figures(cube.cells[0]) | {"share": ratio(estimate.requests, estimate.requests[0]), "harm": harm}
    order = np.lexsort((-estimate.requests, -harm, np.minimum(state, 2)))
    tables = []
    for classes in (False, True):
        rows = [
            i
            for i in order.tolist()
            if i and (cube.slices[i][0] == CLASS_FIELD) == classes and cube.slices[i][1] != NO_VALUE
        ]
        picked = rows[:ROWS_SHOWN]
        listed = records({name: values[picked] for name, values in columns.items()})
        tables.append(
            (
                [
                    row | {"slice": cube.slices[i], "state": _STATES[state[i]]}
                    for i, row in zip(picked, listed, strict=True)
                ],
                len(rows),
            )
        )
    return {"segments": tables[0], "classes": tables[1]}


def calibrators_view(scope: Scope) -> dict[str, Any]:
    rows = list(calibrator_rows(scope.model))[::-1] if scope.model else []
    return {"calibrators": rows, "runs": scope.monitor.runs.recent(scope.name, ROWS_SHOWN)[::-1]}


def health_view(scope: Scope) -> dict[str, Any]:
    pipeline, now = scope.monitor.pipeline, scope.now
    status = status_of(scope.monitor, now)
    sources = (
        metrics(pipeline, scope.monitor.config, scope.name, scope.start, scope.end, "label_source")
        if scope.start < scope.end
        else ()
    )
    return {
        "status": status,
        "outside": pipeline.history.counts(scope.name, OUTSIDE, scope.start, scope.end),
        "sources": sorted(sources, key=lambda row: -row["labels"])[:ROWS_SHOWN],
        "ids": pipeline.history.unmatched(0, now + 1e6) if status["labels"]["unmatched"] else None,
    }
