"""Stored windows: each revision's profile, tallies and metrics."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

import numpy as np
import sqlalchemy as sa

from prefect_calibration.readings import Profile, Reading
from prefect_calibration.stats.features import FeatureSums
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.stats.panel import Panel
from prefect_calibration.stats.tally import Tally
from prefect_calibration.storage import packing
from prefect_calibration.storage.scope import Condition, Scope
from prefect_calibration.storage.tables import metrics, now, readings, settings, tallies
from prefect_calibration.windows import Window

EVERY_DAY = Window(date.min, date.max)


@dataclass(frozen=True)
class StoredWindow:
    """The current revision of a window."""

    window: Window
    revision: int
    profile: Profile
    last_read_at: datetime


class Readings(Scope):
    def windows(self, span: Window = EVERY_DAY) -> dict[date, StoredWindow]:
        """By their start, in order."""
        c = readings.c
        query = self._current(span, c.window_start, c.window_end, c.revision, c.last_read_at)
        return {
            start: StoredWindow(Window(start, end), revision, Profile(**profile), read_at)
            for start, end, revision, read_at, profile in self.connection.execute(
                query.add_columns(c.profile)
            )
        }

    def unbroken(self, start: date) -> list[StoredWindow]:
        """The windows from `start` up to the first that is not stored yet."""
        stored, found = self.windows(Window(start, date.max)), []
        while start in stored:
            found.append(stored[start])
            start = stored[start].window.end
        return found

    def tallies(self, span: Window, segment: str) -> dict[date, Tally]:
        moments = KINDS[self.monitor.kind].moments
        found = self._samples(span, tallies.c.cells, tallies.c.segment == segment)
        return {start: packing.unpack_tally(cells, moments) for start, _, cells in found}

    def panels(self, span: Window, segment: str | None = None) -> dict[str, dict[date, Panel]]:
        """By segment, then by the window's start."""
        where = sa.true() if segment is None else tallies.c.segment == segment
        found: dict[str, dict[date, Panel]] = defaultdict(dict)
        for start, name, panel in self._samples(span, tallies.c.panel, where):
            found[name][start] = packing.unpack_panel(panel)
        return found

    def features(self, span: Window) -> dict[date, FeatureSums]:
        query = self._current(span, readings.c.window_start, readings.c.features)
        return {start: sums for start, sums in self.connection.execute(query) if sums}

    def holds(self, reading: Reading) -> bool:
        """Whether the current revision is this reading, apart from rounding."""
        query = self._current(reading.window, readings.c.profile, readings.c.signature)
        if (stored := self.connection.execute(query).first()) is None:
            return False
        counts = {**vars(reading.profile), "labels": list(reading.profile.labels), "days": None}
        signature = _signature(reading)
        return (
            {**stored.profile, "days": None} == counts
            and len(stored.signature) == len(signature)
            and np.allclose(stored.signature, signature, rtol=1e-10, atol=0)
        )

    def unchanged_since(self, outcome_rows: int, today: date) -> date:
        """Record how many outcomes the source has. Returns the day that number was first seen."""
        has_changed = settings.c.outcome_rows.is_distinct_from(outcome_rows)
        self._update(settings, has_changed, outcome_rows=outcome_rows, outcome_rows_since=today)
        since: date = self.connection.scalar(self._select(settings, settings.c.outcome_rows_since))
        return since

    def mark_read(self, starts: Sequence[date]) -> None:
        is_read = readings.c.window_start.in_(starts)
        self._update(readings, is_read, readings.c.is_current, last_read_at=now())

    def add(self, reading: Reading, panels: Mapping[str, Panel]) -> None:
        """Store a new revision. Earlier ones stay."""
        start, kind = reading.window.start, KINDS[self.monitor.kind]
        latest = self.connection.scalar(self._current(reading.window, readings.c.revision))
        for table in (readings, metrics) if latest else ():
            self._update(table, table.c.window_start == start, is_current=False)
        key = {"window_start": start, "revision": (latest or 0) + 1}
        row = {
            "window_end": reading.window.end,
            "is_current": True,
            "created_at": now(),
            "last_read_at": now(),
            "profile": vars(reading.profile),
            "signature": _signature(reading),
            "features": reading.features,
        }
        self._insert(readings, [key | row])
        samples = [
            {
                **key,
                "segment": segment,
                "row_count": panel.rows,
                "events": panel.events,
                "missing_outcomes": panel.missing_outcomes,
                "cells": packing.pack_tally(
                    kind.coarsened(reading.tallies[segment], self.monitor.thresholds)
                ),
                "panel": packing.pack_panel(panel),
            }
            for segment, panel in panels.items()
        ]
        self._insert(tallies, samples)
        self._insert(
            metrics,
            (
                {**key, **row, "segment": segment, "is_current": True}
                for segment, panel in panels.items()
                for row in packing.metric_rows(panel.metrics)
            ),
        )

    def _current(self, span: Window, *columns: Any) -> "sa.Select[*tuple[Any, ...]]":
        start = readings.c.window_start
        query = self._select(readings, *columns).where(readings.c.is_current)
        return query.where(start >= span.start, start < span.end).order_by(start)

    def _samples(self, span: Window, column: sa.Column[Any], where: Condition) -> Iterable[Any]:
        same_revision = (tallies.c[key.name] == key for key in readings.primary_key)
        query = self._current(span, readings.c.window_start, tallies.c.segment, column)
        return self.connection.execute(query.where(*same_revision, where))


def _signature(reading: Reading) -> list[float]:
    """Sums that change when any score, outcome, day or feature does."""
    sums = []
    for _, tally in sorted(reading.tallies.items()):
        day = tally.day - reading.window.start.toordinal() + 1
        for weight in (tally.rows, tally.total):
            sums += [weight.sum(), weight @ day, weight @ tally.prediction]
        sums.append(tally.rows @ tally.prediction**2)
    for item in reading.features["sums"] if reading.features else ():
        sums.append(item["top"][2] + item["rest"][2])
    return [float(value) for value in sums]
