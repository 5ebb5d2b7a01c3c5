"""Composes an alert as text for people, in full or shortened, and as JSON for programs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from prefect_calibration.assessment import privacy
from prefect_calibration.config import Monitor
from prefect_calibration.config.routes import is_in_segment
from prefect_calibration.core.decisions import RecalibrationState
from prefect_calibration.core.evidence import CalibrationEvidence
from prefect_calibration.core.findings import Alert, Assessment, Finding
from prefect_calibration.core.serialization import slug
from prefect_calibration.core.series import ALL
from prefect_calibration.core.small_groups import is_small
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, Incident
from prefect_calibration.text.advice import (
    advice_for,
    deployment_advice,
    grouping_advice,
    next_step,
)
from prefect_calibration.text.calibration import as_sentence, cause_summary, with_cause
from prefect_calibration.text.evidence import likely_causes
from prefect_calibration.text.formatting import in_window, join_names, neutralise_markup
from prefect_calibration.text.labels import FINDING_TITLES, RECALIBRATION_STATE_LABELS
from prefect_calibration.text.status import describe_served, in_segment

PAYLOAD_VERSION = 1
MAX_PROBLEMS_IN_FULL = 3
"""The number of problems at the top of an alert that get more than their first sentence."""
MAX_PROBLEMS_LISTED = 15
MAX_IDS_LISTED = 8
MAX_PROBLEM_WORDS = 65
"""The length beyond which a problem gets no further sentence. It keeps an alert under 120 words."""
MAX_FINDING_LENGTH = 1_400
"""The number of characters after which the text of one finding is cut off."""
Severity = Literal["failure", "warning", "info", "success"]


@dataclass(frozen=True)
class MessageText:
    """Holds the parts of an alert's body as plain text, so that the body can be shortened.

    Attributes:
        findings: One paragraph for each problem.
        step: The one thing to do next, or "" if there is nothing.
        link: The URL of the monitor's report or, failing that, of the flow run.
        origin: The monitor's name and owner, and the time of the alert.
        ids: The ids of the incidents and of the alert, by which people can look them up.
        review_link: The URL of the flow run in which a recalibration awaits a decision, if any.
        link_format: The template in which a link is written.
    """

    findings: Sequence[str]
    step: str
    link: str | None
    origin: str
    ids: str
    review_link: str | None = None
    link_format: str = "{label}: {url}"

    @property
    def full_text(self) -> str:
        """The full body, with nothing shortened."""
        return _join_paragraphs(
            *self.findings, self._step_line, self._link_line, f"{self.origin}, {self.ids}"
        )

    @property
    def _step_line(self) -> str:
        return f"What to do: {self.step}" if self.step else ""

    @property
    def _link_line(self) -> str:
        links = {"Review": self.review_link, "Report": self.link}
        return "\n".join(
            self.link_format.format(label=label, url=url) for label, url in links.items() if url
        )

    def shortened_to_fit(self, fits: Callable[[str], bool]) -> str:
        """Return the alert's body, shortened until the function `fits` returns true for it.

        The text of the findings is truncated first. As a last resort, the findings and the links
        are dropped, and the next step is truncated. The ids of the incidents and of the alert are
        always kept.
        """
        if fits(self.full_text):
            return self.full_text
        findings, step, ids = _join_paragraphs(*self.findings), self._step_line, self.ids
        for footer in (_join_paragraphs(step, self._link_line, ids), _join_paragraphs(step, ids)):
            if fits(footer):
                return _truncate_to_fit(findings, footer, fits)
        return _truncate_to_fit(step, ids, fits)


def _truncate_to_fit(text: str, footer: str, fits: Callable[[str], bool]) -> str:
    """Return `text` followed by `footer`, truncating `text` just enough for `fits` to pass."""
    sizes = range(1, len(text) + 1)
    size = bisect_left(
        sizes, True, key=lambda size: not fits(_join_paragraphs(_truncate(text, size), footer))
    )
    return _join_paragraphs(_truncate(text, size), footer)


def _truncate(text: str, size: int) -> str:
    """Cut `text` to at most `size` characters and add an ellipsis, if it is longer than that.

    The cut is made between words, because part of a number would read as a different number.

    >>> _truncate("on 4,321 rows", 6)
    'on...'
    """
    if len(text) <= size:
        return text
    kept = text[: size + 1].rpartition(" ")[0]
    return f"{kept}..." if kept else ""


def _join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


@dataclass(frozen=True)
class Message:
    """Holds one alert, ready to be sent to any kind of destination.

    Attributes:
        id: The key by which a destination recognises a message that it has already received. It is
            the alert's id, except in `pager_messages`.
        title: The title, in plain text.
        text: The parts of the body, in plain text.
        payload: The JSON that webhooks and Prefect deployments receive. The manual describes it.
        pager_messages: The alert split into one message per incident, for paging services such as
            PagerDuty. The `id` of such a message identifies the incident, so that the service can
            match the message that opens an incident with the one that ends it.
    """

    id: str
    title: str
    text: MessageText
    severity: Severity
    payload: dict[str, Any]
    pager_messages: Sequence["Message"] = ()

    @property
    def body(self) -> str:
        return self.text.full_text

    @property
    def is_ending(self) -> bool:
        """Whether the message says that a problem has ended.

        A paging service, such as PagerDuty, is then told to mark the problem as resolved.
        """
        return self.severity == "success"


def compose(monitor: Monitor, alert: Alert) -> Message:
    """Return the message for an alert.

    The message's `pager_messages` hold the same alert split by incident, for paging services such
    as PagerDuty.
    """
    with monitor.privacy.applied():
        return _compose_with_pages(monitor, alert)


def _compose_with_pages(monitor: Monitor, alert: Alert) -> Message:
    # Only the latest finding on each incident is paged, so that nobody is woken for an incident
    # that has already ended.
    latest_by_key = {_page_key(monitor, finding): finding for finding in alert.findings}
    pages = [
        replace(_compose_message(monitor, replace(alert, findings=[finding])), id=key)
        for key, finding in latest_by_key.items()
    ]
    return replace(
        _compose_message(monitor, alert, _open_incident_label(alert)), pager_messages=pages
    )


def _open_incident_label(alert: Alert) -> str | None:
    """Return a label for the monitor's worst open incident, such as "Bad data in ward=3".

    The label is added to the alert's title, so that an alert about something else still reminds
    people of the incident. The result is None if no open incident determines the monitor's
    assessment, or if this alert itself announces an incident of the same type.
    """
    assessment = alert.assessment
    if not (assessment and assessment.incident and assessment.state == assessment.status):
        return None
    is_announced = any((f.subject, f.event) == (assessment.state, "opened") for f in alert.findings)
    return (
        None
        if is_announced
        else f"{FINDING_TITLES[assessment.state]}{in_segment(assessment.segment)}"
    )


def _page_key(monitor: Monitor, finding: Finding) -> str:
    """Return the key by which a service such as PagerDuty matches a problem's start and end.

    For an incident, the key is the id that it had when its opening was announced. That can differ
    from its present id, if its windows have been judged again since. For any other finding, the key
    is made from the monitor's name and the finding's topic.
    """
    if incident_id := finding.details.get("announced_as") or finding.details.get("id"):
        return str(incident_id)
    return slug(f"{monitor.name} {finding.topic}{' live' if _automatic_switch(finding) else ''}")


def _compose_message(monitor: Monitor, alert: Alert, still_open: str | None = None) -> Message:
    """Return the message for an alert's findings, with the most urgent finding in the title.

    Args:
        still_open: The label of an incident that is still open, to add to the title as a reminder.
    """
    problems = _group_by_problem(alert.findings)
    latest = {id(each) for each in _latest_per_topic(alert.findings)}
    current = [problem for problem in problems if any(id(each) in latest for each in problem)]
    assessment = alert.assessment
    has_drift = any(
        each.subject in CALIBRATION_KINDS and not each.is_ending for each, *_ in current
    )
    others = sum(not (has_drift and each.subject == "ready") for each, *_ in current[1:])
    reminder = f"{still_open} is still open. " if still_open else ""
    title = f"{monitor.name}: {reminder}{_heading(current[0])}"
    title += f" (and {others} more)" if others else ""
    paragraphs = []
    for index, problem in enumerate(problems[:MAX_PROBLEMS_LISTED]):
        # Beside the drift that it corrects, a recalibration needs no more than its announcement.
        is_brief = index >= MAX_PROBLEMS_IN_FULL or (has_drift and problem[0].subject == "ready")
        paragraphs.append(_describe_problem(monitor, problem, assessment, is_brief=is_brief))
    if (omitted := len(problems) - MAX_PROBLEMS_LISTED) > 0:
        paragraphs.append(f"And {omitted:,} more. 'prefect-calibration incidents' lists them all.")
    if assessment and assessment.versions:
        paragraphs.append(f"{describe_served(assessment.versions)}.")
    step = _next_step([problem[0] for problem in current], assessment)
    return _build_message(monitor, alert, title, paragraphs, step, _severity(current[0][0]))


def _group_by_problem(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Group the findings that report one problem in several segments, most urgent first."""
    topic_rank = {each.topic: rank for rank, each in enumerate(_latest_per_topic(findings))}
    problems: list[list[Finding]] = []
    for finding in sorted(findings, key=lambda each: topic_rank[each.topic]):
        if problem := next((each for each in problems if _is_same_problem(each, finding)), None):
            problem.append(finding)
        else:
            problems.append([finding])
    return problems


def _is_same_problem(problem: Sequence[Finding], finding: Finding) -> bool:
    """Return whether a finding reports, for another segment, what a problem's findings do."""
    lead, first, other = problem[0], problem[0].incident, finding.incident
    if not (first and other) or any(each.topic == finding.topic for each in problem):
        return False

    def circumstances(each: Finding, incident: Incident) -> tuple[object, ...]:
        kind = "drift" if incident.subject in CALIBRATION_KINDS else incident.subject
        flags = (
            each.is_ending,
            each.awaits_deployment,
            "raised" in each.details,
            "withdrawn" in each.details and bool(each.details["withdrawn"]),
        )
        return kind, incident.evidence.version, flags

    if circumstances(lead, first) != circumstances(finding, other):
        return False
    a, b = first.evidence, other.evidence
    if lead.is_ending or not (
        isinstance(a, CalibrationEvidence) and isinstance(b, CalibrationEvidence)
    ):
        return first.indicator == other.indicator or lead.is_ending
    if a.indicator == b.indicator and a.target == b.target:
        return (a.change or 0) * (b.change or 0) >= 0
    # An error in all cases can show as another term of the curve, or another class, in a segment.
    return not _is_about_segment(lead)


def _describe_problem(
    monitor: Monitor, problem: Sequence[Finding], assessment: Assessment | None, *, is_brief: bool
) -> str:
    """Return the paragraph on one problem: its heading, what was found, and where else it is."""
    lead, heading = problem[0], _heading(problem)
    sentences = [lead.text]
    if is_brief and lead.subject == "ready" and lead.details.get("state") == "ready":
        return f"Recalibration {lead.details['version']} is ready for approval."
    if incident := lead.incident:
        if not lead.is_ending:
            sentences = _describe_incident(incident, assessment)
            sentences[0] = " ".join(filter(None, [lead.details.get("raised"), sentences[0]]))
        else:
            found = in_window(incident.opened, "day" if incident.is_recent else monitor.window)
            heading += f" (found {found})"
    others = [_segment_name(each) for each in problem[1:] if _is_about_segment(each)]
    elsewhere = (
        f" It shows in {join_names(others, 3)}." if others and not _is_about_segment(lead) else ""
    )
    text, *later = sentences
    for sentence in [] if is_brief else later:
        if len(f"{heading} {text} {sentence}{elsewhere}".split()) <= MAX_PROBLEM_WORDS:
            text += f" {sentence}"
    if len(text) > MAX_FINDING_LENGTH:
        text = f"{text[:MAX_FINDING_LENGTH]}..."
    return (text if text.startswith(heading) else f"{heading}. {text}") + elsewhere


def _describe_incident(incident: Incident, assessment: Assessment | None) -> list[str]:
    """Return the sentences that an alert may use about an open incident, the most useful first.

    The statistics of a calibration incident are left to the report and the JSON.
    """
    evidence = incident.evidence
    is_leading = assessment and (assessment.incident, assessment.state) == (
        incident.id,
        incident.kind,
    )
    if privacy.describes_small_group(evidence, 0) and not is_leading:
        return [privacy.notice_for(evidence)]
    if not isinstance(evidence, CalibrationEvidence):
        return with_cause(incident.reasons, evidence)
    first, cost = incident.reasons[0], None
    if assessment and is_leading:
        first, cost = assessment.reasons[0], assessment.cost
        # The heading names the segment already.
        first = as_sentence(first.removeprefix(f"In {incident.segment}: "))
    clues = [cause_summary(evidence.cause)] if evidence.cause else likely_causes(evidence)
    return [first, *filter(None, [cost]), *clues]


def _next_step(findings: Sequence[Finding], assessment: Assessment | None) -> str:
    """Return the one step that an alert asks for, given its findings in order of urgency."""
    to_act_on = [each for each in findings if each.awaits_deployment or not each.is_ending]
    if not to_act_on:
        return next_step(assessment.advice) if assessment else "Nothing."
    finding = to_act_on[0]
    if finding.subject in CALIBRATION_KINDS:
        ready = next((each for each in to_act_on if each.subject == "ready"), None)
        # Nobody should be asked to approve a recalibration without hearing that it fixes little.
        caveat = grouping_advice(finding.incident.evidence.cause) if finding.incident else []
        if ready and caveat and assessment and caveat[0] in assessment.advice:
            return caveat[0]
        finding = ready or finding
    if finding.awaits_deployment:
        return deployment_advice(assessment.assumed_recalibration if assessment else None)
    incident = finding.incident
    if assessment and incident and assessment.incident == incident.id:
        return next_step(assessment.advice)
    subject = "review" if finding.review_url else _automatic_switch(finding) or finding.subject
    evidence = incident.evidence if incident else None
    steps = advice_for(subject, evidence, is_segment=_is_about_segment(finding))
    return " ".join(steps) if subject == "failed" else next_step(steps)


def _segment_name(finding: Finding) -> str:
    """Return the name of a finding's segment, unless the segment is a small group."""
    rows = finding.incident.evidence.rows if finding.incident else 0
    return (
        privacy.SMALL_SEGMENT
        if is_small(rows) and _is_about_segment(finding)
        else finding.segment or ALL
    )


def compose_test_message(monitor: Monitor, alert: Alert) -> Message:
    """Return a test message, which shows whether a destination receives alerts.

    A paging service, such as PagerDuty, gets two messages: one that raises a test problem, and one
    that resolves it.
    """
    text = "This is a test. Alerts about this model will arrive here. There is nothing to do."
    message = _build_message(monitor, alert, f"{monitor.name}: Test message", [text], "", "info")
    return replace(message, pager_messages=[message, replace(message, severity="success")])


def _build_message(
    monitor: Monitor,
    alert: Alert,
    title: str,
    paragraphs: Sequence[str],
    step: str,
    severity: Severity,
) -> Message:
    """Build a message and its JSON payload from a title, paragraphs and the next step.

    Anything in the text that a chat service would read as formatting or as an @-mention is made
    harmless.
    """
    incident_ids = [*filter(None, dict.fromkeys(each.details.get("id") for each in alert.findings))]
    noun = "incident" if len(incident_ids) == 1 else "incidents"
    incident_labels = [f"{noun} {join_names(incident_ids, MAX_IDS_LISTED)}"] if incident_ids else []
    owner = f", owned by {monitor.owner}" if monitor.owner else ""
    review_links = (each.review_url for each in _latest_per_topic(alert.findings))
    message_text = MessageText(
        [neutralise_markup(text) for text in paragraphs],
        neutralise_markup(step),
        monitor.report_url or alert.run_url,
        neutralise_markup(f"Monitor {monitor.name}{owner}, {alert.created_at:%Y-%m-%d %H:%M} UTC"),
        ", ".join([*incident_labels, f"alert {alert.id}"]),
        next(filter(None, review_links), None),
    )
    title = neutralise_markup(title)
    payload = {
        "version": PAYLOAD_VERSION,
        "id": alert.id,
        "monitor": monitor.name,
        "owner": monitor.owner,
        "created_at": alert.created_at.isoformat() + "Z",
        "test": not alert.findings,
        "severity": severity,
        "title": title,
        "text": message_text.full_text,
        "report_url": monitor.report_url,
        "review_url": message_text.review_link,
        "assessment": alert.assessment and alert.assessment.to_dict(),
        "change": _change_payload(alert.findings),
        "findings": [finding.to_dict() for finding in alert.findings],
    }
    return Message(alert.id, title, message_text, severity, payload)


def _change_payload(findings: Sequence[Finding]) -> dict[str, Any] | None:
    """Return the `change` field of an alert's JSON, which tells a retraining job what changed.

    The field describes the most urgent `drift` or `miscalibrated` incident that the findings report
    as open. It is None if there is no such incident.
    """
    for finding in _latest_per_topic(findings):
        if (
            finding.subject in CALIBRATION_KINDS
            and not finding.is_ending
            and (incident := finding.incident)
        ):
            evidence = incident.evidence
            return {
                "incident": incident.id or None,
                "version": evidence.version,
                "segment": incident.segment.removeprefix(f"{evidence.version} / "),
                "indicator": incident.indicator,
                "from": incident.since.isoformat(),
                "before": finding.details.get("judged_before"),
                "cause": evidence.cause and evidence.cause.to_dict(),
            }
    return None


def _heading(problem: Sequence[Finding]) -> str:
    finding = problem[0]
    if finding.event == "recovered":
        return "The monitor runs again"
    if finding.subject == "ready" and finding.is_ending:
        return "A recalibration is withdrawn"
    if activation := _automatic_switch(finding):
        return f"A recalibration is {RECALIBRATION_STATE_LABELS[activation]}"
    if finding.subject == "version":
        has = "has" if finding.details["is_mended"] else "has not"
        return f"Version {finding.details['version']} {has} fixed the problem"
    named = problem if _is_about_segment(finding) else problem[:1]
    where = in_segment(join_names([*map(_segment_name, named)], 3))
    if finding.awaits_deployment:
        return f"{FINDING_TITLES[finding.subject]}{where} ends once the recalibration is deployed"
    if finding.details.get("raised") and not finding.is_ending:
        return f"{FINDING_TITLES[finding.subject]}{where} is raised again"
    return f"{FINDING_TITLES[finding.subject]}{where}{' has ended' if finding.is_ending else ''}"


def _automatic_switch(finding: Finding) -> RecalibrationState | None:
    """Return a recalibration's new state, if the finding says that it changed automatically.

    The state is `active` if the recalibration went live automatically, and `retired` if it was
    automatically taken out of use. For any other finding, the result is None.
    """
    state = finding.details.get("state")
    return state if finding.event == "ready" and state in ("active", "retired") else None


def _is_about_segment(finding: Finding) -> bool:
    """Return whether the finding is about a segment other than `all`."""
    return not is_in_segment(ALL, finding.segment or ALL)


def _latest_per_topic(findings: Sequence[Finding]) -> list[Finding]:
    """Return the latest finding on each topic, with the most urgent first.

    A topic is what a finding is about, so the opening and the ending of one incident share a topic.
    """
    return sorted({each.topic: each for each in findings}.values(), key=_urgency)


def _urgency(finding: Finding) -> tuple[bool, int, bool]:
    """Return a sort key that puts the most urgent finding first.

    Findings that report the end of a problem come after all others. Within each of those two
    groups, the types of finding follow the order of `FINDING_TITLES`. Within each type, the segment
    `all` comes first.
    """
    return (
        finding.is_ending,
        list(FINDING_TITLES).index(finding.subject),
        _is_about_segment(finding),
    )


def _severity(most_urgent: Finding) -> Severity:
    """Return the severity of a message, given its most urgent finding."""
    if most_urgent.is_ending:
        return "success"
    if most_urgent.subject in ("ready", "challenger", "version"):
        return "info"
    return "failure" if most_urgent.subject == "failed" else "warning"
