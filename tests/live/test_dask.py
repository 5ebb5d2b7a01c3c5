"""The same flow on a Dask cluster of two worker processes."""

import sys
import threading

import pytest
from distributed import LocalCluster
from pydantic import SecretStr

from prefect_calibration.config.values import expand_env_vars
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.flows import dask as connecting
from prefect_calibration.flows import monitor_calibration
from tests.alerts.receivers import free_port
from tests.live.server import finished
from tests.site import history, shift, stream

pytestmark = pytest.mark.slow

LOOPBACK = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
SCRIPT = """
import os
import sys
from pathlib import Path

from distributed import Client, LocalCluster
from prefect import flow, task
from prefect_dask import DaskTaskRunner

from prefect_calibration.cli import main
from prefect_calibration.flows import monitor_calibration
from prefect_calibration.sources import survey


def watch_reads(folder, dies):
    from prefect_calibration.sources.source import Source

    read = Source.read

    def watched(self, *arguments):
        Path(folder, f"read-{os.getpid()}").touch()
        if dies and not Path(folder, "died").exists():
            Path(folder, "died").touch()
            os._exit(9)
        return read(self, *arguments)

    Source.read = watched


@task
def check(path):
    return monitor_calibration(path).has_drift


@flow
def check_all(paths):
    return check.map(paths).result()


if __name__ == "__main__":
    survey.BATCH_CELLS = 1000
    way, folder, dies, *configs = sys.argv[1:]
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        with Client(cluster) as client:
            client.run(watch_reads, folder, dies == "True")
        os.environ["SCHEDULER"] = cluster.scheduler_address
        if way == "reads":
            main(["run", *configs])
        else:
            runner = DaskTaskRunner(address=cluster.scheduler_address)
            assert check_all.with_options(task_runner=runner)(configs) == [True] * len(configs)
"""


@pytest.mark.parametrize(
    ("way", "a_worker_dies"), [("reads", False), ("reads", True), ("monitors", True)]
)
def test_results_are_identical(prefect_server, site, tmp_path, way, a_worker_dies):
    site.load(stream(10, 500, truth=shift(-1.2, 7)))
    site.set(segments=["site"])
    site.run()
    expected = history(site.config)
    if way == "reads":
        site.set(reads={"dask": "${SCHEDULER}"})
    configs = []
    for i in range(1 if way == "reads" else 3):
        site.set(name=f"dask-{way}-{a_worker_dies}-{i}")
        configs.append(site.config)
    script = tmp_path / "on_dask.py"
    script.write_text(SCRIPT)
    words = (sys.executable, script, way, tmp_path, a_worker_dies, *configs)
    done = finished(*words, env=prefect_server.env)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("read-*"))) >= 2
    assert (tmp_path / "died").exists() == a_worker_dies
    assert [history(config) for config in configs] == [expected] * len(configs)


@pytest.fixture
def configured(monkeypatch):
    """For tests that run no task, and so never call the Prefect server."""
    monkeypatch.setattr(connecting, "configured_url", lambda: "http://127.0.0.1/api")


@pytest.fixture
def scheduler_without_workers():
    with LocalCluster(n_workers=0, **LOOPBACK) as dask:
        yield dask.scheduler_address


def test_a_cluster_without_workers_fails_the_run(
    prefect_server, drifting, scheduler_without_workers
):
    drifting.set(name="idle", reads={"dask": scheduler_without_workers, "timeout": "2 seconds"})
    result = prefect_server.command("run", drifting.config)
    assert result.returncode == 1
    assert "did not finish a read within reads.timeout" in result.stderr
    assert drifting.store.status().last_run.state == "failed"


def test_a_scheduler_that_is_lost_is_named(configured):
    with LocalCluster(n_workers=0, **LOOPBACK) as dask:
        runner = connecting.dask_runner(SecretStr(dask.scheduler_address))
        with pytest.raises(CalibrationError, match="the scheduler was lost"), runner as on:
            waiting = on.client.submit(abs, -1)
            dask.close()
            waiting.result(60)


def test_an_error_on_a_worker_says_where_it_was(configured):
    with LocalCluster(n_workers=1, processes=False, **LOOPBACK) as dask:
        runner = connecting.dask_runner(SecretStr(dask.scheduler_address))
        with pytest.raises(InputError, match=r"UNSET is not set.*on a Dask worker"), runner as on:
            on.client.submit(expand_env_vars, "${UNSET}", "source").result()


def test_validate_finds_a_scheduler_out_of_reach(prefect_server, drifting):
    drifting.set(name="unreached", reads={"dask": f"tcp://127.0.0.1:{free_port()}"})
    result = prefect_server.command("validate", drifting.config)
    assert result.returncode == 1
    assert "reads.dask: no Dask scheduler answers" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_worker_with_another_release_is_refused(configured, monkeypatch):
    monkeypatch.setattr(connecting, "version", version_on_this_thread)
    with LocalCluster(n_workers=1, processes=False, **LOOPBACK) as dask:
        runner = connecting.dask_runner(SecretStr(dask.scheduler_address))
        with pytest.raises(InputError, match="needs prefect-calibration 2, and one has 1"), runner:
            pass


def version_on_this_thread(package):
    return "2" if threading.current_thread() is threading.main_thread() else "1"


def test_a_cluster_needs_a_prefect_server(drifting):
    drifting.set(reads={"dask": f"tcp://127.0.0.1:{free_port()}"})
    with pytest.raises(InputError, match="Set PREFECT_API_URL"):
        monitor_calibration(drifting.monitor)
