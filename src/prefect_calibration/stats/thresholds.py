"""What follows from treating everyone whose risk is at or above a threshold."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.stats.draft import DRAWN_DIGITS, Draft, Drafts
from prefect_calibration.stats.grid import THRESHOLD_SLACK
from prefect_calibration.stats.sampling import effective_rows, is_weighted, squares
from prefect_calibration.stats.stack import group_sums, search, total
from prefect_calibration.stats.weighted import on_own_scale, quantiles, wilson

DEFAULT_THRESHOLDS = (0.05, 0.1, 0.2, 0.3)
POINTS = 40
SPACINGS = np.outer(10.0 ** np.arange(-6, -1), [1, 2, 2.5, 5]).ravel()[:-1]
"""Round distances between the curve's thresholds, up to the one that reaches a risk of 1."""
AT_THRESHOLDS = ("share_flagged", "sensitivity", "specificity", "ppv", "net_benefit")


@cache
def metric_at(figure: str, threshold: float) -> str:
    """
    >>> metric_at("ppv", 0.1)
    'ppv_at_0.1'
    """
    return f"{figure}_at_{np.format_float_positional(threshold, 12)}"


def add_thresholds(drafts: Drafts, cells: Tally, thresholds: Sequence[float]) -> None:
    """The counts and rates at the user's own thresholds."""
    if not (cuts := sorted(set(thresholds))):
        return
    at = np.multiply.outer(np.array(cuts), np.ones(len(drafts)))
    rows, events = total(cells.weight), total(cells.total)
    first = _first(cells, at)
    flagged, caught = _from(cells.weight, first), _from(cells.total, first)
    reached = _from(cells.column("population"), first)
    benefit, cost = _net_benefit(flagged, caught, at) / rows, at / (1 - at)
    # One running sum, so that with weights too a threshold that flags everyone gives exactly 0.
    others = _from(cells.weight - cells.total, np.insert(first, 0, 0, axis=0))
    drafts.table(
        "thresholds",
        np.full(at.shape, True),
        threshold=at,
        flagged=_from(cells.rows, first),
        true_positives=_from(cells.events, first),
        share_flagged=reached / rows,
        sensitivity=caught / events,
        specificity=(others[0] - others[1:]) / others[0],
        ppv=caught / flagged,
        net_benefit=benefit,
        treat_all=_net_benefit(rows, events, at) / rows,
    )
    # The squared weights of true and false positives and negatives.
    of_events, of_others = squares(cells, 1, 0), squares(cells, 0, 1)
    tp, fp = _from(of_events, first), _from(of_others, first)
    fn, tn = (_from(each[::-1], len(cells) - first[::-1])[::-1] for each in (of_events, of_others))
    spared = rows - events - (flagged - caught)
    for figure, part, whole, inside, outside, if_none in (
        ("share_flagged", reached, rows, tp + fp, tn + fn, "there are no rows"),
        ("sensitivity", caught, events, tp, fn, "there are no events"),
        ("specificity", spared, rows - events, tn, fp, "there are only events"),
        ("ppv", caught, flagged, tp, fp, "nobody is flagged"),
    ):
        # Sums in another order must not leave a share of all or none off in its last digit.
        share = np.clip(part / whole, 0, 1)
        share = np.where(share * (1 - share) < 1e-13, share.round(), share)
        size = effective_rows(share, whole, inside, outside)
        figures = share, np.sqrt(share * (1 - share) / size), *wilson(share * size, size)
        for cut, weight, *own in zip(cuts, inside + outside, *figures, strict=True):
            drafts.metric(metric_at(figure, cut), *own)
            drafts.where(weight == 0).undefined([metric_at(figure, cut)], if_none)
    spread = tp * (1 - benefit) ** 2 + fp * (cost + benefit) ** 2 + (tn + fn) * benefit**2
    for cut, *own in zip(cuts, *on_own_scale(benefit, np.sqrt(spread) / rows), strict=True):
        drafts.metric(metric_at("net_benefit", cut), *own)


def add_decision_curve(draft: Draft, cells: Tally, thresholds: Sequence[float]) -> None:
    """Net benefit over the risks that occur, and the spans where a blanket policy beats it."""
    rows, events = cells.weight.sum(), cells.total.sum()
    reach = max(*quantiles(cells.prediction, cells.weight, [0.99]), events / rows, *thresholds)
    step = SPACINGS[np.searchsorted(SPACINGS[:-1], reach / POINTS * (1 - 1e-9))]
    at = np.round(np.arange(1, POINTS + 1) * step, 9)
    at = at[at < 1]
    first = _first(cells, at)
    flagged, caught = _from(cells.weight, first), _from(cells.total, first)
    model = _net_benefit(flagged, caught, at) / rows
    treat_all = _net_benefit(rows, events, at) / rows
    draft.table(
        "decision_curve",
        DRAWN_DIGITS,
        threshold=at,
        **people_above(cells, first),
        net_benefit=model,
        treat_all=treat_all,
    )
    for name, rival in (("worse_than_all", treat_all), ("worse_than_none", 0.0)):
        is_worse = model < rival - 1e-12
        if is_worse.any():
            turns = np.diff(is_worse.astype(int), prepend=0, append=0)
            draft.table(name, lowest=at[turns[:-1] == 1], highest=at[turns[1:] == -1])


def people_above(cells: Tally, first: Ints) -> dict[str, Floats]:
    """The rows from each of these cells on and, where weights hide them, their events."""
    events = {"true_positives": _from(cells.events, first)} if is_weighted(cells) else {}
    return {"flagged": _from(cells.rows, first), **events}


def _first(cells: Tally, thresholds: Floats) -> Ints:
    return search(cells.prediction, thresholds - THRESHOLD_SLACK)


def _from(column: Floats, first: Ints) -> Floats:
    """The column's sum from each of these cells on, which ascend."""
    ends = np.full_like(first[:1], len(column))
    return group_sums(column, np.concatenate([first, ends]))[::-1].cumsum(axis=0)[::-1]


def _net_benefit(flagged: Floats, caught: Floats, thresholds: Floats) -> Floats:
    return caught - (flagged - caught) * thresholds / (1 - thresholds)
