"""What a risk of 0 or 1 stands for, among risks that were rounded before they were stored."""

from math import log

import numpy as np

from prefect_calibration.core.tally import Floats

STEPS = (0.1, 0.01, 0.001, 0.0001)
_NEIGHBOURS = 5
# Rows assumed at 0 and at the next step. They stand for an even spread, and steady a small sample.
_PRIOR = (5.0, 10.0)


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
