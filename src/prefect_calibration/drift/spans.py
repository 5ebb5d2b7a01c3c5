"""The windows that a baseline judges, and the figures of any span of them."""

from bisect import bisect_left
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.windows import WINDOWS_PER_YEAR
from prefect_calibration.drift.baseline import Baseline
from prefect_calibration.drift.case import Period, Rule
from prefect_calibration.drift.departure import (
    FITTED,
    INFORMATION,
    PERFECT,
    departure,
    window_sums,
)
from prefect_calibration.drift.describer import Describer
from prefect_calibration.drift.look_backs import (
    HISTORY,
    REFERENCE_SHARE,
    LookBacks,
    critical_values,
)


class Spans:
    """Consecutive `periods`, of which those from `start` on may be pooled.

    Windows are named by their index. A span runs up to and including the window `now`.
    """

    def __init__(
        self,
        rule: Rule,
        baseline: Baseline,
        periods: Sequence[Period],
        start: date,
        budgets: Floats,
    ) -> None:
        self.baseline, self.start, self.budgets = baseline, start, budgets
        self.describer = Describer(baseline, rule.thresholds)
        self.starts = [period.window.start for period in periods]
        self.tallies = [
            period.tally if period.is_usable and period.window.start >= start else period.tally[:0]
            for period in periods
        ]
        self.sums = window_sums(baseline, self.tallies)
        self.looks = LookBacks(baseline, self.sums, budgets, WINDOWS_PER_YEAR[rule.cadence])
        self._totals = [
            tuple(float(column.sum()) for column in (t.rows, t.weight, t.expected, t.total))
            for t in self.tallies
        ]
        self._pooled: dict[int, Tally] = {}

    def windows_from(self, day: date, now: int) -> int:
        """How many windows up to `now` start on `day` or later. Exact up to HISTORY."""
        return min(now + 1 - bisect_left(self.starts, day), HISTORY + 1)

    def filled(self, now: int, length: int) -> list[int]:
        """The windows with rows among the last `length`."""
        first = max(now + 1 - min(length, HISTORY), 0)
        return [index for index in range(first, now + 1) if self._totals[index][0]]

    def means(self, now: int, length: int) -> dict[str, Any]:
        windows = self.filled(now, length)
        totals = zip(*(self._totals[i] for i in windows), strict=True)
        rows, weight, predicted, observed = map(sum, totals)
        return {
            "since": self.starts[windows[0]].isoformat(),
            "rows": round(rows),
            "predicted": predicted / weight,
            "observed": observed / weight,
        }

    def finding(
        self, now: int, since: date, term: int, *, is_change: bool, with_reference: bool = False
    ) -> dict[str, Any]:
        """The figures of the span from `since`, or of as much of it as look-backs reach."""
        length = self.windows_from(since, now)
        windows = self.filled(now, length)
        for index in windows:
            if index not in self._pooled:
                self._pooled[index] = self.describer.pooled(self.tallies[index])
        tallies = [self._pooled[index] for index in windows]
        curve = FITTED if is_change else PERFECT
        sums = np.sum([self.sums[:, curve, index] for index in windows], axis=0)
        first = self.starts[windows[0]]
        if with_reference and length <= HISTORY:
            first = since
            tallies, sums = [self.describer.reference, *tallies], sums + self._reference_sums
        rough = departure(self.baseline, sums)
        found = self.describer.finding(tallies, since, term, rough, is_change=is_change)
        found |= self.describer.circumstances
        return found | {"measured_from": first.isoformat(), "tolerance": self.describer.tolerance}

    @cached_property
    def _reference_sums(self) -> Floats:
        tallies = [period.tally for period in self.baseline.periods]
        sums: Floats = window_sums(self.baseline, tallies)[:, PERFECT].sum(axis=1)
        return sums

    def reference_fault(self, now: int) -> tuple[int, float, float] | None:
        """The term in which the reference is clearly miscalibrated, its size and its error."""
        if self.baseline.is_chosen or not self.baseline.periods:
            return None
        is_blind = (
            self.describer.family.has_events
            and self._reference_sums[INFORMATION, 0] < 1e-3 * self.baseline.heft
        )
        if is_blind and not self.baseline.is_stated:
            # Risks of only 0 and 1, such as logged labels, leave the test nothing to weigh.
            ranking = self.baseline.curve.family.ranks(self.describer.reference.by_prediction())
            return None if ranking.value == 1 else (1, -1.0, 0.01)
        gap = departure(self.baseline, self._reference_sums)
        size = np.abs(gap.value)
        evidence = (
            size / gap.se / critical_values(self.baseline, self.budgets[now] * REFERENCE_SHARE)
        )
        # A season moves the year's mean too, so that must be surely beyond the tolerance.
        margin = 2 * gap.se if self.baseline.curve.seasons else 0
        evidence[size - gap.slack - margin <= self.baseline.tolerance] = 0
        term = int(evidence.argmax())
        return (term, float(gap.value[term]), float(gap.se[term])) if evidence[term] > 1 else None
