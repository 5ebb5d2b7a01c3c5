"""Emits the Prefect events about a monitor: its findings, its decisions and its runs."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

from prefect.events import emit_event

from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.findings import Alert, PendingDelivery
from prefect_calibration.core.serialization import to_plain
from prefect_calibration.core.windows import utc_now
from prefect_calibration.engine.job import Job
from prefect_calibration.registry.records import Registry
from prefect_calibration.results.store import Status

_EVENT_NAMES = {
    "opened": "incident.opened",
    "closed": "incident.closed",
    "ready": "recalibration.ready",
    "noted": "model.compared",
    "failed": "monitor.failed",
    "recovered": "monitor.recovered",
}
"""The name of the Prefect event for each value of `Finding.event`."""

_MAX_AGE_AT_FIRST_RUN = timedelta(days=7)
"""The age beyond which a monitor's first run on Prefect treats a decision as old news."""


def emit_decisions(job: Job) -> None:
    """Emit an event for each decision that has not had one yet.

    The store counts the decisions that have been emitted. So a decision that was made without
    Prefect, or by a run that was killed, gets its event from the next run on Prefect.
    """
    with job.writing() as stored:
        registry, before = stored.decisions.load_registry(), stored.decisions.announced_counts()
        logs = {
            "recalibrations": registry.decisions,
            "acknowledgements": stored.decisions.of_kind("acknowledged"),
        }
        if (counts := {name: len(log) for name, log in logs.items()}) == before:
            return
        oldest = datetime.min if before else utc_now() - _MAX_AGE_AT_FIRST_RUN
        decisions = [
            each
            for name, log in logs.items()
            for each in log[before[name] if before else 0 :]
            if each.recorded_at and each.recorded_at >= oldest
        ]
        for name, payload in _decision_events(decisions, registry):
            labels = {"cause": payload["cause"]} if "cause" in payload else {}
            _emit(job.monitor, name, {"monitor": job.monitor.name, **payload}, labels)
        stored.decisions.save_announced_counts(counts)


def _decision_events(
    decisions: Sequence[Decision], registry: Registry
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and payload of each event about some decisions.

    A candidate that becomes ready is left out, because its finding has an event.
    """
    # One switch of the live recalibration is several decisions in a row, with the same reason.
    for _, group in groupby(decisions, key=lambda each: (each.reason, each.incident)):
        related = list(group)
        if related[0].kind in ("active", "retired"):
            yield "recalibration.switched", _switch_payload(related, registry)
            continue
        for each in related:
            payload = _decision_payload(each)
            if each.kind == "acknowledged":
                details = {"incident": each.incident, "until": each.details["until"]}
                yield "incident.acknowledged", {**payload, **details, "note": each.reason}
            elif successor := each.details.get("superseded_by"):
                yield "recalibration.superseded", {**payload, "superseded_by": successor}
            elif each.kind != "ready":
                yield f"recalibration.{'proposed' if each.kind == 'shadow' else each.kind}", payload


def _decision_payload(decision: Decision) -> dict[str, Any]:
    return {
        "version": decision.version,
        "from": decision.day.isoformat(),
        "by": decision.person,
        "note": decision.note,
        "reason": decision.reason,
    }


def _switch_payload(decisions: Sequence[Decision], registry: Registry) -> dict[str, Any]:
    """Return the payload of the event that the live recalibration has changed.

    Its key `live` describes what is live now, even if that is the result of a later decision. A
    deployment therefore never rolls out a recalibration that has already been replaced.
    """
    first, last, live = decisions[0], decisions[-1], registry.active
    cause = "approved" if any(each.kind == "active" for each in decisions) else "retired"
    return {
        **_decision_payload(last),
        "cause": "rolled_back" if last.details.get("is_rollback") else cause,
        "version": last.version if last.kind == "active" else None,
        "previous": first.version if first.kind == "retired" else None,
        "live": {
            "version": live and live.number,
            "model_version": live and live.model,
            "recalibration": registry.active_map().to_dict(),
            "as_of": f"{registry.decisions[-1].recorded_at:%Y-%m-%dT%H:%M:%S.%f}Z",
        },
    }


def emit_findings(monitor: Monitor, alert: Alert) -> None:
    """Emit one Prefect event for each finding in an alert."""
    for finding in alert.findings:
        labels = {
            key: finding.details[key] for key in ("kind", "segment") if key in finding.details
        }
        is_withdrawal = finding.subject == "ready" and (
            finding.is_ending or finding.details["state"] == "retired"
        )
        name = "recalibration.withdrawn" if is_withdrawal else _EVENT_NAMES[finding.event]
        _emit(monitor, name, {**finding.to_dict(), "alert_id": alert.id}, labels)


def emit_undelivered(monitor: Monitor, waiting: Sequence[PendingDelivery]) -> None:
    """Emit a Prefect event that lists the alerts that have not yet reached their destinations."""
    _emit(monitor, "alert.undelivered", {"waiting": [to_plain(each) for each in waiting]}, {})


def emit_checked(monitor: Monitor, status: Status) -> None:
    """Emit a Prefect event with a monitor's latest verdict and its number of open incidents."""
    verdict = status.latest[0].verdict if status.latest else None
    payload = {
        "status": verdict and verdict.status,
        "window_start": verdict and verdict.window.start.isoformat(),
        "reasons": list(verdict.reasons) if verdict else [],
        "open_incidents": len(status.open_incidents),
    }
    _emit(monitor, "monitor.checked", payload, {"status": verdict.status} if verdict else {})


def _emit(monitor: Monitor, name: str, payload: dict[str, Any], labels: Mapping[str, str]) -> None:
    """Emit a Prefect event whose resource is the monitor, with labels for automations to match."""
    resource = {
        "prefect.resource.id": f"prefect-calibration.monitor.{monitor.name}",
        "prefect.resource.name": monitor.name,
        **{f"prefect-calibration.{key}": value for key, value in labels.items()},
    }
    emit_event(f"prefect-calibration.{name}", resource, payload=payload)
