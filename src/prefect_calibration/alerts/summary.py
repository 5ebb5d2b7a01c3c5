"""Where a monitor stands, as a Markdown page for Prefect's UI."""

import re
from collections.abc import Iterable, Sequence

from prefect_calibration.alerts.sketch import curve_image
from prefect_calibration.config import Monitor
from prefect_calibration.drift.records import Incident, Verdict
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.panel import Panel
from prefect_calibration.windows import window_name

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
    latest: Sequence[tuple[str, Verdict, Panel]],
    reference: Panel | None,
    incidents: Sequence[Incident],
    failure: str | None,
) -> str:
    """`latest` has each segment in the latest window, `all` first."""
    parts = [f"**The run failed.** {_text(failure)}"] if failure else []
    if not latest:
        return "\n\n".join([f"# {_text(monitor.name)}", *parts, "No window has been judged yet."])
    _, verdict, panel = latest[0]
    when = window_name(verdict.window.start, monitor.window)
    parts.insert(0, f"# {_text(f'{monitor.name}: {verdict.status} in {when}')}")
    parts.append(_text(" ".join(verdict.reasons)))
    if image := curve_image(panel, reference):
        parts.append(f"![Calibration curve: observed against predicted]({image})")
    parts += ["## Against the reference", _metrics(panel, reference)]
    if incidents:
        rows = [[str(i.opened), i.kind, i.segment, i.summary.partition(". ")[0]] for i in incidents]
        parts += ["## Open incidents", _table(["Opened", "Kind", "Segment", "Finding"], rows)]
    if len(latest) > 1:
        rows = [[name, each.status, f"{sample.rows:,}"] for name, each, sample in latest[1:]]
        parts += ["## Segments", _table(["Segment", "Status", "Rows"], rows)]
    return "\n\n".join(parts)


def _metrics(panel: Panel, reference: Panel | None) -> str:
    before = reference.metrics if reference else {}
    rows = [["Rows", f"{panel.rows:,}", f"{reference.rows:,}" if reference else "-", ""]]
    for name, label in _METRICS.items():
        if now := panel.metrics.get(name):
            then = before.get(name, Estimate())
            rows.append([label, _figure(now), _figure(then), _figure(now.change_from(then))])
    return _table(["Metric (95% interval)", "This window", "Reference", "Change"], rows)


def _figure(estimate: Estimate) -> str:
    if estimate.value is None:
        return "-"
    style = ",.0f" if abs(estimate.value) >= 100 else ".3f"
    if estimate.lower is None or estimate.upper is None:
        return format(estimate.value, style)
    return f"{estimate.value:{style}} ({estimate.lower:{style}} to {estimate.upper:{style}})"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [line(headings), line("---" for _ in headings)]
    lines += [line(map(_text, row)) for row in rows[:MOST_ROWS]]
    if len(rows) > MOST_ROWS:
        lines.append(f"\nAnd {len(rows) - MOST_ROWS:,} more.")
    return "\n".join(lines)


def _text(text: str) -> str:
    """Markdown that shows `text` as it is. A word joiner keeps an address from becoming a link."""
    line = re.sub(r"(?<=www)(?=\.)|(?=://)|(?=@)", "\u2060", " ".join(text.split()), flags=re.I)
    return re.sub(r"[\\`*_\[\]<>|~&#$]", lambda found: f"&#{ord(found[0])};", line)
