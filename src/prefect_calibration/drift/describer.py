"""The figures that a finding quotes: how some rows differ from a baseline, and the likely cause."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from math import sqrt
from typing import Any

import numpy as np
from scipy.special import stdtrit

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.series import LEAST_GROUP
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.drift.baseline import Baseline
from prefect_calibration.drift.curve import INDICATORS, Curve
from prefect_calibration.drift.departure import (
    Departure,
)
from prefect_calibration.drift.reference import spans_a_year
from prefect_calibration.stats.logistic import FitError
from prefect_calibration.stats.patterns import looks_reversed, overstated_above

RANKING_DROP = 0.02
"""A smaller fall in the AUC, or in a regression's correlation, is not worth a warning."""


POOLING_CELLS = 128
"""For each standard deviation of the score."""


class Describer:
    """Measures spans of windows against a baseline."""

    def __init__(self, baseline: Baseline, thresholds: Sequence[float]) -> None:
        self.baseline, self.family, self.thresholds = baseline, baseline.curve.family, thresholds
        self.quantile = stdtrit(baseline.shocks.freedom, 0.975).tolist()
        self.tolerance = self.by_indicator(baseline.tolerance.tolist())

    def by_indicator(self, values: Sequence[float]) -> dict[str, float | None]:
        """One figure for each indicator that can be measured; for shape, the lesser."""
        figures = (values[0], values[1], min(values[2:]))
        return {
            name: figure if figure < np.inf and unit else None
            for name, figure, unit in zip(INDICATORS, figures, self.baseline.unit, strict=False)
        }

    def interval(self, term: int, change: float, se: float) -> dict[str, Any]:
        """A term's change in the direction of its metric, with a 95% interval."""
        change = abs(change) if term > 1 else change * (1 if term else self.family.level_sign)
        reach = self.quantile[term] * se
        lower = max(change - reach, 0.0) if term > 1 else change - reach
        bounds = {"lower": lower, "upper": change + reach} if se < np.inf else {}
        return {
            "indicator": INDICATORS[term],
            "change": change,
            "lower": None,
            "upper": None,
        } | bounds

    def finding(
        self, tallies: Sequence[Tally], since: date, term: int, rough: Departure, *, is_change: bool
    ) -> dict[str, Any]:
        """How `tallies` differ from the reference or, if not `is_change`, from perfection."""
        tally = Tally.sum(tallies)
        curve = self.baseline.curve if is_change else self.baseline.curve.perfect
        se = rough.full_se if is_change else rough.se
        try:
            change = float(rough.value[term]) if term > 1 else _exact_change(curve, tally, term)
            interval = self.interval(term, change, float(se[term]))
        except FitError as error:
            interval = dict.fromkeys(("change", "lower", "upper"))
            interval |= {"indicator": INDICATORS[term], "reason": str(error)}
        rows, means, ordered = tally.rows.sum(), tally.means, tally.by_prediction()
        ranking = self.family.ranks(ordered)
        causes = {}
        if self.family.has_events:
            causes = self._likely_causes(ordered, curve, ranking, means, float(rough.se[0]))
        return interval | {
            "against": self.baseline.against if is_change else "perfect",
            "since": since.isoformat(),
            "rows": round(rows),
            "predicted": means[0],
            "observed": means[1],
            "groups": _groups(ordered),
            **self._ranking(ranking),
            **causes,
        }

    def _likely_causes(
        self, cells: Tally, curve: Curve, ranking: Estimate, means: tuple[float, float], se: float
    ) -> dict[str, Any]:
        """`se` is of the level, and tells by how much shocks and repeats inflate a variance."""
        if looks_reversed(ranking, *means):
            return {"reversed": True}
        score, curve = self.family.line(cells), replace(curve, seasons=None)
        expected = self.family.link.mean(curve.corrected(score, curve.terms(score), cells.day))
        inflation = max(se**2 * float(cells.weight @ self.family.information(expected)), 1)
        above = overstated_above(cells, score, expected, self.thresholds, inflation)
        if above is not None:
            return {"overstated_above": above}
        # An alert is sent once, and often before a step can be told from a slope.
        are_few = cells.total.sum() < 0.9 * cells.weight @ expected
        return (
            {"may_be_treated": True} if are_few and self._ranking(ranking)["ranking_fell"] else {}
        )

    def pooled(self, tally: Tally) -> Tally:
        """A window without its exact days, in few enough cells to refit many windows often."""
        curve = self.baseline.curve
        z = (self.family.line(tally) - curve.centre) / curve.spread
        days = tally.day // 14 * 14 + 7 if curve.seasons else 0 * tally.day
        return replace(tally, day=days).merged(np.floor(z * POOLING_CELLS))

    @cached_property
    def reference(self) -> Tally:
        return self.pooled(Tally.sum(period.tally for period in self.baseline.periods))

    @cached_property
    def _reference_ranking(self) -> Estimate:
        if self.baseline.is_stated:
            return Estimate(reason="there is no reference")
        return self.family.ranks(self.reference.by_prediction())

    @cached_property
    def circumstances(self) -> dict[str, Any]:
        """What every verdict under this baseline should be read with."""
        baseline = self.baseline
        found: dict[str, Any] = {"chosen": True} if baseline.is_chosen else {}
        if baseline.is_stated:
            found["stated"] = True
        if seasons := baseline.curve.seasons:
            found["seasons"] = seasons.figures()
        elif not (baseline.is_stated or spans_a_year(baseline.periods)):
            found["seasons"] = None
        return found

    def _ranking(self, now: Estimate) -> dict[str, Any]:
        before = self._reference_ranking
        change, fell = now.change_from(before), None
        if change.value is not None and change.se is not None:
            chance = 2 * change.se * sqrt(self.baseline.shocks.persistence[1])
            fell = -change.value > max(RANKING_DROP, chance)
        return {"ranking": now.value, "reference_ranking": before.value, "ranking_fell": fell}


def _exact_change(curve: Curve, tally: Tally, term: int) -> float:
    """The maximum-likelihood shift of level, or of slope with the level free."""
    score = curve.family.line(tally)
    offset = curve.corrected(score, curve.terms(score), tally.day)
    design: Floats = np.array([np.ones_like(score), (score - curve.centre) / curve.spread])
    coefficients = curve.family.fit(design[: term + 1].T, tally, offset)
    return float(coefficients[term]) / (curve.spread if term else 1)


def _groups(cells: Tally) -> list[dict[str, float]]:
    """The lowest fifth of the predictions, the middle and the highest fifth. Ties stay whole."""
    rank = (np.cumsum(cells.weight) - cells.weight / 2) / cells.weight.sum()
    group = np.searchsorted([0.2, 0.8], rank)
    group[-1], group[0] = 2, 0
    firsts = np.flatnonzero(np.diff(group, prepend=-1))
    sums = np.add.reduceat([cells.rows, cells.weight, cells.expected, cells.total], firsts, axis=1)
    if np.add.reduceat(cells.people, firsts).min() < LEAST_GROUP:
        return []
    return [
        {"rows": round(rows), "predicted": expected / weight, "observed": total / weight}
        for rows, weight, expected, total in sums.T.tolist()
    ]
