"""What is shown follows the settings and the date, and nothing stored is lost."""

from datetime import UTC, datetime, time, timedelta

import pytest
import time_machine

from prefect_calibration import Store
from tests.engine.steps import told
from tests.site import history, shift, stream, week


def on(number):
    """The clock at noon on the Monday of a week."""
    return time_machine.travel(datetime.combine(week(number), time(12), UTC))


def load_drift(site, weeks=9, last=99):
    site.load(stream(weeks, 600, truth=shift(-1.2, 6, last), seed=1))
    site.set(recalibration={"propose": "manual"})


def test_until_ends_the_silence_of_a_retired_model(any_site):
    site = any_site
    site.load(stream(6))
    site.set(until=None)
    (silence,) = site.run(as_of=week(9)).open_incidents
    site.set(until=week(6))
    for status in (site.store.status(), site.run()):
        assert (status.open_incidents, status.latest[0].verdict.window.end) == ([], week(6))
        assert [(i.id, bool(i.withdrawn)) for i in site.store.incidents()] == [(silence.id, True)]
    assert told(site) == [("no_data all", "opened"), ("no_data all", "closed")]
    assert (len(site.stored("verdicts")), len(site.stored("readings"))) == (6, 9)


def test_until_ends_a_silence_that_was_found_before_its_days_matured(site):
    site.load(stream(8))
    site.set(until=None, outcomes={"delay": "14 days"}, predictions={"delay": "0 days"})
    (silence,) = site.run(as_of=week(9)).open_incidents
    assert silence.is_recent
    site.set(until=week(8))
    assert not site.run().open_incidents
    assert [event for _, event in told(site)] == ["opened", "closed"]


def test_until_does_so_beside_another_edit(site):
    site.load(stream(6))
    site.set(until=None)
    site.run(as_of=week(9))
    site.set(until=week(6), drift={"tolerance": {"citl": 0.3}})
    site.run()
    assert told(site)[-1] == ("no_data all", "closed")


@pytest.mark.long
@pytest.mark.parametrize("until", [0, 2, 5])
def test_undoing_until_brings_all_back_though_the_rows_are_gone(site, until):
    load_drift(site, 16, last=7)
    site.run()
    before = history(site.config), site.store.incidents()
    assert before[1][0].closed
    site.set(until=week(until))
    status = site.run()
    assert (len(site.statuses()), bool(status.reference)) == (until, until > 4)
    site.sql(f"DELETE FROM scores WHERE at < '{week(12)}'")
    site.set(until=week(16))
    site.run()
    assert (history(site.config), site.store.incidents()) == before
    assert told(site) == []


def test_an_incident_that_closed_after_until_is_open(site):
    load_drift(site, 16, last=7)
    site.run()
    site.set(until=week(8))
    assert site.store.status().open_incidents == site.run().open_incidents != []


def test_a_longer_delay_takes_back_verdicts_until_their_outcomes_are_in(any_site):
    site = any_site
    load_drift(site)
    with on(9):
        assert site.run().has_drift
        site.set(outcomes={"delay": "21 days"})
        assert not site.store.status().has_drift
        assert not site.run().has_drift
        assert len(site.statuses()) == len(site.store.status_history()["all"]) == 6
    site.load(stream(9, 600, seed=1))
    with on(12):
        assert len(site.statuses()) == 6
        site.run()
        assert len(site.statuses()) == 9
        assert "drift" not in site.statuses()
    assert told(site) == [("drift all", "opened"), ("drift all", "closed")]


def test_a_clock_that_was_a_year_ahead_leaves_no_trace_in_later_verdicts(any_site, monkeypatch):
    site, frame = any_site, stream(14, 600, truth=shift(-1.2, 7), seed=1)
    monkeypatch.setattr("prefect_calibration.engine.plan.INCOMPLETE_ROW_BUDGET", 0)
    site.load(frame[frame["at"] < str(week(6))])
    site.set(until=None)
    with on(58):
        site.run()
    with on(6):
        for status in (site.store.status(), site.run()):
            assert (status.open_incidents, status.latest[0].verdict.window.end) == ([], week(6))
        assert status.last_run.started_at.date() == week(6)
    site.load(frame)
    site.set(until=None)
    with on(14):
        status = site.run()
        assert [result.panel.rows for result in site.store.history()] == [600] * 14
    assert status.has_drift
    assert status.recalibrations.records


def test_an_earlier_day_shows_its_own_verdict_and_changes_nothing(any_site):
    site = any_site
    load_drift(site, 12)
    site.set(recalibration={"propose": "auto"})
    assert site.run().recalibrations.records
    before = history(site.config), site.store.incidents(), told(site)
    result = site.command(
        "run", "CONFIG", "--as-of", week(6) + timedelta(days=3), "--fail-on-drift"
    )
    assert (result.exit_code, result.stdout.split()[1]) == (0, "ok")
    assert "Recalibration" not in result.stdout
    assert Store(site.monitor, as_of=week(7)).status().has_drift
    assert (history(site.config), site.store.incidents(), told(site)) == before


@pytest.mark.long
def test_an_earlier_day_gets_a_report_of_its_own(site):
    load_drift(site)
    site.set(report="r.html")
    site.run(as_of=week(5))
    site.run()
    site.run(as_of=week(6))
    now, then = site.folder / "r.html", site.folder / f"r-as-of-{week(6)}.html"
    assert set(site.folder.glob("*.html")) == {now, then}
    assert "The model has drifted" in now.read_text()
    assert "As of 12 Feb 2024" in then.read_text()
    assert "The model has drifted" not in then.read_text()
    assert "Check that the monitor is running" not in then.read_text()
