"""Errors where rows have weights. A weight is no frequency: it stands squared in a variance."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prefect_calibration.core.panel import Z_95
from prefect_calibration.core.tally import SCATTER, Floats, Tally
from prefect_calibration.stats.draft import Draft
from prefect_calibration.stats.logistic import LogisticFit, expit, fit_stack
from prefect_calibration.stats.stack import total

_POWERS = {
    **dict.fromkeys(("weight", "population", "decile_total", *SCATTER), 1),
    **dict.fromkeys(("squared_weight", "squared_total"), 2),
    **dict.fromkeys(("fourth_weight", "fourth_total", "fourth_outcome"), 4),
}


def is_weighted(tally: Tally) -> bool:
    """By sampling weights or for censoring. Counts and exposure are no such weights."""
    return "population" in tally.sums


def at_sample_size(tally: Tally) -> Tally:
    """With weights that average 1, for what depends on their unit: quantiles and ridges."""
    if not is_weighted(tally):
        return tally
    scale = tally.rows.sum() / tally.column("population").sum()
    sums = {name: column * scale ** _POWERS.get(name, 0) for name, column in tally.sums.items()}
    return replace(tally, total=tally.total * scale, sums=sums)


def heft(tally: Tally) -> Any:
    """The variance of a weighted sum, for each unit of weight, where a row's variance is 1."""
    return total(tally.squared_weight) / total(tally.weight) if is_weighted(tally) else 1.0


def weights_note(tally: Tally) -> str | None:
    population = tally.column("population")
    if not is_weighted(tally) or np.allclose(population, tally.rows, atol=0):
        return None
    kish = tally.weight.sum() / heft(tally) / tally.rows.sum()
    return (
        f"Estimates are weighted, with sandwich errors; counts of rows and events are not. The "
        f"weights leave an effective sample of {kish:.0%} of the rows."
    )


def squares(cells: Tally, on_event: Floats | float, on_other: Floats | float) -> Floats:
    """Each cell's sum over its rows of (weight x a value that depends on the outcome)²."""
    events = cells.sums.get("squared_total", cells.total)
    found: Floats = (
        events * on_event**2 + np.maximum(cells.squared_weight - events, 0) * on_other**2
    )
    return found


def variance(cells: Tally, on_event: Floats | float, on_other: Floats | float) -> Any:
    """Of the weighted sum of values whose mean is 0, with credit for estimating the censoring."""
    known = total(squares(cells, on_event, on_other))
    if "credit_scale" not in cells.sums:
        return known
    scale = total(cells.column("credit_scale"))
    along = cells.column("event_credit") * on_event + cells.column("other_credit") * on_other
    return np.maximum(known - total(along) ** 2 / np.where(scale, scale, np.inf), 0.0)


def by_chance(cells: Tally, risk: Floats) -> Floats:
    """The variance of each cell's weighted events, if `risk` is right.

    The squared errors themselves miss what did not happen, such as a heavy non-event at a high
    risk. So events and non-events are taken at their chances and at the sample's usual weights for
    each, scaled by how heavy the cell's own rows are.
    """
    parts = cells.total, np.maximum(cells.weight - cells.total, 0)
    sizes = np.array([total(part) for part in parts])
    squared = np.array([total(squares(cells, 1, 0)), total(squares(cells, 0, 1))])
    has_both = squared.all(axis=0) & sizes.all(axis=0)
    usual = np.divide(squared, sizes, out=np.ones_like(sizes), where=has_both)
    own = cells.squared_weight / np.maximum(usual[0] * parts[0] + usual[1] * parts[1], 1e-300)
    each = (1 - risk) * usual[0] + risk * usual[1]
    found: Floats = cells.weight * risk * (1 - risk) * each * own
    return found


def doubt(tally: Tally) -> float:
    """By how much to widen a variance that rests on a few heavy rows: (t / z)², with the degrees
    of freedom that Satterthwaite gives the squared weights of the events, or of the rest.

    Costs are skewed too, and a sample that lacks the largest looks both low and sure. They get
    half of those degrees, which was set by simulation.
    """
    if not tally.sums.keys() & {"fourth_weight", "fourth_outcome"}:
        return 1.0
    from scipy.special import stdtrit

    if "fourth_outcome" in tally.sums:
        squared, powered = (tally.sums[name].sum() for name in ("squared_total", "fourth_outcome"))
        return float(stdtrit(max(squared**2 / powered, 2), 0.975) / Z_95) ** 2
    second, fourth = np.array([tally.squared_weight.sum()]), tally.column("fourth_weight").sum()
    if "fourth_total" in tally.sums:
        events = [tally.sums[name].sum() for name in ("squared_total", "fourth_total")]
        second = np.array([events[0], second[0] - events[0]])
        fourth = np.array([events[1], fourth - events[1]])
    freedom = np.where(fourth > 0, 2 * second**2 / fourth, np.inf).min()
    return float(stdtrit(max(freedom, 2), 0.975) / Z_95) ** 2


def widen(draft: Draft, fewer: Draft) -> None:
    """Take the intervals from `fewer`, which measured the tally thinned by its `doubt`."""
    for name, own in draft.metrics.items():
        other = fewer.metrics.get(name, own)
        if own.lower is not None and other.lower is not None:
            draft.metrics[name] = replace(own, lower=other.lower, upper=other.upper)
        elif name.endswith(("_p", "_z", "_statistic")) and other.value is not None:
            draft.metrics[name] = other


def effective_rows(share: Floats, whole: Floats, inside: Floats, outside: Floats) -> Floats:
    """How many unweighted rows would show a share as precisely, from the squared weights of its
    two parts. Where one part is empty, that is Kish's number."""
    is_mixed = (share > 0) & (share < 1) & (inside > 0) & (outside > 0)
    spread = (inside * (1 - share) ** 2 + outside * share**2) / (share * (1 - share))
    found: Floats = whole**2 / np.where(is_mixed, spread, inside + outside)
    return found


def fit_cells(design: Sequence[Floats], cells: Tally, offset: Floats) -> LogisticFit:
    """A logistic fit of a stack. With weights its covariance is the sandwich, HC0."""
    fit = fit_stack(design, cells.weight, cells.total, offset)
    if not is_weighted(cells):
        return fit
    risk = expit(fit.linear)
    meat = cross_products(design, squares(cells, 1 - risk, risk))
    return replace(fit, covariance=fit.covariance @ meat @ fit.covariance)


def cross_products(design: Sequence[Floats], weight: Floats) -> Floats:
    """For each sample, the matrix of the weighted sums of each term times each other."""
    found = np.array([[total(weight * one * other) for one in design] for other in design])
    return np.ascontiguousarray(found.T)
