"""A monitor's recalibrations as a terminal shows them."""

import shlex
from datetime import date, timedelta
from pathlib import Path

import click

from prefect_calibration.cli.terminal import console, print_table
from prefect_calibration.core.decisions import TrialResult
from prefect_calibration.maps.register import Register, Version
from prefect_calibration.text.figures import number
from prefect_calibration.text.labels import compared, method_label
from prefect_calibration.text.recalibration import lost_benefit


def print_versions(register: Register) -> None:
    if not register.versions:
        if not register.note:
            click.echo("No map has been proposed.")
        return
    headings = [">version", "state", "method", "fitted on", "live", "approved by"]
    print_table(headings, map(_version_row, register.versions))
    for version in register.versions:
        if version.state in ("rejected", "retired"):
            console().print(f"Version {version.number} is {version.state}. {version.reason}")
    click.echo()


def print_recalibration(config: Path, register: Register) -> None:
    """Where recalibration stands: the candidate, its evidence and the next command."""
    version = register.candidate or register.active
    if version:
        console().print(
            f"Recalibration {version.number}, {method_label(version.method, version.map.scale)}: "
            f"{version.state}. "
            f"{version.reason}"
        )
        if version.evidence:
            _print_evidence(version.evidence)
    if register.note:
        console().print(register.note)
    if version:
        commands = {"shadow": "run", "ready": "recalibration approve"}
        _print_next(commands.get(version.state, "recalibration export"), config)


def print_switch(config: Path, register: Register) -> None:
    """The approval or rollback that has just been recorded, and what to serve now."""
    console().print(register.decisions[-1].reason)
    if register.active:
        _print_next("recalibration export", config)
    else:
        click.echo("Serve the model's own scores again.")


def _version_row(version: Version) -> list[str]:
    fitted = _days(version.fitted_on.start, version.fitted_on.end)
    live = ", ".join(_days(start, end) for start, end in version.live)
    by = ""
    if approval := version.approval:
        by = "(automatic)" if approval.is_automatic else str(approval.actor)
    return [str(version.number), version.state, version.method, fitted, live, by]


def _print_evidence(evidence: TrialResult) -> None:
    before, after = evidence.before.metrics, evidence.after.metrics
    rows = [
        [label, number(before[name].value), number(after[name].value)]
        for name, label in compared(evidence).items()
    ]
    click.echo()
    print_table([_days(evidence.span.start, evidence.span.end), ">before", ">after"], rows)
    if evidence.thresholds:
        click.echo()
        headings = [">threshold", ">cross up", ">cross down", ">net benefit before", ">after"]
        print_table(headings, map(_threshold_row, evidence.thresholds))
    if warning := lost_benefit(evidence):
        click.echo(warning)
    click.echo()


def _threshold_row(row: dict[str, float]) -> list[str]:
    return [
        f"{row['threshold'] * 100:g}%",
        f"{row['up']:.1%}",
        f"{row['down']:.1%}",
        f"{row['net_benefit_before']:.4f}",
        f"{row['net_benefit_after']:.4f}",
    ]


def _days(start: date, end: date | None) -> str:
    """A span by its first and last day."""
    return f"{start} to {end - timedelta(days=1) if end else 'now'}"


def _print_next(command: str, config: Path) -> None:
    click.echo(f"Next: prefect-calibration {command} {shlex.quote(str(config))}")
