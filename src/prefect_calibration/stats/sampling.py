"""Errors where rows have weights. A weight is no frequency: it stands squared in a variance."""

from dataclasses import replace

import numpy as np

from prefect_calibration.core.tally import SCATTER, Floats, Tally
from prefect_calibration.stats.logistic import LogisticFit, expit, fit_logistic

_POWERS = {
    **dict.fromkeys(("weight", "population", "decile_total", *SCATTER), 1),
    **dict.fromkeys(("squared_weight", "squared_total"), 2),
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


def heft(tally: Tally) -> float:
    """The variance of a weighted sum, for each unit of weight, where a row's variance is 1."""
    return float(tally.squared_weight.sum() / tally.weight.sum()) if is_weighted(tally) else 1.0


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


def variance(cells: Tally, on_event: Floats | float, on_other: Floats | float) -> float:
    """Of the weighted sum of values whose mean is 0, with credit for estimating the censoring."""
    known = float(squares(cells, on_event, on_other).sum())
    if not (scale := cells.column("credit_scale").sum()):
        return known
    along = cells.column("event_credit") * on_event + cells.column("other_credit") * on_other
    return max(known - float(along.sum() ** 2 / scale), 0.0)


def effective_rows(share: Floats, whole: Floats, inside: Floats, outside: Floats) -> Floats:
    """How many unweighted rows would show a share as precisely, from the squared weights of its
    two parts. Where one part is empty, that is Kish's number."""
    is_mixed = (share > 0) & (share < 1) & (inside > 0) & (outside > 0)
    spread = (inside * (1 - share) ** 2 + outside * share**2) / (share * (1 - share))
    found: Floats = whole**2 / np.where(is_mixed, spread, inside + outside)
    return found


def fit_cells(design: Floats, cells: Tally, offset: Floats) -> LogisticFit:
    """A logistic fit. With weights its covariance is the sandwich, HC0."""
    fit = fit_logistic(design, cells.weight, cells.total, offset=offset)
    if not is_weighted(cells):
        return fit
    risk = expit(fit.linear)
    meat = design.T * squares(cells, 1 - risk, risk) @ design
    return replace(fit, covariance=fit.covariance @ meat @ fit.covariance)
