"""Recording that a run began and how it ended."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from uuid import UUID, uuid4

from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from prefect_calibration.config import Monitor
from prefect_calibration.config.secrets import reveal
from prefect_calibration.connections import database_url
from prefect_calibration.drift.findings import health_news
from prefect_calibration.errors import InputError
from prefect_calibration.server import api
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.outbox import Outbox
from prefect_calibration.storage.runs import Run, Runs
from prefect_calibration.tasks.common import database_task, logger
from prefect_calibration.tasks.outage import forget_outage, remembered_outage


def require_lasting_store(monitor: Monitor) -> None:
    """A worker's disk may be thrown away after each run, and a store in its folders with it."""
    if (pool := _work_pool()) and _is_beside_the_file(monitor):
        raise InputError(
            f"store: this run is on the work pool {pool!r}, whose disk may not outlast it. Set "
            "store to a database server, or to a SQLite file by its absolute path on a disk that "
            "is kept, as in sqlite:////data/calibration.db."
        )


def _is_beside_the_file(monitor: Monitor) -> bool:
    """Whether the store's place depends on where the worker happens to put the monitor's file."""
    if monitor.store is None:
        return True
    url = database_url(reveal(monitor.store, "store"), "store", folder=Path())
    return url.get_backend_name() == "sqlite" and not Path(str(url.database)).is_absolute()


def _work_pool() -> str | None:
    context = FlowRunContext.get()
    run = context.flow_run if context else None
    if run and run.parent_task_run_id and not run.deployment_id:
        with api() as client:
            # A subflow runs wherever the nearest deployed flow above it does.
            while run.parent_task_run_id and not run.deployment_id:
                parent: UUID | None = client.read_task_run(run.parent_task_run_id).flow_run_id
                if parent is None:
                    break
                run = client.read_flow_run(parent)
    return run.work_pool_name if run else None


@database_task
def start_run(monitor: Monitor, as_of: datetime) -> Run:
    """Create or migrate the store, and enter the run."""
    database = Database(monitor)
    database.bring_up_to_date()
    outage = remembered_outage(monitor)
    with database.writing() as connection:
        runs = Runs(connection, monitor)
        if runs.latest() is None:
            logger().info("The store has no earlier run of this monitor: its history starts here.")
        run = runs.start(flow_run.id or str(uuid4()), as_of)
        if outage:
            Outbox(connection, monitor).adopt(outage.alert, outage.errors)
    if outage:
        forget_outage(monitor)
    return run


@database_task
def note_health(monitor: Monitor, failure: str | None) -> None:
    """Queue the news that the monitor cannot run, or that it runs again."""
    with Database(monitor).writing() as connection:
        outbox = Outbox(connection, monitor)
        outbox.add(health_news(failure, outbox.told()), muted=False)


@database_task
def finish_run(monitor: Monitor, run: Run, failure: str | None, notes: Sequence[str]) -> None:
    with Database(monitor).writing() as connection:
        Runs(connection, monitor).finish(run, failure, notes)
