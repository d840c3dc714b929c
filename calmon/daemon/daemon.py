"""The daemon's threads and jobs. This is the outermost loop, and so the one that reads the clock."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from calmon.alerts.receivers import check_secrets
from calmon.alerts.rules.table import configured_rules
from calmon.alerts.sender import OutboxSender
from calmon.app.service import Service
from calmon.daemon.posts import PostQueue
from calmon.daemon.schedule import Schedule
from calmon.daemon.supervisor import Supervisor
from calmon.data.parsed import Parsed
from calmon.errors import CalmonError
from calmon.jobs.retention import purge
from calmon.jobs.status import NO_RECEIVER
from calmon.monitor.aggregate import AggregateSettings
from calmon.monitor.reading.chunks import Chunk
from calmon.monitor.reading.parser import Parser
from calmon.schemas.config import Config, load_config
from calmon.schemas.receivers import KafkaTopic
from calmon.schemas.times import HOUR, iso

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.5
_IDLE_EVALUATIONS = 4
"""With no new data, only one in this many evaluations runs."""


class Daemon:
    def __init__(self, service: Service, clock: Callable[[], float] = time.time) -> None:
        self.service, self.clock, self.supervisor = service, clock, Supervisor()
        self.posts = PostQueue(service.inbox, self.parse, clock)
        self.senders: dict[str, OutboxSender] = {}
        self.config_problem: str | None = None
        self._schedule, self._local, self._evaluated_version = Schedule(), threading.local(), -1
        self._reloading = threading.Lock()
        self.kafka = None
        _check(service.config)
        if service.config.kafka.brokers:
            from calmon.monitor.kafka.client import connection
            from calmon.monitor.kafka.source import KafkaSource

            connection(service.config.kafka)
            self.kafka = KafkaSource(service.config.kafka, service.database, service.inbox, self.parse, clock)
        service.runtime, service.reload, service.pipeline.in_daemon = self.runtime, self.reload, True
        service.alert_store.outbox_listeners.append(self._wake_senders)

    def start(self) -> None:
        self.supervisor.start("http ingest", self.posts.run)
        self.supervisor.start("join", self._keep_joining)
        if self.kafka:
            self.supervisor.start("kafka", self.kafka.run)
        self._start_senders()
        every = self.service.config.server.evaluate_seconds
        jobs = [
            ("refit", 300, self._refit),
            ("rules", every, self._evaluate),
            ("upkeep", 60, self._upkeep),
            ("database", 2, self._recover),
        ]
        jobs += [("hourly topic", 4 * every, self._publish_hours)] * bool(self.service.config.kafka.hourly_topic)
        for name, seconds, job in jobs:
            self._schedule.every(name, seconds, partial(self._watched, name, job))
        self._schedule.start()

    def stop(self) -> None:
        """Finish what is under way, and join what was acknowledged."""
        self.supervisor.stop.set()
        self.posts.wake()
        self._wake_senders()
        self._schedule.stop()
        self.supervisor.join(5)
        self.service.catch_up(self.clock())

    def parse(self, stream: str, chunk: Chunk) -> Parsed:
        config, parsers = self.service.config, vars(self._local)
        if parsers.get(stream, (None,))[0] is not config:
            parsers[stream] = (config, Parser(stream, config))
        return parsers[stream][1].parse(chunk, self.service.catalog, self.clock())

    def reload(self) -> None:
        """[kafka] and [server] take a restart."""
        service = self.service
        path = service.config_path or service.folder.config
        with self._reloading:
            try:
                config = replace(load_config(path), kafka=service.config.kafka, server=service.config.server)
                _check(config)
            except CalmonError as error:
                self.config_problem = str(error)
                log.error("the config was not reloaded, and the old one stays: %s", error)
                raise CalmonError(f"{error}. The old config stays in force") from None
            service.pipeline.use_settings(AggregateSettings.of(config))
            service.evaluator.configure(config)
            self.config_problem, self._evaluated_version = None, -1
            self._start_senders()
            log.info("reloaded %s", path)

    def problems(self) -> dict[str, str | None]:
        """Each part of the daemon, and what is wrong with it. A receiver that is down is not the daemon's fault."""
        components = self.supervisor.components()
        return components | {"database": self.service.database.failure or components.get("database")}

    def runtime(self) -> dict[str, Any]:
        evaluated_at = self.service.loop.evaluated_at
        return {
            "problems": {
                name: problem
                for name, problem in (self.problems() | {"config": self.config_problem}).items()
                if problem
            },
            "receiver_problems": {name: sender.problem for name, sender in self.senders.items() if sender.problem},
            "kafka_lag": self.kafka.lag if self.kafka else None,
            "catching_up": self._has_backlog(),
            "last_evaluation": iso(evaluated_at) if evaluated_at else None,
        }

    def _has_backlog(self) -> bool:
        return bool(self.kafka and self.kafka.has_backlog(self.clock()))

    def _watched(self, name: str, job: Callable[[], None]) -> None:
        with self.supervisor.watching(name):
            job()

    def _keep_joining(self, stop: threading.Event, report: Callable[[str | None], None]) -> None:
        inbox = self.service.inbox
        while not stop.is_set():
            if inbox.wait(0.5):
                inbox.wait(_SETTLE_SECONDS, full=True)
                inbox.join_waiting(self.clock())
            report(None)

    def _evaluate(self) -> None:
        service, now = self.service, self.clock()
        if self._has_backlog():
            service.evaluator.tidy(now)
            return
        service.inbox.join_waiting(now)
        version, idle = service.pipeline.version, _IDLE_EVALUATIONS * service.config.server.evaluate_seconds
        if version != self._evaluated_version or now - service.loop.evaluated_at >= idle - 0.5:
            try:
                service.loop.evaluate(now)
                service.alert_store.save()
            finally:
                self._schedule.run_now("refit")
            self._evaluated_version = version

    def _refit(self) -> None:
        if not self._has_backlog():
            self.service.loop.refit_due(self.clock())

    def _upkeep(self) -> None:
        """Nothing is purged while old logs are being loaded, or the rest of them would be too late."""
        pipeline, config, now = self.service.pipeline, self.service.config, self.clock()
        pipeline.compact()
        if (
            now - pipeline.backfilled_at > HOUR
            and not self._has_backlog()
            and (count := purge(pipeline, config.retention_days, now, config.receivers))
        ):
            log.info("purged %d requests older than %d days", count, config.retention_days)

    def _recover(self) -> None:
        database = self.service.database
        if any(self.problems().values()) and not database.usable():
            self.service.recover()
            log.warning("the database was reopened")
        if database.failure:  # with no traffic, nothing else would show that writing works again
            with database.write() as transaction:
                transaction.put("probe", self.clock())

    def _publish_hours(self) -> None:
        from calmon.daemon.hourly_topic import publish_hours

        if not self._has_backlog():
            publish_hours(self.service.pipeline, self.service.config.kafka, self.clock())

    def _start_senders(self) -> None:
        service = self.service
        if not service.config.receivers:
            log.warning(NO_RECEIVER)
        for name in service.config.receivers.keys() - self.senders.keys():
            sender = OutboxSender(name, service.database, service.alert_store)
            self.senders = {**self.senders, name: sender}
            self.supervisor.start(f"outbox {name}", partial(self._deliver, sender))
        self._wake_senders()

    def _deliver(self, sender: OutboxSender, stop: threading.Event, report: Callable[[str | None], None]) -> None:
        while not stop.is_set():
            sender.wake.clear()
            wait = sender.step(self.service.config, self.clock())
            report(None)
            if not stop.is_set():
                sender.wake.wait(wait)

    def _wake_senders(self) -> None:
        for sender in self.senders.values():
            sender.wake.set()


def _check(config: Config) -> None:
    """Fail now, not at the first page or the first record."""
    configured_rules(config)
    Parser("inference", config)
    for name, receiver in config.receivers.items():
        check_secrets(name, receiver)
        if not config.kafka.brokers and isinstance(receiver, KafkaTopic):
            raise CalmonError(f"receiver {name} is a Kafka topic, but kafka.brokers is not set")
    if config.kafka.hourly_topic and not config.kafka.brokers:
        raise CalmonError("kafka.hourly_topic is set, but kafka.brokers is not")
