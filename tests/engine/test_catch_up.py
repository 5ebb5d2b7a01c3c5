"""A run catches up, and any order of runs ends in the same store."""

from datetime import timedelta

import pandas as pd
import pytest

from prefect_calibration.errors import InputError
from tests.engine.steps import told
from tests.site import shift, stream, week


def summary(site):
    results = [
        (r.segment, r.verdict.window, r.verdict.status, r.verdict.reasons)
        for r in site.store.history()
    ]
    return results, [(i.topic, i.opened, i.closed, i.summary) for i in site.store.incidents()]


@pytest.fixture
def drifting(site):
    site.load(stream(12, 1000, truth=shift(-1, 7)))
    site.set(recalibration={"propose": "manual"})
    return site


@pytest.mark.long
def test_drift_is_found_and_a_second_run_adds_nothing(any_site):
    any_site.load(stream(9, 600, truth=shift(-1.2, 6), seed=1))
    any_site.set(segments=["site"], features=["site", "risk"])
    assert any_site.run().has_drift
    # These four weeks happen to hint at lasting shocks, so one bad week is not yet enough.
    assert any_site.statuses() == [
        *["reference"] * 4,
        *["inconclusive"] * 2,
        "watch",
        "drift",
        "drift",
    ]
    tables = ["readings", "tallies", "metrics", "verdicts", "incidents", "findings"]
    before = [len(any_site.stored(table)) for table in tables]
    any_site.run()
    assert [len(any_site.stored(table)) for table in tables] == before
    assert list(any_site.stored("runs").state) == ["completed"] * 2


@pytest.mark.long
@pytest.mark.parametrize("reference", ["set", "unset"])
def test_week_by_week_equals_one_run(site, reference):
    frame = stream(22, 500, truth=shift(-1.2, 14, 16))
    frame.loc[frame["at"] > str(week(15)), "site"] = frame.site.replace("south", "east")
    site.load(frame)
    site.set(segments=["site"], recalibration={"propose": "manual"})
    if reference == "unset":
        site.set(reference=None)
    site.run()
    at_once = summary(site)
    assert at_once[1]
    site.set(name="weekly")
    for number in range(1, 23):
        site.run(as_of=week(number))
    assert summary(site) == at_once


def test_a_window_waits_for_its_delay(drifting):
    drifting.set(outcomes={"delay": "10 days"})
    drifting.run(as_of=week(6) + timedelta(days=9))
    assert len(drifting.statuses()) == 5
    drifting.run(as_of=week(6) + timedelta(days=10))
    assert len(drifting.statuses()) == 6


def test_a_late_outcome_makes_a_revision_and_no_second_alert(drifting):
    drifting.sql("DELETE FROM results WHERE id BETWEEN 8001 AND 8020")
    drifting.run()
    drifting.load(stream(12, 1000, truth=shift(-1, 7)))
    drifting.run()
    ninth = drifting.store.history("all")[8]
    assert (ninth.revision, ninth.panel.rows) == (2, 1000)
    tallies = drifting.stored("tallies")
    assert sorted(tallies[tallies.window_start == pd.Timestamp(week(8))].row_count) == [980, 1000]
    assert told(drifting) == [("drift all", "opened")]


def test_a_correction_that_removes_the_drift_withdraws_it(drifting):
    drifting.run()
    drifting.load(stream(12, 1000))
    assert not drifting.run().has_drift
    (incident,) = drifting.store.incidents()
    assert incident.withdrawn and incident.closed
    assert told(drifting) == [("drift all", "opened"), ("drift all", "closed")]


def test_a_segment_that_a_correction_removes_leaves_no_verdict(site):
    site.load(stream(5))
    site.set(segments=["site"])
    site.run()
    site.sql("UPDATE scores SET site = 'east' WHERE site = 'south'")
    site.run(since=week(0))
    assert set(site.stored("verdicts").segment) == {"all", "site=east", "site=north"}


def test_a_first_run_tells_only_what_is_open(site):
    site.load(stream(20, 1000, truth=shift(-1.2, 6, 8)))
    site.set(recalibration={"propose": "manual"})
    site.run()
    assert [incident.closed is not None for incident in site.store.incidents()] == [True]
    assert told(site) == []
    site.set(name="live")
    site.run(as_of=week(5))
    site.run()
    assert told(site) == [("drift all", "opened"), ("drift all", "closed")]


def test_an_edited_monitor_keeps_its_earlier_history_and_does_not_alert_again(drifting):
    drifting.run()
    first = summary(drifting)
    drifting.set(drift={"tolerance": {"citl": 0.3}})
    assert drifting.store.history() == []
    drifting.run()
    assert told(drifting) == [("drift all", "opened")]
    drifting.set(drift=None)
    assert summary(drifting) == first


def test_a_bad_window_stays_out_and_the_others_go_on(site):
    frame = stream(8)
    frame.loc[5 * 400 : 5 * 400 + 9, "risk"] = 999
    site.load(frame)
    site.run()
    assert site.statuses()[4:] == ["inconclusive", "bad_data", "ok", "ok"]
    assert "predictions.scale" in " ".join(site.store.history()[5].verdict.reasons)
    site.load(stream(8))
    site.run()
    assert site.statuses()[4:] == ["inconclusive", "inconclusive", "ok", "ok"]


def test_empty_one_row_and_one_class_windows(site):
    frame = stream(9)
    number = frame.index // 400
    frame.loc[number == 7, "died"] = 0
    site.load(frame[(number != 5) & ((number != 6) | (frame.index == 2400))])
    site.set(quality={"min_volume": 0})
    site.run()
    empty, single, one_class = site.store.history()[5:8]
    assert (empty.verdict.status, empty.panel.rows, single.panel.rows) == ("no_data", 0, 1)
    for result in (empty, single, one_class):
        assert result.panel.metrics["auc"].value is None
        assert result.panel.metrics["auc"].reason


def test_a_reference_with_too_few_events_is_refused_on_every_run(site):
    site.load(stream(8, 20))
    for _ in range(2):
        with pytest.raises(InputError, match=r"reference.*events"):
            site.run()
    assert site.store.status().last_run.state == "failed"
    assert len(site.statuses()) == 8


def test_predictions_that_stop_open_an_incident(site):
    site.load(stream(6))
    site.set(until=None)
    status = site.run(as_of=week(10))
    assert [incident.kind for incident in status.open_incidents] == ["no_data"]


def test_change_from_the_reference(drifting):
    drifting.run()
    last, reference = drifting.store.history()[-1], drifting.store.reference()["all"]
    assert reference.rows == 4000
    change = last.change["citl"]
    assert change.value == last.panel.metrics["citl"].value - reference.metrics["citl"].value
    assert change.lower < -1 < change.upper


@pytest.mark.long
def test_an_edited_monitor_replayed_from_early_on_withdraws_nothing(drifting):
    drifting.run()
    drifting.set(drift={"tolerance": {"citl": 0.3}})
    drifting.run(as_of=week(6))
    assert told(drifting) == [("drift all", "opened")]
    drifting.run()
    assert told(drifting) == [("drift all", "opened")]


@pytest.mark.long
def test_old_rows_that_are_loaded_late_are_found(site):
    frame = stream(60, 200)
    number = frame.index // 200
    site.load(frame[(number > 3) & (number != 5)])
    with pytest.raises(InputError, match="reference"):
        site.run()
    site.load(frame[number != 5])
    site.run()
    assert site.statuses()[3:6:2] == ["reference", "no_data"]
    site.load(frame)
    site.run()
    assert site.store.history("all")[5].panel.rows == 200
