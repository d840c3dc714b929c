"""Rules that compare labelled traffic with the reference."""

from collections.abc import Callable, Iterator
from functools import wraps

import numpy as np

from calmon.alerts.context import LOOKBACK_HOURS, Context, ladder
from calmon.alerts.rules.rule import Finding, Rule, Verdict, verdict
from calmon.calibration.cells import by_bin
from calmon.calibration.estimates import Z95, Estimate
from calmon.calibration.evidence import Gaps, sigmas_for
from calmon.calibration.metrics import BINS
from calmon.calibration.scores import ratio
from calmon.data.catalog import Reference
from calmon.data.cube import OVERALL, STEP, TRUTH, Cube
from calmon.reports.figures import risk_curve
from calmon.schemas.config import CLASS_FIELD


def against_reference(
    check: Callable[[Context, Rule, Reference], Finding],
) -> Callable[[Context, Rule], Iterator[Finding]]:
    """For a rule on the whole model that has nothing to say without a baseline."""

    @wraps(check)
    def run(context: Context, rule: Rule) -> Iterator[Finding]:
        yield check(context, rule, context.reference) if context.reference else Finding(Verdict.UNKNOWN)

    return run


def _around(value: float, sd: float) -> tuple[float, float]:
    return value - Z95 * sd, value + Z95 * sd


def _sufficient(context: Context, rule: Rule, field: str = OVERALL) -> tuple[Cube, Estimate, int]:
    """The rule's window, doubled while it has few labels, and its hours."""
    labels, hours = context.labels_before(context.labelled_end, context.served), rule.window_hours
    while labels[-hours:].sum() < 5 * rule.min_labels and 2 * hours <= LOOKBACK_HOURS:
        hours *= 2
    cube = context.periods([hours], [field])
    return cube, Estimate(cube.overall[0]), context.seen(hours)


@against_reference
def overconfidence(context: Context, rule: Rule, reference: Reference) -> Finding:
    _, now, hours = _sufficient(context, rule)
    good = reference.overall
    if not (now.known and good.known) or now.labels < rule.min_labels:
        return Finding(Verdict.UNKNOWN, labels=now.labels)
    rise, gain = float(now.confidence - good.confidence), float(now.accuracy - good.accuracy)
    needed = min(rule.limit * float(good.confidence), float(1 - good.confidence) / 2)
    rise_sd = float(np.hypot(now.confidence_sd / now.requests**0.5, good.confidence_sd / reference.size**0.5))
    widened = now.gaps - good.gaps
    breach = rise > max(needed, rule.sigmas * rise_sd) and gain < rise / 2 and widened.net > rule.sigmas * widened.sd
    clear = rise < 0.75 * needed or widened.net + 2 * widened.sd < rise / 2
    summary = (
        f"Mean confidence went from {good.confidence:.3f} to {now.confidence:.3f} over the last {hours} hours, "
        f"while accuracy went from {good.accuracy:.3f} to {now.accuracy:.3f}."
    )
    interval = _around(float(now.confidence), float(now.confidence_sd / now.requests**0.5))
    return Finding(verdict(breach, clear), summary, now.confidence, interval, now.labels, good.confidence + needed)


@against_reference
def calibration_shift(context: Context, rule: Rule, reference: Reference) -> Finding:
    """A CUSUM in its likelihood-ratio form: the strongest evidence of a change, whenever it began."""
    spans = ladder(rule.window_hours)
    now = Estimate(context.trailing(spans).overall)
    if now.labels[-1] < rule.min_labels:
        return Finding(Verdict.UNKNOWN, labels=now.labels[-1])
    change = now.gaps - reference.overall.gaps_under(now)
    evidence = np.where(now.labels >= rule.min_labels, change.certainty, 0)
    best = int(evidence.argmax())
    size, sd = float(change.debiased[best]), float(change.sd[best])
    breach = ((evidence > rule.sigmas) & (change.debiased > rule.limit)).any()
    clear = ((evidence < rule.sigmas - 2) | (change.debiased < rule.limit * 0.75)).all()
    summary = (
        f"In the last {context.seen(spans[best])} hours, the gap between confidence and accuracy moved by {size:.3f} "
        f"from the reference ({evidence[best]:.1f} standard deviations)."
    )
    return Finding(verdict(breach, clear), summary, size, _around(size, sd), now.labels[best])


@against_reference
def reliability_gap(context: Context, rule: Rule, reference: Reference) -> Finding:
    _, now, hours = _sufficient(context, rule)
    labels = by_bin(now.cells.labels)
    if not (labels >= rule.min_labels).any():
        return Finding(Verdict.UNKNOWN, labels=now.labels)
    good = reference.overall.gaps_under(now)
    gap, sd = ratio(now.gaps.gap, now.bin_share, 0), ratio(np.sqrt(now.gaps.variance), now.bin_share, 0)
    worse = ratio(
        np.abs(now.gaps.gap) - np.maximum(good.gap * np.sign(gap), 0), np.sqrt(now.gaps.variance + good.variance), 0
    )
    over = (labels >= rule.min_labels) & (np.abs(gap) > rule.limit)
    worst = int(
        np.where(over, worse, -np.inf).argmax() if over.any() else (np.abs(gap) * (labels >= rule.min_labels)).argmax()
    )
    high = context.alert("ece_high")
    breach = (
        over[worst]
        and worse[worst] > sigmas_for(rule.sigmas, BINS)
        and not (high and high.state in ("pending", "firing"))
    )
    clear = not ((np.abs(gap) > 0.8 * rule.limit) & (worse > 1.5)).any()
    summary = (
        f"In the bin {worst / BINS:.1f}-{(worst + 1) / BINS:.1f}, "
        f"confidence and accuracy differ by {abs(gap[worst]):.3f} over {hours} hours."
    )
    details = {}
    if breach or context.firing(rule.name):
        cube = _sufficient(context, rule, CLASS_FIELD)[0]
        names = cube.values(CLASS_FIELD)
        cells = cube.field(CLASS_FIELD, names)[0]
        blame = by_bin((cells.label_confidence - cells.correct) * now.cells.weights)[:, worst] * np.sign(gap[worst])
        noise = np.sqrt(by_bin(cells.labels * now.cells.weights**2)[:, worst]) / 2
        ranked = np.argsort(2 * noise - blame)[:5]
        details = {"behind_it": [names[i] for i in ranked if i == ranked[0] or blame[i] > 2.5 * noise[i]]}
        summary += f" The classes behind it: {', '.join(details['behind_it'])}."
    size = float(abs(gap[worst]))
    return Finding(verdict(breach, clear), summary, size, _around(size, sd[worst]), labels[worst], details=details)


@against_reference
def coverage_at_risk_drop(context: Context, rule: Rule, reference: Reference) -> Finding:
    cube, estimate, hours = _sufficient(context, rule, STEP)
    target = context.snapshot.config.target_risk
    now, good = risk_curve(cube), risk_curve(reference.cube)
    step, best = good.best_step(target), now.best_step(target)
    if step is None or not estimate.known or estimate.labels < rule.min_labels:
        return Finding(Verdict.UNKNOWN, labels=estimate.labels)
    coverage, floor = 0.0 if best is None else float(now.coverage[best]), float(good.coverage[step]) - rule.limit
    # The test is on risk at equal coverage, where the noise is known; coverage at equal risk jumps about.
    same = int(np.abs(now.coverage - good.coverage[step]).argmin())
    risk = max(float(np.nan_to_num(now.risk[same])), target)
    sd = (risk * (1 - risk) / max(now.labels[same], 1) + target * (1 - target) / max(good.labels[step], 1)) ** 0.5
    evidence = (risk - target) / sd
    reachable = now.coverage[np.nan_to_num(now.risk, nan=1) <= target + Z95 * sd].max(initial=0)
    assured = now.coverage[np.nan_to_num(now.risk, nan=1) <= target - Z95 * sd].max(initial=0)
    summary = (
        f"At {target:.0%} risk, {coverage:.1%} of the last {hours} hours could be auto-routed, "
        f"against {good.coverage[step]:.1%} in the reference."
    )
    clear = coverage > floor + rule.limit / 4 or (evidence < 1 and sd < target / 2)
    return Finding(
        verdict(coverage <= floor and evidence > rule.sigmas, clear),
        summary,
        coverage,
        (assured, reachable),
        estimate.labels,
        floor,
    )


def _rate_gaps(cube: Cube, classes: tuple[str, ...]) -> Gaps:
    """Half of each class's true rate less its mean probability, so that the total is a total variation."""
    truth, overall = cube.field(TRUTH, classes)[0], cube.overall[0]
    weights = ratio(overall.weights, 2 * overall.requests @ (overall.labels > 0), 0)
    return Gaps((truth.labels - truth.label_confidence) @ weights, np.maximum(truth.brier @ weights**2, 0))


@against_reference
def base_rate_shift(context: Context, rule: Rule, reference: Reference) -> Finding:
    assert context.model
    cube, estimate, hours = _sufficient(context, rule, TRUTH)
    if not estimate.known or estimate.labels < rule.min_labels:
        return Finding(Verdict.UNKNOWN, labels=estimate.labels)
    classes = context.model.classes
    now, good = _rate_gaps(cube, classes), _rate_gaps(reference.cube, classes)
    # The two gaps of a binary model are one and the same, so their noise adds up in full.
    spread = 2**0.5 if len(classes) == 2 else 1
    excess, most = float(now.debiased - good.debiased), int(now.gap.argmax())
    breach = excess > rule.limit and now.excess_over(good) > rule.sigmas * spread
    summary = (
        f"Over {hours} hours, true-class rates are {now.debiased:.3f} from what the probabilities imply, against "
        f"{good.debiased:.3f} in the reference. {classes[most]} is the most underestimated, "
        f"by {200 * now.gap[most]:.1f} points."
    )
    return Finding(
        verdict(breach, excess < 0.6 * rule.limit),
        summary,
        excess,
        _around(excess, float(np.hypot(now.sd, good.sd))),
        estimate.labels,
    )
