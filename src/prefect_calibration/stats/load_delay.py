"""Learning how late rows are loaded, from how the days grew between runs."""

from collections.abc import Sequence
from datetime import date
from statistics import median_low

from prefect_calibration.core.days import Day

_FULL = 0.9
"""A day is loaded once it holds this share of its rows."""
_LONG_ENOUGH = 35
"""Days in which a load that comes every month has come twice."""
_FRESH, _WEEK = 2, 7
_LOADS_TO_SEE = 3


def learnt_delay(days: Sequence[Day], today: date, first_look: date, first_lag: int) -> int:
    """The days that must pass after a day has ended, before it is complete.

    Args:
        days: consecutive, up to yesterday, as they have just been read.
        first_look, first_lag: when the first run looked, and the `lag` that it found.
    """
    # By the last look before a load: the age of the oldest day that it then found incomplete.
    late: dict[int, int] = {}
    for day in days:
        for age, rows in day.loads:
            if rows < _FULL * day.size():
                look = day.day.toordinal() + age
                late[look] = max(late.get(look, 0), age)
    ages = sorted(late.values())
    if (today - first_look).days > 2 * _LONG_ENOUGH or len(ages) > _LONG_ENOUGH:
        # One outage that was made good afterwards is no habit.
        ages = ages[:-1]
    delay = max(ages, default=0)
    # A table that was behind at first may be loaded rarely. Only its loads can show how rarely.
    if first_lag > _FRESH and len(late) < _LOADS_TO_SEE and _is_new(days, first_look):
        usual, behind = max(delay, first_lag), lag(days)
        # It may also have stopped before the first look, so it is not waited for without end.
        patience = min(max(usual, _WEEK), _LONG_ENOUGH)
        return max(delay, behind) if behind <= usual + patience else usual
    return max(delay, first_lag if (today - first_look).days <= first_lag else 0)


def _is_new(days: Sequence[Day], first_look: date) -> bool:
    """Whether no day since the first look has been found complete as soon as it had ended."""
    return not any(day.size() and not day.loads for day in days if day.day >= first_look)


def lag(days: Sequence[Day]) -> int:
    """How many of the latest days reach back to the first that lacks half of its usual rows."""
    sizes, found = [day.size() for day in days], 0
    scored = [place for place, size in enumerate(sizes) if size]
    for place in reversed(range(len(sizes))):
        # Up to the newest rows, so that a long silence does not become what is usual.
        earlier = (
            [sizes[at] for at in range(place % 7, min(place, scored[-1] + 1), 7)] if scored else []
        )
        usual = median_low(earlier[-8:] or [0])
        if sizes[place] and 2 * sizes[place] >= usual:
            break
        found = len(sizes) - place if usual or not scored else found
    return found
