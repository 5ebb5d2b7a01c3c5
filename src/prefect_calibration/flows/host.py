"""Runs a monitor's steps under Prefect, with its tasks, logs, events, artifacts and Dask runner."""

import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from datetime import date
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast
from urllib.parse import quote
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.urls import url_for
from prefect.variables import Variable

from prefect_calibration.config import Monitor
from prefect_calibration.core.findings import Alert, PendingDelivery
from prefect_calibration.core.serialization import short_hash, slug
from prefect_calibration.core.series import ALL
from prefect_calibration.core.threads import results_in_order
from prefect_calibration.dialects import dialect_for
from prefect_calibration.engine.job import Host, Job, Log
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.flows.dask import dask_runner
from prefect_calibration.flows.events import (
    emit_checked,
    emit_decisions,
    emit_findings,
    emit_undelivered,
)
from prefect_calibration.flows.reviews import update_reviews
from prefect_calibration.flows.runs import current_run, deployed_run, label_run
from prefect_calibration.report.file import ReportPath
from prefect_calibration.report.markdown import escape
from prefect_calibration.results.store import Status, Store
from prefect_calibration.server.client import configured_url
from prefect_calibration.storage.database import store_url
from prefect_calibration.tasks.steps import as_task

P = ParamSpec("P")
R = TypeVar("R")


class FlowHost(Host):
    """The host that runs a monitor's steps as Prefect tasks. It must be used inside a flow.

    Args:
        subflow: A function that runs recalibration as a Prefect subflow. It receives the job and
            the day of the run.
    """

    def __init__(self, subflow: Callable[[Any, date], object]) -> None:
        self.subflow = subflow

    @property
    def log(self) -> Log:
        """The logger for the run's progress, which is a child of Prefect's run logger.

        Using a child lets the command line show these messages without Prefect's own.
        """
        return get_run_logger().getChild("calibration")  # type: ignore[union-attr]

    def run_id(self) -> str:
        return str(flow_run.id)

    def run_url(self) -> str | None:
        return url_for("flow-run", UUID(self.run_id())) if configured_url() else None

    def require_runnable(self, monitor: Monitor) -> None:
        if pool := _work_pool():
            require_lasting_store(monitor, pool)

    def step(self, function: Callable[P, R]) -> Callable[P, R]:
        return cast(Callable[P, R], as_task(function))

    def map(
        self, monitor: Monitor, function: Callable[..., R], calls: Iterable[dict[str, Any]]
    ) -> Generator[R, None, None]:
        reads, task = monitor.reads, as_task(function)
        if not reads.dask:
            yield from results_in_order((task.submit(**call) for call in calls), reads.concurrency)
            return
        with dask_runner(reads.dask) as runner:
            futures = (runner.submit(task, call) for call in calls)
            # Without a timeout, a cluster that has no workers would block the run for ever.
            yield from results_in_order(futures, reads.concurrency, reads.timeout.total_seconds())

    def run_recalibration(self, job: Any, day: date, recalibrate: Callable[..., object]) -> None:
        self.subflow(job, day)

    def on_decisions(self, job: Job) -> None:
        try:
            if job.alerts:
                emit_decisions(job)
            update_reviews(job)
        except Exception as error:
            # The alerts must still go out, and the next run tries this again.
            reason = error if isinstance(error, CalibrationError) else type(error).__name__
            self.log.warning(f"Prefect's events and reviews are not up to date: {reason}")

    def link_report(self, monitor: Monitor, path: ReportPath) -> None:
        link_artifact(
            f"{slug(monitor.name)}-report",
            f"The report on {monitor.name}",
            path,
            monitor.report_url,
        )

    def on_alert(self, monitor: Monitor, alert: Alert) -> None:
        emit_findings(monitor, alert)

    def on_undelivered(self, monitor: Monitor, waiting: Sequence[PendingDelivery]) -> None:
        emit_undelivered(monitor, waiting)

    def on_checked(self, monitor: Monitor, status: Status) -> None:
        emit_checked(monitor, status)

    def publish(self, store: Store, status: Status) -> None:
        """Show the monitor's status in a Markdown artifact, and in the run's name and tags."""
        # Importing Matplotlib here keeps it out of the process that serves the schedules.
        from prefect_calibration.report.artifact import summary_page

        with store.monitor.privacy.applied():
            reference = store.reference().get(ALL)
            page = summary_page(store.monitor, status, reference, store.disclosure())
        create_markdown_artifact(page, key=f"calibration-{slug(store.monitor.name)}")
        assessment = status.assessment
        label_run(current_run(), assessment.state, ", decision due" if assessment.ready else "")

    def load_outage(self, monitor: Monitor) -> Any:
        return Variable.get(_outage_variable_name(monitor))

    def save_outage(self, monitor: Monitor, outage: dict[str, Any] | None) -> None:
        if outage is None:
            Variable.unset(_outage_variable_name(monitor))
        else:
            Variable.set(_outage_variable_name(monitor), outage, overwrite=True)


def require_lasting_store(monitor: Monitor, work_pool: str) -> None:
    """Raise an `InputError` if a monitor on a work pool would keep its store at a relative path.

    A worker's disk may be discarded after each run, and the store would be lost with it.
    """
    url = store_url(monitor, folder=Path())
    if (file := dialect_for(url.get_backend_name()).file_path(url)) and not file.is_absolute():
        raise InputError(
            f"store: a run on the work pool {work_pool!r} has a disk that may not outlast it. Set "
            "store to a database server, or to a SQLite file by its absolute path on a disk "
            "that is kept, as in sqlite:////data/calibration.db."
        )


def link_artifact(key: str, text: str, path: ReportPath, url: str | None = None) -> None:
    """Create an artifact that links the current run to a page that it has written.

    Args:
        url: The address at which people open the page. By default, the link is to the file itself.
    """
    key, where = f"calibration-{key}", escape(f"It is stored as {path}.")
    if url := url or (path.absolute() if isinstance(path, Path) else path).as_uri():
        create_link_artifact(quote(url, safe="%/:?=&#@+,;"), escape(text), key, description=where)
    else:
        create_markdown_artifact(f"{escape(text)}. {where}", key)


def _outage_variable_name(monitor: Monitor) -> str:
    """Return the name of the Prefect variable that records that a monitor's store is down."""
    store = f"-{short_hash(monitor.store_setting, 8)}" if monitor.store else ""
    return f"calibration-outage-{slug(monitor.name)}{store}"


def _work_pool() -> str | None:
    """Return the name of the work pool on which the current flow is running, or None."""
    run = deployed_run()
    return run.work_pool_name if run else None


class InterruptibleTaskRunner(ThreadPoolTaskRunner[Any]):
    """A thread-pool task runner that does not wait for its tasks when the run is interrupted.

    The tasks run database queries, which may take minutes to finish.
    """

    def cancel_all(self) -> None:
        if not _is_interruption(sys.exception()):
            super().cancel_all()

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        if not _is_interruption(exc_value):
            super().__exit__(exc_type, exc_value, traceback)


def _is_interruption(error: BaseException | None) -> bool:
    """Return whether an exception is a request to stop, such as Ctrl-C, rather than an error."""
    return error is not None and not isinstance(error, Exception)
