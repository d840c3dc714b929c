"""Rules on the level of ECE."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from calmon.alerts.context import Context, ladder
from calmon.alerts.rules.persistence import Persistence, recovered
from calmon.alerts.rules.rule import Finding, Rule, Verdict, verdict
from calmon.alerts.rules.slices import fields_of, findings, required_sigmas
from calmon.calibration.estimates import Estimate
from calmon.calibration.evidence import Gaps
from calmon.calibration.scores import Array
from calmon.data.cube import Slice
from calmon.schemas.config import CLASS_FIELD


def described(context: Context, estimate: Estimate, hours: int, level: float) -> Finding:
    ece = float(estimate.gaps.total) if estimate.labels else np.nan
    summary = f"ECE is {ece:.3f} over {hours} hours, against a limit of {level:.3g}." if estimate.labels else ""
    if estimate.known and context.model and context.model.binary:
        score, rate = estimate.positive_class()
        summary += f" The mean score is {score:.3f}, and the share of positives {rate:.3f}."
    elif estimate.known:
        summary += f" Mean confidence is {estimate.confidence:.3f} and accuracy {estimate.accuracy:.3f}."
    return Finding(Verdict.HOLD, summary, ece, estimate.ece_interval(), estimate.labels, level)


def _baselines(context: Context, slices: Sequence[Slice], classes: Array) -> Gaps | None:
    """A class is held to its own baseline. A segment is held to the whole model's, unless its own was clearly worse."""
    if not context.reference:
        return None
    own, whole = context.reference.by_slice(tuple(slices)), context.reference.overall.gaps
    keeps = (classes | (own.gaps.excess_over(whole) > 2))[:, None]
    unseen = (classes & (own.labels < 10))[:, None]
    return Gaps(
        np.where(keeps, own.gaps.gap, whole.gap),
        np.where(unseen, 0.01, np.where(keeps, own.gaps.variance, whole.variance)),
    )


def _high(context: Context, rule: Rule, fields: list[str]) -> tuple[Persistence, Array, tuple[Any, ...]]:
    window = Persistence(context, rule, fields)
    slices = window.cube.slices
    classes, sigmas = np.array([field == CLASS_FIELD for field, _ in slices]), required_sigmas(rule, slices)
    baseline = _baselines(context, slices, classes)
    lasting = window.lasting(rule.limit, sigmas, baseline, absolute=~classes)
    clear = window.recovered(rule.limit)
    if baseline is not None:  # a class that was weak from the start has recovered once it is no worse than then
        clear |= classes & window.recovered(baseline.debiased + rule.limit / 2) & ~lasting.any(0)
    return window, lasting, (lasting.any(axis=0), clear, window.known, window.begun(rule.limit, sigmas, baseline))


def ece_high(context: Context, rule: Rule) -> Iterator[Finding]:
    window, lasting, states = _high(context, rule, fields_of(context, rule, with_classes=True))
    found = findings(
        context, rule, window.cube.slices, states, lambda i: described(context, *window.shown(lasting, i), rule.limit)
    )
    return _in_domain(context, found)


def ood_calibration(context: Context, rule: Rule) -> Iterator[Finding]:
    if not (outside := context.snapshot.config.out_of_domain):
        return
    window, lasting, (breach, clear, *rest) = _high(context, rule, list(outside))
    for i, (field, value) in enumerate(window.cube.slices):
        if outside.get(field) == value:
            finding = described(context, *window.shown(lasting, i), rule.limit)
            finding.verdict = verdict(
                breach[i] and not context.firing("ece_high"), clear[i], *(state[i] for state in rest)
            )
            finding.segment = {field: value}
            yield finding


def _in_domain(context: Context, found: Iterator[Finding]) -> Iterator[Finding]:
    """The out-of-domain slice is expected to be worse, and has a rule of its own."""
    outside = context.snapshot.config.out_of_domain.items()
    return (finding for finding in found if not finding.segment.items() & outside)


def ece_drift(context: Context, rule: Rule) -> Iterator[Finding]:
    """The last good value is the reference's, or that of the traffic before the window, which has more labels."""
    window = Persistence(context, rule, [])
    blocks = window.cube.cells.data.shape[1]
    earlier = Estimate(window.cube.overall.combined((np.arange(blocks) < blocks - 6) * 1.0))
    goods = [(earlier.gaps, 1)] if earlier.known and earlier.labels >= 20 * rule.min_labels else []
    goods += [(context.reference.overall.gaps, len(window.hours))] if context.reference else []
    if not goods:
        yield Finding(Verdict.UNKNOWN)
        return
    levels = [float(good.debiased) + rule.limit for good, _ in goods]
    lasting = [
        window.lasting(level, rule.sigmas, good, False)[:most]
        for (good, most), level in zip(goods, levels, strict=True)
    ]
    chosen = int(np.argmax([each.any() for each in lasting]))
    level = levels[chosen]
    if alert := context.firing(rule.name):
        # The drift would in time become the earlier traffic itself, so the level is the one that it fired at.
        same = alert.details.get("calibrator_version") == context.serving
        level = alert.threshold if same and alert.threshold else levels[-1]
    finding = described(context, *window.shown(lasting[chosen], 0), level)
    begun = window.begun(level, rule.sigmas, goods[chosen][0])[0]
    finding.verdict = verdict(lasting[chosen].any(), window.recovered(level)[0], window.known[0], begun)
    finding.details = {"calibrator_version": context.serving}
    yield finding


def calibration_break(context: Context, rule: Rule) -> Iterator[Finding]:
    spans = ladder(rule.window_hours)
    cube = context.trailing(spans, fields_of(context, rule))
    estimate = Estimate(cube.cells)
    enough = estimate.labels >= rule.min_labels
    bound = np.where(enough, estimate.gaps.at_least(required_sigmas(rule, cube.slices)), -1)
    breach = bound.max(0) > rule.limit
    clear = recovered(estimate[len(spans) * 3 // 4 :], rule.limit, 2 * rule.min_labels) & ~breach
    # The whole model is on its way to firing once its estimate is over the limit; segments then wait for it.
    pending = (enough & (estimate.gaps.at_least(0) > rule.limit) & (bound > 0)).any(0)

    def describe(i: int) -> Finding:
        best = int(bound[:, i].argmax()) if breach[i] else len(spans) - 1
        return described(context, estimate[best, i], context.seen(spans[best]), rule.limit)

    return _in_domain(
        context, findings(context, rule, cube.slices, (breach, clear & ~pending, enough[-1], pending), describe)
    )
