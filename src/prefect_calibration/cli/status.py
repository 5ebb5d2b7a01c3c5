"""Prints one monitor's status, results and recalibrations in a terminal."""

import csv
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Any

import click

from prefect_calibration.cli.terminal import (
    console,
    print_captioned_table,
    print_table,
    shell_quote,
)
from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import TrialResult
from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, UNUSABLE_STATUSES, WindowResult
from prefect_calibration.families import FAMILIES
from prefect_calibration.registry.records import RecalibrationRecord, Registry
from prefect_calibration.results.store import Status
from prefect_calibration.results.tables import (
    definition_tables,
    threshold_crossing_tables,
    trial_table,
)
from prefect_calibration.text.calibration import assumption_note, with_cause
from prefect_calibration.text.formatting import (
    format_number,
    format_ratio,
    join_names,
    prefix_with_label,
)
from prefect_calibration.text.left_out import describe_left_out
from prefect_calibration.text.models import describe_form, net_benefit_warning, recalibration_title
from prefect_calibration.text.status import describe_recent_days, describe_timing, status_title

NO_RESULTS_MESSAGE = "No window has been judged with these settings yet."

_MAX_ENDINGS_SHOWN = 5


def print_headline(monitor: Monitor, status: Status, *, with_reason: bool) -> None:
    """Print a monitor's state on one line, optionally followed by its main finding."""
    out, assessment = console(), status.assessment
    ready = f"; recalibration {assessment.ready} awaits a decision" if assessment.ready else ""
    out.print(status_title(monitor.name, assessment, monitor.window) + ready, style="bold")
    if with_reason:
        out.print(f"  {assessment.reasons[0]}")


def print_summary(monitor: Monitor, status: Status) -> None:
    """Print a monitor's state, its finding in plain words, what to do and its open incidents."""
    assessment = status.assessment
    _print_assessment(monitor, assessment)
    # The statistics of a clear verdict can wait, but any other state needs its explanation.
    if assessment.state not in (*CALIBRATION_KINDS, "ok") and assessment.reasons[1:]:
        console().print(" ".join(assessment.reasons[1:]), end="\n\n")
    if incidents := [
        f"{each.id} ({each.kind} in {each.segment})" for each in status.open_incidents
    ]:
        console().print(f"Open incidents: {join_names(incidents)}.")
    click.echo("For the figures, use the command `status` or `report`.")


def _print_assessment(monitor: Monitor, assessment: Assessment) -> None:
    out = console()
    out.print(status_title(monitor.name, assessment, monitor.window), style="bold")
    out.print(" ".join([assessment.summary, *assessment.warnings]))
    out.print(f"What to do: {' '.join(assessment.advice)}", end="\n\n")


def print_status(monitor: Monitor, status: Status) -> None:
    """Print a monitor's assessment, latest results, open incidents, recalibrations and last run."""
    out = console()
    _print_assessment(monitor, status.assessment)
    if statistics := status.assessment.reasons[1:]:
        out.print(" ".join(statistics), end="\n\n")
    if status.latest:
        # If only one model version is in use, its results would repeat the overall results.
        has_one_version = len({each.series.version for each in status.latest} - {None}) == 1
        shown = [each for each in status.latest if not (has_one_version and each.series.version)]
        print_results(shown, with_window=False)
        out.print()
    if status.recent and (sentences := describe_recent_days(status.recent)):
        out.print(" ".join(sentences))
    for incident in status.open_incidents:
        headline = " ".join(with_cause(incident.reasons[:1], incident.evidence))
        out.print(f"Open: {incident.kind} in {incident.segment}, incident {incident.id}.")
        out.print(f"  {prefix_with_label('When it was found', headline)}")
        out.print(f"  {describe_timing(incident, monitor.window)}")
    for sentence in _recalibration_lines(status.recalibrations):
        out.print(sentence)
    for alert in status.waiting:
        out.print(alert.sentence)
    if status.reference:
        out.print(f"Reference: from {status.reference.start}, before {status.reference.end}.")
    elif status.validation_set:
        out.print(f"Reference: the validation set {status.validation_set}.")
    if run := status.last_run:
        state_texts = {"running": "not finished", "failed": f"failed: {run.message}"}
        state = state_texts.get(run.state, "completed.")
        out.print(f"Last run: {run.started_at:%Y-%m-%d %H:%M} UTC, {state}", *run.notes, sep="\n")


def _recalibration_lines(registry: Registry) -> Iterator[str]:
    """Yield the lines that the `status` command prints about recalibrations.

    They describe the live recalibration and the candidate. A last line gives the registry's note,
    if it has one, such as why no candidate could be fitted.
    """
    for record in filter(None, (registry.active, registry.candidate)):
        yield f"{recalibration_title(record)}: {record.state}. {record.reason}"
        if record.state == "ready":
            yield (
                "`recalibration list` has the evidence; `recalibration approve --version "
                f"{record.number}` makes it live."
            )
    if registry.note:
        yield f"Recalibration: {registry.note}"


def print_results(results: Sequence[WindowResult], *, with_window: bool) -> None:
    """Print a table with one row for each window and segment, followed by notes on bad data.

    Args:
        with_window: Whether the results cover several windows. If so, the table has a Window
            column, and the notes give the reasons for each window that failed the quality checks.
    """
    shown = FAMILIES[results[0].panel.kind].metric_displays
    headlines = {
        name: metric.heading
        for name, metric in shown.items()
        if metric.heading and not metric.is_logarithm
    }
    has_events = any(result.panel.events is not None for result in results)
    counts = [">Rows", ">Events"] if has_events else [">Rows"]
    headings = ["Window", "Segment", "Status", *counts, *(f">{h}" for h in headlines.values())]
    rows = [
        [
            str(result.verdict.window.start),
            result.segment,
            result.verdict.status,
            *(format_number(n) for n in (result.panel.rows, result.panel.events)[: len(counts)]),
            *(_format_metric(result, name) for name in headlines),
        ]
        for result in results
    ]
    first_column = 0 if with_window else 1
    print_table(headings[first_column:], (row[first_column:] for row in rows))
    assumed = {result.recalibration for result in results if result.is_assumed}
    for number in sorted(filter(None, assumed)):
        console().print(f"{assumption_note(number)} Those of the raw scores are in brackets.")
    if any(result.corrected and not result.is_assumed for result in results):
        console().print(
            "The figures in brackets do not allow for exclusions or for events still to be "
            "recorded."
        )
    overall = [result for result in results if result.segment == "all"]
    for result in overall:
        if with_window and result.verdict.status in UNUSABLE_STATUSES:
            console().print(f"{result.verdict.window.start}: {' '.join(result.verdict.reasons)}")
    # Bad rows are summed over the windows, since a note for each could be as long as the table.
    with_bad_rows = [
        r for r in overall if r.panel.left_out and r.verdict.status not in UNUSABLE_STATUSES
    ]
    if summary := describe_left_out(
        sum((Counter(r.panel.left_out) for r in with_bad_rows), Counter())
    ):
        several = f"In {len(with_bad_rows):,} windows (--json has each)"
        console().print(
            f"{several if with_bad_rows[1:] else with_bad_rows[0].verdict.window.start}: {summary}"
        )


def _format_metric(result: WindowResult, metric: str) -> str:
    """Format a window's metric, as in "0.02" or "0.02 (-0.31)".

    The first value is the one that was judged, after any recalibration and exclusions. The value
    without them follows in brackets, if it differs.
    """
    judged, raw = (
        format_ratio(panel.metrics[metric].value) for panel in (result.judged, result.panel)
    )
    return judged if judged == raw else f"{judged} ({raw})"


def print_csv(results: Iterator[WindowResult], monitor: Monitor) -> None:
    """Print window results as CSV, with each metric's value, standard error and interval.

    Text that a spreadsheet would run as a formula is escaped.
    """
    # Fetch the first result early, so that an unknown segment fails before the header is printed.
    results, metrics = chain(list(islice(results, 1)), results), monitor.metrics
    columns = ["window_start", "window_end", "segment", "status", "reasons", "rows", "events"]
    columns += ["missing_outcomes", "recalibration"]
    columns += ["version"] if monitor.predictions.version else []
    columns += ["class"] if monitor.predictions.classes else []
    parts = {"": "value", "_se": "se", "_lower": "lower", "_upper": "upper"}
    metric_columns = [name + suffix for name in metrics for suffix in parts]
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*columns, *metric_columns, *(f"corrected_{name}" for name in metrics)])
    for result in results:
        row = result.to_dict()
        row["reasons"] = " ".join(row["reasons"])
        # A window whose rows were purged has no metrics for a threshold that was added later.
        raw_metrics = row["metrics"]
        corrected_metrics = row["corrected"]["metrics"] if row["corrected"] else {}
        values = [
            raw_metrics.get(name, {}).get(part) for name in metrics for part in parts.values()
        ]
        corrected = [corrected_metrics.get(name, {}).get("value") for name in metrics]
        writer.writerow([*(_escape_formula(row[key]) for key in columns), *values, *corrected])


def _escape_formula(cell: Any) -> Any:
    """Insert an apostrophe before text that a spreadsheet would treat as a formula.

    Text after a semicolon, tab or line break is escaped too, because some spreadsheets start a new
    cell there. Values other than strings are returned unchanged.
    """
    if not isinstance(cell, str):
        return cell
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)


def print_recalibration_table(registry: Registry) -> None:
    """Print a table of all recalibrations, and the reason for each rejection or retirement."""
    if not registry.records:
        if not registry.note:
            click.echo("No recalibration has been proposed.")
        return
    headings = [">Number", "State", "Method", "Fitted on", "Live", "Approved by"]
    print_table(headings, map(_recalibration_row, registry.records))
    for record in registry.records[-_MAX_ENDINGS_SHOWN:]:
        if record.state in ("rejected", "retired"):
            console().print(f"Recalibration {record.number} is {record.state}. {record.reason}")
    click.echo()


def print_recalibration(config: Path, registry: Registry) -> None:
    """Print the candidate's state and trial results, and the command to run next.

    If there is no candidate, the live recalibration is printed instead.
    """
    record = registry.candidate or registry.active
    if record:
        name = f"Recalibration {record.number}, {describe_form(record)}"
        console().print(f"{name}: {record.state}. {record.reason}")
        for table in definition_tables(record):
            click.echo()
            print_captioned_table(table)
        if record.evidence:
            _print_trial(record.evidence)
    if registry.note:
        console().print(registry.note)
    if record:
        commands = {"shadow": "run", "ready": f"recalibration approve --version {record.number}"}
        _print_next(commands.get(record.state, "recalibration export"), config)


def print_latest_decision(config: Path, registry: Registry) -> None:
    """Print the decision that has just been recorded, and what to do next."""
    console().print(registry.decisions[-1].reason)
    if registry.decisions[-1].kind == "rejected":
        click.echo("Another is offered only if it does clearly better than this one.")
    elif registry.active:
        _print_next("recalibration export", config)
    else:
        click.echo("Serve the model's own scores again.")


def _recalibration_row(record: RecalibrationRecord) -> list[str]:
    """Return the cells of one recalibration's row in the table of `recalibration list`."""
    fitted = _format_span(record.fitted_on.start, record.fitted_on.end)
    live = ", ".join(_format_span(start, end) for start, end in record.live)
    by = ""
    if approval := record.approval:
        by = "(automatic)" if approval.is_automatic else str(approval.actor)
    has_both = record.map.offsets and record.method != "offsets"
    method = f"{record.method}, offsets" if has_both else record.method
    return [str(record.number), record.state, method, "" if record.is_removal else fitted, live, by]


def _print_trial(evidence: TrialResult) -> None:
    """Print the tables of a candidate's trial, and a warning if it lowers the net benefit."""
    for table in (trial_table(evidence), *threshold_crossing_tables(evidence)):
        click.echo()
        print_captioned_table(table)
    if warning := net_benefit_warning(evidence):
        click.echo(warning)
    click.echo()


def _format_span(start: date, end: date | None) -> str:
    """Format a span by its first and last day.

    `end` is the day after the last day, or None if the span is ongoing.
    """
    return f"{start} to {end - timedelta(days=1) if end else 'now'}"


def _print_next(command: str, config: Path) -> None:
    """Print the command line that the user should run next."""
    click.echo(f"Next: prefect-calibration {command} {shell_quote(config)}")
