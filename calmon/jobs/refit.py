"""Finding a calibrator for recent traffic, and trying it on requests that came after those it was fitted on.

A flat fit over the whole window barely moves after two days of drift. So the hour of the change is found, the time
since is cut into quarters, and fits over several spans each predict the next quarter. The best of them is chosen.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calmon.calibration.assess import Assessment
from calmon.calibration.fitting import predict
from calmon.calibration.scores import Array, ratio
from calmon.jobs.fitters import Fit, Fitter, fitter_for, rounding_spread
from calmon.monitor.labelled import Labelled
from calmon.schemas.artifact import Artifact
from calmon.schemas.runs import Candidate

QUARTERS = 4
"""As many as the blocks of `ece_high`, so that one bad day is never all of them."""

# A longer span is steadier, so it wins unless its held-out NLL is worse by more than this share.
_AS_GOOD = 0.0005
# Near an NLL of 0 a factor allows nothing, so rounding error has an allowance of its own.
_ROUNDING = 1e-9
# The change is looked for with fits to these multiples of the shortest span, which alone may have too few labels.
_PROBES = (1, 2, 4)
# However noisy the comparison, steadiness is worth no more than this share of the best candidate's gain.
_GAIN_GIVEN_UP = 1 / 3


class Spans(NamedTuple):
    """The hours that a refit works with. All of them end at the hour `end`."""

    end: int
    window: int
    shortest: int
    """The least that is tested: the time that a change must last, or more where labels are few."""
    longest: int
    """The most that is tested. It does not reach back to before a change that was already swapped for."""


@dataclass(frozen=True)
class RefitResult:
    """The chosen calibrator, with the evidence that the gate rules on."""

    method: str
    fit: Fit
    candidates: list[Candidate]
    chosen: Candidate
    before: Assessment
    """The labels of the tested hours, under the active calibrator."""
    after: Assessment
    """The same under the chosen candidate, each from a fit that did not see it."""
    tested_hours: int
    ages: Array
    """The age of each tested label's request, in hours. The last hour has the age 1."""
    quarters: Array
    """Each tested label's quarter of those hours, the newest being 0. All but the oldest were predicted forward."""
    change_age: int
    """The number of last hours over which a new calibrator gains most."""
    change_gain: float
    """That gain, on the labels that it was fitted on, as a share of the tested hours' NLL."""
    spread: float
    """By what fraction the temperature depends on values that rounding hid."""


class _Trial(NamedTuple):
    """One length of span, tried out."""

    candidate: Candidate
    fit: Fit
    quarter_fits: list[Fit]
    """For each quarter but the oldest, the fit on the hours before it."""
    losses: Array
    """Each label's NLL under its quarter's fit, times its share of their weight; 0 outside those quarters."""


def refit(window: Labelled, incumbent: Artifact, method: str, spans: Spans, inflation: float) -> RefitResult:
    """Fit `method` on several spans, and choose by how well each would have predicted what came next.

    `inflation` is how many times their sampling variance the model's days usually differ by.
    """
    search = _Search(window, incumbent, method, spans)
    wanted = (spans.window, spans.window // 2, search.tested_hours, 2 * spans.shortest, spans.shortest)
    oldest = max(int(search.age.max()), spans.shortest)
    lengths = {min(hours, oldest) for hours in wanted if hours >= spans.shortest}
    trials = [search.trial(hours) for hours in sorted(lengths, reverse=True)]
    best = search.best_of(trials, inflation)

    is_tested = search.quarter < QUARTERS
    tested = window.sample.take(is_tested)
    quarters = search.quarter[is_tested]
    # Nothing of the change came before its oldest quarter, so that one is predicted from the others.
    backward = search.fitter.fit(search.quarter < QUARTERS - 1, best.fit)
    probabilities = np.empty(tested.logits.shape)
    for quarter, fit in enumerate([*best.quarter_fits, backward]):
        rows = quarters == quarter
        probabilities[rows] = predict(fit.parameters, tested.take(rows))
    before = Assessment(tested, predict(incumbent.parameters, tested))
    return RefitResult(
        method=method,
        fit=best.fit,
        candidates=[trial.candidate for trial in trials],
        chosen=best.candidate,
        before=before,
        after=Assessment(tested, probabilities),
        tested_hours=search.tested_hours,
        ages=search.age[is_tested],
        quarters=quarters,
        change_age=search.change_age,
        change_gain=float(ratio(search.saved, tested.weights @ before.losses, 0)),
        spread=rounding_spread(window, search.age <= best.candidate.hours, best.fit),
    )


class _Search:
    """The window's labels, with the hour of the change and the quarters since."""

    def __init__(self, window: Labelled, incumbent: Artifact, method: str, spans: Spans) -> None:
        self.age = spans.end - window.hours
        """In hours. The last hour has the age 1."""
        self.fitter: Fitter = fitter_for(method, window.sample)
        self._weights = window.sample.weights * (window.sample.labels >= 0)
        self._incumbent = Fit(incumbent.parameters, converged=True)
        self._fits: dict[tuple[int, int], Fit] = {}
        self._old_losses = self.fitter.losses(self._incumbent, np.ones(len(self.age), bool))
        savings = self._savings(spans)
        self.change_age = max(int(savings.argmax()), 1)
        self.saved = float(savings.max())
        self.tested_hours = min(max(self.change_age, spans.shortest), max(int(self.age.max()), QUARTERS))
        self.quarter = (self.age - 1) * QUARTERS // self.tested_hours

    def _fit(self, newest: int, oldest: int) -> Fit:
        """The fit on the ages from `newest` to `oldest`. Its search starts where the last one ended."""
        if (newest, oldest) not in self._fits:
            near = next((fit for fit in reversed(self._fits.values()) if fit.converged), self._incumbent)
            self._fits[newest, oldest] = self.fitter.fit((self.age >= newest) & (self.age <= oldest), near)
        return self._fits[newest, oldest]

    def _savings(self, spans: Spans) -> Array:
        """For each number of last hours, the most NLL that a fit to one of the `_PROBES` saves over them."""
        everything = np.ones(len(self.age), bool)
        gains = []
        for hours in {min(spans.shortest * factor, spans.window) for factor in _PROBES}:
            gain = self._weights * (self._old_losses - self.fitter.losses(self._fit(1, hours), everything))
            gains.append(np.bincount(self.age, gain)[: spans.longest + 1].cumsum())
        return np.max(gains, axis=0)

    def trial(self, hours: int) -> _Trial:
        """Fit on the last `hours`, and let fits of that length predict each quarter from the hours before it."""
        full = self._fit(1, hours)
        fits = []
        losses = np.zeros(len(self.age))
        for quarter in range(QUARTERS - 1):
            newest = -(-(quarter + 1) * self.tested_hours // QUARTERS) + 1
            # A span that lies within the change stays within it.
            oldest = min(newest + hours - 1, max(hours, self.tested_hours))
            fits.append(self._fit(newest, oldest))
            rows = self.quarter == quarter
            losses[rows] = self._weights[rows] * self.fitter.losses(fits[-1], rows)
        losses /= max(self._weights[self.quarter < QUARTERS - 1].sum(), _ROUNDING)
        candidate = Candidate(
            hours=hours,
            labels=int((self.age <= hours).sum()),
            temperature=full.temperature,
            converged=full.converged,
            held_out_nll=float(losses.sum()),
        )
        return _Trial(candidate, full, fits, losses)

    def best_of(self, trials: list[_Trial], inflation: float) -> _Trial:
        """The longest of the trials, which come longest first, that predicted about as well as any.

        Within the change, that is to within the noise of their difference. One that reaches back further is excused
        only by the model's usual variation. One that diverged wins only if all did.
        """
        trials = [trial for trial in trials if trial.fit.converged] or trials
        best = min(trials, key=lambda trial: trial.candidate.held_out_nll)

        forward = self.quarter < QUARTERS - 1
        old_nll = ratio(self._weights[forward] @ self._old_losses[forward], self._weights[forward].sum(), 0)
        best_gain = max(float(old_nll) - best.candidate.held_out_nll, 0)

        def is_as_good(trial: _Trial) -> bool:
            allowance = best.candidate.held_out_nll * _AS_GOOD + _ROUNDING
            differences = trial.losses - best.losses
            is_within = trial.candidate.hours <= self.tested_hours
            noise = ((inflation if is_within else inflation - 1) * differences @ differences) ** 0.5
            allowance += min(noise, _GAIN_GIVEN_UP * best_gain)
            return bool(differences.sum() <= allowance)

        return next(filter(is_as_good, trials))
