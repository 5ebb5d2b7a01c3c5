"""`incidents`, `acknowledge` and `audit`: what was found, and what people did about it."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import click

from prefect_calibration.cli.terminal import (
    DATE,
    config_argument,
    console,
    json_option,
    open_store,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from prefect_calibration.core.verdicts import Incident


@click.command()
@config_argument
@json_option
def incidents(config: Path, as_json: bool) -> None:
    """Show the incidents, open, closed and withdrawn."""
    found = open_store(config).incidents()
    if as_json:
        print_json([incident.to_dict() for incident in found])
    elif found:
        headings = ["Id", "Began", "Found in", "Found on", "Closed", "Kind", "Segment", "Finding"]
        print_table(headings, map(_row, found))
        click.echo("Began, Found in and Closed are the starts of windows. Found on is a run's day.")
    else:
        click.echo("No incidents.")


def _row(incident: "Incident") -> list[str]:
    from prefect_calibration.text.causes import with_cause
    from prefect_calibration.text.incidents import ownership

    finding = " ".join(with_cause(incident.reasons, incident.evidence))
    owned = ownership(incident.acknowledged) if incident.acknowledged else None
    said = dict.fromkeys([finding, incident.ending, incident.withdrawn, owned])
    return [
        incident.id,
        str(incident.since),
        str(incident.opened),
        str(incident.found_at.date() if incident.found_at else "-"),
        "withdrawn" if incident.withdrawn else str(incident.closed or "open"),
        incident.kind,
        incident.segment,
        " ".join(filter(None, said)),
    ]


@click.command()
@config_argument
@click.argument("incident_id", metavar="ID")
@click.option("--note", required=True, metavar="TEXT", help="Why, or what is being done.")
@click.option("--by", metavar="NAME", help="Who owns it. By default, your user name.")
@click.option("--until", type=DATE, help="Raise it again after this day.")
def acknowledge(
    config: Path, incident_id: str, note: str, by: str | None, until: date | None
) -> None:
    """Record that someone owns an open incident.

    It then no longer fails `run --fail-on-drift`. `incidents` lists the IDs.
    """
    from prefect_calibration.engine.job import Job
    from prefect_calibration.engine.order import acknowledge_and_report
    from prefect_calibration.text.incidents import ownership

    with Job(open_store(config).monitor) as job:
        incident = acknowledge_and_report(job, incident_id, note, by, until)
    out = console()
    out.print(f"Incident {incident.id}, {incident.kind} in {incident.segment}, stays open.")
    if incident.acknowledged:
        out.print(ownership(incident.acknowledged))


@click.command()
@config_argument
@json_option
def audit(config: Path, as_json: bool) -> None:
    """Show everything that was found, sent and decided, in order."""
    from textwrap import fill

    from prefect_calibration.core.plain import to_plain

    entries = open_store(config).audit()
    if as_json:
        print_json([to_plain(entry) for entry in entries])
        return
    out = console()
    for entry in entries:
        about = [*entry.incidents, *([f"by {entry.by}"] if entry.by else [])]
        out.print(
            "  ".join([f"{entry.at:%Y-%m-%d %H:%M:%S} UTC", entry.event, *about]), style="bold"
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
