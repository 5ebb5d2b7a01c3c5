"""Grids, and rows held in memory grouped on one, as the database does for a large window."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import log2
from typing import Any

import numpy as np

from prefect_calibration.core.tally import SCATTER, Floats, Ints, Tally

Cuts = Callable[[Floats, Floats], tuple[Floats, ...]]
"""From predictions and outcomes, the values that the grids cut."""
CHUNK = 32_768
"""Rows handled at a time, so that the intermediate arrays stay in the processor's cache."""


EXACT_LIMIT = 50_000
"""Samples of up to this many rows are grouped by their exact values."""

MOST_GRADES = 25
"""A score with up to this many distinct values keeps them apart, and each is tested."""

THRESHOLD_SLACK = 1e-12
"""A prediction this near to a decision threshold is on it: 12.3 / 100 is not exactly 0.123."""


@dataclass(frozen=True)
class Grid:
    """At most `cells` cells over the whole line, finest near `centre`, which is an edge.

    Half of the cells lie within `reach` of the centre.
    """

    centre: float
    reach: float
    cells: int

    def position(self, value: Any, absolute: Any = np.abs) -> Any:
        """A number whose floor names the cell. Works on arrays and on SQL expressions."""
        distance = value - self.centre
        return distance * (self.cells / 2) / (absolute(distance) + self.reach)


def steady(centre: float, spread: float) -> tuple[float, float]:
    """Round a grid's frame, so that the last bits of a database's sums cannot move it."""
    spread = 2.0 ** round(log2(spread))
    return round(centre / spread * 4) * spread / 4, spread


def on_grid(
    prediction: Floats,
    outcome: Floats,
    axes: Cuts,
    grids: Sequence[Grid],
    thresholds: Sequence[float] = (),
    further: Sequence[str] = (),
    row_sums: Mapping[str, Floats] | None = None,
) -> Tally:
    """The rows' tally, without sorting them. No cell straddles a threshold.

    Args:
        further: the names of the tally's columns of scatter.
        row_sums: what each row adds to columns such as `weight`, `rows` and `total`.
    """
    cell = np.empty(len(prediction), dtype=np.int64)
    for start in range(0, len(cell), CHUNK):
        part = slice(start, start + CHUNK)
        cell[part] = _cell(prediction[part], outcome[part], axes, grids, thresholds)
    row_sums = {"total": outcome, **(row_sums or {})}
    sums = {name: np.bincount(cell, each).astype(np.float64) for name, each in row_sums.items()}
    rows = sums.pop("rows") if "rows" in sums else np.bincount(cell).astype(np.float64)
    total, weight = sums.pop("total"), row_sums.get("weight", row_sums.get("rows"))
    divisor = np.maximum(sums.get("weight", rows), 1e-300)

    def added(values: Floats) -> Floats:
        return np.bincount(cell, values if weight is None else values * weight).astype(np.float64)

    # Averaging offsets from one of a cell's own rows keeps equal predictions exactly equal.
    anchor = np.zeros(len(rows))
    anchor[cell] = prediction
    dx = anchor.take(cell)
    np.subtract(prediction, dx, out=dx)
    shift = added(dx) / divisor
    if SCATTER[0] in further:
        dx -= shift.take(cell)
        dy = outcome - (total / divisor).take(cell)
        products = zip(SCATTER, ((dx, dx), (dx, dy), (dy, dy)), strict=True)
        sums |= {name: added(a * b) for name, (a, b) in products}
    return Tally(np.zeros(len(rows), np.int64), anchor + shift, rows, total, sums)[rows > 0]


def _cell(
    prediction: Floats,
    outcome: Floats,
    axes: Cuts,
    grids: Sequence[Grid],
    thresholds: Sequence[float],
) -> Ints:
    first, *others = (
        np.floor(grid.position(axis)).astype(np.int64) + grid.cells // 2
        for grid, axis in zip(grids, axes(prediction, outcome), strict=True)
    )
    # The first axis and the count of thresholds passed both rise with the prediction, so their
    # sum changes wherever either does.
    cell: Ints = first
    for threshold in thresholds:
        cell += prediction >= threshold - THRESHOLD_SLACK
    for grid, index in zip(grids[1:], others, strict=True):
        cell = cell * (grid.cells + 1) + index
    return cell
