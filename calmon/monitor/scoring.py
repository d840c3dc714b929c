"""The scores behind stored requests: logged logits where there are any, else rebuilt from the top two classes."""

import numpy as np
import pyarrow as pa

from calmon.calibration.calibrators import calibrate
from calmon.calibration.rebuild import LIKELY, lift_zeros, rounding_step, spread_top_two
from calmon.calibration.scores import Array, TopTwo, logits_of
from calmon.data.catalog import OWN_VERSION, ModelVersion
from calmon.data.columns import categories, numbers, present, segment_columns
from calmon.monitor.classes import aligned, class_of
from calmon.schemas.artifact import Artifact


def logged_top_two(rows: pa.Table, classes: tuple[str, ...]) -> TopTwo:
    confidence, runner_up = numbers(rows["confidence"]), numbers(rows["second_confidence"])
    runner_up = np.where(np.isnan(runner_up), (confidence - numbers(rows["margin"])).round(12).clip(0), runner_up)
    top, second = (class_of(categories(rows[name]), classes) for name in ("top", "second"))
    return TopTwo(top, confidence, second, runner_up)


def served_probabilities(rows: pa.Table, model: ModelVersion, artifact: Artifact) -> tuple[Array, Array]:
    """The calibrated probabilities that complete `rows` were served with, and where they are exact."""
    two = logged_top_two(rows, model.classes)
    exact, logits = aligned(rows, model.classes)
    probabilities = np.empty((len(rows), len(model.classes)))
    probabilities[exact] = calibrate(artifact.parameters, logits, model.classes, segment_columns(rows.filter(exact)))
    probabilities[~exact] = spread_top_two(TopTwo(*(part[~exact] for part in two)), len(model.classes))
    # Under a calibrator that calmon does not hold, the logged confidence is all that is sure.
    foreign = np.flatnonzero(exact & ~_is_registered(rows, model) & (two.top >= 0))
    own = probabilities[foreign, two.top[foreign]]
    probabilities[foreign] *= ((1 - two.confidence[foreign]) / np.maximum(1 - own, 1e-300))[:, None]
    probabilities[foreign, two.top[foreign]] = two.confidence[foreign]
    return probabilities, exact | model.binary


def raw_logits(
    rows: pa.Table, model: ModelVersion, artifact: Artifact, labels: Array | None = None, guess: float = LIKELY
) -> tuple[Array, Array]:
    """Which of the complete `rows` have raw logits or can have them rebuilt, and those logits.

    Rebuilding undoes the logged calibrator, which must therefore be a known temperature. `guess` places the values
    that rounding turned to 0.
    """
    usable, logits = aligned(rows, model.classes)
    logits = lift_zeros(logits, guess).astype(np.float32, copy=False)
    if usable.all() or artifact.temperature is None:
        return usable, logits
    two = logged_top_two(rows, model.classes)
    rebuilt = ~usable & (two.top >= 0) & (_is_registered(rows, model) | _is_declared(rows, model))
    two = TopTwo(*(part[rebuilt] for part in two))
    least = guess * rounding_step(two.confidence)
    truth = two.top if labels is None else np.where(labels[rebuilt] < 0, two.top, labels[rebuilt])
    spread = spread_top_two(two, len(model.classes), least, model.state.tail_classes, truth)
    matrix = np.empty((len(rows), len(model.classes)), np.float32)
    matrix[usable], matrix[rebuilt] = logits, logits_of(spread) * artifact.temperature
    return usable | rebuilt, matrix[usable | rebuilt]


def _is_declared(rows: pa.Table, model: ModelVersion) -> Array:
    """Before any swap, a temperature that the user gave is the one in service, unless both sides name a version."""
    given = not model.baseline.evidence.get("fitted")
    unnamed = ~present(rows["calibrator"]) | model.state.baseline.startswith(OWN_VERSION)
    return given & unnamed & (model.activation_at(numbers(rows["time"])) == 0)


def _is_registered(rows: pa.Table, model: ModelVersion) -> Array:
    calibrators = categories(rows["calibrator"])
    return np.array([name in model.artifacts for name in calibrators.names])[calibrators.codes]
