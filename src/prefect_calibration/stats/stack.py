"""Weighted means, quantiles and groups of many samples, stacked so that one call serves all.

A stack is a `Tally` whose arrays have a cell in each row and a sample in each column. A figure
of each sample then broadcasts over its cells as a number does, and the functions here take a
single sample too. Short samples end in cells without rows, which repeat the last prediction.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prefect_calibration.core.panel import Z_95
from prefect_calibration.core.tally import Floats, Ints, Tally

CELLS_AT_ONCE = 32_768
"""So that the intermediate arrays stay in the processor's cache."""

GROUPS = 10
Figures = tuple[Any, Any, Any, Any]
"""A value, its standard error and its interval: of one sample, or of each in a stack."""


def stacks(tallies: Sequence[Tally]) -> Iterator[tuple[list[int], Tally]]:
    """Tallies of like size and columns as stacks, each with the places of its samples.

    A sample's padding depends on its own length alone, so its last digits never depend on
    what it is measured with.
    """
    alike: dict[tuple[int, tuple[str, ...]], list[int]] = defaultdict(list)
    for place, tally in enumerate(tallies):
        step = 1 << max(len(tally).bit_length() - 4, 2)
        alike[-(-len(tally) // step) * step, tuple(tally.sums)].append(place)
    for (length, _), places in alike.items():
        count = max(CELLS_AT_ONCE // length, 1)
        for some in (places[first : first + count] for first in range(0, len(places), count)):
            yield some, _stacked([tallies[place] for place in some], length)


def _stacked(tallies: Sequence[Tally], length: int) -> Tally:
    lengths, cell = np.array([len(each) for each in tallies])[:, None], np.arange(length)
    at = np.cumsum(lengths)[:, None] - lengths + np.minimum(cell, lengths - 1)
    columns = {name: column[at] for name, column in Tally.sum(tallies).columns.items()}
    for name in columns.keys() - {"prediction"}:
        columns[name][cell >= lengths] = 0
    return Tally.from_columns({name: column.T for name, column in columns.items()})


def sample(cells: Tally, place: int) -> Tally:
    """One sample of a stack, without its padding."""
    return cells[: np.count_nonzero(cells.rows[:, place]), place]


def total(values: NDArray[Any]) -> Any:
    """Over the cells. NumPy adds pairwise only along contiguous memory."""
    return np.asfortranarray(values).sum(axis=0)


def dot(one: Floats, other: Floats) -> Any:
    return np.vecdot(np.asfortranarray(one).T, np.asfortranarray(other).T)


def pick(values: NDArray[Any], cells: Ints) -> Any:
    """Each sample's values in its own `cells`."""
    if values.ndim == 1:
        return values[cells]
    return values.T.take(cells.T + len(values) * np.arange(values.shape[1])[:, None]).T


def search(ordered: Floats, values: Floats, side: Any = "left") -> Ints:
    """`numpy.searchsorted` for each sample's own values."""
    if ordered.ndim == 1:
        found: Ints = ordered.searchsorted(values, side)
        return found
    pairs = zip(ordered.T, values.T, strict=True)
    return np.array([own.searchsorted(wanted, side) for own, wanted in pairs]).T


def group_sums(values: Floats, edges: Ints) -> Floats:
    """Of the cells from each edge up to the next. The edges ascend."""
    flat = (
        edges if values.ndim == 1 else edges.T + len(values) * np.arange(values.shape[1])[:, None]
    )
    sums = np.add.reduceat(np.append(values.T, 0), flat.ravel()).reshape(flat.shape)
    return np.where(edges[1:] > edges[:-1], sums.T[:-1], 0)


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
