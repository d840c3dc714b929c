"""Finding the temperature for recent traffic.

A flat fit over the whole window barely moves after two days of drift. So several starts within the window are tried,
and the one that predicts the most recent labels best, without having seen them, is chosen.
"""

from dataclasses import dataclass
from typing import NamedTuple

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

# A longer span is steadier, so it wins unless its held-out NLL is worse by more than this factor.
_AS_GOOD = 1.0005
# Near an NLL of 0 a factor allows nothing, so rounding error has an allowance of its own.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class RefitResult:
    """The chosen temperature, with the evidence that the gate rules on."""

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


class _Trial(NamedTuple):
    candidate: Candidate
    fold_temperatures: list[float]
    """For each fold, the temperature fitted without that fold's recent labels."""


def refit(window: Labelled, incumbent: Artifact, end: int, recent_hours: int, window_hours: int) -> RefitResult:
    """Fit a temperature on several spans that end at the hour `end`, and choose by the last `recent_hours`."""
    labels = _Labels(window, end, recent_hours)
    start = incumbent.temperature or 1.0
    latest = labels.fit(recent_hours, start)
    change_age = labels.change_age(incumbent, latest.temperature)

    oldest = int(labels.age.max())
    wanted = (window_hours, window_hours // 2, 2 * recent_hours, change_age, recent_hours)
    spans = {min(span, oldest) for span in wanted if span >= recent_hours}
    trials = []
    for span in sorted(spans, reverse=True):
        # The search starts where it is likely to end: a span within the change is like the latest labels.
        trials.append(labels.trial(span, latest.temperature if span <= change_age else start))
    best_nll = min(trial.candidate.held_out_nll for trial in trials)
    good_enough = best_nll * _AS_GOOD + _ROUNDING
    chosen, fold_temperatures = next(trial for trial in trials if trial.candidate.held_out_nll <= good_enough)

    held_out = labels.held_out
    return RefitResult(
        fit=TemperatureFit(chosen.temperature, chosen.converged and latest.converged),
        candidates=[trial.candidate for trial in trials],
        chosen_hours=chosen.hours,
        before=Assessment(held_out, predict(incumbent.parameters, held_out)),
        after=Assessment(held_out, labels.held_out_probabilities(fold_temperatures)),
        hours=end - labels.age[labels.is_recent],
        changed_at=end - change_age,
        spread=labels.rounding_spread(chosen),
    )


class _Labels:
    """The window's labels, ready for many fits. The recent ones are held out, in two folds."""

    def __init__(self, window: Labelled, end: int, recent_hours: int) -> None:
        self._window = window
        self.age = end - window.hours
        """In hours. The last hour has the age 1."""
        self.is_recent = self.age <= recent_hours
        self.held_out = window.sample.take(self.is_recent)
        self._weights = window.sample.weights * (window.sample.labels >= 0)
        self._likelihood = _likelihood(window.sample.logits, window.sample)
        self._held_out_likelihood = _likelihood(self.held_out.logits, self.held_out)
        # By the last bit of the request's key, so that a label is in the same fold in every run.
        self._fold = (numbers(window.rows["key"]) & np.uint64(1)).astype(np.intp)

    def fit(self, hours: int, start: float) -> TemperatureFit:
        """The best temperature for the last `hours`, searched for from `start`."""
        return self._likelihood.fit(self._weights_within(hours), start)

    def change_age(self, incumbent: Artifact, temperature: float) -> int:
        """The number of last hours over which `temperature` gains most, in all, on the incumbent."""
        if incumbent.temperature:
            old_losses = self._likelihood.losses(incumbent.temperature)
        else:
            sample = self._window.sample
            old_losses = Assessment(sample, predict(incumbent.parameters, sample)).losses
        gain_by_age = np.bincount(self.age, self._weights * (old_losses - self._likelihood.losses(temperature)))
        return max(int(gain_by_age.cumsum().argmax()), 1)

    def trial(self, hours: int, start: float) -> _Trial:
        """Fit on the last `hours`, and score each recent label by a fit that left its fold out."""
        full = self.fit(hours, start)
        temperatures = []
        for fold in (0, 1):
            left_out = self.is_recent & (self._fold == fold)
            fitted = self._likelihood.fit(self._weights_within(hours) * ~left_out, full.temperature)
            temperatures.append(fitted.temperature)
        fold_losses = [self._held_out_likelihood.losses(temperature) for temperature in temperatures]
        losses = np.where(self._fold[self.is_recent] == 0, fold_losses[0], fold_losses[1])
        weights = self._weights[self.is_recent]
        candidate = Candidate(
            hours=hours,
            labels=int((self.age <= hours).sum()),
            temperature=full.temperature,
            converged=full.converged,
            held_out_nll=float(weights @ losses / weights.sum()),
        )
        return _Trial(candidate, temperatures)

    def held_out_probabilities(self, fold_temperatures: list[float]) -> Array:
        """The recent requests' probabilities, each at its own fold's temperature."""
        temperatures = np.array(fold_temperatures)[self._fold[self.is_recent]]
        return softmax(self.held_out.logits / temperatures[:, None])

    def rounding_spread(self, chosen: Candidate) -> float:
        """By what fraction the temperature moves if rounded values are taken at the other end of their interval."""
        if self._window.extreme_logits is None:
            return 0.0
        likelihood = _likelihood(self._window.extreme_logits, self._window.sample)
        other = likelihood.fit(self._weights_within(chosen.hours), chosen.temperature)
        return abs(other.temperature / chosen.temperature - 1)

    def _weights_within(self, hours: int) -> Array:
        return self._weights * (self.age <= hours)


def _likelihood(logits: Array, sample: Sample) -> Likelihood:
    """Labels outside the class list stand in as class 0, so they must be given no weight."""
    return Likelihood(logits, np.maximum(sample.labels, 0))
