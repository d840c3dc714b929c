"""Labels that come after their requests were purged."""

import pyarrow as pa
import pytest

from calmon.schemas.times import iso
from tests.support.processes import cli, cli_json
from tests.support.traffic import HOUR, START, Traffic

DAY = 24 * HOUR
NOW = START + 6 * DAY


def dated(labels, time):
    return labels.set_column(0, "timestamp", pa.repeat(iso(time), len(labels)))


@pytest.fixture
def purged(rig):
    """Only the last of six simulated days has its requests. Returns the labels of the first day and of the last."""
    monitor = rig("retention_days = 1")
    first_day = Traffic(24, 200, 0.3)
    last_day = first_day.but(start=NOW - DAY)
    monitor.add("inference", first_day.tables()[0], START + DAY)
    monitor.add("inference", last_day.tables()[0], NOW)
    assert monitor.purge(1, NOW) == 24 * 200
    return monitor, first_day.tables()[1], last_day.tables()[1]


def test_late_labels_get_their_own_ticket_and_ids_are_not_blamed(purged):
    monitor, late, timely = purged
    monitor.add("feedback", dated(late, NOW - HOUR), NOW)
    monitor.loop.evaluate(NOW)
    assert "labels_too_late" in monitor.firing() and "labels_unmatched" not in monitor.firing()
    (alert,) = (alert for alert in monitor.service.alert_store.alerts.values() if alert.rule == "labels_too_late")
    assert alert.value == pytest.approx(1, abs=0.15) and "set `retention_days` to 20 or more" in alert.summary

    monitor.add("feedback", timely, NOW + 2 * DAY)
    monitor.loop.evaluate(NOW + 2 * DAY)
    assert "labels_too_late" not in monitor.firing()


def test_a_few_late_labels_and_wrong_ids_are_not_too_late(purged):
    monitor, late, timely = purged
    monitor.add("feedback", pa.concat_tables([timely, dated(late[:40], NOW - HOUR)]), NOW)
    monitor.loop.evaluate(NOW)
    assert not {"labels_too_late", "labels_unmatched"} & monitor.firing()
    monitor.add("feedback", Traffic(24, 200, 0.3, seed=1).tables()[1], NOW + 2 * DAY)
    monitor.loop.evaluate(NOW + 2 * DAY)
    assert {"labels_too_late", "labels_unmatched"} & monitor.firing() == {"labels_unmatched"}


@pytest.mark.parametrize(("retention_days", "too_late"), [(1, True), (30, False)])
def test_a_backtest_loses_the_labels_that_a_purge_would(tmp_path, retention_days, too_late):
    traffic = Traffic(72, 20, 1.0, delay_hours=30)
    cli(*traffic.baseline_arguments(traffic.write(tmp_path)))
    (tmp_path / "calmon.toml").write_text(f"retention_days = {retention_days}")
    events = cli_json(
        "backtest", "--config", "calmon.toml", "--inference", "inference.jsonl", "--feedback", "feedback.jsonl"
    )
    fired = {event["rule"] for event in events if event.get("state") == "firing"}
    assert ("labels_too_late" in fired) == too_late and "labels_unmatched" not in fired
