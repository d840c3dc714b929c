from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from calmon import Router
from calmon.calibration.assess import Assessment
from calmon.calibration.calibrators import curve_inputs
from calmon.calibration.compare import compare
from calmon.calibration.diagnosis import diagnose
from calmon.calibration.fitting import fit, methods_for, predict
from calmon.calibration.release import release_report
from calmon.calibration.sample import Sample
from calmon.calibration.temperature import fit_temperature
from calmon.errors import CalmonError
from calmon.schemas.artifact import Artifact, Temperature, dump_artifact, load_artifact
from tests.support.scorers import binary_scorer
from tests.support.traffic import simulator_of


def sample_of(classes=5, size=5000, seed=0, **settings):
    return simulator_of(classes, **settings).validation(np.random.default_rng(seed), size)


class Scores(ClassifierMixin, BaseEstimator):
    """Hands scikit-learn the scores that it is given."""

    def fit(self, scores, labels):
        self.classes_ = np.unique(labels)
        return self

    def decision_function(self, scores):
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, scores):
        return scores.argmax(1)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("temperature", "temperature"), ("platt", "sigmoid"), ("isotonic", "isotonic")]
)
def test_agrees_with_scikit_learn(ours, theirs, classes):
    train, test = sample_of(classes, skill=2), sample_of(classes, 500, seed=1, skill=2)

    def inputs(sample):
        return sample.logits if ours == "temperature" and classes > 2 else curve_inputs(sample.logits)

    model = CalibratedClassifierCV(FrozenEstimator(Scores().fit(None, train.labels)), method=theirs).fit(
        inputs(train), train.labels
    )
    assert predict(fit(ours, train), test) == pytest.approx(model.predict_proba(inputs(test)), abs=2e-4)


@pytest.mark.parametrize("planted", [0.05, 0.5, 1.0, 1.6, 4.0, 30.0])
def test_a_planted_temperature_is_recovered(planted):
    sample = sample_of(10, 80_000, temperature=planted)
    assert fit("temperature", sample).temperature == pytest.approx(planted, rel=0.02)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 30), st.floats(0.1, 20))
def test_the_fit_finds_the_weighted_minimum(seed, classes, scale):
    sample = sample_of(classes, 400, seed, temperature=scale, skill=2)
    weights = np.random.default_rng(seed).uniform(0.1, 10, 400)

    def nll(temperature):
        return -weights @ log_softmax(sample.logits / temperature, axis=1)[np.arange(400), sample.labels]

    best = minimize_scalar(nll, bounds=(0.01, 100), method="bounded", options={"xatol": 1e-8}).x
    assert fit_temperature(sample.logits, sample.labels, weights) == (pytest.approx(best, rel=1e-4), True)


@pytest.mark.parametrize("case", ["all correct", "all wrong", "huge logits", "no information"])
def test_a_fit_that_runs_away_says_so(case):
    sample = sample_of(size=300)
    logits = {"huge logits": sample.logits * 1e4, "no information": sample.logits * 0}.get(case, sample.logits)
    labels = {"all correct": logits.argmax(1), "all wrong": logits.argmin(1)}.get(case, sample.labels)
    temperature, converged = fit_temperature(logits, labels)
    assert not converged and 0 < temperature < np.inf
    with pytest.raises(CalmonError, match="did not converge"):
        fit("temperature", Sample.of(logits, labels))


@pytest.mark.parametrize("classes", [2, 4])
def test_every_calibrator_is_servable(classes):
    sample = sample_of(classes, 1500, skill=2)
    segments = {name: np.array(column.names)[column.codes] for name, column in sample.segments.items()}
    assert len(methods_for(sample)) == 9
    for method in methods_for(sample):
        artifact = Artifact(
            model_version="m", calibrator_version="c", classes=sample.classes, parameters=fit(method, sample)
        )
        expected, router = predict(artifact.parameters, sample), Router(load_artifact(dump_artifact(artifact)))
        assert expected.sum(1) == pytest.approx(1)
        assert Assessment(sample, expected).overall.ece < 0.04, method
        assert router.route_batch(sample.logits, segments).confidence == pytest.approx(expected.max(1))
        one = router.route(sample.logits[3], {name: values[3] for name, values in segments.items()})
        assert one.confidence == pytest.approx(expected[3].max())


def test_group_temperatures_are_shrunk_toward_the_global_one():
    sample = sample_of(size=20_000)
    groups = np.array(["large"] * 6000 + ["tiny"] * 8 + ["rest"] * 13_992)
    logits = sample.logits * np.where(groups == "rest", 1, 2)[:, None]
    fitted = fit("segment_temperature:g", Sample.of(logits, sample.labels, segments={"g": groups}))
    assert (fitted.temperatures["large"], fitted.temperatures["rest"]) == pytest.approx((3.2, 1.6), rel=0.06)
    assert fitted.temperatures["tiny"] == pytest.approx(fitted.temperature, rel=0.25)


def test_temperature_does_not_repair_a_base_rate_but_others_do():
    sample = binary_scorer(30_000, trained_on=0.5)
    rows = {row.method: row for row in compare(sample)}
    assert rows["uncalibrated"].ece == pytest.approx(0.2, abs=0.04) and rows["uncalibrated"].auc > 0.88
    assert rows["temperature"].ece > 0.1 and rows["temperature"].flipped == 0
    assert all(
        rows[method].ece < 0.02 and rows[method].flipped
        for method in ("bias", "vector", "dirichlet", "platt", "isotonic")
    )
    diagnosis = diagnose(Assessment(sample, predict(fit("temperature", sample), sample)))
    assert (diagnosis.cause, diagnosis.method) == ("base_rate", "bias")


def test_both_wrong_groups_are_named_when_the_whole_is_honest():
    report = release_report(
        binary_scorer(30_000, rates={"email": 0.2, "dns": 0.008, "edr": 0.1, "proxy": 0.1}, trained_on=0.1),
        Temperature(1),
    )
    assert not report.failures and report.summary["ece_kind"] == "positive_class"
    assert {row["value"] for row in report.groups if row["weak"]} == {"email", "dns"}
    assert "email" in report.summary["diagnosis"] and "dns" in report.summary["diagnosis"]


def test_dirichlet_on_two_classes_is_beta_calibration():
    rng = np.random.default_rng(0)
    score = rng.uniform(0.01, 0.99, 60_000)
    truth = expit(0.5 * np.log(score) - 1.8 * np.log1p(-score) - 0.7)
    sample = Sample.of(np.log(np.c_[1 - score, score]), rng.random(60_000) < truth)
    assert np.abs(predict(fit("dirichlet", sample), sample)[:, 1] - truth).max() < 0.02


def test_labels_outside_the_classes_are_diagnosed():
    sample = sample_of()
    novel = Sample.of(sample.logits, np.where(np.arange(5000) % 6, sample.labels, -1))
    assert diagnose(Assessment(novel, predict(fit("temperature", novel), novel))).cause == "new_classes"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("1.5", "2.5"), "checksum"),
        (lambda text: text[:40], "corrupt"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "format 2"),
    ],
)
def test_a_damaged_or_newer_artifact_is_refused(change, message):
    artifact = Artifact(model_version="m", calibrator_version="c", classes=("a", "b"), parameters=Temperature(1.5))
    assert msgspec.json.decode(dump_artifact(artifact))["parameters"] == {"kind": "temperature", "temperature": 1.5}
    with pytest.raises(CalmonError, match=message):
        load_artifact(change(dump_artifact(artifact).decode()).encode())


def test_an_artifact_of_format_1_still_opens():
    artifact = load_artifact((Path(__file__).parent / "artifact-format-1.json").read_bytes())
    assert (artifact.temperature, artifact.classes, artifact.policy.threshold) == (1.5, ("a", "b"), 0.8)
