"""The study of recalibration: how much of the loss it removes, and how often it does harm.

python -m benchmarks.recalibration [--streams 60] [--seed 2093]

It drives the product's own alarm rule and life cycle, with `approval: auto` and `logged: raw`, on
streams whose truth is known. Losses are expected values, so they carry no sampling noise.
"""

import argparse
import time
from dataclasses import replace
from datetime import date
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from benchmarks.scenarios import (
    AMOUNT,
    GRID,
    MEAN,
    Scenario,
    Truth,
    as_periods,
    at_event_rate,
    calendar,
    density,
    draw,
    step,
    u_shape,
)
from prefect_calibration.config import Monitor
from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.offsets import category_code
from prefect_calibration.core.series import ALL, OVERALL, Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.detectors.calibration.detector import CalibrationDetector
from prefect_calibration.incidents.ledger import Ledger
from prefect_calibration.recalibration.history import WindowTallies
from prefect_calibration.recalibration.lifecycle import advance_lifecycle
from prefect_calibration.registry.recalibration import Recalibration
from prefect_calibration.registry.records import Activation, Registry, to_served_scores
from prefect_calibration.timeline.periods import Period, Reference, Timeline

QUIET = 4


def blip(after: Floats, weeks: int, before: Floats = GRID) -> Truth:
    return lambda age: np.where((age > 0) & (age <= weeks), after, before)


def lasting(name: str, truth: Truth, **options) -> Scenario:
    return Scenario(name, truth, quiet=QUIET, years=2, **options)


def one_year(name: str, truth: Truth | None, **options) -> Scenario:
    return Scenario(name, truth, quiet=QUIET, **options)


FOUR_PERCENT = at_event_rate(GRID, 0.04)

LASTING = [
    lasting("A step of -0.6", step(GRID - 0.6)),
    lasting("10% predicted, 4% observed", step(FOUR_PERCENT)),
    lasting("A step of -0.3", step(GRID - 0.3)),
    lasting("Slope 0.7", step(at_event_rate(0.7 * GRID, 0.1))),
    lasting("U-shape", step(u_shape())),
    lasting("A step of -0.5, day shocks", step(GRID - 0.5), shocks=0.3),
    lasting("Regression, 1.3 times", step(1.3 * AMOUNT, AMOUNT), kind="regression"),
    lasting("+1 in one of four sites, with `by`", step(GRID + 1), segments=4),
]
RAMP = one_year("A ramp of -0.035 a week", lambda age: GRID - 0.035 * np.maximum(age, 0))
SIX_WEEKS = one_year("-0.7 for six weeks", blip(GRID - 0.7, 6))
PASSING = [
    one_year("Two weeks of 4% observed", blip(FOUR_PERCENT, 2)),
    one_year("Two weeks of +1", blip(GRID + 1, 2)),
    one_year("Two weeks of +1, day shocks", blip(GRID + 1, 2), shocks=0.3),
    one_year("Regression, two weeks", blip(1.3 * AMOUNT, 2, AMOUNT), kind="regression"),
]
STABLE = [one_year("No drift", None), one_year("No drift, day shocks", None, shocks=0.3)]


class SimulatedHistory:
    """The windows of all rows in memory, judged as the monitor would judge them."""

    model = None
    recent_scores = Tally.sum([])

    def __init__(self, monitor: Monitor, scenario: Scenario, stream: dict[str, Floats]) -> None:
        self.rule, self.family = AlarmRule.for_monitor(monitor), monitor.family
        self.reference, self.raw = scenario.reference, as_periods(scenario, stream[ALL])
        sites = [name.removeprefix("site=") for name in stream if name != ALL]
        self.categories = {"site": {category_code(site): site for site in sites}}
        if sites:
            by_site = [as_periods(scenario, stream[f"site={site}"]) for site in sites]
            self.raw = [
                Period(parts[0].window, Tally.sum(map(in_site, sites, (p.tally for p in parts))))
                for parts in zip(*by_site, strict=True)
            ]
        self.windows = [period.window for period in self.raw[self.reference :]]

    def window_tallies(self, span: Window) -> WindowTallies:
        return {p.window: p.tally for p in self.raw if p.window.start in span and p.is_usable}

    def segment_tallies(self, span: Window) -> dict[Series, Tally]:
        return {}

    def exact_tally(self, span: Window) -> None:
        return None

    def missing_share(self, span: Window) -> float:
        return 0.0

    def judge(self, registry: Registry) -> None:
        switches = registry.activations
        served = [
            replace(p, tally=to_served_scores(self.family, switches, p.tally)) for p in self.raw
        ]
        first, later = Reference(served[: self.reference]), served[self.reference :]
        references = [self._reference_after(first, each) for each in switches]
        ledger = Ledger(self.rule)
        timeline = Timeline(self.rule, OVERALL, first, later, references)
        detector = CalibrationDetector(timeline, ledger)
        for now, period in enumerate(later):
            if period.is_usable:
                detector.advance(now)
        self.incidents = ledger.incidents

    def _reference_after(self, first: Reference, switch: Activation) -> Reference:
        if (record := switch.recalibration) is None:
            return replace(first, start=switch.day, set_by="map_withdrawn")
        samples = self.window_tallies(record.own_span).items()
        periods = [Period(w, record.map.applied_to(self.family, tally)) for w, tally in samples]
        return Reference(periods, "map", switch.day, "map_live")


def in_site(site: str, tally: Tally) -> Tally:
    return replace(tally, groups={"site": np.full(len(tally), category_code(site))})


class Outcome(NamedTuple):
    """Describes one stream.

    Attributes:
        switches: How many times the served scores changed.
        worse: How many of those changes were for the worse, in the last week of their trial.
        removed, excess: The loss that recalibration removed after the first incident, and the
            loss that the true curve would have removed.
        weeks: The weeks from the change until a recalibration was first live.
    """

    incidents: int
    switches: int
    worse: int
    removed: float
    excess: float
    weeks: int | None


def excess_loss(scenario: Scenario, recalibration: Recalibration, age: int) -> float:
    """The expected loss of a row `age` weeks after the change, less that of the true curve."""
    x, losses = GRID if scenario.kind == "binary" else AMOUNT, []
    for site, lean in enumerate(
        np.linspace(-0.5, 0.5, scenario.segments) if scenario.segments else [0]
    ):
        truth = scenario.truth(np.array([[age]]))[0] if scenario.truth and not site else x
        offset = sum(each.offset for each in recalibration.offsets if each.value == str(site))
        served = recalibration.apply_to_linear_predictor(x + offset)
        lost = np.logaddexp(0, served) - np.logaddexp(0, truth) - expit(truth) * (served - truth)
        lost = lost if scenario.kind == "binary" else (served - truth) ** 2
        losses.append(density(MEAN + lean) @ lost)
    return float(np.mean(losses))


def simulate(scenario: Scenario, rows: int, rng: np.random.Generator) -> Outcome:
    monitor = Monitor(
        name="study",
        kind=scenario.kind,
        source="sqlite://",
        window=scenario.cadence,
        predictions={"table": "scores", "time": "at", "value": "score"},
        outcomes={"value": "outcome", "delay": "0 days"},
        segments=["site"],
        recalibration={
            "approval": "auto",
            "logged": "raw",
            "by": ["site"] * bool(scenario.segments),
        },
    )
    registry = Registry(monitor.scale.name)
    history, switches = SimulatedHistory(monitor, scenario, draw(scenario, rows, rng)), -1
    while len(registry.activations) > switches:
        switches = len(registry.activations)
        history.judge(registry)
        registry = advance_lifecycle(registry, monitor, history, date.max)

    starts = [window.start for window in calendar(scenario).windows]
    ages = {day: i + 1 - scenario.reference - scenario.quiet for i, day in enumerate(starts)}
    raw, worse = registry.active_map(date.min), 0
    for switch in (each for each in registry.activations if each.day in ages):
        last_week = starts[starts.index(switch.day) - 1]
        old, new = (registry.active_map(day) for day in (last_week, switch.day))
        worse += excess_loss(scenario, new, ages[last_week]) > excess_loss(
            scenario, old, ages[last_week]
        )
    first = min((each.opened for each in history.incidents), default=date.max)
    later = [day for day in starts if day > first]
    excess = sum(excess_loss(scenario, raw, ages[day]) for day in later)
    left = sum(excess_loss(scenario, registry.active_map(day), ages[day]) for day in later)
    weeks = ages.get(registry.activations[0].day) if switches else None
    return Outcome(
        len(history.incidents), switches, worse, excess - left, excess, weeks and weeks - 1
    )


def describe(outcomes: list[Outcome]) -> list[str]:
    excess, weeks = sum(o.excess for o in outcomes), [o.weeks for o in outcomes if o.weeks]
    switches = sum(o.switches for o in outcomes)
    return [
        f"{sum(o.removed for o in outcomes) / excess:.1%}" if excess else "-",
        f"{np.mean([bool(o.switches) for o in outcomes]):.0%}",
        f"{median(weeks):g}" if weeks else "-",
        f"{switches / len(outcomes):.1f}",
        f"{sum(o.worse for o in outcomes)} of {switches}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=60, help="for each scenario and size")
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--only", default="", help="a part of the names of the scenarios to run")
    parser.add_argument("--seed", type=int, default=2093)
    options = parser.parse_args()
    print(
        "| Truth | Rows a week | Excess loss removed | Streams with a recalibration | Weeks to the "
        "first | Switches in a stream | For the worse |\n" + "|---" * 7 + "|"
    )
    pooled = []
    for number, scenario in enumerate([*LASTING, RAMP, SIX_WEEKS, *PASSING, *STABLE]):
        for rows in options.rows if options.only in scenario.name else ():
            rng = np.random.default_rng([options.seed, number, rows])
            count = options.streams * (5 if scenario in STABLE else 1)
            outcomes = [simulate(scenario, rows, rng) for _ in range(count)]
            print(
                "|", " | ".join([scenario.name, f"{rows:,}", *describe(outcomes)]), "|", flush=True
            )
            pooled += outcomes
    print(f"| All | | | | | | {describe(pooled)[-1]} |\n\n{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
