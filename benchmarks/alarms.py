"""The study of the alarm rule: false alarms and delays, as Markdown tables.

python -m benchmarks.alarms [PART...] [--runs 500] [--drift-runs 200] [--seed 2093]
"""

import argparse
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from zlib import crc32

import numpy as np

from benchmarks import scenarios
from benchmarks.plain_rules import PLAIN_RULES, cusum
from benchmarks.scenarios import Scenario, as_periods, calendar, draw, model_incidents
from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.series import ALL, OVERALL, Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.detectors.run import judge_timeline
from prefect_calibration.recalibration.guardrails import alternative_explanation, may_be_treatment
from prefect_calibration.timeline.periods import (
    MIN_REFERENCE_WINDOWS,
    Reference,
    SegmentTimelines,
    Timeline,
)

SIZES = (200, 2_000, 100_000)
Stream = dict[str, Floats]


def streams(scenario: Scenario, rows: int, runs: int, seed: int) -> Iterator[Stream]:
    rng = np.random.default_rng([seed, rows, crc32(scenario.name.encode())])
    return (draw(scenario, rows, rng) for _ in range(runs))


def incidents(scenario: Scenario, stream: Stream) -> list[Incident]:
    """What the product's rule, with its defaults, finds about calibration in every segment."""
    return [found for each in timelines_of(scenario, stream) for found in model_incidents(each)]


def timelines_of(scenario: Scenario, stream: Stream) -> list[Timeline]:
    """The timeline of every segment, with `all` first."""
    newcomers = [calendar(scenario).windows[scenario.reference].start] * scenario.late
    rule = AlarmRule(scenario.kind, scenario.cadence, segments=len(stream) - len(newcomers))
    rule, timelines = replace(rule, new_segment_days=newcomers, thresholds=(0.1, 0.2)), {}
    every = [OVERALL if name == ALL else Series.of(*name.split("=")) for name in stream]
    segments = SegmentTimelines(every, timelines.__getitem__)
    for series, cells in zip(every, stream.values(), strict=True):
        periods = as_periods(scenario, cells)
        reference = Reference(periods[: scenario.reference])
        if not reference.periods:
            reference = Reference(kind="stated", scaling_periods=periods[:1])
        later = periods[scenario.reference :]
        if scenario.validation:
            undated = replace(periods[0], tally=periods[0].tally.without_days())
            stand_in = later[: MIN_REFERENCE_WINDOWS[scenario.cadence]]
            reference = Reference([undated], stand_in_periods=stand_in, is_undated=True)
        timelines[series] = Timeline(rule, series, reference, later, group=segments)
    return list(timelines.values())


def by_window(scenario: Scenario, stream: Stream) -> Floats:
    return np.add.reduceat(stream[ALL], calendar(scenario).firsts, axis=1)


def false_alarms(
    scenario: Scenario, rows: int, runs: int, seed: int, *, plain: bool = False, kind: str = ""
) -> Floats:
    """The share of runs with an incident (of `kind`, if given); then the plain rules' shares."""
    alarms = []
    for stream in streams(scenario, rows, runs, seed):
        alarm = [any(kind in ("", found.kind) for found in incidents(scenario, stream))]
        if plain:
            counts = by_window(scenario, stream)
            alarm += [rule(*counts, scenario.reference).any() for rule in PLAIN_RULES.values()]
        alarms.append(alarm)
    return np.mean(alarms, axis=0)


def delays(
    scenario: Scenario, rows: int, runs: int, seed: int, kind: str = "drift"
) -> tuple[float, float]:
    """The median windows from the change to its incident, where 1 is the first window
    affected; and the share of those incidents that close though the drift goes on.

    Runs with an incident before the change are left out.
    """
    starts = [window.start for window in calendar(scenario).windows]
    starts = starts[scenario.reference + scenario.quiet :]
    segment = "site=0" if scenario.segments else ALL
    waits, closed = [], []
    for stream in streams(scenario, rows, runs, seed):
        found = [
            i for i in incidents(scenario, stream) if i.segment == segment and kind in ("", i.kind)
        ]
        if not found:
            waits.append(np.inf)
        elif found[0].opened >= starts[0]:
            waits.append(starts.index(found[0].opened) + 1)
            closed.append(found[0].closed is not None)
    return _median(waits), float(np.mean(closed or [0]))


def limit(scenario: Scenario, rows: int, runs: int, seed: int) -> float:
    """The median delay of a CUSUM that knows both curves, at 5% false alarms a year."""
    calm = Scenario(f"Calm beside {scenario.name}", batch=True)
    peaks = [cusum(scenario, *by_window(calm, s)).max() for s in streams(calm, rows, 1000, seed)]
    threshold, waits = max(np.quantile(peaks, 0.95), 0), []
    for stream in streams(scenario, rows, runs, seed):
        flags = cusum(scenario, *by_window(scenario, stream)) > threshold
        if not flags[: scenario.quiet].any():
            waits.append(flags.argmax() + 1 - scenario.quiet if flags.any() else np.inf)
    return _median(waits)


def _median(waits: Sequence[float]) -> float:
    return float(np.quantile(waits, 0.5, method="higher"))


def _percent(shares: Iterable[float], digits: int = 1) -> str:
    return " / ".join(f"{100 * share:.{digits}f}" for share in shares)


def _delay(scenario: Scenario, wait: float) -> str:
    return f"{wait:.0f}" if wait < np.inf else f"over {scenario.checks - scenario.quiet}"


def _table(title: str, *header: str) -> None:
    print(f"\n## {title}\n")
    _row(*header)
    print("|---" * len(header) + "|")


def _row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def study_false_alarms(runs: int, seed: int) -> None:
    title = "False alarms in a year, in percent, at 200 / 2,000 / 100,000 rows a window"
    _table(title, "Truth", "This rule", *PLAIN_RULES)
    for scenario in scenarios.DRIFT_FREE:
        shares = np.array([false_alarms(scenario, n, runs, seed, plain=True) for n in SIZES]).T
        _row(scenario.name, _percent(shares[0]), *(_percent(plain, 0) for plain in shares[1:]))
    _table("Other drift-free cases", "Truth", "This rule")
    for scenario in scenarios.DRIFT_FREE_CASES:
        _row(scenario.name, _percent(false_alarms(scenario, n, runs, seed)[0] for n in SIZES))


def study_hard_cases(runs: int, seed: int) -> None:
    _table("Other cadences", "Truth", "Rows a window", "This rule")
    for scenario, rows in scenarios.CADENCES:
        _row(scenario.name, f"{rows:,}", _percent(false_alarms(scenario, rows, runs, seed)))
    for title, cases, kind in (
        ("Wrong from the start: `drift` only", scenarios.WRONG_FROM_THE_START, "drift"),
        ("Where the rule fails", scenarios.HARD_CASES, ""),
    ):
        _table(title, "Truth", "This rule")
        for scenario in cases:
            shares = [false_alarms(scenario, n, runs, seed, kind=kind)[0] for n in SIZES]
            _row(scenario.name, _percent(shares))


def study_delays(runs: int, seed: int) -> None:
    sizes = [f"{rows:,} rows" for rows in SIZES]
    _table("Median delay in windows (and the limit)", "Drift", *sizes, "Closed too early, %")
    for scenario in scenarios.DRIFTS + scenarios.DRIFT_CASES:
        waits, closed = zip(*(delays(scenario, rows, runs, seed) for rows in SIZES), strict=True)
        cells = [_delay(scenario, wait) for wait in waits]
        if scenario in scenarios.DRIFTS:
            limits = (_delay(scenario, limit(scenario, rows, runs, seed)) for rows in SIZES)
            cells = [f"{cell} ({best})" for cell, best in zip(cells, limits, strict=True)]
        _row(scenario.name, *cells, _percent(closed))


def study_populations(runs: int, seed: int) -> None:
    _table("False alarms on real populations", "Truth", "Rows a window", "This rule")
    for scenario, sizes in scenarios.POPULATIONS:
        shares = [false_alarms(scenario, rows, runs, seed)[0] for rows in sizes or SIZES]
        _row(scenario.name, " / ".join(f"{rows:,}" for rows in sizes or SIZES), _percent(shares))


def study_population_delays(runs: int, seed: int) -> None:
    _table("Median windows to an incident of either kind", "Fault", "Rows a window", "Delay")
    for scenario, sizes in scenarios.POPULATION_DRIFTS:
        waits = [delays(scenario, rows, runs // 2, seed, kind="")[0] for rows in sizes or SIZES]
        named = " / ".join(f"{rows:,}" for rows in sizes or SIZES)
        _row(scenario.name, named, " / ".join(_delay(scenario, wait) for wait in waits))


def study_validation_sets(runs: int, seed: int) -> None:
    _table("False alarms with a validation set as the reference", "Truth", "This rule")
    for scenario in scenarios.VALIDATION_SETS:
        _row(scenario.name, _percent(false_alarms(scenario, n, runs, seed)[0] for n in SIZES))
    _table("Median windows to an incident of either kind", "Fault", "Delay")
    for scenario in scenarios.VALIDATION_DRIFTS:
        waits = [delays(scenario, rows, runs // 5, seed, kind="")[0] for rows in SIZES]
        _row(scenario.name, " / ".join(_delay(scenario, wait) for wait in waits))


def study_statuses(runs: int, seed: int) -> None:
    shown = ("ok", "inconclusive", "watch", "too_few_events")
    _table("The status at the end of a drift-free year, in percent", "Truth", "Rows", *shown)
    cases = [(scenario, (50, *SIZES)) for scenario in (scenarios.DRIFT_FREE[i] for i in (0, 3))]
    for scenario, sizes in (*cases, scenarios.POPULATIONS[0]):
        for rows in sizes:
            last = [
                judge_timeline(timelines_of(scenario, stream)[0])[0][-1].status
                for stream in streams(scenario, rows, runs, seed)
            ]
            shares = (_percent([last.count(status) / runs], 0) for status in shown)
            _row(scenario.name, f"{rows:,}", *shares)


def named_segments(rows: int, runs: int, seed: int, *, second: bool) -> Floats:
    """The shares of runs in which the guilty hospital, race=0, and any other segment opens."""
    rng, shares = np.random.default_rng([seed, rows, second]), []
    for _ in range(runs):
        found = incidents(scenarios.HOSPITALS, scenarios.draw_hospitals(rows, rng, second=second))
        names = {each.segment for each in found} - {ALL}
        shares.append(["site=0" in names, "race=0" in names, bool(names - {"site=0", "race=0"})])
    return np.mean(shares, axis=0)


def doubted_candidates(scenario: Scenario, rows: int, runs: int, seed: int) -> list[float]:
    """Return the shares of runs whose candidate is declined, and is kept on trial.

    Each candidate is judged on `rows` rows from after the change.
    """
    found = []
    for stream in streams(replace(scenario, reference=0, quiet=0), rows // 52, runs, seed):
        periods = as_periods(replace(scenario, reference=0, quiet=0), stream[ALL])
        tally = Tally.sum(period.tally for period in periods)
        asked = AlarmRule().family, tally, (0.1, 0.2)
        is_declined = bool(alternative_explanation(*asked))
        found.append((is_declined, not is_declined and may_be_treatment(*asked)))
    return list(np.mean(found, axis=0))


def study_causes(runs: int, seed: int) -> None:
    header = "site=0 opens", "race=0 opens", "Another segment opens"
    _table("Whose fault, in percent, at 2,000 / 100,000 rows a window", "Truth", *header)
    for name, second in (("x + 0.7 in site=0", False), ("And + 0.7 in race=0", True)):
        shares = [named_segments(rows, runs // 2, seed, second=second) for rows in SIZES[1:]]
        _row(name, *(_percent(pair, 0) for pair in zip(*shares, strict=True)))


def study_treatment(runs: int, seed: int) -> None:
    _table("Maps, in percent, on 3,000 / 6,000 / 30,000 rows", "Truth", "Declined", "Kept on trial")
    for scenario in scenarios.CAUSES:
        shares = [doubted_candidates(scenario, rows, runs, seed) for rows in (3000, 6000, 30_000)]
        _row(scenario.name, *(_percent(each, 0) for each in zip(*shares, strict=True)))


PARTS = {
    "delays": (study_delays, True),
    "false-alarms": (study_false_alarms, False),
    "hard-cases": (study_hard_cases, False),
    "populations": (study_populations, False),
    "population-delays": (study_population_delays, True),
    "validation-sets": (study_validation_sets, False),
    "statuses": (study_statuses, True),
    "causes": (study_causes, True),
    "treatment": (study_treatment, True),
}
"""Each with whether it uses the smaller number of runs."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500, help="for each drift-free cell")
    parser.add_argument("--drift-runs", type=int, default=200, help="for each cell with drift")
    parser.add_argument("--seed", type=int, default=2093)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    options = parser.parse_args()
    for part in options.parts or PARTS:
        study, is_short = PARTS[part]
        study(options.drift_runs if is_short else options.runs, options.seed)
    print(f"\n{time.process_time() / 60:.1f} CPU-minutes")


if __name__ == "__main__":
    main()
