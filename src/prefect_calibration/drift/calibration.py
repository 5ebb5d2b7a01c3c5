"""Judging each usable window's calibration against the reference that is in force."""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

from prefect_calibration.drift.baseline import Baseline, fit_baseline
from prefect_calibration.drift.evidence import LOOK_BACKS
from prefect_calibration.drift.ledger import Judgement, Ledger
from prefect_calibration.drift.records import Period, Rebase
from prefect_calibration.drift.reference import shortfall
from prefect_calibration.drift.rule import Rule
from prefect_calibration.drift.spans import HISTORY, Spans
from prefect_calibration.drift.tracking import Kind, Tracker, strongest
from prefect_calibration.drift.wording import Wording
from prefect_calibration.windows import WINDOWS_PER_YEAR, window_name

KINDS: tuple[Kind, ...] = ("drift", "miscalibrated")

LEAST_INFORMATION = 8.0
"""About this many expected events, or rows of a regression, are needed to say `ok`."""

BATCH = 4 * HISTORY
"""Windows whose evidence is reckoned at once. An incident that closes wastes the rest of them."""

FIRST = Rebase(date.min, ())


class CalibrationCheck:
    """Takes the windows of one segment in order. What it must remember is in the ledger."""

    def __init__(
        self,
        rule: Rule,
        reference: Sequence[Period],
        periods: Sequence[Period],
        rebases: Sequence[Rebase],
        ledger: Ledger,
    ) -> None:
        self.rule, self.reference, self.periods, self.ledger = rule, reference, periods, ledger
        self.rebases = sorted([FIRST, *rebases], key=lambda rebase: rebase.live_from)
        self.say = Wording(rule)
        self._rebase: Rebase | None = None
        self._baseline: Baseline | None = None
        self._spans: Spans | None = None
        self._batch = range(0)  # The periods that `_spans` holds.

    @property
    def has_baseline(self) -> bool:
        """Whether the window last judged had a reference to be judged against."""
        return self._baseline is not None

    def advance(self, now: int) -> None:
        """Open and close incidents at the usable window `now`."""
        day, ledger = self.periods[now].window.start, self.ledger
        rebase = next(rebase for rebase in reversed(self.rebases) if rebase.live_from <= day)
        if rebase is not self._rebase:
            self._rebase, self._baseline, self._spans = rebase, self._fit(rebase), None
        is_first = ledger.notes.get("rebase") != rebase.live_from.isoformat()
        if is_first:
            self._begin(rebase, day)
        if self._baseline is None:
            return

        spans, place = self._spans_at(self._baseline, now)
        if is_first and not rebase.periods:
            self._tracker("miscalibrated", spans, place).open_for_reference()
        for kind in KINDS:
            if kind in ledger.open and (gone := self._tracker(kind, spans, place).follow()):
                ledger.notes["pool_from"] = gone.isoformat()
                spans, place = self._spans_at(self._baseline, now)
        # Wrong risks are one finding, so `miscalibrated` opens only where `drift` is not open.
        for kind in KINDS:
            self._tracker(kind, spans, place).open_if_sure()
            if kind in ledger.open:
                break

    def describe(self, now: int) -> Judgement:
        """The status of the window just advanced to, and the reasons for it."""
        if self._baseline is None:
            return Judgement("too_few_events", [self._too_small], {})
        spans, place = self._spans_at(self._baseline, now)
        for kind in KINDS:
            if kind in self.ledger.open:
                reasons, found = self._tracker(kind, spans, place).explain()
                return Judgement(kind, reasons, found | self._reach(spans, place))
        return self._without_incident(spans, place)

    def _without_incident(self, spans: Spans, now: int) -> Judgement:
        evidence, describer = spans.evidence, spans.describer
        if evidence.watch[now].any():
            look_back, term = strongest(evidence.strength[now], evidence.watch[now])
            since = date.fromisoformat(spans.means(now, LOOK_BACKS[look_back])["since"])
            found = spans.finding(now, since, term, is_change=True) | self._reach(spans, now)
            return Judgement("watch", self.say.watch(found), found)
        found = spans.means(now, HISTORY)
        if evidence.information[now] < LEAST_INFORMATION:
            since_name = window_name(date.fromisoformat(found["since"]), self.rule.cadence)
            reason = f"Too little data to judge yet: {found['rows']:,} rows since {since_name}."
            return Judgement("too_few_events", [reason], found)
        change, se = evidence.change.value[now, -1, 0], evidence.change_se[now, -1, 0]
        found |= describer.interval(0, float(change), float(se)) | self._reach(spans, now)
        found |= {"against": spans.baseline.against, "ranking_fell": None}
        reasons = self.say.ok(found)
        if evidence.improved[now].any():
            reasons.append("Calibration has moved from the reference, but not for the worse.")
        return Judgement("ok", reasons, found)

    def _reach(self, spans: Spans, now: int) -> dict[str, Any]:
        detectable = spans.describer.by_indicator(spans.evidence.detectable[now].tolist())
        return {"tolerance": spans.describer.tolerance, "detectable": detectable}

    def _tracker(self, kind: Kind, spans: Spans, now: int) -> Tracker:
        return Tracker(kind, spans, now, self.ledger, self.say)

    def _begin(self, rebase: Rebase, day: date) -> None:
        """Start afresh under another reference."""
        event = "A recalibration went live" if rebase.periods else "The recalibration was withdrawn"
        ending = (
            f"{event} on {window_name(rebase.live_from, 'day')}, so calibration is judged "
            "afresh from then on."
        )
        for kind in KINDS:
            self.ledger.close(kind, day, ending)
        self.ledger.notes["rebase"] = self.ledger.notes["pool_from"] = rebase.live_from.isoformat()

    def _spans_at(self, baseline: Baseline, now: int) -> tuple[Spans, int]:
        """Spans that hold the window `now` and its history, and its place in them."""
        start = date.fromisoformat(self.ledger.notes["pool_from"])
        if self._spans is None or self._spans.start != start or now not in self._batch:
            budget = self.rule.budget(self.ledger.segment)
            if self._rebase and self._rebase.periods:
                # A map's own windows were picked for standing out, so they mislead more often.
                budget /= 2
            checks = WINDOWS_PER_YEAR[self.rule.cadence]
            self._batch = range(max(now - HISTORY, 0), now + BATCH)
            periods = self.periods[self._batch.start : self._batch.stop]
            self._spans = Spans(baseline, periods, start, budget, checks)
        return self._spans, now - self._batch.start

    def _fit(self, rebase: Rebase) -> Baseline | None:
        if not rebase.periods:
            return self._first_baseline
        if shortfall(self.rule, rebase.periods):
            # A segment that was judged goes on being judged, against what the map aims at.
            return self._first_baseline.as_perfect if self._first_baseline else None
        # A map's own windows are too few to show how days vary.
        shocks = self._first_baseline.shocks if self._first_baseline else None
        return fit_baseline(self.rule, [p for p in rebase.periods if p.is_usable], shocks)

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
