"""The reliability view and the thresholds view."""

from typing import Any

import numpy as np

from calmon.calibration.estimates import Estimate
from calmon.calibration.metrics import BINS
from calmon.calibration.scores import ratio
from calmon.calibration.thresholds import GRID, daily_cost
from calmon.dashboard.charts import BLUE, GREY, ORANGE, Figure, axis, bars, figure, level, line, upright
from calmon.dashboard.scope import Scope
from calmon.data.catalog import CalibratorFilter
from calmon.data.cube import MARGIN, STEP, WHOLE
from calmon.data.history import ALL_TRAFFIC
from calmon.reports.figures import histograms, records, reliability, risk_curve, unlabelled_strata
from calmon.schemas.times import hour_after

_FEW_LABELS = 20


def _serving(scope: Scope) -> tuple[str | None, CalibratorFilter]:
    """The calibrator in force at the end of the range, if it has traffic there; else the one before it."""
    if not (model := scope.model):
        return None, ALL_TRAFFIC
    if not scope.swap:
        return model.state.activations[0].version, ALL_TRAFFIC
    adopted = scope.cells([scope.start, scope.end], model.served_by(scope.swap[1])).requests.any()
    version = scope.swap[1] if adopted else scope.swap[0]
    return version, model.served_by(version)


def reliability_view(scope: Scope) -> dict[str, Any]:
    model, (version, served) = scope.model, _serving(scope)
    sets = [(version or "all traffic", BLUE, scope.cells([scope.start, scope.end], served)[0])]
    if model and scope.swap and version == scope.swap[1] and (swapped := hour_after(scope.swap[2])) > scope.start:
        before = scope.cells([swapped - 48, swapped], model.served_by(scope.swap[0]))[0]
        sets = [(f"after the swap: {version}", *sets[0][1:]), (f"48 hours before it: {scope.swap[0]}", ORANGE, before)]
    elif model and scope.segment == WHOLE and version != model.active.calibrator_version and scope.latest:
        # The swap has no traffic of its own yet, so the refit's labels stand in, scored again under it.
        active, recent = model.active.calibrator_version, [max(scope.end - 48, scope.start), scope.end]
        sets = [
            (f"expected after the swap: {active}", BLUE, model.references[active].cube.overall[0]),
            (f"48 hours before it: {version}", ORANGE, scope.cells(recent, served)[0]),
        ]
    tables: list[dict[str, Any]] = [
        {
            "name": name,
            "ece": float(Estimate(cells).ece),
            "bins": [row for row in reliability(cells, scope.binary) if row["requests"]],
        }
        for name, _, cells in sets
    ]
    traces = [line("honest", [0, 1], [0, 1], GREY, "dot", mode="lines", hoverinfo="skip")]
    traces += [
        _points(table["name"], table["bins"], colour) for table, (_, colour, _) in zip(tables, sets, strict=True)
    ]
    x, y = ("score", "share that is positive") if scope.binary else ("confidence", "accuracy")
    diagram = figure(traces, axis(x, percent=True, range=[0, 1.01]), axis(y, percent=True, range=[0, 1.02]))
    return {
        "diagram": diagram,
        "tables": tables,
        "axes": (x, y),
        "few": _FEW_LABELS,
        "blind": unlabelled_strata(sets[0][2]),
        "histograms": _histograms(scope, version, served) if scope.segment == WHOLE else [],
    }


def _points(name: str, bins: list[dict[str, Any]], colour: str) -> Figure:
    bins = [row for row in bins if row["observed"] is not None and row["labels"] >= 5]
    x, y, labels = (np.array([row[key] for row in bins], float) for key in ("predicted", "observed", "labels"))
    low, high = np.array([row["observed_interval"] for row in bins]).reshape(-1, 2).T
    errors = {"array": (high - y).tolist(), "arrayminus": (y - low).tolist(), "thickness": 1, "width": 3}
    marker = {"size": (6 + 10 * np.sqrt(labels / labels.max(initial=1))).tolist(), "opacity": 1}
    hover = {
        "customdata": labels.tolist(),
        "hovertemplate": "%{x} said, %{y} seen<br>%{customdata:,} labels<extra></extra>",
    }
    return line(name, x, y, colour, mode="lines+markers", error_y=errors, marker=marker, **hover)


def _histograms(scope: Scope, version: str | None, served: CalibratorFilter) -> list[tuple[str, Figure]]:
    """The last day, since a long range would average a recent shift away."""
    cube = scope.monitor.history.cube(
        scope.name, [STEP, MARGIN], [max(scope.end - 24, scope.start), scope.end], served, flat=True
    )
    sets = [("last 24 hours", BLUE, histograms(cube))]
    if model := scope.model:
        sets.append(("baseline", GREY, histograms(model.references[model.state.baseline].cube)))
        if version and version != model.state.baseline:
            sets.append(("expected after the swap", "#9ec3e6", histograms(model.references[version].cube)))
    centres = (np.arange(BINS) + 0.5) / BINS
    return [
        (
            what.capitalize(),
            figure(
                [
                    bars(name, centres, ratio(counts[what][0], counts[what].sum(), 0), colour)
                    for name, colour, counts in sets
                ],
                axis(what, range=[0, 1]),
                axis("share of requests", percent=True),
            ),
        )
        for what in ("confidence", "margin")
    ]


def thresholds_view(scope: Scope) -> dict[str, Any]:
    model, config, history, (version, served) = (
        scope.model,
        scope.monitor.config,
        scope.monitor.history,
        _serving(scope),
    )
    cube = history.cube(scope.name, [STEP], [scope.start, scope.end], served)
    if not Estimate(cube.overall[0]).known:
        return {"rows": []}
    curve, policy = risk_curve(cube), model.artifacts[version].policy if model and version else config.policy
    per_day = (
        history.cube(scope.name, [], [scope.start, scope.end], flat=True).overall.requests.sum()
        * 24
        / (scope.end - scope.start)
    )
    cost, shown = (
        daily_cost(per_day, curve.coverage, curve.risk, config.costs),
        (GRID >= 0.3) & (curve.labels >= _FEW_LABELS),
    )
    current, cheapest = int(np.abs(GRID - policy.threshold).argmin()), int(np.where(shown, cost, np.inf).argmin())
    hover = {
        "customdata": GRID[shown].tolist(),
        "hovertemplate": "threshold %{customdata}<br>coverage %{x}, risk %{y}<extra></extra>",
    }
    traces = [line("this range", curve.coverage[shown], curve.risk[shown], BLUE, **hover)]
    if model:
        good = risk_curve(model.references[model.state.baseline].cube)
        traces.append(
            line(
                "baseline",
                good.coverage[good.labels >= _FEW_LABELS],
                good.risk[good.labels >= _FEW_LABELS],
                GREY,
                "dash",
            )
        )
    traces.append(
        line(
            f"threshold {policy.threshold:g}",
            curve.coverage[[current]],
            curve.risk[[current]],
            ORANGE,
            mode="markers",
            marker={"size": 11},
        )
    )
    target = config.target_risk
    notes = {current: ["in service"]}
    notes.setdefault(cheapest, []).append("cheapest")
    if (safe := curve.best_step(target)) is not None:
        notes.setdefault(safe, []).append(f"meets {target:.0%} risk")
    table = records({"threshold": GRID, "coverage": curve.coverage, "risk": curve.risk, "cost": cost})
    return {
        "version": version,
        "per_day": per_day,
        "costs": config.costs,
        "risk": figure(
            traces,
            axis("coverage", percent=True),
            axis("risk: wrong among auto-routed", percent=True, rangemode="tozero"),
            [level(target, f"target {target:.0%}")],
        ),
        "cost": figure(
            [line("daily cost", GRID[shown], cost[shown], BLUE)],
            axis("threshold"),
            axis("cost a day", rangemode="tozero", hoverformat=",.0f"),
            [upright(policy.threshold, ORANGE)],
        ),
        "rows": [
            row | {"note": ", ".join(notes.get(i, ()))}
            for i, row in enumerate(table)
            if i in notes or (shown[i] and row["threshold"] >= 0.5 and round(row["threshold"] * 100, 6) % 5 == 0)
        ],
    }
