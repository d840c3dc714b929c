"""Figures, records and upkeep."""

from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from calmon.app.operations.operation import Limit, Time, operation
from calmon.app.service import Service
from calmon.data.parsed import Parsed
from calmon.errors import CalmonError
from calmon.jobs.status import status_of
from calmon.monitor import quarantine
from calmon.monitor.labelled import labelled_window
from calmon.monitor.reading.parser import Parser
from calmon.reports import ranges as reports
from calmon.schemas.records import Counts
from calmon.schemas.times import HOUR, hours_between, iso


@operation("GET", "/v1/hourly")
def hourly(
    service: Service, now: float, model_version: str | None = None, start: Time = None, end: Time = None
) -> list[dict[str, Any]]:
    """One record for each UTC hour and model version that has requests."""
    return reports.hourly(
        service.pipeline, model_version and service.model_name(model_version), *hours_between(start, end)
    )


@operation("GET", "/v1/metrics")
def metrics(
    service: Service,
    now: float,
    model_version: str | None = None,
    start: Time = None,
    end: Time = None,
    by: str | None = None,
) -> list[dict[str, Any]]:
    """The hourly figures and more over a range, for each model version or each value of `by`."""
    name = model_version and service.model_name(model_version)
    return list(reports.metrics(service.pipeline, service.config, name, *hours_between(start, end), by))


@operation("GET", "/v1/status")
def status(service: Service, now: float) -> dict[str, Any]:
    """Model versions, record counts, lag, the outbox, and whatever is failing."""
    return status_of(service, now) | service.runtime()


@operation("GET", "/v1/export")
def export(
    service: Service, now: float, model_version: str | None = None, start: Time = None, end: Time = None
) -> bytes:
    """The labelled requests of a range, by default the refit window, as Parquet."""
    from calmon.reports.export import export_labelled

    name = service.model_name(model_version)
    return export_labelled(
        service.pipeline, name, *service.window(name, start, end, 24 * service.config.refit.window_days)
    )


@operation("POST", "/v1/quarantine/list")
def list_quarantine(service: Service, now: float, limit: Limit = 50) -> list[dict[str, Any]]:
    """The latest rejected records. They are whole and may hold users' text, so this takes the write token."""
    return quarantine.listing(service.database, limit)


@operation("POST", "/v1/quarantine/replay")
def replay_quarantine(service: Service, now: float) -> Counts:
    """Read the rejected records again under the current config. Those that still fail stay."""
    pipeline, total = service.pipeline, Counts()
    parsers = {stream: Parser(stream, service.config) for stream in ("inference", "feedback")}
    with pipeline.database.lock:
        for stream, chunk, ids in quarantine.held_chunks(pipeline.database):
            parsed = parsers[stream].parse(chunk, pipeline.catalog, now)
            total += pipeline.apply([parsed], now, partial(quarantine.release, ids=ids), replayed=True)[stream]
    return total


@operation("POST", "/v1/reload")
def reload(service: Service, now: float) -> dict[str, int]:
    """Read the config file again. If it is faulty, the old one stays in force."""
    service.reload()
    return {"rules": len(service.evaluator.rules)}


@operation("POST", "/local/ingest")
def ingest(service: Service, now: float, batches: list[bytes]) -> dict[str, Counts]:
    return service.pipeline.apply([Parsed.unpack(batch) for batch in batches], now)


@operation("GET", "/local/setup")
def setup(service: Service, now: float) -> dict[str, Any]:
    """What a command needs to parse and to backtest as the daemon would."""
    config = msgspec.structs.replace(service.config, receivers={}, routes=[])
    ((stored,),) = service.database.rows("SELECT count(*) FROM requests")
    return {
        "stored": stored,
        "config": config,
        "settings": service.pipeline.settings,
        "models": service.catalog.versions,
    }


@operation("GET", "/local/unmatched")
def unmatched(service: Service, now: float) -> dict[str, Any]:
    return service.history.unmatched(0, now + 1e6)._asdict()


@operation("GET", "/local/sample")
def sample(
    service: Service, now: float, model_version: str | None = None, start: Time = None, end: Time = None
) -> bytes:
    from calmon.reports.export import pack_sample

    name = service.model_name(model_version)
    # By default recent traffic, since older days would blur a drift: the shortest span that has labels enough.
    settings, hours = service.config.refit, service.config.refit.hold_hours
    edges = service.window(name, start, end, hours)
    while not start and hours < 24 * settings.window_days and _labels(service, name, edges) < 5 * settings.min_labels:
        edges = service.window(name, start, end, hours := min(2 * hours, 24 * settings.window_days))
    window = labelled_window(service.history, service.pipeline.aggregator, name, edges)
    if not len(window.sample):
        raise CalmonError(f"{name} has no labelled request with usable scores in that range")
    return pack_sample(window.sample, f"{iso(edges[0] * HOUR)} to {iso(edges[1] * HOUR)}")


def _labels(service: Service, name: str, edges: tuple[int, int]) -> float:
    return service.history.cube(name, [], edges, flat=True).overall.labels.sum()


@operation("POST", "/local/backup")
def backup(service: Service, now: float, path: str) -> None:
    service.database.backup(Path(path))


@operation("GET", "/local/report")
def report(
    service: Service, now: float, model_version: str | None = None, start: Time = None, end: Time = None
) -> bytes:
    from calmon.dashboard.pages import report_page

    name = service.model_name(model_version)
    return report_page(service, now, name, service.window(name, start, end, 30 * 24), service.runtime()).encode()
