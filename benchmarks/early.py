"""The study of `early` and `shift`: false incidents and delays, as Markdown tables.

python -m benchmarks.early [false] [validation] [delays] [--runs 100] [--seed 2093]

Days are simulated as sums, and put before the product's rules on every day of a year.
"""

import argparse
import time
from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np
from scipy.special import expit, ndtr, ndtri

from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.window_data import ABOVE_BIN, BELOW_BIN, MISSING_BIN
from prefect_calibration.engine.recent_references import STAND_IN_DAYS
from prefect_calibration.families import FAMILIES
from prefect_calibration.stats.arrivals import Cohorts, EventCountTest, recording_lag
from prefect_calibration.stats.stability import LARGE_PSI, LOOK_BACKS, PsiTest, psi
from prefect_calibration.timeline.days import EventProfile

BINARY = FAMILIES["binary"]
REFERENCE, YEAR, LAG, FEATURES = 84, 365, 2, 10
CELLS = 40
ODD = (MISSING_BIN, BELOW_BIN, ABOVE_BIN)
_CUTS = ndtri(np.linspace(0, 1, CELLS + 1))
_LOGITS = -2.6 + 1.1 * ndtri((np.arange(CELLS) + 0.5) / CELLS)
"""They give an event rate of 10%."""


@dataclass(frozen=True)
class Scenario:
    """Shocks and changes of mix are in logits and in SDs of the scores.

    Attributes:
        shock, memory: the SD of each day's error of level, and its correlation with the day before.
        mix_shock: the SD of each day's change of mix, in the scores and in every feature.
        mix: a lasting change of mix after the reference. High risks then have their events sooner.
        season: the size of a yearly wave in the mix.
        has_weekends: a third of the rows, sicker by 0.4 SD, and no event is dated on one.
        slow_feed: from mid-year, this share of events takes 20 days longer to be recorded.
        change: of the level, for the predictions from the first day that is watched.
        is_even: events come evenly over the horizon. Otherwise half come in its first third.
        sizes: the SD of the log of each event's amount. The tolerance is then a rate's, of 5%.
    """

    name: str
    rows: int = 2_000
    horizon: int = 30
    shock: float = 0.0
    memory: float = 0.0
    mix_shock: float = 0.0
    mix: float = 0.0
    season: float = 0.0
    has_weekends: bool = False
    slow_feed: float = 0.0
    change: float = 0.0
    is_even: bool = False
    sizes: float = 0.0

    @property
    def start(self) -> int:
        """The first day that is watched: the reference is then mature."""
        return REFERENCE + self.horizon + LAG


_ALL = {"shock": 0.15, "mix_shock": 0.1, "mix": 0.3, "has_weekends": True}
UNCHANGED = [
    Scenario("Calm"),
    Scenario("Day shocks of 0.25", shock=0.25, mix_shock=0.2),
    Scenario("Shocks of 0.15 that last for days", shock=0.15, memory=0.7, mix_shock=0.1),
    Scenario("Weekdays", has_weekends=True),
    Scenario("Case mix moves by 0.4 SD", mix=0.4),
    Scenario("Case mix has seasons of 0.2 SD", season=0.2),
    Scenario("The whole feed slows by 20 days", slow_feed=1.0),
    Scenario("Half of the feed slows by 20 days", slow_feed=0.5),
    Scenario("Shocks, weekdays and case mix", **_ALL),
    Scenario("The same, 200 rows a week", rows=200, **_ALL),
    Scenario("The same, 100,000 rows a week", rows=100_000, **_ALL),
    Scenario("The same, 1-year outcome", horizon=365, **_ALL),
    Scenario("Calm, with claims of lognormal size, sigma 1.5", sizes=1.5),
]


class Stream:
    """The reference, and a year after it has matured."""

    def __init__(self, scenario: Scenario, rng: np.random.Generator) -> None:
        self.scenario, self.rng = scenario, rng
        days = self.days = np.arange(scenario.start + YEAR)
        is_weekend = (days % 7 >= 5) & scenario.has_weekends
        volume = np.where(is_weekend, 1 / 3, 1)
        self.rows = rng.poisson(scenario.rows / 7 * volume / volume.mean())
        self.mix = scenario.mix * (days >= scenario.start + 30) + 0.4 * is_weekend
        self.mix += scenario.season * np.sin(2 * np.pi * (days / YEAR + rng.random()))
        self.cells = self._drawn(_CUTS)
        shocks = rng.normal(0, scenario.shock, len(days))
        for day in days[1:]:
            kept = scenario.memory
            shocks[day] = kept * shocks[day - 1] + np.sqrt(1 - kept**2) * shocks[day]
        level = shocks + scenario.change * (days >= scenario.start)
        self.totals = rng.binomial(self.cells, expit(_LOGITS + level[:, None]))

    def _drawn(self, cuts: Floats) -> Floats:
        mix = self.mix + self.rng.normal(0, self.scenario.mix_shock, len(self.days))
        return self.rng.multinomial(self.rows, np.diff(ndtr(cuts - mix[:, None])))

    def feature(self) -> Floats:
        """Counts by day and bin. Two rows in a hundred are missing."""
        cuts = ndtri([0, 4e-4, *np.arange(1, 10) / 10, 1 - 4e-4, 1])
        counts = self._drawn(cuts)
        missing = self.rng.binomial(counts, 0.02)
        counts -= missing
        return np.column_stack([missing.sum(1), counts[:, [0, -1]], counts[:, 1:-1]]).astype(float)

    def events(self) -> tuple[Floats, Floats]:
        """Cells as `Cohorts` takes them, in the order scored, and the day each could be seen."""
        scenario, rng = self.scenario, self.rng
        ages = (np.arange(scenario.horizon) + 0.5) / scenario.horizon
        counts = np.zeros((len(self.days), scenario.horizon), dtype=int)
        for half, pace in zip(np.hsplit(self.totals, [CELLS - 4]), (1.3, 1.9), strict=True):
            chances = np.exp(-ages * pace * (not scenario.is_even))
            counts += rng.multinomial(half.sum(1), chances / chances.sum())
        scored, age = np.nonzero(counts)
        happened, count = scored + age, counts[scored, age]
        if scenario.has_weekends:
            happened += np.array([0, 0, 0, 0, 0, 2, 1])[happened % 7]
        is_slowed = happened >= scenario.start + YEAR // 2
        slow = rng.binomial(count, scenario.slow_feed * is_slowed)
        counts = np.column_stack([count - slow, slow]).ravel()
        sums = [counts, counts]
        if scenario.sizes:
            cell = np.repeat(np.arange(len(counts)), counts)
            sizes = rng.lognormal(0, scenario.sizes, len(cell))
            sums = [np.bincount(cell, sizes**power, len(counts)) for power in (1, 2)]
        cells = np.column_stack([scored.repeat(2), happened.repeat(2), *sums, counts]).astype(float)
        seen = cells[:, 1] + LAG + np.tile([0, 20], len(scored))
        return cells[cells[:, 2] > 0], seen[cells[:, 2] > 0]


def first_warning(stream: Stream) -> int | None:
    """The days from the first that is watched to the run that opens `early`."""
    scenario, (events, seen) = stream.scenario, stream.events()
    every = Tally.of(
        np.tile(expit(_LOGITS), len(stream.days)),
        stream.totals.ravel(),
        rows=stream.cells.ravel(),
        day=np.repeat(stream.days, CELLS),
    )
    every = every[every.rows > 0]
    reference, own = every[every.day < REFERENCE], events[events[:, 0] < REFERENCE]
    if not (
        habit := EventProfile.estimate(
            BINARY, reference, reference, own, scenario.horizon + LAG + 1
        )
    ):
        return None
    usual = BINARY.recalibrated(every, habit.line)
    expected = np.bincount(every.day, usual.expected, len(stream.days))
    tolerance = 0.2 * (1 - usual.expected @ usual.prediction / usual.expected.sum())
    tolerance = 0.05 if scenario.sizes else tolerance
    for today in range(scenario.start + 1, len(stream.days) + 1):
        # The oldest day of the oldest week that is not yet mature.
        first = max((today - scenario.horizon - LAG) // 7 * 7, REFERENCE)
        kept = max(min(first, today - 63), REFERENCE)
        part = slice(*events[:, 0].searchsorted([kept, today]))
        cohorts = Cohorts(kept, expected[kept:today], events[part][seen[part] < today])
        cohorts = cohorts.rescaled(habit.unit)
        is_new = (seen[part] < today) & (seen[part] >= today - 7)
        lag = recording_lag((seen[part] - events[part, 1])[is_new], events[part, 4][is_new])
        arrivals = EventCountTest(habit.timing, cohorts, today - max(lag, LAG))
        if arrivals.strongest_warning(TUNING.early_share * 0.05, tolerance, first - kept):
            return today - scenario.start
    return None


def has_shift(stream: Stream, validation_rows: int = 0) -> bool:
    """With `validation_rows`, the reference is an undated set with the mix of the first days."""
    scores = stream.cells.reshape(len(stream.days), 10, -1).sum(2).astype(float)
    for counts, odd in [(scores, ()), *((stream.feature(), ODD) for _ in range(FEATURES))]:
        usual, sums = PsiTest(counts[:REFERENCE], odd), counts.cumsum(0)
        days = stream.days[stream.scenario.start :]
        if validation_rows:
            undated = stream.rng.multinomial(validation_rows, usual.total / usual.total.sum(), 1)
            usual, days = PsiTest(undated, odd), stream.days[REFERENCE + 1 :][:YEAR]
        starts = [np.maximum(days - length, REFERENCE - 1) for length in LOOK_BACKS[1:]]
        pooled = np.array([sums[days] - sums[start] for start in starts])
        shares = pooled[..., list(odd)].max(-1, initial=0) / np.maximum(pooled.sum(-1), 1)
        # The rule needs one of these, and they can be reckoned for all days at once.
        could = (
            (psi(pooled, usual.total) >= LARGE_PSI) | (shares >= TUNING.shift_invalid_share)
        ).any(0)
        for day in days[could]:
            live = counts[REFERENCE : day + 1]
            test = PsiTest(usual.counts, odd, live[STAND_IN_DAYS]) if validation_rows else usual
            if test.find_shift(live):
                return True
    return False


def streams(scenario: Scenario, runs: int, seed: int) -> list[Stream]:
    rng = np.random.default_rng([seed, crc32(repr(scenario).encode())])
    return [Stream(scenario, rng) for _ in range(runs)]


def false_incidents(runs: int, seed: int) -> None:
    print("| Nothing has drifted | `early` | `shift` | Either |\n|---|---|---|---|")
    every = []
    for scenario in UNCHANGED:
        found = np.array(
            [(first_warning(s) is not None, has_shift(s)) for s in streams(scenario, runs, seed)]
        )
        every.append(found)
        _print_shares(scenario.name, found)
    _print_shares(f"All {runs * len(UNCHANGED):,} years", np.vstack(every))


def false_shifts_from_validation(runs: int, seed: int) -> None:
    print("| Nothing has drifted | `shift`, with a validation set of 2,000 rows |\n|---|---|")
    # These scenarios differ from a calm one only in their outcomes.
    for scenario in (each for each in UNCHANGED if not (each.slow_feed or each.sizes)):
        share = np.mean([has_shift(each, 2_000) for each in streams(scenario, runs, seed)])
        print(f"| {scenario.name} | {share:.1%} |", flush=True)


def _print_shares(name: str, found: Floats) -> None:
    shares = (*found.mean(0), found.any(1).mean())
    print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


def delays(runs: int, seed: int) -> None:
    print("| Horizon | Rows a week | Stream | +0.5 | -0.5 |\n|---|---|---|---|---|")
    for horizon in (30, 365):
        for scenario in (
            Scenario("Calm"),
            Scenario("Calm; events come evenly", is_even=True),
            Scenario("Shocks, weekdays and case mix", **_ALL),
            Scenario("Calm", rows=100_000),
        ):
            medians = [
                np.median([first_warning(s) or np.inf for s in streams(changed, runs, seed)])
                for change in (0.5, -0.5)
                for changed in [replace(scenario, horizon=horizon, change=change)]
            ]
            shown = " | ".join(f"{median:.0f}" for median in medians)
            print(f"| {horizon} days | {scenario.rows:,} | {scenario.name} | {shown} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["false", "validation", "delays"])
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=2093)
    options = parser.parse_args()
    parts = {"false": false_incidents, "validation": false_shifts_from_validation, "delays": delays}
    for part in options.parts:
        parts[part](options.runs, options.seed)
        print()
    print(f"{time.process_time():.0f} CPU-seconds")


if __name__ == "__main__":
    main()
