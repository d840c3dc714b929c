"""The refit job: take the window, fit, ask the gate, and record what was decided."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from calmon.alerts.context import Context
from calmon.calibration.assess import Assessment
from calmon.calibration.estimates import MAX_UNLABELLED
from calmon.calibration.fitting import cross_predict, fit
from calmon.calibration.sample import Sample
from calmon.data.catalog import ModelVersion, Reference
from calmon.errors import CalmonError
from calmon.jobs.gate import overall_gain, rule_on
from calmon.jobs.refit import refit
from calmon.monitor.aggregate import Aggregator
from calmon.monitor.labelled import labelled_window
from calmon.monitor.reference import reference_of
from calmon.schemas.artifact import Artifact, Calibrator, Policy, Temperature
from calmon.schemas.runs import Quality, Run
from calmon.schemas.times import DAY, HOUR, iso

COOLDOWN_DAYS = 3
_PROPOSAL_DAYS = 7
_PROPOSAL_VALUES = 500_000


class Draft(NamedTuple):
    """A calibrator that has no version yet."""

    artifact: Artifact
    reference: Reference


class Plan(NamedTuple):
    run: Run
    promotion: Draft | None = None
    proposals: tuple[Draft, ...] = ()


def draft(
    like: Artifact,
    method: str,
    parameters: Calibrator,
    sample: Sample,
    aggregator: Aggregator,
    evidence: dict[str, Any],
) -> Draft:
    artifact = msgspec.structs.replace(
        like, calibrator_version="", method=method, parameters=parameters, evidence=evidence
    )
    return Draft(artifact, reference_of(sample, artifact, aggregator.settings))


def plan(
    context: Context,
    aggregator: Aggregator,
    run: Run,
    ece_high: bool,
    ece_limit: float,
    wanted: Iterable[str],
    now: float,
) -> Plan:
    """What to do, with nothing changed yet. `wanted` are the methods that firing rules ask to have proposed."""
    settings, model = context.snapshot.config.refit, context.model
    if model is None:
        run.reason = "There is no baseline; record one with `calmon baseline`."
        return Plan(run)
    run.incumbent = model.active.calibrator_version
    end, window_hours = context.labelled_until(), 24 * settings.window_days
    labels = context.labels_before(end)
    lengths = [
        hours
        for hours in (settings.hold_hours * 2**i for i in range(4))
        if hours <= max(window_hours * 0.6, settings.hold_hours)
    ]
    recent = next((hours for hours in lengths if labels[-hours:].sum() >= settings.min_labels), lengths[-1])
    window = labelled_window(
        context.snapshot.history, aggregator, context.name, [end - window_hours, end - recent, end]
    )
    run.window_start, run.window_end = iso((end - window_hours) * HOUR), iso(end * HOUR)
    run.labels, run.held_out_labels = (
        len(window.sample),
        int(((window.hours >= end - recent) & (window.sample.labels >= 0)).sum()),
    )
    if run.held_out_labels < settings.min_labels:
        run.reason = (
            f"Too few labels: {run.held_out_labels:,} usable in the last {recent} hours, "
            f"and {settings.min_labels:,} are needed."
        )
        if window.unusable:
            run.reason += (
                f" {window.unusable:,} have no logits and a calibrator whose temperature is unknown; "
                "log logits, or record "
                "it with `calmon baseline --temperature T --calibrator-version C`."
            )
        return Plan(run)
    if window.unlabelled_share > MAX_UNLABELLED:
        run.reason = (
            f"{window.unlabelled_share:.0%} of recent traffic is in strata with no usable label; "
            "audit some auto-routed requests."
        )
        return Plan(run)

    result = refit(window, model.active, end, recent, window_hours)
    ruling, policy = rule_on(result, settings, end, recent, ece_high, ece_limit), model.active.policy
    run.candidates, run.temperature = result.candidates, result.fit.temperature if result.fit.converged else None
    run.before, run.after = _quality(result.before, policy), _quality(result.after, policy)
    run.reason, run.diagnosis = ruling.reason, ruling.diagnosis.cause if ruling.diagnosis else None
    run.retry_at = iso(now + (ruling.retry_hour - end) * HOUR) if ruling.retry_hour else None

    methods = {*wanted, *([ruling.diagnosis.method] if ruling.diagnosis and ruling.diagnosis.method else [])}
    fresh = (
        [] if ruling.retry_hour else sorted(method for method in methods if not _proposed_lately(model, method, now))
    )
    proposals = [
        found
        for method in fresh
        if (
            found := _proposal(
                method, result.before, result.after if ruling.promote else result.before, model, aggregator
            )
        )
    ]
    promotion = None
    if ruling.promote:
        evidence = msgspec.to_builtins(
            {name: getattr(run, name) for name in ("window_start", "window_end", "labels", "before", "after")}
        )
        candidate = draft(
            model.active, "temperature", Temperature(result.fit.temperature), result.after.sample, aggregator, evidence
        )
        if obstacle := _obstacle(model, settings.auto_promote, now):
            run.reason += f" It is not promoted: {obstacle}."
            run.calibrator_version = _proposed_lately(model, "temperature", now, result.fit.temperature)
            proposals += [] if run.calibrator_version else [candidate]
        else:
            promotion = candidate
    run.outcome = (
        "escalated" if ruling.escalate else "promoted" if promotion else "proposed" if ruling.promote else "kept"
    )
    return Plan(run, promotion, tuple(proposals))


def _quality(assessed: Assessment, policy: Policy) -> Quality:
    return Quality(assessed.nll, float(assessed.overall.gaps.total), assessed.coverage(policy))


def _obstacle(model: ModelVersion, auto_promote: bool, now: float) -> str | None:
    """Each rollback in a month doubles the wait for the next unattended promotion, so the loop cannot oscillate."""
    rollbacks = [
        step.time for step in model.state.activations if step.kind == "rollback" and step.time > now - 30 * DAY
    ]
    if model.state.pinned:
        return "the calibrator is pinned"
    if not auto_promote:
        return "auto_promote is off"
    if model.active.temperature is None:
        return f"a person chose the active {model.active.method} calibrator"
    if rollbacks and (until := rollbacks[-1] + COOLDOWN_DAYS * DAY * 2 ** (len(rollbacks) - 1)) > now:
        return f"after a rollback, promotions wait until {iso(until)}"
    return None


def _proposed_lately(model: ModelVersion, method: str, now: float, temperature: float | None = None) -> str | None:
    """The version of a calibrator that would make a new one of this kind a repeat."""
    for version, artifact in model.artifacts.items():
        alike = temperature is None or abs((artifact.temperature or 0) / temperature - 1) < 0.05
        if alike and artifact.method == method and artifact.created_at > iso(now - _PROPOSAL_DAYS * DAY):
            return version
    return None


def _proposal(
    method: str, before: Assessment, rival: Assessment, model: ModelVersion, aggregator: Aggregator
) -> Draft | None:
    """A calibrator for a person to consider, if it beats `rival` out of sample."""
    rows = np.arange(0, len(before.sample), max(before.sample.logits.size // _PROPOSAL_VALUES, 1))
    sample = before.sample.take(rows)
    try:
        parameters, after = fit(method, sample), Assessment(sample, cross_predict(method, sample, folds=2))
    except CalmonError:
        return None
    if overall_gain(Assessment(sample, rival.probabilities[rows]), after).sigmas < 2:
        return None
    policy = model.active.policy
    evidence = {"labels": len(sample), "before": _quality(before, policy), "after": _quality(after, policy)}
    evidence["flipped"] = int((after.two.top != before.two.top[rows]).sum())
    return draft(model.active, method, parameters, sample, aggregator, msgspec.to_builtins(evidence))
