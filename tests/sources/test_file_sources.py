"""A monitor whose source is a file or a folder."""

import pickle
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import duckdb
import numpy as np
import pytest

from prefect_calibration.errors import InputError
from prefect_calibration.sources.source import Source
from tests.site import history, stream, week
from tests.sources.reading import assert_holds, assert_reads_as, query, read

CLEAN = stream(2, 50)


@pytest.fixture
def data(site):
    """The source's folder, whose name a glob or a query would trip on."""
    site.set(source="it's [a]: data/", outcomes={"table": None})
    (folder := site.folder / "it's [a]: data").mkdir()
    return folder


def save(frame, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (frame.to_parquet if path.suffix == ".parquet" else frame.to_csv)(path, index=False, **options)


@pytest.mark.parametrize("name", ["a*'.parquet", "a.csv.gz"])
def test_one_file_needs_no_table(site, data, name):
    save(CLEAN, data / name)
    save(CLEAN, data / "ab'.parquet")
    site.set(source=f"{data.name}/{name}", predictions={"table": None})
    assert_reads_as(site, CLEAN)
    assert (
        pickle.loads(pickle.dumps(Source(site.monitor))).summarise()
        == Source(site.monitor).summarise()
    )


@pytest.mark.parametrize(("suffix", "table"), [("parquet", "scores"), ("csv", "scores/*/*/*.csv")])
def test_hive_partitions_joined_to_a_file(site, data, suffix, table):
    for (ward, day), rows in CLEAN.groupby(["site", CLEAN["at"].dt.date]):
        save(rows[["id", "risk"]], data / f"scores/site={ward}/at={day}/0.{suffix}")
    save(CLEAN[["id", "risk"]], data / f"scores/_temporary/0/0.{suffix}")
    save(CLEAN[["id", "died"]], data / "results.csv")
    site.set(predictions={"table": table}, outcomes={"table": "results.csv"}, segments=["site"])
    assert_holds(read(site), CLEAN.query("site == 'north'"), "site=north")


def test_files_in_different_forms_and_types(site, data):
    save(CLEAN[:50], data / "a.csv", sep=";", decimal=",")
    save(CLEAN[50:][["died", "at", "id", "risk"]].rename(columns=str.upper), data / "b.csv")
    site.set(predictions={"table": "*.csv"})
    assert_reads_as(site, CLEAN)
    frame = CLEAN.assign(risk=CLEAN.risk.where(CLEAN.index >= 5, 0))
    save(frame[:5].astype({"risk": int}), data / "a.parquet")
    save(frame[5:].assign(more=1), data / "b.parquet")
    site.set(predictions={"table": "*.parquet"})
    assert_reads_as(site, frame)


@pytest.mark.parametrize("scale", ["probability", "percent"])
def test_percent_signs_are_applied_once(site, data, scale):
    save(CLEAN.assign(risk=(CLEAN.risk * 100).map("{:.3f}%".format)), data / "scores.csv")
    site.set(predictions={"scale": scale})
    assert_reads_as(site, CLEAN)


def test_text_stays_text_where_it_names_something(site, data, monkeypatch):
    codes = np.resize(["01", "1", "NA"], 100)
    save(CLEAN.assign(code=codes, age=["?", *CLEAN.id[1:]]), data / "scores.csv")
    site.set(segments=["code"], features=["age"])
    monkeypatch.setattr("prefect_calibration.sources.features.MIN_GROUP_SIZE", 1)
    first = read(site)[0]
    assert list(first.row_counts.segments) == ["code=01", "code=1", "code=NA"]
    assert [each["level"] for each in first.features["sums"]] == [None]


def test_a_query_names_files_in_the_folder(site, data):
    save(CLEAN, data / "a.parquet")
    query(site, "SELECT * FROM 'a.parquet'")
    assert_reads_as(site, CLEAN)


@pytest.mark.parametrize("name", ["a.parquet", "*.parquet"])
def test_a_querys_file_is_not_taken_from_the_working_directory(site, data, monkeypatch, name):
    save(CLEAN, data / "a.parquet")
    save(CLEAN.assign(died=1 - CLEAN.died), site.folder / "a.parquet")
    query(site, f"SELECT * FROM '{name}'")
    monkeypatch.chdir(site.folder)
    with pytest.raises(InputError, match="and in the working directory"):
        read(site)
    monkeypatch.chdir(data)
    assert_reads_as(site, CLEAN)


def test_a_databases_own_file(site):
    site.set(outcomes={"table": None})
    for source in ("duckdb:///a.duckdb", "a.duckdb"):
        site.set(source=source)
        with pytest.raises(InputError, match="there is no file"):
            read(site)
    assert not list(site.folder.glob("a.*"))
    with duckdb.connect(site.folder / "a.duckdb") as database:
        database.execute("CREATE SCHEMA ml; CREATE TABLE ml.scores AS FROM CLEAN")
    with closing(sqlite3.connect(site.folder / "a.db")) as database:
        CLEAN.to_sql("scores", database)
    for source, table in (("a.duckdb", "ml.scores"), ("a.db", "scores")):
        site.set(source=source, predictions={"table": table})
        assert_reads_as(site, CLEAN)


def cut(path, end):
    path.write_bytes(path.read_bytes()[:end])


@pytest.mark.long
@pytest.mark.parametrize(
    ("suffix", "spoil", "message"),
    [
        ("parquet", lambda p: cut(p, -100), r"b\.parquet: .*still being written"),
        (
            "parquet",
            lambda p: save(CLEAN.drop(columns="risk"), p),
            r"columns differ.*absent in .*b\.",
        ),
        ("parquet", lambda p: save(CLEAN.astype({"at": str}), p), "columns differ: 'at'"),
        ("parquet", lambda p: [f.unlink() for f in p.parent.iterdir()], "no Parquet or CSV file"),
        ("parquet", lambda p: (p.parent / "_delta_log").mkdir(), "Delta table"),
        ("csv", lambda p: cut(p, -12), r"b\.csv: .*still being written"),
        ("csv", lambda p: cut(p, 0), r"b\.csv: there is no header"),
        ("csv.gz", lambda p: cut(p, -100), r"b\.csv\.gz: .*still being written"),
        ("csv", lambda p: save(CLEAN.rename(columns={"risk": "risks"}), p), r"b\.csv: .*'risks'"),
        ("csv", lambda p: p.write_text(p.read_text() + "1,2,0,5,1,a\n"), r"b\.csv, line 52 has 6"),
    ],
)
def test_a_spoilt_file_is_named_and_nothing_stored_is_lost(site, data, suffix, spoil, message):
    save(CLEAN[:50], data / f"a.{suffix}")
    save(CLEAN[50:], data / f"b.{suffix}")
    site.set(predictions={"table": f"*.{suffix}"}, until=week(2), reference=None)
    site.run()
    stored = history(site.config)
    spoil(data / f"b.{suffix}")
    with pytest.raises(InputError, match=message):
        site.run()
    assert (history(site.config), len(stored)) == (stored, 2)


def test_object_storage_says_which_extension_it_needs(site):
    if duckdb.sql("FROM duckdb_extensions() WHERE extension_name = 'httpfs' AND installed"):
        pytest.skip("the extension is installed")
    site.set(source="http://me:s3cret@127.0.0.1:1/models/")
    with pytest.raises(
        InputError, match=r"never downloaded.*install_extension\('httpfs'\)"
    ) as error:
        read(site)
    assert "s3cret" not in str(error.value)


def test_a_database_needs_a_table(site):
    site.load(CLEAN)
    site.set(predictions={"table": None})
    with pytest.raises(InputError, match="predictions: give the table, or the query"):
        read(site)


@pytest.mark.parametrize("source", ["{}.parquet", "{}/"])
def test_another_path_with_other_rows_is_another_source(site, source):
    other = CLEAN.assign(died=1 - CLEAN.died)
    for name, frame in {"old": CLEAN, "moved": CLEAN, "other": other}.items():
        save(frame, site.folder / f"{name}.parquet")
        save(frame, site.folder / f"{name}/a.parquet")
    site.set(predictions={"table": None}, outcomes={"table": None}, until=week(2), reference=None)
    for name in ("old", "moved"):
        site.set(source=source.format(name))
        site.run()
    site.set(source=source.format("other"))
    with pytest.raises(InputError, match="this is not the source whose results are stored"):
        site.run()


def test_queries_take_turns_as_they_share_one_limit_on_memory(site, data):
    save(CLEAN, data / "scores.parquet")
    source = Source(site.monitor)
    with ThreadPoolExecutor() as pool:
        with source.connect():
            second = pool.submit(source.summarise)
            assert not wait([second], timeout=0.5).done
        assert second.result().first_day == week(0)
