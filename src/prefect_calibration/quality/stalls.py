"""Noticing that a table of events has stopped being filled.

Where a missing row means "no event", a stalled feed looks like a model that overstates risk.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from itertools import takewhile
from math import log1p, sqrt

from prefect_calibration.config import Monitor
from prefect_calibration.core.readings import Profile
from prefect_calibration.core.windows import Window

# Events that were due in a silence. Chance gives none of 9 once in 8,000 times. A silence that
# has ended needs more, since every day might have begun one.
_DUE_IN_OPEN_SILENCE = 9
_DUE_IN_PAST_SILENCE = 20
# Before any event, only the model says how many were due, and it may overstate risk.
_DUE_BEFORE_THE_FIRST = 50
_LONG_WEEKEND = timedelta(days=4)
_RECENT_DAYS = 90

Days = Sequence[Sequence[float]]


def stalled_windows(
    monitor: Monitor, profiles: Mapping[Window, Profile], last_event: date | None
) -> Iterator[tuple[Window, str]]:
    """Windows that lack events, and whose events would have been recorded during a silence."""
    delay = timedelta(days=monitor.outcomes.delay.days)
    days = [day for profile in profiles.values() for day in profile.days]
    silences = [*_silences(days, delay), *_quiet_table(days, last_event, profiles, delay)]
    for window, profile in profiles.items():
        for silence, ratio in silences:
            due = ratio * sum(expected for _, _, expected in profile.days)
            is_inside = silence.start <= window.start and window.end <= silence.end
            is_near = window.start < silence.end and silence.start < window.end + delay
            if is_inside or (is_near and profile.events < due - 2 * sqrt(due)):
                yield (
                    window,
                    f"outcomes.missing: {profile.events:,.0f} events where about {due:,.0f} were "
                    f"due, and a silence in the events from {silence.start}. The feed seems to "
                    "have stalled, so a missing row cannot be taken for no event. Restore it.",
                )
                break


def unmatched_windows(profiles: Mapping[Window, Profile]) -> Iterator[tuple[Window, str]]:
    """The windows before the first event, where so many were due that none can have joined."""
    silent = list(takewhile(lambda window: not profiles[window].events, profiles))
    due = sum(expected for window in silent for _, _, expected in profiles[window].days)
    for window in silent if due >= _DUE_BEFORE_THE_FIRST else ():
        yield (
            window,
            "outcomes.missing: no prediction up to this window has an event. Check that the ids "
            "of both tables match, and that the events go back as far as the predictions.",
        )


def _silences(days: Days, delay: timedelta) -> Iterator[tuple[Window, float]]:
    """Stretches of predictions without any event, and observed/expected before each."""
    first, expected_since = 0, 0.0
    for i, (_, events, expected) in enumerate([*days, (0, 1, 0)]):
        if not events:
            expected_since += expected
            continue
        if expected_since:
            before, is_open = days[max(first - _RECENT_DAYS, 0) : first], i == len(days)
            limit = _DUE_IN_OPEN_SILENCE if is_open else _DUE_IN_PAST_SILENCE
            if _due(_events(before), _expected(before), expected_since) >= limit:
                end = date.max if is_open else date.fromordinal(int(days[i][0]))
                start = date.fromordinal(int(days[first][0]))
                # The last days before it already lack the events that would have come late.
                yield Window(start, end), _ratio(_complete(days, start - delay) or before)
        first, expected_since = i + 1, 0.0


def _quiet_table(
    days: Days, last_event: date | None, profiles: Mapping[Window, Profile], delay: timedelta
) -> Iterator[tuple[Window, float]]:
    """The time since the newest event. It shows a stall `delay` sooner than predictions do."""
    if last_event is None or not days:
        return
    complete = _complete(days, last_event - delay + timedelta(days=1))
    if not complete:
        return
    busy_days = complete[-1][0] - complete[0][0] + 1
    quiet = max(profiles).end + delay - last_event - _LONG_WEEKEND
    if _due(_events(complete), busy_days, max(quiet.days, 0)) >= _DUE_IN_OPEN_SILENCE:
        yield Window(last_event + timedelta(days=1), date.max), _ratio(complete)


def _complete(days: Days, before: date) -> Days:
    return [day for day in days if day[0] < before.toordinal()][-_RECENT_DAYS:]


def _due(events: float, exposure: float, silent_exposure: float) -> float:
    """Minus the log of the chance that a steady feed has all its events before the silence.

    After many events this is the number that were due. After few, it allows for their luck.
    """
    return events * log1p(silent_exposure / exposure) if exposure else 0.0


def _events(days: Days) -> float:
    return sum(events for _, events, _ in days)


def _expected(days: Days) -> float:
    return sum(expected for _, _, expected in days)


def _ratio(days: Days) -> float:
    return _events(days) / _expected(days) if _expected(days) else 0.0
