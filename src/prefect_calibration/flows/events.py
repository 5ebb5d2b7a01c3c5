"""What a run tells Prefect's automations."""

from collections.abc import Mapping, Sequence
from typing import Any

from prefect.events import emit_event

from prefect_calibration.config import Monitor
from prefect_calibration.core.findings import Alert, Waiting
from prefect_calibration.core.plain import to_plain
from prefect_calibration.results.store import Status

_NAMES = {
    "opened": "incident.opened",
    "closed": "incident.closed",
    "ready": "recalibration.ready",
    "noted": "model.compared",
    "failed": "monitor.failed",
    "recovered": "monitor.recovered",
}


def emit_findings(monitor: Monitor, alert: Alert) -> None:
    for finding in alert.findings:
        labels = {
            key: finding.details[key] for key in ("kind", "segment") if key in finding.details
        }
        is_withdrawal = finding.subject == "ready" and (
            finding.is_ending or finding.details["state"] == "retired"
        )
        name = "recalibration.withdrawn" if is_withdrawal else _NAMES[finding.event]
        _emit(monitor, name, {**finding.to_dict(), "alert_id": alert.id}, labels)


def emit_undelivered(monitor: Monitor, waiting: Sequence[Waiting]) -> None:
    _emit(monitor, "alert.undelivered", {"waiting": [to_plain(each) for each in waiting]}, {})


def emit_checked(monitor: Monitor, status: Status) -> None:
    verdict = status.latest[0].verdict if status.latest else None
    payload = {
        "status": verdict and verdict.status,
        "window_start": verdict and verdict.window.start.isoformat(),
        "reasons": list(verdict.reasons) if verdict else [],
        "open_incidents": len(status.open_incidents),
    }
    _emit(monitor, "monitor.checked", payload, {"status": verdict.status} if verdict else {})


def _emit(monitor: Monitor, name: str, payload: dict[str, Any], labels: Mapping[str, str]) -> None:
    resource = {
        "prefect.resource.id": f"prefect-calibration.monitor.{monitor.name}",
        "prefect.resource.name": monitor.name,
        **{f"prefect-calibration.{key}": value for key, value in labels.items()},
    }
    emit_event(f"prefect-calibration.{name}", resource, payload=payload)
