"""Putting the stored windows through the quality gate."""

from dataclasses import replace
from datetime import date

from prefect_calibration.config import Monitor
from prefect_calibration.drift.records import ALL
from prefect_calibration.readings import Check
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.judgements import Judgements
from prefect_calibration.storage.readings import Readings
from prefect_calibration.tasks.common import database_task
from prefect_calibration.tasks.suite import suite_results


@database_task
def check_quality(monitor: Monitor, start: date, last_event: date | None) -> dict[date, Check]:
    """A check for every window from `start`; none if the verdicts already rest on these."""
    with Database(monitor).reading() as connection:
        windows = Readings(connection, monitor).unbroken(start)
        stored = Judgements(connection, monitor).checks()
    suites = suite_results(monitor, windows, stored)
    checks = {
        item.window.start: Check(item.revision, suite=suites[item.window.start]) for item in windows
    }
    if all(k in stored and replace(stored[k], problems={}) == c for k, c in checks.items()):
        return {}
    # Great Expectations takes seconds to import, which a run with nothing new is spared.
    from prefect_calibration.quality.gate import find_problems

    problems = find_problems(monitor, {item.window: item.profile for item in windows}, last_event)
    for key, check in checks.items():
        found = problems.get(key, {})
        if check.suite_failures:
            found[ALL] = [*found.get(ALL, ()), *check.suite_failures]
        checks[key] = replace(check, problems=found)
    return checks
