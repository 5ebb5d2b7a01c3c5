"""Simulated streams whose truth is known, for the study of the alarm rule.

The model's logit x is normal, with an event rate of 10% and an AUC of 0.78. It lies on a grid of
0.25, so that a window of 100,000 rows costs no more to draw than one of 200.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from functools import cache
from itertools import islice

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from prefect_calibration.core.series import ALL
from prefect_calibration.core.tally import SCATTER, Floats, Tally
from prefect_calibration.core.windows import WINDOWS_PER_YEAR, Cadence, Window, windows_between
from prefect_calibration.drift.case import Period
from prefect_calibration.stats.logistic import fit_logistic

MEAN, SD = -2.682, 1.166
GRID = np.arange(-7.0, 3.01, 0.25)
Z = (GRID - MEAN) / SD
AMOUNT = 100 * np.exp(0.4 * Z)
"""A regression's predictions."""
ERROR_SD = 50.0

Truth = Callable[[Floats], Floats]
"""From the windows since the change, as a column, to the true logit or mean on the grid."""


def density(mean: float | Floats = MEAN, sd: float | Floats = SD) -> Floats:
    height = np.exp(-(((GRID - mean) / sd) ** 2) / 2)
    return height / height.sum(axis=-1, keepdims=True)


def step(after: Floats, before: Floats = GRID) -> Truth:
    return lambda age: np.where(age > 0, after, before)


def at_event_rate(logits: Floats, rate: float) -> Floats:
    return logits + brentq(lambda shift: density() @ expit(logits + shift) - rate, -9, 9)


def u_shape() -> Floats:
    """x + 0.2 z², moved so that its calibration intercept is 0 and its slope 1.

    Here z is x standardised with weights p(1 - p), as in the rule.
    """
    weights = density() * expit(GRID) * expit(-GRID)
    squares = (GRID - np.average(GRID, weights=weights)) ** 2
    squares /= np.average(squares, weights=weights)
    logits, design = GRID + 0.2 * squares, np.column_stack([np.ones_like(GRID), GRID])
    for _ in range(30):
        line = fit_logistic(design, 1e6 * density(), 1e6 * density() * expit(logits)).coefficients
        logits = logits - design @ (line - [0, 1])
    return logits


@dataclass(frozen=True)
class Scenario:
    """A reference, then a year of checks. Whatever changes does so after `quiet` of them.

    Attributes:
        shocks: the SD of a shift common to a day's rows; for regression, in error SDs.
        batch: every row of a window is scored on its first day.
        segments: if set, the truth changes in the first only, and the mix changes in them all.
        scores: if set, the model gives only these points of the grid.
        skewed: a regression's errors are log-normal and proportional to the prediction.
    """

    name: str
    truth: Truth | None = None
    kind: str = "binary"
    cadence: Cadence = "week"
    reference: int = 12
    quiet: int = 12
    years: int = 1
    case_mix: bool = False
    shocks: float = 0.0
    shock_memory: float = 0.0
    late_shocks: bool = False
    batch: bool = False
    segments: int = 0
    scores: tuple[float, ...] = ()
    skewed: bool = False
    late: int = 0

    @property
    def checks(self) -> int:
        return self.years * WINDOWS_PER_YEAR[self.cadence]


@dataclass(frozen=True)
class Calendar:
    """A scenario's windows, and the days on which rows are scored.

    Attributes:
        firsts: each window's first index in `days`.
        share: each day's part of its window's rows.
        age: for each day, as a column, the windows since the change; 1 in the first.
    """

    windows: list[Window]
    days: Floats
    firsts: Floats
    share: Floats
    age: Floats


@cache
def calendar(scenario: Scenario) -> Calendar:
    every = windows_between(date(2024, 1, 1), date(2200, 1, 1), scenario.cadence)
    windows = list(islice(every, scenario.reference + scenario.checks))
    lengths = np.array([1 if scenario.batch else (w.end - w.start).days for w in windows])
    days = [w.start.toordinal() + np.arange(n) for w, n in zip(windows, lengths, strict=True)]
    age = np.arange(len(windows)) + 1 - scenario.reference - scenario.quiet
    return Calendar(
        windows,
        np.concatenate(days),
        np.cumsum(lengths) - lengths,
        np.repeat(1 / lengths, lengths),
        np.repeat(age, lengths)[:, None],
    )


def draw(scenario: Scenario, rows: int, rng: np.random.Generator) -> dict[str, Floats]:
    """For each segment, its rows, outcome sums and scatter, by day and grid point."""
    if not scenario.segments:
        return {ALL: _draw_cells(scenario, rows, MEAN, True, rng)}
    late, parts = calendar(scenario).age[:, 0] > 0, {}
    for number, lean in enumerate(np.linspace(-0.5, 0.5, scenario.segments)):
        # Riskier segments grow at the change, and the others shrink.
        size = rows / scenario.segments * (1 + lean * late * scenario.case_mix)
        parts[f"site={number}"] = _draw_cells(scenario, size, MEAN + lean, number == 0, rng)
    return {ALL: sum(parts.values()), **parts}


def _draw_cells(
    scenario: Scenario, rows: float | Floats, mean: float, changes: bool, rng: np.random.Generator
) -> Floats:
    days = calendar(scenario)
    shifted = (days.age > 0) * (scenario.case_mix and not scenario.segments)
    mix = np.where(shifted, density(mean + 0.5, SD * 1.2), density(mean))
    if scenario.scores:
        mix = mix * np.isin(GRID, scenario.scores)
        mix /= mix.sum(axis=1, keepdims=True)
    counts = rng.poisson(mix * (rows * days.share)[:, None])
    truth = GRID if scenario.kind == "binary" else AMOUNT
    truth = scenario.truth(days.age) if scenario.truth and changes else truth
    shocks = _shocks(scenario, rng)
    if scenario.kind == "binary":
        return np.array([counts, rng.binomial(counts, expit(truth + shocks))], dtype=float)
    sums, squares = _error_sums(scenario.skewed)
    first = rng.integers(len(sums) // 2, size=counts.shape)
    total, square = sums[first + counts] - sums[first], squares[first + counts] - squares[first]
    scale = ERROR_SD * (AMOUNT / 100 if scenario.skewed else 1)
    scatter = np.maximum(square - total**2 / np.maximum(counts, 1), 0) * scale**2
    return np.array([counts, counts * (truth + shocks * scale) + total * scale, scatter])


def _shocks(scenario: Scenario, rng: np.random.Generator) -> Floats:
    age, memory = calendar(scenario).age, scenario.shock_memory
    shocks = rng.normal(0, scenario.shocks, age.shape)
    for day in range(1, len(shocks) if memory else 0):
        shocks[day] = memory * shocks[day - 1] + np.sqrt(1 - memory**2) * shocks[day]
    return shocks * (age > -scenario.quiet) if scenario.late_shocks else shocks


@cache
def _error_sums(skewed: bool) -> tuple[Floats, Floats]:
    """Running sums of a ring of a million errors and of their squares. A cell takes a slice."""
    errors = np.random.default_rng(0).normal(size=1_000_000)
    errors = np.exp(0.8 * errors) if skewed else errors
    ring = np.tile((errors - errors.mean()) / errors.std(), 2)
    return np.cumsum(ring), np.cumsum(ring**2)


def as_periods(scenario: Scenario, cells: Floats) -> list[Period]:
    days = calendar(scenario)
    day, point = np.nonzero(cells[0])
    if scenario.kind == "binary":
        prediction, sums = expit(GRID), {}
    else:
        scatter = np.outer([0, 0, 1], cells[2, day, point])
        prediction, sums = AMOUNT, dict(zip(SCATTER, scatter, strict=True))
    tally = Tally(days.days[day], prediction[point], *cells[:2, day, point], sums)
    edges = np.searchsorted(day, [*days.firsts, len(days.days)]).tolist()
    return [
        Period(window, tally[start:end])
        for window, start, end in zip(days.windows, edges, edges[1:], strict=False)
    ]


DRIFT_FREE = [
    Scenario("No drift"),
    Scenario("Trivial drift (x + 0.03)", step(GRID + 0.03)),
    Scenario("Case mix only", case_mix=True),
    Scenario("Day shocks (SD 0.3)", shocks=0.3),
]

DRIFT_FREE_CASES = [
    Scenario("Ten segments whose mix changes", segments=10, case_mix=True),
    Scenario("Scored once a window", batch=True),
    Scenario("Scored once a window, with shocks", batch=True, shocks=0.3),
    Scenario("Scored once a month", batch=True, cadence="month", reference=6, quiet=0),
    Scenario("Three distinct scores", scores=(-3.5, -2.25, -1.0)),
    Scenario("Regression", kind="regression"),
    Scenario("Regression, skewed, case mix", kind="regression", skewed=True, case_mix=True),
    Scenario("Regression, skewed, day shocks", kind="regression", skewed=True, shocks=0.3),
]

CADENCES = [
    (Scenario("Daily windows", cadence="day", reference=84), 30),
    (Scenario("Daily windows, day shocks", cadence="day", reference=84, shocks=0.3), 2000),
    (Scenario("Monthly windows", cadence="month", reference=24), 65),
    (Scenario("Quarterly windows", cadence="quarter", reference=4), 500),
]

WRONG_FROM_THE_START = [
    Scenario("Steadily wrong (x - 0.5)", step(GRID - 0.5, GRID - 0.5)),
    Scenario("Wrong (x - 1), then right", step(GRID, GRID - 1)),
]

DRIFTS = [
    Scenario("x - 0.3", step(GRID - 0.3)),
    Scenario("x - 0.5", step(GRID - 0.5)),
    Scenario("10% predicted, 4% observed", step(at_event_rate(GRID, 0.04))),
    Scenario("Slope 0.7", step(at_event_rate(0.7 * GRID, 0.1))),
    Scenario("U-shape", step(u_shape())),
    Scenario("Gradual (x - 0.015 a week)", lambda age: GRID - 0.015 * np.maximum(age, 0)),
]

DRIFT_CASES = [
    Scenario("x - 0.3 from the first check", step(GRID - 0.3), quiet=0),
    Scenario("x - 0.5 under day shocks", step(GRID - 0.5), shocks=0.3),
    Scenario("x - 0.5, scored once a window", step(GRID - 0.5), batch=True),
    Scenario("x - 1 in one of ten segments", step(GRID - 1), segments=10),
    Scenario("Regression, skewed, 10% more", step(1.1 * AMOUNT, AMOUNT), "regression", skewed=True),
]

HARD_CASES = [
    Scenario("Shocks with autocorrelation 0.8", shocks=0.3, shock_memory=0.8),
    Scenario("Shocks only after the reference", shocks=0.3, late_shocks=True),
    Scenario("A true shift of 0.1", step(GRID + 0.1)),
    Scenario("Steadily wrong by 0.15", step(GRID + 0.15, GRID + 0.15)),
]
