"""Renders the results of the Python API as HTML, for notebooks and for `Panel.save_report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import Incident, WindowResult
from prefect_calibration.registry.records import Registry
from prefect_calibration.report.file import save
from prefect_calibration.report.one_sample import sample_page, sections, summarise
from prefect_calibration.report.page import TEMPLATES, Chart
from prefect_calibration.results.tables import Table, metrics_table, trial_table
from prefect_calibration.text.formatting import format_day, format_span
from prefect_calibration.text.labels import (
    RECALIBRATION_STATE_LABELS,
    STATUS_LABELS,
    undefined_metric_notes,
)

if TYPE_CHECKING:
    # Importing this at run time would load SQLAlchemy just to display a panel.
    from prefect_calibration.results.store import Status

_MAX_INCIDENTS = 10


def save_panel_report(panel: Panel, path: Path, title: str) -> None:
    """Write the report on one sample to an HTML file."""
    save(sample_page(panel, title).html(), path)


def panel_html(panel: Panel) -> str:
    """Render a panel's verdict, two main charts and metrics, with its segments and challengers."""
    summary, (first, *later) = summarise(panel), sections(panel)
    breakdowns = [each for each in later if each.anchor in ("classes", "back-test", "challengers")]
    tables = [block for each in breakdowns for block in each.blocks if isinstance(block, Table)]
    return _html(
        headline=summary.headline,
        sentences=[*summary.reasons, first.lead],
        charts=[block for block in first.blocks if isinstance(block, Chart)][:2],
        tables=[metrics_table(panel), *tables],
        notes=[
            *(each.lead for each in breakdowns if each.anchor == "challengers"),
            *undefined_metric_notes(panel),
        ],
    )


def status_html(status: "Status") -> str:
    """Render a monitor's assessment, its open incidents and the metrics of its latest window."""
    assessment, incidents = status.assessment, status.open_incidents
    tables = [metrics_table(result.judged) for result in status.latest if result.segment == ALL]
    notes = [*assessment.advice, *assessment.warnings]
    if tables and assessment.window:
        notes.append(
            f"The metrics are those of the latest window, {format_span(assessment.window)}."
        )
    if incidents:
        rows = [
            [each.id, STATUS_LABELS[each.kind], each.segment, format_day(each.since)]
            for each in sorted(incidents, key=lambda each: each.urgency)[:_MAX_INCIDENTS]
        ]
        tables.insert(0, Table("Open incidents", ["Incident", "Kind", "Segment", "Began"], rows))
    if len(incidents) > _MAX_INCIDENTS:
        notes.append(f"The table shows {_MAX_INCIDENTS} of {len(incidents):,} open incidents.")
    return _html(
        headline=assessment.headline,
        sentences=[assessment.summary, *assessment.reasons[1:]],
        tables=tables,
        notes=notes,
    )


def window_html(result: WindowResult) -> str:
    """Render one window's verdict and metrics."""
    verdict, period = result.verdict, format_span(result.verdict.window)
    return _html(
        headline=f"{STATUS_LABELS[verdict.status]}: {result.segment}, {period}",
        sentences=verdict.reasons,
        tables=[metrics_table(result.judged)],
        notes=undefined_metric_notes(result.judged),
    )


def incident_html(incident: Incident) -> str:
    """Render an incident's reasons, and how it ended if it has."""
    state = f"Closed on {format_day(incident.closed)}." if incident.closed else "Still open."
    return _html(
        headline=f"Incident {incident.id}: {STATUS_LABELS[incident.kind]} in {incident.segment}",
        sentences=incident.reasons,
        notes=[" ".join([state, incident.withdrawn or incident.ending or ""])],
    )


def registry_html(registry: Registry) -> str:
    """Render a table of the recalibrations, and the results of the current candidate's trial."""
    rows = [
        [
            str(each.number),
            RECALIBRATION_STATE_LABELS[each.state],
            format_span(each.fitted_on),
            each.reason,
        ]
        for each in registry.records
    ]
    headings = ["Recalibration", "State", "Fitted on", "Reason"]
    tables = [Table("Recalibrations", headings, rows)] if rows else []
    if registry.candidate and registry.candidate.evidence:
        tables.append(trial_table(registry.candidate.evidence))
    active = registry.active
    return _html(
        headline=f"Recalibration {active.number} is live" if active else "No recalibration is live",
        sentences=[registry.note] if registry.note else [],
        tables=tables,
    )


def _html(
    headline: str,
    sentences: Sequence[str],
    charts: Sequence[Chart] = (),
    tables: Sequence[Table] = (),
    notes: Sequence[str] = (),
) -> str:
    return TEMPLATES.get_template("notebook.html").render(
        headline=headline, sentences=sentences, charts=charts, tables=tables, notes=notes
    )
