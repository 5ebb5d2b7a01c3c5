"""Decides which findings to send, by comparing the current state with earlier findings.

Every finding has a topic, such as drift in one segment. Throughout this module, `notified` maps
each topic to the latest finding that was queued about it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Literal

from prefect_calibration.core.decisions import RecalibrationState
from prefect_calibration.core.findings import MONITOR_TOPIC, Finding
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.incidents.ledger import DEFAULT_WITHDRAWAL_REASON
from prefect_calibration.registry.records import RecalibrationRecord, Registry
from prefect_calibration.text.models import recalibration_announcement


def health_findings(failure: str | None, notified: Mapping[str, Finding]) -> list[Finding]:
    """Return a finding if the monitor has just started to fail, or has just recovered.

    Args:
        failure: Why this run failed, or None if it succeeded.
        notified: The latest earlier finding on each topic.
    """
    was_failing = MONITOR_TOPIC in notified and notified[MONITOR_TOPIC].event == "failed"
    if failure and not was_failing:
        return [Finding(MONITOR_TOPIC, "failed", {"text": failure})]
    if was_failing and not failure:
        text = "The cause of the failure is gone, and the windows that were due have been judged."
        return [Finding(MONITOR_TOPIC, "recovered", {"text": text})]
    return []


def incident_findings(
    incidents: Iterable[Incident],
    notified: Mapping[str, Finding],
    previously_judged: date,
    judged_up_to: date = date.max,
) -> list[Finding]:
    """Return the findings that bring people up to date on the incidents of mature windows.

    An incident that opened or closed in a newly judged window gives a finding. Judging older
    windows again can also show that people were wrongly told that an incident is open, or that none
    is. That gives a finding with `is_correction` set.

    Args:
        notified: The latest earlier finding on each topic, such as drift in one segment.
        previously_judged: The start of the last window that had been judged before this run.
        judged_up_to: The start of the last window judged so far. An incident that opened after this
            day is not announced as withdrawn, since it may yet be detected again.
    """
    by_topic, withdrawal_reasons = defaultdict(list), {}
    mature = (incident for incident in incidents if not incident.is_recent)
    for incident in sorted(mature, key=lambda incident: incident.opened):
        if incident.withdrawn:
            withdrawal_reasons[incident.id] = incident.withdrawn
        else:
            by_topic[incident.topic].append(incident)
    notified_open = {each.topic: each for each in _notified_as_open(notified) if not each.is_recent}
    findings = []
    for topic in sorted({*by_topic, *notified_open}):
        changes = [change for incident in by_topic[topic] for change in _dated_findings(incident)]
        earlier = [(day, finding) for day, finding in changes if day <= previously_judged]
        later = [finding for day, finding in changes if day > previously_judged]
        was_open = bool(earlier) and earlier[-1][1].event == "opened"
        if was_open == (topic in notified_open):
            findings += later
        elif later:
            # The correction and the first new change would cancel out, so neither is sent.
            findings += later[1:]
        elif was_open:
            findings.append(replace(earlier[-1][1], is_correction=True))
        elif (opened := notified_open[topic].opened) <= judged_up_to:
            ending = _withdrawal_finding(
                notified[topic],
                withdrawal_reasons.get(notified_open[topic].id, DEFAULT_WITHDRAWAL_REASON),
            )
            if earlier and earlier[-1][0] > opened:
                ending = earlier[-1][1]
            findings.append(replace(ending, is_correction=True))
    return findings


def recent_incident_findings(
    incidents: Sequence[Incident], notified: Mapping[str, Finding]
) -> list[Finding]:
    """Return the findings that bring people up to date on the incidents of recent days."""
    recent_by_id = {each.id: each for each in incidents if each.is_recent}
    notified_open = {
        each.id: notified[each.topic] for each in _notified_as_open(notified) if each.is_recent
    }
    endings = [
        finding_of(recent_by_id[id_], "closed")
        if id_ in recent_by_id
        else _withdrawal_finding(finding, DEFAULT_WITHDRAWAL_REASON)
        for id_, finding in notified_open.items()
        if id_ not in recent_by_id or recent_by_id[id_].closed
    ]
    newly_opened = (
        each
        for each in recent_by_id.values()
        if each.closed is None and each.id not in notified_open
    )
    return endings + [finding_of(each, "opened") for each in newly_opened]


def replaced_incident_findings(
    incidents: Sequence[Incident], notified: Mapping[str, Finding]
) -> list[Finding]:
    """Return findings for each announced incident that has been replaced by a new incident.

    After a recalibration goes live or is rolled back, windows are judged again. A drift incident,
    for example, may then end while a new one opens in the same series. The findings announce both
    the end and the opening.

    Args:
        notified: The latest earlier finding on each topic, such as drift in one segment.
    """
    findings = []
    for incident in incidents:
        last_finding = notified.get(incident.topic)
        if (
            last_finding
            and last_finding.incident
            and last_finding.incident.opened != incident.opened
            and not incident.closed
        ):
            closed_incidents = [
                each for each in incidents if each.topic == incident.topic and each.closed
            ]
            findings += incident_findings(
                closed_incidents, {last_finding.topic: last_finding}, date.max
            )
            findings += incident_findings([incident], {}, date.max)
    return findings


def finding_of(incident: Incident, event: Literal["opened", "closed"]) -> Finding:
    """Return the finding that announces the opening or the closing of an incident."""
    text = incident.summary if event == "opened" else incident.ending
    return Finding(incident.topic, event, {**incident.to_dict(), "text": text})


def _notified_as_open(notified: Mapping[str, Finding]) -> list[Incident]:
    """Return the incidents that are open according to the latest finding on each topic."""
    return [each.incident for each in notified.values() if each.event == "opened" and each.incident]


def _withdrawal_finding(opening: Finding, reason: str) -> Finding:
    """Return a finding that withdraws the incident that the finding `opening` announced."""
    return Finding(
        opening.topic, "closed", {**opening.details, "text": reason, "withdrawn": reason}
    )


def _dated_findings(incident: Incident) -> Iterator[tuple[date, Finding]]:
    """Yield (day, finding) for the incident's opening and, if it has closed, for its closing."""
    yield incident.opened, finding_of(incident, "opened")
    if incident.closed:
        yield incident.closed, finding_of(incident, "closed")


def recalibration_findings(
    before: Registry, after: Registry, thresholds: Sequence[float] = ()
) -> Iterator[Finding]:
    """Yield the findings that announce how a monitor's recalibrations have changed.

    People are notified in four cases:

    - A candidate becomes ready for approval, unless it only supersedes one that was announced.
    - A candidate that was ready is withdrawn or rejected.
    - A recalibration goes live automatically.
    - A recalibration is retired automatically, and no other is live in its place.

    If a recalibration went through several states in one run, only the last is considered.

    Args:
        thresholds: The decision thresholds at which to describe a recalibration's effect.
    """
    previous_states = {record.number: record.state for record in before.records}
    waiting = before.candidate
    for record in after.records:
        previous_state = previous_states.get(record.number)
        if (
            waiting
            and waiting.state == "ready"
            and waiting.first_offered_as == record.first_offered_as
        ):
            previous_state = previous_state or "ready"
        if not (record.superseded_by or (record.is_removal and record.state == "retired")):
            yield from _findings_about(
                record, previous_state, thresholds, has_successor=bool(after.active)
            )


def _findings_about(
    record: RecalibrationRecord,
    previous_state: RecalibrationState | None,
    thresholds: Sequence[float],
    *,
    has_successor: bool,
) -> list[Finding]:
    """Return the finding, if any, that announces one recalibration's new state.

    Args:
        previous_state: The state in which people last heard of it, or None if it is new.
        has_successor: Whether any recalibration is live now. If so, the end of `record` is not
            announced, because the finding about the live one already says which scores to serve.
    """
    state, topic = record.state, record.topic
    details = {
        "kind": "ready",
        "segment": ALL,
        "version": record.number,
        "state": state,
        "method": record.method,
        "text": recalibration_announcement(record, thresholds),
    }
    became_ready = state == "ready" and previous_state != "ready"
    went_live = state == "active" and previous_state not in ("active", "retired")
    retired_without_successor = (
        state == "retired" and previous_state in ("ready", "active") and not has_successor
    )
    if became_ready or (
        (went_live or retired_without_successor) and record.decisions[-1].is_automatic
    ):
        return [Finding(topic, "ready", details)]
    if previous_state == "ready" and state == "rejected":
        return [Finding(topic, "closed", details, is_correction=True)]
    return []
