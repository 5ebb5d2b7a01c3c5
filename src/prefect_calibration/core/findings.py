"""What people are told, and what they have yet to be told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from prefect_calibration.core.assessment import Assessment
from prefect_calibration.core.plain import Moment
from prefect_calibration.core.verdicts import Incident

Event = Literal["opened", "closed", "ready", "noted", "failed", "recovered"]

MONITOR = "monitor"
"""The topic of the monitor's own failures."""


@dataclass(frozen=True)
class Finding:
    """One piece of news.

    Attributes:
        topic: what it is about; an incident's opening and closing share one.
        details: JSON. `text` says it in sentences; an incident adds its own fields.
        is_correction: it puts right what was said, and reports nothing that has just happened.
    """

    topic: str
    event: Event
    details: Mapping[str, Any]
    is_correction: bool = False

    @property
    def subject(self) -> str:
        """The word for it in a destination's `when`: an incident's kind, `ready` or `failed`."""
        return "failed" if self.topic == MONITOR else str(self.details.get("kind", "ready"))

    @property
    def text(self) -> str:
        return str(self.details["text"])

    @property
    def segment(self) -> str | None:
        """The name of the series that it is about. A failure of the monitor has none."""
        return self.details.get("segment")

    @cached_property
    def incident(self) -> Incident | None:
        """The incident that it is about, as that stood at the time."""
        return Incident.from_dict(self.details) if "opened" in self.details else None

    @property
    def is_ending(self) -> bool:
        return self.event in ("closed", "recovered")

    def to_dict(self) -> dict[str, Any]:
        return {**self.details, "topic": self.topic, "event": self.event}


@dataclass(frozen=True)
class Alert:
    """The findings of one run, and where they left the monitor. `created_at` is UTC."""

    id: str
    created_at: Moment
    findings: Sequence[Finding]
    assessment: Assessment | None = None


@dataclass(frozen=True)
class Waiting:
    """An alert that a destination has yet to get. Findings of a killed run have no id yet."""

    alert_id: str | None
    created_at: Moment
    destination: str
    attempts: int = 0
    last_error: str | None = None

    @property
    def sentence(self) -> str:
        tried = f": {self.last_error} Attempts: {self.attempts}." if self.last_error else "."
        when = f"{self.created_at:%Y-%m-%d %H:%M} UTC"
        return f"The alert of {when} is waiting for {self.destination}{tried}"
