"""What sets binary and regression models apart: their scale, their grid and their metrics."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import log, log2, sqrt
from typing import Any, Literal

import numpy as np

from prefect_calibration.stats.tally import Floats, Tally

KindName = Literal["binary", "regression"]

EXACT_LIMIT = 50_000
"""Samples of up to this many rows are grouped by their exact values."""

LOGIT_CLIP = 1e-12
"""Predictions nearer than this to 0 or 1 are clipped, for the logit only."""

THRESHOLD_SLACK = 1e-12
"""A prediction this near to a decision threshold is on it: 12.3 / 100 is not exactly 0.123."""

DEFAULT_THRESHOLDS = (0.05, 0.1, 0.2, 0.3)


def logit(probability: Floats) -> Floats:
    clipped = np.clip(probability, LOGIT_CLIP, 1 - LOGIT_CLIP)
    return np.log(clipped / (1 - clipped))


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


class Kind(ABC):
    """A kind of model."""

    name: KindName
    moments: int
    """How many rows `Tally.scatter` has."""
    metrics: tuple[str, ...]
    stored_cells: tuple[int, ...]
    """The most cells on each axis of a stored day."""
    memory_cells: tuple[int, ...]
    """The fewest cells on each axis for rows held in memory, where cells cost next to nothing."""

    @abstractmethod
    def grids(self, rows: float, mean: float, sd: float) -> tuple[Grid, ...]:
        """A grid for each axis, fine enough for `rows` predictions of this mean and SD."""

    @abstractmethod
    def axes(self, prediction: Any, outcome: Any, logit: Any = logit) -> tuple[Any, ...]:
        """The values that the grids cut. Works on arrays and on SQL expressions."""

    def coarsened(self, tally: Tally, thresholds: Sequence[float] = ()) -> Tally:
        """The tally at the bounded size in which it is stored. No cell straddles a threshold."""
        if not len(tally):
            return tally
        mean = float(np.average(tally.prediction, weights=tally.rows))
        sd = sqrt(np.average((tally.prediction - mean) ** 2, weights=tally.rows))
        grids = self.grids(tally.rows.sum(), mean, sd)
        axes = self.axes(tally.prediction, tally.outcome)
        keys = [
            np.floor(Grid(grid.centre, grid.reach, cells).position(axis))
            for grid, axis, cells in zip(grids, axes, self.stored_cells, strict=True)
        ]
        side = np.searchsorted(sorted(thresholds), tally.prediction + THRESHOLD_SLACK, "right")
        return tally.merged(*keys, side)


def _steady(centre: float, spread: float) -> tuple[float, float]:
    """Round a grid's frame, so that the last bits of a database's sums cannot move it."""
    spread = 2.0 ** round(log2(spread))
    return round(centre / spread * 4) * spread / 4, spread


class Binary(Kind):
    name = "binary"
    moments = 0
    stored_cells = (256,)
    memory_cells = (8192,)
    metrics = (
        "mean_prediction",
        "mean_outcome",
        "oe_ratio",
        "citl",
        "slope",
        "joint_intercept",
        "lrt_2df_statistic",
        "lrt_2df_p",
        "hl_statistic",
        "hl_p",
        "hl_large_sample_p",
        "hl_equal_events_statistic",
        "hl_equal_events_p",
        "hl_adjusted_statistic",
        "hl_adjusted_p",
        "ici",
        "e50",
        "e90",
        "emax",
        "brier",
        "log_loss",
        "spiegelhalter_z",
        "spiegelhalter_p",
        "auc",
        "average_precision",
    )

    def grids(self, rows: float, mean: float, sd: float) -> tuple[Grid, ...]:
        mean = min(max(mean, 1e-9), 1 - 1e-9)
        variance = mean * (1 - mean)
        centre, spread = _steady(log(mean / (1 - mean)), min(max(sd / variance, 1e-4), 2.0))
        # Grouping moves the slope by a fixed share of its standard error, so an uncertain
        # slope needs a finer grid to stay within 1e-3 of its exact value.
        slope_se = 1 / (spread * sqrt(rows * variance))
        # Rows in one cell tie. Where most crowd into a few cells that moves the AUC, and the
        # more so the fewer the rows and the events.
        for_ties = min(max(1e8 / rows, 4e6 / (rows * variance)), 16_384)
        cells = 2 ** round(log2(min(max(30_000 * slope_se, for_ties, 512), 131_072)))
        return (Grid(centre, 4 * spread, cells),)

    def axes(self, prediction: Any, outcome: Any, logit: Any = logit) -> tuple[Any, ...]:
        return (logit(prediction),)


class Regression(Kind):
    name = "regression"
    moments = 3
    stored_cells = (32, 16)
    memory_cells = (256, 32)
    metrics = (
        "mean_prediction",
        "mean_outcome",
        "r2",
        "rmse",
        "mae",
        "bias",
        "slope",
        "joint_intercept",
    )

    def grids(self, rows: float, mean: float, sd: float) -> tuple[Grid, ...]:
        centre, spread = _steady(mean, sd if sd > 1e-9 * abs(mean) else abs(mean) or 1.0)
        return Grid(centre, 2 * spread, 256), Grid(0.0, spread, 32)

    def axes(self, prediction: Any, outcome: Any, logit: Any = logit) -> tuple[Any, ...]:
        return prediction, outcome - prediction


KINDS: dict[KindName, Kind] = {"binary": Binary(), "regression": Regression()}
