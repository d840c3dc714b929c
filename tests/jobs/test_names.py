"""A calibrator's name stands for one set of parameters, whatever becomes of the state folder."""

import numpy as np
import pytest

from calmon.errors import CalmonError
from calmon.jobs.baseline import baseline_of
from tests.support.processes import Daemon, cli, cli_json, eventually
from tests.support.traffic import HOUR, MODEL, START, Traffic, drift_from

TOP_TWO = Traffic(72, 300, 0.5, with_logits=False, change=drift_from(0))
HONEST = 1.6 * 1.6


def start_over(monitor, temperature, name=None):
    sample = TOP_TWO.simulator.validation(np.random.default_rng(1))
    with monitor.service.registry.change(MODEL, START) as change:
        artifact, reference = baseline_of(sample, MODEL, monitor.config, temperature, name)
        return change.baseline(artifact, reference, start_over=True).calibrator_version


def test_logs_of_a_replaced_calibrator_are_refitted_by_its_own_temperature(rig):
    monitor = rig()
    first = start_over(monitor, 4)
    end = monitor.send(TOP_TWO.but(calibrator=first, served_at=4))
    assert start_over(monitor, 1.2) != first
    monitor.restart()
    assert monitor.service.refitter.refit(MODEL, end).temperature == pytest.approx(HONEST, rel=0.06)
    assert monitor.service.alert_store.events()[0].details["previous"] == first
    with pytest.raises(CalmonError, match="issued"):
        start_over(monitor, 3, first)


def test_an_unknown_calibrator_is_not_taken_for_an_unnamed_baseline(rig):
    monitor = rig()
    start_over(monitor, 1.2)
    run = monitor.service.refitter.refit(MODEL, monitor.send(TOP_TWO.but(calibrator="calmon_v7", served_at=4)))
    assert (run.outcome, run.temperature) == ("kept", None) and "temperature is unknown" in run.reason


def test_a_restore_is_announced_and_gives_no_name_twice(hook, tmp_path):
    traffic = Traffic(1, 10, start=START + HOUR)
    cli(*traffic.baseline_arguments(traffic.write(tmp_path)), "--state", "lost")
    cli("backup", "backup", "--state", "lost")

    def promoted(state, temperature):
        chosen = ["validation.jsonl", "--model-version", MODEL, "--temperature", temperature, "--cheapest", "--promote"]
        return cli_json("thresholds", *chosen, "--state", state)[1]["calibrator_version"]

    lost = promoted("lost", 2)
    assert "routers now get temp_v1" in cli("restore", "backup").stdout
    with Daemon(tmp_path / "calmon-state", f'[receivers.r]\ntype = "webhook"\nurl = "{hook.url}"') as daemon:
        (notice,) = eventually(lambda: hook.about("calibrator_restored", "notice"))
        assert notice["details"]["calibrator_version"] == "temp_v1" and notice["dashboard_url"].startswith(daemon.url)
        assert promoted("calmon-state", 3) != lost
