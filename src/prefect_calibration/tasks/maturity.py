"""Which windows are old enough to be judged."""

from datetime import date, datetime

from prefect_calibration.config import Monitor
from prefect_calibration.errors import InputError
from prefect_calibration.windows import Window, windows_between

MAX_WINDOWS = 20_000


def mature_windows(monitor: Monitor, start: date, as_of: datetime) -> list[Window]:
    """The windows from `start` whose outcomes have had `outcomes.delay` to arrive."""
    before = (as_of.astimezone(monitor.zone) - monitor.outcomes.delay).date()
    windows = []
    for window in windows_between(start, min(before, monitor.until or before), monitor.window):
        windows.append(window)
        if len(windows) > MAX_WINDOWS:
            raise InputError(
                f"reference: there are more than {MAX_WINDOWS:,} windows since {start}, which "
                "is the limit. Set a later reference, or a longer window."
            )
    return windows
