"""`suite`: a first Great Expectations suite, from the reference."""

import json
import os
from pathlib import Path

import click

from prefect_calibration.cli.terminal import config_argument, write_new
from prefect_calibration.errors import InputError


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
    """Draft a Great Expectations suite from the reference."""
    from prefect_calibration.config import Monitor
    from prefect_calibration.engine.draft_suite import draft_suite
    from prefect_calibration.text.figures import counted, days

    monitor = Monitor.from_file(config)
    file = file or config.with_name(f"{monitor.name}.suite.json")
    if file.exists():
        raise InputError(f"{file}: it exists, and may hold your edits. Name another file with -o.")
    drafted = draft_suite(monitor)
    write_new(file, json.dumps(drafted.suite, indent=2, ensure_ascii=False) + "\n")
    for reason in drafted.left_out:
        click.echo(f"Left out, since the reference fails it: {reason.partition(': ')[2]}", err=True)
    count = counted(len(drafted.suite["expectations"]), "expectation")
    path = json.dumps(os.path.relpath(file, config.parent))
    click.echo(f"Wrote {file}: {count} from {days(drafted.span)}.")
    click.echo(f"Edit it, then add this to {config}:\n  quality: {{suite: {path}}}")
