"""Calibrators that a refit has made but not yet registered, and the alternatives that it proposes to a person."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from calmon.calibration.assess import Assessment
from calmon.calibration.fitting import cross_predict, fit
from calmon.calibration.sample import Sample
from calmon.data.catalog import ModelVersion, Reference
from calmon.errors import CalmonError
from calmon.jobs.gain import overall_gain
from calmon.monitor.aggregate import Aggregator
from calmon.monitor.reference import reference_of
from calmon.schemas.artifact import Artifact, Calibrator, Policy
from calmon.schemas.runs import Quality
from calmon.schemas.times import DAY, iso

# A person has a week to consider a proposal before another like it is made.
_PROPOSAL_DAYS = 7
# Temperatures within this fraction of each other give nearly the same confidences, so they are one proposal.
_ALIKE_TEMPERATURES = 0.05
# A proposal is fitted on at most about this many logits, so that the job stays quick with many classes.
_PROPOSAL_VALUES = 500_000
# Less evidence than a promotion needs, since a person still decides.
_PROPOSAL_SIGMAS = 2


class Draft(NamedTuple):
    """A calibrator that has no version yet."""

    artifact: Artifact
    reference: Reference


def draft(
    like: Artifact,
    method: str,
    parameters: Calibrator,
    sample: Sample,
    aggregator: Aggregator,
    evidence: dict[str, Any],
) -> Draft:
    """A new calibrator with the classes and policy of `like`. Its reference is `sample`, scored under it."""
    artifact = msgspec.structs.replace(
        like, calibrator_version="", method=method, parameters=parameters, evidence=evidence
    )
    return Draft(artifact, reference_of(sample, artifact, aggregator.settings))


def quality(assessed: Assessment, policy: Policy) -> Quality:
    """The NLL, ECE and coverage by which runs and proposals compare calibrators."""
    return Quality(assessed.nll, float(assessed.overall.gaps.total), assessed.coverage(policy))


def proposed_lately(model: ModelVersion, method: str, now: float, temperature: float | None = None) -> str | None:
    """The version of a calibrator that would make a new one of this kind a repeat."""
    for version, artifact in model.artifacts.items():
        alike = temperature is None or abs((artifact.temperature or 0) / temperature - 1) < _ALIKE_TEMPERATURES
        if alike and artifact.method == method and artifact.created_at > iso(now - _PROPOSAL_DAYS * DAY):
            return version
    return None


def proposal(
    method: str, before: Assessment, rival: Assessment, model: ModelVersion, aggregator: Aggregator
) -> Draft | None:
    """A calibrator for a person to consider, if it can be fitted and beats `rival` out of sample."""
    stride = max(before.sample.logits.size // _PROPOSAL_VALUES, 1)
    rows = np.arange(0, len(before.sample), stride)
    sample = before.sample.take(rows)
    try:
        parameters = fit(method, sample)
        after = Assessment(sample, cross_predict(method, sample, folds=2))
    except CalmonError:
        return None
    if overall_gain(Assessment(sample, rival.probabilities[rows]), after).sigmas < _PROPOSAL_SIGMAS:
        return None
    evidence = {
        "labels": len(sample),
        "before": quality(before, model.active.policy),
        "after": quality(after, model.active.policy),
        "flipped": int((after.two.top != before.two.top[rows]).sum()),
    }
    return draft(model.active, method, parameters, sample, aggregator, msgspec.to_builtins(evidence))
