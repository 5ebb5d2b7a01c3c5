"""Leaving the run's verdict in Prefect's UI."""

from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from prefect_calibration.alerts.summary import summary_page
from prefect_calibration.config import Monitor
from prefect_calibration.drift.records import ALL
from prefect_calibration.storage.status import Status
from prefect_calibration.storage.store import Store
from prefect_calibration.tasks.common import database_task, slug


@database_task
def publish_summary(monitor: Monitor) -> Status:
    """Returns the status that it shows."""
    store = Store(monitor)
    status = store.status()
    if flow_run.id:
        page = summary_page(
            monitor,
            status.latest,
            store.reference().get(ALL),
            status.open_incidents,
            status.last_run.message if status.last_run else None,
        )
        create_markdown_artifact(page, key=f"calibration-{slug(monitor.name)}")
    return status
