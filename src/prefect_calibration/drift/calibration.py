"""Judging each usable window's calibration against the reference that is in force."""

from datetime import date
from functools import cached_property
from typing import Any

from prefect_calibration.core.verdicts import ALARMS, CalibrationKind
from prefect_calibration.core.windows import WINDOWS_PER_YEAR
from prefect_calibration.drift.baseline import Baseline, fit_baseline
from prefect_calibration.drift.case import Basis, Case
from prefect_calibration.drift.detector import Detector, Judgement, Memory
from prefect_calibration.drift.look_backs import LOOK_BACKS
from prefect_calibration.drift.reference import shortfall
from prefect_calibration.drift.spans import HISTORY, Spans
from prefect_calibration.drift.tracking import Tracker, strongest
from prefect_calibration.text.figures import window_name
from prefect_calibration.text.verdicts import Wording

_BASIS = "rebase"
"""The note that says under which basis the last window was judged."""
LEAST_INFORMATION = 8.0
"""About this many expected events, or rows of a regression, are needed to say `ok`."""

BATCH = 4 * HISTORY
"""Windows whose evidence is reckoned at once. An incident that closes wastes the rest of them."""


class Calibration(Detector):
    """Finds `drift` and `miscalibrated`. A window that has a baseline gets `details`."""

    def __init__(self, case: Case, memory: Memory) -> None:
        super().__init__(case, memory)
        self.reference, self.periods = case.reference, case.periods
        self.bases = sorted([Basis(date.min), *case.bases], key=lambda basis: basis.start)
        self.say = Wording(self.rule.family, self.rule.cadence)
        self._basis: Basis | None = None
        self._baseline: Baseline | None = None
        self._spans: Spans | None = None
        self._batch = range(0)  # The periods that `_spans` holds.

    def step(self, now: int, so_far: Judgement) -> Judgement:
        if not self.periods[now].is_usable:
            return so_far
        self.advance(now)
        return self.describe(now)

    def advance(self, now: int) -> None:
        """Open and close incidents at the usable window `now`."""
        day, memory = self.periods[now].window.start, self.memory
        basis = next(basis for basis in reversed(self.bases) if basis.start <= day)
        if basis is not self._basis:
            self._basis, self._baseline, self._spans = basis, self._fit(basis), None
        is_first = memory.notes.get(_BASIS) != basis.start.isoformat()
        if is_first:
            self._begin(basis, day)
        if self._baseline is None:
            return

        spans, place = self._spans_at(self._baseline, now)
        if is_first and not basis.periods:
            self._tracker("miscalibrated", spans, place).open_for_reference()
        for kind in ALARMS:
            if kind in memory.open and (gone := self._tracker(kind, spans, place).follow()):
                memory.notes["pool_from"] = gone.isoformat()
                spans, place = self._spans_at(self._baseline, now)
        # Wrong risks are one finding, so `miscalibrated` opens only where `drift` is not open.
        for kind in ALARMS:
            self._tracker(kind, spans, place).open_if_sure()
            if kind in memory.open:
                break

    def describe(self, now: int) -> Judgement:
        """The status of the window just advanced to, and the reasons for it."""
        if self._baseline is None:
            return Judgement("too_few_events", [self._too_small], {})
        spans, place = self._spans_at(self._baseline, now)
        for kind in ALARMS:
            if kind in self.memory.open:
                reasons, found = self._tracker(kind, spans, place).explain()
                return Judgement(kind, reasons, found | self._reach(spans, place))
        return self._without_incident(spans, place)

    def _without_incident(self, spans: Spans, now: int) -> Judgement:
        looks, describer = spans.looks, spans.describer
        if looks.watch[now].any():
            look_back, term = strongest(looks.strength[now], looks.watch[now])
            since = date.fromisoformat(spans.means(now, LOOK_BACKS[look_back])["since"])
            found = spans.finding(now, since, term, is_change=True) | self._reach(spans, now)
            return Judgement("watch", self.say.watch(found), found)
        found = spans.means(now, HISTORY)
        if looks.information[now] < LEAST_INFORMATION:
            since_name = window_name(date.fromisoformat(found["since"]), self.rule.cadence)
            reason = f"Too little data to judge yet: {found['rows']:,} rows since {since_name}."
            return Judgement("too_few_events", [reason], found)
        change, se = looks.change.value[now, -1, 0], looks.change_se[now, -1, 0]
        found |= describer.interval(0, float(change), float(se)) | self._reach(spans, now)
        found |= {"against": spans.baseline.against, "ranking_fell": None}
        reasons = self.say.ok(found)
        if looks.improved[now].any():
            reasons.append("Calibration has moved from the reference, but not for the worse.")
        return Judgement("ok", reasons, found)

    def _reach(self, spans: Spans, now: int) -> dict[str, Any]:
        detectable = spans.describer.by_indicator(spans.looks.detectable[now].tolist())
        return {"tolerance": spans.describer.tolerance, "detectable": detectable}

    def _tracker(self, kind: CalibrationKind, spans: Spans, now: int) -> Tracker:
        return Tracker(kind, spans, now, self.memory, self.say)

    def _begin(self, basis: Basis, day: date) -> None:
        """Start afresh under another reference."""
        ending = (
            f"{basis.cause} on {window_name(basis.start, 'day')}, so calibration is judged "
            "afresh from then on."
        )
        for kind in ALARMS:
            self.memory.close(kind, day, ending)
        self.memory.notes[_BASIS] = self.memory.notes["pool_from"] = basis.start.isoformat()

    def _spans_at(self, baseline: Baseline, now: int) -> tuple[Spans, int]:
        """Spans that hold the window `now` and its history, and its place in them."""
        start = date.fromisoformat(self.memory.notes["pool_from"])
        if self._spans is None or self._spans.start != start or now not in self._batch:
            budget = self.rule.budget(self.case.series)
            if self._basis and self._basis.periods:
                # A map's own windows were picked for standing out, so they mislead more often.
                budget /= 2
            checks = WINDOWS_PER_YEAR[self.rule.cadence]
            self._batch = range(max(now - HISTORY, 0), now + BATCH)
            periods = self.periods[self._batch.start : self._batch.stop]
            self._spans = Spans(baseline, periods, start, budget, checks)
        return self._spans, now - self._batch.start

    def _fit(self, basis: Basis) -> Baseline | None:
        if not basis.periods:
            return self._first_baseline
        if shortfall(self.rule, basis.periods):
            # A segment that was judged goes on being judged, against what the map aims at.
            return self._first_baseline.as_perfect if self._first_baseline else None
        # A map's own windows are too few to show how days vary.
        shocks = self._first_baseline.shocks if self._first_baseline else None
        return fit_baseline(self.rule, [p for p in basis.periods if p.is_usable], shocks)

    @cached_property
    def _first_baseline(self) -> Baseline | None:
        if shortfall(self.rule, self.reference):
            return None
        return fit_baseline(self.rule, [period for period in self.reference if period.is_usable])

    @cached_property
    def _too_small(self) -> str:
        if not any(len(period.tally) for period in self.reference):
            return "New since the reference, so there is nothing to judge it against."
        return (
            f"Too small to judge: the reference has {shortfall(self.rule, self.reference)}. "
            "Set a longer reference."
        )
