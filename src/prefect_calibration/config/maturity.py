"""Which windows a monitor may judge at a moment."""

from datetime import UTC, date, datetime

from prefect_calibration.config.monitor import Monitor
from prefect_calibration.core.windows import midnight, moved, window_of


def moment_of(monitor: Monitor, as_of: date | None = None) -> datetime:
    """The start of a day. By default, and at the latest, now."""
    now = datetime.now(UTC)
    return min(midnight(as_of, monitor.zone), now) if as_of else now


def mature_before(monitor: Monitor, moment: datetime | None = None) -> date:
    """The start of the first window that is within `outcomes.delay`, or ends after `until`."""
    now = (moment or moment_of(monitor)).astimezone(monitor.zone)
    day = moved(now, monitor.outcomes.delay, -1).date()
    return window_of(min(day, monitor.until or day), monitor.window).start
