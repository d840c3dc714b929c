"""Rules that compare labelled traffic with the reference.

Each clears only some way under its limit, or on far less evidence than it took to fire, so that it does not flap.
"""

from typing import NamedTuple

import numpy as np

from calmon.alerts.context import LOOKBACK_HOURS, Context, ladder
from calmon.alerts.rules.reference import against_reference, interval_around
from calmon.alerts.rules.rule import Finding, Rule, Verdict, verdict
from calmon.calibration.cells import by_bin
from calmon.calibration.estimates import Z95, Estimate
from calmon.calibration.evidence import Gaps, sigmas_for
from calmon.calibration.metrics import BINS
from calmon.calibration.scores import Array, ratio
from calmon.calibration.thresholds import Curve
from calmon.data.catalog import Reference
from calmon.data.cube import OVERALL, STEP, TRUTH, Cube
from calmon.reports.figures import risk_curve
from calmon.schemas.config import CLASS_FIELD

# `min_labels` is the least that is judged at all. A window grows until it has this many times as many.
_AMPLE_LABELS_FACTOR = 5

# A model that is already very sure cannot gain the limit, so losing this share of its doubt counts too.
_DOUBT_LOST = 0.5
# A rise in confidence is earned if accuracy rose by this share of it.
_EARNED_SHARE = 0.5
# It clears under this share of the rise that fires, or once it is earned by this much evidence.
_OVERCONFIDENCE_CLEARS_AT = 0.75
_EARNED_SIGMAS = 2

# A shift clears once each window is under this share of the limit, or this far short of the evidence that fires.
_SHIFT_CLEARS_AT = 0.75
_SHIFT_CLEAR_SIGMAS_SHORT = 2

# A gap clears once no bin is both over this share of the limit and worse than the reference by this much evidence.
_GAP_CLEARS_AT = 0.8
_GAP_CLEAR_SIGMAS = 1.5
# Classes are ranked by a lower bound on their part of a gap, so that a noisy one does not lead. The first is always
# named, and a few more if they are beyond noise.
_BLAME_RANK_SIGMAS = 2
_BLAME_SIGMAS = 2.5
_MOST_BLAMED = 5

# A drop in coverage clears once it has won back this share of the limit. It also clears once risk is within noise of
# the target, if that noise is a small enough share of the target for this to mean something.
_COVERAGE_REGAINED = 0.25
_RISK_CLEAR_SIGMAS = 1
_RISK_CLEAR_NOISE = 0.5

# Base rates clear under this share of the limit. No test of noise goes with it, so it is lower than the others.
_BASE_RATE_CLEARS_AT = 0.6


class _Window(NamedTuple):
    cube: Cube
    overall: Estimate
    hours: int


class _BinGaps(NamedTuple):
    """Confidence less accuracy within each bin, and by how many standard deviations the reference's was better."""

    gap: Array
    sd: Array
    sigmas_worse: Array


def _window(context: Context, rule: Rule, field: str = OVERALL) -> _Window:
    """The rule's window, doubled while it has few labels."""
    labels = context.labels_before(context.labelled_end, context.served)
    hours = rule.window_hours
    while labels[-hours:].sum() < _AMPLE_LABELS_FACTOR * rule.min_labels and 2 * hours <= LOOKBACK_HOURS:
        hours *= 2
    cube = context.periods([hours], [field])
    return _Window(cube, Estimate(cube.overall[0]), context.seen(hours))


@against_reference
def overconfidence(context: Context, rule: Rule, reference: Reference) -> Finding:
    """Mean confidence has risen by the limit, as a share of the reference's, and accuracy has not followed."""
    _, now, hours = _window(context, rule)
    good = reference.overall
    if not (now.known and good.known) or now.labels < rule.min_labels:
        return Finding(Verdict.UNKNOWN, labels=now.labels)
    rise = float(now.confidence - good.confidence)
    needed = min(rule.limit * float(good.confidence), _DOUBT_LOST * float(1 - good.confidence))
    own_sd = float(now.confidence_sd / now.requests**0.5)
    rise_sd = float(np.hypot(own_sd, good.confidence_sd / reference.size**0.5))
    has_risen = rise > max(needed, rule.sigmas * rise_sd)
    is_unearned = float(now.accuracy - good.accuracy) < _EARNED_SHARE * rise
    widened = now.gaps - good.gaps
    breach = has_risen and is_unearned and widened.net > rule.sigmas * widened.sd
    surely_earned = widened.net + _EARNED_SIGMAS * widened.sd < (1 - _EARNED_SHARE) * rise
    clear = rise < _OVERCONFIDENCE_CLEARS_AT * needed or surely_earned
    summary = (
        f"Mean confidence went from {good.confidence:.3f} to {now.confidence:.3f} over the last {hours} hours, "
        f"while accuracy went from {good.accuracy:.3f} to {now.accuracy:.3f}."
    )
    return Finding(
        verdict(breach, clear),
        summary,
        value=now.confidence,
        interval=interval_around(float(now.confidence), own_sd),
        labels=now.labels,
        threshold=good.confidence + needed,
    )


@against_reference
def calibration_shift(context: Context, rule: Rule, reference: Reference) -> Finding:
    """The gap between confidence and accuracy has moved from the reference's.

    The test is a CUSUM in its likelihood-ratio form: the strongest evidence of a change, whenever it began.
    """
    spans = ladder(rule.window_hours)
    now = Estimate(context.trailing(spans).overall)
    if now.labels[-1] < rule.min_labels:
        return Finding(Verdict.UNKNOWN, labels=now.labels[-1])
    change = now.gaps - reference.overall.gaps_under(now)
    evidence = np.where(now.labels >= rule.min_labels, change.certainty, 0)
    breach = ((evidence > rule.sigmas) & (change.debiased > rule.limit)).any()
    doubtful = evidence < rule.sigmas - _SHIFT_CLEAR_SIGMAS_SHORT
    slight = change.debiased < _SHIFT_CLEARS_AT * rule.limit
    best = int(evidence.argmax())
    size = float(change.debiased[best])
    summary = (
        f"In the last {context.seen(spans[best])} hours, the gap between confidence and accuracy moved by {size:.3f} "
        f"from the reference ({evidence[best]:.1f} standard deviations)."
    )
    return Finding(
        verdict(breach, clear=(doubtful | slight).all()),
        summary,
        value=size,
        interval=interval_around(size, float(change.sd[best])),
        labels=now.labels[best],
        cites_reference=True,
    )


@against_reference
def reliability_gap(context: Context, rule: Rule, reference: Reference) -> Finding:
    """One bin's gap is over the limit and worse than the reference's. It starts only while `ece_high` is quiet."""
    _, now, hours = _window(context, rule)
    labels = by_bin(now.cells.labels)
    enough = labels >= rule.min_labels
    if not enough.any():
        return Finding(Verdict.UNKNOWN, labels=now.labels)
    bins = _bin_gaps(now, reference)
    sizes = np.abs(bins.gap)
    over = enough & (sizes > rule.limit)
    if over.any():
        worst = int(np.where(over, bins.sigmas_worse, -np.inf).argmax())
    else:
        worst = int(np.where(enough, sizes, 0).argmax())
    ece_high = context.alert("ece_high")
    ece_high_is_quiet = not ece_high or ece_high.state not in ("pending", "firing")
    breach = over[worst] and bins.sigmas_worse[worst] > sigmas_for(rule.sigmas, BINS) and ece_high_is_quiet
    clear = not ((sizes > _GAP_CLEARS_AT * rule.limit) & (bins.sigmas_worse > _GAP_CLEAR_SIGMAS)).any()
    size = float(sizes[worst])
    summary = (
        f"In the bin {worst / BINS:.1f}-{(worst + 1) / BINS:.1f}, "
        f"confidence and accuracy differ by {size:.3f} over {hours} hours."
    )
    details = {}
    if breach or context.firing(rule.name):
        by_class = _window(context, rule, CLASS_FIELD).cube
        blamed = _classes_behind(by_class, now.cells.weights, worst, np.sign(bins.gap[worst]))
        details["behind_it"] = blamed
        summary += f" The classes behind it: {', '.join(blamed)}."
    return Finding(
        verdict(breach, clear),
        summary,
        value=size,
        interval=interval_around(size, bins.sd[worst]),
        labels=labels[worst],
        details=details,
    )


def _bin_gaps(now: Estimate, reference: Reference) -> _BinGaps:
    good = reference.overall.gaps_under(now)
    gap = ratio(now.gaps.gap, now.bin_share, 0)
    sd = ratio(np.sqrt(now.gaps.variance), now.bin_share, 0)
    # The reference's gap excuses a bin only if it points the same way.
    excused = np.maximum(good.gap * np.sign(gap), 0)
    sigmas_worse = ratio(np.abs(now.gaps.gap) - excused, np.sqrt(now.gaps.variance + good.variance), 0)
    return _BinGaps(gap, sd, sigmas_worse)


def _classes_behind(by_class: Cube, weights: Array, bin_index: int, direction: float) -> list[str]:
    """The predicted classes that add most to one bin's gap, which has the sign `direction`."""
    names = by_class.values(CLASS_FIELD)
    cells = by_class.field(CLASS_FIELD, names)[0]
    blame = by_bin((cells.label_confidence - cells.correct) * weights)[:, bin_index] * direction
    # One answer, right or wrong, has a standard deviation of at most a half.
    noise = np.sqrt(by_bin(cells.labels * weights**2)[:, bin_index]) / 2
    ranked = np.argsort(_BLAME_RANK_SIGMAS * noise - blame)[:_MOST_BLAMED]
    return [names[i] for i in ranked if i == ranked[0] or blame[i] > _BLAME_SIGMAS * noise[i]]


@against_reference
def coverage_at_risk_drop(context: Context, rule: Rule, reference: Reference) -> Finding:
    """The coverage that the best threshold would give at the target risk is under the reference's by the limit."""
    cube, estimate, hours = _window(context, rule, STEP)
    target = context.snapshot.config.target_risk
    now = risk_curve(cube)
    good = risk_curve(reference.cube)
    good_step = good.best_step(target)
    if good_step is None or not estimate.known or estimate.labels < rule.min_labels:
        return Finding(Verdict.UNKNOWN, labels=estimate.labels)
    best_step = now.best_step(target)
    coverage = 0.0 if best_step is None else float(now.coverage[best_step])
    good_coverage = float(good.coverage[good_step])
    floor = good_coverage - rule.limit

    # The test is on risk at equal coverage, where the noise is known; coverage at equal risk jumps about.
    equal_step = int(np.abs(now.coverage - good_coverage).argmin())
    risk = max(float(np.nan_to_num(now.risk[equal_step])), target)
    own_variance = risk * (1 - risk) / max(now.labels[equal_step], 1)
    good_variance = target * (1 - target) / max(good.labels[good_step], 1)
    sd = (own_variance + good_variance) ** 0.5
    evidence = (risk - target) / sd

    breach = coverage <= floor and evidence > rule.sigmas
    regained = coverage > floor + _COVERAGE_REGAINED * rule.limit
    risk_is_on_target = evidence < _RISK_CLEAR_SIGMAS and sd < _RISK_CLEAR_NOISE * target
    summary = (
        f"At {target:.0%} risk, {coverage:.1%} of the last {hours} hours could be auto-routed, "
        f"against {good_coverage:.1%} in the reference."
    )
    return Finding(
        verdict(breach, clear=regained or risk_is_on_target),
        summary,
        value=coverage,
        interval=(_most_coverage(now, target - Z95 * sd), _most_coverage(now, target + Z95 * sd)),
        labels=estimate.labels,
        threshold=floor,
        cites_reference=True,
    )


def _most_coverage(curve: Curve, risk: float) -> float:
    return curve.coverage[np.nan_to_num(curve.risk, nan=1) <= risk].max(initial=0)


@against_reference
def base_rate_shift(context: Context, rule: Rule, reference: Reference) -> Finding:
    """True-class rates are further from what the probabilities imply than in the reference, by the limit."""
    assert context.model
    cube, estimate, hours = _window(context, rule, TRUTH)
    if not estimate.known or estimate.labels < rule.min_labels:
        return Finding(Verdict.UNKNOWN, labels=estimate.labels)
    classes = context.model.classes
    now = _rate_gaps(cube, classes)
    good = _rate_gaps(reference.cube, classes)
    excess = float(now.debiased - good.debiased)
    # The two gaps of a binary model are one and the same, so their noise adds up in full.
    noise_factor = 2**0.5 if context.model.binary else 1
    breach = excess > rule.limit and now.excess_over(good) > rule.sigmas * noise_factor
    most = int(now.gap.argmax())
    points = 2 * 100 * now.gap[most]  # the gaps are halved
    summary = (
        f"Over {hours} hours, true-class rates are {now.debiased:.3f} from what the probabilities imply, against "
        f"{good.debiased:.3f} in the reference. {classes[most]} is the most underestimated, by {points:.1f} points."
    )
    return Finding(
        verdict(breach, clear=excess < _BASE_RATE_CLEARS_AT * rule.limit),
        summary,
        value=excess,
        interval=interval_around(excess, float(np.hypot(now.sd, good.sd))),
        labels=estimate.labels,
        cites_reference=True,
    )


def _rate_gaps(cube: Cube, classes: tuple[str, ...]) -> Gaps:
    """Half of each class's true rate less its mean probability, so that the total is a total variation."""
    truth = cube.field(TRUTH, classes)[0]
    overall = cube.overall[0]
    requests_in_labelled_strata = overall.requests @ (overall.labels > 0)
    weights = ratio(overall.weights, 2 * requests_in_labelled_strata, 0)
    return Gaps((truth.labels - truth.label_confidence) @ weights, np.maximum(truth.brier @ weights**2, 0))
