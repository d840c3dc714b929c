"""Whether a refitted temperature may be promoted, and whether the model needs more than a temperature."""

from typing import NamedTuple

import numpy as np

from calmon.calibration.assess import Assessment
from calmon.calibration.diagnosis import Diagnosis, diagnose, segment_diagnosis
from calmon.calibration.evidence import sigmas_for
from calmon.calibration.sample import NO_VALUE, Categories
from calmon.calibration.scores import Array, ratio
from calmon.jobs.refit import RefitResult
from calmon.schemas.config import RefitSettings

MAX_SPREAD = 0.08
_SIGMAS = 3.0


class Ruling(NamedTuple):
    reason: str
    promote: bool = False
    escalate: bool = False
    diagnosis: Diagnosis | None = None
    retry_hour: int | None = None


class Gain(NamedTuple):
    """The weighted mean drop in NLL by group, and its standard error."""

    mean: Array
    error: Array

    @property
    def sigmas(self) -> Array:
        return ratio(self.mean, self.error, 0)


def _gain_sums(before: Assessment, after: Assessment, groups: Array | None, size: int = 1) -> Array:
    weights, gains = before.sample.weights * (before.sample.labels >= 0), before.losses - after.losses
    groups = np.zeros(len(gains), np.intp) if groups is None else groups
    parts = (weights, weights * gains, weights**2, weights**2 * gains, (weights * gains) ** 2)
    return np.array([np.bincount(groups, part, size) for part in parts])


def _gain(sums: Array) -> Gain:
    mean = ratio(sums[1], sums[0], 0)
    return Gain(mean, ratio(np.sqrt(np.maximum(sums[4] - 2 * mean * sums[3] + mean**2 * sums[2], 0)), sums[0], 0))


def overall_gain(before: Assessment, after: Assessment) -> Gain:
    return _gain(_gain_sums(before, after, None)[:, 0])


def rule_on(
    result: RefitResult, settings: RefitSettings, end: int, recent_hours: int, ece_high: bool, ece_limit: float
) -> Ruling:
    """`ece_high` says whether that rule fires for the whole model."""
    before, after = result.before, result.after
    if not result.fit.converged:
        reason = (
            f"The fit did not converge: T ran to {result.fit.temperature:.3g} on {len(after.sample):,} recent labels."
        )
        return Ruling(reason, escalate=ece_high)
    if result.spread > MAX_SPREAD:
        return Ruling(
            "Declined for saturation: so many logged values are rounded to 0 or 1 that T is uncertain by "
            f"{result.spread:.0%}. "
            "Log logits, or more decimals."
        )
    gain = overall_gain(before, after)
    eces = float(before.overall.gaps.total), float(after.overall.gaps.total)
    figures = (
        f"NLL {before.nll:.4f} to {after.nll:.4f} and ECE {eces[0]:.3f} to {eces[1]:.3f} on {len(after.sample):,} "
        "held-out labels"
    )
    by_nll = gain.mean >= settings.min_nll_gain * before.nll and gain.sigmas > _SIGMAS
    # The alert may only be waiting for labels enough to resolve, so the held-out ones must bear it out.
    by_ece = ece_high and before.overall.gaps.at_least(2) > ece_limit and eces[0] - eces[1] >= settings.min_ece_gain
    # When the surest answers are the wrong ones, the best NLL can come at the price of a worse ECE.
    helps = (by_nll or (by_ece and gain.mean >= 0)) and eces[1] < eces[0] + settings.min_ece_gain
    if helps and end - result.changed_at < settings.hold_hours:
        reason = (
            f"The change is {end - result.changed_at} hours old; "
            f"a swap waits until it has lasted {settings.hold_hours}."
        )
        return Ruling(reason, retry_hour=result.changed_at + settings.hold_hours)
    if helps and (fault := _segment_fault(before, after)):
        return Ruling(f"A new temperature would harm healthy traffic: {fault.explanation}.", diagnosis=fault)
    promote = bool(helps and _throughout(result, settings, end, recent_hours, ece_high))
    fitted = f"T = {result.fit.temperature:.3g}"
    if promote:
        reason = f"{fitted}, from the last {result.chosen_hours} hours, takes {figures}."
    elif helps:
        reason = f"{fitted} helps in only part of the last {recent_hours} hours: {figures}."
    else:
        reason = f"No temperature is materially better: {figures}."
    left = after.overall.gaps
    # While a helpful temperature is in play, only ECE that is surely left over is worth a page.
    if (
        not ece_high
        or left.debiased - (2 if helps else 1) * left.sd <= ece_limit
        or (helps and not promote and _young(result, end, recent_hours, ece_limit))
    ):
        return Ruling(reason, promote)
    diagnosis = diagnose(after, ece_limit)
    reason = f"{reason} That leaves ECE over {ece_limit:g}: {diagnosis.explanation}."
    return Ruling(reason, promote, escalate=diagnosis.cause != "segment", diagnosis=diagnosis)


def _blocks(result: RefitResult, end: int, recent_hours: int) -> Categories:
    return Categories((end - 1 - result.hours) * 4 // recent_hours, "0123")


def _young(result: RefitResult, end: int, recent_hours: int, ece_limit: float) -> bool:
    """Whether part of the window is fine under the new temperature, as when the change is still under way."""
    return bool((result.after.by(_blocks(result, end, recent_hours)).gaps.debiased <= ece_limit).any())


def _throughout(result: RefitResult, settings: RefitSettings, end: int, recent_hours: int, ece_high: bool) -> bool:
    """Each quarter of the recent window must gain by itself, so that one bad day promotes nothing."""
    before, after, blocks = result.before, result.after, _blocks(result, end, recent_hours)
    sums = _gain_sums(before, after, blocks.codes, 4)
    gain = _gain(sums).mean
    nll = ratio(np.bincount(blocks.codes, before.sample.weights * before.losses, 4), sums[0], np.inf)
    by_ece = (before.by(blocks).gaps.total - after.by(blocks).gaps.total >= settings.min_ece_gain) & (gain >= 0)
    enough = np.bincount(blocks.codes, minlength=4) >= settings.min_labels / 10
    return bool((enough & ((gain >= settings.min_nll_gain * nll) | (by_ece & ece_high))).all())


def _segment_fault(before: Assessment, after: Assessment) -> Diagnosis | None:
    """A gain that one segment has and the rest lacks, or that a large part of traffic clearly pays for."""
    for field, column in before.sample.segments.items():
        sums = _gain_sums(before, after, column.codes, len(column.names))
        inside, outside = _gain(sums), _gain(sums.sum(1, keepdims=True) - sums)
        bar, share = sigmas_for(_SIGMAS, len(column.names)), sums[0] / sums[0].sum()
        apart = ratio(inside.mean - outside.mean, np.hypot(inside.error, outside.error), 0) > bar
        faulty = apart & (outside.mean <= 0) & (share < 0.9)
        if share[inside.sigmas < -bar].sum() >= 0.3:
            faulty |= apart & (inside.mean > 0)
        if names := [column.names[i] for i in np.flatnonzero(faulty).tolist() if column.names[i] != NO_VALUE]:
            return segment_diagnosis(field, names)
    return None
