"""Defines the flows that run monitors, by passing them to the engine with Prefect as the host."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated

from prefect import get_run_logger
from pydantic import WithJsonSchema

from prefect_calibration.config.locations import find_monitors
from prefect_calibration.config.routes import recover_monitor
from prefect_calibration.engine.deliver import report_broken_file
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.overview import open_overviews
from prefect_calibration.engine.pipeline import recalibrate, run_monitor
from prefect_calibration.errors import CalibrationError, InputError, safe_error_message
from prefect_calibration.flows.base import (
    MonitorOrPath,
    OptionalDay,
    OptionalText,
    as_monitor,
    dated_name,
    flow,
    optional,
    title,
)
from prefect_calibration.flows.host import FlowHost, link_artifact
from prefect_calibration.flows.runs import completed, current_run, label_run
from prefect_calibration.recalibration.lifecycle import ProposalRequest
from prefect_calibration.registry.records import Registry
from prefect_calibration.report.file import DEFAULT_SITE_FOLDER, ReportPath
from prefect_calibration.results.store import Status
from prefect_calibration.server.blocks import BlockPath, StorageBlock
from prefect_calibration.text.formatting import join_names, pluralise
from prefect_calibration.text.status import urgency_key

AsOf = Annotated[OptionalDay, title("As of")]
Alerts = Annotated[bool, title("Send alerts")]
Locations = Annotated[
    Sequence[str | Path] | str | Path,
    WithJsonSchema(
        {
            "anyOf": [
                {"title": "Several", "type": "array", "items": {"type": "string"}},
                {"title": "One", "type": "string"},
            ]
        }
    ),
    title("Monitors"),
]
_parent_job: ContextVar[Job | None] = ContextVar("parent", default=None)


@contextmanager
def open_job(monitor: MonitorOrPath, alerts: bool = True) -> Iterator[Job]:
    """Open a job for the monitor. The recalibration subflow reuses the job of its parent flow."""
    if parent := _parent_job.get():
        yield parent
        return
    with (
        Job(as_monitor(monitor), FlowHost(_recalibration_subflow), alerts=alerts) as job,
        job.monitor.privacy.applied(),
    ):
        yield job


def _recalibration_subflow(job: Job, day: date) -> None:
    token = _parent_job.set(job)
    try:
        recalibrate_model(job.monitor, day, job.alerts, propose=False)
    finally:
        _parent_job.reset(token)


@flow()
def monitor_calibration(
    monitor: MonitorOrPath,
    as_of: AsOf = None,
    since: Annotated[OptionalDay, title("Read again since")] = None,
    alerts: Alerts = True,
) -> Status:
    """Run a monitor: judge the windows that have matured, check the recent days, and send alerts.

    Wherever a flow takes the location of a monitor, Python code can also pass a `Monitor`.

    Args:
        monitor: The path of the monitor's file, or `calibration-monitor/NAME` for a block.
        as_of: Run as if it were the start of this day. By default, the run uses the present time.
        since: Read every window from this day on again, to take in changes to old rows.
        alerts: Whether to send alerts. If false, the findings of this run are never sent.

    Returns:
        The state of the monitor after the run. Finding drift does not fail the flow.

    Raises:
        InputError: If the monitor or its source cannot be used as it is.
        TransientError: If a database is still unreachable after the retries.
        UnfinishedError: If the results were stored, but an alert or the report failed.

    Examples:
        >>> monitor_calibration("monitor.yml").has_drift
        True
    """
    try:
        monitor = as_monitor(monitor)
    except InputError as error:
        if alerts and (fallback := recover_monitor(Path(str(monitor)))):
            report_broken_file(fallback, FlowHost(_recalibration_subflow), str(error))
        raise
    with open_job(monitor, alerts) as job:
        status = run_monitor(job, as_of, since)
    return completed(status, f"{status.assessment.headline}. {status.assessment.summary}")


@flow()
def recalibrate_model(
    monitor: MonitorOrPath,
    as_of: AsOf = None,
    alerts: Alerts = True,
    propose: Annotated[bool, title("Fit without an incident")] = True,
    since: Annotated[OptionalDay, title("Fit since")] = None,
    force: Annotated[bool, title("Force")] = False,
) -> Registry:
    """Fit a recalibration on the stored windows, and test the candidate on later windows.

    Args:
        monitor: The path of the monitor's file, or `calibration-monitor/NAME` for a block.
        as_of: The day from which an automatic approval takes effect. By default, today.
        alerts: Whether to send alerts. If false, the findings of this run are never sent.
        propose: Whether to fit a recalibration even if no incident is open. If false, only the
            decisions that the judged windows call for are made.
        since: Fit on the windows from this day on. By default, fit from the start of the drift.
        force: Whether to replace the current candidate, and to skip the safety checks that could
            refuse the fit, such as the check for a broken feature.

    Returns:
        The registry of the monitor's recalibrations. If none was proposed, its `note` says why.

    Raises:
        InputError: If the monitor cannot be used, or has never run with its store.

    Examples:
        >>> recalibrate_model("monitor.yml").candidate.state
        'ready'
    """
    request = ProposalRequest(since, force) if propose else None
    with open_job(monitor, alerts) as job:
        # A monitoring run sends the alerts and writes the report for its subflow.
        registry = recalibrate(job, as_of, request, deliver=_parent_job.get() is None)
    latest = registry.records[-1] if registry.records else None
    state = latest and f"Recalibration {latest.number}: {latest.reason}"
    return completed(registry, registry.note or state or "No recalibration has been proposed.")


@flow(partial(dated_name, "Monitors"))
def monitor_many(
    monitors: Locations,
    site: Annotated[
        str | Path | None, optional("Folder", type="string"), title("Site")
    ] = DEFAULT_SITE_FOLDER,
    site_block: Annotated[OptionalText, title("Storage block of the site")] = None,
    as_of: AsOf = None,
    alerts: Alerts = True,
) -> dict[str, Status]:
    """Run several monitors, each as a subflow, and bring the site of their reports up to date.

    Args:
        monitors: The monitors to run. Each entry is a file, a folder of files, or
            `calibration-monitor/NAME` for a block.
        site: The folder of the site, which has a report on each monitor and an index. Leave it
            empty to write no site.
        site_block: A storage block that holds that folder, such as `s3-bucket/reports`. By default,
            the folder is on the worker's disk.
        as_of: Run as if it were the start of this day. By default, the run uses the present time.
        alerts: Whether to send alerts. If false, the findings of this run are never sent.

    Returns:
        The state of each monitor after its run, by the monitor's name.

    Raises:
        CalibrationError: If any monitor failed. The others have still run, and the site is written.

    Examples:
        >>> monitor_many(["monitor.yml"], site="site")
        {'readmission': <Status: drift since 2025-08-04, 4 open incidents>}
    """
    locations = find_monitors([monitors] if isinstance(monitors, str | Path) else monitors)
    if not locations:
        raise InputError("monitors: give at least one file, folder or block.")
    statuses: dict[str, Status] = {}
    failures: dict[Path, str] = {}
    for location in locations:
        try:
            name = _unique_name(location, statuses)
            statuses[name] = monitor_calibration(location.as_posix(), as_of, alerts=alerts)
        except Exception as error:
            failures[location] = safe_error_message(error)
    if site:
        folder = (
            BlockPath(StorageBlock(site_block), PurePosixPath(site)) if site_block else Path(site)
        )
        failures = _write_site(locations, folder) | failures
    for location, message in failures.items():
        get_run_logger().error(f"{location}: {message.removeprefix(f'{location}: ')}")
    ranked = sorted(statuses, key=lambda name: urgency_key(statuses[name].assessment))
    states = [f"{name} ({statuses[name].assessment.state})" for name in ranked]
    label_run(current_run(), "failed" if failures else statuses[ranked[0]].assessment.state)
    if failures:
        names = join_names([each.as_posix() for each in failures])
        raise CalibrationError(f"{len(failures)} of {len(locations)} monitors failed: {names}.")
    return completed(statuses, f"Ran {pluralise(len(states), 'monitor')}: {join_names(states)}.")


def _unique_name(location: Path, taken: Container[str]) -> str:
    """Return a monitor's name, or raise an error if an earlier monitor of the run has it too."""
    try:
        name = as_monitor(location).name
    except InputError:
        # The monitor's own flow reports the mistake, and sends an alert about it.
        return str(location)
    if name in taken:
        raise InputError(f"name: another of the monitors is also called {name!r}. Rename one.")
    return name


def _write_site(locations: Sequence[Path], folder: ReportPath) -> dict[Path, str]:
    """Bring a site up to date, link the run to it, and return the error of each missing page."""
    # Importing Matplotlib here keeps it out of the process that serves the schedules.
    from prefect_calibration.engine.site import INDEX, save_site

    with open_overviews(locations) as overviews:
        _, failed = save_site(overviews, folder, None, lambda pages: [p.render() for p in pages])
    link_artifact("site", "The overview of the monitors", folder / INDEX)
    return {each.config: str(each.error) for each in failed}
