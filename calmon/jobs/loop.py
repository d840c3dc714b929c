"""The closed loop over one store. The daemon, the CLI, the backtest and the demo all drive this, and hand it `now`."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from calmon.alerts.book import AlertBook
from calmon.alerts.context import Context, Moment
from calmon.alerts.engine import Evaluation, judged_models
from calmon.alerts.rules.pipeline import DRIFT_RULES
from calmon.alerts.rules.rule import Verdict
from calmon.alerts.rules.table import RULES, configured_rules
from calmon.calibration.fitting import SEGMENT_METHOD
from calmon.errors import NotFoundError
from calmon.jobs.probation import Probation
from calmon.jobs.recalibrate import Plan, plan
from calmon.jobs.registry import Registry
from calmon.monitor.history import History
from calmon.monitor.store.database import Transaction
from calmon.monitor.store.store import Store
from calmon.schemas.alerts import Alert
from calmon.schemas.config import CLASS_FIELD, GROUP_FIELD, Config
from calmon.schemas.runs import Run
from calmon.schemas.times import DAY, HOUR, hour_after, iso, parse_time

log = logging.getLogger(__name__)

RETRY_HOURS = 6


class Loop:
    def __init__(
        self, store: Store, config: Config, folder: Path | None = None, history: History | None = None
    ) -> None:
        """`folder` is where active calibrators are published. `history` replaces the store's, for a backtest."""
        self.store, self.history, self._replayed = store, history or store.history, history is not None
        self.configure(config)
        self.book = AlertBook(store.database)
        self.registry = Registry(store, folder, self._announce)
        self.load()
        self.run_listeners: list[Callable[[Run], object]] = []
        self.evaluated_at = 0.0
        self._judged: list[str] = []
        self._labels_at_refit: dict[str, float] = {}
        self._probation, self._evaluating, self._refitting = Probation(), threading.RLock(), threading.Lock()

    def load(self) -> None:
        """Read all that is kept in memory."""
        self.book.load()
        self.registry.publish()
        latest = self.store.database.rows("SELECT model, arg_max(body, id) FROM runs GROUP BY model")
        self.latest_runs = {name: msgspec.json.decode(body, type=Run) for name, body in latest}

    def configure(self, config: Config) -> None:
        """If the new rules are faulty, this raises and the old ones stay."""
        self.rules, self.config = configured_rules(config), config
        self.url = (config.server.public_url or f"http://{config.server.listen}").rstrip("/")

    def moment(self, now: float) -> Moment:
        return Moment(now, self.config, self.history, self.store.catalog, self.book.alerts, self.latest_runs)

    def tick(self, now: float) -> None:
        """All that is due, in order."""
        self.evaluate(now)
        self.refit_due(now)

    def evaluate(self, now: float) -> None:
        """Roll back a calibrator that failed its probation, then run the rules."""
        with self._evaluating:
            moment = self.moment(now)
            for name in moment.catalog.models.keys() - moment.catalog.retired:
                if reason := self._probation.failure(Context(moment, name), self.store.tallier):
                    with self.registry.change(name, now) as change:
                        if change.model.standing == moment.catalog.models[name].standing:
                            change.roll_back(reason, automatic=True)
            alerts = dict(self.book.alerts)
            moment = moment.with_state(self.store.catalog, alerts)
            evaluation = Evaluation(moment, alerts, self.url)
            evaluation.run(self.rules)
            self.book.record(alerts, evaluation.changes, self.config, now, always_store=not self._replayed)
            self._judged = judged_models(moment)
            for rule, error in evaluation.failures:
                raise RuntimeError(f"the rule {rule} failed: {error}") from error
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

    def due(self, name: str, now: float) -> str | None:
        """Why a refit should run now. It goes by the stored runs, so one that was missed while down is made up."""
        last, asking = self.latest_runs.get(name), self._asking(name)
        age = now - parse_time(last.time) if last else DAY
        drift = [alert for alert in asking if alert.rule in DRIFT_RULES and not alert.segment]
        for alert in asking:
            if not last or alert.incident not in last.incidents:
                return alert.rule
        if last and last.outcome == "kept" and drift:
            # A backfill can bring days of labels in a minute.
            labels = Context(self.moment(now), name).traffic()[1].sum()
            if age >= RETRY_HOURS * HOUR or labels > 1.25 * self._labels_at_refit.get(name, labels):
                return drift[0].rule
        if last and last.retry_at and iso(now) >= last.retry_at:
            return "retry"
        return "daily" if age >= DAY else None

    def refit_due(self, now: float) -> None:
        ran = False
        for name in self._judged:
            if (trigger := self.due(name, now)) and Context(self.moment(now), name).traffic()[0][-48:].any():
                ran = bool(self.refit(name, now, trigger))
        if ran:
            self.evaluate(now)

    def refit(self, name: str, now: float, trigger: str = "manual", dry_run: bool = False) -> Run:
        """The window ends at the newest request, so that old logs can be refitted too."""
        with self._refitting:
            asking = self._asking(name)  # first, so that the data is no older than these alerts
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
            planned = plan(context, tallier, run, firing, high.limit, self._wanted_methods(asking), now)
            if not dry_run:
                self._carry_out(planned, now)
                self._labels_at_refit[name] = context.traffic()[1].sum()
            return run

    def runs(self, name: str | None = None, limit: int = 50) -> list[Run]:
        statement = "SELECT body FROM runs WHERE $1::VARCHAR IS NULL OR model = $1 ORDER BY id DESC LIMIT $2"
        return [msgspec.json.decode(body, type=Run) for (body,) in self.store.database.rows(statement, name, limit)][
            ::-1
        ]

    def _carry_out(self, planned: Plan, now: float) -> None:
        """The run, its calibrators, the pointer and the notices commit as one."""
        run, name = planned.run, planned.run.model_version
        if not (planned.promotion or planned.proposals):
            with self.store.database.write() as transaction:
                self._record(transaction, run, now)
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
            self._record(change.transaction, run, now)

    def _record(self, transaction: Transaction, run: Run, now: float) -> None:
        def recorded() -> None:
            self.latest_runs = {**self.latest_runs, run.model_version: run}
            log.info("refit of %s (%s): %s. %s", run.model_version, run.trigger, run.outcome, run.reason)
            for listener in self.run_listeners:
                listener(run)

        transaction.rows(
            "INSERT INTO runs (model, time, body) VALUES ($1, $2, $3)",
            run.model_version,
            now,
            msgspec.json.encode(run).decode(),
        )
        transaction.callbacks.insert(0, recorded)

    def _announce(self, transaction: Transaction, notice: Alert, now: float) -> None:
        notice.dashboard_url = self.url + notice.dashboard_url
        self.book.announce(transaction, notice, self.config, now)

    def _asking(self, name: str) -> list[Alert]:
        rules = {rule.name for rule in self.rules if rule.refits or rule.proposes}
        return [
            a for a in self.book.alerts.values() if a.state == "firing" and a.model_version == name and a.rule in rules
        ]

    def _wanted_methods(self, asking: list[Alert]) -> set[str]:
        proposes, methods = {rule.name: rule.proposes for rule in self.rules}, set()
        for alert in asking:
            for field in alert.segment:
                methods.add("class_temperature" if field in (CLASS_FIELD, GROUP_FIELD) else SEGMENT_METHOD + field)
            if not alert.segment and (method := proposes[alert.rule]):
                methods.add(method)
        return methods
