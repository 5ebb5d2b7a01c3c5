"""Deploys monitors, either to a work pool or to one long-lived process that serves them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from prefect import Flow, serve
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import PrefectConsoleHandler
from prefect.types.entrypoint import EntrypointType

from prefect_calibration.config import Monitor
from prefect_calibration.config.locations import absolute, find_monitors, naming
from prefect_calibration.config.routes import recover_monitor
from prefect_calibration.config.secrets import resolve_secret, resolve_source
from prefect_calibration.core.serialization import slug
from prefect_calibration.engine.deliver import report_broken_file
from prefect_calibration.engine.job import Host, Job
from prefect_calibration.engine.pipeline import record_failed_run
from prefect_calibration.engine.validate import check_destinations
from prefect_calibration.errors import InputError, ServerError
from prefect_calibration.flows.decisions import (
    acknowledge_incident,
    review_recalibration,
    roll_back_recalibration,
)
from prefect_calibration.flows.entry import monitor_calibration, recalibrate_model
from prefect_calibration.flows.host import require_lasting_store
from prefect_calibration.server.client import (
    api_client,
    checked_server,
    configured_url,
    prefect_schedule,
)

_DEPLOYED_FLOWS: tuple[Flow[..., Any], ...] = (
    monitor_calibration,
    recalibrate_model,
    review_recalibration,
    roll_back_recalibration,
    acknowledge_incident,
)
_NO_SERVER = """\
Schedules need a running Prefect server, and none is configured. Start one, and point at it:
  PREFECT_SERVER_ANALYTICS_ENABLED=false prefect server start
  export PREFECT_API_URL=http://127.0.0.1:4200/api
Or have cron call `prefect-calibration run`, which needs no server."""


def monitor_deployments(configs: Iterable[str | Path]) -> list[RunnerDeployment]:
    """Return Prefect deployments for some monitors, so that you can serve them with other flows.

    Pass them to `prefect.serve`, together with the deployments of your own flows.

    Args:
        configs: The monitors' files, folders of files, or blocks.

    Returns:
        Five deployments for each monitor. The first runs it on its schedule. The others let people
            propose, review and roll back recalibrations, and acknowledge incidents.

    Raises:
        InputError: If a file has a mistake, or two monitors have the same name.

    Examples:
        >>> [each.flow_name for each in monitor_deployments(["monitor.yml"])]
        ['monitor-calibration', 'recalibrate-model', 'review-recalibration',
         'roll-back-recalibration', 'acknowledge-incident']
    """
    deployments = []
    for path, monitor in _read_monitors(configs).items():
        schedule = prefect_schedule(monitor.schedule, monitor.timezone)
        for flow in _DEPLOYED_FLOWS:
            deployment = flow.to_deployment(
                slug(monitor.name),
                schedules=[schedule] if flow is monitor_calibration else [],
                parameters={"monitor": path.as_posix()},
                # Without a limit, every missed run would start at once after downtime.
                concurrency_limit=1,
                tags=["calibration"],
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            deployments.append(cast(RunnerDeployment, deployment))
    return deployments


def serve_monitors(configs: Iterable[str | Path]) -> None:
    """Run some monitors on their schedules until the process is stopped.

    This is what `prefect-calibration serve` does. Each run reads its monitor file afresh.

    Args:
        configs: The monitors' files, folders of files, or blocks.

    Raises:
        InputError: If no Prefect server is configured, or a file has a mistake. Also if a file
            names an environment variable, block or deployment that does not exist.
        ServerError: If the Prefect server cannot be reached.

    Examples:
        With a server configured, this call does not return. Without one, it explains what to do:

        >>> serve_monitors(["monitor.yml"])
        Traceback (most recent call last):
        prefect_calibration.errors.InputError: Schedules need a running Prefect server, ...
    """
    configs = find_monitors(configs)
    try:
        monitors = _read_monitors(configs).values()
    except InputError:
        for config in configs:
            _alert_if_broken(config)
        raise
    if not monitors:
        raise InputError("There is no monitor file to serve.")
    if not configured_url():
        raise InputError(_NO_SERVER)
    with checked_server():
        for monitor in monitors:
            try:
                _check_addresses(monitor)
                prefect_schedule(monitor.schedule, monitor.timezone)
            except InputError as error:
                if monitor.alerts:
                    with Job(monitor) as job:
                        record_failed_run(job, str(error))
                raise InputError(f"{monitor.name}: {error}") from None
        # A paused schedule would hide that nothing is serving it; this way its runs show as late.
        serve(*monitor_deployments(configs), pause_on_shutdown=False)


def deploy_monitors(
    configs: Iterable[str | Path], work_pool: str, image: str | None = None
) -> list[str]:
    """Create or update the deployments of some monitors on a work pool, and return their names.

    This is what `prefect-calibration deploy` does. No file is copied to the workers, so they must
    see each monitor file at the same path. A monitor in a block needs no file.

    Args:
        configs: The monitors' files, folders of files, or blocks.
        work_pool: The name of the work pool. Its workers need this package.
        image: The container image, for a work pool that runs containers.

    Raises:
        InputError: If no Prefect server is configured, the work pool does not exist, or a monitor
            has a mistake.
    """
    if not configured_url():
        raise InputError(_NO_SERVER)
    with checked_server(), api_client() as client:
        try:
            client.read_work_pool(work_pool)
        except ObjectNotFound:
            raise InputError(
                f"--work-pool: there is no work pool {work_pool!r}. `prefect work-pool ls` lists "
                "those that exist."
            ) from None
        monitors = _read_monitors(configs)
        for monitor in monitors.values():
            # A store's variable may be set only on the workers. Each run checks it there.
            if "${" not in monitor.store_setting:
                with naming(monitor.name):
                    require_lasting_store(monitor, work_pool)
        deployments = monitor_deployments(monitors)
        for each in deployments:
            each.apply(work_pool_name=work_pool, image=image)
    return [each.full_name for each in deployments]


def _read_monitors(configs: Iterable[str | Path]) -> dict[Path, Monitor]:
    # Symbolic links are not resolved, so that one can later be pointed at a new file.
    monitors = {absolute(each): Monitor.from_file(each) for each in find_monitors(configs)}
    paths: dict[str, Path] = {}
    for path, monitor in monitors.items():
        if (first := paths.setdefault(monitor.name, path)) != path:
            raise InputError(f"name: {first} and {path} are both {monitor.name!r}. Rename one.")
    return monitors


def _alert_if_broken(config: Path) -> None:
    """Send a failure alert if a monitor file cannot be loaded when serving starts.

    The process may have been restarted automatically, with nobody there to see the error. If a
    Prefect server is configured, the monitoring flow sends the alert, as it would on a scheduled
    run. Otherwise the alert is sent from here.
    """
    try:
        Monitor.from_file(config)
    except InputError as error:
        if not (fallback := recover_monitor(config)):
            return
        if configured_url():
            with suppress(ServerError), _without_console_logs(), checked_server():
                with suppress(InputError):
                    monitor_calibration(config)
                return
        report_broken_file(fallback, Host(), str(error))


@contextmanager
def _without_console_logs() -> Iterator[None]:
    """Silence Prefect's console log, which would print a traceback for an expected failure."""
    consoles = [each for each in logging.root.handlers if isinstance(each, PrefectConsoleHandler)]
    for each in consoles:
        logging.root.removeHandler(each)
    try:
        yield
    finally:
        for each in consoles:
            logging.root.addHandler(each)


def _check_addresses(monitor: Monitor) -> None:
    """Raise an error if an environment variable, block or deployment in the settings is missing.

    This reveals the mistake when serving starts, instead of when an alert has to be sent.
    """
    resolve_source(monitor.source, monitor.connect_args)
    for key, secret in {"store": monitor.store, "reads.dask": monitor.reads.dask}.items():
        if secret is not None:
            resolve_secret(secret, key)
    check_destinations(monitor)
