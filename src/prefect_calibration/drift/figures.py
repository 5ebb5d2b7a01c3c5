"""The figures behind a finding: an exact fit to the windows that it is about."""

from collections.abc import Sequence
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
from prefect_calibration.drift.departure import Departure
from prefect_calibration.stats.logistic import FitError

RANKING_DROP = 0.02
"""A smaller fall in the AUC, or in a regression's correlation, is not worth a warning."""


POOLING_CELLS = 128
"""For each standard deviation of the score."""


class Describer:
    """Measures spans of windows against a baseline."""

    def __init__(self, baseline: Baseline) -> None:
        self.baseline, self.family = baseline, baseline.curve.family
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
        rows, weight, ordered = tally.rows.sum(), tally.weight.sum(), tally.by_prediction()
        return interval | {
            "against": self.baseline.against if is_change else "perfect",
            "since": since.isoformat(),
            "rows": round(rows),
            "predicted": float(tally.weight @ tally.prediction / weight),
            "observed": float(tally.total.sum() / weight),
            "groups": _groups(ordered),
            **self._ranking(ordered),
        }

    def pooled(self, tally: Tally) -> Tally:
        """A window without its days, in few enough cells to refit many windows often."""
        curve = self.baseline.curve
        z = (self.family.line(tally) - curve.centre) / curve.spread
        return tally.without_days().merged(np.floor(z * POOLING_CELLS))

    @cached_property
    def reference(self) -> Tally:
        return self.pooled(Tally.sum(period.tally for period in self.baseline.periods))

    @cached_property
    def _reference_ranking(self) -> Estimate:
        return self.family.ranks(self.reference)

    def _ranking(self, tally: Tally) -> dict[str, Any]:
        now, before = self.family.ranks(tally), self._reference_ranking
        change, fell = now.change_from(before), None
        if change.value is not None and change.se is not None:
            chance = 2 * change.se * sqrt(self.baseline.shocks.persistence[1])
            fell = -change.value > max(RANKING_DROP, chance)
        return {"ranking": now.value, "reference_ranking": before.value, "ranking_fell": fell}


def _exact_change(curve: Curve, tally: Tally, term: int) -> float:
    """The maximum-likelihood shift of level, or of slope with the level free."""
    score = curve.family.line(tally)
    offset = curve.corrected(score, curve.terms(score))
    design: Floats = np.array([np.ones_like(score), (score - curve.centre) / curve.spread])
    coefficients = curve.family.fit(design[: term + 1].T, tally, offset)
    return float(coefficients[term]) / (curve.spread if term else 1)


def _groups(cells: Tally) -> list[dict[str, float]]:
    """The lowest fifth of the predictions, the middle and the highest fifth. Ties stay whole."""
    rank = (np.cumsum(cells.weight) - cells.weight / 2) / cells.weight.sum()
    group = np.searchsorted([0.2, 0.8], rank)
    group[-1], group[0] = 2, 0
    firsts = np.flatnonzero(np.diff(group, prepend=-1))
    sums = np.add.reduceat([cells.weight, cells.expected, cells.total], firsts, axis=1)
    if np.add.reduceat(cells.people, firsts).min() < LEAST_GROUP:
        return []
    return [
        {"rows": round(rows), "predicted": expected / rows, "observed": total / rows}
        for rows, expected, total in sums.T.tolist()
    ]
