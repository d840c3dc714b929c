"""Whose a label is: across models, versions and reused ids."""

import json
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from calmon.schemas.records import Counts
from tests.support.processes import cli
from tests.support.rig import label, record, scored
from tests.support.traffic import HOUR, MODEL, START, Traffic, write_jsonl

DAY = 24 * HOUR
FRAUD = {"model_version": "fraud_v1", "top_intent": "fraud", "second_intent": "legit"}


def accuracies(monitor):
    return {row["model_version"]: (row["labels"], row["accuracy_labelled"]) for row in monitor.metrics()}


def two_models(monitor):
    return monitor.baseline().baseline(classes=("legit", "fraud"), model="fraud_v1")


@pytest.mark.parametrize("order", ["brl", "blr", "rlb", "lrb", "rl", "lr"])
def test_two_models_that_score_one_id_each_keep_their_own_label(rig, order):
    monitor = rig()
    steps = {
        "b": lambda: two_models(monitor),
        "r": lambda: [monitor.add("inference", [each]) for each in (record(second_intent="b"), record(**FRAUD))],
        "l": lambda: [monitor.add("feedback", [label(intent=name)]) for name in ("a", "fraud")],
    }
    for step in order:
        steps[step]()
    assert accuracies(monitor) == {MODEL: (1, 1), "fraud_v1": (1, 1)}
    monitor.add("feedback", [label(intent="legit")])
    assert accuracies(monitor) == {MODEL: (1, 1), "fraud_v1": (1, 0)}


def test_another_models_label_waits_for_its_own_request(rig):
    monitor = two_models(rig())
    monitor.add("inference", [record()])
    monitor.add("feedback", [label(intent="fraud")])
    assert accuracies(monitor) == {MODEL: (0, None)} and monitor.status()["labels"]["unmatched"] == 1


def test_a_label_that_either_model_could_own_is_set_aside_unless_it_says_whose_it_is(rig):
    monitor = two_models(rig())
    monitor.add("inference", [record(), record(**FRAUD), record("alone")])
    monitor.add("feedback", [label(intent="gift_wrap"), label("alone", "gift_wrap")])
    assert accuracies(monitor) == {MODEL: (1, 0), "fraud_v1": (0, None)}
    assert monitor.status()["labels"]["set_aside"] == 1
    monitor.add("feedback", [label(intent="gift_wrap", model_version=MODEL)])
    assert accuracies(monitor) == {MODEL: (2, 0), "fraud_v1": (0, None)}


def test_declared_models_may_have_the_same_classes(rig):
    declared = '[models.spam]\nversions = ["spam_*"]\n[models.abuse]\nversions = ["abuse_v1"]'
    monitor = rig()
    versions = {"spam_v1": "a", "spam_v2": "a", "abuse_v1": "b"}
    for version in versions:
        monitor.baseline(model=version)
    monitor.add("inference", [record(model_version=version, top_intent=top) for version, top in versions.items()])
    monitor.add("feedback", [label(intent="a", model_version="spam_v1"), label(intent="b", model="abuse")])
    assert accuracies(monitor)["spam_v1"] == (1, 0)
    monitor.restart(declared)
    assert accuracies(monitor) == dict.fromkeys(versions, (1, 1))


def test_a_version_that_adds_a_class_shares_its_models_labels(rig):
    monitor = two_models(rig()).baseline(classes=("a", "b", "c", "d"), model="v2")
    monitor.add("inference", [record(), record(model_version="v2", top_intent="d"), record(**FRAUD)])
    monitor.add("feedback", [label(intent="d", model="not a model")])
    assert accuracies(monitor) == {MODEL: (1, 0), "v2": (1, 1), "fraud_v1": (0, None)}


def counted(traffic):
    """The traffic's tables, with ids that count from 1."""
    inference, feedback, _ = traffic.tables()
    number = {name: str(i) for i, name in enumerate(inference["request_id"].to_pylist(), 1)}
    return [
        table.drop_columns("request_id").append_column(
            "request_id", pa.array(number[name] for name in table["request_id"].to_pylist())
        )
        for table in (inference, feedback)
    ]


@pytest.mark.parametrize("restarted_as", [MODEL, "next_release"])
def test_a_counter_that_restarts_adds_traffic_and_leaves_the_past_alone(rig, restarted_as):
    first = Traffic(60, 150, 0.9, delay_hours=0.01)
    monitor = rig().baseline(first).baseline(first, model="next_release")
    for stream, table in zip(("inference", "feedback"), counted(first), strict=True):
        monitor.add(stream, table, START + 60 * HOUR)
    past = monitor.hourly()
    requests, labels = counted(first.but(start=START + 61 * HOUR, seed=1, model=restarted_as))
    now = START + 121 * HOUR
    assert monitor.add("inference", requests, now) == Counts(stored=9000)
    monitor.add("feedback", labels, now)
    assert monitor.hourly()[:60] == past and sum(row["requests"] for row in monitor.hourly()) == 18_000
    assert monitor.status()["labels"]["set_aside"] == len(labels)
    monitor.loop.tick(now)
    assert "ids_reused" in monitor.firing() and {run.outcome for run in monitor.service.runs.recent()} == {"kept"}


def test_two_replicas_with_the_same_ids_both_count(rig):
    monitor, traffic = rig(), Traffic(2, 500, 0.5)
    sent = [counted(traffic.but(seed=seed)) for seed in (1, 2)]
    for requests, labels in sent * 2:
        monitor.add("inference", requests), monitor.add("feedback", labels)
    (row,) = monitor.metrics()
    assert row["requests"] == 2000
    assert row["accuracy_labelled"] is None or row["accuracy_labelled"] > 0.75
    assert monitor.status()["labels"]["set_aside"] > 0.9 * sum(len(labels) for _, labels in sent)


def test_check_and_ingest_say_that_ids_are_reused():
    tables = [counted(Traffic(2, 200, 0.5, seed, START + seed * DAY)) for seed in (0, 1)]
    for name, parts in zip(("log", "labels"), zip(*tables, strict=True), strict=True):
        write_jsonl(pa.concat_tables(parts), name)
    logs = ["--inference", "log", "--feedback", "labels"]
    assert "ids are reused: 50.0%" in cli("check", *logs).stderr
    assert "ids are reused" in cli("ingest", *logs).stderr
    Path("twice").write_text(f"{json.dumps(record())}\n" * 2)
    assert "reused" not in cli("check", "--inference", "twice").stderr


@pytest.mark.parametrize(
    ("again", "requests"),
    [
        ({}, 1),
        ({"timestamp": START + 30}, 1),
        ({"logits": np.float32([2.123456789, 0.5, 0]).tolist()}, 1),
        ({"logits": {"c": 0, "a": 2.123456789, "b": 0.5}}, 1),
        ({"logits": ..., "top_intent": "a", "calibrated_top_confidence": 0.76}, 1),
        ({"calibrator_version": "newer", "top_intent": "a", "calibrated_top_confidence": 0.6, "margin": 0.3}, 1),
        ({"timestamp": START + HOUR}, 2),
        ({"logits": [2.2, 0.5, 0]}, 2),
        ({"logits": [0.5, 2.123456789, 0]}, 2),
    ],
)
def test_a_repeat_gives_the_same_answer_at_about_the_same_time(rig, again, requests):
    monitor, first = rig().baseline(), scored(timestamp=START, logits=[2.123456789, 0.5, 0])
    monitor.add("inference", [first])
    second = {name: value for name, value in (first | again).items() if value is not ...}
    assert monitor.add("inference", [second]) == Counts(stored=requests - 1, repeated=2 - requests)
    assert sum(row["requests"] for row in monitor.hourly()) == requests


@pytest.mark.parametrize("minutes", [(0, 8, 16), (0, 16, 8), (16, 8, 0), (8, 16, 0), (16, 0, 8)])
def test_a_chain_of_retries_is_one_request_in_any_order(rig, minutes):
    monitor = rig()
    monitor.add("feedback", [label(timestamp=START + 2 * HOUR)])
    for minute in minutes:
        monitor.add("inference", [record(timestamp=START + (50 + minute) * 60)])
    assert [(row["window_start"], row["requests"], row["labels"]) for row in monitor.hourly()] == [
        ("2025-01-01T00:00:00Z", 1, 1)
    ]


def test_a_random_id_is_the_same_request_for_a_shadow_that_runs_the_next_day(rig):
    monitor, name = rig(), str(uuid.UUID(int=7))
    monitor.add(
        "inference", [record(name, timestamp=START), record(name, timestamp=START + DAY, model_version="shadow")]
    )
    monitor.add("feedback", [label(name, timestamp=START + HOUR)])
    assert accuracies(monitor) == {MODEL: (1, 1), "shadow": (1, 1)}


def test_a_label_that_names_its_version_finds_it_among_reused_ids(rig):
    monitor = rig()
    monitor.add("inference", [record(timestamp=START), record(timestamp=START + DAY, model_version="v2")])
    monitor.add("feedback", [label(timestamp=START + DAY + HOUR, model_version="v2")])
    assert accuracies(monitor) == {MODEL: (0, None), "v2": (1, 1)}


def test_one_id_for_every_request_blocks_nothing(rig):
    monitor, traffic = rig(), Traffic(10, 2000, 0.5)
    for stream, table in zip(("inference", "feedback"), traffic.tables(), strict=False):
        table = table.drop_columns("request_id").append_column("request_id", pa.repeat("same", len(table)))
        for half in (table[: len(table) // 2], table[len(table) // 2 :]):
            monitor.add(stream, half)
    (row,) = monitor.metrics()
    assert row["requests"] > 19_500 and row["labels"] == 0


@pytest.mark.parametrize("order", ["rsl", "lrs", "rls"])
def test_a_model_with_no_baseline_and_no_class_names_keeps_its_labels_to_itself(rig, order):
    monitor = rig().baseline()
    steps = {
        "r": lambda: monitor.add("inference", [record()]),
        "s": lambda: monitor.add("inference", [scored(model_version="fraud_v1", score=0.9)]),
        "l": lambda: [monitor.add("feedback", [label(intent=name)]) for name in ("a", "fraud")],
    }
    for step in order:
        steps[step]()
    assert accuracies(monitor)[MODEL] == (1, 1)


def test_a_new_class_reaches_its_model_once_the_other_version_turns_out_to_be_of_it(rig):
    monitor = rig().baseline()
    monitor.add("inference", [record(), scored(model_version="v2", logits=[2, 0, 0])])
    monitor.add("feedback", [label(intent="brand_new")])
    monitor.baseline(model="v2")
    assert accuracies(monitor) == {MODEL: (1, 0), "v2": (1, 0)}


@pytest.mark.parametrize(
    ("request_id", "hours_early", "joins"), [("r1", 9, True), ("r1", 72, False), (str(uuid.UUID(int=7**40)), 72, True)]
)
def test_a_label_from_days_before_a_counters_request_is_an_earlier_requests(rig, request_id, hours_early, joins):
    monitor = rig().baseline()
    monitor.add("inference", [record(request_id, timestamp=START + 100 * HOUR)])
    monitor.add("feedback", [label(request_id, timestamp=START + (100 - hours_early) * HOUR + 7)])
    assert accuracies(monitor)[MODEL][0] == joins


def test_a_release_that_restarts_its_counter_at_once_takes_no_earlier_label(rig):
    monitor = rig().baseline().baseline(model="v2")
    monitor.add("inference", [record(timestamp=START), record(timestamp=START + 600, model_version="v2")])
    monitor.add("feedback", [label(timestamp=START + 60)])
    assert accuracies(monitor) == {MODEL: (1, 1), "v2": (0, None)}


def test_a_date_in_another_time_zone_does_not_give_a_reused_ids_label_to_the_earlier_request(rig):
    monitor = rig('[input]\ntime_zone = "Asia/Tokyo"').baseline()
    monitor.add("inference", [record(), record(timestamp="2025-01-04T03:00:00Z", top_intent="b")])
    monitor.add("feedback", [label(timestamp="2025-01-01T00:31:07Z"), label(intent="b", timestamp="2025-01-04")])
    assert accuracies(monitor) == {MODEL: (1, 1)}
