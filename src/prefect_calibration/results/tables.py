"""Builds the tables that are shared by the terminal, HTML and Markdown outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from prefect_calibration.assessment import privacy
from prefect_calibration.core.decisions import TrialResult
from prefect_calibration.core.panel import Comparison, Estimate, Panel
from prefect_calibration.core.small_groups import is_small, too_few
from prefect_calibration.core.verdicts import ModelComparison
from prefect_calibration.families import FAMILIES, FAMILY_BY_SCALE
from prefect_calibration.families.base import Family
from prefect_calibration.registry.records import RecalibrationRecord
from prefect_calibration.text.formatting import (
    format_interval,
    format_number,
    format_people_count,
    format_percent,
    format_ratio,
    format_span,
    pluralise,
)
from prefect_calibration.text.labels import before_after_labels, displayed_metrics
from prefect_calibration.text.models import format_signed

_METRIC_LABELS = {
    "log_loss": "Log loss",
    "brier": "Brier score",
    "auc": "AUC",
    "gini": "Gini index",
    "r2": "R²",
    "mse": "Mean squared error",
    "deviance": "Mean deviance",
}


@dataclass(frozen=True)
class Table:
    """A table of formatted text that can be rendered in a terminal, as HTML or as Markdown.

    Attributes:
        headings: The column headings. A leading `>` is not shown, and right-aligns the column.
        is_wide: Whether the table takes the full width of an HTML report.
        anchors: The HTML id of each row, if links point to the rows.
    """

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    is_wide: bool = False
    anchors: Sequence[str] = ()

    @property
    def is_prose(self) -> bool:
        """Whether the last column holds sentences, which an HTML report moves on a narrow screen.

        Each row's sentences are then shown below the rest of that row. The last column is assumed
        to hold sentences if it is left-aligned and the table takes the report's full width.
        """
        return self.is_wide and not self.headings[-1].startswith(">")


def metrics_table(panel: Panel, reference: Panel | None = None, *, is_public: bool = True) -> Table:
    """Build a table of a panel's metrics, with the reference's values beside them if given.

    Args:
        is_public: Whether the table is for sharing, as in a report. If so, the metrics of a small
            group are suppressed. If not, they are shown, and the AUC's label also rates its value
            in a word, as in "AUC (acceptable)".
    """
    metrics = privacy.safe_metrics(panel) if is_public else panel.metrics
    reference_metrics = reference and privacy.safe_metrics(reference)
    rows = []
    for name, metric in displayed_metrics(panel).items():
        band = f" ({panel.auc_band})" if name == "auc" and panel.auc_band and not is_public else ""
        row = [
            metric.label + band,
            format_number(metrics[name].value),
            format_interval(metrics[name]),
        ]
        if reference_metrics:
            row.append(format_number(reference_metrics.get(name, Estimate()).value))
        rows.append([*row, "" if metric.ideal is None else str(metric.ideal)])
    value_headings = (
        [">Now", ">95% interval", ">Reference"]
        if reference_metrics
        else [">Value", ">95% interval"]
    )
    return Table("Metrics", ["Metric", *value_headings, ">Ideal"], rows)


def trial_table(evidence: TrialResult) -> Table:
    """Build a table of the metrics in a candidate's trial, without and with the recalibration."""
    panels = evidence.before, evidence.after
    rows = [
        [label, *(format_number(privacy.safe_metrics(each)[name].value) for each in panels)]
        for name, label in before_after_labels(evidence).items()
    ]
    caption = f"From {describe_case_counts(evidence.after)}, {format_span(evidence.span)}."
    gain = evidence.gain
    if gain.value and gain.lower is not None and not is_small(evidence.after.rows):
        loss = FAMILIES[evidence.after.kind].terminology.loss
        change = Estimate(-gain.value, gain.se, -(gain.upper or 0), -gain.lower)
        caption += (
            f" The {loss} changes by {format_number(change.value)} (95% interval "
            f"{format_interval(change)}); lower is better."
        )
    if not evidence.is_exact:
        caption += " The figures come from groups of similar scores, and are approximate."
    return Table("Before and after", ["Metric", ">Before", ">After"], rows, caption)


def definition_tables(record: RecalibrationRecord) -> list[Table]:
    """Build the tables of a recalibration's offsets and of its grades, where it has any."""
    family, tables = FAMILY_BY_SCALE[record.map.scale], []
    if offsets := record.map.offsets:
        rows = [[each.column, each.group, f"{each.offset:+.4g}"] for each in offsets]
        scale = "logit" if family.has_events else "logarithm" if family.has_exposure else "value"
        caption = (
            f"Each offset is added to the {scale} of a group's raw scores. Other values, and "
            "missing ones, get none."
        )
        if steps := replace(record.map, offsets=()).describe():
            caption += f" All scores then get: {steps}."
        tables.append(Table("Offsets", ["Column", "Group", ">Offset"], rows, caption))
    if record.evidence and record.evidence.grades and not record.is_removal:
        format_score = "{:.3%}".format if family.has_events else format_number
        rows = [list(map(format_score, pair)) for pair in record.evidence.grades]
        caption = "The corrected scores are those of rows without an offset." if offsets else ""
        tables.append(Table("Old and new scores", [">Raw score", ">Corrected"], rows, caption))
    return tables


def threshold_crossing_tables(evidence: TrialResult) -> list[Table]:
    """Build a table of the cases that a recalibration would move across each decision threshold.

    Return a list with that one table, or an empty list if the monitor has no thresholds. A row's
    values are suppressed if they would reveal a small group.
    """
    rows = []
    for row in evidence.thresholds:
        shares = [row[key] for key in ("flagged_before", "flagged_after", "up", "down")]
        cells = [
            *map(format_percent, shares),
            *(_format_net_benefit(row, when) for when in ("before", "after")),
        ]
        # The whole row is suppressed, because one hidden value could be recovered from the others.
        sizes = [round(part * evidence.after.rows) for part in shares]
        if any(is_small(min(size, evidence.after.rows - size)) for size in sizes):
            cells = ["-"] * len(cells)
        rows.append([format_percent(row["threshold"]), *cells])
    headings = [">Threshold", ">Flagged before", ">After", ">Cross up", ">Cross down"]
    headings += [">Benefit before", ">After"]
    caption = (
        "Cases that cross a threshold would be treated differently. Benefit is the net benefit "
        f"per 1,000 cases. A row that would single out {too_few()} is withheld."
    )
    table = Table("Who is affected", headings, rows, caption, is_wide=True)
    return [table] if rows else []


def _format_net_benefit(row: dict[str, float], when: str) -> str:
    """Format the net benefit per 1,000 cases, where `when` is "before" or "after" recalibration."""
    return f"{row[f'net_benefit_{when}'] * 1000:z,.1f}"


def difference_table(name: str, comparison: Comparison) -> Table:
    """Build a table of a challenger's metrics minus the champion's, on their shared rows."""
    rows = [
        [
            _METRIC_LABELS.get(metric) or f"Net benefit at {metric.rpartition('_')[2]}",
            format_signed(estimate.value),
            format_interval(estimate, format_signed),
            "higher" if metric.startswith(("auc", "gini", "r2", "net_benefit")) else "lower",
        ]
        for metric, estimate in comparison.difference.items()
    ]
    caption = f"Compared on {format_people_count(comparison.rows)} rows."
    if unscored := comparison.not_scored:
        caption += (
            " Left out for both models, because the challenger has no score: "
            f"{format_people_count(unscored)}."
        )
    headings = ["Challenger minus champion", ">Difference", ">95% interval", ">Better is"]
    return Table(name, headings, rows, caption)


def models_table(family: Family, comparison: ModelComparison) -> Table:
    """Build a table with one row of main metrics for each model version and each challenger."""
    metric_headings = {
        name: metric.heading
        for name, metric in family.metric_displays.items()
        if metric.heading and not metric.is_logarithm
    }
    metric_headings |= {family.loss_metric: family.metric_displays[family.loss_metric].label}

    def format_cells(rows: int, metrics: Mapping[str, Estimate]) -> list[str]:
        values = ((name, metrics.get(name, Estimate()).value) for name in metric_headings)
        return [
            format_people_count(rows),
            *(format_number(x) if k == family.loss_metric else format_ratio(x) for k, x in values),
        ]

    rows = [
        [
            name or "champion",
            format_span(each.span),
            each.status if each.is_in_use else f"replaced ({each.status})",
            *format_cells(each.rows, each.metrics),
        ]
        for name, each in comparison.versions.items()
    ]
    rows += [
        [
            name,
            format_span(span),
            "challenger",
            *format_cells(each.comparison.rows, each.comparison.metrics),
        ]
        for name, each in comparison.challengers.items()
        if (span := each.span)
    ]
    headings = [
        "Model",
        "Period",
        "Status",
        ">Rows",
        *(f">{each}" for each in metric_headings.values()),
    ]
    return Table("Versions", headings, rows, is_wide=True)


def describe_case_counts(panel: Panel) -> str:
    """Return a phrase with a panel's counts, such as "1,200 cases with 85 events".

    The number of events is omitted if it would reveal a small group.
    """
    has_events = panel.events is not None and not privacy.must_suppress(panel)
    events = f" with {pluralise(panel.events or 0, 'event')}" if has_events else ""
    return f"{format_people_count(panel.rows)} cases{events}"
