"""Names, queries, rights, and what is said when the source cannot be read."""

import socket
import sqlite3
from contextlib import closing, contextmanager
from uuid import uuid4

import numpy as np
import pytest
import sqlalchemy as sa

from prefect_calibration.errors import CalibrationError, InputError, TransientError
from prefect_calibration.sources.source import Source
from tests.site import stream
from tests.sources.reading import assert_holds, assert_reads_as, query, read, source_is

CLEAN = stream(2, 50)


def test_awkward_names_are_quoted(db):
    names = {"id": "Select", "at": "Scored At", "risk": "risk (%)", "site": 'a"b`c:d; --'}
    quote = db.engine.dialect.identifier_preparer.quote
    db.load(CLEAN)
    columns = ", ".join(f"{old} AS {quote(new)}" for old, new in names.items())
    db.sql(f"CREATE TABLE {quote('Order By')} AS SELECT {columns} FROM scores")
    db.set(predictions={"table": "order by", "id": "select", "time": "Scored At"})
    db.set(predictions={"value": "risk (%)"}, outcomes={"id": "ID"}, segments=[names["site"]])
    assert_reads_as(db, CLEAN)
    assert_holds(read(db), CLEAN.query("site == 'north'"), f"{names['site']}=north")


def test_a_schema_and_a_view(db):
    db.load(CLEAN)
    schema = {"sqlite": "main", "postgresql": "ML Team", "mariadb": db.engine.url.database}
    name = schema[db.engine.name]
    if source_is(db, "postgresql"):
        db.sql(f'CREATE SCHEMA "{name}"')
    db.sql(
        f"CREATE VIEW {db.engine.dialect.identifier_preparer.quote(name)}.v AS SELECT * FROM scores"
    )
    db.set(predictions={"table": f"{name}.v"})
    try:
        assert_reads_as(db, CLEAN)
    finally:
        db.sql(f"DROP VIEW {db.engine.dialect.identifier_preparer.quote(name)}.v")


@pytest.mark.parametrize(
    "text",
    [
        "WITH kept AS (SELECT * FROM scores WHERE site LIKE '%th') SELECT * FROM kept;\n",
        "SELECT * FROM scores WHERE site NOT IN (':name', '10:30', '%s', '%(a)s', '?') -- end",
        "-- scores\nSELECT * FROM scores WHERE id % 1 = 0 ORDER BY risk; -- end\n",
        "SELECT * FROM scores; /* end */",
    ],
)
def test_queries_as_people_write_them(db, text):
    db.load(CLEAN)
    query(db, text)
    cast = "::int::text" if source_is(db, "postgresql") else ""
    db.set(outcomes={"table": None, "query": f"SELECT id, died{cast} AS died FROM results;"})
    db.set(segments=["site", "risk"], features=["site"])
    assert_reads_as(db, CLEAN)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"predictions": {"table": "score"}}, "predictions.table: .*Did you mean 'scores'"),
        ({"outcomes": {"table": "nowhere.results"}}, "outcomes.table: there is no schema"),
        ({"predictions": {"value": "rsik"}}, "predictions.value: .*Did you mean 'risk'"),
        ({"outcomes": {"value": "dies"}}, "outcomes.value: .*Did you mean 'died'"),
        ({"segments": ["sight"]}, "segments: scores has no column 'sight'"),
        (
            {"predictions": {"table": None, "query": "SELECT * FROM gone"}},
            "predictions.query.*gone",
        ),
    ],
)
def test_a_wrong_name_is_named(db, settings, message):
    db.load(CLEAN[:2])
    db.set(**settings)
    with pytest.raises(InputError, match=message):
        read(db)


def test_nothing_can_write_to_the_source(db):
    db.load(CLEAN)
    source = Source(db.monitor)
    for statement in ("DELETE FROM scores", "DROP TABLE results", "CREATE TABLE t (a int)"):
        with pytest.raises(InputError, match=r"(?i)read.?only"), source.connect() as connection:
            connection.exec_driver_sql(statement)
    query(db, "DELETE FROM scores RETURNING *")
    with pytest.raises(InputError, match=r"predictions\.query"):
        read(db)
    query(db, "SELECT * FROM scores")
    assert_reads_as(db, CLEAN)


def test_a_missing_sqlite_file_is_not_created(site):
    with pytest.raises(InputError, match="source: there is no file"):
        read(site)
    assert not (site.folder / "source.db").exists()


@contextmanager
def reader(site, password):
    """The URL of an account that may only select from the scores and results."""
    url, name = site.engine.url, f"reader_{uuid4().hex[:12]}"
    is_postgresql = source_is(site, "postgresql")
    account = name if is_postgresql else f"{name}@'127.0.0.1'"
    site.sql(
        f"CREATE USER {account} {'PASSWORD' if is_postgresql else 'IDENTIFIED BY'} '{password}'"
    )
    try:
        for table in ("scores", "results"):
            site.sql(f"GRANT SELECT ON {table} TO {account}")
        yield url.set(username=name, password=password)
    finally:
        if is_postgresql:
            site.sql(f"DROP OWNED BY {account}")
        site.sql(f"DROP USER {account}")


def use(site, url):
    site.set(source=url.render_as_string(hide_password=False))


def test_the_right_to_select_is_enough(db):
    db.load(CLEAN)
    db.set(segments=["site", "risk"], features=["risk"])
    if source_is(db, "sqlite"):
        with open(db.engine.url.database, "rb") as file:  # noqa: PTH123
            before = file.read()
            assert_reads_as(db, CLEAN)
            file.seek(0)
            assert file.read() == before
        return
    db.write("private", CLEAN)
    with reader(db, "s3cret/@x") as url:
        use(db, url)
        assert_reads_as(db, CLEAN)
        query(db, "SELECT * FROM private")
        with pytest.raises(InputError, match="the account's rights"):
            read(db)


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_a_refused_login_and_a_closed_port_show_no_password(db):
    url = db.engine.url.set(username="nobody", password="s3cret")
    use(db, url)
    with pytest.raises(InputError, match="Check the URL") as refused:
        read(db)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use(db, url.set(host="127.0.0.1", port=closed.getsockname()[1]))
        with pytest.raises(TransientError, match=r"source: .*127\.0\.0\.1.*is up") as unreachable:
            read(db)
    for error in (refused.value, unreachable.value):
        assert "s3cret" not in str(error)
        assert error.__cause__ is None


@pytest.mark.parametrize(
    "url", ["s3cret", "postgresql://me:s3cret@x@127.0.0.1/db", "nodb://me:s3cret@127.0.0.1/db"]
)
def test_a_malformed_url_shows_no_password(site, url):
    site.set(source=url)
    with pytest.raises(InputError, match="source: ") as error:
        read(site)
    assert "s3cret" not in str(error.value)


def test_an_error_shows_no_row_value(db):
    db.load(CLEAN.assign(site="Ada Lovelace"))
    failing = {
        "postgresql": "CAST(site AS float)",
        "sqlite": "json_extract('{}', site)",
        "mariadb": "extractvalue('<a/>', site)",
    }
    query(db, f"SELECT id, at, {failing[db.engine.name]} AS risk FROM scores")
    with pytest.raises(CalibrationError) as error:
        read(db)
    assert "Lovelace" not in str(error.value)


def test_sqlite_text_in_another_encoding_shows_no_row_value(site):
    site.load(CLEAN)
    site.sql("UPDATE scores SET site = 'Lovelace' || CAST(x'e9' AS TEXT)")
    site.set(segments=["site"])
    assert list(read(site)[0].row_counts.segments) == ["site=Lovelace\\xe9"]


def test_a_stray_byte_in_a_time_is_an_unreadable_time(site):
    site.load(CLEAN)
    site.sql("UPDATE scores SET at = '2024-01-02 f' || CAST(x'e9' AS TEXT) WHERE id = 1")
    assert Source(site.monitor).summarise().undated.unreadable == 1
    assert sum(reading.row_counts.usable for reading in read(site)) == len(CLEAN) - 1


@pytest.mark.parametrize("name", ["recovery_days", "connect_time", "deadlock"])
def test_a_missing_column_is_no_outage_whatever_its_name(db, name):
    db.load(CLEAN)
    query(db, f"SELECT id, at, {name} AS risk FROM scores")
    with pytest.raises(InputError, match=name):
        read(db)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_an_error_in_another_language_shows_no_row_value(db):
    db.load(CLEAN.assign(site="Ada Lovelace"))
    db.sql(f"ALTER DATABASE {db.engine.url.database} SET lc_messages = 'de_DE.UTF-8'")
    query(db, "SELECT id, at, CAST(site AS float) AS risk FROM scores")
    with pytest.raises(InputError, match="22P02") as error:
        read(db)
    assert "Lovelace" not in str(error.value)
    query(db, "SELECT id, at, nothing_such AS risk FROM scores")
    with pytest.raises(InputError, match=r"Spalte.*nothing_such"):
        read(db)


def fetched(site, query, *text_names):
    source = Source(site.monitor)
    with source.connect() as connection:
        return source.dialect.fetch_arrays(connection, query, text_names)


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16le"])
def test_sqlite_returns_every_number_and_text_unchanged(site, encoding):
    random = np.random.default_rng(0)
    numbers = random.normal(size=3000) * 10.0 ** random.integers(-200, 200, 3000)
    numbers[:9] = 0.1, -0.0, 3.0, 2.0**63, -1e300, np.inf, -np.inf, np.nan, 2**53 + 2
    texts = ["a,b", "", None, "NULL", "it's", "X'00'", "東京", "a\0b", "1"] * 333 + ["x"] * 3
    with closing(sqlite3.connect(site.folder / "source.db")) as database, database:
        database.execute(f"PRAGMA encoding = '{encoding}'")
        database.execute("CREATE TABLE t (n, s)")
        database.executemany("INSERT INTO t VALUES (?, ?)", zip(numbers, texts, strict=True))
    query = sa.select(sa.table("t", sa.column("n"), sa.column("s")))
    columns = fetched(site, query, "s")
    np.testing.assert_array_equal(columns["n"], numbers)
    assert columns["s"].tolist() == texts
    assert [len(each) for each in fetched(site, query.where(sa.false()), "s").values()] == [0, 0]


def test_a_timeout_while_rows_are_fetched_is_explained(site):
    site.load(CLEAN)
    site.set(reads={"timeout": "1 second"})
    numbers = sa.select(sa.literal(1).label("n")).cte(recursive=True)
    numbers = numbers.union_all(sa.select(numbers.c.n + 1))
    with pytest.raises(CalibrationError, match=r"reads\.timeout"):
        fetched(site, sa.select(numbers))
