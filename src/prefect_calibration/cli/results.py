"""Defines the commands that use stored results, such as `status`, `history` and `report`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prefect_calibration.cli.terminal import (
    DATE,
    config_argument,
    configs_argument,
    console,
    json_option,
    open_store,
    period_between,
    print_captioned_table,
    print_json,
    print_json_list,
    print_table,
)
from prefect_calibration.errors import ServerError
from prefect_calibration.server.client import checked_server, configured_url

if TYPE_CHECKING:
    from prefect_calibration.core.verdicts import Incident, ModelComparison
    from prefect_calibration.families.base import Family


@click.command()
@configs_argument
@json_option
@click.option("--prometheus", is_flag=True, help="Print Prometheus's text format.")
def status(configs: Sequence[Path], as_json: bool, prometheus: bool) -> None:
    """Show the latest verdict and the open incidents.

    If you give several monitors, each is summarised on one line, with the worst first.
    """
    if as_json and prometheus:
        raise click.UsageError("Choose one of --json and --prometheus.")
    if prometheus:
        from prefect_calibration.cli.overview import print_gauges

        print_gauges(configs)
        return
    if len(configs) > 1:
        from prefect_calibration.cli.overview import print_overview

        sys.exit(print_overview(configs, as_json))
    from prefect_calibration.cli.status import print_status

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
    from prefect_calibration.cli.status import NO_RESULTS_MESSAGE, print_csv, print_results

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
        click.echo(NO_RESULTS_MESSAGE, err=True)


@click.command()
@configs_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE|DIR",
    help="A file for one monitor's report, or a folder for a site.  [default: the monitor's "
    "`report`, or CONFIG with .html; for several, calibration-site]",
)
@click.option("--from", "start", type=DATE, help="Review from this day on.")
@click.option("--before", type=DATE, help="Review up to the day before this.")
def report(
    configs: Sequence[Path], output: Path | None, start: date | None, before: date | None
) -> None:
    """Write an HTML report, and print its path.

    The report is built from the stored results. If you give several monitors, the output is a
    folder with a report for each and an index page.
    """
    from prefect_calibration.config.locations import is_block
    from prefect_calibration.engine.report import save_report
    from prefect_calibration.report.file import DEFAULT_SITE_FOLDER

    period, suffix = period_between(start, before), ""
    if period:
        # A report on a chosen period gets its own name, so that the usual report is kept.
        bounds = {"from": start, "before": before}
        suffix = "".join(f"-{key}-{day}" for key, day in bounds.items() if day)
    if len(configs) > 1 or (output and _is_folder(output)):
        from prefect_calibration.cli.site import write_site

        folder = output or Path(DEFAULT_SITE_FOLDER + suffix)
        if folder.is_file() or (not folder.is_dir() and folder.suffix.lower() in (".html", ".htm")):
            raise click.UsageError(f"-o: a site needs a folder, and {folder} is a file's name.")
        code = write_site(configs, folder, period)
        click.echo(folder / "index.html")
        sys.exit(code)
    store = open_store(configs[0])
    beside_config = Path(configs[0].name) if is_block(configs[0]) else configs[0]
    default_path = store.monitor.report_path or beside_config.with_suffix(".html")
    path = output or default_path.with_stem(default_path.stem + suffix)
    save_report(store, path, period)
    click.echo(path)


def _is_folder(path: Path) -> bool:
    """Return whether a path is a folder, or does not exist yet and has no file extension."""
    return path.is_dir() or not (path.suffix or path.exists())


@click.command()
@config_argument
@json_option
def incidents(config: Path, as_json: bool) -> None:
    """List the open, closed and withdrawn incidents."""
    all_incidents = open_store(config).incidents()
    if as_json:
        print_json([incident.to_dict() for incident in all_incidents])
    elif all_incidents:
        headings = ["Id", "Began", "Found in", "Found on", "Closed", "Kind", "Segment", "Finding"]
        print_table(headings, map(_incident_row, all_incidents))
        click.echo(
            "“Began”, “Found in” and “Closed” give the first day of a window. “Found on” is "
            "the day of the run that found the incident."
        )
    else:
        click.echo("No incidents.")


def _incident_row(incident: "Incident") -> list[str]:
    """Return the cells of one incident's row in the table that `incidents` prints."""
    from prefect_calibration.text.calibration import with_cause
    from prefect_calibration.text.status import describe_acknowledgement

    finding = " ".join(with_cause(incident.reasons, incident.evidence))
    acknowledgement = (
        describe_acknowledgement(incident.acknowledged) if incident.acknowledged else None
    )
    sentences = dict.fromkeys([finding, incident.ending, incident.withdrawn, acknowledgement])
    return [
        incident.id,
        str(incident.since),
        str(incident.opened),
        str(incident.found_at.date() if incident.found_at else "-"),
        "withdrawn" if incident.withdrawn else str(incident.closed or "open"),
        incident.kind,
        incident.segment,
        " ".join(filter(None, sentences)),
    ]


@click.command()
@config_argument
@click.argument("incident_ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "all_open", is_flag=True, help="Acknowledge every open incident.")
@click.option(
    "--note",
    required=True,
    metavar="TEXT",
    help="Why the incident stays open, or what is being done about it.",
)
@click.option(
    "--by",
    metavar="NAME",
    help="The name of the person who is dealing with it. By default, your user name.",
)
@click.option(
    "--until", type=DATE, help="Send the alert again if the incident is still open after this day."
)
def acknowledge(
    config: Path,
    incident_ids: Sequence[str],
    all_open: bool,
    note: str,
    by: str | None,
    until: date | None,
) -> None:
    """Record that someone is dealing with open incidents.

    An incident stays open, but no longer makes `run --fail-on-drift` fail. To find its ID, use the
    `incidents` command.
    """
    from prefect_calibration.engine.job import Job
    from prefect_calibration.engine.pipeline import acknowledge_and_report
    from prefect_calibration.text.status import describe_acknowledgement

    if all_open == bool(incident_ids):
        raise click.UsageError("Give either the ids of incidents, or --all.")
    with Job(open_store(config).monitor) as job:
        acknowledged = acknowledge_and_report(job, incident_ids or None, note, by, until)
        if configured_url():
            from prefect_calibration.flows.events import emit_decisions

            # If the server is down, the monitor's next run emits the events.
            with suppress(ServerError), checked_server():
                emit_decisions(job)
    out = console()
    for incident in acknowledged:
        out.print(f"Incident {incident.id}, {incident.kind} in {incident.segment}, stays open.")
    if acknowledged[0].acknowledged:
        out.print(describe_acknowledgement(acknowledged[0].acknowledged))


@click.command()
@config_argument
@json_option
def audit(config: Path, as_json: bool) -> None:
    """Show all findings, alerts and decisions in time order."""
    from textwrap import fill

    from prefect_calibration.core.serialization import to_plain

    entries = open_store(config).audit()
    if as_json:
        print_json([to_plain(entry) for entry in entries])
        return
    out = console()
    for entry in entries:
        labels = [*entry.incidents, *([f"by {entry.by}"] if entry.by else [])]
        out.print(
            "  ".join([f"{entry.at:%Y-%m-%d %H:%M:%S} UTC", entry.event, *labels]), style="bold"
        )
        out.print(
            fill(
                entry.text,
                min(out.width, 100),
                initial_indent="    ",
                subsequent_indent="    ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        )


@click.command()
@config_argument
@click.option("--from", "start", type=DATE, help="Only from this day on.")
@click.option("--before", type=DATE, help="Only up to the day before this.")
@json_option
def compare(config: Path, start: date | None, before: date | None, as_json: bool) -> None:
    """Compare model versions and challengers.

    The output says whether a new model version fixed an incident of the previous version, and
    whether each challenger is better than the model in use.
    """
    from prefect_calibration.engine.report import require_whole_windows
    from prefect_calibration.results.comparison import compare as compare_stored

    store = open_store(config)
    if period := period_between(start, before):
        require_whole_windows(store.monitor, period)
    with store.open() as stored:
        comparison = compare_stored(stored, period)
    if as_json:
        print_json(_comparison_json(comparison))
    elif comparison.versions:
        _print_comparison(store.monitor.family, comparison)
    else:
        where = "in this period" if period else "with these settings yet. Run the monitor first"
        click.echo(f"No window has been judged {where}.", err=True)


def _comparison_json(comparison: "ModelComparison") -> dict[str, Any]:
    """Return a model comparison as the JSON-compatible data that `compare --json` prints."""
    from prefect_calibration.core.serialization import to_plain
    from prefect_calibration.core.windows import span_json

    return {
        "versions": {
            name: {**span_json(each.span), **to_plain(each, {"span"})}
            for name, each in comparison.versions.items()
            if name
        },
        "answers": [to_plain(each) for each in comparison.answers],
        "champion": None
        if (champion := comparison.versions.get(None)) is None
        else {**span_json(champion.span), **to_plain(champion, {"span"})},
        "challengers": {
            name: {
                **(span_json(each.span) if each.span else {"from": None, "before": None}),
                **to_plain(each.comparison, {"champion"}),
            }
            for name, each in comparison.challengers.items()
        },
    }


def _print_comparison(family: "Family", comparison: "ModelComparison") -> None:
    """Print a comparison of model versions and challengers.

    The output is one table of all the models, a table that compares each challenger with the
    champion, and the conclusions.
    """
    from prefect_calibration.results.tables import difference_table, models_table
    from prefect_calibration.text.formatting import format_span
    from prefect_calibration.text.models import (
        comparison_conclusions,
        describe_discrimination_changes,
    )

    out = console()
    print_captioned_table(models_table(family, comparison))
    for sentence in describe_discrimination_changes(family, comparison):
        out.print(sentence)
    for name, result in comparison.challengers.items():
        if result.span:
            out.print(f"\n{name}, {format_span(result.span)}")
            print_captioned_table(difference_table(name, result.comparison))
    out.print()
    for sentence in comparison_conclusions(comparison):
        out.print(sentence, style="bold")
