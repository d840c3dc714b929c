"""Finding the temperature for recent traffic.

A flat fit over the whole window barely moves after two days of drift. So several starts within the window are tried,
and the one that predicts the most recent labels best, without having seen them, is chosen.
"""

from dataclasses import dataclass

import numpy as np

from calmon.calibration.assess import Assessment
from calmon.calibration.fitting import predict
from calmon.calibration.sample import Sample
from calmon.calibration.scores import Array, softmax
from calmon.calibration.temperature import Likelihood, TemperatureFit
from calmon.data.columns import numbers
from calmon.monitor.labelled import Labelled
from calmon.schemas.artifact import Artifact
from calmon.schemas.runs import Candidate

_AS_GOOD = 1.0005  # a longer window wins unless its held-out NLL is worse by more than this factor


@dataclass(frozen=True)
class RefitResult:
    fit: TemperatureFit
    candidates: list[Candidate]
    chosen_hours: int
    before: Assessment
    """The recent labels under the active calibrator."""
    after: Assessment
    """The same under the chosen candidate, each from a fit that did not see it."""
    hours: Array
    """The hour of each recent label's request."""
    changed_at: int
    """The hour from which a new temperature gains most."""
    spread: float
    """By what fraction the temperature depends on values that rounding hid."""


def refit(window: Labelled, incumbent: Artifact, end: int, recent_hours: int, window_hours: int) -> RefitResult:
    everything, age = window.sample, end - window.hours  # the last hour has the age 1
    known, recent = everything.labels >= 0, age <= recent_hours
    likelihood = Likelihood(everything.logits, np.maximum(everything.labels, 0))
    weights = everything.weights * known
    start = incumbent.temperature or 1.0
    latest = likelihood.fit(weights * recent, start)

    old_losses = (
        likelihood.losses(start)
        if incumbent.temperature
        else Assessment(everything, predict(incumbent.parameters, everything)).losses
    )
    gains = np.bincount(age, weights * (old_losses - likelihood.losses(latest.temperature)))
    since = max(int(gains.cumsum().argmax()), 1)

    oldest = int(age.max())
    spans = {
        min(span, oldest)
        for span in (window_hours, window_hours // 2, 2 * recent_hours, since, recent_hours)
        if span >= recent_hours
    }
    fold = (numbers(window.rows["key"]) & np.uint64(1)).astype(np.intp)
    held = everything.take(recent)
    held_likelihood, held_weights = Likelihood(held.logits, np.maximum(held.labels, 0)), weights[recent]
    trials = {}
    for span in sorted(spans, reverse=True):
        full = likelihood.fit(weights * (age <= span), latest.temperature if span <= since else start)
        folds = [
            likelihood.fit(weights * (age <= span) * ~(recent & (fold == i)), full.temperature).temperature
            for i in (0, 1)
        ]
        losses = np.where(fold[recent], held_likelihood.losses(folds[1]), held_likelihood.losses(folds[0]))
        nll = float(held_weights @ losses / held_weights.sum())
        trials[span] = (Candidate(span, int((age <= span).sum()), *full, nll), folds)

    best = min(candidate.held_out_nll for candidate, _ in trials.values())
    chosen, folds = next(trial for trial in trials.values() if trial[0].held_out_nll <= best * _AS_GOOD + 1e-9)
    spread = 0.0
    if window.extreme_logits is not None:
        other = Likelihood(window.extreme_logits, np.maximum(everything.labels, 0)).fit(
            weights * (age <= chosen.hours), chosen.temperature
        )
        spread = abs(other.temperature / chosen.temperature - 1)
    return RefitResult(
        fit=TemperatureFit(chosen.temperature, chosen.converged and latest.converged),
        candidates=[candidate for candidate, _ in trials.values()],
        chosen_hours=chosen.hours,
        before=Assessment(held, predict(incumbent.parameters, held)),
        after=Assessment(held, _by_fold(held, np.array(folds)[fold[recent]])),
        hours=end - age[recent],
        changed_at=end - since,
        spread=spread,
    )


def _by_fold(sample: Sample, temperatures: Array) -> Array:
    return softmax(sample.logits / temperatures[:, None])
