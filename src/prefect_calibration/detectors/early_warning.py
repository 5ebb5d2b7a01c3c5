"""Warns early when the events seen so far already disagree with the recent predictions."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import Self

import numpy as np

from prefect_calibration.core.evidence import EarlyEvidence, Ending, LimitEvidence
from prefect_calibration.core.series import MIN_GROUP_SIZE, OVERALL, Series
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, Detection, Incident
from prefect_calibration.core.windows import DAY
from prefect_calibration.detectors.base import Detector
from prefect_calibration.incidents.ledger import Ledger
from prefect_calibration.stats.arrivals import Cohorts, EventCount, EventCountTest, sum_by_index
from prefect_calibration.timeline.days import DailyTimeline, EventReference, event_risk


class EventsSoFar:
    """Compares the events seen for a series' recent predictions with the number expected by now.

    Attributes:
        first_day: The first day whose predictions count. Arrays by day start from this day.
        count_test: The test of observed against expected events.
        expected_if_perfect: For each day's predictions, the events expected by now under perfect
            calibration.
        tolerance: The smallest value of |log(observed / expected)| that matters.
    """

    def __init__(self, timeline: DailyTimeline, reference: EventReference) -> None:
        family, profile = timeline.rule.family.single_class_family, reference.profile
        self.reference, self.first_day = reference, max(timeline.start_of(0), reference.start)
        first_ordinal = self.first_day.toordinal()
        length = max((timeline.last_day - self.first_day).days + 1, 0)
        served = timeline.served_scores(
            [day for day in timeline.included_days if day.start >= self.first_day]
        )
        corrected = (
            served if reference.is_against_perfect else family.recalibrated(served, profile.line)
        )
        expected, expected_if_perfect = (
            sum_by_index(tally.day - first_ordinal, tally.expected, length)
            for tally in (corrected, served)
        )
        cohorts = Cohorts(first_ordinal, expected, timeline.events).rescaled(profile.unit)
        self.count_test = EventCountTest(
            profile.timing, cohorts, timeline.today.toordinal() - reference.lag
        )
        self.expected_if_perfect = (
            expected_if_perfect / profile.unit * self.count_test.expected_fraction
        )
        # When events are common, a change in log odds moves the log of their count by less.
        intercept_tolerance = (
            timeline.rule.tolerance.citl or family.default_tolerances(1, 1, 1)["level"]
        )
        self.tolerance = intercept_tolerance * max(1 - event_risk(family, corrected), 0.5)

    @classmethod
    def of(cls, timeline: DailyTimeline) -> Self | None:
        """Build the comparison of observed and expected events for a timeline.

        Return None if the timeline has no days, or if early warnings are not available for it.
        """
        reference = timeline.event_reference
        return cls(timeline, reference) if reference and timeline.periods else None

    def index_of(self, day: date) -> int:
        """Return the number of days from `first_day` to `day`, or 0 if `day` is earlier.

        This is the day's index in the arrays that have one value for each day.
        """
        return max((day - self.first_day).days, 0)

    def is_confined_to(self, segment: "EventsSoFar", count: EventCount) -> bool:
        """Return whether this series' excess or shortage of events is confined to one segment.

        It is confined if, in the rows outside the segment, the excess or shortage is absent or
        smaller than the tolerance.

        Args:
            segment: The observed and expected events of a segment within this series.
            count: This series' observed and expected events.
        """
        inside = segment.count_test.evaluate_from(count.start)
        outside = count._replace(
            observed=count.observed - inside.observed,
            expected=max(count.expected - inside.expected, 0),
        )
        return bool(outside.log_ratio * np.sign(count.z_score) < self.tolerance)

    def is_for_the_worse(self, count: EventCount) -> bool:
        """Return whether an excess or shortage of events is a move away from perfect calibration.

        Suppose that the reference's calibration predicts 80 events, and perfect calibration
        predicts 100. Then 100 observed events are an improvement, but 130 are for the worse. The
        gap beyond perfect calibration must exceed the tolerance.

        Args:
            count: The observed events, and the number expected from the reference's calibration.
        """
        against_perfect = count._replace(
            expected=float(self.expected_if_perfect[count.start :].sum())
        )
        return bool(against_perfect.log_ratio * np.sign(count.z_score) > self.tolerance)


class EarlyWarningDetector(Detector[DailyTimeline]):
    """Opens an `early` incident when the events seen so far differ from the number expected.

    The difference must be significant, and larger than the tolerance.

    Attributes:
        was_open: Whether the series had an open warning before this run's check.
        count: The observed and expected events that justify a new warning, if `check` found any.
    """

    def __init__(self, timeline: DailyTimeline, ledger: Ledger) -> None:
        super().__init__(timeline, ledger)
        self.events, self.was_open = EventsSoFar.of(timeline), bool(self.incident("early"))
        self.count: EventCount | None = None

    def check(self, now: int) -> list[Detection]:
        if incident := self.incident("early"):
            self._close_if_resolved(now, incident)
        if self.was_open or (events := self.events) is None:
            return []
        labels = [label for label, _ in self.timeline.monitor.predictions.classes]
        names = [replace(self.series, target=label).name for label in labels] or [self.series.name]
        start = max(self.ledger.last_closed(name, "early") for name in names)
        start = max(start, self.timeline.mature_before)
        budget = TUNING.early_share * self.rule.budget(self.series)
        count = events.count_test.strongest_warning(
            budget, events.tolerance, events.index_of(start)
        )
        if not count or (count.z_score < 0 and events.reference.is_one_sided):
            return []
        if not events.is_for_the_worse(count) or count.z_score * self.rule.direction < 0:
            return []
        self.count = count
        return [Detection("early", self._evidence(events, count))]

    @classmethod
    def attribute_to_segments(cls, detections: Mapping[Self, list[Detection]], now: int) -> None:
        """Open the new early warnings, leaving out those that would report the same rows twice.

        - A series gets no new warning if it, or the segment `all`, already has an open warning or
          calibration incident.
        - In a multiclass model, only the class with the strongest evidence gets warnings.
        - If `all` deviates only because of one segment, that segment gets the warning. If `all`
          deviates more widely, it gets the warning and its segments get none.
        - Segments of different columns share rows, so only one column's segments get warnings.
        """
        detectors = {detector.series: detector for detector in detections}
        events = {
            series: detector.events for series, detector in detectors.items() if detector.events
        }
        reported = {incident.segment for incident in detectors[OVERALL].ledger.open_alarms()}
        for series, detector in detectors.items():
            reported |= {series.name, _without_class(series).name} if detector.was_open else set()
        counts = {
            series: detector.count
            for series, detector in detectors.items()
            if detector.count and reported.isdisjoint(_covering_names(series))
            if _is_specific_to_class(series, detector.count, events)
        }
        strongest = max(counts, key=lambda series: abs(counts[series].z_score), default=OVERALL)
        counts = {
            series: count for series, count in counts.items() if series.target == strongest.target
        }
        # A change in all rows shows in some segments first by chance, and must not be attributed to
        # them.
        for overall in [each for each in counts if each.is_overall]:
            segments = [each for each in events if each.overall == overall and each != overall]
            candidates = [
                segment
                for segment in segments
                if segment in counts or _without_class(segment).name in reported
            ]
            if any(
                events[overall].is_confined_to(events[each], counts[overall]) for each in candidates
            ):
                del counts[overall]
            else:
                counts = {
                    series: count for series, count in counts.items() if series not in segments
                }
        columns = {series.column for series in detectors if series.name in reported}
        for series in sorted(counts, key=lambda each: -abs(counts[each].z_score)):
            # A segment's rows are also in segments of every other column, so warn in one column.
            if series.is_overall or columns <= {series.column}:
                columns.add(series.column)
                detectors[series].open(now, "early", detections[detectors[series]][0].evidence)

    def _evidence(self, events: EventsSoFar, count: EventCount) -> EarlyEvidence:
        """Build the evidence for an early warning.

        If one to nine events have been seen, their number is omitted to protect a small group.
        """
        since = events.first_day + count.start * DAY
        seen = round(events.count_test.counts[count.start :].sum())
        evidence = EarlyEvidence(
            indicator="events",
            since=since,
            provisional=True,
            direction="understated" if count.z_score > 0 else "overstated",
            rows=sum(day.predictions for day in self.timeline.included_days if day.start >= since),
            events=None if 0 < seen < MIN_GROUP_SIZE else seen,
            events_due=count.expected,
            ratio=count.observed / count.expected
            if seen >= MIN_GROUP_SIZE and count.expected
            else None,
            strength=count.z_score,
        )
        return evidence.updated(target=self.series.target) if self.series.target else evidence

    def _close_if_resolved(self, now: int, incident: Incident) -> None:
        """Close an open early warning if it no longer applies.

        The warning closes in any of these cases:

        - A calibration incident from the mature windows confirms it.
        - The reference has changed, so the warning can no longer be tested.
        - The z-score of observed against expected events has become small, although the test has at
          least as many expected events as when the warning opened.
        - The warning's opening day is now in a mature window, and observed and expected events
          differ by less than the tolerance.
        """
        events, opening_evidence = self.events, incident.evidence
        assert isinstance(opening_evidence, EarlyEvidence)
        if alarm := self._confirming_incident(incident):
            self.close(now, "early", Ending("confirmed", subject=alarm.id), confirmed_by=alarm.id)
            return
        if events is None or events.reference.start > incident.since:
            self.close(now, "early", Ending("early_reference_changed"))
            return
        count = events.count_test.evaluate_from(events.index_of(incident.since))
        sign = 1 if opening_evidence.direction == "understated" else -1
        has_faded = sign * count.z_score < TUNING.early_withdrawal_z
        has_faded &= count.expected >= opening_evidence.events_due
        is_mature = self.timeline.mature_before > incident.opened
        if has_faded or (is_mature and sign * count.log_ratio < events.tolerance):
            self.close(now, "early", Ending("faded", self._evidence(events, count)))

    def _confirming_incident(self, warning: Incident) -> Incident | None:
        """Return the incident from the mature windows that confirms a warning, if there is one."""
        for incident in self.ledger.incidents:
            is_alarm = incident.kind in CALIBRATION_KINDS and not isinstance(
                incident.evidence, LimitEvidence
            )
            if (
                is_alarm
                and not incident.withdrawn
                and (incident.closed or date.max) > warning.since
            ):
                covers_a_segment = self.series.is_overall and incident.since <= warning.opened
                if covers_a_segment or incident.segment in _covering_names(self.series):
                    return incident
        return None


def _without_class(series: Series) -> Series:
    """Return the series that pools all classes of the same model and segment.

    The classes share their incidents, because a calibration error in one class shows in the others.
    """
    return replace(series, target=None)


def _covering_names(series: Series) -> set[str]:
    """Return the names of the series whose incidents make a warning about `series` redundant.

    These are `series` itself and the segment `all` of the same model. For a multiclass model, each
    of those two is named both for the class of `series` and for all classes pooled.
    """
    return {
        each.name
        for variant in (series, _without_class(series))
        for each in (variant, variant.overall)
    }


def _is_specific_to_class(
    series: Series, count: EventCount, events: Mapping[Series, EventsSoFar]
) -> bool:
    """Return whether one class's excess or shortage of events is mostly absent from the others.

    If outcomes merely arrive sooner or later than usual, every class shows the same excess or
    shortage, and the model is not at fault. The result is true if the model has no classes, or if

        log(O/E of the other classes together) / log(O/E of this class) < 0.5

    Args:
        series: The series of the class.
        count: The class's observed and expected events.
        events: The events so far of every series.
    """
    others = [
        other_events.count_test.evaluate_from(count.start)
        for other, other_events in events.items()
        if other != series and _without_class(other) == _without_class(series)
    ]
    other_classes = count._replace(
        observed=sum(each.observed for each in others),
        expected=sum(each.expected for each in others),
    )
    return other_classes.log_ratio / count.log_ratio < 0.5
