"""The swing of the level over the year, as a reference of a year or more shows it.

The weeks' levels are smoothed by a Gaussian process on the circle of the year, whose height is
chosen by marginal likelihood beside that of the weeks' own shocks.
"""

from dataclasses import dataclass
from datetime import date
from itertools import product
from typing import NamedTuple

import numpy as np

from prefect_calibration.core.evidence import SeasonalSwing
from prefect_calibration.core.tally import Floats, Ints
from prefect_calibration.core.tuning import TUNING

YEAR = 365.2425
KNOTS = 73
LEAST_WEEKS = 10
"""With rows. Monthly scoring has twelve."""
_ERRORS = 16
_HEIGHTS = np.array([0.125, 0.25, 0.5, 1.0, 2.0, 4.0])
_SHOCKS = np.array([0.0, 0.03, 0.1, 0.3, 0.6, 1.0])
"""Both are variances, as shares of what the weeks vary beyond their rows' noise."""


@dataclass(frozen=True, eq=False)
class Seasons:
    """For each five days of the year (last axis): the level less the reference's mean, and how
    that moves with independent errors of the reference (first axis)."""

    level: Floats
    errors: Floats

    def on(self, day: Ints) -> Floats:
        return self.level[knot(day)]

    def swing(self) -> SeasonalSwing:
        """The swing between the highest and the lowest month, and their numbers."""
        year = date(2001, 1, 1).toordinal() + np.arange(365)
        month = np.array([date.fromordinal(day).month - 1 for day in year.tolist()])
        means = np.bincount(month, self.on(year)) / np.bincount(month)
        highest, lowest = int(means.argmax()) + 1, int(means.argmin()) + 1
        return SeasonalSwing(swing=float(np.ptp(means)), highest=highest, lowest=lowest)


class Fitted(NamedTuple):
    """`unforeseen` is each day's level as the other weeks alone would have put it."""

    seasons: Seasons
    unforeseen: Floats


def knot(day: Ints) -> Ints:
    places: Ints = ((day - 1) % YEAR * (KNOTS / YEAR)).astype(np.int64)
    return places


def fit_seasons(day: Ints, excess: Floats, information: Floats, noise: float) -> Fitted | None:
    """From each day's sums. `noise` is the variance of `excess` for each unit of information."""
    _, week = np.unique((day - 1) // 7, return_inverse=True)
    weight = np.bincount(week, information)
    if len(weight) < LEAST_WEEKS or weight.min() <= 0:
        return None
    level, own = np.bincount(week, excess) / weight, noise / weight
    when = (np.bincount(week, information * day) / weight - 0.5) / YEAR
    share = weight / weight.sum()
    spare = max(share @ (level - share @ level) ** 2 - share @ own, share @ own / 8)
    alike = _likeness(when, when)

    def likelihood(height: float, shock: float) -> float:
        covariance = spare * height * alike + np.diag(own + spare * shock)
        ones, levels = np.linalg.solve(covariance, np.array([np.ones_like(level), level]).T).T
        misfit = level @ levels - levels.sum() ** 2 / ones.sum()
        return float(np.linalg.slogdet(covariance)[1] + np.log(ones.sum()) + misfit) / -2

    fits = {pair: likelihood(*pair) for pair in product(_HEIGHTS, _SHOCKS)}
    height, shock = max(fits, key=lambda pair: fits[pair])
    if (
        fits[height, shock]
        < max(likelihood(0, each) for each in _SHOCKS) + TUNING.season_log_likelihood_gain
    ):
        return None

    inverse = np.linalg.inv(spare * height * alike + np.diag(own + spare * shock))
    # The mean level is the curve's affair.
    inverse -= np.outer(inverse.sum(axis=1), inverse.sum(axis=0)) / inverse.sum()
    knots = (np.arange(KNOTS) + 0.5) / KNOTS
    across = _likeness(knots, when)
    prior = _likeness(knots, knots) - across @ share - (across @ share)[:, None]
    prior = spare * height * (prior + share @ alike @ share)
    across = spare * height * (across - share @ alike)
    sizes, shapes = np.linalg.eigh(prior - across @ inverse @ across.T)
    errors = (shapes * np.sqrt(np.maximum(sizes, 0))).T[-_ERRORS:]
    # `errors` carries the doubt about the seasons, so some of it is taken off what is left over.
    discount = np.sqrt(np.maximum((own + spare * shock) * np.diag(inverse), 0.5))
    left_out = level - discount * (inverse @ level) / np.diag(inverse)
    return Fitted(Seasons(across @ inverse @ level, errors), left_out[week])


def _likeness(one: Floats, other: Floats) -> Floats:
    apart = np.abs((one[:, None] - other + 0.5) % 1 - 0.5)
    alike: Floats = np.exp(-apart / TUNING.season_length_scale)
    return alike
