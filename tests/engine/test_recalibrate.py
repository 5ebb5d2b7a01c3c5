"""The loop from an incident to a live recalibration, through the monitoring flow."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from prefect_calibration import measure
from prefect_calibration.errors import InputError
from tests.engine.steps import told
from tests.recalibration.sites import drifting, load, lower_level, twice
from tests.site import shift, week

AUTO = {"approval": "auto", "logged": "raw"}


def flatter(logit, week):
    return np.where(week >= 5, 0.7 * logit - 0.4, logit)


def u_shape(logit, week):
    return logit + (week >= 5) * 0.2 * (((logit + 1.2) / 1.05) ** 2 - 1)


def states(site):
    return [version.state for version in site.store.recalibrations().records]


def as_served(site, frame):
    """The frame with each score through the recalibration that was live on its day."""
    served = frame.copy()
    for day, version, _ in site.store.recalibrations().activations:
        later = frame["at"] >= pd.Timestamp(day)
        served.loc[later, "risk"] = version.map.apply(frame.loc[later, "risk"])
    return served


def run_and_serve(site, frame, weeks):
    """Run after each of `weeks`, and log what was served."""
    load(site, frame)
    live = None
    for number in weeks:
        active = site.run(as_of=week(number)).recalibrations.active
        if active and active.number != live:
            live = active.number
            load(site, as_served(site, frame))


def pooled(site, frame, first):
    late = as_served(site, frame)[frame["at"] >= pd.Timestamp(week(first))]
    return {name: each.value for name, each in measure(late.died, late.risk).metrics.items()}


@pytest.mark.long
@pytest.mark.parametrize("logged", ["raw", "corrected"])
@pytest.mark.parametrize(
    ("truth", "method"),
    [(lower_level, "intercept"), (flatter, "intercept_and_slope"), (u_shape, "cubic")],
    ids=["level", "slope", "shape"],
)
def test_drift_is_fixed_and_its_incident_closes(site, logged, truth, method):
    frame = drifting(12, truth, 3000)
    site.set(recalibration={"approval": "auto", "logged": logged})
    if logged == "raw":
        load(site, frame)
        site.run()
    else:
        run_and_serve(site, frame, [10, 12])
    (version,) = site.store.recalibrations().records
    assert version.method == method
    assert [change.kind for change in version.decisions] == ["shadow", "ready", "active"]
    (incident,) = site.store.incidents()
    assert incident.closed == version.live[0][0]
    assert site.statuses()[-1] == "ok"
    metrics = pooled(site, frame, 10)
    assert abs(metrics["citl"]) < 0.1 and abs(metrics["slope"] - 1) < 0.1
    assert (site.store.history()[-1].corrected is not None) == (logged == "raw")


@pytest.mark.long
@pytest.mark.parametrize("logged", ["raw", "corrected"])
def test_a_second_drift_gets_a_recalibration_that_includes_the_first(site, logged):
    frame = twice()
    site.set(recalibration={"approval": "auto", "logged": logged})
    if logged == "raw":
        load(site, frame)
        site.run()
        assert told(site) == [("recalibration 2", "ready")]
    else:
        run_and_serve(site, frame, [9, 14, 17])
    assert states(site) == ["retired", "active"]
    (step,) = site.store.active_map().steps
    assert (step.intercept, step.slope) == (pytest.approx(1.6, abs=0.12), 1)
    assert [bool(incident.closed) for incident in site.store.incidents()] == [True, True]
    assert site.statuses()[-1] == "ok"


@pytest.mark.long
def test_one_backfill_equals_weekly_runs(site):
    def results():
        versions = [version.to_dict() for version in site.store.recalibrations().records]
        for version in versions:
            del version["approved_at"], version["map"]["monitor"]
            for change in version["changes"]:
                del change["recorded_at"]
        return versions, [result.to_dict() for result in site.store.history()]

    load(site, twice())
    site.set(recalibration=AUTO, outcomes={"delay": "3 days"})
    site.run()
    backfill = results()
    site.set(name="weekly")
    for number in range(6, 18):
        site.run(as_of=week(number) + timedelta(days=3))
    assert len(backfill[0]) == 2
    assert backfill[0][0]["live"][0]["from"] == str(week(8) + timedelta(days=3))
    assert results() == backfill
    assert told(site).count(("recalibration 1", "ready")) == 1


def test_a_first_run_tells_of_the_incident_that_is_open_now(site):
    load(site, twice())
    site.set(recalibration=AUTO)
    site.run(as_of=week(13))
    assert told(site) == [("drift all", "opened"), ("recalibration 1", "ready")]
    assert site.stored("findings").details[0]["opened"] == str(week(11))


def test_raw_scores_are_judged_through_the_recalibration_of_their_day(any_site):
    frame = drifting(11)
    load(any_site, frame)
    any_site.set(recalibration=AUTO, outcomes={"delay": "3 days"})
    any_site.run()
    served = as_served(any_site, frame)
    for result in any_site.store.history()[9:]:
        window = result.verdict.window
        within = frame["at"].between(pd.Timestamp(window.start), pd.Timestamp(window.end))
        for panel, rows in ((result.panel, frame), (result.corrected, served)):
            mean = panel.metrics["mean_prediction"].value
            assert mean == pytest.approx(rows.risk[within].mean(), abs=1e-5)


def test_it_says_what_it_waits_for_and_ready_is_not_ok(site):
    load(site, drifting(11))
    notes = [site.run(as_of=week(number)).recalibrations.note for number in (6, 11)]
    assert "to fit and test a recalibration: there are" in notes[0]
    assert notes[1].startswith("On the latest 1,500 rows")
    assert (states(site), site.statuses()[-1]) == (["ready"], "drift")
    assert told(site) == [("drift all", "opened"), ("recalibration 1", "ready")]
    assert site.store.active_map().apply(0.3) == 0.3


def test_a_ready_recalibration_is_withdrawn_when_the_drift_passes(site):
    load(site, drifting(14, shift(-1.0, 5, 9)))
    site.run(as_of=week(10))
    assert states(site) == ["ready"]
    site.run()
    assert set(states(site)) == {"rejected"}
    assert ("recalibration 1", "closed") in told(site)


@pytest.mark.long
def test_late_outcomes_and_new_settings_leave_a_frozen_recalibration(site):
    load(site, drifting(11))
    site.set(recalibration=AUTO)
    before = site.run().recalibrations.records
    site.sql("UPDATE scores SET died = 1 WHERE id % 200 = 0")
    site.run(since=week(0))
    site.set(drift={"tolerance": {"citl": 0.25}}, segments=["site"])
    assert site.run().recalibrations.records == before
    assert (site.statuses()[-1], site.statuses("site=north")[-1]) == ("ok", "inconclusive")


@pytest.mark.long
@pytest.mark.parametrize(("north", "reason"), [(0.5, "outside site=north"), (0.08, "confined to")])
def test_drift_in_one_segment_is_declined(site, north, reason):
    frame, drifted = (drifting(9, shift(size, 5), 4000) for size in (0, -1.5))
    is_north = frame.id % 100 < 100 * north
    frame = frame.assign(
        site=np.where(is_north, "north", "south"), died=frame.died.where(~is_north, drifted.died)
    )
    load(site, frame)
    site.set(segments=["site"], recalibration=AUTO)
    registry = site.run().recalibrations
    assert not registry.records
    assert reason in registry.note


def test_bad_windows_stay_out(site):
    frame = drifting(10)
    load(site, frame)
    site.sql("UPDATE scores SET died = NULL WHERE id > 9000 AND id <= 10500 AND died = 0")
    (version,) = site.run().recalibrations.records
    assert site.statuses()[6] == "bad_data"
    assert (version.fitted_on.end, version.rows) == (week(8), 3000)


@pytest.mark.long
@pytest.mark.parametrize("logged", ["raw", "corrected"])
def test_a_table_that_contradicts_logged_gets_no_second_recalibration(site, logged):
    frame = drifting(15)
    load(site, frame)
    site.set(recalibration={"approval": "auto", "logged": logged})
    site.run(as_of=week(9))
    if logged == "raw":
        load(site, as_served(site, frame))
    registry = site.run().recalibrations
    assert states(site) == ["active"]
    assert f"recalibration.logged is {logged}, but" in registry.note
    (step,) = site.store.status().assessment.advice
    assert step in registry.note


def test_a_run_refuses_settings_that_would_misapply_a_live_recalibration(site):
    load(site, drifting(10).assign(newer=0.1))
    site.set(recalibration=AUTO)
    site.run()
    site.set(recalibration={"logged": "corrected"})
    with pytest.raises(InputError, match="went live with raw, and the setting is now corrected"):
        site.run()
    site.set(recalibration=AUTO, predictions={"value": "newer"})
    with pytest.raises(InputError, match="corrects the binary scores in 'risk'"):
        site.run()
