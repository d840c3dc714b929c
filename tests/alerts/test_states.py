import numpy as np

from calmon.schemas.alerts import alert_key
from tests.support.rig import label
from tests.support.traffic import HOUR, MODEL, START, Traffic, drift_from

NO_REFIT = "[refit]\nmin_labels = 10000000"


def state(monitor, rule="ece_high"):
    return monitor.service.alert_store.alerts[alert_key(rule, MODEL, {})].state


def test_an_alert_walks_through_its_states_and_survives_restarts(rig):
    monitor, now, seen = rig(NO_REFIT).baseline(Traffic()), START, []
    for hours, change in ((0.1, None), (47.9, None), (26, drift_from(0)), (24, drift_from(0)), (30, None), (25, None)):
        now = monitor.send(Traffic(hours, 300, 0.5, start=now, change=change, delay_hours=0.01))
        monitor.loop.evaluate(now)
        monitor.restart()
        seen.append(state(monitor))
    assert seen == ["too_little_data", "ok", "pending", "firing", "resolved", "ok"]
    assert [event.state for event in monitor.service.alert_store.events() if event.rule == "ece_high"] == [
        "firing",
        "resolved",
    ]
    flagged = [row["alert"] for row in monitor.hourly()]
    assert not any(flagged[:74]) and all(flagged[74:128])


def test_missing_data_never_resolves_an_alert_but_retiring_does(rig):
    monitor = rig().baseline(Traffic())
    monitor.loop.evaluate(end := monitor.send(Traffic(50, 300, 0.5, change=drift_from(0))))
    monitor.loop.evaluate(end := monitor.send(Traffic(24 * 25, 20, 0, start=end)))
    monitor.loop.evaluate(end + 60 * 24 * HOUR)
    assert state(monitor) == "firing"
    monitor.call("POST", "/v1/retire", model_version=MODEL)
    assert not [alert for alert in monitor.service.alert_store.alerts.values() if alert.model_version]


def test_an_old_incident_pages_no_one(rig):
    monitor = rig().baseline(Traffic())
    end = monitor.send(Traffic(72, 300, 0.5, change=drift_from(0)))
    monitor.loop.tick(end + 4 * 24 * HOUR)
    assert not [event for event in monitor.service.alert_store.events() if event.severity != "ticket"]


def test_labels_that_come_days_late_still_page(rig):
    monitor = rig().baseline(Traffic())
    end = monitor.send(Traffic(60, 300, 0.5, change=drift_from(0)))
    monitor.loop.evaluate(monitor.send(Traffic(72, 300, 0, start=end)))
    assert state(monitor) == "firing"


def test_a_backfill_of_labels_is_not_judged_half_way(rig):
    traffic, monitor = Traffic(150, 200, 0.5, change=drift_from(0, until=70)), rig().baseline(Traffic())
    (inference, feedback, _), now = traffic.tables(), START + 150 * HOUR
    monitor.add("inference", inference, now - 60)
    for start in range(0, len(feedback), 3000):
        monitor.add("feedback", feedback[start : start + 3000], now - 60)
        monitor.loop.evaluate(now)
        assert monitor.service.refitter.refit(MODEL, now).outcome == "kept"
    assert state(monitor) == "ok" and not [
        event for event in monitor.service.alert_store.events() if event.severity == "page"
    ]


def test_ece_right_at_the_threshold_does_not_flap(rig):
    traffic = Traffic(20 * 24, 150, 0.67, change=lambda draw: draw.mislabel(draw.hours >= 0, 0.055))
    assert len(rig(NO_REFIT).baseline(traffic).replay(traffic).alerts("ece_high", segment={})) <= 2


def test_segments_fold_into_one_incident(rig):
    def change(draw):
        drift_from(0, 1.9, where=("text_language", "ja-en"))(draw)
        drift_from(72, 1.9)(draw)

    traffic = Traffic(130, 300, 0.5, change=change)
    timeline = rig(NO_REFIT).baseline(traffic).replay(traffic)
    assert [(alert["state"], alert["segment"]) for alert in timeline.events if alert.get("rule") == "ece_high"] == [
        ("firing", {"text_language": "ja-en"}),
        ("firing", {}),
        ("resolved", {"text_language": "ja-en"}),
    ]
    assert timeline.alerts("ece_high", segment={})[0]["worst_segments"]


def test_predicted_classes_raise_one_ticket_and_never_page(rig):
    traffic = Traffic(64, 600, 0.5, change=lambda draw: draw.mislabel(np.isin(draw.logits.argmax(1), (3, 6)), 0.15))
    timeline = rig(NO_REFIT).baseline(traffic).replay(traffic)
    assert [(alert["severity"], alert["segment"]) for alert in timeline.alerts("ece_high")] == [
        ("ticket", {"top_intent": "*"})
    ]
    assert not timeline.pages


def test_a_class_that_was_weak_in_validation_is_left_alone(rig):
    traffic = Traffic(60, 600, 0.5, change=lambda draw: draw.mislabel(draw.logits.argmax(1) == 3, 0.15))
    monitor = rig().baseline(traffic)
    end = monitor.send(traffic)
    monitor.call("POST", "/local/baseline/window", end, **{"from": "2025-01-01"})
    monitor.loop.evaluate(monitor.send(traffic.but(start=end)))
    assert not monitor.firing()


def test_a_new_threshold_is_no_coverage_shift(rig):
    monitor, (inference, _, _) = rig().baseline(Traffic()), Traffic(30, 300).tables()
    records = [
        row
        | {"threshold_used": 0.97, "decision": "auto_route" if row["calibrated_top_confidence"] >= 0.97 else "clarify"}
        for row in inference.to_pylist()
    ]
    monitor.add("inference", records), monitor.add("feedback", [label(records[0]["request_id"])])
    monitor.loop.evaluate(START + 30 * HOUR)
    assert monitor.metrics()[0]["coverage"] < 0.7 and state(monitor, "coverage_shift") == "ok"
