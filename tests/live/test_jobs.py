"""The processes of `run`: several at once with `--jobs`, and how they end."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.alerts.receivers import free_port
from tests.live.server import COMMAND, background, environment, eventually, finished
from tests.site import history

pytestmark = pytest.mark.slow

ENDLESS = (
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
    "SELECT * FROM scores WHERE (SELECT max(i) FROM n) > 0"
)


def named(site, name):
    site.set(name=name)
    return site.config


def endless(site, name):
    """A monitor whose run never ends, and the file that its process holds open."""
    source = shutil.copy(site.engine.url.database, site.folder / f"{name}.db")
    site.set(source=f"sqlite:///{source}", predictions={"table": None, "query": ENDLESS})
    return named(site, name), str(source)


def holder(command, path):
    parent = psutil.Process(command.pid)
    for process in (parent, *parent.children()):
        with suppress(psutil.NoSuchProcess):
            if path in [file.path for file in process.open_files()]:
                return process
    return None


def assert_all_end(processes):
    _, alive = psutil.wait_procs(processes, timeout=10)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_results_are_those_of_one_process_and_need_no_server(drifting, tmp_path):
    drifting.run()
    expected = history(drifting.config)
    configs = [named(drifting, name) for name in ("one", "two", "three")]
    drifting.set(reads={"dask": f"tcp://127.0.0.1:{free_port()}"})
    words = (*COMMAND, "run", *configs, named(drifting, "far"), "--jobs", 2, "--verbose")
    result = finished(*words, env=environment(tmp_path / "home"))
    assert result.returncode == 2, result.stderr
    assert "far: reads.dask: the workers need a Prefect server" in result.stderr
    assert [history(config) for config in configs] == [expected] * 3
    assert all(f"{config.stem}: drift in the week" in result.stdout for config in configs)
    assert "three: New or changed windows: 8." in result.stderr
    assert "Traceback" not in result.stderr
    assert "Warning" not in result.stderr


def test_a_process_that_dies_costs_only_its_own_monitor(
    prefect_server, drifting, receiver, tmp_path
):
    others = [named(drifting, f"beside-{i}") for i in range(3)]
    drifting.set(alerts=[{"webhook": receiver.url()}])
    doomed, source = endless(drifting, "doomed")
    words = (*COMMAND, "run", doomed, *others, "--jobs", 2)
    with background(*words, env=prefect_server.env, log=tmp_path / "log") as command:
        eventually(lambda: holder(command, source), command).kill()
        assert command.wait() == 1
    assert "Error: doomed: The run's process died" in command.log.read_text()
    assert [body["title"] for body in receiver.got()] == ["doomed: The monitor cannot run"]
    assert [len(history(config)) for config in others] == [8] * 3
    assert len(prefect_server.runs("beside-0", "COMPLETED")) == 1


def test_no_process_outlives_a_killed_command(prefect_server, drifting, tmp_path):
    other = named(drifting, "orphan")
    stuck, source = endless(drifting, "stuck")
    words = (*COMMAND, "run", stuck, other, "--jobs", 2)
    with background(*words, env=prefect_server.env, log=tmp_path / "log") as command:
        eventually(lambda: holder(command, source), command)
        children = psutil.Process(command.pid).children()
        command.kill()
    assert_all_end(children)


@pytest.mark.parametrize(("has_server", "jobs"), [(False, 2), (True, 1), (True, 2)])
def test_ctrl_c_ends_everything_and_alerts_nobody(
    prefect_server, drifting, receiver, tmp_path, has_server, jobs
):
    drifting.set(alerts=[{"webhook": receiver.url()}])
    first, source = endless(drifting, f"stopped-{has_server}-{jobs}".lower())
    second, _ = endless(drifting, "next")
    words = [*COMMAND, "run", first, second, "--jobs", str(jobs)]
    env = prefect_server.env if has_server else environment(tmp_path / "home")
    with subprocess.Popen(words, env=env, start_new_session=True) as command:
        try:
            eventually(lambda: command.poll() is not None or holder(command, source))
            children = psutil.Process(command.pid).children()
            os.killpg(command.pid, signal.SIGINT)
            assert command.wait(60) == 130
        finally:
            command.kill()
    assert_all_end(children)
    assert receiver.got() == []
    assert len(prefect_server.runs(first.stem, "CRASHED")) == has_server


SLOW_READS = """
import sys, time
from pathlib import Path

from prefect_calibration.cli import main
from prefect_calibration.sources.source import Source

Source.read = lambda *_: (Path(sys.argv[2]).touch(), time.sleep(600))
main(["run", sys.argv[1]])
"""


def test_sigterm_does_not_wait_for_a_read(prefect_server, drifting, tmp_path):
    reading = tmp_path / "reading"
    words = (sys.executable, "-c", SLOW_READS, named(drifting, "terminated"), reading)
    with background(*words, env=prefect_server.env, log=tmp_path / "log") as command:
        eventually(reading.exists, command)
        command.terminate()
        assert command.wait(60) == 143
    assert len(prefect_server.runs("terminated", "CRASHED")) == 1


def test_each_monitor_tells_that_the_server_is_out_of_reach(drifting, receiver, tmp_path):
    drifting.set(alerts=[{"webhook": receiver.url()}])
    configs = [named(drifting, name) for name in ("one", "two")]
    env = environment(tmp_path, PREFECT_API_URL=f"http://127.0.0.1:{free_port()}/api")
    assert finished(*COMMAND, "run", *configs, "--jobs", 2, env=env).returncode == 1
    titles = sorted(body["title"] for body in receiver.got())
    assert titles == ["one: The monitor cannot run", "two: The monitor cannot run"]
