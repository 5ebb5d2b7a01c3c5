"""A temporary Prefect server that asks for a password, and ends with the process that started it.

Prefect's own gives Secret blocks to any local process, and outlives a parent that is killed.
"""

import atexit
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock, Thread

from prefect_calibration.errors import ServerError

_WAIT_FOR_TURN_SECONDS = 3600

_GRACE_SECONDS = 3
_ONE_SERVER = Lock()
_running: dict[str, tuple[str, "subprocess.Popen[str]"]] = {}
"""The password and the process, by URL."""


def started(home: Path) -> tuple[str, str]:
    """The URL and the password of this process's server. The first call starts it."""
    with _ONE_SERVER:
        for url, (password, process) in _running.items():
            if process.poll() is None:
                return url, password
        try:
            with _in_turn(home):
                return _start()
        except (OSError, sqlite3.Error) as error:
            raise ServerError(
                f"Prefect's temporary server did not start in {home}: {str(error).rstrip('.')}. "
                "Set PREFECT_HOME to a folder that can be written, or PREFECT_API_URL to a server."
            ) from None


def owns(url: str | None) -> bool:
    return url in _running


def _start() -> tuple[str, str]:
    from prefect.settings import get_current_settings

    password = f"calibration:{secrets.token_urlsafe(32)}"
    settings = get_current_settings().to_environment_variables(exclude_unset=True)
    own = {"PREFECT_SERVER_API_AUTH_STRING": password, "PREFECT_SERVER_UI_ENABLED": "false"}
    with TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, **settings, **own},
            # Ctrl-C must not reach it before the flows have recorded their end.
            start_new_session=True,
        )
        atexit.register(process.communicate)
        assert process.stdout
        if not (address := process.stdout.readline().strip()):
            log.seek(0)
            raise OSError(["it ended at once", *log.read().strip().splitlines()][-1])
    others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = "*" if others == "*" else ",".join(filter(None, [others, address]))
    url = f"http://{address}/api"
    _running[url] = password, process
    return url, password


@contextmanager
def _in_turn(home: Path) -> Iterator[None]:
    """Temporary servers that start together collide while they set up their shared database."""
    home.mkdir(parents=True, exist_ok=True)
    # SQLite's lock works on every system, and ends with the process that holds it.
    with closing(sqlite3.connect(home / "calibration.lock", _WAIT_FOR_TURN_SECONDS)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        yield


def _serve() -> None:
    """Print the address once it answers, and serve until standard input closes."""
    stops: list[Callable[[], None]] = []
    Thread(target=_end_with_parent, args=[stops], daemon=True).start()
    parent, sys.stdout = sys.stdout, sys.stderr

    import uvicorn
    from prefect.server.api.server import create_app

    class Announcing(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                stops.append(lambda: setattr(self, "should_exit", True))
                port = self.servers[0].sockets[0].getsockname()[1]
                print(f"127.0.0.1:{port}", file=parent, flush=True)

    app = create_app(ephemeral=True, final=True)
    Announcing(uvicorn.Config(app, "127.0.0.1", 0, log_level="error", lifespan="on")).run()
    os._exit(0)


def _end_with_parent(stops: list[Callable[[], None]]) -> None:
    """The pipe closes however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    for stop in stops:
        stop()
        time.sleep(_GRACE_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    _serve()
