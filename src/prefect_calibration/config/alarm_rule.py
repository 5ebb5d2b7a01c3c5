"""The settings that decide what counts as drift, and how the false-alarm budget is shared."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Self

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import Limit, Tolerance
from prefect_calibration.core.series import Series
from prefect_calibration.core.windows import Cadence
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family


@dataclass(frozen=True)
class AlarmRule:
    """What counts as drift.

    Attributes:
        tolerance: as the monitor set it; `tolerances` fills in the defaults.
        false_alarms_per_year: the chance of any false incident in a year, over all segments.
        segments: how many segments share that chance from the start, `all` included.
        newcomers: for each other segment, the day from which it shares it too, in order.
        thresholds: the decision thresholds, above which people may be treated.
    """

    kind: str = "binary"
    cadence: Cadence = "week"
    tolerance: Tolerance = field(default_factory=Tolerance)
    false_alarms_per_year: float = 0.05
    limits: Mapping[str, Limit] = field(default_factory=dict)
    segments: int = 1
    newcomers: Sequence[date] = ()
    thresholds: Sequence[float] = ()

    @classmethod
    def for_monitor(
        cls, monitor: Monitor, *, segments: int = 1, newcomers: Sequence[date] = ()
    ) -> Self:
        drift = monitor.drift
        return cls(
            monitor.kind,
            monitor.window,
            drift.tolerance,
            drift.false_alarms_per_year,
            drift.limits,
            max(segments, 1),
            sorted(newcomers),
            monitor.thresholds,
        )

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    def tolerances(self, error_sd: float, prediction_sd: float, size: float) -> dict[str, float]:
        """The family's defaults may rest on the reference, so verdicts carry those in force."""
        given, usual = self.tolerance, self.family.tolerances(error_sd, prediction_sd, size)
        return {
            "level": given.citl or given.bias or usual["level"],
            "slope": given.slope or usual["slope"],
            "shape": given.shape or usual["shape"],
        }

    def budget(self, series: Series, day: date = date.max) -> float:
        """A series' part of the false alarms. `all` keeps half, however many others there are.

        >>> rule = AlarmRule(segments=11)
        >>> rule.budget(Series()), rule.budget(Series.of("ward", "3"))
        (0.025, 0.0025)
        """
        segments = self.segments + bisect_right(self.newcomers, day)
        if segments == 1:
            return self.false_alarms_per_year
        return self.false_alarms_per_year / 2 / (1 if series.is_whole else segments - 1)
