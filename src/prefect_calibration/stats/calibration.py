"""The calibration of risks: mean, weak and moderate, and the scores that mix it with ranking."""

from math import erfc, log, sqrt

import numpy as np

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.draft import DRAWN_DIGITS, Draft
from prefect_calibration.stats.logistic import (
    FitError,
    LogisticFit,
    expit,
    log_likelihood,
    logit,
    one_class,
)
from prefect_calibration.stats.sampling import by_chance, fit_cells, is_weighted, variance
from prefect_calibration.stats.weighted import (
    on_log_scale,
    quantiles,
    standardised,
    wilson,
)

CONSTANT = "the prediction is constant"
KNOT_LEVELS = ((0.05, 0.275, 0.5, 0.725, 0.95), (0.1, 0.5, 0.9))
POINTS = 30


def add_mean_calibration(draft: Draft, cells: Tally, logits: Floats) -> None:
    """Observed over expected events, and the intercept with the logit as an offset."""
    rows, events = cells.weight.sum(), cells.total.sum()
    # Censored rows have no weight, but their predictions are known.
    rate, expected = min(events / rows, 1), cells.column("population") @ cells.prediction
    rate_se = np.sqrt(variance(cells, 1 - rate, -rate)) / rows
    size = rate * (1 - rate) / rate_se**2 if rate_se else rows**2 / cells.squared_weight.sum()
    lower, upper = wilson(rate * size, size)
    draft.metric("mean_prediction", expected / rows)
    draft.metric("mean_outcome", Estimate(rate, rate_se, float(lower), float(upper)))
    try:
        fit = fit_cells(np.ones((len(cells), 1)), cells, logits)
    except FitError as error:
        draft.undefined(["citl"], str(error))
        # With no event to estimate a variance from, the limit is Poisson's.
        limit = None if events else float(-log(0.025) / expected * rows / size)
        draft.metric("oe_ratio", Estimate(events / expected, None, 0.0, limit))
    else:
        draft.metric("citl", Estimate.wald(fit.coefficients[0], fit.se[0]))
        # The intercept's information is the variance of the number of events.
        ratio, spread = events / expected, 1 / fit.se[0]
        if "censored" in cells.sums:
            spread = rate_se * rows
        elif is_weighted(cells):
            due = ratio * cells.prediction
            spread = np.sqrt(variance(cells, 1 - due, -due))
        draft.metric("oe_ratio", on_log_scale(ratio, spread / expected))
    if not expected:
        draft.undefined(["oe_ratio"], "every prediction is 0")


def add_weak_calibration(draft: Draft, cells: Tally, logits: Floats) -> Floats:
    """The slope, its intercept, and the test that they are 1 and 0. Returns the fitted logits.

    Raises:
        FitError: where no line can be fitted, and so no curve either.
    """
    if reason := one_class(cells.weight, cells.total):
        raise FitError(reason)
    if logits[-1] - logits[0] < 1e-9:
        raise FitError(CONSTANT)
    z, mean, sd = standardised(logits, cells.weight)
    design = np.array([np.ones_like(z), z]).T
    fit = fit_cells(design, cells, logits)
    draft.metric("slope", Estimate.wald(1 + fit.coefficients[1] / sd, fit.se[1] / sd))
    at_zero = np.array([1, -mean / sd])
    intercept_se = np.sqrt(at_zero @ fit.covariance @ at_zero)
    draft.metric("joint_intercept", Estimate.wald(at_zero @ fit.coefficients, intercept_se))
    before, after = (
        log_likelihood(each, cells.weight, cells.total) for each in (logits, fit.linear)
    )
    gain = max(after - before, 0.0)
    if is_weighted(cells):
        # Rao and Scott's correction: the mean of the two design effects.
        risk = expit(fit.linear)
        gain /= (
            np.trace(design.T * (cells.weight * risk * (1 - risk)) @ design @ fit.covariance) / 2
        )
    draft.metric("lrt_2df_statistic", 2 * gain)
    draft.metric("lrt_2df_p", np.exp(-gain))
    return fit.linear


def add_scores(draft: Draft, cells: Tally, logits: Floats) -> None:
    """The Brier score, log loss and Spiegelhalter's z."""
    risk = cells.prediction
    draft.metric("brier", _mean_loss(cells, (1 - risk) ** 2, risk**2))
    shared = np.log1p(np.exp(-np.abs(logits)))
    losses = shared + np.maximum(-logits, 0), shared + np.maximum(logits, 0)
    draft.metric("log_loss", _mean_loss(cells, *losses))
    each = by_chance(cells, risk) if is_weighted(cells) else cells.weight * risk * (1 - risk)
    if (spread := each @ (1 - 2 * risk) ** 2) > 0:
        z = float((cells.total - cells.weight * risk) @ (1 - 2 * risk)) / sqrt(spread)
        draft.metric("spiegelhalter_z", z)
        draft.metric("spiegelhalter_p", erfc(abs(z) / sqrt(2)))
    else:
        draft.undefined(["spiegelhalter_z", "spiegelhalter_p"], "every prediction is 0, 0.5 or 1")


def _mean_loss(cells: Tally, of_event: Floats, of_other: Floats) -> Estimate:
    rows = cells.weight.sum()
    mean = (cells.total @ of_event + (cells.weight - cells.total) @ of_other) / rows
    spread = variance(cells, of_event - mean, of_other - mean)
    return on_log_scale(mean, np.sqrt(spread / (rows - 1) / rows))


def add_curve(draft: Draft, cells: Tally, logits: Floats, line: Floats) -> None:
    """A restricted cubic spline on the logit, and its distances from the diagonal.

    `line` holds the logits fitted by intercept and slope, from which the search starts.
    """
    z, mean, sd = standardised(logits, cells.weight)
    knots, fit = _fit_spline(z, cells, line)
    if len(knots) < len(KNOT_LEVELS[0]):
        shape = f"has {len(knots)} knots" if len(knots) else "is a straight line in the logit"
        draft.notes.append(f"The smooth curve {shape}: the data cannot support 5 knots.")

    distance = np.abs(expit(fit.linear) - cells.prediction)
    order = np.argsort(distance)
    e50, e90, emax = quantiles(distance[order], cells.weight[order], [0.5, 0.9, 1.0])
    draft.metric("ici", cells.weight @ distance / cells.weight.sum())
    draft.metric("e50", e50)
    draft.metric("e90", e90)
    draft.metric("emax", emax)

    # Even steps in the arcsine crowd the points near 0 and 1, where the curve bends most.
    low, high = np.arcsin(np.sqrt(quantiles(cells.prediction, cells.weight, [0.001, 0.999])))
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
        return fit_cells(_spline_basis(z, knots), cells, line)

    for levels in KNOT_LEVELS:
        knots = quantiles(z, cells.weight, levels)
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
