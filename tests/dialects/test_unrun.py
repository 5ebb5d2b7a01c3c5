"""Databases with no server here. sqlglot parses their SQL, and DuckDB runs its translation."""

import re
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import MagicMock

import duckdb
import pandas as pd
import pytest
import sqlalchemy as sa
import sqlglot
from sqlglot import exp

from prefect_calibration import Store
from prefect_calibration.core.windows import windows_between
from prefect_calibration.dialects import dialect_for
from prefect_calibration.dialects.duckdb import DuckDB
from prefect_calibration.dialects.standard import Dialect, TypedColumn
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.pipeline import run_monitor
from prefect_calibration.errors import InputError
from prefect_calibration.sources import days, survey
from prefect_calibration.sources.source import Source
from prefect_calibration.storage.database import Database
from tests.dialects import cases
from tests.dialects.sites import DuckDBSite
from tests.site import START, needs, stream, week
from tests.sources.reading import cells

# For each: its own SQLAlchemy dialect, and sqlglot's name for it.
VENDORS = {
    "mssql": ("sqlalchemy.dialects.mssql.pyodbc:dialect", "tsql"),
    "oracle": ("sqlalchemy.dialects.oracle.oracledb:dialect", "oracle"),
    "snowflake": ("snowflake.sqlalchemy:dialect", "snowflake"),
    "bigquery": ("sqlalchemy_bigquery:dialect", "bigquery"),
    "redshift": ("sqlalchemy_redshift.dialect:RedshiftDialect_psycopg2", "redshift"),
}
BUILT_IN = ("mssql", "oracle")
# What either would refuse, although sqlglot reads it.
FOREIGN = re.compile(r"\bLIMIT\b|(?<!')\b(true|false)\b|::|epoch|GROUP BY [^)]*CASE")
NOT_IN_SQLGLOT = {"SWITCHOFFSET", "SYS_EXTRACT_UTC", "FROM_TZ", "TRUNC"}
# The functions and sized types that the queries may use. Look up any that is added. Those for times
# and lenient conversion were read in the vendor's manual, the others found by name in its reference
# (Snowpark's, GoogleSQL's and ZetaSQL's, Redshift's guide, Transact-SQL's, Oracle's up to 12.2).
# Oracle's REGEXP_LIKE and the standard clauses, operators and CAST are only parsed.
ALL_USE = "ABS CAST COALESCE COUNT EXP FLOOR LAG LEAD LOWER MAX MIN NULLIF RANK REPLACE ROUND"
ALL_USE += " ROW_NUMBER SUM TRIM"
MOST_USE = f"{ALL_USE} GREATEST LEAST LENGTH LN REGEXP_REPLACE"
FUNCTIONS = {
    "mssql": f"{ALL_USE} DATEDIFF DATEDIFF_BIG DECIMAL LOG NVARCHAR SUBSTRING SWITCHOFFSET "
    "TRY_CAST",
    "oracle": f"{MOST_USE} FROM_TZ MOD NUMBER REGEXP_LIKE SUBSTR SYS_EXTRACT_UTC TO_CHAR TRUNC",
    "snowflake": f"{MOST_USE} CONVERT_TIMEZONE DATEDIFF DATE_PART DECIMAL REGEXP_LIKE SUBSTR "
    "TRY_CAST",
    "bigquery": f"{MOST_USE} DATETIME MOD REGEXP_CONTAINS SAFE_CAST SUBSTR TIMESTAMP UNIX_DATE "
    "UNIX_MILLIS",
    "redshift": f"{MOST_USE} DATEDIFF DECIMAL SUBSTRING TRY_CAST",
}
WITHIN = {"time": "noted", "within": "3 days", "delay": "3 days"}
SETTINGS = {
    "plain": {"outcomes": {"value": "flag"}},
    "regression": {"kind": "regression", "segments": ["site"], "predictions": {"time": "zoned"}},
    "everything": {
        "predictions": {"repeats": "highest", "scale": "logit", "value": "written"},
        "outcomes": {**WITHIN, "id": "code", "value": "label", "event": "died"},
        "segments": ["site", "ward"],
        "features": ["site", "ward"],
    },
    "zones": {"predictions": {"time": "zoned"}, "outcomes": WITHIN},
    "text times": {"predictions": {"time": "stamp"}, "outcomes": WITHIN},
}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unrun")
    site, frame = DuckDBSite(folder, f"duckdb:///{folder}/a.duckdb", None), stream(2, 60)
    zoned = frame["at"].dt.tz_localize("UTC")
    stamps = [str(at)[: (10, 16, 19, 25)[i % 4]] for i, at in enumerate(zoned)]
    frame = frame.assign(zoned=zoned, stamp=stamps, written=frame.risk.astype(str))
    site.write("scores", frame.assign(ward=frame.id % 3 * 1.0))
    noted = frame["at"] + pd.to_timedelta(frame.id % 5 * 24 + 1, unit="h")
    labels = {"label": frame.died.map({0: "alive", 1: "Died"}), "flag": frame.died == 1}
    site.write(
        "results", frame[["id", "died"]].assign(noted=noted, code=frame.id.map(str), **labels)
    )
    for name, frame in cases.tables().items():
        site.write(name, frame)
    return site.settings["source"]


@pytest.fixture(autouse=True)
def fetch_as_rows(monkeypatch):
    """A recorded answer has no cursor from which DuckDB could fetch arrays."""
    monkeypatch.setattr(DuckDB, "fetch_arrays", Dialect.fetch_arrays)


class Relay(Source):
    """A source in DuckDB, whose queries all go through `execute`."""

    def __init__(self, monitor, dialect, execute):
        super().__init__(monitor)
        self.real, self._dialect, self._execute = Source(monitor), dialect, execute

    @cached_property
    def layout(self):
        return self.real.layout

    @property
    def dialect(self):
        return dialect_for(self._dialect, self.monitor.zone)

    @contextmanager
    def connect(self):
        with self.real.connect() as self.connection:
            yield self

    def execute(self, query):
        return self._execute(self.connection, query)

    def scalar(self, query):
        return self.execute(query).scalar()

    def check_unique_ids(self):
        return None

    def everything(self):
        summary = self.summarise()
        batches = self.batches(list(windows_between(START, week(2), "week")))
        readings = [reading for batch in batches for reading in self.read(batch)]
        rows = [(day, round(risk, 9), outcome) for day, risk, outcome in cells(readings)]
        return summary, rows, [(each.row_counts, each.features) for each in readings]


def depth_of_case(node):
    below = max(map(depth_of_case, node.iter_expressions()), default=0)
    return below + isinstance(node, exp.Case | exp.Nullif | exp.Coalesce)


def assert_within_the_manuals(name, text, tree):
    """Rules that sqlglot does not know."""
    called = re.findall(r"(\w+)\(", re.sub("'[^']*'", "", text.upper()))
    assert set(called) <= set(FUNCTIONS[name].split())
    if name == "mssql":
        assert depth_of_case(tree) <= 10
    if name == "oracle":
        assert all(-130 <= int(power) <= 125 for power in re.findall(r"\de([-+]\d+)", text))
    for window in tree.find_all(exp.Window) if name == "redshift" else ():
        if window.args.get("order") and isinstance(window.this, exp.Count | exp.Sum | exp.Max):
            assert window.args["spec"].args["kind"].upper() == "ROWS"


class Checker:
    """Records DuckDB's answers to its own SQL, and then checks a vendor's."""

    def __init__(self, name, is_translated):
        path, self.language = VENDORS[name]
        module, _, attribute = path.partition(":")
        needs(find_spec(module.partition(".")[0]), f"no {module}; install the extra `engines`")
        self.vendor = getattr(import_module(module), attribute)(paramstyle="named")
        if name == "oracle":
            # As it would find on a server before version 23.
            self.vendor.supports_native_boolean = False
        self.name, self.is_translated, self.answers = name, is_translated, []

    def record(self, connection, query):
        self.answers.append(connection.execute(query).freeze())
        return self.answers[-1]()

    def parse(self, connection, query):
        text = str(query.compile(dialect=self.vendor, compile_kwargs={"literal_binds": True}))
        tree = sqlglot.parse_one(text, self.language)
        assert {each.name.upper() for each in tree.find_all(exp.Anonymous)} <= NOT_IN_SQLGLOT
        assert not (self.name in BUILT_IN and FOREIGN.search(text))
        assert_within_the_manuals(self.name, text, tree)
        if not self.is_translated:
            # sqlglot cannot translate these, so they get DuckDB's answers to its own SQL.
            return self.answers.pop(0)()
        return connection.exec_driver_sql(tree.sql("duckdb", identify=True))


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", VENDORS)
def test_every_query_of_a_read(tables, tmp_path, monkeypatch, name, settings):
    checker = Checker(name, name not in BUILT_IN)
    site = DuckDBSite(tmp_path, tables, None)
    site.set(timezone="America/New_York", **SETTINGS[settings])
    if settings != "plain":
        monkeypatch.setattr(survey, "EXACT_LIMIT", 55)
    expected = Relay(site.monitor, "duckdb", checker.record).everything()
    assert Relay(site.monitor, name, checker.parse).everything() == expected
    assert len(expected[1]) > 100


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.CASES)
@pytest.mark.parametrize("name", VENDORS)
def test_every_query_of_a_run(tables, tmp_path, monkeypatch, name, case):
    checker, site = Checker(name, name not in BUILT_IN), DuckDBSite(tmp_path, tables, None)
    day, found = cases.choose(site, case), []
    for dialect, execute in (("duckdb", checker.record), (name, checker.parse)):
        with Job(site.monitor, database=Database.in_memory()) as job:
            job.source = Relay(job.monitor, dialect, execute)
            monkeypatch.setattr(days, "Source", partial(Relay, dialect=dialect, execute=execute))
            run_monitor(job, day)
            found.append(cases.findings(Store(job.monitor, job.database, as_of=day)))
    cases.assert_alike(*found)


def test_sql_server_tells_a_year_of_days_apart_without_nesting():
    choices = [(START + timedelta(days=i), sa.literal(i)) for i in range(366)]
    chosen = dialect_for("mssql").choose_by_day(TypedColumn(sa.column("noted"), "date"), choices)
    tree = sqlglot.parse_one(str(chosen.compile(compile_kwargs={"literal_binds": True})), "tsql")
    assert depth_of_case(tree) == 1
    every = f"range(DATE '{START}', DATE '{START}' + 366, INTERVAL 1 DAY) AS days(noted)"
    found = duckdb.sql(f"SELECT {tree.sql('duckdb')} FROM {every} ORDER BY noted").fetchall()
    assert found == [(i,) for i in range(366)]


def test_bigquery_refuses_ids_that_are_floats(tables, tmp_path):
    site = DuckDBSite(tmp_path, tables, None)
    site.set(predictions={"person": "ward"})
    with pytest.raises(InputError, match=r"^predictions\.person: 'ward' is a floating-point"):
        Relay(site.monitor, "bigquery", sa.Connection.execute).summarise()


@pytest.mark.slow
def test_bigquery_gives_each_query_the_time_limit():
    needs(find_spec("sqlalchemy_bigquery"), "no sqlalchemy_bigquery; install the extra `engines`")
    from google.api_core.exceptions import Cancelled

    client, dialect = MagicMock(), dialect_for("bigquery")
    engine = sa.create_engine(
        "bigquery://project?user_supplied_client=True", connect_args={"client": client}
    )
    with engine.connect() as connection:
        dialect.prepare(connection, timedelta(seconds=90))
        message = "Job execution was cancelled: Job timed out after 90 sec"
        client.query_and_wait.side_effect = Cancelled(message)
        with pytest.raises(sa.exc.DBAPIError) as raised:
            connection.execute(sa.select(1))
    sent = client.query_and_wait.call_args.kwargs["job_config"].to_api_repr()
    assert sent["jobTimeoutMs"] == "90000"
    assert dialect.diagnose(raised.value).category == "timeout"
