"""Events that are recorded after `outcomes.delay` do not make a right model look wrong."""

import numpy as np
import pandas as pd
import pytest

from tests.site import START, shift, stream, week


def load(site, kind, truth=shift(0, 0), mean_lag=30):  # noqa: B008
    """Half a year of events that are recorded with an exponential lag. The delay is four weeks."""
    frame, random = stream(26, 2500, truth=truth), np.random.default_rng(3)
    events = frame[frame.died == 1]
    lag = pd.to_timedelta(random.exponential(mean_lag, len(events)).clip(0, 100).round(), unit="D")
    site.write("scores", frame.drop(columns="died"))
    site.write("results", events[["id"]].assign(noted=events["at"], loaded=events["at"] + lag))
    outcomes = {"value": None, "missing": "no_event", "time": "noted", "recorded": "loaded"}
    site.set(kind=kind, outcomes={**outcomes, "delay": "28 days"}, drift={"early": False})
    site.set(reference={"from": START, "before": week(8)})
    site.set(recalibration={"approval": "auto", "logged": "raw"})
    site.run(as_of=week(26))
    return frame


@pytest.mark.long
@pytest.mark.parametrize("kind", ["binary", "rate"])
def test_a_right_model_gets_no_incident_and_no_recalibration(site, kind):
    load(site, kind)
    last = site.store.history("all")[-1]
    assert last.panel.metrics["oe_ratio"].value < 0.75
    assert last.judged.metrics["oe_ratio"].value == pytest.approx(1, abs=0.12)
    means = [each.metrics["mean_prediction"].value for each in (last.judged, last.panel)]
    assert means[0] == pytest.approx(means[1], rel=0.03)
    assert last.verdict.evidence.unreported == pytest.approx(np.exp(-31.5 / 30), abs=0.05)
    assert (last.verdict.status, site.store.incidents()) == ("ok", [])
    assert site.store.recalibrations().records == []
    assert "still to be recorded" in site.command("status", "CONFIG").stdout


@pytest.mark.long
def test_a_real_rise_is_found_and_corrected_by_its_true_size(site):
    load(site, "binary", shift(0.6, 14))
    assert site.store.incidents()[0].kind == "drift"
    assert site.store.recalibrations()[1].update.intercept == pytest.approx(0.6, abs=0.12)


@pytest.mark.long
def test_a_window_with_under_half_of_its_events_is_not_judged(site):
    load(site, "rate", mean_lag=70)
    last = site.store.history("all")[-1].verdict
    assert last.status == "bad_data" and "Lengthen the delay" in " ".join(last.reasons)
