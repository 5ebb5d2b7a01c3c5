"""What the reference teaches about how soon events follow their predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Self

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.plain import from_plain, to_plain
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.families.base import Family
from prefect_calibration.maps.register import Switch
from prefect_calibration.stats.arrivals import Cohorts, Timing, sums_by
from prefect_calibration.stats.repeats import design_effect
from prefect_calibration.stats.step import Step


def event_risk(family: Family, scores: Tally) -> float:
    """Return the share by which a count of events varies less than a Poisson count does."""
    expected = scores.expected.sum()
    return float(1 - scores.weight @ family.unit_information(scores) / expected) if expected else 0


@dataclass(frozen=True)
class EventProfile:
    """A series in the reference: its calibration line, how fast its events came, and their mean
    weight or amount, which is the `unit` of all sums."""

    line: Step
    timing: Timing
    unit: float

    @classmethod
    def learnt(
        cls,
        family: Family,
        judged: Tally,
        scores: Tally,
        events: Floats,
        ages: int,
    ) -> Self | None:
        """`judged` has the reference's sound rows with their outcomes, and `scores` all rows."""
        scores = scores[np.isin(scores.day, judged.day)]
        if not len(scores) or not judged.total.any():
            return None
        line, first = family.updates(judged)[:2][-1], int(scores.day.min())
        usual = family.mapped(scores, line)
        unit = float(events[:, 2].sum() / (events[:, 4].sum() or 1)) or 1.0
        cohorts = Cohorts(first, sums_by(scores.day - first, usual.expected), events).in_units(unit)
        risk = event_risk(family, usual)
        timing = Timing.learnt(cohorts, ages, design_effect(judged), risk)
        return cls(line, timing, unit) if timing else None


@dataclass(frozen=True)
class EventReference:
    """What the events of a series' recent predictions are compared with.

    Attributes:
        is_stated: The served risks are taken at face value, and not through the profile's line.
        start: The first day that counts: the end of the reference, or the last change of map.
        lag: The latest days, whose events may not all have been recorded yet.
        is_one_sided: Too few events prove nothing, so only an excess is warned of.
    """

    profile: EventProfile
    is_stated: bool
    start: date
    lag: int
    is_one_sided: bool


@dataclass(frozen=True)
class EventProfiles:
    """The profile of each series that has enough dated events, as the store keeps them.

    Attributes:
        key: A digest of what they were learnt from.
        start: The first day of that reference.
        lag: The days that it takes to record an event, or None if nothing says.
    """

    key: str
    start: date
    lag: int | None
    by_series: Mapping[str, EventProfile]

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> Self:
        return from_plain(cls, {**plain, "start": plain["from"], "by_series": plain["habits"]})

    def to_dict(self) -> dict[str, Any]:
        profiles = {name: to_plain(each) for name, each in self.by_series.items()}
        return {
            "key": self.key,
            "from": self.start.isoformat(),
            "lag": self.lag,
            "habits": profiles,
        }

    def reference_for(
        self, monitor: Monitor, series: Series, after: date, switches: Sequence[Switch], lag: int
    ) -> EventReference | None:
        """Return what a series is compared with, or None if it gets no early warnings.

        Args:
            after: The end of the reference.
            lag: The days that it has lately taken to record an event.
        """
        own = self.by_series.get(series.name)
        # A new version has no reference of its own, but its events come as fast as the others'.
        profile = own or self.by_series.get(series.served.name)
        if profile is None or has_unmappable_classes(monitor, switches):
            return None
        later = [switch for switch in switches if switch.day >= after]
        is_mapped = bool(later and later[-1].version)
        return EventReference(
            profile,
            is_stated=own is None or is_mapped or monitor.reference is PERFECT,
            start=later[-1].day if later else after,
            lag=max(self.lag or 0, lag),
            is_one_sided=self.lag is None or may_be_revised(monitor),
        )


def has_unmappable_classes(monitor: Monitor, switches: Sequence[Switch]) -> bool:
    """Return whether a live map needs all classes' scores of a row, which a day does not keep."""
    return bool(monitor.predictions.classes and switches and switches[-1].logged == "raw")


def may_be_revised(monitor: Monitor) -> bool:
    """Return whether outcomes are amounts, whose first estimates are often revised upwards."""
    return bool(monitor.family.has_exposure and monitor.outcomes.value)
