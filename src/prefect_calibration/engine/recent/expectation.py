"""What the recent days are held against: the reference, its events' timing, and the live map."""

from collections.abc import Sequence
from datetime import date, timedelta
from itertools import takewhile
from math import ceil

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.core.days import scores_of
from prefect_calibration.core.plain import digest
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.recent.diary import DayReader
from prefect_calibration.stats.arrivals import recording_lag
from prefect_calibration.storage.database import Stored
from prefect_calibration.timeline.events import EventProfile, EventProfiles
from prefect_calibration.timeline.reference import LEAST_WINDOWS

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


def learn_event_profiles(
    job: Job, reader: DayReader, span: Window, kept: EventProfiles | None, first_day: date
) -> EventProfiles | None:
    """Learn how fast events came in the reference. That is done again only when it changes."""
    monitor = job.monitor
    with job.reading() as stored:
        checks = stored.judgements.checks()
        own = {day: check for day, check in checks.items() if day in span}
        if not own or window_of(max(checks), monitor.window).end < span.end:
            return None
        key = digest((span, own, monitor.outcomes, monitor.exclude, sorted(monitor.segments)))
        is_purged = window_of(first_day, monitor.window).start > span.start
        if kept and (kept.key == key or (is_purged and kept.start == span.start)):
            return kept
        timelines = job.timelines(stored, checks)
        wide = Window(window_of(span.start, monitor.window).start, span.end)
        judged = {series.name: timelines.rows(series, wide) for series in timelines.first_seen}
    days, events = reader.during(span), reader.events(span, None)
    ages, family = monitor.outcomes.delay.days + 1, monitor.family.of_one_target
    profiles = {
        name: EventProfile.learnt(family, tally, scores_of(days, name), events[name][:, 1:], ages)
        for name, tally in judged.items()
        if name in events
    }
    by_series = {name: profile for name, profile in profiles.items() if profile}
    return EventProfiles(key, span.start, _lag(monitor, [*events.values()]), by_series)


def _lag(monitor: Monitor, events: Sequence[Floats]) -> int | None:
    """The days that it takes to record an event; None where nothing says."""
    outcomes = monitor.outcomes
    if outcomes.recorded and outcomes.time and events:
        seen, _, happened, *_, count = np.concatenate(events).T
        return recording_lag(seen - happened, count)
    if outcomes.within is None:
        return None
    return ceil((outcomes.delay - outcomes.within) / timedelta(days=1))


def calibrated_since(job: Job, stored: Stored, series: Series, since: date) -> Window | None:
    """Return the latest windows that start on or after a day, if all are `ok` and they suffice."""
    timelines, family = job.timelines(stored), job.monitor.family
    later = stored.judgements.verdicts(Window(since, date.max), series.name).get(series.name, [])
    sound = list(takewhile(lambda verdict: verdict.status == "ok", reversed(later)))
    if not sound or series not in timelines.first_seen:
        return None
    span = Window(sound[-1].window.start, sound[0].window.end)
    is_enough = family.size_of(timelines.rows(series, span)) >= 2 * family.least
    return span if is_enough and (span.end - span.start).days >= _DAYS_TO_HOLD else None
