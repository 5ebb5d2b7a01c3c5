"""What was read from the source for one window. It holds counts and sums, never a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from prefect_calibration.stats.features import FeatureSums
from prefect_calibration.stats.tally import Tally
from prefect_calibration.windows import Window


@dataclass(frozen=True)
class Profile:
    """The counts that the quality gate looks at.

    Attributes:
        usable: rows with a valid score and a known outcome. The next seven count the others,
            each row under the first fault found.
        untimed: events that `within` cannot place, because their time is missing.
        no_id: rows without an id, where one is needed.
        labels: with `outcomes.event`, the other labels seen.
        segments: for each segment, its predictions and how many have no outcome.
        days: with `missing: no_event`, each day's ordinal, events and expected events.
    """

    usable: int = 0
    repeated: int = 0
    no_score: int = 0
    bad_score: int = 0
    conflicting: int = 0
    bad_outcome: int = 0
    untimed: int = 0
    no_outcome: int = 0
    no_id: int = 0
    labels: Sequence[str] = ()
    segments: Mapping[str, Sequence[int]] = field(default_factory=dict)
    days: Sequence[Sequence[float]] = ()

    @property
    def predictions(self) -> int:
        return self.usable + self.no_id + sum(getattr(self, fault) for fault in FAULTS)

    @property
    def events(self) -> float:
        """Known only with `missing: no_event`."""
        return sum(events for _, events, _ in self.days)


FAULTS = (
    "repeated",
    "no_score",
    "bad_score",
    "conflicting",
    "bad_outcome",
    "untimed",
    "no_outcome",
)


@dataclass(frozen=True)
class Reading:
    """One window: its profile, and the tally of the usable rows of each segment."""

    window: Window
    profile: Profile
    tallies: Mapping[str, Tally]
    features: FeatureSums | None = None


@dataclass(frozen=True)
class Check:
    """The gate's result for one revision of a window.

    Attributes:
        problems: reasons by segment. Those under `all` hold for every segment.
        suite: a digest of the user's own suite as it was run, and its failures.
    """

    revision: int
    problems: Mapping[str, Sequence[str]] = field(default_factory=dict)
    suite: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def suite_failures(self) -> list[str]:
        return [failure for failures in self.suite.values() for failure in failures]
