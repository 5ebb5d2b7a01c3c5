"""Whether the newest scores still look like those that a map was fitted on."""

from datetime import date

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.recalibration.history import ModelHistory, matured
from prefect_calibration.stats.stability import SMALL, binned, decile_edges, psi_beyond_chance

_DAYS, _ROWS = 7, 500
_ERRORS = 2.5
_NOTICEABLE = 0.02


def newest_scores(monitor: Monitor, history: ModelHistory, window: Window) -> Tally:
    """The last week that could be seen when `window` matured, or more if it has few rows."""
    known = Tally.sum([*history.samples(Window(window.start, date.max)).values(), history.unjudged])
    if window != history.windows[-1]:
        known = known[known.day < matured(monitor, window).toordinal()]
    start = int(known.day.max(initial=0)) + 1 - _DAYS
    while known.rows[known.day >= start].sum() < _ROWS and np.any(known.day < start):
        start -= _DAYS
    return known[known.day >= start]


def have_moved_on(scores: Tally, fitted: Tally, reference: Tally) -> bool:
    """Whether they are clearly unlike the `fitted` ones, or have gone back to the reference's."""
    edges = decile_edges(fitted)
    now, then, usual = (binned(tally, edges) for tally in (scores, fitted, reference))
    apart = psi_beyond_chance(now, then, _ERRORS)
    fault = psi_beyond_chance(then, usual) if len(reference) else 0.0
    is_back = fault >= _NOTICEABLE and psi_beyond_chance(now, usual) < fault / 4 < apart
    return bool(apart >= SMALL or is_back)
