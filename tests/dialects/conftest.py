"""A source in every engine that can run here. `.ci/databases` and `.ci/engines` start them."""

import os
import shutil
import time
from contextlib import suppress
from importlib.util import find_spec

import pytest
import sqlalchemy as sa

from tests.conftest import new_database
from tests.dialects.sites import (
    BigQuerySite,
    CsvSite,
    DuckDBSite,
    ParquetSite,
    SnowflakeSite,
    SparkSite,
    TrinoSite,
)
from tests.dialects.spark import local_spark
from tests.site import Site, needs

# It imports packages that only the environment for emulators has.
collect_ignore = ["bigquery.py"]
SITES = {
    "duckdb": DuckDBSite,
    "parquet": ParquetSite,
    "csv": CsvSite,
    **dict.fromkeys(("sqlite", "postgresql", "mariadb", "mysql"), Site),
    "trino": TrinoSite,
    "spark": SparkSite,
    "bigquery": BigQuerySite,
    "snowflake": SnowflakeSite,
}
EMULATED = ("bigquery", "snowflake")
"""These need an older Snowflake driver, so `make test-warehouses` gives them an environment."""


def with_a_worker(url):
    """Trino says that it has started a few seconds before it can store a table."""
    server = sa.create_engine(url, poolclass=sa.NullPool)
    for _ in range(120):
        with suppress(sa.exc.DBAPIError), server.connect() as connection:
            connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS ready AS SELECT 1 a").all()
            return url
        time.sleep(1)
    pytest.fail("Trino does not answer")


def marked(name):
    # An engine's tests share its tables, so one process runs them.
    slow = [] if name == "duckdb" else [pytest.mark.slow]
    slow += [pytest.mark.warehouse] if name in EMULATED else []
    return pytest.param(name, marks=[pytest.mark.xdist_group(name), *slow])


@pytest.fixture(scope="session", params=[marked(name) for name in SITES])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def source(engine, tmp_path_factory):
    """One for all modules, since a process can start Spark only once."""
    folder = tmp_path_factory.mktemp(engine)
    if engine == "duckdb":
        yield f"duckdb:///{folder}/source.duckdb"
    elif engine in ("parquet", "csv"):
        yield str(folder)
    elif engine == "trino":
        needs(os.environ.get("CALIBRATION_TEST_TRINO"), "no Trino; set CALIBRATION_TEST_TRINO")
        yield with_a_worker(os.environ["CALIBRATION_TEST_TRINO"])
    elif engine == "spark":
        has_java = os.environ.get("JAVA_HOME") or shutil.which("java")
        needs(has_java and find_spec("pyspark"), "no Spark; install Java and the extra `engines`")
        with local_spark(folder) as url:
            yield url
    elif engine == "bigquery":
        needs(find_spec("zetasql"), "no ZetaSQL; install the extra `warehouses`")
        from tests.dialects.bigquery import local_bigquery

        with local_bigquery() as url:
            yield url
    elif engine == "snowflake":
        needs(find_spec("fakesnow"), "no fakesnow; install the extra `warehouses`")
        import fakesnow

        with fakesnow.patch(nop_regexes=["ALTER SESSION"]):
            yield "snowflake://user:unused@account/risk/ml"
    else:
        with new_database(engine, folder) as url:
            yield url


@pytest.fixture
def db(engine, source, tmp_path):
    return SITES[engine](tmp_path, source, f"sqlite:///{tmp_path}/store.db")
