"""A panel as it is shown in a terminal."""

from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from prefect_calibration.stats.panel import Panel

METRICS = {
    "mean_prediction": "Mean prediction",
    "mean_outcome": "Mean outcome",
    "oe_ratio": "Observed / expected",
    "citl": "Calibration-in-the-large",
    "bias": "Bias (prediction - outcome)",
    "slope": "Calibration slope",
    "joint_intercept": "Intercept of that line",
    "ici": "Mean calibration error (ICI)",
    "e50": "Median error (E50)",
    "e90": "90th percentile (E90)",
    "emax": "Largest error (Emax)",
    "brier": "Brier score",
    "log_loss": "Log loss",
    "auc": "AUC",
    "average_precision": "Average precision",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
}
IDEALS = {"oe_ratio": 1, "citl": 0, "bias": 0, "slope": 1, "joint_intercept": 0, "ici": 0}
TESTS = (
    ("Intercept 0 and slope 1", "lrt_2df_statistic", "lrt_2df_p"),
    ("Spiegelhalter's z", "spiegelhalter_z", "spiegelhalter_p"),
    ("Hosmer-Lemeshow, by decile", "hl_statistic", "hl_p"),
    ("  large-sample version", "hl_statistic", "hl_large_sample_p"),
    ("  equal expected events", "hl_equal_events_statistic", "hl_equal_events_p"),
    ("  after a cubic adjustment", "hl_adjusted_statistic", "hl_adjusted_p"),
)
TABLES = {
    "deciles": {
        "highest": "Decile, up to",
        "rows": "Rows",
        "events": "Events",
        "expected": "Expected",
        "predicted": "Predicted",
        "observed": "Observed",
    },
    "equal_events": {
        "highest": "Equal-event group, up to",
        "rows": "Rows",
        "events": "Events",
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
RIVALS = {"worse_than_all": "treating everyone", "worse_than_none": "treating nobody"}


def render_panel(panel: Panel) -> RenderableType:
    """Counts, metrics, tests, the main tables and the notes, with a blank line between them."""
    parts = [_counts(panel), _metrics(panel), _tests(panel), *_tables(panel), _remarks(panel)]
    return Group(*[each for part in parts if part for each in ("", part)][1:])


def number(value: float | None) -> str:
    """Counts in full, and other numbers to about three digits.

    >>> [number(value) for value in (8957, 34200.2, 12.345, 0.012345, 3.1e-12, None)]
    ['8,957', '34,200', '12.3', '0.0123', '3.1e-12', '-']
    """
    if value is None:
        return "-"
    if isinstance(value, int) or 99.95 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if abs(value) >= 1e-4 else f"{value:.2g}"


def _counts(panel: Panel) -> Text:
    counts = f"Rows: {panel.rows:,}."
    if panel.events is not None:
        counts += f" Events: {panel.events:,}."
    if panel.missing_outcomes:
        counts += f" Left out for want of an outcome: {panel.missing_outcomes:,}."
    return Text(counts, style="bold")


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _metrics(panel: Panel) -> Table:
    table = _table("Metric", "Value", "95% interval", "Ideal")
    for name, label in METRICS.items():
        if estimate := panel.metrics.get(name):
            band = f" ({panel.auc_band})" if name == "auc" and panel.auc_band else ""
            interval = f"{number(estimate.lower)} to {number(estimate.upper)}"
            table.add_row(
                label + band,
                number(estimate.value),
                "" if estimate.lower is None else interval,
                str(IDEALS.get(name, "")),
            )
    return table


def _tests(panel: Panel) -> Table | None:
    table = _table("Test of calibration", "Statistic", "p")
    for label, statistic, p in TESTS:
        if p in panel.metrics:
            chance = panel.metrics[p].value
            shown = "<0.0001" if chance is not None and chance < 1e-4 else number(chance)
            table.add_row(label, number(panel.metrics[statistic].value), shown)
    return table if table.row_count else None


def _tables(panel: Panel) -> Iterator[Table]:
    for name, headings in TABLES.items():
        stored = panel.tables.get(name, {})
        if shown := {headings[key]: stored[key] for key in headings if key in stored}:
            table = _table(*shown)
            for row in zip(*shown.values(), strict=True):
                table.add_row(*map(number, row))
            yield table


def _remarks(panel: Panel) -> Text:
    remarks = list(panel.notes)
    for name, rival in RIVALS.items():
        if spans := panel.tables.get(name):
            listed = ", ".join(
                f"{low:g}" if low == high else f"{low:g} to {high:g}"
                for low, high in zip(spans["lowest"], spans["highest"], strict=True)
            )
            remarks.append(f"The model does worse than {rival} at thresholds {listed}.")
    reasons = dict.fromkeys(each.reason for each in panel.metrics.values() if each.reason)
    remarks += [f"A value shown as - is undefined: {reason}." for reason in reasons]
    return Text("\n".join(remarks))
