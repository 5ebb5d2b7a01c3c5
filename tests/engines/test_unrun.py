"""Databases with no server here. sqlglot parses their SQL, and DuckDB runs its translation."""

import re
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec

import pandas as pd
import pytest
import sqlglot
from sqlglot import exp

from prefect_calibration import Store
from prefect_calibration.core.windows import windows_between
from prefect_calibration.dialects import dialect_for
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.order import run_monitor
from prefect_calibration.sources import days, survey
from prefect_calibration.sources.source import Source
from prefect_calibration.storage.database import Database
from tests.engines import cases
from tests.engines.sites import DuckDBSite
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
NOT_IN_SQLGLOT |= {"TRY_TO_TIMESTAMP_NTZ", "TRY_TO_TIMESTAMP_TZ"}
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

    def shortcut(self):
        return None

    def everything(self):
        extent = self.extent()
        batches = self.batches(list(windows_between(START, week(2), "week")))
        readings = [reading for batch in batches for reading in self.read(batch)]
        rows = [(day, round(risk, 9), outcome) for day, risk, outcome in cells(readings)]
        return extent, rows, [(each.profile, each.features) for each in readings]


class Checker:
    """Records DuckDB's answers to its own SQL, and then checks a vendor's."""

    def __init__(self, name, is_translated):
        path, self.language = VENDORS[name]
        module, _, attribute = path.partition(":")
        needs(find_spec(module.partition(".")[0]), f"no {module}; install the extra `engines`")
        self.vendor = getattr(import_module(module), attribute)(paramstyle="named")
        self.name, self.is_translated, self.answers = name, is_translated, []

    def record(self, connection, query):
        self.answers.append(connection.execute(query).freeze())
        return self.answers[-1]()

    def parse(self, connection, query):
        text = str(query.compile(dialect=self.vendor, compile_kwargs={"literal_binds": True}))
        tree = sqlglot.parse_one(text, self.language)
        assert {each.name.upper() for each in tree.find_all(exp.Anonymous)} <= NOT_IN_SQLGLOT
        assert not (self.name in BUILT_IN and FOREIGN.search(text))
        if not self.is_translated:
            # sqlglot cannot translate these, so they get DuckDB's answers to its own SQL.
            return self.answers.pop(0)()
        return connection.exec_driver_sql(tree.sql("duckdb", identify=True))


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", VENDORS)
def test_every_query_of_a_read(tables, tmp_path, monkeypatch, name, settings):
    checker = Checker(
        name, name not in BUILT_IN and (name, settings) != ("snowflake", "text times")
    )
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
