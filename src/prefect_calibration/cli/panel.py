"""A panel as it is shown in a terminal."""

from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from prefect_calibration.core.panel import Comparison, Panel
from prefect_calibration.text.comparisons import HEADINGS, difference_rows, rows_compared
from prefect_calibration.text.figures import chance, interval, number
from prefect_calibration.text.grades import Grade, by_class, by_score, by_segment
from prefect_calibration.text.labels import RIVALS, TESTS, measures, undefined
from prefect_calibration.text.left_out import left_out

TABLES = {
    "deciles": {
        "highest": "Decile, up to",
        "rows": "Rows",
        "exposure": "Exposure",
        "events": "Events",
        "weighted_events": "Weighted",
        "actual": "Actual",
        "expected": "Expected",
        "predicted": "Predicted",
        "observed": "Observed",
    },
    "equal_events": {
        "highest": "Equal-event group, up to",
        "rows": "Rows",
        "events": "Events",
        "weighted_events": "Weighted",
        "expected": "Expected",
        "adjusted": "After the cubic",
    },
    "thresholds": {
        "threshold": "Threshold",
        "share_flagged": "Flagged",
        "sensitivity": "Sens.",
        "specificity": "Spec.",
        "ppv": "PPV",
        "net_benefit": "Net benefit",
        "treat_all": "Treat all",
    },
}


def render_panel(panel: Panel) -> RenderableType:
    """Counts, metrics, tests, the main tables and the notes, with a blank line between them."""
    parts: list[RenderableType | None] = [_counts(panel), _metrics(panel), _tests(panel)]
    parts += _tables(panel)
    parts.append(_grades("Class", by_class(panel)))
    parts += [_grades("Segment", by_segment(panel.segments)), _grades("Score", by_score(panel))]
    parts.append(_remarks(panel))
    parts += map(render_comparison, panel.challengers.values())
    spaced: list[RenderableType] = []
    for part in filter(None, parts):
        spaced += [part, ""]
    return Group(*spaced[:-1])


def render_comparison(comparison: Comparison) -> RenderableType:
    table = _table(*HEADINGS)
    for row in difference_rows(comparison):
        table.add_row(*row)
    return Group(table, Text(rows_compared(comparison)), Text(comparison.sentence, style="bold"))


def _counts(panel: Panel) -> Text:
    counts = f"Rows: {panel.rows:,}."
    if panel.events is not None:
        counts += f" Events: {panel.events:,}."
    if panel.missing_outcomes:
        counts += f" Left out for want of an outcome: {panel.missing_outcomes:,}."
    return Text(f"{counts} {left_out(panel.left_out)}".strip(), style="bold")


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _metrics(panel: Panel) -> Table:
    table = _table("Metric", "Value", "95% interval", "Ideal")
    for name, (label, ideal, *_) in measures(panel).items():
        estimate = panel.metrics[name]
        band = f" ({panel.auc_band})" if name == "auc" and panel.auc_band else ""
        table.add_row(
            label + band,
            number(estimate.value),
            interval(estimate),
            "" if ideal is None else str(ideal),
        )
    return table


def _tests(panel: Panel) -> Table | None:
    table = _table("Test of calibration", "Statistic", "p")
    for label, statistic, p in TESTS:
        if p in panel.metrics:
            shown = chance(panel.metrics[p].value)
            table.add_row(label, number(panel.metrics[statistic].value) if statistic else "", shown)
    return table if table.row_count else None


def _tables(panel: Panel) -> Iterator[Table]:
    for name, headings in TABLES.items():
        stored = panel.tables.get(name, {})
        if shown := {headings[key]: stored[key] for key in headings if key in stored}:
            table = _table(*shown)
            for row in zip(*shown.values(), strict=True):
                table.add_row(*map(number, row))
            yield table


def _grades(first: str, grades: list[Grade]) -> Table | None:
    if not grades:
        return None
    table = _table(first, *grades[0].cells)
    table.collapse_padding = True
    for grade in grades:
        table.add_row(Text(grade.name), *grade.cells.values())
    return table


def _remarks(panel: Panel) -> Text:
    return Text("\n".join([*panel.notes, *_rivals(panel), *undefined(panel)]))


def _rivals(panel: Panel) -> list[str]:
    """Sentences on the thresholds at which a blanket policy beats the model."""
    said = []
    for name, rival in RIVALS.items():
        if spans := panel.tables.get(name):
            listed = ", ".join(
                f"{low:g}" if low == high else f"{low:g} to {high:g}"
                for low, high in zip(spans["lowest"], spans["highest"], strict=True)
            )
            said.append(f"The model does worse than {rival} at thresholds {listed}.")
    return said
