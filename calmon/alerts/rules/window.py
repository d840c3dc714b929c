"""The window of a rule that needs labels, which grows while they are few."""

from typing import NamedTuple

from calmon.alerts.context import Context
from calmon.alerts.rules.rule import Rule
from calmon.alerts.snapshot import LOOKBACK_HOURS
from calmon.calibration.estimates import Estimate
from calmon.data.cube import OVERALL, Cube

# `min_labels` is the least that is judged at all. A window grows until it has this many times as many.
_AMPLE_LABELS_FACTOR = 5


class Window(NamedTuple):
    """A rule's window of labels."""

    cube: Cube
    overall: Estimate
    """With the model's usual variation in its noise."""
    hours: int


def window_of(context: Context, rule: Rule, field: str = OVERALL) -> Window:
    """The rule's window, doubled while it has few labels."""
    labels = context.labelled.counts(context.served)
    hours = rule.window_hours
    while labels[-hours:].sum() < _AMPLE_LABELS_FACTOR * rule.min_labels and 2 * hours <= LOOKBACK_HOURS:
        hours *= 2
    cube = context.periods([hours], [field])
    return Window(cube, context.varying(Estimate(cube.overall), [hours], rule.sigmas)[0], context.seen(hours))
