"""The order of the closed loop: the sources of labels, probation, then the rules, then the refits that they ask for."""

from collections.abc import Callable

from calmon.alerts.context import Context
from calmon.alerts.engine import judged_models
from calmon.alerts.evaluator import Evaluator
from calmon.alerts.snapshot import Snapshot
from calmon.jobs.probation import Probation
from calmon.jobs.refitter import Refitter
from calmon.jobs.registry import Registry
from calmon.jobs.screening import SourceScreen
from calmon.monitor.aggregate import Aggregator


class Loop:
    """Takes the loop's steps. The daemon, the backtest and the demo all drive this, and hand it `now`."""

    def __init__(
        self,
        evaluator: Evaluator,
        refitter: Refitter,
        registry: Registry,
        screen: SourceScreen,
        aggregator: Callable[[], Aggregator],
    ) -> None:
        self._evaluator = evaluator
        self._refitter = refitter
        self._registry = registry
        self._screen = screen
        self._aggregator = aggregator
        self._probation = Probation()
        self._evaluated: Snapshot | None = None
        self.evaluated_at = 0.0
        """When the rules last ran without a fault."""

    def tick(self, now: float) -> None:
        """Do all that is due, in order."""
        self.evaluate(now)
        self.refit_due(now)

    def evaluate(self, now: float) -> None:
        """Set biased sources aside, roll back any calibrator that failed its probation, then run the rules."""
        with self._evaluator.lock:
            snapshot = self._evaluator.snapshot(now)
            try:
                snapshot = self._screened(snapshot)
                self._end_probations(snapshot)
            finally:
                try:
                    self._evaluator.run(snapshot)
                finally:  # one failing rule must not stop the refits
                    self._evaluated = snapshot
            self.evaluated_at = now

    def refit_due(self, now: float) -> None:
        """Run the refits that are due, once the rules have run, and then the rules on what they changed."""
        if self._evaluated and self._refitter.refit_due(self._evaluated, now):
            self.evaluate(now)

    def _screened(self, snapshot: Snapshot) -> Snapshot:
        """Screen the sources of labels. If that restates the sums, what the snapshot has read is stale."""
        days = snapshot.config.retention_days
        restated = [self._screen.run(name, days, snapshot.now) for name in judged_models(snapshot)]
        return self._evaluator.snapshot(snapshot.now) if any(restated) else snapshot

    def _end_probations(self, snapshot: Snapshot) -> None:
        for name, judged in snapshot.catalog.versions.items():
            if name in snapshot.catalog.retired:
                continue
            if reason := self._probation.failure(Context(snapshot, name), self._aggregator()):
                with self._registry.change(name, snapshot.now) as change:
                    if change.model.state == judged.state:
                        change.roll_back(reason, automatic=True)
