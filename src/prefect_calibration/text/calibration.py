"""Writes the phrases that describe calibration errors and their causes.

It also formats the tables of calibration by segment, by class and by distinct score.
"""

from collections.abc import Mapping, Sequence
from datetime import date
from itertools import groupby
from typing import NamedTuple

from prefect_calibration.core.evidence import CalibrationEvidence, Cause, Evidence
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.window_data import MISSING_BIN, OTHER_BIN, Bins
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family
from prefect_calibration.text.formatting import (
    MAX_LISTED_NAMES,
    NumberFormatter,
    format_comparable,
    format_count,
    format_interval,
    format_number,
    format_p_value,
    format_percent,
    format_ratio,
    format_span,
    join_names,
    outcome_formatter,
    prefix_with_label,
)

REVERSED_SCORES_NOTE = (
    "The scores look like the risk of the other class, 1 - p: they rank the outcomes backwards. "
    "Check predictions.value, and which outcome counts as the event."
)
"""The explanation for scores that seem to predict the opposite outcome."""
EXPOSURE_NOTE = (
    "The predictions look like expected totals that already include the exposure, so it is counted "
    "twice. Give predictions per unit of exposure, or leave the exposure out."
)
"""The explanation for a rate model's scores that seem to be multiplied by the exposure."""
HINDSIGHT_NOTE = (
    "predictions.repeats selects each id's score with hindsight, so even a perfect model would "
    "not match these outcomes. Only a change from the reference is judged. To judge the scores "
    "themselves, set repeats to first or all."
)
"""The explanation for scores that `predictions.repeats` selected with hindsight."""
RATE_MODEL_HINT = (
    "No value is negative and most outcomes are 0, as with claims. Consider kind: rate, which "
    "judges actual over expected, and corrects by a factor."
)
"""The suggestion for a regression whose data look like those of a rate model."""

P_VALUES_NOTE = (
    "Both p-values are one-sided, and a small one means that risk is understated. They treat "
    "different people as independent, and are not corrected for the number of tests in this table."
)
"""The note that explains the Jeffreys and binomial p-values in a table."""
_TEST_HEADINGS = {"jeffreys_p": "Jeffreys p", "binomial_p": "Binomial p"}
UNSEEN_CATEGORY_LABEL = "new or rare"
"""The label for the categories of a text feature that were absent or rare in the reference."""
_OTHER_ROWS_SENTENCES = {
    "calibrated": "The other rows are calibrated.",
    "unclear": "The data do not show whether the other rows are within the tolerance.",
    "unchanged": "The other rows are off too, but not clearly more than in the reference.",
    "off": "The other rows are off too, but less.",
    None: "No rows are left to compare them with.",
}
NO_FEATURE_MOVED = "No listed feature stands out."
BROKEN_INPUT_NOTE = "That looks like a broken input."


def treatment_hint(risk: float) -> str:
    """Return the hint for a model that overstates risk only at scores of `risk` and above.

    The hint says that people with those scores may be getting a treatment that prevents events.
    """
    return (
        f"Risk is overstated only from about {format_percent(risk)} up. This can happen when "
        "people above a threshold are treated. If they are, mark them in predictions.treated."
    )


def assumption_note(number: int) -> str:
    """Return the caveat for figures that the monitor computed by correcting raw scores itself."""
    return f"These figures assume that recalibration {number} is served."


def predicted_versus_observed(family: Family, predicted: float, observed: float) -> str:
    """Return the phrase "predicts X where Y is observed", for a mean prediction and outcome."""
    predicted_text, observed_text = format_comparable(family, predicted, observed)
    return f"predicts {predicted_text}{family.terminology.unit} where {observed_text} is observed"


def describe_intercept_error(
    family: Family, predicted: float, observed: float, when: str = ""
) -> str:
    """Return a clause that says whether the model predicts too much or too little on average.

    The clause includes the mean prediction and the mean outcome.

    Args:
        when: Words that give the period of those means, if the sentence does not already.
    """
    verb = "overstates" if predicted > observed else "understates"
    means = predicted_versus_observed(family, predicted, observed)
    return f"the model {verb} {family.terminology.subject}: {when}it {means}"


def describe_slope_error(is_steep: bool) -> str:
    """Return a clause that describes a calibration slope above 1 (`is_steep`) or below 1."""
    problem = "not extreme enough" if is_steep else "too extreme"
    return f"the model's high and low predictions are {problem}"


def prefix_with_class(name: str, text: str) -> str:
    """Prefix a sentence with the class that it is about."""
    return prefix_with_label(f"For the class {name}", text)


def as_sentence(text: str) -> str:
    """Turn a clause into a sentence, with a capital letter and a full stop."""
    return f"{text[0].upper()}{text[1:].removesuffix('.')}."


class CalibrationRow(NamedTuple):
    """Holds one row of a calibration table, for a segment, a class or a distinct score.

    Attributes:
        name: The row's label.
        rows: The number of cases.
        events: The number of events, or None if the outcomes are numbers, as in a regression.
        cells: The formatted values, keyed by column heading.
    """

    name: str
    rows: int
    events: float | None
    cells: dict[str, str]


def rows_by_segment(panels: Mapping[str, Panel]) -> list[CalibrationRow]:
    """Return a calibration table with one row for each segment's panel."""
    return [_table_row(name, panel) for name, panel in panels.items()]


def rows_by_class(panel: Panel) -> list[CalibrationRow]:
    """Return a calibration table with one row for each class of a multiclass model."""
    metrics = ("oe_ratio", "citl", "slope", "auc")
    return [_table_row(name, each, metrics) for name, each in panel.classes.items()]


def rows_by_score(panel: Panel) -> list[CalibrationRow]:
    """Return a calibration table with one row for each distinct score, such as a rating grade.

    The table is empty if all the scores are equal, or if there are too many distinct scores to
    treat them as grades.
    """
    table = panel.tables.get("scores", {})
    rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    if len(rows) < 2:
        return []
    return [
        CalibrationRow(
            f"{row['predicted']:.6g}",
            round(row["rows"] or 0),
            row["events"],
            {
                "Cases": format_number(row["rows"]),
                "Events": format_number(row["events"]),
                "Predicted": format_percent(row["predicted"]),
                "Observed": format_percent(row["observed"]),
                **{
                    heading: format_p_value(row.get(name))
                    for name, heading in _TEST_HEADINGS.items()
                },
            },
        )
        for row in rows
    ]


def rate_totals(panel: Panel) -> tuple[float, float]:
    """Return a rate model's actual total, such as its number of claims, and its expected total."""
    exposure, actual, expected = (
        panel.metrics.get(name, Estimate()).value or 0
        for name in ("exposure", "mean_outcome", "mean_prediction")
    )
    return round(actual * exposure, 9), expected * exposure


def _table_row(name: str, panel: Panel, metrics: tuple[str, ...] = ()) -> CalibrationRow:
    """Format a panel as one row of a calibration table.

    Args:
        metrics: The metrics to show after the mean prediction and mean outcome. The default depends
            on the kind of model.
    """
    family = FAMILIES[panel.kind]
    format_mean = outcome_formatter(family)
    columns: dict[str, tuple[str, NumberFormatter]] = {
        "mean_prediction": ("Predicted", format_mean),
        "mean_outcome": ("Observed", format_mean),
    }
    for metric in metrics or family.segment_metrics:
        heading = _TEST_HEADINGS.get(metric) or family.metric_displays[metric].heading or metric
        columns[metric] = heading, format_p_value if metric in _TEST_HEADINGS else format_ratio
    cells = {"Cases": format_number(panel.rows)}
    if panel.events is not None:
        cells["Events"] = format_number(panel.events)
    if family.has_exposure:
        actual, expected = rate_totals(panel)
        cells["Exposure"] = format_number(panel.metrics.get("exposure", Estimate()).value)
        cells |= {"Expected": format_count(expected), "Actual": format_count(actual)}
        columns = {name: each for name, each in columns.items() if not name.startswith("mean_")}
    for metric, (heading, formatter) in columns.items():
        estimate = panel.metrics.get(metric, Estimate())
        if metric in family.metrics:
            cells[heading] = formatter(estimate.value)
        if family.has_exposure and metric == "oe_ratio":
            cells["95% interval"] = format_interval(estimate, format_ratio)
    return CalibrationRow(name, panel.rows, panel.events, cells)


def describe_bins(bins: Bins, indices: Sequence[int]) -> str:
    """Describe in words the values that fall in the bins with the given indices.

    Adjacent numeric bins are joined into one range.

    >>> numbers, text = Bins((0, 1, 2, 3)), Bins(levels=("a", "b"))
    >>> describe_bins(numbers, [3, 4, 2, 0]), describe_bins(text, [3, 2])
    ('0 to 2, above 3 or missing', 'a or new or rare')
    """
    if bins.levels is not None:
        names = [
            UNSEEN_CATEGORY_LABEL if index == OTHER_BIN else bins.label(index) for index in indices
        ]
    else:
        runs = groupby(bins.display_order, lambda index: (index in indices, index == MISSING_BIN))
        spans = [list(run) for (is_in, _), run in runs if is_in]
        names = [bins.label(span[0], span[-1]) for span in spans]
    if len(names) > MAX_LISTED_NAMES:
        names = [*names[: MAX_LISTED_NAMES - 1], f"one of {len(names) - MAX_LISTED_NAMES + 1} more"]
    return join_names(names, conjunction="or")


def cause_summary(cause: Cause) -> str:
    """Return the cause of a calibration incident in a short sentence, without figures."""
    return f"{_locate_error(cause)}.{f' {BROKEN_INPUT_NOTE}' if cause.broken_input else ''}"


def _locate_error(cause: Cause) -> str:
    share = cause.accounts_for
    quantifier = "Nearly all" if share >= 0.8 else "Most" if share > 0.5 else "Much"
    return f"{quantifier} of the error is in {describe_cause_rows(cause)}"


def cause_text(family: Family, cause: Cause) -> str:
    """Return the sentences that describe the cause of a calibration incident."""
    sentences = [f"{_locate_error(cause)}, which {_describe_shares(cause)}."]
    if cause.predicted is not None and cause.observed is not None:
        sentences.append(
            f"There the model {predicted_versus_observed(family, cause.predicted, cause.observed)}."
        )
    sentences.append(_OTHER_ROWS_SENTENCES[cause.rest])
    if cause.broken_input:
        sentences.append(BROKEN_INPUT_NOTE)
    return " ".join(sentences)


def shift_text(cause: Cause) -> str:
    """Return the sentence that describes the cause of a shift in a feature."""
    if cause.broken_input:
        # The incident's first sentence has given the values and their share.
        return f"That looks like a broken feed of {cause.column}."
    shares = "" if cause.share is None else f", which {_describe_shares(cause)}"
    return f"There are more {describe_cause_rows(cause)}{shares}."


def describe_cause_rows(cause: Cause) -> str:
    """Return the phrase that names a cause's rows, such as "rows where age is above 65"."""
    return f"rows where {cause.column} is {cause.values}"


def no_cause_text(*, has_features: bool, has_segments: bool) -> str:
    """Return the sentence that says that the search for a cause found nothing."""
    searched = " or ".join(["feature"] * has_features + ["segment"] * has_segments)
    return f"No {searched} stands out as the cause."


def with_cause(reasons: Sequence[str], evidence: Evidence, *, dated: bool = False) -> list[str]:
    """Return an incident's reasons, with the description of its cause after the first reason.

    The cause comes early so that a truncated message still includes it.

    Args:
        dated: Whether to say which dates the search for the cause covered. Use this if `reasons`
            may be about later dates, so that the reader does not assume that they are the same.
    """
    first, *later = reasons
    cause = evidence.cause
    text = cause.text if cause else evidence.no_cause
    threshold = evidence.overstated_above if isinstance(evidence, CalibrationEvidence) else None
    if cause and cause.broken_input and threshold is not None:
        # A broken input explains the overstatement, so the guess about treatment is dropped.
        later = [each for each in later if each != treatment_hint(threshold)]
    if cause and dated and cause.start > date.min:
        text = prefix_with_label(f"From the rows of {format_span(cause.span)}", cause.text)
    return [first, *filter(None, [text]), *later]


def _describe_shares(cause: Cause) -> str:
    """Return a phrase that says what share of all the rows a cause's rows make up.

    The phrase also gives their share in the reference, if that is known.
    """
    now = _format_share(cause.share or 0.0)
    if cause.reference_share is None:
        return f"are {now} of the rows"
    return f"were {_format_share(cause.reference_share)} of the reference and are {now} now"


def _format_share(share: float) -> str:
    """Format a share as a whole percentage, or with one decimal if it is near 0% or 100%."""
    return f"{share:.1%}" if 0.002 < min(share, 1 - share) < 0.01 else f"{share:.0%}"
