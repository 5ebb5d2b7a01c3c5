"""Charts of one sample, drawn with Matplotlib.

Every chart suppresses small groups. If too little data remains, the axes say so and no error is
raised.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.privacy import Columns
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.tally import Floats
from prefect_calibration.families import FAMILIES
from prefect_calibration.report.style import (
    AMBER,
    BLUE,
    CURRENT,
    GREY,
    IDEAL,
    INK,
    MUTED,
    REFERENCE,
    add_legend,
    draw_no_data,
    styled_axes,
    use_number_ticks,
    use_percent_ticks,
)
from prefect_calibration.stats.features import Contrast
from prefect_calibration.text.formatting import truncate

_SHADES = LinearSegmentedColormap.from_list("density", ["#dbe7f3", BLUE])
_LARGE_DIFFERENCE = 0.8
"""The standardised difference that Cohen (1988) calls large."""
_MAX_BAND_ODDS_RATIO = 400
"""The smooth curve is hidden where the odds at the edges of its band differ by this factor."""


def plot_calibration(
    panel: Panel, reference: Panel | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the mean outcome against the mean prediction, for each decile of the scores.

    If the model predicts risks, the chart also has a smooth calibration curve with its 95%
    confidence band.

    Args:
        panel: The sample to draw.
        reference: A second panel to draw for comparison, such as the reference period's.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> panel = Store("monitor.yml").pooled(("2025-08-04", "2025-10-06"))
        >>> plot_calibration(panel).get_xlabel()
        'Predicted risk'
    """
    is_risk = FAMILIES[panel.kind].has_events
    names = ("Predicted risk", "Observed rate") if is_risk else ("Mean prediction", "Mean outcome")
    ax = styled_axes(ax, *names)
    if not (deciles := privacy.safe_table(panel, "deciles")):
        return draw_no_data(ax)
    x, y = deciles["predicted"], deciles["observed"]
    ax.vlines(x, deciles["lower"], deciles["upper"], color=BLUE, linewidth=0.8)
    dots: dict[str, Any] = {"ms": 5, "mec": "white", "mew": 0.5, "zorder": 4, "clip_on": False}
    ax.plot(x, y, "o", color=BLUE, label="Deciles", **dots)
    before = privacy.safe_table(reference, "deciles") if reference else {}
    shown = [x, y, deciles["lower"], deciles["upper"]]
    shown += [before["predicted"], before["observed"]] if before else []
    low, high = np.nanmin(np.concatenate(shown)), np.nanmax(np.concatenate(shown))
    margin = (high - low) / 8 or abs(high) / 2 or 0.05
    low, high = low - margin, high + margin
    if curve := _smooth_curve(panel, high - low):
        at = curve["predicted"]
        ax.fill_between(at, curve["lower"], curve["upper"], color=BLUE, alpha=0.13, linewidth=0)
        ax.plot(at, curve["observed"], label="Smooth curve", **CURRENT)
    if reference and before:
        line = _smooth_curve(reference, high - low) or before
        ax.plot(line["predicted"], line["observed"], label="Reference", **REFERENCE)
    _draw_diagonal(ax, *((max(low, 0), min(high, 1)) if is_risk else (low, high)))
    (use_percent_ticks if is_risk else use_number_ticks)(ax.xaxis, ax.yaxis)
    add_legend(ax)
    return ax


def plot_correction(before: Panel, after: Panel, *, ax: Axes | None = None) -> Axes:
    """Plot the calibration of the same cases before and after a recalibration.

    Args:
        before: The panel of the raw scores.
        after: The panel of the corrected scores.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> trial = Store("monitor.yml").recalibrations().candidate.evidence
        >>> plot_correction(trial.before, trial.after).get_xlabel()
        'Predicted risk'
    """
    ax = plot_calibration(after, before, ax=ax)
    names = {"Deciles": "After", "Smooth curve": "Its smooth curve", "Reference": "Before"}
    for line in ax.lines:
        line.set_label(names.get(str(line.get_label()), line.get_label()))
    if ax.lines:
        add_legend(ax)
    return ax


def plot_distribution(panel: Panel, *, ax: Axes | None = None) -> Axes:
    """Plot histograms of the scores, with events above the axis and non-events below it.

    Args:
        panel: The sample to draw.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> panel = Store("monitor.yml").pooled(("2025-08-04", "2025-10-06"))
        >>> plot_distribution(panel).get_xlabel()
        'Predicted risk'
    """
    ax = styled_axes(ax, "Predicted risk", "Share of each group")
    bins = privacy.safe_table(panel, "distribution")
    sides = (("events", 1, BLUE, "Had the event (above)"), ("non_events", -1, GREY, "Did not"))
    for outcome, sign, colour, label in sides:
        if (histogram := privacy.safe_score_histogram(panel, outcome)) and len(bins["lowest"]) > 1:
            edges, counts = histogram
            widths = np.diff(edges) / (bins["highest"][0] - bins["lowest"][0])
            heights = sign * counts / counts.sum() / widths
            ax.stairs(heights, edges, fill=True, color=colour, alpha=0.8, label=label)
    if not ax.has_data():
        return draw_no_data(ax)
    ax.axhline(0, color="white", linewidth=1)
    ax.use_sticky_edges = False
    use_percent_ticks(ax.xaxis, ax.yaxis)
    ax.yaxis.set_major_formatter(lambda value, _: f"{abs(round(value * 100, 6)):g}%")
    add_legend(ax)
    return ax


def observed_events(groups: Columns) -> Floats:
    """Return the number of events in each group of a table, weighted if there are weights.

    A count of 0 is returned as NaN, so that callers can divide by the result.
    """
    events = groups.get("weighted_events", groups["events"])
    return np.where(events > 0, events, np.nan)


def plot_adjustment(panel: Panel, *, ax: Axes | None = None) -> Axes:
    """Plot the ratio of predicted to observed events, from the lowest risks to the highest.

    The rows are sorted by score, and split into groups with equal numbers of predicted events
    (sums of scores). One line shows each group's ratio. A second line shows the ratios after the
    scores are corrected by a cubic recalibration, fitted to this same sample.

    Args:
        panel: The sample to draw.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> panel = Store("monitor.yml").pooled(("2025-08-04", "2025-10-06"))
        >>> plot_adjustment(panel).get_ylabel()
        'Predicted / observed'
    """
    ax = styled_axes(ax, "Group, from the lowest risk to the highest", "Predicted / observed")
    groups = privacy.safe_table(panel, "equal_events")
    if not groups or not groups["events"].any():
        return draw_no_data(ax)
    events = observed_events(groups)
    x = np.arange(len(events)) + 1
    ax.plot(x, groups["expected"] / events, "o-", markersize=4, label="As predicted", **CURRENT)
    if "adjusted" in groups:
        after = groups["adjusted"] / events
        ax.plot(x, after, "s--", color=AMBER, ms=4, mfc="white", lw=1, label="After the cubic")
    ax.axhline(1, label="Ideal", **IDEAL)
    ax.set(xticks=x, xlim=(0.5, len(x) + 0.5), ylim=(0, ax.get_ylim()[1] * 1.08))
    use_number_ticks(ax.yaxis)
    add_legend(ax)
    return ax


def plot_roc(panel: Panel, reference: Panel | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the ROC curve, which is sensitivity against 1 - specificity.

    Args:
        panel: The sample to draw.
        reference: A second panel to draw for comparison, such as the reference period's.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> panel = Store("monitor.yml").pooled(("2025-08-04", "2025-10-06"))
        >>> plot_roc(panel).get_ylabel()
        'Events flagged (sensitivity)'
    """
    ax = styled_axes(ax, "Non-events flagged (1 - specificity)", "Events flagged (sensitivity)")
    if not (curves := _styled_tables(panel, reference, "ranking")):
        return draw_no_data(ax)
    for points, style in curves:
        ax.plot([0, *(1 - points["specificity"])], [0, *points["sensitivity"]], **style)
    _draw_diagonal(ax, 0, 1.01, "Chance")
    use_percent_ticks(ax.xaxis, ax.yaxis)
    add_legend(ax)
    return ax


def plot_precision_recall(
    panel: Panel, reference: Panel | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the precision-recall curve.

    Args:
        panel: The sample to draw.
        reference: A second panel to draw for comparison, such as the reference period's.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> panel = Store("monitor.yml").pooled(("2025-08-04", "2025-10-06"))
        >>> plot_precision_recall(panel).get_xlabel()
        'Events flagged (recall)'
    """
    ax = styled_axes(ax, "Events flagged (recall)", "Flags that were right (precision)")
    if not (curves := _styled_tables(panel, reference, "ranking")):
        return draw_no_data(ax)
    for points, style in curves:
        ax.plot(points["sensitivity"], points["ppv"], **style)
    ax.axhline(panel.metrics["mean_outcome"].value or 0, label="Chance", **IDEAL)
    ax.set(xlim=(0, 1.01), ylim=(0, min(ax.get_ylim()[1] * 1.05, 1.03)))
    use_percent_ticks(ax.xaxis, ax.yaxis)
    add_legend(ax)
    return ax


def plot_decision_curve(panel: Panel, *, ax: Axes | None = None) -> Axes:
    """Plot the model's net benefit at each decision threshold.

    For comparison, the chart also shows the net benefit of treating everyone and of treating
    nobody.

    Args:
        panel: The sample to draw.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> panel = Store("monitor.yml").pooled(("2025-08-04", "2025-10-06"))
        >>> plot_decision_curve(panel).get_ylabel()
        'Net benefit per 1,000'
    """
    ax = styled_axes(ax, "Threshold at which you would act", "Net benefit per 1,000")
    if not (points := privacy.safe_table(panel, "decision_curve")):
        return draw_no_data(ax)
    # At a threshold of 0 everyone is treated, and the benefit is the event rate.
    rate = panel.metrics["mean_outcome"].value or 0
    at = np.append(0, points["threshold"])
    model, everyone = (np.append(rate, points[key]) * 1000 for key in ("net_benefit", "treat_all"))
    ax.plot(at, model, label="Model", **CURRENT)
    ax.plot(at, everyone, color=AMBER, lw=1.1, linestyle="-.", label="Treat everyone")
    ax.axhline(0, label="Treat nobody", **IDEAL)
    top = max(rate, 1 / panel.rows) * 1000
    ax.set(xlim=(0, at[-1]), ylim=(min(max(model.min() * 1.1, -top), -top / 6), top * 1.1))
    use_percent_ticks(ax.xaxis)
    use_number_ticks(ax.yaxis)
    add_legend(ax)
    return ax


def plot_predicted_actual(panel: Panel, *, ax: Axes | None = None) -> Axes:
    """Plot a regression's outcomes against its scores, with the diagonal and the fitted line.

    If the panel comes from `measure` and has at most 500 rows, each row is drawn as a point. Any
    other panel is drawn as a two-dimensional histogram.

    Args:
        panel: The sample to draw.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import measure
        >>> panel = measure([3.1, 4.2, 6.8] * 10, [3.0, 5.0, 6.5] * 10, kind="regression")
        >>> plot_predicted_actual(panel).get_xlabel()
        'Predicted'
    """
    ax = styled_axes(ax, "Predicted", "Actual")
    if not (edges := privacy.safe_table(panel, "density_edges")):
        return draw_no_data(ax)
    ends = edges["edge"][[0, -1]]
    if points := privacy.safe_table(panel, "points"):
        ax.plot(points["predicted"], points["observed"], "o", color=BLUE, ms=3, alpha=0.45, mew=0)
        values = np.concatenate([ends, *points.values()])
        ends = np.array([values.min(), values.max()]) + np.ptp(values) * np.array([-0.03, 0.03])
    else:
        edge, rows = privacy.safe_density(panel)
        if rows.any():
            shades = LogNorm(9, max(rows.max(), 20))
            ax.pcolor(edge, edge, np.where(rows, rows, np.nan), cmap=_SHADES, norm=shades)
    intercept, slope = (panel.metrics[name].value for name in ("joint_intercept", "slope"))
    if intercept is not None and slope is not None:
        ax.plot(ends, intercept + slope * ends, color=AMBER, linewidth=1.4, label="Fitted line")
    _draw_diagonal(ax, *ends)
    ax.set_aspect("equal")
    use_number_ticks(ax.xaxis, ax.yaxis)
    add_legend(ax)
    return ax


def plot_features(contrasts: Sequence[Contrast], *, ax: Axes | None = None) -> Axes:
    """Plot how each feature differs between the highest-scoring 10% of rows and the other rows.

    Args:
        contrasts: The standardised differences, from `Store.features`.
        ax: The Matplotlib axes to draw on. By default, new axes are created.

    Returns:
        The axes.

    Examples:
        >>> from prefect_calibration import Store
        >>> contrasts = Store("monitor.yml").features(("2025-01-06", "2025-04-07"))
        >>> plot_features(contrasts).get_xlabel()
        'Standardised difference, highest tenth minus the rest'
    """
    ax = styled_axes(ax, "Standardised difference, highest tenth minus the rest")
    shown = [each for each in privacy.safe_contrasts(contrasts) if each.difference is not None]
    if not shown:
        return draw_no_data(ax)
    sizes = [each.difference or 0.0 for each in shown]
    ax.barh(range(len(shown)), sizes, height=0.3, color=BLUE)
    for row, each in enumerate(shown):
        # Without parse_math=False, dollar signs in a name would be typeset as mathematics.
        transform = ax.get_yaxis_transform()
        name = truncate(feature_name(each), 56)
        ax.text(0, row - 0.24, name, transform=transform, color=INK, parse_math=False, usetex=False)
    ax.plot([0] * len(shown), range(len(shown)), "|", color=MUTED, markersize=10, mew=0.7)
    ax.use_sticky_edges = False
    ax.set(yticks=[], ylim=(len(shown) - 0.5, -0.8))
    # The axis always reaches a large difference, so that a negligible one is a short bar.
    low, high = ax.get_xlim()
    ax.set_xlim(min(low, -_LARGE_DIFFERENCE if min(sizes) < 0 else 0), max(high, _LARGE_DIFFERENCE))
    use_number_ticks(ax.xaxis)
    return ax


def feature_name(contrast: Contrast) -> str:
    return contrast.feature if contrast.level is None else f"{contrast.feature} = {contrast.level}"


def _smooth_curve(panel: Panel, height: float) -> Columns:
    """Return the smooth calibration curve, with NaN wherever it is too uncertain to draw.

    Args:
        height: The range of the chart's vertical axis. A point is always kept if its confidence
            interval covers at most a tenth of this range.
    """
    if not (curve := privacy.safe_table(panel, "curve")):
        return {}
    lower, upper = curve["lower"], curve["upper"]
    # This tests whether odds(upper) / odds(lower) exceeds the limit, without dividing by zero.
    is_unknown = upper * (1 - lower) > _MAX_BAND_ODDS_RATIO * lower * (1 - upper)
    is_unknown &= upper - lower > height / 10
    if is_unknown.all():
        return {}
    return {name: np.where(is_unknown, np.nan, column) for name, column in curve.items()}


def _draw_diagonal(ax: Axes, low: float, high: float, diagonal: str = "Ideal") -> None:
    """Draw the diagonal, and give both axes the range from `low` to `high`."""
    ax.plot([low, high], [low, high], label=diagonal, **IDEAL)
    ax.set(xlim=(low, high), ylim=(low, high))


def _styled_tables(
    panel: Panel, reference: Panel | None, name: str
) -> list[tuple[Columns, dict[str, Any]]]:
    """Return a (table, line style) pair for each curve to draw: `panel`'s, then `reference`'s.

    The reference's pair is left out if it lacks the table. If `panel` lacks it, the list is empty.

    Args:
        name: The name of the table that holds the curve's points in each panel.
    """
    now, before = privacy.safe_table(panel, name), reference and privacy.safe_table(reference, name)
    curves = [(now, {**CURRENT, "label": "Now" if before else "Model"})]
    if before:
        curves.append((before, {**REFERENCE, "label": "Reference"}))
    return curves if now else []
