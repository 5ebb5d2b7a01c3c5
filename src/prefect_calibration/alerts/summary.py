"""Where a monitor stands, as a Markdown page for Prefect's UI."""

import re
from collections.abc import Iterable, Sequence

from prefect_calibration.alerts.sketch import curve_image
from prefect_calibration.alerts.text import inert
from prefect_calibration.config import Monitor
from prefect_calibration.drift.figures import LEAST_GROUP
from prefect_calibration.drift.records import Incident
from prefect_calibration.results import Result
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.panel import Panel
from prefect_calibration.windows import in_window

MOST_ROWS = 30

_METRICS = {
    "oe_ratio": "Observed / expected",
    "citl": "Calibration-in-the-large",
    "bias": "Bias",
    "slope": "Calibration slope",
    "ici": "Integrated calibration index",
    "brier": "Brier score",
    "auc": "AUC",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}


def summary_page(
    monitor: Monitor,
    latest: Sequence[Result],
    reference: Panel | None,
    incidents: Sequence[Incident],
    failure: str | None,
) -> str:
    """`latest` has each segment in the latest window, `all` first."""
    parts = [f"**The run failed.** {_text(failure)}"] if failure else []
    if not latest:
        return "\n\n".join([f"# {_text(monitor.name)}", *parts, "No window has been judged yet."])
    whole, *segments = latest
    when = in_window(whole.verdict.window.start, monitor.window)
    parts.insert(0, f"# {_text(f'{monitor.name}: {whole.verdict.status} {when}')}")
    parts.append(_text(" ".join(whole.verdict.reasons)))
    if whole.corrected:
        parts.append(f"This window is shown after recalibration {whole.recalibration}.")
    if image := curve_image(whole.judged, reference):
        parts.append(f"![Calibration curve: observed against predicted]({image})")
    if whole.panel.rows >= LEAST_GROUP:
        parts += ["## Against the reference", _metrics(whole.judged, reference)]
    if incidents:
        rows = [[each.segment, each.kind, str(each.since), str(each.opened)] for each in incidents]
        parts += ["## Open incidents", _table(["Segment", "Kind", "Since", "Opened"], rows)]
    if segments:
        rows = [[each.segment, each.verdict.status, _count(each.panel.rows)] for each in segments]
        parts += ["## Segments", _table(["Segment", "Status", "Rows"], rows)]
    return "\n\n".join(parts)


def _metrics(panel: Panel, reference: Panel | None) -> str:
    before = reference.metrics if reference else {}
    rows = [["Rows", f"{panel.rows:,}", f"{reference.rows:,}" if reference else "-", ""]]
    for name, label in _METRICS.items():
        if now := panel.metrics.get(name):
            then = before.get(name, Estimate())
            change = now.change_from(then)
            moved = _figure(change.value)
            if change.lower is not None:
                moved += f" ({_figure(change.lower)} to {_figure(change.upper)})"
            rows.append([label, _figure(now.value), _figure(then.value), moved])
    return _table(["Metric", "This window", "Reference", "Change (95% interval)"], rows)


def _count(people: int) -> str:
    return f"under {LEAST_GROUP}" if 0 < people < LEAST_GROUP else f"{people:,}"


def _figure(value: float | None) -> str:
    return "-" if value is None else format(value, ",.0f" if abs(value) >= 100 else ".3f")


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
