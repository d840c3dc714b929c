"""How often the published 95% intervals on accuracy and ECE hold the truth, under each condition.

There are two truths. A window's own is that of all its requests, labelled or not. The long-run one is the model's, from
years of the same traffic. Each has an interval of its own, and the width is the first's. A week ends on each day, so
weeks overlap, and their shares are rougher than they look.
"""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pyarrow.compute as pc

from benchmarks.healthy import CONDITIONS, CONFIG, healthy_traffic
from benchmarks.tools import scratch
from calmon.calibration.metrics import ece
from calmon.calibration.scores import softmax
from calmon.schemas.times import DAY, iso
from tests.support.rig import Rig

WINDOWS = 60
PAST_DAYS = 28  # come before the first window's end, for calmon to learn from
WINDOW_DAYS = {"day": 1, "week": 7}
# Until nearly all of a window's labels have come. Other kinds take under a day.
WAIT_DAYS = {"errors-first": 7, "errors-last": 7, "weekly": 9, "slow": 28, "fraud": 31, "very-slow": 50}
NEWEST = ("errors-first", "errors-last")
"""These are also measured with no wait, when their labels mislead the most."""


class Truth:
    """The true figures of some simulated traffic."""

    def __init__(self, traffic):
        draw = traffic.draw()
        probabilities = softmax(draw.logits / traffic.simulator.temperature)
        self.days = draw.hours / 24
        self.correct = probabilities.argmax(1) == draw.truth
        binary = probabilities.shape[1] == 2
        self.predicted = probabilities[:, 1] if binary else probabilities.max(1)
        self.happened = draw.truth == 1 if binary else self.correct

    def between(self, first_day, end_day):
        rows = slice(*self.days.searchsorted([first_day, end_day]))
        return {"accuracy": self.correct[rows].mean(), "ece": ece(self.predicted[rows], self.happened[rows])}


class Feed:
    """Hands logs to a store as they would have come."""

    def __init__(self, rig, traffic):
        self.rig = rig
        self.waiting = dict(zip(("inference", "feedback"), traffic.tables(), strict=False))

    def advance(self, now):
        for stream, table in self.waiting.items():
            # Both tables are in order of time. Without its Z, a time sorts before all those of its second.
            due = pc.sum(pc.less(table["timestamp"], iso(now).removesuffix("Z"))).as_py()
            if due:
                self.rig.add(stream, table[:due], now)
                self.waiting[stream] = table[due:]
        self.rig.loop.evaluate(now)


def tally(counts, row, truths):
    counts["windows"] += 1
    if not row["accuracy_estimate_interval"] or not row["ece_estimate_interval"]:
        return
    counts["published"] += 1
    for figure in ("accuracy", "ece"):
        low, high = row[f"{figure}_estimate_interval"]
        counts[f"{figure} width"] += high - low
        for name, truth in truths.items():
            low, high = row[f"{figure}_{'estimate' if name == 'own' else 'long_run'}_interval"]
            counts[f"{figure} {name}"] += int(low <= truth[figure] <= high)


def one_condition(condition, newest, windows):
    ends = range(PAST_DAYS, PAST_DAYS + windows)
    days = ends[-1] + (0 if newest else WAIT_DAYS.get(condition, 1))
    traffic = healthy_traffic(condition, days, per_hour=100, label_rate=0.3)
    truth = Truth(traffic)
    long_run = Truth(healthy_traffic(condition, 1000, per_hour=10, label_rate=0, seed=1)).between(0, np.inf)
    counts = {name: Counter() for name in WINDOW_DAYS}
    with scratch() as folder:
        rig = Rig(folder, CONFIG).baseline(traffic)
        feed = Feed(rig, traffic)
        for end in ends:
            now = traffic.start + DAY * (end if newest else days)
            if newest or end == ends[0]:
                feed.advance(now)
            for name, length in WINDOW_DAYS.items():
                window = {"from": iso(traffic.start + DAY * (end - length)), "to": iso(traffic.start + DAY * end)}
                (row,) = rig.call("GET", "/v1/metrics", now, **window)
                tally(counts[name], row, {"own": truth.between(end - length, end), "long-run": long_run})
        rig.service.close()
    return counts


def shares(counts):
    """Each is of the windows that have intervals."""
    published = counts["published"]
    names = [f"{figure} {part}" for figure in ("accuracy", "ece") for part in ("own", "long-run", "width")]
    return {"published": published / counts["windows"]} | {
        name: counts[name] / published for name in names if published
    }


def run(report, scale):
    windows = max(round(WINDOWS * scale), 1)
    cases = [(condition, False) for condition in CONDITIONS] + [(condition, True) for condition in NEWEST]
    total = {name: Counter() for name in WINDOW_DAYS}
    with ProcessPoolExecutor() as pool:
        runs = [pool.submit(one_condition, *case, windows) for case in cases]
        for (condition, newest), finished in zip(cases, runs, strict=True):
            for name, counts in finished.result().items():
                report(f"{condition}, {'the newest' if newest else 'a'} {name}", **shares(counts))
                total[name].update(counts)
    for name, counts in total.items():
        report(f"all {counts['windows']} {name}s", **shares(counts))
