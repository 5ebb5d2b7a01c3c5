"""Means, quantiles and groups of values that each stand for a number of rows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prefect_calibration.core.panel import Z_95
from prefect_calibration.core.tally import Floats, Ints
from prefect_calibration.stats.stack import dot, pick, search, total

GROUPS = 10
Figures = tuple[Any, Any, Any, Any]
"""A value, its standard error and its interval: of one sample, or of each in a stack."""


def quantiles(ordered: Floats, rows: Floats, levels: ArrayLike) -> Floats:
    """R's default (type 7) quantiles of ascending values, each repeated `rows` times.

    >>> quantiles(np.array([1.0, 5.0]), np.array([3.0, 1.0]), [0.5, 0.75])
    array([1., 2.])
    """
    ends = rows.cumsum(axis=0)
    rank = np.multiply.outer(np.asarray(levels, dtype=np.float64), ends[-1] - 1)
    whole = np.floor(rank)
    cells = search(ends, np.concatenate([whole, whole + 1]), "right")
    around = pick(ordered, np.minimum(cells, len(ordered) - 1))
    below, above = around[: len(rank)], around[len(rank) :]
    result: Floats = below + (rank - whole) * (above - below)
    return result


def decile_bounds(ordered: Floats, rows: Floats) -> Ints:
    """The first cell of each tenth, closed on the right, and then the end. Ties empty some."""
    breaks = np.sort(quantiles(ordered, rows, np.arange(GROUPS + 1) * (1 / GROUPS)), axis=0)
    edges = np.where(breaks < breaks[-1], search(ordered, breaks, "right"), len(ordered))
    edges[:-1][breaks[:-1] == breaks[0]] = 0
    return edges


def decile_starts(ordered: Floats, rows: Floats) -> Ints:
    """The first cell of each tenth that is not empty."""
    return np.unique(decile_bounds(ordered, rows))[:-1]


def group_ranges(ordered: Floats, starts: Ints) -> dict[str, Floats]:
    ends = np.concatenate([starts[1:], np.full_like(starts[:1], len(ordered))])
    lowest = pick(ordered, np.minimum(starts, len(ordered) - 1))
    return {"lowest": lowest, "highest": pick(ordered, ends - 1)}


def standardised(values: Floats, rows: Floats) -> tuple[Floats, Any, Any]:
    """The values in standard deviations from their mean; then that mean and deviation."""
    mean = dot(rows, values) / total(rows)
    sd = np.sqrt(dot(rows, (values - mean) ** 2) / total(rows))
    return (values - mean) / sd, mean, sd


def on_own_scale(value: Any, se: Any) -> Figures:
    """With Wald's interval."""
    return value, se, value - Z_95 * se, value + Z_95 * se


def on_log_scale(value: Any, se: Any) -> Figures:
    """A positive estimate with an interval that is symmetric in its logarithm."""
    factor = np.exp(Z_95 * np.divide(se, value))
    return value, se, value / factor, value * factor


def wilson(events: Floats, rows: Floats, z: float = Z_95) -> tuple[Floats, Floats]:
    """Wilson's interval for a proportion."""
    centre = events + z**2 / 2
    half = z * np.sqrt(events * (rows - events) / rows + z**2 / 4)
    lower, upper = (centre - half) / (rows + z**2), (centre + half) / (rows + z**2)
    return np.where(events > 0, lower, 0.0), np.where(events < rows, upper, 1.0)


def quotient(above: NDArray[Any] | float, below: NDArray[Any]) -> Floats:
    """Divide, and return zero where there is nothing to divide by."""
    result: Floats = above / np.where(below > 0, below, np.inf)
    return result
