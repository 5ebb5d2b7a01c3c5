"""The part of `validate` that reads the first windows, and tries them as a reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date

from prefect_calibration.drift.families import FAMILIES
from prefect_calibration.drift.records import ALL, Period
from prefect_calibration.drift.reference import (
    LEAST_WINDOWS,
    choose_reference,
    reference_problem,
    shortfall,
)
from prefect_calibration.drift.rule import Rule
from prefect_calibration.errors import InputError
from prefect_calibration.quality.suite_file import SuiteFile
from prefect_calibration.readings import Profile
from prefect_calibration.sources.source import Source
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.stats.tally import Tally
from prefect_calibration.tasks.reference import why_most_failed
from prefect_calibration.tasks.suite import run_suite
from prefect_calibration.windows import Window


class _Sample:
    """The first windows, as a run would find them."""

    def __init__(self, source: Source, suite: SuiteFile | None) -> None:
        self.source, self.suite = source, suite
        self.profiles: dict[Window, Profile] = {}
        self.segments: dict[str, dict[Window, Tally]] = {}

    def read(self, windows: Sequence[Window]) -> list[Period]:
        """Add these windows. Returns all so far, with what the gate finds."""
        from prefect_calibration.quality.gate import find_problems

        monitor = self.source.monitor
        for batch in self.source.batches(windows):
            for reading in self.source.read(batch):
                self.profiles[reading.window] = reading.profile
                for segment, tally in reading.tallies.items():
                    kept = self.segments.setdefault(segment, {})
                    kept[reading.window] = KINDS[monitor.kind].coarsened(tally)
        problems = find_problems(monitor, self.profiles)
        return [
            Period(window, tally, problems.get(window.start, {}).get(ALL, ()))
            for window, tally in self.segments[ALL].items()
        ]

    def with_suite(self, periods: Sequence[Period]) -> list[Period]:
        """The suite is slow, so it goes beyond the first window only if that one fails."""
        filled = [p.window for p in periods if self.profiles[p.window].predictions]
        failures: dict[Window, list[str]] = {}
        if self.suite and filled:
            failures = run_suite(self.source, self.suite, filled[:1])
            if failures[filled[0]]:
                failures |= run_suite(self.source, self.suite, filled[1:])
        return [replace(p, problems=[*p.problems, *failures.get(p.window, ())]) for p in periods]

    def too_small(self, rule: Rule, periods: Sequence[Period]) -> list[str]:
        """The segments of which these windows hold too little for a reference."""
        sound = [period.window for period in periods if period.is_usable]
        return [
            segment
            for segment, tallies in sorted(self.segments.items())
            if shortfall(rule, [Period(w, tallies[w]) for w in sound if w in tallies])
        ]


def try_reference(
    source: Source, suite: SuiteFile | None, windows: Sequence[Window], first_day: date | None
) -> Iterator[str]:
    """Lines on what the reference holds. Raises if a run would refuse it."""
    monitor, sample = source.monitor, _Sample(source, suite)
    rule = Rule.for_monitor(monitor, segments=1)
    if reference := monitor.reference:
        periods = sample.read([window for window in windows if window.end <= reference.before])
        is_whole = periods[-1].window.end == reference.before
    else:
        periods = _first_that_suffice(sample, rule, windows)
        is_whole = choose_reference(rule, periods) is not None
    periods = sample.with_suite(periods)
    if not reference and (reason := why_most_failed(periods)):
        raise InputError(reason)
    if reference and is_whole and (problem := reference_problem(rule, periods)):
        if first_day and first_day >= periods[0].window.end:
            problem += f" The source's first prediction is from {first_day}."
        raise InputError(why_most_failed(periods) or problem)
    usable = sum(sample.profiles[period.window].usable for period in periods)
    yield (
        f"The first {len(periods):,}, from {periods[0].window.start} before "
        f"{periods[-1].window.end}, hold {usable:,} predictions with an outcome."
    )
    # A wrong event, scale or column passes every check, but shows here.
    if len(pooled := Tally.sum(period.tally for period in periods if period.is_usable)):
        rows = pooled.rows.sum()
        predicted, observed = FAMILIES[monitor.kind].show(
            pooled.prediction @ pooled.rows / rows, pooled.total.sum() / rows
        )
        yield f"On average the model predicts {predicted} where {observed} is observed."
    if not is_whole:
        yield "They do not complete a reference, so nothing will be judged until more arrive."
    elif monitor.segments and (small := sample.too_small(rule, periods)):
        yield f"These segments need a longer reference to be judged: {', '.join(small)}."
    for period in periods:
        yield from (f"The window from {period.window.start}: {text}" for text in period.problems)


def _first_that_suffice(sample: _Sample, rule: Rule, windows: Sequence[Window]) -> list[Period]:
    """Up to the end of the reference that a run would choose, if there is one."""
    least = LEAST_WINDOWS[rule.cadence]
    periods: list[Period] = []
    while len(periods) < len(windows):
        periods = sample.read(windows[len(periods) : max(2 * len(periods), least)])
        if chosen := choose_reference(rule, periods):
            return [period for period in periods if period.window.end <= chosen.end]
        if sum(bool(period.problems) for period in periods) >= least and why_most_failed(periods):
            break
    return periods
