"""The tally: rows grouped into cells, from which every statistic is computed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Tally:
    """Cells of rows with a known outcome, in any order. Cells may share a prediction.

    Attributes:
        day: the cell's day as `date.toordinal()`, or 0 where days do not matter.
        prediction: the mean prediction of the cell's rows.
        rows: how many rows the cell stands for.
        total: the sum of their outcomes; for a binary model, the events.
        scatter: for regression, the sums of squares and products about the cell's own means, as
            the rows prediction², prediction x outcome and outcome². A regression cell never
            mixes errors of both signs, so absolute errors add up too. Binary tallies have none:
            the shape is (3, cells) or (0, cells).
    """

    day: Ints
    prediction: Floats
    rows: Floats
    total: Floats
    scatter: Floats

    @classmethod
    def of(
        cls,
        prediction: ArrayLike,
        total: ArrayLike,
        *,
        rows: ArrayLike = 1.0,
        day: ArrayLike = 0,
        moments: int = 0,
    ) -> "Tally":
        """Cells without scatter, such as single rows. `moments` is the kind's."""
        prediction = np.asarray(prediction, dtype=np.float64)
        return cls(
            day=np.broadcast_to(np.asarray(day, dtype=np.int64), prediction.shape),
            prediction=prediction,
            rows=np.broadcast_to(np.asarray(rows, dtype=np.float64), prediction.shape),
            total=np.asarray(total, dtype=np.float64),
            scatter=np.zeros((moments, len(prediction))),
        )

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        """All the cells of `tallies` together."""
        parts = [tally for tally in tallies if len(tally)] or [cls.of([], [])]
        return cls(
            day=np.concatenate([part.day for part in parts]),
            prediction=np.concatenate([part.prediction for part in parts]),
            rows=np.concatenate([part.rows for part in parts]),
            total=np.concatenate([part.total for part in parts]),
            scatter=np.concatenate([part.scatter for part in parts], axis=1),
        )

    def __len__(self) -> int:
        return len(self.prediction)

    def __getitem__(self, cells: NDArray[Any] | slice) -> "Tally":
        return Tally(
            self.day[cells],
            self.prediction[cells],
            self.rows[cells],
            self.total[cells],
            self.scatter[:, cells],
        )

    @property
    def outcome(self) -> Floats:
        """The mean outcome of each cell."""
        return self.total / self.rows

    @property
    def outcome_scatter(self) -> Floats:
        """The sum of squares of each cell's outcomes about their mean. Regression only."""
        return np.asarray(self.scatter[2])

    def without_days(self) -> "Tally":
        return replace(self, day=np.zeros(len(self), dtype=np.int64))

    def by_prediction(self) -> "Tally":
        """One cell for each distinct prediction, in ascending order and without days."""
        # Sorting one key is several times as quick as the sort in `merged`.
        cells = self.without_days()[np.argsort(self.prediction)]
        has_ties = (cells.prediction[1:] == cells.prediction[:-1]).any()
        return cells.merged(cells.prediction) if has_ties else cells

    def merged(self, *keys: NDArray[Any]) -> "Tally":
        """One cell for each day and combination of `keys`, sorted by them."""
        if not len(self):
            return self
        order = np.lexsort((*keys[::-1], self.day))
        cells = self[order]
        is_first = np.zeros(len(self), dtype=bool)
        is_first[0] = True
        for key in (self.day, *keys):
            ordered = key[order]
            is_first[1:] |= ordered[1:] != ordered[:-1]
        firsts = np.flatnonzero(is_first)
        group = np.cumsum(is_first) - 1
        rows = np.add.reduceat(cells.rows, firsts)
        total = np.add.reduceat(cells.total, firsts)
        # Averaging offsets from the first cell keeps equal predictions exactly equal.
        anchor = cells.prediction[firsts]
        offsets = cells.rows * (cells.prediction - anchor[group])
        prediction = anchor + np.add.reduceat(offsets, firsts) / rows
        scatter = cells.scatter
        if len(scatter):
            dx, dy = cells.prediction - prediction[group], cells.outcome - (total / rows)[group]
            scatter = scatter + cells.rows * np.array([dx * dx, dx * dy, dy * dy])
        return Tally(
            cells.day[firsts], prediction, rows, total, np.add.reduceat(scatter, firsts, axis=1)
        )
