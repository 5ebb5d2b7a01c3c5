"""Summarises what the detectors saw of the days that are not yet mature."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from prefect_calibration.core.days import Recent, RecentDay, RecentSegment
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, Series, by_served
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.windows import DAY
from prefect_calibration.detectors.early import EventsSoFar
from prefect_calibration.detectors.shift import Distribution
from prefect_calibration.stats.stability import stability
from prefect_calibration.timeline.days import DailyTimeline


def summarise_days(timelines: Sequence[DailyTimeline], delay_days: int, notes: list[str]) -> Recent:
    """Count the rows, PSI and events of each series, and of all rows by day. Those come first."""
    whole = timelines[0]
    by_series = {each.series: each for each in timelines}
    versions = by_served(by_series)
    first = sum(day.start < whole.mature_before for day in whole.periods)
    days = whole.periods[first:]
    ordinals = np.array([day.start.toordinal() for day in days], dtype=int)
    events_so_far = cache(EventsSoFar.of)
    scores = cache(lambda timeline: Distribution(timeline, None))

    def parts(series: Series) -> list[DailyTimeline]:
        return [by_series[each] for each in versions.get(series, [series])]

    def events(series: Series) -> Floats | None:
        """Return those seen and those due, by day, over all model versions."""
        found = [own for each in parts(series) if (own := events_so_far(each))]
        sums = np.zeros((2, len(days)))
        for own in found:
            place = ordinals - own.first.toordinal()
            counts = np.array([own.arrivals.counts, own.arrivals.due])
            sums[:, place >= 0] += counts[:, place[place >= 0]]
        return sums if found else None

    def psi(series: Series, places: Sequence[int]) -> float | None:
        """Return that of the largest version. One that is not in the reference has none."""
        lead = max(parts(series), key=lambda t: sum(t.periods[i].predictions for i in places))
        counts = scores(lead).counts([lead.periods[i] for i in places])[1].sum(0)
        return stability(counts, scores(lead).usual.total).value

    segments = []
    for series, timeline in by_series.items():
        own = timeline.periods[first:]
        rows, bad = sum(day.predictions for day in own), sum(day.bad_rows for day in own)
        if rows >= LEAST_GROUP or series == EVERYONE:
            week = [i for i, day in enumerate(own, first) if day.predictions][-7:]
            so_far = events(series)
            totals = [None, None] if so_far is None else so_far.sum(1).tolist()
            segments.append(RecentSegment(series.name, rows, bad, psi(series, week), *totals))
    so_far = events(EVERYONE)
    pairs = [(None, None)] * len(days) if so_far is None else so_far.T.tolist()
    by_day = [
        RecentDay(day.start, day.predictions, day.bad_rows, psi(EVERYONE, [i]), *pair)
        for i, (day, pair) in enumerate(zip(days, pairs, strict=True), first)
    ]
    before = whole.last_day + DAY
    newest = max((day.start for day in whole.periods if day.predictions), default=None)
    start = days[0].start if days else before
    return Recent(whole.today, start, before, delay_days, newest, segments, by_day, notes)
