"""Everything that a report shows, as plain data, with small groups withheld from its figures."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.privacy import Disclosure
from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.readings import Profile, Recent
from prefect_calibration.core.series import Series
from prefect_calibration.core.verdicts import Incident, ModelComparison, Result, Standing
from prefect_calibration.core.windows import Window
from prefect_calibration.families import FAMILIES
from prefect_calibration.maps.register import Register
from prefect_calibration.stats.features import Contrast
from prefect_calibration.text.figures import Show, outcome_format, ratio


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
    """A monitor's assessment, and the results behind it.

    Attributes:
        history: the segment `all`, oldest first.
        latest: each segment's result in the latest window.
        now: the latest windows, pooled until they hold enough to draw; or the whole period.
        period: the span under review, to which all else is then cut.
        as_of: the earlier day whose state is shown.
        decisions: those that took effect in the period.
    """

    monitor: Monitor
    assessment: Assessment
    disclosure: Disclosure
    history: Sequence[Result]
    latest: Sequence[Result]
    standings: Mapping[str, Sequence[Standing]]
    incidents: Sequence[Incident]
    profiles: Mapping[date, Profile]
    reference: Pooled | None
    now: Pooled | None
    recalibrations: Register
    period: Window | None = None
    as_of: date | None = None
    features: Sequence[Contrast] = ()
    segment_features: Mapping[str, Sequence[Contrast]] = dataclasses.field(default_factory=dict)
    reference_features: Sequence[Contrast] = ()
    compared: Compared | None = None
    field: ModelComparison | None = None
    decisions: Sequence[Decision] = ()
    recent: Recent | None = None

    @property
    def reference_panel(self) -> Panel | None:
        return self.reference.panel if self.reference else None

    @property
    def open_incidents(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.closed is None]


def value(panel: Panel, metric: str, show: Show = ratio) -> str:
    return show(privacy.metrics(panel)[metric].value)


def means(panel: Panel) -> list[str]:
    """The mean prediction and the mean outcome."""
    show = outcome_format(FAMILIES[panel.kind])
    return [value(panel, name, show) for name in ("mean_prediction", "mean_outcome")]


def both_means(panel: Panel) -> str:
    return "{} predicted, {} observed".format(*means(panel))
