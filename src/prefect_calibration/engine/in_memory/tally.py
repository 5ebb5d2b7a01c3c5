"""The tally of a sample in memory."""

from collections.abc import Sequence
from dataclasses import replace
from math import sqrt

import numpy as np

from prefect_calibration.core.tally import Tally
from prefect_calibration.engine.in_memory.rows import UsableRows
from prefect_calibration.families.base import Family
from prefect_calibration.sources.weights import row_sums
from prefect_calibration.stats.censoring import is_out_of_reach, uncensored
from prefect_calibration.stats.grid import EXACT_LIMIT, on_grid


def sample_tally(
    family: Family, usable: UsableRows, thresholds: Sequence[float], *, exact: bool
) -> Tally:
    """Empty where nobody reached the horizon."""
    prediction, outcome = usable.prediction, usable.outcome
    sums = row_sums(family, outcome, usable.sizes)
    each = Tally.of(prediction, sums.pop("total"), rows=sums.pop("rows", 1.0))
    each = replace(each, sums=sums)
    if usable.follow_up:
        if is_out_of_reach(*usable.follow_up):
            return Tally.of([], [])
        each = uncensored(each, *usable.follow_up)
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
    if "count" in usable.sizes:
        added["rows"] = each.rows
    return on_grid(prediction, outcome, family.cuts, grids, thresholds, family.sums, added)
