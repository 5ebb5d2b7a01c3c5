"""`status`, `history`, `incidents` and `report`: reading the store."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from prefect_calibration.cli.terminal import config_argument, json_option, print_json, print_table

if TYPE_CHECKING:
    from prefect_calibration.storage.store import Store


def _open(config: Path) -> "Store":
    from prefect_calibration.storage.store import Store

    return Store(config)


@click.command()
@config_argument
@json_option
def status(config: Path, as_json: bool) -> None:
    """Show the latest verdict and the open incidents."""
    from prefect_calibration.cli.verdicts import print_status

    store = _open(config)
    if as_json:
        print_json({"monitor": store.monitor.name, **store.status().to_dict()})
    else:
        print_status(store.monitor, store.status())


@click.command()
@config_argument
@click.option("--segment", help="Only this segment: `all`, or `column=value`.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, safe to open in a spreadsheet.")
@click.option("--tables", is_flag=True, help="With --json, add the curves and tables.")
def history(config: Path, segment: str | None, as_json: bool, as_csv: bool, tables: bool) -> None:
    """Show every window's metrics and verdict."""
    from prefect_calibration.cli.verdicts import NOTHING_YET, print_csv, print_results

    if as_json and as_csv:
        raise click.UsageError("Choose one of --json and --csv.")
    store = _open(config)
    results = store.history(segment)
    if as_json:
        print_json([result.to_dict(tables=tables) for result in results])
    elif as_csv:
        print_csv(results, store.monitor.family.metrics_at(store.monitor.thresholds))
    elif results:
        print_results(results, with_window=True)
    else:
        click.echo(NOTHING_YET, err=True)


@click.command()
@config_argument
@json_option
def incidents(config: Path, as_json: bool) -> None:
    """Show the incidents, open, closed and withdrawn."""
    from prefect_calibration.core.plain import to_plain

    found = _open(config).incidents()
    if as_json:
        print_json([to_plain(incident) for incident in found])
    elif found:
        print_table(
            ["Id", "Opened", "Closed", "Kind", "Segment", "Finding"],
            (
                [
                    incident.id,
                    str(incident.opened),
                    "withdrawn" if incident.withdrawn else str(incident.closed or "open"),
                    incident.kind,
                    incident.segment,
                    f"{incident.summary} {incident.ending or ''}",
                ]
                for incident in found
            ),
        )
    else:
        click.echo("No incidents.")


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
    from prefect_calibration.engine.report import save_report
    from prefect_calibration.storage.store import Store

    store = Store(config)
    named = store.monitor.report and store.monitor.folder / store.monitor.report
    path = output or named or config.with_suffix(".html")
    save_report(store, path)
    click.echo(path)
