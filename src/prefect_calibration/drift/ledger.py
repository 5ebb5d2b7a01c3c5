"""A segment's incidents and running state, and their way through JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import date
from typing import Any, NamedTuple, Self

from prefect_calibration.drift.records import Incident, Status


class Judgement(NamedTuple):
    """A verdict in the making."""

    status: Status
    reasons: list[str]
    details: dict[str, Any]


@dataclass
class Ledger:
    """What one segment has on record.

    Attributes:
        open: by kind, or by `limit:METRIC`.
        notes: JSON that each check keeps between windows. Values are replaced, never changed.
    """

    segment: str
    open: dict[str, Incident] = field(default_factory=dict)
    closed: list[Incident] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def recall(cls, segment: str, memory: Mapping[str, Any]) -> Self:
        ledger = cls(segment, notes=dict(memory.get("notes", {})))
        for key, kept in memory.get("open", {}).items():
            dates = {name: date.fromisoformat(kept[name]) for name in ("opened", "since")}
            ledger.open[key] = Incident(**{**kept, **dates})
        return ledger

    def memory(self) -> dict[str, Any]:
        kept = {
            key: {part.name: getattr(incident, part.name) for part in fields(incident)}
            | {"opened": incident.opened.isoformat(), "since": incident.since.isoformat()}
            for key, incident in self.open.items()
        }
        return {"open": kept, "notes": dict(self.notes)}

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
