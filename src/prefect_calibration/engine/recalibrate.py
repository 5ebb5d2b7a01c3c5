"""Stores the decisions about recalibrations, such as proposing, approving or rolling one back.

One transaction stores a decision, the verdicts that it changes, and the findings about it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from itertools import chain
from typing import cast

from prefect_calibration.core.decisions import RecalibrationState
from prefect_calibration.core.series import SegmentNames
from prefect_calibration.core.windows import ALL_TIME, Window
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.verdicts import judge_from
from prefect_calibration.errors import CalibrationError
from prefect_calibration.incidents.notifications import (
    recalibration_findings,
    replaced_incident_findings,
)
from prefect_calibration.recalibration.history import ModelHistory
from prefect_calibration.recalibration.lifecycle import ProposalRequest, advance_lifecycle
from prefect_calibration.registry.records import Registry
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.text.labels import RECALIBRATION_STATE_LABELS
from prefect_calibration.timeline.windows import TallyCache, TimelineBuilder

MAX_EXACT_VALUES = 2_000_000
"""The most rows that are read for a trial's exact figures, divided by the squared class count."""
MAX_WINDOW_LENGTH = timedelta(days=366)
"""The maximum length of a window under any settings.

The window that contains a given day starts at most this long before that day.
"""


def is_recalibration_due(job: Job, today: date) -> bool:
    """Return whether the judged windows call for a decision about a recalibration.

    An example is fitting a candidate because drift was found. If no decision is due, the windows
    are recorded as examined, so that the next run does not consider them again.
    """
    with job.writing() as stored:
        timelines = job.timeline_builder(stored)
        before = timelines.registry
        after = advance_lifecycle(before, job.monitor, ModelHistory(timelines), today)
        if after.decisions != before.decisions:
            return True
        stored.decisions.save_registry(before, after)
    if after.note and after.note != before.note:
        job.host.log.info(f"Recalibration: {after.note}")
    return False


def advance_recalibration(job: Job, today: date, request: ProposalRequest | None) -> bool:
    """Make and store the recalibration decisions that the judged windows call for.

    When a recalibration goes live or is rolled back, windows are judged again, and new incidents
    may open. If the monitor has features, the next decision depends on the causes of those
    incidents, so this function stops early.

    Returns:
        Whether it stopped early. If so, the caller must search for causes and then call it again.
    """
    with _decision_transaction(job) as stored:
        has_switched = True
        while has_switched:
            timelines = job.timeline_builder(stored)
            history = ModelHistory(timelines, None, partial(_read_exactly, job, timelines))
            updated = advance_lifecycle(timelines.registry, job.monitor, history, today, request)
            has_switched = _apply_decisions(job, stored, timelines.registry, updated)
            if has_switched and job.monitor.features:
                return True
    return False


def record_decision(job: Job, decide: Callable[[Registry], Registry]) -> None:
    """Store a person's decision, such as an approval, and judge any affected windows again.

    Args:
        decide: A function that returns the registry with the decision added.
    """
    with _decision_transaction(job) as stored:
        registry = stored.decisions.load_registry()
        _apply_decisions(job, stored, registry, decide(registry))


def _read_exactly(job: Job, timelines: TimelineBuilder, span: Window) -> TallyCache | None:
    """Read the windows of a trial from the source again, with a cell for each distinct score.

    Returns:
        Their tallies, or None if they are too large, cannot be read, or have changed in the source.
    """
    source, windows, cache = job.source, timelines.windows_in(span), TallyCache()
    class_count = len(job.monitor.predictions.classes) or 1
    if sum(each.row_counts.predictions for each in windows) * class_count**2 > MAX_EXACT_VALUES:
        return None
    source.names = SegmentNames(timelines.stored.windows.series.values())
    source.group_bins = timelines.stored.feature_bins.group_bins()
    try:
        sizes = chain(*source.batches([each.window for each in windows]))
        window_data = source.read([replace(size, grids=()) for size in sizes])
    except CalibrationError:
        return None
    for stored, data in zip(windows, window_data, strict=True):
        counts = [(each.usable, each.events) for each in (stored.row_counts, data.row_counts)]
        if counts[0] != counts[1]:
            return None
        for series, tally in data.tallies.items():
            cache.put(series, data.window.start, stored.revision, tally, is_required=True)
    return cache


@contextmanager
def _decision_transaction(job: Job) -> Iterator[StoreTransaction]:
    """Open a transaction for recalibration decisions, and queue their findings when it ends."""
    job.store.require_a_run()
    with job.writing() as stored:
        before = stored.decisions.load_registry()
        yield stored
        after = stored.decisions.load_registry()
        with job.monitor.privacy.applied():
            findings = list(recalibration_findings(before, after, job.monitor.chosen_thresholds))
        stored.outbox.add(findings, muted=not job.alerts)
    for decision in after.decisions[len(before.decisions) :]:
        state = RECALIBRATION_STATE_LABELS[cast(RecalibrationState, decision.kind)]
        job.host.log.info(f"Recalibration {decision.version} is now {state}. {decision.reason}")


def _drop_unannounced_incidents(stored: StoreTransaction, start: date) -> None:
    """Delete the incidents that this run found from `start` on, if the run has sent no alert yet.

    Call this when a recalibration goes live or is rolled back in the window that begins on `start`.
    A run over a long history judges every window before it decides about recalibrations, so it has
    judged the windows from `start` on with the wrong scores. Daily runs would never have found the
    resulting incidents, so they are deleted instead of being kept on record as withdrawn.
    """
    run = stored.runs.latest()
    if run and run.state == "running" and not stored.outbox.has_alert_since(run.started_at):
        stored.verdicts.drop_incidents(
            [
                each
                for each in stored.verdicts.incidents()
                if each.opened >= start and not each.is_recent
                if each.found_at and each.found_at >= run.started_at
            ]
        )


def _apply_decisions(job: Job, stored: StoreTransaction, before: Registry, after: Registry) -> bool:
    """Store the registry's new decisions, and return whether they changed the live recalibration.

    If they did, the windows from the day of the change onwards are judged again.

    Args:
        before: The registry without the new decisions.
        after: The registry with the new decisions.
    """
    stored.decisions.save_registry(before, after)
    new_decisions = after.decisions[len(before.decisions) :]
    if not (
        day := next(
            (each.day for each in new_decisions if each.kind in ("active", "retired")), None
        )
    ):
        return False
    stored.verdicts.invalidate_other_histories(day - MAX_WINDOW_LENGTH)
    timelines, reference = job.timeline_builder(stored), stored.verdicts.reference()
    affected = [item.window for item in timelines.windows_in(ALL_TIME) if item.window.end > day]
    if not timelines.are_checks_current:
        # Another run has revised windows and is still working, or was killed. The next run to judge
        # must start again from the reference.
        stored.verdicts.invalidate_all()
    elif reference and affected:
        _drop_unannounced_incidents(stored, affected[0].start)
        judge_from(job, timelines, reference, affected[0].start)
        corrections = replaced_incident_findings(
            stored.verdicts.incidents(), stored.outbox.latest_findings()
        )
        stored.outbox.add(corrections, muted=not job.alerts)
    return True
