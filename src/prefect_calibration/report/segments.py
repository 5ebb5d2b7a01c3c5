"""Builds the report's sections on segments.

They show each segment's status over time, compare the segments' metrics, and describe the features
of the rows with the highest scores.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import groupby, product
from typing import NamedTuple

from prefect_calibration.assessment import privacy
from prefect_calibration.config import Monitor
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.series import ALL, OVERALL, Series
from prefect_calibration.core.small_groups import is_small, small_group_note, too_few
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, SegmentStatus
from prefect_calibration.core.windows import Window
from prefect_calibration.families import FAMILIES
from prefect_calibration.report.charts import feature_name, plot_features
from prefect_calibration.report.data import ReportData
from prefect_calibration.report.inline_charts import (
    Axis,
    Forest,
    ForestPoint,
    ForestRow,
    curves_block,
)
from prefect_calibration.report.page import (
    Block,
    Chart,
    Legend,
    Note,
    Section,
    StatusRun,
    Strip,
    Strips,
)
from prefect_calibration.results.tables import Table, describe_case_counts
from prefect_calibration.stats.features import Contrast
from prefect_calibration.stats.paired import outliers
from prefect_calibration.text.formatting import (
    format_day,
    format_effect_size,
    format_interval,
    format_number,
    format_percent,
    format_ratio,
    format_span,
    join_names,
    pluralise,
)
from prefect_calibration.text.labels import STATUS_LABELS, THRESHOLD_METRIC_LABELS

MAX_SEGMENTS_SHOWN = 60
MAX_FEATURES_SHOWN = 8
MAX_FEATURES_PER_SEGMENT = 3

_THRESHOLD_METRICS = ("share_flagged", "sensitivity", "ppv")
_REPEATED_SCORES_NOTE = (
    "The intervals and tests allow for people who are scored more than once. The share flagged "
    "has no interval, because a person's scores can be alike however far apart they are."
)


def segments_section(contents: ReportData) -> Section:
    """Return the section that shows each segment's status in each window, worst segment first.

    The section also shows which features distinguish the highest-scoring tenth of the rows.
    """
    others = {name: statuses for name, statuses in contents.status_history.items() if name != ALL}
    ranked = sorted(
        (name for name in others if not contents.disclosure.is_small_segment(name)),
        key=lambda name: (*_severity_key(others[name]), name),
    )
    shown = ranked[:MAX_SEGMENTS_SHOWN]
    windows = [window_status.window for window_status in contents.status_history[ALL]]
    strips = [status_strip(name, contents.status_history[name], windows) for name in (ALL, *shown)]
    used_statuses = {run.status for each in strips for run in each.runs}
    blocks: list[Block] = [
        Legend(
            {
                f"cell {status}": label
                for status, label in STATUS_LABELS.items()
                if status in used_statuses
            }
        ),
        Strips(
            strips,
            len(windows),
            format_day(windows[0].start),
            format_day(windows[-1].end - timedelta(days=1)),
        ),
    ]
    if suppressed := len(others) - len(ranked):
        blocks.append(Note(f"Not shown: {pluralise(suppressed, 'segment')} of {too_few()}."))
    if len(ranked) > len(shown):
        blocks.append(Note(f"These are the worst {len(shown)} of {len(ranked):,} segments."))
    lead = "This monitor has no segments, so an error in one group could be hidden by the others."
    # A multiclass model has a status bar for each class of each segment, but incidents only for
    # segments. The division removes the classes from the count.
    segment_count = (
        len(contents.status_history) // (len(contents.monitor.predictions.classes) + 1) - 1
    )
    if segment_count > 0:
        incidents = contents.incidents if contents.period else contents.open_incidents
        alarmed = len(
            {i.segment for i in incidents if i.kind in CALIBRATION_KINDS and not i.withdrawn}
            - {ALL}
        )
        lead = (
            f"Each segment is judged on its own, {contents.monitor.window} by "
            f"{contents.monitor.window}; the worst come first. Drift or miscalibration "
            f"{'was' if contents.period else 'is'} open in {alarmed or 'none'} "
            f"of the {segment_count:,}."
        )
    return Section(
        "segments",
        "Segments",
        lead,
        [*blocks, *_feature_blocks(contents), *_segment_features_table(contents, shown)],
    )


def _severity_key(statuses: Sequence[SegmentStatus]) -> tuple[int, ...]:
    """Return a sort key that puts the segment with the worst history of statuses first.

    Segments are sorted by their latest status. Ties are broken by the number of windows with the
    status `drift` or `miscalibrated`, and then by the number with the status `watch`.
    """
    counts = Counter(window_status.status for window_status in statuses)
    alarms = counts["drift"] + counts["miscalibrated"]
    return list(STATUS_LABELS).index(statuses[-1].status), -alarms, -counts["watch"]


def status_strip(name: str, history: Sequence[SegmentStatus], windows: Sequence[Window]) -> Strip:
    """Return the bar that shows one segment's status in each of `windows`."""
    statuses: dict[Window, str] = {
        window_status.window: window_status.status for window_status in history
    }
    runs = []
    for status, group in groupby(windows, lambda window: statuses.get(window, "absent")):
        run = list(group)
        label = STATUS_LABELS.get(status, "Not seen yet")
        runs.append(
            StatusRun(
                status, len(run), f"{label}: {format_span(Window(run[0].start, run[-1].end))}"
            )
        )
    counts = Counter(statuses.values())
    summary = "; ".join(
        f"{STATUS_LABELS[s]} in {pluralise(n, 'window')}" for s, n in counts.items()
    )
    return Strip("All cases" if name == ALL else name, history[-1].status, summary, runs)


def _segment_features_table(contents: ReportData, names: Sequence[str]) -> list[Block]:
    """Return a list with one table of the features that go with high scores in each segment.

    Within each segment, the 10% of rows with the highest scores are compared with the other rows,
    and the features that differ most are listed. A categorical feature is listed only once, with
    the category that differs most. If no difference can be shown, an empty list is returned.
    """

    def describe(contrast: Contrast) -> str:
        show = format_number if contrast.level is None else format_percent
        return f"{feature_name(contrast)}: {show(contrast.top)} against {show(contrast.rest)}"

    rows = []
    for name in names:
        safe = privacy.safe_contrasts(contents.segment_features.get(name, ()))
        strongest: dict[str, Contrast] = {}
        for contrast in (
            contrast
            for contrast in safe
            if contrast.top is not None and contrast.top != contrast.rest
        ):
            strongest.setdefault(contrast.feature, contrast)
        if strongest:
            rows.append(
                [name, "; ".join(map(describe, [*strongest.values()][:MAX_FEATURES_PER_SEGMENT]))]
            )
    caption = (
        "Each segment's own highest tenth is compared with its other rows, with the largest "
        "difference first. Only windows in which the segment had 100 rows are included."
    )
    title = f"What sets {contents.monitor.family.terminology.top_tenth} apart, in each segment"
    return [Table(title, ["Segment", "Features"], rows, caption, is_wide=True)] if rows else []


def _feature_blocks(contents: ReportData) -> list[Block]:
    """Return a chart and a table of how the highest-scoring 10% of rows differ in each feature.

    Those rows are compared with the other 90%. If no feature can be shown, the result is a note
    that says why. For a monitor without features, it is an empty list.
    """
    if not contents.features or not contents.current:
        return []
    safe = privacy.safe_contrasts(contents.features)
    shown = [each for each in safe if each.top is not None][:MAX_FEATURES_SHOWN]
    notes = [
        f"{feature_name(c)} is not described: {c.reason}."
        for c in safe
        if c.level is None and c.top is None
    ]
    if suppressed := len(contents.features) - len(safe):
        notes.append(f"Withheld: {pluralise(suppressed, 'value')} held by {too_few()} in a group.")
    if not shown:
        return [Note(" ".join(notes))]
    reference_differences = {
        (each.feature, each.level): each.difference
        for each in privacy.safe_contrasts(contents.reference_features)
    }
    rows = [
        [
            feature_name(each),
            *map(format_number if each.level is None else format_percent, (each.top, each.rest)),
            format_ratio(each.difference),
            format_ratio(reference_differences.get((each.feature, each.level))),
        ]
        for each in shown
    ]
    chart = Chart(
        f"What sets {contents.monitor.family.terminology.top_tenth} apart",
        "A longer bar is a larger difference. It describes the group; it does not show a cause.",
        f"The largest difference is in {rows[0][0]}: {rows[0][1]} against {rows[0][2]}.",
        partial(plot_features, shown),
        height=0.7 + 0.34 * len(shown),
        left_margin=0.2,
    )
    caption = (
        f"Means and shares, {format_span(contents.current.span)}. The last two columns give their "
        "standardised difference, now and in the reference."
    )
    table = Table(
        "The same in figures",
        ["Feature", ">Highest tenth", ">The rest", ">Std. diff.", ">In the reference"],
        rows,
        " ".join([caption, *notes]),
    )
    return [chart, table]


class ComparedMetric(NamedTuple):
    """Identifies one metric on which segments are compared.

    Attributes:
        threshold: The decision threshold, for a metric such as sensitivity that needs one.
        class_name: The class of a multiclass model that the metric is about, or None for the model
            as a whole.
    """

    metric: str
    threshold: float | None = None
    class_name: str | None = None

    def select_panel(self, panel: Panel) -> Panel:
        """Return the panel of this metric's class, or `panel` itself if the metric has no class."""
        return _class_panel(panel, self.class_name)

    def estimate_from(self, panel: Panel, *, people_repeat: bool) -> Estimate:
        """Return this metric's estimate from a panel, suppressed if it would reveal a small group.

        Args:
            people_repeat: Whether a person can be scored more than once. If so, the metric
                `share_flagged` is returned without a standard error or interval, because they would
                ignore the correlation between one person's scores.
        """
        estimate = privacy.safe_estimate(self.select_panel(panel), self.metric, self.threshold)
        if people_repeat and self.metric == "share_flagged":
            # The design effect is estimated from outcomes, so it does not cover the correlation
            # between one person's scores.
            return replace(estimate, se=None, lower=None, upper=None)
        return estimate


Estimates = Mapping[Series, Mapping[ComparedMetric, Estimate]]
Outliers = set[tuple[Series, ComparedMetric]]
"""The (segment, metric) pairs in which a segment differs significantly from the others."""


def segment_comparison_sections(contents: ReportData) -> list[Section]:
    """Return a list with the one section that compares the segments' metrics in forest plots.

    The list is empty if no segment other than `all` is large enough to show.
    """
    if not contents.current:
        return []
    monitor, span, all_panels = contents.monitor, contents.current.span, contents.segment_panels
    panels = {
        s: panel for s, panel in all_panels.items() if panel.rows and not is_small(panel.rows)
    }
    if OVERALL not in panels or len(panels) < 2:
        return []
    estimates, outlier_pairs = compare_segments(monitor, panels)
    differing = {series for series, _ in outlier_pairs}
    ranked = sorted(
        panels.keys() - {OVERALL}, key=lambda s: (s not in differing, -panels[s].rows, s.name)
    )
    shown = [OVERALL, *sorted(ranked[:MAX_SEGMENTS_SHOWN], key=lambda series: series.name)]
    shown_panels = {series: panels[series] for series in shown}
    # Only the plot of the threshold nearest to the event rate starts expanded.
    event_rate = panels[OVERALL].metrics["mean_outcome"].value or 0
    unreached = [at for at in monitor.chosen_thresholds if _flags_nobody(panels[OVERALL], at)]
    reached = [at for at in monitor.chosen_thresholds if at not in unreached]
    main_threshold = min(reached, key=lambda at: abs(at - event_rate), default=None)
    forests = []
    groups = [
        group for group in _metric_groups(monitor, panels) if group[0].threshold not in unreached
    ]
    for metrics in sorted(
        groups, key=lambda group: group[0].threshold not in (None, main_threshold)
    ):
        is_open = metrics[0].threshold in (None, main_threshold)
        if metrics[0].class_name is not None:
            is_open = any(metric in metrics for _, metric in outlier_pairs)
            is_open |= metrics[0].class_name == contents.target
        forests.append(
            _forest_plot(
                metrics, shown_panels, estimates, outlier_pairs, not (is_open or contents.period)
            )
        )
    blocks: list[Block] = [_forest_legend(forests), *forests]
    notes = [
        "Each segment is compared with the others of its column, and a 5% chance of any false "
        "finding is shared between all the comparisons.",
        _REPEATED_SCORES_NOTE
        if monitor.predictions.person_columns
        else "The cases are treated as independent.",
    ]
    if any(group[0].threshold for group in groups):
        notes.append(
            "Segments with different risks are flagged at different rates even by a perfect "
            "model." + small_group_note(" A threshold that would single out {} is withheld.")
        )
    if unreached:
        notes.append(f"Nobody is flagged at a risk of {min(unreached) * 100:g}% or more.")
    if suppressed := sum(is_small(panel.rows) for panel in all_panels.values()):
        notes.append(f"Not shown: {pluralise(suppressed, 'segment')} of {too_few()}.")
    if empty := sum(not panel.rows for panel in all_panels.values()):
        notes.append(
            f"Not shown: {pluralise(empty, 'segment')} with no usable data in this period."
        )
    if len(ranked) > MAX_SEGMENTS_SHOWN:
        notes.append(
            f"Shown: {MAX_SEGMENTS_SHOWN} of {len(ranked):,}; those that differ, then the largest."
        )
    if any(map(privacy.must_suppress, shown_panels.values())):
        notes.append(f"A dash withholds a figure that would single out {too_few()}.")
    # The page has given the figures of all cases already.
    named = {
        series.name: _class_panel(panel, contents.target)
        for series, panel in shown_panels.items()
        if not series.is_overall
    }
    blocks += [Note(" ".join(notes)), curves_block(named, "segment")]
    small = [s for s in ranked if s not in differing and not _has_enough_data(panels[s])]
    counts = describe_case_counts(panels[OVERALL])
    lead = f"{format_span(span)}: {counts}. {_describe_outliers(panels, outlier_pairs)}"
    lead += f" Too small to tell: {_list_names(small)}." if small else ""
    return [Section("fairness", "Segments compared", lead, blocks)]


def _class_panel(panel: Panel, name: str | None) -> Panel:
    """Return the panel of a class within a segment, which is withheld if the segment is."""
    own = panel.classes.get(name or "", panel)
    return replace(own, is_withheld=own.is_withheld or panel.is_withheld)


def _forest_legend(forests: Sequence[Forest]) -> Legend:
    """Return the legend of some forest plots, with only the marks that they draw."""
    rows = [row for forest in forests for row in forest.rows]
    drawn = {row.css_class for row in rows if any(p.estimate.value is not None for p in row.points)}
    entries = (
        ("dot", "Estimate and 95% interval", drawn - {"small"}),
        ("diamond apart", "Differs beyond chance", "apart" in drawn),
        ("hollow", "Too small to tell", "small" in drawn),
        ("upright dashed", "All cases", "whole" in drawn),
        ("upright dotted", "Ideal", True),
    )
    return Legend({mark: meaning for mark, meaning, is_drawn in entries if is_drawn})


def compare_segments(
    monitor: Monitor, panels: Mapping[Series, Panel]
) -> tuple[Estimates, Outliers]:
    """Estimate each segment's metrics, and find the segments that differ significantly.

    A segment is compared with the other segments of the same column, such as one hospital with the
    other hospitals. For each metric, a z-test compares the segment's estimate with the mean of the
    others' estimates, weighted by their numbers of rows. A significance level of 5% is divided
    equally among all the tests (Bonferroni correction).

    Returns:
        The estimates by segment and metric, and the (segment, metric) pairs that differ.
    """
    metrics = [metric for group in _metric_groups(monitor, panels) for metric in group]
    people_repeat = bool(monitor.predictions.person_columns)
    estimates = {
        series: {
            metric: metric.estimate_from(panel, people_repeat=people_repeat) for metric in metrics
        }
        for series, panel in panels.items()
    }
    # With under a quarter of the data that a reference needs, the intervals are too rough to test.
    tested = {
        metric: [
            s
            for s, panel in panels.items()
            if s.column and _has_enough_data(metric.select_panel(panel), 0.25)
        ]
        for metric in metrics
    }
    alpha, outlier_pairs = 0.05 / max(sum(map(len, tested.values())), 1), set()
    for column, metric in product({series.column for series in panels}, metrics):
        peers = {
            s: (estimates[s][metric], panels[s].rows) for s in tested[metric] if s.column == column
        }
        outlier_pairs |= {(series, metric) for series in outliers(peers, alpha)}
    return estimates, outlier_pairs


def _metric_groups(monitor: Monitor, panels: Mapping[Series, Panel]) -> list[list[ComparedMetric]]:
    """Return the metrics on which segments are compared, as one list for each forest plot.

    There is one plot for the model as a whole, and one for each threshold that the user has set. A
    multiclass model has one for each class instead, because the errors of two classes can cancel
    out in the metrics of the whole model.
    """
    family = monitor.family
    threshold_metrics = [name for name in _THRESHOLD_METRICS if name in family.threshold_metrics]
    names = dict.fromkeys((family.level_metric, "slope", family.discrimination_metric))
    classes = dict.fromkeys(label for panel in panels.values() for label in panel.classes)
    return [
        *(
            [ComparedMetric(name, class_name=label) for name in names]
            for label in classes or [None]
        ),
        *(
            [ComparedMetric(name, at) for name in threshold_metrics]
            for at in monitor.chosen_thresholds
            if threshold_metrics
        ),
    ]


def _flags_nobody(panel: Panel, threshold: float) -> bool:
    """Return whether no case in the panel has a score that reaches the decision threshold."""
    has_flags = "share_flagged" in FAMILIES[panel.kind].threshold_metrics
    return has_flags and privacy.safe_estimate(panel, "share_flagged", threshold).value == 0


def _has_enough_data(panel: Panel, share: float = 1) -> bool:
    """Return whether the panel's sample size is at least `share` times what a reference needs.

    For a model that predicts risks, the sample size is `min(events, non-events)`.
    """
    family = FAMILIES[panel.kind]
    return family.panel_sample_size(panel) >= family.min_sample_size * share


def _metric_label(panel: Panel, metric: ComparedMetric) -> str:
    family = FAMILIES[metric.select_panel(panel).kind]
    return (
        THRESHOLD_METRIC_LABELS[metric.metric]
        if metric.threshold
        else family.metric_displays[metric.metric].label
    )


def _forest_plot(
    metrics: Sequence[ComparedMetric],
    panels: Mapping[Series, Panel],
    estimates: Estimates,
    outlier_pairs: Outliers,
    is_collapsed: bool,
) -> Forest:
    """Return a forest plot with a row for each segment and a column for each of `metrics`.

    Args:
        metrics: The metrics to plot, which must share one threshold and one class.
        outlier_pairs: The (segment, metric) pairs to highlight as significantly different.
        is_collapsed: Whether the plot is collapsed until the reader opens it.
    """
    _, threshold, of_class = metrics[0]
    overall = panels[OVERALL]
    family = FAMILIES[metrics[0].select_panel(overall).kind]

    def format_value(value: float | None) -> str:
        return format_percent(value) if threshold or value is None else format_effect_size(value)

    rows = []
    for series, panel in panels.items():
        segment_estimates, class_panel = estimates[series], metrics[0].select_panel(panel)
        points = [
            ForestPoint(
                segment_estimates[m],
                format_value(segment_estimates[m].value),
                format_interval(segment_estimates[m], format_value),
                (series, m) in outlier_pairs,
            )
            for m in metrics
        ]
        conclusion, css_class = "No clear difference", ""
        if series.is_overall:
            conclusion, css_class = "", "whole"
        elif any(point.is_outlier for point in points):
            conclusion, css_class = "Differs beyond chance", "apart"
        elif privacy.must_suppress(class_panel):
            conclusion, css_class = "Withheld", "small"
        elif not _has_enough_data(class_panel) or not any(point.interval for point in points):
            conclusion, css_class = "Too small to tell", "small"
        rows.append(
            ForestRow(
                _display_name(series),
                # A class's count in each segment would let a reader subtract in two directions.
                describe_case_counts(panel if of_class is None else replace(panel, events=None)),
                conclusion,
                css_class,
                points,
            )
        )
    columns = []
    for index, metric in enumerate(metrics):
        ideal = None if threshold else family.metric_displays[metric.metric].ideal
        # The axis ignores the wide intervals of small segments, which would squash the others.
        column_estimates = [(row.points[index].estimate, row.css_class == "small") for row in rows]
        axis_values = [
            v
            for e, is_small in column_estimates
            for v in (e.value, *([] if is_small else [e.lower, e.upper]))
        ]
        axis = Axis.covering([v for v in (*axis_values, ideal) if v is not None], bool(threshold))
        columns.append((_metric_label(overall, metric), axis, ideal))
    title = (
        f"Flagged at a risk of {threshold * 100:g}% or more"
        if threshold
        else "Calibration and discrimination"
    )
    if of_class is not None:
        title = f"The class {of_class}, against the rest"
    return Forest(title, columns, rows, is_collapsed)


def _describe_outliers(panels: Mapping[Series, Panel], outlier_pairs: Outliers) -> str:
    """Return sentences that name, for each metric, the segments that differ significantly."""
    by_label: dict[str, set[Series]] = {}
    for series, metric in sorted(
        outlier_pairs,
        key=lambda pair: (bool(pair[1].threshold), pair[1].class_name or "", pair[1].metric),
    ):
        label = _metric_label(panels[series], metric)
        label += "" if metric.class_name is None else f" of the class {metric.class_name}"
        by_label.setdefault(label, set()).add(series)
    sentences = [
        f"{label} differs beyond chance in {_list_names([*differing])}."
        for label, differing in by_label.items()
    ]
    return " ".join(sentences) or "No segment was found to differ from the others beyond chance."


def _list_names(segments: Sequence[Series]) -> str:
    return join_names(sorted(series.name for series in segments), 3)


def _display_name(series: Series) -> str:
    return "All cases" if series == OVERALL else series.name
