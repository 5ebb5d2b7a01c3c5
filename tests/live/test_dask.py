"""The same flow on a Dask cluster of two worker processes."""

import sys

import pytest

from tests.live.server import finished
from tests.site import shift, stream

pytestmark = pytest.mark.slow

SCRIPT = """
import os
import sys
from pathlib import Path

from distributed import Client, LocalCluster
from prefect_dask import DaskTaskRunner


def watch_reads(folder, dies):
    from prefect_calibration.sources.source import Source

    read = Source.read

    def watched(self, batch):
        Path(folder, f"read-{os.getpid()}").touch()
        if dies and not Path(folder, "died").exists():
            Path(folder, "died").touch()
            os._exit(9)
        return read(self, batch)

    Source.read = watched


if __name__ == "__main__":
    from prefect_calibration.flows import monitor_calibration
    from prefect_calibration.sources import survey

    survey.BATCH_CELLS = 1000
    config, folder, dies = sys.argv[1:]
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        with Client(cluster) as client:
            client.run(watch_reads, folder, dies == "True")
        runner = DaskTaskRunner(address=cluster.scheduler_address)
        monitor_calibration.with_options(task_runner=runner)(config)
    assert not Path(folder, f"read-{os.getpid()}").exists()
"""


@pytest.mark.parametrize("a_worker_dies", [False, True])
def test_results_are_identical(prefect_server, site, tmp_path, a_worker_dies):
    site.load(stream(10, 500, truth=shift(-1.2, 7)))
    site.set(segments=["site"])
    site.run()
    expected = [result.to_dict(tables=True) for result in site.store.history()]
    site.set(name=f"dask-{a_worker_dies}")
    script = tmp_path / "on_dask.py"
    script.write_text(SCRIPT)
    done = finished(
        sys.executable, script, site.config, tmp_path, a_worker_dies, env=prefect_server.env
    )
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("read-*"))) >= 2
    assert (tmp_path / "died").exists() == a_worker_dies
    assert [result.to_dict(tables=True) for result in site.store.history()] == expected
