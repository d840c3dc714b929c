"""The rule on whether routers have taken up a swap."""

from collections.abc import Iterator

from calmon.alerts.context import LOOKBACK_HOURS, Context
from calmon.alerts.rules.rule import Finding, Rule, Verdict, verdict
from calmon.schemas.times import HOUR, hour_after

# A share of fewer requests than this is too small a matter for a ticket.
_FEWEST_RECORDS = 20


def calibrator_not_adopted(context: Context, rule: Rule) -> Iterator[Finding]:
    """Too few requests log the calibrator that was swapped in. It is pending until the window has passed."""
    model = context.model
    if not model or len(model.state.activations) == 1:
        yield Finding(Verdict.CLEAR)
        return
    swap = model.state.activations[-1]
    # Only whole hours after the swap count, and of those the latest.
    hours = min(context.snapshot.end - hour_after(swap.time), rule.window_hours + 1)
    recent = slice(LOOKBACK_HOURS - max(hours, 0), None)
    requests = context.traffic().requests[recent].sum()
    if requests < _FEWEST_RECORDS:
        yield Finding(Verdict.UNKNOWN)
        return
    share = context.traffic(model.served_by(swap.version)).requests[recent].sum() / requests
    lagging = share < rule.limit
    due = context.snapshot.now - swap.time >= rule.window_hours * HOUR
    halfway_to_all = (1 + rule.limit) / 2
    yield Finding(
        verdict(breach=lagging and due, clear=share >= halfway_to_all, pending=lagging),
        f"{share:.0%} of recent requests log the active calibrator, {swap.version}.",
        value=share,
    )
