"""Choosing the smallest update that suffices, by closed testing."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from prefect_calibration.recalibration.comparison import error_variance
from prefect_calibration.recalibration.losses import Loss
from prefect_calibration.recalibration.map import Step
from prefect_calibration.recalibration.versions import Method
from prefect_calibration.stats.tally import Tally

ALPHA = 0.05
NEGLIGIBLE = 0.03
"""A root mean square in logits, or in standard deviations of a regression's errors. With very
many rows every test rejects, so an update that is this near to the largest one suffices too."""

_METHODS: tuple[Method, ...] = ("intercept", "intercept_and_slope", "cubic")
_TERMS = (0, 1, 2, 4)
"""How many coefficients are fitted: by no update, and then by each of the methods."""


class Update(NamedTuple):
    method: Method
    step: Step


def choose_update(loss: Loss, tally: Tally) -> Update | None:
    """Test each update against the largest, smallest first, and keep the first that stands.

    None means that no update is needed.
    """
    updates = list(map(Update, _METHODS, loss.updates(tally)))
    fits = [loss.mapped(tally, step) for step in (Step(), *(update.step for update in updates))]
    largest, most_terms = fits[-1], _TERMS[len(updates)]
    information = loss.information(largest)
    drops = []
    for smaller, larger in pairwise(fits):
        # Each drop in deviance is scaled by the dispersion in its own direction: days that move
        # the level together say nothing against a change of slope.
        move = loss.line(larger) - loss.line(smaller)
        deviance = 2 * max((loss.cells(smaller) - loss.cells(larger)).sum(), 0)
        variance = max(error_variance(loss, largest, move), 1e-200)
        drops.append(deviance * float(move**2 @ information) / variance)
    for index, update in enumerate([None, *updates[:-1]]):
        p = chdtrc(most_terms - _TERMS[index], sum(drops[index:]))
        distance = information @ np.square(loss.line(largest) - loss.line(fits[index]))
        if p >= ALPHA or distance <= NEGLIGIBLE**2 * loss.variance(largest).sum():
            return update
    return updates[-1]
