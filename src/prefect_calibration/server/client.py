"""Reaches Prefect's server, which is the user's if one is configured, or else a temporary one."""

import os
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from prefect_calibration.errors import InputError, ServerError
from prefect_calibration.server import temporary

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.schedules import Schedule

ANSWER_SECONDS = 20
_SETTINGS = ("PREFECT_API_URL", "PREFECT_PROFILE", "PREFECT_PROFILES_PATH")
_CHECK_URL = (
    "Check PREFECT_API_URL in the environment or Prefect profile: "
    "for a server of your own, it ends in /api."
)
_NO_USAGE_REPORTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}


def stop_usage_reports() -> None:
    """Keep Prefect from reporting its use, unless the user has set these variables."""
    for name, value in _NO_USAGE_REPORTS.items():
        os.environ.setdefault(name, value)


def configured_url() -> str | None:
    """The user's server, from the environment, a `prefect.toml` or the active profile."""
    stop_usage_reports()
    # Prefect takes a second to import, which is spared where it has nothing to read.
    is_set = any(name.upper() in _SETTINGS for name in os.environ) or "prefect" in sys.modules
    if not (is_set or _has_settings_file()):
        return None
    from prefect.settings import get_current_settings

    url = get_current_settings().api.url
    return None if temporary.owns(url) else url or None


def _has_settings_file() -> bool:
    """Most projects have a `.env` or a `pyproject.toml`, and few of those speak of Prefect."""
    env, project = Path(".env"), Path("pyproject.toml")
    try:
        tools = (
            tomllib.loads(project.read_text("utf-8")).get("tool", ()) if project.exists() else ()
        )
        is_named = "prefect" in tools or (env.is_file() and b"PREFECT_" in env.read_bytes().upper())
    except (OSError, ValueError):
        return True
    return is_named or any(map(os.path.exists, (Path("prefect.toml"), home() / "profiles.toml")))


def home() -> Path:
    return Path(os.path.expanduser(os.environ.get("PREFECT_HOME") or "~/.prefect"))  # noqa: PTH111


@contextmanager
def api() -> Iterator["SyncPrefectClient"]:
    with _explained(), some_server():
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
    with _explained(), some_server():
        if configured_url():
            _ask_something()
        yield


@contextmanager
def some_server() -> Iterator[None]:
    """Start the temporary server, unless there is another."""
    from prefect.context import FlowRunContext, TaskRunContext
    from prefect.settings import get_current_settings, temporary_settings

    settings = get_current_settings()
    # A flow of the user's own has its server already.
    if settings.api.url or FlowRunContext.get() or TaskRunContext.get():
        yield
        return
    url, password = temporary.started(settings.home)
    with temporary_settings({"api.url": url, "api.auth_string": password}):
        yield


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


def prefect_schedule(cron: str, timezone: str) -> "Schedule":
    """Return a monitor's schedule as Prefect takes it."""
    from prefect.schedules import Cron

    try:
        return Cron(cron, timezone=timezone)
    except ValueError:
        raise InputError(
            f"schedule: Prefect cannot run {cron!r}. Give a cron schedule such as '0 6 * * *'."
        ) from None
