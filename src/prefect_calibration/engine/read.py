"""Reads the planned windows from the source, and stores the ones that are new or changed.

Reading a window again may add to or change its stored data, but may not remove any. The reason is
that many sources purge old rows or erase their values, which leaves the store as the only record
of those rows. Only the option `--since` lets a read remove stored data.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.core.series import MIN_GROUP_SIZE, MISSING_LABEL, OVERALL, Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.window_data import (
    Bins,
    FeatureSums,
    RowCounts,
    StoredWindow,
    WindowData,
)
from prefect_calibration.core.windows import Window
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.source_identity import require_own_source, was_loaded_twice
from prefect_calibration.errors import CalibrationError
from prefect_calibration.sources.bins import choose_bins
from prefect_calibration.sources.layout import Layout
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.survey import WindowSize
from prefect_calibration.storage.windows import MeasuredSeries, WindowChange

_LOADING_LOSS_SHARE = 0.1
"""The share of rows that the latest windows must lose to suggest a table that is half loaded."""
_LARGE_CHANGE_SHARE = 0.05
_NEGLIGIBLE_COUNT = 2
_MIN_LOSS_SAMPLE = 20
"""The number of rows or events that a group of windows needs for its loss to be measured."""
_MAX_LOSS_WINDOWS = 28

CountGetter = Callable[[RowCounts], float]
"""A function that picks one count, such as the usable rows, from a window's row counts."""
_COUNT_GETTERS: tuple[CountGetter, CountGetter] = (
    lambda counts: counts.usable,
    lambda counts: counts.events,
)
"""The getters of a window's usable rows and of its events, in the order that `_losses` returns."""

MAX_LOAD_WAIT = timedelta(days=2)
"""How long runs wait for a half-loaded source before they fail."""
SERIES_PER_COMMIT = 1000
"""The number of series, summed over changed windows, at which a batch is measured and stored."""


@dataclass(frozen=True)
class OverwritePolicy:
    """Holds the facts that decide whether newly read data may replace a stored window.

    Attributes:
        first_day: The day of the source's first prediction.
        since: The day from which the user asked, with `--since`, for windows to be replaced.
        from_earlier_source: The starts of the stored windows that were read from a source that the
            user has since replaced with another.
        first_new: The first window that has not been judged yet.
        settled_before: The windows that start before this day are old enough that their rows are
            not expected to change.
        planned_at: The time at which this run planned its reads.
    """

    first_day: date | None
    since: date | None
    from_earlier_source: frozenset[date]
    first_new: Window | None
    settled_before: date
    planned_at: datetime

    def is_overwrite_requested(self, window: Window) -> bool:
        """Return whether the user asked, with `--since`, for this window to be replaced."""
        return (self.since or date.max) < window.end


@dataclass
class PurgeCheck:
    """Compares stored windows with the source, to detect purged rows and unfinished loads.

    Attributes:
        stored: The stored windows, by start day.
        source_counts: The row counts that the source has now, by window. At first it holds the
            windows that were just read. Other windows are read and added when they are needed.
        policy: The run's policy on replacing stored windows.
    """

    source: Source
    stored: Mapping[date, StoredWindow]
    source_counts: dict[Window, RowCounts]
    policy: OverwritePolicy

    def must_keep(self, window: Window, known_series: Collection[Series]) -> bool:
        """Return whether to keep a window's stored data because the source has lost part of it."""
        before, after = self.stored[window.start].row_counts, self.source_counts[window]
        if not self.policy.is_overwrite_requested(window):
            latest_counts = self.stored[max(self.stored)].row_counts
            in_use = [
                s
                for s in known_series
                if before.predictions_in(s) or latest_counts.predictions_in(s)
            ]
            return has_lost_values(before, after, in_use)
        # Even with `--since`, a window that a purge has emptied or cut through is kept.
        if (before.predictions and not after.predictions) or (before.usable and not after.usable):
            return True
        has_lost_all_events = before.events > _NEGLIGIBLE_COUNT and not after.events
        return has_lost_all_events or (
            self._starts_before_source(window) and after.usable < before.usable
        )

    def is_loading(self, new_window: Window) -> bool:
        """Return whether the source seems to be half loaded, so that `new_window` should wait.

        Some loads empty a table and then refill it. Meanwhile, the table lacks rows that it had
        before. The result is true if the source has lost over 10% of the rows or events of the
        latest stored windows, and the loss does not look like a purge of old rows.
        """
        earlier = [item for item in self.stored.values() if item.window.end <= new_window.start]
        if (
            self.policy.is_overwrite_requested(new_window)
            or not earlier
            or not earlier[-1].row_counts.predictions
        ):
            return False
        for count_index, get_count in enumerate(_COUNT_GETTERS):
            remaining = reversed(earlier[-_MAX_LOSS_WINDOWS:])
            latest = _take_enough_windows(remaining, get_count)
            older = _take_enough_windows(remaining, get_count)
            stored_count, lost = self._stored_and_lost(latest, count_index)
            if lost <= max(_NEGLIGIBLE_COUNT, _LOADING_LOSS_SHARE * stored_count):
                continue
            # A purge removes the oldest rows first, so it would have emptied the older windows. If
            # they have lost only a similar share, a load in no particular order is under way.
            is_evenly_lost = is_older_intact = not self._starts_before_source(latest[-1].window)
            if older:
                older_stored_count, older_lost = self._stored_and_lost(older, count_index)
                is_evenly_lost = (
                    (1 - lost / stored_count) / 2
                    < 1 - older_lost / older_stored_count
                    < 1 - _LARGE_CHANGE_SHARE
                )
            # A load in time order leaves the older windows intact, and the new window empty.
            if is_evenly_lost or (
                is_older_intact
                and 2 * get_count(self.source_counts[new_window]) < stored_count / len(latest)
            ):
                return True
        return False

    def calls_for_full_reread(self, window: Window) -> bool:
        """Return whether an old window has changed so much that all windows must be read again.

        Old windows are not expected to change. If the number of predictions, usable rows or events
        changes by over 5%, the source was probably faulty when the windows were first read.
        """
        before, after = self.stored[window.start].row_counts, self.source_counts[window]
        return window.start < self.policy.settled_before and any(
            abs(get_count(after) - get_count(before))
            > max(_NEGLIGIBLE_COUNT, _LARGE_CHANGE_SHARE * get_count(before))
            for get_count in (*_COUNT_GETTERS, lambda counts: counts.predictions)
        )

    def _starts_before_source(self, window: Window) -> bool:
        return window.start < (self.policy.first_day or date.min)

    def _stored_and_lost(
        self, windows: Sequence[StoredWindow], count_index: int
    ) -> tuple[float, float]:
        """Return how many rows or events the windows have in the store, and how many are now gone.

        They are gone if the source no longer has them.

        Args:
            count_index: What to count: 0 for usable rows, or 1 for events.
        """
        stored_count = sum(_COUNT_GETTERS[count_index](item.row_counts) for item in windows)
        return stored_count, sum(self._window_losses(item)[count_index] for item in windows)

    def _window_losses(self, stored_window: StoredWindow) -> tuple[float, float]:
        """Return how many usable rows and events the source has lost from a stored window."""
        if stored_window.window not in self.source_counts:
            self.source_counts[stored_window.window] = _read_row_counts(
                self.source, stored_window.window
            )
        return _losses(stored_window.row_counts, self.source_counts[stored_window.window])


def _take_enough_windows(
    windows: Iterator[StoredWindow], get_count: CountGetter
) -> list[StoredWindow]:
    """Take windows from the iterator until they hold `_MIN_LOSS_SAMPLE` rows or events in total.

    With fewer, the share of them that the source has lost could not be measured reliably. Windows
    whose count is zero are skipped. If the iterator runs out, the windows taken so far are
    returned.

    Args:
        get_count: A function that gives a window's number of rows, or its number of events.
    """
    taken, total = [], 0.0
    while total < _MIN_LOSS_SAMPLE and (stored_window := next(windows, None)):
        taken += [stored_window] if get_count(stored_window.row_counts) else []
        total += get_count(stored_window.row_counts)
    return taken


def has_lost_values(before: RowCounts, after: RowCounts, known_series: Collection[Series]) -> bool:
    """Return whether a window has lost rows, outcomes or segment values since it was stored.

    Args:
        before: The window's stored row counts.
        after: The window's row counts in the source now.
        known_series: The series that are in use. A row that moves from one of these to another,
            such as from `hospital=East` to `hospital=West`, was edited and is not a loss. A row
            whose segment value becomes missing, or a new value such as `REDACTED`, is a loss.
    """
    if before.passed_over > after.passed_over and after.predictions > before.predictions:
        # The score that `repeats` chose for an id is gone, and another score has replaced it.
        return True
    # With `repeats`, a later score can move an id to another window, which is not a loss.
    moved = max(after.passed_over - before.passed_over, 0)
    lost: Counter[tuple[str | None, str | None]] = Counter()
    for series in known_series:
        if series.target or not series.has_real_labels:
            continue
        count_before, count_after = before.complete_rows_in(series), after.complete_rows_in(series)
        if count_before >= MIN_GROUP_SIZE + moved and not count_after:
            return True
        lost[series.column, "version" if series.version else series.model] += (
            count_before - count_after
        )
    largest_loss = max([*lost.values(), before.events - after.events])
    return largest_loss > moved or _has_lost_labels(before, after, known_series)


def _has_lost_labels(before: RowCounts, after: RowCounts, known_series: Collection[Series]) -> bool:
    """Return whether the source has erased or masked some of a window's segment values.

    For example, `hospital` may have been set to NULL or `REDACTED` in old rows. The known hospitals
    have then together lost more predictions than the window as a whole has lost.
    """
    # Predictions are counted whether or not they have an outcome, so that the arrival of late
    # outcomes cannot hide the loss.
    lost: Counter[str] = Counter()
    for series in known_series:
        if series.column and series.has_real_labels and series.name == series.segment:
            lost[series.column] += before.predictions_in(series) - after.predictions_in(series)
    return max(lost.values(), default=0) > max(before.predictions - after.predictions, 0)


def has_lost_features(
    before: FeatureSums | None, after: FeatureSums | None, rows_gone: int
) -> bool:
    """Return whether the source has set a window's feature values to NULL or to one constant.

    Args:
        before: The stored summary of each feature's values in the window.
        after: The same summary, as just read from the source.
        rows_gone: How many fewer usable rows the window has now. Each feature is allowed to have
            this many fewer values.
    """
    too_varied = after["too_varied"] if after else ()
    summary_before, summary_after = _summarise_features(before), _summarise_features(after)
    for name, (count, is_varied) in summary_before.items():
        count_after, still_varies = summary_after.get(name, (0, False))
        if name not in too_varied and (
            count - count_after > rows_gone or (is_varied and not still_varies)
        ):
            return True
    return False


def _summarise_features(features: FeatureSums | None) -> dict[str, tuple[int, bool]]:
    """Return, by feature name, the number of rows with a value and whether the values vary."""
    summary: dict[str, tuple[int, bool]] = {}
    if features:
        for entry in features["sums"]:
            if entry["level"] != MISSING_LABEL:
                name = entry["feature"]
                count, total, squares = np.add(entry["top"], entry["rest"])
                is_varied = name in summary or count * squares > total * total * (1 + 1e-9)
                summary[name] = summary.get(name, (0,))[0] + round(count), bool(is_varied)
    return summary


def has_lost_rows(source: Source, stored_window: StoredWindow) -> bool:
    """Return whether the source has lost any of a stored window's rows, scores or outcomes."""
    current_counts = _read_row_counts(source, stored_window.window)
    has_fewer = current_counts.predictions < stored_window.row_counts.predictions
    return has_fewer or has_lost_values(stored_window.row_counts, current_counts, [OVERALL])


def _read_row_counts(source: Source, window: Window) -> RowCounts:
    (batch,) = source.batches([window])
    return source.read(batch)[0].row_counts


def _losses(before: RowCounts, after: RowCounts) -> tuple[float, float]:
    """Return how many usable rows and how many events `before` has that `after` lacks.

    The number of lost events is 0 unless the setting `outcomes.missing` is `no_event`. With that
    setting, deleting an outcome turns its row into a non-event, so only the event count shows the
    loss.
    """
    # More events rule out a purge. A late event adds one, and with `within` it can also make some
    # scores unusable.
    if after.events > before.events:
        return 0, 0
    # A row that has turned bad is not lost. The quality checks deal with it.
    newly_bad = max(_count_left_out(after) - _count_left_out(before), 0)
    rows, events = before.usable - after.usable, before.events - after.events
    return max(rows - newly_bad, 0), max(events - newly_bad, 0)


def _count_left_out(counts: RowCounts) -> int:
    """Count the predictions that are unusable for any reason other than a missing outcome."""
    return counts.predictions - counts.usable - counts.no_outcome


@dataclass
class ReadResult:
    """Records what happened to the windows that a run read. Each date is a window's start.

    Attributes:
        saved: The windows that got a new revision.
        purged: The windows whose stored data was kept, because the source has lost rows or values.
        needs_full_reread: Whether an old window changed so much that all the others must be read
            again.
        postponed_from: The first window that was left for a later run because the source is half
            loaded.
    """

    saved: list[date] = field(default_factory=list)
    purged: list[date] = field(default_factory=list)
    needs_full_reread: bool = False
    postponed_from: date | None = None

    def __add__(self, later: "ReadResult") -> "ReadResult":
        saved, purged = self.saved + later.saved, self.purged + later.purged
        return ReadResult(
            saved, purged, self.needs_full_reread or later.needs_full_reread, later.postponed_from
        )


def read_windows(
    source: Source, batch: Sequence[WindowSize], shortcut: Layout | None
) -> list[WindowData]:
    """Read one batch of windows from the source.

    This step does not use the store, so it can run on another machine.
    """
    return source.read(batch, shortcut)


def store_windows(
    job: Job, window_data: Sequence[WindowData], policy: OverwritePolicy
) -> ReadResult:
    """Store a new revision of each window that is new or has changed in the source.

    A stored window is left as it is if the source has lost some of its data. Each window is stored
    completely or not at all, so a run that is killed keeps the windows that it has already stored.
    """
    with job.reading() as stored:
        require_own_source(job, stored)
        stored_windows = stored.windows.by_start()
        known_series = list(stored.windows.series.values())
        span = Window(window_data[0].window.start, window_data[-1].window.end)
        kept_features = _feature_sums_to_keep(
            window_data, stored_windows, stored.windows.feature_sums(span), policy
        )
        # A window whose features were blanked keeps its stored feature sums, so that it can still
        # be revised with late outcomes.
        window_data = [
            replace(data, features=kept_features.get(data.window.start, data.features))
            for data in window_data
        ]
        revise_after = (policy.since or date.max) if stored.verdicts.reference() else date.min
        changes = stored.windows.find_changes(window_data, revise_after)
    same_source = {
        start: item
        for start, item in stored_windows.items()
        if start not in policy.from_earlier_source
    }
    purges = PurgeCheck(
        job.source, same_source, {data.window: data.row_counts for data in window_data}, policy
    )
    result, read_again = ReadResult(purged=list(kept_features)), []
    pending: list[WindowChange] = []
    must_mark_others = False
    for data in window_data:
        window, start = data.window, data.window.start
        if window == policy.first_new and purges.is_loading(window):
            result.postponed_from = start
            break
        read_again += [start] if start in stored_windows else []
        if (change := changes.get(window)) is None:
            continue
        if start in same_source:
            has_lost_data = purges.must_keep(window, known_series) or _has_lost_outcomes(
                job, same_source[start], data
            )
            if has_lost_data and not _is_deduplication(job, same_source[start], data):
                result.purged.append(start)
                continue
        if (
            not result.needs_full_reread
            and start in same_source
            and purges.calls_for_full_reread(window)
        ):
            result.needs_full_reread = must_mark_others = True
        pending.append(change)
        if start in same_source:
            same_source[start] = replace(same_source[start], row_counts=data.row_counts)
        if sum(len(each.series) for each in pending) >= SERIES_PER_COMMIT:
            result.saved += _commit_revisions(job, pending, policy, must_mark_others)
            pending, must_mark_others = [], False
    if pending or read_again:
        result.saved += _commit_revisions(job, pending, policy, must_mark_others, read_again)
    return result


def _feature_sums_to_keep(
    window_data: Sequence[WindowData],
    stored_windows: Mapping[date, StoredWindow],
    stored_sums: Mapping[date, FeatureSums],
    policy: OverwritePolicy,
) -> dict[date, FeatureSums]:
    """Return the stored sums of feature values that must not be overwritten, by window start.

    A window's sums are kept if the source has since set one feature's values to NULL or to a
    constant, because the store is then the only record of that feature.
    """
    to_keep = {}
    for data in window_data:
        start = data.window.start
        is_replaced = start in policy.from_earlier_source or policy.is_overwrite_requested(
            data.window
        )
        if start in stored_sums and not is_replaced:
            rows_gone = max(stored_windows[start].row_counts.usable - data.row_counts.usable, 0)
            if has_lost_features(stored_sums[start], data.features, rows_gone):
                to_keep[start] = stored_sums[start]
    return to_keep


def _has_lost_outcomes(job: Job, stored_window: StoredWindow, data: WindowData) -> bool:
    """Return whether the source has overwritten all of a stored window's outcomes with 0."""
    tally = data.tallies.get(OVERALL)
    if not tally or tally.total.any():
        return False
    return int(np.count_nonzero(_stored_tally(job, stored_window).total)) > _NEGLIGIBLE_COUNT


def _stored_tally(job: Job, stored_window: StoredWindow) -> Tally:
    with job.reading() as stored:
        (tally,) = job.tallies.get(stored, OVERALL, [stored_window])
    return tally


def _commit_revisions(
    job: Job,
    changes: Sequence[WindowChange],
    policy: OverwritePolicy,
    must_mark_others: bool,
    read_again: Sequence[date] = (),
) -> list[date]:
    """Compute the panels of changed windows, and store their new revisions in one transaction.

    Args:
        must_mark_others: Whether to flag every window that this run has not read, so that it will
            be read again.
        read_again: The starts of the stored windows that this run has read again. Their time of
            last reading is updated, whether or not they changed.

    Returns:
        The starts of the windows that got a new revision.
    """
    revisions = list(zip(changes, _measure_changes(job.monitor, changes), strict=True))
    with job.writing() as stored:
        require_own_source(job, stored)
        added = stored.windows.add_revisions(revisions) if revisions else []
        if must_mark_others:
            stored.windows.mark_for_rereading(policy.planned_at)
        if read_again:
            stored.windows.mark_read(read_again)
    for change, measured in added:
        for series, (tally, _) in measured.items():
            if len(tally):
                job.tallies.put(series, change.window_data.window.start, change.revision + 1, tally)
    return [change.window_data.window.start for change, _ in added]


def waiting_note(job: Job, start: date) -> str:
    """Return the note that the window from `start` is waiting for the source to finish loading.

    Raises:
        CalibrationError: The window has been waiting for `MAX_LOAD_WAIT` or more. Failing the run
            makes sure that people are alerted.
    """
    prefix = f"The window from {start} is waiting"
    note = (
        f"{prefix}: the latest stored windows have lost rows, as in a table that is still being "
        f"loaded. If the load is complete, run with --since {start} to continue, or with an "
        "earlier day to accept the loss."
    )
    with job.reading() as stored:
        earlier_run = stored.runs.latest(ago=MAX_LOAD_WAIT)
    if earlier_run and any(
        prefix in text for text in (earlier_run.message or "", *earlier_run.notes)
    ):
        raise CalibrationError(f"source: {note}")
    return note


def _is_deduplication(job: Job, stored_window: StoredWindow, data: WindowData) -> bool:
    """Return whether the rows that a window has lost were duplicates from a repeated load."""
    if (
        not data.row_counts.usable
        or data.row_counts.predictions >= stored_window.row_counts.predictions
    ):
        return False
    before = stored_window.row_counts, _stored_tally(job, stored_window)
    return was_loaded_twice(before, (data.row_counts, data.tallies[OVERALL]))


def _measure_changes(monitor: Monitor, changes: Sequence[WindowChange]) -> list[MeasuredSeries]:
    """Compute the tally and the panel to store for each changed series of each window.

    The panel is computed from the exact tally. The tally is then made smaller for storage, by
    merging cells with similar scores.
    """
    exact = [change.window_data.tallies[series] for change in changes for series in change.series]
    coarse = [monitor.family.stored_form(tally, monitor.thresholds) for tally in exact]
    is_coarser = [
        len(coarse_tally) < len(tally) for coarse_tally, tally in zip(coarse, exact, strict=True)
    ]
    # A panel holds the tables for the report's charts only if cells were merged. Otherwise the
    # stored tally can reproduce those tables.
    panels = monitor.family.panels(exact, monitor.thresholds, with_tables=is_coarser)
    pairs = zip(coarse, panels, strict=True)
    return [
        {
            series: (
                tally,
                replace(
                    panel,
                    missing_outcomes=change.window_data.row_counts.missing_outcomes_in(series),
                ),
            )
            for series, (tally, panel) in zip(change.series, pairs, strict=False)
        }
        for change in changes
    ]


def feature_bins(job: Job, reference: Window) -> dict[str, Bins]:
    """Return the bins of each feature, computing any missing ones from the rows of `reference`.

    Computing bins reads the source and writes to the store, so the caller must not have a store
    transaction open.
    """
    features = job.monitor.features
    if not features:
        return {}
    with job.reading() as stored:
        bins = stored.feature_bins.bins(reference)
    if missing := [name for name in features if name not in bins]:
        rows = job.source.row_query
        with job.source.connect() as connection:
            new_bins = choose_bins(connection, rows, reference, missing)
        with job.writing() as stored:
            bins = stored.feature_bins.add_bins(reference, new_bins)
    return {name: bins[name] for name in features}
