"""Runs a temporary Prefect server that requires a password and exits with its parent process.

Prefect's built-in temporary server is not used, for two reasons. It lets any local process read
Secret blocks, and it keeps running if its parent is killed.
"""

import atexit
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock, Thread

from prefect_calibration.errors import ServerError

_LOCK_TIMEOUT_SECONDS = 3600

_GRACE_SECONDS = 3
_START_LOCK = Lock()
_running: dict[str, tuple[str, "subprocess.Popen[str]"]] = {}
"""The password and the process of each server that this process has started, by URL."""


def ensure_started(home: Path) -> tuple[str, str]:
    """Return the URL and password of this process's temporary server, starting it if necessary.

    Args:
        home: Prefect's home folder, which holds the server's database.
    """
    with _START_LOCK:
        for url, (password, process) in _running.items():
            if process.poll() is None:
                return url, password
        try:
            with _startup_lock(home):
                return _start()
        except (OSError, sqlite3.Error) as error:
            raise ServerError(
                f"Prefect's temporary server did not start in {home}: {str(error).rstrip('.')}. "
                "Set PREFECT_HOME to a folder that can be written, or PREFECT_API_URL to a server."
            ) from None


def owns_url(url: str | None) -> bool:
    """Return whether a URL belongs to a temporary server that this process started."""
    return url in _running


def _start() -> tuple[str, str]:
    """Start a server in a child process, wait until it listens, and return its URL and password."""
    from prefect.settings import get_current_settings

    password = f"calibration:{secrets.token_urlsafe(32)}"
    settings = get_current_settings().to_environment_variables(exclude_unset=True)
    overrides = {"PREFECT_SERVER_API_AUTH_STRING": password, "PREFECT_SERVER_UI_ENABLED": "false"}
    with TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, **settings, **overrides},
            # Ctrl-C must not stop the server before the flows have recorded their final state.
            start_new_session=True,
        )
        atexit.register(process.communicate)
        assert process.stdout
        if not (address := process.stdout.readline().strip()):
            log.seek(0)
            raise OSError(["it ended at once", *log.read().strip().splitlines()][-1])
    bypass_proxy_for(address)
    url = f"http://{address}/api"
    _running[url] = password, process
    return url, password


def bypass_proxy_for(address: str) -> None:
    """Keep this process's requests to an address away from its proxy, if it has one."""
    proxies = urllib.request.getproxies()
    bypassed_hosts = proxies.pop("no", "")
    if not proxies or bypassed_hosts == "*":
        return
    # On Windows and macOS, Python ignores the system's proxy once any such variable is set.
    for scheme, url in proxies.items():
        os.environ.setdefault(f"{scheme}_proxy", url)
    os.environ["no_proxy"] = ",".join(filter(None, [bypassed_hosts, address]))


@contextmanager
def _startup_lock(home: Path) -> Iterator[None]:
    """Hold a lock across processes, so that only one temporary server starts at a time.

    Servers that start together conflict while they set up the database that they share in `home`.
    """
    home.mkdir(parents=True, exist_ok=True)
    # SQLite's lock works on every operating system, and is released if its holder dies.
    with closing(sqlite3.connect(home / "calibration.lock", _LOCK_TIMEOUT_SECONDS)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        yield


def _serve() -> None:
    """Run the Prefect server in this process until standard input closes.

    Once the server is listening, its address is printed to standard output for the parent to read.
    """
    stop_callbacks: list[Callable[[], None]] = []
    Thread(target=_exit_with_parent, args=[stop_callbacks], daemon=True).start()
    parent_pipe, sys.stdout = sys.stdout, sys.stderr

    import uvicorn
    from prefect.server.api.server import create_app

    class Announcing(uvicorn.Server):
        """A Uvicorn server that sends its address to the parent process once it has started."""

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                stop_callbacks.append(lambda: setattr(self, "should_exit", True))
                port = self.servers[0].sockets[0].getsockname()[1]
                print(f"127.0.0.1:{port}", file=parent_pipe, flush=True)

    app = create_app(ephemeral=True, final=True)
    Announcing(uvicorn.Config(app, "127.0.0.1", 0, log_level="error", lifespan="on")).run()
    os._exit(0)


def _exit_with_parent(stop_callbacks: list[Callable[[], None]]) -> None:
    """Wait until the parent process ends, then stop the server and exit.

    Standard input is a pipe from the parent, so it closes even if the parent is killed.
    """
    os.read(sys.stdin.fileno(), 1)
    for stop in stop_callbacks:
        stop()
        time.sleep(_GRACE_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    _serve()
