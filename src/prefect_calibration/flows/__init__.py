"""The Prefect flows."""

from prefect_calibration.server.client import stop_usage_reports

# Prefect begins to report as it is imported.
stop_usage_reports()

from prefect_calibration.flows.entry import (  # noqa: E402
    approve_recalibration,
    monitor_calibration,
    recalibrate_model,
    roll_back_recalibration,
)

__all__ = [
    "approve_recalibration",
    "monitor_calibration",
    "recalibrate_model",
    "roll_back_recalibration",
]
