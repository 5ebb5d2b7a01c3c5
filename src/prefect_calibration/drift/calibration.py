"""Judging each usable window's calibration against the reference that is in force."""

from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np

from prefect_calibration.core.series import LEAST_GROUP
from prefect_calibration.core.verdicts import ALARMS, RANKING, CalibrationKind
from prefect_calibration.drift.baseline import Baseline
from prefect_calibration.drift.bases import Baselines
from prefect_calibration.drift.case import Basis, Case
from prefect_calibration.drift.detector import POOL_FROM, Detector, Judgement, Memory
from prefect_calibration.drift.look_backs import HISTORY, LOOK_BACKS
from prefect_calibration.drift.population import Population
from prefect_calibration.drift.reference import spans_a_year
from prefect_calibration.drift.spans import Spans
from prefect_calibration.drift.tracking import Followed, Tracker, strongest
from prefect_calibration.text.figures import window_name
from prefect_calibration.text.verdicts import CHOSEN, Wording

_BASIS = "rebase"
"""The note that says under which basis the last window was judged."""
LEAST_INFORMATION = 8.0
"""About this many expected events, or rows of a regression, are needed to say `ok`."""
_TOO_FEW = "Too little data to judge yet."

YEARS_SHARE = 0.4
"""Of the budget, under a reference of a year or more. Set by simulation."""

BATCH = 4 * HISTORY
"""Windows whose evidence is reckoned at once. An incident that closes wastes the rest of them."""


def given_a_reference(kept: Mapping[str, Any]) -> dict[str, Any]:
    """A series' memory, as it passes from its stated risks to the reference that they became.

    What is open stays open. If nothing has happened yet, the reference gets its own test.
    """
    notes, start = dict(kept.get("notes", {})), date.min.isoformat()
    is_quiet = notes.pop(_BASIS, start) == notes.get(POOL_FROM, start)
    if not (is_quiet and kept.get("open", {}).keys().isdisjoint(ALARMS)):
        notes[_BASIS] = start
    return {**kept, "notes": notes}


class Calibration(Detector):
    """Finds `drift` and `miscalibrated`. A window that has a baseline gets `details`."""

    def __init__(self, case: Case, memory: Memory, population: Population | None = None) -> None:
        super().__init__(case, memory, population)
        self.periods, whole = case.periods, self.population.whole
        self.baselines = whole if case.series.is_whole else Baselines(case, whole)
        self._follower: tuple[CalibrationKind, Followed] | None = None
        self.say = Wording(self.rule.family, self.rule.cadence)
        self._basis: Basis | None = None
        self._baseline: Baseline | None = None
        self._spans: Spans | None = None
        self._batch = range(0)  # The periods that `_spans` holds.

    def step(self, now: int, so_far: Judgement) -> Judgement:
        if not self.periods[now].is_usable:
            return so_far
        self.advance(now)
        judgement = self.describe(now)
        if RANKING not in self.memory.open:
            return judgement
        # A ranking that is lost is the worse news, and bends the calibration curve as well.
        further = judgement.reasons if judgement.status in ALARMS else []
        return so_far._replace(reasons=so_far.reasons + further)

    def advance(self, now: int) -> None:
        """Open and close incidents at the usable window `now`."""
        day, memory = self.periods[now].window.start, self.memory
        basis, baseline = self.baselines.on(day)
        if baseline is not self._baseline:
            self._spans = None
        self._basis, self._baseline, self._follower = basis, baseline, None
        is_first = memory.notes.get(_BASIS) != basis.start.isoformat()
        if is_first:
            self._begin(basis, day)
        if self._baseline is None or self._has_no_yardstick:
            return

        spans, place = self._spans_at(self._baseline, now)
        if is_first and not basis.periods:
            self._tracker("miscalibrated", spans, place).open_for_reference()
        for kind in ALARMS:
            if kind in memory.open and (gone := self._tracker(kind, spans, place).follow()):
                memory.notes[POOL_FROM] = gone.isoformat()
                spans, place = self._spans_at(self._baseline, now)
        # Wrong risks are one finding, so `miscalibrated` opens only where `drift` is not open.
        for kind in () if RANKING in memory.open else ALARMS:
            if fault := self._tracker(kind, spans, place).open_if_sure():
                self._follower = kind, fault
            if fault or kind in memory.open:
                break

    def describe(self, now: int) -> Judgement:
        """The status of the window just advanced to, and the reasons for it."""
        if self._baseline is None:
            return Judgement("too_few_events", [_TOO_FEW], {})
        if self._has_no_yardstick:
            return Judgement("too_few_events", ["Not judged, for want of a reference.", CHOSEN], {})
        spans, place = self._spans_at(self._baseline, now)
        for kind in ALARMS:
            if kind in self.memory.open:
                reasons, found = self._tracker(kind, spans, place).explain()
                return Judgement(kind, reasons, found | self._reach(spans, place))
        if self._follower:
            kind, fault = self._follower
            reasons, found = self._tracker(kind, spans, place).explain(fault)
            return Judgement("watch", reasons, found | self._reach(spans, place))
        return self._without_incident(spans, place)

    @property
    def _has_no_yardstick(self) -> bool:
        return bool(self._baseline and self._baseline.is_stated and self._baseline.is_chosen)

    def _without_incident(self, spans: Spans, now: int) -> Judgement:
        looks, describer = spans.looks, spans.describer
        if looks.watch[now].any():
            look_back, term = strongest(looks.strength[now], looks.watch[now])
            since = date.fromisoformat(spans.means(now, LOOK_BACKS[look_back])["since"])
            found = spans.finding(now, since, term, is_change=True) | self._reach(spans, now)
            return Judgement("watch", self.say.watch(found), found)
        found = spans.means(now, HISTORY)
        if found["rows"] < LEAST_GROUP:
            return Judgement("too_few_events", [_TOO_FEW], {})
        # A rate's information grows with the outcome's unit, as its dispersion does.
        baseline = spans.baseline
        per_event = baseline.heft if self.rule.family.has_units else baseline.dispersion[0]
        if (
            looks.information[now] < LEAST_INFORMATION * per_event
            or looks.detectable[now, 0] == np.inf
        ):
            since_name = window_name(date.fromisoformat(found["since"]), self.rule.cadence)
            reason = f"Too little data to judge yet: {found['rows']:,} rows since {since_name}."
            return Judgement("too_few_events", [reason], found | describer.circumstances)
        change, se = looks.change.value[now, -1, 0], looks.change_se[now, -1, 0]
        found |= describer.interval(0, float(change), float(se)) | self._reach(spans, now)
        found |= {"against": spans.baseline.against, "ranking_fell": None}
        found |= describer.circumstances
        reasons = self.say.ok(found)
        if looks.improved[now].any():
            reasons.append("Calibration has moved from the reference, but not for the worse.")
        return Judgement("ok", reasons, found)

    def _reach(self, spans: Spans, now: int) -> dict[str, Any]:
        detectable = spans.describer.by_indicator(spans.looks.detectable[now].tolist())
        return {"tolerance": spans.describer.tolerance, "detectable": detectable}

    def _tracker(self, kind: CalibrationKind, spans: Spans, now: int) -> Tracker:
        return Tracker(kind, spans, now, self.memory, self.say, self.population)

    def _begin(self, basis: Basis, day: date) -> None:
        """Start afresh under another reference."""
        ending = (
            f"{basis.cause} on {window_name(basis.start, 'day')}, so calibration is judged "
            "afresh from then on."
        )
        for kind in ALARMS:
            self.memory.close(kind, day, ending)
        self.memory.notes[_BASIS] = self.memory.notes[POOL_FROM] = basis.start.isoformat()

    def _spans_at(self, baseline: Baseline, now: int) -> tuple[Spans, int]:
        """Spans that hold the window `now` and its history, and its place in them."""
        start = date.fromisoformat(self.memory.notes[POOL_FROM])
        if self._spans is None or self._spans.start != start or now not in self._batch:
            self._batch = range(max(now - HISTORY, 0), now + BATCH)
            periods = self.periods[self._batch.start : self._batch.stop]
            budgets = np.array(
                [self.rule.budget(self.case.series, p.window.start) for p in periods]
            )
            if self._basis and self._basis.periods and not self._basis.is_stated:
                # A map's own windows were picked for standing out, so they mislead more often.
                budgets /= 2
            elif spans_a_year(baseline.periods):
                # The rest is kept for what one year gets wrong about the seasons.
                budgets *= YEARS_SHARE
            self._spans = Spans(self.rule, baseline, periods, start, budgets)
        return self._spans, now - self._batch.start
