"""What the alarm rule needs to know about a kind of model: risks or amounts."""

from abc import ABC, abstractmethod
from math import floor, log10, sqrt

import numpy as np

from prefect_calibration.stats.discrimination import auc
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.kinds import KindName, logit
from prefect_calibration.stats.logistic import expit, fit_logistic
from prefect_calibration.stats.tally import Floats, Tally


class Family(ABC):
    """A generalised linear model of the outcome, given the prediction."""

    curvature: float
    """A change d of level alone moves the other terms by at most this times d²."""
    least: int
    """How many of what `count` counts a reference needs."""
    level_sign: int
    """+1 if the level's metric rises with the outcome."""
    subject: str
    level_name: str
    ranking_name: str

    @abstractmethod
    def score(self, prediction: Floats) -> Floats:
        """The prediction on the scale of the linear model."""

    @abstractmethod
    def mean(self, score: Floats) -> Floats: ...

    @abstractmethod
    def weight(self, mean: Floats) -> Floats:
        """The information in one row."""

    @abstractmethod
    def third_moment(self, mean: Floats) -> Floats: ...

    @abstractmethod
    def squared_errors(self, tally: Tally, expected: Floats) -> Floats | None:
        """Of each cell; None where the mean fixes the variance."""

    @abstractmethod
    def dispersion(self, measured: Floats, spread: float) -> Floats:
        """The variance for each unit of information, given what `squared_errors` measured."""

    @abstractmethod
    def fit(self, design: Floats, tally: Tally, offset: Floats, ridge: float = 0.0) -> Floats:
        """The coefficients, or a `FitError`. The ridge spares the first term."""

    @abstractmethod
    def count(self, tally: Tally) -> tuple[float, str]:
        """What limits the precision: how many, and of what."""

    @abstractmethod
    def ranking(self, tally: Tally) -> Estimate:
        """How well predictions order outcomes, whatever their calibration.

        The cells have distinct predictions, in ascending order.
        """

    @abstractmethod
    def show(self, *values: float) -> list[str]:
        """Predictions or mean outcomes, as a person reads them side by side."""


class Risks(Family):
    curvature = 0.25
    least = 100
    level_sign = 1
    subject = "risk"
    level_name = "calibration-in-the-large"
    ranking_name = "AUC"

    def score(self, prediction: Floats) -> Floats:
        return logit(prediction)

    def mean(self, score: Floats) -> Floats:
        return expit(score)

    def weight(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def third_moment(self, mean: Floats) -> Floats:
        return mean * (1 - mean) * (1 - 2 * mean)

    def squared_errors(self, tally: Tally, expected: Floats) -> None:
        return None

    def dispersion(self, measured: Floats, spread: float) -> Floats:
        return np.ones_like(measured)

    def fit(self, design: Floats, tally: Tally, offset: Floats, ridge: float = 0.0) -> Floats:
        penalty = ridge * (np.arange(design.shape[1]) > 0)
        fit = fit_logistic(design, tally.rows, tally.total, offset=offset, ridge=penalty)
        return fit.coefficients

    def count(self, tally: Tally) -> tuple[float, str]:
        events = float(tally.total.sum())
        others = float(tally.rows.sum()) - events
        return (events, "events") if events <= others else (others, "non-events")

    def ranking(self, tally: Tally) -> Estimate:
        with np.errstate(all="ignore"):
            return auc(tally)

    def show(self, *values: float) -> list[str]:
        """
        >>> Risks().show(0.08, 0.054), Risks().show(0.00124, 0.0)
        (['8.0%', '5.4%'], ['0.12%', '0.00%'])
        """
        smallest = min((min(value, 1 - value) for value in values if 0 < value < 1), default=1)
        digits = min(max(-1 - floor(log10(smallest)), 1), 6)
        return [f"{value:.{digits}%}" for value in values]


class Amounts(Family):
    curvature = 0.0
    least = 200
    level_sign = -1
    subject = "the outcome"
    level_name = "bias"
    ranking_name = "correlation"

    def score(self, prediction: Floats) -> Floats:
        return prediction

    def mean(self, score: Floats) -> Floats:
        return score

    def weight(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def third_moment(self, mean: Floats) -> Floats:
        # Skewed errors are met by taking the larger of two variances instead.
        return np.zeros_like(mean)

    def squared_errors(self, tally: Tally, expected: Floats) -> Floats:
        xx, xy, yy = tally.scatter
        squares: Floats = tally.rows * (tally.outcome - expected) ** 2 + xx - 2 * xy + yy
        return np.maximum(squares, 0)

    def dispersion(self, measured: Floats, spread: float) -> Floats:
        # A reference without errors must not make drift of rounding.
        return np.maximum(measured, (1e-6 * spread) ** 2)

    def fit(self, design: Floats, tally: Tally, offset: Floats, ridge: float = 0.0) -> Floats:
        root = np.sqrt(tally.rows)
        fit = np.linalg.lstsq(design * root[:, None], (tally.outcome - offset) * root)
        return fit[0].astype(np.float64)

    def count(self, tally: Tally) -> tuple[float, str]:
        return float(tally.rows.sum()), "rows"

    def ranking(self, tally: Tally) -> Estimate:
        rows = tally.rows.sum()
        x, y = (v - tally.rows @ v / rows for v in (tally.prediction, tally.outcome))
        xx, xy, yy = tally.scatter.sum(axis=1) + np.array([x * x, x * y, y * y]) @ tally.rows
        if rows < 4 or xx <= 0 or yy <= 0:
            return Estimate(reason="the predictions or the outcomes do not vary")
        correlation = xy / sqrt(xx) / sqrt(yy)
        return Estimate.wald(correlation, (1 - correlation**2) / sqrt(rows - 3))

    def show(self, *values: float) -> list[str]:
        """
        >>> Amounts().show(143.26, 12230.4), Amounts().show(1.0004, 1.0012)
        (['143', '12,230'], ['1.00040', '1.00120'])
        """
        detail = (max(values) - min(values)) or max(map(abs, values)) / 10 or 1
        digits = min(max(1 - floor(log10(detail)), 0), 12)
        return [f"{value:,.{digits}f}" for value in values]


FAMILIES: dict[KindName, Family] = {"binary": Risks(), "regression": Amounts()}
