"""Where a monitor stands, as a Markdown page for Prefect's UI."""

import base64
import re
from collections.abc import Iterable, Sequence
from functools import partial

from prefect_calibration.assessment import privacy
from prefect_calibration.config import Monitor
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.report.charts import plot_calibration
from prefect_calibration.report.page import Chart
from prefect_calibration.results.store import Status
from prefect_calibration.text.figures import inert, interval, number, people
from prefect_calibration.text.labels import measures
from prefect_calibration.text.status import title_of

MOST_ROWS = 30


def summary_page(monitor: Monitor, status: Status, reference: Panel | None) -> str:
    assessment, incidents = status.assessment, status.open_incidents
    parts = [f"# {_text(title_of(monitor.name, assessment, monitor.window))}"]
    if assessment.error:
        parts.append(f"**The run failed.** {_text(assessment.error)}")
    parts.append(_text(" ".join([*assessment.reasons, *assessment.warnings])))
    parts.append(f"**What to do:** {_text(' '.join(assessment.advice))}")
    if not status.latest:
        return "\n\n".join(parts)
    whole, *segments = status.latest
    if whole.corrected and whole.recalibration:
        parts.append(f"This window is shown after recalibration {whole.recalibration}.")
    elif whole.corrected:
        parts.append("This window is shown without its excluded rows.")
    if image := curve_image(whole.judged, reference):
        parts.append(f"![Calibration curve: observed against predicted]({image})")
    if whole.judged.rows and not privacy.is_withheld(whole.judged):
        parts += ["## Against the reference", _metrics(whole.judged, reference)]
    if incidents:
        rows = [[each.segment, each.kind, str(each.since), str(each.opened)] for each in incidents]
        parts += ["## Open incidents", _table(["Segment", "Kind", "Since", "Opened"], rows)]
    if segments:
        rows = [[each.segment, each.verdict.status, people(each.panel.rows)] for each in segments]
        parts += ["## Segments", _table(["Segment", "Status", "Rows"], rows)]
    return "\n\n".join(parts)


def curve_image(panel: Panel, reference: Panel | None) -> str | None:
    """Return the calibration chart as a `data:` URL, or None if the window is too small to draw."""
    if not privacy.table(panel, "deciles"):
        return None
    chart = Chart("Calibration", "", "", partial(plot_calibration, panel, reference))
    return (
        f"data:image/svg+xml;base64,{base64.b64encode(chart.document('white').encode()).decode()}"
    )


def _metrics(panel: Panel, reference: Panel | None) -> str:
    before = reference.metrics if reference else {}
    rows = [["Rows", f"{panel.rows:,}", f"{reference.rows:,}" if reference else "-", ""]]
    for name, metric in measures(panel).items():
        now, then = panel.metrics[name], before.get(name, Estimate())
        change = now.change_from(then)
        moved = number(change.value) + (f" ({interval(change)})" if interval(change) else "")
        rows.append([metric.label, number(now.value), number(then.value), moved])
    return _table(["Metric", "This window", "Reference", "Change (95% interval)"], rows)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [line(headings), line("---" for _ in headings)]
    lines += [line(map(_text, row)) for row in rows[:MOST_ROWS]]
    if len(rows) > MOST_ROWS:
        lines.append(f"\nAnd {len(rows) - MOST_ROWS:,} more.")
    return "\n".join(lines)


def _text(text: str) -> str:
    """Prefect's UIs differ in the escapes that they know, so none is used."""
    line = inert(text).replace("|", "\uff5c").replace("\\", "\uff3c")
    # A word joiner keeps an address from becoming a link.
    return re.sub(r"(?<=www)(?=\.)|(?=://)|(?=@)", "\u2060", line, flags=re.I)
