"""Rows that are left out, keys that are wrong, and text that must stay in the source."""

import os
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

from prefect_calibration.errors import InputError
from prefect_calibration.sources import layout
from tests.site import shift, stream, week
from tests.sources.reading import assert_holds, read, reasons

CLEAN = stream(2, 100)


def test_a_few_bad_rows_hide_no_drift(db):
    frame = stream(6, 1000, truth=shift(-1, 4))
    bad = frame.assign(died=frame.died.astype(float))
    for first in (4000, 5000):
        bad.loc[first, "risk"], bad.loc[first + 1, "died"] = None, 7
    db.load(bad)
    db.sql("INSERT INTO scores SELECT * FROM scores WHERE id = 5500")
    db.set(segments=["site"])
    assert db.run().has_drift
    last, *segments = (result.to_dict() for result in db.store.history()[-3:])
    assert (last["rows"], last["bad_rows"]) == (998, 3)
    assert last["left_out"] == {"repeated": 1, "no_score": 1, "bad_outcome": 1}
    assert sum(each["bad_rows"] for each in segments) == 3
    assert "1 with no score" in db.command("status", "CONFIG").output


def test_the_share_of_bad_rows_is_a_setting(db):
    frame = stream(2, 400)
    spoiled = frame.index[frame.died == 0][:5]
    db.load(frame.assign(risk=frame.risk.drop(spoiled)))
    assert "5 of 400 predictions have no score" in reasons(db)
    db.set(quality={"max_bad_rows": "2%"})
    assert not reasons(db)


@pytest.mark.parametrize(("died", "fails"), [(0, False), (1, True)])
def test_bad_rows_that_hold_many_events_fail_sooner(db, died, fails):
    frame = stream(2, 2000, truth=shift(-1, 0))
    db.load(frame.assign(risk=frame.risk.drop(frame.index[frame.died == died][:18])))
    assert ("enough of the events to change the verdict" in reasons(db)) == fails


def test_a_small_segment_without_scores_is_bad_data_and_not_silent(site):
    frame = stream(5, 2000)
    frame.loc[(frame.id % 120 == 0) & (frame.died == 0), "site"] = "annex"
    site.load(frame.assign(risk=frame.risk.mask((frame.site == "annex") & (frame.id > 8000))))
    site.set(segments=["site"])
    site.run()
    assert (site.statuses()[-1], site.statuses("site=annex")[-1]) == ("ok", "bad_data")


@pytest.mark.parametrize("table", ["scores", "results"])
@pytest.mark.parametrize("repeats", ["first", "all"])
def test_no_key_is_trusted(db, monkeypatch, table, repeats):
    """As in a warehouse that accepts keys without enforcing them."""
    monkeypatch.setattr(layout, "_keys_and_indexes", lambda *_: [(["id"], True)])
    db.load(CLEAN)
    db.set(predictions={"repeats": repeats})
    # The repeats are in another window, where a count within the window would miss them.
    again = CLEAN[:30].assign(at=CLEAN["at"][:30] + timedelta(weeks=1))
    extra = again.drop(columns="died") if table == "scores" else again[["id", "died"]]
    extra.to_sql(table, db.engine, index=False, if_exists="append")
    expected = pd.concat([CLEAN, again]) if (table, repeats) == ("scores", "all") else CLEAN
    assert_holds(read(db), expected)
    assert_holds(read(db, start=week(1)), expected[expected["at"] >= pd.Timestamp(week(1))])


@pytest.mark.parametrize("table", ["scores", "results"])
@pytest.mark.parametrize("way", ["invalid index", "inherits"])
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_keys_that_postgresql_does_not_enforce(db, table, way):
    db.load(CLEAN)
    db.set(predictions={"repeats": "first"})
    if way == "inherits":
        db.sql(f"ALTER TABLE {table} ADD PRIMARY KEY (id)")
        db.sql(f"CREATE TABLE child () INHERITS ({table})")
        db.sql(f"INSERT INTO child SELECT * FROM {table} WHERE id < 50")
    else:
        db.sql(f"INSERT INTO {table} SELECT * FROM {table} WHERE id < 50")
        with (
            db.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection,
            pytest.raises(sa.exc.IntegrityError),
        ):
            connection.exec_driver_sql(f"CREATE UNIQUE INDEX CONCURRENTLY ON {table} (id)")
    try:
        assert_holds(read(db), CLEAN)
    finally:
        db.sql("DROP TABLE IF EXISTS child")


@pytest.mark.parametrize("has_value", [False, True])
def test_scores_made_after_their_event_are_left_out_and_counted(db, has_value):
    events = CLEAN[CLEAN.died == 1]
    hours = np.resize([-30, 5, 0], len(events))
    when = events["at"] + pd.to_timedelta(hours, unit="h")
    # Known only by its date, an event may have come after any score of that day.
    when = when.mask(hours == 0, when.dt.normalize())
    db.load(CLEAN)
    db.write("results", events[["id", "died"]].assign(at=when))
    db.set(outcomes={"time": "at", "missing": "no_event", "value": "died" if has_value else None})
    readings = read(db)
    assert_holds(readings, CLEAN.drop(events.index[hours < 0]))
    assert sum(each.row_counts.after_event for each in readings) == (hours < 0).sum() > 5
    assert not reasons(db)


def test_a_new_spelling_is_the_same_segment(db):
    frame = stream(7)
    north = np.where(
        frame.id <= 1800, "North wing", np.resize(["north wing ", "NORTH  WING"], 2800)
    )
    db.load(frame.assign(site=np.where(frame.site == "north", north, "south")))
    db.set(segments=["site"])
    db.run(as_of=week(5))
    assert not db.run().open_incidents
    assert set(db.store.status_history()) == {"all", "site=North wing", "site=south"}
    rows = [result.panel.rows for result in db.store.history("site=North wing")]
    assert rows == (frame.site == "north").to_numpy().reshape(7, -1).sum(axis=1).tolist()
    db.run(since=week(0))
    assert {result.revision for result in db.store.history()} == {1}


@pytest.mark.long
@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ("%d-%m-%Y %H:%M", "800 times are missing or unreadable"),
        ("1969-12-31 %H:%M", "800 times are before 3 January 1970"),
        (f"{date.today().year + 100}-%m-%d %H:%M", "800 times are over a year ahead"),
    ],
)
def test_times_that_turn_bad_are_bad_data(db, form, reason):
    frame = stream(7)
    db.load(frame)
    text = frame["at"].astype(str).mask(frame.id > 2000, frame["at"].dt.strftime(form))
    db.write("scores", frame.assign(at=text))
    (incident,) = db.run().open_incidents
    assert db.statuses()[4:] == ["inconclusive", "bad_data", "bad_data"]
    assert incident.kind == "bad_data"
    assert reason in incident.summary


def test_a_few_bad_times_do_not_explain_a_silence(site):
    frame = stream(6)
    site.load(frame)
    site.write("scores", frame.assign(at=frame["at"].mask(frame.id < 20))[:2000])
    assert [incident.kind for incident in site.run().open_incidents] == ["no_data"]


@pytest.mark.parametrize(("scale", "unit"), [("probability", 1), ("percent", 100)])
def test_a_score_off_its_range_by_rounding_error_is_in_range(db, scale, unit):
    frame = CLEAN.copy()
    frame.loc[:1, "risk"] = [0.0, 1.0]
    written = frame.risk * unit
    written[:2] = [-1e-12, unit * 1.0000001]
    db.load(frame)
    db.write("scores", frame.assign(risk=written), risk=sa.Double)
    db.set(predictions={"scale": scale})
    assert_holds(read(db), frame)


def test_predicted_classes_are_refused(db):
    frame = stream(5)
    db.load(frame.assign(risk=(frame.risk > 0.3) * 1))
    with pytest.raises(InputError, match="predicted classes, not risks"):
        db.run()


def test_a_threshold_of_zero_flags_everyone(db):
    db.load(stream(5))
    db.set(decision_thresholds=[0, 0.1])
    panel = db.run().latest[0].panel
    assert panel.tables["thresholds"]["flagged"][0] == panel.rows
    assert panel.tables["thresholds"]["net_benefit"][0] == pytest.approx(panel.events / panel.rows)


@pytest.mark.long
def test_no_rare_text_leaves_the_source(db, caplog):
    frame = stream(7)
    frame["died"] = frame.died.map({0: "alive", 1: "died"})
    frame.loc[1700, "died"] = "Secret: Mrs Example moved"
    frame.loc[2000:2030, "died"] = frame.loc[2400:2430, "died"] = "a secret shared by many"
    frame["ward"] = frame.site.mask(frame.id == 2700, "secret ward")
    frame.loc[2701, "site"] = "lonely"
    frame.loc[1700, "site"] = "lonely, and in a bad row"
    db.load(frame)
    db.set(outcomes={"event": "died"}, segments=["site"], features=["ward"], report="report.html")
    shown = [db.command(name, "CONFIG").output for name in ("validate", "run", "incidents")]
    shown += [db.command("status", "CONFIG", "--json").output, caplog.text]
    shown.append((db.folder / "report.html").read_text())
    assert db.statuses()[4:] == ["inconclusive", "bad_data", "bad_data"]
    assert [result.panel.bad_rows for result in db.store.history("all")[4:]] == [1, 31, 31]
    assert not any(word in " ".join(shown).lower() for word in ("secret", "lonely"))
    assert "secret" not in db.stored_text().lower()
    assert "site=lonely" in db.command("history", "CONFIG", "--json").output


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_a_new_store_is_its_owners_alone(site):
    site.load(stream(5))
    site.run()
    assert (site.folder / "store.db").stat().st_mode & 0o777 == 0o600
