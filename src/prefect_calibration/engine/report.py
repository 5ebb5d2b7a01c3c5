"""Gathers a report's contents from the store, and writes its file."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta
from importlib.metadata import version

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.impact import Figures
from prefect_calibration.assessment.monitor import without_version_prefix
from prefect_calibration.assessment.period import assess_period
from prefect_calibration.assessment.privacy import DisclosureControl
from prefect_calibration.config import Monitor
from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.serialization import content_hash
from prefect_calibration.core.series import ALL, OVERALL, natural_sort_key
from prefect_calibration.core.verdicts import (
    UNUSABLE_STATUSES,
    Incident,
    ModelComparison,
    WindowResult,
)
from prefect_calibration.core.windows import ALL_TIME, Window, window_of
from prefect_calibration.engine.job import Job
from prefect_calibration.errors import InputError
from prefect_calibration.report.data import PooledPanel, ReferencePanel, ReportData
from prefect_calibration.report.file import ReportPath, has_content_hash, save
from prefect_calibration.results.comparison import compare
from prefect_calibration.results.store import Status, Store
from prefect_calibration.text.formatting import format_span
from prefect_calibration.timeline.windows import TimelineBuilder


def write_report(job: Job, as_of: date | None = None) -> None:
    """Write the file named by the monitor's `report` setting, unless it is up to date.

    A run may pretend to take place on a past day, `as_of`. If the results as of that day differ
    from the current results, they go into a second file whose name ends in `-as-of-DATE`. The main
    file then shows the current results.
    """
    report_path = job.monitor.report_path
    assert report_path
    # If the store holds nothing later than `as_of`, the main report is written as of that day.
    # Otherwise a replay would look like a monitor that has stopped running.
    store_as_of = job.store_as_of(as_of)
    reports = {report_path: store_as_of}
    if as_of and _verdicts_and_incidents(store_as_of.status()) != _verdicts_and_incidents(
        job.store.status()
    ):
        reports = {
            report_path: job.store,
            report_path.with_stem(f"{report_path.stem}-as-of-{as_of}"): store_as_of,
        }
    for path, store in reports.items():
        if save_report(store, path, unless_current=True):
            job.host.log.info(f"Wrote the report {path}")
    job.host.link_report(job.monitor, report_path)


def _verdicts_and_incidents(status: Status) -> object:
    """Return the parts of a status that are compared to tell whether two reports would differ."""
    return [each.verdict for each in status.latest], status.open_incidents


def save_report(
    store: Store,
    path: ReportPath,
    period: Window | None = None,
    *,
    home: str | None = None,
    unless_current: bool = False,
) -> bool:
    """Write a monitor's HTML report to `path`, and return whether the file was written.

    Args:
        period: The span to review, or None for a report on the current state.
        home: The address of an index page for the report to link to.
        unless_current: Whether to leave an existing report alone if it is up to date.
    """
    if period:
        require_whole_windows(store.monitor, period)
    # The hash is computed before the contents are gathered. If a run changes the store in between,
    # the hash is stale and the next call rewrites the report.
    status = store.status()
    new_hash = report_hash(store, status, period, home)
    if unless_current and has_content_hash(path, new_hash):
        return False
    save(report_html(store, status, period, new_hash, home), path)
    return True


def report_html(
    store: Store,
    status: Status,
    period: Window | None = None,
    stamp: str = "",
    home: str | None = None,
) -> str:
    """Return a monitor's report as HTML. `stamp` is its content hash, and `home` its index."""
    from prefect_calibration.report.monitor import monitor_page

    with store.monitor.privacy.applied():
        return monitor_page(gather_report_data(store, status, period), stamp, home).html()


def require_whole_windows(monitor: Monitor, period: Window) -> None:
    """Raise an error if `period` starts or ends in the middle of one of the monitor's windows."""
    for flag, edge in (("--from", period.start), ("--before", period.end)):
        if edge not in (date.min, date.max):
            window = window_of(edge, monitor.window)
            if window.start != edge:
                raise InputError(
                    f"{flag}: {edge} is in the middle of a {monitor.window} of {monitor.name}, and "
                    f"only whole windows are stored. Use {window.start} or {window.end}."
                )


def gather_report_data(store: Store, status: Status, period: Window | None = None) -> ReportData:
    """Collect from the store everything that a monitor's report shows.

    Args:
        period: The span to review, or None for a report on the current state.
    """
    contents = gather_summary_data(store, status, period)
    current, span = contents.current, period or ALL_TIME
    features = store.features_by_segment(current.span) if current else {}
    return replace(
        _with_segments(store, contents),
        features=features.pop(ALL, []),
        segment_features=features,
        reference_features=store.features(status.reference) if status.reference else [],
        model_comparison=_model_comparison(store, period),
        decisions=[each for each in store.decisions() if span.start <= each.day < span.end],
    )


def gather_summary_data(store: Store, status: Status, period: Window | None) -> ReportData:
    """Collect the report data that both a monitor's report and the index of monitors need.

    The features, the comparisons of segments and of models, and the log of decisions are left out.
    `gather_report_data` adds them for the full report.
    """
    span = period or ALL_TIME
    history = [r for r in store.history(ALL) if span.start <= r.verdict.window.start < span.end]
    with store.open() as stored:
        versions = {name: each for name, each in stored.series_by_name().items() if each.version}
    segment_statuses = {
        name: within
        for name, statuses in store.status_history().items()
        if name not in versions
        if (within := [each for each in statuses if span.start <= each.window.start < span.end])
    }
    with store.open() as stored:
        row_counts = {start: item.row_counts for start, item in stored.windows.by_start().items()}
    judged_starts = {result.verdict.window.start for result in history}
    disclosure = DisclosureControl(
        {start: each for start, each in row_counts.items() if start in judged_starts}
    )
    incidents = [
        without_version_prefix(each, versions.get(each.segment))
        for each in store.incidents()
        if _was_open(each, span)
    ]
    assessment = status.assessment
    if period:
        with store.open() as stored:
            timelines = TimelineBuilder.for_judged_windows(stored, store.tallies)
            assessment = assess_period(timelines, period, history, incidents, disclosure)
    lead = _leading_figures(store, assessment, history)
    reference, name = store.reference().get(ALL), status.reference and format_span(status.reference)
    if status.validation_set:
        name = f"the validation set {status.validation_set}"
    return ReportData(
        monitor=store.monitor,
        assessment=assessment,
        disclosure=disclosure,
        history=history,
        latest=[each for each in status.latest if not each.series.version],
        status_history=segment_statuses,
        incidents=incidents,
        row_counts=row_counts,
        reference=ReferencePanel(name, reference) if name and reference else None,
        current=_pooled_panel(store, history, assessment.span, lead and lead.series.target),
        lead=lead,
        recalibrations=status.recalibrations,
        period=period,
        as_of=store.as_of,
        recent=status.recent,
    )


def _leading_figures(
    store: Store, assessment: Assessment, history: Sequence[WindowResult]
) -> Figures | None:
    """Return the figures that the assessment leads with, or None if it has no rows."""
    if (span := assessment.span) is None:
        return None
    with store.open() as stored:
        series = stored.windows.series.get(assessment.figures_of, OVERALL)
        timelines = TimelineBuilder.for_judged_windows(stored, store.tallies)
        figures = Figures.pool(timelines, series, span)
    if series == OVERALL and (exact := _stored_panel(history, span)):
        figures = figures._replace(panel=exact)
    return figures if figures.panel.rows else None


def _pooled_panel(
    store: Store, history: Sequence[WindowResult], span: Window | None, lead: str | None
) -> PooledPanel | None:
    """Return the panel of all rows pooled over `span`, or None if there is no span or no rows.

    Args:
        lead: The class that the verdict is about, if the model has classes.
    """
    if span is None:
        return None
    panel = _stored_panel(history, span) or store.pooled(span)
    return PooledPanel(span, privacy.protect(panel, lead)) if panel.rows else None


def _stored_panel(history: Sequence[WindowResult], span: Window) -> Panel | None:
    """Return the stored panel if a span is one window, as it is exact and a pooled one is not."""
    usable = (each for each in history if each.verdict.status not in UNUSABLE_STATUSES)
    return next((each.judged for each in usable if each.verdict.window == span), None)


def _model_comparison(store: Store, period: Window | None) -> ModelComparison | None:
    """Compare the monitor's model versions and challengers, or return None if it has neither."""
    if not (store.monitor.predictions.version or store.monitor.predictions.challengers):
        return None
    with store.open() as stored:
        return compare(stored, period)


def _was_open(incident: Incident, span: Window) -> bool:
    """Return whether an incident was open at any time during `span`.

    An incident does not count as open in the window in which it closed.
    """
    end = max(incident.closed or date.max, incident.opened + timedelta(days=1))
    return incident.opened < span.end and end > span.start


def _with_segments(store: Store, contents: ReportData) -> ReportData:
    """Add the panel of each segment, and decide once which of them the whole page withholds.

    They cover the same span as every other figure, so that no difference between two periods can
    reveal a small group.
    """
    with store.open() as stored:
        series = [
            each
            for each in stored.windows.series.values()
            if each.name in contents.status_history and not (each.target or each.is_overall)
        ]
    if not (contents.current and series):
        return contents
    span = contents.current.span
    names = sorted((each.name for each in series), key=natural_sort_key)
    segments = dict(zip(names, store.pooled_by_segment(span, names), strict=True))
    lead = contents.lead.series if contents.lead else OVERALL
    panel = replace(contents.current.panel, segments=segments)
    panel = privacy.protect(panel, lead.segment, lead.target)
    withheld = frozenset(
        name for name, each in panel.segments.items() if privacy.must_suppress(each)
    )
    return replace(
        contents,
        current=PooledPanel(span, panel),
        segment_panels={OVERALL: panel, **{each: panel.segments[each.name] for each in series}},
        disclosure=replace(contents.disclosure, withheld=withheld),
    )


def report_hash(store: Store, status: Status, period: Window | None, home: str | None) -> str:
    """Return a content hash that changes whenever the monitor's report would change."""
    with store.open() as stored:
        checks = stored.verdicts.checks()
    contents = (
        version("prefect-calibration"),
        store.monitor.model_dump_json(exclude={"source", "store", "alerts", "folder"}),
        checks,
        [result.verdict for result in status.latest],
        store.incidents(),
        status.recent and status.recent.days and status.recent,
        (status.recalibrations.decisions, status.recalibrations.note),
        (home, period, period and store.decisions()),
        replace(status.assessment, error=None),
    )
    return content_hash(contents)
