"""Putting the stored windows through the quality gate and the user's own suite."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from prefect_calibration.core.readings import Check, Profile, StoredWindow
from prefect_calibration.core.series import ALL, EVERYONE
from prefect_calibration.core.windows import Window
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.suite import suite_results
from prefect_calibration.quality.excluded import without
from prefect_calibration.quality.gate import find_problems
from prefect_calibration.sources.extent import Extent
from prefect_calibration.storage.database import Stored
from prefect_calibration.timeline.windows import exclusion_in, windows_to_judge


def check_quality(job: Job, span: Window, extent: Extent) -> dict[date, Check]:
    """A check for every window of `span`; none if the verdicts already rest on these."""
    with job.reading() as stored:
        windows, judged = (
            windows_to_judge(stored, span),
            stored.judgements.checks(with_set_aside=True),
        )
        profiles = _kept_profiles(stored, windows)
    suites = suite_results(job.source, windows, judged)
    checks = {
        item.window.start: Check(item.revision, suite=suites[item.window.start]) for item in windows
    }
    if all(k in judged and replace(judged[k], problems={}) == c for k, c in checks.items()):
        return {}
    problems = find_problems(job.monitor, profiles, extent.last_event, extent.undated)
    for key, check in checks.items():
        found = problems.get(key, {})
        if check.suite_failures:
            found[ALL] = [*found.get(ALL, ()), *check.suite_failures]
        checks[key] = replace(check, problems=found)
    return checks


def _kept_profiles(stored: Stored, windows: Sequence[StoredWindow]) -> dict[Window, Profile]:
    """The gate does not see what is excluded."""
    profiles, named = {}, stored.readings.series
    for item in windows:
        if (cut := exclusion_in(stored, EVERYONE, item)) is None:
            profiles[item.window] = item.profile
        elif cut.rest:
            column, kept = cut.rest[0].column, {each.segment for each in cut.rest}
            parts = (named[name] for name in item.profile.segments)
            gone = [each for each in parts if each.column == column and each.segment not in kept]
            profiles[item.window] = without(item.profile, gone)
    return profiles
