"""What recalibration needs to know about a kind of model: its loss, and how to lower it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from prefect_calibration.recalibration.map import BEND_LIMIT, Step
from prefect_calibration.stats.kinds import KINDS, KindName, logit
from prefect_calibration.stats.logistic import FitError, expit, fit_logistic, log_likelihood
from prefect_calibration.stats.tally import Floats, Tally

Curve = Callable[[Floats], Floats]

LEAST_SLOPE = 0.05
"""No update is flatter than this anywhere, so that it keeps the ranking."""


class Loss(ABC):
    """A negative log-likelihood. Maps work on its `line`: logits, or the amounts themselves."""

    metric: str
    """The loss's name in a panel."""
    title: str
    """Its name in a sentence."""
    unit: str
    """What `count` counts."""
    factor: float
    """Turns the loss into the one that people know."""

    @abstractmethod
    def line(self, tally: Tally) -> Floats: ...

    @abstractmethod
    def mapped(self, tally: Tally, curve: Curve) -> Tally:
        """The tally as it would be had its predictions gone through a map."""

    @abstractmethod
    def cells(self, tally: Tally) -> Floats:
        """The loss of each cell."""

    @abstractmethod
    def variance(self, tally: Tally) -> Floats:
        """Of each cell's total, if the predictions are right."""

    @abstractmethod
    def information(self, tally: Tally) -> Floats:
        """Of each cell."""

    @abstractmethod
    def count(self, tally: Tally) -> float:
        """What limits the precision of a fit."""

    @abstractmethod
    def updates(self, tally: Tally) -> list[Step]:
        """The best intercept, line and cubic, as far as the data and the kind allow."""


class LogLoss(Loss):
    metric = "log_loss"
    title = "log loss"
    unit = "events"
    factor = 1.0

    def line(self, tally: Tally) -> Floats:
        return logit(tally.prediction)

    def mapped(self, tally: Tally, curve: Curve) -> Tally:
        return replace(tally, prediction=expit(curve(self.line(tally))))

    def cells(self, tally: Tally) -> Floats:
        x = self.line(tally)
        losses: Floats = tally.rows * np.logaddexp(0, x) - tally.total * x
        return losses

    def variance(self, tally: Tally) -> Floats:
        return self.information(tally)

    def information(self, tally: Tally) -> Floats:
        risk = expit(self.line(tally))
        return tally.rows * risk * (1 - risk)

    def count(self, tally: Tally) -> float:
        return float(min(tally.total.sum(), tally.rows.sum() - tally.total.sum()))

    def updates(self, tally: Tally) -> list[Step]:
        cells = KINDS["binary"].coarsened(tally.without_days())
        x, weights = self.line(cells), self.information(cells)
        centre = float(np.average(x, weights=weights))
        spread = float(np.sqrt(np.average((x - centre) ** 2, weights=weights)))
        steps = [_fit_logits(cells, x, centre, 1.0, terms=1)]
        # Scores that are constant, or that separate the outcomes, allow an intercept only.
        if spread > 1e-6:
            with suppress(FitError):
                steps.append(_fit_logits(cells, x, centre, spread, terms=2))
                steps.append(_fit_logits(cells, x, centre, spread, terms=4))
        return steps


def _fit_logits(cells: Tally, x: Floats, centre: float, spread: float, terms: int) -> Step:
    """The most likely increasing step with the first `terms` of 1, z, z² and z³."""
    z = (x - centre) / spread
    bent = np.clip(z, -BEND_LIMIT, BEND_LIMIT)
    design = np.array([np.ones_like(z), z, bent**2, bent**3][:terms]).T
    # The ridge settles the bends of a score with only two or three values.
    ridge = np.array([0.0, 0.0, 1.0, 1.0][:terms])

    def as_step(found: Floats) -> Step:
        level, tilt, square, cube = np.append(found, np.zeros(4 - terms)).tolist()
        line = Step(level - tilt * centre / spread, 1 + tilt / spread)
        bends = {"square": square, "cube": cube, "centre": centre, "spread": spread}
        return replace(line, **bends) if terms == 4 else line

    free = fit_logistic(design, cells.rows, cells.total, offset=x, ridge=ridge).coefficients
    if as_step(free).least_slope >= LEAST_SLOPE:
        return as_step(free)

    # Slow to import, and seldom needed.
    from scipy.optimize import minimize

    # The free fit is too flat somewhere, so fit again with the slope held up along a grid of z.
    events = cells.total.sum()

    def loss(found: Floats) -> tuple[float, Floats]:
        fitted = x + design @ found
        value = ridge @ found**2 / 2 - log_likelihood(fitted, cells.rows, cells.total)
        gradient = ridge * found + (cells.rows * expit(fitted) - cells.total) @ design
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


class SquaredError(Loss):
    metric = "rmse"
    title = "RMSE"
    unit = "rows"
    factor = 2.0

    def line(self, tally: Tally) -> Floats:
        return tally.prediction

    def mapped(self, tally: Tally, curve: Curve) -> Tally:
        # A regression's map is a line. Its slope stretches the scatter's xx and xy, but not yy.
        at_zero, at_one = curve(np.array([0.0, 1.0]))
        slope = at_one - at_zero
        stretch = np.array([[slope**2], [slope], [1.0]])
        scatter = tally.scatter * stretch if len(tally) else tally.scatter
        return replace(tally, prediction=curve(tally.prediction), scatter=scatter)

    def cells(self, tally: Tally) -> Floats:
        return self.variance(tally) / 2

    def variance(self, tally: Tally) -> Floats:
        within = np.array([1, -2, 1]) @ tally.scatter  # xx - 2 xy + yy
        squares: Floats = tally.rows * (tally.outcome - tally.prediction) ** 2 + within
        return np.maximum(squares, 0)

    def information(self, tally: Tally) -> Floats:
        return tally.rows

    def count(self, tally: Tally) -> float:
        return float(tally.rows.sum())

    def updates(self, tally: Tally) -> list[Step]:
        whole = tally.without_days().merged()
        x, y = float(whole.prediction[0]), float(whole.outcome[0])
        xx, xy, _ = whole.scatter[:, 0].tolist()
        if xx <= whole.rows[0] * (1e-9 * x) ** 2:
            return [Step(y - x)]
        slope = max(xy / xx, LEAST_SLOPE)
        return [Step(y - x), Step(y - slope * x, slope)]


LOSSES: dict[KindName, Loss] = {"binary": LogLoss(), "regression": SquaredError()}
