"""Builds a monitor's audit trail: its findings, alerts, decisions and failures in time order."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from prefect_calibration.config import Monitor
from prefect_calibration.config.routes import routes
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.serialization import UtcDatetime
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.storage.runs import changed_settings
from prefect_calibration.text.labels import RECALIBRATION_STATE_LABELS, STATUS_LABELS
from prefect_calibration.text.status import describe_timing


@dataclass(frozen=True)
class AuditEntry:
    """One entry in a monitor's audit trail, as returned by `Store.audit()`.

    Attributes:
        at: The time at which the entry was recorded, in UTC.
        event: What happened. For an incident, it is `opened`, `closed`, `withdrawn`, `acknowledged`
            or `raised` (announced again after an acknowledgement). For an alert, it is `delivered`
            or `undelivered`. For a run, it is `failed`, `unfinished` or `recovered`. For a change
            to the monitor, it is `settings`, `source` or `reference`. For a comparison of models,
            it is `version` or `challenger`. For a recalibration, it is `shadow` (on trial),
            `ready`, `rejected`, `approved`, `retired` or `rollback`.
        text: A description of what happened, in sentences.
        incidents: The ids of the incidents that the entry concerns, if any.
        by: The name of the person who made the decision, or None if no person did.
        details: Additional JSON-compatible data. The keys depend on `event`: for example, `run_id`
            for a failed run, or `alert_id`, `to` and `attempts` for a delivery.
    """

    at: UtcDatetime
    event: str
    text: str
    incidents: Sequence[str] = ()
    by: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<AuditEntry at {self.at:%Y-%m-%d %H:%M}: {self.event}>"


def build_audit_trail(stored: StoreTransaction) -> list[AuditEntry]:
    """Return a monitor's audit trail, oldest entry first.

    The trail covers the monitor's whole history, including what was recorded under earlier
    settings.
    """
    log = stored.decisions.log()
    entries = [
        *_failure_entries(stored),
        *_decision_entries(log),
        *_finding_entries(stored, log),
        *_delivery_entries(stored),
    ]
    return sorted(entries, key=lambda entry: entry.at)


def _failure_entries(stored: StoreTransaction) -> Iterator[AuditEntry]:
    """Yield an audit entry for each run that failed or has not finished."""
    failure_findings = {
        row.found_at: each for each, row in stored.outbox.findings() if each.event == "failed"
    }
    for run in stored.runs.unsuccessful():
        details = {"run_id": run.run_id}
        if run.finished_at:
            # A run records its failure finding before it ends, so the time identifies the run.
            finding_times = [
                at for at in failure_findings if run.started_at <= at <= run.finished_at
            ]
            failure_findings = {
                at: each for at, each in failure_findings.items() if at not in finding_times
            }
            at = min([*finding_times, run.finished_at])
            yield AuditEntry(at, "failed", f"A run failed. {run.message}", details=details)
        else:
            text = "A run began and has not ended. Unless it is still running, it was killed."
            yield AuditEntry(run.started_at, "unfinished", text, details=details)
    # A run that could not start or reach the store has a finding, but no record of the run.
    for at, finding in failure_findings.items():
        yield AuditEntry(at, "failed", f"A run failed. {finding.text}")


def _decision_entries(log: Sequence[Decision]) -> Iterator[AuditEntry]:
    """Yield an audit entry for each decision in the store's log.

    The log also records the monitor's settings and its reference. Such a record is skipped if
    nothing has changed since the previous record of the same type.
    """
    settings: Mapping[str, Any] | None = None
    reference = None
    for logged in log:
        details = {**logged.details, "day": logged.day.isoformat()}
        incident_ids = [logged.incident] if logged.incident else []
        at = logged.recorded_at or datetime.max
        entry = AuditEntry(at, logged.kind, logged.reason, incident_ids, logged.person, details)
        if logged.kind == "settings":
            previous, settings = settings, logged.details
            entry = replace(entry, details={"settings": settings})
            if previous is not None:
                if not (changed := changed_settings(previous, settings)):
                    continue
                entry = replace(
                    entry, text=_describe_changes(changed), details={"changed": changed}
                )
        elif logged.kind == "reference":
            # The same reference is logged again whenever an edit causes windows to be judged again.
            if logged.reason == reference:
                continue
            reference = logged.reason
        elif logged.kind == "acknowledged" and logged.details["until"]:
            entry = replace(entry, text=f"Until {logged.details['until']}: {logged.reason}")
        elif logged.kind in RECALIBRATION_STATE_LABELS:
            state = RECALIBRATION_STATE_LABELS[logged.kind]
            text = f"Recalibration {logged.version} is {state}. {logged.reason}"
            if logged.details.get("is_removal"):
                text = logged.reason
            details |= {"note": logged.note} if logged.note else {}
            # Stores of formats 0001 and 0002 record a rollback only in the decision's reason.
            event = "rollback" if logged.reason.startswith("Rolled back") else logged.kind
            details["recalibration"] = logged.version
            entry = replace(entry, event="approved" if event == "active" else event, text=text)
        yield entry


def _describe_changes(changed: Mapping[str, Sequence[Any]]) -> str:
    """Return a sentence that lists changed settings, given each setting's old and new values."""

    def format_value(value: Any) -> str:
        return "unset" if value in (None, [], {}) else json.dumps(value, ensure_ascii=False)

    changes = (
        f"{key} from {format_value(old)} to {format_value(new)}"
        for key, (old, new) in changed.items()
    )
    return f"Changed: {'; '.join(changes)}."


def _finding_entries(stored: StoreTransaction, log: Sequence[Decision]) -> Iterator[AuditEntry]:
    """Yield audit entries for the findings in the outbox, and for incidents never announced.

    An entry from a finding describes the incident as it was when the finding was made. An incident
    that never had a finding, such as one that ended before the monitor's first run, is described
    as it is now. Findings about failed runs or about recalibrations are skipped, because other
    parts of the audit trail cover them.
    """
    withdrawn = {each.incident for each in log if each.kind == "withdrawn"}
    notified: set[tuple[str, object]] = set()
    messages_by_alert = defaultdict(list)
    for attempt in stored.outbox.attempts():
        messages_by_alert[attempt.alert_id].append(attempt.message)
    for finding, row in stored.outbox.findings():
        details, at = finding.details, row.found_at
        delivery_note = (
            ""
            if _is_in_messages(finding, messages_by_alert[row.alert_id])
            else " It was sent to no destination."
        )
        if row.is_muted:
            delivery_note = " Alerts were off, so this was not sent."
        if (incident := finding.incident) is None:
            if finding.event == "recovered":
                yield AuditEntry(at, "recovered", finding.text)
            elif finding.subject not in ("failed", "ready"):
                yield AuditEntry(at, finding.subject, finding.text + delivery_note, details=details)
        elif not (details.get("raised") or (incident.withdrawn and incident.id in withdrawn)):
            notified.add((incident.topic, incident.opened))
            notified.add((incident.topic, incident.id))
            entry = _incident_entry(stored.monitor, incident, at, is_ending=finding.is_ending)
            yield replace(entry, text=entry.text + delivery_note)
    for incident in stored.verdicts.for_last_run().incidents():
        keys = {(incident.topic, incident.opened), (incident.topic, incident.id)}
        if incident.found_at and notified.isdisjoint(keys):
            entry = _incident_entry(stored.monitor, incident, incident.found_at, is_ending=False)
            ending = f" {incident.ending}" if incident.ending and not incident.withdrawn else ""
            yield replace(entry, text=f"{entry.text}{ending} No alert was sent about it.")


def _is_in_messages(finding: Finding, messages: Sequence[Mapping[str, Any] | None]) -> bool:
    """Return whether a finding was included in any of the messages that were sent for its alert.

    Each destination gets its own message, which may omit some of the alert's findings. A finding
    about an incident counts as included if a message lists the incident's id. Any other finding
    counts as included if there is at least one message.

    Args:
        messages: The stored message for each destination. Release 0.1.0 did not store its
            messages, so each of those is None and is assumed to include every finding.
    """
    incident_id = finding.details.get("id")
    return any(not (incident_id and each) or incident_id in each["incidents"] for each in messages)


def _incident_entry(
    monitor: Monitor, incident: Incident, at: datetime, *, is_ending: bool
) -> AuditEntry:
    """Build the audit entry for the opening, closure or withdrawal of an incident."""
    headline = f"{STATUS_LABELS[incident.kind]} in {incident.segment}."
    event = "opened"
    text = f"{headline} {describe_timing(incident, monitor.window)} {incident.summary}"
    if is_ending:
        event = "withdrawn" if incident.withdrawn else "closed"
        text = f"{headline} {incident.withdrawn or incident.ending}"
    plain = incident.to_dict()
    details = {key: plain[key] for key in ("kind", "segment", "since", "opened", "closed")}
    return AuditEntry(at, event, text, [incident.id] if incident.id else [], details=details)


def _delivery_entries(stored: StoreTransaction) -> Iterator[AuditEntry]:
    """Yield an audit entry for each alert and destination, saying whether delivery succeeded."""
    attempts = stored.outbox.attempts()
    # Release 0.1.0 stored only a hash of the destination, so its name comes from the settings.
    has_legacy_rows = any(not row.message for row in attempts)
    names_by_hash = (
        {route.key: route.setting for route in routes(stored.monitor)} if has_legacy_rows else {}
    )
    for row in attempts:
        message = row.message or {}
        destination = message.get("to") or names_by_hash.get(
            row.destination, "a destination that has been removed"
        )
        title = f": {message['title']}" if message else ""
        event, text = "delivered", f"Sent to {destination}{title}"
        if not row.sent_at:
            event, text = "undelivered", f"Not delivered to {destination}{title}. {row.last_error}"
        if row.attempts > 1:
            text += f" (after {row.attempts} attempts)"
        details = {"alert_id": row.alert_id, "to": destination, "attempts": row.attempts}
        at = row.sent_at or row.tried_at or row.created_at
        yield AuditEntry(at, event, text, message.get("incidents", []), details=details)
