"""The monitor: its settings as typed models, and the file they are read from."""

from prefect_calibration.config.monitor import Monitor

__all__ = ["Monitor"]
