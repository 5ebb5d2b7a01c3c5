"""What a detector is, and what the detectors of one series remember between windows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, NamedTuple, Self

from prefect_calibration.core.plain import from_plain, to_plain
from prefect_calibration.core.verdicts import Call, Incident
from prefect_calibration.drift.case import Case
from prefect_calibration.drift.population import Population
from prefect_calibration.text.figures import window_name

POOL_FROM = "pool_from"
"""The note that holds the first day which look-backs may reach."""
_GIVEN_BY_THE_STORE = {"id", "found_at", "withdrawn", "acknowledged"}


class Judgement(NamedTuple):
    """A verdict in the making."""

    status: Call
    reasons: list[str]
    details: dict[str, Any]


@dataclass
class Memory:
    """What one series has on record.

    Attributes:
        open: by kind, or by `limit:METRIC`.
        notes: JSON that each detector keeps between windows. Values are replaced, never changed.
    """

    segment: str
    open: dict[str, Incident] = field(default_factory=dict)
    closed: list[Incident] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def recall(cls, segment: str, plain: Mapping[str, Any]) -> Self:
        opened = {key: from_plain(Incident, kept) for key, kept in plain.get("open", {}).items()}
        return cls(segment, opened, notes=dict(plain.get("notes", {})))

    def kept(self) -> dict[str, Any]:
        """JSON from which `recall` goes on."""
        opened = {key: to_plain(each, _GIVEN_BY_THE_STORE) for key, each in self.open.items()}
        return {"open": opened, "notes": dict(self.notes)}

    def close(self, key: str, day: date, ending: str) -> None:
        """Close the incident under `key`, if one is open, and forget its note."""
        self.notes.pop(key, None)
        if key in self.open:
            self.closed.append(replace(self.open.pop(key), closed=day, ending=ending))

    @property
    def incidents(self) -> list[Incident]:
        """All of them, oldest first."""
        every = [*self.closed, *self.open.values()]
        return sorted(every, key=lambda incident: (incident.opened, incident.topic))


class Detector(ABC):
    """Looks for one sort of fault. Whatever it must remember between runs goes in `memory`."""

    def __init__(self, case: Case, memory: Memory, population: Population | None = None) -> None:
        self.case, self.rule, self.memory = case, case.rule, memory
        self.population = population or Population([case.series], lambda _: case)

    @abstractmethod
    def step(self, now: int, so_far: Judgement) -> Judgement:
        """Open and close incidents at the period `now`, and add to what earlier detectors said."""

    def _name(self, day: date) -> str:
        return window_name(day, self.rule.cadence)
