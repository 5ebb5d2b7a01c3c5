"""Calendar windows: half-open spans of whole days in the monitor's time zone."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

Cadence = Literal["day", "week", "month", "quarter"]

WINDOWS_PER_YEAR: dict[Cadence, int] = {"day": 365, "week": 52, "month": 12, "quarter": 4}


@dataclass(frozen=True, order=True)
class Window:
    """The days from `start` up to, but not including, `end`."""

    start: date
    end: date


def window_of(day: date, cadence: Cadence) -> Window:
    """The window that holds `day`. Weeks start on Monday."""
    if cadence == "day":
        return Window(day, day + timedelta(days=1))
    if cadence == "week":
        monday = day - timedelta(days=day.weekday())
        return Window(monday, monday + timedelta(days=7))
    length = 1 if cadence == "month" else 3
    first = (day.year * 12 + day.month - 1) // length * length
    start, end = (date(month // 12, month % 12 + 1, 1) for month in (first, first + length))
    return Window(start, end)


def windows_between(first: date, before: date, cadence: Cadence) -> Iterator[Window]:
    """The window that holds `first` and each later one that ends by `before`."""
    window = window_of(first, cadence)
    while window.end <= before:
        yield window
        window = window_of(window.end, cadence)


def midnight(day: date, zone: ZoneInfo) -> datetime:
    """The instant, in UTC, at which `day` begins in `zone`."""
    return datetime.combine(day, time(), zone).astimezone(UTC)


def window_name(start: date, cadence: Cadence) -> str:
    """A window as a person would name it.

    >>> window_name(date(2020, 5, 4), "week")
    'the week of 4 May 2020'
    """
    day = f"{start.day} {start:%B %Y}"
    return {
        "day": day,
        "week": f"the week of {day}",
        "month": f"{start:%B %Y}",
        "quarter": f"Q{(start.month + 2) // 3} {start.year}",
    }[cadence]


def in_window(start: date, cadence: Cadence) -> str:
    """The same after its preposition.

    >>> in_window(date(2020, 5, 4), "day"), in_window(date(2020, 5, 1), "month")
    ('on 4 May 2020', 'in May 2020')
    """
    return f"{'on' if cadence == 'day' else 'in'} {window_name(start, cadence)}"
