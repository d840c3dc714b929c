"""Every calibrator by name, behind one `fit`."""

import numpy as np

from calmon.calibration.calibrators import BY_CLASS, calibrate, groups_of
from calmon.calibration.sample import Sample
from calmon.calibration.scores import Array
from calmon.calibration.temperature import fit_group_temperatures, fit_temperature
from calmon.errors import CalmonError
from calmon.schemas.artifact import Calibrator, Temperature

SEGMENT_METHOD = "segment_temperature:"
DIRICHLET_CLASSES = 100


def methods_for(sample: Sample) -> list[str]:
    """The methods that suit this sample."""
    segments = [SEGMENT_METHOD + name for name, column in sample.segments.items() if len(column.names) > 1]
    dirichlet = ["dirichlet"] if len(sample.classes) <= DIRICHLET_CLASSES else []
    finer = [] if sample.rebuilt else ["bias", "vector", *dirichlet, "platt", "isotonic"]
    return ["temperature", "class_temperature", *segments, *finer]


def fit(method: str, sample: Sample) -> Calibrator:
    """Fit one of `methods_for(sample)`. A temperature that runs to its bound is refused."""
    sample = sample.known()
    if not len(sample):
        raise CalmonError("no label is one of the classes, so there is nothing to fit")
    match method if method in methods_for(sample) else None:
        case "temperature":
            temperature, converged = fit_temperature(sample.logits, sample.labels, sample.weights)
            if not converged:
                accuracy = np.mean(sample.logits.argmax(1) == sample.labels)
                raise CalmonError(
                    f"the temperature did not converge: it ran to {temperature:.3g} on {len(sample):,} labels, "
                    f"{accuracy:.0%} of them correct. It needs both right and wrong answers, and classes in the "
                    "order of the scores"
                )
            return Temperature(temperature)
        # These load scipy's optimisers, which would double the start-up time of every command.
        case "bias" | "vector" | "dirichlet":
            from calmon.calibration.linear import fit_linear

            return fit_linear(sample, method)
        case "platt" | "isotonic":
            from calmon.calibration.curves import fit_isotonic, fit_platt

            return fit_platt(sample) if method == "platt" else fit_isotonic(sample)
        case None:
            raise CalmonError(
                f"the method {method!r} does not suit this data; choose from {', '.join(methods_for(sample))}"
            )
    by = BY_CLASS if method == "class_temperature" else method.removeprefix(SEGMENT_METHOD)
    groups = groups_of(by, sample.logits, sample.classes, sample.segments)
    assert groups
    return fit_group_temperatures(sample, by, groups)


def predict(calibrator: Calibrator, sample: Sample) -> Array:
    return calibrate(calibrator, sample.logits, sample.classes, sample.segments)


def cross_predict(method: str, sample: Sample, folds: int = 5) -> Array:
    """Each row's probabilities from a fit that did not see it."""
    fold = np.random.default_rng(0).permutation(len(sample)) % folds
    probabilities = np.empty(sample.logits.shape)
    for index in range(min(folds, len(sample))):
        held = fold == index
        probabilities[held] = predict(fit(method, sample.take(~held)), sample.take(held))
    return probabilities
