"""Defines the family of regression models, which predict amounts.

Their errors are measured as differences in the outcome's units, and not as ratios.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import pi, sqrt
from typing import Any

import numpy as np

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import SCATTER_COLUMNS, Floats, Tally
from prefect_calibration.families.base import (
    MEAN_METRICS,
    SLOPE_METRICS,
    Family,
    MetricDisplay,
    RecalibrationCurve,
    Samples,
    Terminology,
)
from prefect_calibration.families.scales import MAX_AMOUNT, Link, Scale
from prefect_calibration.stats.grid import Grid, round_centre_and_spread
from prefect_calibration.stats.logistic import MIN_SLOPE, RecalibrationStep
from prefect_calibration.stats.regression import add_regression_metrics
from prefect_calibration.stats.sampling import weight_design_effect
from prefect_calibration.stats.stack import divide_or_zero

_ROUNDING_ERROR = 1e-9
_IDENTITY = Link()
_SCALES = {
    "probability": Scale(
        "amount", _IDENTITY, -MAX_AMOUNT, MAX_AMOUNT, "a finite number. Correct these rows"
    )
}
_BIAS_CHART = (
    "The bias",
    "Above 0 the model predicts too much on average; below 0, too little.",
)
_RMSE_CHART = ("Typical error: the RMSE", "In the outcome's own units. Lower is better.")
_R2_CHART = (
    "Variation explained: R²",
    "1 is perfect; 0 is no better than predicting the window's mean for everyone.",
)
_SHOWN = {
    **MEAN_METRICS,
    "bias": MetricDisplay("Bias (prediction - outcome)", 0, "Bias", _BIAS_CHART),
    **SLOPE_METRICS,
    "rmse": MetricDisplay("RMSE", None, "RMSE", _RMSE_CHART),
    "r2": MetricDisplay("R²", None, "R²", _R2_CHART),
    "mae": MetricDisplay("MAE"),
}


class Regression(Family):
    """The family of models that predict an amount. Fits use least squares."""

    name = "regression"
    link = _IDENTITY
    scales = _SCALES
    has_units = True
    sample_size_noun = "rows"
    scatter_columns = SCATTER_COLUMNS
    stored_cells, memory_cells = (32, 16), (256, 32)
    metric_displays = _SHOWN
    segment_metrics = ("bias", "rmse")
    terminology = Terminology(
        subject="the outcome",
        intercept="bias",
        discrimination="correlation",
        loss="mean squared error",
        mean_outcome="Mean outcome",
        top_tenth="the tenth with the highest predictions",
        calibration_example="the cases with a prediction of 10 have outcomes that average 10",
    )
    intercept_metric, discrimination_metric, loss_metric = "bias", "r2", "rmse"
    intercept_sign, loss_factor = -1, 2.0
    curvature = 0.0
    # With fewer rows, many bins of the density chart would be small groups that must be suppressed.
    min_sample_size, chart_sample_size = 200, 5000
    metrics = (
        "mean_prediction",
        "mean_outcome",
        "r2",
        "rmse",
        "mae",
        "bias",
        "slope",
        "joint_intercept",
    )

    def grids(self, rows: float, mean: float, sd: float) -> tuple[Grid, ...]:
        centre, spread = round_centre_and_spread(
            mean, sd if sd > 1e-9 * abs(mean) else abs(mean) or 1.0
        )
        return Grid(centre, 2 * spread, 256), Grid(0.0, spread, 32)

    def axis_values(self, prediction: Any, outcome: Any, link_function: Any) -> tuple[Any, ...]:
        return prediction, outcome - prediction

    def measure(self, samples: Samples, thresholds: Sequence[float], fitted: bool) -> None:
        for builder, tally in samples:
            add_regression_metrics(builder, tally)

    def information(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def third_moment(self, mean: Floats) -> Floats:
        # The tests allow for skewed errors by taking the larger of two variances instead.
        return np.zeros_like(mean)

    def squared_errors(self, tally: Tally, expected: Floats) -> Floats:
        return self._residual_squares(tally, expected) * (tally.squared_weight / tally.weight)

    def _residual_squares(self, tally: Tally, expected: Floats) -> Floats:
        """Return the weighted sum of (outcome - score)² over the rows of each cell.

        The scores of each cell are first moved by a constant, so that their mean is `expected`.
        """
        xx, xy, yy = tally.scatter
        squares: Floats = tally.weight * (tally.outcome - expected) ** 2 + xx - 2 * xy + yy
        return np.maximum(squares, 0)

    def losses(self, tally: Tally) -> Floats:
        return self._residual_squares(tally, tally.prediction) / 2

    def fit(self, design: Floats, tally: Tally, offset: Floats, ridge: float = 0.0) -> Floats:
        sqrt_weight = np.sqrt(tally.weight)
        fit = np.linalg.lstsq(design * sqrt_weight[:, None], (tally.outcome - offset) * sqrt_weight)
        return fit[0].astype(np.float64)

    def fit_recalibration_steps(self, tally: Tally) -> list[RecalibrationStep]:
        pooled = tally.without_days().merged()
        mean_prediction, mean_outcome = float(pooled.prediction[0]), float(pooled.outcome[0])
        xx, xy, _ = pooled.scatter[:, 0].tolist()
        slopes = [1.0]
        if xx > pooled.weight[0] * (1e-9 * mean_prediction) ** 2:
            slopes.append(max(xy / xx, MIN_SLOPE))
        steps = (RecalibrationStep(mean_outcome - each * mean_prediction, each) for each in slopes)
        return [self._within_natural_bounds(step, tally) for step in steps]

    def natural_bounds(self, tally: Tally) -> RecalibrationStep:
        values = np.append(tally.prediction, tally.outcome[tally.weight > 0])
        if values.min() < -_ROUNDING_ERROR * np.abs(values).max():
            return RecalibrationStep()
        upper = 1.0 if values.max() <= 1 + _ROUNDING_ERROR else None
        return RecalibrationStep(lower=0.0, upper=upper)

    def _within_natural_bounds(self, step: RecalibrationStep, tally: Tally) -> RecalibrationStep:
        """Bound a step at 0, or at 0 and 1, if all the tally's scores and outcomes lie there.

        Clipping moves the mean of the corrected scores, so the intercept is solved for again.
        """
        if not (clip := self.natural_bounds(tally)).is_bounded:
            return step
        step = replace(step, lower=clip.lower, upper=clip.upper)

        def excess(intercept: float) -> float:
            corrected = self.recalibrated(tally, replace(step, intercept=intercept))
            return float((corrected.expected - corrected.total).sum())

        reach = (1 + step.slope) * max(
            tally.prediction.max(), tally.outcome[tally.weight > 0].max()
        )
        if not excess(-reach) < 0 < excess(reach):
            return step
        from scipy.optimize import brentq

        return replace(step, intercept=float(brentq(excess, -reach, reach, xtol=1e-14 * reach)))

    def discrimination(self, tally: Tally) -> Estimate:
        """Return the Pearson correlation of scores and outcomes, with a Wald interval."""
        rows = tally.weight.sum()
        x, y = (v - tally.weight @ v / rows for v in (tally.prediction, tally.outcome))
        xx, xy, yy = tally.scatter.sum(axis=1) + np.array([x * x, x * y, y * y]) @ tally.weight
        rows /= weight_design_effect(tally)
        if rows < 4 or xx <= 0 or yy <= 0:
            return Estimate(reason="the predictions or the outcomes do not vary")
        correlation = xy / sqrt(xx) / sqrt(yy)
        return Estimate.wald(correlation, (1 - correlation**2) / sqrt(rows - 3))

    def max_selection_bias(
        self, lost: Floats, rows: Floats, events: Floats, error_sd: float
    ) -> tuple[Floats, Floats]:
        """Return how far the mean error could rise and fall if some lost outcomes were restored.

        An amount has no bounds, so the lost rows are taken to be one tail of normal errors. The
        bias is then that of a truncated normal distribution: error_sd * pdf(z) / kept, where `kept`
        is the share of rows that remain and z is its normal quantile.
        """
        # SciPy is imported here, because serving a recalibration must need only NumPy.
        from scipy.special import ndtri

        kept = np.maximum(rows, 1) / (np.maximum(rows, 1) + lost)
        bias = error_sd * np.exp(-(ndtri(kept) ** 2) / 2) / sqrt(2 * pi) / kept
        return bias, bias

    def default_tolerances(
        self, error_sd: float, prediction_sd: float, size: float
    ) -> dict[str, float]:
        """Return the default tolerances for the intercept (key `level`), slope and shape.

        Each is based on a tenth of the errors' standard deviation. With `size` as the mean score,
        and `prediction_sd` as the standard deviation of the scores:

            level = min(error_sd / 10, 0.2 * size)
            slope = min(error_sd / 10 / prediction_sd, 0.15)
            shape = min(error_sd / 10, 0.15 * size)

        The constants 0.2 and 0.15 are a binary model's tolerances. They limit the result when
        errors are very large: for insurance claims, error_sd / 10 can be half of the mean claim.

        >>> Regression().default_tolerances(error_sd=1400, prediction_sd=190, size=200)
        {'level': 40.0, 'slope': 0.15, 'shape': 30.0}
        """
        relative_limits = super().default_tolerances(error_sd, prediction_sd, size)
        tenth_of_sd = error_sd / 10
        return {
            "level": min(tenth_of_sd, relative_limits["level"] * size),
            "slope": min(tenth_of_sd / prediction_sd, relative_limits["slope"]),
            "shape": min(tenth_of_sd, relative_limits["shape"] * size),
        }

    def recalibrated(self, tally: Tally, curve: RecalibrationCurve) -> Tally:
        # A cell's scores are represented by their mean plus and minus one standard deviation. That
        # is exact for a straight line, and close where the line meets a bound.
        xx, xy = tally.column("xx"), tally.column("xy")
        sd = np.sqrt(divide_or_zero(np.maximum(xx, 0), tally.weight))
        low, high = curve(tally.prediction - sd), curve(tally.prediction + sd)
        slope = divide_or_zero(high - low, 2 * sd)
        stretched = {"xx": xx * slope**2, "xy": xy * slope}
        return replace(tally, prediction=(low + high) / 2, sums={**tally.sums, **stretched})
