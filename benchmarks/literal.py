"""`ece_high`, `ece_drift` and the KL rules read literally: on calendar days, with their thresholds and no evidence."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.calibration.metrics import BINS, bin_of, ece, kl_divergence
from calmon.calibration.scores import softmax, top_two
from calmon.demo.simulator import SEGMENTS
from tests.support.traffic import HOUR

ECE_LIMIT = 0.05
ECE_RISE = 0.01
KL_LIMIT = 0.05


def literal_alerts(traffic):
    """For each day, how many pages and how many tickets start at its end. A day has the labels that arrive in it."""
    inference, feedback, _ = traffic.tables()
    days = int(traffic.hours // 24)
    validation = traffic.simulator.validation(np.random.default_rng([traffic.seed, 1]), 3000)
    baseline = top_two(softmax(validation.logits / traffic.simulator.temperature))

    daily_ece = _daily_ece(traffic, inference, feedback, days)
    lasting = np.minimum(daily_ece, np.r_[np.zeros_like(daily_ece[:1]), daily_ece[:-1]])
    drifted = lasting[:, 0] > ece(baseline.confidence, baseline.top == validation.labels) + ECE_RISE

    day = _day_of(inference, traffic)
    classes = traffic.simulator.classes
    histograms = [
        (pc.index_in(inference["top_intent"], pa.array(classes)).to_numpy(), baseline.top, len(classes)),
        (bin_of(inference["calibrated_top_confidence"].to_numpy()), bin_of(baseline.confidence), BINS),
        (bin_of(inference["margin"].to_numpy()), bin_of(baseline.margin), BINS),
    ]
    tickets = [drifted]
    for live, expected, width in histograms:
        counts = np.bincount(day * width + live, minlength=days * width).reshape(days, width)
        tickets.append(kl_divergence(counts, np.bincount(expected, minlength=width)) > KL_LIMIT)
    return _starts(lasting > ECE_LIMIT), _starts(np.column_stack(tickets))


def _daily_ece(traffic, inference, feedback, days):
    """A row for each day, with the whole model's ECE and then each segment's. With no label it is 0."""
    columns = ["request_id", "top_intent", "calibrated_top_confidence", *SEGMENTS]
    rows = feedback.join(inference.select(columns), "request_id")
    confidence = rows["calibrated_top_confidence"].to_numpy()
    correct = pc.equal(rows["top_intent"], rows["resolved_intent"]).to_numpy()
    slices = [np.ones(len(rows), bool)]
    slices += [pc.equal(rows[field], value).to_numpy() for field, values in SEGMENTS.items() for value in values]
    arrival_day = _day_of(rows, traffic)
    figures = np.zeros((days, len(slices)))
    for day in range(days):
        arrived = np.flatnonzero(arrival_day == day)
        for place, inside in enumerate(slices):
            chosen = arrived[inside[arrived]]
            figures[day, place] = ece(confidence[chosen], correct[chosen])
    return np.nan_to_num(figures)


def _day_of(table, traffic):
    seconds = table["timestamp"].cast(pa.timestamp("ms", "UTC")).cast(pa.int64()).to_numpy() // 1000
    return (seconds - int(traffic.start)) // (24 * HOUR)


def _starts(firing):
    return (np.diff(firing.astype(int), axis=0, prepend=0) > 0).sum(1)
