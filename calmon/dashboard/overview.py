"""The first view: what broke, for whom, since when, and what calmon has done about it."""

from typing import Any

from calmon.calibration.scores import Array
from calmon.dashboard.charts import BLUE, GREY, ORANGE, PURPLE, axis, band, level, line, over_time
from calmon.dashboard.scope import Scope
from calmon.data.cube import WHOLE
from calmon.reports.figures import figures, records
from calmon.reports.ranges import series
from calmon.schemas.times import HOUR, iso

_STEPS = (1, 2, 3, 6, 12, 24, 48, 168, 720)
_LABELS_PER_POINT = 600


def _step(hours: int, labels: float) -> int:
    """Hours to a point: enough that ECE is not mostly noise, while at least a dozen points remain."""
    wanted = max(hours / 240, min(_LABELS_PER_POINT * hours / max(labels, 1), hours / 12) if labels else 0)
    return next((step for step in _STEPS if step >= wanted), _STEPS[-1])


def overview(scope: Scope) -> dict[str, Any]:
    model, monitor = scope.model, scope.monitor
    shown = [a for a in scope.alerts if scope.segment == WHOLE or not a.segment or scope.segment in a.segment.items()]
    high = next((a for a in scope.alerts if a.rule == "ece_high" and not a.segment), None)
    page = {
        "firing": [alert for alert in shown if alert.state == "firing"],
        "pending": [alert for alert in shown if alert.state == "pending"],
        "judged": bool(high and high.state != "too_little_data"),
        "silenced": {alert.key for alert in shown if monitor.alert_store.silenced(alert, scope.now)},
        "run": monitor.runs.latest.get(scope.name),
        "swap": model.state.activations[-1] if model and len(model.state.activations) > 1 else None,
        "events": scope.events[::-1][:40],
        "charts": [],
    }
    if scope.start < scope.end:
        recent = max(scope.end - 24, scope.start)
        parts = scope.cells([scope.start, recent, scope.end])
        step = _step(scope.end - scope.start, parts.labels.sum())
        edges = list(range(scope.end, scope.start - step, -step))[::-1]
        columns = series(monitor.pipeline, scope.name, edges) if scope.segment == WHOLE else figures(scope.cells(edges))
        page |= {"latest": list(records(figures(parts)))[-1], "latest_hours": scope.end - recent, "step": step}
        page["charts"] = _charts(scope, [iso((edge + step / 2) * HOUR) for edge in edges[:-1]], columns)
    return page


def _charts(scope: Scope, x: list[str], column: dict[str, Array]) -> list[tuple[str, str, dict[str, Any]]]:
    # What calmon did about the newest requests comes a little after them.
    shortly_after = [event.since for event in scope.events if event.since <= iso((scope.end + 6) * HOUR)]
    span = [iso(scope.start * HOUR), max([iso(scope.end * HOUR), *shortly_after])]
    events = [
        e
        for e in scope.events
        if e.since <= span[1] and (scope.segment == WHOLE or not e.segment or scope.segment in e.segment.items())
    ]
    pages = [event for event in events if event.severity != "ticket"]
    zero: dict[str, Any] = {"rangemode": "tozero"}
    ece = [band(x, column["ece_estimate_interval"], BLUE), line("ECE", x, column["ece_estimate"], BLUE)]
    accuracy = [
        band(x, column["accuracy_estimate_interval"], BLUE),
        line("accuracy", x, column["accuracy_estimate"], BLUE),
        line("mean confidence", x, column["avg_top_confidence"], PURPLE, "dash"),
    ]
    shares = (
        ("auto-route (coverage)", "coverage", BLUE),
        ("clarify", "clarification_rate", PURPLE),
        ("fallback", "fallback_rate", GREY),
    )
    charts = [
        (
            "Calibration error",
            f"{'Positive-class' if scope.binary else 'Top-label'} ECE, estimated for all traffic. "
            "Few labels push it up; the band shows by how much.",
            over_time(
                ece,
                span,
                axis(**zero, autorangeoptions={"include": scope.ece_limit * 1.3}),
                events,
                [level(scope.ece_limit, f"limit {scope.ece_limit:g}")],
            ),
        ),
        (
            "Accuracy and confidence",
            "Mean confidence estimates accuracy without labels, but only while calibration holds.",
            over_time(accuracy, span, axis(percent=True), pages),
        ),
        (
            "Decisions",
            "A swap moves these by design.",
            over_time(
                [line(name, x, column[field], colour) for name, field, colour in shares],
                span,
                axis(percent=True, **zero),
                pages,
            ),
        ),
    ]
    if scope.model and "confidence_kl" in column:
        kls = (
            ("class mix", "kl_divergence_vs_train", BLUE),
            ("confidence", "confidence_kl", PURPLE),
            ("margin", "margin_kl", ORANGE),
        )
        traces = [line(name, x, column[field], colour) for name, field, colour in kls]
        charts.append(
            (
                "Distance from the baseline",
                "KL divergence; it needs no labels. Confidence and margin also move with a swap.",
                over_time(traces, span, axis(**zero), pages),
            )
        )
    rate = over_time([line("labelled", x, column["label_rate"], BLUE)], span, axis(percent=True, **zero), pages)
    return [
        *charts,
        ("Label rate", "The share of requests that have a label. The newest hours are still filling.", rate),
    ]
