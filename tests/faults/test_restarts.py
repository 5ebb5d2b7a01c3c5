"""Database servers that restart in the middle of a run, and the real command."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import pytest

from tests.conftest import new_database
from tests.faults.processes import Pause, Run, completed, results, set_up, without_failures
from tests.faults.servers import own_servers
from tests.live.server import COMMAND, PATIENCE, environment, eventually
from tests.site import Site

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def servers():
    with own_servers() as started, pytest.MonkeyPatch.context() as patch:
        for name, url in started.urls.items():
            patch.setenv(name, url)
        yield started


@pytest.mark.parametrize("name", ["postgresql", "mariadb"])
def test_the_source_and_then_the_store_restart(servers, name, tmp_path, receiver, undisturbed):
    with new_database(name, tmp_path) as url:
        site = Site(tmp_path, url, url)
        set_up(site, receiver)
        for key, text in (("source", "AS lowest"), ("store", "INSERT INTO calibration_findings")):
            pause = Pause(text)
            run = Run(site, pause)
            with pause.held():
                servers.restart(name)
            code, said = run.end()
            assert code == 1
            assert said.startswith(f"{key}: ")
            assert "Check that the database is up" in said
        completed(site)
        assert without_failures(results(site, receiver)) == undisturbed


@contextmanager
def command(site, env):
    """`run` in a process group of its own, which ends with whatever it has left behind."""
    log = site.folder / "run.log"
    with log.open("a") as output:
        words = [*COMMAND, "run", site.config]
        process = subprocess.Popen(words, env=env, stderr=output, start_new_session=True)
    process.log = log
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_command_is_killed_and_the_next_one_outlasts_a_restart(
    servers, tmp_path, receiver, undisturbed
):
    def waiting():
        with site.engine.connect() as connection:
            return connection.exec_driver_sql("SELECT * FROM pg_locks WHERE NOT granted").all()

    with new_database("postgresql", tmp_path) as url:
        site, env = Site(tmp_path, url, url), environment(tmp_path / "prefect")
        set_up(site, receiver)
        # Each command comes to wait for this lock, in the middle of its run.
        holder = site.engine.connect()
        holder.exec_driver_sql("LOCK TABLE results")
        with command(site, env) as killed:
            eventually(waiting, killed)
            killed.kill()
            with command(site, env) as second:
                eventually(lambda: len(waiting()) == 2, second)
                servers.restart("postgresql")
                holder.invalidate()
                assert second.wait(PATIENCE) == 0, second.log.read_text()
        assert results(site, receiver) == undisturbed
        assert len(receiver.got()) == 1
        assert sorted(site.stored("runs").state) == ["completed", "running"]
