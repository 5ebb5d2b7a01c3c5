"""A verdict's figures as sentences for a clinician."""

from calendar import month_name
from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np

from prefect_calibration.core.windows import Cadence
from prefect_calibration.families.base import Family
from prefect_calibration.text.figures import (
    amount,
    labelled,
    listed,
    percent,
    side_by_side,
    window_name,
)

Figures = Mapping[str, Any]

REVERSED = (
    "The scores look like the risk of the other class, 1 - p: they rank the outcomes backwards. "
    "Check predictions.value, and which outcome counts as the event."
)
CHOSEN = (
    "predictions.repeats picks each id's score by what came after it, so even a perfect model "
    "would not match these outcomes, and only a change from the reference is judged. To judge "
    "the scores themselves, set repeats to first or all."
)
LIKE_A_RATE = (
    "No value is negative and most outcomes are 0, as with claims. Consider kind: rate, which "
    "judges actual over expected, and corrects by a factor."
)
_NOT_DRIFT = "This is not drift: it is not clearly worse than in the reference by the tolerance."
_MAY_BE_A_SEASON = "The reference is shorter than a year, so a season cannot be ruled out."


def like_treatment(risk: float) -> str:
    return (
        f"Risk is overstated only from about {percent(risk)} up. Treatment of those above a "
        "threshold would look like this: if so, name the treated in predictions.treated."
    )


def versus(family: Family, predicted: float, observed: float) -> str:
    return "predicts {} where {} is observed".format(*side_by_side(family, predicted, observed))


def level_claim(family: Family, predicted: float, observed: float) -> str:
    verb = "overstates" if predicted > observed else "understates"
    return f"the model {verb} {family.words.subject}: it {versus(family, predicted, observed)}"


def slope_claim(is_steep: bool) -> str:
    fault = "not extreme enough" if is_steep else "too extreme"
    return f"the model's high and low predictions are {fault}"


class Wording:
    def __init__(self, family: Family, cadence: Cadence) -> None:
        self.cadence, self.family = cadence, family

    def drift(self, found: Figures) -> list[str]:
        return [
            f"Since {self._since(found)} {self._claim(found)}.",
            *_causes(found),
            *self._groups(found),
            self._movement(found),
            *self._circumstances(found),
            *([_MAY_BE_A_SEASON] if found.get("seasons", True) is None else []),
            *self._ranking(found),
        ]

    def follows(self, found: Figures) -> list[str]:
        return [
            f"Since {self._since(found)} {self._claim(found)}.",
            f"That follows from the fault in {listed(found['follows'])}, so it has no incident of "
            "its own.",
        ]

    def ranking_lost(self, found: Figures) -> list[str]:
        means = found["predicted"], found["observed"]
        is_far = max(means) > 1.5 * min(means)
        level = level_claim(self.family, *means) if is_far else f"the model {self._versus(found)}"
        return [
            f"Since {self._since(found)} the scores have lost over a third of their power to rank "
            f"the outcomes: {self._ranks(found)}.",
            *(_causes(found) or ["No recalibration can mend that."]),
            f"On average {level}.",
        ]

    def ranking_back(self, found: Figures) -> str:
        return (
            f"The scores rank the outcomes again since {self._since(found)}: {self._ranks(found)}."
        )

    def miscalibrated(self, found: Figures, *, from_start: bool) -> list[str]:
        opening = "From the reference on" if from_start else f"Since {self._since(found)}"
        return [
            f"{opening}, {self._claim(found)}.",
            *_causes(found),
            *self._groups(found),
            self._movement(found),
            *([] if found.get("stated") else [_NOT_DRIFT]),
            *self._circumstances(found),
            *([_MAY_BE_A_SEASON] if not from_start and found.get("seasons", True) is None else []),
        ]

    def watch(self, found: Figures) -> list[str]:
        return [
            f"Worth watching, but not yet drift: since {self._since(found)} it seems that "
            f"{self._claim(found)}.",
            self._movement(found),
            *self._circumstances(found),
        ]

    def ok(self, found: Figures) -> list[str]:
        return [
            f"No evidence of drift: since {self._since(found)} the model {self._versus(found)}.",
            self._detectable(found),
            *self._circumstances(found),
        ]

    def recovered(self, found: Figures) -> str:
        return (
            f"The fault is no longer seen: since {self._since(found)} the model "
            f"{self._versus(found)}. {self._movement(found)}"
        )

    def _since(self, found: Figures) -> str:
        return window_name(date.fromisoformat(found["since"]), self.cadence)

    def _versus(self, found: Figures) -> str:
        return versus(self.family, found["predicted"], found["observed"])

    def _claim(self, found: Figures) -> str:
        subject = self.family.words.subject
        if found["indicator"] == "level":
            return level_claim(self.family, found["predicted"], found["observed"])
        if found["indicator"] == "slope":
            # A slope without a finite estimate is steep if the ranking is perfect.
            is_steep = found["change"] > 0 if found["change"] else found["ranking"] == 1
            return slope_claim(is_steep)
        return f"the model overstates {subject} at some scores and understates it at others"

    def _groups(self, found: Figures) -> list[str]:
        groups = found["groups"]
        if found["indicator"] == "level" or len(groups) < 2:
            return []
        named = [("at the low end", groups[0]), ("at the high end", groups[-1])]
        if found["indicator"] == "shape" and len(groups) == 3:
            named.insert(1, ("in the middle", groups[1]))
        return [sentence("; ".join(f"{name} it {self._versus(group)}" for name, group in named))]

    def _movement(self, found: Figures) -> str:
        indicator = found["indicator"]
        name = {
            "level": f"The level ({self.family.words.level})",
            "slope": "The calibration slope",
            "shape": "The shape of the calibration curve",
        }[indicator]
        against = "the reference" if found["against"] == "reference" else "perfect calibration"
        if found["change"] is None:
            return f"{name} differs from {against} by too much to estimate: {found['reason']}."
        change = amount(found["change"], signed=indicator != "shape")
        if found["lower"] is not None:
            change += f" (95% interval {amount(found['lower'])} to {amount(found['upper'])})"
        rows = f"{found['rows']:,} rows"
        if found["measured_from"] != found["since"]:
            rows = f"the latest {rows}"
        return (
            f"{name} differs from {against} by {change} over {rows}; "
            f"the tolerance is {amount(found['tolerance'][indicator])}."
        )

    def _circumstances(self, found: Figures) -> list[str]:
        said = [CHOSEN] if found.get("chosen") else []
        if found.get("stated"):
            stated = self.family.words.stated
            said.append(f"With no reference of its own, it is judged against its {stated}.")
        if seasons := found.get("seasons"):
            highest, lowest = month_name[seasons["highest"]], month_name[seasons["lowest"]]
            said.append(
                f"The reference shows a seasonal swing of {amount(seasons['swing'])} in level, "
                f"with outcomes highest in {highest} and lowest in {lowest}. That is allowed for."
            )
        return said

    def _ranking(self, found: Figures) -> list[str]:
        if found["ranking_fell"] is None:
            return []
        figures = self._ranks(found)
        if found["ranking_fell"]:
            return [f"Ranking fell too ({figures}), so recalibration will not be enough."]
        return [f"Ranking has not clearly fallen ({figures})."]

    def _ranks(self, found: Figures) -> str:
        return (
            f"{self.family.words.ranking} {found['ranking']:.2f}, against "
            f"{found['reference_ranking']:.2f} in the reference"
        )

    def _detectable(self, found: Figures) -> str:
        smallest = found["detectable"]
        predicted = np.array([found["predicted"]])
        moved = self.family.link.mean(self.family.link.line(predicted) + smallest["level"])
        start, end = side_by_side(self.family, predicted[0], moved[0])
        parts = [f"{amount(smallest['level'])} in level (as from {start} to {end})"]
        parts += [f"{amount(smallest[n])} in {n}" for n in ("slope", "shape") if smallest[n]]
        sizes = listed(parts, word="or")
        return f"The smallest lasting change that could have been detected is about {sizes}."


def _causes(found: Figures) -> list[str]:
    causes = [REVERSED] if found.get("reversed") else []
    if "confined_to" in found:
        causes.append(f"The fault lies in {listed(found['confined_to'])}.")
    if "followers" in found:
        causes.append(f"What is seen in {listed(found['followers'])} follows from it.")
    if "overstated_above" in found:
        causes.append(like_treatment(found["overstated_above"]))
    return causes


def about_class(name: str, text: str) -> str:
    return labelled(f"For the class {name}", text)


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
