"""Assembles a monitor's report from its sections, and builds the section on data quality."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from importlib.metadata import version
from itertools import groupby
from math import expm1

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.grades import is_graded
from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import PERFECT, Relation
from prefect_calibration.core.evidence import Evidence
from prefect_calibration.core.row_states import BAD_FOLLOW_UP_STATES, BAD_SIZE_STATES
from prefect_calibration.core.small_groups import is_small, too_few
from prefect_calibration.core.windows import Window
from prefect_calibration.report.cause import cause_sections
from prefect_calibration.report.data import ReportData
from prefect_calibration.report.grades import back_test_sections, class_sections
from prefect_calibration.report.models import model_sections, recalibration_section
from prefect_calibration.report.over_time import (
    incident_sections,
    over_time_section,
    period_name,
    sign_off_section,
)
from prefect_calibration.report.page import Block, Page, Section
from prefect_calibration.report.recent import recent_sections
from prefect_calibration.report.sample import panel_sections
from prefect_calibration.report.segments import segment_comparison_sections, segments_section
from prefect_calibration.report.summary import summarise
from prefect_calibration.results.tables import Table, describe_case_counts
from prefect_calibration.text.calibration import as_sentence, assumption_note
from prefect_calibration.text.formatting import (
    format_day,
    format_duration,
    format_people_count,
    format_percent,
    format_span,
    pluralise,
)
from prefect_calibration.text.labels import ROW_STATE_LABELS, STATUS_LABELS

MAX_FAILED_SPANS_SHOWN = 12
_SETTING_DEPENDENT_REASONS = (
    *BAD_SIZE_STATES,
    *BAD_FOLLOW_UP_STATES,
    "zero_weight",
    "untimed",
    "after_event",
    "treated",
)
"""The reasons for leaving out a row that arise only with certain settings.

The table of row counts lists such a reason only if it occurred.
"""


def monitor_page(contents: ReportData, content_hash: str = "", home: str | None = None) -> Page:
    """Assemble a monitor's report from its sections.

    If `contents.period` is set, the report covers that period instead of the current state.

    Args:
        content_hash: A hash of the report's inputs. It is embedded in the page, so that a later run
            can tell whether the report is up to date.
        home: The link to the index page, if the report is part of a site.
    """
    sections = []
    if contents.history:
        back_test = _back_test_sections(contents)
        # Whoever validates a rating scale looks for its back-test first.
        leads = contents.current and is_graded(contents.current.panel)
        sections = [
            *(back_test if leads else []),
            *cause_sections(contents),
            over_time_section(contents),
            *incident_sections(contents),
            *_current_calibration_sections(contents),
            segments_section(contents),
            *segment_comparison_sections(contents),
            *([] if leads else back_test),
            *model_sections(contents.monitor.family, contents.model_comparison),
        ]
    name, family = contents.monitor.name, contents.monitor.family
    if contents.period:
        sections += [provenance_section(contents), sign_off_section(contents)]
        subject = f"Review {period_name(contents.period)}"
        return Page(name, family, summarise(contents), sections, content_hash, subject, home)
    # The section on recent days comes first if they have an open incident. Otherwise it follows the
    # sections on mature windows.
    has_recent_incident = any(incident.is_recent for incident in contents.open_incidents)
    position = 0 if has_recent_incident else len(sections)
    sections[position:position] = recent_sections(contents)
    if contents.history or contents.recalibrations.records:
        sections.append(recalibration_section(contents))
    sections.append(provenance_section(contents))
    subject = f"As of {format_day(contents.as_of)}" if contents.as_of else Page.subject
    period = format_span(contents.assessment.span) if contents.assessment.span else ""
    return Page(name, family, summarise(contents), sections, content_hash, subject, home, period)


def _back_test_sections(contents: ReportData) -> list[Section]:
    if (now := contents.current) is None:
        return []
    segments = {name: contents.charted(each) for name, each in now.panel.segments.items()}
    panel = (
        privacy.protect(
            replace(contents.charted(now.panel), segments=segments), contents.assessment.segment
        )
        if contents.target
        else now.panel
    )
    of_class = f", the class {contents.target}" if contents.target else ""
    return back_test_sections(panel, f"{format_span(now.span)}{of_class}")


def _current_calibration_sections(contents: ReportData) -> list[Section]:
    """Return the sections on calibration in the latest windows, or in `contents.period` if set."""
    now, reference = contents.current, contents.reference
    if now is None:
        return []
    when = "in the period" if contents.period else "now"
    panel = contents.charted(now.panel)
    before = contents.charted(reference.panel) if reference else None
    lead = f"All cases, {format_span(now.span)}: {describe_case_counts(panel)}."
    if reference and before:
        counts = describe_case_counts(before)
        lead += f" The reference is {reference.name}: {counts}."
    last_day = now.span.end - timedelta(days=1)
    if assumed := contents.recalibrations.assumed_on(last_day):
        lead += f" {assumption_note(assumed.number)}"
    elif live := contents.recalibrations.live_on(last_day):
        lead += f" Predictions are as corrected by recalibration {live.number}, while it was live."
    of_class = f" of the class {contents.target}" if contents.target else ""
    title = f"Calibration{of_class} {when}{', against the reference' if reference else ''}"
    sections = panel_sections(panel, before, title, lead, contents.monitor.chosen_thresholds)
    return [*sections, *class_sections(now.panel, contents.history)]


def provenance_section(contents: ReportData) -> Section:
    """Return the section that lists the monitor's settings and its quality checks' results."""
    settings = Table("Settings", ["Setting", "Value"], list(_setting_rows(contents)))
    if not contents.history:
        return Section(
            "quality", "Data quality and provenance", "No data have been read yet.", [settings]
        )
    statuses = [result.verdict.status for result in contents.history]
    failed, empty = statuses.count("bad_data"), statuses.count("no_data")
    excluded = statuses.count("excluded")
    passed = len(statuses) - failed - empty - excluded
    lead = f"{passed:,} of {pluralise(len(statuses), contents.monitor.window)} passed the checks."
    lead += f" {failed:,} failed." if failed else ""
    lead += f" {empty:,} had no data." if empty else ""
    lead += f" Excluded: {excluded:,}." if excluded else ""
    blocks: list[Block] = [_row_counts_table(contents), settings, *_failed_windows_table(contents)]
    return Section("quality", "Data quality and provenance", lead, blocks)


def _row_counts_table(contents: ReportData) -> Table:
    """Return a table that counts the usable predictions, and those left out for each reason."""
    starts = [result.verdict.window.start for result in contents.history]
    row_counts = [contents.row_counts[start] for start in starts]
    predictions = sum(counts.predictions for counts in row_counts)
    labels = {"usable": "Usable", **ROW_STATE_LABELS}
    totals = {name: sum(getattr(counts, name) for counts in row_counts) for name in labels}
    # If any count is small, the usable share is suppressed too, since subtraction would reveal it.
    has_small_count = any(map(is_small, totals.values()))
    rows = []
    for name, total in totals.items():
        if not total and name in _SETTING_DEPENDENT_REASONS:
            continue
        is_suppressed = has_small_count if name == "usable" else is_small(total)
        share = format_percent(total / predictions) if total and not is_suppressed else ""
        latest = getattr(row_counts[-1], name)
        rows.append([labels[name], format_people_count(latest), format_people_count(total), share])
    return Table(
        "Predictions, and what the checks found",
        ["Predictions", f">Latest {contents.monitor.window}", ">In all", ">Share"],
        rows,
        "Cases without an outcome are left out. If they differ from the others, the results are "
        f"biased.{f' A count with < describes {too_few()}.' if has_small_count else ''}",
    )


def _failed_windows_table(contents: ReportData) -> list[Table]:
    """Return a list with one table of the latest windows that had bad data or no data.

    Consecutive windows with the same status share a row. The list is empty if there are no such
    windows.
    """
    rows = []
    for status, group in groupby(contents.history, lambda result: result.verdict.status):
        if status in ("bad_data", "no_data"):
            run = list(group)
            span = Window(run[0].verdict.window.start, run[-1].verdict.window.end)
            cases = contents.row_counts[span.start].predictions
            reasons = privacy.safe_sentences(run[0].verdict.reasons, Evidence(), cases)
            rows.append([format_span(span), STATUS_LABELS[status], " ".join(reasons)])
    caption = (
        f"The latest {MAX_FAILED_SPANS_SHOWN} of {len(rows):,}."
        if len(rows) > MAX_FAILED_SPANS_SHOWN
        else ""
    )
    headings = ["When", "Status", "Why, in the first window"]
    latest = rows[::-1][:MAX_FAILED_SPANS_SHOWN]
    table = Table("Windows that could not be judged", headings, latest, caption, is_wide=True)
    return [table] if rows else []


def _setting_rows(contents: ReportData) -> Iterator[tuple[str, str]]:
    """Yield a label and a value for each of the monitor's main settings.

    Connection URLs and the text of queries are never included, since they may contain a password.
    """
    monitor, outcomes, family = contents.monitor, contents.monitor.outcomes, contents.monitor.family
    columns = ", ".join(column for _, column in monitor.predictions.classes)
    yield "Predictions", _describe_source(monitor.predictions, columns or monitor.predictions.value)
    yield (
        "Outcomes",
        _describe_source(outcomes if outcomes.is_set else monitor.predictions, outcomes.value),
    )
    if outcomes.event:
        within = f", within {format_duration(outcomes.within)}" if outcomes.within else ""
        yield "Event", outcomes.event + within
    elif outcomes.within:
        yield "Event", f"Within {format_duration(outcomes.within)}"
    allowed = f"Left out, up to {monitor.quality.max_missing_outcomes * 100:g}% of a window"
    as_none = "Counted as no event" if family.has_events else "Counted as 0"
    yield "Missing outcomes", allowed if outcomes.missing == "unknown" else as_none
    when = f"{format_duration(outcomes.delay)} after" if outcomes.delay else "when"
    yield "Window", f"A {monitor.window} ({monitor.timezone}), judged {when} it ends"
    if reference := contents.reference:
        capitalised = reference.name[0].upper() + reference.name[1:]
        yield (
            "Reference",
            f"{capitalised}, {pluralise(reference.panel.rows, 'case')}",
        )
    elif monitor.reference is PERFECT:
        yield (
            "Reference",
            "None: the model is compared with perfect calibration",
        )
    tolerances = (result.verdict.evidence.tolerance for result in reversed(contents.history))
    if tolerance := next(filter(None, tolerances), None):
        formatted = (
            f"A/E {expm1(size):.0%}"
            if name == "level" and family.has_exposure
            else f"{name} {float(f'{size:.3g}'):,g}"
            for name, size in tolerance.items()
            if size
        )
        yield "Tolerance", as_sentence(", ".join(formatted)).removesuffix(".")
    yield "False alarms", f"Aimed at a {monitor.drift.false_alarms_per_year * 100:g}% chance a year"
    yield from _optional_setting_rows(monitor)
    yield "Fingerprint", monitor.fingerprint
    yield "Software", f"prefect-calibration {version('prefect-calibration')}"


def _optional_setting_rows(monitor: Monitor) -> Iterator[tuple[str, str]]:
    """Yield a label and a value for each optional setting that the monitor uses."""
    for metric, limit in monitor.drift.limits.items():
        bounds = limit.model_dump(exclude_none=True).items()
        yield f"Limit on {metric}", ", ".join(f"{name} {bound:g}" for name, bound in bounds)
    yield from ((key.capitalize(), name) for key, name in monitor.predictions.size_columns.items())
    if monitor.outcomes.followed_until:
        yield "Censored at", monitor.outcomes.followed_until
    if monitor.outcomes.competing:
        yield "Competing events", ", ".join(monitor.outcomes.competing)
    if monitor.predictions.repeats:
        yield "Repeated scores", monitor.predictions.repeats.capitalize()
    if monitor.segments:
        yield "Segments", ", ".join(monitor.segments)
    if monitor.quality.suite:
        yield "Own checks", monitor.quality.suite.name


def _describe_source(relation: Relation, column: str | None) -> str:
    """Return the phrase "COLUMN in TABLE", which says where a column is read from."""
    where = "a query" if relation.query else "the source file"
    return f"{column or 'Events'} in {relation.table or where}"
