"""`status`, `history` and `incidents`: reading the store."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from prefect_calibration.cli.terminal import config_argument, json_option, print_json, print_table
from prefect_calibration.cli.verdicts import NOTHING_YET, print_results, print_status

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
    if as_json and as_csv:
        raise click.UsageError("Choose one of --json and --csv.")
    store = _open(config)
    results = store.history(segment)
    if as_json:
        print_json([result.to_dict(tables=tables) for result in results])
    elif as_csv:
        from prefect_calibration.cli.spreadsheet import print_csv
        from prefect_calibration.stats.kinds import KINDS

        print_csv(results, KINDS[store.monitor.kind].metrics)
    elif results:
        print_results(results, with_window=True)
    else:
        click.echo(NOTHING_YET, err=True)


@click.command()
@config_argument
@json_option
def incidents(config: Path, as_json: bool) -> None:
    """Show the incidents, open and closed."""
    from prefect_calibration.drift.findings import incident_as_json

    found = _open(config).incidents()
    if as_json:
        print_json([incident_as_json(incident) for incident in found])
    elif found:
        print_table(
            ["Opened", "Closed", "Kind", "Segment", "Finding"],
            (
                [
                    str(incident.opened),
                    str(incident.closed or "open"),
                    incident.kind,
                    incident.segment,
                    f"{incident.summary} {incident.ending or ''}",
                ]
                for incident in found
            ),
        )
    else:
        click.echo("No incidents.")
