"""`init` and `validate`: setting a monitor up."""

import shlex
from importlib.resources import files
from pathlib import Path

import click

from prefect_calibration.cli.terminal import config_argument
from prefect_calibration.errors import InputError


@click.command()
@click.argument("file", default="monitor.yml", type=click.Path(path_type=Path))
def init(file: Path) -> None:
    """Write a starter monitor, by default to monitor.yml."""
    starter = files(__package__).joinpath("starter.yml").read_text(encoding="utf-8")
    try:
        with file.open("x", encoding="utf-8") as new:
            new.write(starter.replace("FILE", file.name))
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. Name another file.") from None
    command = f"prefect-calibration validate {shlex.quote(str(file))}"
    click.echo(f"Wrote {file}. Edit it, then run: {command}")


@click.command()
@config_argument
def validate(config: Path) -> None:
    """Check a monitor's settings, connections and columns. Nothing is stored."""
    from prefect_calibration.config import Monitor
    from prefect_calibration.tasks.validate import validate_monitor

    for line in validate_monitor(Monitor.from_file(config)):
        click.echo(line)
    click.echo(f"The monitor is valid. Next: prefect-calibration run {shlex.quote(str(config))}")
