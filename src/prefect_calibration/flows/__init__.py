"""The Prefect flows."""

from prefect_calibration.flows.monitor import monitor_calibration

__all__ = ["monitor_calibration"]
