"""Whether a refitted temperature may be promoted, and whether the model needs more than a temperature."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calmon.calibration.assess import Assessment
from calmon.calibration.diagnosis import Diagnosis, diagnose, segment_diagnosis
from calmon.calibration.evidence import sigmas_for
from calmon.calibration.sample import NO_VALUE, Categories
from calmon.calibration.scores import ratio
from calmon.jobs.gain import GainSums, overall_gain
from calmon.jobs.refit import RefitResult
from calmon.schemas.config import RefitSettings

# If rounding leaves T more uncertain than this, the fit could be as far off as the drift that it should repair.
MAX_SPREAD = 0.08
# The evidence that a gain needs. The job runs at least daily, so noise has many tries at passing.
_SIGMAS = 3.0
# ECE counts as surely over its limit when it is over by this many standard deviations.
_SURE_SIGMAS = 2
# Where no temperature helps, the held-out labels need only bear out what `ece_high` has already shown.
_LIKELY_SIGMAS = 1
# The held-out span is judged in as many parts as the window of `ece_high`.
_QUARTERS = 4
# A quarter is judged on a tenth of the labels that the whole span needs, which allows for quiet nights.
_QUARTER_LABELS_DIVISOR = 10
# A segment with this share of traffic is as good as the whole model, so its fault is not one segment's.
_WHOLE_MODEL_SHARE = 0.9
# Once this share of traffic clearly loses, a gain for the others does not justify one temperature for all.
_HARMED_SHARE = 0.3


class Ruling(NamedTuple):
    """What the gate decided, and why. A temperature can be promoted and the model escalated at once."""

    reason: str
    promote: bool = False
    escalate: bool = False
    diagnosis: Diagnosis | None = None
    retry_hour: int | None = None
    """When the change will be old enough, if it is too young for a swap now."""


def rule_on(
    result: RefitResult, settings: RefitSettings, end: int, recent_hours: int, ece_high: bool, ece_limit: float
) -> Ruling:
    """Decide on a refit whose held-out labels are those of the `recent_hours` before the hour `end`.

    `ece_high` says whether that rule fires for the whole model. Only then can the ruling escalate.
    """
    return _Gate(result, settings, end, recent_hours, ece_high, ece_limit).ruling()


@dataclass(frozen=True)
class _Gate:
    """The tests of one refit."""

    result: RefitResult
    settings: RefitSettings
    end: int
    recent_hours: int
    ece_high: bool
    ece_limit: float

    def ruling(self) -> Ruling:
        if refusal := self._refuse_fit():
            return refusal
        helps = self._helps()
        if helps and (refusal := self._refuse_swap()):
            return refusal
        promote = helps and self._helps_throughout()
        reason = self._reason(helps, promote)
        if not self._needs_more_than_temperature(helps, promote):
            return Ruling(reason, promote)
        diagnosis = diagnose(self.result.after, self.ece_limit)
        reason = f"{reason} That leaves ECE over {self.ece_limit:g}: {diagnosis.explanation}."
        return Ruling(reason, promote, escalate=diagnosis.cause != "segment", diagnosis=diagnosis)

    def _refuse_fit(self) -> Ruling | None:
        """The ruling on a temperature that cannot be trusted at all."""
        result = self.result
        if not result.fit.converged:
            labels = len(result.after.sample)
            reason = f"The fit did not converge: T ran to {result.fit.temperature:.3g} on {labels:,} recent labels."
            return Ruling(reason, escalate=self.ece_high)
        if result.spread > MAX_SPREAD:
            return Ruling(
                "Declined for saturation: so many logged values are rounded to 0 or 1 that T is uncertain by "
                f"{result.spread:.0%}. Log logits, or more decimals."
            )
        return None

    def _helps(self) -> bool:
        """Whether the temperature is materially better over the held-out span as a whole."""
        before = self.result.before
        gain = overall_gain(before, self.result.after)
        ece_before = _ece(before)
        ece_after = _ece(self.result.after)
        by_nll = gain.mean >= self.settings.min_nll_gain * before.nll and gain.sigmas > _SIGMAS
        # The alert may only be waiting for labels enough to resolve, so the held-out ones must bear it out.
        ece_is_high = self.ece_high and before.overall.gaps.at_least(_SURE_SIGMAS) > self.ece_limit
        by_ece = ece_is_high and ece_before - ece_after >= self.settings.min_ece_gain and gain.mean >= 0
        # When the surest answers are the wrong ones, the best NLL can come at the price of a worse ECE.
        ece_is_no_worse = ece_after < ece_before + self.settings.min_ece_gain
        return bool((by_nll or by_ece) and ece_is_no_worse)

    def _refuse_swap(self) -> Ruling | None:
        """The ruling on a temperature that helps, but too early or at others' cost."""
        hold_hours = self.settings.hold_hours
        age = self.end - self.result.changed_at
        if age < hold_hours:
            reason = f"The change is {age} hours old; a swap waits until it has lasted {hold_hours}."
            return Ruling(reason, retry_hour=self.result.changed_at + hold_hours)
        if fault := _segment_fault(self.result.before, self.result.after):
            return Ruling(f"A new temperature would harm healthy traffic: {fault.explanation}.", diagnosis=fault)
        return None

    def _quarters(self) -> Categories:
        """The quarter of the held-out span that each label is in, the newest being 0."""
        hours_back = self.end - 1 - self.result.hours
        return Categories(hours_back * _QUARTERS // self.recent_hours, [str(i) for i in range(_QUARTERS)])

    def _helps_throughout(self) -> bool:
        """Whether each quarter gains by itself, so that one bad day promotes nothing."""
        before = self.result.before
        after = self.result.after
        quarters = self._quarters()
        sums = GainSums.of(before, after, quarters)
        gain = sums.gain().mean
        nll = ratio(np.bincount(quarters.codes, before.sample.weights * before.losses, _QUARTERS), sums.w, np.inf)
        by_nll = gain >= self.settings.min_nll_gain * nll
        ece_gain = before.by(quarters).gaps.total - after.by(quarters).gaps.total
        by_ece = self.ece_high & (ece_gain >= self.settings.min_ece_gain) & (gain >= 0)
        labels = np.bincount(quarters.codes, minlength=_QUARTERS)
        enough = labels >= self.settings.min_labels / _QUARTER_LABELS_DIVISOR
        return bool((enough & (by_nll | by_ece)).all())

    def _reason(self, helps: bool, promote: bool) -> str:
        before = self.result.before
        after = self.result.after
        figures = (
            f"NLL {before.nll:.4f} to {after.nll:.4f} and ECE {_ece(before):.3f} to {_ece(after):.3f} "
            f"on {len(after.sample):,} held-out labels"
        )
        fitted = f"T = {self.result.fit.temperature:.3g}"
        if promote:
            return f"{fitted}, from the last {self.result.chosen_hours} hours, takes {figures}."
        if helps:
            return f"{fitted} helps in only part of the last {self.recent_hours} hours: {figures}."
        return f"No temperature is materially better: {figures}."

    def _needs_more_than_temperature(self, helps: bool, promote: bool) -> bool:
        """Whether `ece_high` would go on firing at the best temperature."""
        if not self.ece_high:
            return False
        left = self.result.after.overall.gaps
        # While a helpful temperature is in play, only ECE that is surely left over is worth a page.
        sigmas = _SURE_SIGMAS if helps else _LIKELY_SIGMAS
        if left.debiased - sigmas * left.sd <= self.ece_limit:
            return False
        if helps and not promote:
            # If some quarter is fine under the new temperature, the change may still be under way.
            is_fine = self.result.after.by(self._quarters()).gaps.debiased <= self.ece_limit
            return not is_fine.any()
        return True


def _ece(assessed: Assessment) -> float:
    return float(assessed.overall.gaps.total)


def _segment_fault(before: Assessment, after: Assessment) -> Diagnosis | None:
    """A gain that one segment has and the rest lacks, or that a large part of traffic clearly pays for."""
    for field, column in before.sample.segments.items():
        sums = GainSums.of(before, after, column)
        inside = sums.gain()
        outside = sums.of_the_rest().gain()
        sigmas = sigmas_for(_SIGMAS, len(column.names))
        share = sums.w / sums.w.sum()
        gains_more = ratio(inside.mean - outside.mean, np.hypot(inside.error, outside.error), 0) > sigmas
        faulty = gains_more & (outside.mean <= 0) & (share < _WHOLE_MODEL_SHARE)
        harmed = inside.sigmas < -sigmas
        if share[harmed].sum() >= _HARMED_SHARE:
            faulty |= gains_more & (inside.mean > 0)
        if names := [column.names[i] for i in np.flatnonzero(faulty).tolist() if column.names[i] != NO_VALUE]:
            return segment_diagnosis(field, names)
    return None
