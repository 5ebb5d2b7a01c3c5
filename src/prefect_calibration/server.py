"""Reaching Prefect's server: the user's where one is configured, or else a temporary one."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from prefect_calibration.errors import CalibrationError

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.server.api.server import SubprocessASGIServer

ANSWER_SECONDS = 20
_WAIT_FOR_TURN_SECONDS = 3600
_CHECK_URL = (
    "Check PREFECT_API_URL in the environment or Prefect profile: "
    "for a server of your own, it ends in /api."
)
_NO_USAGE_REPORTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
_temporary_servers: set["SubprocessASGIServer"] = set()


class ServerError(CalibrationError):
    """Prefect's server cannot be used."""


def stop_usage_reports() -> None:
    """Keep Prefect from reporting its use, unless the user has set these variables."""
    for name, value in _NO_USAGE_REPORTS.items():
        os.environ.setdefault(name, value)


def configured_url() -> str | None:
    """The API's address, from the environment, a `prefect.toml` or the active profile."""
    stop_usage_reports()
    from prefect.settings import get_current_settings

    return get_current_settings().api.url or None


@contextmanager
def api() -> Iterator["SyncPrefectClient"]:
    """A client whose failures are one clear message."""
    with _explained():
        from prefect import get_client
        from prefect.exceptions import ObjectNotFound

        try:
            with get_client(sync_client=True) as client:
                yield client
        except (ObjectNotFound, ValueError):
            # At a wrong address, every block and deployment seems to be missing.
            if configured_url():
                _ask_something()
            raise


@contextmanager
def connected() -> Iterator[None]:
    """Make sure that flows can run inside, and explain it if the server is lost on the way."""
    with _explained():
        connect()
        yield


def connect() -> None:
    """Raise `ServerError` unless the configured server answers or a temporary one starts."""
    with _explained():
        if configured_url():
            _ask_something()
        else:
            _start_temporary_server()


def shared_url() -> str:
    """For child processes, which would otherwise each start a temporary server."""
    connect()
    return configured_url() or next(iter(_temporary_servers)).api_url


def _ask_something() -> None:
    from prefect import get_client
    from prefect.settings import temporary_settings

    # The health check would answer without the right key.
    with (
        temporary_settings({"client.max_retries": 1}),
        get_client({"timeout": ANSWER_SECONDS}, sync_client=True) as client,
    ):
        try:
            client.read_flows(limit=1)
        except ValueError:
            raise _server_error("answered, but not as Prefect's API does", _CHECK_URL) from None


def _start_temporary_server() -> None:
    from prefect import get_client
    from prefect.server.api.server import SubprocessASGIServer
    from prefect.settings import get_current_settings

    home = get_current_settings().home
    try:
        with _in_turn(home):
            # There is only one, which the client starts.
            _temporary_servers.add(SubprocessASGIServer())
            get_client(sync_client=True)
    except (OSError, sqlite3.Error, RuntimeError, ValueError) as error:
        raise ServerError(
            f"Prefect's temporary server did not start in {home}: {str(error).rstrip('.')}. "
            "Set PREFECT_HOME to a folder that can be written, or PREFECT_API_URL to a server."
        ) from None


def has_temporary_server() -> bool:
    return bool(_temporary_servers)


def stop_temporary_server() -> None:
    """Prefect does this only when Python exits normally."""
    for server in _temporary_servers:
        server.stop()


@contextmanager
def _in_turn(home: Path) -> Iterator[None]:
    """Temporary servers that start together collide while they set up their shared database."""
    home.mkdir(parents=True, exist_ok=True)
    # SQLite's lock works on every system, and ends with the process that holds it.
    with closing(sqlite3.connect(home / "calibration.lock", _WAIT_FOR_TURN_SECONDS)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        yield


@contextmanager
def _explained() -> Iterator[None]:
    stop_usage_reports()
    import httpx

    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, RuntimeError) as error:
        # Prefect wraps a failed first contact in a RuntimeError.
        cause = error.__cause__ if isinstance(error, RuntimeError) else error
        if not isinstance(cause, httpx.HTTPError | httpx.InvalidURL):
            raise
        if not isinstance(cause, httpx.HTTPStatusError):
            raise _server_error("cannot be reached", f"Is it running? {_CHECK_URL}") from None
        status = cause.response.status_code
        cure = _CHECK_URL
        if status in (401, 403):
            cure = "Check PREFECT_API_KEY or PREFECT_API_AUTH_STRING."
        elif cause.response.is_server_error:
            cure = "Look at the server's log."
        raise _server_error(f"answered with HTTP {status}", cure) from None


def _server_error(fault: str, cure: str) -> ServerError:
    if url := configured_url():
        return ServerError(f"The Prefect server at {url.rpartition('@')[2]} {fault}. {cure}")
    return ServerError(f"Prefect's temporary server {fault}. Run again.")
