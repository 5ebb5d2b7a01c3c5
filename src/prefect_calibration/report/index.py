"""Builds the index page of a site of reports, which lists the monitors, most urgent first."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, Incident, SegmentStatus
from prefect_calibration.core.windows import Window
from prefect_calibration.families import FAMILIES
from prefect_calibration.report.data import ReportData, format_means, format_metric
from prefect_calibration.report.inline_charts import CurveThumbnail, curve_thumbnails
from prefect_calibration.report.over_time import period_name
from prefect_calibration.report.page import Strip, render
from prefect_calibration.report.segments import status_strip
from prefect_calibration.text.formatting import format_day, format_span, pluralise
from prefect_calibration.text.labels import STATE_LABELS, STATUS_LABELS
from prefect_calibration.text.status import urgency_key

MAX_WINDOWS_SHOWN = 52
MAX_INCIDENTS_SHOWN = 3
_NO_CURRENT_FIGURES = ("no_data", "bad_data", "stopped")
_state_rank = list(STATE_LABELS).index


@dataclass(frozen=True)
class IndexEntry:
    """Holds one monitor's row on the index page.

    A monitor that cannot be read has only a name and an assessment.

    Attributes:
        page: The link to the monitor's report.
        incidents: A label for each listed incident, with the anchor of its section in the report.
        strip: The bar that shows the monitor's status in each of the latest windows.
        date_labels: The first and last dates that the bar covers, as text.
        curve: The thumbnail of the current calibration curve.
        metrics: The label and formatted value of each headline metric.
        scope: The period of the curve and the metrics, with their segment and class if any.
    """

    name: str
    assessment: Assessment
    last_run: datetime | None = None
    page: str | None = None
    incidents: Sequence[tuple[str, str]] = ()
    strip: Strip | None = None
    date_labels: Sequence[str] = ()
    curve: CurveThumbnail | None = None
    metrics: Sequence[tuple[str, str]] = ()
    scope: str = ""
    owner: str | None = None

    @property
    def state(self) -> str:
        return self.assessment.state

    def group(self, *, is_review: bool) -> str:
        """Return the group in which the index lists this monitor, such as `attention`.

        The first group that applies is returned:

        - `attention`: the monitor's state is worse than `watch` (as `drift` and `failed` are), a
          recalibration awaits approval, or the assessment has a warning.
        - `ended`: the setting `until` has been reached.
        - `calm`: the state is `ok`.
        - `unsure`: any other state.

        Args:
            is_review: Whether the index covers a chosen period instead of the present. If so, the
                assessment's warnings are ignored.
        """
        has_warning = bool(self.assessment.warnings) and not is_review
        if _state_rank(self.state) < _state_rank("watch") or self.assessment.ready or has_warning:
            return "attention"
        if self.assessment.ended:
            return "ended"
        return "calm" if self.state == "ok" else "unsure"


def index_entry(
    name: str, last_run: datetime | None, page: str, contents: ReportData
) -> IndexEntry:
    """Build a monitor's row for the index page, linking to its report at `page`."""
    incidents = contents.open_incidents
    if contents.period:
        incidents = [each for each in contents.incidents if not each.withdrawn]
    incidents.sort(key=lambda each: each.urgency)
    links = [
        (_incident_label(contents, i), _incident_anchor(contents, i))
        for i in incidents[:MAX_INCIDENTS_SHOWN]
    ]
    if more := incidents[MAX_INCIDENTS_SHOWN:]:
        links.append((f"{len(more):,} more", _incident_anchor(contents, more[0])))
    row = IndexEntry(name, contents.assessment, last_run, page, links)
    if statuses := _worst_statuses(contents):
        windows = [status.window for status in statuses]
        ends = format_day(windows[0].start), format_day(windows[-1].end - timedelta(days=1))
        row = replace(row, strip=status_strip(ALL, statuses, windows), date_labels=ends)
    # The figures from before a feed died say nothing about the model now.
    if (lead := contents.lead) and (contents.period or row.state not in _NO_CURRENT_FIGURES):
        panel, family = lead.panel, FAMILIES[lead.panel.kind]
        metrics = [*zip(family.terminology.means, format_means(panel), strict=True)]
        if family.has_exposure:
            metrics = [("A/E", format_metric(panel, "oe_ratio"))]
        metric = family.discrimination_metric
        metrics.append((family.metric_displays[metric].label, format_metric(panel, metric)))
        names = (
            lead.series.column and contents.disclosure.safe_name(lead.series.segment),
            lead.series.target and f"Class {lead.series.target}",
            format_span(lead.span),
        )
        scope = ", ".join(filter(None, names))
        row = replace(row, curve=curve_thumbnails([panel])[0], metrics=metrics, scope=scope)
    return row


def _incident_label(contents: ReportData, incident: Incident) -> str:
    where = (
        "overall"
        if incident.segment == ALL
        else f"in {contents.disclosure.safe_name(incident.segment)}"
    )
    owner = f", acknowledged by {incident.acknowledged.by}" if incident.acknowledged else ""
    return f"{STATUS_LABELS[incident.kind]} {where}{owner}"


def _incident_anchor(contents: ReportData, incident: Incident) -> str:
    """Return the anchor of the incident's row in the report, or "" if it has none."""
    if incident.is_recent and contents.recent and contents.recent.days and not contents.period:
        return f"#recent-{incident.id}"
    return f"#incident-{incident.id}" if contents.history else ""


def _worst_statuses(contents: ReportData) -> list[SegmentStatus]:
    """Return one status for each of the latest windows, to summarise the whole monitor.

    Each window gets the worst of these: the status of the segment `all`, and any `drift` or
    `miscalibrated` status of another series.
    """
    worst = {
        each.window: each for each in contents.status_history.get(ALL, ())[-MAX_WINDOWS_SHOWN:]
    }
    for statuses in contents.status_history.values():
        for each in statuses:
            current = worst.get(each.window)
            if (
                current
                and each.status in CALIBRATION_KINDS
                and _state_rank(each.status) < _state_rank(current.status)
            ):
                worst[each.window] = each
    return list(worst.values())


def index_html(entries: Sequence[IndexEntry], period: Window | None, content_hash: str) -> str:
    """Render the index page, with the monitors grouped and sorted by urgency.

    Args:
        period: The span that the reports cover, or None if they show the monitors' current states.
    """
    ordered = sorted(entries, key=lambda each: (urgency_key(each.assessment), each.name.casefold()))
    titles = {
        "attention": "With an incident or a failure" if period else "Needs attention",
        "unsure": "Without an all-clear",
        "calm": "No evidence of drift",
        "ended": "No longer monitored",
    }
    groups = {
        name: [each for each in ordered if each.group(is_review=bool(period)) == name]
        for name in titles
    }
    urgent, total = len(groups["attention"]), pluralise(len(entries), "monitor")
    verb = "had an incident or a failure" if period else f"need{'s' * (urgent == 1)} attention"
    headline = f"{urgent or 'None'} of {total} {verb}"
    if groups["unsure"] and not urgent:
        headline = f"No incident, but {len(groups['unsure'])} of {total} without an all-clear"
    counts = Counter(each.state for each in ordered if each not in groups["ended"])
    used_statuses = {run.status for each in entries if each.strip for run in each.strip.runs}
    return render(
        "index.html",
        name="Model calibration",
        stamp=content_hash,
        period=period and period_name(period),
        headline=headline,
        counts=counts,
        first={
            state: next(e for e in ordered if e.state == state and e not in groups["ended"])
            for state in counts
        },
        ready=sum(bool(each.assessment.ready) for each in entries),
        groups=[(name, titles[name], rows) for name, rows in groups.items() if rows],
        marks={
            f"cell {status}": label
            for status, label in STATUS_LABELS.items()
            if status in used_statuses
        },
    )
