"""Recognising a window's rows by their daily sums, which is all that is stored of them."""

from collections.abc import Sequence
from math import sqrt

import numpy as np

from prefect_calibration.core.readings import Profile
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.repeats import thinned

_FARTHEST = 0.25
"""About the share of rows that may differ. Other rows from the same population are at 2."""
_LATE_EVENTS = 0.1

WindowSums = tuple[Profile, Tally]


def are_same_rows(pairs: Sequence[tuple[WindowSums, WindowSums]]) -> bool:
    """Whether windows as stored and as read hold the same rows, but for late outcomes and slips."""
    gaps, spreads = np.zeros(3), np.zeros(3)
    for (had, stored), (has, read) in pairs:
        # Release 0.1.0 did not count the scores that came after their event, or leave all out.
        after_event = max(has.after_event - had.after_event, 0)
        gaps[0] += max(abs(has.predictions - had.predictions) - after_event, 0)
        spreads[0] += had.predictions
        if not len(stored):
            continue
        before, after = _daily(stored, read)
        late = max(had.no_outcome - has.no_outcome, 0) / before.shape[1]
        each = stored.weight.sum() / stored.rows.sum()
        for i, values in enumerate((stored.prediction, stored.outcome), 1):
            mean = np.average(values, weights=stored.weight)
            variance = np.average((values - mean) ** 2, weights=stored.weight)
            gap = after[i] - before[i] - mean * (after[0] - before[0])
            if i == 2 and had.events:
                gap -= np.clip(gap, 0, _LATE_EVENTS * before[i])
            excused = (
                late * sqrt(variance) + after_event / before.shape[1]
            ) * each + 1e-6 * np.abs(before[i])
            gaps[i] += (np.maximum(np.abs(gap) - excused, 0) ** 2).sum()
            spreads[i] += variance * stored.squared_weight.sum()
    return bool((gaps <= _FARTHEST * spreads).all())


def was_loaded_twice(stored: WindowSums, read: WindowSums) -> bool:
    """Whether the rows that have gone were copies of those that remain."""
    (had, tally), (has, present) = stored, read
    if _has_repeated_days(tally, present):
        return True
    # Outcomes that came since have changed the sums, but not the number of predictions.
    copies, rest = divmod(had.predictions, has.predictions)
    if rest or had.usable % copies or has.no_outcome * copies >= had.no_outcome:
        return False
    counts = Profile(usable=had.usable // copies, no_outcome=had.no_outcome // copies)
    return are_same_rows([((counts, thinned(tally, copies)), read)])


def _has_repeated_days(stored: Tally, read: Tally) -> bool:
    """Whether whole days had an exact multiple of their present sums, which no purge leaves."""
    before, after = _daily(stored, read)
    if not after[0].all():
        return False
    copies = np.round(before[0] / after[0])
    is_multiple = np.isclose(before[:2], copies * after[:2], rtol=1e-9, atol=0).all(axis=0)
    # Where scores take few values, one or two rows can match by chance.
    is_multiple &= (copies > 1) & (after[0] > 2)
    lost = np.maximum(before[0] - after[0], 0)
    # A load that ran twice may begin and end in the middle of a day.
    others = np.sort(lost[~is_multiple])[:-2]
    return bool(lost[is_multiple].sum() > others.sum())


def _daily(*tallies: Tally) -> list[Floats]:
    """For each tally, the weight, predictions and outcomes of every day that any of them has."""
    days = np.unique(np.concatenate([tally.day for tally in tallies]))
    return [
        np.array(
            [
                np.bincount(np.searchsorted(days, tally.day), column, len(days))
                for column in (tally.weight, tally.expected, tally.total)
            ],
            dtype=np.float64,
        )
        for tally in tallies
    ]
