import json
from unittest.mock import ANY

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calmon.errors import CalmonError
from calmon.jobs.retention import compact
from calmon.monitor.reading.keys import keys_of
from calmon.monitor.sum_updates import SumUpdates
from calmon.schemas import limits
from calmon.schemas.records import Counts
from tests.support.expected import assert_same_hours, expected_hours
from tests.support.rig import LATER, Rig, label, record, scored
from tests.support.traffic import START, Traffic


def test_hours_equal_an_independent_calculation(rig, tmp_path):
    traffic, monitor = Traffic(30, 300), rig()
    monitor.baseline(traffic).send(traffic)
    assert_same_hours(monitor.hourly(), expected_hours(traffic.write(tmp_path)))


requests = st.builds(
    lambda key, model, hour, top, confidence, language, logits: record(
        key,
        model_version=model,
        timestamp=START + 3000 + hour * 400,
        top_intent=top if model != "fraud" else f"fraud_{top}",
        calibrated_top_confidence=confidence,
        text_language=language,
        logits=logits if key % 2 else None,
    ),
    st.integers(0, 6),
    st.sampled_from(["simulated_v1", "simulated_v1", "shadow", "fraud"]),
    st.sampled_from([0, 1, 2, 3, 20]),
    st.sampled_from("abc"),
    st.sampled_from([0.0, 0.7, 0.7, 0.85, 1.0]),
    st.sampled_from(["en", "ja", None]),
    st.sampled_from([[1.0, 2.0, 0.5], [3.0, 0.0, 0.0]]),
)
labels = st.builds(
    lambda key, intent, second, source: label(str(key), intent, timestamp=START + second, label_source=source),
    st.integers(0, 7),
    st.sampled_from(["a", "b", "new", "fraud_a"]),
    st.sampled_from([3001, 3002, 4000, 20_000]),
    st.sampled_from(["audit", "complaint"]),
)
events = st.lists(
    st.one_of(st.tuples(st.just("inference"), requests), st.tuples(st.just("feedback"), labels)),
    min_size=4,
    max_size=30,
)


def all_sums(monitor):
    statement = (
        "SELECT hour, model_version, calibrator, field, value, cell, "
        "round(sum(COLUMNS(* EXCLUDE (hour, model_version, calibrator, "
        "field, value, cell, merged))), 8) FROM sums GROUP BY ALL"
    )
    return {
        row[:6]: pytest.approx(row[6:], abs=1e-7) for row in monitor.pipeline.database.rows(statement) if any(row[6:])
    }


@settings(max_examples=40)
@given(events, st.randoms(use_true_random=True))
def test_order_batching_repeats_and_restarts_change_nothing(tmp_path_factory, events, random):
    config = '[labels]\nexclude_sources = ["complaint"]'
    plain, messy = (Rig(tmp_path_factory.mktemp("state"), config).baseline() for _ in range(2))
    plain.pipeline.apply(
        [plain.parse(stream, [r for s, r in events if s == stream]) for stream in ("inference", "feedback")], LATER
    )
    sent = events + random.choices(events, k=5)
    random.shuffle(sent)
    while sent:
        batch, sent = sent[: (size := random.randint(1, 12))], sent[size:]
        messy.service.inbox.stage(
            [messy.parse(stream, [r for s, r in batch if s == stream]) for stream in ("feedback", "inference")], LATER
        )
        random.choice(
            [
                messy.restart,
                lambda: compact(messy.pipeline.database, 0),
                *[lambda: messy.service.inbox.join_waiting(LATER)] * 3,
            ]
        )()
    messy.service.inbox.join_waiting(LATER)
    assert {key: value.expected for key, value in all_sums(messy).items()} == all_sums(plain)
    distinct = [r for s, r in events if s == "inference"]
    ids = {(r["request_id"], r["model_version"]) for r in distinct}
    assert len(ids) <= sum(row["requests"] for row in messy.hourly()) <= len(distinct)
    assert messy.status()["labels"] == plain.status()["labels"] | {"matched": ANY, "delay_seconds_sum": ANY}
    with messy.pipeline.database.write() as transaction:
        SumUpdates(transaction, messy.pipeline.aggregator, 0).restate(None)
    assert {key: value.expected for key, value in all_sums(messy).items()} == all_sums(plain)
    plain.service.close(), messy.service.close()


def test_one_label_joins_every_version_and_a_later_one_replaces_it(rig):
    monitor = rig()
    monitor.add("feedback", [label(intent="a")])
    monitor.add("inference", [record(), record(model_version="canary", top_intent="b")])
    assert {row["model_version"]: row["accuracy_labelled"] for row in monitor.hourly()} == {
        "simulated_v1": 1,
        "canary": 0,
    }
    assert monitor.add("feedback", [label(intent="c"), label(intent="b")]) == Counts(stored=2)
    assert {row["model_version"]: (row["labels"], row["accuracy_labelled"]) for row in monitor.hourly()} == {
        "simulated_v1": (1, 0),
        "canary": (1, 1),
    }


def test_the_same_batch_twice_changes_nothing(rig):
    monitor, batches = rig(), {"inference": [record(), record("r2"), b"junk"], "feedback": [label(), label("waiting")]}
    first = [monitor.add(*batch) for batch in batches.items()], monitor.hourly()
    again = [monitor.add(*batch) for batch in batches.items()], monitor.hourly()
    assert first[0] == [Counts(stored=2, rejected=1), Counts(stored=2)]
    assert again == ([Counts(repeated=2, rejected=1), Counts(repeated=2)], first[1])
    assert monitor.pipeline.database.rows("SELECT count(*) FROM quarantine") == [(1,)]


def test_a_label_outside_the_classes_is_wrong_and_counted_by_name(rig):
    monitor = rig().baseline()
    monitor.add("inference", [record(i) for i in range(3)])
    monitor.add("feedback", [label(0, "gift_wrap"), label(1, "gift_wrap"), label(2, " A ")])
    (row,) = monitor.metrics()
    assert (row["labels_outside_classes"], row["accuracy_labelled"]) == ({"gift_wrap": 2}, pytest.approx(1 / 3))


def test_unknown_figures_are_null(rig):
    monitor = rig()
    monitor.add("inference", [record()])
    (row,) = monitor.hourly()
    assert all(
        row[name] is None
        for name in (
            "ece_labelled",
            "ece_estimate",
            "accuracy_estimate_interval",
            "avg_margin",
            "kl_divergence_vs_train",
        )
    )
    assert "NaN" not in json.dumps([row, monitor.metrics()])


def test_biased_labels_are_weighted_back_to_traffic(rig):
    traffic, monitor = Traffic(48, 3000, biased=True), rig()
    monitor.baseline(traffic).send(traffic)
    inference, _, truth = traffic.tables()
    (row,) = monitor.metrics()
    assert row["accuracy_estimate"] == pytest.approx(
        np.mean(np.array(inference["top_intent"]) == np.array(truth)), abs=0.01
    )
    assert row["ece_estimate"] < 0.015 and row["accuracy_labelled"] < 0.75


def test_a_stratum_with_no_labels_is_named_and_not_guessed(rig):
    monitor = rig()
    monitor.add("inference", [record(i, calibrated_top_confidence=0.95 if i < 80 else 0.65) for i in range(100)])
    monitor.add("feedback", [label(i) for i in range(80, 100)])
    (row,) = monitor.metrics()
    assert (row["unlabelled_strata"], row["unlabelled_share"], row["accuracy_estimate"]) == (
        ["auto_route 0.9-1.0"],
        0.8,
        None,
    )
    assert row["accuracy_estimate_interval"][0] < 0.2


def test_excluding_a_source_restates_the_stored_hours(rig):
    monitor = rig()
    monitor.add("inference", [record(i) for i in range(4)])
    monitor.add(
        "feedback", [label(0, label_source="audit"), *(label(i, "b", label_source="Complaint") for i in (1, 2, 3))]
    )
    assert monitor.hourly()[0]["accuracy_labelled"] == 0.25
    monitor.restart('[labels]\nexclude_sources = ["complaint"]')
    assert monitor.hourly()[0]["accuracy_labelled"] == 1
    by_source = {
        row["label_source"]: (row["labels"], row["accuracy_labelled"], row["excluded"])
        for row in monitor.metrics("label_source")
    }
    assert by_source == {"audit": (1, 1, False), "Complaint": (3, 0, True)}


@pytest.mark.parametrize("logits", [[0, 4, 0], {"c": 0, "b": 4, "a": 0}])
def test_a_baseline_that_comes_after_the_records_gives_the_same_hours(rig, logits):
    early, late = rig().baseline(temperature=2), rig()
    for monitor in (early, late):
        monitor.add("inference", [scored(logits=logits)])
        monitor.add("feedback", [label(intent="b")])
    assert late.hourly()[0]["requests"] == late.hourly()[0]["labels"] == 1
    assert late.baseline(temperature=2).hourly() == early.hourly()
    assert early.hourly()[0]["avg_top_confidence"] == pytest.approx(np.e**2 / (np.e**2 + 2))


def test_class_groups_and_any_field_are_segments(rig):
    monitor = rig('segments = ["first_time", "user\'s \\"tier\\""]\n[class_groups]\nrare = ["b", "c"]')
    monitor.add(
        "inference",
        [
            record(i, top_intent="abc"[i % 3], first_time=i < 2) | {'user\'s "tier"': "x'); DROP TABLE sums; --"}
            for i in range(6)
        ],
    )
    assert {row["first_time"]: row["requests"] for row in monitor.metrics("first_time")} == {"true": 2, "false": 4}
    assert [(row["class_group"], row["requests"]) for row in monitor.metrics("class_group")] == [("rare", 4)]
    assert [row["segment"] for row in monitor.metrics('user\'s "tier"')] == [
        {'user\'s "tier"': "x'); DROP TABLE sums; --"}
    ]
    with pytest.raises(CalmonError, match="cannot group by 'nope'"):
        monitor.metrics("nope")


def test_segment_values_past_the_limit_are_pooled(rig):
    monitor = rig()
    for start in (0, 800):
        monitor.add("inference", [record(i, text_language=f"v{i}") for i in range(start, start + 800)])
    rows = {row["text_language"]: row["requests"] for row in monitor.metrics("text_language")}
    assert len(rows) == limits.SEGMENT_VALUES + 1 and rows["(other)"] == 600


def test_unmapped_fields_are_not_stored(rig):
    monitor = rig()
    monitor.service.inbox.stage([monitor.parse("inference", [record(message="my card is 4111-1111")])], LATER)
    monitor.service.inbox.join_waiting(LATER)
    assert not any(b"4111" in path.read_bytes() for path in monitor.folder.path.iterdir() if path.is_file())


def test_keys_are_part_of_the_format():
    ids = ["a", "req_8f1c2", "123e4567-e89b-12d3-a456-426614174000", "漫画"]
    keys = [6774081908283191102, 13461041926554402416, 5096977175857596210, 10698830198885988548]
    assert keys_of(pa.array(ids)).tolist() == keys
    assert keys_of(pa.array(["padding", *ids])[1:]).tolist() == keys


def test_similar_ids_get_distinct_keys():
    ids = [
        f"{prefix}{i}{suffix}"
        for prefix, suffix in (("", ""), ("req_0000", ""), ("", "\0"), ("", "_0000000"))
        for i in range(100_000)
    ]
    assert len(np.unique(keys_of(pa.array(ids)))) == len(set(ids))
