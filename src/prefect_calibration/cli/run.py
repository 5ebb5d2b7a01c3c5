"""Defines the commands that run monitors: `run`, `serve`, `deploy` and `demo`."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import click

from prefect_calibration.cli.terminal import (
    DATE,
    configs_argument,
    exit_on_signals,
    hosting_context,
    prefect_option,
    print_error,
    shell_quote,
)
from prefect_calibration.errors import CalibrationError, InputError, ServerError

if TYPE_CHECKING:
    from prefect_calibration.cli.jobs import RunOptions, RunResult

DRIFT_EXIT_CODE = 3
"""The exit code for drift that nobody has acknowledged."""
MAX_JOBS = 64
MAX_MONITORS_DESCRIBED = 5
"""The number of monitors above which each gets one line, so that the summary fits on a screen."""
verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Print each step, and then the whole status."
)


@click.command()
@configs_argument
@click.option("--as-of", type=DATE, help="Run as if it were the start of this day.")
@click.option(
    "--since",
    type=DATE,
    help="Read every window from this day on again, and accept any corrections.",
)
@click.option(
    "--no-alerts", is_flag=True, help="Send no alerts. The findings of this run are never sent."
)
@click.option("--fail-on-drift", is_flag=True, help="Exit with 3 on unacknowledged drift.")
@prefect_option
@verbose_option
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
    as_of: date | None,
    since: date | None,
    no_alerts: bool,
    fail_on_drift: bool,
    prefect: bool,
    verbose: bool,
    processes: int,
) -> None:
    """Read and judge new data, and send any alerts."""
    from prefect_calibration.cli.jobs import RunOptions

    codes = run_monitors(
        configs, RunOptions(as_of, since, not no_alerts, prefect, verbose), processes
    )
    sys.exit(min(codes - {0} - (set() if fail_on_drift else {DRIFT_EXIT_CODE}), default=0))


def run_monitors(configs: Sequence[Path], options: "RunOptions", processes: int = 1) -> set[int]:
    """Run each monitor even if others fail, print the results, and return the exit codes."""
    from prefect_calibration.cli.jobs import run_all
    from prefect_calibration.config import Monitor

    codes, monitors, invalid_configs = set(), [], []
    for config in configs:
        try:
            monitors.append(Monitor.from_file(config))
        except CalibrationError as error:
            codes.add(print_error(error))
            invalid_configs.append((config, str(error)))
        except Exception:
            traceback.print_exc()
            codes.add(print_error(CalibrationError(f"{config}: failed unexpectedly.")))
    with exit_on_signals(), closing(run_all(monitors, options, processes)) as results:
        if options.alerts:
            for config, failure in invalid_configs:
                _alert_about_invalid_config(config, failure, options.prefect)
        return codes | {_print_result(result, options.verbose, len(configs)) for result in results}


def _alert_about_invalid_config(config: Path, failure: str, prefect: bool) -> None:
    """Send an alert that a monitor's YAML file is invalid.

    Nothing is sent if the alert destinations cannot be read from the file.
    """
    from prefect_calibration.config.routes import recover_monitor
    from prefect_calibration.engine.deliver import report_broken_file
    from prefect_calibration.engine.job import Host

    if not (recipient := recover_monitor(config)):
        return
    # The alert goes through Prefect only if the monitor's ordinary runs do. Runs with and without
    # Prefect keep separate records of who was told of a failure. The next successful run needs to
    # find this alert's record, so that it can tell the same people that the monitor works again.
    try:
        with hosting_context(recipient.monitor, prefect) as flows:
            if not flows:
                report_broken_file(recipient, Host(), failure)
                return
            with suppress(InputError):
                flows.monitor_calibration(config)
    except ServerError:
        report_broken_file(recipient, Host(), failure)


def _print_result(result: "RunResult", verbose: bool, monitor_count: int) -> int:
    """Print a run's status and any error, and return the exit code for that run."""
    from prefect_calibration.cli.status import print_headline, print_status, print_summary

    if result.status and verbose:
        print_status(result.monitor, result.status)
        click.echo()
    elif result.status and monitor_count == 1:
        print_summary(result.monitor, result.status)
    elif result.status:
        print_headline(
            result.monitor, result.status, with_reason=monitor_count <= MAX_MONITORS_DESCRIBED
        )
    if result.error:
        return print_error(result.error, f"{result.monitor.name}: ")
    return DRIFT_EXIT_CODE if result.status and result.status.has_unacknowledged_drift else 0


@click.command()
@configs_argument
def serve(configs: Sequence[Path]) -> None:
    """Run each monitor on its schedule, until stopped.

    This command needs a Prefect server, so set PREFECT_API_URL. If you have no server, schedule the
    `run` command with cron instead.
    """
    from prefect_calibration.flows.serve import serve_monitors

    serve_monitors(configs)


@click.command()
@configs_argument
@click.option("--work-pool", required=True, metavar="NAME", help="The work pool to run them on.")
@click.option("--image", metavar="IMAGE", help="The image, if the work pool runs containers.")
def deploy(configs: Sequence[Path], work_pool: str, image: str | None) -> None:
    """Deploy each monitor to a Prefect work pool.

    No file is copied to the workers. Keep the monitor in a block, or in a file that the workers see
    at the same path.
    """
    from prefect_calibration.flows.serve import deploy_monitors

    for name in deploy_monitors(configs, work_pool, image):
        click.echo(f"Deployed {name}.")


@click.command()
@click.argument("folder", default="calibration-demo", metavar="[DIR]", type=Path)
@verbose_option
def demo(folder: Path, verbose: bool) -> None:
    """Build and run four example monitors on real data.

    The files are written to DIR, which is calibration-demo by default. Existing monitor files and
    data in DIR are not overwritten.
    """
    from prefect_calibration.cli.jobs import RunOptions
    from prefect_calibration.cli.site import write_site
    from prefect_calibration.cli.status import print_recalibration
    from prefect_calibration.demo import build_demo
    from prefect_calibration.results.store import Store

    configs = build_demo(folder)
    if failures := run_monitors(configs, RunOptions(prefect=True, verbose=verbose)) - {
        0,
        DRIFT_EXIT_CODE,
    }:
        sys.exit(min(failures))
    if verbose:
        print_recalibration(configs[0], Store(configs[0]).recalibrations())
    first = shell_quote(configs[0])
    if code := write_site(configs, folder / "site"):
        sys.exit(code)
    click.echo(f"""
Open the overview, with a report on each model: {folder / "site" / "index.html"}
Look closer:       prefect-calibration status {first}
Use your own data: prefect-calibration init SOURCE   (a database's URL, or a file)""")
