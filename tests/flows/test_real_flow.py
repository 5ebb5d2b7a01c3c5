"""The flows on Prefect's engine, with the temporary server."""

import subprocess
import sys
import weakref
from importlib.metadata import entry_points

import httpx
import pytest

from prefect_calibration.engine import pipeline
from prefect_calibration.flows import monitor_calibration
from prefect_calibration.server import temporary
from prefect_calibration.server.client import api_client, prefect_home
from prefect_calibration.sources import survey
from tests.detectors.recent_days import between, day, kinds, load, patients, told
from tests.site import history, shift, stream


@pytest.mark.slow
def test_the_flow_gives_what_a_plain_run_gives_and_leaves_its_tasks(site):
    site.load(stream(10, 1500, truth=shift(-1, 5)))
    site.set(segments=["site"])
    plain = site.run()
    expected = history(site.config)
    site.set(name="flow")
    status = monitor_calibration(site.config)
    assert history(site.config) == expected
    assert status.recalibrations.candidate.map == plain.recalibrations.candidate.map
    with api_client() as client:
        names = [run.name for run in client.read_flow_runs()]
        assert client.read_flow_run(status.last_run.run_id).state.is_completed()
    assert sum(name.startswith("flow as of") for name in names) == 2


@pytest.mark.slow
def test_the_flow_does_not_keep_batches_that_it_has_stored(site, monkeypatch):
    windows, held, real = [], [], pipeline.store_windows

    def store_windows(job, batch, policy):
        held.append(sum(window() is not None for window in windows))
        windows.extend(map(weakref.ref, batch))
        return real(job, batch, policy)

    monkeypatch.setattr(pipeline, "store_windows", store_windows)
    monkeypatch.setattr(survey, "BATCH_CELLS", 1)
    site.load(stream(12))
    monitor_calibration(site.config)
    assert len(held) == 12
    assert max(held) <= 1


@pytest.mark.slow
def test_the_flow_warns_of_days_that_are_not_yet_mature(site):
    frame = patients(16, 700, truth=shift(1.5, 14))
    frame.loc[between(frame, 8), "lab"] *= 88
    load(site, frame, features=["lab"])
    status = monitor_calibration(site.config, as_of=day(14))
    assert sorted(kinds(status.open_incidents)) == [("early", "all"), ("shift", "all")]
    assert sorted(told(site)) == [("early", "opened"), ("shift", "opened")]
    assert status.recent.last_prediction == day(13)
    with api_client() as client:
        assert client.read_flow_run(status.last_run.run_id).state.is_completed()


@pytest.mark.slow
def test_the_temporary_server_asks_for_its_password():
    url, password = temporary.ensure_started(prefect_home())
    blocks = f"{url}/block_documents/filter"
    assert httpx.post(blocks, json={"include_secrets": True}).status_code == 401
    assert httpx.post(blocks, json={}, auth=tuple(password.split(":"))).status_code == 200


def test_a_plain_run_loads_neither_prefect_nor_great_expectations(site):
    site.load(stream(5))
    code = (
        "import sys; from prefect_calibration.cli import main\n"
        "try: main(['run', sys.argv[1]])\n"
        "finally: print({'prefect', 'great_expectations', 'pandas'} & sys.modules.keys())"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, site.config], cwd=site.folder, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[0].startswith("mortality: inconclusive")
    assert done.stdout.splitlines()[-1] == "set()"


@pytest.mark.parametrize(
    ("settings", "needs"),
    [
        ({"alerts": [{"webhook": "${HOOK}"}, {"url": "${URL}"}]}, False),
        ({"alerts": [{"url": {"block": "secret/url"}}]}, True),
        ({"alerts": [{"block": "slack-webhook/on-call"}]}, True),
        ({"alerts": [{"deployment": "retrain/prod"}]}, True),
        ({"store": {"block": "secret/store"}}, True),
    ],
)
def test_which_monitors_need_prefect(site, settings, needs):
    site.settings |= settings
    assert site.monitor.needs_prefect == needs


def test_prefect_finds_the_collection():
    assert "prefect_calibration" in entry_points(group="prefect.collections").names
