"""Cross-validating calibrators against each other."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from calmon.calibration.assess import Assessment
from calmon.calibration.fitting import FOLDS, cross_predict, methods_for
from calmon.calibration.metrics import ece_kind
from calmon.calibration.sample import Sample
from calmon.calibration.scores import softmax

UNCALIBRATED = "uncalibrated"


class Comparison(NamedTuple):
    """How one method scored under cross-validation. `auc` is NaN unless the model is binary."""

    method: str
    ece_kind: str
    ece: float
    ece_interval: tuple[float, float]
    mce: float
    nll: float
    brier: float
    accuracy: float
    auc: float
    flipped: int
    """How many predictions differ from the raw model's."""


def compare(sample: Sample, methods: Iterable[str] | None = None, folds: int = FOLDS) -> Iterator[Comparison]:
    """The raw model, then each method, scored on rows that its fit did not see."""
    raw = Assessment(sample, softmax(sample.logits))
    yield _row(UNCALIBRATED, raw, raw)
    for method in methods or methods_for(sample):
        yield _row(method, Assessment(sample, cross_predict(method, sample, folds)), raw)


def _row(method: str, assessed: Assessment, raw: Assessment) -> Comparison:
    overall = assessed.overall
    low, high = overall.ece_interval().tolist()
    return Comparison(
        method=method,
        ece_kind=ece_kind(assessed.binary),
        ece=float(overall.ece),
        ece_interval=(low, high),
        mce=float(overall.mce),
        nll=assessed.nll,
        brier=assessed.brier,
        accuracy=assessed.mean(assessed.correct),
        auc=assessed.auc(),
        flipped=int((assessed.two.top != raw.two.top).sum()),
    )
