"""The protocol that every detector follows, on mature windows and on recent days."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, Self, TypeVar

from prefect_calibration.core.evidence import Ending, Evidence
from prefect_calibration.core.verdicts import Detection, Incident, IncidentKind
from prefect_calibration.incidents.ledger import Ledger
from prefect_calibration.timeline.periods import Timeline

T = TypeVar("T", bound=Timeline)

POOL_FROM = "pool_from"
"""The key in a series' state for the first day that a look-back may reach."""


class Detector(ABC, Generic[T]):
    """Looks for one kind of problem in one series.

    On a `Timeline` of mature windows, `check` is called for each window in turn, and what it
    returns becomes the window's verdict. On a `DailyTimeline` it is called once in each run, for
    the latest day. A detector must not look at any period after the one that it checks.

    Attributes:
        state: JSON that a series' detectors keep from one window to the next, and between runs.
            Replace its values, and never change one in place. On recent days it is not kept.
    """

    def __init__(self, timeline: T, ledger: Ledger, state: dict[str, Any] | None = None) -> None:
        self.timeline, self.ledger = timeline, ledger
        self.rule, self.series = timeline.rule, timeline.series
        self.state = {} if state is None else state

    @abstractmethod
    def check(self, now: int) -> list[Detection]:
        """Test the periods up to the index `now`, open or close incidents, and return the evidence.

        Return an empty list to leave the verdict to the other detectors.
        """

    @classmethod
    def attribute(cls, found: Mapping[Self, list[Detection]], now: int) -> None:
        """Open incidents in the segments that own a problem, once all of them have been checked.

        A problem in one segment also shows in `all`, and in the segments of other columns. A
        detector of recent days can therefore leave the opening to this method.
        """

    def incident(self, subject: str) -> Incident | None:
        """Return the series' open incident on a subject, which is an indicator or a kind."""
        return self.ledger.get(self.series.name, subject)

    def open(self, now: int, kind: IncidentKind, evidence: Evidence) -> None:
        """Open an incident in the period `now`, unless one is already open on that subject."""
        self.ledger.open(self.series.name, kind, evidence, self.timeline.start_of(now))

    def close(self, now: int, subject: str, ending: Ending | None = None, **figures: Any) -> None:
        """Close the incident on a subject in the period `now`, if one is open."""
        if incident := self.incident(subject):
            self.ledger.close(incident, self.timeline.start_of(now), ending or Ending(), **figures)
