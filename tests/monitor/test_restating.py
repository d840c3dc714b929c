"""What was logged stays apart from what calmon worked out, so a correction gives the figures of a fresh state."""

import pytest

from tests.support.expected import assert_same_hours
from tests.support.processes import cli, cli_json
from tests.support.rig import label, scored
from tests.support.traffic import HOUR, MODEL, START, Traffic, write_jsonl

TRAFFIC = Traffic(6, 300, 0.8)
CLASSES = ",".join(TRAFFIC.simulator.classes)
SCALARS = (
    "requests",
    "labels",
    "coverage",
    "avg_top_confidence",
    "avg_margin",
    "ece_estimate",
    "accuracy_estimate",
    "nll",
)


@pytest.fixture
def logs():
    inference, feedback, _ = TRAFFIC.tables()
    write_jsonl(inference.select(["timestamp", "request_id", "model_version", "logits"]), "log")
    write_jsonl(feedback, "labels"), write_jsonl(TRAFFIC.validation(), "validation")
    return ["--inference", "log", "--feedback", "labels"]


def baseline(state, *arguments, file="validation"):
    cli("baseline", file, "--model-version", MODEL, "--state", state, *arguments)


def hours(state):
    return [{name: row[name] for name in ("window_start", *SCALARS)} for row in cli_json("hourly", "--state", state)]


@pytest.mark.parametrize("mistake", ["temperature", "class order", "policy"])
def test_a_corrected_baseline_restates_history(logs, tmp_path, mistake):
    right = ["--classes", CLASSES, "--temperature", 1.6]
    if mistake == "temperature":
        baseline("corrected", "--classes", CLASSES, "--temperature", 3)
    elif mistake == "policy":
        (tmp_path / "strict.toml").write_text("[policy]\nthreshold = 0.99")
        baseline("corrected", *right, "--config", "strict.toml")
    else:  # labels that are indices cannot show that the names are in the wrong order
        indices = [TRAFFIC.simulator.classes.index(name) for name in TRAFFIC.validation()["label"].to_pylist()]
        write_jsonl(TRAFFIC.validation().drop_columns("label").append_column("label", [indices]), "indexed")
        baseline("corrected", *right, "--classes", ",".join(TRAFFIC.simulator.classes[::-1]), file="indexed")
    baseline("fresh", *right)
    for state in ("corrected", "fresh"):
        cli("ingest", *logs, "--state", state)
    assert hours("corrected") != hours("fresh")
    baseline("corrected", *right, "--replace")
    assert_same_hours(hours("corrected"), hours("fresh"))


def test_a_score_on_a_bin_edge_or_a_threshold_stays_there(rig):
    monitor = rig().baseline(classes=("no", "yes"))
    monitor.add("inference", [scored(i, score=score) for i, score in enumerate((0.7, 0.8, 0.2))])
    (row,) = monitor.hourly()
    assert row["confidence_histogram"][7:9] == [1, 2] and row["coverage"] == pytest.approx(2 / 3)


def test_a_swap_restates_the_requests_that_are_dated_after_it(rig):
    """They log only scores, so they count as the old calibrator's until there is a sign of the new one."""
    monitor = rig().baseline()
    monitor.add("inference", [scored(hour, timestamp=START + hour * HOUR, logits=[2, 0, 0]) for hour in (1, 3)])
    monitor.add("feedback", [label(3, "a")])
    monitor.promote(temperature=4, now=START + 2 * HOUR)
    monitor.add("feedback", [label(3, "b")])
    before, after = monitor.hourly()
    assert (before["avg_top_confidence"], after["avg_top_confidence"]) == pytest.approx((0.787, 0.787), abs=1e-3)
    assert (after["labels"], after["ece_labelled"]) == (1, pytest.approx(0.787, abs=1e-3))
    (model,) = monitor.pipeline.catalog.versions.values()
    monitor.service.adoption_signs.confirm(model.name, model.state.activations[-1], START + 2 * HOUR)
    before, after = monitor.hourly()
    assert (before["avg_top_confidence"], after["avg_top_confidence"]) == pytest.approx((0.787, 0.452), abs=1e-3)
    assert (after["labels"], after["ece_labelled"]) == (1, pytest.approx(0.452, abs=1e-3))
