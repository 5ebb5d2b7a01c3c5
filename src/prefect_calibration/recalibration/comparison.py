"""Comparing two sets of predictions of the same outcomes."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from prefect_calibration.core.decisions import Evidence
from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.families.base import Family
from prefect_calibration.stats.grid import THRESHOLD_SLACK
from prefect_calibration.stats.step import Step


class Gain(NamedTuple):
    """By how much the summed loss falls.

    Attributes:
        surprise: `value` minus what it would be, on average, if the new predictions were right.
    """

    value: float
    se: float
    surprise: float


def gain(family: Family, tally: Tally, update: Step) -> Gain:
    after = family.mapped(tally, update)
    move = family.line(after) - family.line(tally)
    fall = float((family.losses(tally) - family.losses(after)).sum())
    surprise = float(move @ (after.total - after.expected))
    return Gain(fall, sqrt(error_variance(family, after, move)), surprise)


def error_variance(family: Family, tally: Tally, weights: Floats) -> float:
    """The variance of the weighted sum of errors.

    It is what the rows imply or what the days show, whichever is more: real outcomes move
    together within a day.
    """
    by_rows = float(weights**2 @ family.variance(tally))
    days, day = np.unique(tally.day, return_inverse=True)
    if len(days) < 2 or not by_rows:
        return by_rows
    errors = np.bincount(day, weights * (tally.total - tally.expected))
    sizes = np.bincount(day, weights**2 * tally.weight * family.unit_information(tally))
    strays = errors - errors.sum() * sizes / sizes.sum()
    return max(by_rows, float(strays @ strays) * len(days) / (len(days) - 1))


def gather_evidence(
    family: Family, tally: Tally, update: Step, span: Window, thresholds: Sequence[float]
) -> Evidence:
    mapped = family.mapped(tally, update)
    before, after = (family.panel(t, thresholds) for t in (tally, mapped))
    found, per_row = gain(family, tally, update), family.loss_factor / before.rows
    crossings = []
    for index, threshold in enumerate(thresholds):
        was, will_be = (t.prediction >= threshold - THRESHOLD_SLACK for t in (tally, mapped))
        row = {
            "threshold": threshold,
            "up": float(tally.rows[will_be & ~was].sum()) / before.rows,
            "down": float(tally.rows[was & ~will_be].sum()) / before.rows,
        }
        for name, panel in (("before", before), ("after", after)):
            table = panel.tables["thresholds"]
            row[f"flagged_{name}"] = table["share_flagged"][index] or 0.0
            row[f"net_benefit_{name}"] = table["net_benefit"][index] or 0.0
        crossings.append(row)
    fall = Estimate.wald(found.value * per_row, found.se * per_row)
    return Evidence(span, before, after, family.loss, fall, crossings)
