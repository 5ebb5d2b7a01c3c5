"""The store's judged windows, as recalibration reads them."""

from dataclasses import replace
from datetime import date, timedelta
from functools import cached_property
from itertools import takewhile

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.drift.findings import Finding, news
from prefect_calibration.drift.records import ALL, Incident
from prefect_calibration.recalibration.past import Alarm, Samples
from prefect_calibration.recalibration.register import Register
from prefect_calibration.stats.tally import Tally
from prefect_calibration.storage.judgements import Judgements
from prefect_calibration.storage.outbox import Outbox
from prefect_calibration.storage.readings import Readings
from prefect_calibration.tasks.history import History
from prefect_calibration.tasks.judge import judge_from
from prefect_calibration.windows import Window

LONGEST_WINDOW = timedelta(days=92)
"""A quarter. Under other settings, the window that holds a day may start this long before it."""
_RANKING = ("limit:auc", "limit:average_precision")
"""No map can mend these."""


class StoredPast:
    """Lives inside one transaction, and follows the changes that are made to `register`."""

    def __init__(
        self, connection: sa.Connection, monitor: Monitor, register: Register, *, muted: bool
    ) -> None:
        self.register, self.muted = register, muted
        self.judgements, self.outbox = Judgements(connection, monitor), Outbox(connection, monitor)
        self.reference = self.judgements.reference()
        readings, checks = Readings(connection, monitor), self.judgements.checks()
        stored = [item for start, item in readings.windows().items() if start in checks]
        self.history = History(readings, stored, checks, register.switches)
        self.incidents = self.judgements.incidents()
        # Every usable window from the day `_read_from` on. Earlier ones are read when asked for.
        self._samples: dict[Window, Tally] = {}
        self._read_from = date.max

    @cached_property
    def windows(self) -> list[Window]:
        # A window that another run has read again is not through the quality gate yet.
        checks, first = self.history.checks, self.reference.end if self.reference else date.max
        sound = takewhile(
            lambda item: item.revision == checks[item.window.start].revision, self.history.stored
        )
        return [item.window for item in sound if item.window.start >= first]

    def samples(self, span: Window) -> Samples:
        if span.start < self._read_from:
            earlier = self.history.periods(ALL, Window(span.start, self._read_from))
            self._samples = {p.window: p.tally for p in earlier if p.is_usable} | self._samples
            self._read_from = span.start
        return {w: tally for w, tally in self._samples.items() if span.start <= w.start < span.end}

    def segments(self, span: Window) -> dict[str, Tally]:
        return {
            segment: Tally.sum(p.tally for p in self.history.periods(segment, span) if p.is_usable)
            for segment in self.history.first_seen
            if segment != ALL
        }

    def alarms(self, window: Window) -> list[Alarm]:
        return [
            Alarm(None if each.segment == ALL else each.segment, each.opened, each.since)
            for each in self.incidents
            if _is_mendable(each) and each.opened <= window.start < (each.closed or date.max)
        ]

    def judge_again(self, day: date) -> None:
        self.judgements.outdate_other_settings(day - LONGEST_WINDOW)
        self.history = replace(self.history, switches=self.register.switches)
        self._read_from, self._samples = date.max, {}
        affected = [item.window for item in self.history.stored if item.window.end > day]
        if self.reference and affected:
            judge_from(self.history, self.reference, affected[0].start, muted=self.muted)
            self.incidents = self.judgements.incidents()
            self._correct_openings()

    def _correct_openings(self) -> None:
        """Where a later incident has taken the place of the one that was told, tell that."""
        told = self.outbox.told()
        for incident in self.incidents:
            last = told.get(incident.topic)
            is_stale = last and last.details.get("opened") != incident.opened.isoformat()
            if last and is_stale and incident.closed is None:
                earlier = [i for i in self.incidents if i.topic == incident.topic and i.closed]
                found: list[Finding] = news(earlier, {last.topic: last}, date.max)
                self.outbox.add(found + news([incident], {}, date.max), muted=self.muted)


def _is_mendable(incident: Incident) -> bool:
    return incident.kind in ("drift", "miscalibrated") and incident.indicator not in _RANKING
