"""Assesses a monitor's results over a chosen period of its history, for a review."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.impact import Figures, describe_mixed_scores, with_cost
from prefect_calibration.assessment.sample import judge_sample
from prefect_calibration.core.evidence import CalibrationEvidence
from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.series import OVERALL, Series
from prefect_calibration.core.verdicts import (
    CALIBRATION_KINDS,
    UNJUDGED_STATUSES,
    Incident,
    WindowResult,
    severity,
)
from prefect_calibration.core.windows import Window
from prefect_calibration.text.calibration import assumption_note, prefix_with_class
from prefect_calibration.text.formatting import format_span, in_window, pluralise
from prefect_calibration.text.labels import STATUS_LABELS
from prefect_calibration.text.status import prefix_with_segment
from prefect_calibration.timeline.windows import TimelineBuilder

_SIGN_OFF = "Record your conclusion at the end of this review, and sign it."
_MAX_EARLIER_INCIDENTS_TESTED = 20


def assess_period(
    timelines: TimelineBuilder,
    period: Window,
    history: Sequence[WindowResult],
    incidents: Sequence[Incident],
    disclosure: privacy.DisclosureControl,
) -> Assessment:
    """Return the assessment of a span of past days, from the rows of those days alone.

    Its state is that of the worst incident that the period's own data support. If there is none, it
    is that of the worst verdict.

    Args:
        history: The result of the segment `all` in each window of the period, oldest first.
        incidents: The incidents that were open at some time in the period.
    """
    monitor, unit = timelines.monitor, timelines.monitor.window
    if not history:
        reason = f"The store has no judged {unit} in this period. This is not an all-clear."
        return Assessment("new", "Nothing was judged in this period", [reason])
    span = Window(history[0].verdict.window.start, history[-1].verdict.window.end)
    incidents = sorted((i for i in incidents if not i.withdrawn), key=lambda each: each.urgency)
    worst = _worst_supported(timelines, incidents, span)
    is_about_scores = bool(worst and worst.kind in CALIBRATION_KINDS)
    series = _series_of(timelines, worst if is_about_scores else None, history[-1])
    figures = Figures.pool(timelines, series, span)
    sample_status, reasons = _describe_period(figures, disclosure)
    counts: Counter[str] = Counter(result.verdict.status for result in history)
    listed = (
        f"{label.lower()} in {counts[s]:,}" for s, label in STATUS_LABELS.items() if s in counts
    )
    reasons.append(
        f"Of {pluralise(len(history), unit)}, for all cases together: {', '.join(listed)}."
    )
    assumed = {each.recalibration for each in history if each.is_assumed}
    reasons += map(assumption_note, sorted(filter(None, assumed)))

    judged = counts.keys() - {*UNJUDGED_STATUSES, "reference"}
    status: str = min(judged or counts, key=severity)
    headline = "No incident in this period" if judged else "Nothing could be judged in this period"
    context, advice = [], [_SIGN_OFF]
    if worst:
        status, headline = worst.kind, f"{pluralise(len(incidents), 'incident')} in this period"
        still_open = sum(each.closed is None or each.closed >= span.end for each in incidents)
        context.append(
            f"{STATUS_LABELS[worst.kind]} in {disclosure.name_in_sentence(worst.segment)} was "
            f"found {in_window(worst.opened, 'day' if worst.is_recent else unit)}. Incidents "
            f"still open at the end of the period: {still_open or 'none'}."
        )
        if worst.closed is None:
            advice.insert(0, "The incident is still open. The current report says what to do.")
    elif incidents:
        headline = "No new incident in this period"
        status = sample_status if status in CALIBRATION_KINDS else status
        context.append(
            f"An incident that was found {in_window(incidents[0].opened, unit)} had not yet "
            "closed, but this period's own data do not show its error."
        )
    warnings = []
    if period.start not in (span.start, date.min) or period.end not in (span.end, date.max):
        warnings.append(
            f"Only part of the period that was asked for is stored: {format_span(span)}."
        )
    context += describe_mixed_scores(timelines.registry, span)
    assessment = Assessment(
        status,
        headline,
        reasons,
        advice,
        warnings,
        status=status,
        span=span,
        context=context,
        figures_of=series.name,
    )
    if privacy.must_suppress(figures.panel) or not figures.panel.rows:
        return assessment
    return with_cost(assessment, figures, monitor, None)


def _worst_supported(
    timelines: TimelineBuilder, incidents: Sequence[Incident], span: Window
) -> Incident | None:
    """Return the worst incident, passing over an earlier one whose error has gone in `span`."""
    tested = 0
    for incident in incidents:
        is_about_curve = incident.indicator in CalibrationEvidence.indicators
        if incident.opened >= span.start or not is_about_curve:
            return incident
        if (tested := tested + 1) > _MAX_EARLIER_INCIDENTS_TESTED:
            return incident
        panel = Figures.pool(timelines, _series_of(timelines, incident), span).panel
        if not panel.rows or judge_sample(panel)[0] not in ("ok", "watch", "inconclusive"):
            return incident
    return None


def _series_of(
    timelines: TimelineBuilder, incident: Incident | None, latest: WindowResult | None = None
) -> Series:
    """Return the segment and class of an incident, or else the class of the latest verdict."""
    if incident:
        segment = timelines.stored.windows.series.get(incident.segment, OVERALL)
        return replace(segment, target=incident.evidence.target)
    classes = timelines.monitor.predictions.classes
    target = latest and latest.verdict.evidence.target
    return Series(target=target or classes[0][0]) if classes else OVERALL


def _describe_period(
    figures: Figures, disclosure: privacy.DisclosureControl
) -> tuple[str, list[str]]:
    """Return the status of the period's pooled rows, and the sentences that describe them."""
    if not figures.panel.rows:
        return "no_data", ["The period has no usable rows."]
    status, (first, *later) = judge_sample(figures.panel)
    first = f"In predictions made from {format_span(figures.span)}, {first[0].lower()}{first[1:]}"
    if privacy.must_suppress(figures.panel):
        first, later = privacy.suppression_notice(), []
    if target := figures.series.target:
        first = prefix_with_class(target, first)
    return status, [
        prefix_with_segment(first, disclosure.safe_name(figures.series.segment)),
        *later,
    ]
