"""Everything that a monitor's report shows. It is plain data, gathered from the store."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from prefect_calibration.config import Monitor
from prefect_calibration.core.days import Recent
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.field import Field
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.readings import Profile
from prefect_calibration.core.series import ALL, Series
from prefect_calibration.core.verdicts import Incident, Result, Standing
from prefect_calibration.core.windows import Window
from prefect_calibration.recalibration.register import Register
from prefect_calibration.report import privacy
from prefect_calibration.report.glance import SMALL_SEGMENT
from prefect_calibration.stats.features import Contrast
from prefect_calibration.text.causes import with_why


@dataclass(frozen=True)
class Pooled:
    """The sound windows of a span, taken together."""

    span: Window
    panel: Panel


class Compared(NamedTuple):
    """The same for each series."""

    span: Window
    panels: Mapping[Series, Panel]


@dataclass(frozen=True)
class Contents:
    """
    Attributes:
        history: the segment `all`, oldest first.
        latest: each segment's result in the latest window.
        now: the latest windows, pooled until they hold enough to draw; or the whole period.
        due: the day on which the next window can be judged; None if there is no next one.
        is_overdue: a scheduled run should have judged that window by now.
        warnings: sentences on the running of the monitor itself.
        period: the span under review, to which all else is then cut.
        as_of: the earlier day whose state is shown.
        decisions: those that took effect in the period.
    """

    monitor: Monitor
    history: Sequence[Result]
    latest: Sequence[Result]
    standings: Mapping[str, Sequence[Standing]]
    incidents: Sequence[Incident]
    profiles: Mapping[date, Profile]
    reference: Pooled | None
    now: Pooled | None
    recalibrations: Register
    due: date | None
    is_overdue: bool
    warnings: Sequence[str]
    period: Window | None = None
    as_of: date | None = None
    features: Sequence[Contrast] = ()
    segment_features: Mapping[str, Sequence[Contrast]] = dataclasses.field(default_factory=dict)
    reference_features: Sequence[Contrast] = ()
    compared: Compared | None = None
    field: Field | None = None
    decisions: Sequence[Decision] = ()
    recent: Recent | None = None

    @property
    def reference_panel(self) -> Panel | None:
        return self.reference.panel if self.reference else None

    @property
    def open_incidents(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.closed is None]

    def name_of(self, segment: str) -> str:
        """A segment's name, unless that could point to someone."""
        return SMALL_SEGMENT if segment != ALL and self.has_few(segment) else segment

    def whom(self, segment: str) -> str:
        """The same within a sentence."""
        return "all cases" if segment == ALL else self.name_of(segment)

    def has_few(self, segment: str) -> bool:
        """Whether few people have been in it, counting those whose rows were left out."""
        return privacy.is_small(
            sum(
                each.cases + sum(self.profiles[each.window.start].left_out_of(segment).values())
                for each in self.standings.get(segment, ())
            )
        )

    def finding(self, incident: Incident) -> str:
        """What the incident found, unless that describes too few people."""
        standings = self.standings.get(incident.segment, ())
        cases = sum(each.cases for each in standings if each.window.start == incident.opened)
        said = with_why(incident.summary, incident.details)
        return " ".join(privacy.sentences([said], incident.details, cases))
