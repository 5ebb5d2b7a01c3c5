"""Computes the calibration metrics of a binary model, and its Brier score and log loss.

Calibration is measured at three standard degrees of strictness: mean (the intercept), weak (the
slope) and moderate (a smooth curve). The public functions take `cells`, a stack of tallies sorted
by score, and `logits`, the logit of each cell's score.
"""

from math import erfc, log, nan, sqrt

import numpy as np

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.logistic import (
    LOGIT_CLIP,
    LogisticFit,
    expit,
    log_likelihood,
    logit,
    missing_class_reason,
)
from prefect_calibration.stats.panel_builder import CHART_DIGITS, PanelBuilder, PanelBuilders
from prefect_calibration.stats.sampling import (
    cross_products,
    expected_event_variance,
    fit_weighted_stack,
    is_weighted,
    weighted_sum_variance,
)
from prefect_calibration.stats.stack import (
    EstimateArrays,
    dot,
    quantiles,
    standardised,
    sum_cells,
    take_cells,
    wilson_interval,
    with_log_wald_interval,
    with_wald_interval,
)

CONSTANT_PREDICTION = "the prediction is constant"
CLIPPING_NOTE_START = "Predictions of 0 or 1"
KNOT_QUANTILES = ((0.05, 0.275, 0.5, 0.725, 0.95), (0.1, 0.5, 0.9), ())
"""The quantiles at which the spline has its knots, in the order tried: five, three and none."""
CURVE_POINTS = 30
"""The number of points in the table of the smooth calibration curve."""


def add_clipping_notes(builders: PanelBuilders, cells: Tally, logits: Floats) -> None:
    """Add a note to the panel of each sample that has scores of 0 or 1, whose logit is infinite.

    The note says how many such scores there are, and what was used in their place. That number is
    also stored in `PanelBuilder.clipped`, and the slope of the other rows in `unclipped_slope`.
    """
    is_extreme = np.minimum(cells.prediction, 1 - cells.prediction) < LOGIT_CLIP
    for index in np.flatnonzero(is_extreme.any(axis=0)).tolist():
        builder, extreme_cells = builders[index], is_extreme[:, index]
        builder.clipped = round(cells.rows[extreme_cells, index].sum())
        if builder.has_tables:
            builder.unclipped_slope = _slope_of(cells[~extreme_cells, index : index + 1])
        if (np.abs(logits[extreme_cells, index]) < -log(LOGIT_CLIP) - 1).any():
            builder.notes.append(
                f"The risks look rounded, so for the logit those of 0 or 1 ({builder.clipped:,}) "
                "were taken for the likely mean of the risks that round to them."
            )
        elif builder.clipped:
            builder.notes.append(
                f"{CLIPPING_NOTE_START} ({builder.clipped:,}) were moved inwards by {LOGIT_CLIP:g} "
                "for the logit. They weigh heavily on the slope and the log loss."
            )


def _slope_of(cells: Tally) -> Estimate | None:
    """Return the calibration slope of a stack of one sample, or None if it cannot be fitted."""
    if not cells.weight.sum():
        return None
    logits = logit(cells.prediction)
    fit, sd = fit_intercept_and_slope(cells, logits), standardised(logits, cells.weight)[2]
    if fit.failure[0]:
        return None
    return Estimate.wald(float(1 + fit.coefficients[0, 1] / sd[0]), float(fit.se[0, 1] / sd[0]))


def add_mean_calibration(builders: PanelBuilders, cells: Tally, logits: Floats) -> None:
    """Add the mean score, the event rate, the O/E ratio and the intercept to each panel.

    The intercept comes from a logistic regression with the logit of the score as an offset. The
    event rate has a Wilson interval, and the O/E ratio has a Wald interval on the log scale.
    """
    rows, events = sum_cells(cells.weight), sum_cells(cells.total)
    # Censored rows have no weight, but they count in the mean score because their scores are known.
    rate, expected = np.minimum(events / rows, 1), dot(cells.population, cells.prediction)
    rate_se = np.sqrt(weighted_sum_variance(cells, 1 - rate, -rate)) / rows
    effective_size = np.where(
        rate_se, rate * (1 - rate) / rate_se**2, rows**2 / sum_cells(cells.squared_weight)
    )
    builders.add_metric("mean_prediction", expected / rows)
    builders.add_metric(
        "mean_outcome", rate, rate_se, *wilson_interval(rate * effective_size, effective_size)
    )
    fit = fit_weighted_stack([np.ones_like(logits)], cells, logits)
    builders.add_metric("citl", *with_wald_interval(fit.coefficients[:, 0], fit.se[:, 0]))
    builders.mark_failed(["citl"], fit.failure)
    # The Fisher information of the intercept equals the variance of the number of events.
    ratio, events_se = events / expected, 1 / fit.se[:, 0]
    if "censored" in cells.sums:
        events_se = rate_se * rows
    elif is_weighted(cells):
        fitted_risk = ratio * cells.prediction
        events_se = np.sqrt(weighted_sum_variance(cells, 1 - fitted_risk, -fitted_risk))
    _, se, lower, upper = with_log_wald_interval(
        ratio, np.where(fit.failure, nan, events_se / expected)
    )
    # Without events there is no variance estimate, so the exact Poisson limit is used.
    upper = np.where(events, upper, -log(0.025) / expected * rows / effective_size)
    builders.add_metric("oe_ratio", ratio, se, np.where(events, lower, 0.0), upper)
    builders.where(expected == 0).mark_undefined(["oe_ratio"], "every prediction is 0")


def fit_intercept_and_slope(cells: Tally, logits: Floats) -> LogisticFit:
    """Fit the calibration intercept and slope of each sample by logistic regression.

    With z as the standardised logit of the score, the model is:

        logit P(event) = logit(score) + a + b * z

    Both a and b are 0 under perfect calibration. If this fit fails for a sample, any more flexible
    calibration curve would fail too.
    """
    z = standardised(logits, cells.weight)[0]
    fit = fit_weighted_stack([np.ones_like(z), z], cells, logits)
    reasons = missing_class_reason(cells.weight, cells.total)
    fit.failure[logits[-1] - logits[0] < 1e-9] = CONSTANT_PREDICTION
    fit.failure[reasons != ""] = reasons[reasons != ""]
    return fit


def add_weak_calibration(
    builders: PanelBuilders, cells: Tally, logits: Floats, line_fit: LogisticFit
) -> None:
    """Add the calibration slope, the intercept fitted with it, and their joint test to each panel.

    The test is the likelihood-ratio test of slope = 1 and intercept = 0, with two degrees of
    freedom. `line_fit` is the result of `fit_intercept_and_slope`.
    """
    z, mean, sd = standardised(logits, cells.weight)
    builders.add_metric(
        "slope", *with_wald_interval(1 + line_fit.coefficients[:, 1] / sd, line_fit.se[:, 1] / sd)
    )
    intercept_contrast = np.column_stack([np.ones_like(mean), -mean / sd])
    se = np.sqrt(
        np.vecdot(np.vecdot(line_fit.covariance, intercept_contrast[:, None]), intercept_contrast)
    )
    builders.add_metric(
        "joint_intercept",
        *with_wald_interval(np.vecdot(intercept_contrast, line_fit.coefficients), se),
    )
    null_likelihood, fitted_likelihood = (
        log_likelihood(x, cells.weight, cells.total) for x in (logits, line_fit.linear_predictor)
    )
    log_likelihood_ratio = np.maximum(fitted_likelihood - null_likelihood, 0.0)
    if is_weighted(cells):
        # The Rao-Scott correction divides by the mean of the two design effects.
        risk = expit(line_fit.linear_predictor)
        information = cross_products([np.ones_like(z), z], cells.weight * risk * (1 - risk))
        log_likelihood_ratio /= np.linalg.trace(information @ line_fit.covariance) / 2
    builders.add_metric("lrt_2df_statistic", 2 * log_likelihood_ratio)
    builders.add_metric("lrt_2df_p", np.exp(-log_likelihood_ratio))


def add_scoring_rules(builders: PanelBuilders, cells: Tally, logits: Floats) -> None:
    """Add the Brier score, the log loss and Spiegelhalter's z-test to each panel.

    For outcomes y and scores p without weights, the test statistic is:

        z = sum((y - p)(1 - 2p)) / sqrt(sum((1 - 2p)² p (1 - p)))
    """
    risk = cells.prediction
    builders.add_metric("brier", *_mean_loss(cells, (1 - risk) ** 2, risk**2))
    common_loss = np.log1p(np.exp(-np.abs(logits)))
    losses = common_loss + np.maximum(-logits, 0), common_loss + np.maximum(logits, 0)
    builders.add_metric("log_loss", *_mean_loss(cells, *losses))
    cell_variance = (
        expected_event_variance(cells, risk)
        if is_weighted(cells)
        else cells.weight * risk * (1 - risk)
    )
    null_variance = dot(cell_variance, (1 - 2 * risk) ** 2)
    z = dot(cells.total - cells.weight * risk, 1 - 2 * risk) / np.sqrt(null_variance)
    builders.add_metric("spiegelhalter_z", z)
    builders.add_metric("spiegelhalter_p", [erfc(value) for value in np.abs(z) / sqrt(2)])
    names = ["spiegelhalter_z", "spiegelhalter_p"]
    builders.where(~(null_variance > 0)).mark_undefined(names, "every prediction is 0, 0.5 or 1")


def _mean_loss(cells: Tally, event_loss: Floats, non_event_loss: Floats) -> EstimateArrays:
    """Return the mean loss per row as (value, standard error, lower limit, upper limit).

    The 95% limits are symmetric on the log scale. For each cell, `event_loss` is the loss of a row
    that had the event, and `non_event_loss` is the loss of a row that did not.
    """
    rows = sum_cells(cells.weight)
    mean = (dot(cells.total, event_loss) + dot(cells.weight - cells.total, non_event_loss)) / rows
    sum_variance = weighted_sum_variance(cells, event_loss - mean, non_event_loss - mean)
    return with_log_wald_interval(mean, np.sqrt(sum_variance / (rows - 1) / rows))


def add_calibration_curve(
    builders: PanelBuilders, cells: Tally, logits: Floats, line_logits: Floats
) -> None:
    """Fit a smooth calibration curve to each sample, and add its metrics and chart table.

    The curve is a logistic regression on a restricted cubic spline of the logit. Five knots are
    tried first. If that fit fails, three are tried, and then a straight line.

    The fit starts from `line_logits`, each cell's logit under the fitted intercept and slope.
    """
    for knot_quantiles in KNOT_QUANTILES:
        z, mean, sd = standardised(logits, cells.weight)
        knots = quantiles(z, cells.weight, knot_quantiles)
        # Tied knots are set to NaN so that the fit fails and fewer knots are tried.
        knots[:, (np.diff(knots, axis=0) <= 0).any(axis=0)] = nan
        fit = fit_weighted_stack(_spline_basis(z, knots), cells, line_logits)
        is_fitted = fit.failure == ""
        _add_calibration_errors(
            builders.where(is_fitted), cells[:, is_fitted], fit.linear_predictor[:, is_fitted]
        )
        for index in np.flatnonzero(is_fitted).tolist():
            if knot_quantiles != KNOT_QUANTILES[0]:
                shape = (
                    f"has {len(knot_quantiles)} knots"
                    if knot_quantiles
                    else "is a straight line in the logit"
                )
                note = f"The smooth curve {shape}: the data cannot support 5 knots."
                builders[index].notes.append(note)
            if builders[index].has_tables:
                predicted = _curve_points(cells[:, index])
                point_logits = logit(predicted)
                basis = _spline_basis((point_logits - mean[index]) / sd[index], knots[:, index])
                offset = np.interp(point_logits, logits[:, index], line_logits[:, index])
                _add_curve_table(
                    builders[index], predicted, offset, np.array(basis).T, fit.select(index)
                )
        if is_fitted.all():
            return
        builders, cells = builders.where(~is_fitted), cells[:, ~is_fitted]
        logits, line_logits = logits[:, ~is_fitted], line_logits[:, ~is_fitted]
    builders.record_fit_failures(fit.failure[~is_fitted])


def _add_calibration_errors(builders: PanelBuilders, cells: Tally, curve_logits: Floats) -> None:
    """Add the ICI, E50, E90 and Emax to each panel.

    They are the mean, median, 90th percentile and maximum of the absolute difference between the
    smooth calibration curve and the score.
    """
    if not builders:
        return
    distance = np.abs(expit(curve_logits) - cells.prediction)
    order = np.argsort(distance, axis=0)
    percentiles = quantiles(
        take_cells(distance, order), take_cells(cells.weight, order), [0.5, 0.9, 1.0]
    )
    builders.add_metric("ici", dot(cells.weight, distance) / sum_cells(cells.weight))
    for name, values in zip(("e50", "e90", "emax"), percentiles, strict=True):
        builders.add_metric(name, values)


def _curve_points(cells: Tally) -> Floats:
    """Return the scores at which to draw one sample's calibration curve.

    The points are evenly spaced in arcsin(sqrt(score)). That puts more of them near 0 and 1, where
    the curve bends most.
    """
    low, high = np.arcsin(np.sqrt(quantiles(cells.prediction, cells.weight, [0.001, 0.999])))
    points: Floats = np.sin(np.linspace(low, high, CURVE_POINTS)) ** 2
    return points


def _add_curve_table(
    builder: PanelBuilder, predicted: Floats, offset: Floats, basis: Floats, fit: LogisticFit
) -> None:
    """Add the chart table of the smooth calibration curve, with a 95% Wald interval at each point.

    Args:
        predicted: The scores at which the curve is drawn.
        offset: The regression's offset at each of those scores, as a logit.
        basis: The spline basis, with axes (point, term).
    """
    centre = offset + basis @ fit.coefficients
    half_width = Z_95 * np.sqrt(((basis @ fit.covariance) * basis).sum(axis=1))
    builder.add_table(
        "curve",
        CHART_DIGITS,
        predicted=predicted,
        observed=expit(centre),
        lower=expit(centre - half_width),
        upper=expit(centre + half_width),
    )


def _spline_basis(z: Floats, knots: Floats) -> list[Floats]:
    """Return the restricted cubic spline basis: a constant, z, and one term per inner knot.

    The cubic terms are linear beyond the outer knots.
    """
    cubes = [beyond * beyond * beyond for beyond in (np.maximum(z - knot, 0) for knot in knots)]
    scaled = [(cubes[i] - cubes[-1]) / (knots[-1] - knots[i]) for i in range(len(knots) - 1)]
    return [np.ones_like(z), z, *(term - scaled[-1] for term in scaled[:-1])]
