"""Defines the family of binary models, which predict the risk of an event."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import log, log2, sqrt
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.families.base import (
    MEAN_METRICS,
    SLOPE_METRICS,
    Family,
    MetricDisplay,
    Samples,
    Terminology,
)
from prefect_calibration.families.scales import NUMPY_FUNCTIONS, Logit, MathFunctions, Scale
from prefect_calibration.stats.calibration import (
    add_calibration_curve,
    add_clipping_notes,
    add_mean_calibration,
    add_scoring_rules,
    add_weak_calibration,
    fit_intercept_and_slope,
)
from prefect_calibration.stats.censoring import censoring_note
from prefect_calibration.stats.discrimination import (
    THRESHOLD_METRICS,
    add_decision_curve,
    add_discrimination,
    add_threshold_metrics,
    auc,
    threshold_metric_name,
)
from prefect_calibration.stats.goodness_of_fit import (
    add_adjusted_test,
    add_decile_test,
    add_equal_events_test,
    add_grade_tests,
)
from prefect_calibration.stats.grid import THRESHOLD_EPSILON, Grid, round_centre_and_spread
from prefect_calibration.stats.logistic import (
    LOGIT_CLIP,
    FitError,
    RecalibrationStep,
    fit_logistic,
    fit_logit_step,
    logit,
)
from prefect_calibration.stats.panel_builder import PanelBuilders
from prefect_calibration.stats.patterns import unround_extremes
from prefect_calibration.stats.sampling import (
    expected_event_variance,
    is_weighted,
    weighted_squares,
    with_normalised_weights,
)
from prefect_calibration.stats.stack import build_stacks, extract_sample

_LOGIT = Logit()
_SCALE_ADVICE = "as predictions.scale says. Correct these rows"
_SCALES = (
    Scale(
        "probability",
        _LOGIT,
        0.0,
        1.0,
        "a probability from 0 to 1. If scores are percentages or logits, set predictions.scale; "
        "if they are amounts, set kind: regression; otherwise correct these rows",
    ),
    Scale(
        "percent", _LOGIT, 0.0, 100.0, f"a percentage from 0 to 100, {_SCALE_ADVICE}", unit=100.0
    ),
    Scale("logit", _LOGIT, -300.0, 300.0, f"a finite logit, {_SCALE_ADVICE}", is_link_scale=True),
)
_INTERCEPT_CHART = (
    "The intercept (calibration-in-the-large)",
    "In log odds. Below 0 the model overstates risk; above 0 it understates it.",
)
_GOODNESS_OF_FIT_CHART = (
    "The Hosmer-Lemeshow test",
    "Below the dotted line the misfit is more than chance. Even a perfect model dips there one "
    "time in twenty. A point at the bottom has a p-value of 1e-6 or less.",
)
_DISCRIMINATION_CHART = (
    "Discrimination: the AUC",
    "1 is a perfect ranking and 0.5 a coin toss. Recalibration cannot raise it.",
)
_SHOWN = {
    **MEAN_METRICS,
    "oe_ratio": MetricDisplay("Observed / expected", 1, "O/E"),
    "citl": MetricDisplay("Calibration-in-the-large", 0, "Intercept", _INTERCEPT_CHART),
    **SLOPE_METRICS,
    "hl_p": MetricDisplay("p-value", chart=_GOODNESS_OF_FIT_CHART),
    "ici": MetricDisplay("Mean calibration error (ICI)", 0),
    "e50": MetricDisplay("Median error (E50)", 0),
    "e90": MetricDisplay("90th percentile (E90)", 0),
    "emax": MetricDisplay("Largest error (Emax)", 0),
    "brier": MetricDisplay("Brier score"),
    "log_loss": MetricDisplay("Log loss"),
    "auc": MetricDisplay("AUC", None, "AUC", _DISCRIMINATION_CHART),
    "gini": MetricDisplay("Gini (2 x AUC - 1)"),
    "average_precision": MetricDisplay("Average precision"),
}


class Binary(Family):
    """The family of models that predict the risk of an event. Fits use logistic regression."""

    name = "binary"
    link = _LOGIT
    scales = MappingProxyType({scale.name: scale for scale in _SCALES})
    has_events = True
    outcome_groups = ("events", "non-events")
    missing_outcomes_advice = "If only events are recorded, set missing: no_event."
    stored_cells, memory_cells = (256,), (8192,)
    metric_displays = _SHOWN
    segment_metrics: ClassVar[tuple[str, ...]] = ("jeffreys_p", "binomial_p", "auc")
    threshold_metrics: ClassVar[tuple[str, ...]] = THRESHOLD_METRICS
    terminology = Terminology(
        subject="risk",
        intercept="intercept (calibration-in-the-large)",
        discrimination="AUC",
        loss="log loss",
        mean_outcome="Event rate",
        top_tenth="the highest-risk tenth",
        calibration_example="of the people given a risk of 10%, one in ten has the event",
    )
    intercept_metric, discrimination_metric, loss_metric = "citl", "auc", "log_loss"
    curvature = 0.25
    min_sample_size, chart_sample_size = 100, 200
    metrics: ClassVar[tuple[str, ...]] = (
        "mean_prediction",
        "mean_outcome",
        "oe_ratio",
        "citl",
        "slope",
        "joint_intercept",
        "lrt_2df_statistic",
        "lrt_2df_p",
        "hl_statistic",
        "hl_p",
        "hl_large_sample_p",
        "hl_equal_events_statistic",
        "hl_equal_events_p",
        "hl_adjusted_statistic",
        "hl_adjusted_p",
        "ici",
        "e50",
        "e90",
        "emax",
        "brier",
        "log_loss",
        "spiegelhalter_z",
        "spiegelhalter_p",
        "jeffreys_p",
        "binomial_p",
        "auc",
        "gini",
        "average_precision",
    )

    def grids(self, rows: float, mean: float, sd: float) -> tuple[Grid, ...]:
        mean = min(max(mean, 1e-9), 1 - 1e-9)
        variance = mean * (1 - mean)
        centre, spread = round_centre_and_spread(
            log(mean / (1 - mean)), min(max(sd / variance, 1e-4), 2.0)
        )
        # Grouping moves the slope by a fixed share of its standard error, so an uncertain
        # slope needs a finer grid to stay within 1e-3 of its exact value.
        slope_se = 1 / (spread * sqrt(rows * variance))
        # Rows in one cell count as ties, which biases the AUC if most rows fall into a few cells.
        # The bias is larger with fewer rows and fewer events.
        cells_for_auc = min(max(1e8 / rows, 4e6 / (rows * variance)), 16_384)
        cells = 2 ** round(log2(min(max(30_000 * slope_se, cells_for_auc, 512), 131_072)))
        return (Grid(centre, 4 * spread, cells),)

    def axis_values(self, prediction: Any, outcome: Any, link_function: Any) -> tuple[Any, ...]:
        return (link_function(prediction),)

    def measure(self, samples: Samples, thresholds: Sequence[float], fitted: bool) -> None:
        ordered = [with_normalised_weights(tally).by_prediction() for _, tally in samples]
        for (builder, _), cells in zip(samples, ordered, strict=True):
            builder.notes += filter(None, [censoring_note(cells)])
        for indices, cells in build_stacks(ordered):
            builders = PanelBuilders(samples[index][0] for index in indices)
            logits = self.linear_predictor(cells)
            add_clipping_notes(builders, cells, logits)
            add_mean_calibration(builders, cells, logits)
            add_scoring_rules(builders, cells, logits)
            add_decile_test(builders, cells, fitted=fitted)
            add_equal_events_test(builders, cells, fitted=fitted)
            line_fit = fit_intercept_and_slope(cells, logits)
            builders.record_fit_failures(line_fit.failure)
            # These fits build on the intercept-and-slope fit, so they would fail wherever it
            # failed.
            if (is_fitted := line_fit.failure == "").any():
                fitted_samples = (
                    builders.where(is_fitted),
                    cells[:, is_fitted],
                    logits[:, is_fitted],
                )
                line_fit = line_fit.select(is_fitted)
                add_weak_calibration(*fitted_samples, line_fit)
                add_calibration_curve(*fitted_samples, line_fit.linear_predictor)
                add_adjusted_test(*fitted_samples, line_fit.linear_predictor)
            add_discrimination(builders, cells)
            add_grade_tests(builders, cells)
            add_threshold_metrics(builders, cells, thresholds)
            for index, builder in builders.with_tables():
                add_decision_curve(builder, extract_sample(cells, index), thresholds)

    def linear_predictor(self, tally: Tally) -> Floats:
        """Return the logit of each cell's score.

        If the scores look rounded, each 0 or 1 is first replaced by its likely value before
        rounding.
        """
        return logit(unround_extremes(tally.prediction, tally.rows))

    def information(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def third_moment(self, mean: Floats) -> Floats:
        return mean * (1 - mean) * (1 - 2 * mean)

    def squared_errors(self, tally: Tally, expected: Floats) -> Floats | None:
        return expected_event_variance(tally, expected) if is_weighted(tally) else None

    def paired_differences(
        self,
        first_scores: Any,
        second_scores: Any,
        thresholds: Sequence[float],
        maths: MathFunctions = NUMPY_FUNCTIONS,
        indicator: Callable[[Any], Any] = np.float64,
    ) -> dict[str, tuple[Any, Any]]:
        p, q = (
            maths.clip(risk, LOGIT_CLIP, 1 - LOGIT_CLIP) for risk in (first_scores, second_scores)
        )
        non_event_difference = maths.ln((1.0 - p) / (1.0 - q))
        terms = {
            "log_loss": (non_event_difference, maths.ln(p / q) - non_event_difference),
            "brier": super().paired_differences(first_scores, second_scores, ())["mse"],
        }
        for threshold in thresholds:
            cut, odds = threshold - THRESHOLD_EPSILON, threshold / (1 - threshold)
            flag_change = indicator(second_scores >= cut) - indicator(first_scores >= cut)
            terms[threshold_metric_name("net_benefit", threshold)] = (
                -odds * flag_change,
                (1 + odds) * flag_change,
            )
        return terms

    def losses(self, tally: Tally) -> Floats:
        logits = self.linear_predictor(tally)
        losses: Floats = tally.weight * np.logaddexp(0, logits) - tally.total * logits
        return losses

    def fit(self, design: Floats, tally: Tally, offset: Floats, ridge: float = 0.0) -> Floats:
        tally = with_normalised_weights(tally)
        penalty = ridge * (np.arange(design.shape[1]) > 0)
        fit = fit_logistic(design, tally.weight, tally.total, offset=offset, ridge=penalty)
        return fit.coefficients

    def fit_recalibration_steps(self, tally: Tally) -> list[RecalibrationStep]:
        cells = self.coarsened(with_normalised_weights(tally).without_days())
        logits, weights = self.linear_predictor(cells), cells.weight * self.unit_information(cells)
        centre = float(np.average(logits, weights=weights))
        spread = float(np.sqrt(np.average((logits - centre) ** 2, weights=weights)))
        steps = [fit_logit_step(cells, logits, centre, 1.0, terms=1)]
        # Scores that are constant, or that separate the outcomes, allow an intercept only.
        if spread > 1e-6:
            with suppress(FitError):
                steps.append(fit_logit_step(cells, logits, centre, spread, terms=2))
                steps.append(fit_logit_step(cells, logits, centre, spread, terms=4))
        return steps

    def discrimination(self, tally: Tally) -> Estimate:
        with np.errstate(all="ignore"):
            return auc(tally)

    def auc_above_chance(self, tally: Tally) -> tuple[float, float]:
        rows, events = tally.weight.sum(), tally.total.sum()
        if not 0 < events < rows:
            return 0.0, 0.0
        order = np.argsort(tally.prediction, kind="stable")
        risk = tally.prediction[order]
        cumulative_weight = np.append(0, np.cumsum(tally.weight[order]))
        ranks = (
            cumulative_weight[risk.searchsorted(risk, "left")]
            + cumulative_weight[risk.searchsorted(risk, "right")]
        )
        pairs = events * (rows - events)
        # The AUC is the Mann-Whitney statistic, whose null variance without weights is (rows + 1) /
        # (12 * pairs).
        auc_above_chance = (tally.total[order] * (ranks - rows)).sum() / 2 / pairs
        squared_weights = weighted_squares(tally, 1 / events, 1 / (rows - events)).sum()
        return float(auc_above_chance), float(12 / squared_weights / (1 + 1 / tally.rows.sum()))

    def with_unreported(self, tally: Tally, reported_share: float) -> Tally:
        # The unreported events are among the non-events. Scaling the non-events by this factor
        # gives each cell its final odds, if its score is about right.
        risk = tally.prediction
        factor = reported_share * (1 - risk) / (1 - reported_share * risk)
        event_squares = tally.sums.get("squared_total", tally.total)
        other_squares = (tally.squared_weight - event_squares) * factor ** (1 + is_weighted(tally))
        sums = {
            "weight": tally.total + factor * (tally.weight - tally.total),
            "squared_weight": event_squares + other_squares,
        }
        if is_weighted(tally):
            sums["population"] = tally.population * reported_share
        return replace(tally, sums={**tally.sums, **sums})

    def exact_z_score(self, rows: Floats, expected: Floats, total: Floats) -> Floats:
        # SciPy is imported here, because serving a recalibration imports this module and must need
        # only NumPy.
        from scipy.special import betainc, ndtri

        # With unequal risks, the tails are no heavier than those of a binomial at the mean risk.
        risk = np.clip(expected / rows, 1e-12, 1 - 1e-12)
        is_excess = total > expected
        count = np.where(is_excess, total, rows - total)
        probability = np.where(is_excess, risk, 1 - risk)
        tail = betainc(count, rows - count + 1, probability)
        max_z: Floats = -ndtri(tail)
        return max_z
