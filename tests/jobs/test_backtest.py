"""What a backtest says of the probabilities that it served, and how it prints its events."""

import msgspec
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from calmon.backtest import hindsight
from calmon.backtest.comparison import compare
from calmon.backtest.rescoring import rescored
from calmon.calibration.sample import Sample
from calmon.cli.event_table import event_lines
from calmon.schemas.artifact import Linear
from calmon.storage import requests
from tests.support.backtests import backtest
from tests.support.processes import cli, cli_json
from tests.support.rig import record, scored
from tests.support.traffic import HOUR, MODEL, START, Traffic, drift_from

DRIFTING = Traffic(120, 150, 1.0, change=drift_from(12, 1.9), delay_hours=0)
WAYS = ("served", "never_refitted", "refitted_daily")


def nll(logits, truth, temperatures):
    return -log_softmax(logits / np.reshape(temperatures, (-1, 1)), axis=1)[np.arange(len(truth)), truth].mean()


def true_nlls(traffic, result):
    """The three figures from every request's true class, worked out without calmon."""
    draw = traffic.draw()
    served, never, daily = np.full((3, len(draw.hours)), traffic.simulator.temperature)
    for swap in result.swaps:
        served[draw.hours >= swap["hour"]] = swap["temperature"]
    for now in range(24, traffic.hours, 24):
        seen = draw.hours < now
        fit = minimize_scalar(lambda t, seen=seen: nll(draw.logits[seen], draw.truth[seen], t), bounds=(0.5, 9))
        daily[draw.hours >= now] = fit.x
    return [nll(draw.logits, draw.truth, temperatures) for temperatures in (served, never, daily)]


def reported_nlls(result):
    return [result.scores[f"nll_{way}"] for way in WAYS]


def test_the_three_figures_equal_an_independent_calculation():
    result = backtest(DRIFTING)
    assert reported_nlls(result) == pytest.approx(true_nlls(DRIFTING, result), rel=1e-4)
    assert result.scores["ece_refitted_daily"] < result.scores["ece_never_refitted"]
    assert not result.scores["notes"]


def test_one_drift_is_one_incident_and_one_page():
    result = backtest(DRIFTING.but(hours=66))
    assert result.summary["firings"] == {"page": len(result.pages), "ticket": len(result.alerts(severity="ticket"))}
    assert len(result.pages) > 1
    assert result.summary["incidents"] == result.summary["pages"] == 1


def test_biased_labels_are_weighted_back_to_traffic_also_when_thinned(monkeypatch):
    monkeypatch.setattr(hindsight, "_MOST_WEEKLY_LOGITS", 100_000)
    traffic = Traffic(48, 3000, biased=True)
    result = backtest(traffic)
    assert 5_000 < result.scores["labels"] < 10_500
    # The labels hold only about 50 wrong auto-routes, so the noise is 7%. Unweighted, the NLL would be over double.
    assert reported_nlls(result) == pytest.approx(true_nlls(traffic, result), rel=0.2)


def test_the_daily_refit_sees_no_label_before_it_arrives():
    scores = backtest(DRIFTING.but(hours=202, per_hour=20, labelling="weekly")).scores
    assert scores["nll_refitted_daily"] == pytest.approx(scores["nll_never_refitted"])
    assert "left out" in scores["notes"][0]


def test_requests_whose_errors_are_still_to_come_are_left_out():
    traffic = Traffic(8 * 24, 100, 1.0, labelling="errors-last")
    result = backtest(traffic, "[labels]\nhorizon_days = 5")
    assert result.scores["labels"] == pytest.approx(3 * 24 * 100, rel=0.05)
    assert result.scores["nll_never_refitted"] == pytest.approx(true_nlls(traffic, result)[1], rel=0.1)
    assert "horizon" in result.scores["notes"][0]


def test_a_source_that_was_set_aside_does_not_count():
    traffic = Traffic(72, 1500, labelling="complaints")
    result = backtest(traffic)
    assert result.alerts("label_source_biased"), result
    assert result.scores["nll_never_refitted"] == pytest.approx(true_nlls(traffic, result)[1], rel=0.2)


def test_logs_without_logits_give_approximate_figures_and_say_so():
    traffic = DRIFTING.but(hours=72, with_logits=False)
    result = backtest(traffic)
    assert reported_nlls(result) == pytest.approx(true_nlls(traffic, result), rel=0.05)
    assert "approximate" in result.scores["notes"][0]


@pytest.mark.parametrize("label_rate", [0, 0.05])
def test_too_few_labels_give_no_figures(label_rate):
    result = backtest(Traffic(5, 100, label_rate))
    assert reported_nlls(result) == [None] * 3
    assert "Too few labels" in result.scores["notes"][0]


def promote_a_bias_toward_b(state, now):
    model = state.pipeline.catalog.model(MODEL)
    bias = Linear([1.0, 1.0, 1.0], [0.0, 2.0, 0.0])
    artifact = msgspec.structs.replace(model.active, parameters=bias, method="bias")
    with state.service.registry.change(MODEL, now) as change:
        change.promote(change.add(artifact, model.references[model.state.baseline]), "A test.")


def test_a_promoted_bias_changes_the_predicted_class(rig):
    state = rig().baseline()
    logits = [1.0, 0.0, -1.0]
    later = {"timestamp": "2025-01-01T02:30:00Z", "logits": logits}
    state.add("inference", [record("before", logits=logits), record("after", **later), scored("bare", **later)])
    promote_a_bias_toward_b(state, START + 2 * HOUR)
    first = START // HOUR
    rows = rescored(requests.in_hours(state.pipeline.database, MODEL, first, first + 3), state.pipeline.catalog)
    assert rows["top"].to_pylist() == ["a", "b", "b"]
    assert rows["second"].to_pylist()[1:] == ["a", "a"]


def test_a_promoted_bias_is_scored_from_its_promotion(rig):
    state = rig().baseline()
    promote_a_bias_toward_b(state, START + HOUR)
    sample = Sample.of(np.zeros((200, 3)), np.ones(200, int), "abc")
    hours = START // HOUR + np.arange(200) % 2
    week = hindsight.LabelledWeek(hours[0], hours[0] + 2, sample, hours * HOUR * 1000, hours, 200)
    scores = compare(state.pipeline.catalog.model(MODEL), [week])
    assert scores.nll_never_refitted == pytest.approx(np.log(3))
    assert scores.nll_served == pytest.approx((np.log(3) + np.log(1 + 2 / np.e**2)) / 2)


def test_runs_of_kept_refits_are_folded():
    def refit(day, trigger, outcome="kept"):
        event = {"time": f"2025-01-0{day}T00:00:00Z", "type": "refit", "model_version": MODEL}
        return event | {"trigger": trigger, "outcome": outcome, "reason": f"Reason {day}."}

    events = [refit(1, "daily"), refit(2, "daily", "promoted"), refit(3, "daily"), refit(4, "ece_high")]
    events += [refit(5, "ece_high"), refit(6, "ece_high", "promoted"), refit(7, "daily")]
    assert list(event_lines(events)) == [
        "2025-01-02 00:00  refit     promoted: Reason 2.",
        "2025-01-03 00:00  refit     kept 3 times until 2025-01-05 00:00: Reason 5.",
        "2025-01-06 00:00  refit     promoted: Reason 6.",
        "2025-01-07 00:00  refit     kept: Reason 7.",
    ]


def test_the_table_the_json_and_the_report_give_the_same_summary(tmp_path):
    traffic = DRIFTING.but(hours=30)
    cli(*traffic.baseline_arguments(traffic.write(tmp_path)))
    logs = ["--inference", "inference.jsonl", "--feedback", "feedback.jsonl"]
    summary = cli_json("backtest", *logs)[-1]
    assert summary["type"] == "summary" and summary["time"] == "2025-01-02T06:00:00Z"
    assert not {"state", "outcome"} & summary.keys()
    table = cli("backtest", *logs, "--report", "report.html").stdout
    for text in (table, (tmp_path / "report.html").read_text()):
        assert all(f"{summary['models'][0][f'nll_{way}']:.4f}" in text for way in WAYS)
