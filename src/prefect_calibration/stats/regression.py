"""Computes the panels of regression models and of rate models.

A regression model is judged by least squares. A rate model is judged by Poisson regression, with
the log of the exposure as an offset. That regression has sandwich standard errors, so it is valid
for amounts of money as well as for counts.
"""

import numpy as np

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.calibration import CONSTANT_PREDICTION
from prefect_calibration.stats.logistic import MAX_STEPS, FitError
from prefect_calibration.stats.panel_builder import PanelBuilder
from prefect_calibration.stats.sampling import is_weighted, with_normalised_weights
from prefect_calibration.stats.stack import (
    decile_starts,
    group_ranges,
    quantiles,
    standardised,
    with_log_wald_interval,
)

DENSITY_BINS = 22
"""The number of bins on each axis of the two-dimensional histogram of scores and outcomes."""
LATTICE = np.arange(-6, 7) / np.sqrt(14)
"""Thirteen evenly spaced points with a mean of 0 and a variance of 1."""
SHUFFLED_LATTICE = LATTICE[np.arange(13) * 5 % 13]
"""A permutation of `LATTICE` that takes every fifth point in turn.

Pairing the two arrays gives points that cover a square evenly.
"""

MIN_RATE = 1e-30
"""The smallest rate whose logarithm is taken. Smaller rates are raised to it for that purpose."""
ALL_ZERO = "every outcome is 0"


def add_regression_metrics(builder: PanelBuilder, tally: Tally) -> None:
    """Add all the metrics and chart tables of a regression model to one sample's panel."""
    cells = with_normalised_weights(tally).without_days().merged(tally.prediction, tally.outcome)
    _add_error_metrics(builder, cells)
    _add_r2(builder, cells)
    _add_least_squares_line(builder, cells)
    if builder.has_tables:
        _add_deciles(builder, cells)
        _add_density(builder, cells)


def _within_cell_squares(
    cells: Tally, prediction_factor: Floats | float, outcome_factor: Floats | float
) -> Floats:
    """Return the sum of (v - the cell's mean of v)² over the rows of each cell.

    For each row, v = prediction_factor * score + outcome_factor * outcome. For example, the factors
    1 and -1 make v the prediction error.
    """
    xx, xy, yy = cells.scatter
    squares: Floats = np.maximum(
        prediction_factor * prediction_factor * xx
        + 2 * prediction_factor * outcome_factor * xy
        + outcome_factor * outcome_factor * yy,
        0,
    )
    return squares


def _mean_estimate(means: Floats, cells: Tally, within_squares: Floats) -> Estimate:
    """Return the weighted mean of a quantity over all rows, with a Wald interval.

    Args:
        means: The mean of the quantity in each cell.
        cells: The tally, whose weights must average 1.
        within_squares: Each cell's sum of squares of the quantity about the cell's mean.
    """
    rows, count = cells.weight, cells.weight.sum()
    mean = rows @ means / count
    squares = cells.squared_weight @ ((means - mean) ** 2 + within_squares / rows)
    return Estimate.wald(mean, np.sqrt(squares / (count - 1) / count))


def _varies(values: Floats, rows: Floats, within_squares: Floats) -> bool:
    """Return whether a quantity varies between rows by more than floating-point error.

    `values` holds the cell means, and `within_squares` holds the sums of squares within cells.
    """
    squares = rows @ (values - rows @ values / rows.sum()) ** 2 + within_squares.sum()
    return bool(np.sqrt(squares / rows.sum()) > 1e-11 * np.abs(values).max())


def _add_error_metrics(builder: PanelBuilder, cells: Tally) -> None:
    """Add the mean score, the mean outcome, the bias, the MAE and the RMSE to the panel."""
    rows = cells.weight
    error = cells.prediction - cells.outcome
    within_squares = _within_cell_squares(cells, 1, -1)
    builder.add_metric("mean_prediction", rows @ cells.prediction / rows.sum())
    builder.add_metric("mean_outcome", _mean_estimate(cells.outcome, cells, cells.column("yy")))
    builder.add_metric("bias", _mean_estimate(error, cells, within_squares))
    mae = _mean_estimate(np.abs(error), cells, within_squares)
    builder.add_metric("mae", Estimate(*with_log_wald_interval(mae.value, mae.se)))
    # Cells hold no fourth moments, so the variance of squared errors within a cell is approximated
    # to first order.
    mse = _mean_estimate(error**2 + within_squares / rows, cells, 4 * error**2 * within_squares)
    rmse = np.sqrt(mse.value or 0.0)
    builder.add_metric(
        "rmse", Estimate(*with_log_wald_interval(rmse, (mse.se or 0.0) / (2 * rmse)))
    )


def _add_r2(builder: PanelBuilder, cells: Tally) -> None:
    """Add R² to the panel, with a delta-method interval that is symmetric in log(1 - R²)."""
    rows, outcome = cells.weight, cells.outcome
    if not _varies(outcome, rows, cells.column("yy")):
        builder.mark_undefined(["r2"], "the outcome is constant")
        return
    error, deviation = cells.prediction - outcome, outcome - cells.total.sum() / rows.sum()
    unexplained = error**2 + _within_cell_squares(cells, 1, -1) / rows
    total = deviation**2 + cells.column("yy") / rows
    ratio = rows @ unexplained / (rows @ total)
    within_squares = _within_cell_squares(cells, 2 * error, -2 * error - 2 * ratio * deviation)
    influence = _mean_estimate(unexplained - ratio * total, cells, within_squares)
    se = (influence.se or 0.0) * rows.sum() / (rows @ total)
    factor = np.exp(Z_95 * se / ratio)
    builder.add_metric("r2", Estimate(1 - ratio, se, 1 - ratio * factor, 1 - ratio / factor))


def _add_least_squares_line(builder: PanelBuilder, cells: Tally) -> None:
    """Add the least-squares slope and intercept of outcome on score, with HC3 standard errors."""
    rows, count = cells.weight, cells.weight.sum()
    xx, xy, _ = cells.scatter
    if not _varies(cells.prediction, rows, xx):
        builder.mark_undefined(["slope", "joint_intercept"], CONSTANT_PREDICTION)
        return
    mean_x, mean_y = rows @ cells.prediction / count, cells.total.sum() / count
    dx, dy = cells.prediction - mean_x, cells.outcome - mean_y
    sxx = rows @ dx**2 + xx.sum()
    slope = (rows @ (dx * dy) + xy.sum()) / sxx
    dx_squared = dx**2 + xx / rows
    row_weight = cells.squared_weight / rows
    one_minus_leverage = 1 - row_weight / count - row_weight * dx_squared / sxx
    squared_residuals = rows * (dy - slope * dx) ** 2 + _within_cell_squares(cells, -slope, 1)
    # A row with a leverage of 1 leaves no residual from which to estimate its error.
    hc3_squares = (
        row_weight
        * squared_residuals
        / np.where(one_minus_leverage > 1e-10, one_minus_leverage, np.nan) ** 2
    )
    slope_variance = hc3_squares @ dx_squared / sxx**2
    intercept_variance = hc3_squares @ (
        (1 / count - mean_x * dx / sxx) ** 2 + (mean_x / sxx) ** 2 * xx / rows
    )
    builder.add_metric("slope", Estimate.wald(slope, np.sqrt(slope_variance)))
    builder.add_metric(
        "joint_intercept", Estimate.wald(mean_y - slope * mean_x, np.sqrt(intercept_variance))
    )


def _add_deciles(builder: PanelBuilder, cells: Tally) -> None:
    """Add the table of mean score and mean outcome by decile of the score, with t intervals."""
    from scipy.special import stdtrit

    starts = decile_starts(cells.prediction, cells.weight)
    rows, weight = np.add.reduceat([cells.rows, cells.weight], starts, axis=1)
    observed = np.add.reduceat(cells.total, starts) / weight
    deviation = cells.outcome - np.repeat(observed, np.diff(starts, append=len(cells)))
    mean_square = deviation**2 + cells.column("yy") / cells.weight
    squares = np.add.reduceat(cells.squared_weight * mean_square, starts)
    half_width = stdtrit(rows - 1, 0.975) * np.sqrt(squares * rows / (rows - 1)) / weight
    builder.add_table(
        "deciles",
        **group_ranges(cells.prediction, starts),
        rows=rows,
        **({"weight": weight} if is_weighted(cells) else {}),
        predicted=np.add.reduceat(cells.expected, starts) / weight,
        observed=observed,
        lower=observed - half_width,
        upper=observed + half_width,
    )


def _add_density(builder: PanelBuilder, cells: Tally) -> None:
    """Add the two-dimensional histogram of scores and outcomes to the panel.

    Both axes are divided at the same values. Rows beyond an axis's ends are counted at those ends.
    """
    order = np.argsort(cells.outcome)
    ends = np.append(
        quantiles(cells.prediction, cells.weight, [0.005, 0.995]),
        quantiles(cells.outcome[order], cells.weight[order], [0.005, 0.995]),
    )
    margin = 0.0 if ends.max() > ends.min() else abs(ends[0]) / 2 or 0.5
    edges = np.linspace(ends.min() - margin, ends.max() + margin, DENSITY_BINS + 1)
    # Whole-number outcomes can lie exactly on an edge. The shift stops rounding errors from
    # deciding their bin.
    cuts = edges[1:-1] - 1e-9 * (edges[1] - edges[0])
    predicted, observed, weights = _representative_points(cells)
    predicted_bin, observed_bin = np.searchsorted(cuts, [predicted, observed], "right")
    # Rounding the cumulative sum gives whole counts and preserves their total.
    rows = np.diff(
        np.cumsum(np.bincount(predicted_bin * DENSITY_BINS + observed_bin, weights)).round(),
        prepend=0,
    )
    filled = np.flatnonzero(rows)
    builder.add_table("density_edges", edge=edges)
    builder.add_table(
        "density",
        predicted_bin=filled // DENSITY_BINS,
        observed_bin=filled % DENSITY_BINS,
        rows=rows[filled],
    )


def _representative_points(cells: Tally) -> tuple[Floats, Floats, Floats]:
    """Return points, as (scores, outcomes, weights), for a histogram of outcome against score.

    A tally does not keep its rows, and plotting one point per cell would leave stripes in the
    chart. So each cell whose rows differ is replaced by 13 points with the same spread as those
    rows.
    """
    is_spread = np.abs(cells.scatter).sum(axis=0) > 0
    point_cells, spread_cells = cells[~is_spread], cells[is_spread]
    prediction_offset = np.outer(LATTICE, np.sqrt(spread_cells.scatter[0] / spread_cells.weight))
    error_offset = np.outer(
        SHUFFLED_LATTICE, np.sqrt(_within_cell_squares(spread_cells, 1, -1) / spread_cells.weight)
    )
    return (
        np.append(point_cells.prediction, spread_cells.prediction + prediction_offset),
        np.append(point_cells.outcome, spread_cells.outcome + prediction_offset + error_offset),
        np.append(point_cells.rows, np.tile(spread_cells.rows / len(LATTICE), len(LATTICE))),
    )


def rate_residual_squares(
    cells: Tally, outcome_factor: Floats | float, weight_factor: Floats | float
) -> Floats:
    """Return the sum of (outcome_factor * outcome - weight_factor * exposure)² in each cell.

    The sum is over the cell's rows. The tally must be that of a rate model, whose weights are the
    exposures. If `outcome_factor` is 1 and `weight_factor` is a predicted rate, the result is the
    sum of squared residuals.
    """
    result: Floats = (
        outcome_factor**2 * cells.column("squared_total")
        - 2 * outcome_factor * weight_factor * cells.column("total_by_weight")
        + weight_factor**2 * cells.squared_weight
    )
    return np.maximum(result, 0)


def log_rate(rate: Floats) -> Floats:
    return np.log(np.maximum(rate, MIN_RATE))


def fit_poisson(design: Floats, cells: Tally, offset: Floats, ridge: Floats | float = 0) -> Floats:
    """Fit the Poisson regression log rate = offset + design @ coefficients by Newton-Raphson.

    Args:
        design: The design matrix, with axes (cell, term).
        cells: The tally, whose weights are the exposures.
        ridge: The strength of the ridge penalty, as one number or one per term.

    Returns:
        The coefficients.

    Raises:
        FitError: If every outcome is 0, or if there is no finite solution.
    """
    if not cells.total.any():
        raise FitError(ALL_ZERO)
    coefficients, penalty = np.zeros(design.shape[1]), np.zeros(design.shape[1]) + ridge
    # The first term is usually the intercept, so it starts as near to the overall error as it can.
    log_ratio, first = np.log(cells.total.sum() / (cells.weight @ np.exp(offset))), design[:, 0]
    coefficients[0] = log_ratio * first.sum() / (first @ first)
    for _ in range(MAX_STEPS):
        mean = cells.weight * np.exp(offset + design @ coefficients)
        information = design.T * mean @ design + np.diag(penalty)
        if not (np.isfinite(information).all() and np.linalg.cond(information) < 1e12):
            break
        step = np.linalg.solve(information, (cells.total - mean) @ design - penalty * coefficients)
        largest_change = np.abs(design @ step).max()
        # A step that moves no log rate by more than 1 always raises the likelihood.
        coefficients += step / max(largest_change, 1)
        if largest_change < 1e-10:
            return coefficients
    raise FitError("the outcomes lie at one end of the predictions, so no line fits them")


def add_rate_metrics(builder: PanelBuilder, tally: Tally) -> None:
    """Add all the metrics and chart tables of a rate model to one sample's panel."""
    cells = tally.by_prediction()
    exposure, actual, expected = cells.weight.sum(), cells.total.sum(), cells.expected.sum()
    builder.add_metric("exposure", exposure)
    builder.add_metric("nonzero_rows", cells.column("nonzero").sum())
    builder.add_metric("mean_prediction", expected / exposure)
    total_se = np.sqrt(rate_residual_squares(cells, 1, actual / exposure).sum())
    builder.add_metric(
        "mean_outcome", Estimate(*with_log_wald_interval(actual / exposure, total_se / exposure))
    )
    _add_actual_over_expected(builder, cells)
    is_zero = cells.prediction <= MIN_RATE
    builder.clipped = round(cells.rows[is_zero].sum())
    if builder.clipped:
        builder.notes.append(f"Predictions of 0 ({builder.clipped:,}) are left out of the slope.")
    _add_poisson_line(builder, cells[~is_zero])
    cases = cells.sums.get("population", cells.rows)
    half_deviances = cells.column("saturated") - cells.total * (1 + log_rate(cells.prediction))
    builder.add_metric("deviance", max(2 * (half_deviances.sum() + expected), 0) / cases.sum())
    if cells.total[is_zero].any():
        builder.mark_undefined(
            ["deviance"], "it is infinite: a prediction of 0 had an outcome above 0"
        )
    builder.add_metric("gini", gini(cells))
    if builder.has_tables:
        _add_rate_deciles(builder, cells)


def gini(cells: Tally) -> Estimate:
    """Return the Gini index of a rate model, with a Wald interval from its influence function.

    The index comes from the Lorenz curve of cumulative outcomes against cumulative exposure. The
    cells must have distinct scores in ascending order.
    """
    exposure, actual = cells.weight.sum(), cells.total.sum()
    if not actual:
        return Estimate(reason=ALL_ZERO)
    exposure_rank = (2 * np.cumsum(cells.weight) - cells.weight) / exposure - 1
    outcome_rank = (2 * np.cumsum(cells.total) - cells.total) / actual - 1
    index = float(cells.total @ exposure_rank / actual)
    variance = rate_residual_squares(
        cells, (exposure_rank - index) / actual, (outcome_rank + index) / exposure
    ).sum()
    return Estimate.wald(index, np.sqrt(variance)).finite()


def _add_actual_over_expected(builder: PanelBuilder, cells: Tally) -> None:
    """Add the A/E ratio and the intercept, which is log(A/E), with sandwich standard errors."""
    actual, expected = cells.total.sum(), cells.expected.sum()
    if not expected:
        builder.mark_undefined(["oe_ratio", "citl"], "every prediction is 0")
    elif not actual:
        builder.add_metric("oe_ratio", 0.0)
        builder.mark_undefined(["citl"], ALL_ZERO)
    else:
        ratio = actual / expected
        se = np.sqrt(rate_residual_squares(cells, 1, ratio * cells.prediction).sum()) / actual
        builder.add_metric("oe_ratio", Estimate(*with_log_wald_interval(ratio, ratio * se)))
        builder.add_metric("citl", Estimate.wald(np.log(ratio), se))


def _add_poisson_line(builder: PanelBuilder, cells: Tally) -> None:
    """Add the slope and intercept of a Poisson regression of the outcome on the log of the score.

    Both have sandwich standard errors.
    """
    log_rates = log_rate(cells.prediction)
    try:
        if not len(log_rates) or log_rates[-1] - log_rates[0] < 1e-9:
            raise FitError(CONSTANT_PREDICTION)
        z, mean, sd = standardised(log_rates, cells.weight)
        design = np.array([np.ones_like(z), z]).T
        coefficients = fit_poisson(design, cells, log_rates)
    except FitError as error:
        builder.mark_undefined(["slope", "joint_intercept"], str(error))
        return
    rate = np.exp(log_rates + design @ coefficients)
    bread = np.linalg.inv(design.T * (cells.weight * rate) @ design)
    covariance = bread @ (design.T * rate_residual_squares(cells, 1, rate) @ design) @ bread
    for name, ideal, contrast in (
        ("slope", 1, [0, 1 / sd]),
        ("joint_intercept", 0, [1, -mean / sd]),
    ):
        builder.add_metric(
            name,
            Estimate.wald(
                ideal + float(coefficients @ contrast), np.sqrt(contrast @ covariance @ contrast)
            ),
        )


def _add_rate_deciles(builder: PanelBuilder, cells: Tally) -> None:
    """Add the table of actual and expected outcomes by decile of the predicted rate."""
    starts = decile_starts(cells.prediction, cells.rows)
    groups = cells.merged(np.searchsorted(starts, np.arange(len(cells)), "right"))
    factor = np.exp(Z_95 * np.sqrt(rate_residual_squares(groups, 1, groups.outcome)) / groups.total)
    builder.add_table(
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
