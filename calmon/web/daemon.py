"""The daemon's threads and jobs. This is the outermost loop, and so the one that reads the clock."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from calmon.alerts.courier import Courier
from calmon.alerts.receivers import check_secrets
from calmon.alerts.rules.table import configured_rules
from calmon.errors import CalmonError
from calmon.jobs.retention import purge
from calmon.jobs.schedule import Schedule
from calmon.monitor.reading.chunks import Chunk
from calmon.monitor.reading.parsed import Parsed
from calmon.monitor.reading.parser import Parser
from calmon.monitor.tally import TallySettings
from calmon.schemas.config import Config, load_config
from calmon.schemas.receivers import KafkaTopic
from calmon.schemas.times import HOUR, iso
from calmon.web.funnel import Funnel
from calmon.web.health import Health
from calmon.web.service import Service
from calmon.web.status import NO_RECEIVER

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.5
_IDLE_EVALUATIONS = 4
"""With no new data, only one in this many evaluations runs."""


class Daemon:
    def __init__(self, service: Service, clock: Callable[[], float] = time.time) -> None:
        self.service, self.clock, self.health = service, clock, Health()
        self.funnel = Funnel(service.inbox, self.parse, clock)
        self.couriers: dict[str, Courier] = {}
        self.config_problem: str | None = None
        self._schedule, self._local, self._evaluated_version = Schedule(), threading.local(), -1
        self._reloading = threading.Lock()
        self.kafka = None
        _check(service.config)
        if service.config.kafka.brokers:
            from calmon.monitor.kafka.client import connection
            from calmon.monitor.kafka.source import KafkaSource

            connection(service.config.kafka)
            self.kafka = KafkaSource(service.config.kafka, service.store.database, service.inbox, self.parse, clock)
        service.runtime, service.reload, service.store.in_daemon = self.runtime, self.reload, True
        service.loop.book.queued.append(self._wake_couriers)

    def start(self) -> None:
        self.health.start("http ingest", self.funnel.run)
        self.health.start("join", self._settle)
        if self.kafka:
            self.health.start("kafka", self.kafka.run)
        self._start_couriers()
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
        self.health.stop.set()
        self.funnel.wake()
        self._wake_couriers()
        self._schedule.stop()
        self.health.join(5)
        self.service.catch_up(self.clock())

    def parse(self, stream: str, chunk: Chunk) -> Parsed:
        config, parsers = self.service.config, vars(self._local)
        if parsers.get(stream, (None,))[0] is not config:
            parsers[stream] = (config, Parser(stream, config))
        return parsers[stream][1].parse(chunk, self.service.store.catalog, self.clock())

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
            service.store.use_settings(TallySettings.of(config))
            service.loop.configure(config)
            self.config_problem, self._evaluated_version = None, -1
            self._start_couriers()
            log.info("reloaded %s", path)

    def problems(self) -> dict[str, str | None]:
        """Each part of the daemon, and what is wrong with it. A receiver that is down is not the daemon's fault."""
        components = self.health.components()
        return components | {"database": self.service.store.database.failure or components.get("database")}

    def runtime(self) -> dict[str, Any]:
        evaluated_at = self.service.loop.evaluated_at
        return {
            "problems": {
                name: problem
                for name, problem in (self.problems() | {"config": self.config_problem}).items()
                if problem
            },
            "receiver_problems": {name: courier.problem for name, courier in self.couriers.items() if courier.problem},
            "kafka_lag": self.kafka.lag if self.kafka else None,
            "catching_up": self._behind(),
            "last_evaluation": iso(evaluated_at) if evaluated_at else None,
        }

    def _behind(self) -> bool:
        return bool(self.kafka and self.kafka.behind(self.clock()))

    def _watched(self, name: str, job: Callable[[], None]) -> None:
        with self.health.watching(name):
            job()

    def _settle(self, stop: threading.Event, report: Callable[[str | None], None]) -> None:
        inbox = self.service.inbox
        while not stop.is_set():
            if inbox.wait(0.5):
                inbox.wait(_SETTLE_SECONDS, full=True)
                inbox.settle(self.clock())
            report(None)

    def _evaluate(self) -> None:
        service, now = self.service, self.clock()
        if self._behind():
            service.loop.tidy(now)
            return
        service.inbox.settle(now)
        version, idle = service.store.version, _IDLE_EVALUATIONS * service.config.server.evaluate_seconds
        if version != self._evaluated_version or now - service.loop.evaluated_at >= idle - 0.5:
            try:
                service.loop.evaluate(now)
            finally:
                self._schedule.run_now("refit")
            self._evaluated_version = version

    def _refit(self) -> None:
        if not self._behind():
            self.service.loop.refit_due(self.clock())

    def _upkeep(self) -> None:
        """Nothing is purged while old logs are being loaded, or the rest of them would be too late."""
        store, config, now = self.service.store, self.service.config, self.clock()
        store.compact()
        if (
            now - store.backfilled_at > HOUR
            and not self._behind()
            and (count := purge(store, config.retention_days, now, config.receivers))
        ):
            log.info("purged %d requests older than %d days", count, config.retention_days)

    def _recover(self) -> None:
        database = self.service.store.database
        if any(self.problems().values()) and not database.usable():
            self.service.recover()
            log.warning("the database was reopened")
        if database.failure:  # with no traffic, nothing else would show that writing works again
            with database.write() as transaction:
                transaction.put("probe", self.clock())

    def _publish_hours(self) -> None:
        from calmon.monitor.kafka.hourly import publish_hours

        if not self._behind():
            publish_hours(self.service.store, self.service.config.kafka, self.clock())

    def _start_couriers(self) -> None:
        service = self.service
        if not service.config.receivers:
            log.warning(NO_RECEIVER)
        for name in service.config.receivers.keys() - self.couriers.keys():
            courier = Courier(name, service.store.database, service.loop.book)
            self.couriers = {**self.couriers, name: courier}
            self.health.start(f"outbox {name}", partial(self._deliver, courier))
        self._wake_couriers()

    def _deliver(self, courier: Courier, stop: threading.Event, report: Callable[[str | None], None]) -> None:
        while not stop.is_set():
            courier.wake.clear()
            wait = courier.step(self.service.config, self.clock())
            report(None)
            if not stop.is_set():
                courier.wake.wait(wait)

    def _wake_couriers(self) -> None:
        for courier in self.couriers.values():
            courier.wake.set()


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
