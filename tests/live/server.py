"""A real Prefect server on loopback, and real processes that use it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import httpx

from tests.alerts.receivers import free_port

PATIENCE = 600
"""Seconds. Only a failing test waits this long, so a loaded machine may take its time."""

COMMAND = (sys.executable, "-m", "prefect_calibration")
PREFECT = (sys.executable, "-m", "prefect")

_QUICK = {
    "PREFECT_RUNNER_POLL_FREQUENCY": "2",
    "PREFECT_WORKER_QUERY_SECONDS": "2",
    "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT2S",
}


def environment(home, **variables):
    """That of a user whose Prefect home is `home`, and who has set only these of its settings."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")},
        "DO_NOT_TRACK": "1",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_HOME": str(home),
        "PYTHONUNBUFFERED": "1",
        **variables,
    }


def eventually(probe, process=None):
    """The first true value of `probe`. Gives up at once if `process` has ended."""
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert process is None or process.poll() is None, process.log.read_text()
        assert time.monotonic() < deadline, process and process.log.read_text()
        time.sleep(0.5)
    return found


def finished(*words, env, cwd=None):
    words = [str(word) for word in words]
    return subprocess.run(words, env=env, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)


@contextmanager
def background(*words, env, log, cwd=None):
    """A process that is stopped afterwards. Its output goes to the file `process.log`."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in words], env=env, cwd=cwd, stdout=output, stderr=output
        )
    process.log = log
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


class Server:
    """`env` is the environment of a process that uses it. `home` holds its database."""

    def __init__(self, folder):
        self.home, self.port = folder / "server", free_port()
        self.ui = f"http://127.0.0.1:{self.port}"
        self.url = f"{self.ui}/api"
        self.env = environment(folder / "client", PREFECT_API_URL=self.url, **_QUICK)

    @contextmanager
    def running(self):
        self.home.mkdir()
        words = (*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", self.port)
        env = self.env | {
            "PREFECT_HOME": str(self.home),
            "PREFECT_UI_STATIC_DIRECTORY": str(self.home / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_DATABASE_TIMEOUT": "120",
        }
        with background(*words, env=env, log=self.home / "server.log") as process:
            eventually(self._is_up, process)
            yield self

    def command(self, *words, **variables):
        """`prefect-calibration`, run to its end."""
        return finished(*COMMAND, *words, env=self.env | variables)

    def python(self, code, cwd=None):
        """Run a script, which must succeed. Returns what it printed."""
        result = finished(sys.executable, "-c", textwrap.dedent(code), env=self.env, cwd=cwd)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, path):
        return self._request("GET", path).json()

    def post(self, path, /, **body):
        return self._request("POST", path, body).json()

    def delete(self, path):
        self._request("DELETE", path)

    def runs(self, monitor, *states):
        """The monitoring runs of the monitor with this name, in any of these states."""
        found = self.post(
            "flow_runs/filter",
            flows={"name": {"any_": ["monitor-calibration"]}},
            flow_runs={"name": {"like_": f"{monitor} as of"}},
        )
        return [run for run in found if not states or run["state_type"] in states]

    def deployment_runs(self, flow, name, *states):
        """The runs of a deployment that are in any of these states, oldest first."""
        return self.post(
            "flow_runs/filter",
            flows={"name": {"any_": [flow]}},
            deployments={"name": {"any_": [name]}},
            flow_runs={"state": {"type": {"any_": states}}},
            sort="EXPECTED_START_TIME_ASC",
        )

    def start(self, deployment, **parameters):
        """Start a run of a deployment, and return its id."""
        found = self.get(f"deployments/name/{deployment}")["id"]
        return self.post(f"deployments/{found}/create_flow_run", parameters=parameters)["id"]

    def at_rest(self, run_id, process=None):
        """A flow run, once it has ended or its form is ready."""

        def probe():
            run = self.get(f"flow_runs/{run_id}")
            if run["state_type"] != "PAUSED":
                return run["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and run
            key = run["state"]["state_details"]["run_input_keyset"]["description"]
            saved = self.post(f"flow_runs/{run_id}/input/filter", prefix=key)
            return saved and run | {"form": json.loads(saved[0]["value"])}

        return eventually(probe, process)

    def answer(self, run_id, **fields):
        assert self.post(f"flow_runs/{run_id}/resume", run_input=fields)["status"] == "ACCEPT"

    @contextmanager
    def worker(self, pool, folder):
        """A process worker, whose pool is created if necessary."""
        words = (*PREFECT, "worker", "start", "--pool", pool, "--type", "process")
        with background(*words, env=self.env, log=folder / "worker.log", cwd=folder) as process:
            eventually(lambda: "started!" in process.log.read_text(), process)
            yield process

    def events(self, monitor):
        """The names of the monitor's events, without their prefix."""
        about = {"resource": {"id": [f"prefect-calibration.monitor.{monitor}"]}}
        found = self.post("events/filter", filter=about)["events"]
        return sorted(event["event"].removeprefix("prefect-calibration.") for event in found)

    def _request(self, method, path, body=None):
        def answered():
            reply = httpx.request(method, f"{self.url}/{path}", json=body, timeout=PATIENCE)
            # The server's way of saying that its database is busy.
            return reply.status_code != 503 and reply

        return eventually(answered).raise_for_status()

    def _is_up(self):
        try:
            return self.get("health")
        except httpx.HTTPError:
            return False
