"""The Prefect flows."""

from prefect_calibration.server import stop_usage_reports

# Prefect begins to report as it is imported.
stop_usage_reports()

from prefect_calibration.flows.monitor import monitor_calibration  # noqa: E402
from prefect_calibration.flows.recalibrate import (  # noqa: E402
    approve_recalibration,
    recalibrate_model,
    roll_back_recalibration,
)

__all__ = [
    "approve_recalibration",
    "monitor_calibration",
    "recalibrate_model",
    "roll_back_recalibration",
]
