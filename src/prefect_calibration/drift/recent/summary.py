"""The figures of the days that are not yet mature, for `status` and the report."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from prefect_calibration.core.days import Daily, Day, Recent, Tail
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, Series, by_served
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.windows import DAY
from prefect_calibration.drift.recent.early import Progress
from prefect_calibration.drift.recent.scene import Scene
from prefect_calibration.drift.recent.shift import Distribution, Yardstick
from prefect_calibration.stats.stability import stability


def summarise(
    scene: Scene,
    yardstick: Yardstick,
    progress: Mapping[Series, Progress],
    delay_days: int,
    notes: list[str],
) -> Recent:
    days = [day for day in scene.days if day.day >= scene.mature_before]
    ordinals = np.array([day.day.toordinal() for day in days], dtype=int)
    versions = by_served(scene.series)

    def events(series: Series) -> Floats | None:
        """Those seen and those due, by day. With versions, of all of them."""
        parts = [progress[each] for each in versions.get(series, [series]) if each in progress]
        sums = np.zeros((2, len(days)))
        for own in parts:
            place = ordinals - own.first.toordinal()
            sums[:, place >= 0] += np.array([own.arrivals.counts, own.arrivals.due])[
                :, place[place >= 0]
            ]
        return sums if parts else None

    scores = cache(lambda series: Distribution(scene, yardstick, series, None))

    def psi(series: Series, some: Sequence[Day]) -> float | None:
        """With versions, of that with most rows. One that is not in the reference has none."""
        lead = max(versions.get(series, [series]), key=lambda s: sum(d.size(s.name) for d in some))
        return stability(scores(lead).counts(some)[1].sum(0), scores(lead).usual.total).value

    tails, dailies = [], []
    for series in scene.series:
        rows = sum(day.size(series.name) for day in days)
        if rows < LEAST_GROUP and series != EVERYONE:
            continue
        week, so_far = [day for day in days if day.size(series.name)][-7:], events(series)
        latest = psi(series, week)
        totals = [None, None] if so_far is None else so_far.sum(1).tolist()
        bad = sum(day.bad(series.name) for day in days)
        tails.append(Tail(series.name, rows, bad, latest, *totals))
        if series == EVERYONE:
            pairs = [(None, None)] * len(days) if so_far is None else so_far.T.tolist()
            dailies = [
                Daily(day.day, day.size(), day.bad(), psi(series, [day]), *pair)
                for day, pair in zip(days, pairs, strict=True)
            ]
    before = scene.last + DAY
    start = days[0].day if days else before
    newest = max((day.day for day in scene.days if day.size()), default=None)
    return Recent(scene.today, start, before, delay_days, newest, tails, dailies, notes)
