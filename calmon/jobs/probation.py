"""After a promotion: whether the labels since then show the new calibrator to be worse than the one it replaced."""

import numpy as np

from calmon.alerts.context import LOOKBACK_HOURS, Context
from calmon.calibration.assess import Assessment
from calmon.calibration.fitting import predict
from calmon.jobs.gate import overall_gain
from calmon.jobs.registry import previous_version
from calmon.monitor.aggregate import Aggregator
from calmon.monitor.labelled import labelled_window
from calmon.schemas.times import DAY, hour_of

_SIGMAS = 3.5
_FEWEST_LABELS = 200
_GROWTH = 1.2


class Probation:
    """It looks again only when the labels have grown by a fifth, which keeps it cheap and its looks few."""

    def __init__(self) -> None:
        self._looked: dict[tuple[str, float], float] = {}

    def failure(self, context: Context, aggregator: Aggregator) -> str | None:
        """Why the active calibrator should be rolled back, if it should."""
        model, snapshot = context.model, context.snapshot
        if not model or model.state.pinned:
            return None
        swap, previous = model.state.activations[-1], previous_version(model)
        if (
            swap.kind != "promotion"
            or not previous
            or snapshot.now - swap.time >= snapshot.config.refit.probation_days * DAY
        ):
            return None
        first = snapshot.end - LOOKBACK_HOURS
        own = context.traffic(model.served_by(swap.version))[0].nonzero()[0] if not context.start else np.empty(0)
        start = min(hour_of(swap.time), first + int(own[0]) if len(own) else snapshot.end)
        labels, key = float(context.traffic()[1][max(start - first, 0) :].sum()), (context.name, swap.time)
        if labels < max(_FEWEST_LABELS, self._looked.get(key, 0) * _GROWTH):
            return None
        self._looked[key] = labels
        sample = labelled_window(snapshot.history, aggregator, context.name, [start, snapshot.end]).sample.known()
        if len(sample) < _FEWEST_LABELS:
            return None
        new, old = (
            Assessment(sample, predict(artifact.parameters, sample))
            for artifact in (model.active, model.artifacts[previous])
        )
        gain = overall_gain(new, old)
        if gain.sigmas > _SIGMAS and gain.mean > snapshot.config.refit.min_nll_gain * new.nll:
            return (
                f"On {len(sample):,} labels since the swap, "
                f"NLL is {new.nll:.4f} under {swap.version} and {old.nll:.4f} under {previous}."
            )
        return None
