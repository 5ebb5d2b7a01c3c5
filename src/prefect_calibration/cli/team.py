"""Many monitors' statuses: as a table, or as JSON."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from prefect_calibration.cli.terminal import exit_code, print_json, print_table
from prefect_calibration.engine.reporting.team import Member, team
from prefect_calibration.report.glance import Glance


def print_team(configs: Sequence[Path], as_json: bool) -> int:
    """Returns the exit code."""
    with team(configs) as members:
        if as_json:
            print_json([_as_dict(member) for member in members])
        else:
            _print_lines(members)
    return min((exit_code(member.error) for member in members if member.error), default=0)


def _print_lines(members: Sequence[Member]) -> None:
    headings = [
        "Monitor",
        "Status",
        "Since",
        "Judged to",
        "Last run (UTC)",
        "Acknowledged by",
        "Cause",
    ]
    print_table(headings, (_line(member.glance) for member in members), one_line=True)


def _line(glance: Glance) -> list[str]:
    cause = " ".join((glance.error or glance.cause).split())
    if glance.ready:
        cause += f" Recalibration {glance.ready} awaits a decision."
    return [
        glance.name,
        glance.state,
        str(glance.since or "-"),
        str(glance.latest.end - timedelta(days=1)) if glance.latest else "-",
        f"{glance.last_run:%Y-%m-%d %H:%M}" if glance.last_run else "-",
        glance.acknowledged_by or "-",
        cause,
    ]


def _as_dict(member: Member) -> dict[str, Any]:
    glance = member.glance
    return {
        "monitor": member.store.monitor.name if member.store else glance.name,
        "config": str(member.config),
        "state": glance.state,
        "since": glance.since and glance.since.isoformat(),
        "cause": glance.error or glance.cause,
        "acknowledged_by": glance.acknowledged_by,
        **(member.status.to_dict() if member.status else {"status": None}),
    }
