"""Hours from the start of each scenario to its alerts, beside a literal reading of `ece_high`. Medians over seeds."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.tools import scratch
from calmon.calibration.metrics import ece
from tests.support import scenarios
from tests.support.rig import BacktestEvents, Rig
from tests.support.traffic import HOUR, Traffic


def literal_page(traffic, hour):
    """The first midnight after the change at which ECE was over 0.05 two days running, overall or in a segment."""
    inference, feedback, _ = traffic.tables()
    rows = inference.drop_columns("logits").join(
        feedback.select(["request_id", "resolved_intent"]), "request_id", join_type="inner"
    )
    column = {name: np.array(rows[name]) for name in rows.column_names}
    day = np.unique(column["timestamp"].astype("U10"), return_inverse=True)[1]
    confidence, correct = column["calibrated_top_confidence"], column["top_intent"] == column["resolved_intent"]
    slices = [True] + [
        column[field] == value for field in ("text_language", "traffic_source") for value in set(column[field])
    ]
    over = np.array(
        [
            [ece(confidence[m := inside & (day == d)], correct[m]) > 0.05 for inside in slices]
            for d in range(day.max() + 1)
        ]
    )
    hours = (np.flatnonzero((over[1:] & over[:-1]).any(1)) + 2) * 24 - hour
    return hours[hours > 0].min(initial=10**6) if (hours > 0).any() else np.inf


def one_run(scenario, seed):
    hour = 72 + 12 * (seed % 2)
    traffic = scenarios.simulated(scenario, Traffic(hour + 120, seed=seed), hour)[0]
    with scratch() as folder:
        rig = Rig(folder).baseline(traffic)
        seen = BacktestEvents(rig.replay(traffic).events, traffic.start + hour * HOUR)
        rig.service.close()
    high = [alert["hour"] for alert in seen.alerts("ece_high", severity="page")]
    return {
        "first_ticket": seen.first(severity="ticket"),
        "first_page": seen.first(severity="page"),
        "ece_high": min(high, default=np.inf),
        "swap": min((run["hour"] for run in seen.swaps), default=np.inf),
        "retrain_needed": seen.first("retrain_needed"),
        "literal_page": literal_page(traffic, hour),
    }


def run(report, scale):
    seeds = range(max(round(5 * scale), 1))
    with ProcessPoolExecutor() as pool:
        for scenario in scenarios.NAMES:
            runs = list(pool.map(one_run, [scenario] * len(seeds), seeds))
            medians = {name: np.median([each[name] for each in runs]) for name in runs[0]}
            report(scenario, **{name: "never" if np.isinf(hours) else f"{hours:g}" for name, hours in medians.items()})
