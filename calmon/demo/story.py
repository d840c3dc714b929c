"""A simulated manga shop, run through the real pipeline on a fast clock."""

import time
from collections.abc import Iterator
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
from calmon.schemas.times import HOUR, hour_of, iso

DRIFT = 1.6
HEALTHY_HOURS, DRIFTED_HOURS, STEP_HOURS = 48, 96, 3
_PER_HOUR = 800


def run_demo(monitor: Monitor, folder: Path, now: float) -> Iterator[Event]:
    """The story ends at `now`. Besides the loop's own events, it yields `step` for each stretch of traffic."""
    rng, simulator, pipeline = np.random.default_rng(7), Simulator(), monitor.pipeline
    start, events = (hour_of(now) - HEALTHY_HOURS - DRIFTED_HOURS) * HOUR, list[Event]()
    with monitor.registry.change(MODEL, start) as change:
        change.baseline(
            *baseline_of(simulator.validation(rng), MODEL, monitor.config, simulator.temperature, "temp_scaler_v1")
        )
    watch(monitor, events.append)
    parsers = [Parser(stream, monitor.config) for stream in ("inference", "feedback")]
    with Router.connect(folder, MODEL, poll_seconds=0.05, cache_dir=folder / "router-cache") as router:
        for hour in range(0, HEALTHY_HOURS + DRIFTED_HOURS, STEP_HOURS):
            begin, end = start + hour * HOUR, start + (hour + STEP_HOURS) * HOUR
            if hour == HEALTHY_HOURS:
                yield {
                    "time": iso(begin),
                    "type": "note",
                    "text": "Shoppers' questions drift. The router stays just as sure, and is right less often.",
                }
            times = np.sort(rng.uniform(begin, end, _PER_HOUR * STEP_HOURS))
            streams = simulated_records(simulator, router, rng, times, DRIFT if hour >= HEALTHY_HOURS else 1.0)
            chunks = [Chunk.of([msgspec.json.encode(record) for record in stream], "demo") for stream in streams]
            pipeline.apply(
                [parser.parse(chunk, pipeline.catalog, end) for parser, chunk in zip(parsers, chunks, strict=True)],
                end - 1,
            )
            monitor.loop.tick(end)
            yield from events
            events.clear()
            if router.calibrator_version != (active := pipeline.catalog.model(MODEL).active.calibrator_version):
                while router.calibrator_version != active:
                    time.sleep(0.01)
                yield {
                    "time": iso(end),
                    "type": "note",
                    "text": f"The router picked up {active}, T = {router.temperature:.2f}, without a restart.",
                }
            yield {"time": iso(end), "type": "step"}


def phases_of(monitor: Monitor) -> list[dict[str, Any]]:
    """The figures before the drift, during it, and after the swap."""
    span, last = (
        monitor.history.span(MODEL, monitor.loop.evaluated_at),
        monitor.catalog.model(MODEL).state.activations[-1],
    )
    assert span
    edges = sorted(
        [span[0], span[0] + HEALTHY_HOURS, hour_of(last.time) if last.kind == "promotion" else span[1], span[1]]
    )
    rows = records(series(monitor.history, monitor.catalog, MODEL, edges))
    return [{"phase": phase} | row for phase, row in zip(("healthy", "drifted", "after the swap"), rows, strict=True)]
