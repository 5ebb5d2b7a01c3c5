"""What every engine must do alike. Few tests, each with many cases, since Spark is slow."""

import json
import re
from datetime import date

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from prefect_calibration import Recalibration, backtest, measure
from prefect_calibration.core.offsets import Offset
from prefect_calibration.core.series import OVERALL
from prefect_calibration.core.windows import Window, windows_between
from prefect_calibration.dialects.duckdb import DuckDB
from prefect_calibration.engine.checks import load_suite, run_suite
from prefect_calibration.engine.validation_set import read_validation_set
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.sources import survey
from prefect_calibration.sources.export import as_sql
from prefect_calibration.sources.source import Source
from prefect_calibration.stats.logistic import RecalibrationStep
from tests.dialects.conftest import EMULATED
from tests.real_data import real_data
from tests.site import START, stream, week
from tests.sources.reading import assert_holds, query
from tests.sources.test_times import FORMS, SPRING, around_midnights
from tests.stats.test_against_r import COVID

CLEAN = stream(2, 100)
FILES = ("parquet", "csv")
EXPECTED = {}


def read(site, start=START, before=None):
    source = Source(site.monitor, pooled=True)
    windows = list(windows_between(start, before or week(2), "week"))
    try:
        return [reading for batch in source.batches(windows) for reading in source.read(batch)]
    finally:
        source.close()


def alone(site, frame, **types):
    site.write("scores", frame, **types)
    site.set(predictions={"id": None}, outcomes={"table": None})


def write_zoned(site, engine, name, frame, column):
    utc = frame[column].dt.tz_convert("UTC")
    if engine == "sqlite":
        site.write(name, frame.assign(**{column: utc.astype(str)}))
    elif engine in ("mariadb", "mysql"):
        options = {"init_command": "SET time_zone='+00:00'"}
        site.engine = sa.create_engine(site.engine.url, poolclass=sa.NullPool, connect_args=options)
        site.write(name, frame.assign(**{column: utc}), **{column: mysql.TIMESTAMP(fsp=6)})
    else:
        site.write(name, frame.assign(**{column: utc}), **{column: sa.DateTime(timezone=True)})


def test_values_of_any_type(db):
    frame = CLEAN.assign(risk=np.resize([0.1, 0.7, 0.35, 0.69999, 0, 1], 200))
    words = np.where(frame.died, np.resize(["Yes", " TRUE", "1.0"], 200), "no ")
    kept = frame.assign(single=frame.risk, exact=frame.risk, written=frame.risk.map(" {:e}".format))
    kept = kept.assign(flag=frame.died == 1, word=words, real=frame.died * 1.0)
    alone(db, kept, single=sa.Float(24), exact=sa.Numeric(6, 5))
    for score, outcome in (("single", "flag"), ("exact", "word"), ("written", "real")):
        db.set(predictions={"value": score}, outcomes={"value": outcome})
        assert_holds(read(db), frame)


def test_bad_values_are_counted(db):
    scores = ["-1", "999", "Infinity", "0.5x", "1e999", None, *CLEAN.risk[6:].astype(str)]
    outcomes = [*CLEAN.died[:-5].astype(str), "maybe", "NA", "\\N", " ", None]
    alone(db, CLEAN.assign(risk=scores, died=outcomes))
    first, second = readings = read(db)
    assert (first.row_counts.bad_score, first.row_counts.no_score) == (5, 1)
    assert (second.row_counts.bad_outcome, second.row_counts.no_outcome) == (1, 4)
    assert_holds(readings, CLEAN[6:-5])


@pytest.mark.parametrize("holds", ["date", "naive", "aware", "text"])
def test_times_and_zones(db, engine, holds):
    zone = "Australia/Lord_Howe"
    frame, forms = around_midnights(zone), list(FORMS.values())
    # In a file, a date such as 03/05/2024 is refused as ambiguous.
    foreign = "03/55/2024" if engine in FILES else "03/05/2024"
    # fakesnow's TRY_CAST fails on a day that does not exist, although Snowflake's gives NULL.
    impossible = "2024-02-32" if engine == "snowflake" else "2024-02-30"
    bad = [None, "soon", foreign, impossible, "2024-03-05 25:00", "1970-01-01"]
    if holds == "aware":
        write_zoned(db, engine, "scores", frame, "at")
    elif holds == "date":
        db.write("scores", frame.assign(at=frame["at"].dt.date), at=sa.Date)
    elif holds == "naive":
        exact = {"at": mysql.DATETIME(fsp=6)} if engine in ("mysql", "mariadb") else {}
        db.write("scores", frame.assign(at=frame["at"].dt.tz_localize(None)), **exact)
    else:
        written = [forms[i % len(forms)](at) for i, at in enumerate(frame["at"])]
        db.write("scores", pd.concat([frame.assign(at=written), frame[: len(bad)].assign(at=bad)]))
    db.set(timezone=zone, predictions={"id": None}, outcomes={"table": None})
    assert_holds(read(db, **SPRING), frame)
    summary = Source(db.monitor).summarise()
    assert (summary.first_day, summary.undated.count) == (date(2024, 3, 4), 6 * (holds == "text"))


def test_joins_with_labels_and_repeated_outcomes(db, engine):
    frame = CLEAN.assign(id=CLEAN.id + 2**60, part=CLEAN.id % 3)
    db.write("scores", frame)
    zeros = "" if engine == "csv" else "00"
    labels = frame.died.map({0: "alive", 1: "Died"})
    results = frame.assign(id=zeros + frame.id.astype(str), died=labels)[1:]
    db.write("results", pd.concat([results, results[:50]]))
    db.set(predictions={"id": ["id", "part"]}, outcomes={"event": "died"})
    readings = read(db)
    assert_holds(readings, CLEAN[1:])
    assert readings[0].row_counts.no_outcome == 1


@pytest.mark.parametrize(("repeats", "zoned"), [("highest", False), ("last", True)])
def test_within_and_repeats(db, engine, repeats, zoned):
    scores = stream(2, 150, seed=3).assign(id=lambda frame: frame.id * 7919 % 90)
    events = stream(2, 30, seed=4).assign(id=lambda frame: frame.id % 45 * 2)[["id", "at"]]
    db.write("scores", scores)
    if zoned:
        local = events["at"].dt.tz_localize("Asia/Tokyo")
        write_zoned(db, engine, "results", events.assign(at=local), "at")
    else:
        db.write("results", events)
    db.set(predictions={"repeats": repeats}, outcomes={"missing": "no_event", "value": None})
    db.set(outcomes={"time": "at", "within": "3 days", "delay": "3 days"}, timezone="Asia/Tokyo")
    db.set(outcomes={"recurrent": False})
    waited = scores.id.map(events.groupby("id")["at"].min()) - scores["at"]
    kept = scores.assign(died=waited <= pd.Timedelta(days=3))[~(waited < pd.Timedelta(0))]
    kept = kept.sort_values("risk" if repeats == "highest" else "at")
    assert_holds(read(db), kept.drop_duplicates("id", keep="last"))


def test_segments_and_features(db):
    names = np.resize(np.array([None, "a", "ä", "it's 100%"], dtype=object), 200)
    frame = CLEAN.assign(name=names, ward=CLEAN.id % 2 * 20.0, age=CLEAN.id % 90)
    alone(db, frame)
    db.set(segments=["name", "ward"], features=["age", "site", "ward"])
    readings = read(db)
    assert_holds(readings, frame[frame.name.isna()], "name=(missing)")
    assert_holds(readings, frame[frame.ward == 20], "ward=20")
    for value in names[1:4]:
        assert_holds(readings, frame[frame.name == value], f"name={value}")
    sums = {(s["feature"], s["level"]): s for s in readings[0].features["sums"]}
    ages, top = frame.age[:100], frame[:100].nlargest(10, "risk")
    assert sums["age", None]["top"] == [10, top.age.sum(), (top.age**2).sum()]
    assert sums["age", None]["rest"][1] == ages.sum() - top.age.sum()
    assert sums["site", "north"]["top"][0] == (top.site == "north").sum()


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_grids(db, monkeypatch, kind):
    monkeypatch.setattr(survey, "EXACT_LIMIT", 1000)
    frame = stream(1, 4000).assign(age=lambda rows: rows.id % 70)
    if kind == "regression":
        frame["died"] = frame.risk + np.random.default_rng(0).normal(0, 0.1, 4000).round(3)
    alone(db, frame.assign(site=frame.site.mask(frame.id % 3 == 0, frame.site.str.upper())))
    db.set(kind=kind)
    tally = read(db)[0].tallies[OVERALL]
    assert len(tally) < len(frame.drop_duplicates(["risk", "died"]))
    found, exact = db.monitor.family.panel(tally, ()), measure(frame.died, frame.risk, kind=kind)
    for name in ("slope", "mean_outcome", "auc" if kind == "binary" else "rmse"):
        assert found.metrics[name].value == pytest.approx(exact.metrics[name].value, abs=1e-3)

    db.set(segments=["site"], features=["age"])
    north = frame[frame.site == "north"]
    top = north.nlargest(-(-len(north) // 10), "risk", keep="all")
    assert read(db)[0].features["segments"]["site=north"]["sums"][0]["top"][1] == top.age.sum()


def test_a_suite(db):
    db.load(CLEAN.assign(age=CLEAN.id))
    expectations = [
        {"type": "expect_column_values_to_be_between", "kwargs": {"column": c, "max_value": 150}}
        for c in ("age", "risk")
    ]
    expectations += [{"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "died"}}]
    (db.folder / "suite.json").write_text(json.dumps({"name": "a", "expectations": expectations}))
    db.set(quality={"suite": "suite.json"})
    window = Window(week(1), week(2))
    (failure,) = run_suite(Source(db.monitor), load_suite(db.monitor), [window])[window]
    assert "on age failed for 50 of 100 rows" in failure


def test_an_exported_recalibration(db):
    scores = [0, 1, None, 1e-12, 0.1, 0.123456789, 1 - 1e-9, 2]
    frame = CLEAN[: len(scores)].assign(risk=scores)
    alone(db, frame.assign(written=frame.risk.map(str, na_action="ignore")))
    offsets = Offset("site", 0.5, "North"), Offset("id", -0.3, above=4, up_to=6)
    python = Recalibration(
        (RecalibrationStep(-0.2, 0.9, 0.11, -0.003, -1.9, 1.2), RecalibrationStep(0.4, 0.05)),
        version=1,
        offsets=offsets,
        monitor="it's */ 100%",
    )
    db.set(segments=["site"], features=["id"], recalibration={"by": ["site", "id"]})
    wanted = python.apply([*scores[:-1], None], frame)
    for column in ["risk"] if db.settings["source"].startswith("/") else ["risk", "written"]:
        db.set(predictions={"value": column})
        expression = as_sql(python, Source(db.monitor))
        with db.engine.connect() as connection:
            cursor = connection.connection.cursor()
            cursor.execute(f"SELECT {expression} FROM scores ORDER BY id")
            found = np.array([value for (value,) in cursor.fetchall()], dtype=float)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-9)


def table(db, engine):
    return f"'scores.{engine}'" if engine in FILES else "scores"


def test_nothing_is_written(db, engine):
    alone(db, CLEAN)
    if engine not in (*FILES, *EMULATED, "trino", "spark"):
        source = Source(db.monitor)
        with pytest.raises(InputError, match=r"(?i)read.?only"), source.connect() as connection:
            connection.exec_driver_sql("DELETE FROM scores")
    for text in ("DROP TABLE scores", "SELECT 1) a; DROP TABLE scores; SELECT * FROM (SELECT 1"):
        query(db, text)
        with pytest.raises(InputError, match=r"predictions\.query"):
            read(db)
    query(db, f"SELECT * FROM {table(db, engine)} WHERE site NOT IN (':a', '%s', '?'); -- end")
    assert_holds(read(db), CLEAN)


@pytest.mark.long
def test_a_time_limit(db, engine):
    if engine in ("spark", *EMULATED):
        pytest.skip("the limit is kept by the vendor's service, and not by its stand-in")
    alone(db, CLEAN)
    name = table(db, engine)
    many = ", ".join(f"{name} {alias}" for alias in "abcdef")
    endless = f"SELECT max((a.id + b.id + c.id + d.id + e.id + f.id) % 7) FROM {many}"
    query(db, f"SELECT * FROM {name} WHERE risk < ({endless})")
    db.set(reads={"timeout": "2 seconds"})
    with pytest.raises(CalibrationError, match=r"reads\.timeout"):
        read(db)


def test_errors_name_the_setting_and_show_no_row(db, engine):
    alone(db, CLEAN.assign(site="Ada Lovelace"))
    for settings, message in [
        ({"table": "score"}, r"predictions\.table: .*Did you mean 'scores"),
        ({"table": "scores", "value": "rsik"}, r"(?i)predictions\.value: .*Did you mean 'risk'"),
        ({"table": None, "value": "risk", "query": "SELECT * FROM gone"}, r"(?i)\.query: .*gone"),
    ]:
        db.set(predictions=settings)
        with pytest.raises(InputError, match=message):
            read(db)
    failing = {
        "sqlite": "json_extract('{}', site)",
        "bigquery": "CAST(site AS INT64)",
        **dict.fromkeys(("mariadb", "mysql"), "extractvalue('<a/>', site)"),
    }.get(engine, "CAST(site AS integer)")
    query(db, f"SELECT s.at, s.died, {failing} AS risk FROM {table(db, engine)} s")
    with pytest.raises(InputError, match="withheld") as error:
        read(db)
    assert "Lovelace" not in str(error.value)


@pytest.mark.parametrize("name", ["covid", pytest.param("bikes", marks=pytest.mark.slow)])
def test_a_real_stream_gives_what_a_frame_gives(db, name):
    rows = pd.read_csv(COVID if name == "covid" else real_data(f"{name}_stream.csv.gz"))
    rows = rows.assign(at=pd.to_datetime(rows.predicted_at))[["id", "at", "prediction", "outcome"]]
    settings = {} if name == "covid" else {"kind": "regression", "window": "month"}
    if name not in EXPECTED:
        EXPECTED[name] = backtest(
            rows, time="at", prediction="prediction", outcome="outcome", **settings
        )
    expected = EXPECTED[name]
    db.write("scores", rows[["id", "at", "prediction"]])
    db.write("results", rows[["id", "outcome"]])
    db.set(predictions={"value": "prediction"}, outcomes={"value": "outcome"}, **settings)
    db.set(reference=None, until=expected.monitor.until)
    db.run()
    found = db.store.to_frame()
    pd.testing.assert_frame_equal(found, expected.to_frame(), rtol=1e-9, atol=1e-9)
    assert {"reference", "drift"} <= set(found.status)


def test_how_many_scans_a_weekly_run_makes(db, engine, monkeypatch):
    if engine not in ("duckdb", "trino", "spark"):
        pytest.skip("nobody pays by the scan")
    # DuckDB stands in for the others, without its own search for repeated ids.
    monkeypatch.setattr(DuckDB, "joins_without_index", False)
    db.load(stream(10, 200))
    db.set(until=None, outcomes={"delay": "14 days"})
    db.run(as_of=week(9))
    scans = []

    def note(statement, **_):
        is_empty = re.search(r"WHERE (false|0 = 1)|DESCRIBE", statement)
        if re.search(r"FROM \W?(scores|results)\b", statement) and not is_empty:
            scans.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note, named=True)
    try:
        db.run(as_of=week(10))
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    bounded = [s for s in scans if re.search(r"\.\W?at\W? >= TIMESTAMP(_NTZ)? '2024-", s)]
    assert (len(scans), len(bounded)) == (8, 7)


def test_a_table_can_be_named_with_its_catalogue(db, engine):
    names = {
        "trino": "memory.default",
        "spark": "spark_catalog.default",
        "bigquery": "project.ml",
        "snowflake": "risk.ml",
        "duckdb": "source_file.main",
    }
    if engine not in names:
        pytest.skip("it has no catalogues")
    alone(db, CLEAN)
    db.set(predictions={"table": f"{names[engine]}.scores"})
    assert_holds(read(db), CLEAN)
    db.set(predictions={"table": f"{names[engine]}.gone"})
    with pytest.raises(InputError, match=r"(?i)predictions\.table: .*gone"):
        read(db)


def test_a_validation_set_needs_no_time(db):
    held_out = stream(1, 1200).drop(columns=["id", "at"]).assign(lab=np.arange(1200) % 50)
    db.load(CLEAN.assign(lab=1))
    db.write("holdout", held_out)
    db.set(reference={"table": db.settings["predictions"]["table"].replace("scores", "holdout")})
    db.set(segments=["site"], features=["lab"])
    source = Source(db.monitor, pooled=True)
    try:
        sums = read_validation_set(source, db.monitor.validation_set)
    finally:
        source.close()
    assert {each.name: tally.total.sum() for each, tally in sums.tallies.items()} == {
        "all": held_out.died.sum(),
        **{f"site={name}": rows.died.sum() for name, rows in held_out.groupby("site")},
    }
    assert sum(sums.bin_counts["all"]["lab"]) == 1200
