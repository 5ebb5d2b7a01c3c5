"""Tests how far calibration has moved in each look-back, and builds the evidence for verdicts."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from math import sqrt
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.evidence import CalibrationEvidence, Evidence, GroupMeans
from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.series import MIN_GROUP_SIZE
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.windows import WINDOWS_PER_YEAR
from prefect_calibration.detectors.calibration.lost_outcomes import LostOutcomes
from prefect_calibration.detectors.calibration.reference_fit import (
    INDICATORS,
    CalibrationCurve,
    ReferenceFit,
)
from prefect_calibration.detectors.calibration.score_test import (
    FITTED,
    PERFECT,
    Deviation,
    ScoreSums,
    estimate_deviation,
    expected_variance,
    window_sums,
)
from prefect_calibration.detectors.look_back_sums import (
    LOOK_BACKS,
    MAX_LOOK_BACK,
    sum_over_look_backs,
    watch_thresholds,
)
from prefect_calibration.families.base import Family
from prefect_calibration.stats.logistic import FitError
from prefect_calibration.stats.patterns import (
    find_treatment_threshold,
    looks_like_totals,
    looks_reversed,
)
from prefect_calibration.stats.sampling import RepeatSums, repeat_design_effect, with_design_effect
from prefect_calibration.stats.stack import divide_or_zero
from prefect_calibration.timeline.periods import Period, spans_a_year

Flags = NDArray[np.bool_]
E = TypeVar("E", bound=Evidence)


COARSE_CELLS_PER_SD = 128
"""The number of cells per standard deviation of the linear predictor, in a coarsened tally."""


def critical_values(reference_fit: ReferenceFit, alpha: Floats | float) -> Floats:
    """Return each term's two-sided Student's t critical value for a false-alarm rate `alpha`.

    `alpha` is split among the four terms in the proportions `TUNING.term_shares`. No term gets more
    than 0.02 in each tail.
    """
    quantile: Floats = stdtrit(
        reference_fit.shocks.degrees_of_freedom,
        np.minimum(np.multiply(alpha, TUNING.term_shares) / 2, 0.02),
    )
    return -quantile


def errs_in_direction(reference_fit: ReferenceFit, from_perfect: Floats, direction: int) -> Flags:
    """Return which terms' deviations make some scores err in the direction that matters.

    An error in the slope or shape goes both ways. It counts if it outweighs the intercept by the
    tolerance at twice its root mean square, which is about the size that it has at extreme scores.

    Args:
        from_perfect: The deviations from perfect calibration, with the terms on the last axis.
        direction: 1 for understatement, -1 for overstatement, or 0 for both.
    """
    level = direction * from_perfect[..., :1]
    sizes = np.abs(from_perfect) / np.array([np.inf, reference_fit.unit[1] or np.inf, 1, 1])
    margin = np.array([0, 1, 1, 1]) * reference_fit.tolerance[0]
    is_watched: Flags = (level + 2 * sizes > margin) | (direction == 0)
    return is_watched


_ERROR_FLAGS = (
    *("drift", "watch", "may_drift", "beyond_tolerance", "miscalibrated"),
    *("may_be_miscalibrated", "outside_tolerance", "may_be_artefact"),
)


class LookBackTests:
    """Holds the calibration tests of every look-back and term, for some consecutive windows.

    Arrays have the axes window, look-back and term, unless stated otherwise. Below, a "worsening"
    is a change from the reference that moves away from perfect calibration.

    Args:
        sums: The result of `window_sums` for the windows.
        lost: The outcomes that the windows have lost. A deviation that they could account for is
            not flagged as drift or miscalibration.
        budgets: The series' false-alarm budget at each window.
        checks_a_year: The number of windows in a year.
        direction: The sign of the only errors that are flagged, or 0 to flag both.

    Attributes:
        change: The deviation from the reference.
        change_se: The standard error of `change`, including the uncertainty of the reference.
        from_perfect: The deviation from perfect calibration.
        deseasonalised: The deviation from perfect calibration, with the seasonal effect removed.
        information: The intercept's Fisher information in the longest look-back, by window.
        change_z: The z-score of the difference between the look-back and the earlier data,
            including the reference.
        drift: True for a worsening that is significant and exceeds the tolerance.
        watch: True for a worsening that is nearly significant and exceeds half the tolerance.
        may_drift: True for a worsening that is nearly significant and exceeds the whole tolerance.
        improved: True for a change that is significant and exceeds the tolerance, but is not a
            worsening.
        beyond_tolerance: True if the deviation from perfect calibration is significantly larger
            than the tolerance, whether or not drift caused it.
        miscalibrated: True if `beyond_tolerance` is true and a change from the reference does not
            explain the deviation.
        may_be_miscalibrated: True if the deviation from perfect calibration is nearly significant
            and exceeds the tolerance.
        outside_tolerance: True if the confidence interval of the intercept's or slope's deviation
            from perfect calibration lies wholly outside the tolerance.
        detectable: The smallest change that any look-back could detect, by window and term.
        may_be_artefact: True if there would be drift or miscalibration, but lost outcomes could
            account for the error, or for more of it than the tolerance.
        may_hide_drift: True if restoring the lost outcomes could reveal drift in the intercept, by
            window and look-back.
    """

    drift: Flags
    miscalibrated: Flags

    def __init__(
        self,
        reference_fit: ReferenceFit,
        sums: Floats,
        lost: LostOutcomes,
        budgets: Floats,
        checks_a_year: int,
        direction: int = 0,
    ) -> None:
        pooled = sum_over_look_backs(sums)
        self.change = estimate_deviation(reference_fit, pooled[:, FITTED])
        self.change_se = self.change.full_se
        self.from_perfect = _deviation_from_perfect(
            reference_fit, estimate_deviation(reference_fit, pooled[:, PERFECT]), self.change
        )
        fitted, perfect = ScoreSums.of(pooled[:, FITTED]), ScoreSums.of(pooled[:, PERFECT])
        season = divide_or_zero(perfect.season, perfect.information) * reference_fit.unit
        self.deseasonalised = self.from_perfect.value - season
        self.information = fitted.information[:, -1, 0]
        # The longest look-backs also overlap each other, so their share of the budget is capped.
        lengths = np.minimum(np.add(LOOK_BACKS, 2), min(24, checks_a_year / 2))[:, None]
        is_long = np.array(LOOK_BACKS)[:, None] / checks_a_year >= TUNING.long_look_back_years
        lengths = lengths * np.where(is_long, TUNING.long_look_back_shares, 1)
        self._discounts = np.where(is_long, TUNING.long_look_back_discounts, 1)
        budgets = budgets * _overlap_allowance(fitted)
        distinct_budgets, budget_index = np.unique(budgets, return_inverse=True)
        alpha = (
            distinct_budgets[:, None, None] * lengths / (TUNING.look_back_overlap * checks_a_year)
        )
        critical = critical_values(reference_fit, alpha)[budget_index]
        overdispersion, self._precautionary_factor = _overdispersion(
            reference_fit, sums[:, [FITTED]]
        )
        self._critical = critical * np.sqrt(overdispersion)
        self._tolerance = reference_fit.tolerance
        # A look-back that holds no more data than a shorter one is not a separate test.
        days = fitted.days[..., :1]
        self._adds_data = np.diff(days, axis=1, prepend=0) > 0
        earlier = estimate_deviation(reference_fit, pooled[:, FITTED, :, -1:] - pooled[:, FITTED])
        self._lost, self._unit = lost, reference_fit.unit
        self._suspected_factor = reference_fit.shocks.precautionary_factor
        self._is_longest = days == days[:, -1:]
        self._test_change(earlier)
        self._test_miscalibration()
        if reference_fit.is_exactly_perfect:
            # Without a reference period nothing can drift, so any deviation is miscalibration.
            self.miscalibrated = self.miscalibrated | self.drift
            self.drift = np.zeros_like(self.drift)
        if reference_fit.has_selection_bias:
            self.miscalibrated = self.beyond_tolerance = np.zeros_like(self.miscalibrated)
            self.outside_tolerance = self.miscalibrated
        if direction:
            is_watched = errs_in_direction(reference_fit, self.from_perfect.value, direction)
            for name in _ERROR_FLAGS:
                setattr(self, name, getattr(self, name) & is_watched)

    def selection_bias(self, sign: Floats) -> Floats:
        """Return how much of each deviation, of these signs, could be due to lost outcomes.

        How the lost outcomes depend on the score is unknown. The slope and shape are therefore
        given the intercept's larger bound, as a root mean square on the link scale.
        """
        bias = self._lost.bias
        bounds: Floats = np.maximum(*bias)[..., None] * np.array([1, self._unit[1], 1, 1])
        bounds[..., 0] = bias.against(sign[..., 0])
        return bounds

    def _test_change(self, earlier: Deviation) -> None:
        """Test each look-back for a change from the reference, and store the results as attributes.

        Args:
            earlier: For each look-back, the deviation from the reference in the preceding windows,
                going back as far as the longest look-back does.
        """
        change = self.change
        from_perfect = self.from_perfect
        critical = self._critical
        tolerance = self._tolerance
        sign, size = np.sign(change.value), np.abs(change.value)
        contrast, contrast_se = _contrast_with_history(change, earlier)
        self.change_z = np.where(self._adds_data, sign * contrast / contrast_se, 0)
        min_detectable = np.maximum(self._discounts * critical * contrast_se, 2 * self.change_se)
        self.detectable = np.maximum(
            np.where(self._adds_data, min_detectable, np.inf).min(axis=1), tolerance
        )

        worsening = sign * from_perfect.value
        significance = (
            np.minimum(self.change_z / self._discounts, worsening / from_perfect.se) / critical
        )
        relative_size = (
            np.minimum(size - change.max_bias, worsening - from_perfect.max_bias) / tolerance
        )
        differs_from_reference = size > 2 * self.change_se
        is_flagged = (significance > 1) & (relative_size > 1) & differs_from_reference
        bias = self.selection_bias(sign)
        significance = significance * (1 - divide_or_zero(bias, size)).clip(0)
        relative_size = relative_size - bias / tolerance
        self.drift = is_flagged & (significance > 1) & (relative_size > 1)
        self.may_be_artefact = is_flagged & ((relative_size <= 1) | (bias > tolerance))
        self._test_for_hidden_drift(np.maximum(min_detectable, tolerance)[..., 0])
        self.may_drift = (
            (significance > TUNING.watch_fraction) & (relative_size > 1) & differs_from_reference
        )
        # Autocorrelation that is only suspected may delay an alert, but must not turn the status
        # `watch` into `ok`.
        self.watch = (
            significance * np.sqrt(self._precautionary_factor) > TUNING.watch_fraction
        ) & (relative_size > 0.5)
        self.watch &= differs_from_reference
        self.improved = (self.change_z > critical) & (size - change.max_bias > tolerance)
        self.improved &= worsening - from_perfect.max_bias <= tolerance

    def _test_for_hidden_drift(self, threshold: Floats) -> None:
        """Set `may_hide_drift`, given the smallest change of intercept that would be flagged."""
        # Undated predictions could come from any window, so only the longest look-back is charged.
        up, down = np.where(self._is_longest[..., 0], self._lost.bias, self._lost.dated_bias)
        deviations = np.array([self.change.value[..., 0], self.from_perfect.value[..., 0]])
        hides_rise = (up > 0) & (deviations.min(axis=0) + up > threshold)
        hides_fall = (down > 0) & (down - deviations.max(axis=0) > threshold)
        self.may_hide_drift = (hides_rise | hides_fall) & self._adds_data[..., 0]

    def _test_miscalibration(self) -> None:
        """Test each look-back against perfect calibration, and set the flags that follow."""
        from_perfect, critical, tolerance = self.from_perfect, self._critical, self._tolerance
        # A deviation must show both with and without the seasonal adjustment.
        size = np.clip(
            np.sign(from_perfect.value) * self.deseasonalised, 0, np.abs(from_perfect.value)
        )
        excess = np.where(self._adds_data, size - from_perfect.max_bias - tolerance, -np.inf)
        bias = self.selection_bias(from_perfect.value)
        significance = size / from_perfect.se / critical
        self.may_be_miscalibrated = (excess > bias) & (significance > TUNING.watch_fraction)
        # The look-back that holds all the data needs a margin of only two standard errors.
        margin = np.where(self._is_longest, 2, critical) * from_perfect.se
        is_flagged = (excess > margin) & (significance > 1)
        self.beyond_tolerance = is_flagged & (excess - bias > margin)
        self.may_be_artefact |= is_flagged & ((excess <= bias) | (bias > tolerance))
        plain_se = from_perfect.se / np.sqrt([self._suspected_factor, 1, 1, 1])
        self.outside_tolerance = excess - bias > watch_thresholds(self._is_longest) * plain_se
        self.outside_tolerance[..., 2:] = False
        # A deviation that may be the start of drift is left to the drift test, so that it is
        # reported only once.
        worsening = np.sign(from_perfect.value) * self.change.value
        is_no_drift = (worsening < tolerance / 2) | (worsening + 2 * self.change_se < tolerance)
        self.miscalibrated = self.beyond_tolerance & (is_no_drift | (size - worsening > tolerance))


def _deviation_from_perfect(
    reference_fit: ReferenceFit, direct: Deviation, change: Deviation
) -> Deviation:
    """Return the better of two estimates of each term's deviation from perfect calibration.

    The estimate is normally `direct`. But if the reference's intercept is far from 0, the slope and
    shape in `direct` are biased. They are then estimated as the reference's own deviation plus
    `change`.

    Args:
        direct: The deviation measured directly against perfect calibration.
        change: The deviation from the reference.
    """
    if reference_fit.has_selection_bias:
        # Scores that were selected with hindsight look miscalibrated even for a perfect model, so
        # they can only be compared with the reference.
        return change._replace(se=change.full_se)
    bias = reference_fit.curve.family.curvature * reference_fit.from_perfect[0] ** 2
    is_biased = (bias > reference_fit.tolerance / 3) & (change.max_bias < direct.max_bias)
    indirect = change._replace(value=reference_fit.from_perfect + change.value, se=change.full_se)
    return Deviation(*(np.where(is_biased, *pair) for pair in zip(indirect, direct, strict=True)))


def _overlap_allowance(pooled: ScoreSums) -> Floats:
    """Return, for each window, the factor by which its tests' share of the budget is raised.

    If a 12-month risk is scored monthly, consecutive windows share most of their events. Their
    tests are then nearly the same test, so a year holds fewer chances of a false alarm. The factor
    is the number of quarters for which a person's scores count the same event, from 1 to 4.
    """
    repeats = RepeatSums(*pooled.repeats[:, :, -1, 0])
    lasting, gap = (divide_or_zero(x, repeats.rows) for x in (repeats.lasting_repeats, repeats.gap))
    factor: Floats = ((1 + lasting) * gap / TUNING.overlap_unit_days).round(1)
    return factor.clip(1, TUNING.max_overlap_allowance)


def _overdispersion(reference_fit: ReferenceFit, sums: Floats) -> tuple[Floats, Floats]:
    """Estimate how much more the windows vary than the reference predicts.

    A short reference can miss slow fluctuations, which show later as variation between windows. The
    estimate is Cochran's Q / degrees of freedom, shrunk towards 1. It is capped, because gradual
    drift also adds variation and could otherwise go undetected.

    Returns:
        Two arrays with the axes window, look-back and term. The first is the factor by which to
        multiply the variance. The second says how many times smaller the multiplied variance would
        be without its allowance for unproven autocorrelation.
    """
    named, expected = ScoreSums.of(sums), expected_variance(reference_fit, sums)
    residual_sum, information = named.residual_sum, named.information
    parts = np.array(
        [residual_sum * residual_sum, residual_sum * information, information * information]
    )
    recent = sum_over_look_backs(
        np.concatenate([divide_or_zero(parts, expected), [information > 0]])
    )[:, 0]
    chi_square = degrees_of_freedom = np.zeros_like(recent[0])
    # The look-back and the windows before it each get their own mean, so that a step between them
    # does not count as variation.
    for uu, ui, ii, windows in (recent, recent[:, :, -1:] - recent):
        chi_square = chi_square + np.where(windows > 1, uu - divide_or_zero(ui * ui, ii), 0)
        degrees_of_freedom = degrees_of_freedom + np.maximum(windows - 1, 0)
    prior = np.array(TUNING.overdispersion_prior_windows)
    overdispersion: Floats = (prior + chi_square) / (prior + degrees_of_freedom)
    observed = overdispersion.clip(1, TUNING.max_overdispersion)
    overdispersion[..., 0] = _amplify_overdispersion(overdispersion[..., 0])
    overdispersion = overdispersion.clip(1, TUNING.max_overdispersion)
    # The reference may have inflated the intercept's variance for suspected autocorrelation. Undo
    # that inflation as far as the later windows disprove it.
    suspected_factor, prior_weight = reference_fit.shocks.precautionary_factor, prior[-1]
    supported_factor = _amplify_overdispersion(
        suspected_factor
        * (prior_weight + chi_square[..., 0])
        / (prior_weight + degrees_of_freedom[..., 0])
    )
    precautionary_factor = overdispersion / observed
    supported_factor = supported_factor.clip(1, suspected_factor)
    precautionary_factor[..., 0] *= supported_factor
    overdispersion[..., 0] *= supported_factor / suspected_factor
    return overdispersion, precautionary_factor


def _amplify_overdispersion(ratio: Floats) -> Floats:
    """Return ratio + 2 * max(ratio - `TUNING.overdispersion_knee`, 0).

    `ratio` is the overdispersion of single windows. A high value suggests random effects that last
    for several windows, and these inflate the variance of a whole look-back by more than `ratio`.
    """
    amplified: Floats = ratio + 2 * np.maximum(ratio - TUNING.overdispersion_knee, 0)
    return amplified


def _contrast_with_history(recent: Deviation, earlier: Deviation) -> tuple[Floats, Floats]:
    """Estimate how much a look-back differs from all the data before it.

    A small reference is so uncertain that it can hide a change. The baseline is therefore a
    precision-weighted mean of the reference and of the windows between it and the look-back.

    Args:
        recent: The look-back's deviation from the reference.
        earlier: The deviation from the reference in the windows before the look-back.

    Returns:
        The estimated change, and its standard error.
    """
    covariance = (recent.loadings * earlier.loadings).sum(axis=0)
    weight = covariance / earlier.full_se**2
    variance = np.maximum(recent.full_se**2 - weight * covariance, recent.se**2)
    return recent.value - weight * earlier.value, np.sqrt(variance)


class EvidenceBuilder:
    """Builds calibration evidence by measuring pooled windows against a fitted reference.

    Attributes:
        thresholds: The monitor's decision thresholds.
        quantile: Each term's Student's t quantile for a 95% interval.
        tolerance: The tolerance of each indicator.
    """

    def __init__(self, reference_fit: ReferenceFit, thresholds: Sequence[float]) -> None:
        self.reference_fit = reference_fit
        self.family = reference_fit.curve.family
        self.thresholds = thresholds
        self.quantile = stdtrit(reference_fit.shocks.degrees_of_freedom, 0.975).tolist()
        self.tolerance = self.by_indicator(reference_fit.tolerance.tolist())

    def by_indicator(self, values: Sequence[float]) -> dict[str, float | None]:
        """Convert one value for each term into one value for each indicator.

        The indicator `shape` takes the smaller of the quadratic and cubic values. An indicator that
        cannot be measured gets None.
        """
        indicator_values = (values[0], values[1], min(values[2:]))
        return {
            name: value if value < np.inf and unit else None
            for name, value, unit in zip(
                INDICATORS, indicator_values, self.reference_fit.unit, strict=False
            )
        }

    def with_change(
        self, evidence: CalibrationEvidence, term: int, change: float, se: float
    ) -> CalibrationEvidence:
        """Return the evidence with one term's change and its 95% Wald interval added.

        A change of intercept gets the sign convention of the metric that users see. A change of
        shape is given as an absolute value.
        """
        change = abs(change) if term > 1 else change * (1 if term else self.family.intercept_sign)
        half_width = self.quantile[term] * se
        lower = max(change - half_width, 0.0) if term > 1 else change - half_width
        return evidence.updated(
            indicator=INDICATORS[term],
            change=change,
            lower=lower if se < np.inf else None,
            upper=change + half_width if se < np.inf else None,
        )

    def evidence(
        self,
        tallies: Sequence[Tally],
        since: date,
        term: int,
        approximate: Deviation,
        *,
        is_change: bool,
    ) -> CalibrationEvidence:
        """Build the evidence that describes one term's deviation in the pooled `tallies`.

        A deviation in intercept or slope is estimated by maximum likelihood. A deviation in shape,
        and every standard error, is taken from `approximate`.

        Args:
            since: The day on which the deviation appears to have begun.
            approximate: The score test's estimate for the same rows.
            is_change: Whether to compare with the reference. Otherwise the comparison is with
                perfect calibration.
        """
        tally = Tally.sum(tallies)
        curve = self.reference_fit.curve if is_change else self.reference_fit.curve.perfect
        (predicted, observed), ordered = tally.means, tally.by_prediction()
        discrimination = self.family.pooled_discrimination(tally)
        inflation = self._variance_inflation(ordered, float(approximate.se[0]))
        evidence = self.base_evidence.updated(
            against=self.reference_fit.against if is_change else "perfect",
            since=since,
            rows=round(tally.rows.sum()),
            predicted=predicted,
            observed=observed,
            groups=_score_group_means(self.family, ordered, inflation),
            ranking=discrimination.value,
            reference_ranking=self._reference_discrimination.value,
            ranking_fell=self._has_discrimination_fallen(discrimination),
            tolerance=self.tolerance,
        )
        if self.family.has_events and looks_reversed(discrimination, predicted, observed):
            evidence = evidence.updated(reversed=True)
        elif self.family.has_events:
            evidence = self._note_treatment_signs(
                evidence, ordered, curve, float(approximate.se[0])
            )
        elif self.family.has_exposure and looks_like_totals(tally):
            evidence = evidence.updated(includes_exposure=True)
        try:
            change = (
                float(approximate.value[term]) if term > 1 else _exact_change(curve, tally, term)
            )
        except FitError as error:
            undefined = {"change": None, "lower": None, "upper": None}
            return evidence.updated(indicator=INDICATORS[term], reason=str(error), **undefined)
        se = approximate.full_se if is_change else approximate.se
        return self.with_change(evidence, term, change, float(se[term]))

    def _variance_inflation(self, cells: Tally, se: float) -> float:
        """Return the factor by which day shocks and repeats inflate the variance of the outcomes.

        `se` is the standard error of the calibration intercept in `cells`, which allows for both.
        """
        information = float(cells.weight @ self.family.unit_information(cells))
        return max(
            (se * information) ** 2 / (float(self.family.variance(cells).sum()) or np.inf), 1
        )

    def _note_treatment_signs(
        self, evidence: CalibrationEvidence, cells: Tally, curve: CalibrationCurve, se: float
    ) -> CalibrationEvidence:
        """Add to the evidence any sign that treating high-risk cases is preventing their events.

        The clear sign is that there are fewer events than expected, but only among the scores above
        some cut-off. A weaker sign is a fall in discrimination together with at least 10% fewer
        events than expected.

        Args:
            se: The standard error of the calibration intercept in `cells`. The test for a cut-off
                uses it to allow for day shocks and repeated scores.
        """
        linear_predictor, curve = self.family.linear_predictor(cells), replace(curve, seasons=None)
        expected = self.family.link.inverse(
            curve.corrected(linear_predictor, curve.terms(linear_predictor), cells.day)
        )
        inflation = max(se**2 * float(cells.weight @ self.family.information(expected)), 1)
        step_risk = find_treatment_threshold(
            cells, linear_predictor, expected, self.thresholds, inflation
        )
        if step_risk is not None:
            return evidence.updated(overstated_above=float(step_risk))
        # Mention the weaker sign too, because an alert is sent only once, and often before a step
        # can be distinguished from a change of slope.
        if evidence.ranking_fell and cells.total.sum() < 0.9 * cells.weight @ expected:
            return evidence.updated(may_be_treated=True)
        return evidence

    def coarsen(self, tally: Tally) -> Tally:
        """Coarsen a tally into few enough cells that many windows can be refitted quickly.

        Cells with similar scores are merged, even if they are from different days. If the
        calibration curve has a seasonal effect, only cells in the same fortnight are merged.
        """
        curve = self.reference_fit.curve
        z = (self.family.linear_predictor(tally) - curve.centre) / curve.spread
        days = tally.day // 14 * 14 + 7 if curve.seasons else 0 * tally.day
        return replace(tally, day=days).merged(np.floor(z * COARSE_CELLS_PER_SD))

    @cached_property
    def reference_tally(self) -> Tally:
        """The rows of the reference as one tally, with similar cells merged to make fits faster."""
        return self.coarsen(Tally.sum(period.tally for period in self.reference_fit.periods))

    @cached_property
    def _reference_discrimination(self) -> Estimate:
        if self.reference_fit.is_exactly_perfect:
            return Estimate(reason="there is no reference")
        rows = Tally.sum(period.tally for period in self.reference_fit.periods)
        estimate = self.family.discrimination(self.reference_tally.by_prediction())
        return with_design_effect(estimate, repeat_design_effect(rows))

    @cached_property
    def base_evidence(self) -> CalibrationEvidence:
        """An evidence record with only the facts about the reference filled in.

        All other calibration evidence is built by adding to this record. It holds the reference's
        seasonal pattern, and whether the reference is perfect calibration. It also says whether
        each person's score was picked with hindsight from several, as by `repeats: highest`.
        """
        reference_fit, evidence = self.reference_fit, CalibrationEvidence()
        if reference_fit.has_selection_bias:
            evidence = evidence.updated(chosen=True)
        if reference_fit.is_exactly_perfect:
            evidence = evidence.updated(stated=True)
        if seasons := reference_fit.curve.seasons:
            return evidence.updated(seasons=seasons.swing())
        is_short = not (reference_fit.is_exactly_perfect or spans_a_year(reference_fit.periods))
        if reference_fit.is_undated:
            evidence = evidence.updated(is_undated=True)
        return evidence.updated(seasons=None) if is_short else evidence

    def _has_discrimination_fallen(self, discrimination: Estimate) -> bool | None:
        """Return whether `discrimination` is clearly lower than in the reference.

        The fall must exceed both two standard errors and `TUNING.discrimination_notable_drop`.
        Return None if the change cannot be estimated.
        """
        change = discrimination.change_from(self._reference_discrimination)
        if change.value is None or change.se is None:
            return None
        margin = 2 * change.se * sqrt(self.reference_fit.shocks.inflation[1])
        return bool(-change.value > max(TUNING.discrimination_notable_drop, margin))


def _exact_change(curve: CalibrationCurve, tally: Tally, term: int) -> float:
    """Return the maximum-likelihood change of intercept (term 0) or slope (term 1) from `curve`.

    The slope is fitted together with a free intercept.
    """
    linear_predictor = curve.family.linear_predictor(tally)
    offset = curve.corrected(linear_predictor, curve.terms(linear_predictor), tally.day)
    design: Floats = np.array(
        [np.ones_like(linear_predictor), (linear_predictor - curve.centre) / curve.spread]
    )
    coefficients = curve.family.fit(design[: term + 1].T, tally, offset)
    return float(coefficients[term]) / (curve.spread if term else 1)


def _score_group_means(family: Family, cells: Tally, inflation: float) -> list[GroupMeans]:
    """Return the mean score and outcome in the lowest 20%, middle 60% and highest 20% of scores.

    The cells must be sorted by score. Rows with equal scores stay in the same group. The list is
    empty if any group has fewer than ten people.

    A group also gets the direction of its error, if that is significant at the 5% level.
    `inflation` is the factor by which the variance exceeds that of independent rows.
    """
    rank = (np.cumsum(cells.weight) - cells.weight / 2) / cells.weight.sum()
    group = np.searchsorted([0.2, 0.8], rank)
    group[-1], group[0] = 2, 0
    first_cells = np.flatnonzero(np.diff(group, prepend=-1))
    columns = [cells.rows, cells.weight, cells.expected, cells.total, family.variance(cells)]
    sums = np.add.reduceat(columns, first_cells, axis=1)
    if np.add.reduceat(cells.people, first_cells).min() < MIN_GROUP_SIZE:
        return []
    groups = []
    for rows, weight, expected, total, variance in sums.T.tolist():
        means = GroupMeans(rows=round(rows), predicted=expected / weight, observed=total / weight)
        if abs(total - expected) > Z_95 * sqrt(inflation * variance):
            means = means.updated(direction="understated" if total > expected else "overstated")
        groups.append(means)
    return groups


class WindowSpans:
    """Holds the calibration tests of consecutive windows, and builds evidence for spans of them.

    Methods refer to a window by its index in the `periods` given to the constructor. Their argument
    `now` is the index of the last window to include.

    Attributes:
        start: The first day that may be pooled. Earlier windows and unusable windows are treated as
            empty.
        budgets: The series' false-alarm budget at each window.
        starts: The first day of each window.
        sums: The result of `window_sums` for the windows.
        lost: The outcomes that each look-back has lost.
        tests: The tests of every look-back.
    """

    def __init__(
        self,
        rule: AlarmRule,
        reference_fit: ReferenceFit,
        periods: Sequence[Period],
        lost: LostOutcomes,
        start: date,
        budgets: Floats,
    ) -> None:
        self.reference_fit, self.start, self.budgets = reference_fit, start, budgets
        self.evidence_builder = EvidenceBuilder(reference_fit, rule.thresholds)
        self.starts = [period.window.start for period in periods]
        self.tallies = [
            period.tally if period.is_usable and period.window.start >= start else period.tally[:0]
            for period in periods
        ]
        self.sums = window_sums(reference_fit, self.tallies)
        self.lost, self.direction = lost, rule.direction
        self.tests = LookBackTests(
            reference_fit, self.sums, lost, budgets, WINDOWS_PER_YEAR[rule.cadence], rule.direction
        )
        self._totals = [
            tuple(float(column.sum()) for column in (t.rows, t.weight, t.expected, t.total))
            for t in self.tallies
        ]
        self._has_rows = [rows > 0 for rows, *_ in self._totals]
        self._coarse_tallies: dict[int, Tally] = {}

    def count_windows_from(self, day: date, now: int) -> int:
        """Count the windows that start on or after `day`, up to and including window `now`.

        The count is capped at `MAX_LOOK_BACK + 1`.
        """
        return min(now + 1 - bisect_left(self.starts, day), MAX_LOOK_BACK + 1)

    def non_empty_windows(self, now: int, length: int) -> list[int]:
        """Return the indexes of the non-empty windows in a look-back of `length` windows."""
        first = max(now + 1 - min(length, MAX_LOOK_BACK), 0)
        return [index for index in range(first, now + 1) if self._has_rows[index]]

    def first_non_empty_start(self, now: int, length: int) -> date:
        """Return the start of the first non-empty window in a look-back of `length` windows."""
        return self.starts[self.non_empty_windows(now, length)[0]]

    def means(self, now: int) -> CalibrationEvidence:
        """Return evidence with the longest look-back's row count, mean score and mean outcome."""
        totals = zip(
            *(self._totals[i] for i in self.non_empty_windows(now, MAX_LOOK_BACK)), strict=True
        )
        rows, weight, predicted, observed = map(sum, totals)
        return self.evidence_builder.base_evidence.updated(
            since=self.first_non_empty_start(now, MAX_LOOK_BACK),
            rows=round(rows),
            predicted=predicted / weight,
            observed=observed / weight,
        )

    def with_detection_limits(self, evidence: E, now: int) -> E:
        """Add each indicator's tolerance and smallest detectable change to the evidence."""
        detectable = self.evidence_builder.by_indicator(self.tests.detectable[now].tolist())
        return evidence.updated(tolerance=self.evidence_builder.tolerance, detectable=detectable)

    def evidence(
        self, now: int, since: date, term: int, *, is_change: bool, with_reference: bool = False
    ) -> CalibrationEvidence:
        """Build the evidence for one term's deviation, from the day `since` up to window `now`.

        If that span has more than `MAX_LOOK_BACK` windows, only the latest ones are measured.

        Args:
            is_change: Whether to compare with the reference. Otherwise the comparison is with
                perfect calibration.
            with_reference: Whether to measure the reference's rows together with the later windows.
                They are left out anyway if the span had to be shortened.
        """
        if self.reference_fit.is_undated and self.reference_fit.periods:
            since = max(since, self.reference_fit.periods[0].window.end)
        length = self.count_windows_from(since, now)
        windows = self.non_empty_windows(now, length)
        for index in windows:
            if index not in self._coarse_tallies:
                self._coarse_tallies[index] = self.evidence_builder.coarsen(self.tallies[index])
        tallies = [self._coarse_tallies[index] for index in windows]
        curve = FITTED if is_change else PERFECT
        sums = np.sum([self.sums[:, curve, index] for index in windows], axis=0)
        measured_from = self.starts[windows[0]]
        if with_reference and length <= MAX_LOOK_BACK:
            measured_from = since
            tallies = [self.evidence_builder.reference_tally, *tallies]
            sums = sums + self._reference_sums
        approximate = estimate_deviation(self.reference_fit, sums)
        evidence = self.evidence_builder.evidence(
            tallies, since, term, approximate, is_change=is_change
        )
        return evidence.updated(measured_from=measured_from)

    @cached_property
    def _reference_sums(self) -> Floats:
        """The score test's sums for the whole reference, compared with perfect calibration."""
        tallies = [period.tally for period in self.reference_fit.periods]
        sums: Floats = window_sums(self.reference_fit, tallies)[:, PERFECT].sum(axis=1)
        return sums

    def pooled_error(self, now: int) -> int | None:
        """Return a term whose 95% interval lies outside the tolerance, if the reference is pooled.

        The interval is that of the intercept's or slope's deviation from perfect calibration, in
        the reference and the longest look-back together. The look-back alone must also be beyond
        the tolerance, so that an error which has since gone is not reported.
        """
        fit, tests = self.reference_fit, self.tests
        recent, tolerance = tests.deseasonalised[now, -1], fit.tolerance
        is_whole = now < MAX_LOOK_BACK and self.start == date.min
        if fit.has_selection_bias or not (fit.periods and is_whole):
            return None
        if not (np.abs(recent[:2]) > tolerance[:2]).any():
            return None
        windows = self.non_empty_windows(now, MAX_LOOK_BACK)
        sums = self._reference_sums + np.sum([self.sums[:, PERFECT, i] for i in windows], axis=0)
        pooled = estimate_deviation(fit, sums)
        sign = np.sign(pooled.value)
        se = pooled.se / np.sqrt([fit.shocks.precautionary_factor, 1, 1, 1])
        lower_limit = sign * pooled.value - pooled.max_bias - TUNING.pooled_watch_z * se
        bias = tests.selection_bias(tests.from_perfect.value)[now, -1]
        is_outside = np.minimum(lower_limit, sign * recent - bias) > tolerance
        is_outside &= errs_in_direction(fit, pooled.value, self.direction)
        return int(is_outside.argmax()) if is_outside[:2].any() else None

    def precision_limit(self, now: int) -> Literal["windows", "reference", "window_size"]:
        """Return why only a large change of intercept could be detected at window `now`.

        The reference is too imprecise (`reference`), too few windows have been judged so far
        (`windows`), or each window has too few rows (`window_size`).
        """
        own_se, full_se = self.tests.change.se[now, -1, 0], self.tests.change_se[now, -1, 0]
        if full_se**2 > 2 * own_se**2:
            return "reference"
        is_full = self.count_windows_from(self.start, now) >= MAX_LOOK_BACK
        return "window_size" if is_full else "windows"

    def reference_miscalibration(self, now: int) -> tuple[int, float, float] | None:
        """Test whether the reference itself is significantly miscalibrated beyond the tolerance.

        Returns:
            The index of the most significant term, its deviation from perfect calibration, and the
            deviation's standard error. The result is None if no term qualifies.
        """
        if self.reference_fit.has_selection_bias or not self.reference_fit.periods:
            return None
        lacks_information = (
            self.evidence_builder.family.has_events
            and ScoreSums.of(self._reference_sums).information[0]
            < 1e-3 * self.reference_fit.weight_design_effect
        )
        if lacks_information and not self.reference_fit.is_exactly_perfect:
            # Scores of only 0 and 1, such as logged labels, give the score test no information.
            # Unless they are all correct, report them as too extreme.
            discrimination = self.reference_fit.curve.family.discrimination(
                self.evidence_builder.reference_tally.by_prediction()
            )
            return None if discrimination.value == 1 else (1, -1.0, 0.01)
        from_perfect = estimate_deviation(self.reference_fit, self._reference_sums)
        size = np.abs(from_perfect.value)
        significance = (
            size
            / from_perfect.se
            / critical_values(self.reference_fit, self.budgets[now] * TUNING.reference_test_share)
        )
        # Seasonal variation also moves the year's mean, so the deviation must exceed the tolerance
        # by two standard errors.
        margin = 2 * from_perfect.se if self.reference_fit.curve.seasons else 0
        significance[size - from_perfect.max_bias - margin <= self.reference_fit.tolerance] = 0
        significance *= errs_in_direction(self.reference_fit, from_perfect.value, self.direction)
        term = int(significance.argmax())
        return (
            (term, float(from_perfect.value[term]), float(from_perfect.se[term]))
            if significance[term] > 1
            else None
        )
