"""A simulated manga shop, run through the real pipeline on a fast clock."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from calmon.backtest.events import Event, watch
from calmon.client.router import Router
from calmon.demo.simulator import MODEL, Simulator, simulated_records
from calmon.jobs.baseline import baseline_of
from calmon.jobs.monitor import Monitor
from calmon.monitor.reading.chunks import Chunk
from calmon.monitor.reading.parser import Parser
from calmon.reports.figures import records
from calmon.reports.hourly import series
from calmon.schemas.records import STREAMS
from calmon.schemas.times import HOUR, hour_of, iso

DRIFT = 1.6
"""The drift multiplies the honest temperature by this, which takes ECE well over its limit."""
HEALTHY_HOURS = 48
"""One window of the two-day rules, so that they start from a full one."""
DRIFTED_HOURS = 96
"""Time for the drift to last long enough for a swap, and for the alerts to resolve after it."""
STEP_HOURS = 3
"""The rules run this often, and not hourly, so that the demo takes seconds."""
_REQUESTS_PER_HOUR = 800  # a small shop, with labels enough for every rule
_SEED = 7  # any seed would do; a fixed one tells the same story each time
_POLL_SECONDS = 0.05  # the story waits for the router, so it polls far more often than a service would
_PHASES = ("healthy", "drifted", "after the swap")


def run_demo(monitor: Monitor, folder: Path, now: float) -> Iterator[Event]:
    """Play the story, which ends at `now`. It yields the loop's events, notes, and a `step` for each stretch."""
    rng = np.random.default_rng(_SEED)
    simulator = Simulator()
    start = (hour_of(now) - HEALTHY_HOURS - DRIFTED_HOURS) * HOUR
    baseline = baseline_of(simulator.validation(rng), MODEL, monitor.config, simulator.temperature, "temp_scaler_v1")
    with monitor.registry.change(MODEL, start) as change:
        change.baseline(*baseline)
    events: list[Event] = []
    watch(monitor, events.append)
    parsers = [Parser(stream, monitor.config) for stream in STREAMS]
    with Router.connect(folder, MODEL, poll_seconds=_POLL_SECONDS, cache_dir=folder / "router-cache") as router:
        for hour in range(0, HEALTHY_HOURS + DRIFTED_HOURS, STEP_HOURS):
            begin = start + hour * HOUR
            end = begin + STEP_HOURS * HOUR
            if hour == HEALTHY_HOURS:
                yield _note(begin, "Shoppers' questions drift. The router stays just as sure, and is right less often.")
            times = np.sort(rng.uniform(begin, end, _REQUESTS_PER_HOUR * STEP_HOURS))
            drift = DRIFT if hour >= HEALTHY_HOURS else 1.0
            _ingest(monitor, parsers, simulated_records(simulator, router, rng, times, drift), end)
            monitor.loop.tick(end)
            yield from events
            events.clear()
            yield from _wait_for_swap(monitor, router, end)
            yield {"time": iso(end), "type": "step"}


def phases_of(monitor: Monitor) -> list[dict[str, Any]]:
    """The figures before the drift, during it, and after the swap."""
    span = monitor.history.span(MODEL, monitor.loop.evaluated_at)
    assert span
    first, end = span
    last_step = monitor.catalog.model(MODEL).state.activations[-1]
    swapped = hour_of(last_step.time) if last_step.kind == "promotion" else end
    edges = sorted([first, first + HEALTHY_HOURS, swapped, end])
    rows = records(series(monitor.history, monitor.catalog, MODEL, edges))
    return [{"phase": phase} | row for phase, row in zip(_PHASES, rows, strict=True)]


def _ingest(monitor: Monitor, parsers: Sequence[Parser], streams: Sequence[Sequence[object]], end: float) -> None:
    """Store each stream's records, as received in the last second before `end`."""
    batches = []
    for parser, stream in zip(parsers, streams, strict=True):
        chunk = Chunk.of([msgspec.json.encode(record) for record in stream], "demo")
        batches.append(parser.parse(chunk, monitor.catalog, end))
    monitor.pipeline.apply(batches, end - 1)


def _wait_for_swap(monitor: Monitor, router: Router, now: float) -> Iterator[Event]:
    """If the router lacks the active calibrator, wait until it has it, and say so."""
    active = monitor.catalog.model(MODEL).active.calibrator_version
    if router.calibrator_version == active:
        return
    while router.calibrator_version != active:
        time.sleep(_POLL_SECONDS)
    yield _note(now, f"The router picked up {active}, T = {router.temperature:.2f}, without a restart.")


def _note(now: float, text: str) -> Event:
    return {"time": iso(now), "type": "note", "text": text}
