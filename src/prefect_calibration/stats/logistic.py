"""Logistic regression on cells of rows, by Newton's method."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from prefect_calibration.core.tally import Floats

NO_ROWS = "there are no rows with an outcome"
NO_EVENTS = "there are no events"
ONLY_EVENTS = "every row is an event"
SEPARATED = "the predictions separate events from non-events, so the fit has no finite solution"
TOO_FEW_VALUES = "the predictions take too few distinct values"

MAX_STEPS = 200
MAX_HALVINGS = 60
SAFE_CHANGE = 1.5
"""A Newton step that moves no logit by more than this always raises the likelihood.

A row's variance then grows at most e^c times, and (e^c - c - 1) / c² is below 1.
"""
LARGEST_LOGIT = 700.0
"""Its exponential still fits a float."""


LOGIT_CLIP = 1e-12
"""Predictions nearer than this to 0 or 1 are clipped, for the logit only."""


class FitError(ArithmeticError):
    """The fit has no finite, unique solution. The text is the reason, fit to show to a user."""


@dataclass(frozen=True, eq=False)
class LogisticFit:
    """A maximum of the likelihood.

    Attributes:
        covariance: the inverse of the information, ridge included.
        linear: each cell's fitted logit, offset included.
    """

    coefficients: Floats
    covariance: Floats
    linear: Floats

    @property
    def se(self) -> Floats:
        return np.sqrt(np.diag(self.covariance))


def logit(probability: Floats) -> Floats:
    clipped = np.clip(probability, LOGIT_CLIP, 1 - LOGIT_CLIP)
    return np.log(clipped / (1 - clipped))


def expit(linear: Floats) -> Floats:
    risk: Floats = 1 / (1 + np.exp(-np.maximum(linear, -LARGEST_LOGIT)))
    return risk


def log_likelihood(linear: Floats, rows: Floats, events: Floats) -> float:
    """Of the single rows in cells whose logits are `linear`, so grouping does not change it."""
    surprises = np.where(linear > 0, rows - events, events)
    return -float(surprises @ np.abs(linear) + rows @ np.log1p(_lesser_odds(linear)))


def one_class(rows: Floats, events: Floats) -> str | None:
    """What is lacking, unless there are both events and non-events."""
    if not rows.any():
        return NO_ROWS
    if not events.any():
        return NO_EVENTS
    return None if (events < rows).any() else ONLY_EVENTS


def fit_logistic(
    design: Floats,
    rows: Floats,
    events: Floats,
    *,
    offset: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
) -> LogisticFit:
    """Fit logit P(event) = offset + design @ coefficients.

    Args:
        design: shape (cells, terms). Include a column of ones for an intercept.
        rows: how many rows each cell stands for.
        events: how many of them are events.
        offset: a known part of each cell's logit. The search starts there.
        ridge: one number, or one per term. The penalty is sum(ridge * coefficients²) / 2.

    Raises:
        FitError: for one class, separation or collinear terms, unless the ridge cures it.

    >>> fit = fit_logistic(np.ones((1, 1)), np.array([100.0]), np.array([20.0]))
    >>> round(float(expit(fit.coefficients)[0]), 9), round(float(fit.se[0]), 9)
    (0.2, 0.25)
    """
    terms = np.ascontiguousarray(design.T)
    penalty = np.zeros(len(terms)) + np.asarray(ridge, dtype=np.float64)
    penalty_matrix = np.diag(penalty)
    if not rows.any():
        raise FitError(NO_ROWS)

    def penalised(linear: Floats, coefficients: Floats) -> float:
        return log_likelihood(linear, rows, events) - float(penalty @ coefficients**2) / 2

    # 1 for a cell of events alone, -1 for one without. A ridge keeps the logits from running away.
    side = np.where(penalty.any(), 0.0, (events == rows) * 1.0 - (events == 0))
    coefficients = np.zeros(len(terms))
    linear = np.zeros(len(rows)) + np.asarray(offset, dtype=np.float64)
    for _ in range(MAX_STEPS):
        residual, weight = _residual_and_weight(linear, rows, events)
        covariance = _inverse((terms * weight) @ terms.T + penalty_matrix)
        if covariance is None:
            break
        gradient = terms @ residual - penalty * coefficients
        step = covariance @ gradient
        change = step @ terms
        gain, largest = gradient @ step, np.abs(change).max()
        # Under separation the likelihood levels off while the logits keep running away. A step
        # that takes every cell towards its own outcome proves that dozens of steps sooner.
        if largest > 0.5 and (gain < 1e-9 or (side * change).min() > 0):
            break
        if gain < 1e-15:
            return LogisticFit(coefficients + step, covariance, linear + change)
        if largest > SAFE_CHANGE:
            # Far from the solution a full step can be astronomic, so logits may at most double.
            room = 5 * rows.sum() + rows @ np.abs(linear)
            length = min(1.0, room / (rows @ np.abs(change) + 1e-300))
            before = penalised(linear, coefficients)
            for _ in range(MAX_HALVINGS):
                after = penalised(linear + length * change, coefficients + length * step)
                if after >= before - 1e-9 * (1 + abs(before)):
                    break
                length /= 2
            step, change = length * step, length * change
        coefficients, linear = coefficients + step, linear + change
    if _inverse((terms * rows) @ terms.T + penalty_matrix) is None:
        raise FitError(TOO_FEW_VALUES)
    raise FitError(one_class(rows, events) or SEPARATED)


def _lesser_odds(linear: Floats) -> Floats:
    """Of the less likely outcome. Sums that start from them do not cancel near a risk of 1."""
    return np.exp(-np.minimum(np.abs(linear), LARGEST_LOGIT))


def _residual_and_weight(linear: Floats, rows: Floats, events: Floats) -> tuple[Floats, Floats]:
    """Each cell's events less those expected, and their variance."""
    odds = _lesser_odds(linear)
    chance = odds / (1 + odds)
    expected = rows * chance
    residual = np.where(linear > 0, events - rows + expected, events - expected)
    return residual, expected * (1 - chance)


def _inverse(information: Floats) -> Floats | None:
    """None where the matrix is singular, whatever the units of its terms."""
    diagonal = information.diagonal()
    if not (np.isfinite(information).all() and diagonal.min() > 1e-150):
        return None
    if len(diagonal) == 1:
        return 1 / information
    scale = np.sqrt(diagonal[:, None] * diagonal)
    values, vectors = np.linalg.eigh(information / scale)
    if values[0] < 1e-13:
        return None
    inverse: Floats = (vectors / values) @ vectors.T / scale
    return inverse
