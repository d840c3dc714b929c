"""How good the probabilities were that a replay served, beside never refitting and beside a plain daily refit."""

from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from calmon.backtest.daily_refit import DailyRefit
from calmon.backtest.hindsight import LabelledWeek
from calmon.calibration.calibrators import calibrate
from calmon.calibration.metrics import BINS, bin_of, log_losses
from calmon.calibration.sample import Sample
from calmon.calibration.scores import Array
from calmon.data.catalog import ModelVersion
from calmon.schemas.artifact import Calibrator
from calmon.schemas.times import HOUR_MS

_FEWEST_LABELS = 100  # under this, one sure mistake moves the NLL more than a refit does
# Less than this is the newest hours and the rarest strata, which every backtest lacks.
_NOTABLE_UNLABELLED_SHARE = 0.1


class Comparison(Struct, kw_only=True):
    """One model version's NLL and ECE over a whole replay. They are None where labels are too few."""

    model_version: str
    labels: int
    """How many labels were scored. Heavy traffic is thinned."""
    nll_served: float | None = None
    nll_never_refitted: float | None = None
    nll_refitted_daily: float | None = None
    ece_served: float | None = None
    ece_never_refitted: float | None = None
    ece_refitted_daily: float | None = None
    notes: list[str] = []
    """Why figures are missing or approximate."""


def compare(model: ModelVersion, weeks: Iterable[LabelledWeek]) -> Comparison:
    """Score the three ways of serving on the same labels. `model` is as the replay left it."""
    baseline = model.baseline.parameters
    activated = [model.artifacts[step.version].parameters for step in model.state.activations]
    daily_refit = DailyRefit(baseline)
    served = _Score()
    never = _Score()
    daily = _Score()
    requests = 0
    rebuilt = False
    for week in weeks:
        served.add(week.sample, activated, model.activation_at(week.times_ms))
        never.add(week.sample, [baseline], np.zeros(len(week.sample), np.intp))
        daily.add(week.sample, daily_refit.calibrators(week), (week.times_ms // HOUR_MS - week.start) // 24)
        requests += week.requests
        rebuilt |= week.sample.rebuilt
    if served.labels < _FEWEST_LABELS:
        note = f"Too few labels to compare: {served.labels} have a known class and scores, of {_FEWEST_LABELS} needed."
        return Comparison(model_version=model.name, labels=served.labels, notes=[note])
    return Comparison(
        model_version=model.name,
        labels=served.labels,
        nll_served=served.nll,
        nll_never_refitted=never.nll,
        nll_refitted_daily=daily.nll,
        ece_served=served.ece,
        ece_never_refitted=never.ece,
        ece_refitted_daily=daily.ece,
        notes=_caveats(rebuilt, 1 - served.requests / requests),
    )


def _caveats(rebuilt: bool, unlabelled_share: float) -> list[str]:
    notes = []
    if rebuilt:
        notes.append("Logits were rebuilt from the top two classes, so the NLL is approximate.")
    if unlabelled_share >= _NOTABLE_UNLABELLED_SHARE:
        notes.append(f"{unlabelled_share:.0%} of requests are left out: no label of their week and stratum is usable.")
    return notes


class _Score:
    """The running sums behind one NLL and one ECE."""

    def __init__(self) -> None:
        self.labels = 0
        """Those inside the class list. The others have no likelihood, and count only in the ECE."""
        self.requests = 0.0
        """How many requests all the labels stand for."""
        self._loss = 0.0
        self._loss_weight = 0.0
        self._gaps = np.zeros(BINS)

    @property
    def nll(self) -> float:
        """The mean log loss."""
        return self._loss / self._loss_weight

    @property
    def ece(self) -> float:
        """Of the top class, or of a binary model's positive class."""
        return float(np.abs(self._gaps).sum() / self.requests)

    def add(self, sample: Sample, calibrators: Sequence[Calibrator], chosen: Array) -> None:
        """Score each row under the calibrator whose index is `chosen` for it."""
        for index in np.unique(chosen).tolist():
            part = sample.take(chosen == index)
            self._add_probabilities(part, calibrate(calibrators[index], part.logits, part.classes, part.segments))

    def _add_probabilities(self, sample: Sample, probabilities: Array) -> None:
        known = sample.labels >= 0
        self.labels += int(known.sum())
        self.requests += float(sample.weights.sum())
        self._loss += float(sample.weights[known] @ log_losses(probabilities, sample.labels)[known])
        self._loss_weight += float(sample.weights[known].sum())
        judged = np.ones(len(sample), np.intp) if len(sample.classes) == 2 else probabilities.argmax(1)
        predicted = probabilities[np.arange(len(sample)), judged]
        self._gaps += np.bincount(bin_of(predicted), sample.weights * (predicted - (sample.labels == judged)), BINS)
