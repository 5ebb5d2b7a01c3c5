"""`run`: the monitoring flow."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from prefect_calibration.cli.results import print_status
from prefect_calibration.cli.terminal import DATE, complain, configs_argument
from prefect_calibration.errors import CalibrationError

if TYPE_CHECKING:
    from prefect_calibration.config import Monitor
    from prefect_calibration.storage.store import Status

DRIFT = 3


@click.command()
@configs_argument
@click.option("--as-of", type=DATE, metavar="DATE", help="Run as if it were the start of this day.")
@click.option("--since", type=DATE, metavar="DATE", help="Read again the windows from this day on.")
@click.option("--no-alerts", is_flag=True, help="Send nothing of what this run finds, ever.")
@click.option("--fail-on-drift", is_flag=True, help="Exit with 3 while calibration is off.")
def run(
    configs: Sequence[Path],
    as_of: datetime | None,
    since: datetime | None,
    no_alerts: bool,
    fail_on_drift: bool,
) -> None:
    """Judge the windows that are due, and send alerts."""
    codes = run_monitors(
        configs, as_of.date() if as_of else None, since.date() if since else None, not no_alerts
    )
    sys.exit(min(codes - {0} - (set() if fail_on_drift else {DRIFT}), default=0))


def run_monitors(
    configs: Sequence[Path], as_of: date | None, since: date | None, alerts: bool
) -> set[int]:
    """Run each monitor, whatever happens to the others. Returns their exit codes."""
    from prefect_calibration.config import Monitor

    codes = set()
    for config in configs:
        about = ""
        try:
            monitor = Monitor.from_file(config)
            about = f"{monitor.name}: "
            with progress(about):
                status = _run_monitor(monitor, as_of, since, alerts)
        except CalibrationError as error:
            codes.add(complain(error, about))
        except Exception:
            logging.getLogger(__name__).exception(f"{about}failed unexpectedly.")
            codes.add(1)
        else:
            print_status(monitor, status)
            click.echo()
            codes.add(DRIFT if status.has_drift else 0)
    return codes


def _run_monitor(
    monitor: "Monitor", as_of: date | None, since: date | None, alerts: bool
) -> "Status":
    from prefect_calibration.flows import monitor_calibration
    from prefect_calibration.flows.announce import UnfinishedError, announce_without_prefect
    from prefect_calibration.server import ServerError, connected
    from prefect_calibration.storage.store import Store

    try:
        with connected():
            return monitor_calibration(monitor, as_of, since, alerts)
    except UnfinishedError:
        print_status(monitor, Store(monitor).status())
        raise
    except ServerError as error:
        if alerts and monitor.alerts:
            announce_without_prefect(monitor, str(error))
        raise


@contextmanager
def progress(prefix: str) -> Iterator[None]:
    """Show our own log lines on standard error. Prefect's go to its server alone."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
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
