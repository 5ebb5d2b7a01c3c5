"""Defines the `prefect-calibration` command, and registers its subcommands."""

import logging
import sys

import click

from prefect_calibration.cli import measure, recalibration, results, run, setup
from prefect_calibration.cli.terminal import prepare_process, print_error
from prefect_calibration.errors import CalibrationError


class _Commands(click.Group):
    """A command group that turns a `CalibrationError` into a message and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands in the order in which users need them, rather than alphabetically."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except CalibrationError as error:
            sys.exit(print_error(error))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="prefect-calibration")
@click.option(
    "--show-errors",
    is_flag=True,
    help="Print the database's own text of an error, which may quote a row.",
)
@click.pass_context
def main(context: click.Context, show_errors: bool) -> None:
    """Monitor a risk model's calibration, alert when it drifts, and recalibrate it.

    In the commands below, CONFIG is a monitor's YAML file, or calibration-monitor/NAME for a
    Prefect block. CONFIG... can also be a folder of such files. Write a DATE as 2025-01-31.

    \b
    Exit codes: 0 success, 1 failure, 2 invalid settings or input,
    3 drift found by `run --fail-on-drift`.
    """
    prepare_process()
    if show_errors:
        from prefect_calibration.dialects.connector import WITHHELD_LOG

        WITHHELD_LOG.addHandler(handler := logging.StreamHandler())
        context.call_on_close(lambda: WITHHELD_LOG.removeHandler(handler))


for command in (
    run.demo,
    measure.measure,
    setup.init,
    setup.validate,
    setup.suite,
    run.run,
    run.serve,
    run.deploy,
    results.status,
    results.history,
    results.incidents,
    results.acknowledge,
    results.audit,
    results.compare,
    results.report,
    recalibration.recalibration,
    setup.alerts,
):
    main.add_command(command)
