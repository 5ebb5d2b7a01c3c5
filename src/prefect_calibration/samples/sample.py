"""A sample in memory, before and after the row rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.families.base import Family
from prefect_calibration.families.scales import LARGEST, Scale
from prefect_calibration.sources.weights import LEAST, MOST, row_sums
from prefect_calibration.stats import classes
from prefect_calibration.stats.censoring import is_out_of_reach, uncensored
from prefect_calibration.stats.grid import EXACT_LIMIT, Grid, on_grid

Column = NDArray[Any]


class FollowUp(NamedTuple):
    """For how long each row was followed, and the outcomes that rule the event out."""

    time: Floats
    horizon: float
    competing: Sequence[object] = ()


@dataclass(frozen=True, eq=False)
class Sample:
    """The columns that `measure` was given, each as numbers or as text.

    Attributes:
        scores: One column or, for a model with classes, one for each of `classes`.
        sizes: The weights, counts or exposures, by the name of their setting.
    """

    family: Family
    scale: Scale
    outcomes: Column
    scores: Sequence[Column]
    classes: Sequence[str] = ()
    event: object = None
    sizes: Mapping[str, Column] = field(default_factory=dict)
    follow_up: FollowUp | None = None
    challengers: Mapping[str, Column] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class SampleRows:
    """What the row rules made of each row of a sample.

    Attributes:
        state: The row's place in `STATES`.
        outcome: The outcome as a number or, for a model with classes, the place of its class.
        predictions: One row for each column of scores.
        challengers: Their predictions, with NaN where one has no valid score.
        ended, is_censored: With follow-up, when the row left, in horizons, and whether it was lost.
    """

    state: Floats
    outcome: Floats
    predictions: Floats
    sizes: Mapping[str, Floats] = field(default_factory=dict)
    challengers: Mapping[str, Floats] = field(default_factory=dict)
    ended: Floats | None = None
    is_censored: NDArray[np.bool_] | None = None

    @property
    def prediction(self) -> Floats:
        first: Floats = self.predictions[0]
        return first

    @property
    def counts(self) -> Floats:
        """The number of cases that each row stands for."""
        return self.sizes.get("count", np.broadcast_to(1.0, self.state.shape))

    def __getitem__(self, at: NDArray[Any]) -> "SampleRows":
        return SampleRows(
            self.state[at],
            self.outcome[at],
            self.predictions[:, at],
            {name: size[at] for name, size in self.sizes.items()},
            {name: scores[at] for name, scores in self.challengers.items()},
            None if self.ended is None else self.ended[at],
            None if self.is_censored is None else self.is_censored[at],
        )


def clean_rows(sample: Sample) -> SampleRows | None:
    """Take plain numbers as they are, if no row rule could apply to any of them.

    That spares most samples the time that it takes to start DuckDB.
    """
    family, scale, sizes = sample.family, sample.scale, sample.sizes
    if sample.classes or sample.follow_up or sample.event is not None or "count" in sizes:
        return None
    (score,), outcome = sample.scores, sample.outcomes
    others = sample.challengers.values()
    if any(each.dtype == object for each in (outcome, score, *sizes.values(), *others)):
        return None
    is_clean = _lies_within(outcome, family.outcomes.low, family.outcomes.high)
    if family.has_events:
        is_clean = bool(((outcome == 0) | (outcome == 1)).all())
    scores = score, *(each[~np.isnan(each)] for each in others)
    is_clean &= all(_lies_within(each, scale.low, scale.high) for each in scores)
    if not (is_clean and all(_lies_within(each, LEAST, MOST) for each in sizes.values())):
        return None
    challengers = {name: scale.prediction(each) for name, each in sample.challengers.items()}
    state = np.broadcast_to(0.0, outcome.shape)
    return SampleRows(state, outcome, scale.prediction(score)[None], sizes, challengers)


def _lies_within(values: Floats, low: float, high: float) -> bool:
    """NaN does not."""
    return bool(len(values)) and bool(
        max(low, -LARGEST) <= values.min() <= values.max() <= min(high, LARGEST)
    )


def sample_tally(
    family: Family, rows: SampleRows, thresholds: Sequence[float], *, exact: bool
) -> Tally:
    """Tally usable rows, on a fine grid if there are many. None count if all were lost early."""
    prediction, outcome = rows.prediction, rows.outcome
    sums = row_sums(family, outcome, rows.sizes)
    each = Tally.of(prediction, sums.pop("total"), rows=sums.pop("rows", 1.0))
    each = replace(each, sums=sums)
    if rows.ended is not None and rows.is_censored is not None:
        if is_out_of_reach(rows.ended, rows.is_censored):
            return Tally.of([], [])
        each = uncensored(each, rows.ended, rows.is_censored)
    if exact or len(outcome) <= EXACT_LIMIT:
        scatter = {name: np.zeros(len(each)) for name in family.sums}
        return replace(each, sums={**scatter, **each.sums})
    mean = float(prediction.mean())
    offsets = prediction - mean
    fitting = family.grids(len(offsets), mean, sqrt(offsets @ offsets / len(offsets)))
    grids = [
        replace(grid, cells=max(grid.cells, fewest))
        for grid, fewest in zip(fitting, family.memory_cells, strict=True)
    ]
    added = {"total": each.total, **each.sums}
    if "count" in rows.sizes:
        added["rows"] = each.rows
    return on_grid(prediction, outcome, family.cuts, grids, thresholds, family.sums, added)


def class_tally(family: Family, rows: SampleRows, names: Sequence[str], *, exact: bool) -> Tally:
    """Tally each class against the rest, and stack those tallies."""
    parts = []
    for own, prediction in enumerate(rows.predictions):
        outcome = (rows.outcome == own).astype(np.float64)
        sums = classes.class_sums(own, outcome, list(rows.predictions), np.sqrt, np.where)
        tally = replace(Tally.of(prediction, outcome), sums=sums)
        if not exact and len(outcome) > EXACT_LIMIT:
            (grid,) = family.grids(len(outcome), float(prediction.mean()), float(prediction.std()))
            fine = Grid(grid.centre, grid.reach, max(grid.cells, *family.memory_cells))
            tally = on_grid(prediction, outcome, family.cuts, [fine], row_sums=sums)
        parts.append(classes.named(tally, own, list(names)))
    return classes.stacked(parts)
