"""Handles censored outcomes by inverse probability of censoring weighting (IPCW).

Rows with a known outcome also stand for the rows that were lost to follow-up. Each is weighted by
one over the Kaplan-Meier probability of not having been censored. The weighted event rate is then
the Kaplan-Meier risk, or the Aalen-Johansen risk if there are competing events.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.stats.stack import decile_starts, quantiles

Flags = NDArray[np.bool_]

DEPENDENCE_CRITICAL_Z = 2.24
"""The critical z-score for concluding that censoring depends on the score.

Two log-rank tests share a significance level of 5%.
"""
TAIL_QUANTILES = (0.003, 0.01, 0.025, 0.05, 0.95, 0.975, 0.99, 0.997)
"""The quantiles at which the outer deciles are split again, since they span wide score ranges."""
MIN_ROWS_AT_HORIZON = 5
"""The fewest rows that must reach the horizon in a score band with separate censoring weights."""


def is_horizon_unreached(follow_up: Floats, is_censored: Flags) -> bool:
    """Return whether the risk at the prediction horizon cannot be estimated.

    That is so if some rows are censored and no row was followed up to the horizon. `follow_up`
    holds each cell's follow-up time as a fraction of the horizon.
    """
    return bool(is_censored.any() and follow_up.max() < 1)


def with_censoring_weights(cells: Tally, follow_up: Floats, is_censored: Flags) -> Tally:
    """Return the cells with inverse probability of censoring weights applied.

    Censored cells stay in the tally with a weight of 0. If censoring depends on the score, the
    weights are estimated separately within bands of the score.

    Args:
        follow_up: Each cell's follow-up time as a fraction of the prediction horizon, at most 1.
            Follow-up ends at an event, a competing event, censoring or the horizon.

    >>> cells = Tally.of([0.2] * 4, [1, 0, 1, 0])
    >>> ended, is_censored = np.array([0.1, 0.1, 0.5, 1]), np.arange(4) == 1
    >>> with_censoring_weights(cells, ended, is_censored).weight.tolist()
    [1.0, 0.0, 1.5, 1.5]
    """
    sampling_weight, time_index = cells.weight, np.unique(follow_up, return_inverse=True)[1]
    order = np.argsort(cells.prediction, kind="stable")
    risks = cells.prediction[order]
    scaled_weight = (sampling_weight * cells.rows.sum() / sampling_weight.sum())[order]
    decile = (
        np.searchsorted(risks[decile_starts(risks, scaled_weight)], cells.prediction, "right") - 1
    )
    depends_on_score = _censoring_depends_on_score(decile, cells.rows, time_index, is_censored)
    band = np.zeros_like(decile)
    if depends_on_score:
        slices = decile + np.searchsorted(
            quantiles(risks, scaled_weight, TAIL_QUANTILES), cells.prediction
        )
        band = _merge_into_bands(slices, cells.rows * (follow_up >= 1))
    factor, credit, scale = _weights_by_group(band, cells, time_index, is_censored)
    squared_event_weight = cells.sums.get("squared_total", cells.total)
    sums = {
        "weight": sampling_weight * factor,
        "squared_weight": cells.squared_weight * factor**2,
        "squared_total": squared_event_weight * factor**2,
        "nonzero": cells.events,
        "population": sampling_weight,
        "censored": cells.rows * is_censored,
        "decile_total": cells.total * _weights_by_group(decile, cells, time_index, is_censored)[0],
    }
    sums |= {
        name: column * factor**4 for name, column in cells.sums.items() if name.startswith("fourth")
    }
    if depends_on_score:
        sums["banded" if band.any() else "unbanded"] = cells.rows
    if "weight" not in cells.sums:
        sums["event_credit"] = cells.total * factor * credit
        sums["other_credit"] = (sampling_weight - cells.total) * factor * credit
        sums["credit_scale"] = sampling_weight * scale
    return replace(cells, total=cells.total * factor, sums={**cells.sums, **sums})


def censoring_note(cells: Tally) -> str | None:
    """Return a note on the censoring and its assumptions, or None if no row is censored."""
    if "censored" not in cells.sums or not (censored := cells.sums["censored"].sum()):
        return None
    assumed = "that censoring is independent of the outcome"
    if cells.column("banded").sum() > cells.rows.sum() / 2:
        assumed += (
            ", given the score. Censoring depends on the score, so each band of scores has its "
            "own weights"
        )
    if cells.column("unbanded").sum() > cells.rows.sum() / 2:
        assumed += (
            ". Censoring depends on the score, but too few rows reached the horizon to allow for "
            "that"
        )
    rows, events = cells.rows.sum(), cells.events.sum()
    return (
        f"{censored / rows:.0%} of the rows were censored before the horizon, and some of those "
        f"will have had the event unseen. The others are weighted to stand for them, so "
        f"{events:,.0f} known events in {rows:,.0f} rows ({events / rows:.1%}) give an observed "
        f"risk of {cells.means[1]:.1%}. This assumes {assumed}."
    )


def _weights_by_group(group: Ints, cells: Tally, time_index: Ints, is_censored: Flags) -> Floats:
    """Estimate the censoring weights separately for each group of cells.

    `group` holds each cell's group number. The result has the shape (3, cells). Row 0 holds the
    weights, and rows 1 and 2 hold the coefficients that `_censoring_weights` gives for variances.
    """
    result = np.zeros((3, len(cells)))
    for number in np.unique(group):
        in_group = group == number
        result[:, in_group] = _censoring_weights(
            cells.weight[in_group],
            cells.total[in_group],
            time_index[in_group],
            is_censored[in_group],
        )
    return result


def _censoring_weights(
    weight: Floats, events: Floats, time_index: Ints, is_censored: Flags
) -> Floats:
    """Return each cell's Kaplan-Meier censoring weight, and two coefficients for variances.

    A weighted sum's variance is reduced when the weights are estimated from the same data.
    `sampling.weighted_sum_variance` needs the two coefficients to compute that reduction.

    Args:
        time_index: The rank of each cell's follow-up time among the distinct follow-up times.

    Returns:
        An array of shape (3, cells). Row 0 is the censoring weight, a factor for the cell's
        existing weight. Row 1 is for the numerator of the reduction, and row 2 for its denominator.
    """
    censored = np.bincount(time_index, weight * is_censored)
    remaining = _sum_after(np.bincount(time_index, weight))
    # At a tied time events come first, so a row with an event is not at risk of censoring then.
    uncensored_probability = remaining / np.maximum(remaining + censored, 1e-300)
    factor = ~is_censored / np.append(1, np.cumprod(uncensored_probability))[time_index]
    # The gain in precision is the sum, over censoring times, of `rate` times the squared influence
    # of the remaining rows. That influence is nearly proportional to the cumulative events.
    # Projecting it onto them needs only sums that add up across cells.
    rate = censored / np.where(remaining > 0, remaining * (remaining + censored), np.inf)
    cumulative_events = np.cumsum(np.bincount(time_index, events * factor))
    credit = np.append(0, np.cumsum(rate * cumulative_events))[time_index]
    return np.array(
        [factor, credit, np.full(len(weight), rate @ cumulative_events**2 / weight.sum())]
    )


def _censoring_depends_on_score(
    decile: Ints, rows: Floats, time_index: Ints, is_censored: Flags
) -> bool:
    """Return whether the hazard of censoring varies with the score's decile.

    Two log-rank tests for trend are used: one for a linear trend and one for a V shape.
    """

    def at_risk(values: Floats) -> tuple[Floats, Floats]:
        """Return two sums of `values` for each follow-up time t.

        The first is over the rows censored at t. The second also includes rows followed beyond t.
        """
        censored = np.bincount(time_index, values * is_censored).astype(np.float64)
        return censored, censored + _sum_after(np.bincount(time_index, values))

    censored, risk_set = at_risk(rows)
    risk_set = np.maximum(risk_set, 1)
    for contrast in (decile, np.abs(decile - decile.max() / 2)):
        observed, contrast_sum = at_risk(rows * contrast)
        contrast_variance = (
            at_risk(rows * contrast**2)[1] / risk_set - (contrast_sum / risk_set) ** 2
        )
        variance = (
            censored * (risk_set - censored) / np.maximum(risk_set - 1, 1)
        ) @ contrast_variance
        if (
            variance > 1e-9
            and (observed.sum() - censored @ (contrast_sum / risk_set)) ** 2
            > DEPENDENCE_CRITICAL_Z**2 * variance
        ):
            return True
    return False


def _merge_into_bands(slices: Ints, reached: Floats) -> Ints:
    """Merge narrow ranges of scores into wider bands, and return the band number of each cell.

    Adjacent ranges are merged until each band has at least `MIN_ROWS_AT_HORIZON` rows that were
    followed up to the horizon. Without such rows, a band's censoring weights could not be
    estimated.

    Args:
        slices: The index of the narrow range that each cell lies in. Higher scores have higher
            indices.
        reached: The number of rows in each cell that were followed up to the horizon.
    """
    counts, band, count_in_band = np.bincount(slices, reached), [0], 0.0
    for i, count in enumerate(counts[:-1]):
        count_in_band += count
        is_full = min(count_in_band, counts[i + 1 :].sum()) >= MIN_ROWS_AT_HORIZON
        band.append(band[-1] + int(is_full))
        count_in_band = 0.0 if is_full else count_in_band
    return np.array(band, dtype=np.int64)[slices]


def _sum_after(by_time: NDArray[Any]) -> Floats:
    """Return, for each time, the sum of the values at all later times."""
    return np.append(np.cumsum(by_time[::-1])[::-1][1:], 0)
