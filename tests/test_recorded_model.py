"""Logs built from a real DistilBERT router's logits. These run when its generator is beside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from calmon.schemas.times import parse_time
from tests.support import scenarios
from tests.support.expected import assert_same_hours
from tests.support.processes import Daemon, cli, cli_json, eventually
from tests.support.rig import BacktestEvents

SHARED = Path(__file__).resolve().parents[2] / "shared"
pytestmark = pytest.mark.skipif(
    not (SHARED / "traffic.py").exists(), reason="the recorded logits are not beside the checkout"
)

CASES = [
    *((name, ()) for name in scenarios.NAMES),
    ("novel-intents", ("--no-logits",)),
    ("overconfident", ("--no-logits",)),
]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        if metafunc.config.getoption("full"):
            runs = [(*case, seed, *when) for case in CASES for seed in range(1, 6) for when in ((14, 21), (3.5, 10))]
        else:
            runs = [(*case, i, 4 + i % 2 / 2, 10) for i, case in enumerate(CASES)]
        metafunc.parametrize(
            ("scenario", "flags", "seed", "drift_day", "days"),
            runs,
            ids=["-".join(map(str, (r[0], *r[1], *r[2:4]))) for r in runs],
        )


def generate(folder, scenario, *flags):
    subprocess.run([sys.executable, SHARED / "traffic.py", scenario, folder, *map(str, flags)], check=True)
    truth = json.loads((folder / "truth.json").read_text())
    named = ["--model-version", truth["model_version"], "--calibrator-version", truth["calibrator_version"]]
    cli(
        "baseline",
        folder / "validation.jsonl",
        "--classes",
        ",".join(truth["classes"]),
        "--temperature",
        truth["temperature"],
        *named,
    )
    return truth, ["--inference", folder / "inference.jsonl", "--feedback", folder / "feedback.jsonl"]


def test_scenario(tmp_path, scenario, flags, seed, drift_day, days):
    truth, logs = generate(tmp_path, scenario, *flags, "--seed", seed, "--drift-day", drift_day, "--days", days)
    timeline = BacktestEvents(cli_json("backtest", *logs), parse_time(truth["drift_starts"]))
    scenarios.check(scenario, timeline, truth["after"]["best_temperature"])
    if scenario == "biased-labels":
        cli("ingest", *logs)
        (row,) = cli_json("metrics", "--from", truth["drift_starts"])
        assert row["accuracy_estimate"] == pytest.approx(truth["after"]["accuracy"], abs=0.01)
        assert row["ece_estimate"] == pytest.approx(truth["after"]["ece"], abs=0.01)
        assert row["accuracy_labelled"] < 0.75
    (tmp_path / "inference.jsonl").unlink()


@pytest.mark.xdist_group("kafka")
@pytest.mark.parametrize("flags", [(), ("--messy",)], ids=["clean", "messy"])
@pytest.mark.parametrize("source", ["files", "http", "kafka"])
def test_hourly_equals_the_reference(tmp_path, request, source, flags):
    _, logs = generate(tmp_path, "novel-intents", "--days", 2, "--drift-day", 1, "--per-hour", 300, *flags)
    printed = subprocess.run(
        [sys.executable, SHARED / "reference.py", tmp_path], check=True, capture_output=True
    ).stdout
    expected = [json.loads(line) for line in printed.splitlines()]
    lines = [(tmp_path / f"{name}.jsonl").read_bytes().splitlines() for name in ("inference", "feedback")]
    if source == "files":
        cli("ingest", *logs)
        assert_same_hours(cli_json("hourly"), expected)
        return
    config = ""
    if source == "kafka":
        broker = request.getfixturevalue("broker")
        *topics, config = broker.topics()
        for topic, values in zip(topics, lines, strict=True):
            broker.send(topic, values)
    with Daemon(tmp_path / "calmon-state", config) as daemon:
        if source == "http":
            daemon.post("feedback", lines[1], 700)
            daemon.post("inferences", lines[0], 700)
        eventually(lambda: daemon.handled() == sum(map(len, lines)))
        assert_same_hours(cli_json("hourly"), expected)
