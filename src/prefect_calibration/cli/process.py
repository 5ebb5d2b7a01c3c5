"""How a command's process is set up: its environment, where its log lines go, and how it stops."""

import atexit
import gc
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from threading import Timer
from typing import TYPE_CHECKING, Any

import click

from prefect_calibration.server.client import configured_url, connected, stop_usage_reports

if TYPE_CHECKING:
    from prefect_calibration.config import Monitor

LOGGERS = ("prefect_calibration", "prefect.flow_runs.calibration", "prefect.task_runs.calibration")
GRACE_SECONDS = 5
"""After Ctrl-C, for Prefect to record the crash. Python would then wait for every query to end."""


def prepare_process() -> None:
    # The libraries make millions of objects as they load. Looking among them for garbage, then
    # and at exit, would take a quarter of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    stop_usage_reports()
    if isinstance(sys.stdout, TextIOWrapper):
        # A name that the locale cannot spell must not end a run that has done its work.
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def hosted(monitor: "Monitor", prefect: bool) -> Iterator[Any]:
    """Show a run's progress. Gives the module of the flows if Prefect is to run it, or None."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    prefix = f"{monitor.name}: "
    click.echo(f"{prefix}Starting.", err=True)
    if prefect or monitor.needs_prefect or configured_url():
        # Before any handler is added, since Prefect sets its loggers up as it is imported.
        from prefect_calibration import flows

        with _shown(prefix), connected():
            yield flows
    else:
        with _shown(prefix):
            yield None


@contextmanager
def _shown(prefix: str) -> Iterator[None]:
    """Our own log lines, on standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(prefix)s%(message)s", defaults={"prefix": prefix}))
    logging.getLogger(LOGGERS[0]).setLevel(logging.INFO)
    for name in LOGGERS:
        logging.getLogger(name).addHandler(handler)
    try:
        yield
    finally:
        for name in LOGGERS:
            logging.getLogger(name).removeHandler(handler)


@contextmanager
def stopped_by_signals() -> Iterator[None]:
    """End soon after Ctrl-C or SIGTERM. The next run finishes what this one left."""
    before = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop(number: int, frame: object) -> None:
    for child in multiprocessing.active_children():
        child.terminate()
    deadline = Timer(GRACE_SECONDS, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    sys.exit(128 + number)
