"""A monitor's stored windows, in the form that the alarm rule takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from prefect_calibration.drift.records import ALL, Period
from prefect_calibration.readings import Check
from prefect_calibration.stats.tally import Tally
from prefect_calibration.storage.readings import Readings, StoredWindow
from prefect_calibration.windows import Window


@dataclass(frozen=True)
class History:
    """Consecutive windows, with the gate's check of each."""

    readings: Readings
    stored: list[StoredWindow]
    checks: Mapping[date, Check]

    @property
    def span(self) -> Window:
        return Window(self.stored[0].window.start, self.stored[-1].window.end)

    @cached_property
    def first_seen(self) -> dict[str, date]:
        """Every segment, with the start of the first window that has it."""
        first = {ALL: self.span.start}
        for item in self.stored:
            for segment in item.profile.segments:
                first.setdefault(segment, item.window.start)
        return first

    def windows(self, span: Window) -> list[Window]:
        return [item.window for item in self.stored if span.start <= item.window.start < span.end]

    def problems(self, start: date, segment: str) -> list[str]:
        problems = self.checks[start].problems
        return list(problems.get(ALL) or problems.get(segment, ()))

    def periods(self, segment: str, span: Window) -> list[Period]:
        tallies = self.readings.tallies(span, segment)
        panels = self.readings.panels(span, segment)[segment]
        return [
            Period(
                window,
                tallies.get(window.start, Tally.of([], [])),
                self.problems(window.start, segment),
                panels[window.start].metrics if window.start in panels else {},
            )
            for window in self.windows(span)
        ]
