"""Defines `Family`, the interface through which the rest of the package handles a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import sqrt
from typing import Any, ClassVar, NamedTuple

import numpy as np

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.row_states import BadRowLimit
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.families.scales import (
    MAX_AMOUNT,
    NUMPY_FUNCTIONS,
    Link,
    MathFunctions,
    Scale,
)
from prefect_calibration.stats.discrimination import threshold_metric_name
from prefect_calibration.stats.grid import MAX_GRADES, THRESHOLD_EPSILON, Grid
from prefect_calibration.stats.logistic import NO_ROWS, RecalibrationStep
from prefect_calibration.stats.panel_builder import PanelBuilder
from prefect_calibration.stats.sampling import (
    allow_for_influential_rows,
    allow_for_repeats,
    repeat_design_effect,
    satterthwaite_inflation,
    scaled_down,
    weights_note,
    with_design_effect,
)

RecalibrationCurve = Callable[[Floats], Floats]
"""A recalibration, as a function from raw to corrected scores on the link scale."""
Samples = Sequence[tuple[PanelBuilder, Tally]]
"""The samples to be measured, each as its panel builder and its tally."""
_MAX_EXACT_STORED_ROWS = 250
"""The number of rows up to which a tally is stored exactly.

Its chart tables can then be computed when they are needed, which saves more space than coarsening.
"""


class MetricDisplay(NamedTuple):
    """Describes how a metric is shown in tables and charts.

    Attributes:
        ideal: The metric's value under perfect calibration, if it has one.
        heading: The metric's short name, if it is a column in tables of results.
        chart: The title and caption of the metric's chart over time, if it has one.
        is_logarithm: Whether the metric is the logarithm of another, which people see in its place.
    """

    label: str
    ideal: int | None = None
    heading: str | None = None
    chart: tuple[str, str] | None = None
    is_logarithm: bool = False


class Terminology(NamedTuple):
    """Holds the words that messages and reports use for one kind of model.

    Attributes:
        subject: What the model predicts, such as "risk".
        intercept: The name of the intercept's metric.
        discrimination: The name of the measure of discrimination.
        loss: The name of the loss.
        mean_outcome: The title of the chart of the mean outcome.
        top_tenth: The name of the tenth of rows with the highest scores.
        calibration_example: An example that explains what it means for the model to be calibrated.
        intercept_recalibration: The description of a recalibration that changes only the intercept.
        linear_recalibration: The description of a recalibration that changes the intercept and the
            slope.
        means: A pair of labels, one for the mean score and one for the mean outcome.
        both_means: One label for the mean score and the mean outcome together.
        means_note: A sentence that explains those two means, or empty if they need none.
        preserved_property: The property of the scores that a recalibration preserves, such as
            "their order".
        unit: The words that follow a predicted value to give its unit, if it needs any.
    """

    subject: str
    intercept: str
    discrimination: str
    loss: str
    mean_outcome: str
    top_tenth: str
    calibration_example: str
    intercept_recalibration: str = "a new intercept"
    linear_recalibration: str = "a new intercept and slope"
    means: tuple[str, str] = ("Predicted", "Observed")
    both_means: str = "Predicted and observed"
    means_note: str = ""
    unit: str = ""
    preserved_property: str = "their order"


class OutcomeRange(NamedTuple):
    """Gives the range of valid outcomes, and the message for an outcome outside it.

    Attributes:
        requirement: The end of the error message "an outcome that is not ...". It says what is
            valid and what to do, as in "a finite number. Correct these rows".
    """

    low: float
    high: float
    requirement: str


MEAN_METRICS = {
    "mean_prediction": MetricDisplay("Mean prediction"),
    "mean_outcome": MetricDisplay("Mean outcome"),
}
"""The display settings of the mean score and the mean outcome."""
SLOPE_METRICS = {
    "slope": MetricDisplay(
        "Calibration slope",
        1,
        "Slope",
        (
            "The calibration slope",
            "Below 1 the predictions are too extreme; above 1, not extreme enough.",
        ),
    ),
    "joint_intercept": MetricDisplay("Intercept with that slope", 0),
}
"""The display settings of the calibration slope, and of the intercept that is fitted with it."""


class Family(ABC):
    """Implements one kind of model, as a generalised linear model of the outcome given the score.

    Attributes:
        scales: The ways in which scores can be written, such as percentages or logits. The keys are
            the values of the setting `predictions.scale`. Every family names its default scale
            `probability`, even if its scores are amounts.
        has_events: Whether the outcome is an event or a non-event, and not an amount.
        has_exposure: Whether the outcome is a total over a row's exposure. The score is then a rate
            per unit of exposure.
        has_classes: Whether a prediction has a risk for each class, and the outcome is a class.
        has_units: Whether the linear predictor is in the outcome's units, such as dollars. It is
            false for a logit or a log link.
        outcome_range: The range of valid outcomes, if they are amounts.
        outcome_groups: The names of the types of outcome, such as events and non-events.
            `BadRowLimit` checks that bad rows are not concentrated in one of them, since leaving
            those rows out would bias the calibration.
        missing_outcomes_advice: The advice for a window with too many missing outcomes, if all its
            other outcomes are events.
        sample_size_noun: The word for what the sample size counts, such as "events" or "rows".
        scatter_columns: The names of the tally's columns for sums of squares and products within
            cells, if the family needs the database to compute them.
        stored_cells: The largest number of ranges in each grid when a day's tally is stored.
        memory_cells: The smallest number of ranges in each grid when rows are grouped in memory,
            where a fine grid costs almost nothing.
        metrics: The names of all metrics, in order.
        threshold_metrics: The metrics that are also computed at each decision threshold.
        metric_displays: The display settings of the metrics that appear in tables and charts.
        segment_metrics: The metrics that a table of segments shows beside the mean score and the
            mean outcome.
        terminology: The terms that messages and reports use for this kind of model.
        intercept_metric: The name of the metric that measures the intercept.
        discrimination_metric: The name of the metric that measures discrimination.
        loss_metric: The name of the metric that measures the loss.
        intercept_sign: The sign, 1 or -1, that the intercept's metric has when outcomes exceed
            scores. It is -1 for a regression model, whose metric is the mean of score - outcome.
        loss_factor: The factor that turns the negative log-likelihood into the customary loss, such
            as 2 for a deviance.
        curvature: A constant for the link's non-linearity. If the intercept changes by d, the
            estimated slope and shape are biased by at most curvature * d².
        min_sample_size: The smallest sample size that a reference needs, counted in the unit that
            `sample_size_noun` names.
        chart_sample_size: The sample size up to which the report pools windows for its charts.
    """

    name: ClassVar[str]
    link: ClassVar[Link]
    scales: ClassVar[Mapping[str, Scale]]
    has_events: ClassVar[bool] = False
    has_exposure: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False
    has_units: ClassVar[bool] = False
    outcome_range: ClassVar[OutcomeRange] = OutcomeRange(
        -MAX_AMOUNT, MAX_AMOUNT, "a finite number. Correct these rows"
    )
    outcome_groups: ClassVar[tuple[str, ...]] = ()
    missing_outcomes_advice: ClassVar[str] = ""
    sample_size_noun: ClassVar[str] = "events"
    scatter_columns: ClassVar[tuple[str, ...]] = ()
    stored_cells: ClassVar[tuple[int, ...]]
    memory_cells: ClassVar[tuple[int, ...]]
    metrics: ClassVar[tuple[str, ...]]
    threshold_metrics: ClassVar[tuple[str, ...]] = ()
    metric_displays: ClassVar[Mapping[str, MetricDisplay]]
    segment_metrics: ClassVar[tuple[str, ...]] = ()
    terminology: ClassVar[Terminology]
    intercept_metric: ClassVar[str]
    discrimination_metric: ClassVar[str]
    loss_metric: ClassVar[str]
    intercept_sign: ClassVar[int] = 1
    loss_factor: ClassVar[float] = 1.0
    curvature: ClassVar[float]
    min_sample_size: ClassVar[int]
    chart_sample_size: ClassVar[int]

    @abstractmethod
    def grids(self, rows: float, mean: float, sd: float) -> tuple[Grid, ...]:
        """Return the grids by which rows are grouped into cells.

        They are fine enough for `rows` scores with this mean and standard deviation. The first grid
        is for the scores. A regression model has a second grid for its errors.
        """

    @abstractmethod
    def axis_values(self, prediction: Any, outcome: Any, link_function: Any) -> tuple[Any, ...]:
        """Return the values by which rows are grouped into cells, with one entry for each grid.

        For example, a binary model has one grid, on which it places the logit of the score. Works
        on arrays and on SQL expressions. Pass the family's link, written for NumPy or for SQL, as
        `link_function`.
        """

    @abstractmethod
    def measure(self, samples: Samples, thresholds: Sequence[float], fitted: bool) -> None:
        """Compute the metrics and tables of each sample's tally, and add them to its builder.

        No tally may be empty. Set `fitted` if the model was trained on these rows, which reduces
        the degrees of freedom of the goodness-of-fit tests.
        """

    @abstractmethod
    def information(self, mean: Floats) -> Floats:
        """Return one row's Fisher information about its linear predictor.

        `mean` is the row's expected outcome. For example, the result is mean * (1 - mean) for a
        binary model.
        """

    @abstractmethod
    def third_moment(self, mean: Floats) -> Floats:
        """Return the third central moment of the outcome of one row with this mean."""

    @abstractmethod
    def squared_errors(self, tally: Tally, expected: Floats) -> Floats | None:
        """Estimate the variance of the sum of outcomes in each cell, or return None if not needed.

        `expected` holds the mean outcome that is assumed to be true in each cell. For unweighted
        binary outcomes, that mean alone determines the variance, so the result is None.
        """

    @abstractmethod
    def losses(self, tally: Tally) -> Floats:
        """Return each cell's negative log-likelihood, up to a constant."""

    @abstractmethod
    def fit(self, design: Floats, tally: Tally, offset: Floats, ridge: float = 0.0) -> Floats:
        """Fit a generalised linear model to the tally's outcomes, and return the coefficients.

        Args:
            design: The design matrix, with axes (cell, term).
            offset: A known part of each cell's linear predictor.
            ridge: The strength of a ridge penalty on every term except the first. It is ignored for
                models of the kind `regression`.

        Raises:
            FitError: If the fit has no finite, unique solution.
        """

    @abstractmethod
    def fit_recalibration_steps(self, tally: Tally) -> list[RecalibrationStep]:
        """Fit alternative recalibrations to the tally, and return them with the simplest first.

        Each is a single step that applies to the tally's scores. The first changes only the
        intercept, the second also the slope, and the third is a cubic. The list is shorter if the
        data or the family do not support the more flexible ones.
        """

    def natural_bounds(self, tally: Tally) -> RecalibrationStep:
        """Return a step that only clips scores to the range that a tally's values keep to.

        By default it clips nothing, because the link function already keeps the scores in range.
        """
        return RecalibrationStep()

    @abstractmethod
    def discrimination(self, tally: Tally) -> Estimate:
        """Return the family's measure of discrimination: the AUC, Gini index or correlation.

        The cells must have distinct scores in ascending order.
        """

    def row_sums(
        self, outcome: Any, weight: Any, maths: MathFunctions = NUMPY_FUNCTIONS
    ) -> dict[str, Any]:
        """Return what each row adds to the tally columns that are specific to this family.

        Works on arrays and on SQL expressions.
        """
        return {}

    def paired_differences(
        self,
        first_scores: Any,
        second_scores: Any,
        thresholds: Sequence[float],
        maths: MathFunctions = NUMPY_FUNCTIONS,
        indicator: Callable[[Any], Any] = np.float64,
    ) -> dict[str, tuple[Any, Any]]:
        """Return the difference in each metric between two models' scores for the same rows.

        Works on arrays and on SQL expressions.

        Args:
            first_scores: The scores of the first model.
            second_scores: The scores of the second model.
            indicator: A function that turns a condition into 1 or 0.

        Returns:
            A pair (a, b) for each metric. For a row with the outcome y, the second model's value
            minus the first model's is a + b * y. The first metric is the loss.
        """
        return {
            "mse": (
                (second_scores - first_scores) * (second_scores + first_scores),
                -2.0 * (second_scores - first_scores),
            )
        }

    def auc_above_chance(self, tally: Tally) -> tuple[float, float]:
        """Return (AUC - 0.5, 1 / variance of the AUC), for testing whether discrimination is lost.

        The variance is computed under the null hypothesis that the scores are unrelated to the
        outcomes. Regression and rate models return (0, 0) and are not tested, because one outlier
        could dominate their correlation or Gini index.
        """
        return 0.0, 0.0

    def exact_z_score(self, rows: Floats, expected: Floats, total: Floats) -> Floats:
        """Return the absolute z-score that matches an exact test's p-value for a sum of outcomes.

        The normal approximation can overstate significance in a small sample, so callers use this
        value as a cap on their z-scores. It is infinite, and so caps nothing, if the family has no
        exact test.

        Args:
            rows: The number of rows.
            expected: The expected sum of their outcomes.
            total: The observed sum of their outcomes.
        """
        return np.full_like(total, np.inf)

    def max_selection_bias(
        self, lost: Floats, rows: Floats, events: Floats, error_sd: float
    ) -> tuple[Floats, Floats]:
        """Return how far the intercept could rise and fall if some lost outcomes were restored.

        Losing a random sample of the events lowers the intercept by the log of the share that is
        kept, as in a case-control study. So the intercept rises by log(1 + lost / events) if all
        the lost outcomes are events, and falls by log(1 + lost / non-events) if none is.

        Args:
            lost: The number of rows whose outcomes are lost.
            rows, events: The numbers of rows and of events that remain.
            error_sd: The standard deviation of the errors. Only a regression uses it.
        """
        others = rows - events if self.has_events else rows
        return np.log1p(lost / np.maximum(events, 1)), np.log1p(lost / np.maximum(others, 1))

    def with_unreported(self, tally: Tally, reported_share: float) -> Tally:
        """Return the tally as it is expected to be once all its events have been recorded.

        Only the kinds of model that allow `outcomes.missing: no_event` implement this.

        Args:
            reported_share: The share of the events that have been recorded so far.
        """
        raise NotImplementedError

    @property
    def level_metric(self) -> str:
        """The metric that shows people whether the predictions are right on average."""
        is_logarithm = self.metric_displays[self.intercept_metric].is_logarithm
        return "oe_ratio" if is_logarithm else self.intercept_metric

    @property
    def headline_metrics(self) -> list[str]:
        """The names of the main metrics, which are exported to other tools such as SQL views."""
        return [
            *MEAN_METRICS,
            *(name for name, metric in self.metric_displays.items() if metric.heading),
        ]

    def metric_names(self, thresholds: Sequence[float]) -> list[str]:
        """Return the names of all metrics, followed by those at each decision threshold."""
        distinct_thresholds = sorted(set(thresholds))
        return [
            *self.metrics,
            *(
                threshold_metric_name(metric, threshold)
                for threshold in distinct_thresholds
                for metric in self.threshold_metrics
            ),
        ]

    def default_tolerances(
        self, error_sd: float, prediction_sd: float, size: float
    ) -> dict[str, float]:
        """Return the default tolerances for the intercept (key `level`), slope and shape.

        Args:
            error_sd: The standard deviation of the prediction errors.
            prediction_sd: The standard deviation of the scores.
            size: The mean score, or infinity if any score is negative.
        """
        return {"level": 0.2, "slope": 0.15, "shape": 0.15}

    @property
    def single_class_family(self) -> "Family":
        """The family for judging one class of a multiclass model, which is the binary family.

        Every family other than multiclass returns itself.
        """
        return self

    def bad_row_limit(self, key: str, share: float, tolerance: float | None = None) -> BadRowLimit:
        """Return the limit on bad rows for this kind of model.

        Args:
            key: The name of the setting that sets the limit, for use in messages.
            share: The largest allowed share of bad rows.
            tolerance: The tolerance for the intercept, or None for the family's default.
        """
        return BadRowLimit(
            key, share, tolerance or self.default_tolerances(1, 1, 1)["level"], self.outcome_groups
        )

    def split_by_class(self, tally: Tally) -> list[Tally]:
        """Split a multiclass tally into one tally per class. Other tallies are returned whole."""
        return [tally]

    def events(self, tally: Tally) -> Floats:
        """Return each cell's number of events, for measuring the sample size.

        For a rate model, an event is a row with a non-zero outcome.
        """
        return tally.events

    def event_count(self, tally: Tally) -> int | None:
        """Return the unweighted number of events to show to users, or None if it does not apply."""
        return round(tally.events.sum()) if self.has_events else None

    def limiting_count(self, rows: float, events: float) -> tuple[float, str]:
        """Return the count that serves as the sample size, and a plural noun for what it counts.

        It is the count on which the precision of the metrics mainly depends. For a binary model,
        that is the number of events or of non-events, whichever is smaller. For example, 1,000 rows
        with 30 events give (30, "events").
        """
        if not self.has_events:
            return rows, "rows"
        return (events, "events") if events <= rows - events else (rows - events, "non-events")

    def tally_sample_size(self, tally: Tally) -> float:
        """Return the tally's sample size, such as its number of events. See `limiting_count`."""
        return self.limiting_count(float(tally.rows.sum()), float(self.events(tally).sum()))[0]

    def panel_sample_size(self, panel: Panel) -> float:
        """Return the panel's sample size, such as its number of events. See `limiting_count`."""
        return self.limiting_count(panel.rows, panel.events or 0)[0]

    def linear_predictor(self, tally: Tally) -> Floats:
        """Return each cell's score on the link scale."""
        linear_predictor: Floats = self.link.forward(tally.prediction)
        return linear_predictor

    def recalibrated(self, tally: Tally, curve: RecalibrationCurve) -> Tally:
        """Return the tally with its scores recalibrated by `curve` on the link scale."""
        return replace(tally, prediction=self.link.inverse(curve(self.linear_predictor(tally))))

    def pooled_discrimination(self, tally: Tally) -> Estimate:
        """Return the discrimination of several days' rows, allowing for repeated scores."""
        estimate = self.discrimination(tally.by_prediction())
        return with_design_effect(estimate, repeat_design_effect(tally))

    def unit_information(self, tally: Tally) -> Floats:
        """Return the Fisher information of one row in each cell, under perfect calibration."""
        return self.information(self.link.inverse(self.linear_predictor(tally)))

    def variance(self, tally: Tally) -> Floats:
        """Return the variance of the sum of outcomes in each cell, under perfect calibration."""
        squares = self.squared_errors(tally, tally.prediction)
        return tally.squared_weight * self.unit_information(tally) if squares is None else squares

    def array_axis_values(self, prediction: Floats, outcome: Floats) -> tuple[Floats, ...]:
        """Return the values by which in-memory rows are grouped into cells, one array per grid."""
        return self.axis_values(prediction, outcome, self.link.forward)

    def coarsened(self, tally: Tally, thresholds: Sequence[float] = ()) -> Tally:
        """Merge the tally's cells on a coarse grid, so that its size in the store is bounded.

        No merged cell mixes groups, or scores from both sides of a threshold. If the scores take
        only a few distinct values, as grades do, each value keeps its own cell, except in a
        regression model.
        """
        if not len(tally):
            return tally
        risks, weight = tally.prediction, tally.weight
        keys: list[Any] = [risks]
        # A regression model always needs its grids, because it groups by error as well as by score.
        if len(self.stored_cells) > 1 or not are_grades(risks):
            mean = float(weight @ risks / weight.sum())
            sd = sqrt(weight @ (risks - mean) ** 2 / weight.sum())
            grids = self.grids(tally.rows.sum(), mean, sd)
            axes = self.array_axis_values(risks, tally.outcome)
            keys = [
                np.floor(Grid(grid.centre, grid.scale, cells).position(axis))
                for grid, axis, cells in zip(grids, axes, self.stored_cells, strict=True)
            ]
            keys.append(np.searchsorted(sorted(thresholds), risks + THRESHOLD_EPSILON, "right"))
        return tally.merged(*keys, *tally.groups.values())

    def stored_form(self, tally: Tally, thresholds: Sequence[float]) -> Tally:
        """Return a window's tally as the store keeps it, which is coarsened unless it is small."""
        is_small = tally.rows.sum() <= _MAX_EXACT_STORED_ROWS
        return tally if is_small else self.coarsened(tally, thresholds)

    def panel(self, tally: Tally, thresholds: Sequence[float], *, fitted: bool = False) -> Panel:
        """Compute the panel of one tally, with its chart tables. See `panels`."""
        return self.panels([tally], thresholds, fitted=fitted)[0]

    def panels(
        self,
        tallies: Sequence[Tally],
        thresholds: Sequence[float],
        *,
        fitted: bool = False,
        with_tables: Sequence[bool] | None = None,
    ) -> list[Panel]:
        """Compute the panel of each tally.

        A metric that cannot be computed gets a null value and a reason, without any error or
        warning. One call for many tallies is much faster than a call for each, and gives the same
        results.

        Args:
            fitted: Whether the model was fitted on these rows, which reduces the degrees of freedom
                of the goodness-of-fit tests.
            with_tables: Whether each panel needs chart tables. By default, all do.
        """
        samples = [
            (PanelBuilder(is_drawn), tally if tally.rows.all() else tally[tally.rows > 0])
            for is_drawn, tally in zip(with_tables or [True] * len(tallies), tallies, strict=True)
        ]
        # A degenerate sample gives NaN, which the builder turns into a null, so warnings are not
        # needed.
        with np.errstate(all="ignore"):
            self._measure_with_design_effects(
                [sample for sample in samples if len(sample[1])], thresholds, fitted
            )
        names, panels = self.metric_names(thresholds), []
        for builder, tally in samples:
            undefined = Estimate(reason=builder.fit_failure if len(tally) else NO_ROWS)
            panel = Panel(
                kind=self.name,
                rows=round(tally.rows.sum()),
                events=self.event_count(tally),
                metrics=dict.fromkeys(names, undefined) | builder.metrics,
                tables=builder.tables,
                notes=tuple(builder.notes),
                auc_band=builder.auc_band,
                clipped=builder.clipped,
                has_one_score=builder.has_one_score,
                unclipped_slope=builder.unclipped_slope,
            )
            panels.append(panel)
        return panels

    def _measure_with_design_effects(
        self, samples: Samples, thresholds: Sequence[float], fitted: bool
    ) -> None:
        """Compute each sample's metrics, widening the intervals where they would be too narrow.

        That is needed if the same people are scored repeatedly, or if a few rows have very large
        weights or outcomes. Such a sample is measured a second time, with its counts scaled down to
        its effective sample size. Its intervals and tests come from that second measurement.
        """
        thinned_samples = {}
        for index, (builder, tally) in enumerate(samples):
            repeat_effect = repeat_design_effect(tally)
            heavy_row_effect = satterthwaite_inflation(tally)
            if repeat_effect > 1 or heavy_row_effect > 1.01:
                # Of the tables, only that of the grades holds tests.
                has_grade_tests = builder.has_tables and are_grades(tally.prediction)
                thinned_samples[index] = (
                    PanelBuilder(has_tables=has_grade_tests),
                    scaled_down(tally, repeat_effect * heavy_row_effect),
                )
        self.measure([*samples, *thinned_samples.values()], thresholds, fitted)
        for index, (builder, tally) in enumerate(samples):
            builder.notes += filter(None, [weights_note(tally)])
            if index in thinned_samples and repeat_design_effect(tally) > 1:
                allow_for_repeats(builder, thinned_samples[index][0], tally)
            elif index in thinned_samples:
                allow_for_influential_rows(builder, thinned_samples[index][0])


def are_grades(risks: Floats) -> bool:
    """Return whether the scores have few enough distinct values to be kept as rating grades."""
    if len(risks) <= MAX_GRADES:
        return True
    # The first hundred scores are checked first for speed. They usually have too many values.
    return all(len(np.unique(subset)) <= MAX_GRADES for subset in (risks[:100], risks))
