"""Where a monitor stands, as a run returns it and `status` prints it."""

from dataclasses import dataclass
from typing import Any

from prefect_calibration.core.findings import Waiting
from prefect_calibration.core.plain import to_plain
from prefect_calibration.core.verdicts import ALARMS, Incident, Result
from prefect_calibration.core.windows import Window, span_json
from prefect_calibration.recalibration.register import Register
from prefect_calibration.storage.runs import Run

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
        return any(incident.kind in ALARMS for incident in self.open_incidents)

    def to_dict(self) -> dict[str, Any]:
        latest = [result.to_dict() for result in self.latest]
        span, run, maps = self.reference, self.last_run, self.recalibrations
        return {
            **{key: latest[0][key] if latest else None for key in _HEADLINE},
            "segments": latest,
            "open_incidents": [to_plain(incident) for incident in self.open_incidents],
            "reference": span and span_json(span),
            "recalibration": {
                "active": maps.active and maps.active.to_dict(),
                "candidate": maps.candidate and maps.candidate.to_dict(),
                "note": maps.note,
            },
            "waiting_alerts": [to_plain(each) for each in self.waiting],
            "last_run": run and to_plain(run),
        }
