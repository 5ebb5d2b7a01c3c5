"""Recognises rounded risks, and faults with a likely cause that a recalibration would hide."""

from collections.abc import Sequence
from math import log

import numpy as np

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.grid import THRESHOLD_SLACK
from prefect_calibration.stats.logistic import FitError, fit_logistic, log_likelihood, logit

STEPS = (0.1, 0.01, 0.001, 0.0001)
_NEIGHBOURS = 5
# Rows assumed at 0 and at the next step. They stand for an even spread, and steady a small sample.
_PRIOR = (5.0, 10.0)

SURE = 3.0
"""In standard errors."""
CLEAR_LEAD = 2.0
"""In deviance. Where a step and a line fit within this of each other, either may be the truth."""
FADING = 2.5
"""The standard errors by which a fall must fade at higher risks, to be no treatment."""


def unrounded(risks: Floats, weights: Floats) -> Floats:
    """The risks, with each 0 and 1 moved to the likely mean of those that round to it.

    >>> unrounded(np.array([0, 0.01, 0.07]), np.array([50.0, 100, 30])).round(6).tolist()
    [0.0025, 0.01, 0.07]
    """
    for end, distance in ((0.0, risks), (1.0, 1 - risks)):
        if (is_end := distance == 0).any():
            hidden = np.vectorize(_hidden, [float], signature="(n),(n)->()")(distance.T, weights.T)
            risks = np.where(is_end, abs(end - hidden), risks)
    return risks


def _hidden(distance: Floats, weights: Floats) -> float:
    """The mean distance from the end of the risks that were rounded to it; 0 if none was."""
    nearest = np.unique(distance[(distance > 0) & (distance < 1)])[:_NEIGHBOURS]
    for step in STEPS if len(nearest) else ():
        steps = nearest / step
        if np.abs(steps - np.maximum(steps.round(), 1)).max() < 1e-3:
            # Near the end, the count within d of it grows as a power of d.
            at_end = weights[distance == 0].sum() + _PRIOR[0]
            within = weights[distance < 1.5 * step].sum() + sum(_PRIOR)
            power = log(within / at_end, 3)
            # That law leans too far towards the end, and an even spread too little.
            return step / 2 * (power / (power + 1) + 0.5) / 2
    return 0.0


def looks_reversed(auc: Estimate, predicted: float, observed: float) -> bool:
    """Whether risks look like those of the other class: they rank backwards, and either surely
    so, or with a mean that fits the other class far better.

    >>> [looks_reversed(Estimate(0.47, 0.02), predicted, 0.11) for predicted in (0.9, 0.3)]
    [True, False]
    """
    if auc.value is None or auc.value >= 0.5:
        return False
    is_mirrored = abs(1 - predicted - observed) < abs(predicted - observed) / 10
    return is_mirrored or auc.value + SURE * (auc.se or 0.5 * bool(auc.value)) < 0.45


def overstated_above(
    cells: Tally,
    line: Floats,
    expected: Floats,
    thresholds: Sequence[float],
    inflation: float,
    lead: float = CLEAR_LEAD,
) -> float | None:
    """The risk from which on events are fewer than `expected`, if those below it are as expected
    and the step holds up to the highest risks. Treatment looks like this.

    Args:
        cells: in ascending order of their predictions, whose logits are `line`.
        thresholds: tried beside every twentieth of the information.
        inflation: of the rows' variance.
        lead: by how much the step must fit better than a change of level and slope.
    """
    excess = (cells.total - cells.weight * expected) / inflation
    information = cells.weight * expected * (1 - expected) / inflation
    total, below = information.sum(), np.cumsum(information) - information
    firsts = np.append(
        np.searchsorted(cells.prediction, np.subtract(thresholds, THRESHOLD_SLACK)),
        np.searchsorted(below, total * np.arange(2, 20) / 20),
    )
    firsts = firsts[firsts < len(cells)]
    firsts = firsts[(below[firsts] >= total / 10) & (below[firsts] <= total * 0.97)]
    if not len(firsts) or total <= 0:
        return None
    upper = np.cumsum(excess[::-1])[::-1][firsts]
    evidence = -upper / np.sqrt(total - below[firsts])
    best = int(evidence.argmax())
    first = firsts[best]
    rest, fall = excess[:first].sum(), upper[best] / (total - below[first])
    is_rest_right = abs(rest) < max(SURE * np.sqrt(below[first]), abs(fall) / 4 * below[first])
    if evidence[best] <= SURE or not is_rest_right:
        return None

    def fit(*terms: Floats) -> tuple[float, Floats]:
        """Twice the log-likelihood, and the coefficients. A score test would take a deep step
        for a slope."""
        # The ridge keeps a fit finite where nobody above the step has an event.
        found = fit_logistic(
            np.array(terms).T, cells.weight, cells.total, offset=logit(expected), ridge=1e-3
        )
        likelihood = log_likelihood(found.linear, cells.weight, cells.total)
        return 2 * likelihood / inflation, found.coefficients

    ones, above = np.ones(len(cells)), 1.0 * (np.arange(len(cells)) >= first)
    beyond = above * (line - line[first])
    try:
        (step, _), (level, _) = fit(above), fit(ones)
        sloped, _ = fit(ones, line - information @ line / total)
        tilted, (depth, tilt) = fit(above, beyond)
    except FitError:
        return None
    # A dip in a band of scores, which the highest tenth hardly shares, has some other cause.
    top = beyond[np.searchsorted(below, total - (total - below[first]) / 10, "right") - 1]
    fades = tilted - step > FADING**2 and tilt * top > abs(depth) / 2
    is_best = step > max(level + 4, sloped + lead)
    return float(cells.prediction[first]) if is_best and not fades else None
