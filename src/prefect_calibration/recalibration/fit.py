"""Choosing the smallest update that suffices, by closed testing."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from prefect_calibration.core.tally import Tally
from prefect_calibration.families.base import Family
from prefect_calibration.recalibration.comparison import error_variance
from prefect_calibration.recalibration.register import Method
from prefect_calibration.stats.step import Step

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


def choose_update(family: Family, tally: Tally) -> Update | None:
    """Test each update against the largest, smallest first, and keep the first that stands.

    None means that no update is needed.
    """
    updates = list(map(Update, _METHODS, family.updates(tally)))
    fits = [family.mapped(tally, step) for step in (Step(), *(update.step for update in updates))]
    largest, most_terms = fits[-1], _TERMS[len(updates)]
    information = largest.weight * family.unit_information(largest)
    drops = []
    for smaller, larger in pairwise(fits):
        # Each drop in deviance is scaled by the dispersion in its own direction: days that move
        # the level together say nothing against a change of slope.
        move = family.line(larger) - family.line(smaller)
        deviance = 2 * max((family.losses(smaller) - family.losses(larger)).sum(), 0)
        variance = max(error_variance(family, largest, move), 1e-200)
        drops.append(deviance * float(move**2 @ information) / variance)
    for index, update in enumerate([None, *updates[:-1]]):
        p = chdtrc(most_terms - _TERMS[index], sum(drops[index:]))
        distance = information @ np.square(family.line(largest) - family.line(fits[index]))
        if p >= ALPHA or distance <= NEGLIGIBLE**2 * family.variance(largest).sum():
            return update
    return updates[-1]
