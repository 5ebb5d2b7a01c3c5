"""Recording that a run began and how it ended."""

from collections.abc import Sequence
from datetime import datetime
from uuid import uuid4

from prefect.runtime import flow_run

from prefect_calibration.config import Monitor
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.runs import Run, Runs
from prefect_calibration.tasks.common import database_task


@database_task
def start_run(monitor: Monitor, as_of: datetime) -> Run:
    """Create or migrate the store, and enter the run."""
    database = Database(monitor)
    database.bring_up_to_date()
    with database.writing() as connection:
        return Runs(connection, monitor).start(flow_run.id or str(uuid4()), as_of)


@database_task
def finish_run(monitor: Monitor, run: Run, failure: str | None, notes: Sequence[str]) -> None:
    with Database(monitor).writing() as connection:
        Runs(connection, monitor).finish(run, failure, notes)
