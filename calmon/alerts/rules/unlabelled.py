"""Rules that need no labels, and so see a change first."""

import numpy as np

from calmon.alerts.context import Context
from calmon.alerts.rules.labelled import against_reference
from calmon.alerts.rules.rule import Finding, Rule, Verdict, verdict
from calmon.calibration.estimates import Z95
from calmon.calibration.evidence import kl_noise
from calmon.calibration.metrics import kl_divergence
from calmon.calibration.scores import ratio
from calmon.data.catalog import Reference
from calmon.data.cube import MARGIN, STEP
from calmon.reports.figures import class_counts, histograms
from calmon.schemas.config import CLASS_FIELD

MIN_REQUESTS = 200
_FIELDS = (CLASS_FIELD, STEP, MARGIN)


def _spans(rule: Rule) -> list[int]:
    return sorted({min(span, rule.window_hours) for span in (1, 3, 8, rule.window_hours)})


@against_reference
def coverage_shift(context: Context, rule: Rule, reference: Reference) -> Finding:
    """A whole day is judged at once, so that night traffic is not a shift. Nor is one that the class mix explains."""
    cube = context.trailing(_spans(rule), _FIELDS, labelled=False, flat=True)
    now, good = cube.overall[-1], reference.overall.cells
    requests = float(now.requests.sum())
    if requests < MIN_REQUESTS or context.hours_served < rule.window_hours - 1:
        return Finding(Verdict.UNKNOWN)
    coverage, usual = float(now.covered.sum()) / requests, float(good.covered.sum() / good.requests.sum())
    names = cube.values(CLASS_FIELD)
    by_class = reference.cube.field(CLASS_FIELD, names)[0]
    class_coverage = (by_class.covered.sum(-1) + 2 * usual) / (by_class.requests.sum(-1) + 2)
    mix = cube.field(CLASS_FIELD, names)[-1].requests.sum(-1) / requests
    shift, unexplained = coverage - usual, coverage - float(mix @ class_coverage)
    own_sd = (max(coverage * (1 - coverage), 0.01) / requests) ** 0.5
    per_request = reference.size / good.requests.sum()
    sd = (
        own_sd**2 + max(usual * (1 - usual), 0.01) * (mix**2 / (per_request * by_class.requests.sum(-1) + 2)).sum()
    ) ** 0.5
    breach = abs(shift) > rule.limit and unexplained * np.sign(shift) > max(0.75 * rule.limit, rule.sigmas * sd)
    summary = (
        f"Coverage is {coverage:.1%} over {rule.window_hours} hours, against {usual:.1%} in the reference, "
        "at the same threshold."
    )
    interval = (abs(shift) - Z95 * own_sd, abs(shift) + Z95 * own_sd)
    clear = abs(shift) < 0.75 * rule.limit - own_sd
    return Finding(
        verdict(breach, clear),
        summary,
        abs(shift),
        interval,
        now.labels.sum(),
        details={"coverage": coverage, "reference": usual},
    )


@against_reference
def distribution_shift(context: Context, rule: Rule, reference: Reference) -> Finding:
    """`confidence_shift`, `margin_shift` and `class_mix_shift`. It takes an hour to fire and a calm day to resolve."""
    assert context.model
    spans, what = _spans(rule), rule.name.removesuffix("_shift")
    cube = context.trailing(spans, _FIELDS, labelled=False, flat=True)
    size, known, names = reference.size, None, []
    if what == "class_mix":
        prior = context.model.state.prior if context.serving == context.model.state.baseline else {}
        counts, expected, known = class_counts(cube, context.model.classes, prior, reference)
        size, names = np.inf if prior else size, list(context.model.classes)
    else:
        counts, expected = histograms(cube)[what], histograms(reference.cube)[what][0]
    totals = counts.sum(-1)
    enough = totals >= MIN_REQUESTS
    if not enough[-1] or not expected.any():
        return Finding(Verdict.UNKNOWN)
    kl = np.nan_to_num(kl_divergence(counts, expected, known=known))
    categories = int(((expected > 0) | (counts[-1] > 0)).sum())

    def noise(sigmas: float) -> np.ndarray:
        return np.array([kl_noise(categories, max(total, 1), size, sigmas) for total in totals])

    excess = np.where(enough, kl - noise(rule.sigmas), -np.inf)
    best = int(excess.argmax())
    clear = (excess < 0.6 * rule.limit).all() and (kl - noise(2))[-1] < 0.6 * rule.limit
    summary = (
        f"Over {context.seen(spans[best])} h, the {what.replace('_', ' ')} histogram is at a KL of {kl[best]:.3f} "
        "from the reference."
    )
    if names:
        now, before = ratio(counts[best], totals[best])[: len(names)], (expected / expected.sum())[: len(names)]
        most = int(np.abs(now - before).argmax())
        summary += f" {names[most]} went from {before[most]:.1%} to {now[most]:.1%} of predictions."
    margin = float(noise(Z95)[best] + Z95 * (2 * max(kl[best], 0) * (1 / totals[best] + 1 / size)) ** 0.5)
    interval = (max(kl[best] - margin, 0), kl[best] + margin)
    return Finding(
        verdict(excess[best] > rule.limit, clear), summary, kl[best], interval, cube.overall[best].labels.sum()
    )
