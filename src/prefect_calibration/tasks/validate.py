"""`validate`: trying what a first run needs. It stores nothing and runs no flow."""

from collections.abc import Iterator
from datetime import UTC, date, datetime
from pathlib import Path
from tempfile import TemporaryFile

from prefect_calibration.alerts.destinations import open_channel
from prefect_calibration.config import Monitor
from prefect_calibration.config.values import Secret
from prefect_calibration.connections import shown
from prefect_calibration.errors import InputError
from prefect_calibration.report.file import require_html
from prefect_calibration.routes import routes
from prefect_calibration.sources.advice import missing_indexes
from prefect_calibration.sources.source import Source
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.readings import Readings
from prefect_calibration.tasks.maturity import mature_windows
from prefect_calibration.tasks.suite import run_suite, suite_of
from prefect_calibration.tasks.validate_reference import try_reference


def validate_monitor(monitor: Monitor) -> Iterator[str]:
    """Lines on what was found. Raises what a first run would raise."""
    _try_destinations(monitor)
    if monitor.report:
        require_html(monitor.folder / monitor.report)
        _try_writing("report", monitor.folder / monitor.report)
    suite = suite_of(monitor)
    database = Database(monitor)
    state = "found" if database.format() else "will be created by the first run"
    if database.engine.name == "sqlite":
        _try_writing("store", Path(str(database.url.database)))
    yield f"Store: {shown(database.url)} ({state})."
    source = Source(monitor)
    yield f"Source: {shown(source.url)} has every table and column."
    if monitor.reads.dask:
        _try_cluster(monitor.reads.dask)
        yield "Dask: the scheduler answers."
    extent = source.extent()
    yield from extent.notes()
    yield from missing_indexes(source)
    start = monitor.reference.start if monitor.reference else extent.first_day
    windows = mature_windows(monitor, start, datetime.now(UTC)) if start else []
    yield f"Windows old enough to be judged: {len(windows):,}."
    if not windows:
        yield "So no rows were checked. See reference, until and outcomes.delay."
    elif _has_stored_before(database, extent.first_day):
        yield "The store holds rows that the source has purged, so the reference was not tried."
        if suite:
            failures = run_suite(source, suite, windows[-1:])[windows[-1]]
            yield from (f"The window from {windows[-1].start}: {text}" for text in failures)
    else:
        yield from try_reference(source, suite, windows, extent.first_day)


def _try_destinations(monitor: Monitor) -> None:
    for route in routes(monitor):
        # The others exist only on a Prefect server. `alerts test` tries them.
        if route.kind in ("url", "webhook") and (fault := open_channel(route).fault):
            raise InputError(f"{route.setting}: {fault}")


def _try_cluster(scheduler: Secret) -> None:
    from prefect_calibration.tasks.cluster import dask_runner

    with dask_runner(scheduler):
        pass


def _try_writing(key: str, path: Path) -> None:
    try:
        folder = next(folder for folder in path.resolve().parents if folder.exists())
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"{key}: cannot write {path}: {error.strerror}. Choose another folder."
        ) from None


def _has_stored_before(database: Database, first_day: date | None) -> bool:
    """Whether rows older than the source's first were stored under the present settings."""
    if not database.format():
        return False
    with database.reading() as connection:
        stored = Readings(connection, database.monitor).windows()
    return any(
        item.profile.predictions and item.window.end <= (first_day or date.max)
        for item in stored.values()
    )
