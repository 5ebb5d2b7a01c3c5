"""The monitoring flow."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime

from prefect import flow

from prefect_calibration.config import Monitor
from prefect_calibration.flows.announce import UnfinishedError, announce, reason
from prefect_calibration.flows.catch_up import catch_up
from prefect_calibration.flows.parameters import MonitorOrPath, as_monitor, run_name
from prefect_calibration.flows.reads import Threads
from prefect_calibration.flows.recalibrate import follow_up
from prefect_calibration.storage.runs import Run
from prefect_calibration.storage.status import Status
from prefect_calibration.tasks.events import emit_checked
from prefect_calibration.tasks.outage import report_outage
from prefect_calibration.tasks.publish import publish_summary
from prefect_calibration.tasks.report import write_report
from prefect_calibration.tasks.runs import (
    finish_run,
    note_health,
    require_lasting_store,
    start_run,
)
from prefect_calibration.windows import midnight


@flow(
    name="monitor-calibration", flow_run_name=run_name, task_runner=Threads(), persist_result=False
)
def monitor_calibration(
    monitor: MonitorOrPath,
    as_of: date | None = None,
    since: date | None = None,
    alerts: bool = True,
) -> Status:
    """Judge every mature window that the store lacks, and tell people what changed.

    Args:
        monitor: the path of the monitor's file or, from Python, a `Monitor`.
        as_of: run as if it were the start of this day. By default, and at the latest, now.
        since: also read again every window from this day on.
        alerts: if false, nothing is sent, and what this run finds never will be.
    """
    monitor = as_monitor(monitor)
    now = datetime.now(UTC)
    moment = min(midnight(as_of, monitor.zone), now) if as_of else now
    with _outage_reported(monitor, alerts):
        require_lasting_store(monitor)
        run = start_run(monitor, moment)
    notes: list[str] = []
    try:
        notes += catch_up(monitor, moment, since, muted=not alerts)
        follow_up(monitor, moment, muted=not alerts)
    except Exception as error:
        _conclude(monitor, run, notes, alerts, failure=reason(error))
        raise
    status, faults = _conclude(monitor, run, notes, alerts)
    if alerts:
        emit_checked(monitor, status)
    if faults:
        raise UnfinishedError(" ".join(faults))
    return status


def _conclude(
    monitor: Monitor, run: Run, notes: list[str], alerts: bool, failure: str | None = None
) -> tuple[Status, list[str]]:
    """Write the report, tell people and record the run's end. Also returns what went wrong."""
    faults = [failure] if failure else _report(monitor)
    if alerts:
        with _outage_reported(monitor, alerts):
            note_health(monitor, failure)
        try:
            announce(monitor)
        except UnfinishedError as error:
            faults.append(str(error))
    finish_run(monitor, run, " ".join(faults) or None, notes)
    if faults:
        # Whoever opens the report must see that the run failed.
        _report(monitor)
    return publish_summary(monitor), faults


def _report(monitor: Monitor) -> list[str]:
    """Returns its fault, if any: a report that cannot be written must not stop the alerts."""
    try:
        if monitor.report:
            write_report(monitor)
    except Exception as error:
        # Prefect has logged the task's failure.
        return [f"The report was not written. {reason(error)}"]
    return []


@contextmanager
def _outage_reported(monitor: Monitor, alerts: bool) -> Iterator[None]:
    """Inside is a step without which the outbox cannot be used."""
    try:
        yield
    except Exception as error:
        if alerts and monitor.alerts:
            report_outage(monitor, reason(error))
        raise
