"""A recalibration map, and how to apply it."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from prefect_calibration.core.errors import InputError
from prefect_calibration.core.tally import Floats
from prefect_calibration.families import scale_named
from prefect_calibration.stats.step import Step


@dataclass(frozen=True)
class Recalibration:
    """An increasing map from a model's own scores to corrected ones, on the same scale.

    Without steps it changes nothing.

    >>> from math import log
    >>> halved_odds = Recalibration((Step(intercept=-log(2)),), scale="percent")
    >>> halved_odds.apply([50, 20, None]).round(1)
    array([33.3, 11.1,  nan])
    """

    steps: tuple[Step, ...] = ()
    scale: str = "probability"
    version: int | None = None

    def __post_init__(self) -> None:
        scale_named(self.scale)
        for step in self.steps:
            if not (np.isfinite(np.hstack([*vars(step).values()])).all() and step.spread > 0):
                raise InputError(f"steps: {step} needs finite numbers and a positive spread.")
            if step.least_slope <= 0:
                raise InputError(f"steps: {step} is not increasing, so it would change ranks.")

    def apply(self, predictions: ArrayLike) -> Floats:
        """Correct one score or an array of them. A missing score gives NaN.

        Raises:
            InputError: for a score that is impossible on this scale.
        """
        scores = np.array(predictions, dtype=np.float64)
        scale = scale_named(self.scale)
        low, high = scale.low, scale.high
        if (outside := scores[(scores < low) | (scores > high)]).size:
            raise InputError(
                f"predictions: {outside[0]:g} is outside {low:g} to {high:g}. This map takes "
                f"scores on the scale {self.scale!r}."
            )
        corrected: Floats = scale.mapped(scores, self.on_line) if self.steps else scores[()]
        return corrected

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
        return {
            "version": self.version,
            "scale": self.scale,
            "steps": [*map(Step.to_dict, self.steps)],
        }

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
