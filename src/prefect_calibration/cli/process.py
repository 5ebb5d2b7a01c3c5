"""How a command's process is set up: its environment, and where its log lines go."""

import atexit
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from prefect_calibration.server import stop_usage_reports

# Each gives way to the user's own setting.
_ENVIRONMENT = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
}


def prepare_process() -> None:
    # The libraries make millions of objects as they load. Looking among them for garbage, then
    # and at exit, would take a quarter of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    stop_usage_reports()
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def quiet_prefect() -> None:
    """Send Prefect's log lines to its server alone. Call it before Prefect is imported."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


@contextmanager
def progress(prefix: str) -> Iterator[None]:
    """Show our own log lines on standard error."""
    quiet_prefect()
    click.echo(f"{prefix}Starting.", err=True)
    from prefect_calibration.tasks.common import LOGGERS

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(prefix)s%(message)s", defaults={"prefix": prefix}))
    for name in LOGGERS:
        logging.getLogger(name).addHandler(handler)
    try:
        yield
    finally:
        for name in LOGGERS:
            logging.getLogger(name).removeHandler(handler)
