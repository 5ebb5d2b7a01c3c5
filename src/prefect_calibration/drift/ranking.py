"""Scores that stop telling events from non-events, however well calibrated they stay."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.verdicts import RANKING, Incident
from prefect_calibration.core.windows import WINDOWS_PER_YEAR
from prefect_calibration.drift.case import Period
from prefect_calibration.drift.curve import quotient
from prefect_calibration.drift.detector import POOL_FROM, Detector, Judgement
from prefect_calibration.drift.look_backs import LOOK_BACKS, pool
from prefect_calibration.drift.reference import shortfall
from prefect_calibration.stats.patterns import looks_reversed, overstated_above
from prefect_calibration.stats.repeats import design_effect, inflation, repeat_sums
from prefect_calibration.text.verdicts import Wording

KEPT = 2 / 3
"""Of the reference's lead over a coin toss. Less than this is a finding."""
LEAST_LEAD = 0.05
"""A reference that ranks no better than this has too little to lose."""
SHARE = 0.1
"""Of the budget, spent only by a model that has lost exactly a third."""
MORE_TREATED = 0.05
"""Where a larger share of the rows than this is newly left out as treated, the rest are more
alike than the reference was, and their ranking says nothing about the model."""
_RESTART = "ranking_from"


class _Leads(NamedTuple):
    """The AUC less 0.5, taken within windows. Arrays are by window and look-back."""

    reference: float
    value: Floats
    se: Floats


class Ranking(Detector):
    """Opens `drift` with the indicator `ranking`."""

    def step(self, now: int, so_far: Judgement) -> Judgement:
        if not self.case.periods[now].is_usable:
            return so_far
        self.advance(now)
        if RANKING not in self.memory.open:
            return so_far
        found = self._figures(now, self.memory.open[RANKING].since)
        return Judgement("drift", self._say.ranking_lost(found), found)

    def advance(self, now: int) -> None:
        if (leads := self._leads) is None:
            return
        memory, day = self.memory, self._starts[now]
        lost = (KEPT * leads.reference - leads.value[now]) / leads.se[now]
        if restart := memory.notes.get(_RESTART):
            windows = now + 1 - bisect_left(self._starts, date.fromisoformat(restart))
            lost = lost[: bisect_right(LOOK_BACKS, windows)]
        if RANKING in memory.open:
            if len(back := np.flatnonzero(lost[1:] < -2)):
                since = self._since(now, int(back[0]) + 1)
                ending = self._say.ranking_back(self._figures(now, since))
                memory.close(RANKING, day, ending)
                # The windows in which the scores were broken say nothing about calibration now.
                memory.notes[_RESTART] = since.isoformat()
                memory.notes[POOL_FROM] = max(since.isoformat(), memory.notes.get(POOL_FROM, ""))
            return
        chance = (
            self.rule.budget(self.case.series, day) * SHARE / WINDOWS_PER_YEAR[self.rule.cadence]
        )
        if lost.max() > -ndtri(chance):
            since = self._since(now, int(lost.argmax()))
            found = self._figures(now, since)
            summary = " ".join(self._say.ranking_lost(found))
            memory.open[RANKING] = Incident(
                "drift", memory.segment, RANKING, day, since, summary, details=found
            )
            memory.notes[_RESTART] = day.isoformat()

    def _since(self, now: int, look_back: int) -> date:
        periods = self.case.periods[max(now + 1 - LOOK_BACKS[look_back], 0) : now + 1]
        return next(period.window.start for period in periods if period.is_usable)

    def _figures(self, now: int, since: date) -> dict[str, Any]:
        first = max(bisect_left(self._starts, since), now + 1 - LOOK_BACKS[-1])
        periods = [period for period in self.case.periods[first : now + 1] if period.is_usable]
        tally, family = Tally.sum(period.tally for period in periods), self.rule.family
        lead, precision = self._sums(periods)[:2].sum(axis=1).tolist()
        ranking = 0.5 + lead / (precision or 1)
        means, cells, causes = tally.means, tally.by_prediction(), {}
        is_reversed = looks_reversed(family.ranks(cells), *means)
        if family.has_events and not is_reversed and ranking > 0.5 + LEAST_LEAD:
            line, thresholds = family.line(cells), self.rule.thresholds
            if above := overstated_above(
                cells, line, cells.prediction, thresholds, design_effect(tally)
            ):
                causes["overstated_above"] = above
        assert self._leads
        return causes | {
            "indicator": RANKING,
            "against": "reference",
            "since": since.isoformat(),
            "measured_from": periods[0].window.start.isoformat(),
            "rows": round(tally.rows.sum()),
            "predicted": means[0],
            "observed": means[1],
            "ranking": ranking,
            "reference_ranking": 0.5 + self._leads.reference,
            "change": ranking - 0.5 - self._leads.reference,
            "ranking_fell": True,
            "reversed": is_reversed,
        }

    @cached_property
    def _say(self) -> Wording:
        return Wording(self.rule.family, self.rule.cadence)

    @cached_property
    def _starts(self) -> list[date]:
        return [period.window.start for period in self.case.periods]

    @cached_property
    def _leads(self) -> _Leads | None:
        if shortfall(self.rule, self.case.reference):
            return None
        before = self._sums(self.case.reference)
        weighted, precision = before[:2]
        if not precision.any() or (lead := weighted.sum() / precision.sum()) < LEAST_LEAD:
            return None
        strays = quotient((weighted - lead * precision) ** 2, precision).sum()
        unrest = max(strays / max(np.count_nonzero(precision) - 1, 1), 1)
        error = KEPT**2 * inflation(before[2:].sum(axis=1)) / precision.sum()
        sums = pool(self._sums(self.case.periods)[:, None])[:, 0]
        variance = np.where(sums[1] > 0, quotient(inflation(sums[2:]), sums[1]), np.inf)
        return _Leads(float(lead), quotient(sums[0], sums[1]), np.sqrt(unrest * (variance + error)))

    def _sums(self, periods: Sequence[Period]) -> Floats:
        """For each window (last axis): lead x precision, precision, and the sums of repeats."""
        sums = []
        for period in periods:
            is_alike = period.treated_share <= self._treated + MORE_TREATED
            tally = period.tally if period.is_usable and is_alike else period.tally[:0]
            lead, precision = self.rule.family.ranking_lead(tally)
            sums.append([lead * precision, precision, *repeat_sums(tally)])
        return np.array(sums).T

    @cached_property
    def _treated(self) -> float:
        return max(period.treated_share for period in self.case.reference)
