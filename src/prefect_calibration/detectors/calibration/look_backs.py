"""How far calibration has moved over each look-back, and whether chance explains it."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from prefect_calibration.core.tally import Floats
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.detectors.calibration.baseline import Baseline
from prefect_calibration.detectors.calibration.score_test import (
    DAYS,
    FITTED,
    INFORMATION,
    PERFECT,
    SEASON,
    Departure,
    departure,
    expected_variance,
)
from prefect_calibration.stats.weighted import quotient

Flags = NDArray[np.bool_]

LOOK_BACKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""In windows. The step between neighbours is itself a look-back, which `pool` relies on."""

HISTORY = LOOK_BACKS[-1]
"""The windows that a verdict can rest on."""


def critical_values(baseline: Baseline, chance: Floats | float) -> Floats:
    """How many standard errors each term must reach for `chance` to be spent over them all."""
    quantile: Floats = stdtrit(
        baseline.shocks.freedom, np.minimum(np.multiply(chance, TUNING.term_shares) / 2, 0.02)
    )
    return -quantile


class LookBacks:
    """Every check of some consecutive windows. The axes are window, look-back and term.

    Attributes:
        change: from the reference.
        gap: from perfect calibration.
        steady_gap: the same, without what the season adds.
        strength: the evidence of a change, in standard errors.
        drift: a change that matters, that chance does not explain, and that is for the worse.
        watch: suggestive of that.
        may_drift: the same, and beyond the tolerance.
        improved: a clear change that is not for the worse.
        wrong: surely beyond the tolerance of perfect calibration, though that is no change.
        creeping: the same, where it may yet prove to be a change.
        may_be_wrong: suggestive of that, changed or not.
        detectable: the least change that any look-back would flag, by window and term.
    """

    drift: Flags
    wrong: Flags

    def __init__(
        self, baseline: Baseline, sums: Floats, budgets: Floats, checks_a_year: int
    ) -> None:
        pooled = pool(sums)
        self.change = departure(baseline, pooled[:, FITTED])
        self.change_se = self.change.full_se
        self.gap = _gap(baseline, departure(baseline, pooled[:, PERFECT]), self.change)
        season = quotient(pooled[SEASON, PERFECT], pooled[INFORMATION, PERFECT]) * baseline.unit
        self.steady_gap = self.gap.value - season
        self.information = pooled[INFORMATION, FITTED, :, -1, 0]
        # The longest look-backs also overlap each other, so their part stops growing.
        lengths = np.minimum(np.add(LOOK_BACKS, 2), min(24, checks_a_year / 2))[:, None]
        is_long = np.array(LOOK_BACKS)[:, None] / checks_a_year >= TUNING.long_look_back_years
        lengths = lengths * np.where(is_long, TUNING.long_look_back_shares, 1)
        self._ease = np.where(is_long, TUNING.long_look_back_discounts, 1)
        distinct, place = np.unique(budgets, return_inverse=True)
        chance = distinct[:, None, None] * lengths / (TUNING.look_back_overlap * checks_a_year)
        critical = critical_values(baseline, chance)[place]
        unrest, self._suspicion = _unrest(baseline, sums[:, [FITTED]])
        self._critical = critical * np.sqrt(unrest)
        self._tolerance = baseline.tolerance
        # A look-back that reaches no further data than a shorter one is not another check.
        days = pooled[DAYS, FITTED, ..., :1]
        self._is_new = np.diff(days, axis=1, prepend=0) > 0
        earlier = departure(baseline, pooled[:, FITTED, :, -1:] - pooled[:, FITTED])
        self._test_change(earlier)
        self._test_gap(is_longest=days == days[:, -1:])
        if baseline.is_stated:
            # There is no reference to have left, so any fault is one of the stated risks.
            self.wrong, self.drift = self.wrong | self.drift, np.zeros_like(self.drift)
        if baseline.is_chosen:
            self.wrong = self.creeping = np.zeros_like(self.wrong)

    def _test_change(self, earlier: Departure) -> None:
        """`earlier` is of the windows that the longest look-back adds to each."""
        change, gap, critical, tolerance = self.change, self.gap, self._critical, self._tolerance
        sign, size = np.sign(change.value), np.abs(change.value)
        contrast, contrast_se = _against_all_before(change, earlier)
        self.strength = np.where(self._is_new, sign * contrast / contrast_se, 0)
        reach = np.maximum(self._ease * critical * contrast_se, 2 * self.change_se)
        self.detectable = np.maximum(np.where(self._is_new, reach, np.inf).min(axis=1), tolerance)

        worse = sign * gap.value
        evidence = np.minimum(self.strength / self._ease, worse / gap.se) / critical
        amount = np.minimum(size - change.slack, worse - gap.slack) / tolerance
        left_reference = size > 2 * self.change_se
        self.drift = (evidence > 1) & (amount > 1) & left_reference
        self.may_drift = (evidence > TUNING.watch_fraction) & (amount > 1) & left_reference
        # Shocks that are only suspected may put off an alert, but are no ground for saying `ok`.
        self.watch = (evidence * np.sqrt(self._suspicion) > TUNING.watch_fraction) & (amount > 0.5)
        self.watch &= left_reference
        self.improved = (self.strength > critical) & (size - change.slack > tolerance)
        self.improved &= worse - gap.slack <= tolerance

    def _test_gap(self, is_longest: Flags) -> None:
        gap, critical, tolerance = self.gap, self._critical, self._tolerance
        # A fault must show both in the windows as they are, and with their season taken out.
        size = np.clip(np.sign(gap.value) * self.steady_gap, 0, np.abs(gap.value))
        beyond = np.where(self._is_new, size - gap.slack - tolerance, -np.inf)
        evidence = size / gap.se / critical
        self.may_be_wrong = (beyond > 0) & (evidence > TUNING.watch_fraction)
        self.creeping = (beyond > np.where(is_longest, 2, critical) * gap.se) & (evidence > 1)
        # What may be drift in the making is left to that test, so that it is reported once.
        worsening = np.sign(gap.value) * self.change.value
        is_no_drift = (worsening < tolerance / 2) | (worsening + 2 * self.change_se < tolerance)
        self.wrong = self.creeping & (is_no_drift | (size - worsening > tolerance))


def _gap(baseline: Baseline, direct: Departure, change: Departure) -> Departure:
    """The distance from perfect calibration. A level that is far off blurs the direct measure of
    slope and shape, which are then better known as the reference's plus the change."""
    if baseline.is_chosen:
        # Only the reference can say what such scores look like when the model is right.
        return change._replace(se=change.full_se)
    blur = baseline.curve.family.curvature * baseline.gap[0] ** 2
    is_blurred = (blur > baseline.tolerance / 3) & (change.slack < direct.slack)
    indirect = change._replace(value=baseline.gap + change.value, se=change.full_se)
    return Departure(*(np.where(is_blurred, *pair) for pair in zip(indirect, direct, strict=True)))


def pool(sums: Floats) -> Floats:
    """Add each window's sums over each look-back, as a new axis after the window's."""
    pooled = {1: sums}
    for shorter, length in pairwise(LOOK_BACKS):
        pooled[length] = pooled[shorter].copy()
        pooled[length][:, :, shorter:] += pooled[length - shorter][:, :, :-shorter]
    return np.stack(list(pooled.values()), axis=3)


def _unrest(baseline: Baseline, sums: Floats) -> tuple[Floats, Floats]:
    """How many times more the windows vary than the reference led us to expect; and the factor
    in the variance that rests on a mere suspicion that shocks last.

    A short reference can miss slow swings. They show later, between the windows of a look-back
    and between those before it. Drift in progress shows there too, hence the cap.
    """
    excess, information, expected = sums[0], sums[INFORMATION], expected_variance(baseline, sums)
    parts = np.array([excess * excess, excess * information, information * information])
    recent = pool(np.concatenate([quotient(parts, expected), [information > 0]]))[:, 0]
    squares = freedom = np.zeros_like(recent[0])
    for uu, ui, ii, windows in (recent, recent[:, :, -1:] - recent):
        squares = squares + np.where(windows > 1, uu - quotient(ui * ui, ii), 0)
        freedom = freedom + np.maximum(windows - 1, 0)
    prior = np.array(TUNING.overdispersion_prior_windows)
    unrest: Floats = (prior + squares) / (prior + freedom)
    seen = unrest.clip(1, TUNING.max_overdispersion)
    unrest[..., 0] = _lasting(unrest[..., 0])
    unrest = unrest.clip(1, TUNING.max_overdispersion)
    # A mere hint of lasting shocks is taken back, as far as calm windows disprove it.
    hint, weight = baseline.shocks.hint, prior[-1]
    shown = _lasting(hint * (weight + squares[..., 0]) / (weight + freedom[..., 0]))
    suspicion, shown = unrest / seen, shown.clip(1, hint)
    suspicion[..., 0] *= shown
    unrest[..., 0] *= shown / hint
    return unrest, suspicion


def _lasting(ratio: Floats) -> Floats:
    counted: Floats = ratio + 2 * np.maximum(ratio - TUNING.overdispersion_knee, 0)
    return counted


def _against_all_before(recent: Departure, earlier: Departure) -> tuple[Floats, Floats]:
    """Contrast a look-back with the reference and the windows between the two, weighted by
    their precision. With few rows the reference's own error is what hides a change, and the
    quiet windows since then shrink it."""
    shared = (recent.loadings * earlier.loadings).sum(axis=0)
    weight = shared / earlier.full_se**2
    variance = np.maximum(recent.full_se**2 - weight * shared, recent.se**2)
    return recent.value - weight * earlier.value, np.sqrt(variance)
