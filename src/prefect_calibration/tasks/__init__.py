"""The Prefect tasks for your own training and scoring flows."""

from prefect_calibration.server.client import disable_telemetry

# Prefect starts sending usage reports when it is imported, so this must come first.
disable_telemetry()

from prefect_calibration.tasks.samples import check_calibration, measure_calibration  # noqa: E402
from prefect_calibration.tasks.serving import apply_recalibration, get_status  # noqa: E402

__all__ = ["apply_recalibration", "check_calibration", "get_status", "measure_calibration"]
