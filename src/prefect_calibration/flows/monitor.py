"""The monitoring flow."""

from datetime import UTC, date, datetime
from pathlib import Path

from prefect import flow

from prefect_calibration.config import Monitor
from prefect_calibration.errors import CalibrationError
from prefect_calibration.flows.catch_up import catch_up
from prefect_calibration.storage.store import Status, Store
from prefect_calibration.tasks.runs import finish_run, start_run
from prefect_calibration.windows import midnight


@flow(name="monitor-calibration", persist_result=False)
def monitor_calibration(
    monitor: Monitor | Path | str,
    as_of: date | None = None,
    since: date | None = None,
    alerts: bool = True,
) -> Status:
    """Judge every mature window that the store lacks, and tell people what changed.

    Args:
        monitor: a `Monitor`, or the path of its file.
        as_of: run as if it were the start of this day. By default, and at the latest, now.
        since: also read again every window from this day on.
        alerts: if false, what this run finds is never sent.
    """
    if not isinstance(monitor, Monitor):
        monitor = Monitor.from_file(monitor)
    now = datetime.now(UTC)
    moment = min(midnight(as_of, monitor.zone), now) if as_of else now
    run = start_run(monitor, moment)
    try:
        notes = catch_up(monitor, moment, since, muted=not alerts)
    except Exception as error:
        known = isinstance(error, CalibrationError)
        finish_run(monitor, run, str(error) if known else type(error).__name__, [])
        raise
    finish_run(monitor, run, None, notes)
    return Store(monitor).status()
