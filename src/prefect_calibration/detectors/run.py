"""Runs the detectors over timelines, and combines their results into verdicts.

The verdicts and incidents are a pure function of the timelines.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cache
from itertools import chain
from math import inf
from typing import Any, cast

import numpy as np

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.evidence import LOST_OUTCOMES_INDICATOR, Evidence, LimitEvidence
from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.series import MIN_GROUP_SIZE, OVERALL, Series, group_versions
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.verdicts import (
    CALIBRATION_KINDS,
    Detection,
    Incident,
    Verdict,
    WindowStatus,
    severity,
)
from prefect_calibration.core.window_data import RecentDay, RecentSegment, RecentSummary
from prefect_calibration.core.windows import DAY, Window
from prefect_calibration.detectors.base import Detector
from prefect_calibration.detectors.calibration.detector import CalibrationDetector
from prefect_calibration.detectors.discrimination import DiscriminationDetector
from prefect_calibration.detectors.early_warning import EarlyWarningDetector, EventsSoFar
from prefect_calibration.detectors.feed import (
    BadDayDetector,
    BadWindowDetector,
    EmptyDayDetector,
    EmptyWindowDetector,
)
from prefect_calibration.detectors.limits import LimitDetector
from prefect_calibration.detectors.new_version import NewVersionDetector
from prefect_calibration.detectors.shift import Distribution, ShiftDetector
from prefect_calibration.incidents.ledger import Ledger, combine_class_incidents, evidence_strength
from prefect_calibration.stats.stability import PSI, decile_edges, psi_estimate, score_histogram
from prefect_calibration.text.evidence import TOO_LITTLE_DATA, TextContext, reasons_for
from prefect_calibration.text.labels import STATUS_LABELS, lower_first
from prefect_calibration.text.status import open_incident_reminders
from prefect_calibration.timeline.days import DailyTimeline
from prefect_calibration.timeline.periods import Period, Timeline, usable_tally

_ROWS_FOR_ESTIMATES = 1000
_JUDGED_STATUSES = (*CALIBRATION_KINDS, "bad_data", "watch", "inconclusive", "ok")

WindowDetector = Callable[[Timeline, Ledger, dict[str, Any]], Detector[Timeline]]
FEED_DETECTORS: tuple[WindowDetector, ...] = (EmptyWindowDetector, BadWindowDetector)
"""The detectors of missing and bad data, which check every series.

A series that pools several model versions is checked by these detectors only.
"""
MODEL_DETECTORS: tuple[WindowDetector, ...] = (DiscriminationDetector, CalibrationDetector)
"""The detectors that test the scores of one model version, or of one of its classes."""
WINDOW_DETECTORS: tuple[WindowDetector, ...] = (*FEED_DETECTORS, *MODEL_DETECTORS, LimitDetector)
"""All the detectors of mature windows, in the order in which they run."""
DAY_DETECTORS: tuple[type[Detector[DailyTimeline]], ...] = (
    EmptyDayDetector,
    BadDayDetector,
    NewVersionDetector,
    ShiftDetector,
    EarlyWarningDetector,
)
"""All the detectors of recent days, in the order in which they run."""


class MulticlassDetector(Detector[Timeline]):
    """Combines the results of a multiclass model's classes into one result for a segment.

    Each class has already been tested separately. For the segment as a whole, this detector
    therefore replaces `DiscriminationDetector` and `CalibrationDetector`. The class with the worst
    verdict gives the status and the evidence.

    Args:
        results: Each class's verdicts and incidents for the same segment and windows.
    """

    def __init__(
        self,
        timeline: Timeline,
        ledger: Ledger,
        state: dict[str, Any] | None = None,
        *,
        results: Mapping[str, tuple[Sequence[Verdict], Sequence[Incident]]],
    ) -> None:
        super().__init__(timeline, ledger, state)
        self._incidents = {name: incidents for name, (_, incidents) in results.items()}
        self._verdicts: dict[Window, dict[str, Verdict]] = defaultdict(dict)
        for name, (verdicts, _) in results.items():
            for verdict in verdicts:
                if verdict.status in _JUDGED_STATUSES:
                    self._verdicts[verdict.window][name] = verdict

    def check(self, now: int) -> list[Detection]:
        period = self.timeline.periods[now]
        if not period.is_usable:
            return []
        combine_class_incidents(self.ledger, self.series.name, self._incidents, period.start)
        self._track_lost_outcomes(now)
        judged = self._verdicts[period.window]
        unjudged = [name for name in self._incidents if name not in judged]
        if not judged:
            return [Detection("too_few_events", Evidence(unjudged_classes=unjudged))]
        with_open_incident = {each.evidence.target for each in self.ledger.open_incidents()}

        def priority(name: str) -> tuple[int, bool, float]:
            verdict = judged[name]
            return (
                severity(verdict.status),
                name not in with_open_incident,
                -evidence_strength(verdict.evidence),
            )

        worst, *others = sorted(judged, key=priority)
        also_affected = [name for name in others if judged[name].status in CALIBRATION_KINDS]
        evidence = judged[worst].evidence
        evidence = evidence.updated(target=worst, also_in=also_affected, unjudged_classes=unjudged)
        status = judged[worst].status
        return [Detection("inconclusive" if unjudged and status == "ok" else status, evidence)]

    def _track_lost_outcomes(self, now: int) -> None:
        """Report missing outcomes once for the whole model, while any class reports them."""
        day = self.timeline.start_of(now)
        for incident in chain(*self._incidents.values()):
            is_open = incident.opened <= day < (incident.closed or date.max)
            if is_open and incident.subject == LOST_OUTCOMES_INDICATOR:
                self.open(now, "bad_data", incident.evidence)
                return
        self.close(now, LOST_OUTCOMES_INDICATOR)


def judge_timeline(
    timeline: Timeline,
    previous: Verdict | None = None,
    detectors: Sequence[WindowDetector] = WINDOW_DETECTORS,
) -> tuple[list[Verdict], list[Incident]]:
    """Run the detectors over each window of a timeline, and return the verdicts and incidents.

    Resuming after an earlier verdict gives the same results as judging from the start.

    Args:
        previous: The verdict after which to resume. The timeline then needs to start only
            `MAX_LOOK_BACK` windows before the first window that is to be judged.

    Returns:
        The new verdicts, and the incidents that were open after `previous` or have opened since.
    """
    rule, memory = timeline.rule, previous.memory if previous else {}
    ledger, state = Ledger.from_dict(rule, memory.get("open", {})), dict(memory.get("notes", {}))
    first_new = sum(each.window <= previous.window for each in timeline.periods) if previous else 0
    measured = [*timeline.periods[:first_new], *_with_psi(timeline, timeline.periods[first_new:])]
    metrics = {**timeline.reference.metrics, PSI: Estimate(0.0)}
    reference = replace(timeline.reference, metrics=metrics)
    timeline = replace(timeline, reference=reference, periods=measured)
    instances = [detector(timeline, ledger, state) for detector in detectors]

    verdicts = []
    for now, period in enumerate(measured[first_new:], first_new):
        if period.is_excluded:
            verdict = Verdict(period.window, "excluded", period.problems)
        else:
            verdict = _combine_detections(
                rule, period, [detection for each in instances for detection in each.check(now)]
            )
        reasons = list(verdict.reasons)
        if not period.is_usable:
            reasons += open_incident_reminders(ledger.open_incidents(), rule.cadence)
        memory = {"open": ledger.to_dict(), "notes": dict(state)}
        verdicts.append(
            _add_psi_to_verdict(replace(verdict, reasons=reasons, memory=memory), period)
        )
    return verdicts, ledger.incidents


def judge_reference(timeline: Timeline) -> list[Verdict]:
    """Return a verdict for each window of the reference, saying whether it is used or left out."""
    verdicts = []
    for period in _with_psi(timeline, timeline.reference.periods):
        status: WindowStatus = "reference"
        reasons = ["Part of the reference.", *filter(None, [period.exclusion])]
        if period.is_excluded:
            status, reasons = "excluded", list(period.problems)
        elif period.problems:
            left_out = "Left out of the reference, because the data failed the quality checks."
            status, reasons = "bad_data", [left_out, *period.problems]
        elif not len(period.tally):
            left_out = "Left out of the reference, because there are no predictions."
            status, reasons = "no_data", [left_out]
        verdicts.append(_add_psi_to_verdict(Verdict(period.window, status, reasons), period))
    return verdicts


def check_days(timelines: Sequence[DailyTimeline], ledger: Ledger) -> None:
    """Check the latest complete day of every series, and open and close incidents in the ledger."""
    now = len(timelines[0].periods) - 1
    for detector_class in DAY_DETECTORS:
        detectors = [detector_class(timeline, ledger) for timeline in timelines]
        detector_class.attribute_to_segments(
            {detector: detector.check(now) for detector in detectors}, now
        )


def combine_version_verdicts(
    pooled: Verdict, by_version: Mapping[str, tuple[int, Verdict]]
) -> Verdict:
    """Combine the verdicts of the model versions in use into one verdict for their pooled rows.

    The version with the worst problem gives the status and the evidence. If no version has a
    problem, the version with the most rows gives them.

    Args:
        pooled: The verdict on the pooled rows. It is returned unchanged if no version is in use.
        by_version: Each version's row count and verdict in the same window.
    """

    def priority(name: str) -> tuple[float, int]:
        rows, verdict = by_version[name]
        has_problem = verdict.status in (*CALIBRATION_KINDS, "watch")
        has_problem |= verdict.status == "bad_data" and rows >= MIN_GROUP_SIZE
        return severity(verdict.status) if has_problem else inf, -rows

    if not by_version:
        return pooled
    worst, *others = sorted(sorted(by_version), key=priority)
    statuses = {name: by_version[name][1].status for name in sorted(by_version)}
    worst_verdict = by_version[worst][1]
    reasons = [f"Version {worst}: {worst_verdict.reasons[0]}", *worst_verdict.reasons[1:]]
    reasons += [f"Version {name}: {lower_first(STATUS_LABELS[statuses[name]])}." for name in others]
    evidence = worst_verdict.evidence.updated(version=worst, versions=statuses)
    return replace(pooled, status=worst_verdict.status, reasons=reasons, evidence=evidence)


def _combine_detections(rule: AlarmRule, period: Period, detections: list[Detection]) -> Verdict:
    """Combine the detectors' results for one window into a verdict.

    The result with the worst status gives the verdict its status and evidence.
    """
    if not detections:
        return Verdict(period.window, "too_few_events", [TOO_LITTLE_DATA])
    detections = [
        each._replace(evidence=period.with_assumption(each.evidence))
        for each in sorted(detections, key=lambda each: severity(each.status))
    ]
    status, evidence = detections[0]
    all_evidence = [each.evidence for each in detections]
    if crossed := [each for each in all_evidence if isinstance(each, LimitEvidence) and each.bound]:
        evidence = evidence.updated(limits=crossed)
    with_detectable = next((each for each in all_evidence if each.detectable), None)
    if with_detectable and isinstance(evidence, LimitEvidence):
        evidence = evidence.updated(
            tolerance=with_detectable.tolerance, detectable=with_detectable.detectable
        )
    reasons = reasons_for(detections, TextContext(rule.family, rule.cadence, period.start))
    if period.exclusion:
        reasons.append(period.exclusion)
    return Verdict(period.window, cast(WindowStatus, status), reasons, evidence)


def _with_psi(timeline: Timeline, periods: Sequence[Period]) -> list[Period]:
    """Return the periods with the PSI of their scores added to their metrics."""
    reference = timeline.reference
    reference_tally = usable_tally(reference.periods or reference.stand_in_periods)
    edges = decile_edges(reference_tally)
    reference_counts = score_histogram(reference_tally, edges)
    # Without a reference period, the first windows stand in for one. Only the windows after them
    # get a PSI.
    start = date.min if reference.periods else date.max
    if reference.stand_in_periods and not reference.periods:
        start = reference.stand_in_periods[-1].window.end
    return [
        replace(
            period,
            metrics={
                **period.metrics,
                PSI: psi_estimate(score_histogram(period.tally, edges), reference_counts),
            },
        )
        if period.start >= start
        else period
        for period in periods
    ]


def _add_psi_to_verdict(verdict: Verdict, period: Period) -> Verdict:
    """Return the verdict with the period's PSI added to its evidence, if the period has a PSI.

    The PSI depends on the reference, so it is stored with the verdict and not with the panel.
    """
    psi = period.metrics.get(PSI)
    if psi is None or psi.value is None:
        return verdict
    return replace(verdict, evidence=verdict.evidence.updated(psi=psi.value))


def summarise_days(
    timelines: Sequence[DailyTimeline], delay_days: int, notes: list[str]
) -> RecentSummary:
    """Summarise the row counts, the PSI of the scores and the events of the recent days.

    The summary has a table by series and a table by day. The table by day describes the overall
    series, which contains every row. The table by series omits any other series that has fewer than
    ten rows.

    Args:
        timelines: The timeline of every series, with the overall series first.
        delay_days: The number of days that rows are assumed to take to reach the source.
        notes: Sentences that say which checks could not be made, and why.
    """
    overall = timelines[0]
    by_series = {each.series: each for each in timelines}
    versions = group_versions(by_series)
    first_recent = sum(day.start < overall.mature_before for day in overall.periods)
    days = overall.periods[first_recent:]
    ordinals = np.array([day.start.toordinal() for day in days], dtype=int)
    events_so_far = cache(EventsSoFar.of)
    score_distribution = cache(lambda timeline: Distribution(timeline, None))

    def version_timelines(series: Series) -> list[DailyTimeline]:
        return [by_series[each] for each in versions.get(series, [series])]

    def daily_events(series: Series) -> Floats | None:
        """Return a series' observed and expected events by day, summed over its model versions.

        The array has observed events in row 0 and expected events in row 1. The result is None if
        early warnings are not available for the series, because its events are then not counted.
        """
        counted = [so_far for each in version_timelines(series) if (so_far := events_so_far(each))]
        sums = np.zeros((2, len(days)))
        for so_far in counted:
            offsets = ordinals - so_far.first_day.toordinal()
            counts = np.array([so_far.count_test.counts, so_far.count_test.expected])
            sums[:, offsets >= 0] += counts[:, offsets[offsets >= 0]]
        return sums if counted else None

    def psi(series: Series, day_indexes: Sequence[int]) -> float | None:
        """Return the PSI between a series' scores on the given days and those in the reference.

        Of several model versions, the one with the most rows is used. The result is None if there
        are too few rows.
        """
        largest = max(
            version_timelines(series),
            key=lambda t: sum(t.periods[i].predictions for i in day_indexes),
        )
        counts = (
            score_distribution(largest).counts([largest.periods[i] for i in day_indexes])[1].sum(0)
        )
        return psi_estimate(counts, score_distribution(largest).reference_test.total).value

    segments = []
    for series, timeline in by_series.items():
        recent_days = timeline.periods[first_recent:]
        rows = sum(day.predictions for day in recent_days)
        bad = sum(day.bad_rows for day in recent_days)
        if rows >= MIN_GROUP_SIZE or series == OVERALL:
            last_week = [i for i, day in enumerate(recent_days, first_recent) if day.predictions][
                -7:
            ]
            event_counts = daily_events(series)
            totals = [None, None] if event_counts is None else event_counts.sum(1).tolist()
            segments.append(RecentSegment(series.name, rows, bad, psi(series, last_week), *totals))
    event_counts = daily_events(OVERALL)
    pairs = [(None, None)] * len(days) if event_counts is None else event_counts.T.tolist()
    by_day = [
        RecentDay(day.start, day.predictions, day.bad_rows, psi(OVERALL, [i]), *pair)
        for i, (day, pair) in enumerate(zip(days, pairs, strict=True), first_recent)
    ]
    end = overall.last_day + DAY
    newest = max((day.start for day in overall.periods if day.predictions), default=None)
    start = days[0].start if days else end
    summary = RecentSummary(overall.today, start, end, delay_days, newest, segments, by_day, notes)
    if not (scored := [day for day in days if day.predictions]):
        return summary
    # The estimates describe the latest week, or as many more days as it takes to have enough rows.
    latest_rows = np.cumsum([day.predictions for day in reversed(scored)])
    first = scored[-max(int(latest_rows.searchsorted(_ROWS_FOR_ESTIMATES)) + 1, 7) :][0].start
    expected, reference = overall.performance_since(first)
    return replace(
        summary,
        expected=expected,
        expected_from=first if expected else None,
        reference_metrics=reference,
    )
