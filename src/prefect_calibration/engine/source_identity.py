"""Checks that a monitor's source is the one from which its stored results were read.

This stops two monitors that share a name and a store from overwriting each other's results.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import date, datetime
from math import sqrt
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.config.values import BlockName
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.serialization import short_hash
from prefect_calibration.core.series import OVERALL
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.window_data import RowCounts, StoredWindow
from prefect_calibration.engine.job import Job
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.results.store import Store
from prefect_calibration.sources.source import Source
from prefect_calibration.stats.sampling import scaled_down
from prefect_calibration.storage.database import Database, StoreTransaction, store_url

_MAX_DISTANCE = 0.25
"""The largest distance between two reads of some windows at which they count as the same rows.

The distance is roughly the share of rows that differ. An independent sample from the same
population has a distance of about 2.
"""
_LATE_EVENT_SHARE = 0.1
"""The share by which late arrivals may raise a day's events without counting as a change."""

WindowSums = tuple[RowCounts, Tally]
"""One window's row counts, and the tally of all its usable rows."""

_WINDOWS_TO_COMPARE = {"day": 28, "week": 4, "month": 2, "quarter": 1, "year": 1}
# Only these options of a URL say where the rows are. Any other option may be a secret.
_LOCATION_OPTIONS = {
    "host",
    "port",
    "unix_socket",
    "service",
    "dbname",
    "database",
    "schema",
    "options",
    "folder",
    "catalog",
    "http_path",
}
_log = logging.getLogger(__name__)


class _DailySums(NamedTuple):
    """Holds the sums of a tally's weights, scores and outcomes, with one value for each day."""

    weights: Floats
    scores: Floats
    outcomes: Floats


def are_same_rows(pairs: Sequence[tuple[WindowSums, WindowSums]]) -> bool:
    """Return whether some stored windows and a fresh read of them hold essentially the same rows.

    The store keeps no individual rows, so three totals are compared: each window's number of
    predictions, each day's sum of scores, and each day's sum of outcomes. The result is true if
    each comparison suggests that at most about a quarter of the rows differ. Differences that late
    outcomes could explain are ignored.

    Args:
        pairs: For each window, its row counts and tally as stored, and the same as just read.
    """
    # Each ratio differences[name] / scales[name] is roughly the share of rows that differ:
    #   rows:             sum over windows of |change in row count| / total stored row count
    #   scores, outcomes: sum over days of (change in the day's sum)² / sum over days of the
    #                     sampling variance of the day's sum
    differences: dict[str, float] = defaultdict(float)
    scales: dict[str, float] = defaultdict(float)
    for (stored_counts, stored_tally), (read_counts, read_tally) in pairs:
        # Release 0.1.0 neither counted the scores made after their event nor left them all out, so
        # the windows that it stored may differ by that many rows.
        after_event = max(read_counts.after_event - stored_counts.after_event, 0)
        differences["rows"] += max(
            abs(read_counts.predictions - stored_counts.predictions) - after_event, 0
        )
        scales["rows"] += stored_counts.predictions
        if not len(stored_tally):
            continue
        before, after = _daily_sums(stored_tally, read_tally)
        day_count = len(before.weights)
        late_per_day = max(stored_counts.no_outcome - read_counts.no_outcome, 0) / day_count
        mean_weight = stored_tally.weight.sum() / stored_tally.rows.sum()
        for name, values, old_sums, new_sums in (
            ("scores", stored_tally.prediction, before.scores, after.scores),
            ("outcomes", stored_tally.outcome, before.outcomes, after.outcomes),
        ):
            mean = np.average(values, weights=stored_tally.weight)
            variance = np.average((values - mean) ** 2, weights=stored_tally.weight)
            # The part of the change that is due to a different number of rows is not counted.
            difference = new_sums - old_sums - mean * (after.weights - before.weights)
            if name == "outcomes" and stored_counts.events:
                difference -= np.clip(difference, 0, _LATE_EVENT_SHARE * old_sums)
            allowance = (late_per_day * sqrt(variance) + after_event / day_count) * mean_weight
            allowance += 1e-6 * np.abs(old_sums)
            differences[name] += (np.maximum(np.abs(difference) - allowance, 0) ** 2).sum()
            scales[name] += variance * stored_tally.squared_weight.sum()
    return all(differences[name] <= _MAX_DISTANCE * scales[name] for name in differences)


def was_loaded_twice(stored: WindowSums, read: WindowSums) -> bool:
    """Return whether a window has fewer rows than before because duplicates were removed.

    Args:
        stored: The window's sums in the store.
        read: The window's sums as just read from the source.
    """
    (stored_counts, stored_tally), (read_counts, read_tally) = stored, read
    if _has_repeated_days(stored_tally, read_tally):
        return True
    # Late outcomes may have changed the sums, but not the number of predictions.
    copies, remainder = divmod(stored_counts.predictions, read_counts.predictions)
    if (
        remainder
        or stored_counts.usable % copies
        or read_counts.no_outcome * copies >= stored_counts.no_outcome
    ):
        return False
    single_copy_counts = RowCounts(
        usable=stored_counts.usable // copies, no_outcome=stored_counts.no_outcome // copies
    )
    return are_same_rows([((single_copy_counts, scaled_down(stored_tally, copies)), read)])


def _has_repeated_days(stored: Tally, read: Tally) -> bool:
    """Return whether most of the rows that a window has lost were duplicates of whole days.

    Suppose that a day was loaded k times, and the extra copies have since been deleted. The day's
    sums of weights and of scores in `stored` are then exactly k times those in `read`. A purge of
    old rows does not produce that pattern.
    """
    before, after = _daily_sums(stored, read)
    if not after.weights.all():
        return False
    copies = np.round(before.weights / after.weights)
    is_multiple = np.isclose(before.weights, copies * after.weights, rtol=1e-9, atol=0)
    is_multiple &= np.isclose(before.scores, copies * after.scores, rtol=1e-9, atol=0)
    # Where scores take few values, one or two rows can match by chance.
    is_multiple &= (copies > 1) & (after.weights > 2)
    lost = np.maximum(before.weights - after.weights, 0)
    # A repeated load may begin and end in the middle of a day, so two days are ignored.
    unexplained = np.sort(lost[~is_multiple])[:-2]
    return bool(lost[is_multiple].sum() > unexplained.sum())


def _daily_sums(*tallies: Tally) -> list[_DailySums]:
    """Return each tally's sums for every day that occurs in any of the tallies, in date order."""
    days = np.unique(np.concatenate([tally.day for tally in tallies]))
    return [
        _DailySums._make(
            np.bincount(np.searchsorted(days, tally.day), column, len(days)).astype(np.float64)
            for column in (tally.weight, tally.expected, tally.total)
        )
        for tally in tallies
    ]


def register_source(job: Job, first_day: date | None, since: date | None) -> None:
    """Record the source's address (its URL or path) in the store, if the address is new.

    A source at a new address must hold the same rows as the stored windows, unless `since` is
    given.

    Args:
        first_day: The day of the source's first prediction.
        since: The day from which the user asked, with `--since`, for the stored results to be
            replaced, if any.

    Raises:
        InputError: The source's rows differ from the stored windows, and `since` is None.
    """
    with job.reading() as stored:
        decisions = _source_decisions(stored)
    if decisions and decisions[-1].details["address"] == _address_hash(job.source):
        return
    day, replaces = datetime.now(job.monitor.zone).date(), False
    reason = "The source's address changed." if decisions else "A run first saw this source."
    if refusal := source_mismatch_message(job, first_day):
        if since is None:
            raise InputError(refusal)
        day = since
        replaces = True
        reason = "A source with different rows replaced the earlier one."
    details = {"address": _address_hash(job.source), "history": job.monitor.data_fingerprint}
    with job.writing() as stored:
        if _source_decisions(stored) == decisions:
            full_details = {**details, "replaces": replaces}
            stored.decisions.add(Decision("source", day, reason, details=full_details))
        require_own_source(job, stored)


def has_new_address(job: Job) -> bool:
    """Return whether the source's address differs from the last one that the store recorded."""
    with job.reading() as stored:
        decisions = _source_decisions(stored)
    return bool(decisions) and decisions[-1].details["address"] != _address_hash(job.source)


def require_own_source(job: Job, stored: StoreTransaction) -> None:
    """Raise an error if the source that the store last recorded is not this job's source.

    This stops two concurrent runs with different sources from both storing their results under the
    same monitor name.
    """
    if _source_decisions(stored)[-1].details["address"] != _address_hash(job.source):
        raise InputError(
            f"source: a run with another source is using the name {job.monitor.name!r} in this "
            "store. Give each monitor a name of its own."
        )


def source_mismatch_message(job: Job, first_day: date | None) -> str | None:
    """Return an error message if the source's rows differ from the stored windows, or else None.

    The rows are compared only if the source's address differs from the one that the store last
    recorded. The comparison reads the latest few stored windows from the source again.

    Args:
        first_day: The day of the source's first prediction.
    """
    with job.reading() as stored:
        decisions = _source_decisions(stored)
        from_earlier_source, _ = windows_from_earlier_source(stored)
        windows = stored.windows.by_start()
    non_empty = [
        item
        for start, item in windows.items()
        if item.row_counts.predictions and start not in from_earlier_source
    ]
    if not non_empty or (
        decisions and decisions[-1].details["address"] == _address_hash(job.source)
    ):
        return None
    in_source = [item for item in non_empty if first_day and first_day < item.window.end]
    # A purge may have removed part of the oldest window that the source still holds.
    intact = [
        item for item in in_source[:1] if first_day and first_day < item.window.start
    ] + in_source[1:]
    # A store of format 0001 recorded no source, so its source is refused only if the rows are shown
    # to differ.
    compared = (intact or (in_source if decisions else []))[
        -_WINDOWS_TO_COMPARE[job.monitor.window] :
    ]
    if _source_has_windows(job, compared) if compared else not decisions:
        return None
    shown = compared or non_empty
    return (
        f"source: this is not the source whose results are stored under the name "
        f"{job.monitor.name!r}: it does not hold the rows that were read from "
        f"{shown[0].window.start} before {shown[-1].window.end}. If it is another monitor, give "
        "it a new name. If it takes the old source's place, run with --since DATE to replace the "
        f"results from that day on; --since {min(windows)} includes the reference."
    )


def windows_from_earlier_source(stored: StoreTransaction) -> tuple[frozenset[date], date]:
    """Return which stored windows came from a source that has since been replaced.

    Returns:
        The starts of those windows, and the day from which the new source may overwrite them. If
        the source was never replaced, these are an empty set and `date.max`.
    """
    takeovers = [decision for decision in _source_decisions(stored) if decision.details["replaces"]]
    if not takeovers:
        return frozenset(), date.max
    last_takeover, windows = takeovers[-1], stored.windows.by_start().items()
    taken_over_at = last_takeover.recorded_at or datetime.max
    return frozenset(
        start for start, item in windows if item.last_read_at < taken_over_at
    ), last_takeover.day


def _source_has_windows(job: Job, windows: Sequence[StoredWindow]) -> bool:
    """Read the windows' days again, and return whether the source's rows match the stored ones."""
    with job.reading() as stored:
        tallies = job.tallies.get(stored, OVERALL, windows)
    batches = job.source.batches([item.window for item in windows])
    window_data = [data for batch in batches for data in job.source.read(batch)]
    return are_same_rows(
        [
            (
                (item.row_counts, tally),
                (window_read.row_counts, window_read.tallies.get(OVERALL, Tally.sum([]))),
            )
            for item, tally, window_read in zip(windows, tallies, window_data, strict=True)
        ]
    )


def _source_decisions(stored: StoreTransaction) -> list[Decision]:
    """Return the store's records of which sources the monitor has used, oldest first.

    A record is left out if, when it was made, the settings named different data from now, such as
    other tables or columns.
    """
    fingerprint = stored.monitor.data_fingerprint
    return [
        each
        for each in stored.decisions.of_kind("source")
        if each.details["history"] == fingerprint
    ]


def _address_hash(source: Source) -> str:
    """Return a hash of the source's location, which includes file paths but no password."""
    url = source.connector.url
    given = {**url.query, **{k: str(v) for k, v in source.connector.connect_args.items()}}
    options = sorted(item for item in given.items() if item[0] in _LOCATION_OPTIONS)
    location = str(source.connector), url.username, options
    return short_hash(location)


def open_verified_store(config: Monitor | Path, database: Database | None = None) -> Store:
    """Open a monitor's store, and check that the results stored under its name are its own.

    An error is raised if they belong to a different monitor that has the same name.
    """
    store = Store(config, database)
    job = Job(store.monitor, database=store.database)
    with closing(job.source):
        require_own_results(job)
    return store


def require_own_results(job: Job) -> None:
    """Raise an error if the results stored under the monitor's name belong to another monitor."""
    refuse_second_file(job)
    if refusal := _refusal_of_another_source(job):
        raise InputError(refusal)


def refuse_second_file(job: Job) -> None:
    """Raise an error if another monitor file has the same name and store, but reads other data.

    The two monitors would overwrite each other's results. The only other file that is checked is
    the one that the last run under this name used, if it still exists.
    """
    monitor = job.monitor
    if not (monitor.file and job.database.exists()):
        return
    with job.reading() as stored:
        last_file = stored.runs.last_file()
    # A change of tables or columns within the same file is just an edit.
    if last_file is None or last_file == monitor.file:
        return
    # A worker may check the files out into a new folder for each run, so the last file is also
    # looked for beside this one.
    for path in (monitor.file.with_name(last_file.name), last_file):
        if path != monitor.file and _is_conflicting_monitor(path, monitor):
            raise InputError(
                f"name: {monitor.name!r} is also the name in {path}, which has the same store and "
                "reads other data, so each would withdraw the other's incidents. If this is "
                "another monitor, give it a new name. If it takes that one's place, remove that "
                "file, or run once with --since DATE."
            )


def _is_conflicting_monitor(path: Path, monitor: Monitor) -> bool:
    """Return whether the file at `path` has this monitor's name and store, but reads other data."""
    with suppress(CalibrationError):
        other = Monitor.from_file(path)
        return (
            other.name == monitor.name
            and other.data_fingerprint != monitor.data_fingerprint
            and store_url(other) == store_url(monitor)
        )
    return False


def _refusal_of_another_source(job: Job) -> str | None:
    """Return an error message if the stored results came from a different source, or else None.

    Results must stay readable without the source, so the source is queried only if its address is
    new. If that query fails, a warning is logged and the result is None.
    """
    if isinstance(job.monitor.source, BlockName) or not job.database.exists():
        return None
    is_new = False
    try:
        is_new = has_new_address(job)
        return source_mismatch_message(job, job.source.summarise().first_day) if is_new else None
    except CalibrationError as error:
        if is_new:
            _log.warning(
                f"{job.monitor.name}: these results were read from another address than this "
                f"file's source, and may be another monitor's. {error}"
            )
        return None
