"""The tally: rows grouped into cells, from which every statistic is computed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_NO_WEIGHT = 1e-300
"""Divides in place of 0, which is the weight of a cell whose rows were all censored."""

SCATTER = ("xx", "xy", "yy")
"""Columns for outcomes that are amounts: the sums of prediction², prediction x outcome and
outcome², about the cell's own means. Such a cell never mixes errors of both signs, so absolute
errors add up too."""
COUNTS = ("weight", "squared_weight", "people", "population")
"""Columns that equal `rows` where a tally lacks them. `population` is whom the rows stand for:
their sampling weights, without exposure or censoring."""


@dataclass(frozen=True, eq=False)
class Tally:
    """Cells of rows with a known outcome, in any order. Cells may share a prediction.

    Attributes:
        day: the cell's day as `date.toordinal()`, or 0 where days do not matter.
        prediction: the weighted mean prediction of the cell's rows.
        rows: how many rows the cell stands for.
        total: the weighted sum of their outcomes; for a binary model, the events.
        sums: further columns by name. All but `SCATTER` simply add up.
    """

    day: Ints
    prediction: Floats
    rows: Floats
    total: Floats
    sums: Mapping[str, Floats] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        prediction: ArrayLike,
        total: ArrayLike,
        *,
        rows: ArrayLike = 1.0,
        day: ArrayLike = 0,
        sums: Sequence[str] = (),
    ) -> "Tally":
        """Cells whose further columns, named by `sums`, are zero, as for single rows."""
        prediction = np.asarray(prediction, dtype=np.float64)
        return cls(
            day=np.broadcast_to(np.asarray(day, dtype=np.int64), prediction.shape),
            prediction=prediction,
            rows=np.broadcast_to(np.asarray(rows, dtype=np.float64), prediction.shape),
            total=np.asarray(total, dtype=np.float64),
            sums={name: np.zeros(len(prediction)) for name in sums},
        )

    @classmethod
    def from_columns(cls, columns: Mapping[str, NDArray[Any]]) -> "Tally":
        sums = dict(columns)
        day = sums.pop("day").astype(np.int64, copy=False)
        return cls(day, sums.pop("prediction"), sums.pop("rows"), sums.pop("total"), sums)

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        """All the cells of `tallies` together."""
        parts = [tally for tally in tallies if len(tally)] or [cls.of([], [])]
        names = dict.fromkeys(name for part in parts for name in part.sums)
        return cls(
            day=np.concatenate([part.day for part in parts]),
            prediction=np.concatenate([part.prediction for part in parts]),
            rows=np.concatenate([part.rows for part in parts]),
            total=np.concatenate([part.total for part in parts]),
            sums={name: np.concatenate([part.column(name) for part in parts]) for name in names},
        )

    def __len__(self) -> int:
        return len(self.prediction)

    def __getitem__(self, cells: Any) -> "Tally":
        sums = {name: column[cells] for name, column in self.sums.items()}
        return Tally(
            self.day[cells], self.prediction[cells], self.rows[cells], self.total[cells], sums
        )

    @property
    def columns(self) -> dict[str, NDArray[Any]]:
        first = {"day": self.day, "prediction": self.prediction, "rows": self.rows}
        return {**first, "total": self.total, **self.sums}

    def column(self, name: str) -> Floats:
        if name in self.sums:
            return self.sums[name]
        return self.rows if name in COUNTS else np.zeros_like(self.prediction)

    @property
    def weight(self) -> Floats:
        """What each cell counts for in an estimate."""
        return self.column("weight")

    @property
    def squared_weight(self) -> Floats:
        """What it counts for in that estimate's variance."""
        return self.column("squared_weight")

    @property
    def people(self) -> Floats:
        """What it counts for where small groups are withheld."""
        return self.column("people")

    @property
    def events(self) -> Floats:
        """The rows whose outcome is an event, whatever they weigh."""
        return self.sums.get("nonzero", self.total)

    @property
    def outcome(self) -> Floats:
        """The mean outcome of each cell."""
        return self.total / np.maximum(self.weight, _NO_WEIGHT)

    @property
    def expected(self) -> Floats:
        """What `total` would be, if the predictions were right."""
        return self.weight * self.prediction

    @property
    def means(self) -> tuple[float, float]:
        """The mean prediction and the mean outcome."""
        weight = self.weight.sum()
        return float(self.expected.sum() / weight), float(self.total.sum() / weight)

    @property
    def scatter(self) -> Floats:
        return np.array([self.column(name) for name in SCATTER])

    def without_days(self) -> "Tally":
        day = np.zeros(len(self), dtype=np.int64)
        return Tally(day, self.prediction, self.rows, self.total, self.sums)

    def by_prediction(self) -> "Tally":
        """One cell for each distinct prediction, in ascending order and without days."""
        # Sorting one key is several times as quick as the sort in `merged`.
        cells = self.without_days()[self.prediction.argsort()]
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
        if is_first.all():
            return cells
        firsts = np.flatnonzero(is_first)
        group = np.cumsum(is_first) - 1

        def added(column: Floats) -> Floats:
            return np.add.reduceat(column, firsts)

        weight, total = added(cells.weight), added(cells.total)
        # Averaging offsets from the first cell keeps equal predictions exactly equal.
        anchor = cells.prediction[firsts]
        weight = np.maximum(weight, _NO_WEIGHT)
        prediction = anchor + added(cells.weight * (cells.prediction - anchor[group])) / weight
        sums = dict(cells.sums)
        if SCATTER[0] in sums:
            dx, dy = cells.prediction - prediction[group], cells.outcome - (total / weight)[group]
            for name, product in zip(SCATTER, (dx * dx, dx * dy, dy * dy), strict=True):
                sums[name] = sums[name] + cells.weight * product
        sums = {name: added(column) for name, column in sums.items()}
        return Tally(cells.day[firsts], prediction, added(cells.rows), total, sums)
