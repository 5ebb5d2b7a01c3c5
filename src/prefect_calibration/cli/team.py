"""Many monitors' statuses: as a table, or as JSON."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from prefect_calibration.cli.terminal import exit_code, print_json, print_table
from prefect_calibration.core.assessment import Assessment
from prefect_calibration.engine.reporting.team import Member, team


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
    print_table(headings, map(_line, members), one_line=True)


def _line(member: Member) -> list[str]:
    assessment = member.assessment
    cause = " ".join(_cause(assessment).split())
    if assessment.ready:
        cause += f" Recalibration {assessment.ready} awaits a decision."
    return [
        member.name,
        assessment.state,
        str(assessment.since or "-"),
        str(assessment.window.end - timedelta(days=1)) if assessment.window else "-",
        f"{member.last_run:%Y-%m-%d %H:%M}" if member.last_run else "-",
        assessment.acknowledged_by or "-",
        cause,
    ]


def _as_dict(member: Member) -> dict[str, Any]:
    assessment = member.assessment
    return {
        "monitor": member.store.monitor.name if member.store else member.name,
        "config": str(member.config),
        "state": assessment.state,
        "since": assessment.since and assessment.since.isoformat(),
        "cause": _cause(assessment),
        "acknowledged_by": assessment.acknowledged_by,
        "assessment": assessment.to_dict(),
        **(member.status.to_dict() if member.status else {"status": None}),
    }


def _cause(assessment: Assessment) -> str:
    return assessment.error or assessment.reasons[0]
