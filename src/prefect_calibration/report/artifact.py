"""Builds the Markdown artifacts that summarise a monitor, or one sample, in Prefect's UI."""

import base64
from collections.abc import Iterator
from functools import partial

from prefect_calibration.assessment import privacy
from prefect_calibration.config import Monitor
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.report.charts import plot_calibration
from prefect_calibration.report.markdown import escape, markdown_table
from prefect_calibration.report.one_sample import sections, summarise
from prefect_calibration.report.page import Chart
from prefect_calibration.results.store import Status
from prefect_calibration.results.tables import Table, describe_case_counts, metrics_table
from prefect_calibration.text.calibration import assumption_note
from prefect_calibration.text.formatting import (
    format_interval,
    format_number,
    format_people_count,
    format_span,
)
from prefect_calibration.text.labels import displayed_metrics
from prefect_calibration.text.status import status_title


def summary_page(
    monitor: Monitor, status: Status, reference: Panel | None, disclosure: privacy.DisclosureControl
) -> str:
    """Return a Markdown page with the assessment, the latest results and the open incidents."""
    assessment, incidents = status.assessment, status.open_incidents
    parts = [f"# {escape(status_title(monitor.name, assessment, monitor.window))}"]
    if assessment.error:
        parts.append(f"**The run failed.** {escape(assessment.error)}")
    parts.append(escape(" ".join([assessment.summary, *assessment.warnings])))
    parts.append(f"**What to do:** {escape(' '.join(assessment.advice))}")
    parts.append(escape(" ".join(assessment.reasons[1:])))
    if monitor.owner:
        parts.append(f"**Owner:** {escape(monitor.owner)}")
    if not status.latest:
        return "\n\n".join(parts)
    overall, *segments = status.latest
    if overall.recalibration and overall.is_assumed:
        parts.append(assumption_note(overall.recalibration))
    elif overall.corrected:
        parts.append("These figures allow for excluded rows and for events still to be recorded.")
    panel, target = overall.judged, overall.verdict.evidence.target
    of_class = f", class {escape(target)}" if target else ""
    parts.append(f"## The latest {monitor.window}: {format_span(overall.verdict.window)}{of_class}")
    if target in panel.classes:
        panel, reference = panel.classes[target], reference and reference.classes.get(target)
    parts += _curve_and_metrics(panel, reference)
    if incidents:
        rows = [
            [i.id, disclosure.safe_name(i.segment), i.kind, str(i.since), str(i.opened)]
            for i in incidents
        ]
        headings = ["Id", "Segment", "Kind", "Since", "Opened"]
        parts.append(markdown_table(Table("Open incidents", headings, rows)))
    if segments:
        rows = [
            [each.segment, each.verdict.status, format_people_count(each.panel.rows)]
            for each in segments
        ]
        parts.append(markdown_table(Table("Segments", ["Segment", "Status", ">Rows"], rows)))
    return "\n\n".join(parts)


def sample_summary_page(name: str, panel: Panel) -> str:
    """Return a Markdown page with one sample's verdict, calibration curve and metrics."""
    summary, (first, *later) = summarise(panel), sections(panel)
    breakdowns = (each for each in later if each.anchor in ("classes", "back-test", "challengers"))
    tables = [block for each in breakdowns for block in each.blocks if isinstance(block, Table)]
    return "\n\n".join(
        [
            f"# {escape(f'{name}: {summary.headline}')}",
            escape(" ".join([*summary.reasons, first.lead])),
            *_curve_and_metrics(panel, panel.reference),
            *map(markdown_table, tables),
        ]
    )


def _curve_and_metrics(panel: Panel, reference: Panel | None) -> Iterator[str]:
    if image := curve_image(panel, reference):
        yield f"![Calibration curve: observed against predicted]({image})"
    if panel.rows and not privacy.must_suppress(panel):
        yield markdown_table(_metrics_with_changes(panel, reference))


def curve_image(panel: Panel, reference: Panel | None) -> str | None:
    """Return the calibration chart as a `data:` URL, or None if the panel has too few rows."""
    if not privacy.safe_table(panel, "deciles"):
        return None
    chart = Chart("Calibration", "", "", partial(plot_calibration, panel, reference))
    svg = chart.svg_document("white").encode()
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _metrics_with_changes(panel: Panel, reference: Panel | None) -> Table:
    """Return the table of metrics, with each metric's change from the reference if there is one."""
    table = metrics_table(panel, reference)
    if not reference:
        return table
    changes = (
        panel.metrics[name].change_from(reference.metrics.get(name, Estimate()))
        for name in displayed_metrics(panel)
    )
    cells = (
        format_number(x.value) + (f" ({format_interval(x)})" if format_interval(x) else "")
        for x in changes
    )
    rows = [[*row, cell] for row, cell in zip(table.rows, cells, strict=True)]
    caption = (
        f"From {describe_case_counts(panel)}. The reference has {describe_case_counts(reference)}."
    )
    return Table(
        "Against the reference", [*table.headings, ">Change (95% interval)"], rows, caption
    )
