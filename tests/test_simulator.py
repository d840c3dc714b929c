"""Each simulated condition does what its name says. Other tests rest on that."""

import numpy as np
import pytest
from scipy.special import softmax

from tests.support import conditions, scenarios
from tests.support.traffic import FRAUD_SCORER, Traffic, traffic_under


def by_day(draw, values):
    day = (draw.hours // 24).astype(int)
    return np.bincount(day, values) / np.bincount(day)


def is_right(draw):
    return draw.logits.argmax(1) == draw.truth


def labels_under(labelling, days):
    """The labels of the first week's requests."""
    inference, feedback, _ = traffic_under(labelling, days, per_hour=100).tables()
    asked = inference.select(["request_id", "timestamp", "top_intent", "decision"])
    rows = feedback.rename_columns({"timestamp": "arrival"}).join(asked, "request_id")
    column = {name: np.array(rows[name].to_pylist()) for name in rows.column_names}
    time, arrival = (np.char.rstrip(column[name], "Z").astype("datetime64[ms]") for name in ("timestamp", "arrival"))
    column["days"] = (arrival - time) / np.timedelta64(1, "D")
    column["right"] = column["top_intent"] == column["resolved_intent"]
    return {name: values[time < np.datetime64("2025-01-08")] for name, values in column.items()}


def test_nights_and_weekends_are_quiet_and_have_their_own_mix():
    draw = traffic_under("cycle", 14).draw()
    by_hour = np.bincount((draw.hours % 24).astype(int))
    assert 7 < by_hour.max() / by_hour.min() < 11
    weekend = np.isin(draw.hours // 24 % 7, (3, 4))  # the first day is a Wednesday
    assert weekend.sum() / 2 == pytest.approx(0.6 * (~weekend).sum() / 5, rel=0.05)
    assert (draw.truth[draw.hours % 24 < 6] == 9).mean() > 0.25
    assert (draw.truth[weekend] < 2).mean() > 1.5 * (draw.truth[~weekend] < 2).mean()


def test_one_popular_query_is_a_large_part_of_its_day():
    draw = traffic_under("popular", 3).draw()
    repeats = np.unique(draw.logits[draw.hours < 24], axis=0, return_counts=True)[1]
    assert repeats.max() / repeats.sum() == pytest.approx(1 / 12, abs=0.015)


def test_a_skewed_mix_is_far_from_even():
    counts = np.bincount(traffic_under("skew", 3).draw().truth)
    assert counts[0] / counts[-1] == pytest.approx(10, rel=0.2)


def test_weather_swings_from_day_to_day_and_does_not_last():
    steady = traffic_under("steady", 30, per_hour=100).draw()
    draw = traffic_under("weather", 300, per_hour=100).draw()
    accuracy = by_day(draw, is_right(draw))
    assert accuracy.std() > 3 * by_day(steady, is_right(steady)).std()
    assert by_day(draw, softmax(draw.logits / 1.6, axis=1).max(1)).std() > 0.01
    assert accuracy.min() < accuracy.mean() - 3 * accuracy.std()
    assert 0.3 < np.corrcoef(accuracy[1:], accuracy[:-1])[0, 1] < 0.75
    assert accuracy[200:].mean() == pytest.approx(is_right(steady).mean(), abs=0.02)


@pytest.mark.parametrize("condition", conditions.NAMES)
def test_a_drift_costs_accuracy_under_any_condition_and_only_from_its_start(condition):
    draw = scenarios.simulated("novel-intents", traffic_under(condition, 20), 10 * 24)[0].draw()
    accuracy = by_day(draw, is_right(draw))
    assert accuracy[:10].mean() == pytest.approx(0.91, abs=0.03)
    assert accuracy[10:].mean() < 0.8


def test_the_wandering_stream_moves_in_scale_and_base_rate():
    draw = Traffic(150 * 24, 10, simulator=FRAUD_SCORER, change=conditions.wander).draw()
    early = draw.hours < 7 * 24
    late = draw.hours > 60 * 24
    assert is_right(draw)[late].mean() < is_right(draw)[early].mean() - 0.1
    assert draw.truth[late].mean() > draw.truth[early].mean() + 0.1


@pytest.mark.parametrize(
    ("labelling", "right_days", "wrong_days"),
    [("errors-first", 2, 0.02), ("errors-last", 0.02, 2), ("weekly", 5, 5), ("slow", 12, 12), ("very-slow", 35, 35)],
)
def test_labels_take_as_long_as_their_kind_says(labelling, right_days, wrong_days):
    labels = labels_under(labelling, 14 + 2 * max(right_days, wrong_days))
    assert np.median(labels["days"][labels["right"]]) == pytest.approx(right_days, rel=0.2)
    assert np.median(labels["days"][~labels["right"]]) == pytest.approx(wrong_days, rel=0.2)
    assert labelling != "weekly" or len({arrival[:13] for arrival in labels["arrival"]}) <= 2


def test_complaints_are_only_about_wrong_auto_routes_and_some_were_audited_too():
    labels = labels_under("complaints", 8)
    complaint = labels["label_source"] == "complaint"
    assert not labels["right"][complaint].any()
    assert set(labels["decision"][complaint]) == {"auto_route"}
    assert set(labels["request_id"][complaint]) & set(labels["request_id"][~complaint])


def test_clarified_labels_leave_out_every_auto_route():
    assert set(labels_under("clarified", 8)["decision"]) == {"clarify", "fallback"}


def test_fraud_comes_to_light_before_good_payments_are_confirmed():
    labels = labels_under("fraud", 38)
    fraud = labels["resolved_intent"] == "fraud"
    assert fraud.mean() == pytest.approx(0.08, abs=0.025)
    assert 3 <= labels["days"][fraud].min() < 4
    assert set(labels["days"][~fraud]) == {30}
