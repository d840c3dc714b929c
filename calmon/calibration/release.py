"""The release gate: a calibration report on held-out data, checked against limits."""

from typing import Any, NamedTuple

import numpy as np

from calmon.calibration.assess import Assessment
from calmon.calibration.diagnosis import diagnose, weak_groups
from calmon.calibration.fitting import predict
from calmon.calibration.metrics import BINS, ece_kind
from calmon.calibration.sample import NO_VALUE, Categories, Sample
from calmon.calibration.scores import ratio
from calmon.calibration.temperature import fit_temperature
from calmon.schemas.artifact import Calibrator, Temperature
from calmon.schemas.config import CLASS_FIELD

WEAK_ECE, WEAK_GAP = 0.05, 0.10


class Limits(NamedTuple):
    max_ece: float | None = WEAK_ECE
    max_nll: float | None = None
    max_brier: float | None = None
    min_accuracy: float | None = None


class Report(NamedTuple):
    summary: dict[str, Any]
    groups: list[dict[str, Any]]
    """One row for each predicted class and each segment value."""
    weak_bins: list[dict[str, Any]]
    sweep: list[dict[str, Any]]
    failures: list[str]


def release_report(sample: Sample, calibrator: Calibrator, limits: Limits | None = None) -> Report:
    """Judge `calibrator` on `sample`. The gate passes when `failures` is empty."""
    assessed, known = Assessment(sample, predict(calibrator, sample)), sample.known()
    best = fit_temperature(known.logits, known.labels, known.weights)
    at_best = Assessment(sample, predict(Temperature(best.temperature), sample))
    diagnosis = diagnose(at_best if best.converged else assessed, WEAK_ECE)
    summary = _figures(assessed) | {
        "labels": len(sample),
        "labels_outside_classes": len(sample) - len(known),
        "ece_kind": ece_kind(assessed.binary),
        "ece_interval": assessed.overall.ece_interval().tolist(),
        "mce": float(assessed.overall.mce),
        "auc": assessed.auc(),
        "confidence_when_right": assessed.mean(assessed.two.confidence, assessed.correct),
        "confidence_when_wrong": assessed.mean(assessed.two.confidence, ~assessed.correct),
        "best_temperature": best.temperature if best.converged else None,
        "cause": diagnosis.cause,
        "diagnosis": diagnosis.explanation,
        "suggested_method": diagnosis.method,
    }
    temperatures = (best.temperature if best.converged else 1.0) * 2.0 ** np.linspace(-1, 1, 9)
    sweep = [
        {"temperature": t} | _figures(Assessment(sample, predict(Temperature(t), sample)))
        for t in temperatures.tolist()
    ]
    return Report(summary, _groups(assessed), _weak_bins(assessed), sweep, _failures(summary, limits or Limits()))


def _figures(assessed: Assessment) -> dict[str, Any]:
    return {
        "accuracy": assessed.mean(assessed.correct),
        "confidence": assessed.mean(assessed.two.confidence),
        "ece": float(assessed.overall.ece),
        "nll": assessed.nll,
        "brier": assessed.brier,
    }


def _groups(assessed: Assessment) -> list[dict[str, Any]]:
    sample, rows = assessed.sample, []
    for field, groups in {CLASS_FIELD: Categories(assessed.two.top, sample.classes), **sample.segments}.items():
        estimate, weak = assessed.by(groups), weak_groups(assessed, groups, WEAK_ECE)
        sizes, accuracy, ece = np.bincount(groups.codes, minlength=len(groups.names)), estimate.accuracy, estimate.ece
        rows += [
            {
                "field": field,
                "value": name,
                "labels": int(sizes[i]),
                "accuracy": float(accuracy[i]),
                "confidence": float(estimate.confidence[i]),
                "ece": float(ece[i]),
                "auc": assessed.auc(groups.codes == i) if assessed.binary else np.nan,
                "weak": name in weak,
            }
            for i, name in enumerate(groups.names)
            if list(groups.names) != [NO_VALUE]
        ]
    return rows


def _weak_bins(assessed: Assessment) -> list[dict[str, Any]]:
    overall = assessed.overall
    gaps = ratio(overall.gaps.gap, overall.bin_share, 0)
    weak = (np.abs(gaps) > WEAK_GAP) & (np.abs(overall.gaps.gap) > 2 * np.sqrt(overall.gaps.variance))
    return [{"bin": [i / BINS, (i + 1) / BINS], "gap": float(gaps[i])} for i in np.flatnonzero(weak).tolist()]


def _failures(summary: dict[str, Any], limits: Limits) -> list[str]:
    failures = []
    for name, limit in limits._asdict().items():
        side, metric = name.split("_")
        if limit is not None and not (summary[metric] <= limit if side == "max" else summary[metric] >= limit):
            failures.append(
                f"{metric} is {summary[metric]:.4f}, {'over' if side == 'max' else 'under'} the limit of {limit:g}"
            )
    return failures
