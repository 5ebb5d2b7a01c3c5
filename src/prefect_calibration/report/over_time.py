"""Builds the report's sections on the model's history: charts over time, incidents and notes."""

from collections.abc import Sequence
from datetime import date, timedelta
from functools import partial

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.grades import is_graded
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.series import ALL
from prefect_calibration.core.small_groups import is_small, small_group_note, too_few
from prefect_calibration.core.verdicts import (
    CALIBRATION_KINDS,
    UNJUDGED_STATUSES,
    UNUSABLE_STATUSES,
    WindowResult,
)
from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.report import timeline
from prefect_calibration.report.data import ReportData, result_for_class
from prefect_calibration.report.grades import rate_history_table
from prefect_calibration.report.page import Block, Chart, Legend, Section, SignOff
from prefect_calibration.report.timeline import Marks
from prefect_calibration.results.tables import Table
from prefect_calibration.stats.discrimination import threshold_metric_name
from prefect_calibration.text.formatting import (
    NumberFormatter,
    format_day,
    format_number,
    format_p_value,
    format_people_count,
    format_percent,
    format_span,
    outcome_formatter,
    pluralise,
    truncate,
)
from prefect_calibration.text.labels import RECALIBRATION_STATE_LABELS, STATUS_LABELS
from prefect_calibration.text.status import describe_acknowledgement
from prefect_calibration.timeline.windows import version_arrivals

MAX_NOTES_IN_LEGEND = 6
"""The largest number of the user's notes whose text is shown in the charts' legend."""
MAX_INCIDENTS_SHOWN = 10
MAX_OPEN_INCIDENTS_SHOWN = 30
MAX_THRESHOLDS_SHOWN = 4
_THRESHOLD_CHARTS = {
    "share_flagged": ("Alert burden", "The share of cases at or above each decision threshold."),
    "sensitivity": ("Events caught", "The share of events at or above each decision threshold."),
}
"""The title and caption of each chart of a metric at the decision thresholds, by metric name."""
_HEIGHT = 2.2


def incident_table(contents: ReportData, max_rows: int) -> list[Table]:
    """Return a list with one table of the incidents, or an empty list if there are none.

    Open incidents come before closed ones. Within each of those two groups, the incidents of the
    segment `all` come first, and otherwise the newest come first.
    """
    ordered = sorted(
        contents.incidents,
        key=lambda i: (i.closed is None, i.segment == ALL, i.opened),
        reverse=True,
    )
    rows = []
    for incident in ordered[:max_rows]:
        sentences = contents.disclosure.describe_incident(incident)
        if incident.segment != ALL:
            sentences = sentences[:1]
        elif incident.ending and not contents.disclosure.is_withheld(incident):
            sentences.append(incident.ending)
        if incident.withdrawn and incident.withdrawn not in sentences:
            sentences.append(incident.withdrawn)
        if incident.found_at:
            sentences.append(f"A run found it on {format_day(incident.found_at.date())}.")
        if incident.acknowledged:
            sentences.append(describe_acknowledgement(incident.acknowledged))
        description = " ".join([*sentences, f"Its id is {incident.id}."])
        state = f"Closed {format_day(incident.closed)}" if incident.closed else "Still open"
        state = "Withdrawn" if incident.withdrawn else state
        kind = STATUS_LABELS[incident.kind]
        where = contents.disclosure.name_in_sentence(incident.segment)
        rows.append(
            [
                format_day(incident.since),
                format_day(incident.opened),
                state,
                f"{kind}: {where}",
                description,
            ]
        )
    caption = ""
    if len(ordered) > len(rows):
        caption = f"{len(rows)} of {len(ordered):,}. The command “incidents” lists them all."
    headings = ["Began", "Found in", "State", "Incident", "What was found at the time"]
    anchors = [f"incident-{each.id}" for each in ordered[:max_rows]]
    return [Table("Incidents", headings, rows, caption, True, anchors)] if rows else []


def incident_sections(contents: ReportData) -> list[Section]:
    """Return a list with the section on incidents, or an empty list if there have been none."""
    count = len(contents.incidents)
    lead = f"In all: {count:,}. Still open: {len(contents.open_incidents) or 'none'}."
    limit = max(MAX_INCIDENTS_SHOWN, min(len(contents.open_incidents), MAX_OPEN_INCIDENTS_SHOWN))
    if contents.period:
        lead, limit = f"Open at some time in the period: {count}.", count
    lead += " Each is described as it was when it was found, so its figures are those of that time."
    return (
        [Section("incidents", "Incidents", lead, incident_table(contents, limit))] if count else []
    )


def shown_notes(contents: ReportData) -> list[tuple[date, str]]:
    """Return the date and text of each entry in the setting `notes`, oldest first.

    Notes that are dated outside the report's windows are left out.
    """
    span = _charted_span(contents)
    return sorted(
        each for each in contents.monitor.notes.items() if span.start <= each[0] < span.end
    )


def notes_legend(notes: Sequence[tuple[date, str]]) -> dict[str, str]:
    """Return the chart legend's entries for the user's dated notes, as texts keyed by CSS class.

    Each note gets its own entry. If there are more than `MAX_NOTES_IN_LEGEND` notes, there is only
    one entry, which refers the reader to the table of notes.
    """
    if len(notes) > MAX_NOTES_IN_LEGEND:
        return {"line": "Notes, listed below"}
    short_texts = (truncate(text, 50) for _, text in notes)
    return {
        f"line note-{number}": f"{number}: {text}" for number, text in enumerate(short_texts, 1)
    }


def excluded_spans(contents: ReportData) -> list[tuple[Window, str, str]]:
    """Return the span, segment and reason of each exclusion that overlaps the report's windows.

    Each span is cut to the dates that the report covers. It is then widened to whole windows,
    because an exclusion applies to every window that it overlaps.
    """
    unit, spans = contents.monitor.window, []
    for exclusion in contents.monitor.exclude:
        if exclusion.overlaps(_charted_span(contents)):
            last = window_of(
                min(exclusion.before, _charted_span(contents).end) - timedelta(days=1), unit
            )
            first = window_of(max(exclusion.start, _charted_span(contents).start), unit)
            spans.append((Window(first.start, last.end), exclusion.segment, exclusion.why))
    return sorted(spans)


def notes_and_exclusions_table(contents: ReportData) -> list[Table]:
    """Return a table of the user's notes and exclusions by date, or an empty list if none exist."""
    rows = [
        (when, [format_day(when), f"Note {number}", text])
        for number, (when, text) in enumerate(shown_notes(contents), 1)
    ]
    for span, segment, reason in excluded_spans(contents):
        rows.append(
            (
                span.start,
                [
                    format_span(span),
                    f"Excluded: {contents.disclosure.name_in_sentence(segment)}",
                    reason,
                ],
            )
        )
    ordered = [row for _, row in sorted(rows)]
    table = Table("Notes and excluded periods", ["When", "What", "Text"], ordered, is_wide=True)
    return [table] if rows else []


def _charted_span(contents: ReportData) -> Window:
    """Return the span from the first window of the report's history to the last."""
    return Window(contents.history[0].verdict.window.start, contents.history[-1].verdict.window.end)


def over_time_section(contents: ReportData) -> Section:
    """Return the section that charts the metrics of the segment `all`, window by window."""
    history, family, unit = contents.history, contents.monitor.family, contents.monitor.window
    reference = contents.reference_panel and contents.charted(contents.reference_panel)
    if target := contents.target:
        history = [
            result_for_class(each, target)
            for each in history
            if each.panel.classes or not each.panel.rows
        ]
        family = family.single_class_family
    marks = Marks(
        [each for each in contents.incidents if each.segment == ALL and not each.withdrawn],
        _change_markers(contents),
        shown_notes(contents),
        [(span.start, span.end) for span, _, _ in excluded_spans(contents)],
        contents.monitor.reference.start if contents.monitor.reference else date.min,
    )
    charts = [
        Chart(
            *display.chart,
            _describe_trend(history, metric, format_p_value if metric == "hl_p" else format_number),
            partial(timeline.plot_metric, history, metric, reference, marks),
            _HEIGHT,
        )
        for metric, display in family.metric_displays.items()
        if display.chart
    ]
    if contents.current and is_graded(contents.current.panel):
        draw = partial(timeline.plot_metric, history, "gini", reference, marks)
        caption = "1 is a perfect ranking and 0 a coin toss. Recalibration cannot raise it."
        trend = _describe_trend(history, "gini", format_number)
        charts[-1] = Chart("Discrimination: the Gini index", caption, trend, draw, _HEIGHT)
    sizes = sorted(result.panel.rows for result in history)
    charts += [
        Chart(
            "Volume",
            f"Cases in each {unit}. A sudden fall usually means that data are missing.",
            f"From {format_people_count(sizes[0])} to {format_people_count(sizes[-1])} cases with "
            "an outcome.",
            partial(timeline.plot_volume, history, marks),
            _HEIGHT,
        ),
        Chart(
            family.terminology.mean_outcome,
            "The two lines should move together. A gap that lasts is miscalibration."
            + _pooling_note(),
            _describe_trend(history, "mean_outcome", outcome_formatter(family)),
            partial(timeline.plot_means, history, marks),
            _HEIGHT,
        ),
    ]
    lead = (
        f"{pluralise(len(history), unit)}, "
        f"{format_span(Window(history[0].verdict.window.start, history[-1].verdict.window.end))}, "
        "each with its 95% interval. "
    )
    lead += f"The charts show the class {target} against the rest. " if target else ""
    if contents.reference:
        noun = "people" if contents.monitor.predictions.person_columns else "cases"
        lead += (
            f"They are compared with the reference, {contents.reference.name}. These "
            f"intervals treat the {noun} as independent. The verdict also allows for random "
            f"effects that move whole days, so {unit}s can lie outside the tolerance without an "
            "incident."
        )
        if any(result.recalibration for result in history):
            lead += (
                " While a recalibration is live, the reference is the period on which it was "
                "fitted and tested."
            )
    elif contents.monitor.reference is PERFECT:
        lead += "This monitor has no reference, so they are compared with perfect calibration."
    else:
        lead += "The reference is not complete yet, so there is nothing to compare them with."
    if history[0].verdict.window.start < marks.reference_from:
        lead += (
            f" Those before {format_day(marks.reference_from)} were judged by an earlier reference."
        )
    if small_windows := sum(map(is_small, sizes)):
        lead += f" Not drawn: {pluralise(small_windows, unit)} of {too_few()}."
    blocks: list[Block] = [_legend(contents, history, marks), *charts]
    blocks += _threshold_charts(contents, marks)
    blocks += rate_history_table(contents) if family.has_exposure else []
    return Section("time", "Over time", lead, [*blocks, *notes_and_exclusions_table(contents)])


def _pooling_note() -> str:
    return small_group_note(" Neighbouring windows are pooled if a count would describe {}.")


def _change_markers(contents: ReportData) -> list[tuple[date, str]]:
    """Return a date and a chart label for each change in how the scores were produced.

    The changes are that a recalibration went live or stopped being live, and that a new model
    version appeared.
    """
    labels = {
        day: f"recal. {recalibration.number}" if recalibration else "recal. off"
        for day, recalibration, _ in contents.recalibrations.activations
    }
    return [*labels.items(), *version_arrivals([each.verdict for each in contents.history])]


def _threshold_charts(contents: ReportData, marks: Marks) -> list[Chart]:
    """Return two charts over time: the share of cases flagged, and the sensitivity.

    Each chart has one line for each decision threshold, up to `MAX_THRESHOLDS_SHOWN` lines. The
    list is empty if the user has set no decision thresholds.
    """
    monitor, charts = contents.monitor, []
    for metric in filter(monitor.family.threshold_metrics.__contains__, _THRESHOLD_CHARTS):
        limits = {
            threshold: monitor.drift.limits.get(threshold_metric_name(metric, threshold))
            for threshold in monitor.chosen_thresholds
        }
        # If there are too many thresholds, those with a limit on this metric are preferred.
        chosen = sorted(
            sorted(limits, key=lambda threshold: not limits[threshold])[:MAX_THRESHOLDS_SHOWN]
        )
        bounds = {
            threshold: [limit.min, limit.max] if (limit := limits[threshold]) else []
            for threshold in chosen
        }
        title, caption = _THRESHOLD_CHARTS[metric]
        caption += " A dotted line is a limit." if any(bounds.values()) else ""
        caption += _pooling_note()
        last = contents.history[-1].judged
        latest = (
            f"{format_percent(privacy.safe_estimate(last, metric, threshold).value)} "
            f"at {threshold:g}"
            for threshold in chosen
        )
        draw = partial(timeline.plot_thresholds, contents.history, metric, bounds, marks)
        charts.append(Chart(title, caption, f"Most recently {', '.join(latest)}.", draw, _HEIGHT))
    return charts if monitor.chosen_thresholds else []


def _legend(contents: ReportData, history: Sequence[WindowResult], marks: Marks) -> Legend:
    """Return the legend of the charts over time, with only the symbols that the charts use."""
    statuses = {result.verdict.status for result in contents.history}
    end, reference = contents.history[-1].verdict.window.end, contents.reference_panel
    metric = contents.monitor.family.intercept_metric
    drawn = [r for r in history if privacy.safe_trend_metric(r.judged, metric).value is not None]
    marked = {result.verdict.status for result in drawn}
    has_reference = bool(
        drawn and reference and not privacy.must_suppress(contents.charted(reference))
    )
    has_tolerance = any(result.verdict.evidence.tolerance for result in history)
    has_baseline = has_reference or (drawn and any(map(timeline.is_against_perfect, history)))
    entries = (
        ("hollow", "Not compared", marked & {"reference", "too_few_events"}),
        ("dot inconclusive", "Inconclusive", "inconclusive" in marked),
        ("dot", "No drift", "ok" in marked),
        ("triangle", "Watch", "watch" in marked),
        ("diamond", "Incident open", marked & set(CALIBRATION_KINDS)),
        ("dashed", "Reference", has_reference),
        ("band", "Tolerance", has_baseline and has_tolerance),
        ("dotted", "Ideal", drawn),
        ("hatch", "Could not be judged", statuses & set(UNJUDGED_STATUSES) - {"excluded"}),
        ("shade", "Excluded, wholly or in part", marks.excluded),
        (
            "cross",
            "Before correction",
            any(
                result.corrected
                for result in contents.history
                if result.is_assumed or not marks.excluded
            ),
        ),
        ("cross as-read", "With the excluded cases", marks.excluded),
        (
            "change",
            "New model version or recalibration"
            if contents.monitor.predictions.version
            else "Recalibration",
            any(history[0].verdict.window.start <= when <= end for when, _ in marks.changes),
        ),
    )
    used = {mark: meaning for mark, meaning, is_used in entries if is_used}
    return Legend(used | notes_legend(marks.notes))


def _describe_trend(history: Sequence[WindowResult], metric: str, show: NumberFormatter) -> str:
    """Return a sentence on a metric's range and latest value, as the alt text of its chart."""
    usable = [result for result in history if result.verdict.status not in UNUSABLE_STATUSES]
    estimates = (privacy.safe_trend_metric(result.judged, metric).value for result in usable)
    if not (values := [each for each in estimates if each is not None]):
        return "There is too little data to draw."
    return f"From {show(min(values))} to {show(max(values))}; most recently {show(values[-1])}."


def period_name(period: Window) -> str:
    """Return a phrase that names a period's dates, to follow the word "Review" in a title.

    >>> period_name(Window(date.min, date(2024, 4, 1)))
    'up to 31 Mar 2024'
    """
    if period.start == date.min:
        return f"up to {format_day(period.end - timedelta(days=1))}"
    return (
        f"from {format_day(period.start)}"
        if period.end == date.max
        else f"of {format_span(period)}"
    )


def sign_off_section(contents: ReportData) -> Section:
    """Return the section that ends a review: the period's decisions, and a place to sign.

    The decisions are those in the monitor's log, such as approvals and acknowledgements.
    """
    lead = f"Decisions that took effect in the period: {len(contents.decisions) or 'none'}."
    rows = [_decision_row(decision) for decision in contents.decisions]
    table = Table("Decisions", ["From", "By", "Decision", "Why"], rows, is_wide=True)
    return Section(
        "record", "Decisions and sign-off", lead, [*([table] if rows else []), SignOff()]
    )


def _decision_row(decision: Decision) -> list[str]:
    """Return the cells of one decision's row in the table: its day, author, action and reason."""
    what = decision.kind.replace("_", " ").capitalize()
    if decision.incident:
        what = f"Incident {decision.incident}: {decision.kind.replace('raised', 'raised again')}"
    elif decision.kind in RECALIBRATION_STATE_LABELS:
        what = f"Recalibration {decision.version}: {RECALIBRATION_STATE_LABELS[decision.kind]}"
    return [format_day(decision.day), decision.person or "The monitor", what, decision.reason]
