"""Censoring as weights: those whose outcome is known also stand for those who were lost.

Each weighs one over the Kaplan-Meier chance of having stayed in view, so the weighted event rate
is the Kaplan-Meier risk or, with competing events, that of Aalen and Johansen.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.stats.stack import decile_starts, quantiles

Flags = NDArray[np.bool_]

DEPENDS = 2.24
"""In standard errors: two log-rank tests share a level of 5%."""
TAILS = (0.003, 0.01, 0.025, 0.05, 0.95, 0.975, 0.99, 0.997)
"""The outer deciles span so much of the score that they are cut again at these quantiles."""
LEAST_REACHED = 5
"""In a band of the score that gets weights of its own."""


def is_out_of_reach(ended: Floats, is_censored: Flags) -> bool:
    """Whether the risk at the horizon cannot be known. `ended` is in horizons."""
    return bool(is_censored.any() and ended.max() < 1)


def uncensored(cells: Tally, ended: Floats, is_censored: Flags) -> Tally:
    """The cells with weights for censoring. Censored ones stay, with a weight of 0.

    Args:
        ended: when each cell's rows left, in horizons and at most 1: by an event of either
            sort, by being censored, or by reaching the horizon.

    >>> cells = Tally.of([0.2] * 4, [1, 0, 1, 0])
    >>> uncensored(cells, np.array([0.1, 0.1, 0.5, 1]), np.arange(4) == 1).weight.tolist()
    [1.0, 0.0, 1.5, 1.5]
    """
    mass, when = cells.weight, np.unique(ended, return_inverse=True)[1]
    order = np.argsort(cells.prediction, kind="stable")
    risks, people = cells.prediction[order], (mass * cells.rows.sum() / mass.sum())[order]
    decile = np.searchsorted(risks[decile_starts(risks, people)], cells.prediction, "right") - 1
    depends = _depends_on(decile, cells.rows, when, is_censored)
    band = np.zeros_like(decile)
    if depends:
        slices = decile + np.searchsorted(quantiles(risks, people, TAILS), cells.prediction)
        band = _bands(slices, cells.rows * (ended >= 1))
    factor, credit, scale = _by_group(band, cells, when, is_censored)
    squares = cells.sums.get("squared_total", cells.total)
    sums = {
        "weight": mass * factor,
        "squared_weight": cells.squared_weight * factor**2,
        "squared_total": squares * factor**2,
        "nonzero": cells.events,
        "population": mass,
        "censored": cells.rows * is_censored,
        "decile_total": cells.total * _by_group(decile, cells, when, is_censored)[0],
    }
    sums |= {name: x * factor**4 for name, x in cells.sums.items() if name.startswith("fourth")}
    if depends:
        sums["banded" if band.any() else "unbanded"] = cells.rows
    if "weight" not in cells.sums:
        sums["event_credit"] = cells.total * factor * credit
        sums["other_credit"] = (mass - cells.total) * factor * credit
        sums["credit_scale"] = mass * scale
    return replace(cells, total=cells.total * factor, sums={**cells.sums, **sums})


def censoring_note(cells: Tally) -> str | None:
    if "censored" not in cells.sums or not (censored := cells.sums["censored"].sum()):
        return None
    assumed = "that being lost says nothing of the outcome"
    if cells.column("banded").sum() > cells.rows.sum() / 2:
        assumed += ", given the score: losses depend on it, so each band has its own weights"
    if cells.column("unbanded").sum() > cells.rows.sum() / 2:
        assumed += ". Losses depend on the score, and too few reached the horizon to allow for that"
    return (
        f"{censored / cells.rows.sum():.0%} of the rows were censored before the horizon, and the "
        f"others are weighted to stand for them. This assumes {assumed}."
    )


def _by_group(group: Ints, cells: Tally, when: Ints, is_censored: Flags) -> Floats:
    found = np.zeros((3, len(cells)))
    for number in np.unique(group):
        at = group == number
        found[:, at] = _weights(cells.weight[at], cells.total[at], when[at], is_censored[at])
    return found


def _weights(mass: Floats, events: Floats, when: Ints, is_censored: Flags) -> Floats:
    """Each cell's factor, and its part in the credit that `sampling.variance` gives."""
    lost, later = np.bincount(when, mass * is_censored), _after(np.bincount(when, mass))
    # At one time events come first, so whoever has one then is not at risk of being censored.
    staying = later / np.maximum(later + lost, 1e-300)
    factor = ~is_censored / np.append(1, np.cumprod(staying))[when]
    # Estimated weights are more precise than known ones. The gain sums, over the times of loss,
    # `rate` times the squared influence of those who stay. That grows nearly as the events so far
    # do, and its projection on them needs only sums that add up.
    rate = lost / np.where(later > 0, later * (later + lost), np.inf)
    so_far = np.cumsum(np.bincount(when, events * factor))
    credit = np.append(0, np.cumsum(rate * so_far))[when]
    return np.array([factor, credit, np.full(len(mass), rate @ so_far**2 / mass.sum())])


def _depends_on(decile: Ints, rows: Floats, when: Ints, is_censored: Flags) -> bool:
    """Whether the hazard of censoring has a trend or a bend along the deciles."""

    def at_risk(values: Floats) -> tuple[Floats, Floats]:
        lost = np.bincount(when, values * is_censored).astype(np.float64)
        return lost, lost + _after(np.bincount(when, values))

    lost, count = at_risk(rows)
    count = np.maximum(count, 1)
    for contrast in (decile, np.abs(decile - decile.max() / 2)):
        seen, first = at_risk(rows * contrast)
        spread = at_risk(rows * contrast**2)[1] / count - (first / count) ** 2
        variance = (lost * (count - lost) / np.maximum(count - 1, 1)) @ spread
        if variance > 1e-9 and (seen.sum() - lost @ (first / count)) ** 2 > DEPENDS**2 * variance:
            return True
    return False


def _bands(slices: Ints, reached: Floats) -> Ints:
    """Slices of the score, joined until enough in each have reached the horizon."""
    counts, band, held = np.bincount(slices, reached), [0], 0.0
    for i, count in enumerate(counts[:-1]):
        held += count
        is_full = min(held, counts[i + 1 :].sum()) >= LEAST_REACHED
        band.append(band[-1] + int(is_full))
        held = 0.0 if is_full else held
    return np.array(band, dtype=np.int64)[slices]


def _after(by_time: NDArray[Any]) -> Floats:
    return np.append(np.cumsum(by_time[::-1])[::-1][1:], 0)
