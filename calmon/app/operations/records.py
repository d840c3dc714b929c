"""Records going in and out: loading, exports, samples and the quarantine."""

from functools import partial
from typing import Any

import msgspec

from calmon.app.operations.operation import Limit, Time, operation
from calmon.app.service import Service
from calmon.data.parsed import Parsed
from calmon.errors import CalmonError
from calmon.monitor import quarantine
from calmon.monitor.labelled import labelled_window
from calmon.monitor.reading.parser import Parser
from calmon.schemas.records import STREAMS, Counts
from calmon.schemas.responses import QuarantinedRecord
from calmon.schemas.times import HOUR, iso

# Well past `limits.FUTURE_HOURS`, so that every stored label counts, however it is dated.
_FAR_FUTURE_SECONDS = 1e6
# The toolbox cross-validates calibrators with many parameters, so it wants more labels than a refit's least.
_SAMPLE_LABELS_FACTOR = 5


@operation("GET", "/v1/export")
def export(
    service: Service, now: float, model_version: str | None = None, start: Time = None, end: Time = None
) -> bytes:
    """The labelled requests of a range, by default the refit window, as Parquet."""
    from calmon.reports.export import export_labelled

    name = service.model_name(model_version)
    edges = service.window(name, start, end, 24 * service.config.refit.window_days)
    return export_labelled(service.history, service.catalog, service.pipeline.settings, name, *edges)


@operation("POST", "/v1/quarantine/list")
def list_quarantine(service: Service, now: float, limit: Limit = 50) -> list[QuarantinedRecord]:
    """The latest rejected records. They are whole and may hold users' text, so this takes the write token."""
    return msgspec.convert(quarantine.listing(service.database, limit), list[QuarantinedRecord])


@operation("POST", "/v1/quarantine/replay")
def replay_quarantine(service: Service, now: float) -> Counts:
    """Read the rejected records again under the current config. Those that still fail stay."""
    pipeline = service.pipeline
    parsers: dict[str, Parser] = {stream: Parser(stream, service.config) for stream in STREAMS}
    total = Counts()
    with pipeline.database.lock:
        for stream, chunk, ids in quarantine.held_chunks(pipeline.database):
            parsed = parsers[stream].parse(chunk, pipeline.catalog, now)
            total += pipeline.apply([parsed], now, partial(quarantine.release, ids=ids), replayed=True)[stream]
    return total


@operation("POST", "/local/ingest")
def ingest(service: Service, now: float, batches: list[bytes]) -> dict[str, Counts]:
    """Store batches that a command has parsed and packed."""
    return service.pipeline.apply([Parsed.unpack(batch) for batch in batches], now)


@operation("GET", "/local/unmatched")
def unmatched(service: Service, now: float) -> dict[str, Any]:
    """How many labels have no request, with examples of both kinds of id."""
    return service.history.unmatched(0, now + _FAR_FUTURE_SECONDS)._asdict()


@operation("GET", "/local/sample")
def sample(
    service: Service, now: float, model_version: str | None = None, start: Time = None, end: Time = None
) -> bytes:
    """The weighted labels of a range, packed for the toolbox; by default those of recent traffic."""
    from calmon.reports.samples import pack_sample

    name = service.model_name(model_version)
    if start:
        edges = service.window(name, start, end, service.config.refit.hold_hours)
    else:
        edges = _recent_window(service, name, end)
    window = labelled_window(service.history, service.pipeline.aggregator, name, edges)
    if not len(window.sample):
        raise CalmonError(f"{name} has no labelled request with usable scores in that range")
    return pack_sample(window.sample, f"{iso(edges[0] * HOUR)} to {iso(edges[1] * HOUR)}")


def _recent_window(service: Service, name: str, end: str | None) -> tuple[int, int]:
    """Double a window until it has labels enough. Older days than it needs would blur a drift."""
    settings = service.config.refit
    most_hours = 24 * settings.window_days
    hours = settings.hold_hours
    while True:
        edges = service.window(name, None, end, hours)
        labels = service.history.cube(name, [], edges, flat=True).overall.labels.sum()
        if hours >= most_hours or labels >= _SAMPLE_LABELS_FACTOR * settings.min_labels:
            return edges
        hours = min(2 * hours, most_hours)
