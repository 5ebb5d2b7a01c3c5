"""Samples side by side, so that one NumPy call serves them all.

A stack is a `Tally` whose arrays have a cell in each row and a sample in each column. A figure
of each sample then broadcasts over its cells as a number does, and the functions here take a
single sample too. Short samples end in cells without rows, which repeat the last prediction.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.tally import Floats, Ints, Tally

CELLS_AT_ONCE = 32_768
"""So that the intermediate arrays stay in the processor's cache."""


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
