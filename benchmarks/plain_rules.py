"""What the alarm rule is measured against: three plain rules, and the best possible delay.

Each takes `rows` and `events` by window and grid point, and flags the windows after the reference.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, expit

from benchmarks.scenarios import GRID, Scenario
from prefect_calibration.core.tally import Floats

RISK = expit(GRID)
Flags = NDArray[np.bool_]


def hosmer_lemeshow(rows: Floats, events: Floats, reference: int) -> Flags:
    """p < 0.05 on deciles of risk, with as many degrees of freedom as groups."""
    rank = (np.cumsum(rows, axis=1) - rows / 2) / rows.sum(axis=1, keepdims=True)
    member = (10 * rank).astype(int).clip(max=9)[..., None] == np.arange(10)
    size, observed, expected = np.einsum("qwc,wcg->qwg", [rows, events, rows * RISK], member)
    with np.errstate(invalid="ignore"):
        statistic = np.nansum((observed - expected) ** 2 / (expected * (1 - expected / size)), 1)
    return chdtrc((size > 0).sum(axis=1), statistic)[reference:] < 0.05


def fixed_threshold(rows: Floats, events: Floats, reference: int) -> Flags:
    """Calibration-in-the-large or the slope is more than 0.2 from the reference's."""
    rows, events = (np.vstack([v[:reference].sum(axis=0), v[reference:]]) for v in (rows, events))
    design = np.array([np.ones_like(GRID), GRID])
    fits = np.array([_fit(design[:terms], rows, events)[:, -1] for terms in (1, 2)])
    return (np.abs(fits[:, 1:] - fits[:, :1]) > 0.2).any(axis=0)


def three_sd(rows: Floats, events: Floats, reference: int) -> Flags:
    """The Brier score or the AUC is more than 3 SD from the mean of the reference's windows."""
    others = rows - events
    brier = (events @ (1 - RISK) ** 2 + others @ RISK**2) / rows.sum(axis=1)
    below = np.cumsum(others, axis=1) - others / 2
    auc = (events * below).sum(axis=1) / (events.sum(axis=1) * others.sum(axis=1))
    before, after = np.split(np.array([brier, auc]).T, [reference])
    return (np.abs(after - before.mean(axis=0)) > 3 * before.std(axis=0, ddof=1)).any(axis=1)


PLAIN_RULES = {
    "Hosmer-Lemeshow p < 0.05": hosmer_lemeshow,
    "Fixed 0.2": fixed_threshold,
    "3 SD": three_sd,
}


def cusum(scenario: Scenario, rows: Floats, events: Floats) -> Floats:
    """At each check, the log-likelihood ratio of the likeliest start of the scenario's change.

    It knows the true curve before and after, which no monitor does.
    """
    assert scenario.truth is not None
    rows, events, checks = rows[scenario.reference :], events[scenario.reference :], scenario.checks
    after = scenario.truth(np.arange(1, checks + 1)[:, None])
    ratio = events @ (after - GRID).T - rows @ (np.logaddexp(0, after) - np.logaddexp(0, GRID)).T
    by_age, best = np.zeros(0), np.zeros(checks)
    for check in range(checks):
        by_age = np.append(0, by_age) + ratio[check, : check + 1]
        best[check] = by_age.max()
    return best


def _fit(design: Floats, rows: Floats, events: Floats) -> Floats:
    """Newton's method in every window at once, with the model's logit as an offset."""
    coefficients = np.zeros((len(rows), len(design)))
    for _ in range(5):
        risk = expit(GRID + coefficients @ design)
        information = ((rows * risk * (1 - risk))[:, None] * design) @ design.T
        gradient = (events - rows * risk) @ design.T
        coefficients += np.linalg.solve(information, gradient[..., None])[..., 0].clip(-1, 1)
    return coefficients
