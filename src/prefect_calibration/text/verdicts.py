"""Phrases about calibration that verdicts, samples and recalibrations share."""

from prefect_calibration.families.base import Family
from prefect_calibration.text.figures import (
    labelled,
    percent,
    side_by_side,
)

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


def about_class(name: str, text: str) -> str:
    return labelled(f"For the class {name}", text)


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
