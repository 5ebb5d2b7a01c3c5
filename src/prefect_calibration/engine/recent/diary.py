"""Keeping the stored days current. A run reads the newest, and a few older ones in turn."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from datetime import date

import numpy as np

from prefect_calibration.core.bins import Bins
from prefect_calibration.core.days import Day, score_cells
from prefect_calibration.core.faults import bad_only
from prefect_calibration.core.readings import Reading
from prefect_calibration.core.series import ALL, LEAST_GROUP, RARE, SegmentNames, Series
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.windows import DAY, Window, each_day
from prefect_calibration.sources.days import Binned, read_arrivals, read_days
from prefect_calibration.sources.source import Source

READ_AGAIN = 3
"""Complete days that every run reads again."""
IN_TURN = 4
"""Older days that the first run of a day reads again."""
_LOADS_KEPT = 40


class DayReader:
    """The days as they are stored, with what this run has read. It writes nothing.

    Attributes:
        series: all that the days name.
        changed: the days that were read in this run.
    """

    def __init__(
        self, source: Source, today: date, days: Mapping[date, Day], series: Iterable[Series]
    ) -> None:
        self.source, self.today, self.days = source, today, dict(days)
        self.series = {each.name: each for each in series}
        source.names = SegmentNames(self.series.values())
        self.changed: set[date] = set()
        self._scored: set[date] = set()

    def during(self, span: Window | None) -> list[Day]:
        return [self.days[day] for day in each_day(span) if day in self.days] if span else []

    def in_turn(self, span: Window) -> list[date]:
        """Each day of `span` has its turn, as `today` moves on."""
        every = each_day(span)
        turns = -(-len(every) // IN_TURN)
        # The span moves on by a day as well, so the turn is counted from its end.
        return every[::-1][self.today.toordinal() % max(turns, 1) * IN_TURN :][:IN_TURN]

    def read(self, wanted: Collection[date], bins: Mapping[str, Bins], trusts_from: date) -> None:
        """Before `trusts_from`, a day that has lost all rows of any series stays as it was."""
        if not (due := sorted(set(wanted) - self._scored)):
            return
        self._scored.update(due)
        for reading, binned in read_days(self.source, due, bins):
            self.series |= {each.name: each for each in reading.tallies}
            day, before = self._day(reading, binned), self.days.get(reading.window.start)
            if before and day.day < trusts_from and self._has_lost_series(before, day):
                continue
            if before:
                grew = [[before.age, before.size()]] if day.size() != before.size() else []
                loads = [*before.loads, *grew][-_LOADS_KEPT:]
                day = replace(day, loads=loads, arrivals=before.arrivals)
            self._keep(day)

    def read_events(self, scored: Window, seen: Collection[date]) -> None:
        """The events that could first be seen on those days, of the predictions of `scored`."""
        for span in _stretches(sorted(day for day in seen if day in self.days)):
            by_day: dict[int, dict[str, Floats]] = defaultdict(dict)
            for name, cells in self.events(scored, span).items():
                for ordinal in np.unique(cells[:, 0]):
                    by_day[int(ordinal)][name] = cells[cells[:, 0] == ordinal, 1:]
            for day in self.during(span):
                self._keep(replace(day, arrivals=by_day[day.day.toordinal()]))

    def events(self, scored: Window, seen: Window | None) -> dict[str, Floats]:
        found: dict[str, list[Floats]] = defaultdict(list)
        versions = {None, *(series.version for series in self.series.values())}
        for series, cells in read_arrivals(self.source, scored, seen).items():
            # A label that no day was stored under is too rare to be named.
            found[
                (series if series.version in versions else replace(series, model=RARE)).name
            ].append(cells)
        return {name: np.concatenate(parts) for name, parts in found.items()}

    def _has_lost_series(self, before: Day, after: Day) -> bool:
        columns = None, *self.source.monitor.segments
        for name in before.scores.keys() - after.scores.keys():
            series = self.series.get(name)
            is_named = series and series.has_labels and series.column in columns
            if name == ALL or (is_named and before.size(name) >= LEAST_GROUP):
                return True
        return bool(before.size() and not after.size())

    def _keep(self, day: Day) -> None:
        self.days[day.day] = day
        self.changed.add(day.day)

    def _day(self, reading: Reading, binned: Binned) -> Day:
        profile = reading.profile
        rows = {each.name: profile.predictions_in(each) for each in reading.tallies}
        return Day(
            reading.window.start,
            {name: count for name, count in rows.items() if count},
            {name: bad for name in rows if (bad := bad_only(profile.left_out_of(name)))},
            {each.name: score_cells(own) for each, own in reading.tallies.items() if len(own)},
            {series.name: counts for series, counts in binned.items()},
            age=(self.today - reading.window.start).days,
        )


def _stretches(days: list[date]) -> list[Window]:
    spans: list[Window] = []
    for day in days:
        start = spans.pop().start if spans and spans[-1].end == day else day
        spans.append(Window(start, day + DAY))
    return spans
