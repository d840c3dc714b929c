"""Prometheus metrics. Their labels are bounded: judged model versions, configured names, and the largest segments."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import duckdb
import numpy as np
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from calmon.alerts.context import Context
from calmon.alerts.engine import judged_models
from calmon.calibration.estimates import Estimate
from calmon.daemon.daemon import Daemon
from calmon.data.cube import MARGIN, STEP
from calmon.jobs.status import status_of
from calmon.reports.figures import figures, records, shift_figures
from calmon.schemas.config import CLASS_FIELD
from calmon.schemas.records import Counts
from calmon.schemas.times import parse_time

WINDOW_HOURS = 24
SEGMENT_VALUES = 20
_MODEL = ("model_version",)


class Definition(NamedTuple):
    labels: tuple[str, ...]
    help: str


METRICS = {
    "calmon_window_requests": Definition(
        _MODEL, "Requests under the serving calibrator in the last 24 hours, the window of the model figures."
    ),
    "calmon_window_labels": Definition(_MODEL, "Labels behind the model figures."),
    "calmon_ece": Definition(_MODEL, "Expected calibration error, estimated for all traffic."),
    "calmon_ece_bound": Definition((*_MODEL, "side"), "The 95% interval of the ECE."),
    "calmon_accuracy_ratio": Definition(_MODEL, "Accuracy, estimated for all traffic."),
    "calmon_auto_route_accuracy_ratio": Definition(_MODEL, "Accuracy of what is auto-routed."),
    "calmon_confidence_ratio": Definition(
        _MODEL, "Mean top confidence. It estimates accuracy without labels only while calibration holds."
    ),
    "calmon_decision_ratio": Definition(
        (*_MODEL, "decision"), "Share of requests by decision; auto_route is the coverage."
    ),
    "calmon_kl_divergence": Definition((*_MODEL, "of"), "KL from the reference, in nats."),
    "calmon_segment_ece": Definition((*_MODEL, "field", "value"), "ECE of each field's 20 largest values."),
    "calmon_temperature": Definition(_MODEL, "The active calibrator's global temperature."),
    "calmon_calibrator_info": Definition((*_MODEL, "calibrator_version", "method"), "The active calibrator."),
    "calmon_calibrator_adopted_ratio": Definition(
        _MODEL, "Share of the last two hours' requests that log the active calibrator."
    ),
    "calmon_alerts": Definition((*_MODEL, "rule", "severity", "state"), "Alerts by state."),
    "calmon_last_refit_timestamp_seconds": Definition(_MODEL, "When the refit job last ran."),
    "calmon_last_evaluation_timestamp_seconds": Definition(
        (), "When the rules last ran without a fault; 0 before the first time."
    ),
    "calmon_records_total": Definition(("stream", "outcome"), "Records by what became of them."),
    "calmon_labels_matched_total": Definition((), "Labels that found their request."),
    "calmon_label_delay_seconds_total": Definition((), "Summed time from request to label, over the matched labels."),
    "calmon_labels_unmatched": Definition((), "Labels that are waiting for their request."),
    "calmon_label_match_ratio": Definition((), "Share of all labels that found their request."),
    "calmon_quarantined_records": Definition((), "Records in the quarantine."),
    "calmon_inbox_records": Definition((), "Records that are acknowledged but not yet joined."),
    "calmon_kafka_lag_offsets": Definition(("topic",), "Offsets not yet stored."),
    "calmon_catching_up": Definition((), "1 while the rules wait for a Kafka backlog."),
    "calmon_outbox_messages": Definition(("receiver",), "Notifications not yet delivered."),
    "calmon_outbox_oldest_seconds": Definition(("receiver",), "Age of the oldest undelivered notification."),
    "calmon_notifications_total": Definition(
        ("receiver", "outcome"), "Delivery attempts: sent, retried, or refused for good."
    ),
    "calmon_receivers": Definition((), "Configured receivers."),
    "calmon_component_up": Definition(("component",), "0 while a thread, a job or the database is failing."),
    "calmon_component_failures_total": Definition(("component",), "Failures of a thread or job."),
    "calmon_config_reload_successful": Definition(
        (), "0 if the last reload failed, so that the old config is in force."
    ),
    "calmon_database_bytes": Definition((), "Size of the database file."),
}
Point = tuple[str, tuple[str, ...], Any]


class _Exporter(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._models: tuple[float, int, list[Point]] = (0, -1, [])

    def collect(self) -> Iterator[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, text, labels=labels)
            for name, (labels, text) in METRICS.items()
        }
        points = list(self._own())
        with suppress(duckdb.Error):  # a broken database is just when the rest is needed
            points += self._stored()
        for name, labels, value in points:
            if value is not None and not np.isnan(value):
                families[name].add_metric(labels, float(value))
        yield from (family for family in families.values() if family.samples)

    def _own(self) -> Iterator[Point]:
        daemon, monitor = self._daemon, self._daemon.service
        runtime = daemon.runtime()
        yield "calmon_last_evaluation_timestamp_seconds", (), monitor.loop.evaluated_at
        yield "calmon_catching_up", (), runtime["catching_up"]
        yield "calmon_inbox_records", (), len(daemon.service.inbox)
        yield "calmon_receivers", (), len(monitor.config.receivers)
        yield "calmon_config_reload_successful", (), not daemon.config_problem
        yield "calmon_database_bytes", (), monitor.database.path.stat().st_size
        yield from (("calmon_kafka_lag_offsets", (topic,), lag) for topic, lag in (runtime["kafka_lag"] or {}).items())
        for name, problem in daemon.problems().items():
            yield "calmon_component_up", (name,), not problem
            yield "calmon_component_failures_total", (name,), daemon.supervisor.failures[name]
        for name, sender in daemon.senders.items():
            yield from (
                ("calmon_notifications_total", (name, outcome), getattr(sender, outcome))
                for outcome in ("sent", "retried", "refused")
            )
        states = Counter((a.model_version, a.rule, a.severity, a.state) for a in monitor.alert_store.alerts.values())
        yield from (("calmon_alerts", labels, count) for labels, count in states.items())
        for name, model in monitor.catalog.versions.items():
            yield "calmon_temperature", (name,), model.active.temperature
            yield "calmon_calibrator_info", (name, model.active.calibrator_version, model.active.method), 1
            if run := monitor.runs.latest.get(name):
                yield "calmon_last_refit_timestamp_seconds", (name,), parse_time(run.time)

    def _stored(self) -> Iterator[Point]:
        monitor, now = self._daemon.service, self._daemon.clock()
        status = status_of(monitor, now)
        labels = status["labels"]
        for stream, counts in status["streams"].items():
            yield from (
                ("calmon_records_total", (stream, outcome), counts[outcome]) for outcome in Counts.__struct_fields__
            )
        yield "calmon_labels_matched_total", (), labels["matched"]
        yield "calmon_label_delay_seconds_total", (), labels["delay_seconds_sum"]
        yield "calmon_labels_unmatched", (), labels["unmatched"]
        if total := labels["matched"] + labels["unmatched"] + labels["expired_unmatched"]:
            yield "calmon_label_match_ratio", (), labels["matched"] / total
        yield "calmon_quarantined_records", (), status["quarantined"]
        for name, outbox in status["receivers"].items():
            yield "calmon_outbox_messages", (name,), outbox["waiting"]
            yield "calmon_outbox_oldest_seconds", (name,), outbox["oldest_seconds"]
        yield from (
            ("calmon_calibrator_adopted_ratio", (row["model_version"],), row["adopted"]) for row in status["models"]
        )
        taken, version, points = self._models
        if version != monitor.pipeline.version or now - taken > 60:
            version, snapshot = monitor.pipeline.version, monitor.evaluator.snapshot(now)
            points = [point for name in judged_models(snapshot) for point in _model_points(Context(snapshot, name))]
            self._models = (now, version, points)
        yield from points


def _model_points(context: Context) -> Iterator[Point]:
    model, who = context.model, (context.name,)
    cube = context.periods(
        [WINDOW_HOURS], [*context.snapshot.config.slicings, CLASS_FIELD, STEP, MARGIN], labelled=False
    )
    shifts = shift_figures(cube, model.classes if model else (), model.state.prior if model else {}, context.reference)
    row = next(records(figures(cube.overall) | shifts))
    for name, field in (
        ("window_requests", "requests"),
        ("window_labels", "labels"),
        ("ece", "ece_estimate"),
        ("accuracy_ratio", "accuracy_estimate"),
        ("auto_route_accuracy_ratio", "estimated_auto_route_accuracy"),
        ("confidence_ratio", "avg_top_confidence"),
    ):
        yield f"calmon_{name}", who, row[field]
    for side, bound in zip(("lower", "upper"), row["ece_estimate_interval"] or (), strict=False):
        yield "calmon_ece_bound", (*who, side), bound
    for decision, field in (
        ("auto_route", "coverage"),
        ("clarify", "clarification_rate"),
        ("fallback", "fallback_rate"),
    ):
        yield "calmon_decision_ratio", (*who, decision), row[field]
    for of, field in (
        ("class_mix", "kl_divergence_vs_train"),
        ("confidence", "confidence_kl"),
        ("margin", "margin_kl"),
    ):
        yield "calmon_kl_divergence", (*who, of), row[field]
    for field in context.snapshot.config.slicings:
        values = cube.values(field)
        estimate = Estimate(cube.field(field, values)[0])
        ece = estimate.ece
        yield from (
            ("calmon_segment_ece", (*who, field, values[i]), ece[i])
            for i in np.argsort(-estimate.requests)[:SEGMENT_VALUES]
        )


def registry_for(daemon: Daemon) -> CollectorRegistry:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Exporter(daemon))
    ProcessCollector(registry=registry)
    return registry
