"""Collects the settings that decide what counts as drift, and divides the false-alarm budget."""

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
    """Holds the settings that the detectors need in order to decide what counts as drift.

    Attributes:
        kind: The kind of model, such as `binary`.
        cadence: The length of a window.
        tolerance: The tolerances that the user set. The method `tolerances` adds the defaults.
        false_alarms_per_year: The false-alarm budget of all segments together.
        limits: The user's bounds on metrics, by metric name.
        segments: The number of segments that share the false-alarm budget when monitoring begins,
            including `all`.
        new_segment_days: For each segment that appeared later, the day from which it too gets a
            part of that budget. The days are in ascending order.
        thresholds: The decision thresholds. Flagged people may get a treatment that prevents
            events, so the detectors look for a calibration error that begins at a threshold.
        direction: 1 if only understatement opens incidents, -1 if only overstatement does, and 0 if
            both do.
    """

    kind: str = "binary"
    cadence: Cadence = "week"
    tolerance: Tolerance = field(default_factory=Tolerance)
    false_alarms_per_year: float = 0.05
    limits: Mapping[str, Limit] = field(default_factory=dict)
    segments: int = 1
    new_segment_days: Sequence[date] = ()
    thresholds: Sequence[float] = ()
    direction: int = 0

    @classmethod
    def for_monitor(
        cls, monitor: Monitor, *, segments: int = 1, new_segment_days: Sequence[date] = ()
    ) -> Self:
        drift = monitor.drift
        return cls(
            monitor.kind,
            monitor.window,
            drift.tolerance,
            drift.false_alarms_per_year,
            drift.limits,
            max(segments, 1),
            sorted(new_segment_days),
            monitor.thresholds,
            drift.sign,
        )

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    def tolerances(self, error_sd: float, prediction_sd: float, size: float) -> dict[str, float]:
        """Return the tolerances for `level` (the intercept), `slope` and `shape`.

        Each is the user's setting, or else the default for the kind of model. The arguments matter
        only for a regression, whose defaults are scaled to the data in the reference.

        Args:
            error_sd: The standard deviation of the residuals in the reference.
            prediction_sd: The standard deviation of the predictions in the reference.
            size: The mean prediction in the reference. The defaults for `level` and `shape` are at
                most a fixed fraction of it. If predictions can be negative, pass infinity.
        """
        # The defaults can vary with the reference, so each verdict records the tolerances used.
        configured = self.tolerance
        defaults = self.family.default_tolerances(error_sd, prediction_sd, size)
        return {
            "level": configured.citl or configured.bias or defaults["level"],
            "slope": configured.slope or defaults["slope"],
            "shape": configured.shape or defaults["shape"],
        }

    def budget(self, series: Series, day: date = date.max) -> float:
        """Return the part of the yearly false-alarm budget that a series gets.

        The segment `all` gets half, and the other segments share the other half equally. If there
        are no other segments, `all` gets the whole budget. Only the segments that have appeared by
        `day` are counted.

        >>> rule = AlarmRule(segments=11)
        >>> rule.budget(Series()), rule.budget(Series.of("ward", "3"))
        (0.025, 0.0025)
        """
        segments = self.segments + bisect_right(self.new_segment_days, day)
        if segments == 1:
            return self.false_alarms_per_year
        return self.false_alarms_per_year / 2 / (1 if series.is_overall else segments - 1)
