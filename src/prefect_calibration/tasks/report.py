"""Refreshing a monitor's report."""

from pathlib import Path

from prefect_calibration.config import Monitor
from prefect_calibration.storage.store import Store
from prefect_calibration.tasks.common import database_task, logger
from prefect_calibration.tasks.gather import save_report


@database_task
def write_report(monitor: Monitor) -> Path | None:
    """The report's path, or None if the monitor has none. A current report is left as it is."""
    if monitor.report is None:
        return None
    path = monitor.folder / monitor.report
    if save_report(Store(monitor), path, unless_current=True):
        logger().info(f"Wrote the report {path}")
    return path
