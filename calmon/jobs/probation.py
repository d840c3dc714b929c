"""After a promotion: whether the labels since then show the new calibrator to be worse than the one it replaced."""

from calmon.alerts.context import LOOKBACK_HOURS, Context
from calmon.calibration.assess import Assessment
from calmon.calibration.fitting import predict
from calmon.calibration.sample import Sample
from calmon.data.catalog import Activation, ModelVersion
from calmon.jobs.gain import overall_gain
from calmon.jobs.registry import previous_version
from calmon.monitor.aggregate import Aggregator
from calmon.monitor.labelled import labelled_window
from calmon.schemas.times import DAY, hour_of

# More evidence than a promotion needs, since the same swap is looked at many times.
_SIGMAS = 3.5
# On fewer labels, a few confident mistakes decide the NLL, and its standard error cannot be trusted.
_FEWEST_LABELS = 200
# It looks again only when the labels have grown by a fifth, which keeps it cheap and its looks few.
_GROWTH = 1.2


class Probation:
    """Watches each promoted calibrator for `probation_days`. It only judges; the caller rolls back."""

    def __init__(self) -> None:
        self._labels_at_last_look: dict[tuple[str, float], float] = {}
        """By model version and the time of its swap."""

    def failure(self, context: Context, aggregator: Aggregator) -> str | None:
        """Why the active calibrator should be rolled back, if it should."""
        model = context.model
        snapshot = context.snapshot
        if not model or model.state.pinned:
            return None
        swap = model.state.activations[-1]
        previous = previous_version(model)
        is_over = snapshot.now - swap.time >= snapshot.config.refit.probation_days * DAY
        if swap.kind != "promotion" or not previous or is_over:
            return None
        start = _first_hour(context, model, swap)
        if not self._take_look(context, swap, start):
            return None
        sample = labelled_window(snapshot.history, aggregator, context.name, [start, snapshot.end]).sample.known()
        if len(sample) < _FEWEST_LABELS:
            return None
        return _why_worse(model, previous, sample, snapshot.config.refit.min_nll_gain)

    def _take_look(self, context: Context, swap: Activation, start: int) -> bool:
        """Whether the labels since `start` are enough for another look. If so, that look is counted as taken."""
        lookback_start = context.snapshot.end - LOOKBACK_HOURS
        labels = float(context.traffic().labels[max(start - lookback_start, 0) :].sum())
        key = (context.name, swap.time)
        if labels < max(_FEWEST_LABELS, self._labels_at_last_look.get(key, 0) * _GROWTH):
            return False
        self._labels_at_last_look[key] = labels
        return True


def _first_hour(context: Context, model: ModelVersion, swap: Activation) -> int:
    """The hour of the swap or, in a calibrator's first turn, of its first traffic if that is dated earlier."""
    end = context.snapshot.end
    start = min(hour_of(swap.time), end)
    if context.start:
        return start
    (busy,) = context.traffic(model.served_by(swap.version)).requests.nonzero()
    return min(start, end - LOOKBACK_HOURS + int(busy[0])) if len(busy) else start


def _why_worse(model: ModelVersion, previous: str, sample: Sample, min_nll_gain: float) -> str | None:
    new = Assessment(sample, predict(model.active.parameters, sample))
    old = Assessment(sample, predict(model.artifacts[previous].parameters, sample))
    going_back = overall_gain(new, old)
    if going_back.sigmas > _SIGMAS and going_back.mean > min_nll_gain * new.nll:
        return (
            f"On {len(sample):,} labels since the swap, "
            f"NLL is {new.nll:.4f} under {model.active.calibrator_version} and {old.nll:.4f} under {previous}."
        )
    return None
