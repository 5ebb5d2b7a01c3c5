from datetime import date, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_calibration.core.windows import WINDOWS_PER_YEAR, midnight, window_of, windows_between


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(st.dates(date(1990, 1, 1), date(2100, 1, 1)), st.sampled_from(list(WINDOWS_PER_YEAR)))
def test_windows_tile_the_calendar(day, cadence):
    windows = list(windows_between(day, day + timedelta(days=800), cadence))
    assert windows[0].start <= day < windows[0].end
    assert all(earlier.end == later.start for earlier, later in pairwise(windows))
    assert all(window_of(window.end - timedelta(days=1), cadence) == window for window in windows)


def test_a_clock_change_week_is_an_hour_short():
    window, zone = window_of(date(2025, 3, 30), "week"), ZoneInfo("Europe/London")
    assert midnight(window.end, zone) - midnight(window.start, zone) == timedelta(hours=167)
