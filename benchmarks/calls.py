"""The Python API, and start-up."""

import sys

import numpy as np
from scipy.special import softmax
from sklearn.calibration import _TemperatureScaling

from benchmarks.tools import best_of, timed
from calmon import Router
from calmon.calibration.temperature import fit_temperature
from calmon.schemas.artifact import Artifact, Temperature
from tests.support.processes import CALMON
from tests.support.traffic import simulator_of


def run(report, scale):
    for rows in (3000, int(1_000_000 * scale)):
        _fit(report, *simulator_of(10).draw(np.random.default_rng(14), rows))
    for classes in (10, 100, 1000):
        _route(report, simulator_of(classes))
    commands = {
        "calmon --help": [*CALMON, "--help"],
        "from calmon import Router": [sys.executable, "-c", "from calmon import Router"],
    }
    for name, command in commands.items():
        report(name, seconds=min(timed(*command).seconds for _ in range(5)))


def _fit(report, logits, labels):
    ours, theirs = (
        best_of(3, lambda: fit_temperature(logits, labels)),
        best_of(3, lambda: _TemperatureScaling().fit(logits, labels)),
    )
    difference = abs(fit_temperature(logits, labels).temperature * _TemperatureScaling().fit(logits, labels).beta_ - 1)
    report(
        f"temperature fit, {len(labels):,} x 10",
        ms=1e3 * ours,
        scikit_learn=1e3 * theirs,
        ratio=theirs / ours,
        T_differs_by=f"{difference:.0e}",
    )


def _route(report, simulator):
    logits = simulator.draw(np.random.default_rng(15), 1_000_000 // len(simulator.classes))[0]
    router = Router(
        Artifact(model_version="m", calibrator_version="c", classes=simulator.classes, parameters=Temperature(1.6))
    )
    rows = list(logits[:5000])
    ours = best_of(5, lambda: [router.route(row) for row in rows]) / len(rows)
    theirs = best_of(5, lambda: [np.argsort(softmax(row / 1.6)) for row in rows]) / len(rows)
    batch = best_of(5, lambda: router.route_batch(logits)) / len(logits)
    report(
        f"route, {logits.shape[1]} classes",
        microseconds=1e6 * ours,
        scipy=1e6 * theirs,
        ratio=theirs / ours,
        in_a_batch=1e6 * batch,
    )
