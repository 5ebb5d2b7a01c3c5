"""Where a monitor stands, as a run returns it and `status` prints it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from prefect_calibration.drift.findings import incident_as_json
from prefect_calibration.drift.records import Incident
from prefect_calibration.recalibration.register import Register
from prefect_calibration.results import Result
from prefect_calibration.routes import Waiting
from prefect_calibration.storage.runs import Run
from prefect_calibration.windows import Window

_HEADLINE = ("status", "reasons", "window_start", "window_end")


@dataclass(frozen=True)
class Status:
    """Where a monitor stands. `latest` has each segment's result in the latest window."""

    latest: list[Result]
    open_incidents: list[Incident]
    reference: Window | None
    last_run: Run | None
    recalibrations: Register
    waiting: list[Waiting]

    @property
    def has_drift(self) -> bool:
        """Whether a `drift` or `miscalibrated` incident is open in any segment."""
        return any(incident.kind in ("drift", "miscalibrated") for incident in self.open_incidents)

    def to_dict(self) -> dict[str, Any]:
        latest = [result.to_dict() for result in self.latest]
        span, run, maps = self.reference, self.last_run, self.recalibrations
        return {
            **{key: latest[0][key] if latest else None for key in _HEADLINE},
            "segments": latest,
            "open_incidents": [incident_as_json(incident) for incident in self.open_incidents],
            "reference": span and {"from": str(span.start), "before": str(span.end)},
            "recalibration": {
                "active": maps.active and maps.active.to_dict(),
                "candidate": maps.candidate and maps.candidate.to_dict(),
                "note": maps.note,
            },
            "waiting_alerts": [each.to_dict() for each in self.waiting],
            "last_run": run
            and {
                key: value.isoformat() + "Z" if isinstance(value, datetime) else value
                for key, value in vars(run).items()
            },
        }
