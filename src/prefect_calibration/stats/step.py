"""An increasing line or cubic, and the one that best corrects some logits."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.logistic import FitError, expit, fit_logistic, log_likelihood

BEND_LIMIT = 3.0
"""Beyond this many standard deviations a cubic goes on as a straight line."""

LEAST_SLOPE = 0.05
"""No update is flatter than this anywhere, so that it keeps the ranking."""


@dataclass(frozen=True)
class Step:
    """x -> intercept + slope x + square z² + cube z³, with x a logit or an amount.

    z is (x - centre) / spread, clipped to ±3. For a model with classes, x holds the log of each
    class's risk along its last axis, and `shifts` holds an intercept for each.
    """

    intercept: float = 0.0
    slope: float = 1.0
    square: float = 0.0
    cube: float = 0.0
    centre: float = 0.0
    spread: float = 1.0
    shifts: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shifts", tuple(self.shifts))

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != ()}

    def __call__(self, x: Floats) -> Floats:
        z = np.clip((x - self.centre) / self.spread, -BEND_LIMIT, BEND_LIMIT)
        level = np.add(self.intercept, self.shifts or 0)
        return level + self.slope * x + z * z * (self.square + self.cube * z)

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
        line: dict[str, Any] = {
            "intercept": later.intercept + later.slope * self.intercept,
            "slope": later.slope * self.slope,
        }
        if later.shifts:
            shifts = np.add(later.shifts, np.multiply(later.slope, self.shifts or 0))
            return (Step(slope=line["slope"], shifts=tuple(shifts.tolist())),)
        if later.is_line:
            square, cube = later.slope * self.square, later.slope * self.cube
            return (replace(self, **line, square=square, cube=cube),)
        if self.is_line:
            centre = (later.centre - self.intercept) / self.slope
            return (replace(later, **line, centre=centre, spread=later.spread / self.slope),)
        return self, later


def fit_logit_step(cells: Tally, x: Floats, centre: float, spread: float, terms: int) -> Step:
    """The most likely increasing step with the first `terms` of 1, z, z² and z³."""
    z = (x - centre) / spread
    bent = np.clip(z, -BEND_LIMIT, BEND_LIMIT)
    design = np.array([np.ones_like(z), z, bent**2, bent**3][:terms]).T
    # The ridge settles the bends of a score with only two or three values.
    ridge = np.array([0.0, 0.0, 1.0, 1.0][:terms])

    def as_step(found: Floats) -> Step:
        level, tilt, square, cube = np.append(found, np.zeros(4 - terms)).tolist()
        line = Step(level - tilt * centre / spread, 1 + tilt / spread)
        cubic = replace(line, square=square, cube=cube, centre=centre, spread=spread)
        return cubic if terms == 4 else line

    free = fit_logistic(design, cells.weight, cells.total, offset=x, ridge=ridge).coefficients
    if as_step(free).least_slope >= LEAST_SLOPE:
        return as_step(free)

    # Slow to import, and seldom needed.
    from scipy.optimize import minimize

    # The free fit is too flat somewhere, so fit again with the slope held up along a grid of z.
    events = cells.total.sum()

    def loss(found: Floats) -> tuple[float, Floats]:
        fitted = x + design @ found
        value = ridge @ found**2 / 2 - log_likelihood(fitted, cells.weight, cells.total)
        gradient = ridge * found + (cells.weight * expit(fitted) - cells.total) @ design
        return value / events, gradient / events

    at = np.linspace(-BEND_LIMIT, BEND_LIMIT, 121)
    slopes = np.array([0 * at, 1 + 0 * at, 2 * at, 3 * at**2][:terms]).T / spread
    rising = {
        "type": "ineq",
        "fun": lambda c: 1 + slopes @ c - LEAST_SLOPE,
        "jac": lambda _: slopes,
    }
    start = np.append(free[0], np.zeros(terms - 1))
    best = minimize(loss, start, jac=True, method="SLSQP", constraints=rising, tol=1e-12)
    if not as_step(best.x).least_slope > 0:
        raise FitError("no increasing curve was found")
    return as_step(best.x)
