"""Fits the reference's calibration curve, its seasonal pattern and the variance of its day shocks.

The curve has four terms in the standardised linear predictor z: 1, z, z² and z³. The first two
measure the intercept and the slope, and the last two measure the shape. The seasonal pattern is a
periodic Gaussian process fitted to the weekly intercepts.

The functions that test later windows avoid NumPy's matrix products, whose rounding depends on how
many windows are computed together. Judging the windows over many runs must give exactly the same
numbers as judging them all in one run.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import combinations_with_replacement, product
from math import sqrt
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.special import chdtri

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.evidence import SeasonalSwing
from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.families.base import Family
from prefect_calibration.stats.logistic import FitError
from prefect_calibration.stats.sampling import (
    RepeatEffects,
    is_weighted,
    repeat_design_effect,
    weight_design_effect,
)
from prefect_calibration.stats.stack import divide_or_zero
from prefect_calibration.timeline.periods import (
    MIN_REFERENCE_WINDOWS,
    Period,
    Reference,
    Timeline,
    describe_data_shortage,
    spans_a_year,
)

DAYS_PER_YEAR = 365.2425
"""The mean length of a year, in days."""
SEASON_INTERVALS = 73
"""The number of five-day intervals into which the seasonal pattern divides the year."""
MIN_WEEKS_FOR_SEASONS = 10
"""The minimum number of weeks with rows for fitting a seasonal pattern.

A model that is scored monthly has twelve such weeks in a year, and so qualifies.
"""
_SEASON_ERROR_COMPONENTS = 16
"""The number of principal components that represent the seasonal pattern's uncertainty."""
_SEASON_VARIANCES = np.array([0.125, 0.25, 0.5, 1.0, 2.0, 4.0])
"""The candidate variances of the seasonal pattern.

Each is a multiple of the variance of the weekly intercepts in excess of sampling noise.
"""
_WEEK_SHOCK_VARIANCES = np.array([0.0, 0.03, 0.1, 0.3, 0.6, 1.0])
"""The candidate variances of a week's independent random effect.

Each is a multiple of the variance of the weekly intercepts in excess of sampling noise.
"""

INDICATORS = ("level", "slope", "shape", "shape")
"""The indicator that each term measures, in the order intercept, slope, quadratic, cubic."""
TERMS = len(INDICATORS)


@dataclass(frozen=True, eq=False)
class Seasons:
    """Holds the seasonal pattern of the calibration intercept, in five-day intervals of a year.

    Attributes:
        intercept: The intercept in each interval, minus the reference's mean intercept.
        error_components: The uncertainty of `intercept`, as a matrix E with the axes component and
            interval. The covariance matrix of `intercept` is approximately E.T @ E.
    """

    intercept: Floats
    error_components: Floats

    def on(self, day: Ints) -> Floats:
        """Return the seasonal effect on the intercept for each day, given as a date ordinal."""
        return self.intercept[season_interval(day)]

    def swing(self) -> SeasonalSwing:
        """Return the months with the highest and lowest intercept, and their difference."""
        year = date(2001, 1, 1).toordinal() + np.arange(365)
        month = np.array([date.fromordinal(day).month - 1 for day in year.tolist()])
        means = np.bincount(month, self.on(year)) / np.bincount(month)
        highest, lowest = int(means.argmax()) + 1, int(means.argmin()) + 1
        return SeasonalSwing(swing=float(np.ptp(means)), highest=highest, lowest=lowest)


class SeasonalFit(NamedTuple):
    """Holds a fitted seasonal pattern and its cross-validated predictions.

    Attributes:
        held_out_intercepts: Each day's intercept as predicted from the other weeks only
            (leave-one-week-out).
    """

    seasons: Seasons
    held_out_intercepts: Floats


def season_interval(day: Ints) -> Ints:
    """Return the index of the five-day interval of the year in which each date ordinal falls."""
    indexes: Ints = ((day - 1) % DAYS_PER_YEAR * (SEASON_INTERVALS / DAYS_PER_YEAR)).astype(
        np.int64
    )
    return indexes


def fit_seasons(
    day: Ints, residual_sum: Floats, information: Floats, dispersion: float
) -> SeasonalFit | None:
    """Fit a seasonal pattern to the weekly intercepts, by periodic Gaussian process regression.

    A grid search on the restricted marginal likelihood chooses the variance of the pattern and the
    variance of an independent random effect for each week. Return None if there are too few weeks,
    or if a pattern does not improve the likelihood enough.

    Args:
        day: The date ordinal of each day with rows.
        residual_sum: Each day's sum of observed minus expected outcomes.
        information: Each day's Fisher information for the intercept.
        dispersion: The variance of a residual sum per unit of information.
    """
    _, week = np.unique((day - 1) // 7, return_inverse=True)
    weight = np.bincount(week, information)
    if len(weight) < MIN_WEEKS_FOR_SEASONS or weight.min() <= 0:
        return None
    intercept, sampling_variance = np.bincount(week, residual_sum) / weight, dispersion / weight
    time_in_years = (np.bincount(week, information * day) / weight - 0.5) / DAYS_PER_YEAR
    share = weight / weight.sum()
    extra_variance = max(
        share @ (intercept - share @ intercept) ** 2 - share @ sampling_variance,
        share @ sampling_variance / 8,
    )
    correlation = _seasonal_correlation(time_in_years, time_in_years)

    def log_likelihood(season_variance: float, shock_variance: float) -> float:
        covariance = extra_variance * season_variance * correlation + np.diag(
            sampling_variance + extra_variance * shock_variance
        )
        solved_ones, solved_intercepts = np.linalg.solve(
            covariance, np.array([np.ones_like(intercept), intercept]).T
        ).T
        quadratic_form = (
            intercept @ solved_intercepts - solved_intercepts.sum() ** 2 / solved_ones.sum()
        )
        return (
            float(np.linalg.slogdet(covariance)[1] + np.log(solved_ones.sum()) + quadratic_form)
            / -2
        )

    log_likelihoods = {
        pair: log_likelihood(*pair) for pair in product(_SEASON_VARIANCES, _WEEK_SHOCK_VARIANCES)
    }
    season_variance, shock_variance = max(log_likelihoods, key=lambda pair: log_likelihoods[pair])
    if (
        log_likelihoods[season_variance, shock_variance]
        < max(log_likelihood(0, each) for each in _WEEK_SHOCK_VARIANCES)
        + TUNING.season_log_likelihood_gain
    ):
        return None

    inverse = np.linalg.inv(
        extra_variance * season_variance * correlation
        + np.diag(sampling_variance + extra_variance * shock_variance)
    )
    # Project out the mean intercept, because the calibration curve already fits it.
    inverse -= np.outer(inverse.sum(axis=1), inverse.sum(axis=0)) / inverse.sum()
    knots = (np.arange(SEASON_INTERVALS) + 0.5) / SEASON_INTERVALS
    cross_covariance = _seasonal_correlation(knots, time_in_years)
    prior = (
        _seasonal_correlation(knots, knots)
        - cross_covariance @ share
        - (cross_covariance @ share)[:, None]
    )
    prior = extra_variance * season_variance * (prior + share @ correlation @ share)
    cross_covariance = extra_variance * season_variance * (cross_covariance - share @ correlation)
    eigenvalues, eigenvectors = np.linalg.eigh(
        prior - cross_covariance @ inverse @ cross_covariance.T
    )
    errors = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T[-_SEASON_ERROR_COMPONENTS:]
    # `errors` already accounts for the pattern's uncertainty, so shrink the leave-one-out residuals
    # to avoid counting it twice.
    discount = np.sqrt(
        np.maximum((sampling_variance + extra_variance * shock_variance) * np.diag(inverse), 0.5)
    )
    held_out = intercept - discount * (inverse @ intercept) / np.diag(inverse)
    return SeasonalFit(Seasons(cross_covariance @ inverse @ intercept, errors), held_out[week])


def _seasonal_correlation(times: Floats, other_times: Floats) -> Floats:
    """Return the correlation matrix of the seasonal effect between two sets of times, in years.

    The correlation is exp(-distance / length scale). The distance is between the two times of year,
    measured the shorter way round, so that December is close to January.
    """
    distance = np.abs((times[:, None] - other_times + 0.5) % 1 - 0.5)
    correlation: Floats = np.exp(-distance / TUNING.season_length_scale)
    return correlation


@dataclass(frozen=True, eq=False)
class CalibrationCurve:
    """Gives the expected outcome for each score, by a cubic polynomial on the link scale.

    With x as the score's linear predictor and z = (x - centre) / spread, the curve is
    link(expected) = x + c0 + c1 z + c2 z² + c3 z³ + seasonal effect.

    Attributes:
        centre: The mean of x in the rows for which the curve was built.
        spread: The standard deviation of x in those rows.
        coefficients: The values c0 to c3. All zeros mean perfect calibration.
        seasons: The seasonal pattern that is added to the intercept, if there is one.
    """

    family: Family
    centre: float
    spread: float
    coefficients: Floats
    seasons: Seasons | None = None

    @classmethod
    def perfect_for(cls, family: Family, tally: Tally) -> Self:
        """Return the curve of perfect calibration, whose coefficients are all zero.

        The curve's `centre` and `spread` are the weighted mean and standard deviation of the linear
        predictor in `tally`.
        """
        linear_predictor = family.linear_predictor(tally)
        weights = tally.weight * family.information(family.link.inverse(linear_predictor))
        centre = float(np.average(linear_predictor, weights=weights))
        spread = sqrt(np.average((linear_predictor - centre) ** 2, weights=weights))
        is_constant = spread <= 1e-9 * abs(centre)
        return cls(family, centre, 1.0 if is_constant else spread, np.zeros(TERMS))

    def fitted(self, tally: Tally, seasons: Seasons | None = None) -> Self:
        """Return a copy of the curve whose coefficients are fitted to the outcomes in `tally`.

        The fit is by maximum likelihood on orthonormalised terms, with a ridge penalty on all but
        the intercept. The seasonal pattern, if given, is a fixed offset.
        """
        family = self.family
        linear_predictor = family.linear_predictor(tally)
        weights = tally.weight * family.information(family.link.inverse(linear_predictor))
        terms = self.terms(linear_predictor)
        if np.ptp(linear_predictor) <= 1e-9 * abs(self.centre):
            terms[1:] = 0
        mixing, norms = orthogonalise((terms * weights) @ terms.T / weights.sum())
        orthonormal = mixing[norms > 0] / np.sqrt(norms[norms > 0, None])
        offset = linear_predictor + seasons.on(tally.day) if seasons else linear_predictor
        coefficients = family.fit((orthonormal @ terms).T, tally, offset, ridge=1.0)
        return replace(self, coefficients=coefficients @ orthonormal, seasons=seasons)

    @property
    def perfect(self) -> Self:
        """A copy of the curve for perfect calibration, with zero coefficients and no seasons."""
        return replace(self, coefficients=np.zeros(TERMS), seasons=None)

    def terms(self, linear_predictor: Floats) -> Floats:
        """Return the four terms 1, z, z² and z³, with the axes term and score.

        Here z is the linear predictor, standardised by the curve's `centre` and `spread`.
        """
        # Clipping keeps a few extreme scores from deciding the slope or the shape.
        z = np.clip((linear_predictor - self.centre) / self.spread, -4, 4)
        inner = np.clip(z, -2, 2)
        square = inner * inner
        return np.array([np.ones_like(z), z, square, square * inner])

    def corrected(self, linear_predictor: Floats, terms: Floats, day: Ints) -> Floats:
        """Return the linear predictor + sum(coefficient x term) + the seasonal effect.

        The result is the outcome that the curve expects, on the link scale.

        Args:
            terms: The result of the method `terms` for the same linear predictor.
            day: The date ordinal of each value.
        """
        for coefficient, term in zip(self.coefficients, terms, strict=True):
            if coefficient:
                linear_predictor = linear_predictor + coefficient * term
        return linear_predictor + self.seasons.on(day) if self.seasons else linear_predictor


class DailySums(NamedTuple):
    """Holds each day's sums for a score test of the outcomes against a calibration curve.

    The curve's terms are 1, z, z² and z³, where z is the standardised linear predictor. They are
    made orthogonal within each block of days, usually a window, so that a change of intercept or in
    the distribution of the scores is not mistaken for a change of slope. Arrays have the axes term
    and day, unless stated otherwise.

    Attributes:
        block: The index of each day's block.
        day: The date ordinal of each day. Only days with rows are included.
        residual_sum: The residual sum, sum(term * (outcome - expected)).
        information: The Fisher information for the term's coefficient.
        squared_residuals: The sum of (term * residual)². It is 0 for unweighted binary outcomes,
            whose variance follows from their mean.
        cross_information: The rate at which the residual sum changes with each of the curve's
            coefficients. The axes are term, coefficient and day.
        mixing: The weights that build the orthogonal terms from the curve's original terms. The
            axes are orthogonal term, original term and non-empty block.
    """

    block: Ints
    day: Ints
    residual_sum: Floats
    information: Floats
    squared_residuals: Floats
    cross_information: Floats
    mixing: Floats


def sum_days(curves: Sequence[CalibrationCurve], blocks: Sequence[Tally]) -> list[DailySums]:
    """Compute the daily sums for a score test of some tallies against each of several curves.

    Args:
        curves: The calibration curves to compare the outcomes with. They must all standardise the
            scores with the same mean and standard deviation.
        blocks: The tallies to test, usually one for each window. The curve's terms are made
            orthogonal separately within each tally. At least one tally must have rows.

    Returns:
        The sums for each curve.
    """
    block = np.repeat(np.arange(len(blocks)), [len(tally) for tally in blocks])
    tally = Tally.sum(blocks)
    key = (block << 32) + tally.day
    if (key[1:] < key[:-1]).any():
        order = np.argsort(key, kind="stable")
        tally, key = tally[order], key[order]
    day_starts = np.flatnonzero(np.append(True, key[1:] != key[:-1]))
    block = block[day_starts]
    is_first_day = np.append(True, block[1:] != block[:-1])
    block_of_day = np.cumsum(is_first_day) - 1

    family = curves[0].family
    linear_predictor = family.linear_predictor(tally)
    terms = curves[0].terms(linear_predictor)
    sums = []
    for curve in curves:
        expected = family.link.inverse(curve.corrected(linear_predictor, terms, tally.day))
        residual_sums = np.add.reduceat(
            terms * (tally.total - tally.weight * expected), day_starts, axis=1
        )
        products = _daily_cross_products(
            terms, tally.weight * family.information(expected), day_starts
        )
        mixing, norms = orthogonalise(np.add.reduceat(products, np.flatnonzero(is_first_day), -1))
        mixing = mixing * (norms > 0)[:, None]
        daily_mixing = mixing[..., block_of_day]
        overlap = _multiply_matrices(daily_mixing, products)
        squared_residuals = _squared_residuals(family, tally, expected, day_starts[is_first_day])
        information = np.maximum((overlap * daily_mixing).sum(axis=1), 0)
        scatter = np.zeros_like(information)
        if squared_residuals is not None:
            scatter = (
                _multiply_matrices(
                    daily_mixing, _daily_cross_products(terms, squared_residuals, day_starts)
                )
                * daily_mixing
            ).sum(axis=1)
        orthogonal_sums = (daily_mixing * residual_sums).sum(axis=1)
        sums.append(
            DailySums(
                block, tally.day[day_starts], orthogonal_sums, information, scatter, overlap, mixing
            )
        )
    return sums


def _squared_residuals(
    family: Family, tally: Tally, expected: Floats, starts: Ints
) -> Floats | None:
    """Return each cell's sum of (outcome - expected)².

    Return None if the sums are not needed because the variance follows from the mean, as it does
    for unweighted binary outcomes.

    Args:
        tally: Several tallies, usually one for each window, joined end to end.
        starts: The index at which each of those tallies starts. Weighted tallies are processed one
            by one, because their windows may have been sampled differently.
    """
    if not is_weighted(tally):
        return family.squared_errors(tally, expected)
    blocks = map(slice, starts, [*starts[1:], None])
    return np.hstack(
        [np.asarray(family.squared_errors(tally[block], expected[block])) for block in blocks]
    )


def orthogonalise(products: Floats) -> tuple[Floats, Floats]:
    """Orthogonalise the curve's terms by the Gram-Schmidt process.

    A term that depends linearly on the earlier terms gets a norm of zero. For example, the cubic
    does when the score has only three distinct values.

    Args:
        products: The inner products of the terms, on the first two axes.

    Returns:
        The weights that build each orthogonal term (first axis) from the original terms (second
        axis), and the squared norms of the orthogonal terms.
    """
    mixing, norms = np.zeros_like(products), np.zeros_like(products[0])
    for term in range(TERMS):
        mixing[term, term] = 1
        norm = products[term, term]
        for earlier in range(term):
            inner_product = (mixing[earlier] * products[term]).sum(axis=0)
            projection = divide_or_zero(inner_product, norms[earlier])
            mixing[term] -= projection * mixing[earlier]
            norm = norm - projection * inner_product
        norms[term] = np.where(norm > 1e-7 * (products[term, term] + products[0, 0]), norm, 0)
    return mixing, norms


def _daily_cross_products(terms: Floats, weights: Floats, day_starts: Ints) -> Floats:
    """Return each day's weighted sum of the product of every pair of terms.

    The result has the axes term, term and day. `day_starts` is the index of each day's first cell.
    """
    sums = np.empty((TERMS, TERMS, len(day_starts)))
    weighted = terms * weights
    for a, b in combinations_with_replacement(range(TERMS), 2):
        sums[a, b] = sums[b, a] = np.add.reduceat(weighted[a] * terms[b], day_starts)
    return sums


def _multiply_matrices(left: Floats, right: Floats) -> Floats:
    """Multiply the matrices on the first two axes, separately for each day on the last axis.

    Unlike with `@`, the rounding does not depend on the number of days.
    """
    product: Floats = (left[:, :, None] * right).sum(axis=1)
    return product


class DayShocks(NamedTuple):
    """Describes the day shocks in the reference. Each array has one value for each term.

    Attributes:
        variance: The variance of a day's random effect on the term's coefficient.
        inflation: The factor by which autocorrelation between days multiplies every variance.
        degrees_of_freedom: The degrees of freedom of these estimates.
        precautionary_factor: A factor of 1 or more that is already included in the intercept's
            `inflation`. It allows for autocorrelation that is suspected but not significant.
    """

    variance: Floats
    inflation: Floats
    degrees_of_freedom: Floats
    precautionary_factor: float = 1.0


@dataclass(frozen=True, eq=False)
class ReferenceFit:
    """Holds the calibration curve and the variances that were fitted to a reference.

    Later windows are tested against this fit. Arrays have one value for each term of the curve.

    Attributes:
        periods: The usable windows of the reference.
        dispersion: The variance of the residual sum, sum(term * (outcome - expected)), divided by
            its Fisher information.
        skew: The third moment of the residual sum, divided by its Fisher information. It matters
            when events are few.
        covariance_root: A square root of the covariance matrix of the curve's coefficients,
            ignoring autocorrelation between days.
        unit: The factor that converts a term's coefficient to the quantity that is reported. That
            quantity is a difference in intercept, a difference in slope or, for the quadratic and
            cubic, the root mean square of the term's effect on the link scale. The factor is 0 if
            the reference has too few distinct scores to measure the term.
        tolerance: The tolerance, in that reported quantity.
        from_perfect: The curve's deviation from perfect calibration, in that reported quantity.
        against: Whether the curve represents the reference or perfect calibration.
        is_exactly_perfect: Whether the curve is exactly perfect calibration, with no uncertainty.
        has_selection_bias: Whether each person's score was picked with hindsight from several, as
            by `repeats: highest`. Even a perfect model then looks miscalibrated.
        weight_design_effect: The design effect of the sampling weights, which `dispersion`
            includes.
        is_undated: Whether the reference is a validation set.
    """

    periods: Sequence[Period]
    curve: CalibrationCurve
    dispersion: Floats
    skew: Floats
    shocks: DayShocks
    covariance_root: Floats
    unit: Floats
    tolerance: Floats
    from_perfect: Floats
    against: Literal["reference", "perfect"] = "reference"
    is_exactly_perfect: bool = False
    has_selection_bias: bool = False
    weight_design_effect: float = 1.0
    is_undated: bool = False

    @property
    def may_have_seasons(self) -> bool:
        """Whether the reference was searched for a seasonal pattern."""
        return spans_a_year(self.periods) and _can_show_seasons(
            Tally.sum(period.tally for period in self.periods)
        )

    @property
    def as_perfect(self) -> Self:
        """A copy of the fit with the curve's coefficients set to zero, for perfect calibration.

        The copy keeps the covariance of the original coefficients, and the seasonal pattern.
        """
        curve = replace(self.curve, coefficients=np.zeros(TERMS))
        return replace(self, curve=curve, from_perfect=0 * self.from_perfect, against="perfect")

    @property
    def as_exactly_perfect(self) -> Self:
        """A copy of the fit that represents perfect calibration, known without any uncertainty.

        The curve's coefficients and their covariance are set to zero, and the reference's windows
        are dropped. The copy keeps the mean and spread of the scores, the day shocks and the
        seasonal pattern.
        """
        return replace(
            self.as_perfect,
            periods=(),
            covariance_root=0 * self.covariance_root,
            is_exactly_perfect=True,
        )


def fit_reference(
    rule: AlarmRule, periods: Sequence[Period], earlier: ReferenceFit | None = None
) -> ReferenceFit:
    """Fit the calibration curve, day shocks and seasonal pattern of a reference.

    A seasonal pattern is fitted only if the periods span a year.

    Args:
        periods: The reference's periods. They must all be usable, and must together have enough
            data for a reference.
        earlier: An existing fit whose day shocks and seasonal pattern are to be reused.
    """
    tally = Tally.sum(period.tally for period in periods)
    curve = CalibrationCurve.perfect_for(rule.family, tally).fitted(
        tally, earlier.curve.seasons if earlier else None
    )
    (days,) = sum_days([curve], [tally])
    if earlier:
        return _build_reference_fit(rule, periods, tally, curve, days, earlier.shocks)
    residuals = days
    if spans_a_year(periods):
        curve, days, residuals = _with_seasons(curve, tally, days)
    starts = [period.window.start.toordinal() for period in periods]
    is_by_week = rule.cadence in ("day", "year")
    blocks = days.day // 7 if is_by_week else np.searchsorted(starts, days.day, "right")
    shocks = _estimate_shocks(residuals, blocks - blocks[0], _dispersion(curve, tally, days))
    return _build_reference_fit(rule, periods, tally, curve, days, shocks)


def perfect_reference_fit(rule: AlarmRule, periods: Sequence[Period]) -> ReferenceFit:
    """Return a reference fit that represents perfect calibration, with no day shocks.

    The rows in `periods` do not affect the curve's coefficients. They supply only the mean and
    spread of the scores, and the variance of the residuals.
    """
    tally = Tally.sum(period.tally for period in periods)
    curve = CalibrationCurve.perfect_for(rule.family, tally)
    if not rule.family.has_events:
        # The tolerances depend on the spread of the residuals, so fit a curve to remove any bias.
        # A rate whose outcomes are all 0 cannot be fitted, so its residuals are used as they are.
        with suppress(FitError):
            curve = curve.fitted(tally)
    (days,) = sum_days([curve], [tally])
    no_shocks = DayShocks(
        np.zeros(TERMS), np.ones(TERMS), np.full(TERMS, TUNING.no_reference_degrees_of_freedom)
    )
    return _build_reference_fit(rule, periods, tally, curve, days, no_shocks).as_exactly_perfect


def _build_reference_fit(
    rule: AlarmRule,
    periods: Sequence[Period],
    tally: Tally,
    curve: CalibrationCurve,
    days: DailySums,
    shocks: DayShocks,
) -> ReferenceFit:
    """Assemble a `ReferenceFit` from a curve, computing its covariance and each term's tolerance.

    Args:
        tally: The pooled rows of `periods`.
        days: The result of `sum_days` for `curve` and the one tally `tally`.
    """
    family, dispersion = rule.family, _dispersion(curve, tally, days)
    mixing, information = days.mixing[..., 0], days.information.sum(axis=1)
    linear_predictor = family.linear_predictor(tally)
    terms = curve.terms(linear_predictor)
    expected = family.link.inverse(curve.corrected(linear_predictor, terms, tally.day))
    orthogonal = mixing @ terms
    third_moment = (orthogonal * orthogonal * orthogonal) @ (
        tally.weight * family.third_moment(expected)
    )

    variance = dispersion * information + shocks.variance * (days.information**2).sum(axis=1)
    repeated = repeat_design_effect(tally) * dispersion * information
    variance = np.maximum(variance, repeated / shocks.inflation)
    unit = np.sqrt(information / information[0])
    unit[1] = 1 / curve.spread if information[1] else 0
    mean_prediction = curve.centre if linear_predictor.min() >= 0 and curve.centre > 0 else np.inf
    tolerances = rule.tolerances(
        sqrt(dispersion[0] / weight_design_effect(tally)), curve.spread, mean_prediction
    )
    return ReferenceFit(
        periods=periods,
        curve=curve,
        dispersion=dispersion,
        skew=divide_or_zero(third_moment, information),
        shocks=shocks,
        covariance_root=mixing * divide_or_zero(np.sqrt(variance), information)[:, None],
        unit=unit,
        tolerance=np.array([tolerances[name] for name in INDICATORS]),
        from_perfect=unit
        * divide_or_zero(days.cross_information.sum(axis=2) @ curve.coefficients, information),
        has_selection_bias=RepeatEffects.of(tally).has_selection_bias,
        weight_design_effect=weight_design_effect(tally),
    )


def _dispersion(curve: CalibrationCurve, tally: Tally, days: DailySums) -> Floats:
    """Estimate each term's dispersion, as its sum of squared residuals / Fisher information.

    The dispersion of unweighted binary outcomes is 1.
    """
    measured = divide_or_zero(days.squared_residuals.sum(axis=1), days.information.sum(axis=1))
    if curve.family.has_events:
        # Binary outcomes have a measured dispersion only if they are weighted.
        return np.where(measured > 0, measured, 1.0)
    # The floor prevents rounding errors from counting as drift after a reference that fits exactly.
    return np.maximum(measured, (1e-6 * curve.spread) ** 2 * float(weight_design_effect(tally)))


def _can_show_seasons(tally: Tally) -> bool:
    """Return whether scores share their outcomes for a short enough time to show a season."""
    return RepeatEffects.of(tally).shared_outcome_days <= TUNING.season_max_overlap_days


def _with_seasons(
    curve: CalibrationCurve, tally: Tally, days: DailySums
) -> tuple[CalibrationCurve, DailySums, DailySums]:
    """Refit a curve with a seasonal pattern, if the reference shows one.

    Returns:
        The refitted curve, its daily sums, and cross-validated daily sums. For the latter, each
        week is compared with a pattern fitted to the other weeks. They are for estimating day
        shocks, which a pattern fitted to all weeks would partly absorb. If there is no pattern, the
        result is `(curve, days, days)`.
    """
    repeats = RepeatEffects.of(tally)
    if not _can_show_seasons(tally):
        return curve, days, days
    without_seasons, seasonal_effect = (curve, days, days), np.zeros(len(days.day))
    # The second pass corrects the first for the non-linearity of the link function.
    for _ in range(2):
        dispersion = _dispersion(curve, tally, days)[0] * (1 + repeats.level_repeats)
        residual_sum = days.residual_sum[0] + seasonal_effect * days.information[0]
        if not (fit := fit_seasons(days.day, residual_sum, days.information[0], dispersion)):
            return without_seasons
        held_out_residuals = residual_sum - fit.held_out_intercepts * days.information[0]
        curve, seasonal_effect = curve.fitted(tally, fit.seasons), fit.seasons.on(days.day)
        (days,) = sum_days([curve], [tally])
    return (
        curve,
        days,
        days._replace(residual_sum=np.array([held_out_residuals, *days.residual_sum[1:]])),
    )


def _estimate_shocks(days: DailySums, blocks: Ints, dispersion: Floats) -> DayShocks:
    """Estimate the variance and autocorrelation of the day shocks in each term.

    Args:
        blocks: The index of the week, or of the longer window, that contains each day.
    """
    terms = [
        _term_shocks(
            days.residual_sum[term], days.information[term], blocks, dispersion[term], not term
        )
        for term in range(TERMS)
    ]
    variance, inflation, degrees_of_freedom, suspected_factor = np.array(terms).T
    # If a few large residuals dominate the dispersion, it has few degrees of freedom.
    residual_shares = divide_or_zero(
        days.squared_residuals, days.squared_residuals.sum(axis=1, keepdims=True)
    )
    information_shares = divide_or_zero(
        days.information, days.information.sum(axis=1, keepdims=True)
    )
    concentration = ((residual_shares - information_shares) ** 2).sum(axis=1) * residual_shares.any(
        axis=1
    )
    degrees_of_freedom = np.maximum(
        1 / (1 / degrees_of_freedom + 2 * concentration), np.minimum(degrees_of_freedom, 4)
    )
    return DayShocks(variance, inflation, degrees_of_freedom, float(suspected_factor[0]))


def with_shocks_from(fit: ReferenceFit, periods: Sequence[Period]) -> ReferenceFit:
    """Return a copy of a validation set's fit, with day shocks estimated from later windows.

    Those windows may contain a real change in calibration. The estimate therefore uses only the
    differences between consecutive days, as von Neumann's mean square successive difference does.
    With d as such a difference in a coefficient and s² as its sampling variance,

        variance of the shocks = mean of (d² - s²) / 2, weighted by 1 / s²

    A model that scores on one day of each window has no such differences at first. So the
    intercept's estimate also includes an assumed variance, with the weight of one difference.
    """
    tally = Tally.sum(period.tally for period in periods if period.is_usable)
    variance, df = np.zeros(TERMS), np.full(TERMS, TUNING.no_reference_degrees_of_freedom)
    variance[0] = (TUNING.assumed_shock_tolerances * fit.tolerance[0] / fit.unit[0]) ** 2
    if len(tally):
        (days,) = sum_days([fit.curve], [tally])
        for term, (residual_sum, information) in enumerate(
            zip(days.residual_sum, days.information, strict=True)
        ):
            has_data = information > 0
            if np.count_nonzero(has_data) < 2:
                continue
            sampling = fit.dispersion[term] / information[has_data]
            pair_sampling = sampling[1:] + sampling[:-1]
            differences = np.diff(residual_sum[has_data] / information[has_data])
            excess = np.average(differences**2 - pair_sampling, weights=1 / pair_sampling)
            assumed_share = (term == 0) / (1 + len(differences))
            variance[term] += (1 - assumed_share) * (max(excess / 2, 0) - variance[term])
            # Neighbouring differences share a day, so three of them are worth about two.
            sampling_share = 1 / (1 + variance[term] * np.mean(1 / sampling))
            df[term] = max(
                2 / 3 * len(differences) + TUNING.no_shock_degrees_of_freedom * sampling_share,
                TUNING.min_degrees_of_freedom,
            )
    return replace(
        fit,
        shocks=DayShocks(variance, np.ones(TERMS), df),
        has_selection_bias=fit.has_selection_bias or RepeatEffects.of(tally).has_selection_bias,
    )


class _TermShocks(NamedTuple):
    """Holds the variance of one term's day shocks, and the allowance for their autocorrelation."""

    variance: float
    inflation: float
    degrees_of_freedom: float
    precautionary_factor: float


def _term_shocks(
    residual_sum: Floats, information: Floats, blocks: Ints, dispersion: float, is_intercept: bool
) -> _TermShocks:
    """Estimate the day shocks in one term, from each day's residual sum and Fisher information.

    The variance of the shocks is the DerSimonian-Laird estimate, with days in place of studies. The
    result also has a factor by which to inflate variances if the shocks seem to be autocorrelated.

    Args:
        blocks: The index of the week, or of the longer window, that contains each day.
    """
    has_data = information > 0
    residual_sum = residual_sum[has_data]
    information = information[has_data]
    blocks = blocks[has_data]
    days, total = len(residual_sum), information.sum()
    if days < 2:
        return _TermShocks(0.0, 1.0, TUNING.no_shock_degrees_of_freedom, 1.0)
    # This is Cochran's Q.
    heterogeneity = (residual_sum**2 / information).sum() / dispersion
    weight = max(total - information @ information / total, 1e-9 * total)
    variance = max(0.0, dispersion * (heterogeneity - days + 1) / weight)
    daily_variance = dispersion * information + variance * information**2

    standardised = residual_sum / np.sqrt(daily_variance)
    autocorrelation = float(
        np.clip(standardised[1:] @ standardised[:-1] / (standardised @ standardised or 1), 0, 0.8)
    )
    sampling_share = dispersion * total / daily_variance.sum()
    block_variance = np.bincount(blocks, daily_variance)
    block_df = max(int(np.count_nonzero(block_variance)) - 1, 1)
    between_blocks = (
        float(divide_or_zero(np.bincount(blocks, residual_sum) ** 2, block_variance).sum())
        / block_df
    )
    inflation, degrees_of_freedom, suspected_factor = 1.0, days - 1.0, 1.0
    if (
        heterogeneity > chdtri(days - 1, 0.05)
        or between_blocks > chdtri(block_df, 0.05) / block_df
        or autocorrelation > 2.5 / sqrt(days)
    ):
        # Only the shocks are autocorrelated. Sampling noise dilutes the observed autocorrelation,
        # so correct for it to get the rate at which shocks decay.
        decay = min(autocorrelation / (max(1 - sampling_share, 1e-9) if variance else 1), 0.8)
        inflation = max(1 + 2 * autocorrelation / (1 - decay), between_blocks)
        # Slow fluctuations show only between whole blocks, and a reference has few blocks.
        degrees_of_freedom = min(
            degrees_of_freedom,
            max(min(degrees_of_freedom / inflation, block_df), TUNING.min_degrees_of_freedom),
        )
    elif is_intercept:
        # A small sample cannot prove autocorrelation, so weak evidence gets a partial inflation.
        suspected_factor += TUNING.autocorrelation_inflation * float(
            np.clip(_autocorrelation_score(standardised) - TUNING.autocorrelation_onset, 0, 1)
        )
    return _TermShocks(
        variance=variance,
        inflation=inflation * suspected_factor,
        degrees_of_freedom=degrees_of_freedom + TUNING.no_shock_degrees_of_freedom * sampling_share,
        precautionary_factor=suspected_factor,
    )


def _autocorrelation_score(residuals: Floats) -> float:
    """Return the z-score of a score test for autocorrelation in standardised daily residuals.

    The alternative hypothesis is an AR(1) day shock with a coefficient of 0.8.
    """
    count = len(residuals)
    residuals = residuals / max(residuals.std(), 1)
    lags = np.arange(1, min(count, 30))
    products = np.array([residuals[lag:] @ residuals[:-lag] for lag in lags])
    # Residuals that sum to zero have a slight negative correlation, which `pairs / count` offsets.
    weights, pairs = 0.8**lags, count - lags
    return float(weights @ (products + pairs / count) / sqrt(weights**2 @ pairs))


class ReferenceFits:
    """Fits each reference of one series when it is first needed, and caches the fit.

    A series gets a new reference whenever a recalibration goes live or is rolled back.

    Args:
        overall_fits: The fits of the segment `all`. If this series has too little data for its own
            reference, it takes from them the mean and spread of the scores, the day shocks and the
            seasonal pattern.
    """

    def __init__(self, timeline: Timeline, overall_fits: "ReferenceFits | None" = None) -> None:
        self.timeline, self.rule, self.overall_fits = timeline, timeline.rule, overall_fits
        self._fitted: dict[tuple[date, int], ReferenceFit | None] = {}

    def on(self, day: date) -> ReferenceFit | None:
        """Return the fit of the reference in force on a day, or None if data is too scarce."""
        reference = self.timeline.reference_on(day)
        if reference.kind == "stated" and not (
            reference.scaling_periods and reference.scaling_periods[-1].start <= day
        ):
            return None
        key = reference.start, len(earlier := self._shock_periods(day))
        if key not in self._fitted:
            fit = self._fit(reference)
            if fit and reference.is_undated:
                fit = replace(with_shocks_from(fit, earlier), is_undated=reference.kind == "period")
            self._fitted[key] = fit
        return self._fitted[key]

    def _shock_periods(self, day: date) -> Sequence[Period]:
        """Return the windows up to a day that show the day shocks which a validation set cannot.

        Their number is a power of two until they are complete, so that few fits are needed.
        """
        reference = self.timeline.reference
        periods = reference.stand_in_periods if reference.is_undated else ()
        count = sum(each.start <= day for each in periods)
        is_complete = count == MIN_REFERENCE_WINDOWS[self.rule.cadence]
        return periods[: count if is_complete or not count else 1 << (count.bit_length() - 1)]

    @cached_property
    def _usable_periods(self) -> list[Period]:
        return [period for period in self.timeline.reference.periods if period.is_usable]

    @cached_property
    def _initial_fit(self) -> ReferenceFit | None:
        """The fit of the series' first reference, or None if that reference has too little data."""
        return (
            None
            if describe_data_shortage(self.rule, self._usable_periods)
            else fit_reference(self.rule, self._usable_periods)
        )

    @cached_property
    def _fit_to_borrow(self) -> ReferenceFit | None:
        """The fit from which segments with too little data take their variances and score scaling.

        It is normally the fit of this series' first reference. If this series is a class that is
        too rare for that fit, it is a fit of perfect calibration.
        """
        is_rare = self.timeline.series.target and self._usable_periods and not self._initial_fit
        return (
            perfect_reference_fit(self.rule, self._usable_periods) if is_rare else self._initial_fit
        )

    def _fit(self, reference: Reference) -> ReferenceFit | None:
        """Fit a reference, falling back to perfect calibration if it has too little data.

        That fallback needs the mean and spread of the scores. Return None if neither this series
        nor the segment `all` has enough data to supply them.
        """
        if reference.kind == "stated":
            return perfect_reference_fit(
                self.rule, [each for each in reference.scaling_periods if each.is_usable]
            )
        if reference.kind == "period":
            return self._initial_fit or self._perfect_fit(self._usable_periods)
        usable = [period for period in reference.periods if period.is_usable]
        if not describe_data_shortage(self.rule, usable):
            # A recalibration's windows are too few to estimate day shocks and seasons, so reuse the
            # earlier estimates.
            return fit_reference(self.rule, usable, self._initial_fit or self._perfect_fit())
        # Keep judging the segment, against the perfect calibration that the recalibration aims at.
        return self._initial_fit.as_perfect if self._initial_fit else self._perfect_fit()

    def _perfect_fit(self, periods: Sequence[Period] = ()) -> ReferenceFit | None:
        """Return a fit of perfect calibration that borrows its variances from the segment `all`.

        Return None if the segment `all` has no fit to borrow.

        Args:
            periods: The windows of the series' own reference, which had too little data to fit.
                They are kept in the result, so that they can still be tested for miscalibration.
        """
        borrowed = (self.overall_fits or self)._fit_to_borrow
        return replace(borrowed.as_exactly_perfect, periods=periods) if borrowed else None
