"""Measures the discrimination of a binary model, overall and at decision thresholds.

Every function expects cells with distinct scores in ascending order.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.stats.grid import THRESHOLD_EPSILON
from prefect_calibration.stats.logistic import missing_class_reason
from prefect_calibration.stats.panel_builder import CHART_DIGITS, PanelBuilder, PanelBuilders
from prefect_calibration.stats.sampling import (
    effective_rows,
    is_weighted,
    weighted_squares,
    weighted_sum_variance,
)
from prefect_calibration.stats.stack import (
    EstimateArrays,
    dot,
    extract_sample,
    group_sums,
    quantiles,
    search_sorted,
    sum_cells,
    wilson_interval,
    with_wald_interval,
)

DEFAULT_THRESHOLDS = (0.05, 0.1, 0.2, 0.3)
THRESHOLD_POINTS = 40
"""The largest number of thresholds in a decision curve."""
THRESHOLD_STEPS = np.outer(10.0 ** np.arange(-6, -1), [1, 2, 2.5, 5]).ravel()[:-1]
"""The round step sizes that a decision curve may have between its thresholds.

With the largest step, the curve reaches a risk of 1.
"""
THRESHOLD_METRICS = ("share_flagged", "sensitivity", "specificity", "ppv", "net_benefit")
"""The metrics that are computed at each decision threshold."""

AUC_BANDS = ((0.9, "outstanding"), (0.8, "excellent"), (0.7, "acceptable"), (0.0, "poor"))
"""The verbal ratings of the AUC, each with the lowest AUC that earns it."""
DISCRIMINATION_METRICS = ("auc", "gini", "average_precision")
LEAKAGE_AUC = 0.98
ROC_POINTS = 36
"""The largest number of points in the table of the ROC and precision-recall curves."""
HISTOGRAM_BINS = 20


@cache
def threshold_metric_name(metric: str, threshold: float) -> str:
    """Return the name under which a metric at a decision threshold is reported.

    >>> threshold_metric_name("ppv", 0.1)
    'ppv_at_0.1'
    """
    return f"{metric}_at_{np.format_float_positional(threshold, 12)}"


def add_threshold_metrics(
    builders: PanelBuilders, cells: Tally, thresholds: Sequence[float]
) -> None:
    """Add the counts and metrics at each of the user's decision thresholds to each panel.

    The share flagged, sensitivity, specificity and PPV have Wilson intervals. The net benefit has a
    Wald interval.
    """
    if not (distinct_thresholds := sorted(set(thresholds))):
        return
    threshold_grid = np.multiply.outer(np.array(distinct_thresholds), np.ones(len(builders)))
    rows, events = sum_cells(cells.weight), sum_cells(cells.total)
    first = _first_flagged_cell(cells, threshold_grid)
    flagged, true_positives = _tail_sums(cells.weight, first), _tail_sums(cells.total, first)
    flagged_population = _tail_sums(cells.population, first)
    benefit = _net_benefit(flagged, true_positives, threshold_grid) / rows
    harm_ratio = threshold_grid / (1 - threshold_grid)
    # The total comes from the same running sum, so that a threshold that flags everyone gives a
    # specificity of exactly 0 even with weights.
    non_events = _tail_sums(cells.weight - cells.total, np.insert(first, 0, 0, axis=0))
    builders.add_table(
        "thresholds",
        np.full(threshold_grid.shape, True),
        threshold=threshold_grid,
        flagged=_tail_sums(cells.rows, first),
        true_positives=_tail_sums(cells.events, first),
        share_flagged=flagged_population / rows,
        sensitivity=true_positives / events,
        specificity=(non_events[0] - non_events[1:]) / non_events[0],
        ppv=true_positives / flagged,
        net_benefit=benefit,
        treat_all=_net_benefit(rows, events, threshold_grid) / rows,
    )
    # The variances need the sum of squared weights in each part of the confusion matrix.
    event_squares, non_event_squares = weighted_squares(cells, 1, 0), weighted_squares(cells, 0, 1)
    tp, fp = _tail_sums(event_squares, first), _tail_sums(non_event_squares, first)
    fn, tn = (
        _tail_sums(column[::-1], len(cells) - first[::-1])[::-1]
        for column in (event_squares, non_event_squares)
    )
    true_negatives = rows - events - (flagged - true_positives)
    for metric, numerator, denominator, squares_in, squares_out, reason_if_empty in (
        ("share_flagged", flagged_population, rows, tp + fp, tn + fn, "there are no rows"),
        ("sensitivity", true_positives, events, tp, fn, "there are no events"),
        ("specificity", true_negatives, rows - events, tn, fp, "there are only events"),
        ("ppv", true_positives, flagged, tp, fp, "nobody is flagged"),
    ):
        # Rounding in sums taken in different orders must not move a share off exactly 0 or 1.
        share = np.clip(numerator / denominator, 0, 1)
        share = np.where(share * (1 - share) < 1e-13, share.round(), share)
        effective_size = effective_rows(share, denominator, squares_in, squares_out)
        estimates = (
            share,
            np.sqrt(share * (1 - share) / effective_size),
            *wilson_interval(share * effective_size, effective_size),
        )
        for threshold, weight, *estimate in zip(
            distinct_thresholds, squares_in + squares_out, *estimates, strict=True
        ):
            builders.add_metric(threshold_metric_name(metric, threshold), *estimate)
            builders.where(weight == 0).mark_undefined(
                [threshold_metric_name(metric, threshold)], reason_if_empty
            )
    benefit_variance = (
        tp * (1 - benefit) ** 2 + fp * (harm_ratio + benefit) ** 2 + (tn + fn) * benefit**2
    )
    for threshold, *estimate in zip(
        distinct_thresholds,
        *with_wald_interval(benefit, np.sqrt(benefit_variance) / rows),
        strict=True,
    ):
        builders.add_metric(threshold_metric_name("net_benefit", threshold), *estimate)


def add_decision_curve(builder: PanelBuilder, cells: Tally, thresholds: Sequence[float]) -> None:
    """Add the decision curve of one sample to its panel: the net benefit at each threshold.

    Also add the ranges of thresholds in which flagging everyone, or flagging no one, has a higher
    net benefit than the model.
    """
    rows, events = cells.weight.sum(), cells.total.sum()
    highest_threshold = max(
        *quantiles(cells.prediction, cells.weight, [0.99]), events / rows, *thresholds
    )
    step = THRESHOLD_STEPS[
        np.searchsorted(THRESHOLD_STEPS[:-1], highest_threshold / THRESHOLD_POINTS * (1 - 1e-9))
    ]
    curve_thresholds = np.round(np.arange(1, THRESHOLD_POINTS + 1) * step, 9)
    curve_thresholds = curve_thresholds[curve_thresholds < 1]
    first = _first_flagged_cell(cells, curve_thresholds)
    flagged, true_positives = _tail_sums(cells.weight, first), _tail_sums(cells.total, first)
    model = _net_benefit(flagged, true_positives, curve_thresholds) / rows
    treat_all = _net_benefit(rows, events, curve_thresholds) / rows
    builder.add_table(
        "decision_curve",
        CHART_DIGITS,
        threshold=curve_thresholds,
        **flagged_counts(cells, first),
        net_benefit=model,
        treat_all=treat_all,
    )
    for name, default_benefit in (("worse_than_all", treat_all), ("worse_than_none", 0.0)):
        is_worse = model < default_benefit - 1e-12
        if is_worse.any():
            transitions = np.diff(is_worse.astype(int), prepend=0, append=0)
            builder.add_table(
                name,
                lowest=curve_thresholds[transitions[:-1] == 1],
                highest=curve_thresholds[transitions[1:] == -1],
            )


def flagged_counts(cells: Tally, first: Ints) -> dict[str, Floats]:
    """Return table columns that count the people who are flagged at each threshold.

    The column `flagged` is the unweighted number of flagged rows. For a weighted tally there is
    also `true_positives`, the unweighted number of events among them. That number cannot be worked
    out from a weighted sensitivity or PPV.

    Args:
        first: The index of the first flagged cell at each threshold, in ascending order.
    """
    events = {"true_positives": _tail_sums(cells.events, first)} if is_weighted(cells) else {}
    return {"flagged": _tail_sums(cells.rows, first), **events}


def _first_flagged_cell(cells: Tally, thresholds: Floats) -> Ints:
    """Return, for each threshold, the index of the first cell whose score reaches it."""
    return search_sorted(cells.prediction, thresholds - THRESHOLD_EPSILON)


def _tail_sums(column: Floats, first: Ints) -> Floats:
    """Return the sum of `column` from each index in `first` to the end. The indices must ascend."""
    ends = np.full_like(first[:1], len(column))
    return group_sums(column, np.concatenate([first, ends]))[::-1].cumsum(axis=0)[::-1]


def _net_benefit(flagged: Floats, true_positives: Floats, thresholds: Floats) -> Floats:
    """Return the total net benefit, TP - FP * t / (1 - t), at each threshold t.

    Divide it by the number of rows to get the usual net benefit per row.
    """
    return true_positives - (flagged - true_positives) * thresholds / (1 - thresholds)


def auc(cells: Tally) -> Estimate:
    """Return the AUC of one sample, with DeLong's 95% interval.

    The cells must have distinct scores in ascending order.
    """
    if reason := missing_class_reason(cells.weight, cells.total):
        return Estimate(reason=reason)
    return Estimate(*_auc_with_interval(cells)).finite()


def placements(events: Floats, non_events: Floats) -> tuple[Floats, Floats]:
    """Return DeLong's placement values of an event and of a non-event at each distinct score.

    An event's placement is the share of non-events with a lower score. A non-event's placement is
    the share of events with a higher score. Ties count as half. Both arguments hold counts in
    ascending order of score.
    """
    event_placements = (non_events.cumsum(axis=0) - non_events / 2) / sum_cells(non_events)
    return event_placements, 1 - (events.cumsum(axis=0) - events / 2) / sum_cells(events)


def _auc_with_interval(cells: Tally) -> EstimateArrays:
    """Return the AUC, its DeLong standard error, and its 95% Wald limits clipped to [0, 1]."""
    events, non_events = cells.total, cells.weight - cells.total
    event_total, non_event_total = sum_cells(events), sum_cells(non_events)
    event_placements, non_event_placements = placements(events, non_events)
    area = np.minimum(dot(events, event_placements) / event_total, 1.0)
    event_deviation, non_event_deviation = event_placements - area, non_event_placements - area
    if is_weighted(cells):
        se = np.sqrt(
            weighted_sum_variance(
                cells, event_deviation / event_total, non_event_deviation / non_event_total
            )
        )
    else:
        se = np.sqrt(
            _variance_of_mean(event_deviation, events)
            + _variance_of_mean(non_event_deviation, non_events)
        )
    se = np.where(se > 1e-14, se, 0.0)
    return area, se, np.maximum(area - Z_95 * se, 0), np.minimum(area + Z_95 * se, 1)


def add_discrimination(builders: PanelBuilders, cells: Tally) -> None:
    """Add the AUC, the Gini index and the average precision to each panel.

    Panels that need chart tables also get the ROC curve and the histogram of the scores.
    """
    area, se, lower, upper = _auc_with_interval(cells)
    builders.add_metric("auc", area, se, lower, upper)
    builders.add_metric("gini", 2 * area - 1, 2 * se, 2 * lower - 1, 2 * upper - 1)
    _, true_positives, ppv = _cumulative_from_highest(cells)
    builders.add_metric("average_precision", dot(cells.total[::-1], ppv) / true_positives[-1])
    builders.mark_failed(DISCRIMINATION_METRICS, missing_class_reason(cells.weight, cells.total))
    for index, builder in enumerate(builders):
        if (estimate := builder.metrics["auc"]).value is not None:
            _describe_auc(builder, estimate.value, estimate)
        if builder.has_tables:
            if estimate.value is not None:
                _add_roc_table(builder, extract_sample(cells, index))
            _add_distribution_table(builder, extract_sample(cells, index))


def _cumulative_from_highest(cells: Tally) -> tuple[Floats, Floats, Floats]:
    """Return (flagged rows, true positives, PPV), using each cell's score in turn as a threshold.

    The counts are weighted. The three arrays run from the highest score to the lowest.
    """
    flagged, true_positives = cells.weight[::-1].cumsum(axis=0), cells.total[::-1].cumsum(axis=0)
    return flagged, true_positives, true_positives / np.maximum(flagged, 1e-300)


def _add_roc_table(builder: PanelBuilder, cells: Tally) -> None:
    """Add the chart table that holds the points of the ROC and precision-recall curves."""
    flagged, true_positives, ppv = _cumulative_from_highest(cells)
    sensitivity = true_positives / true_positives[-1]
    false_positive_rate = (flagged - true_positives) / (flagged[-1] - true_positives[-1])
    # Even steps along the ROC curve keep its corner sharp, however rare the events are.
    path = sensitivity + false_positive_rate
    shown = np.unique(np.searchsorted(path, np.linspace(0, path[-1], ROC_POINTS + 1)[1:]))
    builder.add_table(
        "ranking",
        CHART_DIGITS,
        threshold=cells.prediction[::-1][shown],
        **{k: v[::-1] for k, v in flagged_counts(cells, len(cells) - 1 - shown[::-1]).items()},
        sensitivity=sensitivity[shown],
        specificity=1 - false_positive_rate[shown],
        ppv=ppv[shown],
    )


def _add_distribution_table(builder: PanelBuilder, cells: Tally) -> None:
    """Add the histogram of the scores of events and of non-events, in bands of equal width.

    The axis ends at the scores' 99.5th percentile. Higher scores are counted in the last band.
    """
    low, high = quantiles(cells.prediction, cells.weight, [0, 0.995])
    high = high if high > low else cells.prediction[-1]
    edges = np.linspace(low, high, HISTOGRAM_BINS + 1 if high > low else 2)
    bins = np.searchsorted(edges[1:-1], cells.prediction + 1e-9 * (high - low), "right")
    builder.add_table(
        "distribution",
        CHART_DIGITS,
        lowest=edges[:-1],
        highest=edges[1:],
        events=np.bincount(bins, cells.events, len(edges) - 1),
        non_events=np.bincount(
            bins, cells.rows - cells.events - cells.column("censored"), len(edges) - 1
        ),
    )


def _variance_of_mean(deviations: Floats, rows: Floats) -> Any:
    """Return the variance of a mean, or NaN if there is only one row.

    `deviations` holds each cell's deviation from the mean, and `rows` holds its number of rows.
    """
    count = sum_cells(rows)
    return dot(rows, deviations**2) / np.where(abs(count - 1) > 1e-9, count - 1, np.nan) / count


def _describe_auc(builder: PanelBuilder, area: float, interval: Estimate) -> None:
    """Set the panel's verbal rating of the AUC, such as "acceptable".

    Also add a note if the AUC is no better than chance, or so near 1 that it suggests leakage.
    """
    builder.auc_band = next(name for lowest_auc, name in AUC_BANDS if round(area, 9) >= lowest_auc)
    if interval.upper is not None and interval.upper < 0.5:
        builder.auc_band = "worse than chance"
        builder.notes.append(
            "The ranking is worse than chance. Check that the predictions are risks of the "
            "event, not of its absence."
        )
    elif is_no_better_than_chance(Estimate(area, lower=interval.lower)):
        builder.auc_band = "no better than chance"
        builder.notes.append(
            "The ranking is no better than chance: an AUC of 0.5 fits this sample."
        )
    elif area >= LEAKAGE_AUC:
        builder.notes.append(
            "The AUC is so near 1 that leakage is likely, unless the sample is tiny. Check that "
            "no input to the model is recorded after the outcome."
        )


def is_no_better_than_chance(auc: Estimate) -> bool:
    """Return whether an AUC is not significantly above 0.5. An undefined AUC gives False."""
    return auc.value is not None and (auc.value if auc.lower is None else auc.lower) <= 0.5
