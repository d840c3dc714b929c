"""What a backtest must show in each kind of trouble. Hours count from the start of the change."""

import numpy as np
import pytest

NAMES = (
    "healthy",
    "biased-labels",
    "novel-intents",
    "overconfident",
    "typos",
    "spike",
    "segment",
    "class-mix",
    "label-outage",
)


def check(scenario, timeline, best_temperature=None, warning_hours=8):
    seen, swaps = timeline, timeline.swaps
    assert not [event for event in [*seen.pages, *swaps] if event["hour"] <= 0], seen
    if scenario in ("healthy", "biased-labels", "label-outage"):
        assert not seen.pages and not swaps, seen
        assert len(seen.alerts()) <= 6, seen
    if scenario in ("novel-intents", "overconfident"):
        assert len(swaps) == 1 and swaps[0]["hour"] <= 72, seen
        assert swaps[0]["temperature"] == pytest.approx(best_temperature, rel=0.1)
        assert not [page for page in seen.pages if page["hour"] > swaps[0]["hour"]], seen
    match scenario:
        case "novel-intents":
            assert min(event["hour"] for event in seen.alerts(severity="ticket") if event["hour"] > 0) <= 3, seen
            assert 0 < seen.first("calibration_shift") <= warning_hours, seen
            assert seen.first("ece_high", segment={}) <= 72, seen
            assert seen.alerts("ece_high", "resolved", segment={}), seen
            assert len(seen.pages) <= 4, seen
        case "overconfident":
            assert min(seen.first("ece_high", segment={}), seen.first("ece_drift")) <= 72, seen
        case "typos":
            assert seen.first("retrain_needed") <= 96, seen
        case "spike":
            assert not seen.alerts("ece_high", segment={}) and not swaps, seen
        case "segment":
            assert seen.first("ece_high", segment={"text_language": "ja-en"}) <= 96, seen
            assert not seen.alerts(severity="page", segment={}) and not swaps, seen
        case "class-mix":
            assert 0 < seen.first("class_mix_shift") <= 3 and not seen.pages, seen
        case "label-outage":
            assert 0 < seen.first("labels_missing") <= 12, seen
    assert scenario == "typos" or not seen.alerts("retrain_needed"), seen


def simulated(scenario, traffic, hour):
    """`traffic` with the scenario starting at `hour`, and the temperature that would then be honest."""

    def change(draw):
        after = draw.hours >= hour
        match scenario:
            case "novel-intents":  # visibly less sure than before, but still far surer than it should be
                draw.drift(after, 1.9)
                draw.logits[after] *= 0.75
            case "overconfident":
                draw.logits[after] *= 2
            case "typos":  # the surest answers are the wrong ones, which no temperature can express
                lead = draw.logits.max(1) - draw.logits.mean(1)
                draw.mislabel(after & (lead > np.quantile(lead, 0.6)), 0.55)
            case "spike":
                draw.drift(after & (draw.hours < hour + 24), 1.7)
            case "segment":
                draw.drift(after & (draw.segments["text_language"] == "ja-en"), 1.8)
            case "class-mix":
                draw.resample(after & (draw.rng.random(len(after)) < 0.5), draw.logits.argmax(1) == 0)
            case "label-outage":
                draw.label_rate[after] = 0

    best = traffic.simulator.temperature * {"novel-intents": 1.9 * 0.75, "overconfident": 2}.get(scenario, 1)
    return traffic.but(change=change, biased=scenario == "biased-labels"), best
