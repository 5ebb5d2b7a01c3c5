"""Grids, and rows held in memory grouped on one, as the database does for a large window."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import log2, prod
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
    row_sums = {"rows": np.broadcast_to(1.0, outcome.shape), "total": outcome, **(row_sums or {})}
    weight = row_sums.get("weight", row_sums["rows"])
    size = (grids[0].cells + 1 + len(thresholds)) * prod(grid.cells + 1 for grid in grids[1:])
    sums: dict[str, Floats] = defaultdict(lambda: np.zeros(size))
    # Offsets from one of a cell's own rows keep equal values exactly equal, and squares precise.
    x_anchor, y_anchor = np.full(size, np.nan), np.full(size, np.nan)
    for part in (slice(start, start + CHUNK) for start in range(0, len(outcome), CHUNK)):
        x, y = prediction[part], outcome[part]
        cell = _cell(x, y, axes, grids, thresholds)
        dx = _offsets(x, cell, x_anchor)
        added = {name: each[part] for name, each in row_sums.items()} | {"dx": weight[part] * dx}
        if SCATTER[0] in further:
            dy = _offsets(y, cell, y_anchor)
            added |= {"dy": weight[part] * dy, "xx": added["dx"] * dx, "xy": added["dx"] * dy}
            added["yy"] = added["dy"] * dy
        for name, each in added.items():
            np.add.at(sums[name], cell, each)
    divisor = np.maximum(sums.get("weight", sums["rows"]), 1e-300)
    shift = sums.pop("dx") / divisor
    if SCATTER[0] in further:
        rise = sums.pop("dy") / divisor
        sums["xx"] = np.maximum(sums["xx"] - divisor * shift * shift, 0)
        sums["xy"] -= divisor * shift * rise
        sums["yy"] = np.maximum(sums["yy"] - divisor * rise * rise, 0)
    columns = {"day": np.zeros(size, np.int64), "prediction": x_anchor + shift, **sums}
    return Tally.from_columns(columns)[sums["rows"] > 0]


def _offsets(values: Floats, cell: Ints, anchors: Floats) -> Floats:
    """From each cell's anchor. A cell that has none yet takes one of these values."""
    offsets: Floats = values - anchors.take(cell)
    new = np.flatnonzero(np.isnan(offsets))
    anchors[cell[new]] = values[new]
    offsets[new] = values[new] - anchors[cell[new]]
    return offsets


def _cell(
    prediction: Floats,
    outcome: Floats,
    axes: Cuts,
    grids: Sequence[Grid],
    thresholds: Sequence[float],
) -> Ints:
    # The first axis and the count of thresholds passed both rise with the prediction, so their
    # sum changes wherever either does.
    passed = np.zeros(len(prediction), np.int8)
    for threshold in thresholds:
        passed += (prediction >= threshold - THRESHOLD_SLACK).view(np.int8)
    first, *others = (
        np.floor(grid.position(axis)) + grid.cells // 2
        for grid, axis in zip(grids, axes(prediction, outcome), strict=True)
    )
    cell: Ints = first.astype(np.int64)
    cell += passed
    for grid, index in zip(grids[1:], others, strict=True):
        cell = cell * (grid.cells + 1) + index.astype(np.int64)
    return cell
