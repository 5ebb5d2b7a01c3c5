"""The sections that describe one sample, beside the reference where there is one."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from prefect_calibration.report import charts, privacy
from prefect_calibration.report.blocks import Block, Chart, Note, Section, Table
from prefect_calibration.report.labels import (
    IDEALS,
    METRICS,
    TESTS,
    Show,
    chance,
    counted,
    interval,
    number,
    percent,
    ratio,
    rivals,
    undefined,
)
from prefect_calibration.report.privacy import Columns
from prefect_calibration.stats.panel import Panel

_JOINED = f" A group of {privacy.TOO_FEW} is joined to its neighbour."


def value(panel: Panel, metric: str, show: Show = ratio) -> str:
    return show(privacy.metrics(panel)[metric].value)


def cases(panel: Panel) -> str:
    has_events = panel.events is not None and not privacy.is_small(panel.rows)
    events = f" with {counted(panel.events or 0, 'event')}" if has_events else ""
    return f"{privacy.count(panel.rows)} cases{events}"


def risk_sections(panel: Panel, reference: Panel | None, title: str, lead: str) -> list[Section]:
    scores = Chart(
        "Scores by outcome",
        "The less the two shapes mirror each other, the better the model tells them apart.",
        f"Predicted risks average {value(panel, 'mean_prediction', percent)}, and "
        f"{value(panel, 'mean_outcome', percent)} of cases had the event.",
        partial(charts.plot_distribution, panel),
    )
    tests, *groups = _hosmer_lemeshow(panel)
    blocks: list[Block] = [
        _calibration(panel, reference, percent),
        scores,
        metrics_table(panel, reference),
        tests,
        *_notes(panel),
        *groups,
    ]
    return [Section("calibration", title, lead, blocks), _usefulness(panel, reference)]


def amount_sections(panel: Panel, reference: Panel | None, title: str, lead: str) -> list[Section]:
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
        "Predicted against actual",
        caption,
        f"The fitted line has a slope of {value(panel, 'slope')}, and R² is {value(panel, 'r2')}.",
        partial(charts.plot_predicted_actual, panel),
        height=4.0,
    )
    deciles = _table(
        "By decile of the prediction",
        privacy.table(panel, "deciles"),
        {
            "highest": ("Up to", number),
            "rows": ("Cases", _whole),
            "predicted": ("Predicted", number),
            "observed": ("Actual", number),
        },
        "The mean prediction and the mean outcome of each group." + _JOINED,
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
            label,
            number(now[name].value),
            interval(now[name]),
            *([number(before[name].value)] if before else []),
            str(IDEALS.get(name, "")),
        ]
        for name, label in METRICS.items()
        if name in now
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
    return Chart(
        "Observed against predicted, by decile",
        "Below the dotted diagonal the model predicts too much; above it, too little. "
        "Intervals are 95%.",
        seen,
        partial(charts.plot_calibration, panel, reference),
        height,
    )


def _hosmer_lemeshow(panel: Panel) -> list[Block]:
    found = privacy.metrics(panel)
    tests = Table(
        "Tests of calibration",
        ["Test", ">Statistic", ">p"],
        [
            [
                name.replace("  ", "Hosmer-Lemeshow, "),
                number(found[s].value),
                chance(found[p].value),
            ]
            for name, s, p in TESTS
        ],
        "A small p says that chance does not explain the misfit, not that the misfit matters. "
        "With many cases, trivial ones are significant too.",
    )
    shared: dict[str, tuple[str, Show]] = {
        "highest": ("Risk up to", percent),
        "rows": ("Cases", _whole),
        "events": ("Events", _whole),
        "expected": ("Expected", _tenths),
    }
    deciles = _table(
        "Hosmer-Lemeshow, by decile of risk",
        privacy.table(panel, "deciles"),
        {**shared, "observed": ("Observed", percent)},
        "Events should be close to those expected in every row." + _JOINED,
    )
    groups = privacy.table(panel, "equal_events")
    for key in {"expected", "adjusted"} & groups.keys():
        groups[f"{key}_ratio"] = groups[key] / np.where(groups["events"], groups["events"], np.nan)
    equal_events = _table(
        "Hosmer-Lemeshow, by equal expected events",
        groups,
        {**shared, "expected_ratio": ("Before", ratio), "adjusted_ratio": ("After", ratio)},
        "Before and After are predicted / observed, without and with the cubic adjustment."
        + _JOINED,
    )
    adjustment = Chart(
        "Before and after a cubic adjustment",
        "Above 1 the model predicts too many events. The cubic is fitted on these same cases, "
        "so it flatters what recalibration would do.",
        f"The test's statistic is {value(panel, 'hl_equal_events_statistic', number)} before the "
        f"adjustment and {value(panel, 'hl_adjusted_statistic', number)} after it.",
        partial(charts.plot_adjustment, panel),
    )
    after = _table(
        "Hosmer-Lemeshow, after the adjustment",
        privacy.table(panel, "adjusted"),
        shared,
        "The groups are cut afresh by the adjusted risks." + _JOINED,
    )
    return [tests, *deciles, *equal_events, adjustment, *after]


def _usefulness(panel: Panel, reference: Panel | None) -> Section:
    auc = privacy.metrics(panel)["auc"].value
    lead = "The ranking cannot be measured on these cases."
    if auc is not None:
        before = f", against {value(reference, 'auc')} in the reference" if reference else ""
        lead = (
            f"Given one case with the event and one without, the model ranks them rightly "
            f"{auc:.0%} of the time: an AUC of {auc:.2f} ({panel.auc_band}){before}."
        )
    worse = rivals(panel) if privacy.table(panel, "decision_curve") else []
    blocks: list[Block] = [
        Chart(
            "ROC curve",
            "The nearer to the top left corner, the better the ranking.",
            lead,
            partial(charts.plot_roc, panel, reference),
        ),
        Chart(
            "Precision and recall",
            "Higher is better. It also falls when the event becomes rarer.",
            f"Average precision is {value(panel, 'average_precision')}.",
            partial(charts.plot_precision_recall, panel, reference),
        ),
        Chart(
            "Decision curve",
            "The model is worth acting on at thresholds where its line is above both others.",
            " ".join(worse) or "No blanket policy was found to beat the model at any threshold.",
            partial(charts.plot_decision_curve, panel),
        ),
        *_table(
            "At the decision thresholds",
            privacy.table(panel, "thresholds"),
            {
                "threshold": ("Threshold", percent),
                "share_flagged": ("Flagged", percent),
                "sensitivity": ("Sens.", percent),
                "specificity": ("Spec.", percent),
                "ppv": ("PPV", percent),
                "net_benefit": ("Benefit", lambda share: _tenths(share and share * 1000)),
            },
            "Benefit is true positives per 1,000 cases, net of the harm of false ones. "
            f"A threshold that sets apart {privacy.TOO_FEW} is left out. " + " ".join(worse),
        ),
    ]
    return Section("ranking", "Ranking and usefulness", lead, blocks)


def _table(
    title: str, columns: Columns, shown: Mapping[str, tuple[str, Show]], caption: str
) -> list[Table]:
    """A table of those columns that exist; none if there are none."""
    cells = {
        f">{heading}": [show(None if np.isnan(cell) else float(cell)) for cell in columns[key]]
        for key, (heading, show) in shown.items()
        if key in columns
    }
    if "highest" in shown and cells:
        # The top group's bound would be one person's score.
        cells[f">{shown['highest'][0]}"][-1] = "the top"
    rows = list(zip(*cells.values(), strict=True))
    return [Table(title, list(cells), rows, caption)] if rows else []


def _whole(figure: float | None) -> str:
    return number(None if figure is None else round(figure))


def _tenths(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:z,.1f}"
