"""What was read from the source for one window. It holds counts and sums, never a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NotRequired, TypedDict

from prefect_calibration.core.faults import (
    FAULTS,
    LEFT_OUT,
    bad_only,
)
from prefect_calibration.core.series import ALL, Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window


@dataclass(frozen=True)
class Profile:
    """The counts that the quality gate looks at.

    Attributes:
        usable: rows with a valid score and a known outcome. The next fields count the others,
            each row under the first fault found.
        untimed: events that `within` cannot place, because their time is missing.
        no_id: rows without an id, where one is needed.
        after_event: scores that were made after their event. They are no fault of the table.
        treated: rows whose outcome someone set out to change. Nor are these.
        zero_weight: rows with a weight, count or exposure of 0. Nor are these.
        over_count: rows with more events than their count.
        no_end, early_end: rows whose follow-up has no end, or one before the prediction.
        passed_over: scores other than the one that `repeats` chooses. They are no predictions.
        labels: with `outcomes.event`, a digest of the label for a non-event.
        segments: for each series but `all`, by name, its predictions and how many have no outcome.
        days: with `missing: no_event`, each day's ordinal, events and expected events.
        segment_faults: `left_out_of` each series but `all` that has such rows.
        at_stake: for each series with bad rows, those whose outcomes it lacks and the events among
            them, then its usable rows and their events.
        out_of_reach: the series in which nobody reached the horizon, with their censored rows.
        pairs: for each challenger, the columns of `stats.paired.Sums`.
        are_classes: every score is 0 or 1.
        is_voided: release 0.1.0 failed it for its bad rows, however few, and that still stands.
    """

    usable: int = 0
    repeated: int = 0
    no_score: int = 0
    bad_score: int = 0
    conflicting: int = 0
    bad_outcome: int = 0
    untimed: int = 0
    after_event: int = 0
    treated: int = 0
    bad_weight: int = 0
    bad_count: int = 0
    bad_exposure: int = 0
    over_count: int = 0
    no_end: int = 0
    early_end: int = 0
    zero_weight: int = 0
    no_outcome: int = 0
    no_id: int = 0
    passed_over: int = 0
    labels: Sequence[str] = ()
    segments: Mapping[str, Sequence[int]] = field(default_factory=dict)
    days: Sequence[Sequence[float]] = ()
    segment_faults: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    at_stake: Mapping[str, Sequence[float]] = field(default_factory=dict)
    out_of_reach: Mapping[str, int] = field(default_factory=dict)
    pairs: Mapping[str, Mapping[str, Sequence[float]]] = field(default_factory=dict)
    are_classes: bool = False
    is_voided: bool = False

    @property
    def predictions(self) -> int:
        return self.usable + self.no_id + sum(getattr(self, fault) for fault in FAULTS)

    def left_out_of(self, name: str) -> dict[str, int]:
        """The rows of a series that were left out, by reason, apart from missing outcomes."""
        if name != ALL:
            return dict(self.segment_faults.get(name, {}))
        return {why: count for why in LEFT_OUT if (count := getattr(self, why))}

    def predictions_in(self, series: Series) -> int:
        return self.predictions if series.name == ALL else self.segments.get(series.name, [0])[0]

    def missing_in(self, series: Series) -> int:
        return self.no_outcome if series.name == ALL else self.segments[series.name][1]

    def complete_in(self, series: Series) -> int:
        """Count the rows that have a valid score and outcome, even if they are not judged."""
        left_out = self.left_out_of(series.name)
        invalid = sum(bad_only(left_out).values()) + left_out.get("zero_weight", 0)
        rows = self.predictions_in(series)
        return rows and rows - self.missing_in(series) - invalid

    @property
    def events(self) -> float:
        """Known only with `missing: no_event`."""
        return sum(events for _, events, _ in self.days)


class FeatureSum(TypedDict):
    """Count, sum and sum of squares of one feature, or of one level's 0/1 indicator."""

    feature: str
    level: str | None
    top: list[float]
    rest: list[float]


class FeatureSums(TypedDict):
    """One window's sums. `too_varied` names features with more than `MAX_LEVELS` values."""

    sums: list[FeatureSum]
    too_varied: list[str]
    segments: NotRequired[dict[str, "FeatureSums"]]


@dataclass(frozen=True)
class Reading:
    """One window: its profile, and the tally of the usable rows of each series."""

    window: Window
    profile: Profile
    tallies: Mapping[Series, Tally]
    features: FeatureSums | None = None


@dataclass(frozen=True)
class Check:
    """The gate's result for one revision of a window.

    Attributes:
        problems: reasons by the name of a series. Those under `all` hold for every one.
        suite: a digest of the user's own suite as it was run, and its failures.
    """

    revision: int
    problems: Mapping[str, Sequence[str]] = field(default_factory=dict)
    suite: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def suite_failures(self) -> list[str]:
        return [failure for failures in self.suite.values() for failure in failures]


@dataclass(frozen=True)
class Extras:
    """The settings that add to a reading, and change nothing that it already holds."""

    segments: frozenset[str]
    features: frozenset[str]
    thresholds: frozenset[float]
    further: frozenset[str] = frozenset()

    def covers(self, wanted: "Extras") -> bool:
        has_columns = self.segments >= wanted.segments and self.features >= wanted.features
        has_columns &= self.further >= wanted.further
        return has_columns and self.thresholds == wanted.thresholds


@dataclass(frozen=True)
class StoredWindow:
    """The current revision of a window, and what was asked for when it was last read.

    `asked` is None while the window is in doubt, and must be read again.
    """

    window: Window
    revision: int
    profile: Profile
    last_read_at: datetime
    asked: Extras | None
