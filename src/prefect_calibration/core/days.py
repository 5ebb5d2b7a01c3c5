"""What is kept of the days that are not yet mature. It holds counts and sums, never a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

import numpy as np

from prefect_calibration.core.series import ALL
from prefect_calibration.core.tally import Floats, Tally

SCORE_CELLS = 50


@dataclass(frozen=True, eq=False)
class Day:
    """What was scored on a day, and the events that could first be seen on it. By series' name.

    Attributes:
        rows: all predictions, sound or not.
        faults: the bad ones, by reason.
        scores: the valid ones in at most `SCORE_CELLS` cells: prediction, rows and weight.
        features: rows by bin, under the series' name and then the feature's.
        arrivals: cells of the day scored, the day of the event, weight, squared weight and count.
            Days are ordinals, and an amount weighs its size. None until they have been read.
        loads: the day's age and its rows, at the last look before each time that they changed.
        age: in days, when it was last read.
    """

    day: date
    rows: Mapping[str, int] = field(default_factory=dict)
    faults: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    scores: Mapping[str, Floats] = field(default_factory=dict)
    features: Mapping[str, Mapping[str, Sequence[float]]] = field(default_factory=dict)
    arrivals: Mapping[str, Floats] | None = None
    loads: Sequence[Sequence[int]] = ()
    age: int = 0

    def size(self, name: str = ALL) -> int:
        return self.rows.get(name, 0)


def score_cells(tally: Tally) -> Floats:
    """Cells of about equal weight. Equal scores stay together, so a few grades stay exact."""
    cells = Tally(tally.day, tally.prediction, tally.rows, tally.total, {"weight": tally.weight})
    cells = cells.by_prediction()
    if len(cells) > SCORE_CELLS:
        middles = (np.cumsum(cells.weight) - cells.weight / 2) / cells.weight.sum()
        cells = cells.merged(np.floor(middles * SCORE_CELLS))
    return np.column_stack([cells.prediction, cells.rows, cells.weight])


def scores_of(days: Sequence[Day], name: str) -> Tally:
    """Pool the scores of one series on the stored days."""
    cells = [day.scores.get(name, np.empty((0, 3))) for day in days]
    return score_tally([day.day for day in days], cells)


def score_tally(days: Sequence[date], cells: Sequence[Floats]) -> Tally:
    """Turn each day's `score_cells` into one tally without outcomes."""
    prediction, rows, weight = np.concatenate([np.empty((0, 3)), *cells]).T
    ordinals = np.array([day.toordinal() for day in days], dtype=np.int64)
    on = np.repeat(ordinals, [len(part) for part in cells])
    return Tally(on, prediction, rows, np.zeros(len(rows)), {"weight": weight})


@dataclass(frozen=True)
class RecentSegment:
    """One series over the days that are not yet mature.

    Attributes:
        psi: of the latest week's scores against the reference.
        events, events_due: how many were seen so far, and how many the reference leads one to
            expect, were each as heavy as its average one.
    """

    segment: str
    rows: int
    bad_rows: int = 0
    psi: float | None = None
    events: float | None = None
    events_due: float | None = None


@dataclass(frozen=True)
class RecentDay:
    """All cases together on one of those days. The events are those of its predictions."""

    day: date
    rows: int
    bad_rows: int
    psi: float | None = None
    events: float | None = None
    events_due: float | None = None


@dataclass(frozen=True)
class Recent:
    """What the latest run knew of the days from `start` and before `before`.

    Attributes:
        as_of: the day of that run.
        delay_days: how late rows are taken to be loaded. Later days are not yet looked at.
        last_prediction: the latest day that has any.
        notes: sentences on what could not be looked for, and why.
    """

    as_of: date
    start: date
    before: date
    delay_days: int
    last_prediction: date | None
    segments: Sequence[RecentSegment] = ()
    days: Sequence[RecentDay] = ()
    notes: Sequence[str] = ()
