"""Builds the report's sections that compare predictions with outcomes, group by group.

A group is a segment, a class of a multiclass model, or a grade of the score. Each group's figures
are held in a `CalibrationRow`.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.grades import (
    AMBER_BELOW,
    RED_BELOW,
    as_rating_scale,
    by_column,
    traffic_light,
)
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.small_groups import is_small, too_few
from prefect_calibration.core.verdicts import UNUSABLE_STATUSES, WindowResult
from prefect_calibration.families import FAMILIES
from prefect_calibration.report import timeline
from prefect_calibration.report.data import ReportData, describe_means, result_for_class
from prefect_calibration.report.inline_charts import curves_block
from prefect_calibration.report.page import Block, Chart, Section
from prefect_calibration.results.tables import Table, describe_case_counts, metrics_table
from prefect_calibration.text.calibration import (
    P_VALUES_NOTE,
    CalibrationRow,
    rows_by_class,
    rows_by_score,
    rows_by_segment,
)
from prefect_calibration.text.formatting import format_span

_COLUMNS_WITHOUT_OUTCOMES = ("Cases", "Exposure", "Predicted", "Expected", "Light")
"""The table columns that reveal no count of outcomes, and so are shown even in a withheld row."""
_LIGHTS_NOTE = (
    f"A light is amber if the Jeffreys p-value is below {AMBER_BELOW:g}, and red below "
    f"{RED_BELOW:g}: the grade then has more events than its risk explains. "
)
MAX_WINDOWS_LISTED = 12


def back_test_sections(panel: Panel, period: str = "") -> list[Section]:
    """Return a list with the section that compares predictions with outcomes (the back-test).

    The section has a table for each segment column, and one for the distinct scores unless those
    are a segment column already. Grades come first, in order of risk, each with a traffic light.

    Args:
        panel: The whole sample, as `privacy.protect` returns it.
        period: The days that the sample covers, in words.
    """
    grade_tables, other_tables = [], []
    for column, segments in by_column(panel.segments).items():
        grades = as_rating_scale(segments)
        rows = rows_by_segment(grades or segments)
        hidden = {name for name, each in segments.items() if privacy.must_suppress(each)}
        if grades:
            p_values = (each.metrics["jeffreys_p"].value for each in grades.values())
            grade_tables += group_table(
                f"By {column}", "Grade", _with_lights(rows, p_values), hidden
            )
        else:
            other_tables += group_table(f"By {column}", "Segment", rows, hidden)
    if not grade_tables and (rows := rows_by_score(panel)):
        hidden = {rows[index].name for index in privacy.withheld_scores(panel)}
        rows = _with_lights(rows, panel.tables["scores"].get("jeffreys_p", [None] * len(rows)))
        grade_tables = group_table("By score", "Score", rows, hidden)
    if not (grade_tables or other_tables):
        return []
    lead = f"{period or 'This sample'}: {describe_case_counts(panel)}. "
    if test := panel.metrics.get("jeffreys_p"):
        has_test = test.value is not None
        lead += _LIGHTS_NOTE if grade_tables and has_test else ""
        lead += P_VALUES_NOTE if has_test else f"There are no p-values: {test.reason}."
    lead += FAMILIES[panel.kind].terminology.means_note
    return [Section("back-test", "Back-test", lead.strip(), [*grade_tables, *other_tables])]


def _with_lights(
    rows: Sequence[CalibrationRow], p_values: Iterable[float | None]
) -> list[CalibrationRow]:
    """Put each grade's traffic light first in its row, and drop the AUC within a grade."""
    return [
        row._replace(
            cells={"Light": traffic_light(p), **{k: v for k, v in row.cells.items() if k != "AUC"}}
        )
        for row, p in zip(rows, p_values, strict=True)
    ]


def rate_history_table(contents: ReportData) -> list[Table]:
    """Return a list with the table of a rate model's actual and expected totals by window."""
    usable = [each for each in contents.history if each.verdict.status not in UNUSABLE_STATUSES]
    span, unit = contents.assessment.span, contents.monitor.window
    panels: dict[str, Panel] = {}
    hidden: set[str] = set()
    # The page gives the total of the assessed span, so its windows must protect each other.
    for _, results in groupby(
        usable[-MAX_WINDOWS_LISTED:], lambda each: span and each.verdict.window.start >= span.start
    ):
        part = {format_span(each.verdict.window): each.judged for each in results}
        hidden |= privacy.groups_to_withhold({k: privacy.counts_of(v) for k, v in part.items()}, {})
        panels |= part
    return group_table(f"The latest {unit}s", unit.capitalize(), rows_by_segment(panels), hidden)


def group_table(
    title: str, first_heading: str, groups: Sequence[CalibrationRow], hidden: Container[str]
) -> list[Table]:
    """Return a list with one table that compares predictions with outcomes, group by group.

    A group that is itself small is left out, and the list is empty if no group remains.

    Args:
        groups: The groups, each of which is a segment, a class, a grade or a window.
        hidden: The names of the groups whose outcomes are withheld.
    """
    shown = [group for group in groups if group.rows and not is_small(group.rows)]
    if not shown:
        return []
    rows = [
        [
            group.name,
            *(
                cell if heading in _COLUMNS_WITHOUT_OUTCOMES or group.name not in hidden else "-"
                for heading, cell in group.cells.items()
            ),
        ]
        for group in shown
    ]
    caption = (
        f"A dash withholds outcomes that would single out {too_few()}, by themselves or by "
        "subtraction from the total. A group that is itself so small has no row."
    )
    headings = [first_heading, *(h if h == "Light" else f">{h}" for h in shown[0].cells)]
    is_complete = not any(group.name in hidden for group in groups)
    return [Table(title, headings, rows, "" if is_complete else caption, is_wide=True)]


def class_sections(panel: Panel, history: Sequence[WindowResult] = ()) -> list[Section]:
    """Return the section on each class of a multiclass model, or an empty list for other models.

    The list is also empty if the panel describes a small group.

    Args:
        history: The results by window. If it is given, each class also gets a chart over time.
    """
    if not panel.classes or is_small(panel.rows):
        return []
    hidden = {name for name, each in panel.classes.items() if privacy.must_suppress(each)}
    blocks: list[Block] = [
        *group_table("Each class against the rest", "Class", rows_by_class(panel), hidden),
        curves_block(panel.classes, "class"),
        replace(metrics_table(panel), title="All classes together"),
    ]
    if history:
        for name, class_panel in panel.classes.items():
            if name in hidden:
                continue
            class_history = [result_for_class(result, name) for result in history]
            draw = partial(timeline.plot_means, class_history)
            caption = "The two lines should move together."
            blocks.append(
                Chart(
                    f"The share of {name}",
                    caption,
                    f"Now {describe_means(class_panel)}.",
                    draw,
                    2.2,
                )
            )
    lead = (
        f"From {describe_case_counts(panel)}. Each class is judged against the rest. The risks "
        "sum to 1, so an error in one class shows in the others too, with the sign reversed."
    )
    return [Section("classes", "Classes", lead, blocks)]
