"""`recalibration`: list, propose, approve, roll back and export maps."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click

from prefect_calibration.cli.terminal import (
    DATE,
    config_argument,
    console,
    json_option,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from prefect_calibration.config import Monitor
    from prefect_calibration.recalibration.versions import Evidence, Register

_METRICS = {
    "mean_prediction": "mean prediction",
    "mean_outcome": "mean outcome",
    "citl": "calibration-in-the-large",
    "bias": "bias",
    "slope": "slope",
    "ici": "ICI",
    "brier": "Brier score",
    "log_loss": "log loss",
    "rmse": "RMSE",
}

version_option = click.option("--version", type=int, metavar="N", help="Another version.")
from_option = click.option(
    "--from", "day", type=DATE, metavar="DATE", help="The first day it holds. By default, today."
)
by_option = click.option("--by", metavar="NAME", help="Who decides. By default, your user name.")


@click.group()
def recalibration() -> None:
    """Correct the model's scores with a map that is proven on later data."""


@recalibration.command("list")
@config_argument
@json_option
def list_versions(config: Path, as_json: bool) -> None:
    """Show every version, and the evidence for the candidate."""
    from prefect_calibration.storage.store import Store

    register = Store(config).recalibrations()
    if as_json:
        print_json([version.to_dict() for version in register.versions])
        return
    if register.versions:
        _print_versions(register)
        click.echo()
    elif not register.note:
        click.echo("No map has been proposed.")
    print_recalibration(config, register)


@recalibration.command()
@config_argument
@click.option("--since", type=DATE, metavar="DATE", help="Fit on the windows from this day on.")
@click.option("--force", is_flag=True, help="Replace the candidate, and never decline.")
@click.option("--no-alerts", is_flag=True, help="Never send what this finds.")
def propose(config: Path, since: datetime | None, force: bool, no_alerts: bool) -> None:
    """Fit a map on the stored windows, or say what it is waiting for."""
    monitor, _ = _standing(config)
    with _flows_for(monitor):
        from prefect_calibration.flows.recalibrate import recalibrate_model

        start = since.date() if since else None
        register = recalibrate_model(monitor, alerts=not no_alerts, since=start, force=force)
    print_recalibration(config, register)


@recalibration.command()
@config_argument
@version_option
@from_option
@by_option
def approve(config: Path, version: int | None, day: datetime | None, by: str | None) -> None:
    """Put the ready map live."""
    from prefect_calibration.recalibration import approval

    monitor, copy = _standing(config)
    start, actor = approval.decision(monitor, day.date() if day else None, by)
    approval.approve(copy, monitor, version, start, actor)
    with _flows_for(monitor):
        from prefect_calibration.flows.recalibrate import approve_recalibration

        register = approve_recalibration(monitor, version, start, actor)
    _print_switch(config, register)


@recalibration.command()
@config_argument
@from_option
@by_option
def rollback(config: Path, day: datetime | None, by: str | None) -> None:
    """Retire the live map, and restore the one before it."""
    from prefect_calibration.recalibration import approval

    monitor, copy = _standing(config)
    start, actor = approval.decision(monitor, day.date() if day else None, by)
    approval.roll_back(copy, monitor, start, actor)
    with _flows_for(monitor):
        from prefect_calibration.flows.recalibrate import roll_back_recalibration

        register = roll_back_recalibration(monitor, start, actor)
    _print_switch(config, register)


@recalibration.command()
@config_argument
@click.option("--format", "form", type=click.Choice(["json", "sql"]), default="json")
@version_option
def export(config: Path, form: str, version: int | None) -> None:
    """Print the live map, as JSON or as an SQL expression over the prediction column."""
    from prefect_calibration.recalibration.approval import exportable
    from prefect_calibration.storage.store import Store

    store = Store(config)
    chosen = exportable(store.recalibrations(), store.monitor, version)
    if form == "sql":
        from prefect_calibration.sources.export import as_sql
        from prefect_calibration.sources.source import Source

        click.echo(as_sql(chosen.map, Source(store.monitor)))
    else:
        click.echo(chosen.map.to_json())
    if store.monitor.recalibration.logged == "corrected":
        click.echo(
            "Apply this to the model's own scores, before they are logged. It includes the "
            "earlier maps, so it takes their place.",
            err=True,
        )


def print_recalibration(config: Path, register: "Register") -> None:
    """Where recalibration stands: the candidate, its evidence and the next command."""
    from prefect_calibration.recalibration.wording import METHODS

    version = register.candidate or register.active
    if version:
        console().print(
            f"Recalibration {version.number}, {METHODS[version.method]}: {version.state}. "
            f"{version.reason}"
        )
        if version.evidence:
            _print_evidence(version.evidence)
    if register.note:
        console().print(register.note)
    if version:
        commands = {"shadow": "run", "ready": "recalibration approve"}
        _print_next(commands.get(version.state, "recalibration export"), config)


def _standing(config: Path) -> tuple["Monitor", "Register"]:
    """The monitor and a copy of its register, on which to refuse before Prefect's slow start."""
    from prefect_calibration.recalibration.approval import check_settings
    from prefect_calibration.storage.store import Store

    store = Store(config)
    store.require_a_run()
    register = store.recalibrations()
    check_settings(register, store.monitor)
    return store.monitor, register


@contextmanager
def _flows_for(monitor: "Monitor") -> Iterator[None]:
    from prefect_calibration.cli.run import progress
    from prefect_calibration.server import connected

    with progress(f"{monitor.name}: "), connected():
        yield


def _print_versions(register: "Register") -> None:
    from prefect_calibration.recalibration.versions import AUTOMATIC

    rows = []
    for version in register.versions:
        fitted = _days(version.fitted_on.start, version.fitted_on.end)
        live = ", ".join(_days(*spell) for spell in version.live)
        actor = (version.approval and version.approval.actor) or ""
        by = "(automatic)" if actor == AUTOMATIC else actor
        rows.append((str(version.number), version.state, version.method, fitted, live, by))
    print_table([">version", "state", "method", "fitted on", "live", "approved by"], rows)
    for version in register.versions:
        if version.state in ("rejected", "retired"):
            console().print(f"Version {version.number} is {version.state}. {version.reason}")


def _days(start: date, end: date | None) -> str:
    """A span by its first and last day, as in the report."""
    return f"{start} to {end - timedelta(days=1) if end else 'now'}"


def _print_evidence(evidence: "Evidence") -> None:
    from prefect_calibration.recalibration.wording import lost_benefit
    from prefect_calibration.report.labels import number

    click.echo()
    rows = []
    for name, title in _METRICS.items():
        if name in evidence.before.metrics:
            values = (panel.metrics[name].value for panel in (evidence.before, evidence.after))
            rows.append([title, *map(number, values)])
    print_table([_days(evidence.span.start, evidence.span.end), ">before", ">after"], rows)
    if evidence.thresholds:
        click.echo()
        print_table(
            [">threshold", ">cross up", ">cross down", ">net benefit before", ">after"],
            (
                [
                    f"{row['threshold'] * 100:g}%",
                    *(f"{row[key]:.1%}" for key in ("up", "down")),
                    *(f"{row[f'net_benefit_{key}']:.4f}" for key in ("before", "after")),
                ]
                for row in evidence.thresholds
            ),
        )
    if warning := lost_benefit(evidence):
        click.echo(warning)
    click.echo()


def _print_switch(config: Path, register: "Register") -> None:
    console().print(register.changes[-1].reason)
    if register.active:
        _print_next("recalibration export", config)
    else:
        click.echo("Serve the model's own scores again.")


def _print_next(command: str, config: Path) -> None:
    click.echo(f"Next: prefect-calibration {command} {shlex.quote(str(config))}")
