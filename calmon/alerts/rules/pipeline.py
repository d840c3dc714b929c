"""Rules on the flow of data, and on the refit loop itself."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from calmon.alerts.context import LOOKBACK_HOURS, Context
from calmon.alerts.rules.rule import Finding, Rule, Verdict, verdict
from calmon.calibration.scores import Array
from calmon.schemas.times import HOUR, hour_after, parse_time

DRIFT_RULES = ("ece_high", "overconfidence", "ece_drift")
_FEWEST = 20


class _Silence(NamedTuple):
    hours: float
    longest_gap: int
    settled: bool
    """Whether there is history enough to know what is usual."""


def _silence(context: Context, counts: Array) -> _Silence | None:
    if not (active := np.flatnonzero(counts)).size:
        return None
    now = LOOKBACK_HOURS - (context.snapshot.end - context.snapshot.now / HOUR)
    return _Silence(
        max(now - active[-1] - 1, 0),
        int(np.diff(active).max(initial=1)) - 1,
        len(active) >= 12 or now - active[0] >= 48,
    )


def _judge_silence(rule: Rule, silence: _Silence, what: str) -> Finding:
    limit = max(rule.limit, 2 * silence.longest_gap + 2)
    summary = f"No {what} for {silence.hours:.0f} hours; the longest usual gap is {silence.longest_gap}."
    quiet = silence.hours >= limit
    return Finding(
        verdict(quiet and silence.settled, silence.hours < 1, not quiet), summary, silence.hours, threshold=limit
    )


def traffic_missing(context: Context, rule: Rule) -> Iterator[Finding]:
    mine, everyone = context.traffic()[0], context.snapshot.timeline.requests.sum(0)
    if not (silence := _silence(context, mine)):
        yield Finding(Verdict.UNKNOWN)
        return
    # Logs that are shipped in batches have gaps in their arrival, though not in their times.
    shipped = _silence(context, context.snapshot.arrivals.requests)
    finding = _judge_silence(
        rule, silence._replace(longest_gap=max(silence.longest_gap, shipped.longest_gap if shipped else 0)), "requests"
    )
    last, others = int(np.flatnonzero(mine)[-1]) + 1, everyone - mine
    if last < len(mine) and others[last:].any():
        before = slice(max(last - 72, int(np.flatnonzero(everyone)[0])), last)
        if others[last:][:24].mean() - others[before].mean() > mine[before].mean() / 2:
            finding.verdict, finding.summary = Verdict.CLEAR, "Its traffic has moved to another model version."
    yield finding


def labels_missing(context: Context, rule: Rule) -> Iterator[Finding]:
    arrivals = context.snapshot.arrivals
    # Stragglers go on arriving for hours after labelling has stopped.
    trickle = np.median(arrivals.labels[arrivals.labels > 0]) / 20 if arrivals.labels.any() else 0
    if silence := _silence(context, arrivals.labels > trickle):
        finding = _judge_silence(rule, silence, "labels, or only stragglers,")
        if finding.verdict is Verdict.BREACH and not arrivals.requests[-int(silence.hours) :].any():
            finding.verdict = Verdict.UNKNOWN  # nothing was asked, so nothing is there to label
        yield finding
    else:
        hours = np.flatnonzero(arrivals.requests)
        waited = int(np.ptp(hours)) if len(hours) else 0
        yield Finding(
            verdict(waited >= 48, False, False),
            f"Requests have come for {waited} hours, and no label.",
            waited,
            threshold=48,
        )


def labels_unmatched(context: Context, rule: Rule) -> Iterator[Finding]:
    now = context.snapshot.now
    labels, unmatched, label_ids, request_ids = context.snapshot.history.unmatched(
        now - rule.window_hours * HOUR, now - HOUR / 4
    )
    if labels < rule.min_labels or not request_ids:
        yield Finding(Verdict.UNKNOWN, labels=labels)
        return
    share = unmatched / labels
    summary = (
        f"{share:.0%} of recent labels match no request. Label ids look like {label_ids}, "
        f"and request ids like {request_ids}."
    )
    details = {"label_ids": label_ids, "request_ids": request_ids}
    yield Finding(
        verdict(share > rule.limit, share < 0.75 * rule.limit), summary, share, labels=labels, details=details
    )


def bad_records(context: Context, rule: Rule) -> Iterator[Finding]:
    requests, labels, rejected = (counts[-rule.window_hours :].sum() for counts in context.snapshot.arrivals)
    if not (total := requests + labels + rejected):
        yield Finding(Verdict.UNKNOWN)
        return
    share = rejected / total
    summary = f"{rejected:,.0f} records ({share:.1%}) were rejected or too late in the last {rule.window_hours} hours."
    yield Finding(verdict(share > rule.limit and rejected >= _FEWEST, share < rule.limit / 2), summary, share)


def offsets_lost(context: Context, rule: Rule) -> Iterator[Finding]:
    recent = [
        gap for gap in context.snapshot.history.gaps() if gap.time > context.snapshot.now - rule.window_hours * HOUR
    ]
    summary = " ".join(gap.description for gap in recent[-5:]) or "No recent gap."
    yield Finding(verdict(recent, not recent), summary, sum(gap.size or 0 for gap in recent))


def baseline_missing(context: Context, rule: Rule) -> Iterator[Finding]:
    requests = context.traffic()[0].sum()
    summary = (
        "It has a baseline."
        if context.model
        else f"{requests:,.0f} requests are stored, but most rules and the refit need a baseline."
    )
    yield Finding(verdict(not context.model, context.model), summary)


def calibrator_not_adopted(context: Context, rule: Rule) -> Iterator[Finding]:
    if not context.model or len(context.model.state.activations) == 1:
        yield Finding(Verdict.CLEAR)
        return
    swap = context.model.state.activations[-1]
    # Only whole hours after the swap count, and of those the latest.
    hours = min(context.snapshot.end - hour_after(swap.time), rule.window_hours + 1)
    recent = slice(LOOKBACK_HOURS - max(hours, 0), None)
    requests, adopted = (
        context.traffic()[0][recent].sum(),
        context.traffic(context.model.served_by(swap.version))[0][recent].sum(),
    )
    if requests < _FEWEST:
        yield Finding(Verdict.UNKNOWN)
        return
    share, due = adopted / requests, context.snapshot.now - swap.time >= rule.window_hours * HOUR
    summary = f"{share:.0%} of recent requests log the active calibrator, {swap.version}."
    yield Finding(
        verdict(share < rule.limit and due, share >= (1 + rule.limit) / 2, pending=share < rule.limit), summary, share
    )


def refit_overdue(context: Context, rule: Rule) -> Iterator[Finding]:
    run = context.snapshot.runs.get(context.name)
    drifts = [parse_time(alert.fired_at) for name in DRIFT_RULES if (alert := context.firing(name)) and alert.fired_at]
    unanswered = [fired for fired in drifts if not run or parse_time(run.time) < fired]
    waiting = (context.snapshot.now - min(unanswered, default=context.snapshot.now)) / HOUR
    summary = f"Drift has waited {waiting:.0f} hours for a refit."
    yield Finding(
        verdict(waiting >= rule.window_hours, waiting < rule.window_hours),
        summary,
        waiting,
        threshold=rule.window_hours,
    )


def retrain_needed(context: Context, rule: Rule) -> Iterator[Finding]:
    high, run = context.firing("ece_high"), context.snapshot.runs.get(context.name)
    if not high:
        yield Finding(Verdict.CLEAR, "ece_high is not firing.")
    elif run and run.outcome == "escalated" and high.incident in run.incidents:
        window = {"from": run.window_start, "to": run.window_end}
        details = {"diagnosis": run.diagnosis, "proposals": run.proposals, "labelled_window": window}
        yield Finding(
            Verdict.BREACH,
            run.reason,
            run.after.ece if run.after else None,
            None,
            run.held_out_labels,
            high.threshold,
            details=details,
        )
    else:
        yield Finding(Verdict.HOLD)
