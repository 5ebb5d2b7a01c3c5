"""Calendar windows: half-open spans of whole days in the monitor's time zone."""

from calendar import monthrange
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

Cadence = Literal["day", "week", "month", "quarter", "year"]

WINDOWS_PER_YEAR: dict[Cadence, int] = {
    "day": 365,
    "week": 52,
    "month": 12,
    "quarter": 4,
    "year": 1,
}


@dataclass(frozen=True, order=True)
class Window:
    """The days from `start` up to, but not including, `end`."""

    start: date
    end: date

    def __contains__(self, day: date) -> bool:
        return self.start <= day < self.end

    @property
    def is_empty(self) -> bool:
        return self.start >= self.end


DAY = timedelta(days=1)
EVERY_DAY = Window(date.min, date.max)


def each_day(span: Window) -> list[date]:
    return [span.start + i * DAY for i in range((span.end - span.start).days)]


class Months(timedelta):
    """Whole months. As a plain duration it is the longest that they can be.

    >>> [Months.of(count).days for count in (1, 6, 12, 24)]
    [31, 184, 366, 731]
    """

    @classmethod
    def of(cls, count: int) -> "Months":
        starts = [date(2023 + month // 12, month % 12 + 1, 1) for month in range(48 + count)]
        return cls(
            max(end - start for start, end in zip(starts, starts[count:], strict=False)).days
        )

    @property
    def count(self) -> int:
        return round(self.days * 12 / 365.2425)


def moved(moment: datetime, duration: timedelta, direction: int = 1) -> datetime:
    """Later by a duration or, with -1, earlier. Months follow the calendar.

    >>> moved(datetime(2023, 3, 31), Months.of(1), -1).date()
    datetime.date(2023, 2, 28)
    """
    if not isinstance(duration, Months):
        return moment + direction * duration
    year, month = divmod(moment.year * 12 + moment.month - 1 + direction * duration.count, 12)
    return moment.replace(year, month + 1, min(moment.day, monthrange(year, month + 1)[1]))


def window_of(day: date, cadence: Cadence) -> Window:
    """The window that holds `day`. Weeks start on Monday."""
    if cadence == "day":
        return Window(day, day + timedelta(days=1))
    if cadence == "week":
        monday = day - timedelta(days=day.weekday())
        return Window(monday, monday + timedelta(days=7))
    length = 12 // WINDOWS_PER_YEAR[cadence]
    first = (day.year * 12 + day.month - 1) // length * length
    start, end = (date(month // 12, month % 12 + 1, 1) for month in (first, first + length))
    return Window(start, end)


def windows_between(first: date, before: date, cadence: Cadence) -> Iterator[Window]:
    """The window that holds `first` and each later one that ends by `before`."""
    window = window_of(first, cadence)
    while window.end <= before:
        yield window
        window = window_of(window.end, cadence)


def is_same_season(one: date, other: date) -> bool:
    """Whether they lie within ten days of each other in the year, as Easter and term dates move.

    >>> is_same_season(date(2024, 12, 30), date(2027, 1, 4))
    True
    """
    return ((one - other).days + 10) % 365.2425 <= 20


def midnight(day: date, zone: ZoneInfo) -> datetime:
    """The instant, in UTC, at which `day` begins in `zone`."""
    return datetime.combine(day, time(), zone).astimezone(UTC)


def utc_now() -> datetime:
    """Without a zone, as the store keeps times."""
    return datetime.now(UTC).replace(tzinfo=None)


def span_json(span: Window) -> dict[str, str]:
    """As settings and results write a span."""
    return {"from": span.start.isoformat(), "before": span.end.isoformat()}
