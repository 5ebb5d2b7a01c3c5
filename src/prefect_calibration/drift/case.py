"""What the detectors are given: the rule, a series' windows, and what those are compared with."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple, Self

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import Limit, Tolerance
from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import Incident, Verdict
from prefect_calibration.core.windows import Cadence, Window
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family


@dataclass(frozen=True)
class Rule:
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

        >>> Rule(segments=11).budget(Series()), Rule(segments=11).budget(Series.of("ward", "3"))
        (0.025, 0.0025)
        """
        segments = self.segments + bisect_right(self.newcomers, day)
        if segments == 1:
            return self.false_alarms_per_year
        return self.false_alarms_per_year / 2 / (1 if series.is_whole else segments - 1)


@dataclass(frozen=True)
class Period:
    """One series in one window.

    Attributes:
        tally: daily cells, through the recalibration that was live. Empty when there are none.
        problems: why the window failed the quality gate, or is excluded; empty when it passed.
        is_excluded: the monitor's `exclude` leaves nothing of it.
        left_out: where it leaves a part, a sentence that says so. `tally` is then that part.
        others_have_rows: whether the segment `all` has rows in this window. Only then is an empty
            segment's silence its own.
        treated_share: of the rows, those left out because someone set out to change their outcome.
    """

    window: Window
    tally: Tally
    problems: Sequence[str] = ()
    metrics: Mapping[str, Estimate] = field(default_factory=dict)
    others_have_rows: bool = False
    treated_share: float = 0.0
    is_excluded: bool = False
    left_out: str | None = None

    @property
    def is_usable(self) -> bool:
        return len(self.tally) > 0 and not self.problems


def usable_tally(periods: Iterable[Period]) -> Tally:
    return Tally.sum(period.tally for period in periods if period.is_usable)


@dataclass(frozen=True)
class Basis:
    """A decision's effect on what calibration is compared with, from the day `start` on.

    Attributes:
        periods: the windows that take the reference's place, such as a map's own as it would have
            scored them. Empty where the reference itself holds.
        cause: the decision, as the start of a sentence.
        is_stated: outcomes are compared with the stated risks. `periods` then give only the scale
            of the scores, and no window before the last of them is judged.
    """

    start: date
    periods: Sequence[Period] = ()
    cause: str = "The reference changed"
    is_stated: bool = False


class ClassResults(NamedTuple):
    """What the detectors made of one class."""

    verdicts: Mapping[Window, Verdict]
    incidents: Sequence[Incident]


@dataclass(frozen=True)
class Case:
    """One series, as it is put before the detectors.

    Attributes:
        reference: the reference's windows. Empty ones, and those with problems, are left out.
        periods: consecutive windows after the reference.
        reference_metrics: of the whole reference, for limits on a metric's change.
        bases: the decisions that bear on `periods`.
        first_periods: where there is no reference, the windows that show how many rows are usual.
        classes: of the same segment and windows, by label, where the series holds them all.
    """

    rule: Rule
    series: Series
    reference: Sequence[Period]
    periods: Sequence[Period]
    reference_metrics: Mapping[str, Estimate] = field(default_factory=dict)
    bases: Sequence[Basis] = ()
    first_periods: Sequence[Period] = ()
    classes: Mapping[str, ClassResults] = field(default_factory=dict)
