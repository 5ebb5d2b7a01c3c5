"""Tests paired differences between two models, and finds outliers among independent estimates."""

from collections.abc import Iterable, Iterator, Mapping
from math import erfc, hypot, log, sqrt
from typing import Any, NamedTuple, TypeVar

import numpy as np

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.discrimination import placements
from prefect_calibration.stats.logistic import missing_class_reason
from prefect_calibration.stats.sampling import is_weighted, weighted_sum_variance

MIN_WEEKS = 4
"""The fewest weeks with rows that a difference between two models needs to be significant.

Fewer weeks cannot show how much the difference varies by chance from day to day and from week to
week.
"""
SEQUENTIAL_ALPHA = 0.05
"""The one-sided probability that a true difference of 0 is ever declared significant.

It holds however often the test is repeated as data arrive.
"""
MIXTURE_WEEKS = 4
"""The tuning constant, in weeks, of the sequential boundary in `Difference.is_significant`.

This value makes the boundary lowest after about half a year.
"""
MAX_AUTOCORRELATION = 0.8
"""The upper limit on the estimated autocorrelation of daily or weekly residuals."""

DifferenceTerms = Mapping[str, tuple[Any, Any]]
"""The difference between two models in each metric, as a linear function of a row's outcome.

Each value is a pair: the difference at an outcome of 0, and its increase per unit of outcome.
"""
PairedSums = Mapping[str, Floats]
"""The daily sums from which the differences between two models are estimated.

The columns are those of `with_variance_products`, plus `day` and `units`. `units` counts the source
rows that were summed.
"""

K = TypeVar("K")


def row_differences(terms: DifferenceTerms, sums: Mapping[str, Any]) -> dict[str, Any]:
    """Return each row's weighted difference between two models, as one column for each metric.

    The result also has the columns `rows` (the row count) and `size` (the sampling weight), so that
    a metric's mean difference is sum(its column) / sum(size). Works on arrays and on SQL
    expressions.

    Args:
        terms: For each metric, a pair (a, b) such that a row's difference is a + b * outcome.
        sums: What each row adds to a tally's columns, such as `weight` and `total`.
    """
    rows = sums.get("rows", 1.0)
    weight, total = sums.get("weight", rows), sums["total"]
    differences = {
        name: at_zero * weight + per_outcome * total
        for name, (at_zero, per_outcome) in terms.items()
    }
    return {"rows": rows, "size": sums.get("population", rows), **differences}


def with_variance_products(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Return two models' per-row differences, with extra columns for computing their variances.

    `parts` is the result of `row_differences`. For every column x except `rows`, two columns are
    added: "x squared" holds x², and "x by size" holds x * the row's sampling weight.
    """
    columns = dict(parts)
    for name in parts.keys() - {"rows"}:
        columns[f"{name} by size"] = parts[name] * parts["size"]
        columns[f"{name} squared"] = parts[name] * parts[name]
    return dict(sorted(columns.items()))


def concatenate_days(windows: Iterable[Mapping[str, Any]]) -> dict[str, Floats]:
    """Concatenate the daily sums of several windows, keeping the columns that all of them have."""
    non_empty = [window for window in windows if len(window["day"])]
    if not non_empty:
        return {}
    names = [name for name in non_empty[0] if all(name in window for window in non_empty)]
    return {
        name: np.concatenate([window[name] for window in non_empty]).astype(float) for name in names
    }


class Difference(NamedTuple):
    """The mean difference in one metric between two models that scored the same rows.

    Attributes:
        degrees_of_freedom: The degrees of freedom of the standard error `se`.
        weeks: The number of weeks that have rows.
    """

    value: float
    se: float
    degrees_of_freedom: float
    weeks: int

    @property
    def estimate(self) -> Estimate:
        """The difference with its 95% Student's t interval."""
        from scipy.special import stdtrit

        half_width = float(stdtrit(self.degrees_of_freedom, 0.975)) * self.se
        return Estimate(
            self.value, self.se, self.value - half_width, self.value + half_width
        ).finite()

    @property
    def is_significant(self) -> bool:
        """Whether the difference is significant in a sequential test.

        The test uses Robbins's normal-mixture boundary, so it stays valid however often it is
        repeated as data arrive. The result is False with fewer than `MIN_WEEKS` weeks of data.
        """
        from scipy.special import ndtr, stdtrit

        if self.weeks < MIN_WEEKS:
            return False
        g = 1 + self.weeks / MIXTURE_WEEKS
        z = sqrt(g / (g - 1) * (log(g) - 2 * log(2 * SEQUENTIAL_ALPHA)))
        # The standard error is an estimate, so z is replaced by the t quantile that has the same
        # tail probability.
        return abs(self.value) > self.se * float(stdtrit(self.degrees_of_freedom, ndtr(z)))


def independent_difference(sums: PairedSums, metric: str) -> Estimate:
    """Return the mean difference in a metric between two models, assuming independent rows.

    Without weights, the estimate and standard error are those of the paired t-test. The interval is
    a Wald interval.
    """
    mean, row_variance = _mean_and_row_variance(sums, metric)
    return Estimate.wald(mean, sqrt(row_variance)).finite()


def clustered_difference(sums: PairedSums, metric: str, repeat_effect: float = 1.0) -> Difference:
    """Return the mean difference in a metric between two models, allowing for correlated rows.

    The variance is the largest of three estimates: unclustered, clustered by day and clustered by
    week. The extra variance from scoring the same people repeatedly is then added.

    Args:
        repeat_effect: The design effect of scoring the same people repeatedly. The extra variance
            is (repeat_effect - 1) times the variance that independent rows would have.
    """
    mean, row_variance = _mean_and_row_variance(sums, metric)
    daily_residuals = (sums[metric] - mean * sums["size"]) / sums["size"].sum()
    day = sums["day"] - sums["day"].min()
    weekly_residuals = np.bincount(
        np.unique(day // 7, return_inverse=True)[1], daily_residuals
    ).astype(float)
    total_variance = (
        max([row_variance, *_ar1_variance(daily_residuals), *_ar1_variance(weekly_residuals)])
        + (repeat_effect - 1) * row_variance
    )
    df = min(len(day) - 1, len(weekly_residuals) + 2) if len(day) > 1 else np.inf
    return Difference(mean, sqrt(total_variance), df, len(weekly_residuals))


def _mean_and_row_variance(sums: PairedSums, metric: str) -> tuple[float, float]:
    """Return the weighted mean difference in a metric, and its variance if rows are independent."""
    total = {key: float(column.sum()) for key, column in sums.items()}
    mean, units = total[metric] / total["size"], total["units"]
    squares = total[f"{metric} squared"] - 2 * mean * total[f"{metric} by size"]
    squares = max(squares + mean**2 * total["size squared"], 0)
    return mean, squares / total["size"] ** 2 * units / max(units - 1, 1)


def _ar1_variance(residuals: Floats) -> Iterator[float]:
    """Yield the variance of the sum of daily or weekly residuals, under an AR(1) model.

    The variance for independent residuals is multiplied by (1 + rho) / (1 - rho), where rho is
    their lag-1 autocorrelation. Nothing is yielded if there are fewer than two residuals, or if all
    are 0.
    """
    count, squares = len(residuals), float(residuals @ residuals)
    if count > 1 and squares:
        # Residuals that sum to zero understate the autocorrelation, so its bias is corrected.
        rho = float(residuals[1:] @ residuals[:-1]) / squares
        rho = float(np.clip(rho + (1 + 3 * rho) / count, 0, MAX_AUTOCORRELATION))
        yield squares * count / (count - 1) * (1 + rho) / (1 - rho)


def auc_difference(rows: Tally, other_scores: Floats) -> Estimate:
    """Return the AUC of `other_scores` minus the AUC of the scores in `rows`.

    The standard error is DeLong's for paired samples. `other_scores` holds a second model's score
    for each cell of `rows`.
    """
    if reason := missing_class_reason(rows.weight, rows.total):
        return Estimate(reason=reason)
    events, non_events = rows.total, rows.weight - rows.total
    event_term, non_event_term = _row_placements(
        other_scores, events, non_events
    ) - _row_placements(rows.prediction, events, non_events)
    difference = float(events @ event_term / events.sum())
    event_term = (event_term - difference) / events.sum()
    non_event_term = (non_event_term - difference) / non_events.sum()
    if is_weighted(rows):
        return Estimate.wald(
            difference, sqrt(weighted_sum_variance(rows, event_term, non_event_term))
        ).finite()
    variances = (
        count @ term**2 * count.sum() / max(count.sum() - 1, 1)
        for count, term in ((events, event_term), (non_events, non_event_term))
    )
    return Estimate.wald(difference, sqrt(sum(variances))).finite()


def _row_placements(prediction: Floats, events: Floats, non_events: Floats) -> Floats:
    """Return each row's two DeLong placement values, in an array of shape (2, rows).

    The first is the share of non-events with a lower score than the row. The second is the share of
    events with a higher score. Ties count as half.
    """
    rank = np.unique(prediction, return_inverse=True)[1]
    counts = (np.bincount(rank, column).astype(float) for column in (events, non_events))
    return np.array(placements(*counts))[:, rank]


def outliers(estimates: Mapping[K, tuple[Estimate, float]], alpha: float) -> set[K]:
    """Return the keys of the estimates that differ significantly from the others.

    Each estimate is compared with the weighted mean of the others by a two-sided z-test. The most
    extreme outlier is removed before the rest are tested again, since it would make them all look
    different. If only two estimates remain and they differ, both are returned.

    Args:
        estimates: An independent estimate and its weight, for each key.
        alpha: The significance level of each test.

    >>> values = {"a": 0.0, "b": 0.1, "c": 2.0}
    >>> outliers({key: (Estimate.wald(value, 0.1), 1) for key, value in values.items()}, 0.01)
    {'c'}
    """
    # The standard error is derived from the interval, whose width stays positive even for a
    # proportion of 0 or 1.
    remaining = {
        key: (estimate.value, (estimate.upper - estimate.lower) / (2 * Z_95), weight)
        for key, (estimate, weight) in estimates.items()
        if estimate.value is not None and estimate.lower is not None and estimate.upper is not None
    }
    outlier_keys: set[K] = set()
    while len(remaining) > 1:
        z_scores = {
            key: _z_against_others(
                value, se, [entry for other, entry in remaining.items() if other != key]
            )
            for key, (value, se, _) in remaining.items()
        }
        most_extreme = max(z_scores, key=z_scores.__getitem__)
        if erfc(z_scores[most_extreme] / sqrt(2)) > alpha:
            break
        outlier_keys |= remaining.keys() if len(remaining) == 2 else {most_extreme}
        del remaining[most_extreme]
    return outlier_keys


def _z_against_others(value: float, se: float, others: list[tuple[float, float, float]]) -> float:
    """Return the absolute z-score of the difference between a value and the mean of the others.

    Each entry of `others` is (value, standard error, weight), and their mean is weighted.
    """
    total_weight = sum(weight for _, _, weight in others)
    mean = sum(other * weight for other, _, weight in others) / total_weight
    return abs(value - mean) / hypot(
        se, *(other_se * weight / total_weight for _, other_se, weight in others)
    )
