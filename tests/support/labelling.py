"""The ways in which labels really come: which requests get one, how late, and from what source."""

from typing import NamedTuple

import numpy as np

NAMES = ("errors-first", "errors-last", "complaints", "clarified", "weekly", "slow", "very-slow", "fraud")

_DAY = 24
_WEEK = 7 * _DAY
# Each delay is log-normal: its median in hours, and its spread.
_PROMPT = (0.5, 1.2)
_REVIEWED = (2 * _DAY, 0.5)
_SLOW = (12 * _DAY, 0.5)
_VERY_SLOW = (35 * _DAY, 0.2)
_BATCH_LAG = 33  # hours after its week ends: the second morning of the next
_FIRST_CHARGEBACK = 3 * _DAY
_DISPUTE_PERIOD = 30 * _DAY  # a payment that nobody has disputed by then counts as good
_AUDIT_RATE = 0.03
_FOLLOWUP_RATE = 0.4
_COMPLAINT_RATE = 0.3  # of wrong auto-routes; nobody writes in about a right one
_CLARIFIED_RATE = 0.6


class Labels(NamedTuple):
    """A request may be among the `rows` twice."""

    rows: np.ndarray
    delay_hours: np.ndarray
    sources: np.ndarray


def labels_of(name, draw, auto):
    """The labels that a `Draw` gets under one kind of labelling. `auto` marks its auto-routed requests."""
    assert name in NAMES, name
    rng = draw.rng
    right = draw.logits.argmax(1) == draw.truth
    rate = draw.label_rate
    sources = np.full(len(auto), "review")
    if name in ("complaints", "clarified"):
        rate = np.where(auto, _AUDIT_RATE, _FOLLOWUP_RATE) if name == "complaints" else ~auto * _CLARIFIED_RATE
        sources = np.where(auto, "audit", "user_followup")
    rows = np.flatnonzero(rng.random(len(auto)) < rate)
    labels = Labels(rows, _delays(name, draw, right)[rows], sources[rows])
    if name != "complaints":
        return labels
    upset = np.flatnonzero(auto & ~right & (rng.random(len(auto)) < _COMPLAINT_RATE))
    complaints = Labels(upset, _lognormal(rng, _PROMPT, len(upset)), np.full(len(upset), "complaint"))
    return Labels(*map(np.concatenate, zip(labels, complaints, strict=True)))


def _delays(name, draw, right):
    rng = draw.rng
    size = len(right)
    prompt = _lognormal(rng, _PROMPT, size)
    match name:
        case "errors-first":
            return np.where(right, _lognormal(rng, _REVIEWED, size), prompt)
        case "errors-last":
            return np.where(right, prompt, _lognormal(rng, _REVIEWED, size))
        case "weekly":
            return _WEEK - draw.hours % _WEEK + _BATCH_LAG
        case "slow":
            return _lognormal(rng, _SLOW, size)
        case "very-slow":
            return _lognormal(rng, _VERY_SLOW, size)
        case "fraud":
            return np.where(draw.truth == 1, rng.uniform(_FIRST_CHARGEBACK, _DISPUTE_PERIOD, size), _DISPUTE_PERIOD)
    return prompt


def _lognormal(rng, delay, size):
    median, spread = delay
    return median * rng.lognormal(0, spread, size)
