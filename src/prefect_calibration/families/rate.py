"""Defines the family of rate models, which predict non-negative counts or costs.

Their calibration errors are measured as ratios, and not as differences.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import log, log1p, sqrt
from typing import Any

import numpy as np

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.families.base import (
    MEAN_METRICS,
    SLOPE_METRICS,
    Family,
    MetricDisplay,
    OutcomeRange,
    Samples,
    Terminology,
)
from prefect_calibration.families.scales import NUMPY_FUNCTIONS, Link, MathFunctions, Scale
from prefect_calibration.stats.grid import Grid, round_centre_and_spread
from prefect_calibration.stats.logistic import MIN_SLOPE, FitError, RecalibrationStep
from prefect_calibration.stats.regression import (
    MIN_RATE,
    add_rate_metrics,
    fit_poisson,
    gini,
    rate_residual_squares,
)

_MAX_RATE = 1 / MIN_RATE


class Log(Link):
    """The log link, which clips rates so that the logarithm and the exponential stay finite."""

    limit = log(_MAX_RATE)

    def forward(self, mean: Any, maths: MathFunctions = NUMPY_FUNCTIONS) -> Any:
        return maths.ln(maths.clip(mean, MIN_RATE, _MAX_RATE))

    def inverse(self, linear_predictor: Any, maths: MathFunctions = NUMPY_FUNCTIONS) -> Any:
        return maths.exp(maths.clip(linear_predictor, -self.limit, self.limit))


_LOG = Log()
_VALID_SCORE_TEXT = "a rate of 0 or more. If predictions can be negative, set kind: regression"
_SCALES = {"probability": Scale("rate", _LOG, 0.0, _MAX_RATE, _VALID_SCORE_TEXT)}
_RATIO_CHART = (
    "Actual / expected (A/E)",
    "1.05 is 5% more than expected. Below 1 the model predicts too much.",
)
_DISCRIMINATION_CHART = (
    "Discrimination: the Gini index",
    "0 is no better than one rate for everyone. Recalibration cannot raise it.",
)
_SHOWN = {
    **MEAN_METRICS,
    "exposure": MetricDisplay("Exposure"),
    "oe_ratio": MetricDisplay("Actual / expected", 1, "A/E", _RATIO_CHART),
    "citl": MetricDisplay("Log of actual / expected", 0, "Log A/E", is_logarithm=True),
    **SLOPE_METRICS,
    "deviance": MetricDisplay("Mean deviance"),
    "gini": MetricDisplay("Gini index", None, "Gini", _DISCRIMINATION_CHART),
}


class Rate(Family):
    """The family of models that predict a count or a cost per unit of exposure.

    A row's exposure is held as its weight in the tally. Fits use Poisson regression.
    """

    name = "rate"
    link = _LOG
    scales = _SCALES
    has_exposure = True
    outcome_groups = ("non-zero outcomes",)
    missing_outcomes_advice = "If only claims are recorded, set missing: no_event."
    sample_size_noun = "non-zero outcomes"
    outcome_range = OutcomeRange(
        0.0, _MAX_RATE, "a number of 0 or more. Net off refunds, or set kind: regression"
    )
    stored_cells, memory_cells = (256,), (8192,)
    metric_displays = _SHOWN
    segment_metrics = ("oe_ratio", "gini")
    terminology = Terminology(
        subject="the rate",
        intercept="ratio of actual to expected",
        discrimination="Gini index",
        loss="mean deviance",
        mean_outcome="Actual and expected, per unit of exposure",
        unit=" per unit of exposure",
        top_tenth="the tenth with the highest rates",
        calibration_example="at a predicted rate of 0.1, 100 units of exposure come to about 10",
        intercept_recalibration="a factor",
        linear_recalibration="a factor and a power",
    )
    intercept_metric, discrimination_metric, loss_metric = "citl", "gini", "deviance"
    loss_factor, curvature = 2.0, 0.0
    min_sample_size, chart_sample_size = 100, 1000
    metrics = (*_SHOWN, "nonzero_rows")

    def grids(self, rows: float, mean: float, sd: float) -> tuple[Grid, ...]:
        mean = max(mean, MIN_RATE)
        centre, spread = round_centre_and_spread(
            log(mean), min(max(sqrt(log1p((sd / mean) ** 2)), 1e-4), 2.0)
        )
        return (Grid(centre, 4 * spread, 1024),)

    def axis_values(self, prediction: Any, outcome: Any, link_function: Any) -> tuple[Any, ...]:
        return (link_function(prediction),)

    def row_sums(
        self, outcome: Any, weight: Any, maths: MathFunctions = NUMPY_FUNCTIONS
    ) -> dict[str, Any]:
        # The outcome is floored because PostgreSQL raises an error if a power underflows.
        floored = maths.clip(outcome, MIN_RATE, _MAX_RATE**2)
        return {
            "squared_total": outcome * outcome,
            "fourth_outcome": floored * floored * floored * floored,
            "total_by_weight": outcome * weight,
            "saturated": outcome * _LOG.forward(outcome / weight, maths),
            "nonzero": maths.clip(outcome / MIN_RATE, 0.0, 1.0),
        }

    def measure(self, samples: Samples, thresholds: Sequence[float], fitted: bool) -> None:
        for builder, tally in samples:
            add_rate_metrics(builder, tally)

    def events(self, tally: Tally) -> Floats:
        return tally.column("nonzero")

    def limiting_count(self, rows: float, events: float) -> tuple[float, str]:
        return events, self.sample_size_noun

    def panel_sample_size(self, panel: Panel) -> float:
        return panel.metrics["nonzero_rows"].value or 0

    def information(self, mean: Floats) -> Floats:
        return mean

    def third_moment(self, mean: Floats) -> Floats:
        return mean

    def squared_errors(self, tally: Tally, expected: Floats) -> Floats:
        return rate_residual_squares(tally, 1, expected)

    def paired_differences(
        self,
        first_scores: Any,
        second_scores: Any,
        thresholds: Sequence[float],
        maths: MathFunctions = NUMPY_FUNCTIONS,
        indicator: Callable[[Any], Any] = np.float64,
    ) -> dict[str, tuple[Any, Any]]:
        log_ratio = self.link.forward(second_scores, maths) - self.link.forward(first_scores, maths)
        return {"deviance": (2.0 * (second_scores - first_scores), -2.0 * log_ratio)}

    def losses(self, tally: Tally) -> Floats:
        return tally.expected - tally.total * self.linear_predictor(tally)

    def fit(self, design: Floats, tally: Tally, offset: Floats, ridge: float = 0.0) -> Floats:
        # The log-likelihood scales with the outcome's unit, so the ridge penalty must scale too.
        typical_outcome = tally.column("squared_total").sum() / (tally.total.sum() or 1)
        return fit_poisson(
            design, tally, offset, ridge * typical_outcome * (np.arange(len(design.T)) > 0)
        )

    def fit_recalibration_steps(self, tally: Tally) -> list[RecalibrationStep]:
        cells = self.coarsened(tally.without_days())
        cells = cells[cells.prediction > MIN_RATE]
        if not cells.total.any():
            return [RecalibrationStep()]
        log_rates, actual = self.linear_predictor(cells), tally.total.sum()

        def balanced_step(slope: float) -> RecalibrationStep:
            """Return the step with this slope, and with the intercept that makes A/E equal to 1."""
            return RecalibrationStep(
                log(actual / (tally.weight @ np.exp(slope * self.linear_predictor(tally)))), slope
            )

        steps = [balanced_step(1.0)]
        if np.ptp(log_rates) > 1e-6:
            with suppress(FitError):
                slope_change = self.fit(
                    np.array([np.ones_like(log_rates), log_rates - log_rates.mean()]).T,
                    cells,
                    log_rates,
                )[1]
                steps.append(balanced_step(max(1 + float(slope_change), MIN_SLOPE)))
        return steps

    def discrimination(self, tally: Tally) -> Estimate:
        return gini(tally)

    def with_unreported(self, tally: Tally, reported_share: float) -> Tally:
        # Every outcome is multiplied by the chain-ladder development factor.
        factor = 1 / reported_share
        powers = {"squared_total": 2, "fourth_outcome": 4, "total_by_weight": 1}
        sums = {name: tally.column(name) * factor**power for name, power in powers.items()}
        sums["saturated"] = factor * (tally.column("saturated") + tally.total * log(factor))
        return replace(tally, total=tally.total * factor, sums={**tally.sums, **sums})

    def default_tolerances(
        self, error_sd: float, prediction_sd: float, size: float
    ) -> dict[str, float]:
        return super().default_tolerances(error_sd, prediction_sd, size) | {"level": log(1.05)}
