"""Shared by the rules that judge segments as well as the whole model."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from calmon.alerts.context import Context
from calmon.alerts.rules.rule import Finding, Rule, Verdict, verdict
from calmon.calibration.evidence import sigmas_for
from calmon.calibration.sample import NO_VALUE
from calmon.calibration.scores import Array
from calmon.data.cube import Slice
from calmon.schemas.config import CLASS_FIELD

ALL_CLASSES = {CLASS_FIELD: "*"}


def fields_of(context: Context, rule: Rule, with_classes: bool = False) -> list[str]:
    if rule.segments is not None:
        return list(rule.segments)
    return [*context.snapshot.config.slicings, *([CLASS_FIELD] if with_classes else [])]


def required_sigmas(rule: Rule, slices: Sequence[Slice]) -> Array:
    """The evidence that each slice needs. Segments share one allowance of false alarms, and classes another."""
    classes = np.array([field == CLASS_FIELD for field, _ in slices])
    sigmas = np.where(
        classes, sigmas_for(rule.sigmas + 0.5, classes.sum()), sigmas_for(rule.sigmas, len(slices) - 1 - classes.sum())
    )
    sigmas[0] = rule.sigmas
    return sigmas


def findings(
    context: Context, rule: Rule, slices: Sequence[Slice], states: tuple[Array, ...], describe: Callable[[int], Finding]
) -> Iterator[Finding]:
    """The whole model, the segments worth a word, and one ticket for all predicted classes.

    `states` are the arguments of `verdict`, each with one entry per slice.
    """
    firing = [
        a
        for a in context.snapshot.alerts.values()
        if a.state == "firing" and a.rule == rule.name and a.model_version == context.name
    ]
    open_slices = {item for alert in firing for item in alert.segment.items()}
    open_slices |= {(CLASS_FIELD, name) for alert in firing for name in alert.details.get("classes", ())}
    classes: dict[str, Finding] = {}
    for i, (field, value) in enumerate(slices):
        if i == 0 or (value != NO_VALUE and (states[0][i] or (field, value) in open_slices)):
            finding = describe(i)
            finding.verdict, finding.segment = verdict(*(state[i] for state in states)), {field: value} if i else {}
            if field != CLASS_FIELD:
                yield finding
            elif finding.verdict is Verdict.BREACH or (
                (field, value) in open_slices and finding.verdict is not Verdict.CLEAR
            ):
                classes[value] = finding
    if classes:
        names = sorted(classes, key=lambda name: -np.nan_to_num(classes[name].value))
        worst = classes[names[0]]
        breach = any(finding.verdict is Verdict.BREACH for finding in classes.values())
        summary = f"In {len(names)} predicted class(es): {', '.join(names[:20])}. Worst is {names[0]}: {worst.summary}"
        yield Finding(
            verdict(breach, False),
            summary,
            worst.value,
            worst.interval,
            worst.labels,
            worst.threshold,
            ALL_CLASSES,
            "ticket",
            {"classes": names},
        )
    elif any(field == CLASS_FIELD for field, _ in open_slices) and any(field == CLASS_FIELD for field, _ in slices):
        yield Finding(Verdict.CLEAR, "No predicted class is affected any more.", segment=ALL_CLASSES)
