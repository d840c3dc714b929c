"""A daemon with 30 days stored at the usual rate."""

import json
import os
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.tools import USUAL_PER_HOUR, Stamped, calmon, new_state, scratch
from calmon.dashboard.pages import VIEWS, path_of
from tests.support.processes import Daemon, eventually
from tests.support.rig import record
from tests.support.traffic import HOUR, Traffic, lines_of


def load(report, folder, stamped, name="state", traffic=None):
    state = new_state(folder, name, traffic)
    result = calmon(
        "ingest",
        "--inference",
        "-",
        "--feedback",
        stamped.write_labels(folder),
        "--state",
        state,
        feed=stamped.stream(0),
    )
    size = (state / "calmon.duckdb").stat().st_size
    report(
        f"ingest of {stamped.requests:,} requests, made as it goes",
        per_second=stamped.events / result.seconds,
        MB=result.megabytes,
        bytes_an_event=size / stamped.events,
    )
    refit = calmon("refit", "--dry-run", "--json", "--state", state)
    report(
        "refit, as a whole command",
        seconds=refit.seconds,
        MB=refit.megabytes,
        outcome=json.loads(refit.output)["outcome"],
    )
    return state


def backtest(report, folder, stamped, state):
    logs = ["--inference", "-", "--feedback", folder / "feedback.jsonl"]
    result = calmon("backtest", *logs, "--state", state, feed=stamped.stream(0))
    report("backtest", seconds=result.seconds, MB=result.megabytes)


def until_now(per_hour, hours, **options):
    return Stamped(per_hour, hours, (int(time.time() // HOUR) - hours) * HOUR, **options)


def seconds_of(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def view_times(daemon, tries):
    paths = [f"{path_of(view)}?range=30d" for view in VIEWS] + ["/?range=30d&field=text_language&value=ja", "/metrics"]
    return {
        path: [seconds_of(lambda path=path: daemon.http.get(path).raise_for_status()) for _ in range(tries)]
        for path in paths
    }


def cpu_seconds(daemon):
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(daemon):
    return int(Path(f"/proc/{daemon.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


class LiveTraffic(threading.Thread):
    """Posts ten times the usual rate, five times a second, and keeps how long each acknowledgement took."""

    def __init__(self, daemon):
        super().__init__()
        self.target, self.stop, self.waits = daemon, threading.Event(), []
        self.streams = [
            lines_of(table)
            for table in Traffic(0.2, 10 * USUAL_PER_HOUR, start=time.time() - HOUR / 4, delay_hours=0).tables()[:2]
        ]

    def run(self):
        while not self.stop.wait(0.2):
            done = len(self.waits)
            self.waits.append(
                seconds_of(
                    lambda done=done: self.target.post("inferences", self.streams[0][10 * done : 10 * done + 10])
                )
            )
            self.target.post("feedback", self.streams[1][done : done + 1])


def visible_after(daemon, name):
    """Seconds from posting a request until the dashboard, which never forces the join, shows it."""
    start = time.perf_counter()
    daemon.post("inferences", [json.dumps(record(name, timestamp=time.time(), model_version=name)).encode()])
    eventually(lambda: daemon.http.get("/runbooks", params={"model": name}).is_success, every=0.05)
    return time.perf_counter() - start


def run(report, scale):
    with (
        scratch() as folder,
        Daemon(load(report, folder, until_now(int(USUAL_PER_HOUR * scale), 30 * 24 - 1))) as daemon,
    ):
        eventually(lambda: daemon.get("/v1/runs"), 120, every=1)
        time.sleep(5)
        before = cpu_seconds(daemon)
        time.sleep(120 * scale)
        report("idle", percent_of_a_core=100 * (cpu_seconds(daemon) - before) / (120 * scale))
        live = LiveTraffic(daemon)
        live.start()
        try:
            for path, times in view_times(daemon, 20).items():
                report(f"GET {path}", p95_ms=1e3 * float(np.quantile(times, 0.95)))
            report(
                "event to visible",
                p95_seconds=float(np.quantile([visible_after(daemon, f"probe{i}") for i in range(20)], 0.95)),
            )
            done = len(live.waits)
            seconds = seconds_of(lambda: daemon.http.post("/v1/refit", json={"dry_run": True}).raise_for_status())
            report(
                "refit in the daemon",
                seconds=seconds,
                slowest_post_meanwhile_ms=1e3 * max(live.waits[done:], default=0.0),
            )
        finally:
            live.stop.set()
            live.join()
        report("daemon", MB=peak_megabytes(daemon))
