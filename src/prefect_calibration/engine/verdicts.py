"""Chooses the reference and judges the new or changed windows, in one transaction."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cache, partial

from prefect_calibration.config import Monitor
from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.monitor import mature_before
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.evidence import Ending
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import ALL, OVERALL, Series
from prefect_calibration.core.verdicts import Incident, Verdict, WindowStatus
from prefect_calibration.core.window_data import QualityResult
from prefect_calibration.core.windows import Window, span_json
from prefect_calibration.detectors.calibration.detector import adapt_state_to_new_reference
from prefect_calibration.detectors.look_back_sums import MAX_LOOK_BACK
from prefect_calibration.detectors.run import (
    FEED_DETECTORS,
    MODEL_DETECTORS,
    WINDOW_DETECTORS,
    MulticlassDetector,
    WindowDetector,
    combine_version_verdicts,
    judge_reference,
    judge_timeline,
)
from prefect_calibration.engine.incidents import record_incidents
from prefect_calibration.engine.job import Job
from prefect_calibration.errors import InputError
from prefect_calibration.incidents.ledger import Ledger
from prefect_calibration.incidents.notifications import incident_findings
from prefect_calibration.recalibration.approval import check_settings
from prefect_calibration.results.comparison import comparison_findings
from prefect_calibration.text.formatting import format_span
from prefect_calibration.timeline.periods import (
    Period,
    Reference,
    SegmentTimelines,
    Timeline,
    choose_reference,
    reference_problem,
)
from prefect_calibration.timeline.windows import ReferenceRows, TimelineBuilder, is_in_use


def resolve_reference(
    monitor: Monitor, timelines: TimelineBuilder, pinned: Window | None
) -> Window | None:
    """Return the span of the reference, or None if more windows must mature to complete it.

    The span comes from the `reference` setting, or else from `pinned`, or else is chosen from the
    first usable windows. Perfect calibration and a validation set need no windows, so for them the
    result is an empty span at the start of the first window.

    Args:
        pinned: The reference that an earlier run stored, if any.

    Raises:
        InputError: The reference cannot be used.
    """
    if monitor.reference is PERFECT or monitor.validation_set is not None:
        if not pinned and (reason := why_most_failed(timelines.periods(OVERALL, timelines.span))):
            raise InputError(reason)
        return Window(timelines.span.start, timelines.span.start)
    rule = AlarmRule.for_monitor(monitor)
    span = (
        Window(monitor.reference.start, monitor.reference.before) if monitor.reference else pinned
    )
    if span is None:
        _refuse_purged_reference(timelines)
        periods = timelines.periods(OVERALL, timelines.span)
        chosen = choose_reference(rule, periods)
        if chosen is None and (reason := why_most_failed(periods)):
            raise InputError(reason)
        if chosen is None:
            _refuse_excluded_reference(rule, timelines)
        return chosen
    if timelines.span.end < span.end:
        return None
    periods = timelines.periods(OVERALL, span)
    if problem := reference_problem(rule, periods):
        raise InputError(why_most_failed(periods) or problem)
    return span


def _refuse_purged_reference(timelines: TimelineBuilder) -> None:
    """Raise an error if the rows of the monitor's earlier reference are gone from the source.

    Some changes of settings make the monitor read its windows again and choose a reference afresh.
    If the old rows have been purged, it would choose later windows, in which the model may already
    have drifted. The error asks the user to choose the reference instead.
    """
    for earlier in timelines.stored.verdicts.references_of_all_histories():
        if earlier.end <= timelines.span.start:
            raise InputError(
                "reference: these settings need the windows read again, and the source no longer "
                f"holds the reference, from {earlier.start} before {earlier.end}. Undo the edit, "
                "or set reference to a period that you trust."
            )


def _refuse_excluded_reference(rule: AlarmRule, timelines: TimelineBuilder) -> None:
    """Raise an error if the `exclude` setting is the only reason why no reference can be chosen.

    Without this error, adding an exclusion could silently stop a working monitor from judging.
    """
    if not timelines.monitor.exclude:
        return
    tallies = timelines.stored.windows.tallies(timelines.span, OVERALL)
    unexcluded_periods = [
        Period(item.window, tallies[start], timelines.checks[start].problems.get(ALL, ()))
        for item in timelines.windows_in(timelines.span)
        if (start := item.window.start) in tallies
    ]
    if choose_reference(rule, unexcluded_periods):
        raise InputError(
            "exclude: it leaves too few windows or events for a reference. Shorten what is "
            "excluded, set reference to a later period and wait for it, or set reference: perfect."
        )


def why_most_failed(periods: Sequence[Period]) -> str | None:
    """Return an error message if most windows failed the quality checks, or else None.

    The message quotes one window that failed for the commonest reason, since that is the problem to
    fix first. Empty and excluded windows are not counted.
    """
    non_empty = [p for p in periods if (len(p.tally) or p.problems) and not p.is_excluded]
    failed = {period.window.start: period.problems for period in non_empty if period.problems}
    if 2 * len(failed) <= len(non_empty):
        return None
    prefix_counts = Counter(reasons[0].partition(":")[0] for reasons in failed.values())
    commonest = prefix_counts.most_common(1)[0][0]
    start = next(start for start, reasons in failed.items() if reasons[0].startswith(commonest))
    return (
        f"There is no usable reference: {len(failed)} of {len(non_empty)} windows failed the "
        f"quality checks. In the one from {start}: {' '.join(failed[start])}"
    )


def reference_panels(
    monitor: Monitor, timelines: TimelineBuilder, span: Window
) -> dict[str, Panel]:
    """Return, by series name, the panel of each series that has rows in the reference.

    The reference is the latest validation set if there is one, and otherwise the windows of `span`.
    """
    pooled = {series.name: timelines.pooled_tally(series, span) for series in timelines.first_seen}
    for sums in timelines.validation_sets[-1:]:
        pooled = {
            series.name: sums.tally(series, timelines.first_versions)
            for series in timelines.first_seen
        }
    tallies = {name: tally for name, tally in pooled.items() if len(tally)}
    panels = monitor.family.panels(list(tallies.values()), monitor.thresholds)
    return dict(zip(tallies, panels, strict=True))


def verdicts_without_reference(
    timelines: TimelineBuilder, series: Series, span: Window
) -> list[Verdict]:
    """Return verdicts for the windows in `span`, when there is no reference to judge them by.

    Each verdict says only that the window has bad data, is excluded, is empty, is part of the
    reference, or is waiting for a reference.
    """
    reference = timelines.monitor.reference
    waiting_reason = "There is no usable reference to compare this window with."
    if reference is None:
        waiting_reason += " One will be chosen once enough outcomes have arrived."
    verdicts = []
    for stored_window in timelines.windows_in(span):
        period = timelines.period(series, stored_window)
        status: WindowStatus = "too_few_events"
        reasons: Sequence[str] = [waiting_reason]
        if period.problems:
            status, reasons = "excluded" if period.is_excluded else "bad_data", period.problems
        elif not period.predictions:
            status, reasons = "no_data", ["There are no predictions in this window."]
        elif reference and period.window.end <= reference.before:
            status, reasons = "reference", ["This window is part of the reference."]
        verdicts.append(Verdict(period.window, status, reasons))
    return verdicts


def judge_windows(job: Job, checks: Mapping[date, QualityResult]) -> list[Finding] | None:
    """Judge the windows whose data or quality results have changed, and all later windows.

    If there is no reference yet, one is chosen first. If a changed window lies in or before the
    reference, the reference is first checked to be still usable.

    Args:
        checks: The results of the quality checks, by window start.

    Returns:
        The findings that were queued. If another run has revised a window since `checks` were made,
        nothing is judged and the result is None.
    """
    monitor = job.monitor
    with job.writing() as stored:
        timelines, verdict_store = job.timeline_builder(stored, checks), stored.verdicts
        check_settings(timelines.registry, monitor)
        if not timelines.are_checks_current:
            return None
        stored_checks = verdict_store.checks()
        changed = {
            start: check for start, check in checks.items() if stored_checks.get(start) != check
        }
        if not changed:
            return []
        pinned = verdict_store.reference()
        if pinned and min(changed) >= pinned.end:
            verdict_store.save_checks(changed)
            if timelines.validation_sets:
                # The set may have changed, or a series that it describes may have appeared.
                verdict_store.save_reference_panels(reference_panels(monitor, timelines, pinned))
            return judge_from(job, timelines, pinned, min(changed))
        try:
            reference = resolve_reference(monitor, timelines, pinned)
        except InputError:
            # Commit before raising, so that users can see the windows and their problems. With a
            # pinned reference nothing is saved, so that the earlier verdicts survive.
            if not pinned:
                _save_verdicts_without_reference(timelines)
                stored.connection.commit()
            raise
        verdict_store.save_checks(changed)
        if reference is None:
            _save_verdicts_without_reference(timelines)
            return record_incidents(job, timelines, [], {}, date.max)
        verdict_store.save_reference(reference, reference_panels(monitor, timelines, reference))
        if reference != pinned and not timelines.validation_sets:
            reference_name = (
                "perfect calibration" if monitor.reference is PERFECT else format_span(reference)
            )
            reason = f"The reference is {reference_name}."
            stored.decisions.add(
                Decision("reference", reference.end, reason, details=span_json(reference))
            )
        return judge_from(job, timelines, reference, timelines.span.start, is_first=not pinned)


def remove_immature_verdicts(job: Job) -> None:
    """Remove the verdicts on windows that are no longer mature, or lie after the `until` setting.

    This is needed after `outcomes.delay` or `until` is edited, or the system clock is put back.
    Incidents that opened in those windows are withdrawn, and incidents that closed in them are
    reopened. Findings about these changes are queued in the outbox.
    """
    with job.writing() as stored:
        verdict_store = stored.verdicts
        cutoff = max(mature_before(job.monitor), verdict_store.reference_start)
        if (verdict_store.latest_start() or date.min) < cutoff:
            return
        verdict_store.retract_verdicts_from(cutoff)
        registry = stored.decisions.load_registry()
        if (registry.last_examined or date.min) >= cutoff:
            rewound = replace(registry.with_note(None), last_examined=verdict_store.latest_start())
            stored.decisions.save_registry(registry, rewound)
        findings = incident_findings(
            verdict_store.incidents(), stored.outbox.latest_findings(), date.max
        )
        stored.outbox.add(findings, muted=not job.alerts)
    job.host.log.warning(f"The windows from {cutoff} on are no longer judged.")


def _save_verdicts_without_reference(timelines: TimelineBuilder) -> None:
    """Store a placeholder verdict for every window of every series, while there is no reference."""
    verdict_store = timelines.stored.verdicts
    verdict_store.drop_other_segments([series.name for series in timelines.first_seen])
    for series in timelines.first_seen:
        spans = timelines.judged_spans(series)
        verdicts = [
            each for span in spans for each in verdicts_without_reference(timelines, series, span)
        ]
        verdict_store.replace_verdicts(series.name, date.min, verdicts)


def judge_from(
    job: Job, timelines: TimelineBuilder, reference: Window, start: date, *, is_first: bool = False
) -> list[Finding]:
    """Judge every series from the day `start` onwards, store the results, and queue findings.

    Args:
        is_first: Whether the monitor has only just got its reference. If so, only the incidents
            that are still open are announced.

    Returns:
        The findings that were queued.
    """
    verdict_store = timelines.stored.verdicts
    # A first run treats all windows as old, so it announces only the incidents that are still open.
    previously_judged = date.max if is_first else verdict_store.latest_start() or date.max
    judging = _JudgingPass(timelines, reference, start)
    verdict_store.drop_other_segments([series.name for series in timelines.first_seen])
    incidents: list[Incident] = []
    judged_after: dict[str, date] = {}
    for series in timelines.first_seen:
        results = judging.results(series)
        verdict_store.replace_verdicts(series.name, results.after, results.verdicts)
        verdict_store.replace_corrected(series.name, results.after, results.corrected)
        judged_after[series.name] = results.after
        if not series.target:
            # The incidents of a class are not stored, because those of its segment stand for them.
            incidents += results.incidents
    return record_incidents(job, timelines, incidents, judged_after, previously_judged)


@dataclass
class _SeriesResults:
    """Holds the results of judging one series, before they are stored.

    They replace the series' stored results for every window that starts after the day `after`.

    Attributes:
        after: The start of the last window whose stored results are kept, or `date.min` if none are
            kept.
        corrected: The panels that had to be computed again, by window start, because a
            recalibration applies to the window or some of its rows are excluded.
    """

    after: date
    verdicts: list[Verdict] = field(default_factory=list)
    corrected: dict[date, Panel] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)


class _JudgingPass:
    """Judges each series once, resuming from the series' last verdict before the day `start`.

    Call `results(series)` to judge a series. The results are cached, because a series' verdicts can
    depend on the verdicts on its classes or model versions.
    """

    def __init__(self, timelines: TimelineBuilder, reference: Window, start: date) -> None:
        self.timelines, self.monitor, self.reference = timelines, timelines.monitor, reference
        self.rule = _alarm_rule(timelines)
        unchanged_windows = [
            item.window for item in timelines.windows_in(Window(reference.end, start))
        ]
        self.after = unchanged_windows[-1].start if unchanged_windows else date.min
        # No look-back of a new verdict reaches a window before this day.
        self.pooled_from = (
            unchanged_windows[-MAX_LOOK_BACK - 1 :][0].start if unchanged_windows else date.min
        )
        latest = (
            timelines.stored.verdicts.verdicts(unchanged_windows[-1]) if unchanged_windows else {}
        )
        self.previous = {name: verdicts[0] for name, verdicts in latest.items()}
        self.results = cache(self._judge_series)
        self._reference_spans = cache(timelines.reference_spans)
        self._segments = cache(self._build_segment_timelines)

    def _judge_series(self, series: Series) -> _SeriesResults:
        """Judge one series. A model version's series is judged only while the version is in use."""
        in_use, previous = self.timelines.judged_spans(series), self.previous.get(series.name)
        is_resumed = previous or (series.version and not is_in_use(in_use, self.after))
        results = _SeriesResults(self.after if is_resumed else date.min)
        if results.after == date.min:
            verdicts = self._verdicts_through_reference(series)
            results.verdicts += [v for v in verdicts if is_in_use(in_use, v.window.start)]
        for span in in_use:
            if span.end > results.after:
                # A model version that comes back into use starts without its earlier state.
                self._judge_span(series, span, results, previous if self.after in span else None)
        if self._pools_versions(series):
            results.verdicts = self._with_version_verdicts(series, results.verdicts)
        return results

    def _verdicts_through_reference(self, series: Series) -> list[Verdict]:
        """Return a series' verdicts on the windows before the reference and within it."""
        before = verdicts_without_reference(
            self.timelines, series, Window(date.min, self.reference.start)
        )
        reference = Reference(self.timelines.periods(series, self.reference))
        return before + judge_reference(Timeline(self.rule, series, reference, []))

    def _judge_span(
        self, series: Series, in_use: Window, results: _SeriesResults, last_verdict: Verdict | None
    ) -> None:
        """Judge a series over the span `in_use`, and add the verdicts and incidents to `results`.

        Args:
            last_verdict: The previous window's verdict, which holds the detectors' saved state, or
                None to start afresh.
        """
        incidents = Ledger.from_dict(
            self.rule, last_verdict.memory.get("open", {}) if last_verdict else {}
        ).incidents
        earliest = self.pooled_from if results.after > date.min else date.min
        for applies_to, reference in self._reference_spans(series.overall, self.reference).items():
            span = Window(
                max(in_use.start, applies_to.start, earliest), min(in_use.end, applies_to.end)
            )
            if span.is_empty or (last_verdict and last_verdict.window.end >= span.end):
                continue
            segments = self._segments(series.overall, reference, applies_to)
            timeline = self.timelines.timeline(self.rule, series, reference, span, segments)
            periods, corrected = self.timelines.with_metrics(
                series, timeline.periods, results.after
            )
            if last_verdict and last_verdict.window.end == applies_to.start:
                last_verdict = replace(
                    last_verdict, memory=adapt_state_to_new_reference(last_verdict.memory)
                )
            timeline = replace(timeline, periods=periods)
            verdicts, new_incidents = judge_timeline(
                timeline, last_verdict, self._detectors(series)
            )
            incidents = [each for each in incidents if each.closed] + new_incidents
            last_verdict = verdicts[-1] if verdicts else last_verdict
            results.verdicts += verdicts
            results.corrected |= corrected
        results.incidents += self._finish_version_incidents(series, incidents, in_use.end)

    def _detectors(self, series: Series) -> Sequence[WindowDetector]:
        """Return the detectors to run on a series.

        A series that pools model versions is tested only for missing and bad data. A series that
        pools the classes of a multiclass model has no calibration tests of its own. It gets a
        detector that combines the results of the separate classes instead.
        """
        if self._pools_versions(series):
            return FEED_DETECTORS
        if series.target:
            return *FEED_DETECTORS, *MODEL_DETECTORS
        by_class = {}
        for label, _ in self.monitor.predictions.classes:
            class_results = self.results(series.with_model_of(Series(target=label)))
            by_class[label] = class_results.verdicts, class_results.incidents
        if not by_class:
            return WINDOW_DETECTORS
        others = (each for each in WINDOW_DETECTORS if each not in MODEL_DETECTORS)
        return partial(MulticlassDetector, results=by_class), *others

    def _pools_versions(self, series: Series) -> bool:
        """Return whether a series combines the rows of all the monitor's model versions."""
        return bool(self.monitor.predictions.version) and not series.version

    def _build_segment_timelines(
        self, overall: Series, reference: ReferenceRows, applies_to: Window
    ) -> SegmentTimelines:
        """Return the timelines of all the segments of one model and class.

        Args:
            applies_to: The span whose windows are judged against `reference`.
            overall: The series of the segment `all` for that model and class.
        """
        span = Window(max(applies_to.start, self.pooled_from), applies_to.end)
        timeline_of = partial(self.timelines.timeline, self.rule, reference=reference, span=span)
        return SegmentTimelines([overall, *self.timelines.segments_of(overall)], timeline_of)

    def _with_version_verdicts(self, series: Series, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Add calibration results to the verdicts of a series that pools model versions.

        `verdicts` come only from the tests for missing and bad data. If a window after the
        reference passed those tests, its verdict is replaced by a combination of the separate model
        versions' verdicts on that window.
        """
        row_counts = {item.window: item.row_counts for item in self.timelines.windows}
        by_window: dict[Window, dict[str, tuple[int, Verdict]]] = defaultdict(dict)
        for version_series in self.timelines.versions_of(series):
            for verdict in self.results(version_series).verdicts:
                rows = row_counts[verdict.window].predictions_in(version_series)
                by_window[verdict.window][str(version_series.version)] = rows, verdict
        return [
            combine_version_verdicts(each, by_window[each.window])
            if each.status == "too_few_events" and each.window.start >= self.reference.end
            else each
            for each in verdicts
        ]

    def _finish_version_incidents(
        self, series: Series, incidents: list[Incident], end: date
    ) -> list[Incident]:
        """Label each incident with its model version, and close it if that version was replaced.

        Args:
            end: The day on which the model version was replaced, or `date.max` if it is still in
                use.
        """
        if not series.version:
            return incidents
        ledger = Ledger(
            self.rule, (each.with_evidence(version=series.version) for each in incidents)
        )
        if end < date.max and ledger.open_incidents():
            serving = self.timelines.versions_in_use(
                end, series.served
            ) or self.timelines.versions_in_use(end)
            ending = Ending(
                "version_replaced", subject=None if series.is_overall else series.segment
            )
            for incident in ledger.open_incidents():
                ledger.close(incident, end, ending, replaced_by=serving[0] if serving else None)
        return ledger.incidents


def _alarm_rule(timelines: TimelineBuilder) -> AlarmRule:
    """Build the detectors' settings, with the false-alarm budget divided among the series.

    For a multiclass model, the budget is first divided equally among the classes. Each class's part
    is then shared among its segments.
    """
    monitor, segments = timelines.monitor, timelines.segments_of(OVERALL)
    # Without reference windows, a segment shares the budget from its own first window.
    in_reference = {} if timelines.validation_sets else timelines.reference_panels
    new_segment_days = [
        timelines.first_seen[each] for each in segments if each.name not in in_reference
    ]
    rule = AlarmRule.for_monitor(
        monitor,
        segments=1 + len(segments) - len(new_segment_days),
        new_segment_days=new_segment_days,
    )
    class_count = len(monitor.predictions.classes) or 1
    return replace(rule, false_alarms_per_year=rule.false_alarms_per_year / class_count)


def compare_models(job: Job) -> None:
    """Queue findings on whether a new model version fixed an incident, or a challenger is better.

    Each finding is queued only once.
    """
    with job.writing() as stored:
        findings = list(comparison_findings(stored, stored.outbox.latest_findings()))
        stored.outbox.add(findings, muted=not job.alerts)
    for finding in findings:
        job.host.log.info(finding.text)
