"""The closed loop over one store. The daemon, the CLI, the backtest and the demo all drive this, and hand it `now`."""

import threading
from dataclasses import replace
from pathlib import Path

from calmon.alerts.context import Context, Snapshot
from calmon.alerts.engine import Evaluation, judged_models
from calmon.alerts.rules.rule import Verdict
from calmon.alerts.rules.table import RULES, configured_rules
from calmon.alerts.store import AlertStore
from calmon.data.history import History
from calmon.errors import NotFoundError
from calmon.jobs.probation import Probation
from calmon.jobs.recalibrate import Plan, plan
from calmon.jobs.registry import Registry
from calmon.jobs.runs import RunLog
from calmon.jobs.triggers import asking_alerts, trigger_for, wanted_methods
from calmon.monitor.pipeline import Pipeline
from calmon.schemas.alerts import Alert
from calmon.schemas.config import Config
from calmon.schemas.runs import Run
from calmon.schemas.times import HOUR, hour_after, iso
from calmon.storage.database import Transaction


class Loop:
    def __init__(
        self, pipeline: Pipeline, config: Config, folder: Path | None = None, history: History | None = None
    ) -> None:
        """`folder` is where active calibrators are published. `history` replaces the store's, for a backtest."""
        self.pipeline, self.history, self._replayed = pipeline, history or pipeline.history, history is not None
        self.configure(config)
        self.alert_store = AlertStore(pipeline.database)
        self.registry = Registry(pipeline, folder, self._announce)
        self.runs = RunLog(pipeline.database)
        self.load()
        self.evaluated_at = 0.0
        self._evaluated: Snapshot | None = None
        self._labels_at_refit: dict[str, float] = {}
        self._probation, self._evaluating, self._refitting = Probation(), threading.RLock(), threading.Lock()

    def load(self) -> None:
        """Read all that is kept in memory."""
        self.alert_store.load()
        self.registry.publish()
        self.runs.load()

    def configure(self, config: Config) -> None:
        """If the new rules are faulty, this raises and the old ones stay."""
        self.rules, self.config = configured_rules(config), config
        self.url = (config.server.public_url or f"http://{config.server.listen}").rstrip("/")

    def snapshot(self, now: float) -> Snapshot:
        return Snapshot(
            now, self.config, self.history, self.pipeline.catalog, self.alert_store.alerts, self.runs.latest
        )

    def tick(self, now: float) -> None:
        """All that is due, in order."""
        self.evaluate(now)
        self.refit_due(now)

    def evaluate(self, now: float) -> None:
        """Roll back a calibrator that failed its probation, then run the rules."""
        with self._evaluating:
            snapshot = self.snapshot(now)
            try:
                self._end_probations(snapshot)
            finally:
                self._run_rules(snapshot)
            self.evaluated_at = now

    def tidy(self, now: float) -> None:
        """Without running the rules: end the alerts of what was retired, and send the repeats that are due."""
        with self._evaluating:
            alerts = dict(self.alert_store.alerts)
            evaluation = Evaluation(self.snapshot(now), alerts, self.url)
            evaluation.tidy(self.rules)
            self.alert_store.record(alerts, evaluation.changes, self.config, now, always_store=False)

    def resolve(self, key: str, now: float) -> Alert:
        """End an alert by hand, as when its segment no longer exists. It fires again if its cause is still there."""
        with self._evaluating:
            alerts = dict(self.alert_store.alerts)
            if key not in alerts or alerts[key].state != "firing":
                raise NotFoundError(f"no alert with the key {key!r} is firing")
            evaluation = Evaluation(self.snapshot(now), alerts, self.url)
            evaluation.close(key, "Resolved by hand.")
            self.alert_store.record(alerts, evaluation.changes, self.config, now)
            return alerts[key]

    def refit_due(self, now: float) -> None:
        """Refit each model version that has recent traffic and a reason to."""
        if not (snapshot := self._evaluated):  # it runs after the rules
            return
        ran = False
        for name in judged_models(snapshot):
            requests, labels = Context(snapshot, name).traffic()
            more_labels = labels.sum() > 1.25 * self._labels_at_refit.get(name, labels.sum())
            asking = asking_alerts(self.alert_store.alerts.values(), self.rules, name)
            trigger = trigger_for(asking, self.runs.latest.get(name), now, more_labels)
            if trigger and requests[-48:].any() and name not in self.pipeline.catalog.retired:
                ran = bool(self.refit(name, now, trigger))
        if ran:
            self.evaluate(now)

    def refit(self, name: str, now: float, trigger: str = "manual", dry_run: bool = False) -> Run:
        """The window ends at the newest request, so that old logs can be refitted too."""
        with self._refitting:
            # First, so that the data is no older than these alerts.
            asking = asking_alerts(self.alert_store.alerts.values(), self.rules, name)
            span = None if self._replayed else self.pipeline.history.span(name)
            stale = span is not None and span[1] < hour_after(now) - 12
            snapshot = self.snapshot(span[1] * HOUR if span and stale else now)
            context, aggregator = Context(snapshot, name), self.pipeline.aggregator
            high = next(rule for rule in [*self.rules, *RULES] if rule.name == "ece_high")
            firing = any(alert.rule == high.name and not alert.segment for alert in asking) and not stale
            if trigger == "manual" and not firing:  # the rules may never have run on this data
                firing = next(iter(high.check(context, replace(high, segments=())))).verdict is Verdict.BREACH
            run = Run(
                time=iso(now),
                model_version=name,
                trigger=trigger,
                incidents=[a.incident for a in asking],
                dry_run=dry_run,
            )
            planned = plan(context, aggregator, run, firing, high.limit, wanted_methods(asking, self.rules), now)
            if not dry_run:
                self._carry_out(planned, now)
                self._labels_at_refit[name] = context.traffic()[1].sum()
            return run

    def _end_probations(self, snapshot: Snapshot) -> None:
        for name in snapshot.catalog.versions.keys() - snapshot.catalog.retired:
            if reason := self._probation.failure(Context(snapshot, name), self.pipeline.aggregator):
                with self.registry.change(name, snapshot.now) as change:
                    if change.model.state == snapshot.catalog.versions[name].state:
                        change.roll_back(reason, automatic=True)

    def _run_rules(self, snapshot: Snapshot) -> None:
        alerts = dict(self.alert_store.alerts)
        snapshot = snapshot.with_state(self.pipeline.catalog, alerts)
        evaluation = Evaluation(snapshot, alerts, self.url)
        evaluation.run(self.rules)
        self.alert_store.record(alerts, evaluation.changes, self.config, snapshot.now, always_store=not self._replayed)
        self._evaluated = snapshot
        for rule, error in evaluation.failures:
            raise RuntimeError(f"the rule {rule} failed: {error}") from error

    def _carry_out(self, planned: Plan, now: float) -> None:
        """The run, its calibrators, the pointer and the notices commit as one."""
        run, name = planned.run, planned.run.model_version
        if not (planned.promotion or planned.proposals):
            with self.pipeline.database.write() as transaction:
                self.runs.record(transaction, run, now)
            return
        with self.registry.change(name, now) as change:
            for proposal in planned.proposals:
                run.proposals = [*run.proposals, change.add(*proposal)]
                change.propose(
                    run.proposals[-1],
                    f"It gives ECE {proposal.artifact.evidence['after']['ece']:.3f} on held-out labels.",
                )
            if run.outcome == "proposed" and not run.calibrator_version:
                run.calibrator_version = run.proposals[-1]
            if planned.promotion and (
                change.model.active.calibrator_version != run.incumbent or change.model.state.pinned
            ):
                run.outcome, run.reason = "kept", "The active calibrator was changed or pinned during the refit."
            elif planned.promotion:
                run.calibrator_version = change.add(*planned.promotion)
                change.promote(run.calibrator_version, run.reason, automatic=True)
            self.runs.record(change.transaction, run, now)

    def _announce(self, transaction: Transaction, notice: Alert, now: float) -> None:
        notice.dashboard_url = self.url + notice.dashboard_url
        self.alert_store.announce(transaction, notice, self.config, now)
