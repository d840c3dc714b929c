"""A simulated security-alert scorer."""

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit

from calmon.calibration.sample import Sample
from tests.support.traffic import HOUR, MODEL, START

CLASSES = ("benign", "malicious")


def binary_scorer(size, trained_on=0.08, rates=None, seed=0):
    """Honest where the rate of positives is the one that it was `trained_on`. `rates` are by sensor."""
    rng, rates, separation = np.random.default_rng(seed), rates or {"all": 0.08}, 1.9
    sensor = rng.integers(0, len(rates), size)
    positive = rng.random(size) < np.array(list(rates.values()))[sensor]
    odds = separation * (rng.normal(separation * positive) - separation / 2) + logit(trained_on)
    return Sample.of(np.c_[0 * odds, odds], positive, CLASSES, segments={"sensor": np.array(list(rates))[sensor]})


def binary_tables(sample, hours, start=START, label_every=2, **fields):
    """Inference records with one `score` each, and labels for some."""
    size, sensor = len(sample), sample.segments["sensor"]
    ids, times = np.char.add(f"{start}-", np.arange(size).astype(str)), start + np.arange(size) * (hours * HOUR / size)
    inference = {
        "timestamp": times,
        "request_id": ids,
        "model_version": [MODEL] * size,
        "score": expit(sample.logits[:, 1]),
    }
    inference |= {"sensor": np.array(sensor.names)[sensor.codes]} | {
        name: [value] * size for name, value in fields.items()
    }
    feedback = pa.table(
        {"timestamp": times + 60, "request_id": ids, "resolved_intent": np.array(CLASSES)[sample.labels]}
    )
    return pa.table(inference), feedback.take(np.arange(0, size, label_every))
