"""A monitor's stored windows, in the form that the detectors take."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from functools import cache, cached_property, partial
from itertools import takewhile

from prefect_calibration.config.exclusions import Cut
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.readings import Check, Profile, StoredWindow
from prefect_calibration.core.series import ALL, EVERYONE, Series, by_served
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.drift.case import Basis, Period
from prefect_calibration.drift.reference import LEAST_WINDOWS
from prefect_calibration.drift.succession import Share, Spell, holding, spells
from prefect_calibration.engine.job import Job
from prefect_calibration.recalibration.register import Switch, as_served, is_corrected
from prefect_calibration.storage.database import Stored
from prefect_calibration.storage.kept import cut_in, kept_tallies

ROWS_FOR_A_SCALE = 50
"""With no reference, so many rows show where the scores lie."""


def to_judge(stored: Stored, span: Window) -> list[StoredWindow]:
    """The windows of `span`, and later ones that have verdicts, since those rest on them."""
    judged_before = (stored.judgements.latest_start() or date.min) + timedelta(days=1)
    return stored.readings.unbroken(Window(span.start, max(span.end, judged_before)))


def _treated_share(profile: Profile, series: Series) -> float:
    treated = profile.left_out_of(series.name).get("treated", 0)
    return treated and treated / profile.predictions_in(series)


class History:
    """Consecutive windows, with the gate's check of each and the decisions that bear on them.

    It lives inside one transaction, and writes nothing. Unless given, the checks are those stored.
    """

    def __init__(
        self, job: Job, stored: Stored, checks: Mapping[date, Check] | None = None
    ) -> None:
        checks = stored.judgements.checks() if checks is None else checks
        checks = {k: check for k, check in checks.items() if k >= stored.judgements.since}
        self.monitor, self.stored, self.checks = job.monitor, stored, checks
        span = Window(min(checks), max(checks) + timedelta(days=1)) if checks else None
        self.items = to_judge(stored, span) if span else []
        self.register = stored.decisions.register()
        self._tallies, self._switches = job.tallies, cache(self.register.switches_of)
        self.spells = cache(self._spells)
        self._cut_by: dict[Window, set[str | None]] = {}

    @property
    def is_checked(self) -> bool:
        """False if another run has stored a window since the checks were made."""
        return len(self._checked) == len(self.items) == len(self.checks)

    @property
    def span(self) -> Window:
        return Window(self.items[0].window.start, self.items[-1].window.end)

    @cached_property
    def first_seen(self) -> dict[Series, date]:
        """Every series that is judged, with the start of the first window that has it."""
        first, named = {ALL: self.span.start}, self.stored.readings.series
        for item in self._checked:
            for name in item.profile.segments:
                first.setdefault(name, item.window.start)
        return {
            named[name]: start for name, start in first.items() if not named[name].is_challenger
        }

    def within(self, span: Window) -> list[StoredWindow]:
        return [item for item in self._checked if span.start <= item.window.start < span.end]

    def problems(self, start: date, series: Series) -> list[str]:
        problems = self.checks[start].problems
        return list(
            problems.get(ALL) or problems.get(series.whole.name) or problems.get(series.name, ())
        )

    def _columns(self, item: StoredWindow) -> set[str | None]:
        """Those that the window was cut by. A segment that was not read has not gone silent."""
        if item.window not in self._cut_by:
            named = self.stored.readings.series
            self._cut_by[item.window] = {named[name].column for name in item.profile.segments}
        return self._cut_by[item.window]

    def cut(self, series: Series, item: StoredWindow) -> Cut | None:
        return cut_in(self.stored.readings, series, item)

    def _after_exclusion(self, series: Series, item: StoredWindow, period: Period) -> Period:
        if (cut := self.cut(series, item)) is None:
            return period
        if cut.rest:
            return replace(period, left_out=cut.reason)
        return replace(period, problems=[cut.reason], is_excluded=True)

    def periods(self, series: Series, span: Window) -> list[Period]:
        """The windows as they were served, without their metrics or what is excluded."""
        items = self.within(span)
        tallies = self._as_served(series, items)
        return [
            self._after_exclusion(
                series,
                item,
                Period(
                    item.window,
                    tally,
                    self.problems(item.window.start, series),
                    others_have_rows=series.column in self._columns(item),
                    treated_share=_treated_share(item.profile, series),
                ),
            )
            for item, tally in zip(items, tallies, strict=True)
        ]

    def _as_served(self, series: Series, items: Sequence[StoredWindow]) -> list[Tally]:
        """A map corrects only the version that it was made for."""
        parts = self.versions_of(series) if self.register.versions else []
        load = partial(self._tallies.get, self.stored)
        each = [
            [
                as_served(self.monitor.family, self._switches(part.version), tally)
                for tally in kept_tallies(self.stored.readings, part, items, load)
            ]
            for part in parts or [series]
        ]
        return [Tally.sum(tallies) for tallies in zip(*each, strict=True)] if parts else each[0]

    def versions_of(self, series: Series) -> list[Series]:
        return self._versions.get(series, []) if self.monitor.predictions.version else []

    @cached_property
    def _versions(self) -> dict[Series, list[Series]]:
        return by_served(self.first_seen)

    def _spells(self, series: Series) -> list[Spell]:
        """When a version was in use, in a segment."""
        whole = None if series.is_whole else self.spells(series.whole)
        return spells(
            Share(
                item.window.start,
                item.profile.predictions_in(series),
                item.profile.predictions_in(series.served),
                not self.problems(item.window.start, EVERYONE),
                whole is not None and not holding(whole, item.window.start),
            )
            for item in self.within(Window(self.first_seen[series], date.max))
        )

    def serving(self, day: date, segment: Series = EVERYONE) -> list[str]:
        """The versions that are in use in the window from `day`, that with most rows first."""
        live = [each for each in self.versions_of(segment) if holding(self.spells(each), day)]
        for item in self.within(Window(day, day + timedelta(days=1))) if live else ():
            live.sort(key=lambda each: (-item.profile.predictions_in(each), each.name))
        return [str(each.version) for each in live]

    def switches(self, series: Series) -> list[Switch]:
        """Those that bear on any of its rows."""
        return self._switches(series.version) if series.version else self.register.switches

    def measured(
        self, series: Series, periods: Sequence[Period], after: date
    ) -> tuple[list[Period], dict[date, Panel]]:
        """`periods`, with metrics for those that start after a day; and their corrected panels."""
        monitor, switches = self.monitor, self.switches(series)
        due = {
            period.window.start: period.tally
            for period in periods
            if period.window.start > after
            if period.left_out or is_corrected(switches, period.tally)
        }
        if not (monitor.drift.limits or due):
            return list(periods), {}
        raw = self.stored.readings.panels(Window(after, date.max), series.name)[series.name]
        panels = {start: panel for start, panel in raw.items() if start > after}
        due = {start: tally for start, tally in due.items() if start in panels}
        fresh = monitor.family.panels(list(due.values()), monitor.thresholds)
        corrected = {
            start: replace(panel, missing_outcomes=panels[start].missing_outcomes)
            for start, panel in zip(due, fresh, strict=True)
        }
        panels |= corrected
        measured = [
            replace(period, metrics=panel.metrics)
            if (panel := panels.get(period.window.start))
            else period
            for period in periods
        ]
        return measured, corrected

    def bases(self, series: Series, reference: Window, start: date) -> list[Basis]:
        """Which reference and map hold, for the windows from `start` on."""
        # A reference that was set on days after a map went live takes the place of the map's own.
        switches = [
            switch for switch in self._switches(series.version) if switch.day >= reference.end
        ]
        in_force = max(sum(switch.day <= start for switch in switches) - 1, 0)
        is_stated = reference.start == reference.end
        scale = self._scale(series.whole) if is_stated else []
        bases = [Basis(date.min, scale, is_stated=True)] if is_stated else []
        for day, version, _ in switches[in_force:]:
            cause = "A recalibration went live" if version else "The recalibration was withdrawn"
            if version is None or is_stated:
                bases.append(Basis(day, scale, cause, is_stated))
                continue
            periods = [
                replace(period, tally=self.monitor.family.mapped(period.tally, version.update))
                for period in self.periods(series, version.own_span)
            ]
            bases.append(Basis(day, periods, cause))
        return bases

    def first_periods(self, series: Series) -> list[Period]:
        """With `reference: perfect`, as many windows as a reference would have had."""
        if self.monitor.reference is not PERFECT:
            return []
        items = self.within(Window(self.first_seen[series], date.max))
        last = items[: LEAST_WINDOWS[self.monitor.window]][-1]
        return self.periods(series, Window(items[0].window.start, last.window.end))

    def _scale(self, whole: Series) -> list[Period]:
        """The first windows that hold `ROWS_FOR_A_SCALE` sound rows, once they do."""
        periods, rows = [], 0.0
        for item in self.within(Window(self.first_seen[whole], date.max)):
            periods += self.periods(whole, item.window)
            rows += periods[-1].tally.rows.sum() if periods[-1].is_usable else 0
            if rows >= ROWS_FOR_A_SCALE:
                return periods
        return []

    @cached_property
    def _checked(self) -> list[StoredWindow]:
        """Up to the first window whose present revision is not through the gate."""
        revisions = {start: check.revision for start, check in self.checks.items()}
        return list(takewhile(lambda i: revisions.get(i.window.start) == i.revision, self.items))
