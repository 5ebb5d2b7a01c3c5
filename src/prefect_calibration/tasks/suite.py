"""The user's own suite on the source's windows."""

from collections.abc import Mapping, Sequence
from datetime import date

from prefect_calibration.config import Monitor
from prefect_calibration.config.values import from_home
from prefect_calibration.quality.suite_file import SuiteFile, read_suite
from prefect_calibration.readings import Check
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.window_rows import prediction_columns, window_rows
from prefect_calibration.storage.readings import StoredWindow
from prefect_calibration.tasks.purge import has_lost_rows
from prefect_calibration.windows import Window

SuiteResult = Mapping[str, Sequence[str]]
"""The suite's digest, with its failures. Empty without a suite."""


def suite_of(monitor: Monitor) -> SuiteFile | None:
    path = monitor.quality.suite
    return read_suite(monitor.folder / from_home(path)) if path else None


def run_suite(
    source: Source, file: SuiteFile, windows: Sequence[Window]
) -> dict[Window, list[str]]:
    from prefect_calibration.quality.suite import suite_failures

    columns, timeout = prediction_columns(source), source.monitor.reads.timeout
    return suite_failures(
        file,
        source.engine,
        lambda connection: source.dialect.prepare(connection, timeout),
        {window: window_rows(source, columns, window) for window in windows},
    )


def suite_results(
    monitor: Monitor, windows: Sequence[StoredWindow], checks: Mapping[date, Check]
) -> dict[date, SuiteResult]:
    """Each window's result. One that passed this suite in this revision is not run again."""
    if (file := suite_of(monitor)) is None:
        return {item.window.start: {} for item in windows}
    passed: SuiteResult = {file.digest: []}
    results = {item.window.start: passed for item in windows}
    due = {
        item.window: (item, check)
        for item in windows
        for check in [checks.get(item.window.start, Check(0))]
        if item.profile.predictions and (check.revision, check.suite) != (item.revision, passed)
    }
    if not due:
        return results
    source = Source(monitor)
    for window, failures in run_suite(source, file, list(due)).items():
        item, check = due[window]
        # What a purge has left of a window says nothing about the rows that were judged.
        if failures != check.suite_failures and has_lost_rows(source, item):
            failures = check.suite_failures
        results[window.start] = {file.digest: failures}
    return results
