"""Defines the commands that set up a monitor: `init`, `validate`, `suite` and `alerts test`."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from uuid import uuid4

import click

from prefect_calibration.cli.terminal import (
    config_argument,
    configs_argument,
    print_error,
    shell_quote,
    write_new_file,
)
from prefect_calibration.core.windows import utc_now
from prefect_calibration.errors import CalibrationError, InputError


@click.command()
@click.argument("source", required=False)
@click.option(
    "-o",
    "--output",
    "file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="By default, monitor.yml.",
)
@click.option(
    "--reference",
    type=click.Path(exists=True),
    metavar="FILE",
    help="The model's validation set, as a CSV or Parquet file, to use as the reference.",
)
def init(source: str | None, file: Path | None, reference: str | None) -> None:
    """Draft a monitor's YAML file.

    SOURCE is a database URL, or a Parquet or CSV file or folder. The draft's settings are guessed
    from the data in it. Without SOURCE, the draft is a template for you to fill in.

    If SOURCE ends in .yml or .yaml and -o is not given, it is taken as the name of the file to
    write.
    """
    if source and not file and source.lower().endswith((".yml", ".yaml")):
        file, source = Path(source), None
    file = file or Path("monitor.yml")
    if reference and not source:
        raise click.UsageError("--reference needs SOURCE, which holds the live predictions.")
    if source:
        from prefect_calibration.engine.drafts import draft_monitor_file

        starter = draft_monitor_file(source, file, Path(reference) if reference else None)
    else:
        starter = (
            files("prefect_calibration.engine").joinpath("starter.yml").read_text(encoding="utf-8")
        )
    write_new_file(file, starter.replace("FILE", file.name, 2))
    command = f"prefect-calibration validate {shell_quote(file)}"
    next_step = "Check its guesses and set outcomes.delay" if source else "Edit it"
    click.echo(f"Wrote {file}. {next_step}, then run: {command}")


@click.command()
@configs_argument
def validate(configs: Sequence[Path]) -> None:
    """Check each monitor's settings, connections and columns.

    This command stores nothing.
    """
    _check_each(configs, _validate)


def _check_each(configs: Sequence[Path], check: Callable[[Path], int]) -> None:
    """Check every monitor even if some fail, and exit with the code of the failures, if any."""
    failures: dict[str, int] = {}
    for config in configs:
        if len(configs) > 1:
            click.secho(f"{config}:", bold=True)
        try:
            code = check(config)
        except CalibrationError as error:
            is_named = len(configs) == 1 or str(error).startswith(str(config))
            code = print_error(error, "" if is_named else f"{config}: ")
        failures |= {str(config): code} if code else {}
        if len(configs) > 1:
            click.echo()
    if len(configs) > 1:
        failed = f" Failed: {', '.join(failures)}." if failures else ""
        click.echo(f"{len(configs) - len(failures)} of {len(configs)} monitors passed.{failed}")
    sys.exit(min(failures.values(), default=0))


def _validate(config: Path) -> int:
    from prefect_calibration.config import Monitor
    from prefect_calibration.engine.validate import validate_monitor

    monitor = Monitor.from_file(config)
    if "schedule" in monitor.model_fields_set:
        from prefect_calibration.server.client import prefect_schedule

        prefect_schedule(monitor.schedule, monitor.timezone)
    if monitor.reads.dask:
        from prefect_calibration.flows.dask import dask_runner

        with dask_runner(monitor.reads.dask):
            click.echo("Dask: the scheduler answers.")
    for line in validate_monitor(monitor):
        click.echo(line)
    click.echo(f"The monitor is valid. Next: prefect-calibration run {shell_quote(config)}")
    return 0


@click.group()
def alerts() -> None:
    """Work with a monitor's alert destinations."""


@alerts.command("test")
@configs_argument
def send_test_alerts(configs: Sequence[Path]) -> None:
    """Send a test message to each alert destination.

    If a destination is a Prefect deployment, the command checks that it exists but does not run it.
    """
    _check_each(configs, _send_test_alerts)


def _send_test_alerts(config: Path) -> int:
    from prefect_calibration.alerts.destinations import open_channel
    from prefect_calibration.alerts.message import compose_test_message
    from prefect_calibration.config import Monitor
    from prefect_calibration.config.routes import routes
    from prefect_calibration.core.findings import Alert

    monitor = Monitor.from_file(config)
    if not monitor.alerts:
        raise InputError(
            f"{config}: alerts: there is no destination. Add one, such as `- url: ${{SLACK}}`."
        )
    alert = Alert(str(uuid4()), utc_now(), [])
    code = 0
    for route in routes(monitor):
        outcome = "found, and not started." if route.destination_type == "deployment" else "sent."
        if error := open_channel(route).send(compose_test_message(monitor, alert)):
            outcome, code = f"failed: {error}", 1
        click.echo(f"{route.setting}: {outcome}")
    return code


@click.command()
@config_argument
@click.option(
    "-o",
    "--output",
    "file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="By default, NAME.suite.json beside CONFIG.",
)
def suite(config: Path, file: Path | None) -> None:
    """Draft a Great Expectations suite.

    The expectations are derived from the rows in the monitor's reference period.
    """
    from prefect_calibration.config import Monitor
    from prefect_calibration.config.locations import is_block
    from prefect_calibration.engine.drafts import draft_suite
    from prefect_calibration.text.formatting import format_span, pluralise

    monitor = Monitor.from_file(config)
    file = file or (Path() if is_block(config) else config.parent) / f"{monitor.name}.suite.json"
    if file.exists():
        raise InputError(f"{file}: it exists, and may hold your edits. Name another file with -o.")
    draft = draft_suite(monitor)
    write_new_file(file, json.dumps(draft.suite, indent=2, ensure_ascii=False) + "\n")
    for reason in draft.left_out:
        click.echo(f"Left out, since the reference fails it: {reason.partition(': ')[2]}", err=True)
    count = pluralise(len(draft.suite["expectations"]), "expectation")
    path = json.dumps(os.path.relpath(file, monitor.folder))
    click.echo(f"Wrote {file}: {count} from {format_span(draft.span)}.")
    click.echo(f"Edit it, then add this to {config}:\n  quality: {{suite: {path}}}")
