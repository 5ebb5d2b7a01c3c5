"""A load that is under way makes a run wait, and a faulty one heals."""

import pandas as pd
import pytest

from prefect_calibration.errors import CalibrationError
from tests.engine.steps import told
from tests.engine.test_time_limits import on
from tests.site import stream, week

FRAME = stream(8, 1000)
EVENTS = FRAME.query("died == 1")[["id", "died"]]
HALVES = {
    "at random": lambda rows: rows[rows.id % 2 == 0],
    "in order of time": lambda rows: rows[rows.id < 4500],
    "not at all": lambda rows: rows[:0],
}


def judge_seven_weeks(site):
    site.load(FRAME)
    site.write("results", EVENTS)
    site.set(outcomes={"missing": "no_event"})
    site.run(as_of=week(7))


def waits_and_goes_on(site, table, half):
    judge_seven_weeks(site)
    whole = EVENTS if table == "results" else FRAME.drop(columns="died")
    site.write(table, HALVES[half](whole))
    for _ in range(2):
        assert f"from {week(7)} is waiting" in site.run().last_run.notes[-1]
    assert len(site.statuses()) == 7
    site.write(table, whole)
    assert site.run().last_run.notes == []
    assert (site.statuses()[7:], told(site)) == (["ok"], [])
    assert set(site.stored("readings").revision) == {1}


def test_a_run_waits_for_a_half_loaded_table_of_events(any_site):
    waits_and_goes_on(any_site, "results", "at random")


@pytest.mark.long
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("table", ["results", "scores"])
def test_however_either_table_is_loaded(site, table, half):
    waits_and_goes_on(site, table, half)


def test_a_wait_that_lasts_fails_the_run_until_someone_says_go_on(site):
    with on(7):
        judge_seven_weeks(site)
    site.write("results", HALVES["at random"](EVENTS))
    with on(8):
        site.run()
    for number in (9, 10):
        with on(number), pytest.raises(CalibrationError, match=f"--since {week(7)}"):
            site.run()
    assert site.run(since=week(7)).latest[0].verdict.window.start == week(7)
    assert set(site.stored("readings").revision) == {1}


@pytest.mark.long
@pytest.mark.parametrize("table", ["results", "scores"])
@pytest.mark.parametrize("purged", [6500, 7000])
def test_a_purge_right_up_to_the_new_window_is_no_reason_to_wait(site, table, purged):
    judge_seven_weeks(site)
    ids = FRAME.sort_values("at").id[:purged]
    whole = EVENTS if table == "results" else FRAME.drop(columns="died")
    site.write(table, whole[~whole.id.isin(ids)])
    site.run()
    assert site.statuses()[7:] == ["ok"]
    assert set(site.stored("readings").revision) == {1}


@pytest.fixture
def large(monkeypatch):
    """As with large tables, a run has room for one window of each turn. Six count as a year."""
    for name in ("COMPLETE_ROW_BUDGET", "INCOMPLETE_ROW_BUDGET"):
        monkeypatch.setattr(f"prefect_calibration.engine.plan.{name}", 1)
    monkeypatch.setattr("prefect_calibration.engine.plan.OLD_WINDOW_AGE", 6)


def one_table(site, frame):
    site.load(frame)
    site.write("scores", frame)
    site.set(predictions={"id": None}, outcomes={"table": None})


def sizes(site):
    return [(result.panel.rows, result.panel.events) for result in site.store.history()]


def true_sizes(frame):
    return [(len(rows), rows.died.sum()) for _, rows in frame.groupby(frame.index // 400)]


@pytest.mark.long
@pytest.mark.parametrize("table", ["results", "scores"])
def test_a_history_that_was_first_read_partly_loaded_heals(any_site, large, table):
    site, frame = any_site, stream(14, 400)
    tables = {"scores": frame.drop(columns="died"), "results": frame.query("died == 1")}
    site.load(frame)
    site.set(outcomes={"missing": "no_event"})
    for name, rows in tables.items():
        site.write(name, rows[rows.id % 5 < 3] if name == table else rows)
    site.run()
    site.write(table, tables[table])
    assert site.run().open_incidents == []
    assert sizes(site) == true_sizes(frame)
    assert site.store.reference()["all"].events == frame.died[:1600].sum()


def test_a_reference_that_alone_was_partly_loaded_heals(site, large):
    frame = stream(14, 400)
    site.load(frame[(frame.id > 1600) | (frame.id % 5 < 3)])
    site.run()
    site.load(frame)
    site.run()
    assert site.store.reference()["all"].rows == 1600


@pytest.mark.long
@pytest.mark.parametrize("span", [("2024", "2025"), ("2024-03-26 10:00", "2024-03-29 15:00")])
def test_a_load_that_was_doubled_and_repaired_heals(any_site, large, span):
    frame = stream(14, 400)
    one_table(any_site, pd.concat([frame, frame[frame["at"].between(*span)]]))
    any_site.run()
    one_table(any_site, frame)
    assert any_site.run().last_run.notes == []
    assert sizes(any_site) == true_sizes(frame)


def test_a_repair_is_seen_though_outcomes_came_meanwhile(site):
    frame = stream(6, 400)
    early = frame.assign(died=frame.died.where(frame.id % 20 > 0))
    one_table(site, pd.concat([early, early]))
    site.run()
    one_table(site, frame)
    site.run()
    assert sizes(site) == true_sizes(frame)


def test_losing_exactly_half_of_each_day_is_no_repair(site):
    frame = stream(6, 420).sort_values("id")
    frame["at"] = pd.Timestamp(week(0)) + pd.to_timedelta(frame.index // 60, unit="D")
    one_table(site, frame)
    site.run()
    one_table(site, frame[::2])
    site.run()
    assert {rows for rows, _ in sizes(site)} == {420}
