"""Moderate calibration: the smooth curve of observed against predicted risk."""

import numpy as np

from prefect_calibration.stats.draft import DRAWN_DIGITS, Draft
from prefect_calibration.stats.estimate import Z_95
from prefect_calibration.stats.kinds import logit
from prefect_calibration.stats.logistic import FitError, LogisticFit, expit, fit_logistic
from prefect_calibration.stats.tally import Floats, Tally
from prefect_calibration.stats.weighted import quantiles, standardised

KNOT_LEVELS = ((0.05, 0.275, 0.5, 0.725, 0.95), (0.1, 0.5, 0.9))
POINTS = 30


def add_curve(draft: Draft, cells: Tally, logits: Floats, line: Floats) -> None:
    """A restricted cubic spline on the logit, and its distances from the diagonal.

    `line` holds the logits fitted by intercept and slope, from which the search starts.
    """
    z, mean, sd = standardised(logits, cells.rows)
    knots, fit = _fit_spline(z, cells, line)
    if len(knots) < len(KNOT_LEVELS[0]):
        shape = f"has {len(knots)} knots" if len(knots) else "is a straight line in the logit"
        draft.notes.append(f"The smooth curve {shape}: the data cannot support 5 knots.")

    distance = np.abs(expit(fit.linear) - cells.prediction)
    order = np.argsort(distance)
    e50, e90, emax = quantiles(distance[order], cells.rows[order], [0.5, 0.9, 1.0])
    draft.metric("ici", cells.rows @ distance / cells.rows.sum())
    draft.metric("e50", e50)
    draft.metric("e90", e90)
    draft.metric("emax", emax)

    # Even steps in the arcsine crowd the points near 0 and 1, where the curve bends most.
    low, high = np.arcsin(np.sqrt(quantiles(cells.prediction, cells.rows, [0.001, 0.999])))
    predicted = np.sin(np.linspace(low, high, POINTS)) ** 2
    at = logit(predicted)
    basis = _spline_basis((at - mean) / sd, knots)
    centre = np.interp(at, logits, line) + basis @ fit.coefficients
    half = Z_95 * np.sqrt(((basis @ fit.covariance) * basis).sum(axis=1))
    draft.table(
        "curve",
        DRAWN_DIGITS,
        predicted=predicted,
        observed=expit(centre),
        lower=expit(centre - half),
        upper=expit(centre + half),
    )


def _fit_spline(z: Floats, cells: Tally, line: Floats) -> tuple[Floats, LogisticFit]:
    def fit(knots: Floats) -> LogisticFit:
        return fit_logistic(_spline_basis(z, knots), cells.rows, cells.total, offset=line)

    for levels in KNOT_LEVELS:
        knots = quantiles(z, cells.rows, levels)
        if (np.diff(knots) > 0).all():
            try:
                return knots, fit(knots)
            except FitError:
                continue
    return np.empty(0), fit(np.empty(0))


def _spline_basis(z: Floats, knots: Floats) -> Floats:
    """A constant, z, and cubics that are straight beyond the outer knots."""
    terms = [np.ones_like(z), z]
    if len(knots):
        beyond = np.maximum(z - knots[:, None], 0)
        cubes = beyond * beyond * beyond
        scaled = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
        terms.extend(scaled[:-1] - scaled[-1])
    return np.array(terms).T
