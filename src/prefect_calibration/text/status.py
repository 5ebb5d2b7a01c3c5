"""Writes the sentences on a monitor's current state, its incidents and its recent days."""

from collections.abc import Iterable, Sequence
from datetime import date

from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, Acknowledgement, Incident
from prefect_calibration.core.window_data import RecentSummary
from prefect_calibration.core.windows import Cadence, Window
from prefect_calibration.text.expected import describe_expected
from prefect_calibration.text.formatting import (
    format_day,
    format_people_count,
    format_span,
    in_window,
    join_names,
    pluralise,
    prefix_with_label,
    window_name,
)
from prefect_calibration.text.labels import STATE_LABELS, indicator_label, lower_first


def in_segment(segment: str) -> str:
    """Return the words " in SEGMENT", as in "drift in ward=3", or "" for the segment `all`."""
    return "" if segment == ALL else f" in {segment}"


def prefix_with_segment(finding: str, segment: str) -> str:
    """Prefix a sentence with "In SEGMENT:", unless the segment is `all`."""
    return finding if segment == ALL else prefix_with_label(f"In {segment}", finding)


def status_title(name: str, assessment: Assessment, cadence: Cadence) -> str:
    """Return a one-line title for a monitor, such as "sepsis: drift in ward=3 in May 2020".

    The segment and the date are included only if the assessment has them.
    """
    state, since = assessment.state, f" since {assessment.since}" if assessment.since else ""
    if state == "new":
        return f"{name}: not judged yet"
    if state != assessment.status:
        return f"{name}: {state}{since}"
    when = since
    if assessment.window and not assessment.is_recent:
        when = f" {in_window(assessment.window.start, cadence)}"
    by = f", acknowledged by {assessment.acknowledged_by}" if assessment.acknowledged_by else ""
    return f"{name}: {state}{in_segment(assessment.segment)}{when}{by}"


def urgency_key(assessment: Assessment) -> tuple[int, bool, bool, date]:
    """Return a sort key that puts the monitor that most needs attention first.

    Monitors are sorted by these rules, each of which breaks the ties of the one before:

    - The worst state comes first.
    - Unacknowledged problems come before acknowledged ones.
    - Monitors with a recalibration that awaits approval come before those without.
    - The monitor that has been in its state longest comes first.
    """
    rank = list(STATE_LABELS).index(assessment.state)
    return rank, assessment.is_acknowledged, not assessment.ready, assessment.since or date.max


def describe_timing(incident: Incident, cadence: Cadence) -> str:
    """Return a sentence that says when an incident began, and which window and run revealed it."""
    run = f", by the run of {format_day(incident.found_at.date())}" if incident.found_at else ""
    unit = "day" if incident.is_recent else cadence
    began, revealed = (in_window(start, unit) for start in (incident.since, incident.opened))
    return f"It seems to have begun {began}, and was found {revealed}{run}."


def describe_acknowledgement(acknowledgement: Acknowledgement, subject: str | None = None) -> str:
    """Return a sentence that says who acknowledged an incident, when, and with what note.

    Args:
        subject: The words that name the incident. Leave them out if the context names it.
    """
    opening = f"{subject} was acknowledged" if subject else "Acknowledged"
    until = f", until {format_day(acknowledgement.until)}" if acknowledgement.until else ""
    return (
        f"{opening} by {acknowledgement.by} on {format_day(acknowledgement.at.date())}{until}: "
        f"{acknowledgement.note}"
    )


def acknowledger_names(incidents: Iterable[Incident]) -> str | None:
    """Return the names of the people who acknowledged the incidents, or None if nobody did.

    A count such as "(1 of 2)" follows if some of the incidents are not acknowledged.
    """
    acknowledgements = [each.acknowledged for each in incidents]
    names = [each.by for each in acknowledgements if each]
    share = (
        f" ({len(names)} of {len(acknowledgements)})" if len(names) < len(acknowledgements) else ""
    )
    return ", ".join(dict.fromkeys(names)) + share if names else None


def open_incident_reminders(incidents: Iterable[Incident], cadence: Cadence) -> list[str]:
    """Return a sentence for each `drift` or `miscalibrated` incident, to say that it is open.

    The sentences are added to the verdict of a window that could not be judged, so that nobody
    takes that verdict to mean that the incident is over.
    """
    return [
        f"The incident about {indicator_label(incident.indicator)}, opened for "
        f"{window_name(incident.opened, cadence)}, is still open."
        for incident in sorted(incidents, key=lambda each: each.subject)
        if incident.kind in CALIBRATION_KINDS
    ]


def describe_recent_days(recent: RecentSummary) -> list[str]:
    """Return the sentences that summarise the recent days, or an empty list if there are none."""
    if not recent.days:
        return []
    overall, span = recent.segments[0], format_span(Window(recent.start, recent.before))
    bad_rows = (
        f", of which {format_people_count(overall.bad_rows)} are bad" if overall.bad_rows else ""
    )
    sentences = [
        f"Not yet mature: {span}, with {format_people_count(overall.rows)} predictions{bad_rows}."
    ]
    if recent.last_prediction and not recent.days[-1].rows:
        sentences.append(f"The latest is from {format_day(recent.last_prediction)}.")
    if recent.delay_days:
        sentences.append(f"Rows are assumed to arrive {pluralise(recent.delay_days, 'day')} late.")
    if overall.psi is not None:
        sentences.append(
            f"The latest week's scores have a PSI of {overall.psi:.2f} against the reference."
        )
    if recent.expected and recent.expected_from:
        estimate = describe_expected(recent.expected, recent.reference_metrics)
        sentences.append(f"An estimate for the days from {format_day(recent.expected_from)} on:")
        sentences.append(lower_first(estimate))
    if overall.events is not None and overall.events_due is not None:
        seen = format_people_count(round(overall.events))
        sentences.append(
            f"There have been {seen} events so far, where {overall.events_due:,.0f} were expected."
        )
    return sentences


def describe_served(versions: Sequence[str]) -> str:
    """Return a clause that names the model versions that are being served.

    >>> describe_served(["v2"]), describe_served(["v2", "v1"])
    ('Version v2 is being served', 'Versions v2 and v1 are being served')
    """
    noun, verb = ("Version", "is") if len(versions) == 1 else ("Versions", "are")
    return f"{noun} {join_names(list(versions), 3)} {verb} being served"
