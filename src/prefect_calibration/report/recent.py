"""Builds the report's section on the recent days, whose windows are not yet mature."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import partial
from math import sqrt

import numpy as np
from matplotlib.axes import Axes

from prefect_calibration.assessment.grades import by_column
from prefect_calibration.assessment.privacy import groups_to_withhold
from prefect_calibration.core.series import ALL
from prefect_calibration.core.small_groups import is_small, small_group_note
from prefect_calibration.core.window_data import RecentDay, RecentSummary
from prefect_calibration.report import style
from prefect_calibration.report.data import ReportData
from prefect_calibration.report.page import Block, Chart, Note, Section
from prefect_calibration.results.tables import Table
from prefect_calibration.stats.stability import LARGE_PSI
from prefect_calibration.text.expected import ESTIMATE_CAVEAT, expected_rows
from prefect_calibration.text.formatting import format_day, format_people_count, format_ratio
from prefect_calibration.text.labels import STATUS_LABELS
from prefect_calibration.text.status import describe_recent_days

_MOST_SEGMENTS = 30
DayGroup = list[RecentDay]
"""A run of consecutive days that a chart draws as one bar."""


def recent_sections(contents: ReportData) -> list[Section]:
    """Return a list with the one section on the recent days.

    The list is empty if there are no recent days, or if the report covers a chosen period
    (`contents.period`) instead of the present.
    """
    recent = contents.recent
    if contents.period or not (recent and recent.days):
        return []
    blocks: list[Block] = []
    if incidents := [each for each in contents.open_incidents if each.is_recent]:
        rows = [
            [
                STATUS_LABELS[i.kind],
                contents.disclosure.name_in_sentence(i.segment),
                format_day(i.since),
                " ".join(contents.disclosure.describe_incident(i)),
            ]
            for i in incidents
        ]
        headings = ["Kind", "Segment", "Since", "Finding"]
        anchors = [f"recent-{i.id}" for i in incidents]
        blocks.append(Table("Open", headings, rows, is_wide=True, anchors=anchors))
    if recent.expected and recent.expected_from:
        title = f"Expected from {format_day(recent.expected_from)} on, if calibration holds"
        rows = expected_rows(recent.expected, recent.reference_metrics)
        blocks.append(Table(title, ["Metric", ">Estimate", ">Reference"], rows, ESTIMATE_CAVEAT))
    blocks += [*_recent_charts(recent), *_segment_table(recent), *map(Note, recent.notes)]
    lead = " ".join([*describe_recent_days(recent), "These days have no verdict yet."])
    return [Section("recent", "The latest days", lead, blocks)]


def _recent_charts(recent: RecentSummary) -> list[Chart]:
    """Return three charts of the recent days: predictions per day, PSI, and events so far.

    The PSI is that of the scores. A chart is left out if it has no data. If there are fewer than
    three recent days, there are no charts.
    """
    charts, overall = [], recent.segments[0]
    if len(recent.days) < 3:
        return []
    if volumes := _group_days(
        recent.days, 1, lambda each: (each.rows - each.bad_rows, each.bad_rows)
    ):
        caption = small_group_note("Neighbouring days are merged if a count would describe {}.")
        rows, bad_rows = format_people_count(overall.rows), format_people_count(overall.bad_rows)
        alt_text = f"{rows} in all, of which {bad_rows} are bad."
        charts.append(
            Chart("Predictions a day", caption, alt_text, partial(_draw_volume, volumes), 2.4)
        )
    if psis := [each.psi for each in recent.days if each.psi is not None]:
        caption = (
            "0 means the same distribution as in the reference, and a value above the dotted line "
            "is a large change. A day with few rows can be high by chance."
        )
        lowest, highest, last = map(format_ratio, (min(psis), max(psis), psis[-1]))
        alt_text = f"From {lowest} to {highest}; last {last}."
        draw = partial(_draw_psi, recent.days)
        charts.append(Chart("Scores: the population stability index", caption, alt_text, draw, 2.4))
    group_length = 7 if len(recent.days) <= 120 else 28
    events = _group_days(recent.days, group_length, lambda each: (each.events or 0,))
    if overall.events_due and (events := [g for g in events if sum(d.events_due or 0 for d in g)]):
        caption = (
            "Events are counted by the date of their prediction, so newer days have had less "
            "time. The whiskers show the 95% range that chance explains."
        )
        alt_text = (
            f"{format_people_count(round(overall.events or 0))} seen, and "
            f"{overall.events_due:,.0f} expected."
        )
        charts.append(Chart("Events so far", caption, alt_text, partial(_draw_events, events), 2.4))
    return charts


def _group_days(
    days: Sequence[RecentDay], group_length: int, counts: Callable[[RecentDay], tuple[float, ...]]
) -> list[DayGroup]:
    """Merge consecutive days into groups, so that a chart reveals no count from 1 to 9.

    The groups are returned oldest first. The list is empty if a count is still from 1 to 9 when all
    the days are merged.

    Args:
        group_length: The minimum number of days in a group. The oldest group may be shorter.
        counts: A function that returns one day's counts, such as its number of events. Each count,
            summed over a group's days, will be either 0 or at least 10.
    """

    def is_safe(group: DayGroup) -> bool:
        return not any(map(is_small, np.sum([*map(counts, group)], axis=0)))

    groups: list[DayGroup] = [[]]
    for recent_day in reversed(days):
        if len(groups[-1]) >= group_length and is_safe(groups[-1]):
            groups.append([])
        groups[-1].insert(0, recent_day)
    while len(groups) > 1 and (2 * len(groups[-1]) < group_length or not is_safe(groups[-1])):
        groups[-2:] = [groups[-1] + groups[-2]]
    return groups[::-1] if is_safe(groups[-1]) else []


def _set_up_day_axis(
    ax: Axes, groups: Sequence[DayGroup], label: str
) -> tuple[list[float], list[float]]:
    """Set up a date axis for groups of days, and return the groups' midpoints and widths.

    Returns:
        A list of the midpoints as date ordinals, and a list of the widths in days.
    """
    style.styled_axes(ax, y=label)
    starts = [group[0].day.toordinal() - 0.5 for group in groups]
    first, last = groups[0][0].day.toordinal(), groups[-1][-1].day.toordinal()
    ticks = range(last, first - 1, -max((last - first) // 4, 1))
    labels = [format_day(date.fromordinal(tick)).rpartition(" ")[0] for tick in ticks]
    ax.set_xticks(list(ticks), labels)
    ax.set_xlim(starts[0], starts[-1] + len(groups[-1]))
    widths = [float(len(group)) for group in groups]
    return [start + width / 2 for start, width in zip(starts, widths, strict=True)], widths


def _draw_volume(groups: Sequence[DayGroup], *, ax: Axes) -> None:
    """Draw the mean number of predictions per day for each group of days, with bad rows in red."""
    middles, widths = _set_up_day_axis(ax, groups, "Predictions")
    edges = [middles[0] - widths[0] / 2, *np.add(middles, np.divide(widths, 2))]
    rows, bad = np.array([np.mean([(d.rows, d.bad_rows) for d in g], axis=0) for g in groups]).T
    ax.stairs(rows - bad, edges, fill=True, color=style.BLUE, alpha=0.75, label="Valid")
    if bad.any():
        ax.stairs(rows, edges, baseline=rows - bad, fill=True, color=style.RED, label="Bad")
    style.use_number_ticks(ax.yaxis)
    style.add_legend(ax)


def _draw_psi(days: Sequence[RecentDay], *, ax: Axes) -> None:
    """Draw the PSI of each day's scores, with a line at the value that counts as a large shift."""
    middles, _ = _set_up_day_axis(ax, [[each] for each in days], "PSI")
    values = np.array([each.psi for each in days], dtype=float)
    ax.plot(
        middles,
        values,
        marker=".",
        markersize=4 if len(days) < 100 else 1.5,
        label="Each day",
        **style.CURRENT,
    )
    ax.axhline(LARGE_PSI, label="Large", **style.IDEAL)
    ax.set_ylim(0, 1.1 * max(np.nanmax(values), LARGE_PSI))
    style.add_legend(ax)


def _draw_events(groups: Sequence[DayGroup], *, ax: Axes) -> None:
    """Draw the events observed so far in each group of days, against the number expected by now.

    Each expected number has an error bar of `1.96 * sqrt(expected)` on either side. This is the
    approximate 95% range of a Poisson count.
    """
    middles, widths = _set_up_day_axis(ax, groups, "Events")
    observed = [sum(each.events or 0 for each in group) for group in groups]
    expected = [sum(each.events_due or 0 for each in group) for group in groups]
    ax.bar(middles, observed, np.multiply(widths, 0.9), color=style.BLUE, alpha=0.45, label="Seen")
    whiskers = [[min(1.96 * sqrt(d), d) for d in expected], [1.96 * sqrt(d) for d in expected]]
    ax.errorbar(
        middles,
        expected,
        whiskers,
        fmt="o",
        color=style.INK,
        markersize=3.5,
        linewidth=1,
        label="Expected",
    )
    ax.set_ylim(0)
    style.use_number_ticks(ax.yaxis)
    style.add_legend(ax)


def _protected_counts(counts: Mapping[str, int]) -> dict[str, str]:
    """Format a count for each segment, with a dash for any that is small or would reveal one."""
    hidden = {ALL} if is_small(counts[ALL]) else set()
    for segments in by_column({name: n for name, n in counts.items() if name != ALL}).values():
        hidden |= groups_to_withhold({name: np.array([n]) for name, n in segments.items()}, {})
    return {name: "-" if name in hidden else f"{count:,}" for name, count in counts.items()}


def _segment_table(recent: RecentSummary) -> list[Table]:
    """Return a list with one table that sums up the recent days, with a row for each segment.

    After the segment `all`, the segments are sorted by their number of bad rows and then by the PSI
    of their scores, highest first. The list is empty if the monitor has no segments.
    """
    if len(recent.segments) < 2:
        return []
    overall, *segments = recent.segments
    named = (each for each in segments if not is_small(each.rows))
    shown = sorted(named, key=lambda each: (-each.bad_rows, -(each.psi or 0)))[:_MOST_SEGMENTS]
    bad_rows = _protected_counts({each.segment: each.bad_rows for each in recent.segments})
    events = _protected_counts({each.segment: round(each.events or 0) for each in recent.segments})
    headings = ["Segment", ">Predictions", ">Bad", ">PSI", ">Events", ">Expected"]
    rows = [
        [
            each.segment,
            format_people_count(each.rows),
            bad_rows[each.segment],
            format_ratio(each.psi),
            "-" if each.events is None else events[each.segment],
            "-" if each.events_due is None else f"{each.events_due:,.0f}",
        ]
        for each in (overall, *shown)
    ]
    column_count = 4 if overall.events is None else 6
    more = (
        f" The {len(segments) - len(shown)} with the least change are left out."
        if segments[len(shown) :]
        else ""
    )
    caption = f"The PSI is of the latest week's scores.{more}" + small_group_note(
        " A count is withheld if it would single out {}."
    )
    return [
        Table("By segment", headings[:column_count], [row[:column_count] for row in rows], caption)
    ]
