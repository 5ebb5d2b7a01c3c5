"""The `report` command."""

from pathlib import Path

import click

from prefect_calibration.cli.terminal import config_argument


@click.command()
@config_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Where to write it.  [default: the monitor's `report`, or CONFIG with .html]",
)
def report(config: Path, output: Path | None) -> None:
    """Write the HTML report from the store, and print its path."""
    from prefect_calibration.storage.store import Store
    from prefect_calibration.tasks.gather import save_report

    store = Store(config)
    named = store.monitor.report and store.monitor.folder / store.monitor.report
    path = output or named or config.with_suffix(".html")
    save_report(store, path)
    click.echo(path)
