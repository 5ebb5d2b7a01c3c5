"""Runs the detectors on the recent days, whose windows are not yet mature.

The resulting incidents and their findings are stored in one transaction.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import date, datetime
from functools import cache, partial

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.sections import exclusion_effect
from prefect_calibration.core.evidence import Ending
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.serialization import to_plain
from prefect_calibration.core.series import ALL, Series
from prefect_calibration.core.windows import DAY, Window, window_of
from prefect_calibration.detectors.run import check_days, summarise_days
from prefect_calibration.engine.incidents import record_recent_incidents
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.recent_reads import (
    RecentDays,
    calibrated_since,
    why_no_early_warnings,
)
from prefect_calibration.engine.recent_references import DailyReferences
from prefect_calibration.engine.recent_versions import is_replaced, served_versions
from prefect_calibration.incidents.ledger import Ledger
from prefect_calibration.registry.records import Activation
from prefect_calibration.sources.survey import SourceSummary
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.timeline.days import (
    DailyTimeline,
    EventReference,
    cannot_recalibrate_days,
    day_periods,
    events_of,
    latest_recording_lag,
    outcomes_may_be_revised,
)
from prefect_calibration.timeline.expected import PerformanceEstimator


def watch_recent(
    job: Job, as_of: datetime, extent: SourceSummary, since: date | None
) -> list[Finding]:
    """Read the recent days, open and close their incidents, and return the queued findings.

    Args:
        extent: The summary of the whole source, which gives its first and last day.
        since: The day from which the user asked for the stored days to be replaced, if any.
    """
    if extent.first_day is None or extent.last_day is None:
        return []
    recent = RecentDays(job, as_of, extent.first_day, extent.last_day)
    recent.memory["readable"] = to_plain(extent.readable)
    if recent.is_superseded(recent.memory):
        return []
    if not recent.has_no_days:
        recent.read(since)
    if (findings := _run_detectors(recent, may_warn=False)) is None:
        # An early warning is about to open. Older days are re-read only in rotation, so they are
        # all read now in case some are stale.
        recent.read(recent.span.start)
        findings = _run_detectors(recent, may_warn=True)
    return findings or []


def _run_detectors(recent: RecentDays, *, may_warn: bool) -> list[Finding] | None:
    """Run the detectors on the recent days, store the results, and return the queued findings.

    If an early warning would open and `may_warn` is false, store nothing and return None. The
    caller can then read all the days again, to make sure that the warning is not due to stale data.
    """
    with recent.job.writing() as stored:
        if recent.is_superseded(stored.days.saved_state()):
            return []
        ledger = Ledger(AlarmRule.for_monitor(recent.monitor), stored.verdicts.incidents())
        _close_unwatched(recent, ledger)
        summary = None
        if not recent.has_no_days:
            timelines = _build_timelines(recent, stored, ledger)
            check_days(timelines, ledger)
            if not may_warn and any(not each.id for each in ledger.open_incidents("early")):
                return None
            summary = summarise_days(
                timelines, recent.memory["delay"], _skipped_check_notes(recent, timelines[0])
            )
            summary = replace(summary, versions=served_versions(recent.series, recent.latest_days))
            if any(each.evidence.has_broken_scores for each in ledger.open_incidents("shift")):
                summary = replace(summary, expected={}, expected_from=None, reference_metrics={})
        if not recent.has_no_days or "today" in recent.memory:
            recent.save(stored, summary)
        return record_recent_incidents(recent.job, stored, ledger)


def _close_unwatched(recent: RecentDays, ledger: Ledger) -> None:
    """Close the open incidents of recent days that the monitor can no longer check.

    An incident is closed in any of these cases:

    - Its segment has been removed from the settings.
    - Its days are now excluded, or lie after the monitor's last day (the `until` setting).
    - It is a shift or an early warning, and no recent days remain because all the days before
      `until` have matured.
    - It is a shift in a model version that has been replaced.
    """
    monitor, all_series = recent.monitor, recent.series
    series_by_name = {series.name: series for series in all_series}
    days = [] if recent.has_no_days else recent.complete_days
    last_day = days[-1].day if days else recent.today - DAY
    served = served_versions(all_series, days)
    for incident in ledger.open_incidents():
        if not incident.is_recent:
            continue
        series = series_by_name.get(incident.segment)
        opening_day = Window(incident.opened, incident.opened + DAY)
        exclusion = (
            exclusion_effect(monitor.exclude, series, opening_day, all_series) if series else None
        )
        if series is None:
            ledger.close(incident, last_day, Ending("segment_unlisted"))
        elif exclusion and not (exclusion.remaining_segments and incident.kind == "no_data"):
            ledger.close(incident, last_day, Ending("excluded", subject=exclusion.reason))
        elif incident.since >= (monitor.until or date.max):
            ledger.close(incident, last_day, Ending("after_until"))
        elif recent.has_no_days and incident.kind in ("shift", "early"):
            ledger.close(incident, last_day, Ending("matured"))
        elif incident.kind == "shift" and is_replaced(series, served, days):
            ending = Ending("version_replaced")
            ledger.close(incident, last_day, ending, version=series.version, replaced_by=served[0])


def _build_timelines(
    recent: RecentDays, stored: StoreTransaction, ledger: Ledger
) -> list[DailyTimeline]:
    """Build the daily timeline of every series. The first timeline is that of all rows."""
    monitor, reader, all_series = recent.monitor, recent.reader, recent.series
    failed_starts = {
        start for start, check in stored.verdicts.checks().items() if ALL in check.problems
    }
    reference_days = reader.during(recent.daily_reference) if recent.has_reference else []
    reference_days = [
        day
        for day in reference_days
        if window_of(day.day, monitor.window).start not in failed_starts
    ]
    complete_days = recent.complete_days
    read_days = reader.during(recent.span)
    accepted_days = reader.during(recent.accepted_shift)

    registry = stored.decisions.load_registry()
    live = None if monitor.predictions.version else registry.live_on(recent.today)
    activations_for = cache(registry.as_of(recent.today).activations_for)
    # With model versions or classes, a pooled series mixes several kinds of score. Only the series
    # of each version or class has scores of its own.
    single_model_series = {each for each in all_series if each.model or each.target} or set(
        all_series
    )
    event_references = (
        _event_references(recent, single_model_series, activations_for) if complete_days else {}
    )
    rule = AlarmRule.for_monitor(monitor, segments=len({each.segment for each in event_references}))
    class_counts = Counter(replace(each, target=None) for each in event_references)
    # A table that is loaded only after the outcomes are known can give no early sign.
    is_prompt = recent.memory["delay"] <= max(monitor.outcomes.delay.days - 2, 2)

    references = DailyReferences(recent, stored, reference_days, ledger.incidents)
    served = served_versions(all_series, complete_days)
    timelines: list[DailyTimeline] = []
    estimator = PerformanceEstimator(timelines, references.tally)

    def timeline(series: Series) -> DailyTimeline:
        periods = partial(day_periods, monitor, series, present=all_series)
        is_in_use = not is_replaced(series, served, complete_days)
        is_new_version = is_in_use and series.is_overall and references.lacks_version(series)
        budget = rule.false_alarms_per_year / (class_counts[replace(series, target=None)] or 1)
        return DailyTimeline(
            replace(rule, false_alarms_per_year=budget),
            series,
            references.reference(series),
            periods(complete_days),
            monitor=monitor,
            today=recent.today,
            mature_before=recent.mature_before,
            is_loaded_promptly=is_prompt or monitor.predictions.delay is not None,
            is_in_use=is_in_use,
            has_own_scores=series in single_model_series,
            activations=activations_for(series.version),
            live_recalibration=live.number if live else None,
            bins=recent.bins,
            accepted_shift_days=periods(accepted_days),
            suite_failures=recent.suite_failures.get(series.name),
            events=events_of(read_days if series in event_references else [], series),
            event_reference=event_references.get(series),
            calibrated_since=partial(calibrated_since, recent.job, stored, series),
            with_features=lambda: timelines[
                all_series.index(Series(series.segment, series.column))
            ],
            performance_since=partial(estimator.since, series),
            predecessors=partial(references.predecessors, series) if is_new_version else None,
        )

    timelines += map(timeline, all_series)
    return timelines


def _event_references(
    recent: RecentDays,
    single_model_series: Iterable[Series],
    activations_for: Callable[[str | None], list[Activation]],
) -> dict[Series, EventReference]:
    """Return, by series, what early warnings need to work out how many events to expect so far.

    A series that cannot have early warnings is left out.

    Args:
        activations_for: A function that takes a model version, and returns each time that one of
            its recalibrations went live or was rolled back.
    """
    if (profiles := recent.event_profiles) is None:
        return {}
    monitor, lag = recent.monitor, latest_recording_lag(recent.reader.during(recent.span))
    references = {
        each: profiles.reference_for(
            monitor, each, recent.daily_reference.end, activations_for(each.version), lag
        )
        for each in single_model_series
    }
    return {series: reference for series, reference in references.items() if reference}


def _skipped_check_notes(recent: RecentDays, overall: DailyTimeline) -> list[str]:
    """Return notes that tell the user which checks of recent days are off or limited, and why."""
    monitor, profiles, notes = recent.monitor, recent.event_profiles, []
    if not overall.reference.periods:
        notes.append("Shifts are checked only after the reference period has ended.")
    if reason := why_no_early_warnings(monitor):
        notes.append(f"There are no early warnings, as {reason}.")
    elif not (profiles and profiles.by_series):
        basis = "mature windows" if recent.validation_set else "a mature reference"
        notes.append(f"Early warnings need {basis} with 50 events that have a time.")
    elif cannot_recalibrate_days(monitor, overall.activations):
        notes.append(
            "With a live recalibration by class or group, early warnings need logged: corrected."
        )
    elif outcomes_may_be_revised(monitor):
        notes.append(
            "Amounts may yet be revised upwards, so a warning is given only if the total is "
            "too high."
        )
    elif profiles.lag is None:
        has_horizon = monitor.family.has_events and not monitor.predictions.classes
        notes.append(
            "Too few events could mean slow recording, so a warning is given only for too many. "
            "To be warned of both, set outcomes.time and also "
            f"outcomes.recorded{' or outcomes.within' if has_horizon else ''}."
        )
    return notes
