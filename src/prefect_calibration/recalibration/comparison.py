"""Comparing two sets of predictions of the same outcomes."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from prefect_calibration.recalibration.losses import LOSSES, Loss
from prefect_calibration.recalibration.map import Step
from prefect_calibration.recalibration.versions import Evidence
from prefect_calibration.stats.compute import compute_panel
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.kinds import KINDS, THRESHOLD_SLACK, KindName
from prefect_calibration.stats.tally import Floats, Tally
from prefect_calibration.windows import Window


class Gain(NamedTuple):
    """By how much the summed loss falls.

    Attributes:
        surprise: `value` minus what it would be, on average, if the new predictions were right.
    """

    value: float
    se: float
    surprise: float


def gain(loss: Loss, tally: Tally, update: Step) -> Gain:
    after = loss.mapped(tally, update)
    move = loss.line(after) - loss.line(tally)
    fall = float((loss.cells(tally) - loss.cells(after)).sum())
    surprise = float(move @ (after.total - after.rows * after.prediction))
    return Gain(fall, sqrt(error_variance(loss, after, move)), surprise)


def error_variance(loss: Loss, tally: Tally, weights: Floats) -> float:
    """The variance of the weighted sum of errors.

    It is what the rows imply or what the days show, whichever is more: real outcomes move
    together within a day.
    """
    by_rows = float(weights**2 @ loss.variance(tally))
    days, day = np.unique(tally.day, return_inverse=True)
    if len(days) < 2 or not by_rows:
        return by_rows
    errors = np.bincount(day, weights * (tally.total - tally.rows * tally.prediction))
    sizes = np.bincount(day, weights**2 * loss.information(tally))
    strays = errors - errors.sum() * sizes / sizes.sum()
    return max(by_rows, float(strays @ strays) * len(days) / (len(days) - 1))


def gather_evidence(
    kind: KindName, tally: Tally, update: Step, span: Window, thresholds: Sequence[float]
) -> Evidence:
    loss = LOSSES[kind]
    mapped = loss.mapped(tally, update)
    before, after = (compute_panel(t, KINDS[kind], thresholds=thresholds) for t in (tally, mapped))
    found, per_row = gain(loss, tally, update), loss.factor / before.rows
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
    return Evidence(span, before, after, loss.metric, fall, crossings)
