"""The Prefect flows that run monitors, and record people's decisions about them."""

from prefect_calibration.server.client import disable_telemetry

# Prefect starts sending usage reports when it is imported, so this must come first.
disable_telemetry()

from prefect_calibration.flows.decisions import (  # noqa: E402
    acknowledge_incident,
    approve_recalibration,
    reject_recalibration,
    review_recalibration,
    roll_back_recalibration,
)
from prefect_calibration.flows.entry import (  # noqa: E402
    monitor_calibration,
    monitor_many,
    recalibrate_model,
)

__all__ = [
    "acknowledge_incident",
    "approve_recalibration",
    "monitor_calibration",
    "monitor_many",
    "recalibrate_model",
    "reject_recalibration",
    "review_recalibration",
    "roll_back_recalibration",
]
