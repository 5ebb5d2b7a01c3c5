"""A monitor's stored windows, in the form that the alarm rule takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from prefect_calibration.drift.records import ALL, Period, Rebase
from prefect_calibration.readings import Check
from prefect_calibration.recalibration.losses import LOSSES
from prefect_calibration.recalibration.register import Switch
from prefect_calibration.recalibration.served import as_served, is_corrected, own_span
from prefect_calibration.stats.compute import compute_panel
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.stats.panel import Panel
from prefect_calibration.stats.tally import Tally
from prefect_calibration.storage.readings import Readings, StoredWindow
from prefect_calibration.windows import Window


@dataclass(frozen=True)
class History:
    """Consecutive windows, with the gate's check of each and the maps that were live."""

    readings: Readings
    stored: list[StoredWindow]
    checks: Mapping[date, Check]
    switches: Sequence[Switch]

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

    def served(self, segment: str, span: Window) -> dict[date, Tally]:
        """The tallies of the scores that were served, by window start."""
        loss = LOSSES[self.readings.monitor.kind]
        tallies = self.readings.tallies(span, segment)
        return {start: as_served(loss, self.switches, tally) for start, tally in tallies.items()}

    def periods(self, segment: str, span: Window) -> list[Period]:
        """The windows as they were served, without their metrics."""
        tallies = self.served(segment, span)
        return [
            Period(
                item.window,
                tallies.get(item.window.start, Tally.of([], [])),
                self.problems(item.window.start, segment),
                others_have_rows=segment != ALL and item.profile.predictions > 0,
            )
            for item in self.stored
            if span.start <= item.window.start < span.end
        ]

    def measured(
        self, segment: str, periods: Sequence[Period], after: date
    ) -> tuple[list[Period], dict[date, Panel]]:
        """`periods`, with metrics for those that start after a day; and their corrected panels."""
        monitor = self.readings.monitor
        raw = self.readings.panels(Window(after, date.max), segment)[segment]
        measured, corrected = [], {}
        for period in periods:
            start = period.window.start
            panel = raw.get(start) if start > after else None
            if panel and is_corrected(self.switches, period.tally):
                fresh = compute_panel(
                    period.tally, KINDS[monitor.kind], thresholds=monitor.thresholds
                )
                panel = corrected[start] = replace(fresh, missing_outcomes=panel.missing_outcomes)
            measured.append(replace(period, metrics=panel.metrics) if panel else period)
        return measured, corrected

    def rebases(self, segment: str, reference: Window, start: date) -> list[Rebase]:
        """The references that maps brought, for the windows from `start` on."""
        loss = LOSSES[self.readings.monitor.kind]
        # A reference that was set on days after a map went live takes the place of the map's own.
        switches = [switch for switch in self.switches if switch.day >= reference.end]
        in_force = max(sum(switch.day <= start for switch in switches) - 1, 0)
        rebases = []
        for day, version, _ in switches[in_force:]:
            periods = []
            if version:
                periods = [
                    replace(period, tally=loss.mapped(period.tally, version.update))
                    for period in self.periods(segment, own_span(version))
                ]
            rebases.append(Rebase(day, periods))
        return rebases
