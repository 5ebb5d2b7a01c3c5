"""Defines `Job`, which holds what a run's steps share, and `Host`, which calls the steps."""

import json
import logging
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import date
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar
from uuid import uuid4

from prefect_calibration.config import Monitor
from prefect_calibration.core.findings import Alert, PendingDelivery
from prefect_calibration.core.serialization import short_hash, slug
from prefect_calibration.core.series import Series
from prefect_calibration.core.threads import map_in_threads
from prefect_calibration.core.window_data import QualityResult
from prefect_calibration.errors import TransientError
from prefect_calibration.report.file import ReportPath
from prefect_calibration.results.store import Status, Store
from prefect_calibration.server.client import prefect_home
from prefect_calibration.sources.days import DayRead
from prefect_calibration.sources.source import Source
from prefect_calibration.storage.database import Database, StoreTransaction
from prefect_calibration.timeline.windows import TallyCache, TimelineBuilder

P = ParamSpec("P")
R = TypeVar("R")
Log = logging.Logger | logging.LoggerAdapter[logging.Logger]

RETRY_SECONDS = [1.0, 3.0, 9.0]
"""The pauses, in seconds, before each retry of a step that hit a transient database error."""
LOG = logging.getLogger("prefect_calibration")
LOG.addHandler(logging.NullHandler())


class Host:
    """Calls the steps of a run as plain functions, without a Prefect server.

    The methods that emit Prefect events and publish pages do nothing here. The subclass `FlowHost`
    overrides them.
    """

    @property
    def log(self) -> Log:
        return LOG

    def run_id(self) -> str:
        return str(uuid4())

    def run_url(self) -> str | None:
        """Return the address of the run's page, or None if it has none."""
        return None

    def require_runnable(self, monitor: Monitor) -> None:
        """Raise an error if the monitor cannot run on this host. The plain host accepts any."""

    def step(self, function: Callable[P, R]) -> Callable[P, R]:
        """Wrap a function as a step that is retried after transient database errors."""

        @wraps(function)
        def with_retries(*args: P.args, **kwargs: P.kwargs) -> R:
            for pause in RETRY_SECONDS:
                try:
                    return function(*args, **kwargs)
                except TransientError:
                    self.log.warning(
                        f"A database is busy or unreachable. Trying again in {pause:g} s."
                    )
                    time.sleep(pause)
            return function(*args, **kwargs)

        return with_retries

    def map(
        self, monitor: Monitor, function: Callable[..., R], calls: Iterable[dict[str, Any]]
    ) -> Generator[R, None, None]:
        """Call `function` many times concurrently, and yield the results in the order of `calls`.

        Args:
            function: A step that reads from the source.
            calls: The keyword arguments of each call.
        """
        with_retries = self.step(function)
        return map_in_threads(
            lambda kwargs: with_retries(**kwargs), calls, monitor.reads.concurrency
        )

    def run_recalibration(self, job: Any, day: date, recalibrate: Callable[..., object]) -> None:
        """Make the recalibration decisions within a monitoring run, without sending alerts.

        The monitoring run sends the resulting findings later, together with its own.
        """
        recalibrate(job, day, deliver=False)

    def on_decisions(self, job: "Job") -> None:
        """Tell Prefect about new decisions, and start or end reviews. The plain host does not."""

    def link_report(self, monitor: Monitor, path: ReportPath) -> None:
        """Link the run to the report that it has written. The plain host does nothing."""

    def on_alert(self, monitor: Monitor, alert: Alert) -> None:
        """Emit a Prefect event for each finding of a new alert. The plain host does nothing."""

    def on_undelivered(self, monitor: Monitor, waiting: Sequence[PendingDelivery]) -> None:
        """Emit a Prefect event about undelivered alerts. The plain host does nothing."""

    def on_checked(self, monitor: Monitor, status: Status) -> None:
        """Emit a Prefect event with the status after a run. The plain host does nothing."""

    def publish(self, store: Store, status: Status) -> None:
        """Publish a summary page of the monitor's status. The plain host does nothing."""

    def load_outage(self, monitor: Monitor) -> Any:
        """Return the saved record of a store outage, or None if there is none."""
        with suppress(OSError, ValueError):
            return json.loads(_outage_file(monitor).read_bytes())
        return None

    def save_outage(self, monitor: Monitor, outage: dict[str, Any] | None) -> None:
        """Save a record that the store is unreachable, or delete that record if `outage` is None.

        The record cannot go into the store, so the plain host keeps it in a file.
        """
        file = _outage_file(monitor)
        try:
            if outage is None:
                file.unlink(missing_ok=True)
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch(0o600)
                file.write_text(json.dumps(outage))
        except OSError as error:
            self.log.warning(
                f"Cannot record in {file} which destinations were alerted: {error.strerror}."
            )


def _outage_file(monitor: Monitor) -> Path:
    place = short_hash(f"{monitor.folder}{monitor.store_setting}", 8)
    return prefect_home() / "calibration" / f"outage-{slug(monitor.name)}-{place}.json"


class Job:
    """Holds what the steps of one run share: the monitor, host, source, store and caches.

    The source and the store are each opened once, on first use. Leaving the `with` block closes
    them.

    Args:
        alerts: Whether to send alerts. If false, the run's findings are stored as muted, so that
            later runs do not send them either.
        database: A store to use instead of the one in the monitor's settings.

    Attributes:
        days_read: The days whose predictions this run has read as part of a window.
        scanned_segments: The segments whose rows this run has read from the source in search of a
            cause.
    """

    def __init__(
        self,
        monitor: Monitor,
        host: Host | None = None,
        *,
        alerts: bool = True,
        database: Database | None = None,
    ) -> None:
        self.monitor, self.host, self.alerts = monitor, host or Host(), alerts
        self.source = Source(monitor, pooled=True)
        self.tallies = TallyCache()
        self.days_read: dict[date, DayRead] = {}
        self.scanned_segments: set[Series] = set()
        self._database = database

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.source.close()
        if self._database:
            self._database.close()

    @property
    def database(self) -> Database:
        self._database = self._database or Database.for_monitor(self.monitor, pooled=True)
        return self._database

    @cached_property
    def store(self) -> Store:
        return self.store_as_of(None)

    def store_as_of(self, day: date | None) -> Store:
        """Return a view of the results as of the start of `day`, or as of now if `day` is None."""
        store = Store(self.monitor, self.database, as_of=day)
        store.tallies = self.tallies
        return store

    def timeline_builder(
        self, stored: StoreTransaction, checks: Mapping[date, QualityResult] | None = None
    ) -> TimelineBuilder:
        """Return a timeline builder for the windows to judge, which shares this run's tally cache.

        Args:
            checks: New results of the quality checks by window start. The default is the stored
                results.
        """
        return TimelineBuilder.for_current_reference(stored, self.tallies, checks)

    def reading(self) -> AbstractContextManager[StoreTransaction]:
        """Open a transaction that only reads the store."""
        return self.database.reading(self.monitor)

    def writing(self) -> AbstractContextManager[StoreTransaction]:
        """Open a transaction that writes to the store, and holds the monitor's lock."""
        return self.database.writing(self.monitor)
