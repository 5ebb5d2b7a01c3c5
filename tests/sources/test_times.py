"""Each row falls on its own day, however its time is written."""

from datetime import date

import pandas as pd
import pytest
import sqlalchemy as sa

from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.sqlite import SQLite
from prefect_calibration.dialects.standard import TypedColumn
from prefect_calibration.errors import InputError
from prefect_calibration.sources.source import Source
from tests.site import stream, week
from tests.sources.reading import assert_reads_as, cells, pairs, read, source_is

SPRING = {"start": date(2024, 3, 4), "before": date(2024, 4, 8)}


def around_midnights(zone):
    """Rows on and beside each midnight, over weeks in which clocks change."""
    days = pd.date_range("2024-03-05", "2024-04-07", tz=zone)
    steps = [pd.Timedelta(step) for step in ("-1h", "-1us", "0s", "1s", "90min")]
    at = pd.Series([day + step for day in days for step in steps])
    return pd.DataFrame({"id": at.index, "at": at, "risk": at.index / 1000, "died": at.index % 2})


def zoned_type(site):
    from sqlalchemy.dialects import mysql

    return mysql.TIMESTAMP(fsp=6) if source_is(site, "mariadb") else sa.DateTime(timezone=True)


def write_zoned(site, name, frame, column):
    """Write `column` as the database's own timestamp with a zone, or else as text."""
    utc = frame[column].dt.tz_convert("UTC")
    if source_is(site, "sqlite"):
        site.write(name, frame.assign(**{column: utc.astype(str)}))
        return
    if source_is(site, "mariadb"):
        site.engine = sa.create_engine(
            site.engine.url,
            poolclass=sa.NullPool,
            connect_args={"init_command": "SET time_zone='+00:00'"},
        )
    site.write(name, frame.assign(**{column: utc}), **{column: zoned_type(site)})


FORMS = {
    "space": lambda at: f"{at:%Y-%m-%d %H:%M:%S.%f}",
    "T": lambda at: f"{at:%Y-%m-%dT%H:%M:%S}",
    "minutes": lambda at: f" {at:%Y-%m-%d %H:%M} ",
    "date": lambda at: f"{at:%Y-%m-%d}",
    "Z": lambda at: f"{at.tz_convert('UTC'):%Y-%m-%dT%H:%M:%S.%f}Z",
    "UTC": lambda at: f"{at.tz_convert('UTC'):%Y-%m-%d %H:%M:%S} UTC",
    "own offset": lambda at: at.isoformat(),
    "east": lambda at: at.tz_convert("Asia/Kathmandu").isoformat(),
    "west": lambda at: f"{at.tz_convert('America/St_Johns'):%Y-%m-%d %H:%M:%S%z}",
    "hours": lambda at: f"{at.tz_convert('Etc/GMT+11'):%Y-%m-%d %H:%M:%S}-11",
    "spaced": lambda at: f"{at.tz_convert('Asia/Tokyo'):%Y-%m-%d %H:%M:%S %z}",
}


@pytest.mark.parametrize("zone", ["UTC", "Australia/Lord_Howe"])
def test_text_in_many_forms(db, zone):
    frame, forms = around_midnights(zone), list(FORMS.values())
    db.write("scores", frame.assign(at=[forms[i % 11](at) for i, at in enumerate(frame["at"])]))
    db.set(timezone=zone, outcomes={"table": None})
    assert_reads_as(db, frame, **SPRING)
    assert Source(db.monitor).summarise().first_day == date(2024, 3, 4)


@pytest.mark.parametrize("holds", ["date", "naive", "aware"])
def test_the_databases_own_types(db, holds):
    zone = "Europe/Berlin"
    frame = around_midnights(zone)
    if holds == "aware":
        write_zoned(db, "scores", frame, "at")
    elif holds == "date":
        db.write("scores", frame.assign(at=frame["at"].dt.date), at=sa.Date)
    else:
        db.write("scores", frame.assign(at=frame["at"].dt.tz_localize(None)))
    db.set(timezone=zone, outcomes={"table": None})
    assert_reads_as(db, frame, **SPRING)
    assert Source(db.monitor).summarise().first_day == date(2024, 3, 4)
    weeks = frame["at"].dt.isocalendar().week.value_counts().sort_index()
    assert [reading.row_counts.usable for reading in read(db, **SPRING)] == list(weeks)
    # Read alone, a window takes the rows on its first midnight and none on its last.
    second = frame[frame["at"].dt.isocalendar().week == 11]
    assert_reads_as(db, second, start=date(2024, 3, 11), before=date(2024, 3, 18))


@pytest.mark.parametrize("zoned", ["scores", "results"])
def test_within_where_only_one_table_has_a_zone(db, zoned):
    at = pd.Series(pd.to_datetime(["2024-03-05 09:00", "2024-04-02 09:00"]).repeat(3))
    noted = at + pd.to_timedelta([-10, 50, 70] * 2, unit="min")
    tables = {
        "scores": pd.DataFrame({"id": range(6), "at": at, "risk": [0.1, 0.2, 0.3] * 2}),
        "results": pd.DataFrame({"id": range(6), "at": noted, "died": 1}),
    }
    for name, frame in tables.items():
        if name == zoned:
            frame["at"] = frame["at"].dt.tz_localize("America/New_York")
            write_zoned(db, name, frame, "at")
        else:
            db.write(name, frame)
    db.set(timezone="America/New_York")
    db.set(outcomes={"time": "at", "within": "1 hour", "delay": "1 day"})
    assert pairs(read(db, **SPRING)) == [(0.2, 1), (0.2, 1), (0.3, 0), (0.3, 0)]


def load_times(site, times, **types):
    site.write("scores", pd.DataFrame({"at": times, "risk": 0.5, "died": 1}), **types)
    site.set(predictions={"id": None}, outcomes={"table": None})


def test_unreadable_times_are_counted(db):
    bad = [None, "", "soon", "03/05/2024", "2024-02-30", "2024-03-05 25:00", "0000-00-00"]
    bad += ["1970-01-01 00:00:00", "9999-12-31", "2024-03-05 10:00 CET", "20240305"]
    load_times(db, ["2024-02-29 10:00", *bad])
    summary = Source(db.monitor).summarise()
    assert (summary.first_day, summary.undated.count) == (date(2024, 2, 29), len(bad))
    assert f"{len(bad) - 2} times are missing or unreadable" in next(summary.notes())
    assert cells(read(db, weeks=12)) == [(date(2024, 2, 29), 0.5, 1)]


def test_odd_blanks_and_long_fractions_lose_no_row(db):
    good = ["\t2024-03-30", "\n2024-03-30 10:00Z\r", "2024-03-30 23:59:59.9999999"]
    bad = ["\t2024-02-30", "\xa02024-03-30", "\u20032024-03-30"]
    # MariaDB's usual character set has no such blanks.
    bad = bad[: 2 if source_is(db, "mariadb") else 3]
    load_times(db, good + bad)
    assert Source(db.monitor).summarise().undated.count == len(bad)
    assert cells(read(db, weeks=14)) == [(date(2024, 3, 30), 0.5, 1)] * len(good)


def test_a_no_break_space_in_a_file_loses_no_row(site):
    frame = pd.DataFrame({"at": ["2024-01-02", "\xa02024-01-03"], "risk": 0.5, "died": 1})
    frame.to_parquet(site.folder / "scores.parquet")
    site.set(source="scores.parquet", predictions={"id": None, "table": None})
    site.set(outcomes={"table": None})
    assert Source(site.monitor).summarise().undated.count == 1
    assert cells(read(site)) == [(date(2024, 1, 2), 0.5, 1)]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_the_planner_knows_about_how_many_written_times_a_window_has(db):
    """If it expects a handful, it joins tables without an index row by row, for minutes."""
    frame = stream(4, 500)
    load_times(db, frame["at"].astype(str))
    db.sql("ANALYZE scores")
    source, time = Source(db.monitor), TypedColumn(sa.column("at", sa.Text), "text")
    query = sa.select(time.sql).select_from(sa.table("scores"))
    query = query.where(source.dialect.during(time, week(0), week(4)))
    with source.connect() as connection:
        sql = query.compile(connection)
        plan = connection.exec_driver_sql(f"EXPLAIN (FORMAT JSON) {sql}", sql.params).scalar_one()
    assert plan[0]["Plan"]["Plan Rows"] > len(frame) / 4


A_YEAR = [f"{day:%Y-%m-%d} 23:30" for day in pd.date_range("2023-03-01", "2024-02-29")]


@pytest.mark.parametrize(
    "later",
    [
        [*A_YEAR, "2024-03-01 10:00", "2024-03-01 10:00 CET", "2024/03/01", "01/03/2024", None, ""],
        [" 2024-03-09", "2022-01-01", "2022-02-30", *A_YEAR],
        A_YEAR[5:],
        A_YEAR[100:],
        A_YEAR[:200],
    ],
    ids=["new faults", "older rows", "a purge", "a large purge", "half loaded"],
)
def test_skipping_times_that_were_readable_changes_nothing(db, later):
    today = date(2024, 3, 2)
    load_times(db, A_YEAR)
    readable = Source(db.monitor).summarise(today).readable
    assert readable == Window(date(2023, 3, 29), date(2024, 2, 1))
    load_times(db, later)
    assert Source(db.monitor).summarise(today, readable) == Source(db.monitor).summarise(today)


def test_an_old_unreadable_time_is_counted_by_every_run(site):
    frame = stream(12)
    frame["at"] = frame["at"].astype(str).mask(frame.id == 2200, "2024-02-07 10:00 CET")
    site.load(frame)
    site.set(until=None)
    for _ in range(2):
        assert "1 time is missing or unreadable" in " ".join(
            site.run(as_of=week(12)).last_run.notes
        )


def test_a_run_parses_only_the_ends_of_a_table_that_was_readable(site, monkeypatch):
    frame = stream(30)
    # With an offset without minutes, each time is parsed in Python.
    site.load(frame.assign(at=frame["at"].astype(str) + "+00"))
    site.set(until=None)
    site.run(as_of=week(30))
    parsed, parse = [], SQLite._parse_local_time
    monkeypatch.setattr(
        SQLite, "_parse_local_time", lambda *given: parsed.append(1) or parse(*given)
    )
    monkeypatch.setattr(Source, "batches", lambda *_, **__: [])
    monkeypatch.setattr("prefect_calibration.engine.recent_reads.read_days", lambda *_: [])
    site.run(as_of=week(30))
    assert 7 * 400 < len(parsed) < 9 * 400


def test_sqlite_times_that_were_written_as_bytes(site):
    load_times(site, ["2024-01-02 10:00", "2024-01-09 10:00"])
    site.sql("UPDATE scores SET at = CAST(at AS BLOB) WHERE at > '2024-01-05'")
    assert [day for day, *_ in cells(read(site))] == [date(2024, 1, 2), date(2024, 1, 9)]


def test_placeholders_in_a_timestamp_column(db):
    load_times(db, pd.to_datetime(["2024-01-02", None, "1900-01-01", "2000-01-01"]))
    special = {"postgresql": "infinity", "mariadb": "0000-00-00", "sqlite": "9999-12-31"}
    is_last = "at BETWEEN '1999-01-01' AND '2001-01-01'"
    db.sql(f"UPDATE scores SET at = '{special[db.engine.name]}' WHERE {is_last}")
    summary = Source(db.monitor).summarise()
    assert (summary.first_day, summary.undated.count) == (date(2024, 1, 2), 3)
    assert len(cells(read(db))) == 1


@pytest.mark.parametrize("times", [[1_709_600_000], ["05.03.2024"]])
def test_a_column_without_readable_times_is_refused(db, times):
    load_times(db, times)
    with pytest.raises(InputError, match=r"predictions.time.*onvert it in predictions.query"):
        read(db)


def test_empty_tables(db):
    db.write("scores", around_midnights(None)[:0])
    db.write("results", around_midnights(None)[:0])
    assert list(Source(db.monitor).summarise().notes()) == ["The source holds no predictions."]
    assert [reading.row_counts.predictions for reading in read(db)] == [0, 0]
