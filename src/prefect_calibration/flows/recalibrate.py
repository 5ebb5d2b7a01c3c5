"""The recalibration flows: fitting and proving a map, putting it live, and taking it back."""

from datetime import date, datetime

from prefect import flow

from prefect_calibration.config import Monitor
from prefect_calibration.flows.announce import UnfinishedError, announce, reason
from prefect_calibration.flows.parameters import MonitorOrPath, as_monitor, run_name
from prefect_calibration.recalibration.approval import day_and_actor
from prefect_calibration.recalibration.lifecycle import Request
from prefect_calibration.recalibration.register import Register
from prefect_calibration.storage.store import Store
from prefect_calibration.tasks.common import logger
from prefect_calibration.tasks.recalibrate import (
    advance_recalibration,
    approve_version,
    is_recalibration_due,
    roll_back_version,
)
from prefect_calibration.tasks.report import write_report
from prefect_calibration.tasks.runs import require_lasting_store


def follow_up(monitor: Monitor, as_of: datetime, *, muted: bool) -> None:
    """Start `recalibrate_model` if a monitoring run has left it anything to decide."""
    if is_recalibration_due(monitor):
        day = as_of.astimezone(monitor.zone).date()
        recalibrate_model(monitor, day, alerts=not muted, propose=False, deliver=False)


@flow(name="recalibrate-model", flow_run_name=run_name, persist_result=False)
def recalibrate_model(
    monitor: MonitorOrPath,
    as_of: date | None = None,
    alerts: bool = True,
    propose: bool = True,
    since: date | None = None,
    force: bool = False,
    deliver: bool = True,
) -> Register:
    """Fit a map on the stored windows, and try the candidate on those that came after its fit.

    Args:
        monitor: the path of the monitor's file or, from Python, a `Monitor`.
        as_of: the day from which an automatic approval counts. By default, and at the latest,
            today.
        alerts: if false, what this run finds is never sent.
        propose: fit a map even if no incident calls for one.
        since: fit on the windows from this day. By default, since the change began.
        force: replace the present candidate, and fit a map that would be declined.
        deliver: if false, sending and the report are left to the flow that started this one.
    """
    monitor = _opened(monitor)
    today = min(as_of or date.max, datetime.now(monitor.zone).date())
    request = Request(since, force) if propose else None
    advance_recalibration(monitor, today, request, muted=not alerts)
    register = Store(monitor).recalibrations()
    if register.note:
        logger().info(f"Recalibration: {register.note}")
    if deliver:
        try:
            if alerts:
                announce(monitor)
        finally:
            _refresh_report(monitor)
    return register


@flow(name="approve-recalibration", flow_run_name=run_name, persist_result=False)
def approve_recalibration(
    monitor: MonitorOrPath,
    version: int | None = None,
    live_from: date | None = None,
    by: str | None = None,
) -> Register:
    """Put a map live, and judge again the windows that it touches.

    Args:
        version: a ready version, or a retired one. By default, the candidate.
        live_from: the first day on which it was served. By default, today.
        by: who approves. By default, the user that runs this.
    """
    monitor = _opened(monitor)
    approve_version(monitor, version, *day_and_actor(monitor, live_from, by))
    _refresh_report(monitor)
    return Store(monitor).recalibrations()


@flow(name="roll-back-recalibration", flow_run_name=run_name, persist_result=False)
def roll_back_recalibration(
    monitor: MonitorOrPath, live_from: date | None = None, by: str | None = None
) -> Register:
    """Retire the active map and restore the one before it. The arguments are as for approval."""
    monitor = _opened(monitor)
    roll_back_version(monitor, *day_and_actor(monitor, live_from, by))
    _refresh_report(monitor)
    return Store(monitor).recalibrations()


def _opened(given: MonitorOrPath) -> Monitor:
    monitor = as_monitor(given)
    require_lasting_store(monitor)
    return monitor


def _refresh_report(monitor: Monitor) -> None:
    try:
        if monitor.report:
            write_report(monitor)
    except Exception as error:
        message = f"This is recorded, but the report was not written. {reason(error)}"
        raise UnfinishedError(message) from error
