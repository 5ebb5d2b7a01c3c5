"""`status`, `history` and `report`: reading the store."""

import sys
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import click

from prefect_calibration.cli.terminal import (
    DATE,
    config_argument,
    configs_argument,
    json_option,
    open_store,
    period_between,
    print_json,
    print_json_list,
)

SITE = "calibration-site"


@click.command()
@configs_argument
@json_option
@click.option("--prometheus", is_flag=True, help="Print Prometheus's text format.")
def status(configs: Sequence[Path], as_json: bool, prometheus: bool) -> None:
    """Show the latest verdict and the open incidents.

    Several monitors get a line each, the worst first.
    """
    if as_json and prometheus:
        raise click.UsageError("Choose one of --json and --prometheus.")
    if prometheus:
        from prefect_calibration.cli.prometheus import print_gauges

        print_gauges(configs)
        return
    if len(configs) > 1:
        from prefect_calibration.cli.team import print_team

        sys.exit(print_team(configs, as_json))
    from prefect_calibration.cli.verdicts import print_status

    store = open_store(configs[0])
    if as_json:
        print_json({"monitor": store.monitor.name, **store.status().to_dict()})
    else:
        print_status(store.monitor, store.status())


@click.command()
@config_argument
@click.option("--segment", metavar="NAME", help="Only this segment: `all`, or `column=value`.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, safe to open in a spreadsheet.")
@click.option("--tables", is_flag=True, help="With --json, add the curves and tables.")
def history(config: Path, segment: str | None, as_json: bool, as_csv: bool, tables: bool) -> None:
    """Show every window's metrics and verdict."""
    from prefect_calibration.cli.verdicts import NOTHING_YET, print_csv, print_results

    if as_json and as_csv:
        raise click.UsageError("Choose one of --json and --csv.")
    store = open_store(config)
    if as_json:
        print_json_list(result.to_dict(tables=tables) for result in store.stream(segment))
    elif as_csv:
        print_csv(store.stream(segment), store.monitor)
    elif results := store.history(segment):
        print_results(results, with_window=True)
    else:
        click.echo(NOTHING_YET, err=True)


@click.command()
@configs_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE|DIR",
    help="A file for one monitor's report, or a folder for a site.  [default: the monitor's "
    f"`report`, or CONFIG with .html; for several, {SITE}]",
)
@click.option("--from", "start", type=DATE, help="Review from this day on.")
@click.option("--before", type=DATE, help="Review up to the day before this.")
def report(
    configs: Sequence[Path], output: Path | None, start: date | None, before: date | None
) -> None:
    """Write an HTML report from the store, and print its path.

    Several monitors get a folder with a page each and an index.
    """
    from prefect_calibration.engine.reporting.report import save_report

    period, suffix = period_between(start, before), ""
    if period:
        # A review does not take the place of the current report.
        edges = {"from": start, "before": before}
        suffix = "".join(f"-{key}-{day}" for key, day in edges.items() if day)
    if len(configs) > 1 or (output and _is_folder(output)):
        from prefect_calibration.cli.site import write_site

        folder = output or Path(SITE + suffix)
        if folder.is_file() or (not folder.is_dir() and folder.suffix.lower() in (".html", ".htm")):
            raise click.UsageError(f"-o: a site needs a folder, and {folder} is a file's name.")
        code = write_site(configs, folder, period)
        click.echo(folder / "index.html")
        sys.exit(code)
    store = open_store(configs[0])
    named = store.monitor.report and store.monitor.folder / store.monitor.report
    usual = named or configs[0].with_suffix(".html")
    path = output or usual.with_stem(usual.stem + suffix)
    save_report(store, path, period)
    click.echo(path)


def _is_folder(path: Path) -> bool:
    return path.is_dir() or not (path.suffix or path.exists())
