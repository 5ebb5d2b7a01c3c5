"""Holds the data that a monitor's report shows, and formats its metrics as text."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.impact import Figures
from prefect_calibration.assessment.privacy import DisclosureControl
from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import Series
from prefect_calibration.core.verdicts import Incident, ModelComparison, SegmentStatus, WindowResult
from prefect_calibration.core.window_data import RecentSummary, RowCounts
from prefect_calibration.core.windows import Window
from prefect_calibration.families import FAMILIES
from prefect_calibration.registry.records import Registry
from prefect_calibration.stats.features import Contrast
from prefect_calibration.text.formatting import (
    NumberFormatter,
    format_comparable,
    format_ratio,
)


@dataclass(frozen=True)
class PooledPanel:
    """Holds one panel computed from all the usable windows of a span."""

    span: Window
    panel: Panel


@dataclass(frozen=True)
class ReferencePanel:
    """Holds the panel of the whole reference.

    Attributes:
        name: The reference's period in words, or a phrase that names its validation set.
    """

    name: str
    panel: Panel


@dataclass(frozen=True)
class ReportData:
    """Holds everything that a monitor's report shows: the assessment and the results behind it.

    Attributes:
        history: The result of the segment `all` in each window, oldest first.
        latest: The result of each segment in the latest window.
        status_history: The status of each series in each window, oldest first, by series name.
        row_counts: The row counts of each window, by the window's first day.
        current: One panel of all the rows in the assessment's span.
        lead: The figures of the segment and class that the assessment is about, in that span.
        period: The span that the user asked the report to cover, or None for an ordinary report. If
            it is set, the history, statuses, incidents and decisions are limited to it.
        as_of: The past day for which the report shows the monitor's state, or None for the present.
        features: How each feature differs between the highest-scoring tenth of the rows and the
            other rows, in the span of `current`.
        segment_features: The same differences as in `features`, within each segment, by segment
            name.
        reference_features: The same differences as in `features`, in the reference.
        segment_panels: The panel of each segment in that span, with `all` among them. It is empty
            if the monitor has no segments.
        model_comparison: The comparison of model versions and challengers, if the monitor has
            either.
        decisions: The logged decisions, such as approvals, that took effect in `period`.
        recent: The summary of the recent days.
    """

    monitor: Monitor
    assessment: Assessment
    disclosure: DisclosureControl
    history: Sequence[WindowResult]
    latest: Sequence[WindowResult]
    status_history: Mapping[str, Sequence[SegmentStatus]]
    incidents: Sequence[Incident]
    row_counts: Mapping[date, RowCounts]
    reference: ReferencePanel | None
    current: PooledPanel | None
    recalibrations: Registry
    period: Window | None = None
    as_of: date | None = None
    features: Sequence[Contrast] = ()
    segment_features: Mapping[str, Sequence[Contrast]] = dataclasses.field(default_factory=dict)
    reference_features: Sequence[Contrast] = ()
    lead: Figures | None = None
    segment_panels: Mapping[Series, Panel] = dataclasses.field(default_factory=dict)
    model_comparison: ModelComparison | None = None
    decisions: Sequence[Decision] = ()
    recent: RecentSummary | None = None

    @property
    def reference_panel(self) -> Panel | None:
        return self.reference.panel if self.reference else None

    @property
    def target(self) -> str | None:
        """The class that the charts show, if the model has classes."""
        return self.lead.series.target if self.lead else None

    def charted(self, panel: Panel) -> Panel:
        """Return the panel of the class that the charts show, or else the panel itself."""
        return panel.classes.get(self.target or "", panel)

    @property
    def open_incidents(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.closed is None]


def result_for_class(result: WindowResult, name: str) -> WindowResult:
    """Return a window's result with its panels replaced by those of the class `name`."""
    corrected = result.corrected and result.corrected.classes.get(name)
    panel = result.panel.classes.get(name, result.panel)
    return dataclasses.replace(result, panel=panel, corrected=corrected)


def format_metric(panel: Panel, metric: str, formatter: NumberFormatter = format_ratio) -> str:
    """Return one of a panel's metrics as text, suppressed if the panel describes a small group."""
    return formatter(privacy.safe_metrics(panel)[metric].value)


def format_means(panel: Panel) -> list[str]:
    """Return the panel's mean prediction and mean outcome, each formatted as text."""
    family, metrics = FAMILIES[panel.kind], privacy.safe_metrics(panel)
    predicted, observed = metrics["mean_prediction"].value, metrics["mean_outcome"].value
    if predicted is None or observed is None:
        return ["-", "-"]
    return format_comparable(family, predicted, observed)


def describe_means(panel: Panel) -> str:
    """Return the panel's mean prediction and mean outcome, as in "12% predicted, 10% observed"."""
    return "{} predicted, {} observed".format(*format_means(panel))
