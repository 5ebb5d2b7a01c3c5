"""Running the user's own suite on the source's rows."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, TypeVar

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.values import from_home
from prefect_calibration.core.readings import Check, StoredWindow
from prefect_calibration.core.windows import Window
from prefect_calibration.engine.reading.purge import has_lost_rows
from prefect_calibration.quality.suite_file import SuiteFile, read_suite
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.window_rows import prediction_columns, window_rows

Key = TypeVar("Key")
SuiteResult = Mapping[str, Sequence[str]]
"""The suite's digest, with its failures. Empty without a suite."""


def suite_of(monitor: Monitor) -> SuiteFile | None:
    path = monitor.quality.suite
    return read_suite(monitor.folder / from_home(path)) if path else None


def run_suite(
    source: Source, file: SuiteFile, windows: Sequence[Window]
) -> dict[Window, list[str]]:
    columns = prediction_columns(source)
    return run_queries(source, file, {each: window_rows(source, columns, each) for each in windows})


def run_queries(
    source: Source, file: SuiteFile, queries: Mapping[Key, "sa.Select[Any]"]
) -> dict[Key, list[str]]:
    # Great Expectations takes seconds to import.
    from prefect_calibration.quality.suite import suite_failures

    timeout = source.monitor.reads.timeout
    return suite_failures(
        file,
        source.connector,
        lambda connection: source.dialect.prepare(connection, timeout),
        queries,
    )


def suite_results(
    source: Source, windows: Sequence[StoredWindow], checks: Mapping[date, Check]
) -> dict[date, SuiteResult]:
    """Each window's result. One that passed this suite in this revision is not run again."""
    if (file := suite_of(source.monitor)) is None:
        return {item.window.start: {} for item in windows}
    passed: SuiteResult = {file.digest: []}
    results = {item.window.start: passed for item in windows}
    due = {
        item.window: (item, check)
        for item in windows
        for check in [checks.get(item.window.start, Check(0))]
        if item.profile.predictions and (check.revision, check.suite) != (item.revision, passed)
        if not source.monitor.excludes_any_of(item.window)
    }
    if not due:
        return results
    for window, failures in run_suite(source, file, list(due)).items():
        item, check = due[window]
        # What a purge has left of a window says nothing about the rows that were judged.
        if failures != check.suite_failures and has_lost_rows(source, item):
            failures = check.suite_failures
        results[window.start] = {file.digest: failures}
    return results
