"""All the versions of a monitor's map, and which was live when. It is only ever added to."""

from dataclasses import dataclass, field, replace
from datetime import date
from typing import NamedTuple

from prefect_calibration.recalibration.map import Recalibration, Scale
from prefect_calibration.recalibration.versions import Change, Logged, Version


class Switch(NamedTuple):
    """From `day` on `version` is live, or no map is."""

    day: date
    version: Version | None
    logged: Logged | None


@dataclass
class Register:
    """Every version, oldest first.

    Attributes:
        scale: of the monitor's predictions.
        changes: of all versions, in the order in which they were made.
        examined: the start of the last window that has been looked at.
        note: what is being waited for, or why nothing was proposed.
    """

    scale: Scale = "probability"
    versions: list[Version] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    examined: date | None = None
    note: str | None = None

    def __getitem__(self, number: int) -> Version:
        return self.versions[number - 1]

    def record(self, change: Change) -> None:
        self.changes.append(change)
        version = self[change.version]
        self.versions[change.version - 1] = replace(version, changes=(*version.changes, change))

    @property
    def active(self) -> Version | None:
        return next((version for version in self.versions if version.state == "active"), None)

    @property
    def candidate(self) -> Version | None:
        """The version in the shadow or ready. There is at most one."""
        return next((v for v in self.versions if v.state in ("shadow", "ready")), None)

    @property
    def switches(self) -> list[Switch]:
        """The days on which the live map changed. Of several changes on a day, the last counts."""
        by_day = {}
        for change in self.changes:
            if change.state == "active":
                by_day[change.day] = Switch(change.day, self[change.version], change.logged)
            elif change.state == "retired":
                by_day[change.day] = Switch(change.day, None, None)
        switches = [Switch(date.min, None, None)]
        for switch in by_day.values():
            if switch.version is not switches[-1].version or switch.logged != switches[-1].logged:
                switches.append(switch)
        return switches[1:]

    def live_on(self, day: date) -> Version | None:
        return next((s.version for s in reversed(self.switches) if s.day <= day), None)

    def active_map(self, on: date | None = None) -> Recalibration:
        """The map that is live now, or was on a day. With none, one that changes nothing."""
        version = self.live_on(on or date.max)
        return version.map if version else Recalibration(scale=self.scale)
