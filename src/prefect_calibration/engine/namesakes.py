"""Keeping apart two monitors that were given one name and one store."""

import logging
from contextlib import closing, suppress
from pathlib import Path

from prefect_calibration.config import Monitor
from prefect_calibration.config.values import BlockName
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.reading.origin import has_new_address, source_refusal
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.results.store import Store
from prefect_calibration.storage.database import Database, store_url

_log = logging.getLogger(__name__)


def own_store(config: Monitor | Path, database: Database | None = None) -> Store:
    """The monitor's results. Refused if those under its name are another monitor's."""
    store = Store(config, database)
    job = Job(store.monitor, database=store.database)
    with closing(job.source):
        require_own_results(job)
    return store


def require_own_results(job: Job) -> None:
    refuse_second_file(job)
    if refusal := _refusal_of_another_source(job):
        raise InputError(refusal)


def refuse_second_file(job: Job) -> None:
    """Other tables or columns are an edit, unless the file that ran last still has the old ones."""
    monitor = job.monitor
    if not (monitor.file and job.database.exists()):
        return
    with job.reading() as stored:
        last = stored.runs.last_file()
    if last is None or last == monitor.file:
        return
    # A worker may check the files out into a new folder for each run.
    for path in (monitor.file.with_name(last.name), last):
        if path != monitor.file and _is_namesake(path, monitor):
            raise InputError(
                f"name: {monitor.name!r} is also the name in {path}, which has the same store and "
                "reads other data, so each would withdraw the other's incidents. If this is "
                "another monitor, give it a new name. If it takes that one's place, remove that "
                "file, or run once with --since DATE."
            )


def _is_namesake(path: Path, monitor: Monitor) -> bool:
    with suppress(CalibrationError):
        other = Monitor.from_file(path)
        return (
            other.name == monitor.name
            and other.data_fingerprint != monitor.data_fingerprint
            and store_url(other, other.folder) == store_url(monitor, monitor.folder)
        )
    return False


def _refusal_of_another_source(job: Job) -> str | None:
    """Results can be read without the source, so it is asked only if its address is new."""
    if isinstance(job.monitor.source, BlockName) or not job.database.exists():
        return None
    is_new = False
    try:
        is_new = has_new_address(job)
        return source_refusal(job, job.source.extent().first_day) if is_new else None
    except CalibrationError as error:
        if is_new:
            _log.warning(
                f"{job.monitor.name}: these results were read from another address than this "
                f"file's source, and may be another monitor's. {error}"
            )
        return None
