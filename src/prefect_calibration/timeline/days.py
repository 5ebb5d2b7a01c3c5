"""Builds the timelines of the recent days, and the event profiles that early warnings need.

An event profile records how soon events followed their predictions in the reference.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple, Self

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import PERFECT, exclusion_effect
from prefect_calibration.core.evidence import QualityEvidence
from prefect_calibration.core.serialization import from_plain, to_plain
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.validation_sums import ValidationSums
from prefect_calibration.core.window_data import Bins, DayData, score_cells, score_tally
from prefect_calibration.core.windows import DAY, Window
from prefect_calibration.families.base import Family
from prefect_calibration.registry.records import Activation, to_raw_scores, to_served_scores
from prefect_calibration.stats.arrivals import (
    Cohorts,
    EventColumns,
    EventTiming,
    recording_lag,
    sum_by_index,
)
from prefect_calibration.stats.logistic import RecalibrationStep
from prefect_calibration.stats.sampling import repeat_design_effect
from prefect_calibration.timeline.periods import NO_SCORES, Period, Timeline

NO_EVENTS = np.empty((0, 5))
"""The empty value of `DailyTimeline.events`."""


def event_risk(family: Family, scores: Tally) -> float:
    """Return the fraction by which the variance of an event count is below the Poisson variance.

    The Poisson variance equals the expected count, so the result is

        1 - variance of the count / expected count

    For a binary model with scores p, this equals sum(p²) / sum(p), which is the mean risk of those
    who have the event. The result is 0 if no events are expected.
    """
    expected = scores.expected.sum()
    return float(1 - scores.weight @ family.unit_information(scores) / expected) if expected else 0


@dataclass(frozen=True)
class EventProfile:
    """Describes how many events a series had in the reference, and how soon they arrived.

    Attributes:
        line: The calibration intercept and slope fitted to the reference, as a function that
            corrects scores.
        timing: The distribution of the delay from a prediction to its event.
        unit: The mean sampling weight of one event, or its mean amount if the outcomes are amounts
            such as costs. Dividing a weighted sum of events by it gives roughly a count.
    """

    line: RecalibrationStep
    timing: EventTiming
    unit: float

    @classmethod
    def estimate(
        cls,
        family: Family,
        usable_rows: Tally,
        scores: Tally,
        events: Floats,
        max_age: int,
    ) -> Self | None:
        """Estimate from the reference how many events to expect, and how soon after a prediction.

        Return None if too few of the reference's events have a date.

        Args:
            usable_rows: The reference's usable rows, with their outcomes.
            scores: The scores of all the reference's rows, usable or not.
            events: The reference's events, grouped by the day of the prediction and the day of the
                event. Each array row holds those two days, then the group's sum of weights, sum of
                squared weights and number of events.
            max_age: An event counts only if it happens less than this many days after its
                prediction.
        """
        scores = scores[np.isin(scores.day, usable_rows.day)]
        if not len(scores) or not usable_rows.total.any():
            return None
        calibration = family.fit_recalibration_steps(usable_rows)[:2][-1]
        first_day = int(scores.day.min())
        corrected = family.recalibrated(scores, calibration)
        columns = EventColumns.of(events)
        unit = float(columns.weight.sum() / (columns.events.sum() or 1)) or 1.0
        cohorts = Cohorts(
            first_day, sum_by_index(scores.day - first_day, corrected.expected), events
        ).rescaled(unit)
        risk = event_risk(family, corrected)
        timing = EventTiming.fit(cohorts, max_age, repeat_design_effect(usable_rows), risk)
        return cls(calibration, timing, unit) if timing else None


@dataclass(frozen=True)
class EventReference:
    """Describes how many events to expect from a series' recent predictions, for early warnings.

    Attributes:
        is_against_perfect: Whether the served scores are taken as the true risks. Otherwise they
            are first adjusted by the intercept and slope that were fitted to the reference.
        start: The first day whose predictions are checked. It is the end of the reference or, if
            later, the last day on which a recalibration went live or was rolled back.
        lag: The number of days that an event takes to reach the source. With a lag of 3, the events
            of the last three days may be incomplete.
        is_one_sided: Whether to warn of an excess of events, but never of a shortage. It is true if
            a shortage could merely mean that events are recorded late, or that outcomes such as
            claim costs will be revised upwards.
    """

    profile: EventProfile
    is_against_perfect: bool
    start: date
    lag: int
    is_one_sided: bool


@dataclass(frozen=True)
class EventProfiles:
    """Holds, for each series, how many events it had in the reference and how soon they arrived.

    A series has such a profile only if enough of its events have a date.

    Attributes:
        key: A hash of the inputs from which the profiles were estimated.
        start: The first day of the reference from which the profiles were estimated.
        lag: The number of days that it takes to record an event, or None if that is unknown.
        by_series: The profiles, by the name of the series.
    """

    key: str
    start: date
    lag: int | None
    by_series: Mapping[str, EventProfile]

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> Self:
        return from_plain(cls, {**plain, "start": plain["from"], "by_series": plain["habits"]})

    def to_dict(self) -> dict[str, Any]:
        profiles = {name: to_plain(profile) for name, profile in self.by_series.items()}
        return {
            "key": self.key,
            "from": self.start.isoformat(),
            "lag": self.lag,
            "habits": profiles,
        }

    def reference_for(
        self,
        monitor: Monitor,
        series: Series,
        reference_end: date,
        activations: Sequence[Activation],
        lag: int,
    ) -> EventReference | None:
        """Return how many events to expect from a series' recent predictions, and how soon.

        Return None if early warnings are not possible for the series.

        Args:
            reference_end: The day on which the reference ends.
            activations: Each time that a recalibration went live or was rolled back, oldest first.
            lag: The number of days that it has recently taken to record an event.
        """
        series_profile = self.by_series.get(series.name)
        # A new model version has no reference yet, but its events arrive as fast as those of the
        # other versions.
        profile = series_profile or self.by_series.get(series.served.name)
        if profile is None or cannot_recalibrate_days(monitor, activations):
            return None
        later_activations = [
            activation for activation in activations if activation.day >= reference_end
        ]
        is_recalibrated = bool(later_activations and later_activations[-1].recalibration)
        return EventReference(
            profile,
            is_against_perfect=series_profile is None
            or is_recalibrated
            or monitor.reference is PERFECT,
            start=later_activations[-1].day if later_activations else reference_end,
            lag=max(self.lag or 0, lag),
            is_one_sided=self.lag is None or outcomes_may_be_revised(monitor),
        )


def cannot_recalibrate_days(monitor: Monitor, activations: Sequence[Activation]) -> bool:
    """Return whether the live recalibration cannot be applied to the recent days' raw scores.

    The store keeps only the distribution of a day's scores. That is not enough if the recalibration
    needs a row's other classes, or its groups.
    """
    live = (
        activations[-1].recalibration if activations and activations[-1].logged == "raw" else None
    )
    return bool(live and (monitor.predictions.classes or live.map.offsets))


def outcomes_may_be_revised(monitor: Monitor) -> bool:
    """Return whether the outcomes are amounts, such as the costs of insurance claims.

    The first estimate of such an amount is often revised upwards.
    """
    return bool(monitor.family.has_exposure and monitor.outcomes.value)


class Performance(NamedTuple):
    """Holds the metrics to be expected of some days if calibration holds, and the reference's."""

    expected: dict[str, float]
    reference: dict[str, float]


class Predecessors(NamedTuple):
    """Holds what is known of the rows that a new model version has taken over.

    Attributes:
        scores: The served scores of earlier versions on their latest days.
        mean_outcome: The latest known mean outcome, or None if there is none.
    """

    scores: Tally
    mean_outcome: float | None


@dataclass(frozen=True, eq=False, kw_only=True)
class DailyTimeline(Timeline):
    """Holds the history of one series day by day, up to the latest completely loaded day.

    The history covers the recent days, and also some earlier days whose windows are mature.

    Attributes:
        mature_before: The first day that is not in a mature window.
        is_loaded_promptly: Whether predictions reach the source soon after they are made. It is
            False for a table that is filled only once the outcomes are known.
        has_own_scores: Whether all the series' scores come from one model version and one class. It
            is False for a series that pools several model versions or classes.
        activations: Each time that a recalibration went live or was rolled back, oldest first.
        live_recalibration: The number of the live recalibration, which a shift incident names in
            case the shift means that the model was replaced. It is None if none is live, or if the
            monitor has model versions, since those show any replacement.
        bins: The bins of each feature, whose edges come from the reference.
        accepted_shift_days: The days of the latest shift during which the model stayed calibrated.
            Scores and features that resemble those days do not count as shifted.
        suite_failures: The failures of the user's suite on the latest days.
        events: The events seen so far, grouped by the day of the prediction and the day of the
            event. Each array row holds those two days, then the group's sum of weights, sum of
            squared weights and number of events.
        event_reference: How many events to expect and how soon, or None if early warnings are not
            possible for the series.
        calibrated_since: A function from a day to the span of the latest consecutive `ok` windows
            since that day. It returns None if they are too few to show calibration.
        is_in_use: Whether the series is not that of a model version which has been replaced.
        with_features: A function that returns the timeline of the same segment with all model
            versions and classes together. Only that timeline has counts of the features.
        performance_since: A function from a day to the series' expected performance since that day.
        predecessors: For a model version that the monitor's reference does not describe, a function
            that returns what came before it. Otherwise None.
    """

    monitor: Monitor
    today: date
    mature_before: date
    is_loaded_promptly: bool = True
    has_own_scores: bool = True
    activations: Sequence[Activation] = ()
    live_recalibration: int | None = None
    bins: Mapping[str, Bins] = field(default_factory=dict)
    accepted_shift_days: Sequence[Period] = ()
    suite_failures: QualityEvidence | None = None
    events: Floats = field(default_factory=lambda: NO_EVENTS)
    event_reference: EventReference | None = None
    calibrated_since: Callable[[date], Window | None] = lambda _: None
    is_in_use: bool = True
    with_features: "Callable[[], DailyTimeline] | None" = None
    performance_since: Callable[[date], Performance] = lambda _: Performance({}, {})
    predecessors: Callable[[], Predecessors] | None = None

    def start_of(self, now: int) -> date:
        return self.periods[now].start if self.periods else self.today - DAY

    @property
    def last_day(self) -> date:
        return self.start_of(-1)

    @cached_property
    def included_days(self) -> list[Period]:
        """The days that no exclusion affects."""
        return without_exclusions(self.periods)

    @cached_property
    def is_batched(self) -> bool:
        """Whether the series' days with predictions are typically more than three days apart."""
        return is_batched([day.start for day in self.periods if day.predictions])

    def served_scores(self, days: Sequence[Period]) -> Tally:
        """Pool the served scores of the given days into one tally."""
        return to_served_scores(self.rule.family, self.activations, _logged_scores(days))

    def raw_scores(self, days: Sequence[Period]) -> Tally:
        """Pool the raw scores of the given days into one tally."""
        return to_raw_scores(self.rule.family, self.activations, _logged_scores(days))


def without_exclusions(days: Sequence[Period]) -> list[Period]:
    return [day for day in days if not day.exclusion]


def is_batched(scored_on: Sequence[date]) -> bool:
    """Return whether the median gap between the days with predictions is more than three days.

    Such a model is scored so rarely that a detector cannot wait for a second day to confirm a
    problem.
    """
    return len(scored_on) > 1 and median((b - a).days for a, b in pairwise(scored_on)) > 3


def _logged_scores(days: Sequence[Period]) -> Tally:
    """Pool the days' scores as the source logged them, whether raw or corrected."""
    return score_tally([day.start for day in days], [day.scores for day in days])


def day_periods(
    monitor: Monitor, series: Series, days: Sequence[DayData], present: Collection[Series]
) -> list[Period]:
    """Build a period for one series from each stored day.

    Args:
        present: All the known series. They are needed to work out what an exclusion removes.
    """
    name, periods = series.name, []
    for day in days:
        window = Window(day.day, day.day + DAY)
        exclusion = exclusion_effect(monitor.exclude, series, window, present)
        period = Period(
            window,
            predictions=day.size(name),
            left_out=day.faults.get(name, {}),
            others_have_rows=day.size() > 0,
            exclusion=exclusion.reason if exclusion else None,
            is_excluded=bool(exclusion and not exclusion.remaining_segments),
            scores=day.scores.get(name, NO_SCORES),
            features=day.features.get(name, {}),
        )
        periods.append(period)
    return periods


def validation_day(
    monitor: Monitor, series: Series, sums: ValidationSums, first_versions: Collection[str]
) -> Period | None:
    """Return a series' rows in a validation set as one day, or None if the set has none."""
    if (own := sums.find(series, first_versions)) is None:
        return None
    return Period(
        Window(date.min, date.min + DAY),
        scores=score_cells(sums.scores[own], monitor.thresholds),
        features=sums.bin_counts.get(own.name, {}) if not series.version else {},
    )


def events_of(days: Sequence[DayData], series: Series) -> Floats:
    """Return a series' events that were first seen on the given days, as one array."""
    cells = ((day.arrivals or {}).get(series.name, NO_EVENTS) for day in days)
    return np.concatenate([NO_EVENTS, *cells])


def latest_recording_lag(days: Sequence[DayData]) -> int:
    """Return the number of days that it has recently taken to record 95% of events.

    The result is based on the events that were recorded in the last seven of `days`, because
    recording may have slowed since the reference.
    """
    cells = [
        (day.day.toordinal(), EventColumns.of(events))
        for day in days[-7:]
        for events in (day.arrivals or {}).values()
    ]
    lags = np.concatenate([np.empty(0), *(seen_on - each.event_day for seen_on, each in cells)])
    return recording_lag(lags, np.concatenate([np.empty(0), *(each.events for _, each in cells)]))
