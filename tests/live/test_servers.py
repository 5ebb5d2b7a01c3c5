"""Which Prefect server a command uses, and what it says when there is none to use."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.alerts.receivers import free_port
from tests.live.server import COMMAND, background, environment, eventually, finished
from tests.live.test_jobs import assert_all_end, endless, holder
from tests.site import stream

pytestmark = pytest.mark.slow


@pytest.fixture
def quick(site):
    """The arguments of a run that has nothing to judge."""
    site.load(stream(1))
    site.set(name="quick", reference=None)
    return lambda: (*COMMAND, "run", site.config, "--as-of", "2024-01-01")


def test_runs_need_no_server_even_when_several_start_in_a_new_home(site, quick, tmp_path):
    words, env = (*quick(), "--prefect"), environment(tmp_path / "new/home")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: finished(*words, env=env), range(3)))
    assert [result.returncode for result in results] == [0] * 3, [r.stderr for r in results]
    assert not any("Traceback" in result.stderr for result in results)
    assert list(site.stored("runs")["state"]) == ["completed"] * 3


def test_the_temporary_server_starts_behind_a_proxy(site, quick, tmp_path):
    proxy = dict.fromkeys(("http_proxy", "HTTP_PROXY"), f"http://127.0.0.1:{free_port()}")
    env = environment(tmp_path, **proxy, no_proxy="", NO_PROXY="")
    result = finished(*quick(), "--prefect", env=env)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "prefect.db").exists()


def test_the_temporary_server_ends_with_a_killed_run(drifting, tmp_path):
    config, source = endless(drifting, "killed")
    words = (*COMMAND, "run", config, "--prefect")
    with background(*words, env=environment(tmp_path / "home"), log=tmp_path / "log") as command:
        eventually(lambda: holder(command, source), command)
        (server,) = psutil.Process(command.pid).children()
        command.kill()
        assert_all_end([server])


def test_the_server_of_a_profile_is_used(prefect_server, quick, tmp_path):
    (tmp_path / "profiles.toml").write_text(
        f'active = "mine"\n[profiles.mine]\nPREFECT_API_URL = "{prefect_server.url}"\n'
    )
    assert finished(*quick(), env=environment(tmp_path)).returncode == 0
    (run,) = prefect_server.runs("quick", "COMPLETED")
    assert run["name"] == "quick as of 2024-01-01 · new"
    assert not (tmp_path / "prefect.db").exists()


def test_a_server_out_of_reach_gets_one_message_and_people_are_told(
    site, quick, receiver, tmp_path
):
    site.set(alerts=[{"webhook": receiver.url()}])
    url = f"http://user:hunter2@127.0.0.1:{free_port()}/api"
    for _ in range(2):
        result = finished(*quick(), env=environment(tmp_path, PREFECT_API_URL=url))
        assert result.returncode == 1
        assert result.stderr.splitlines()[-1].startswith("Error: quick: The Prefect server at 127.")
        assert "Traceback" not in result.stderr
        assert "hunter2" not in result.stderr
    (body,) = receiver.got()
    assert body["title"] == "quick: The monitor cannot run"


def test_serve_says_how_to_start_a_server(site, tmp_path):
    result = finished(*COMMAND, "serve", site.config, env=environment(tmp_path))
    assert result.returncode == 2
    assert "prefect server start" in result.stderr


def test_importing_the_flows_turns_usage_reports_off(tmp_path):
    env = environment(tmp_path)
    # The import is stopped where it would reach Prefect, so nothing can be reported.
    code = (
        "import os, sys\n"
        "sys.modules['prefect'] = None\n"
        "names = ['DO_NOT_TRACK', 'PREFECT_SERVER_ANALYTICS_ENABLED']\n"
        "for name in names: del os.environ[name]\n"
        "try: import prefect_calibration.flows\n"
        "except ImportError: print(*map(os.environ.get, names))"
    )
    assert finished(sys.executable, "-c", code, env=env).stdout.split() == ["1", "false"]
