"""Chooses the windows that a run reads: those the store lacks, and those that may have changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta

from prefect_calibration.config import Monitor
from prefect_calibration.config.monitor import mature_before
from prefect_calibration.core.serialization import from_plain
from prefect_calibration.core.series import SegmentNames
from prefect_calibration.core.window_data import FIRST_BIN, StoredWindow
from prefect_calibration.core.windows import Window, midnight, utc_now, window_of, windows_between
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.read import OverwritePolicy
from prefect_calibration.engine.recent_reads import first_daily_spans
from prefect_calibration.engine.source_identity import register_source, windows_from_earlier_source
from prefect_calibration.engine.verdicts import remove_immature_verdicts
from prefect_calibration.errors import InputError
from prefect_calibration.sources.bins import choose_bins
from prefect_calibration.sources.layout import Layout
from prefect_calibration.sources.survey import SourceSummary, WindowSize

ALWAYS_REREAD_WINDOWS = {"day": 14, "week": 4, "month": 3, "quarter": 2, "year": 2}
"""How many of the latest stored windows every run reads again, by window length."""
OLD_WINDOW_AGE = 52
"""The age, in windows, from which a stored window counts as old and is re-read less often."""
# Each run also re-reads some older windows. These budgets limit the rows that it spends on each
# group of them.
INCOMPLETE_ROW_BUDGET = 500_000
COMPLETE_ROW_BUDGET = 50_000
EMPTY_WINDOW_ROW_COST = 25_000
"""The rows charged to the re-reading budget for an empty window, whose query still takes time."""
MAX_WINDOWS = 20_000


@dataclass(frozen=True)
class ReadPlan:
    """Describes which windows a run reads from the source, and how it stores them.

    Attributes:
        source_summary: The summary of the whole source, such as its first and last day.
        start: The start of the first window that the monitor judges, or None while the source is
            empty.
        batches: The windows to read, in groups that are read together.
        checked_layout: A description of the source's tables that says whether their ids are unique,
            or None if this run did not check the ids. Unique ids allow faster queries.
        policy: The facts that decide whether newly read data may replace a stored window.
        rereadable: The stored windows whose rows the source may still hold.
        daily_spans: The spans whose days the check of recent days will also need.
    """

    source_summary: SourceSummary
    start: date | None
    batches: list[list[WindowSize]]
    checked_layout: Layout | None
    policy: OverwritePolicy
    rereadable: list[Window]
    daily_spans: list[Window]


def plan_reads(job: Job, as_of: datetime, since: date | None) -> ReadPlan:
    """Choose the windows to read from the source, and group them into batches.

    The plan has the mature windows that the store lacks, and the stored windows that may have
    changed. This step also checks that the source is the one from which the stored windows were
    read, and removes the verdicts on windows that are no longer mature.

    Args:
        since: The day from which the user asked for the stored windows to be replaced, if any.
    """
    monitor, source, extra_columns = job.monitor, job.source, job.monitor.extra_columns
    source.hide_rows_from(_replay_cutoff(job, as_of))
    with job.reading() as stored:
        source.names = SegmentNames(stored.windows.series.values())
        source.group_bins = stored.feature_bins.group_bins()
        last_check = stored.days.saved_state()
    readable = None if since else last_check.get("readable")
    today = as_of.astimezone(monitor.zone).date()
    extent = source.summarise(today, readable and from_plain(Window, readable))
    register_source(job, extent.first_day, since)
    remove_immature_verdicts(job)
    extent, now = _with_last_event(job, extent), utc_now()
    with job.reading() as stored:
        stored_by_start, verdict_store = stored.windows.by_start(), stored.verdicts
        checks, pinned = verdict_store.checks(include_retracted=True), verdict_store.reference()
        latest = verdict_store.latest_start()
        from_earlier_source, replaced_from = windows_from_earlier_source(stored)
    replaced_from = min(replaced_from, since or date.max)
    if monitor.reference:
        start: date | None = monitor.reference.start
    elif pinned:
        start = min(checks)
    else:
        first = [window_of(extent.first_day, monitor.window).start] if extent.first_day else []
        start = min([*stored_by_start, *first], default=None)
    mature = mature_windows(monitor, start, as_of) if start else []
    rereadable = [
        stored_by_start[window.start]
        for window in mature
        # A window older than the source's first row was purged: there is nothing to read.
        if window.start in stored_by_start and extent.first_day and extent.first_day < window.end
        if window.start not in from_earlier_source or replaced_from < window.end
    ]
    incomplete_starts = {start for start, check in checks.items() if not check.is_complete}
    to_read = {
        *(window for window in mature if window.start not in stored_by_start),
        *(item.window for item in rereadable if since and since < item.window.end),
        *(
            item.window
            for item in rereadable
            if not (item.requested_columns and item.requested_columns.covers(extra_columns))
        ),
        *(item.window for item in rereadable if item.window.start in from_earlier_source),
        *(item.window for item in rereadable if _was_read_too_soon(monitor, item, now)),
        *_windows_to_reread(monitor, rereadable, incomplete_starts, pinned),
    }
    if not pinned:
        # The problem that made the reference unusable may have been fixed in the source.
        reference_end = monitor.reference.before if monitor.reference else date.max
        to_read.update(item.window for item in rereadable if item.window.end <= reference_end)
    if to_read:
        _choose_group_bins(job, extent)
    batches = source.batches(sorted(to_read))
    shortcut = source.check_unique_ids() if _covers_most_of_source(to_read, extent) else None
    unjudged = (
        w for w in mature if w.start not in stored_by_start or (latest and w.start > latest)
    )
    always_reread = rereadable[-ALWAYS_REREAD_WINDOWS[monitor.window] :]
    settled_before = always_reread[0].window.start if always_reread else date.min
    policy = OverwritePolicy(
        extent.first_day, since, from_earlier_source, next(unjudged, None), settled_before, now
    )
    daily_spans = []
    if extent.first_day and not last_check:
        daily_spans = first_daily_spans(monitor, today, extent.first_day)
    windows = [item.window for item in rereadable]
    return ReadPlan(extent, start, batches, shortcut, policy, windows, daily_spans)


def _choose_group_bins(job: Job, extent: SourceSummary) -> None:
    """Choose and store the bins of any feature in `recalibration.by` that has none yet."""
    monitor, source = job.monitor, job.source
    missing = set(monitor.recalibration.by) & set(monitor.features) - source.group_bins.keys()
    if not (missing and extent.first_day and extent.last_day):
        return
    with source.connect() as connection:
        span = Window(extent.first_day, extent.last_day + timedelta(days=1))
        bins = choose_bins(connection, source.row_query, span, sorted(missing))
    with job.writing() as stored:
        # A feature with too few values for a bin is tried again in the next run.
        stored.feature_bins.add_group_bins({n: b for n, b in bins.items() if len(b) > FIRST_BIN})
        source.group_bins = stored.feature_bins.group_bins()


def _replay_cutoff(job: Job, as_of: datetime) -> date | None:
    """Return the first day whose rows to hide, if the run pretends to take place on a past day.

    Return None for an ordinary run, whose `as_of` is not exactly midnight in the monitor's time
    zone. Otherwise return the day of `as_of`, or a later day if that is needed to show every row
    that an earlier run could see. Hiding such rows could remove data from the store.
    """
    zone = job.monitor.zone
    with job.reading() as stored:
        furthest = stored.runs.latest_as_of()
    moment = max(as_of, furthest.replace(tzinfo=UTC)) if furthest else as_of
    day = moment.astimezone(zone).date()
    if as_of != midnight(as_of.astimezone(zone).date(), zone):
        return None
    return day if moment == midnight(day, zone) else day + timedelta(days=1)


def plan_doubtful(job: Job, plan: ReadPlan) -> ReadPlan:
    """Plan a second round of reads, for the stored windows that are marked to be read again.

    The first round, `plan`, sets these marks if it finds that one old window has changed a lot in
    the source, because the other stored windows may then have changed too.
    """
    with job.reading() as stored:
        stored_by_start = stored.windows.by_start()
    to_read = [
        window for window in plan.rereadable if not stored_by_start[window.start].requested_columns
    ]
    policy = replace(plan.policy, first_new=None, settled_before=date.min)
    return replace(plan, batches=job.source.batches(to_read), checked_layout=None, policy=policy)


def _was_read_too_soon(monitor: Monitor, stored_window: StoredWindow, now: datetime) -> bool:
    """Return whether a stored window may have been read before it was mature.

    This happens if `outcomes.delay` has been lengthened since the window was read, or if the system
    clock was ahead at the time.
    """
    read_at = stored_window.last_read_at
    was_mature = stored_window.window.end <= mature_before(monitor, read_at.replace(tzinfo=UTC))
    return not was_mature or read_at > now + timedelta(hours=1)


def _covers_most_of_source(windows: set[Window], extent: SourceSummary) -> bool:
    """Return whether the windows to read cover at least half of the source's days.

    Only for so large a read is it worth first checking that the source's ids are unique. That check
    scans whole tables, but makes each later query faster.
    """
    if not windows or extent.first_day is None:
        return False
    days = sum((window.end - window.start).days for window in windows)
    # The source's days are counted only up to the end of the last window to read.
    return 2 * days >= (max(windows).end - extent.first_day).days


def _with_last_event(job: Job, extent: SourceSummary) -> SourceSummary:
    """Return the source's summary, adding an estimate of the day of its latest event if needed.

    An outcomes table without a time column does not show that day. The estimate is then the last
    day on which a run found that the table's row count had changed. The current row count is
    stored, for the next run to compare with.
    """
    if extent.outcome_rows is None:
        return extent
    # The real date is used instead of the run's `as_of`, because a replay of the past sees a table
    # that never changes.
    today = datetime.now(job.monitor.zone).date()
    with job.writing() as stored:
        unchanged_since = stored.windows.record_outcome_count(extent.outcome_rows, today)
    return replace(extent, last_event=unchanged_since)


def _windows_to_reread(
    monitor: Monitor,
    stored_windows: Sequence[StoredWindow],
    incomplete_starts: set[date],
    reference: Window | None,
) -> Iterator[Window]:
    """Yield the stored windows to read again, in case their rows have changed in the source.

    The latest few windows are always yielded. The rest take turns, starting with those that were
    read longest ago, until a limit on the number of rows is reached. Each of these groups has its
    own limit:

    - Incomplete windows: those that are empty, failed the quality checks or still await outcomes.
    - The windows of the reference.
    - The other windows among the latest `OLD_WINDOW_AGE`.
    - Older windows.

    Args:
        incomplete_starts: The starts of the windows that failed the quality checks, or that may
            lack some of their events.
    """
    always_count = ALWAYS_REREAD_WINDOWS[monitor.window]
    yield from (item.window for item in stored_windows[-always_count:])
    incomplete, complete, in_reference, old = [], [], [], []
    for age, item in enumerate(reversed(stored_windows[:-always_count]), always_count):
        is_young = age < OLD_WINDOW_AGE
        is_incomplete = item.window.start in incomplete_starts or not item.row_counts.predictions
        # An old window is no longer expected to receive its missing outcomes.
        if is_incomplete or (is_young and item.row_counts.no_outcome):
            incomplete.append(item)
        elif reference and reference.start <= item.window.start < reference.end:
            in_reference.append(item)
        elif is_young:
            complete.append(item)
        else:
            old.append(item)
    for group, rows_left in (
        (incomplete, INCOMPLETE_ROW_BUDGET),
        (in_reference, COMPLETE_ROW_BUDGET),
        (complete, COMPLETE_ROW_BUDGET),
        (old, COMPLETE_ROW_BUDGET),
    ):
        for item in sorted(group, key=lambda item: (item.last_read_at, item.window)):
            if rows_left > 0:
                yield item.window
            rows_left -= item.row_counts.predictions or EMPTY_WINDOW_ROW_COST


def mature_windows(monitor: Monitor, start: date, as_of: datetime) -> list[Window]:
    """Return the windows from `start` onwards that are mature at the time `as_of`."""
    windows = []
    for window in windows_between(start, mature_before(monitor, as_of), monitor.window):
        windows.append(window)
        if len(windows) > MAX_WINDOWS:
            raise InputError(
                f"reference: there are more than {MAX_WINDOWS:,} windows since {start}, which "
                "is the limit. Set a later reference, or a longer window."
            )
    return windows
