"""What keeps `serve` from starting is said once, with nothing of Prefect's before it."""

import pytest

from tests.alerts.receivers import free_port
from tests.live.server import COMMAND, environment, finished

pytestmark = pytest.mark.slow


def test_a_broken_file_is_one_line_and_a_failed_run(prefect_server, site, receiver):
    site.set(name="unservable", alerts=[{"webhook": receiver.url()}], windw="day")
    result = prefect_server.command("serve", site.config)
    line, *more = (result.stdout + result.stderr).splitlines()
    assert not more, (line, more)
    assert result.returncode == 2 and line.startswith("Error: ") and "windw" in line
    assert prefect_server.runs("unservable", "FAILED") and receiver.events() == [["failed"]]


def test_a_server_that_is_down_is_one_line(site, tmp_path):
    env = environment(tmp_path, PREFECT_API_URL=f"http://127.0.0.1:{free_port()}/api")
    result = finished(*COMMAND, "serve", site.config, env=env)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1 and line.startswith("Error: The Prefect server at")
