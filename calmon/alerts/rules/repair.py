"""Rules on whether the refit has answered a drift."""

from collections.abc import Iterator

from calmon.alerts.context import Context
from calmon.alerts.rules.rule import Finding, Rule, Verdict
from calmon.schemas.times import HOUR, parse_time

DRIFT_RULES = ("ece_high", "overconfidence", "ece_drift")
"""The rules on the whole model that a refit is meant to answer."""


def refit_overdue(context: Context, rule: Rule) -> Iterator[Finding]:
    """A drift rule has fired for the whole window, and no refit has run since it began."""
    now = context.snapshot.now
    run = context.snapshot.runs.get(context.name)
    drifts = [parse_time(alert.fired_at) for name in DRIFT_RULES if (alert := context.firing(name)) and alert.fired_at]
    unanswered = [fired for fired in drifts if not run or parse_time(run.time) < fired]
    hours_waited = (now - min(unanswered, default=now)) / HOUR
    yield Finding(
        Verdict.BREACH if hours_waited >= rule.window_hours else Verdict.CLEAR,
        f"Drift has waited {hours_waited:.0f} hours for a refit.",
        value=hours_waited,
        threshold=rule.window_hours,
    )


def retrain_needed(context: Context, rule: Rule) -> Iterator[Finding]:
    """A refit escalated during this spell of `ece_high`. It resolves only when that rule does."""
    ece_high = context.firing("ece_high")
    run = context.snapshot.runs.get(context.name)
    if not ece_high:
        yield Finding(Verdict.CLEAR, "ece_high is not firing.")
    elif run and run.outcome == "escalated" and ece_high.incident in run.incidents:
        window = {"from": run.window_start, "to": run.window_end}
        yield Finding(
            Verdict.BREACH,
            run.reason,
            value=run.after.ece if run.after else None,
            labels=run.held_out_labels,
            threshold=ece_high.threshold,
            details={"diagnosis": run.diagnosis, "proposals": run.proposals, "labelled_window": window},
        )
    else:
        yield Finding(Verdict.HOLD)
