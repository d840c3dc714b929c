import json
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from scipy.special import softmax

from calmon import Router
from calmon.calibration.assess import Assessment
from calmon.calibration.fitting import predict
from calmon.errors import CalmonError, UnavailableError
from calmon.jobs.baseline import baseline_of
from calmon.jobs.runs import RunLog
from calmon.schemas.artifact import Temperature, active_path
from tests.support.scorers import binary_scorer, binary_tables
from tests.support.traffic import CALIBRATOR, HOUR, MODEL, START, Traffic, drift_from, simulator_of

DRIFTED = Traffic(72, 300, 0.5, change=drift_from(20))
BEST = 1.6 * 1.6


def refitted(monitor, traffic, **options):
    return monitor.service.refitter.refit(MODEL, monitor.baseline(traffic).send(traffic), **options)


def test_two_days_of_drift_outweigh_twelve_old_ones(rig):
    run = refitted(monitor := rig(), Traffic(14 * 24, 150, 0.5, change=drift_from(12 * 24 - 2)))
    assert (run.outcome, run.temperature) == ("promoted", pytest.approx(BEST, rel=0.05))
    assert run.candidates[0].hours == 336 and run.candidates[0].temperature < 1.9
    assert run.before.ece > 0.1 and run.after.ece < 0.03
    notice, _ = monitor.service.alert_store.events()
    assert notice.rule == "calibrator_promoted" and notice.details["expected_coverage"] == pytest.approx(
        run.after.coverage, abs=0.02
    )
    monitor.restart()
    assert monitor.service.runs.recent() == [run]


def test_biased_labels_do_not_bias_the_fit(rig):
    assert refitted(rig(), DRIFTED.but(per_hour=2000, biased=True)).temperature == pytest.approx(BEST, rel=0.04)


@pytest.mark.parametrize("classes", [2, 10, 150])
def test_the_log_without_logits_gives_nearly_the_same_temperature(rig, classes):
    traffic = DRIFTED.but(simulator=simulator_of(classes, skill=3.5))
    full, rebuilt = (refitted(rig(), traffic.but(with_logits=logged)) for logged in (True, False))
    assert rebuilt.outcome == "promoted" and rebuilt.temperature == pytest.approx(full.temperature, rel=0.04)


def test_a_second_refit_replaces_the_temperature_and_does_not_compound(rig):
    monitor, traffic = rig(), DRIFTED.but(with_logits=False)
    first = refitted(monitor, traffic)
    later = traffic.but(
        start=START + 72 * HOUR, change=drift_from(0), calibrator=first.calibrator_version, served_at=first.temperature
    )
    second = monitor.service.refitter.refit(MODEL, monitor.send(later))
    assert (second.outcome, second.temperature) == ("kept", pytest.approx(BEST, rel=0.06))


def test_saturated_values_are_declined_by_name(rig):
    def doubled(draw):
        draw.logits *= 2

    run = refitted(rig(), DRIFTED.but(with_logits=False, digits=2, change=doubled))
    assert run.outcome == "kept" and "saturation" in run.reason


def test_no_logits_under_an_unknown_calibrator_is_declined(rig):
    run = refitted(rig(), DRIFTED.but(with_logits=False, calibrator="someone_elses"))
    assert run.outcome == "kept" and "temperature is unknown" in run.reason


def test_a_refit_from_rounded_probabilities(rig):
    monitor, (inference, feedback, _) = rig().baseline(DRIFTED), DRIFTED.tables()
    probabilities = softmax(np.array(inference["logits"].to_pylist()), axis=1).round(7)
    monitor.add(
        "inference", inference.drop_columns("logits").append_column("probabilities", pa.array(probabilities.tolist()))
    )
    monitor.add("feedback", feedback)
    assert monitor.service.refitter.refit(MODEL, START + 72 * HOUR).temperature == pytest.approx(
        refitted(rig(), DRIFTED).temperature, rel=0.02
    )


def all_correct(draw):
    draw.truth[:] = draw.logits.argmax(1)


def none_auto_routed(draw):
    draw.label_rate[softmax(draw.logits / 1.6, axis=1).max(1) >= 0.75] = 0


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"change": None}, "No temperature is materially better"),
        ({"label_rate": 0.004}, "Too few labels"),
        ({"change": drift_from(42)}, "hours old"),
        ({"change": drift_from(22, 2.5, until=46)}, "only part of"),
        ({"change": drift_from(0, 2.2, where=("traffic_source", "app"))}, "traffic_source is app"),
        ({"change": none_auto_routed, "label_rate": 1}, "no usable label"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kept_with_the_reason(rig, changes, reason):
    run = refitted(monitor := rig(), DRIFTED.but(**changes))
    assert run.outcome == "kept" and reason in run.reason, run.reason
    assert monitor.pipeline.catalog.model(MODEL).active.calibrator_version == CALIBRATOR


def test_a_fit_at_its_bound_is_never_promoted(rig):
    run = refitted(rig(), DRIFTED.but(change=all_correct))
    assert "did not converge" in run.reason and run.temperature is None and run.calibrator_version is None


def test_a_dry_run_changes_nothing(rig):
    assert refitted(monitor := rig(), DRIFTED, dry_run=True).outcome == "promoted"
    assert not monitor.service.runs.recent() and list(monitor.pipeline.catalog.model(MODEL).artifacts) == [CALIBRATOR]


@pytest.mark.parametrize("hold", ["auto_promote", "pin"])
def test_a_person_can_keep_control(rig, hold):
    monitor = rig("[refit]\nauto_promote = false" if hold == "auto_promote" else "").baseline(DRIFTED)
    if hold == "pin":
        monitor.call("POST", "/v1/pin")
    first, second = refitted(monitor, DRIFTED), monitor.service.refitter.refit(MODEL, START + 73 * HOUR)
    assert [(run.outcome, run.calibrator_version) for run in (first, second)] == [
        ("proposed", first.calibrator_version)
    ] * 2
    assert first.calibrator_version.startswith("calmon_v1_")
    assert [row["status"] for row in monitor.call("GET", "/v1/calibrators")] == [
        "pinned" if hold == "pin" else "active",
        "proposed",
    ]


def test_two_refits_at_once_promote_once(rig):
    monitor = rig().baseline(DRIFTED)
    end = monitor.send(DRIFTED)
    with ThreadPoolExecutor() as pool:
        outcomes = pool.map(lambda _: monitor.service.refitter.refit(MODEL, end).outcome, range(3))
    assert sorted(outcomes) == ["kept", "kept", "promoted"]
    assert [row["status"] for row in monitor.call("GET", "/v1/calibrators")][1:] == ["active", "proposed"]


def test_a_promotion_is_all_or_nothing(rig, monkeypatch):
    def crash(*_):
        raise duckdb.IOException("the power went")

    monitor = rig().baseline(DRIFTED)
    published = active_path(monitor.folder.path, MODEL)
    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(RunLog, "record", crash)
        refitted(monitor, DRIFTED)
    before = published.read_bytes()
    monitor.restart()
    assert (
        list(monitor.pipeline.catalog.model(MODEL).artifacts) == [CALIBRATOR]
        and not monitor.service.alert_store.events()
    )
    monitor.service.refitter.refit(MODEL, START + 72 * HOUR)
    published.write_bytes(before)  # as if the process had died between the commit and the file
    monitor.restart()
    assert json.loads(published.read_bytes())["calibrator_version"].startswith("calmon_v1_")


def test_a_missed_daily_run_is_made_up_once(rig):
    monitor = rig().baseline(Traffic())
    monitor.loop.tick(end := monitor.send(Traffic(24, 100)))
    monitor.loop.tick(end + 23 * HOUR)
    end = monitor.send(Traffic(72, 100, start=end))
    monitor.restart()
    monitor.loop.tick(end), monitor.loop.tick(end + 60)
    assert [(run.trigger, run.time) for run in monitor.service.runs.recent()] == [
        ("daily", "2025-01-02T00:00:00Z"),
        ("daily", "2025-01-05T00:00:00Z"),
    ]


def promote_by_hand(monitor, temperature, now):
    sample = Traffic().simulator.validation(np.random.default_rng(0))
    artifact, reference = baseline_of(sample, MODEL, monitor.config, temperature)
    with monitor.service.registry.change(MODEL, now) as change:
        change.promote(version := change.add(artifact, reference), "A test.")
    return version


@pytest.mark.parametrize(("temperature", "survives"), [(0.8, False), (3.0, False), (1.65, True)])
def test_a_bad_calibrator_is_rolled_back(rig, temperature, survives):
    monitor = rig().baseline(Traffic())
    version = promote_by_hand(monitor, temperature, end := monitor.send(Traffic(24, 200, 0.5)))
    monitor.loop.evaluate(monitor.send(Traffic(12, 200, 0.5, start=end, calibrator=version, served_at=temperature)))
    assert Router.connect(monitor.folder.path, MODEL).calibrator_version == (version if survives else CALIBRATOR)
    assert ("calibrator_rolled_back" in [event.rule for event in monitor.service.alert_store.events()]) != survives


def test_after_a_rollback_the_loop_waits(rig):
    monitor = rig()
    refitted(monitor, DRIFTED)
    monitor.call("POST", "/v1/rollback", end := START + 72 * HOUR)
    assert "after a rollback" in monitor.service.refitter.refit(MODEL, end + HOUR).reason
    assert (
        monitor.service.refitter.refit(MODEL, monitor.send(DRIFTED.but(start=end, change=drift_from(0)))).outcome
        == "promoted"
    )
    monitor.call("POST", "/v1/rollback")
    with pytest.raises(CalmonError, match="no earlier calibrator"):
        monitor.call("POST", "/v1/rollback")


def binary_rig(rig, trained_on, validation_rates, rates):
    monitor = rig('segments = ["sensor"]')
    with monitor.service.registry.change(MODEL, START) as change:
        change.baseline(
            *baseline_of(binary_scorer(4000, trained_on, validation_rates, seed=1), MODEL, monitor.config, 1.0)
        )
    for stream, table in zip(
        ("inference", "feedback"), binary_tables(binary_scorer(40_000, trained_on, rates), 60), strict=True
    ):
        monitor.add(stream, table, START + 60 * HOUR)
    monitor.loop.tick(START + 60 * HOUR)
    return monitor


def test_a_rebalanced_binary_scorer_is_diagnosed_and_the_proposal_repairs_it(rig):
    monitor = binary_rig(rig, 0.5, {"all": 0.5}, {"all": 0.08})
    (run,), model = monitor.service.runs.recent(), monitor.pipeline.catalog.model(MODEL)
    assert (run.outcome, run.diagnosis) == ("escalated", "base_rate") and monitor.firing() >= {
        "base_rate_shift",
        "retrain_needed",
    }
    (proposal,) = [model.artifacts[version] for version in run.proposals]
    fresh = binary_scorer(50_000, 0.5, seed=2)
    assert proposal.method == "bias" and Assessment(fresh, predict(proposal.parameters, fresh)).overall.ece < 0.02
    assert isinstance(model.active.parameters, Temperature)
    (row,) = monitor.metrics()
    assert row["ece_estimate"] == pytest.approx(0.2, abs=0.04) and row["auc"] == pytest.approx(0.91, abs=0.02)


def test_a_binary_scorer_that_is_wrong_in_two_groups_has_both_named(rig):
    rates = {"email": 0.2, "dns": 0.008, "edr": 0.1, "proxy": 0.1}
    monitor = binary_rig(rig, 0.1, {"all": 0.1}, rates)
    named = [
        alert.segment
        for alert in monitor.service.alert_store.alerts.values()
        if alert.rule == "ece_high" and alert.state == "firing"
    ]
    assert sorted(named, key=str) == [{"sensor": "dns"}, {"sensor": "email"}]
    assert all(row["auc"] > 0.8 for row in monitor.metrics("sensor"))


def test_a_binary_model_is_swapped_like_any_other(rig):
    traffic = DRIFTED.but(simulator=simulator_of(2, skill=2.5), change=drift_from(10, 2))
    timeline = rig().baseline(traffic).replay(traffic)
    assert [run["temperature"] for run in timeline.swaps] == [pytest.approx(3.2, rel=0.1)]
