"""Fits logistic regressions by Newton-Raphson, and defines and fits recalibration steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.stack import dot

NO_ROWS = "there are no rows with an outcome"
NO_EVENTS = "there are no events"
ONLY_EVENTS = "every row is an event"
SEPARATED = "the predictions separate events from non-events, so the fit has no finite solution"
TOO_FEW_VALUES = "the predictions take too few distinct values"
_ONE_CLASS_REASONS = np.array(["", ONLY_EVENTS, NO_EVENTS, NO_ROWS], dtype=object)

MAX_STEPS = 200
MAX_HALVINGS = 60
SAFE_LOGIT_CHANGE = 1.5
"""The largest change of any logit for which a Newton step needs no line search.

If no logit changes by more than c, a row's variance grows by a factor of at most e^c. The step then
raises the likelihood as long as (e^c - c - 1) / c² is below 1.
"""
MAX_LOGIT = 700.0
"""A bound on logits that keeps their exponential within the range of a float."""


LOGIT_CLIP = 1e-12
"""The closest that a score may be to 0 or 1 when its logit is taken. Others are clipped."""

CUBIC_Z_LIMIT = 3.0
"""The number of standard deviations beyond which a cubic recalibration continues as a line."""
MIN_SLOPE = 0.05
"""The smallest slope that a recalibration may have anywhere, so that it keeps scores in order."""


class FitError(ArithmeticError):
    """Signals that a fit has no finite, unique solution. Its message can be shown to users."""


@dataclass(frozen=True, eq=False)
class LogisticFit:
    """Holds the maximum-likelihood logistic fit of one sample, or of each sample in a stack.

    For a stack, the sample is the last axis of `linear_predictor` and the first axis of the other
    fields.

    Attributes:
        covariance: The covariance matrix of the coefficients. It is the inverse of the penalised
            Fisher information, or a sandwich estimate for a weighted sample.
        linear_predictor: Each cell's fitted logit, including the offset.
        failure: The reason why a sample has no fit, or an empty string if it has one. The other
            fields are NaN for a sample without a fit.
    """

    coefficients: Floats
    covariance: Floats
    linear_predictor: Floats
    failure: Any

    def select(self, samples: Any) -> "LogisticFit":
        """Return the fits of the samples that an index or a boolean mask selects from the stack."""
        parts = (
            self.coefficients[samples],
            self.covariance[samples],
            self.linear_predictor[:, samples],
        )
        return LogisticFit(*parts, self.failure[samples])

    @property
    def se(self) -> Floats:
        return np.sqrt(self.covariance.diagonal(axis1=-2, axis2=-1))


def logit(probability: Floats) -> Floats:
    """Return the log odds, after clipping the probability to [LOGIT_CLIP, 1 - LOGIT_CLIP]."""
    clipped = np.clip(probability, LOGIT_CLIP, 1 - LOGIT_CLIP)
    return np.log(clipped / (1 - clipped))


def expit(linear: Floats) -> Floats:
    risk: Floats = 1 / (1 + np.exp(-np.maximum(linear, -MAX_LOGIT)))
    return risk


def log_likelihood(linear: Floats, rows: Floats, events: Floats) -> Any:
    """Return the Bernoulli log-likelihood of cells whose logits are `linear`.

    It has no binomial coefficients, so it does not depend on how the rows are grouped into cells.
    """
    unlikely_outcomes = np.where(linear > 0, rows - events, events)
    return -dot(unlikely_outcomes, np.abs(linear)) - dot(rows, np.log1p(_smaller_odds(linear)))


def missing_class_reason(rows: Floats, events: Floats) -> Any:
    """Return, for each sample, a message if it has no rows, no events or no non-events.

    A sample that has both events and non-events gets an empty string.
    """
    reason_index = np.where((events < rows).any(axis=0), 0, 1)
    reason_index = np.where(rows.any(axis=0), np.where(events.any(axis=0), reason_index, 2), 3)
    return _ONE_CLASS_REASONS[reason_index]


def fit_logistic(
    design: Floats,
    rows: Floats,
    events: Floats,
    *,
    offset: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
) -> LogisticFit:
    """Fit the logistic regression logit P(event) = offset + design @ coefficients to one sample.

    Args:
        design: The design matrix, with axes (cell, term). Include a column of ones for an
            intercept.
        rows: The number of rows in each cell.
        events: The number of events in each cell.
        offset: A known part of each cell's logit. The iteration starts from the offset.
        ridge: The strength of the ridge penalty, as one number or one per term. The penalty is
            sum(ridge * coefficients²) / 2.

    Raises:
        FitError: If there is no finite, unique solution. Without a ridge penalty, that happens if
            all outcomes are the same, the outcomes are separated or the terms are collinear.

    >>> fit = fit_logistic(np.ones((1, 1)), np.array([100.0]), np.array([20.0]))
    >>> round(float(expit(fit.coefficients)[0]), 9), round(float(fit.se[0]), 9)
    (0.2, 0.25)
    """
    if not rows.any():
        raise FitError(NO_ROWS)
    offset = np.zeros(len(rows)) + np.asarray(offset, dtype=np.float64)
    terms = [term[:, None] for term in design.T]
    fit = fit_stack(terms, rows[:, None], events[:, None], offset[:, None], ridge)
    if fit.failure[0]:
        raise FitError(fit.failure[0])
    return fit.select(0)


def fit_stack(
    design: Sequence[Floats], rows: Floats, events: Floats, offset: Floats, ridge: ArrayLike = 0.0
) -> LogisticFit:
    """Fit logit P(event) = offset + sum(coefficient * term) to each sample of a stack.

    `design` holds one array per term. Those arrays, `rows`, `events` and `offset` all have the axes
    (cell, sample). A sample that cannot be fitted raises no error, but gets a reason in the
    result's `failure`.
    """
    terms = np.empty((rows.shape[1], len(design), len(rows)))
    for index, term in enumerate(design):
        terms[:, index] = term.T
    sample_count, term_count = terms.shape[:2]
    penalty = np.zeros(term_count) + np.asarray(ridge, dtype=np.float64)
    result = LogisticFit(
        np.full((sample_count, term_count), np.nan),
        np.full((sample_count, term_count, term_count), np.nan),
        np.full_like(offset, np.nan),
        np.full(sample_count, "", dtype=object),
    )
    with np.errstate(all="ignore"):
        _newton_raphson(result, terms, rows.T, events.T, offset.T, penalty)
        if (has_failed := np.isnan(result.coefficients[:, 0])).any():
            reasons = missing_class_reason(rows, events)[has_failed]
            is_singular = _inverse(_information(terms[has_failed], rows.T[has_failed], penalty))[1]
            reasons[reasons == ""] = SEPARATED
            reasons[is_singular & (reasons != NO_ROWS)] = TOO_FEW_VALUES
            result.failure[has_failed] = reasons
    return result


def _newton_raphson(
    result: LogisticFit,
    terms: Floats,
    rows: Floats,
    events: Floats,
    linear: Floats,
    penalty: Floats,
) -> None:
    """Run Newton-Raphson on all samples, and write each fit that converges into `result`.

    `terms` has the axes (sample, term, cell). `rows`, `events` and the starting logits `linear`
    have the axes (sample, cell).
    """
    active, coefficients = np.arange(len(terms)), np.zeros(terms.shape[:2])
    for _ in range(MAX_STEPS):
        residual, weight = _residual_and_weight(linear, rows, events)
        covariance, has_failed = _inverse(_information(terms, weight, penalty))
        gradient = (
            np.vecdot(terms, np.ascontiguousarray(residual)[:, None]) - penalty * coefficients
        )
        step = np.vecdot(covariance, gradient[:, None])
        change = (step[:, None] @ terms)[:, 0]
        newton_decrement, largest_change = np.vecdot(gradient, step), np.abs(change).max(axis=1)
        # Under separation, the likelihood levels off while the logits keep diverging.
        if (is_moving := largest_change > 0.5).any():
            has_failed |= is_moving & (
                (newton_decrement < 1e-9) | _proves_separation(change, rows, events, penalty)
            )
        has_converged = (newton_decrement < 1e-15) & ~has_failed
        if (
            needs_search := (largest_change > SAFE_LOGIT_CHANGE) & ~has_failed & ~has_converged
        ).any():
            search_inputs = (
                array[needs_search] for array in (linear, change, coefficients, step, rows, events)
            )
            length = _line_search(penalty, *search_inputs)[:, None]
            step[needs_search] *= length
            change[needs_search] *= length
        coefficients, linear = coefficients + step, linear + change
        if (has_ended := has_converged | has_failed).any():
            converged = active[has_converged]
            result.coefficients[converged] = coefficients[has_converged]
            result.covariance[converged] = covariance[has_converged]
            result.linear_predictor.T[converged] = linear[has_converged]
            if has_ended.all():
                return
            active, terms, rows, events, linear, coefficients = (
                array[~has_ended] for array in (active, terms, rows, events, linear, coefficients)
            )


def _proves_separation(change: Floats, rows: Floats, events: Floats, penalty: Floats) -> Any:
    """Return, for each sample, whether a Newton step shows perfect separation of the outcomes.

    `change` is how the step would change each cell's logit. Separation is shown if every cell
    either has only events and a rising logit, or has only non-events and a falling logit. With a
    ridge penalty the result is always False, because the logits cannot diverge.
    """
    # This detects separation dozens of steps before the likelihood levels off.
    moves_to_outcome = ((change > 0) & (events == rows)) | ((change < 0) & (events == 0))
    return (moves_to_outcome | (rows == 0)).all(axis=1) & ~penalty.any()


def _line_search(penalty: Floats, *arrays: Floats) -> Floats:
    """Return the fraction of each sample's Newton step to take, found by step halving.

    The step is halved until it does not lower the penalised likelihood. `arrays` is (logits, change
    in the logits under a full step, coefficients, full step, rows, events). Each has the sample as
    its first axis.
    """
    linear, change, coefficients, step, rows, events = arrays

    def penalised_likelihood(length: Floats) -> Any:
        moved = coefficients + length[:, None] * step
        logits = linear + length[:, None] * change
        return log_likelihood(logits.T, rows.T, events.T) - np.vecdot(moved**2, penalty) / 2

    # Far from the solution a full step can be enormous, so the logits may at most roughly double.
    max_total_change = 5 * rows.sum(axis=1) + np.vecdot(rows, np.abs(linear))
    length: Floats = np.minimum(1.0, max_total_change / (np.vecdot(rows, np.abs(change)) + 1e-300))
    before = penalised_likelihood(np.zeros(len(length)))
    for _ in range(MAX_HALVINGS):
        if (is_safe := penalised_likelihood(length) >= before - 1e-9 * (1 + abs(before))).all():
            break
        length[~is_safe] /= 2
    return length


def _smaller_odds(linear: Floats) -> Floats:
    """Return the odds of the less likely outcome, exp(-|logit|).

    Formulas that use these odds stay precise near a risk of 1, where computing 1 - risk would lose
    digits.
    """
    return np.exp(-np.minimum(np.abs(linear), MAX_LOGIT))


def _residual_and_weight(linear: Floats, rows: Floats, events: Floats) -> tuple[Floats, Floats]:
    """Return each cell's observed minus expected events, and their binomial variance."""
    odds = _smaller_odds(linear)
    smaller_probability = odds / (1 + odds)
    expected = rows * smaller_probability
    residual = np.where(linear > 0, events - rows + expected, events - expected)
    return residual, expected * (1 - smaller_probability)


def _information(terms: Floats, weight: Floats, penalty: Floats) -> Floats:
    """Return each sample's penalised Fisher information matrix, X'WX + diag(penalty)."""
    information: Floats = (terms * weight[:, None]) @ terms.mT + np.diag(penalty)
    return information


def _inverse(information: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the inverse of each information matrix, and whether each matrix is singular.

    Each matrix is first scaled to a unit diagonal, so that the units of the terms do not affect the
    test for singularity.
    """
    diagonal = information.diagonal(axis1=1, axis2=2)
    is_singular = ~(np.isfinite(information).all(axis=(1, 2)) & (diagonal.min(axis=1) > 1e-150))
    if diagonal.shape[1] == 1:
        return 1 / information, is_singular
    scale = np.sqrt(diagonal[:, None] * diagonal[:, :, None])
    values, vectors = np.linalg.eigh(np.where(is_singular[:, None, None], 1, information / scale))
    return (vectors / values[:, None]) @ vectors.mT / scale, is_singular | (values[:, 0] < 1e-13)


@dataclass(frozen=True)
class RecalibrationStep:
    """One step of a recalibration: a straight line or a cubic on the link scale.

    Calling the step on x, a score on the link scale such as a logit or an amount, returns:

        intercept + slope * x + square * z² + cube * z³
        where z = (x - centre) / spread, clipped to ±3

    The result is then clipped to `lower` and `upper`, if they are set. They keep a regression's
    corrected amounts non-negative, or its corrected fractions within 0 to 1.

    For a multiclass model, x holds the log of each class's risk along its last axis, and `shifts`
    holds one intercept per class.
    """

    intercept: float = 0.0
    slope: float = 1.0
    square: float = 0.0
    cube: float = 0.0
    centre: float = 0.0
    spread: float = 1.0
    shifts: tuple[float, ...] = ()
    lower: float | None = None
    upper: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shifts", tuple(self.shifts))

    def to_dict(self) -> dict[str, Any]:
        fields = {**vars(self), "shifts": self.shifts or None}
        return {name: value for name, value in fields.items() if value is not None}

    def __call__(self, x: Floats) -> Floats:
        z = np.clip((x - self.centre) / self.spread, -CUBIC_Z_LIMIT, CUBIC_Z_LIMIT)
        intercept = np.add(self.intercept, self.shifts or 0)
        result = intercept + self.slope * x + z * z * (self.square + self.cube * z)
        return np.clip(result, *self.bounds) if self.is_bounded else result

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest possible results, which are infinite if they are not set."""
        return (
            -np.inf if self.lower is None else self.lower,
            np.inf if self.upper is None else self.upper,
        )

    @property
    def is_bounded(self) -> bool:
        return self.lower is not None or self.upper is not None

    @property
    def is_linear(self) -> bool:
        return not (self.square or self.cube)

    @property
    def min_slope(self) -> float:
        """The step's smallest derivative. If it is positive, the step keeps scores in order."""
        inflection = -self.square / (3 * self.cube) if self.cube else 0.0
        candidates = (
            -CUBIC_Z_LIMIT,
            0.0,
            CUBIC_Z_LIMIT,
            min(max(inflection, -CUBIC_Z_LIMIT), CUBIC_Z_LIMIT),
        )
        least_cubic_slope = min(z * (2 * self.square + 3 * self.cube * z) for z in candidates)
        return self.slope + least_cubic_slope / self.spread

    def then(self, later: "RecalibrationStep") -> tuple["RecalibrationStep", ...]:
        """Return the steps that are equivalent to applying this step and then `later`.

        The two are merged into a single step, unless both are cubics.
        """
        line: dict[str, Any] = {
            "intercept": later.intercept + later.slope * self.intercept,
            "slope": later.slope * self.slope,
        }
        if later.shifts:
            shifts = np.add(later.shifts, np.multiply(later.slope, self.shifts or 0))
            return (RecalibrationStep(slope=line["slope"], shifts=tuple(shifts.tolist())),)
        if later.is_linear:
            square, cube = later.slope * self.square, later.slope * self.cube
            moved = later.intercept + later.slope * np.array(self.bounds)
            lower, upper = (
                x if np.isfinite(x) else None for x in moved.clip(*later.bounds).tolist()
            )
            return (replace(self, **line, square=square, cube=cube, lower=lower, upper=upper),)
        if self.is_linear and not self.is_bounded:
            centre = (later.centre - self.intercept) / self.slope
            return (replace(later, **line, centre=centre, spread=later.spread / self.slope),)
        return self, later


def fit_logit_step(
    cells: Tally, logits: Floats, centre: float, spread: float, terms: int
) -> RecalibrationStep:
    """Fit an increasing recalibration step to a binary tally by maximum likelihood.

    With z = (logit - centre) / spread, the fullest model is:

        new logit = logit + a + b * z + c * z² + d * z³

    `terms` is the number of coefficients to fit: 1 for a alone, 2 for a and b, or 4 for all. The
    curve's slope is constrained to be at least `MIN_SLOPE` everywhere.

    Raises:
        FitError: If there is no finite fit, or no increasing one.
    """
    z = (logits - centre) / spread
    clipped_z = np.clip(z, -CUBIC_Z_LIMIT, CUBIC_Z_LIMIT)
    design = np.array([np.ones_like(z), z, clipped_z**2, clipped_z**3][:terms]).T
    # The ridge penalty makes the quadratic and cubic terms identifiable when the score has only two
    # or three values.
    ridge = np.array([0.0, 0.0, 1.0, 1.0][:terms])

    def as_step(coefficients: Floats) -> RecalibrationStep:
        intercept, slope_change, square, cube = np.append(
            coefficients, np.zeros(4 - terms)
        ).tolist()
        line = RecalibrationStep(
            intercept - slope_change * centre / spread, 1 + slope_change / spread
        )
        cubic = replace(line, square=square, cube=cube, centre=centre, spread=spread)
        return cubic if terms == 4 else line

    unconstrained = fit_logistic(
        design, cells.weight, cells.total, offset=logits, ridge=ridge
    ).coefficients
    if as_step(unconstrained).min_slope >= MIN_SLOPE:
        return as_step(unconstrained)

    # This module is slow to import and seldom needed.
    from scipy.optimize import minimize

    # The unconstrained fit is too flat somewhere, so the slope is constrained on a grid of z.
    events = cells.total.sum()

    def loss(coefficients: Floats) -> tuple[float, Floats]:
        fitted = logits + design @ coefficients
        value = ridge @ coefficients**2 / 2 - log_likelihood(fitted, cells.weight, cells.total)
        gradient = ridge * coefficients + (cells.weight * expit(fitted) - cells.total) @ design
        return value / events, gradient / events

    z_grid = np.linspace(-CUBIC_Z_LIMIT, CUBIC_Z_LIMIT, 121)
    slopes = np.array([0 * z_grid, 1 + 0 * z_grid, 2 * z_grid, 3 * z_grid**2][:terms]).T / spread
    slope_constraint = {
        "type": "ineq",
        "fun": lambda c: 1 + slopes @ c - MIN_SLOPE,
        "jac": lambda _: slopes,
    }
    start = np.append(unconstrained[0], np.zeros(terms - 1))
    best = minimize(loss, start, jac=True, method="SLSQP", constraints=slope_constraint, tol=1e-12)
    if not as_step(best.x).min_slope > 0:
        raise FitError("no increasing curve was found")
    return as_step(best.x)
