"""How far calibration has moved over each look-back, and whether chance explains it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from prefect_calibration.drift.baseline import Baseline
from prefect_calibration.drift.curve import TERMS, Days, ratio, sum_days
from prefect_calibration.drift.records import Period
from prefect_calibration.stats.tally import Floats, Tally

Flags = NDArray[np.bool_]

LOOK_BACKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""In windows. The step between neighbours is itself a look-back, which `_pool` relies on."""

TERM_SHARES = np.array([0.4, 0.3, 0.22, 0.08])
"""Of the false-alarm budget: level and slope are what usually moves."""

OVERLAP = 6.0
"""Each check of a look-back of L windows may spend (L + 2) / (OVERLAP x checks a year) of the
budget: the longer the look-back, the more its checks overlap. Set by simulation."""

REFERENCE_SHARE = 0.15
"""Of the budget, for the one test of the reference against perfect calibration."""

SUGGESTIVE = 0.8
"""The part of the critical value at which evidence is worth watching."""

CALM_WINDOWS = 12
"""The reference's word on how much windows vary weighs as much as this many later windows."""

MOST_UNREST = 3.0
"""The most that later windows may multiply a variance by."""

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
    per_information = ratio(1.0, information)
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
    shown = (uu - 2 * step * ui + step * step * ii) * ratio(days, days - 1)
    shown /= np.maximum(growth, 0.5) ** 2
    # Shocks that the reference lacked are known only from these few days, so they count extra.
    few = ratio(1.0, days - 1)
    shown += 16 * few * np.maximum(shown - predicted * (1 + 2.5 * np.sqrt(2 * few)), 0)
    scale = np.sqrt(baseline.shocks.persistence) * baseline.unit * per_information
    se = np.where(scale > 0, np.sqrt(np.maximum(predicted, shown)) * scale, np.inf)

    level = np.maximum(np.abs(step[..., :1]), np.abs(value[..., :1]))
    slack = baseline.curve.family.curvature * level * level * (np.arange(TERMS) > 0)
    return Departure(value * baseline.unit, se, sums[7:] * scale, slack)


def critical_values(baseline: Baseline, chance: Floats | float) -> Floats:
    """How many standard errors each term must reach for `chance` to be spent over them all."""
    quantile: Floats = stdtrit(baseline.shocks.freedom, np.minimum(chance * TERM_SHARES / 2, 0.02))
    return -quantile


def usable_tally(period: Period) -> Tally:
    return period.tally[:0] if period.problems else period.tally


class Evidence:
    """Every check of some consecutive windows. The axes are window, look-back and term.

    Attributes:
        change: from the reference.
        gap: from perfect calibration.
        strength: the evidence of a change, in standard errors.
        drift: a change that matters, that chance does not explain, and that is for the worse.
        watch: suggestive of that.
        may_drift: the same, and beyond the tolerance.
        improved: a clear change that is not for the worse.
        wrong: surely beyond the tolerance of perfect calibration, though that is no change.
        may_be_wrong: suggestive of that, changed or not.
        detectable: the least change that any look-back would flag, by window and term.
    """

    def __init__(self, baseline: Baseline, sums: Floats, budget: float, checks_a_year: int) -> None:
        pooled = _pool(sums)
        self.change = change = departure(baseline, pooled[:, FITTED])
        self.gap = gap = _gap(baseline, departure(baseline, pooled[:, PERFECT]), change)
        earlier = departure(baseline, pooled[:, FITTED, :, -1:] - pooled[:, FITTED])
        # The longest look-backs also overlap each other, so their part stops growing.
        lengths = np.minimum(np.add(LOOK_BACKS, 2), min(24, checks_a_year / 2))[:, None]
        critical = critical_values(baseline, budget * lengths / (OVERLAP * checks_a_year))
        self.critical = critical * np.sqrt(_unrest(baseline, sums[:, [FITTED]]))
        # A look-back that reaches no further data than a shorter one is not another check.
        days = pooled[DAYS, FITTED, ..., :1]
        is_longest = days == days[:, -1:]
        is_new = np.diff(days, axis=1, prepend=0) > 0

        sign, size, tolerance = np.sign(change.value), np.abs(change.value), baseline.tolerance
        contrast, contrast_se = _against_all_before(change, earlier)
        self.strength = np.where(is_new, sign * contrast / contrast_se, 0)
        self.change_se = full_se = change.full_se
        reach = np.where(is_new, np.maximum(self.critical * contrast_se, 2 * full_se), np.inf)
        self.detectable = np.maximum(reach.min(axis=1), tolerance)
        self.information = pooled[INFORMATION, FITTED, :, -1, 0]
        worse = sign * gap.value
        evidence = np.minimum(self.strength, worse / gap.se) / self.critical
        amount = np.minimum(size - change.slack, worse - gap.slack) / tolerance
        self.drift = (evidence > 1) & (amount > 1) & (size > 2 * full_se)
        self.watch = (evidence > SUGGESTIVE) & (amount > 0.5) & (size > 2 * full_se)
        self.may_drift = self.watch & (amount > 1)
        self.improved = (self.strength > self.critical) & (size - change.slack > tolerance)
        self.improved &= worse - gap.slack <= tolerance

        beyond = np.where(is_new, np.abs(gap.value) - gap.slack - tolerance, -np.inf)
        evidence = np.abs(gap.value) / gap.se / self.critical
        self.may_be_wrong = (beyond > 0) & (evidence > SUGGESTIVE)
        self.wrong = (beyond > np.where(is_longest, 2, self.critical) * gap.se) & (evidence > 1)
        # What may be drift in the making is left to that test, so that it is reported once.
        worsening = np.sign(gap.value) * change.value
        self.wrong &= (worsening < tolerance / 2) | (np.abs(gap.value) - worsening > tolerance)


def _gap(baseline: Baseline, direct: Departure, change: Departure) -> Departure:
    """The distance from perfect calibration. A level that is far off blurs the direct measure of
    slope and shape, which are then better known as the reference's plus the change."""
    blur = baseline.curve.family.curvature * baseline.gap[0] ** 2
    is_blurred = (blur > baseline.tolerance / 3) & (change.slack < direct.slack)
    indirect = change._replace(value=baseline.gap + change.value, se=change.full_se)
    return Departure(*(np.where(is_blurred, *pair) for pair in zip(indirect, direct, strict=True)))


def _pool(sums: Floats) -> Floats:
    """Add each window's sums over each look-back, as a new axis after the window's."""
    pooled = {1: sums}
    for shorter, length in pairwise(LOOK_BACKS):
        pooled[length] = pooled[shorter].copy()
        pooled[length][:, :, shorter:] += pooled[length - shorter][:, :, :-shorter]
    return np.stack(list(pooled.values()), axis=3)


def _unrest(baseline: Baseline, sums: Floats) -> Floats:
    """How many times more the windows vary than the reference led us to expect.

    A short reference can miss slow swings. They show later, between the windows of a look-back
    and between those before it. Drift in progress shows there too, hence the cap.
    """
    excess, information, scatter, _, _, ii = sums[:6]
    expected = np.maximum(baseline.dispersion * information, scatter)
    expected = (expected + baseline.shocks.variance * ii) * baseline.shocks.persistence
    parts = np.array([excess * excess, excess * information, information * information])
    recent = _pool(np.concatenate([ratio(parts, expected), [information > 0]]))[:, 0]
    squares = freedom = np.zeros_like(recent[0])
    for uu, ui, ii, windows in (recent, recent[:, :, -1:] - recent):
        squares = squares + np.where(windows > 1, uu - ratio(ui * ui, ii), 0)
        freedom = freedom + np.maximum(windows - 1, 0)
    unrest: Floats = (CALM_WINDOWS + squares) / (CALM_WINDOWS + freedom)
    return unrest.clip(1, MOST_UNREST)


def _against_all_before(recent: Departure, earlier: Departure) -> tuple[Floats, Floats]:
    """Contrast a look-back with the reference and the windows between the two, weighted by
    their precision. With few rows the reference's own error is what hides a change, and the
    quiet windows since then shrink it."""
    shared = (recent.loadings * earlier.loadings).sum(axis=0)
    weight = shared / earlier.full_se**2
    variance = np.maximum(recent.full_se**2 - weight * shared, recent.se**2)
    return recent.value - weight * earlier.value, np.sqrt(variance)
