"""The sections that describe one sample, beside the reference where there is one."""

from functools import partial

from prefect_calibration.core.panel import Panel
from prefect_calibration.families import FAMILIES
from prefect_calibration.report import charts, privacy
from prefect_calibration.report.blocks import Block, Chart, Note, Section, Table
from prefect_calibration.report.figures import JOINED, column_table, value, whole
from prefect_calibration.report.goodness import hosmer_lemeshow
from prefect_calibration.report.usefulness import usefulness
from prefect_calibration.text.figures import Show, interval, number, percent
from prefect_calibration.text.labels import measures, undefined


def panel_sections(panel: Panel, reference: Panel | None, title: str, lead: str) -> list[Section]:
    sections = _risk_sections if FAMILIES[panel.kind].has_events else _amount_sections
    return sections(panel, reference, title, lead)


def _risk_sections(panel: Panel, reference: Panel | None, title: str, lead: str) -> list[Section]:
    scores = Chart(
        "Scores by outcome",
        "The less the two shapes mirror each other, the better the model tells them apart.",
        f"Predicted risks average {value(panel, 'mean_prediction', percent)}, and "
        f"{value(panel, 'mean_outcome', percent)} of cases had the event.",
        partial(charts.plot_distribution, panel),
    )
    tests, *groups = hosmer_lemeshow(panel)
    blocks: list[Block] = [
        _calibration(panel, reference, percent),
        scores,
        metrics_table(panel, reference),
        tests,
        *_notes(panel),
        *groups,
    ]
    return [Section("calibration", title, lead, blocks), usefulness(panel, reference)]


def _amount_sections(panel: Panel, reference: Panel | None, title: str, lead: str) -> list[Section]:
    caption = (
        "A fitted line along the dotted diagonal is ideal. Each point is one case, so share this "
        "chart as you would the data."
    )
    if "points" not in panel.tables:
        hidden = 1 - privacy.density(panel)[1].sum() / max(panel.rows, 1)
        caption = (
            "Darker squares hold more cases; a fitted line along the diagonal is ideal. "
            f"Squares of {privacy.TOO_FEW} ({hidden:.0%} of cases) are blank, and those at the "
            "edges take what lies beyond."
        )
    scatter = Chart(
        "Actual against predicted",
        caption,
        f"The fitted line has a slope of {value(panel, 'slope')}, and R² is {value(panel, 'r2')}.",
        partial(charts.plot_predicted_actual, panel),
        height=4.0,
    )
    deciles = column_table(
        "By decile of the prediction",
        privacy.table(panel, "deciles"),
        {
            "highest": ("Up to", number),
            "rows": ("Cases", whole),
            "predicted": ("Predicted", number),
            "observed": ("Actual", number),
        },
        "The mean prediction and the mean outcome of each group." + JOINED,
    )
    blocks: list[Block] = [
        scatter,
        _calibration(panel, reference, number, height=4.0),
        metrics_table(panel, reference),
        *deciles,
        *_notes(panel),
    ]
    return [Section("calibration", title, lead, blocks)]


def metrics_table(panel: Panel, reference: Panel | None = None) -> Table:
    now, before = privacy.metrics(panel), reference and privacy.metrics(reference)
    rows = [
        [
            metric.label,
            number(now[name].value),
            interval(now[name]),
            *([number(before[name].value)] if before else []),
            "" if metric.ideal is None else str(metric.ideal),
        ]
        for name, metric in measures(panel).items()
    ]
    values = [">Now", ">95% interval", ">Reference"] if before else [">Value", ">95% interval"]
    return Table("Measures", ["Measure", *values, ">Ideal"], rows)


def _notes(panel: Panel) -> list[Note]:
    if privacy.is_small(panel.rows):
        return [Note(privacy.WITHHELD)]
    return [Note(text) for text in (*panel.notes, *undefined(panel))]


def _calibration(panel: Panel, reference: Panel | None, show: Show, height: float = 3.3) -> Chart:
    seen = "There is too little data to draw."
    if groups := privacy.table(panel, "deciles"):
        low, high = ([show(groups[key][i]) for key in ("predicted", "observed")] for i in (0, -1))
        seen = (
            f"The lowest group is predicted {low[0]} and has {low[1]}; "
            f"the highest is predicted {high[0]} and has {high[1]}."
        )
    spline = " The curve is a spline, with a pointwise band." if "curve" in panel.tables else ""
    return Chart(
        "Observed against predicted, by decile",
        "Below the dotted diagonal the model predicts too much; above it, too little. "
        f"Intervals are 95%.{spline}",
        seen,
        partial(charts.plot_calibration, panel, reference),
        height,
    )
