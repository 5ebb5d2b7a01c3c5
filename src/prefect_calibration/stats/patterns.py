"""Recognises patterns that show that a model's scores do not mean what they seem to.

Rounded scores have few decimals, so that small risks become exactly 0. Reversed scores give the
risk of a non-event instead of an event. A treatment effect arises when people above a threshold are
treated, and so have fewer events than predicted. A rate model's scores may be expected totals,
which already include the exposure.

All but the first cause calibration errors that a recalibration would only hide.
"""

from collections.abc import Sequence
from math import log

import numpy as np

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.grid import THRESHOLD_EPSILON
from prefect_calibration.stats.logistic import FitError, fit_logistic, log_likelihood, logit

ROUNDING_STEPS = (0.1, 0.01, 0.001, 0.0001)
"""The units to which scores may have been rounded, from coarsest to finest."""
_NEIGHBOURS = 5
# These pseudo-counts are added at 0 and at the first rounding step. They represent a uniform
# distribution, and stabilise the estimate in a small sample.
_PRIOR_COUNTS = (5.0, 10.0)

SIGNIFICANT_Z = 3.0
"""The z-score above which a pattern counts as significant."""
MIN_DEVIANCE_GAIN = 2.0
"""The margin in deviance by which a sudden drop in risk must fit better than a smooth change.

The smooth change is a new intercept and slope. Within this margin, either model may be true.
"""
CUBIC_DEVIANCE_ALLOWANCE = 6.0
"""The margin in deviance by which a cubic may fit better than a sudden drop, by chance.

The cubic has two more parameters, and this is the 5% critical value for two degrees of freedom.
"""
FADING_Z = 2.5
"""The z-score above which a drop in risk counts as shrinking at higher scores.

A drop that shrinks in this way is not attributed to treatment.
"""


def unround_extremes(risks: Floats, weights: Floats) -> Floats:
    """Replace each risk of exactly 0 or 1 with an estimate of its value before it was rounded.

    For example, if risks have two decimals, a 0 stands for some risk below 0.005. The estimate is
    the likely mean of such risks. The risks are returned unchanged if they do not look rounded.
    `weights` holds the number of rows at each risk.

    >>> unround_extremes(np.array([0, 0.01, 0.07]), np.array([50.0, 100, 30])).round(6).tolist()
    [0.0025, 0.01, 0.07]
    """
    for end, distance in ((0.0, risks), (1.0, 1 - risks)):
        if (is_end := distance == 0).any():
            offset = np.vectorize(_mean_before_rounding, [float], signature="(n),(n)->()")(
                distance.T, weights.T
            )
            risks = np.where(is_end, abs(end - offset), risks)
    return risks


def _mean_before_rounding(distance: Floats, weights: Floats) -> float:
    """Estimate the mean value, before rounding, of the risks that were rounded to 0.

    `distance` holds all the risks, and `weights` the number of rows at each. The result is 0 if the
    risks do not look rounded. For the risks that were rounded to 1, pass 1 - risk as `distance`,
    and subtract the result from 1.
    """
    nearest = np.unique(distance[(distance > 0) & (distance < 1)])[:_NEIGHBOURS]
    if len(nearest):
        for step in ROUNDING_STEPS:
            steps = nearest / step
            if np.abs(steps - np.maximum(steps.round(), 1)).max() < 1e-3:
                # Near the end of the range, the number of rows within a distance d grows as a power
                # of d.
                at_end = weights[distance == 0].sum() + _PRIOR_COUNTS[0]
                within = weights[distance < 1.5 * step].sum() + sum(_PRIOR_COUNTS)
                power = log(within / at_end, 3)
                # The power law puts the mean too near the end and a uniform distribution puts it
                # too far away, so the two are averaged.
                return step / 2 * (power / (power + 1) + 0.5) / 2
    return 0.0


def looks_reversed(auc: Estimate, predicted: float, observed: float) -> bool:
    """Return whether the scores seem to be the risk of a non-event instead of an event.

    That is so in either of two cases:

    - The AUC is significantly below 0.45.
    - The AUC is below 0.5, and reversing the scores would bring their mean over ten times closer to
      the event rate.

    Args:
        predicted: The mean score.
        observed: The event rate.

    >>> [looks_reversed(Estimate(0.47, 0.02), predicted, 0.11) for predicted in (0.9, 0.3)]
    [True, False]
    """
    if auc.value is None or auc.value >= 0.5:
        return False
    is_mirrored = abs(1 - predicted - observed) < abs(predicted - observed) / 10
    return is_mirrored or auc.value + SIGNIFICANT_Z * (auc.se or 0.5 * bool(auc.value)) < 0.45


def looks_like_totals(tally: Tally) -> bool:
    """Return whether a rate model's scores seem to be multiplied by the exposure already.

    Two readings of the scores are compared: as rates, and as each row's expected total. The result
    is true if the second reading does both of these:

    - It removes over half of the error in the overall ratio of actual to expected, on a log scale.
    - It spreads the outcomes over the scores significantly better, by a quasi-Poisson likelihood
      ratio. A rate that is merely too low or too high everywhere does not do this.
    """
    cells = tally[(tally.prediction > 0) & (tally.weight > 0)]
    if not (actual := cells.total.sum()) > 0:
        return False
    as_rates = cells.expected
    as_totals = cells.prediction * cells.sums.get("population", cells.rows)
    error_as_rates, error_as_totals = (abs(log(actual / e.sum())) for e in (as_rates, as_totals))
    log_ratios = np.log(as_totals / as_totals.sum() * as_rates.sum() / as_rates)
    dispersion = cells.column("squared_total").sum() / actual
    is_better = 2 * cells.total @ log_ratios > SIGNIFICANT_Z**2 * dispersion
    return bool(is_better and error_as_totals < error_as_rates / 2)


def find_treatment_threshold(
    cells: Tally,
    logits: Floats,
    expected: Floats,
    thresholds: Sequence[float],
    inflation: float,
    min_deviance_gain: float = MIN_DEVIANCE_GAIN,
) -> float | None:
    """Return the score above which events suddenly become fewer than expected, or None.

    Such a sudden drop arises when the people above a threshold get a treatment that prevents
    events. Several thresholds are tried, and the one with the most significant drop above it is
    returned if all of these hold:

    - The drop is significant, and the events below the threshold are as expected.
    - The drop persists up to the highest scores.
    - A sudden drop fits better than a new intercept, and better than a new intercept and slope.
    - A smooth curve, such as an S-shape that affects all scores, does not fit clearly better.

    Args:
        cells: The tally, in ascending order of score.
        logits: The logit of each cell's score.
        expected: The risk that is expected in each cell.
        thresholds: Decision thresholds to try, besides others spread over the range of the scores.
        inflation: The factor by which the variance exceeds that of independent rows.
        min_deviance_gain: The margin in deviance by which a sudden drop must fit better than a new
            intercept and slope.
    """
    residuals = (cells.total - cells.weight * expected) / inflation
    information = cells.weight * expected * (1 - expected) / inflation
    total_info, info_below = information.sum(), np.cumsum(information) - information
    # The further thresholds divide the rows into twenty groups of equal Fisher information. Any
    # threshold with under 10% of the information below it, or under 3% above it, is skipped.
    cut_indices = np.append(
        np.searchsorted(cells.prediction, np.subtract(thresholds, THRESHOLD_EPSILON)),
        np.searchsorted(info_below, total_info * np.arange(2, 20) / 20),
    )
    cut_indices = cut_indices[cut_indices < len(cells)]
    cut_indices = cut_indices[
        (info_below[cut_indices] >= total_info / 10)
        & (info_below[cut_indices] <= total_info * 0.97)
    ]
    if not len(cut_indices) or total_info <= 0:
        return None
    residual_above = np.cumsum(residuals[::-1])[::-1][cut_indices]
    z_scores = -residual_above / np.sqrt(total_info - info_below[cut_indices])
    best = int(z_scores.argmax())
    cut = cut_indices[best]
    residual_below = residuals[:cut].sum()
    drop = residual_above[best] / (total_info - info_below[cut])
    is_calibrated_below = abs(residual_below) < max(
        SIGNIFICANT_Z * np.sqrt(info_below[cut]), abs(drop) / 4 * info_below[cut]
    )
    if z_scores[best] <= SIGNIFICANT_Z or not is_calibrated_below:
        return None

    def fit(*terms: Floats) -> tuple[float, Floats]:
        """Fit a logistic regression on `terms`, with the logit of the expected risk as offset.

        The result is (2 * log-likelihood / design effect, coefficients).
        """
        # The ridge penalty keeps the fit finite when there are no events above the cut.
        result = fit_logistic(
            np.array(terms).T, cells.weight, cells.total, offset=logit(expected), ridge=1e-3
        )
        likelihood = log_likelihood(result.linear_predictor, cells.weight, cells.total)
        return 2 * likelihood / inflation, result.coefficients

    # Full fits are needed, because the cheaper Rao score test would mistake a large sudden drop in
    # risk for a change of slope.
    ones, above = np.ones(len(cells)), 1.0 * (np.arange(len(cells)) >= cut)
    distance_above = above * (logits - logits[cut])
    try:
        (step_fit, _), (intercept_fit, _) = fit(above), fit(ones)
        centred = logits - information @ logits / total_info
        z = np.clip(centred / np.sqrt(information @ centred**2 / total_info), -3, 3)
        (slope_fit, _), (cubic_fit, _) = fit(ones, centred), fit(ones, centred, z**2, z**3)
        fading_step_fit, (step_size, slope_above) = fit(above, distance_above)
    except FitError:
        return None
    # A drop that has mostly faded by the highest tenth of the scores above the cut has a cause
    # other than treatment.
    top_decile_distance = distance_above[
        np.searchsorted(info_below, total_info - (total_info - info_below[cut]) / 10, "right") - 1
    ]
    fades = (
        fading_step_fit - step_fit > FADING_Z**2
        and slope_above * top_decile_distance > abs(step_size) / 2
    )
    is_best = step_fit > max(
        intercept_fit + 4, slope_fit + min_deviance_gain, cubic_fit - CUBIC_DEVIANCE_ALLOWANCE
    )
    return float(cells.prediction[cut]) if is_best and not fades else None
