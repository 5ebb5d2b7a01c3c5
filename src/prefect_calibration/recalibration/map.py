"""A recalibration map, and how to apply it. This needs NumPy alone."""

import json
from dataclasses import dataclass, replace
from math import isfinite, log
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from prefect_calibration.errors import InputError
from prefect_calibration.stats.kinds import LOGIT_CLIP, logit
from prefect_calibration.stats.logistic import expit
from prefect_calibration.stats.tally import Floats

Scale = Literal["probability", "percent", "logit", "amount"]
"""How predictions are written. `amount` is a regression's own unit."""

RANGES: dict[Scale, tuple[float, float]] = {
    "probability": (0.0, 1.0),
    "percent": (0.0, 100.0),
    "logit": (-300.0, 300.0),
    "amount": (-1e100, 1e100),
}
LOGIT_LIMIT = log((1 - LOGIT_CLIP) / LOGIT_CLIP)
BEND_LIMIT = 3.0
"""Beyond this many standard deviations a cubic goes on as a straight line."""


@dataclass(frozen=True)
class Step:
    """x -> intercept + slope x + square z² + cube z³, with x a logit or an amount.

    z is (x - centre) / spread, clipped to ±3.
    """

    intercept: float = 0.0
    slope: float = 1.0
    square: float = 0.0
    cube: float = 0.0
    centre: float = 0.0
    spread: float = 1.0

    def __call__(self, x: Floats) -> Floats:
        z = np.clip((x - self.centre) / self.spread, -BEND_LIMIT, BEND_LIMIT)
        return self.intercept + self.slope * x + z * z * (self.square + self.cube * z)

    @property
    def is_line(self) -> bool:
        return not (self.square or self.cube)

    @property
    def least_slope(self) -> float:
        """The step keeps the ranking if this is positive."""
        turn = -self.square / (3 * self.cube) if self.cube else 0.0
        places = (-BEND_LIMIT, 0.0, BEND_LIMIT, min(max(turn, -BEND_LIMIT), BEND_LIMIT))
        bend = min(z * (2 * self.square + 3 * self.cube * z) for z in places)
        return self.slope + bend / self.spread

    def then(self, later: "Step") -> tuple["Step", ...]:
        """Both in turn: as one step, unless both are curved."""
        line = {
            "intercept": later.intercept + later.slope * self.intercept,
            "slope": later.slope * self.slope,
        }
        if later.is_line:
            square, cube = later.slope * self.square, later.slope * self.cube
            return (replace(self, **line, square=square, cube=cube),)
        if self.is_line:
            centre = (later.centre - self.intercept) / self.slope
            return (replace(later, **line, centre=centre, spread=later.spread / self.slope),)
        return self, later


@dataclass(frozen=True)
class Recalibration:
    """An increasing map from a model's own scores to corrected ones, on the same scale.

    Without steps it changes nothing.

    >>> halved_odds = Recalibration((Step(intercept=-log(2)),), scale="percent")
    >>> halved_odds.apply([50, 20, None]).round(1)
    array([33.3, 11.1,  nan])
    """

    steps: tuple[Step, ...] = ()
    scale: Scale = "probability"
    version: int | None = None

    def __post_init__(self) -> None:
        if self.scale not in RANGES:
            raise InputError(f"scale: {self.scale!r} is not one of {', '.join(RANGES)}.")
        for step in self.steps:
            if not (all(map(isfinite, vars(step).values())) and step.spread > 0):
                raise InputError(f"steps: {step} needs finite numbers and a positive spread.")
            if step.least_slope <= 0:
                raise InputError(f"steps: {step} is not increasing, so it would change ranks.")

    def apply(self, predictions: ArrayLike) -> Floats:
        """Correct one score or an array of them. A missing score gives NaN.

        Raises:
            InputError: for a score that is impossible on this scale.
        """
        scores = np.array(predictions, dtype=np.float64)
        low, high = RANGES[self.scale]
        if (outside := scores[(scores < low) | (scores > high)]).size:
            raise InputError(
                f"predictions: {outside[0]:g} is outside {low:g} to {high:g}. This map takes "
                f"scores on the scale {self.scale!r}."
            )
        if not self.steps:
            return scores[()]
        if self.scale == "amount":
            return self.on_line(scores)
        if self.scale == "logit":
            return self.on_line(np.clip(scores, -LOGIT_LIMIT, LOGIT_LIMIT))
        return high * expit(self.on_line(logit(scores / high)))

    def on_line(self, x: Floats) -> Floats:
        """The map of logits, or of amounts."""
        for step in self.steps:
            x = step(x)
        return x

    def then(self, step: Step) -> Self:
        """This map followed by `step`."""
        last = self.steps[-1].then(step) if self.steps else (step,)
        return replace(self, steps=(*self.steps[:-1], *last))

    def to_dict(self) -> dict[str, Any]:
        steps = [dict(vars(step)) for step in self.steps]
        return {"version": self.version, "scale": self.scale, "steps": steps}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `recalibration export` prints."""
        try:
            given = json.loads(text)
            steps = tuple(Step(**step) for step in given["steps"])
            return cls(steps, given["scale"], given["version"])
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise InputError(
                f"This is not the JSON of `recalibration export` ({error!r})."
            ) from None
