"""Mean and weak calibration of risks, and the scores that mix calibration with ranking."""

from math import erfc, log, sqrt

import numpy as np

from prefect_calibration.stats.draft import Draft
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.logistic import FitError, fit_logistic, log_likelihood, one_class
from prefect_calibration.stats.tally import Floats, Tally
from prefect_calibration.stats.weighted import on_log_scale, positive_mean, standardised, wilson

CONSTANT = "the prediction is constant"


def add_mean_calibration(draft: Draft, cells: Tally, logits: Floats) -> None:
    """Observed over expected events, and the intercept with the logit as an offset."""
    rows, events, expected = cells.rows.sum(), cells.total.sum(), cells.rows @ cells.prediction
    lower, upper = wilson(events, rows)
    rate_se = np.sqrt(events * (rows - events) / rows) / rows
    draft.metric("mean_prediction", expected / rows)
    draft.metric("mean_outcome", Estimate(events / rows, rate_se, float(lower), float(upper)))
    try:
        fit = fit_logistic(np.ones((len(cells), 1)), cells.rows, cells.total, offset=logits)
    except FitError as error:
        draft.undefined(["citl"], str(error))
        # With no event to estimate a variance from, the limit is Poisson's.
        limit = None if events else float(-log(0.025) / expected)
        draft.metric("oe_ratio", Estimate(events / expected, None, 0.0, limit))
    else:
        draft.metric("citl", Estimate.wald(fit.coefficients[0], fit.se[0]))
        # The intercept's information is the variance of the number of events.
        draft.metric("oe_ratio", on_log_scale(events / expected, 1 / fit.se[0] / expected))
    if not expected:
        draft.undefined(["oe_ratio"], "every prediction is 0")


def add_weak_calibration(draft: Draft, cells: Tally, logits: Floats) -> Floats:
    """The slope, its intercept, and the test that they are 1 and 0. Returns the fitted logits.

    Raises:
        FitError: where no line can be fitted, and so no curve either.
    """
    if reason := one_class(cells.rows, cells.total):
        raise FitError(reason)
    if logits[-1] - logits[0] < 1e-9:
        raise FitError(CONSTANT)
    z, mean, sd = standardised(logits, cells.rows)
    design = np.array([np.ones_like(z), z]).T
    fit = fit_logistic(design, cells.rows, cells.total, offset=logits)
    draft.metric("slope", Estimate.wald(1 + fit.coefficients[1] / sd, fit.se[1] / sd))
    at_zero = np.array([1, -mean / sd])
    intercept_se = np.sqrt(at_zero @ fit.covariance @ at_zero)
    draft.metric("joint_intercept", Estimate.wald(at_zero @ fit.coefficients, intercept_se))
    before, after = (log_likelihood(each, cells.rows, cells.total) for each in (logits, fit.linear))
    gain = max(after - before, 0.0)
    draft.metric("lrt_2df_statistic", 2 * gain)
    draft.metric("lrt_2df_p", np.exp(-gain))
    return fit.linear


def add_scores(draft: Draft, cells: Tally, logits: Floats) -> None:
    """The Brier score, log loss and Spiegelhalter's z."""
    risk = cells.prediction
    # Each cell counts twice: with the loss of its events, and with that of its non-events.
    by_outcome = np.append(cells.total, cells.rows - cells.total)
    draft.metric("brier", positive_mean(np.append(1 - risk, risk) ** 2, by_outcome))
    shared = np.log1p(np.exp(-np.abs(logits)))
    losses = np.append(shared + np.maximum(-logits, 0), shared + np.maximum(logits, 0))
    draft.metric("log_loss", positive_mean(losses, by_outcome))
    variance = cells.rows @ ((1 - 2 * risk) ** 2 * risk * (1 - risk))
    if variance > 0:
        z = float((cells.total - cells.rows * risk) @ (1 - 2 * risk)) / sqrt(variance)
        draft.metric("spiegelhalter_z", z)
        draft.metric("spiegelhalter_p", erfc(abs(z) / sqrt(2)))
    else:
        draft.undefined(["spiegelhalter_z", "spiegelhalter_p"], "every prediction is 0, 0.5 or 1")
