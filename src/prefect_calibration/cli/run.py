"""`run`: the monitoring flow."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from prefect_calibration.cli.process import quiet_prefect
from prefect_calibration.cli.terminal import DATE, complain, configs_argument
from prefect_calibration.cli.verdicts import print_status
from prefect_calibration.errors import CalibrationError

if TYPE_CHECKING:
    from prefect_calibration.cli.job import Ending, Job

DRIFT = 3
MAX_JOBS = 64


@click.command()
@configs_argument
@click.option("--as-of", type=DATE, metavar="DATE", help="Run as if it were the start of this day.")
@click.option("--since", type=DATE, metavar="DATE", help="Read again the windows from this day on.")
@click.option("--no-alerts", is_flag=True, help="Send nothing of what this run finds, ever.")
@click.option("--fail-on-drift", is_flag=True, help="Exit with 3 while calibration is off.")
@click.option(
    "--jobs",
    "processes",
    type=click.IntRange(1, MAX_JOBS),
    default=1,
    metavar="N",
    help="Run N monitors at once, each in a process of its own.",
)
def run(
    configs: Sequence[Path],
    as_of: datetime | None,
    since: datetime | None,
    no_alerts: bool,
    fail_on_drift: bool,
    processes: int,
) -> None:
    """Judge the windows that are due, and send alerts."""
    days = as_of.date() if as_of else None, since.date() if since else None
    codes = run_monitors(configs, *days, not no_alerts, processes)
    sys.exit(min(codes - {0} - (set() if fail_on_drift else {DRIFT}), default=0))


def run_monitors(
    configs: Sequence[Path],
    as_of: date | None,
    since: date | None,
    alerts: bool,
    processes: int = 1,
) -> set[int]:
    """Run each monitor, whatever happens to the others. Returns their exit codes."""
    from prefect_calibration.cli.job import Job
    from prefect_calibration.cli.signals import stopped_by_signals
    from prefect_calibration.config import Monitor

    codes, jobs = set(), []
    for config in configs:
        try:
            jobs.append(Job(Monitor.from_file(config), as_of, since, alerts))
        except CalibrationError as error:
            codes.add(complain(error))
        except Exception:
            traceback.print_exc()
            codes.add(complain(CalibrationError(f"{config}: failed unexpectedly.")))
    with stopped_by_signals():
        return codes | {_print(ending) for ending in _endings(jobs, processes)}


def _endings(jobs: Sequence["Job"], processes: int) -> Iterator["Ending"]:
    if min(len(jobs), processes) <= 1:
        return (job.run() for job in jobs)
    quiet_prefect()
    from prefect_calibration.cli.pool import run_at_once

    return run_at_once(jobs, processes)


def _print(ending: "Ending") -> int:
    """Returns the exit code that the ending calls for."""
    if ending.status:
        print_status(ending.monitor, ending.status)
        click.echo()
    if ending.error:
        return complain(ending.error, f"{ending.monitor.name}: ")
    return DRIFT if ending.status and ending.status.has_drift else 0
