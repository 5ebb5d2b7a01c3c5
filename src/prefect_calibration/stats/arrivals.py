"""Models how soon events and rows arrive, and tests the event counts of recent days.

Early warnings use this module to compare the events seen so far with the number expected by now. An
event's age is the number of days from its prediction to the event. A date held as a number is an
ordinal, as from `date.toordinal()`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from math import inf, log, sqrt
from statistics import median_low
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtr, xlogy

from prefect_calibration.core.series import MIN_GROUP_SIZE
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.window_data import DayData

LOOK_BACKS = (7, 10, 14, 21, 28, 42, 56, 84, 112, 168, 252, 364)
"""The look-back lengths for early warnings, in days of predictions.

Each look-back ends on the latest day whose events should all have been recorded by now.
"""
_RECORDED_SHARE = 0.95
_AUTOCORRELATIONS = np.linspace(0, 0.8, 41)
"""The values tried for the correlation between the day shocks of consecutive days."""

_COMPLETE_SHARE = 0.9
"""The share of its rows that a day must hold to count as completely loaded."""
_MONTHLY_LOAD_DAYS = 35
"""A number of days that is long enough to contain two loads of a table that is loaded monthly."""
_FRESH_LAG_DAYS = 2
"""The longest lag that is taken for a routine load before any load has been observed."""


class EventColumns(NamedTuple):
    """Names the columns of an array of observed events.

    That array has one row for each pair (day of prediction, day of event).

    Attributes:
        scored_day: The day on which the predictions were made, as a date ordinal.
        event_day: The day on which their events happened, as a date ordinal.
        weight: The sum of the events' weights.
        squared_weight: The sum of their squared weights.
        events: The number of events.
    """

    scored_day: Floats
    event_day: Floats
    weight: Floats
    squared_weight: Floats
    events: Floats

    @classmethod
    def of(cls, cells: Floats) -> "EventColumns":
        return cls._make(cells.T)


class Cohorts(NamedTuple):
    """Holds the expected and observed events of the predictions made on a range of days.

    A cohort is all the predictions that were made on one day.

    Attributes:
        first_ordinal: The first day of the range, as a date ordinal.
        expected: For each day, the number of events that its predictions should eventually have.
        events: The observed events, summed by day of prediction and day of event. `EventColumns`
            names the columns of this array.
    """

    first_ordinal: int
    expected: Floats
    events: Floats

    def rescaled(self, unit: float) -> "Cohorts":
        """Return a copy in which all weights and expected events are divided by `unit`.

        Pass the mean weight of an event as `unit`. A typical event then counts as 1, whatever the
        scale of the original weights.
        """
        return Cohorts(
            self.first_ordinal, self.expected / unit, self.events / [1, 1, unit, unit**2, 1]
        )

    def event_cells(self, age_limit: int, before: float = inf) -> tuple[Floats, ...]:
        """Return the observed events of this range's predictions, as five parallel arrays.

        Args:
            age_limit: Only events fewer than this many days after their prediction are included.
            before: Only events that happened before the day with this ordinal are included.

        Returns:
            The arrays (days from `first_ordinal` to the prediction, days from prediction to event,
            sum of weights, sum of squared weights, number of events). They have one entry for each
            included row of `events`.
        """
        scored, happened, *sums = self.events.T
        day_index = (scored - self.first_ordinal).astype(int)
        age = np.maximum(happened - scored, 0).astype(int)
        is_included = (
            (day_index >= 0)
            & (day_index < len(self.expected))
            & (age < age_limit)
            & (happened < before)
        )
        # Events are left out if their day's predictions were expected to have none.
        is_included[is_included] = self.expected[day_index[is_included]] > 0
        return day_index[is_included], age[is_included], *(column[is_included] for column in sums)


@dataclass(frozen=True)
class EventTiming:
    """Describes how soon events followed their predictions in the reference.

    Early warnings use it to work out how many events should have happened by now. An event's age is
    the number of days from its prediction to the event.

    Attributes:
        by_age: The weighted number of reference events at each age.
        exposed: The denominator for each entry of `by_age`. `by_age[a] / exposed[a]` is the share
            of all expected events that happen at age a, with the effect of weekdays removed.
        weekdays: The relative frequency of events on each weekday, indexed by the date's ordinal
            modulo 7.
        inflation: The design effect on an event count, from weights and from scoring the same
            people repeatedly.
        shocks: The overdispersion of three event counts, as (variance beyond chance) / mean². The
            events are counted by day of prediction, by week of prediction and by week of event.
        weeks: The number of weeks in the reference that have predictions.
    """

    by_age: Sequence[float]
    exposed: Sequence[float]
    weekdays: Sequence[float]
    inflation: float
    shocks: tuple[float, float, float]
    weeks: float

    @classmethod
    def fit(
        cls, reference: Cohorts, age_limit: int, repeat_effect: float = 1.0, risk: float = 0.0
    ) -> Self | None:
        """Estimate how soon events follow predictions, or return None if there are too few events.

        Only events with a known date are used. The timing is a Poisson model with one factor for
        the days since the prediction and one for the weekday, fitted by iterative proportional
        fitting.

        Args:
            reference: The expected and observed events of each day's predictions in the reference.
            age_limit: Only events fewer than this many days after their prediction are used.
            repeat_effect: The design effect of scoring the same people repeatedly.
            risk: The mean risk of the rows that have an event. It sets the chance variance of an
                event count to mean * (1 - risk), so 0 gives the Poisson variance.
        """
        day_index, age, weight, *_ = reference.event_cells(age_limit)
        expected, total = reference.expected, float(weight.sum())
        columns = EventColumns.of(reference.events)
        inflation = repeat_effect * columns.squared_weight.sum() / (columns.weight.sum() or 1)
        if not total or total < TUNING.early_min_events * inflation:
            return None
        by_age = sum_by_index(age, weight)
        weekday = (reference.first_ordinal + np.arange(len(expected) + len(by_age) - 1)) % 7
        observed_by_day, weekdays = sum_by_index(day_index + age, weight, len(weekday)), np.ones(7)
        # If the volume of predictions varies by weekday, age and weekday are confounded. The two
        # sets of factors are therefore fitted alternately.
        for _ in range(5):
            exposed = np.correlate(weekdays[weekday], expected)
            expected_by_day = np.convolve(expected, by_age / exposed)
            weekday_totals = [
                sum_by_index(weekday, counts, 7) + inflation
                for counts in (observed_by_day, expected_by_day)
            ]
            weekdays = weekday_totals[0] / weekday_totals[1]
        # For age a, this is sum(expected[d] * weekdays[(d + a) % 7]) over the reference's days d.
        exposed = np.correlate(weekdays[weekday], expected)
        by_prediction_day = (
            sum_by_index(day_index, weight, len(expected)),
            expected * total / expected.sum(),
        )

        def overdispersion(
            observed: Floats, fitted: Floats, days: int, dispersion: float = 1 - risk
        ) -> float:
            """Estimate the overdispersion of event counts, as (variance beyond chance) / mean².

            The daily counts are first summed in blocks of `days` days.
            """
            observed, fitted = _block_sums(observed, days), _block_sums(fitted, days)
            blocks = fitted.sum() ** 2 / (fitted @ fitted)
            df = max(blocks - 1, 1)
            # A few weeks can vary little by luck, so the estimate is raised by half of its standard
            # error.
            squares = ((observed - fitted) ** 2).sum() * blocks / df * (1 + sqrt(0.5 / df))
            return max(
                float((squares - dispersion * inflation * fitted.sum()) / (fitted @ fitted)), 0.0
            )

        shocks = (
            overdispersion(*by_prediction_day, 1),
            overdispersion(*by_prediction_day, 7),
            overdispersion(observed_by_day, expected_by_day * weekdays[weekday], 7, 1.0),
        )
        weeks = np.count_nonzero(_block_sums(expected, 7))
        return cls(
            by_age.tolist(), exposed.tolist(), weekdays.tolist(), inflation, shocks, int(weeks)
        )

    @cached_property
    def shock_autocorrelation(self) -> float:
        """The correlation between the day shocks of consecutive days.

        Independent shocks mostly cancel out within a week, but correlated ones do not. So the
        correlation is inferred from the overdispersion of the reference's weekly event counts,
        relative to that of its daily counts. The shocks are assumed to be an AR(1) process.
        """
        daily, weekly, _ = self.shocks
        variance_ratios = [_ar1_sum_variance(np.full(7, 1 / 7), rho) for rho in _AUTOCORRELATIONS]
        return (
            float(np.interp(weekly / daily, variance_ratios, _AUTOCORRELATIONS)) if daily else 0.0
        )

    @cached_property
    def rates(self) -> Floats:
        """The share of a day's expected events that happen 0, 1, 2... days after the predictions.

        The axes are (weekday of the predictions, days since the predictions). For example,
        `rates[w, 3] = 0.1` means that a tenth of the events expected from predictions made on
        weekday w happen exactly three days later.
        """
        ages = np.arange(len(self.by_age))
        weights = np.array(self.weekdays)[(np.arange(7)[:, None] + ages) % 7]
        rates: Floats = weights * np.array(self.by_age) / np.array(self.exposed)
        return rates

    @cached_property
    def cumulative_rates(self) -> Floats:
        """The cumulative share of a day's expected events, by the time since the predictions.

        Entry [w, k] is for predictions made on weekday w. It is the share of their expected events
        that happen fewer than k days later, so it is 0 for k = 0.
        """
        return np.column_stack([np.zeros(7), self.rates.cumsum(1)])


def sum_by_index(indices: NDArray[Any], values: Floats, length: int = 0) -> Floats:
    """Return the sum of `values` at each integer index, in an array of at least `length` floats."""
    return np.bincount(indices, values, length).astype(np.float64)


def recording_lag(lags: Floats, weights: Floats) -> int:
    """Return the number of days within which 95% of events were recorded.

    `lags` holds the days from each event to its recording. Each event counts in proportion to its
    entry in `weights`.

    >>> recording_lag(np.array([9.0, 1, 2]), np.array([3.0, 50, 47]))
    2
    """
    cumulative_weight = sum_by_index(np.maximum(lags, 0).astype(int), weights, 1).cumsum()
    return int(cumulative_weight.searchsorted(_RECORDED_SHARE * cumulative_weight[-1]))


def _ar1_sum_variance(weights: Floats, autocorrelation: float) -> float:
    """Return the variance of a weighted sum of consecutive AR(1) day shocks of variance 1.

    The variance is the sum over i and j of weights[i] * weights[j] * autocorrelation^|i - j|.

    >>> _ar1_sum_variance(np.array([1.0, 2.0]), 0.5)
    7.0
    """
    products = np.correlate(weights, weights, "full")
    return float(products @ autocorrelation ** np.abs(np.arange(len(products)) - len(weights) + 1))


def _block_sums(values: Floats, days: int) -> Floats:
    """Sum daily values in blocks of `days` days, starting from the latest day and going back."""
    return sum_by_index(np.arange(len(values))[::-1] // days, values)


class EventCount(NamedTuple):
    """Compares the observed and expected events of one look-back of recent predictions.

    Attributes:
        start: The look-back's first day, as an index into the days of predictions being tested.
        observed: The weighted number of events observed so far.
        expected: The weighted number of events expected by now.
        z_score: The z-score of the difference. It is positive if there are too many events.
    """

    start: int
    observed: float
    expected: float
    z_score: float

    @property
    def log_ratio(self) -> float:
        """The log of observed over expected events, or 0 if none are expected.

        The observed count is raised to at least 0.5, so that the log is finite.
        """
        return log(max(self.observed, 0.5) / self.expected) if self.expected else 0.0


class EventCountTest:
    """Tests whether recent predictions have had as many events as are expected by now.

    The arrays `observed`, `squared_weights`, `counts`, `expected_fraction` and `expected` have one
    entry per day of predictions.

    Attributes:
        timing: How soon events followed their predictions in the reference.
        cohorts: The expected and observed events of each recent day's predictions.
        before: The ordinal of the cut-off day. Only events before that day are counted.
        cells: The observed events before the cut-off, as `Cohorts.event_cells` returns them.
        observed: The weighted number of observed events.
        squared_weights: The sum of the squared weights of the observed events.
        counts: The unweighted number of observed events.
        expected_fraction: Of all the events that a day's predictions should eventually have, the
            share that should happen before the cut-off.
        expected: The weighted number of events expected before the cut-off.
    """

    def __init__(self, timing: EventTiming, cohorts: Cohorts, before: int) -> None:
        self.timing, self.cohorts, self.before = timing, cohorts, before
        age_limit = len(timing.by_age)
        days = cohorts.first_ordinal + np.arange(len(cohorts.expected))
        self.cells = day_index, _, *sums = cohorts.event_cells(age_limit, before)
        self.observed, self.squared_weights, self.counts = (
            sum_by_index(day_index, column, len(days)) for column in sums
        )
        self.expected_fraction = timing.cumulative_rates[
            days % 7, np.clip(before - days, 0, age_limit)
        ]
        self.expected = cohorts.expected * self.expected_fraction

    def strongest_warning(
        self, budget: float, tolerance: float, earliest: int = 0
    ) -> EventCount | None:
        """Return the most significant look-back that justifies an early warning, or None.

        A look-back justifies a warning if its observed events differ from its expected events
        significantly, and by more than the tolerance. If it has too few events, the shortfall must
        also be one that late recording of events cannot explain.

        Args:
            budget: The accepted probability of a false warning in a year of daily checks.
            tolerance: The smallest value of |log(observed / expected)| that matters.
            earliest: The index of the earliest day on which a look-back may start.
        """
        end = min(self.before - self.cohorts.first_ordinal, len(self.expected))
        starts = {max(end - days, earliest) for days in LOOK_BACKS}
        critical_z = -ndtri(budget / (TUNING.early_tests_a_year * max(len(starts), 6)) / 2)
        results, inflation = [], self.timing.inflation
        for start in sorted(starts):
            observed, expected = self.observed[start:].sum(), self.expected[start:].sum()
            has_enough_events = expected and max(observed, expected) >= MIN_GROUP_SIZE * inflation
            # Chance alone explains most differences, and this filter is cheaper than the full test.
            smallest_variance = min(observed, expected) * inflation
            may_be_significant = (observed - expected) ** 2 > critical_z**2 * smallest_variance
            if end - start >= LOOK_BACKS[0] and has_enough_events and may_be_significant:
                results.append(self.evaluate_from(start))
        significant = [
            result
            for result in results
            if abs(result.z_score) > critical_z and abs(result.log_ratio) > tolerance
            if result.z_score > 0 or self._shortfall_z(result.start) > TUNING.early_shortfall_z
        ]
        return max(significant, key=lambda result: abs(result.z_score), default=None)

    def evaluate_from(self, start: int) -> EventCount:
        """Compare the observed and expected events of the predictions from day index `start` on.

        The test is a Poisson likelihood-ratio test. It allows for the design effect and for day
        shocks. It also allows for sampling error in the expected count, which was estimated from
        the reference. The result holds both counts, and the test's p-value expressed as a z-score.
        """
        timing, inflation = self.timing, self.timing.inflation
        observed, expected = float(self.observed[start:].sum()), float(self.expected[start:].sum())
        if not expected:
            return EventCount(start, observed, expected, 0.0)
        # A single amount that is larger than any in the reference must not count as an excess of
        # events.
        inflation = max(
            inflation, float(self.squared_weights[start:].sum()) / max(observed, expected)
        )
        # The expected count is as uncertain as a Poisson count of `effective` events, so the test
        # compares two Poisson counts. Recent predictions depend mostly on the first few ages, so
        # `effective` comes mostly from the reference's events at those ages.
        expected_by_age = self._expected_by_day_and_age[start:].sum(0)
        by_age = np.array(timing.by_age)
        effective = expected**2 / float((expected_by_age**2 / np.maximum(by_age, 1e-9)).sum())
        share = expected / (expected + effective)
        deviance = xlogy(observed, observed / (observed + effective) / share)
        deviance += effective * log(effective / (observed + effective) / (1 - share))
        poisson_variance = expected + expected**2 / effective
        shock_variance = self._shock_variance(start)
        variance = inflation * poisson_variance + shock_variance
        z = sqrt(max(2 * deviance, 0) * poisson_variance / variance)
        # The shock variance is estimated from the reference's weeks, so the p-value comes from a t
        # distribution with Satterthwaite degrees of freedom. Consecutive weeks can share a shock,
        # so they get half the degrees of freedom.
        df = max((timing.weeks - 1) / 2, 1) * (variance / max(shock_variance, 1e-3 * variance)) ** 2
        strength = min(-float(ndtri(stdtr(df, -z))), z)
        return EventCount(start, observed, expected, strength if observed > expected else -strength)

    def _shock_variance(self, start: int) -> float:
        """Return the variance that day shocks add to (observed events - expected events).

        The events are those of the predictions from day index `start` onwards. Shocks in the
        reference count too, because the expected events were estimated from it.
        """
        timing, expected = self.timing, self.expected[start:]
        (daily, weekly, by_event_week), rho = timing.shocks, timing.shock_autocorrelation
        reference_term = float(expected.sum()) ** 2 / timing.weeks
        per_prediction_week = _block_sums(expected, 7)
        per_event_week = _block_sums(self._expected_by_event_day(start), 7)
        # A shock may affect one day's predictions, one week's predictions, or the events that
        # happen in one week. The assumption that gives the largest variance is used.
        return max(
            daily * (_ar1_sum_variance(expected, rho) + reference_term / 7 * (1 + rho) / (1 - rho)),
            weekly * (float(per_prediction_week @ per_prediction_week) + reference_term),
            by_event_week * (float(per_event_week @ per_event_week) + reference_term),
        )

    @cached_property
    def _expected_by_day_and_age(self) -> Floats:
        """The expected events, with axes (day of prediction, days from prediction to event).

        Entries are 0 for events that would happen on or after the cut-off day, `self.before`.
        """
        days = self.cohorts.first_ordinal + np.arange(len(self.expected))
        rates = self.timing.rates[days % 7]
        has_passed = days[:, None] + np.arange(rates.shape[1]) < self.before
        expected: Floats = self.cohorts.expected[:, None] * rates * has_passed
        return expected

    def _expected_by_event_day(self, start: int) -> Floats:
        """Return the number of events that are expected to happen on each calendar day.

        Only the events of predictions made from day `start` onwards are included. Both `start` and
        the result's indices count days from `cohorts.first_ordinal`.
        """
        expected = self._expected_by_day_and_age[start:]
        days = self.before - self.cohorts.first_ordinal
        event_days = start + np.arange(len(expected))[:, None] + np.arange(expected.shape[1])
        return sum_by_index(event_days.ravel(), expected.ravel(), days)[:days]

    def _shortfall_z(self, start: int) -> float:
        """Return a z-score that is high if a shortage of events is worse for newer predictions.

        The newer predictions are those from day index `start` onwards. A high z-score suggests a
        real fall in risk, because late recording would hide events of older predictions too.

        This is a Mantel-Haenszel test, stratified by the day of the event. It asks whether the
        newer predictions have less than their expected share of each day's events.
        """
        day_index, age, weight, *_ = self.cells
        newer, overall = self._expected_by_event_day(start), self._expected_by_event_day(0)
        share = np.divide(newer, overall, out=np.zeros(len(overall)), where=overall > 0)
        observed = sum_by_index((day_index + age).astype(int), weight, len(overall))[: len(overall)]
        binomial = float(observed @ (share * (1 - share)))
        # Day shocks and the sampling error of the reference's timing both add variance.
        relative_variance = (
            self.timing.shocks[0] / 3 + 4 / sum(self.timing.by_age) * self.timing.inflation
        )
        variance = self.timing.inflation * binomial + relative_variance * binomial**2
        return (
            float(observed @ share - self.observed[start:].sum()) / sqrt(variance)
            if binomial
            else 0.0
        )


def estimate_load_delay(
    days: Sequence[DayData], today: date, first_check: date, first_lag: int
) -> int:
    """Estimate how many days must pass after a day ends before all of its rows are loaded.

    Args:
        days: The summaries of consecutive days up to yesterday, freshly read from the source. Each
            records how its row count grew from run to run.
        today: The date of this run.
        first_check: The date on which the monitor's first run checked the recent days.
        first_lag: The number of days by which the predictions table was behind on `first_check`, as
            `load_lag` measures it.
    """
    # Each load is keyed by the date of the last check before it. The value is the age of the oldest
    # day that was incomplete at that check.
    oldest_incomplete_age: dict[int, int] = {}
    for day in days:
        for age, rows in day.loads:
            if rows < _COMPLETE_SHARE * day.size():
                check_day = day.day.toordinal() + age
                oldest_incomplete_age[check_day] = max(oldest_incomplete_age.get(check_day, 0), age)
    ages = sorted(oldest_incomplete_age.values())
    if (today - first_check).days > 2 * _MONTHLY_LOAD_DAYS or len(ages) > _MONTHLY_LOAD_DAYS:
        # The longest delay is dropped, because one outage that was backfilled is not typical.
        ages = ages[:-1]
    # A table that was far behind at the first check may have stopped, so only a short lag is
    # accepted before any load has been observed.
    is_fresh = (today - first_check).days <= first_lag <= _FRESH_LAG_DAYS
    # A long lag is confirmed once rows have arrived at least half that late. The ages alone can
    # understate it, because a day that matures before its rows arrive is no longer followed.
    is_confirmed = any(2 * age >= first_lag for age in ages)
    return max([*ages, first_lag if is_fresh or is_confirmed else 0])


def load_lag(days: Sequence[DayData]) -> int:
    """Return the number of days by which the predictions table is behind.

    The count covers the days after the last loaded day, starting at the first one that should have
    rows. For example, suppose that only weekdays have rows, and Friday is the last loaded day. The
    result is 0 if `days` ends on Sunday, and 2 if it ends on Tuesday.

    A day counts as loaded if it has at least half of the usual number of rows for its weekday.
    """
    sizes, days_behind = [day.size() for day in days], 0
    days_with_rows = [index for index, size in enumerate(sizes) if size]
    for index in reversed(range(len(sizes))):
        # Days after the newest rows are left out, so that a long outage does not come to look
        # usual.
        same_weekday_sizes = (
            [sizes[i] for i in range(index % 7, min(index, days_with_rows[-1] + 1), 7)]
            if days_with_rows
            else []
        )
        usual_size = median_low(same_weekday_sizes[-8:] or [0])
        if sizes[index] and 2 * sizes[index] >= usual_size:
            break
        days_behind = len(sizes) - index if usual_size or not days_with_rows else days_behind
    return days_behind
