"""Putting the stored windows through the quality gate and the user's own suite."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, TypeVar

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.values import from_home
from prefect_calibration.core.errors import suggest
from prefect_calibration.core.readings import Check, Profile, StoredWindow
from prefect_calibration.core.series import ALL, EVERYONE
from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.judging.history import to_judge
from prefect_calibration.engine.purge import has_lost_rows
from prefect_calibration.quality.excluded import without
from prefect_calibration.quality.gate import find_problems
from prefect_calibration.quality.suite_file import SuiteFile, read_suite
from prefect_calibration.sources.extent import Extent
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.window_rows import prediction_columns, window_rows
from prefect_calibration.storage.database import Stored
from prefect_calibration.storage.kept import cut_in

Key = TypeVar("Key")
SuiteResult = Mapping[str, Sequence[str]]
"""The suite's digest, with its failures. Empty without a suite."""


def check_quality(job: Job, span: Window, extent: Extent) -> dict[date, Check]:
    """A check for every window of `span`; none if the verdicts already rest on these."""
    with job.reading() as stored:
        windows, judged = to_judge(stored, span), stored.judgements.checks(with_set_aside=True)
        profiles = _kept_profiles(stored, windows)
    suites = _suite_results(job.source, windows, judged)
    checks = {
        item.window.start: Check(item.revision, suite=suites[item.window.start]) for item in windows
    }
    if all(k in judged and replace(judged[k], problems={}) == c for k, c in checks.items()):
        return {}
    problems = find_problems(
        job.monitor,
        profiles,
        extent.last_event,
        extent.undated,
    )
    for key, check in checks.items():
        found = problems.get(key, {})
        if ALL in found and job.monitor.excludes_any_of(window_of(key, job.monitor.window)):
            # The rows that are excluded are not missing.
            found[ALL] = [why for why in found[ALL] if not why.startswith("quality.min_volume")]
            found = {name: reasons for name, reasons in found.items() if reasons}
        if check.suite_failures:
            found[ALL] = [*found.get(ALL, ()), *check.suite_failures]
        checks[key] = replace(check, problems=found)
    return checks


def _kept_profiles(stored: Stored, windows: Sequence[StoredWindow]) -> dict[Window, Profile]:
    """The gate does not see what is excluded."""
    profiles, named = {}, stored.readings.series
    for item in windows:
        if (cut := cut_in(stored.readings, EVERYONE, item)) is None:
            profiles[item.window] = item.profile
        elif cut.rest:
            column, kept = cut.rest[0].column, {each.segment for each in cut.rest}
            parts = (named[name] for name in item.profile.segments)
            gone = [each for each in parts if each.column == column and each.segment not in kept]
            profiles[item.window] = without(item.profile, gone)
    return profiles


def unknown_exclusions(job: Job) -> list[str]:
    """Notes on segments in `exclude` that the store has never seen, and that may be misspelt."""
    named = [(n, each.segment) for n, each in enumerate(job.monitor.exclude) if each.segment != ALL]
    if not named:
        return []
    with job.reading() as stored:
        known = {series.segment for series in stored.readings.series.values()}
    return [
        f"exclude.{number}.segment: there is no segment {name!r} so far, so it excludes nothing. "
        f"{suggest(name, sorted(known))}"
        for number, name in named
        if name not in known
    ]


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


def _suite_results(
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
