"""The ways in which teams reach their databases: poolers, async drivers and borrowed names."""

import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa

from prefect_calibration.dialects.connector import Connector, database_url
from prefect_calibration.errors import InputError
from tests.alerts.receivers import free_port
from tests.conftest import new_database
from tests.live.server import eventually
from tests.site import Site, history, needs, run, shift, stream

# A server connection is cleared after each transaction, as if another client had got it.
PGBOUNCER = """\
[databases]
* = host={url.host} port={url.port} user={url.username} {password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_reset_query_always = 1
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def pooled(tmp_path):
    """A database's own URL, and its URL through PgBouncer in transaction mode."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    needs(program, "no pgbouncer")
    with new_database("postgresql", tmp_path) as direct:
        url, port, settings = sa.make_url(direct), free_port(), tmp_path / "pgbouncer.ini"
        password = f"password={url.password}" if url.password else ""
        settings.write_text(PGBOUNCER.format(url=url, port=port, password=password))
        user = ["--user=nobody"] if os.getuid() == 0 else []
        with subprocess.Popen([program, "--quiet", *user, settings]) as process:
            try:
                eventually(lambda: is_listening(port))
                yield direct, url.set(host="127.0.0.1", port=port).render_as_string(False)
            finally:
                process.kill()


@pytest.mark.long
def test_a_source_and_a_store_work_behind_a_transaction_pooler(pooled, tmp_path):
    direct, through = pooled
    site = Site(tmp_path, direct, f"sqlite:///{tmp_path}/store.db")
    site.load(stream(8, 600, truth=shift(-1.5, 5)))
    site.run()
    expected = [each["metrics"] for each in history(site.monitor)]
    site.set(source=through, store=through)
    with ThreadPoolExecutor(2) as threads:
        assert all(status.has_drift for status in threads.map(run, [site.monitor] * 2))
    assert [each["metrics"] for each in history(site.monitor)] == expected


def test_an_async_drivers_url_is_opened_with_the_plain_driver(any_site):
    any_site.load(stream(5))
    drivers = {"sqlite": "aiosqlite", "postgresql": "asyncpg"}
    for key in ("source", "store"):
        url = sa.make_url(any_site.settings[key])
        name = f"{url.get_backend_name()}+{drivers.get(url.get_backend_name(), 'aiomysql')}"
        any_site.set(**{key: url.set(drivername=name).render_as_string(False)})
    assert any_site.run().latest[0].panel.rows == 400


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mssql+aioodbc://127.0.0.1/ml", "source: aioodbc is an async driver"),
        ("mysql+asyncmy://127.0.0.1:1/ml?minsize=1", "source: .*pymysql.*'minsize'"),
        ("postgresql+asyncpg://127.0.0.1:1/ml?ssl=require", "source: .*psycopg.*'ssl'"),
    ],
)
def test_a_driver_or_option_that_cannot_be_used_is_named(url, message):
    with (
        pytest.raises(InputError, match=message),
        Connector(database_url(url, "source", Path()), "source").connect(),
    ):
        pass


@pytest.mark.long
@pytest.mark.parametrize("name", ["mariadb", "mariadb+pymysql", "mysql"])
def test_the_server_and_not_the_url_says_whether_it_is_mariadb(name, tmp_path):
    with new_database("mariadb", tmp_path) as url:
        url = sa.make_url(url).set(drivername=name).render_as_string(False)
        connector = Connector(database_url(url, "source", tmp_path), "source")
        assert not connector.engine.dialect.is_mariadb
        with connector.connect() as connection:
            version = connection.scalar(sa.select(sa.func.version()))
        assert connector.engine.dialect.is_mariadb == ("MariaDB" in version)
