"""The closed loop over one store. The daemon, the CLI, the backtest and the demo all drive this, and hand it `now`."""

import threading
from dataclasses import replace
from pathlib import Path

from calmon.alerts.book import AlertBook
from calmon.alerts.context import Context, Moment
from calmon.alerts.engine import Evaluation, judged_models
from calmon.alerts.rules.rule import Verdict
from calmon.alerts.rules.table import RULES, configured_rules
from calmon.errors import NotFoundError
from calmon.jobs.probation import Probation
from calmon.jobs.recalibrate import Plan, plan
from calmon.jobs.registry import Registry
from calmon.jobs.runs import RunLog
from calmon.jobs.triggers import asking_alerts, trigger_for, wanted_methods
from calmon.monitor.history import History
from calmon.monitor.store.database import Transaction
from calmon.monitor.store.store import Store
from calmon.schemas.alerts import Alert
from calmon.schemas.config import Config
from calmon.schemas.runs import Run
from calmon.schemas.times import HOUR, hour_after, iso


class Loop:
    def __init__(
        self, store: Store, config: Config, folder: Path | None = None, history: History | None = None
    ) -> None:
        """`folder` is where active calibrators are published. `history` replaces the store's, for a backtest."""
        self.store, self.history, self._replayed = store, history or store.history, history is not None
        self.configure(config)
        self.book = AlertBook(store.database)
        self.registry = Registry(store, folder, self._announce)
        self.runs = RunLog(store.database)
        self.load()
        self.evaluated_at = 0.0
        self._evaluated: Moment | None = None
        self._labels_at_refit: dict[str, float] = {}
        self._probation, self._evaluating, self._refitting = Probation(), threading.RLock(), threading.Lock()

    def load(self) -> None:
        """Read all that is kept in memory."""
        self.book.load()
        self.registry.publish()
        self.runs.load()

    def configure(self, config: Config) -> None:
        """If the new rules are faulty, this raises and the old ones stay."""
        self.rules, self.config = configured_rules(config), config
        self.url = (config.server.public_url or f"http://{config.server.listen}").rstrip("/")

    def moment(self, now: float) -> Moment:
        return Moment(now, self.config, self.history, self.store.catalog, self.book.alerts, self.runs.latest)

    def tick(self, now: float) -> None:
        """All that is due, in order."""
        self.evaluate(now)
        self.refit_due(now)

    def evaluate(self, now: float) -> None:
        """Roll back a calibrator that failed its probation, then run the rules."""
        with self._evaluating:
            moment = self.moment(now)
            try:
                self._end_probations(moment)
            finally:
                self._run_rules(moment)
            self.evaluated_at = now

    def tidy(self, now: float) -> None:
        """Without running the rules: end the alerts of what was retired, and send the repeats that are due."""
        with self._evaluating:
            alerts = dict(self.book.alerts)
            evaluation = Evaluation(self.moment(now), alerts, self.url)
            evaluation.tidy(self.rules)
            self.book.record(alerts, evaluation.changes, self.config, now, always_store=False)

    def resolve(self, key: str, now: float) -> Alert:
        """End an alert by hand, as when its segment no longer exists. It fires again if its cause is still there."""
        with self._evaluating:
            alerts = dict(self.book.alerts)
            if key not in alerts or alerts[key].state != "firing":
                raise NotFoundError(f"no alert with the key {key!r} is firing")
            evaluation = Evaluation(self.moment(now), alerts, self.url)
            evaluation.close(key, "Resolved by hand.")
            self.book.record(alerts, evaluation.changes, self.config, now)
            return alerts[key]

    def refit_due(self, now: float) -> None:
        """Refit each model version that has recent traffic and a reason to."""
        if not (moment := self._evaluated):  # it runs after the rules
            return
        ran = False
        for name in judged_models(moment):
            requests, labels = Context(moment, name).traffic()
            more_labels = labels.sum() > 1.25 * self._labels_at_refit.get(name, labels.sum())
            asking = asking_alerts(self.book.alerts.values(), self.rules, name)
            trigger = trigger_for(asking, self.runs.latest.get(name), now, more_labels)
            if trigger and requests[-48:].any() and name not in self.store.catalog.retired:
                ran = bool(self.refit(name, now, trigger))
        if ran:
            self.evaluate(now)

    def refit(self, name: str, now: float, trigger: str = "manual", dry_run: bool = False) -> Run:
        """The window ends at the newest request, so that old logs can be refitted too."""
        with self._refitting:
            # First, so that the data is no older than these alerts.
            asking = asking_alerts(self.book.alerts.values(), self.rules, name)
            span = None if self._replayed else self.store.history.span(name)
            stale = span is not None and span[1] < hour_after(now) - 12
            moment = self.moment(span[1] * HOUR if span and stale else now)
            context, tallier = Context(moment, name), self.store.tallier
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
            planned = plan(context, tallier, run, firing, high.limit, wanted_methods(asking, self.rules), now)
            if not dry_run:
                self._carry_out(planned, now)
                self._labels_at_refit[name] = context.traffic()[1].sum()
            return run

    def _end_probations(self, moment: Moment) -> None:
        for name in moment.catalog.models.keys() - moment.catalog.retired:
            if reason := self._probation.failure(Context(moment, name), self.store.tallier):
                with self.registry.change(name, moment.now) as change:
                    if change.model.standing == moment.catalog.models[name].standing:
                        change.roll_back(reason, automatic=True)

    def _run_rules(self, moment: Moment) -> None:
        alerts = dict(self.book.alerts)
        moment = moment.with_state(self.store.catalog, alerts)
        evaluation = Evaluation(moment, alerts, self.url)
        evaluation.run(self.rules)
        self.book.record(alerts, evaluation.changes, self.config, moment.now, always_store=not self._replayed)
        self._evaluated = moment
        for rule, error in evaluation.failures:
            raise RuntimeError(f"the rule {rule} failed: {error}") from error

    def _carry_out(self, planned: Plan, now: float) -> None:
        """The run, its calibrators, the pointer and the notices commit as one."""
        run, name = planned.run, planned.run.model_version
        if not (planned.promotion or planned.proposals):
            with self.store.database.write() as transaction:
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
                change.model.active.calibrator_version != run.incumbent or change.model.standing.pinned
            ):
                run.outcome, run.reason = "kept", "The active calibrator was changed or pinned during the refit."
            elif planned.promotion:
                run.calibrator_version = change.add(*planned.promotion)
                change.promote(run.calibrator_version, run.reason, automatic=True)
            self.runs.record(change.transaction, run, now)

    def _announce(self, transaction: Transaction, notice: Alert, now: float) -> None:
        notice.dashboard_url = self.url + notice.dashboard_url
        self.book.announce(transaction, notice, self.config, now)
