"""Runs the quality checks and the user's suite, and looks for mistakes in `exclude`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from typing import Any, TypeVar

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.values import expand_home
from prefect_calibration.core.evidence import QualityEvidence
from prefect_calibration.core.series import ALL, MIN_GROUP_SIZE, OVERALL, SegmentNames, Series
from prefect_calibration.core.window_data import QualityResult, RowCounts, StoredWindow
from prefect_calibration.core.windows import DAY, Window, window_of
from prefect_calibration.dialects.standard import TypedColumn
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.read import has_lost_rows
from prefect_calibration.errors import suggest
from prefect_calibration.quality.checks import find_problems, without_segments
from prefect_calibration.quality.late_reports import (
    MIN_REPORTED_SHARE,
    estimate_reported_shares,
    too_few_reported_message,
    unseen_tail_note,
)
from prefect_calibration.quality.suite_file import SuiteFile, columns_of, read_suite
from prefect_calibration.sources.days import without_outcomes
from prefect_calibration.sources.probes import prediction_columns, window_rows_query
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.survey import SourceSummary
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.text.formatting import format_span
from prefect_calibration.timeline.days import is_batched
from prefect_calibration.timeline.periods import Period
from prefect_calibration.timeline.windows import exclusion_in, windows_to_judge

Key = TypeVar("Key")
SuiteResult = Mapping[str, Sequence[str]]
"""One window's suite result, as {hash of the suite: failure messages}, or {} without a suite."""
_MAX_SUITE_SEGMENTS = 30
_ROW_LEVEL_PREFIXES = tuple(
    f"expect_{kind}"
    for kind in ("column_value", "column_pair", "multicolumn", "compound", "select", "column_to")
)


def check_quality(job: Job, span: Window, extent: SourceSummary) -> dict[date, QualityResult]:
    """Run the quality checks and the user's suite on the stored windows of `span`.

    Returns:
        The result for each window, by start day. The dictionary is empty if the stored verdicts are
        already based on the same revisions and suite results, so that nothing needs judging.
    """
    with job.reading() as stored:
        windows = windows_to_judge(stored, span)
        stored_checks = stored.verdicts.checks(include_retracted=True)
        row_counts = _counts_without_exclusions(stored, windows)
    suite_by_start = suite_results(job.source, windows, stored_checks)
    shares = estimate_reported_shares(job.monitor, windows, job.source.replay_day)
    undated = job.source.undated_excess() if extent.undated.count >= MIN_GROUP_SIZE else {}
    checks = {
        item.window.start: QualityResult(
            item.revision,
            suite=suite_by_start[item.window.start],
            reported_share=shares.get(item.window.start, 1.0),
            undated=undated,
        )
        for item in windows
    }
    if all(
        k in stored_checks and replace(stored_checks[k], problems={}) == c
        for k, c in checks.items()
    ):
        return {}
    problems = find_problems(job.monitor, row_counts, extent.last_event, extent.undated)
    for start, check in checks.items():
        window_problems = problems.get(start, {})
        failures = check.suite_failures
        if check.reported_share < MIN_REPORTED_SHARE:
            failures.append(too_few_reported_message(check.reported_share))
        if failures:
            window_problems[ALL] = [*window_problems.get(ALL, ()), *failures]
        checks[start] = replace(check, problems=window_problems)
    return checks


def late_report_notes(job: Job) -> list[str]:
    """Return a note if the stored windows are too young to show how late events are recorded."""
    if not job.monitor.outcomes.report_time:
        return []
    with job.reading() as stored:
        windows = list(stored.windows.by_start().values())
    return [*filter(None, [unseen_tail_note(job.monitor, windows, job.source.replay_day)])]


def _counts_without_exclusions(
    stored: StoreTransaction, windows: Sequence[StoredWindow]
) -> dict[Window, RowCounts]:
    """Return each window's row counts for the quality checks, without the excluded rows.

    A window that is excluded completely is left out.
    """
    row_counts, series_by_name = {}, stored.windows.series
    for stored_window in windows:
        if (exclusion := exclusion_in(stored, OVERALL, stored_window)) is None:
            row_counts[stored_window.window] = stored_window.row_counts
        elif exclusion.remaining_segments:
            column = exclusion.remaining_segments[0].column
            kept_segments = {each.segment for each in exclusion.remaining_segments}
            window_series = (series_by_name[name] for name in stored_window.row_counts.segments)
            excluded = [
                each
                for each in window_series
                if each.column == column and each.segment not in kept_segments
            ]
            row_counts[stored_window.window] = without_segments(stored_window.row_counts, excluded)
    return row_counts


def load_suite(monitor: Monitor) -> SuiteFile | None:
    """Load the monitor's Great Expectations suite, or return None if it has none."""
    path = monitor.quality.suite
    return read_suite(monitor.folder_of("quality.suite") / expand_home(path)) if path else None


def run_suite(
    source: Source, file: SuiteFile, windows: Sequence[Window]
) -> dict[Window, list[str]]:
    """Run a suite on the predictions of each window, and return the failure messages by window."""
    columns = prediction_columns(source)
    return run_suite_on_queries(
        source, file, {each: window_rows_query(source, columns, each) for each in windows}
    )


def run_suite_on_queries(
    source: Source, file: SuiteFile, queries: Mapping[Key, "sa.Select[Any]"]
) -> dict[Key, list[str]]:
    """Run a suite on the rows of each query, and return the failure messages by the query's key."""
    # The import is deferred because Great Expectations takes seconds to load.
    from prefect_calibration.quality.suite import suite_failures

    timeout = source.monitor.reads.timeout
    return suite_failures(
        file,
        source.connector,
        lambda connection: source.dialect.prepare(connection, timeout),
        queries,
    )


def suite_results(
    source: Source, windows: Sequence[StoredWindow], stored_checks: Mapping[date, QualityResult]
) -> dict[date, SuiteResult]:
    """Return the result of the user's suite for each window, by start day.

    The suite is not run again on a window whose current revision has already passed it. A window
    counts as passed, without being tested, if it is empty or overlaps an exclusion.
    """
    if (file := load_suite(source.monitor)) is None:
        return {item.window.start: {} for item in windows}
    passed: SuiteResult = {file.digest: []}
    results = {item.window.start: passed for item in windows}
    to_run = {}
    for item in windows:
        check = stored_checks.get(item.window.start, QualityResult(0))
        has_passed = (check.revision, check.suite) == (item.revision, passed)
        is_excluded = source.monitor.excludes_any_of(item.window)
        if item.row_counts.predictions and not has_passed and not is_excluded:
            to_run[item.window] = item, check
    if not to_run:
        return results
    for window, failures in run_suite(source, file, list(to_run)).items():
        item, check = to_run[window]
        # The rows that survive a purge say nothing about the rows that were judged, so the stored
        # result is kept.
        if failures != check.suite_failures and has_lost_rows(source, item):
            failures = check.suite_failures
        results[window.start] = {file.digest: failures}
    return results


def recent_suite_failures(
    source: Source, file: SuiteFile, days: Sequence[Period]
) -> dict[str, QualityEvidence]:
    """Run the suite on the latest days, and return evidence of its failures by series name.

    Failures are reported only if the suite fails on each of the last two days that have rows, and
    also on the last week's rows taken together. If the model is scored only every few days, one
    failing day is enough instead of two.

    Only the expectations that test each row separately and need no outcome are run.
    """
    predictions_source = without_outcomes(source)
    days_with_rows = [day.start for day in days if day.predictions]
    if not days_with_rows:
        return {}
    columns = prediction_columns(predictions_source)
    file = replace(file, expectations=_expectations_for_recent_days(source, file, columns))
    latest_days = days_with_rows[-1 if is_batched(days_with_rows) else -2 :]
    week = Window(min(latest_days[0], latest_days[-1] - 6 * DAY), latest_days[-1] + DAY)
    for span in [*(Window(day, day + DAY) for day in reversed(latest_days)), week]:
        query = window_rows_query(predictions_source, columns, span)
        if not (
            file.expectations
            and (
                failures_by_series := run_suite_on_queries(predictions_source, file, {ALL: query})
            )[ALL]
        ):
            return {}
    if segment_queries := _queries_by_segment(predictions_source, query):
        failures_by_series |= run_suite_on_queries(predictions_source, file, segment_queries)
    return {
        name: QualityEvidence(indicator="daily_quality", since=latest_days[0], problems=failures)
        for name, failures in failures_by_series.items()
        if failures
    }


def _expectations_for_recent_days(
    source: Source, file: SuiteFile, columns: Sequence[str]
) -> list[Any]:
    """Return the suite's expectations that can be tested on one day, before outcomes arrive.

    An expectation qualifies if it tests each row separately, such as a range of allowed values, and
    uses no outcome column. Expectations about an aggregate, such as a row count or a mean, are left
    out because their limits were chosen for a whole window.
    """
    outcomes = source.monitor.outcomes
    outcome_columns = {
        n.lower() for n in (outcomes.value, outcomes.followed_until, *outcomes.time_columns) if n
    }
    available = {name.lower() for name in columns} - (
        set() if source.layout.outcomes else outcome_columns
    )

    def is_available(kwargs: dict[str, Any]) -> bool:
        names = {str(name).lower() for name in columns_of(kwargs)}
        condition = str(kwargs.get("row_condition") or "").lower()
        return names <= available and not any(name in condition for name in outcome_columns)

    return [
        expectation
        for expectation in file.expectations
        if expectation["type"].startswith(_ROW_LEVEL_PREFIXES)
        and is_available(expectation["kwargs"])
    ]


def _queries_by_segment(source: Source, query: sa.Select[Any]) -> dict[str, sa.Select[Any]]:
    """Return, by series name, one copy of `query` for each segment, filtered to that segment.

    Segments with fewer than ten rows are left out. A whole segment column is skipped if its
    segments would bring the number of queries above `_MAX_SUITE_SEGMENTS`.
    """
    queries: dict[str, sa.Select[Any]] = {}
    for name in source.monitor.segments:
        column_name, column_type = source.layout.predictions.columns[name]
        text = source.dialect.as_text(TypedColumn(query.selected_columns[column_name], column_type))
        subquery = query.with_only_columns(
            text.label("segment"), maintain_column_froms=True
        ).subquery()
        count_query = sa.select(subquery.c.segment, sa.func.count()).group_by(subquery.c.segment)
        spellings: dict[Series, Counter[str | None]] = defaultdict(Counter)
        with source.connect() as connection:
            for value, rows in connection.execute(count_query):
                spellings[source.names.of(name, value)][value] += rows
        large_segments = {
            series: counts
            for series, counts in spellings.items()
            if counts.total() >= MIN_GROUP_SIZE
        }
        if len(queries) + len(large_segments) <= _MAX_SUITE_SEGMENTS:
            for series, values in large_segments.items():
                queries[series.name] = query.where(sa.or_(*(text == value for value in values)))
    return queries


def exclusion_warnings(monitor: Monitor) -> Iterator[str]:
    """Yield a warning for each exclusion that removes more data than it names.

    This happens in two ways. First, an exclusion's dates are widened to whole windows. Second,
    excluding one segment, such as `hospital=East`, also excludes every segment of the other segment
    columns, such as `sex=F`, because their tallies contain the excluded rows.
    """
    for number, exclusion in enumerate(monitor.exclude):
        last_window = window_of(exclusion.before - timedelta(days=1), monitor.window)
        removed = Window(window_of(exclusion.start, monitor.window).start, last_window.end)
        if removed != Window(exclusion.start, exclusion.before):
            yield f"exclude.{number} excludes whole {monitor.window}s: {format_span(removed)}."
        others = [column for column in monitor.segments if not exclusion.is_segment_of(column)]
        if others and exclusion.segment != ALL:
            yield (
                f"exclude.{number} also excludes the segments of {', '.join(others)} in those "
                "windows."
            )


def unknown_exclusions(job: Job) -> list[str]:
    """Return a note for each segment in `exclude` that the store lacks, as it may be misspelt."""
    if all(each.segment == ALL for each in job.monitor.exclude):
        return []
    with job.reading() as stored:
        return _unknown_segment_notes(job.monitor, stored.windows.series.values())


def unknown_exclusions_in_source(
    source: Source, windows: Sequence[Window], known_series: Collection[Series]
) -> list[str]:
    """Return a note for each segment in `exclude` that neither the store nor the source has.

    Such a segment may be misspelt. The source is searched so that this works before the first run.

    Args:
        windows: The windows to search. Only those that overlap an exclusion's dates are read.
        known_series: The series that the store has.
    """
    seen, source.names = set(known_series), SegmentNames(known_series)
    for exclusion in source.monitor.exclude:
        if exclusion.segment not in {ALL, *(series.segment for series in seen)}:
            for batch in source.batches(list(filter(exclusion.overlaps, windows))):
                seen.update(*(data.tallies for data in source.read(batch)))
    return _unknown_segment_notes(source.monitor, seen)


def _unknown_segment_notes(monitor: Monitor, known_series: Collection[Series]) -> list[str]:
    names = sorted({ALL, *(series.segment for series in known_series)})
    return [
        f"exclude.{number}.segment: there is no segment {entry.segment!r} so far, so it excludes "
        f"nothing. {suggest(entry.segment, names)}"
        for number, entry in enumerate(monitor.exclude)
        if entry.segment not in names
    ]
