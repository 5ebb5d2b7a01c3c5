"""The panel of a rate: Poisson fits with the exposure as an offset, and sandwich errors.

The errors rest on the rows' own squares, so they hold for counts and for money alike.
"""

import numpy as np

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.calibration import CONSTANT
from prefect_calibration.stats.draft import Draft
from prefect_calibration.stats.logistic import MAX_STEPS, FitError
from prefect_calibration.stats.weighted import (
    decile_starts,
    group_ranges,
    on_log_scale,
    standardised,
)

LEAST_RATE = 1e-30
"""Smaller predictions are raised to this, for the logarithm only."""
ALL_ZERO = "every outcome is 0"


def squares(cells: Tally, by_outcome: Floats | float, by_weight: Floats | float) -> Floats:
    """Each cell's sum over its rows of (by_outcome x outcome - by_weight x weight)²."""
    found: Floats = (
        by_outcome**2 * cells.column("squared_total")
        - 2 * by_outcome * by_weight * cells.column("total_by_weight")
        + by_weight**2 * cells.squared_weight
    )
    return np.maximum(found, 0)


def log_rate(rate: Floats) -> Floats:
    return np.log(np.maximum(rate, LEAST_RATE))


def fit_poisson(design: Floats, cells: Tally, offset: Floats, ridge: Floats | float = 0) -> Floats:
    """The coefficients of log rate = offset + design @ coefficients. The first term is constant."""
    if not cells.total.any():
        raise FitError(ALL_ZERO)
    found, penalty = np.zeros(design.shape[1]), np.zeros(design.shape[1]) + ridge
    found[0] = np.log(cells.total.sum() / (cells.weight @ np.exp(offset))) / design[0, 0]
    for _ in range(MAX_STEPS):
        mean = cells.weight * np.exp(offset + design @ found)
        information = design.T * mean @ design + np.diag(penalty)
        if not (np.isfinite(information).all() and np.linalg.cond(information) < 1e12):
            break
        step = np.linalg.solve(information, (cells.total - mean) @ design - penalty * found)
        largest = np.abs(design @ step).max()
        # A step that moves no log rate by more than 1 always raises the likelihood.
        found += step / max(largest, 1)
        if largest < 1e-10:
            return found
    raise FitError("the outcomes lie at one end of the predictions, so no line fits them")


def add_rates(draft: Draft, tally: Tally) -> None:
    cells = tally.by_prediction()
    exposure, actual, expected = cells.weight.sum(), cells.total.sum(), cells.expected.sum()
    draft.metric("exposure", exposure)
    draft.metric("nonzero_rows", cells.column("nonzero").sum())
    draft.metric("mean_prediction", expected / exposure)
    spread = np.sqrt(squares(cells, 1, actual / exposure).sum())
    draft.metric("mean_outcome", Estimate(*on_log_scale(actual / exposure, spread / exposure)))
    _add_level(draft, cells)
    is_zero = cells.prediction <= LEAST_RATE
    draft.clipped = round(cells.rows[is_zero].sum())
    if draft.clipped:
        draft.notes.append(f"Predictions of 0 ({draft.clipped:,}) are left out of the slope.")
    _add_line(draft, cells[~is_zero])
    cases = cells.sums.get("population", cells.rows)
    halves = cells.column("saturated") - cells.total * (1 + log_rate(cells.prediction))
    draft.metric("deviance", max(2 * (halves.sum() + expected), 0) / cases.sum())
    if cells.total[is_zero].any():
        draft.undefined(["deviance"], "it is infinite: a prediction of 0 had an outcome above 0")
    draft.metric("gini", gini(cells))
    if draft.is_drawn:
        _add_deciles(draft, cells)


def gini(cells: Tally) -> Estimate:
    """Of the Lorenz curve of outcomes over exposure. Predictions are distinct and ascend."""
    exposure, actual = cells.weight.sum(), cells.total.sum()
    if not actual:
        return Estimate(reason=ALL_ZERO)
    lead = (2 * np.cumsum(cells.weight) - cells.weight) / exposure - 1
    lag = (2 * np.cumsum(cells.total) - cells.total) / actual - 1
    index = float(cells.total @ lead / actual)
    variance = squares(cells, (lead - index) / actual, (lag + index) / exposure).sum()
    return Estimate.wald(index, np.sqrt(variance)).finite()


def _add_level(draft: Draft, cells: Tally) -> None:
    actual, expected = cells.total.sum(), cells.expected.sum()
    if not expected:
        draft.undefined(["oe_ratio", "citl"], "every prediction is 0")
    elif not actual:
        draft.metric("oe_ratio", 0.0)
        draft.undefined(["citl"], ALL_ZERO)
    else:
        ratio = actual / expected
        se = np.sqrt(squares(cells, 1, ratio * cells.prediction).sum()) / actual
        draft.metric("oe_ratio", Estimate(*on_log_scale(ratio, ratio * se)))
        draft.metric("citl", Estimate.wald(np.log(ratio), se))


def _add_line(draft: Draft, cells: Tally) -> None:
    x = log_rate(cells.prediction)
    try:
        if not len(x) or x[-1] - x[0] < 1e-9:
            raise FitError(CONSTANT)
        z, mean, sd = standardised(x, cells.weight)
        design = np.array([np.ones_like(z), z]).T
        found = fit_poisson(design, cells, x)
    except FitError as error:
        draft.undefined(["slope", "joint_intercept"], str(error))
        return
    rate = np.exp(x + design @ found)
    bread = np.linalg.inv(design.T * (cells.weight * rate) @ design)
    covariance = bread @ (design.T * squares(cells, 1, rate) @ design) @ bread
    for name, ideal, along in (("slope", 1, [0, 1 / sd]), ("joint_intercept", 0, [1, -mean / sd])):
        draft.metric(
            name, Estimate.wald(ideal + float(found @ along), np.sqrt(along @ covariance @ along))
        )


def _add_deciles(draft: Draft, cells: Tally) -> None:
    starts = decile_starts(cells.prediction, cells.rows)
    groups = cells.merged(np.searchsorted(starts, np.arange(len(cells)), "right"))
    factor = np.exp(Z_95 * np.sqrt(squares(groups, 1, groups.outcome)) / groups.total)
    draft.table(
        "deciles",
        **group_ranges(cells.prediction, starts),
        rows=groups.rows,
        nonzero_rows=groups.column("nonzero"),
        exposure=groups.weight,
        actual=groups.total,
        expected=groups.expected,
        predicted=groups.prediction,
        observed=groups.outcome,
        lower=groups.outcome / factor,
        upper=groups.outcome * factor,
    )
