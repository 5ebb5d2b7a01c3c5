"""Databases for the tests. Servers are named by the environment; `.ci/databases` starts them."""

import os
import sqlite3
from contextlib import contextmanager, suppress
from uuid import uuid4

import pytest
import sqlalchemy as sa

from tests.site import Site, needs


@sa.event.listens_for(sa.Engine, "connect")
def wait_for_no_disk(connection, _):
    """That guards only against a power cut, and takes as long as a small run's own work."""
    if isinstance(connection, sqlite3.Connection):
        # Some tests open files that are damaged or locked.
        with suppress(sqlite3.DatabaseError):
            connection.execute("PRAGMA synchronous = OFF")


@contextmanager
def new_database(name, folder):
    """The URL of an empty database."""
    if name == "sqlite":
        yield f"sqlite:///{folder / f'{uuid4().hex}.db'}"
        return
    variable = f"CALIBRATION_TEST_{name.upper()}"
    needs(os.environ.get(variable), f"no {name} server; set {variable}")
    server = sa.create_engine(
        os.environ[variable], isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
    )
    database = f"test_{uuid4().hex}"
    with server.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {database}")
    yield server.url.set(database=database).render_as_string(hide_password=False)
    with server.connect() as connection:
        force = " WITH (FORCE)" if name == "postgresql" else ""
        connection.exec_driver_sql(f"DROP DATABASE {database}{force}")


@pytest.fixture
def site(tmp_path):
    """A source and a store in SQLite."""
    return Site(tmp_path, f"sqlite:///{tmp_path}/source.db", f"sqlite:///{tmp_path}/store.db")


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def any_site(request, tmp_path):
    """A source and a store in each supported database."""
    with new_database(request.param, tmp_path) as url:
        store = f"sqlite:///{tmp_path}/store.db" if request.param == "sqlite" else url
        yield Site(tmp_path, url, store)
