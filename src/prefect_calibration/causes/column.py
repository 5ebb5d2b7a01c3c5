"""A series' rows by one column, and the outcomes that were expected of them."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prefect_calibration.causes.broken_input import Commonest, foreign_bins, piled_bins
from prefect_calibration.core.bins import Bins
from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.families.base import Family
from prefect_calibration.stats.logistic import FitError
from prefect_calibration.stats.weighted import quantiles

BANDS = (0.2, 0.4, 0.6, 0.8, 0.95)
"""The quantiles of the reference's scores at which bands of the score end."""
RIDGE = 0.01
"""Lets a band without events be fitted."""


@dataclass(frozen=True)
class Column:
    """One series' rows by a feature or segment. Cells have the further columns `bin` and `band`."""

    name: str
    bins: Bins
    now: Tally
    reference: Tally
    is_segment: bool = False
    commonest: Commonest | None = None

    def by_bin(self, cells: Tally, values: Floats) -> Floats:
        return np.bincount(keys_of(cells, "bin"), values, len(self.bins)).astype(np.float64)

    def shares(self, cells: Tally) -> Floats:
        return self.by_bin(cells, cells.rows) / (cells.rows.sum() or 1)

    @property
    def has_pile(self) -> bool:
        """If so, `commonest` is needed to tell a default value from a new group of people."""
        return bool(piled_bins(self.bins, self.shares(self.reference), self.shares(self.now)))

    @property
    def foreign(self) -> list[int]:
        """The bins in which a broken feed seems to have put rows."""
        if self.is_segment or not len(self.reference):
            return []
        return foreign_bins(
            self.bins, self.shares(self.reference), self.shares(self.now), self.commonest
        )


class Question(NamedTuple):
    """What is to be explained.

    Attributes:
        is_change: a departure from the reference, and not from the stated risks.
        tolerance: of the level.
        inflation: of variances, by people who are scored again and again.
        is_mapped: the scores are those of a map, which has taken out the reference's own misfit.
    """

    family: Family
    is_change: bool
    tolerance: float
    inflation: float = 1.0
    is_mapped: bool = False


def band_edges(tally: Tally) -> list[float]:
    cells = tally[tally.rows > 0].by_prediction()
    # Rounded, so that the order in which a database adds moves no row to another band.
    return sorted({float(f"{x:.9g}") for x in quantiles(cells.prediction, cells.rows, BANDS)})


def expected_now(question: Question, column: Column) -> Floats:
    """Of each cell now, had nothing changed."""
    family, cells, reference = question.family, weighed(column.now), weighed(column.reference)
    line = line_of(family, cells)
    if question.is_change and not question.is_mapped and len(reference):
        with suppress(FitError):
            fit = family.fit(
                terms_of(family, reference), reference, line_of(family, reference), RIDGE
            )
            line = line + terms_of(family, cells, reference) @ fit
    expected: Floats = family.link.mean(line)
    return expected


def terms_of(family: Family, cells: Tally, scaled_by: Tally | None = None) -> Floats:
    """Level and slope."""
    scale = line_of(family, scaled_by or cells)
    slope = (line_of(family, cells) - scale.mean()) / max(
        scale.std(), 1e-6 * abs(scale.mean()), 1e-99
    )
    return np.column_stack([np.ones(len(cells)), slope])


def line_of(family: Family, cells: Tally) -> Floats:
    line: Floats = family.link.line(cells.prediction)
    return line


def weighed(cells: Tally) -> Tally:
    return cells[cells.weight > 0]


def keys_of(cells: Tally, name: str) -> Ints:
    return cells.column(name).astype(np.int64)
