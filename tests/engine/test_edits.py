"""Editing a monitor loses nothing, and incidents keep their ids."""

from datetime import timedelta
from unittest.mock import Mock

import numpy as np
import pytest
import sqlalchemy as sa

from prefect_calibration.core.windows import ALL_TIME, Window
from prefect_calibration.errors import InputError
from prefect_calibration.families import FAMILIES
from prefect_calibration.storage import windows as readings
from tests.engine.steps import told
from tests.site import shift, stream, week

EXTRAS = [{"segments": ["site"]}, {"features": ["risk"]}, {"decision_thresholds": [0.15]}]


def verdicts(site):
    """With every metric but those at a threshold."""
    return [
        (
            r.verdict.window,
            r.verdict.status,
            [r.panel.metrics[m] for m in FAMILIES["binary"].metrics],
        )
        for r in site.store.history("all")
    ]


@pytest.fixture
def frame(site):
    frame = stream(16, 1000, truth=shift(-1, 9))
    site.load(frame)
    site.set(reference=None, recalibration={"propose": "manual"})
    return frame


@pytest.mark.long
@pytest.mark.parametrize("extra", EXTRAS, ids=lambda extra: next(iter(extra)))
def test_after_a_purge_an_addition_keeps_the_reference_and_the_incident(site, frame, extra):
    status = site.run()
    before = verdicts(site)
    site.load(frame[frame["at"] >= str(week(10) + timedelta(days=3))])
    site.set(**extra)
    assert verdicts(site) == before
    after = site.run()
    # A new segment or feature is one more place in which to look for the cause.
    for incident in after.open_incidents:
        incident.details.pop("no_cause", None)
    assert (after.reference, after.open_incidents) == (status.reference, status.open_incidents)
    assert verdicts(site) == before
    assert told(site) == [("drift all", "opened")]
    if "segments" in extra:
        assert site.store.history("site=north")[0].verdict.window.start == week(11)
    if "features" in extra:
        assert site.store.features(Window(week(11), week(12)))[0].feature == "risk"
    if "decision_thresholds" in extra:
        assert after.latest[0].panel.tables["thresholds"]["threshold"] == [0.15]


@pytest.mark.long
@pytest.mark.parametrize("extra", EXTRAS, ids=lambda extra: next(iter(extra)))
def test_an_addition_ends_as_if_it_had_been_there_from_the_start(site, frame, extra):
    def found():
        results = [result.to_dict(tables=True) | {"revision": 0} for result in site.store.history()]
        return results, site.store.features(ALL_TIME), site.store.reference()

    site.run()
    site.set(**extra)
    site.run()
    edited = found()
    site.set(name="fresh")
    site.run()
    assert edited == found()


@pytest.mark.long
def test_a_segment_that_is_taken_out_comes_back_with_its_purged_windows(site, frame):
    site.set(segments=["site"])
    site.run()
    before = site.statuses("site=north")
    site.set(segments=None)
    site.run()
    assert {result.segment for result in site.store.history()} == {"all"}
    site.load(frame[frame["at"] >= str(week(12))])
    site.set(segments=["site"])
    site.run()
    assert site.statuses("site=north") == before


def test_a_revision_stores_only_the_series_that_changed(site):
    frame = stream(6, 1200)
    site.load(frame.assign(site=(frame.id % 12).astype(str)))
    site.set(segments=["site"])
    site.run()
    site.sql("UPDATE results SET died = 1 - died WHERE id = 7199")
    site.run()
    tallies = site.stored("tallies")
    assert sorted(tallies.query("revision == 2").segment) == ["all", "site=11"]
    assert (tallies.is_current == 1).sum() == 6 * 13
    assert {result.revision for result in site.store.status().latest} == {2}


def test_a_corrected_feature_is_read(any_site):
    frame = stream(5)
    any_site.load(frame.assign(z=np.log(frame.risk) - np.log(frame.risk).mean()))
    any_site.set(features=["z"])
    any_site.run()
    (before,) = any_site.store.features(ALL_TIME)
    any_site.sql("UPDATE scores SET z = -z")
    any_site.run()
    assert any_site.store.features(ALL_TIME)[0].difference == pytest.approx(-before.difference)


def test_an_incident_keeps_its_id_when_it_moves_and_under_other_settings(site, frame):
    (first,) = site.run().open_incidents
    site.load(stream(16, 1000, truth=shift(-1, 12)))
    (moved,) = site.run(since=week(0)).open_incidents
    assert moved.opened > first.opened
    site.set(drift={"tolerance": {"citl": 0.3}})
    (edited,) = site.run().open_incidents
    assert {(each.id, each.found_at) for each in (first, moved, edited)} == {
        (first.id, first.found_at)
    }
    assert len(first.id) == 8


@pytest.mark.long
def test_a_withdrawn_incident_that_proves_true_is_the_same_one(site, frame):
    (first,) = site.run().open_incidents
    site.load(stream(16, 1000))
    site.run(since=week(0))
    assert [(each.id, bool(each.withdrawn)) for each in site.store.incidents()] == [
        (first.id, True)
    ]
    site.load(frame)
    site.run(since=week(0))
    assert site.store.incidents() == [first]


def test_the_log_has_each_decision_once(site, frame):
    site.set(recalibration={"propose": "auto", "approval": "auto", "logged": "raw"})
    site.run()
    site.run()
    site.set(schedule="0 7 * * *")
    site.run()
    kinds = [decision.kind for decision in site.store.decisions()]
    assert kinds == ["settings", "source", "reference", "shadow", "ready", "active", "settings"]


def test_a_run_opens_each_database_once_and_loads_no_window_twice(site, frame, monkeypatch):
    site.set(recalibration={"propose": "auto"})
    site.run(as_of=week(15))
    engines, loaded = Mock(wraps=sa.create_engine), Mock(wraps=readings.unpack_tally)
    monkeypatch.setattr(sa, "create_engine", engines)
    monkeypatch.setattr(readings, "unpack_tally", loaded)
    site.run()
    assert (engines.call_count, loaded.call_count) == (2, 15)


def test_undoing_an_edit_tells_people_at_once_how_things_stand(site, frame):
    site.run()
    site.set(drift={"tolerance": {"citl": 5, "slope": 5, "shape": 5}})
    site.run()
    site.set(drift=None)
    site.run()
    assert [event for _, event in told(site)] == ["opened", "closed", "opened"]


def test_an_edit_after_a_purge_picks_no_other_reference_unasked(site, frame):
    site.run()
    site.load(frame[frame["at"] >= str(week(8))])
    site.set(predictions={"repeats": "first"})
    with pytest.raises(InputError, match="no longer holds the reference, from 2024-01-01"):
        site.run()
    assert ("drift all", "closed") not in told(site)
    site.set(reference={"from": week(8), "before": week(9)})
    assert site.run().has_drift


@pytest.mark.long
def test_a_segment_has_not_gone_silent_in_windows_that_were_not_cut_by_it(site, frame):
    site.set(segments=["site"])
    site.run(as_of=week(9))
    site.set(segments=None)
    site.run()
    site.load(frame[frame["at"] >= str(week(14))])
    site.set(segments=["site"])
    site.run()
    assert "no_data" not in [incident.kind for incident in site.store.incidents()]


@pytest.mark.long
def test_a_segment_that_comes_back_brings_no_rows_that_were_corrected_since(site, frame):
    site.set(segments=["site"])
    site.run()
    site.set(segments=None)
    site.load(calm := stream(16, 1000))
    site.run(since=week(0))
    site.load(calm[calm["at"] >= str(week(14))])
    site.set(segments=["site"])
    assert not site.run().has_drift
