"""Works out when a monitor's next window is due, and whether its runs have stopped."""

from datetime import UTC, date, datetime, timedelta

from prefect_calibration.config import Monitor
from prefect_calibration.config.schedule import next_run
from prefect_calibration.core.windows import DAY, Window, midnight, moved, window_of


def next_due(monitor: Monitor, latest: Window | None) -> datetime | None:
    """Return when the schedule will judge the window after `latest`, if there is such a window."""
    if latest is None:
        return None
    end = window_of(latest.end, monitor.window).end
    if monitor.until and end > monitor.until:
        return None
    ripe = moved(midnight(end, monitor.zone).astimezone(monitor.zone), monitor.outcomes.delay)
    return next_run(monitor.schedule, ripe - timedelta(seconds=1))


def missed_run(monitor: Monitor, latest: Window | None, last_run: datetime) -> date | None:
    """Return the day of the first run that is over a day late. `last_run` is in UTC."""
    now, due = datetime.now(UTC), next_due(monitor, latest)
    if due and now > due + DAY:
        return due.date()
    if latest and not due:
        return None
    began = last_run.replace(tzinfo=UTC).astimezone(monitor.zone)
    # The default schedule says nothing of a monitor that something else runs, perhaps weekly.
    if "schedule" in monitor.model_fields_set:
        expected = next_run(monitor.schedule, began)
        return expected.date() if now > expected + DAY else None
    if latest:
        return None
    end = window_of(began.date(), monitor.window).end
    return end if datetime.now(monitor.zone).date() > end + DAY else None
