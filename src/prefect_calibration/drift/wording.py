"""Figures as sentences for a clinician. All of it is plain text."""

from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np

from prefect_calibration.drift.families import FAMILIES
from prefect_calibration.drift.rule import Rule
from prefect_calibration.windows import window_name

Figures = Mapping[str, Any]


class Wording:
    def __init__(self, rule: Rule) -> None:
        self.cadence, self.family = rule.cadence, FAMILIES[rule.kind]

    def drift(self, found: Figures) -> list[str]:
        return [
            f"Since {self._since(found)} {self._claim(found)}.",
            *self._groups(found),
            self._movement(found),
            *self._ranking(found),
        ]

    def miscalibrated(self, found: Figures, *, from_start: bool) -> list[str]:
        opening = "From the reference on" if from_start else f"Since {self._since(found)}"
        return [
            f"{opening}, {self._claim(found)}.",
            *self._groups(found),
            self._movement(found),
            "This is not drift: it is not clearly worse than in the reference.",
        ]

    def watch(self, found: Figures) -> list[str]:
        return [
            f"Worth watching, but not yet drift: since {self._since(found)} it seems that "
            f"{self._claim(found)}.",
            self._movement(found),
        ]

    def ok(self, found: Figures) -> list[str]:
        return [
            f"No evidence of drift: since {self._since(found)} the model {self._versus(found)}.",
            self._detectable(found),
        ]

    def recovered(self, found: Figures) -> str:
        return (
            f"The fault is no longer seen: since {self._since(found)} the model "
            f"{self._versus(found)}."
        )

    def _since(self, found: Figures) -> str:
        return window_name(date.fromisoformat(found["since"]), self.cadence)

    def _versus(self, found: Figures) -> str:
        predicted, observed = self.family.show(found["predicted"], found["observed"])
        return f"predicts {predicted} where {observed} is observed"

    def _claim(self, found: Figures) -> str:
        subject = self.family.subject
        if found["indicator"] == "level":
            verb = "overstates" if found["predicted"] > found["observed"] else "understates"
            return f"the model {verb} {subject}: it {self._versus(found)}"
        if found["indicator"] == "slope":
            # A slope without a finite estimate is steep if the ranking is perfect.
            is_steep = found["change"] > 0 if found["change"] else found["ranking"] == 1
            fault = "not extreme enough" if is_steep else "too extreme"
            return f"the model's high and low predictions are {fault}"
        return f"the model overstates {subject} at some scores and understates it at others"

    def _groups(self, found: Figures) -> list[str]:
        groups = found["groups"]
        if found["indicator"] == "level" or len(groups) < 2:
            return []
        named = [("at the low end", groups[0]), ("at the high end", groups[-1])]
        if found["indicator"] == "shape" and len(groups) == 3:
            named.insert(1, ("in the middle", groups[1]))
        return [_sentence("; ".join(f"{name} it {self._versus(group)}" for name, group in named))]

    def _movement(self, found: Figures) -> str:
        indicator = found["indicator"]
        name = {
            "level": f"The level ({self.family.level_name})",
            "slope": "The calibration slope",
            "shape": "The shape of the calibration curve",
        }[indicator]
        against = "the reference" if found["against"] == "reference" else "perfect calibration"
        if found["change"] is None:
            return f"{name} differs from {against} by too much to estimate: {found['reason']}."
        change = _number(found["change"], signed=indicator != "shape")
        if found["lower"] is not None:
            change += f" (95% interval {_number(found['lower'])} to {_number(found['upper'])})"
        rows = f"{found['rows']:,} rows"
        if found["measured_from"] != found["since"]:
            rows = f"the latest {rows}"
        return (
            f"{name} differs from {against} by {change} over {rows}; "
            f"the tolerance is {_number(found['tolerance'][indicator])}."
        )

    def _ranking(self, found: Figures) -> list[str]:
        if found["ranking_fell"] is None:
            return []
        figures = (
            f"{self.family.ranking_name} {found['ranking']:.2f}, against "
            f"{found['reference_ranking']:.2f} in the reference"
        )
        if found["ranking_fell"]:
            return [f"Ranking fell too ({figures}), so recalibration will not be enough."]
        return [f"Ranking has not clearly fallen ({figures})."]

    def _detectable(self, found: Figures) -> str:
        smallest = found["detectable"]
        predicted = np.array([found["predicted"]])
        moved = self.family.mean(self.family.score(predicted) + smallest["level"])
        start, end = self.family.show(predicted[0], moved[0])
        parts = [f"{_number(smallest['level'])} in level (as from {start} to {end})"]
        parts += [f"{_number(smallest[n])} in {n}" for n in ("slope", "shape") if smallest[n]]
        listed = " or ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
        return f"The smallest lasting change that could have been detected is about {listed}."


def _number(value: float, *, signed: bool = False) -> str:
    """
    >>> _number(0.2), _number(-0.4137), _number(0.00312, signed=True), _number(12345.6)
    ('0.20', '-0.41', '+0.0031', '12,346')
    """
    style = ",.0f" if abs(value) >= 100 else ".2g" if 0 < abs(value) < 0.01 else ".2f"
    return format(value, "+" * signed + style)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
