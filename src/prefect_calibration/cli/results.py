"""`status`, `history` and `incidents`: reading the store."""

import csv
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prefect_calibration.cli.terminal import (
    config_argument,
    console,
    json_option,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from prefect_calibration.config import Monitor
    from prefect_calibration.recalibration.register import Register
    from prefect_calibration.stats.estimate import Estimate
    from prefect_calibration.storage.store import Result, Status, Store

_NOTHING_YET = "No window has been judged with these settings yet."
_HEADLINES = {
    "binary": {"oe_ratio": "O/E", "citl": "Intercept", "slope": "Slope", "auc": "AUC"},
    "regression": {"bias": "Bias", "slope": "Slope", "rmse": "RMSE", "r2": "R²"},
}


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
        from prefect_calibration.stats.kinds import KINDS

        _print_csv(results, KINDS[store.monitor.kind].metrics)
    elif results:
        _print_results(results, with_window=True)
    else:
        click.echo(_NOTHING_YET, err=True)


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


def print_status(monitor: "Monitor", status: "Status") -> None:
    from prefect_calibration.windows import in_window

    out = console()
    if status.latest:
        verdict = status.latest[0].verdict
        when = in_window(verdict.window.start, monitor.window)
        out.print(f"{monitor.name}: {verdict.status} {when}", style="bold")
        out.print(" ".join(verdict.reasons), end="\n\n")
        _print_results(status.latest, with_window=False)
    else:
        out.print(f"{monitor.name}: {_NOTHING_YET}", style="bold")
        out.print("A window is judged once it has ended and outcomes.delay has passed.")
    out.print()
    for incident in status.open_incidents:
        headline = incident.summary.partition(". ")[0].removesuffix(".")
        out.print(
            f"Open since {incident.opened}, {incident.kind} in {incident.segment}: {headline}."
        )
    for sentence in _recalibration(status.recalibrations):
        out.print(sentence)
    for alert in status.waiting:
        out.print(alert.sentence)
    if status.reference:
        out.print(f"Reference: from {status.reference.start}, before {status.reference.end}.")
    if run := status.last_run:
        ending = {"running": "not finished", "failed": f"failed: {run.message}"}
        state = ending.get(run.state, "completed.")
        out.print(f"Last run: {run.started_at:%Y-%m-%d %H:%M} UTC, {state}", *run.notes, sep="\n")


def _recalibration(register: "Register") -> Iterator[str]:
    from prefect_calibration.recalibration.wording import title

    for version in filter(None, (register.active, register.candidate)):
        yield f"{title(version)}: {version.state}. {version.reason}"
        if version.state == "ready":
            yield "`recalibration list` has the evidence; `recalibration approve` puts it live."
    if register.note:
        yield f"Recalibration: {register.note}"


def _print_results(results: Sequence["Result"], *, with_window: bool) -> None:
    headlines = _HEADLINES[results[0].panel.kind]
    counts = [">Rows", ">Events"] if results[0].panel.events is not None else [">Rows"]
    headings = ["Window", "Segment", "Status", *counts, *(f">{h}" for h in headlines.values())]
    rows = [
        [
            str(result.verdict.window.start),
            result.segment,
            result.verdict.status,
            *(f"{n:,}" for n in (result.panel.rows, result.panel.events) if n is not None),
            *(_figures(result, name) for name in headlines),
        ]
        for result in results
    ]
    first = 0 if with_window else 1
    print_table(headings[first:], (row[first:] for row in rows))
    if any(result.corrected for result in results):
        console().print("Corrected scores are judged; the model's own figures are in brackets.")
    for result in results:
        if result.verdict.status == "bad_data" and (with_window and result.segment == "all"):
            console().print(f"{result.verdict.window.start}: {' '.join(result.verdict.reasons)}")


def _figures(result: "Result", metric: str) -> str:
    judged, raw = (_figure(panel.metrics[metric]) for panel in (result.judged, result.panel))
    return judged if judged == raw else f"{judged} ({raw})"


def _figure(estimate: "Estimate") -> str:
    if estimate.value is None:
        return "-"
    return f"{estimate.value:z,.2f}" if abs(estimate.value) < 1000 else f"{estimate.value:,.0f}"


def _print_csv(results: Sequence["Result"], metrics: Sequence[str]) -> None:
    shown = ["window_start", "window_end", "segment", "status", "reasons", "rows", "events"]
    shown += ["missing_outcomes", "recalibration"]
    parts = {"": "value", "_se": "se", "_lower": "lower", "_upper": "upper"}
    names = [name + suffix for name in metrics for suffix in parts]
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*shown, *names, *(f"corrected_{name}" for name in metrics)])
    for result in results:
        row = result.to_dict()
        row["reasons"] = " ".join(row["reasons"])
        figures = [row["metrics"][name][part] for name in metrics for part in parts.values()]
        corrected = [result.corrected and result.corrected.metrics[name].value for name in metrics]
        writer.writerow([*(_as_text(row[key]) for key in shown), *figures, *corrected])


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from taking text for a formula, also one that splits it elsewhere."""
    if not isinstance(cell, str):
        return cell
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)
