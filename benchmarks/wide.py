"""Many classes and many segment values, for cliffs: 14 days at 1,000 requests an hour."""

from benchmarks.stored import backtest, load, peak_megabytes, until_now, view_times
from benchmarks.tools import scratch
from tests.support.processes import Daemon, eventually
from tests.support.traffic import Traffic, simulator_of


def many_values(draw):
    draw.segments["text_language"] = draw.rng.integers(0, 500, len(draw.hours)).astype(str)


def run(report, scale):
    shapes = {f"{n:,} classes": Traffic(simulator=simulator_of(n)) for n in (10, 100, 1000)} | {
        "500 segment values": Traffic(change=many_values)
    }
    for name, traffic in shapes.items():

        def named(what, name=name, **figures):
            report(f"{name}; {what}", **figures)

        stamped = until_now(int(1000 * scale), 14 * 24, traffic=traffic)
        with scratch() as folder:
            state = load(named, folder, stamped, traffic=traffic)
            backtest(named, folder, stamped, state)
            with Daemon(state) as daemon:
                eventually(lambda daemon=daemon: daemon.get("/v1/runs"), 300, every=1)
                named(
                    "daemon",
                    slowest_view_ms=1e3 * max(map(min, view_times(daemon, 3).values())),
                    MB=peak_megabytes(daemon),
                )
