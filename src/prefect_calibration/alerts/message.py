"""Composes an alert as text for people, in full or shortened, and as JSON for programs."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from prefect_calibration.config import Monitor
from prefect_calibration.config.routes import is_in_segment
from prefect_calibration.core.decisions import RecalibrationState
from prefect_calibration.core.findings import Alert, Assessment, Finding
from prefect_calibration.core.serialization import slug
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import CALIBRATION_KINDS
from prefect_calibration.text.advice import ADVICE, advice_for, deployment_advice
from prefect_calibration.text.calibration import with_cause
from prefect_calibration.text.formatting import in_window, neutralise_markup
from prefect_calibration.text.labels import FINDING_TITLES, RECALIBRATION_STATE_LABELS
from prefect_calibration.text.status import describe_served, in_segment

_MIN_FINDINGS_LENGTH = 200

PAYLOAD_VERSION = 1
MAX_FINDINGS_IN_FULL = 3
"""The number of findings at the top of an alert whose incidents are described in full.

A later incident gets only its first sentence. This number is also the largest number of incident
ids that the alert's last line lists.
"""
MAX_FINDINGS_LISTED = 15
MAX_FINDING_LENGTH = 1_400
"""The number of characters after which the text of one finding is cut off."""
Severity = Literal["failure", "warning", "info", "success"]


@dataclass(frozen=True)
class MessageText:
    """Holds the parts of an alert's body as plain text, so that the body can be shortened.

    Attributes:
        findings: One paragraph for each finding.
        advice: The steps to take, grouped into paragraphs.
        link: The URL of the monitor's report, if it has one.
        origin: The monitor's name and owner, and the time of the alert.
        ids: The ids of the incidents and of the alert, by which people can look them up.
        review_link: The URL of the flow run in which a recalibration awaits a decision, if any.
    """

    findings: Sequence[str]
    advice: Sequence[Sequence[str]]
    link: str | None
    origin: str
    ids: str
    review_link: str | None = None

    @property
    def full_text(self) -> str:
        """The full body, with nothing shortened."""
        return _join_paragraphs(
            *self.findings, *self._advice_paragraphs, self._link_line, f"{self.origin}, {self.ids}"
        )

    @property
    def _advice_paragraphs(self) -> list[str]:
        return [f"What to do: {' '.join(steps)}" for steps in self.advice]

    @property
    def _link_line(self) -> str:
        links = {"Review": self.review_link, "Report": self.link}
        return "\n".join(f"{label}: {url}" for label, url in links.items() if url)

    def shortened_to_fit(self, fits: Callable[[str], bool]) -> str:
        """Return the alert's body, shortened until the function `fits` returns true for it.

        The text of the findings is truncated first. If that is not enough, the advice is reduced to
        its first step. As a last resort, the findings and the link to the report are dropped, and
        the first step of the advice is truncated. The ids of the incidents and of the alert are
        always kept.
        """
        if fits(self.full_text):
            return self.full_text
        findings, ids = _join_paragraphs(*self.findings), self.ids
        first_step = f"What to do: {self.advice[0][0]}" if self.advice else ""
        for advice in (self._advice_paragraphs, self._advice_paragraphs[:1], [first_step]):
            footer = _join_paragraphs(*advice, self._link_line, ids)
            if fits(_join_paragraphs(_truncate(findings, _MIN_FINDINGS_LENGTH), footer)):
                return _truncate_to_fit(findings, footer, fits)
        for footer in (
            _join_paragraphs(first_step, self._link_line, ids),
            _join_paragraphs(first_step, ids),
        ):
            if fits(footer):
                return _truncate_to_fit(findings, footer, fits)
        return _truncate_to_fit(first_step, ids, fits)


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
    current = _latest_per_topic(alert.findings)
    topic_rank = {finding.topic: rank for rank, finding in enumerate(current)}
    findings = sorted(alert.findings, key=lambda finding: topic_rank[finding.topic])
    most_urgent = current[0]
    more = f" (and {len(current) - 1} more)" if len(current) > 1 else ""
    reminder = f"{still_open} is still open. " if still_open else ""
    title = f"{monitor.name}: {reminder}{_heading(most_urgent)}{more}"
    assessment = alert.assessment
    to_act_on = [each for each in current if each.awaits_deployment or not each.is_ending]
    advice = list(_without_repeated_steps(_advice(each, assessment) for each in to_act_on))
    advice = advice or [list(assessment.advice) if assessment else ["Nothing."]]
    paragraphs = list(_finding_paragraphs(monitor, findings))
    if assessment and assessment.versions:
        paragraphs.append(f"{describe_served(assessment.versions)}.")
    return _build_message(monitor, alert, title, paragraphs, advice, _severity(most_urgent))


def compose_test_message(monitor: Monitor, alert: Alert) -> Message:
    """Return a test message, which shows whether a destination receives alerts.

    A paging service, such as PagerDuty, gets two messages: one that raises a test problem, and one
    that resolves it.
    """
    text = "This is a test. Alerts about this model will arrive here. There is nothing to do."
    message = _build_message(monitor, alert, f"{monitor.name}: Test message", [text], [], "info")
    return replace(message, pager_messages=[message, replace(message, severity="success")])


def _build_message(
    monitor: Monitor,
    alert: Alert,
    title: str,
    paragraphs: Sequence[str],
    advice: Sequence[Sequence[str]],
    severity: Severity,
) -> Message:
    """Build a message and its JSON payload from a title, paragraphs and advice.

    Anything in the text that a chat service would read as formatting or as an @-mention is made
    harmless.
    """
    incident_ids = [*filter(None, dict.fromkeys(each.details.get("id") for each in alert.findings))]
    incident_labels = [
        f"incident {each}" for each in incident_ids if len(incident_ids) <= MAX_FINDINGS_IN_FULL
    ]
    owner = f", owned by {monitor.owner}" if monitor.owner else ""
    review_links = (each.review_url for each in _latest_per_topic(alert.findings))
    message_text = MessageText(
        [neutralise_markup(text) for text in paragraphs],
        [[neutralise_markup(step) for step in steps] for steps in advice],
        monitor.report_url,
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


def _finding_paragraphs(monitor: Monitor, findings: Sequence[Finding]) -> Iterator[str]:
    """Yield a paragraph for each finding, up to `MAX_FINDINGS_LISTED` of them.

    If there are more findings, a last paragraph says how many were left out.
    """
    for index, finding in enumerate(findings[:MAX_FINDINGS_LISTED]):
        text = finding.text
        if finding.event == "opened" and (incident := finding.incident):
            sentences = with_cause(incident.reasons, incident.evidence)
            sentences = sentences if index < MAX_FINDINGS_IN_FULL else sentences[:1]
            text = " ".join([*filter(None, [finding.details.get("raised")]), *sentences])
        if len(text) > MAX_FINDING_LENGTH:
            text = f"{text[:MAX_FINDING_LENGTH]}..."
        heading = f"{_heading(finding)}{_heading_details(monitor, finding)}"
        yield text if text.startswith(heading) else f"{heading}. {text}"
    if (omitted := len(findings) - MAX_FINDINGS_LISTED) > 0:
        yield f"And {omitted:,} more. 'prefect-calibration incidents' lists them all."


def _heading(finding: Finding) -> str:
    if finding.event == "recovered":
        return "The monitor runs again"
    if finding.subject == "ready" and finding.is_ending:
        return "A recalibration is withdrawn"
    if activation := _automatic_switch(finding):
        return f"A recalibration is {RECALIBRATION_STATE_LABELS[activation]}"
    if finding.subject == "version":
        has = "has" if finding.details["is_mended"] else "has not"
        return f"Version {finding.details['version']} {has} fixed the problem"
    where = in_segment(finding.segment or ALL)
    if finding.awaits_deployment:
        return f"{FINDING_TITLES[finding.subject]}{where} ends once the recalibration is deployed"
    if finding.details.get("raised") and not finding.is_ending:
        return f"{FINDING_TITLES[finding.subject]}{where} is raised again"
    return f"{FINDING_TITLES[finding.subject]}{where}{' has ended' if finding.is_ending else ''}"


def _heading_details(monitor: Monitor, finding: Finding) -> str:
    """Return the end of a finding's heading, such as " (found in May 2020, on 4,321 rows)".

    The result is "" if the finding is not about an incident.
    """
    if (incident := finding.incident) is None:
        return ""
    opened = in_window(incident.opened, "day" if incident.is_recent else monitor.window)
    rows = None if finding.is_ending else incident.evidence.rows
    return f" (found {opened}{f', on {rows:,} rows' if rows else ''})"


def _automatic_switch(finding: Finding) -> RecalibrationState | None:
    """Return a recalibration's new state, if the finding says that it changed automatically.

    The state is `active` if the recalibration went live automatically, and `retired` if it was
    automatically taken out of use. For any other finding, the result is None.
    """
    state = finding.details.get("state")
    return state if finding.event == "ready" and state in ("active", "retired") else None


def _advice(finding: Finding, assessment: Assessment | None) -> list[str]:
    """Return the steps that people should take in response to a finding.

    If the finding and the monitor's assessment are about the same incident, the steps are the
    assessment's advice. Otherwise they are the standard advice for that type of finding.
    """
    if finding.awaits_deployment:
        return [deployment_advice(assessment.assumed_recalibration if assessment else None)]
    if finding.review_url:
        return list(ADVICE["review"])
    subject, incident = _automatic_switch(finding) or finding.subject, finding.incident
    steps = advice_for(
        subject, incident.evidence if incident else None, is_segment=_is_about_segment(finding)
    )
    if assessment and incident and assessment.incident == incident.id:
        steps = list(assessment.advice)
    if subject in CALIBRATION_KINDS:
        steps.append("'prefect-calibration report' shows where the predictions are off.")
    return steps


def _without_repeated_steps(advice: Iterable[Sequence[str]]) -> Iterator[list[str]]:
    """Yield each finding's list of advice, without the steps that an earlier list already gave.

    A list that has no steps left is skipped.
    """
    seen: set[str] = set()
    for steps in advice:
        if new_steps := [step for step in steps if step not in seen]:
            seen.update(new_steps)
            yield new_steps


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
