"""Assesses many monitors at once, so that an error in one does not hide the others."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa

from prefect_calibration.assessment.monitor import unreadable_assessment
from prefect_calibration.config import Monitor
from prefect_calibration.core.findings import Assessment
from prefect_calibration.engine.source_identity import open_verified_store
from prefect_calibration.errors import CalibrationError
from prefect_calibration.results.store import Status, Store
from prefect_calibration.storage.database import Database, store_url
from prefect_calibration.text.status import urgency_key


@dataclass(frozen=True)
class MonitorOverview:
    """Holds one monitor's entry in an overview of several monitors.

    If the monitor's results could be read, `store` and `status` are set. Otherwise `error` is set.

    Attributes:
        config: The path of the monitor's file.
        name: The monitor's name, followed by the path of its file if another monitor has the same
            name.
    """

    config: Path
    name: str
    assessment: Assessment
    store: Store | None = None
    status: Status | None = None
    error: CalibrationError | None = None
    owner: str | None = None

    @property
    def last_run(self) -> datetime | None:
        """The start time of the monitor's latest run, or None if no run is known."""
        return self.status.last_run.started_at if self.status and self.status.last_run else None


@contextmanager
def open_overviews(configs: Sequence[Path]) -> Iterator[list[MonitorOverview]]:
    """Open the stores of several monitors, and yield a list of their overviews, most urgent first.

    Monitors that share a store share one connection to it, so an unreachable store costs only one
    timeout. The stores stay open until the `with` block ends.

    Args:
        configs: The paths of the monitors' files.
    """
    with ExitStack() as stack:
        databases: dict[sa.URL, Database | Exception] = {}

        def store_of(monitor: Monitor) -> Store:
            if (url := store_url(monitor)) not in databases:
                try:
                    new_database = stack.enter_context(
                        closing(Database.for_monitor(monitor, pooled=True))
                    )
                    new_database.exists()
                    databases[url] = new_database
                except CalibrationError as error:
                    databases[url] = error
            if isinstance(database := databases[url], Exception):
                raise database
            return open_verified_store(monitor, database)

        overviews = []
        for config in {config.absolute(): config for config in configs}.values():
            name, owner = config.name, None
            try:
                monitor = Monitor.from_file(config)
                name, owner = monitor.name, monitor.owner
                store = store_of(monitor)
                status = store.status()
                overview = MonitorOverview(config, name, status.assessment, store, status)
            except Exception as error:
                overview = failed_overview(config, name, error)
            overviews.append(replace(overview, owner=owner))
        name_counts = Counter(overview.name for overview in overviews)
        overviews = [
            replace(each, name=f"{each.name} ({each.config})")
            if name_counts[each.name] > 1
            else each
            for each in overviews
        ]
        yield sorted(
            overviews, key=lambda each: (urgency_key(each.assessment), each.name.casefold())
        )


def failed_overview(config: Path, name: str, error: Exception) -> MonitorOverview:
    """Return the overview of a monitor whose file or results could not be read."""
    if not isinstance(error, CalibrationError):
        error = CalibrationError(f"{config}: failed unexpectedly with {type(error).__name__}.")
    return MonitorOverview(config, name, unreadable_assessment(str(error)), error=error)
