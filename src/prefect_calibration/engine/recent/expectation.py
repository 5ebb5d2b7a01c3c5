"""What the recent days are held against: the reference, its events' timing, and the live map."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from itertools import takewhile
from math import ceil
from typing import Any

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.days import scores_of
from prefect_calibration.core.plain import digest, from_plain, to_plain
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.drift.case import usable_tally
from prefect_calibration.drift.recent.arrivals import recording_lag
from prefect_calibration.drift.recent.early import Expectation, Habit
from prefect_calibration.drift.reference import LEAST_WINDOWS
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.judging.history import History
from prefect_calibration.engine.recent.diary import Diary
from prefect_calibration.recalibration.register import Switch, as_served

_DAYS_TO_HOLD = 14


def usual_span(monitor: Monitor, pinned: Window | None, first_day: date) -> Window:
    """The reference. Until there is one, the windows from which it is likely to be chosen."""
    if pinned and pinned.start < pinned.end:
        return pinned
    if monitor.reference:
        return Window(monitor.reference.start, monitor.reference.before)
    start = end = window_of(first_day, monitor.window).start
    for _ in range(LEAST_WINDOWS[monitor.window]):
        end = window_of(end, monitor.window).end
    return Window(start, end)


def why_no_early(monitor: Monitor) -> str | None:
    if not monitor.drift.early:
        return "drift.early is false"
    if not (monitor.family.has_events or monitor.family.has_exposure):
        return "they are for events and claims, which arrive one by one"
    return None if monitor.outcomes.times else "outcomes.time is not set"


def learnt_habits(
    job: Job, diary: Diary, span: Window, kept: Mapping[str, Any] | None, first_day: date
) -> Mapping[str, Any] | None:
    """JSON for `expectation_of`. It is learnt again only when the reference's windows change."""
    monitor = job.monitor
    with job.reading() as stored:
        checks = stored.judgements.checks()
        own = {day: check for day, check in checks.items() if span.start <= day < span.end}
        if not own or window_of(max(checks), monitor.window).end < span.end:
            return None
        shaping = span, own, monitor.outcomes, monitor.exclude, sorted(monitor.segments)
        key = digest(shaping)
        is_purged = window_of(first_day, monitor.window).start > span.start
        if kept and (kept["key"] == key or (is_purged and kept["from"] == span.start.isoformat())):
            return kept
        history = History(job, stored, checks)
        wide = Window(window_of(span.start, monitor.window).start, span.end)
        judged = {
            series.name: usable_tally(history.periods(series, wide))
            for series in history.first_seen
        }
    days, events = diary.during(span), diary.events(span, None)
    ages, family = monitor.outcomes.delay.days + 1, monitor.family.of_one_target
    habits = {
        name: Habit.learnt(family, tally, scores_of(days, name), events[name][:, 1:], ages)
        for name, tally in judged.items()
        if name in events
    }
    return {
        "key": key,
        "from": span.start.isoformat(),
        "lag": _lag(monitor, [*events.values()]),
        "habits": {name: to_plain(habit) for name, habit in habits.items() if habit},
    }


def _lag(monitor: Monitor, events: Sequence[Floats]) -> int | None:
    """The days that it takes to record an event; None where nothing says."""
    outcomes = monitor.outcomes
    if outcomes.recorded and outcomes.time and events:
        seen, _, happened, *_, count = np.concatenate(events).T
        return recording_lag(seen - happened, count)
    if outcomes.within is None:
        return None
    return ceil((outcomes.delay - outcomes.within) / timedelta(days=1))


def expectation_of(
    monitor: Monitor, learnt: Mapping[str, Any] | None, after: date, switches: Sequence[Switch]
) -> Expectation:
    """`after` is the end of the reference."""
    habits, lag = (learnt["habits"], learnt["lag"]) if learnt else ({}, None)
    later = [switch for switch in switches if switch.day >= after]
    doubt = None
    if monitor.family.has_exposure and monitor.outcomes.value:
        doubt = "Amounts may yet be revised upwards, so only too high a total is warned of."
    elif lag is None:
        has_horizon = monitor.family.has_events and not monitor.predictions.classes
        within = " or outcomes.within" if has_horizon else ""
        doubt = (
            "Too few events could be a slow feed, so only too many are warned of. Set "
            f"outcomes.recorded{within} beside outcomes.time to have both."
        )
    if monitor.predictions.classes and switches and switches[-1].logged == "raw":
        # One class's scores cannot be mapped without the others.
        habits = {}
        doubt = "Under a live map, classes get early warnings only with logged: corrected."
    return Expectation(
        {name: from_plain(Habit, plain) for name, plain in habits.items()},
        lag or 0,
        doubt,
        later[-1].day if later else after,
        partial(as_served, monitor.family, switches),
        monitor.reference is PERFECT or bool(later and later[-1].version),
    )


def calibrated_since(history: History, series: Series, since: date) -> Window | None:
    """The latest windows that start on or after a day, if all are `ok` and they suffice."""
    own = [each for each in history.stored.judgements.statuses() if each[0] == series.name]
    sound = list(takewhile(lambda each: each[1] >= since and each[3] == "ok", reversed(own)))
    if not sound or series not in history.first_seen:
        return None
    span, family = Window(sound[-1][1], sound[0][2]), history.monitor.family
    size = family.size_of(Tally.sum(period.tally for period in history.periods(series, span)))
    is_enough = (span.end - span.start).days >= _DAYS_TO_HOLD and size >= 2 * family.least
    return span if is_enough else None
