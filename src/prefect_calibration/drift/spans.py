"""The windows that a baseline judges, and what any span of them shows."""

from bisect import bisect_left
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.drift.baseline import Baseline
from prefect_calibration.drift.case import Period
from prefect_calibration.drift.departure import FITTED, INFORMATION, PERFECT, departure, window_sums
from prefect_calibration.drift.figures import Describer
from prefect_calibration.drift.look_backs import (
    LOOK_BACKS,
    REFERENCE_SHARE,
    LookBacks,
    critical_values,
)

HISTORY = LOOK_BACKS[-1]


class Spans:
    """Consecutive `periods`, of which those from `start` on may be pooled.

    Windows are named by their index. A span runs up to and including the window `now`.
    """

    def __init__(
        self, baseline: Baseline, periods: Sequence[Period], start: date, budget: float, checks: int
    ) -> None:
        self.baseline, self.start, self.budget = baseline, start, budget
        self.describer = Describer(baseline)
        self.starts = [period.window.start for period in periods]
        self.tallies = [
            period.tally if period.is_usable and period.window.start >= start else period.tally[:0]
            for period in periods
        ]
        self.sums = window_sums(baseline, self.tallies)
        self.looks = LookBacks(baseline, self.sums, budget, checks)
        self._totals = [
            (float(t.rows.sum()), float((t.expected).sum()), float(t.total.sum()))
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
        rows, predicted, observed = map(sum, zip(*(self._totals[i] for i in windows), strict=True))
        return {
            "since": self.starts[windows[0]].isoformat(),
            "rows": round(rows),
            "predicted": predicted / rows,
            "observed": observed / rows,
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
        return found | {"measured_from": first.isoformat(), "tolerance": self.describer.tolerance}

    @cached_property
    def _reference_sums(self) -> Floats:
        tallies = [period.tally for period in self.baseline.periods]
        sums: Floats = window_sums(self.baseline, tallies)[:, PERFECT].sum(axis=1)
        return sums

    def reference_fault(self) -> tuple[int, float, float] | None:
        """The term in which the reference is clearly miscalibrated, its size and its error."""
        if self._reference_sums[INFORMATION, 0] < 1e-3:
            # Risks of only 0 and 1, such as logged labels, leave the test nothing to weigh.
            ranking = self.baseline.curve.family.ranks(self.describer.reference)
            return None if ranking.value == 1 else (1, -1.0, 0.01)
        gap = departure(self.baseline, self._reference_sums)
        size = np.abs(gap.value)
        evidence = size / gap.se / critical_values(self.baseline, self.budget * REFERENCE_SHARE)
        evidence[size - gap.slack <= self.baseline.tolerance] = 0
        term = int(evidence.argmax())
        return (term, float(gap.value[term]), float(gap.se[term])) if evidence[term] > 1 else None
