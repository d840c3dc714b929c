"""Rules that hold a published figure to a fixed bound: the configured targets, and users' own rules."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from calmon.alerts.context import Context
from calmon.alerts.rules.rule import Finding, Rule, Verdict, verdict
from calmon.alerts.rules.slices import fields_of, findings, required_sigmas
from calmon.calibration.cells import Cells
from calmon.calibration.estimates import Z95
from calmon.calibration.scores import Array, ratio
from calmon.data.cube import MARGIN, STEP, Cube, Slice
from calmon.errors import CalmonError
from calmon.reports.figures import INTERVAL, figures, shift_figures
from calmon.schemas.config import CLASS_FIELD, CustomRule

_SHIFTS = ("kl_divergence_vs_train", "confidence_kl", "margin_kl")
_SHARES = ("coverage", "clarification_rate", "fallback_rate", "label_rate")
_LABEL_FREE = (*_SHIFTS, *_SHARES[:3], "requests", "avg_top_confidence", "avg_margin", "accuracy_if_calibrated")
_COUNTS = ("requests", "labels", "label_rate")
METRICS = (*(name for name in figures(Cells.empty(1)) if not name.endswith(INTERVAL)), *_SHIFTS)


class Bound(NamedTuple):
    metric: str
    limit: float
    above: bool
    """Whether it is values above the limit that are bad."""


class _Judged(NamedTuple):
    slices: Sequence[Slice]
    states: tuple[Array, ...]
    value: Array
    interval: Array
    labels: Array


def _judge(context: Context, rule: Rule, bound: Bound) -> _Judged:
    """A breach needs the whole interval past the limit. A figure with no interval is taken at face value."""
    labelled = bound.metric not in (*_LABEL_FREE, *_COUNTS)
    cube = context.periods([rule.window_hours], fields_of(context, rule), labelled)
    if bound.metric in _COUNTS:  # a swap must not look like a drop in traffic
        end = context.snapshot.end
        cube = context.snapshot.history.cube(context.name, fields_of(context, rule), [end - rule.window_hours, end])
    sigmas = float(required_sigmas(rule, cube.slices).max())
    strict, usual = figures(cube.cells[0], sigmas=sigmas), figures(cube.cells[0])
    if bound.metric in _SHIFTS:
        strict[bound.metric] = _shift(context, rule, bound.metric)
    value, labels = strict[bound.metric] * 1.0, cube.cells[0].labels.sum(-1)
    sd = np.sqrt(ratio(value * (1 - value), strict["requests"], 0)) if bound.metric in _SHARES else np.zeros(len(value))
    plain = value[:, None] + sd[:, None] * np.array([-1, 1])
    wide = strict.get(bound.metric + INTERVAL, value[:, None] + (plain - value[:, None]) * sigmas)
    interval = usual.get(bound.metric + INTERVAL, value[:, None] + (plain - value[:, None]) * Z95)
    known = ~np.isnan(value) & ((labels >= rule.min_labels) | (not labelled))
    breach = known & (wide[:, 0] > bound.limit if bound.above else wide[:, 1] < bound.limit)
    # A figure with no interval must come 2% of the limit back from it, or it would flap there.
    back = np.where(wide[:, 0] == wide[:, 1], 0.02 * abs(bound.limit), 0)
    clear = known & (value <= bound.limit - back if bound.above else value >= bound.limit + back)
    return _Judged(cube.slices, (breach, clear, known), value, interval, labels)


def _shift(context: Context, rule: Rule, metric: str) -> Array:
    cube: Cube = context.periods([rule.window_hours], (CLASS_FIELD, STEP, MARGIN), labelled=False, flat=True)
    model = context.model
    return shift_figures(cube, model.classes if model else (), model.state.prior if model else {}, context.reference)[
        metric
    ]


def _described(rule: Rule, bound: Bound, judged: _Judged, i: int) -> Finding:
    side = "at most" if bound.above else "at least"
    summary = (
        f"{bound.metric} is {judged.value[i]:.4g} over {rule.window_hours} hours; "
        f"it should be {side} {bound.limit:.4g}."
    )
    return Finding(Verdict.HOLD, summary, judged.value[i], judged.interval[i], judged.labels[i], bound.limit)


def target_missed(context: Context, rule: Rule) -> Iterator[Finding]:
    targets = context.snapshot.config.targets
    wanted = [
        ("coverage", targets.min_coverage, False),
        ("estimated_auto_route_accuracy", None if targets.max_risk is None else 1 - targets.max_risk, False),
        ("accuracy_estimate", targets.min_accuracy, False),
        ("ece_estimate", targets.max_ece, True),
    ]
    bounds = [Bound(metric, limit, above) for metric, limit, above in wanted if limit is not None]
    if not bounds:
        yield from [Finding(Verdict.CLEAR, "No target is set.")] if context.firing(rule.name) else []
        return
    each = [_judge(context, rule, bound) for bound in bounds]
    breach, clear, known = (np.array([judged.states[i][0] for judged in each]) for i in range(3))
    missed = [_described(rule, bounds[i], each[i], 0) for i in np.flatnonzero(breach).tolist() or [int(clear.argmin())]]
    missed[0].summary = " ".join(finding.summary for finding in missed)
    missed[0].verdict = verdict(breach.any(), clear.all(), known.all())
    yield missed[0]


def custom_rule(settings: CustomRule) -> Rule:
    if settings.metric not in METRICS:
        raise CalmonError(
            f"custom rule {settings.name}: unknown metric {settings.metric!r}; choose from {', '.join(METRICS)}"
        )
    if settings.segments and settings.metric in _SHIFTS:
        raise CalmonError(f"custom rule {settings.name}: {settings.metric} is known for the whole model only")
    limit = settings.above if settings.above is not None else settings.below
    assert limit is not None
    bound = Bound(settings.metric, limit, settings.above is not None)

    def check(context: Context, rule: Rule) -> Iterator[Finding]:
        judged = _judge(context, rule, bound)
        return findings(context, rule, judged.slices, judged.states, partial(_described, rule, bound, judged))

    return Rule(
        settings.name,
        check,
        settings.severity,
        limit,
        settings.window_hours,
        sigmas=3.0,
        segments=tuple(settings.segments),
        action=settings.action,
        runbook_url=settings.runbook_url or "",
    )
