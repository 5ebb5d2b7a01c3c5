"""Whether a fault has clearly grown since someone acknowledged it."""

from collections.abc import Sequence
from datetime import date
from math import hypot
from typing import NamedTuple

import numpy as np

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.detectors.calibration.baseline import Baseline
from prefect_calibration.detectors.calibration.curve import INDICATORS
from prefect_calibration.detectors.calibration.score_test import PERFECT, departure, window_sums
from prefect_calibration.timeline.periods import Period

_LOOK_BACKS = (1, 2, 4, 8, 16)


class Worse(NamedTuple):
    """A figure before and after, as first seen in the window that starts on `window`."""

    window: date
    figure: str
    before: float
    after: float


def calibration_worse(
    baseline: Baseline, before: Sequence[Period], after: Sequence[Period]
) -> Worse | None:
    """Further from perfect calibration, by more than the tolerance. All periods are usable."""
    sums = window_sums(baseline, [period.tally for period in (*before, *after)])[:, PERFECT]
    known = departure(baseline, sums[:, : len(before)].sum(axis=1))
    later = sums[:, len(before) :]
    for end, period in enumerate(after, 1):
        spans = [later[:, max(end - back, 0) : end].sum(axis=1) for back in _LOOK_BACKS]
        now = departure(baseline, np.stack(spans, axis=1))
        growth = np.abs(now.value) - np.abs(known.value) - now.slack
        needed = np.maximum(
            TUNING.worsening_errors * np.hypot(now.se, known.se), baseline.tolerance
        )
        if len(found := np.argwhere(growth > needed)):
            back, term = found[0]
            sizes = float(known.value[term]), float(now.value[back, term])
            return Worse(period.window.start, f"the error in {INDICATORS[term]}", *sizes)
    return None


def metric_worse(
    rule: AlarmRule,
    metric: str,
    sign: int,
    usual: float | None,
    before: Sequence[Period],
    after: Sequence[Period],
) -> Worse | None:
    """Further in the direction `sign`, by half as much again as it had moved from `usual`."""

    def measured(periods: Sequence[Period]) -> Estimate:
        panel = rule.family.panel(Tally.sum(p.tally for p in periods), rule.thresholds)
        return panel.metrics.get(metric, Estimate())

    known = measured(before)
    if known.value is None or known.se is None:
        return None
    least = 0.0 if usual is None else abs(known.value - usual) / 2
    for end, period in enumerate(after, 1):
        now = measured(after[max(end - 4, 0) : end])
        if now.value is None or not now.se:
            continue
        if sign * (now.value - known.value) > max(
            TUNING.worsening_errors * hypot(now.se, known.se), least
        ):
            return Worse(period.window.start, metric, known.value, now.value)
    return None
