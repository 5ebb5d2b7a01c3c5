"""How far outcomes lie from a curve, estimated from sums that add up over windows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.drift.baseline import Baseline
from prefect_calibration.drift.curve import TERMS, Days, quotient, sum_days

FITTED, PERFECT = 0, 1
"""The curves that outcomes are compared with."""

INFORMATION, DAYS, _SUMS = 1, 6, 7 + TERMS
"""Two places in what `_daily_sums` stacks, and how many there are."""


class Departure(NamedTuple):
    """How far outcomes lie from a curve, in each term's unit. The last axis is the term.

    Attributes:
        se: as if the curve were known exactly. Infinite where nothing can be measured.
        loadings: how the estimate moves with independent errors of the reference (first axis).
        slack: what a large change of level can add to the other terms.
    """

    value: Floats
    se: Floats
    loadings: Floats
    slack: Floats

    @property
    def full_se(self) -> Floats:
        """With the reference's own error."""
        variance: Floats = self.se**2 + (self.loadings**2).sum(axis=0)
        return np.sqrt(variance)


def window_sums(baseline: Baseline, tallies: Sequence[Tally]) -> Floats:
    """Sums that add up over windows. The axes are sum, curve, window, term."""
    sums = np.zeros((_SUMS, 2, len(tallies), TERMS))
    if any(len(tally) for tally in tallies):
        for curve, days in enumerate(sum_days([baseline.curve, baseline.curve.perfect], tallies)):
            blocks, firsts = np.unique(days.block, return_index=True)
            by_window = np.add.reduceat(_daily_sums(baseline, days), firsts, axis=-1)
            sums[:, curve, blocks] = by_window.transpose(0, 2, 1)
    return sums


def _daily_sums(baseline: Baseline, days: Days) -> Floats:
    u, i = days.excess, days.information
    loadings = (baseline.error[:, None, :, None] * days.overlap).sum(axis=2)
    return np.array([u, i, days.scatter, u * u, u * i, i * i, i > 0, *loadings])


def departure(baseline: Baseline, sums: Floats) -> Departure:
    """Estimate from one curve's sums, added over any windows."""
    excess, information, scatter, uu, ui, ii, days = sums[:7]
    per_information = quotient(1.0, information)
    step = excess * per_information
    # One scoring step, bent by the skew so that it is near normal even with a handful of events.
    skew = np.where(np.abs(baseline.skew) < 1e-6, 1e-6, baseline.skew)
    growth = np.where(baseline.skew == 0, 1.0, np.maximum(1 + skew * step, 0.05))
    value = np.where(baseline.skew == 0, step, np.log(growth) / skew)

    # The variance is what the reference predicts or what these days show, whichever is more.
    rows = np.maximum(baseline.dispersion * information, scatter)
    # The second divisor takes over where events come a thousand times as often as expected.
    rows /= np.maximum(np.cbrt(growth * growth), growth / 10)
    predicted = rows + baseline.shocks.variance * ii
    shown = (uu - 2 * step * ui + step * step * ii) * quotient(days, days - 1)
    shown /= np.maximum(growth, 0.5) ** 2
    # Shocks that the reference lacked are known only from these few days, so they count extra.
    few = quotient(1.0, days - 1)
    shown += 16 * few * np.maximum(shown - predicted * (1 + 2.5 * np.sqrt(2 * few)), 0)
    scale = np.sqrt(baseline.shocks.persistence) * baseline.unit * per_information
    se = np.where(scale > 0, np.sqrt(np.maximum(predicted, shown)) * scale, np.inf)

    level = np.maximum(np.abs(step[..., :1]), np.abs(value[..., :1]))
    slack = baseline.curve.family.curvature * level * level * (np.arange(TERMS) > 0)
    return Departure(value * baseline.unit, se, sums[7:] * scale, slack)
