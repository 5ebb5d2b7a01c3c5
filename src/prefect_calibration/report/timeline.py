"""Charts of one segment's results over time, drawn with Matplotlib.

Every chart suppresses small groups. If too little data remains, the axes say so and no error is
raised.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import cycle, groupby, pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from prefect_calibration.assessment import privacy
from prefect_calibration.core.evidence import CalibrationEvidence
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.small_groups import is_small, min_group
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.verdicts import (
    CALIBRATION_KINDS,
    UNJUDGED_STATUSES,
    UNUSABLE_STATUSES,
    Incident,
    WindowResult,
)
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import MetricDisplay
from prefect_calibration.report.style import (
    AMBER,
    BLUE,
    GREEN,
    GREY,
    IDEAL,
    MUTED,
    PURPLE,
    RED,
    REFERENCE,
    add_legend,
    draw_no_data,
    styled_axes,
    use_number_ticks,
    use_percent_ticks,
)
from prefect_calibration.stats.discrimination import threshold_metric_name
from prefect_calibration.text.labels import THRESHOLD_METRIC_LABELS

_MARKERS = (
    (("reference", "too_few_events"), "o", MUTED, "white", "Reference, or too little data"),
    (("inconclusive",), "o", MUTED, MUTED, "Inconclusive"),
    (("ok",), "o", BLUE, BLUE, "No drift"),
    (("watch",), "^", AMBER, AMBER, "Watch"),
    (CALIBRATION_KINDS, "D", RED, RED, "Incident open"),
)
_MIN_P_VALUE = 1e-6
_MAX_SEPARATE_INTERVALS = 80
"""With more windows than this, intervals are a band and markers are small."""


@dataclass(frozen=True)
class Marks:
    """The things that a chart marks on its time axis.

    Attributes:
        incidents: The incidents to shade. Only `drift` and `miscalibrated` ones are shown.
        changes: The day and label of each new recalibration or model version, drawn as a line.
        notes: The day and text of each note, drawn as a numbered line.
        excluded: The first day of each excluded period, and the day after its last.
        reference_from: The day from which windows are compared with the current reference. A
            chart's reference line, and the tolerance around that line, start on this day.

    Examples:
        >>> from prefect_calibration import Store
        >>> store = Store("monitor.yml")
        >>> marks = Marks(store.incidents(), changes=[(date(2025, 8, 4), "New pathway")])
        >>> ax = plot_means(store.history("all"), marks)
    """

    incidents: Sequence[Incident] = ()
    changes: Sequence[tuple[date, str]] = ()
    notes: Sequence[tuple[date, str]] = ()
    excluded: Sequence[tuple[date, date]] = ()
    reference_from: date = date.min


def window_edges(results: Sequence[WindowResult]) -> Floats:
    """Return the boundaries of the results' windows, as Matplotlib date numbers."""
    return _date_numbers(
        [*(r.verdict.window.start for r in results), results[-1].verdict.window.end]
    )


def window_midpoints(results: Sequence[WindowResult]) -> Floats:
    """Return the midpoint of each result's window, as a Matplotlib date number."""
    edges = window_edges(results)
    return (edges[:-1] + edges[1:]) / 2


def draw_time_axis(ax: Axes, results: Sequence[WindowResult], marks: Marks | None) -> None:
    """Set up the time axis, and draw the incidents, changes, notes and exclusions in `marks`.

    Windows that could not be judged get a hatched background.
    """
    edges, marks = window_edges(results), marks or Marks()
    unjudged, hatched = [], set(UNJUDGED_STATUSES) - {"excluded"}
    for is_unjudged, run in groupby(results, lambda result: result.verdict.status in hatched):
        windows = [result.verdict.window for result in run]
        if is_unjudged:
            unjudged.append((windows[0].start, windows[-1].end))
    _shade_spans(
        ax, unjudged, 0, facecolor="none", edgecolor="#c9cfd6", hatch="////", label="Not judged"
    )
    _shade_spans(ax, marks.excluded, 0, facecolor=GREY, alpha=0.22, label="Excluded")
    _draw_notes(ax, marks.notes, edges)
    end = results[-1].verdict.window.end
    incidents = [
        (i.opened, i.closed or end) for i in marks.incidents if i.kind in CALIBRATION_KINDS
    ]
    _shade_spans(ax, incidents, 0, facecolor=RED, alpha=0.06)
    _shade_spans(ax, incidents, 0.98, facecolor=RED, label="Incident")
    _draw_changes(ax, marks.changes, edges)
    ax.set_xlim(edges[0], max(edges[-1], edges[0] + 4))
    locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    formats = ["%Y", "%b", "%d %b", "", "", ""]
    zeros = ["", "%Y", "%d %b", "%d %b", "", ""]
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(
        ConciseDateFormatter(locator, formats=formats, zero_formats=zeros, show_offset=False)  # type: ignore[no-untyped-call]
    )


def _draw_changes(ax: Axes, changes: Sequence[tuple[date, str]], edges: Floats) -> None:
    """Draw a labelled vertical line at each change, such as a new model version.

    A label that would overlap an earlier one is moved up.
    """
    letter_width, ends = (edges[-1] - edges[0]) / 42, [-np.inf] * 3
    style: dict[str, Any] = {"color": PURPLE, "parse_math": False}
    for when, name in sorted(changes):
        (x,) = _date_numbers([when])
        if edges[0] <= x <= edges[-1]:
            row = 0 if ends[0] <= x else ends.index(min(ends))
            ends[row] = x + letter_width * (len(name[:20]) + 1)
            ax.axvline(x, color=PURPLE, linewidth=1, linestyle="-.")
            transform = ax.get_xaxis_transform()
            ax.annotate(name[:20], (x, 0), (3, 3 + 10 * row), transform, "offset points", **style)


def _draw_notes(ax: Axes, notes: Sequence[tuple[date, str]], edges: Floats) -> None:
    """Draw a numbered vertical line for each note, omitting numbers that would overlap."""
    room, last = (edges[-1] - edges[0]) / 25, -np.inf
    badge = {"boxstyle": "round,pad=0.22", "facecolor": "white", "edgecolor": MUTED, "lw": 0.6}
    style: dict[str, Any] = {"color": MUTED, "size": 7, "ha": "center", "va": "top", "bbox": badge}
    for number, (when, _) in enumerate(notes, 1):
        (x,) = _date_numbers([when])
        ax.axvline(x, color=MUTED, linewidth=0.6, zorder=0.7)
        if x - last >= room:
            ax.text(x, 0.99, str(number), transform=ax.get_xaxis_transform(), **style)
            last = x


def _shade_spans(ax: Axes, spans: Sequence[tuple[date, date]], bottom: float, **style: Any) -> None:
    """Shade each span of days, from the height `bottom` (0 to 1) to the top of the axes."""
    boxes = [[(a, bottom), (a, 1), (b, 1), (b, bottom)] for a, b in map(_date_numbers, spans)]
    if boxes:
        transform = ax.get_xaxis_transform()
        ax.add_collection(
            PolyCollection(boxes, transform=transform, linewidth=0, zorder=0.6, **style),
            autolim=False,
        )


def _date_numbers(days: Iterable[date]) -> Floats:
    return np.asarray(date2num(list(days)), dtype=np.float64)  # type: ignore[no-untyped-call]


def plot_metric(
    results: Sequence[WindowResult],
    metric: str,
    reference: Panel | None = None,
    marks: Marks | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot one metric by window, with its 95% interval, reference value and tolerance.

    Args:
        results: One segment's results, from `Store.history`.
        metric: The name of the metric, such as `citl` or `auc`.
        reference: The segment's panel from `Store.reference`.
        marks: The incidents, changes and notes to mark on the time axis.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> results = Store("monitor.yml").history("all")
        >>> plot_metric(results, "auc").get_ylabel()
        'AUC'
    """
    is_p = metric.endswith("_p")
    if not results:
        return draw_no_data(styled_axes(ax))
    label, ideal, *_ = FAMILIES[results[0].panel.kind].metric_displays.get(
        metric, MetricDisplay(metric)
    )
    ax = styled_axes(ax, y="p-value" if is_p else label)
    value, lower, upper = _metric_values(results, metric)
    if np.isnan(value).all():
        return draw_no_data(ax)
    draw_time_axis(ax, results, marks)
    if is_p:
        _draw_points(ax, results, np.log10(np.maximum(value, _MIN_P_VALUE)))
        ax.axhline(np.log10(0.05), label="0.05", **IDEAL)
        ax.set_yticks([0, np.log10(0.05), -3, -6], ["1", "0.05", "0.001", "1e-6"])
        ax.set_ylim(-6.4, 0.4)
        return ax
    _draw_intervals(ax, window_midpoints(results), lower, upper)
    _draw_points(ax, results, value)
    # One tiny window's interval must not flatten all the others.
    half_width = np.median(np.nan_to_num((upper - lower)[~np.isnan(value)])) / 2
    shown = [np.nanmin(value) - half_width, np.nanmax(value) + half_width]
    if ideal is not None:
        shown += _draw_raw_values(ax, results, metric, value)
        ax.axhline(ideal, label="Ideal", **IDEAL)
        shown.append(ideal)
    if reference and (level := privacy.safe_metrics(reference)[metric].value) is not None:
        shown += _draw_reference(ax, results, metric, level, ideal, marks or Marks())
    elif ideal is not None and any(map(is_against_perfect, results)):
        shown += _draw_tolerance(ax, results, metric, np.full(len(results), ideal))
    margin = np.ptp(shown) / 12 or abs(shown[0]) / 10 or 1
    ax.set_ylim(min(shown) - margin, max(shown) + margin)
    use_number_ticks(ax.yaxis)
    return ax


def plot_means(
    results: Sequence[WindowResult], marks: Marks | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the mean outcome and the mean score by window.

    Args:
        results: One segment's results, from `Store.history`.
        marks: The incidents, changes and notes to mark on the time axis.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> results = Store("monitor.yml").history("all")
        >>> plot_means(results).get_ylabel()
        'Event rate'
    """
    groups = _pooled_windows(results, privacy.counts_of)
    if not groups:
        return draw_no_data(styled_axes(ax))
    family = FAMILIES[results[0].panel.kind]
    is_rate, y = family.has_events, f"Mean{family.terminology.unit}"
    ax = styled_axes(ax, y="Event rate" if is_rate else y)
    observed, predicted = (
        np.array([_pooled_value(group, name, _size) for group in groups])
        for name in ("mean_outcome", "mean_prediction")
    )
    x, size = _group_midpoints(groups), _marker_size(results)
    lower, upper = np.array(
        [_interval(group, mean) for group, mean in zip(groups, observed, strict=True)], float
    ).T
    _draw_intervals(ax, x, lower, upper)
    ax.plot(x, observed, "o-", color=BLUE, linewidth=0.8, ms=size, mew=0, label="Observed")
    ax.plot(x, predicted, "x--", color=AMBER, linewidth=1, ms=size * 0.8, label="Predicted")
    add_legend(ax)
    draw_time_axis(ax, results, marks)
    if is_rate:
        ax.set_ylim(0, min(np.nanmax([observed, predicted]) * 1.35, 1.02) or 1)
    (use_percent_ticks if is_rate else use_number_ticks)(ax.yaxis)
    return ax


def plot_volume(
    results: Sequence[WindowResult], marks: Marks | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the number of cases in each window, with and without a known outcome.

    Args:
        results: One segment's results, from `Store.history`.
        marks: The incidents, changes and notes to mark on the time axis.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> results = Store("monitor.yml").history("all")
        >>> plot_volume(results).get_ylabel()
        'Cases'
    """
    ax = styled_axes(ax, y="Cases")
    counts = np.array([(r.panel.rows, r.panel.missing_outcomes) for r in results]).reshape(-1, 2)
    known, missing = np.where(counts < min_group(), 0, counts).T
    if not (known + missing).any():
        return draw_no_data(ax)
    edges = window_edges(results)
    ax.stairs(known, edges, fill=True, color=BLUE, alpha=0.55, label="With an outcome")
    if missing.any():
        ax.stairs(
            known + missing, edges, baseline=known, fill=True, color=AMBER, label="Without (on top)"
        )
    add_legend(ax)
    draw_time_axis(ax, results, marks)
    ax.set_ylim(0, (known + missing).max() * 1.12)
    use_number_ticks(ax.yaxis)
    return ax


def plot_thresholds(
    results: Sequence[WindowResult],
    figure: str,
    limits: Mapping[float, Sequence[float | None]],
    marks: Marks | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot a metric such as sensitivity by window, with one line for each decision threshold.

    Args:
        results: One segment's results, from `Store.history`.
        figure: The metric: `share_flagged`, `sensitivity`, `specificity`, `ppv` or `net_benefit`.
        limits: The keys are the decision thresholds to plot. Each value lists the metric's limits
            at that threshold, if any, which are drawn as horizontal lines.
        marks: The incidents, changes and notes to mark on the time axis.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> results = Store("monitor.yml").history("all")
        >>> plot_thresholds(results, "share_flagged", {0.2: [0.3]}).get_ylabel()
        'Share flagged'
    """
    ax = styled_axes(ax, y=THRESHOLD_METRIC_LABELS.get(figure, figure))
    for (at, bounds), colour in zip(limits.items(), cycle((BLUE, AMBER, GREEN, PURPLE))):
        name, counts = threshold_metric_name(figure, at), partial(_threshold_counts, figure, at)
        # A window whose rows were purged has no metrics for a threshold that was added later.
        measured = [each for each in results if name in each.judged.metrics]
        if groups := _pooled_windows(measured, counts):
            weight = partial(_denominator, figure, at)
            values = [_pooled_value(group, name, weight) for group in groups]
            style: dict[str, Any] = {"color": colour, "lw": 0.9, "ms": _marker_size(results) * 0.8}
            ax.plot(
                _group_midpoints(groups), values, "o-", mew=0, label=f"At {at * 100:g}%", **style
            )
            for bound in (each for each in bounds if each is not None):
                ax.axhline(bound, **{**IDEAL, "color": colour})
    if not ax.lines:
        return draw_no_data(ax)
    add_legend(ax)
    draw_time_axis(ax, results, marks)
    ax.set_ylim(min(ax.dataLim.y0 * 1.08, 0), min(ax.get_ylim()[1] * 1.08, 1.04))
    use_percent_ticks(ax.yaxis)
    return ax


def _pooled_windows(
    results: Sequence[WindowResult], counts: Callable[[Panel], Floats]
) -> list[Sequence[WindowResult]]:
    """Divide the usable windows into runs, so that none of a run's `counts` is a small group.

    Leaving a small window out instead would break the line, and its counts could be found by
    subtraction from a total. The list is empty if even all the windows together are too small.
    """
    usable = [r for r in results if r.verdict.status not in UNUSABLE_STATUSES and r.judged.rows]
    table = np.array([counts(each.judged) for each in usable])
    if not usable or any(map(is_small, table.sum(axis=0).round())):
        return []
    starts = privacy.merged_group_starts(table)
    return [usable[start:end] for start, end in pairwise([*starts, len(usable)])]


def _group_midpoints(groups: Sequence[Sequence[WindowResult]]) -> Floats:
    return np.array([window_edges(group)[[0, -1]].mean() for group in groups])


def _pooled_value(
    group: Sequence[WindowResult], metric: str, weight: Callable[[Panel], float]
) -> float:
    """Return the weighted mean of a metric over some windows, or NaN if it is never defined."""
    pairs = [(each.judged.metrics[metric].value, weight(each.judged)) for each in group]
    known = [(value, size) for value, size in pairs if value is not None and size]
    total = sum(size for _, size in known)
    return sum(value * size for value, size in known) / total if total else np.nan


def _size(panel: Panel) -> float:
    """Return a panel's exposure, or its number of rows if it has none."""
    return panel.metrics.get("exposure", Estimate()).value or panel.rows


def _interval(group: Sequence[WindowResult], mean: float) -> tuple[float | None, float | None]:
    """Return the 95% interval of the mean outcome of one window, or of several independent ones."""
    estimates = [each.judged.metrics["mean_outcome"] for each in group]
    if len(group) == 1:
        return estimates[0].lower, estimates[0].upper
    sizes = np.array([_size(each.judged) for each in group])
    se = np.linalg.norm(sizes * [each.se or 0 for each in estimates]) / sizes.sum()
    pooled = Estimate.wald(mean, float(se))
    return pooled.lower, pooled.upper


def _threshold_counts(metric: str, threshold: float, panel: Panel) -> Floats:
    """Return the counts of cases that a metric at a decision threshold reveals."""
    table = panel.tables["thresholds"]
    row = int(np.abs(np.array(table["threshold"]) - threshold).argmin())
    flagged, caught = table["flagged"][row] or 0, table["true_positives"][row] or 0
    if metric == "share_flagged":
        return np.array([flagged, panel.rows - flagged])
    missed = (panel.events or 0) - caught
    if metric == "sensitivity":
        return np.array([caught, missed])
    return np.array([caught, missed, flagged - caught, panel.rows - flagged - missed])


def _denominator(metric: str, threshold: float, panel: Panel) -> float:
    """Return the number of cases of which a metric at a decision threshold is a share."""
    events = panel.events or 0
    flagged = _threshold_counts("share_flagged", threshold, panel)[0]
    return float(
        {"sensitivity": events, "specificity": panel.rows - events, "ppv": flagged}.get(
            metric, panel.rows
        )
    )


def _draw_raw_values(
    ax: Axes, results: Sequence[WindowResult], metric: str, judged: Floats
) -> list[float]:
    """Draw a cross at each window's raw value of a metric: that of the raw scores on all rows.

    A window gets a cross only if a recalibration or an exclusion makes its raw value differ from
    its value in `judged`.

    Args:
        judged: The metric's value in each window, after any recalibration and exclusions.

    Returns:
        The values that the caller must keep within the range of the vertical axis.
    """
    raw = np.full(len(results), np.nan)
    for index, result in enumerate(results):
        if result.corrected or result.verdict.status == "excluded":
            raw[index] = np.array(
                privacy.safe_trend_metric(result.panel, metric).value, dtype=float
            )
    raw[np.isclose(raw, judged, rtol=1e-3)] = np.nan
    if np.isnan(raw).all():
        return []
    size = _marker_size(results)
    ax.plot(window_midpoints(results), raw, "x", color=GREY, ms=size, label="Before correction")
    # Excluded windows may hold extreme values, which must not set the range of the axis.
    is_recalibrated = np.array([result.is_assumed for result in results])
    return list(raw[is_recalibrated & ~np.isnan(raw)])


def _metric_values(results: Sequence[WindowResult], metric: str) -> Floats:
    """Return a metric's values, lower bounds and upper bounds, as three arrays over the windows.

    Windows that failed the quality checks or were excluded have NaN.
    """
    values = np.full((3, len(results)), np.nan)
    for index, result in enumerate(results):
        if result.verdict.status not in UNUSABLE_STATUSES:
            estimate = privacy.safe_trend_metric(result.judged, metric)
            values[:, index] = estimate.value, estimate.lower, estimate.upper
    return values


def _marker_size(results: Sequence[WindowResult]) -> float:
    return float(np.clip(22 / len(results) ** 0.5, 1.1, 4.2))


def _draw_intervals(ax: Axes, x: Floats, lower: Floats, upper: Floats) -> None:
    if len(x) > _MAX_SEPARATE_INTERVALS:
        ax.fill_between(x, lower, upper, step="mid", color=BLUE, alpha=0.16, lw=0)
    else:
        ax.vlines(x, lower, upper, color=BLUE, alpha=0.45, linewidth=0.9)


def _draw_points(ax: Axes, results: Sequence[WindowResult], values: Floats) -> None:
    """Draw each window's value with the marker of its status."""
    x, size = window_midpoints(results), _marker_size(results)
    for statuses, marker, edge, face, label in _MARKERS:
        if (chosen := np.isin([r.verdict.status for r in results], statuses)).any():
            ax.plot(
                x[chosen],
                values[chosen],
                marker,
                ms=size,
                mec=edge,
                mfc=face,
                mew=size / 5,
                label=label,
            )


def _draw_reference(
    ax: Axes,
    results: Sequence[WindowResult],
    metric: str,
    level: float,
    ideal: int | None,
    marks: Marks,
) -> list[float]:
    """Draw a line at the metric's value in the reference, and shade the tolerance around it.

    The reference does not describe corrected scores or a later model version. So over the windows
    that use either, the line is drawn at `ideal` instead, unless `ideal` is None.

    Args:
        level: The metric's value in the reference.
        ideal: The metric's value under perfect calibration, or None if it has no such value.

    Returns:
        The values that the caller must keep within the range of the vertical axis.
    """
    edges = window_edges(results)
    # From its first whole window, a live recalibration has a new reference, which is calibrated.
    recalibrations = [
        before.recalibration
        if any(r.verdict.window.start < day < r.verdict.window.end for day, _ in marks.changes)
        else r.recalibration
        for before, r in pairwise([results[0], *results])
    ]
    # The reference does not apply to a later model version.
    versions = [r.verdict.evidence.version for r in results]
    first = next(filter(None, versions), None)
    has_new_reference = [
        live or each not in (None, first)
        for live, each in zip(recalibrations, versions, strict=True)
    ]
    baselines = np.array(
        [ideal if each and ideal is not None else level for each in has_new_reference]
    )
    is_current = np.array(
        [result.verdict.window.start >= marks.reference_from for result in results]
    )
    if not is_current.any():
        return []
    first_current = int(is_current.argmax())
    results = results[first_current:]
    baselines = baselines[first_current:]
    edges = edges[first_current:]
    ax.stairs(baselines, edges, baseline=None, label="Reference", **REFERENCE)
    return _draw_tolerance(ax, results, metric, baselines)


def _draw_tolerance(
    ax: Axes, results: Sequence[WindowResult], metric: str, baselines: Floats
) -> list[float]:
    """Shade each window's baseline plus or minus the tolerance, for the intercept or the slope.

    Nothing is shaded for any other metric.

    Args:
        baselines: For each window, the value with which the metric is compared.

    Returns:
        The values that the caller must keep within the range of the vertical axis.
    """
    edges = window_edges(results)
    family = FAMILIES[results[0].panel.kind]
    keys = {family.intercept_metric: "level", family.level_metric: "level", "slope": "slope"}
    key = keys.get(metric, "")
    given = [r.verdict.evidence.tolerance.get(key) for r in results]
    if not (known := [each for each in given if each]):
        return [*baselines]
    room = np.array([each or known[0] for each in given])
    low, high = baselines - room, baselines + room
    if metric == "oe_ratio":
        low, high = baselines * np.exp(-room), baselines * np.exp(room)
    ax.stairs(
        high, edges, baseline=low, fill=True, color=GREEN, alpha=0.14, lw=0, label="Tolerance"
    )
    return [low.min(), high.max()]


def is_against_perfect(result: WindowResult) -> bool:
    """Return whether the window was compared with perfect calibration instead of a reference."""
    evidence = result.verdict.evidence
    return isinstance(evidence, CalibrationEvidence) and evidence.stated
