"""Putting the stored windows through the quality gate."""

from datetime import date

from prefect_calibration.config import Monitor
from prefect_calibration.readings import Check
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.judgements import Judgements
from prefect_calibration.storage.readings import Readings
from prefect_calibration.tasks.common import database_task


@database_task
def check_quality(monitor: Monitor, start: date, last_event: date | None) -> dict[date, Check]:
    """A check for every window from `start`; none if the verdicts already rest on these."""
    with Database(monitor).reading() as connection:
        windows = Readings(connection, monitor).unbroken(start)
        stored = Judgements(connection, monitor).checks()
    revisions = {start: check.revision for start, check in stored.items()}
    if all(revisions.get(item.window.start) == item.revision for item in windows):
        return {}
    # Great Expectations takes seconds to import, which a run with nothing new is spared.
    from prefect_calibration.quality.gate import find_problems

    problems = find_problems(monitor, {item.window: item.profile for item in windows}, last_event)
    return {
        item.window.start: Check(item.revision, problems.get(item.window.start, {}))
        for item in windows
    }
