"""The published figures, from sums. The CLI, the API, the dashboard, /metrics and custom rules all read these."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from calmon.calibration.cells import Cells, of_decision
from calmon.calibration.estimates import Z95, Estimate, labelled_ece
from calmon.calibration.metrics import BINS, kl_divergence
from calmon.calibration.sample import NO_VALUE
from calmon.calibration.scores import Array, ratio
from calmon.calibration.thresholds import GRID, Curve
from calmon.data.catalog import Reference
from calmon.data.cube import MARGIN, STEP, Cube
from calmon.schemas.config import CLASS_FIELD
from calmon.schemas.records import AUTO_ROUTE, CLARIFY, DECISIONS, FALLBACK

INTERVAL = "_interval"
_BIN_OF_STEP = np.eye(BINS)[(GRID * BINS + 1e-9).astype(int)]


def figures(cells: Cells, top_label: Cells | None = None, sigmas: float = Z95) -> dict[str, Array]:
    """Arrays over the leading axes. A binary model passes its cells by top confidence as `top_label`."""
    estimate, routed = Estimate(cells), Estimate(cells.only(of_decision(AUTO_ROUTE)))
    requests = estimate.requests

    def share(decision: int) -> Array:
        return ratio(cells.requests @ of_decision(decision), requests)

    return {
        "requests": requests.round().astype(int),
        "labels": cells.matched.sum(-1).round().astype(int),
        "coverage": share(AUTO_ROUTE),
        "clarification_rate": share(CLARIFY),
        "fallback_rate": share(FALLBACK),
        "avg_top_confidence": estimate.confidence,
        "avg_margin": ratio(cells.margin.sum(-1), cells.margins.sum(-1)),
        "label_rate": ratio(cells.matched.sum(-1), requests),
        "accuracy_labelled": ratio(cells.correct.sum(-1), estimate.labels),
        "ece_labelled": labelled_ece(top_label or cells),
        "ece_estimate": estimate.ece,
        "ece_estimate_interval": estimate.ece_interval(sigmas),
        "accuracy_estimate": estimate.accuracy,
        "accuracy_estimate_interval": estimate.accuracy_interval(sigmas),
        "estimated_auto_route_accuracy": routed.accuracy,
        "estimated_auto_route_accuracy_interval": routed.accuracy_interval(sigmas),
        "accuracy_if_calibrated": estimate.confidence,
        "accuracy_if_calibrated_interval": estimate.label_free_interval(sigmas),
        "mce": estimate.mce,
        "nll": estimate.mean(cells.nll),
        "brier": estimate.mean(cells.brier),
        "unlabelled_share": np.where(requests > 0, estimate.unlabelled_share, np.nan),
    }


def histograms(cube: Cube) -> dict[str, Array]:
    """Counts by period and bin."""
    return {
        "confidence": cube.field(STEP, range(len(GRID))).requests.sum(-1) @ _BIN_OF_STEP,
        "margin": cube.field(MARGIN, range(BINS)).requests.sum(-1),
    }


def class_counts(
    cube: Cube, classes: Sequence[str], prior: Mapping[str, float], reference: Reference
) -> tuple[Array, Array, Array]:
    """Predictions by period and class; the baseline's, or the training prior as a huge count; which are classes."""
    names = [*classes, *sorted(set(cube.values(CLASS_FIELD)) - {*classes, NO_VALUE})]
    expected = reference.cube.field(CLASS_FIELD, names).requests.sum(-1)[0]
    if prior:
        expected = np.array([prior.get(name, 0) for name in names]) / sum(prior.values()) * 1e12
    return cube.field(CLASS_FIELD, names).requests.sum(-1), expected, np.arange(len(names)) < len(classes)


def shift_figures(
    cube: Cube, classes: Sequence[str], prior: Mapping[str, float], reference: Reference | None
) -> dict[str, Array]:
    """The label-free distributions of the whole model, and their distance from the baseline's."""
    counts, unknown = histograms(cube), np.full(cube.cells.data.shape[1], np.nan)
    result = {f"{name}_histogram": values.round().astype(int) for name, values in counts.items()}
    if reference is None:
        return {"kl_divergence_vs_train": unknown, "confidence_kl": unknown, "margin_kl": unknown} | result
    seen, expected, known = class_counts(cube, classes, prior, reference)
    kls = {f"{name}_kl": kl_divergence(counts[name], values[0]) for name, values in histograms(reference.cube).items()}
    return {"kl_divergence_vs_train": kl_divergence(seen, expected, known=known)} | kls | result


def reliability(cells: Cells, binary: bool) -> list[dict[str, Any]]:
    """The bins of one window: of top confidence and accuracy, or of a binary model's score and positive rate."""
    by_stratum = Estimate(
        Cells(cells.data[:, None] * (np.arange(cells.data.shape[-1]) % BINS == np.arange(BINS)[:, None]))
    )
    flipped = binary & (np.arange(BINS) < BINS // 2)
    interval = by_stratum.accuracy_interval()
    columns = {
        "bin_start": np.arange(BINS) / BINS,
        "bin_end": np.arange(1, BINS + 1) / BINS,
        "requests": by_stratum.requests.round().astype(int),
        "labels": by_stratum.labels.round().astype(int),
        "predicted": np.where(flipped, 1 - by_stratum.confidence, by_stratum.confidence),
        "observed": np.where(flipped, 1 - by_stratum.accuracy, by_stratum.accuracy),
        "observed_interval": np.where(flipped[:, None], 1 - interval[:, ::-1], interval),
    }
    return list(records(columns))


def unlabelled_strata(cells: Cells) -> list[str]:
    blind = np.flatnonzero((cells.requests > 0) & (cells.labels == 0)).tolist()
    return [f"{DECISIONS[cell // BINS]} {cell % BINS / BINS:.1f}-{(cell % BINS + 1) / BINS:.1f}" for cell in blind]


def risk_curve(cube: Cube) -> Curve:
    """Of the first period, were the threshold on confidence the only test."""
    steps, weights = cube.field(STEP, range(len(GRID)))[0], cube.overall[0].weights
    traffic, wrong = steps.requests.sum(-1), steps.labels - steps.correct
    return Curve.of(traffic, traffic.sum(), steps.labels @ weights, steps.labels @ weights**2, wrong @ weights)


def records(columns: Mapping[str, Array]) -> Iterator[dict[str, Any]]:
    """One dict for each index of the first axis, with None for what is unknown."""
    plain = {}
    for name, values in columns.items():
        unknown = np.isnan(values if values.ndim == 1 else values.sum(1)).tolist()
        plain[name] = [None if gone else value for gone, value in zip(unknown, values.tolist(), strict=True)]
    return (dict(zip(plain, row, strict=True)) for row in zip(*plain.values(), strict=True))
