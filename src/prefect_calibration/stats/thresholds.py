"""What follows from treating everyone whose risk is at or above a threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.draft import DRAWN_DIGITS, Draft
from prefect_calibration.stats.grid import THRESHOLD_SLACK
from prefect_calibration.stats.weighted import quantiles, wilson

DEFAULT_THRESHOLDS = (0.05, 0.1, 0.2, 0.3)
POINTS = 40
SPACINGS = np.outer(10.0 ** np.arange(-6, -1), [1, 2, 2.5, 5]).ravel()[:-1]
"""Round distances between the curve's thresholds, up to the one that reaches a risk of 1."""
AT_THRESHOLDS = ("share_flagged", "sensitivity", "specificity", "ppv", "net_benefit")


def metric_at(figure: str, threshold: float) -> str:
    """
    >>> metric_at("ppv", 0.1)
    'ppv_at_0.1'
    """
    return f"{figure}_at_{np.format_float_positional(threshold, 12)}"


def add_thresholds(draft: Draft, cells: Tally, thresholds: Sequence[float]) -> None:
    """The counts and rates at the user's own thresholds."""
    if not len(thresholds):
        return
    at = np.unique(thresholds)
    rows, events = cells.weight.sum(), cells.total.sum()
    flagged, caught = _flagged(cells, at)
    draft.table(
        "thresholds",
        threshold=at,
        flagged=flagged,
        true_positives=caught,
        share_flagged=flagged / rows,
        sensitivity=caught / events,
        specificity=1 - (flagged - caught) / (rows - events),
        ppv=caught / flagged,
        net_benefit=_net_benefit(flagged, caught, at) / rows,
        treat_all=_net_benefit(rows, events, at) / rows,
    )
    for threshold, above, hits in zip(at, flagged, caught, strict=True):
        benefit = _net_benefit(above, hits, threshold) / rows
        squares = (hits + (above - hits) * (threshold / (1 - threshold)) ** 2) / rows
        estimates = (
            _share(above, rows, "there are no rows"),
            _share(hits, events, "there are no events"),
            _share(rows - events - (above - hits), rows - events, "there are only events"),
            _share(hits, above, "nobody is flagged"),
            Estimate.wald(float(benefit), np.sqrt((squares - benefit**2) / rows)),
        )
        for figure, estimate in zip(AT_THRESHOLDS, estimates, strict=True):
            draft.metric(metric_at(figure, threshold), estimate)


def add_decision_curve(draft: Draft, cells: Tally, thresholds: Sequence[float]) -> None:
    """Net benefit over the risks that occur, and the spans where a blanket policy beats it."""
    rows, events = cells.weight.sum(), cells.total.sum()
    reach = max(*quantiles(cells.prediction, cells.weight, [0.99]), events / rows, *thresholds)
    step = SPACINGS[np.searchsorted(SPACINGS[:-1], reach / POINTS * (1 - 1e-9))]
    at = np.round(np.arange(1, POINTS + 1) * step, 9)
    at = at[at < 1]
    flagged, caught = _flagged(cells, at)
    model = _net_benefit(flagged, caught, at) / rows
    treat_all = _net_benefit(rows, events, at) / rows
    draft.table(
        "decision_curve",
        DRAWN_DIGITS,
        threshold=at,
        flagged=flagged,
        net_benefit=model,
        treat_all=treat_all,
    )
    for name, rival in (("worse_than_all", treat_all), ("worse_than_none", 0.0)):
        is_worse = model < rival - 1e-12
        if is_worse.any():
            turns = np.diff(is_worse.astype(int), prepend=0, append=0)
            draft.table(name, lowest=at[turns[:-1] == 1], highest=at[turns[1:] == -1])


def _share(part: Any, whole: Any, if_none: str) -> Estimate:
    if not whole:
        return Estimate(reason=if_none)
    share, (lower, upper) = part / whole, wilson(part, whole)
    return Estimate(share, np.sqrt(share * (1 - share) / whole), float(lower), float(upper))


def _flagged(cells: Tally, thresholds: Floats) -> tuple[Floats, Floats]:
    """The rows, and the events, at or above each threshold."""
    first = np.searchsorted(cells.prediction, thresholds - THRESHOLD_SLACK)
    rows, events = np.append(0, np.cumsum(cells.weight)), np.append(0, np.cumsum(cells.total))
    return rows[-1] - rows[first], events[-1] - events[first]


def _net_benefit(flagged: Floats, caught: Floats, thresholds: Floats) -> Floats:
    return caught - (flagged - caught) * thresholds / (1 - thresholds)
