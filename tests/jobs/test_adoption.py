"""A swap counts only where there is a sign that it is served."""

import time

import pytest

from tests.support.processes import cli, cli_json
from tests.support.traffic import HOUR, MODEL, START, Traffic, drift_from, write_jsonl

LOGITS = ("logits",)
CONFIDENCES = ("top_intent", "calibrated_top_confidence", "second_intent", "second_confidence")


class Unnamed:
    """Drifted traffic whose records carry only `fields` as their scores, and no calibrator_version."""

    def __init__(self, fields, hours, start=START, **changes):
        self.fields = fields
        self.hours = hours
        self.start = start
        self.traffic = Traffic(hours, 200, 0.5, start=start, change=drift_from(0), **changes)

    def tables(self):
        inference, feedback, _ = self.traffic.tables()
        return inference.select(["timestamp", "request_id", "model_version", *self.fields]), feedback


def promoted(rig, fields):
    """A monitor that has paged and swapped, the time, and the refit's run."""
    drifted = Unnamed(fields, 120)
    monitor = rig().baseline(drifted.traffic)
    end = monitor.send(drifted)
    monitor.loop.tick(end)
    run = monitor.service.runs.latest[MODEL]
    assert run.outcome == "promoted"
    assert "ece_high" in monitor.firing()
    return monitor, end, run


def go_on(monitor, traffic):
    """Send more traffic and run the loop as the daemon does. Returns the model version's status."""
    end = monitor.send(traffic)
    monitor.service.catch_up(end)
    monitor.loop.tick(end)
    return monitor.call("GET", "/v1/status", end - 1)["models"][0]


@pytest.mark.parametrize("fields", [LOGITS, CONFIDENCES, LOGITS + CONFIDENCES])
def test_with_no_sign_the_page_stays_open_and_the_swap_is_not_repeated(rig, fields):
    monitor, end, _ = promoted(rig, fields)
    for day in range(4):
        status = go_on(monitor, Unnamed(fields, 24, end + day * 24 * HOUR))
        assert (status["adopted"], status["adoption_unknown"]) == (None, "no_sign")
        assert {"ece_high", "calibrator_not_adopted"} <= monitor.firing()
    assert "retrain_needed" not in monitor.firing()
    assert len(monitor.service.catalog.model(MODEL).state.activations) == 2
    (alert,) = [a for a in monitor.service.alert_store.alerts.values() if a.rule == "calibrator_not_adopted"]
    assert alert.value is None
    assert "calibrator_version" in alert.summary


def test_a_backtest_serves_what_it_promotes(rig):
    drifted = Unnamed(LOGITS, 168)
    events = rig().baseline(drifted.traffic).replay(drifted)
    assert events.swaps
    assert events.alerts("ece_high", "resolved")
    assert not events.alerts("calibrator_not_adopted")


def logs_around_a_swap(folder):
    """Ingest drifted logits and refit, which promotes. The files run a little past the present."""
    start = (time.time() // HOUR - 120) * HOUR
    healthy = Traffic(1)
    cli(*healthy.baseline_arguments(healthy.write(folder)))
    for name, table in zip(("inference", "feedback"), Unnamed(LOGITS, 122, start).tables(), strict=True):
        write_jsonl(table, folder / f"{name}.jsonl")
    cli("ingest", "--inference", folder / "inference.jsonl", "--feedback", folder / "feedback.jsonl")
    (run,) = cli_json("refit")
    assert run["outcome"] == "promoted"
    return run["calibrator_version"]


def model_status():
    return cli_json("status")[0]["models"][0]


def test_the_commands_say_that_adoption_is_unknown(tmp_path):
    logs_around_a_swap(tmp_path / "logs")
    assert model_status()["adopted"] is None
    assert "no sign" in cli("status").output
    assert [run["outcome"] for run in cli_json("refit")] == ["kept"]
