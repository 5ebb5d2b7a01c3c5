"""The recalibration flows."""

from datetime import date, datetime
from pathlib import Path

from prefect import flow

from prefect_calibration.config import Monitor
from prefect_calibration.recalibration.versions import Register
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.recalibrations import Recalibrations


def follow_up(monitor: Monitor, as_of: datetime, *, muted: bool) -> None:
    """Called after judging. So far there is never anything to follow up."""


@flow(name="recalibrate-model", persist_result=False)
def recalibrate_model(
    monitor: Monitor | Path | str, as_of: date | None = None, alerts: bool = True
) -> Register:
    """So far this only reads the versions."""
    if not isinstance(monitor, Monitor):
        monitor = Monitor.from_file(monitor)
    with Database(monitor).reading() as connection:
        return Recalibrations(connection, monitor).register()
