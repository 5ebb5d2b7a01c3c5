"""What the detectors of recent days are given, and the incidents that they open and end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any

from prefect_calibration.config import Monitor
from prefect_calibration.config.exclusions import Cut
from prefect_calibration.core.days import Day
from prefect_calibration.core.series import Series
from prefect_calibration.core.verdicts import Incident, IncidentKind
from prefect_calibration.core.windows import DAY


@dataclass
class Scene:
    """One run's look at the recent days.

    Attributes:
        days: consecutive and complete, up to the latest. They reach back into mature windows.
        mature_before: the first day that no verdict covers.
        incidents: all of the monitor's. The detectors change those of their own in place.
        cut: what `exclude` does to a series on a day.
    """

    monitor: Monitor
    series: Sequence[Series]
    days: Sequence[Day]
    today: date
    mature_before: date
    incidents: list[Incident] = field(default_factory=list)
    cut: Callable[[Series, date], Cut | None] = lambda *_: None

    @property
    def last(self) -> date:
        return self.days[-1].day if self.days else self.today - DAY

    @cached_property
    def scored(self) -> list[Series]:
        """The series whose scores are one model's: with versions or classes, those of each."""
        return [each for each in self.series if each.model or each.target] or list(self.series)

    def days_of(self, series: Series, days: Sequence[Day] | None = None) -> list[Day]:
        given = self.days if days is None else days
        return [day for day in given if not self.cut(series, day.day)]

    def open_ones(self, *kinds: str, recent: bool = True) -> dict[str, Incident]:
        """By the name of the series: those of these detectors, or those of mature windows."""
        return {
            each.segment: each
            for each in self.incidents
            if each.kind in kinds and each.closed is None and each.is_recent == recent
        }

    def last_ending(self, kind: IncidentKind, name: str) -> date:
        """The days before it have been told of, and are no evidence for another incident."""
        own = (i for i in self.incidents if i.is_recent and (i.kind, i.segment) == (kind, name))
        return max((each.closed for each in own if each.closed), default=date.min)

    def open(
        self,
        kind: IncidentKind,
        series: Series,
        indicator: str,
        since: date,
        summary: str,
        **figures: Any,
    ) -> None:
        details = {"indicator": indicator, "since": since.isoformat(), **figures}
        self.incidents.append(
            Incident(kind, series.name, indicator, self.last, since, summary, details=details)
        )

    def end(self, incident: Incident, ending: str, how: str, **figures: Any) -> None:
        """`how` is one word for programs. One that is `withdrawn` no longer stands."""
        self.incidents[self.incidents.index(incident)] = replace(
            incident,
            closed=max(self.last, incident.opened + DAY),
            ending=ending,
            details={**incident.details, "ended": how, **figures},
            withdrawn=ending if how == "withdrawn" else None,
        )


def withdraw_unwatched(scene: Scene, *, is_over: bool) -> None:
    """End the incidents that the settings no longer call for. `is_over`: all days are mature."""
    named = {series.name: series for series in scene.series}
    for incident in [each for each in scene.incidents if each.is_recent and not each.closed]:
        series = named.get(incident.segment)
        cut = series and scene.cut(series, incident.opened)
        if series is None:
            scene.end(incident, "Withdrawn: its segment is no longer listed.", "withdrawn")
        elif cut and not (cut.rest and incident.kind == "no_data"):
            scene.end(incident, f"Withdrawn. {cut.reason}", "withdrawn")
        elif incident.since >= (scene.monitor.until or date.max):
            scene.end(incident, "Withdrawn: its days are after `until`.", "withdrawn")
        elif is_over and incident.kind in ("shift", "early"):
            ending = "Every day before `until` is now mature, so the verdicts on those stand."
            scene.end(incident, ending, "matured")
