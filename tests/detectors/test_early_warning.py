"""`shift` and `early`, from the tables to what people are told."""

import numpy as np
import pandas as pd
import pytest

from prefect_calibration import Store
from prefect_calibration.config.routes import routes
from prefect_calibration.core.findings import Alert, Finding
from tests.detectors.recent_days import between, day, kinds, load, patients, replay, told
from tests.site import shift


@pytest.mark.long
def test_wrong_units_in_one_segment_open_one_shift_that_ends_with_them(site):
    frame = patients(16)
    broken = between(frame, 0, 6) & (frame.site == "north")
    frame.loc[broken, "lab"] *= 88
    frame.loc[broken, "risk"] **= 0.3
    load(site, frame, segments=["site"], features=["lab"])
    assert replay(site, -1, 1) == []
    (jump,) = replay(site, 2, 4)
    assert (jump.kind, jump.segment, jump.since) == ("shift", "site=north", day(0))
    assert jump.details["moved"] == ["lab", None]
    assert jump.evidence.column == "lab" and jump.evidence.invalid_values.startswith("above")
    assert not site.store.status().has_drift
    (jump,) = replay(site, 10)
    assert jump.details["ended"] == "data_returned"


def test_a_feature_that_goes_missing_is_a_shift_before_any_reference_is_mature(site):
    frame = patients(15)
    frame.loc[between(frame, 0) & (frame.id % 5 == 0), "lab"] = np.nan
    load(site, frame, features=["lab"], reference=None)
    site.set(outcomes={"delay": "12 months"})
    (jump,) = replay(site, 3)
    assert jump.evidence.column == "lab" and jump.evidence.invalid_values.startswith("missing")


@pytest.mark.slow
def test_a_new_case_mix_ends_when_calibration_holds_and_stays_ended(site):
    frame = patients(23)
    load(site, frame[~between(frame, 0) | (frame.risk > 0.12)], drift={"early": False})
    (jump,) = replay(site, 3, 47, 54, 61)
    assert (jump.indicator, jump.details["ended"]) == ("scores", "calibration_held")
    assert told(site) == [("shift", "opened"), ("shift", "closed")]


@pytest.mark.long
@pytest.mark.parametrize(("size", "direction"), [(0.8, "understated"), (-1.0, "overstated")])
def test_an_early_warning_is_confirmed_by_drift(site, size, direction):
    load(site, patients(22, truth=shift(size, 14)), recalibration={"propose": "manual"})
    assert replay(site, 0, 3) == []
    (early,) = replay(site, 18)
    assert (early.kind, early.details["direction"]) == ("early", direction)
    assert early.details["provisional"]
    assert not site.store.status().has_drift
    assert site.store.recalibrations().note is None
    found = {each.kind: each for each in replay(site, 47, 48)}
    assert found["early"].details["confirmed_by"] == found["drift"].id
    assert told(site) == [("early", "opened"), ("drift", "opened"), ("early", "closed")]
    assert kinds(Store(site.monitor, as_of=day(20)).status().open_incidents) == [("early", "all")]


@pytest.mark.slow
def test_events_that_only_came_sooner_withdraw_the_warning(site):
    frame = patients(20)
    sooner = between(frame, 0, 10)
    frame.loc[sooner, "died_at"] = frame["at"] + pd.Timedelta(hours=1)
    frame["loaded_at"] = frame["died_at"] + pd.Timedelta(days=2)
    load(site, frame)
    (early,) = replay(site, 10, 40)
    assert "do not confirm it" in early.withdrawn
    assert told(site) == [("early", "opened"), ("early", "closed")]


@pytest.mark.parametrize("share", [1, 2])
@pytest.mark.slow
def test_a_slow_feed_is_not_overstated_risk(site, share):
    frame = patients(19, 2800)
    slow = (frame.died_at >= pd.Timestamp(day(0))) & (frame.id % share == 0)
    frame.loc[slow, "loaded_at"] += pd.Timedelta(days=20)
    load(site, frame)
    assert "early" not in [each.kind for each in replay(site, 6, 12, 18, 24, 30)]


@pytest.mark.slow
def test_without_a_known_lag_only_too_many_events_warn(site):
    load(site, patients(17, truth=shift(-1.5, 14)))
    site.set(outcomes={"recorded": None, "within": None})
    assert replay(site, 18) == []
    assert "could mean slow recording" in site.store.status().recent.notes[0]
    site.set(outcomes={"within": "30 days"})
    assert kinds(replay(site, 18)) == [("early", "all")]
    site.set(drift={"early": False})
    assert replay(site, 19)[0].withdrawn


def test_they_start_no_deployment_unless_named(site):
    site.set(alerts=[{"deployment": "a/b"}, {"deployment": "a/c", "when": ["early"]}])
    site.set(alerts=[*site.settings["alerts"], {"url": "json://127.0.0.1"}])
    for kind, wanted in (("early", [False, True, True]), ("shift", [False, False, True])):
        alert = Alert("", pd.Timestamp.now(), [Finding(kind, "opened", {"kind": kind})])
        assert [bool(each.filter_alert(alert, {})) for each in routes(site.monitor)] == wanted


def test_the_new_settings_keep_the_stored_history(site):
    load(site, patients(1), outcomes={"recorded": None})
    before = site.monitor.fingerprint
    site.set(outcomes={"recorded": "at"}, predictions={"delay": "1 day"}, drift={"early": False})
    assert site.monitor.fingerprint == before


@pytest.mark.slow
def test_an_early_warning_names_the_only_segment_that_is_off(site):
    worse, frame = patients(17, 2100, truth=shift(1.0, 14)), patients(17, 2100)
    load(site, worse.where(frame.site == "north", frame), segments=["site"])
    assert kinds(replay(site, 20)) == [("early", "site=north")]


@pytest.mark.slow
def test_serving_a_live_recalibration_is_neither_a_shift_nor_a_warning(site):
    frame = patients(26, 700, truth=shift(1.0, 8))
    load(site, frame, recalibration={"logged": "corrected"})
    assert site.run(as_of=day(42)).recalibrations.candidate.state == "ready"
    assert site.command("recalibration", "approve", "CONFIG", "--from", day(43)).exit_code == 0
    served = site.store.active_map().apply(frame.risk.to_numpy())
    load(site, frame.assign(risk=frame.risk.where(~between(frame, 43), served)))
    assert not [each for each in replay(site, 62) if each.is_recent]
