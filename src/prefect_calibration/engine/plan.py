"""Choosing the windows that a run reads: those the store lacks, and those that may have changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime

from prefect_calibration.config import Monitor
from prefect_calibration.core.errors import InputError
from prefect_calibration.core.readings import StoredWindow
from prefect_calibration.core.windows import Window, window_of, windows_between
from prefect_calibration.engine.job import Job
from prefect_calibration.sources.extent import Extent
from prefect_calibration.sources.layout import Layout
from prefect_calibration.sources.survey import Size

ALWAYS_READ_AGAIN = {"day": 14, "week": 4, "month": 3, "quarter": 2}
READ_AGAIN_IN_TURN = 52
# Rows that a run spends on older windows, longest unread first.
ROWS_FOR_INCOMPLETE = 500_000
ROWS_FOR_COMPLETE = 50_000
ROWS_FOR_AN_EMPTY_WINDOW = 25_000
"""Looking for rows is not free, even where there are none."""
MAX_WINDOWS = 20_000


@dataclass(frozen=True)
class Plan:
    """`start` is the first window that the monitor judges; None while the source is empty."""

    extent: Extent
    start: date | None
    batches: list[list[Size]]
    shortcut: Layout | None


def plan_reads(job: Job, as_of: datetime, since: date | None) -> Plan:
    monitor, source, extras = job.monitor, job.source, job.monitor.extras
    extent = _with_last_event(job, source.extent())
    with job.reading() as stored:
        by_start, judgements = stored.readings.windows(), stored.judgements
        checks, is_pinned = judgements.checks(), judgements.reference() is not None
    if monitor.reference:
        start: date | None = monitor.reference.start
    elif is_pinned:
        start = min(checks)
    else:
        first = [window_of(extent.first_day, monitor.window).start] if extent.first_day else []
        start = min([*by_start, *first], default=None)
    mature = mature_windows(monitor, start, as_of) if start else []
    known = [
        by_start[window.start]
        for window in mature
        # A window older than the source's first row was purged: there is nothing to read.
        if window.start in by_start and extent.first_day and extent.first_day < window.end
    ]
    failed = {start for start, check in checks.items() if check.problems}
    wanted = {
        *(window for window in mature if window.start not in by_start),
        *(item.window for item in known if since and since < item.window.end),
        *(item.window for item in known if not item.asked.covers(extras)),
        *_read_again(monitor, known, failed),
    }
    if not is_pinned:
        # Whatever kept the reference from being used may have been put right in the source.
        before = monitor.reference.before if monitor.reference else date.max
        wanted.update(item.window for item in known if item.window.end <= before)
    batches = source.batches(sorted(wanted))
    shortcut = source.shortcut() if _is_most_of_the_source(wanted, extent) else None
    return Plan(extent, start, batches, shortcut)


def _is_most_of_the_source(windows: set[Window], extent: Extent) -> bool:
    """Only then does a look at whole tables pay."""
    if not windows or extent.first_day is None:
        return False
    days = sum((window.end - window.start).days for window in windows)
    return 2 * days >= (max(windows).end - extent.first_day).days


def _with_last_event(job: Job, extent: Extent) -> Extent:
    """Where events have no time, the last one came when their number last changed."""
    if extent.outcome_rows is None:
        return extent
    # Not the run's `as_of`: a replay of the past sees a table that never changes.
    today = datetime.now(job.monitor.zone).date()
    with job.writing() as stored:
        since = stored.readings.unchanged_since(extent.outcome_rows, today)
    return replace(extent, last_event=since)


def _read_again(
    monitor: Monitor, known: Sequence[StoredWindow], failed: set[date]
) -> Iterator[Window]:
    always = ALWAYS_READ_AGAIN[monitor.window]
    yield from (item.window for item in known[-always:])
    incomplete, complete = [], []
    for age, item in enumerate(reversed(known[:-always]), always):
        is_near = age < READ_AGAIN_IN_TURN
        is_unusable = item.window.start in failed or not item.profile.predictions
        if is_unusable or (is_near and item.profile.no_outcome):
            incomplete.append(item)
        elif is_near:
            complete.append(item)
    for items, rows_left in ((incomplete, ROWS_FOR_INCOMPLETE), (complete, ROWS_FOR_COMPLETE)):
        for item in sorted(items, key=lambda item: item.last_read_at):
            if rows_left > 0:
                yield item.window
            rows_left -= item.profile.predictions or ROWS_FOR_AN_EMPTY_WINDOW


def mature_windows(monitor: Monitor, start: date, as_of: datetime) -> list[Window]:
    """The windows from `start` whose outcomes have had `outcomes.delay` to arrive."""
    before = (as_of.astimezone(monitor.zone) - monitor.outcomes.delay).date()
    windows = []
    for window in windows_between(start, min(before, monitor.until or before), monitor.window):
        windows.append(window)
        if len(windows) > MAX_WINDOWS:
            raise InputError(
                f"reference: there are more than {MAX_WINDOWS:,} windows since {start}, which "
                "is the limit. Set a later reference, or a longer window."
            )
    return windows
