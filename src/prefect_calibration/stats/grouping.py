"""Groups rows held in memory on a grid, as the database does for a large window."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prefect_calibration.stats.kinds import THRESHOLD_SLACK, Grid, Kind
from prefect_calibration.stats.tally import Floats, Ints, Tally

CHUNK = 32_768
"""Rows handled at a time, so that the intermediate arrays stay in the processor's cache."""


def memory_grids(prediction: Floats, kind: Kind) -> list[Grid]:
    grids = kind.grids(len(prediction), float(prediction.mean()), float(prediction.std()))
    return [
        replace(grid, cells=max(grid.cells, fewest))
        for grid, fewest in zip(grids, kind.memory_cells, strict=True)
    ]


def on_grid(
    prediction: Floats,
    outcome: Floats,
    kind: Kind,
    grids: Sequence[Grid],
    thresholds: Sequence[float] = (),
) -> Tally:
    """The rows' tally, without sorting them. No cell straddles a threshold."""
    cell = np.empty(len(prediction), dtype=np.int64)
    for start in range(0, len(cell), CHUNK):
        part = slice(start, start + CHUNK)
        cell[part] = _cell(prediction[part], outcome[part], kind, grids, thresholds)
    rows = np.bincount(cell).astype(np.float64)
    divisor = np.maximum(rows, 1)

    # Averaging offsets from one of a cell's own rows keeps equal predictions exactly equal.
    anchor = np.zeros(len(rows))
    anchor[cell] = prediction
    dx = anchor.take(cell)
    np.subtract(prediction, dx, out=dx)
    shift = np.bincount(cell, dx) / divisor
    total = np.bincount(cell, outcome).astype(np.float64)
    scatter = np.zeros((kind.moments, len(rows)))
    if kind.moments:
        dx -= shift.take(cell)
        dy = outcome - (total / divisor).take(cell)
        scatter[:] = [np.bincount(cell, a * b) for a, b in ((dx, dx), (dx, dy), (dy, dy))]
    return Tally(np.zeros(len(rows), np.int64), anchor + shift, rows, total, scatter)[rows > 0]


def _cell(
    prediction: Floats,
    outcome: Floats,
    kind: Kind,
    grids: Sequence[Grid],
    thresholds: Sequence[float],
) -> Ints:
    first, *others = (
        np.floor(grid.position(axis)).astype(np.int64) + grid.cells // 2
        for grid, axis in zip(grids, kind.axes(prediction, outcome), strict=True)
    )
    # The first axis and the count of thresholds passed both rise with the prediction, so their
    # sum changes wherever either does.
    cell: Ints = first
    for threshold in thresholds:
        cell += prediction >= threshold - THRESHOLD_SLACK
    for grid, index in zip(grids[1:], others, strict=True):
        cell = cell * (grid.cells + 1) + index
    return cell
