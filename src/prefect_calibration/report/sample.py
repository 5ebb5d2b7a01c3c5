"""Builds the report's sections that show one sample's metrics, charts and tables.

If there is a reference, its results are shown beside the sample's.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.privacy import Columns
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.small_groups import small_group_note
from prefect_calibration.families import FAMILIES
from prefect_calibration.report import charts
from prefect_calibration.report.data import format_metric
from prefect_calibration.report.page import Block, Chart, Note, Section
from prefect_calibration.results.tables import Table, metrics_table
from prefect_calibration.text.formatting import (
    NumberFormatter,
    format_number,
    format_percent,
    format_ratio,
    outcome_formatter,
)
from prefect_calibration.text.labels import (
    DEFAULT_STRATEGY_LABELS,
    hypothesis_test_rows,
    undefined_metric_notes,
)


def merged_groups_note() -> str:
    """Return the sentence that tells a table's reader that small groups have been merged."""
    return small_group_note(" Neighbouring groups are merged if a count would describe {}.")


def column_table(
    title: str, columns: Columns, formats: Mapping[str, tuple[str, NumberFormatter]], caption: str
) -> list[Table]:
    """Return a list with one table of formatted numbers, or an empty list if there are no rows.

    Args:
        formats: The heading and formatter of each column to show, by column name. A name that is
            missing from `columns` is skipped.
    """
    cells = {
        f">{heading}": [formatter(None if np.isnan(cell) else float(cell)) for cell in columns[key]]
        for key, (heading, formatter) in formats.items()
        if key in columns
    }
    if "highest" in formats and cells:
        # The upper bound of the top group is hidden, because it is one person's score.
        cells[f">{formats['highest'][0]}"][-1] = "the top"
    rows = list(zip(*cells.values(), strict=True))
    return [Table(title, list(cells), rows, caption)] if rows else []


def format_integer(amount: float | None) -> str:
    """Format a number rounded to an integer, or a dash for None."""
    return format_number(None if amount is None else round(amount))


def format_one_decimal(amount: float | None) -> str:
    """Format a number with one decimal place, or a dash for None."""
    return "-" if amount is None else f"{amount:z,.1f}"


def panel_sections(
    panel: Panel, reference: Panel | None, title: str, lead: str, thresholds: Sequence[float]
) -> list[Section]:
    """Return the sections that present a panel's metrics, charts and tables.

    Args:
        title: The title of the first section.
        lead: The opening paragraph of the first section.
        thresholds: The decision thresholds that the user has chosen.
    """
    if privacy.must_suppress(panel):
        return [Section("calibration", title, f"{lead} {privacy.suppression_notice()}")]
    if panel.events is None:
        return _amount_sections(panel, reference, title, lead)
    return [
        _risk_section(panel, reference, title, lead),
        discrimination_section(panel, reference, thresholds),
    ]


def _risk_section(panel: Panel, reference: Panel | None, title: str, lead: str) -> Section:
    """Return the section on calibration, for a model that predicts risks."""
    score_chart = Chart(
        "Scores by outcome",
        "The less the two shapes mirror each other, the better the model tells them apart.",
        f"Predicted risks average {format_metric(panel, 'mean_prediction', format_percent)}, and "
        f"{format_metric(panel, 'mean_outcome', format_percent)} of cases had the event.",
        partial(charts.plot_distribution, panel),
    )
    tests, *group_blocks = hosmer_lemeshow_blocks(panel)
    blocks: list[Block] = [
        _calibration_chart(panel, reference, format_percent),
        score_chart,
        metrics_table(panel, reference),
        tests,
        *_notes(panel),
        *group_blocks,
    ]
    return Section("calibration", title, lead, blocks)


def _scatter_chart(panel: Panel) -> Chart:
    """Return the chart of actual against predicted values, as points or as a 2-D histogram."""
    caption = (
        "A fitted line along the dotted diagonal is ideal. Each point is one case, so share this "
        "chart as you would the data."
    )
    if "points" not in panel.tables:
        hidden = 1 - privacy.safe_density(panel)[1].sum() / max(panel.rows, 1)
        caption = (
            "Darker squares hold more cases; a fitted line along the diagonal is ideal. The "
            "squares at the edges include all more extreme cases."
        ) + small_group_note(f" Squares of {{}} are blank, and hold {hidden:.0%} of the cases.")
    return Chart(
        "Actual against predicted",
        caption,
        f"The fitted line has a slope of {format_metric(panel, 'slope')}, and R² is "
        f"{format_metric(panel, 'r2')}.",
        partial(charts.plot_predicted_actual, panel),
        height=4.0,
    )


def _amount_sections(panel: Panel, reference: Panel | None, title: str, lead: str) -> list[Section]:
    """Return the section on calibration, for a regression or a rate model."""
    family = FAMILIES[panel.kind]
    format_outcome = outcome_formatter(family)
    lead = f"{lead} {family.terminology.means_note}".strip()
    deciles = column_table(
        "By decile of the prediction",
        privacy.safe_table(panel, "deciles"),
        {
            "highest": ("Up to", format_outcome),
            "rows": ("Cases", format_integer),
            "exposure": ("Exposure", format_number),
            "predicted": ("Predicted", format_outcome),
            "observed": ("Actual", format_outcome),
        },
        "The mean prediction and the mean outcome of each group." + merged_groups_note(),
    )
    blocks: list[Block] = [
        *([_scatter_chart(panel)] if family.has_units else []),
        _calibration_chart(panel, reference, format_outcome, height=4.0),
        metrics_table(panel, reference),
        *deciles,
        *_notes(panel),
    ]
    return [Section("calibration", title, lead, blocks)]


def _notes(panel: Panel) -> list[Note]:
    """Return the notes to show below a panel's metrics, including why any metric is undefined."""
    return [Note(text) for text in (*panel.notes, *undefined_metric_notes(panel))]


def _calibration_chart(
    panel: Panel, reference: Panel | None, formatter: NumberFormatter, height: float = 3.3
) -> Chart:
    """Return the calibration chart, which plots observed against predicted by decile."""
    alt_text = "There is too little data to draw."
    if groups := privacy.safe_table(panel, "deciles"):
        low, high = (
            [formatter(groups[key][i]) for key in ("predicted", "observed")] for i in (0, -1)
        )
        alt_text = (
            f"The lowest group is predicted {low[0]} and has {low[1]}; "
            f"the highest is predicted {high[0]} and has {high[1]}."
        )
    spline = " The curve is a spline, with a pointwise band." if "curve" in panel.tables else ""
    spline += (
        merged_groups_note()
        if len(groups.get("rows", ())) < len(panel.tables.get("deciles", {}).get("rows", ()))
        else ""
    )
    return Chart(
        "Observed against predicted, by decile",
        "Below the dotted diagonal the model predicts too much; above it, too little. "
        f"Intervals are 95%.{spline}",
        alt_text,
        partial(charts.plot_calibration, panel, reference),
        height,
    )


def hosmer_lemeshow_blocks(panel: Panel) -> list[Block]:
    """Return the table of calibration tests, followed by the details of the Hosmer-Lemeshow tests.

    The details are a table for each test, with the observed and expected events in each band of
    scores, and a chart of how far a cubic recalibration would close the gap between them.
    """
    rows = hypothesis_test_rows(privacy.safe_metrics(panel))
    tests = Table(
        "Tests of calibration",
        ["Test", ">Statistic", ">p"],
        [[name.replace("  ", "Hosmer-Lemeshow, "), *cells] for name, *cells in rows],
        "A small p-value means that chance does not explain the misfit, not that the misfit "
        "matters. With many cases, trivial ones are significant too. The tests treat different "
        "people as independent.",
    )
    common_formats: dict[str, tuple[str, NumberFormatter]] = {
        "highest": ("Risk up to", format_percent),
        "rows": ("Cases", format_integer),
        "events": ("Events", format_integer),
        "weighted_events": ("Weighted events", format_one_decimal),
        "expected": ("Expected", format_one_decimal),
    }
    events = "Weighted events" if "weight" in panel.tables.get("deciles", ()) else "Events"
    deciles = column_table(
        "Hosmer-Lemeshow, by decile of risk",
        privacy.safe_table(panel, "deciles"),
        {**common_formats, "observed": ("Event rate", format_percent)},
        f"{events} should be close to those expected in every row." + merged_groups_note(),
    )
    groups = privacy.safe_table(panel, "equal_events")
    for key in {"expected", "adjusted"} & groups.keys():
        groups[f"{key}_ratio"] = groups[key] / charts.observed_events(groups)
    equal_events = column_table(
        "Hosmer-Lemeshow, by equal expected events",
        groups,
        {
            **common_formats,
            "expected_ratio": ("Before", format_ratio),
            "adjusted_ratio": ("After", format_ratio),
        },
        "Before and After are predicted / observed, without and with the cubic adjustment."
        + merged_groups_note(),
    )
    adjustment = Chart(
        "Before and after a cubic adjustment",
        "Above 1 the model predicts too many events. The cubic is fitted on these same cases, so "
        "it overstates what a recalibration would achieve.",
        "The test's statistic is "
        f"{format_metric(panel, 'hl_equal_events_statistic', format_number)} before the "
        f"adjustment and {format_metric(panel, 'hl_adjusted_statistic', format_number)} after it.",
        partial(charts.plot_adjustment, panel),
    )
    adjusted_table = column_table(
        "Hosmer-Lemeshow, after the adjustment",
        privacy.safe_table(panel, "adjusted"),
        common_formats,
        "The groups are formed again from the adjusted risks." + merged_groups_note(),
    )
    return [tests, *deciles, *equal_events, adjustment, *adjusted_table]


def discrimination_section(
    panel: Panel, reference: Panel | None, thresholds: Sequence[float]
) -> Section:
    """Return the section on discrimination and net benefit, for a model that predicts risks.

    It has the ROC, precision-recall and decision curves, and a table of the metrics at each
    of the given decision thresholds.
    """
    auc = privacy.safe_metrics(panel)["auc"].value
    lead = "Discrimination cannot be measured on these cases."
    if auc is not None:
        reference_clause = (
            f", against {format_metric(reference, 'auc')} in the reference" if reference else ""
        )
        lead = (
            "Given one case with the event and one without, the model ranks them correctly "
            f"{auc:.0%} of the time: an AUC of {auc:.2f} ({panel.auc_band}){reference_clause}."
        )
    warnings, table = _net_benefit_warnings(panel), privacy.safe_table(panel, "thresholds")
    blocks: list[Block] = [
        Chart(
            "ROC curve",
            "The nearer to the top left corner, the better the discrimination.",
            lead,
            partial(charts.plot_roc, panel, reference),
        ),
        Chart(
            "Precision and recall",
            "Higher is better. It also falls when the event becomes rarer.",
            f"Average precision is {format_metric(panel, 'average_precision')}.",
            partial(charts.plot_precision_recall, panel, reference),
        ),
        Chart(
            "Decision curve",
            "The model is worth acting on at thresholds where its line is above both others.",
            " ".join(warnings)
            or (
                "Neither treating everyone nor treating nobody was found to beat the model at any "
                "threshold."
            ),
            partial(charts.plot_decision_curve, panel),
        ),
        *column_table(
            "At the decision thresholds",
            {key: column[np.isin(table["threshold"], thresholds)] for key, column in table.items()},
            {
                "threshold": ("Threshold", format_percent),
                "share_flagged": ("Flagged", format_percent),
                "sensitivity": ("Sens.", format_percent),
                "specificity": ("Spec.", format_percent),
                "ppv": ("PPV", format_percent),
                "net_benefit": (
                    "Benefit",
                    lambda share: format_one_decimal(share and share * 1000),
                ),
            },
            "Benefit is true positives per 1,000 cases, net of the harm of false ones. "
            + small_group_note("A threshold that would single out {} is left out. ")
            + " ".join(warnings),
        ),
    ]
    return Section("ranking", "Discrimination and usefulness", lead, blocks)


def _net_benefit_warnings(panel: Panel) -> list[str]:
    """Return sentences that name the decision thresholds at which the model is not worth using.

    At those thresholds, treating everyone or treating nobody has a higher net benefit than the
    model. Thresholds that are not plotted on the report's decision curve are left out.
    """
    thresholds = privacy.safe_table(panel, "decision_curve").get("threshold", np.empty(0))
    sentences = []
    for name, policy in DEFAULT_STRATEGY_LABELS.items():
        spans = privacy.safe_table(panel, name)
        ranges = [
            " to ".join(f"{at * 100:g}%" for at in np.unique(inside[[0, -1]]))
            for low, high in zip(spans.get("lowest", ()), spans.get("highest", ()), strict=True)
            if len(inside := thresholds[(thresholds >= low) & (thresholds <= high)])
        ]
        if ranges:
            sentences.append(
                f"On these cases the model does worse than {policy} at {', '.join(ranges)}."
            )
    return sentences
