"""What a backtest must show in each kind of trouble. Hours count from the start of the change."""

import pytest


def check(scenario, timeline, best_temperature=None):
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
            assert 0 < seen.first("calibration_shift") <= 8, seen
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
