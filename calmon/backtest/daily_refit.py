"""The plain alternative to calmon's gate: refit the temperature every day, and always serve the result."""

from collections import deque

import numpy as np

from calmon.backtest.hindsight import LabelledWeek
from calmon.calibration.temperature import Likelihood
from calmon.schemas.artifact import Calibrator, Temperature
from calmon.schemas.times import HOUR_MS

WINDOW_DAYS = 14
"""Fixed, so that backtests with different settings are measured against the same thing."""
_FEWEST_LABELS = 50  # even a plain job would not fit on fewer
_WEEKS_KEPT = 3  # the window reaches into the two weeks before the current one


class DailyRefit:
    """Fits on the labels of the last `WINDOW_DAYS` of requests that had arrived by then."""

    def __init__(self, baseline: Calibrator) -> None:
        self._calibrator = baseline
        self._weeks: deque[LabelledWeek] = deque(maxlen=_WEEKS_KEPT)

    def calibrators(self, week: LabelledWeek) -> list[Calibrator]:
        """What it serves on each day of a week. Give it every week, in order."""
        self._weeks.append(week)
        labels = np.concatenate([each.sample.labels for each in self._weeks])
        weights = np.concatenate([each.sample.weights for each in self._weeks])
        hours = np.concatenate([each.times_ms for each in self._weeks]) // HOUR_MS
        arrivals = np.concatenate([each.arrivals for each in self._weeks])
        # A label outside the class list stands in as class 0, and is given no weight.
        likelihood = Likelihood(np.concatenate([each.sample.logits for each in self._weeks]), np.maximum(labels, 0))
        served = []
        for now in range(week.start, week.end, 24):
            known = (labels >= 0) & (hours >= now - 24 * WINDOW_DAYS) & (arrivals < now)
            if known.sum() >= _FEWEST_LABELS:
                self._refit(likelihood, weights * known)
            served.append(self._calibrator)
        return served

    def _refit(self, likelihood: Likelihood, weights: np.ndarray) -> None:
        start = self._calibrator.temperature if isinstance(self._calibrator, Temperature) else 1.0
        fit = likelihood.fit(weights, start)
        # With no wrong label a fit runs toward 0, and serving that would make this alternative too easy to beat.
        if fit.converged or fit.temperature > start:
            self._calibrator = Temperature(fit.temperature)
