"""Stored history outlives the source's rows, and still takes real corrections."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from prefect_calibration.core.windows import ALL_TIME
from prefect_calibration.engine.pipeline import read_planned
from prefect_calibration.engine.plan import plan_reads
from prefect_calibration.errors import InputError
from tests.site import START, created, stream, week

WEEKS, ROWS = 5, 210


def patients():
    """Deaths are noted within days, and survivals after a week."""
    frame = stream(WEEKS, ROWS)
    wait = np.where(frame.died, frame.id % 3, 7)
    return frame.assign(noted=frame["at"] + pd.to_timedelta(wait, unit="D"))


def catch_up(site, since=None, *, apart=False):
    """Read every window. Returns the weeks that got a new revision, and those that were kept."""
    with created(site.monitor) as job:
        plan = plan_reads(job, datetime.now(UTC), since)
        if apart:
            # Read apart, a window's neighbours are not at hand.
            plan = replace(plan, batches=[[size] for batch in plan.batches for size in batch])
        found = read_planned(job, plan)
    return [
        [(start - START).days // 7 for start in starts] for starts in (found.saved, found.purged)
    ]


def usable(site):
    with site.store.open() as stored:
        return [item.row_counts.usable for item in stored.windows.by_start().values()]


def load(site, frame, missing="unknown"):
    site.load(frame)
    listed = frame if missing == "unknown" else frame.query("died == 1")
    site.write("results", listed[["id", "died", "noted"]])
    site.set(outcomes={"missing": missing, "delay": "7 days"})


PURGES = {
    "most scores": ["DELETE FROM scores WHERE at < '{}' AND id % 50 > 0"],
    "outcomes by their time": ["DELETE FROM results WHERE noted < '{}'"],
    "both": [
        "DELETE FROM results WHERE id IN (SELECT id FROM scores WHERE at < '{}')",
        "DELETE FROM scores WHERE at < '{}'",
    ],
}


@pytest.mark.long
@pytest.mark.parametrize("missing", ["unknown", pytest.param("no_event", marks=pytest.mark.slow)])
@pytest.mark.parametrize("purge", PURGES)
def test_a_rolling_purge_changes_no_stored_window(site, purge, missing):
    load(site, patients(), missing)
    catch_up(site)
    for days in (0.4, 2, 7.3, 21.4):
        for statement in PURGES[purge]:
            site.sql(statement.format(datetime(2024, 1, 1) + timedelta(days=days)))
        saved, kept = catch_up(site)
        assert saved == [], days
    assert kept


def test_a_later_score_does_not_replace_a_purged_first_one(site):
    frame = patients()
    again = frame[:ROWS].assign(at=frame["at"] + pd.Timedelta(weeks=1))
    load(site, pd.concat([frame, again]))
    site.set(predictions={"repeats": "first"})
    catch_up(site)
    site.sql(f"DELETE FROM scores WHERE at < '{week(1)}'")
    assert catch_up(site, apart=True) == [[], [1]]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE results SET died = 0 WHERE id % 4 > 0 AND id {}",
        "UPDATE scores SET risk = 0.5 WHERE id {}",
        "UPDATE scores SET site = 'north' WHERE id {} AND id % 5 = 0",
    ],
)
def test_changed_values_are_taken_while_old_rows_are_purged(site, statement):
    load(site, patients())
    site.set(segments=["site"])
    catch_up(site)
    site.sql(f"DELETE FROM scores WHERE at < '{week(1) + timedelta(days=2)}'")
    site.sql(statement.format(f"BETWEEN {4 * ROWS + 1} AND {5 * ROWS}"))
    assert catch_up(site) == [[4], [1]]


@pytest.mark.long
@pytest.mark.parametrize(
    ("missing", "statement"),
    [
        ("unknown", "UPDATE scores SET risk = 999 WHERE id {} AND id % 20 = 0"),
        ("unknown", "UPDATE results SET died = NULL WHERE id {} AND id % 20 = 0"),
        ("unknown", "DELETE FROM scores WHERE id {} AND id % 20 = 0"),
        ("no_event", "UPDATE results SET died = 7 WHERE id {}"),
        ("no_event", "DELETE FROM results WHERE id = (SELECT min(id) FROM results WHERE id {})"),
    ],
)
def test_even_a_small_loss_is_taken_only_on_request(site, missing, statement):
    load(site, patients(), missing)
    catch_up(site)
    site.sql(statement.format(f"BETWEEN {4 * ROWS + 1} AND {5 * ROWS}"))
    assert catch_up(site) == [[], [4]]
    if "died = 7" not in statement:
        assert catch_up(site, since=week(4)) == [[4], []]


BLANKED = [
    "id = NULL",
    "risk = NULL",
    "died = NULL",
    "site = NULL",
    "site = 'REDACTED'",
    "age = NULL",
    "model = NULL",
    "rival = NULL",
]


def monitor_with_every_column(site):
    frame = stream(7)
    frame = frame.assign(age=frame.id % 70, model="v1", rival=frame.risk / 2)
    site.load(frame)
    site.write("scores", frame)
    site.set(segments=["site"], features=["age"], outcomes={"table": None})
    site.set(predictions={"version": "model", "challengers": ["rival"]})
    site.run()


def results(site):
    history = [{**each.to_dict(tables=True), "revision": None} for each in site.store.history()]
    return history, site.store.reference(), site.store.features(ALL_TIME)


@pytest.mark.long
@pytest.mark.parametrize("blanked", BLANKED)
def test_a_retention_job_that_blanks_a_column_changes_no_stored_window(site, blanked):
    monitor_with_every_column(site)
    before = results(site)
    for days in (1, 9, 35):
        site.sql(f"UPDATE scores SET {blanked} WHERE at < '{START + timedelta(days=days)}'")
        assert "stored results are kept" in site.run().last_run.notes[0]
        assert results(site) == before


def damage_as_release_0_2_did(site, blanked, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("prefect_calibration.engine.read.has_lost_values", lambda *_: False)
        patched.setattr("prefect_calibration.engine.read.has_lost_features", lambda *_: False)
        for days in (9, 35):
            site.sql(f"UPDATE scores SET {blanked} WHERE at < '{START + timedelta(days=days)}'")
            with suppress(InputError):
                site.run()


def migrate_again(site):
    with site.store.database.connector.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE calibration_version SET version_num = '0002'")


# Release 0.2.0 kept a window that had lost its outcomes.
@pytest.mark.long
@pytest.mark.parametrize("blanked", [each for each in BLANKED if each != "died = NULL"])
def test_the_migration_restores_windows_that_were_overwritten(site, blanked, monkeypatch):
    monitor_with_every_column(site)
    before = results(site)
    damage_as_release_0_2_did(site, blanked, monkeypatch)
    assert site.stored("readings").revision.max() == 3
    migrate_again(site)
    site.run()
    assert results(site) == before


@pytest.mark.long
def test_the_migration_restores_them_on_every_database(any_site, monkeypatch):
    test_the_migration_restores_windows_that_were_overwritten(any_site, "id = NULL", monkeypatch)


@pytest.mark.long
def test_the_migration_leaves_corrections_alone(site):
    monitor_with_every_column(site)
    site.sql("UPDATE scores SET died = 1 - died, site = 'north' WHERE id % 50 = 0")
    site.sql("DELETE FROM scores WHERE id % 7 = 0")
    site.run(since=START)
    before = site.store.history()
    migrate_again(site)
    assert site.store.history() == before


def test_a_late_event_that_takes_later_scores_out_is_no_purge(site):
    at = pd.to_datetime(["2024-01-02", "2024-01-04"])
    site.load(pd.DataFrame({"id": 1, "at": at, "risk": 0.3, "died": 0}))
    site.write("results", pd.DataFrame({"id": [2], "noted": pd.to_datetime(["2024-01-03"])}))
    site.set(predictions={"repeats": "all"}, outcomes={"value": None, "missing": "no_event"})
    site.set(outcomes={"time": "noted", "within": "2 days", "delay": "2 days"})
    catch_up(site)
    assert usable(site) == [2]
    site.sql("UPDATE results SET id = 1")
    assert catch_up(site) == [[0], []]
    assert usable(site) == [1]


def test_deleting_bad_rows_cures_even_the_oldest_window(site):
    frame = patients()
    load(site, pd.concat([frame, frame[:80].assign(id=-frame.id, risk=999), frame[:80]]))
    catch_up(site)
    load(site, frame)
    assert catch_up(site) == [[0], []]


def test_a_large_deletion_is_taken_only_on_request(site):
    load(site, patients())
    catch_up(site)
    site.sql(f"DELETE FROM scores WHERE id BETWEEN {3 * ROWS + 1} AND {3 * ROWS + 100}")
    site.sql(f"DELETE FROM results WHERE id <= {ROWS}")
    assert catch_up(site) == [[], [0, 3]]
    assert catch_up(site, since=START) == [[3], [0]]
    assert usable(site) == [ROWS, ROWS, ROWS, ROWS - 100, ROWS]


@pytest.mark.long
def test_the_reference_and_the_verdicts_survive(site):
    frame = stream(9)
    site.load(frame[: 8 * 400])
    site.run()
    before = site.store.history(), site.store.reference()
    site.load(frame[frame["at"] >= str(week(5) + timedelta(days=3))])
    status = site.run()
    assert (site.store.history()[:8], site.store.reference()) == before
    assert site.statuses()[8:] == ["ok"]
    assert "stored results are kept" in status.last_run.notes[0]


@pytest.mark.long
@pytest.mark.parametrize("overwritten", ["died = 0", "age = 0", "ward = 'REDACTED'"])
def test_a_column_that_is_overwritten_with_a_constant_changes_no_stored_window(site, overwritten):
    frame = stream(7)
    site.load(frame)
    site.write("scores", frame.assign(age=frame.id % 70, ward=frame.site))
    site.set(features=["age", "ward"], outcomes={"table": None})
    site.run()
    before = results(site)
    site.sql(f"UPDATE scores SET {overwritten}")
    assert "stored results are kept" in site.run().last_run.notes[0]
    assert results(site) == before


def with_late_outcomes(site, **settings):
    """Run while a third of the last three weeks' outcomes are missing, and then add those."""
    frame = stream(7)
    frame["age"] = frame.id % 70
    site.load(frame)
    site.write("results", frame.loc[(frame.id % 3 > 0) | (frame.id <= 1600), ["id", "died"]])
    site.set(**settings)
    assert site.run().assessment.state == "bad_data"
    site.load(frame)


def test_a_window_whose_feature_is_blanked_still_takes_its_late_outcomes(site):
    with_late_outcomes(site, features=["age"])
    site.sql("UPDATE scores SET age = NULL")
    assert not site.run().open_incidents
    assert [each.panel.rows for each in site.store.history()] == [400] * 7
    # The features' sums are still those of the rows that had an outcome at first.
    (age,) = site.store.features(ALL_TIME)
    assert age.top_rows + age.rest_rows == 2400


def test_late_outcomes_do_not_hide_a_blanked_segment(site):
    with_late_outcomes(site, segments=["site"])
    site.sql("UPDATE scores SET site = NULL WHERE id % 10 = 0")
    site.run()
    assert {each.segment for each in site.store.history()} == {"all", "site=north", "site=south"}
