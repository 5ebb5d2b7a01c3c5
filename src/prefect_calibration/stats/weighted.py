"""Means, quantiles and groups of values that each stand for a number of rows."""

import numpy as np
from numpy.typing import ArrayLike

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Ints, Tally

GROUPS = 10


def quantiles(ordered: Floats, rows: Floats, levels: ArrayLike) -> Floats:
    """R's default (type 7) quantiles of ascending values, each repeated `rows` times.

    >>> quantiles(np.array([1.0, 5.0]), np.array([3.0, 1.0]), [0.5, 0.75])
    array([1., 2.])
    """
    ends = np.cumsum(rows)
    rank = (ends[-1] - 1) * np.asarray(levels, dtype=np.float64)
    whole = np.floor(rank)
    cells = np.minimum(np.searchsorted(ends, [whole, whole + 1], "right"), len(ordered) - 1)
    below, above = ordered[cells]
    result: Floats = below + (rank - whole) * (above - below)
    return result


def decile_starts(ordered: Floats, rows: Floats) -> Ints:
    """The first cell of each group, cut at the distinct deciles and closed on the right."""
    breaks = np.unique(quantiles(ordered, rows, np.arange(GROUPS + 1) * (1 / GROUPS)))
    return np.unique(np.append(0, np.searchsorted(ordered, breaks[1:-1], "right")))


def group_ranges(ordered: Floats, starts: Ints) -> dict[str, Floats]:
    return {"lowest": ordered[starts], "highest": ordered[np.append(starts[1:], 0) - 1]}


def standardised(values: Floats, rows: Floats) -> tuple[Floats, float, float]:
    """The values in standard deviations from their mean; then that mean and deviation."""
    mean = rows @ values / rows.sum()
    sd = np.sqrt(rows @ (values - mean) ** 2 / rows.sum())
    return (values - mean) / sd, float(mean), float(sd)


def mean_estimate(means: Floats, cells: Tally, within: Floats) -> Estimate:
    """The mean of all rows, given each cell's mean and sum of squares. Weights average 1."""
    rows, count = cells.weight, cells.weight.sum()
    mean = rows @ means / count
    squares = cells.squared_weight @ ((means - mean) ** 2 + within / rows)
    return Estimate.wald(mean, np.sqrt(squares / (count - 1) / count))


def on_log_scale(value: float, se: float) -> Estimate:
    """A positive estimate with an interval that is symmetric in its logarithm."""
    factor = np.exp(Z_95 * np.divide(se, value))
    return Estimate(value, se, value / factor, value * factor)


def positive_mean(means: Floats, cells: Tally, within: Floats) -> Estimate:
    """The mean of a loss, whose interval must stay above 0."""
    mean = mean_estimate(means, cells, within)
    return on_log_scale(mean.value or 0.0, mean.se or 0.0)


def wilson(events: Floats, rows: Floats) -> tuple[Floats, Floats]:
    """Wilson's 95% interval for a proportion."""
    centre = events + Z_95**2 / 2
    half = Z_95 * np.sqrt(events * (rows - events) / rows + Z_95**2 / 4)
    lower, upper = (centre - half) / (rows + Z_95**2), (centre + half) / (rows + Z_95**2)
    return np.where(events > 0, lower, 0.0), np.where(events < rows, upper, 1.0)
