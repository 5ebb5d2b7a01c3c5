"""The settings of the alarm rule for one monitor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Self

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import Limit, Tolerance
from prefect_calibration.drift.records import ALL
from prefect_calibration.stats.kinds import KindName
from prefect_calibration.windows import Cadence


@dataclass(frozen=True)
class Rule:
    """What counts as drift.

    Attributes:
        tolerance: as the monitor set it; `tolerances` fills in the defaults.
        false_alarms_per_year: the chance of any false incident in a year, over all segments.
        segments: how many segments share that chance, `all` included.
    """

    kind: KindName = "binary"
    cadence: Cadence = "week"
    tolerance: Tolerance = field(default_factory=Tolerance)
    false_alarms_per_year: float = 0.05
    limits: Mapping[str, Limit] = field(default_factory=dict)
    segments: int = 1

    @classmethod
    def for_monitor(cls, monitor: Monitor, *, segments: int) -> Self:
        drift = monitor.drift
        return cls(
            monitor.kind,
            monitor.window,
            drift.tolerance,
            drift.false_alarms_per_year,
            drift.limits,
            max(segments, 1),
        )

    def tolerances(
        self, *, error_sd: float = 1.0, prediction_sd: float = 1.0, scale: float = inf
    ) -> dict[str, float]:
        """The smallest changes of level, slope and shape that matter.

        A regression's defaults depend on its reference, so verdicts carry the values in force as
        `details["tolerance"]`. They are a tenth of the errors' SD, but no laxer than a binary
        model's: the errors of insurance claims are so large that a tenth can be half the mean.

        Args:
            scale: the mean prediction, if all are positive.

        >>> Rule().tolerances()
        {'level': 0.2, 'slope': 0.15, 'shape': 0.15}
        >>> Rule("regression").tolerances(error_sd=1400, prediction_sd=190, scale=200)
        {'level': 40.0, 'slope': 0.15, 'shape': 30.0}
        """
        given, tenth = self.tolerance, error_sd / 10
        level, slope, shape = 0.2, 0.15, 0.15
        if self.kind == "regression":
            level, shape = min(tenth, level * scale), min(tenth, shape * scale)
            slope = min(tenth / prediction_sd, slope)
        return {
            "level": given.citl or given.bias or level,
            "slope": given.slope or slope,
            "shape": given.shape or shape,
        }

    def budget(self, segment: str) -> float:
        """A segment's part of the false alarms. `all` keeps half, however many others there are.

        >>> Rule(segments=11).budget("all"), Rule(segments=11).budget("ward=3")
        (0.025, 0.0025)
        """
        if self.segments == 1:
            return self.false_alarms_per_year
        return self.false_alarms_per_year / 2 / (1 if segment == ALL else self.segments - 1)
