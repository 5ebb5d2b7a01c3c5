"""What the steps of one run share."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import date
from functools import cached_property
from typing import Self

from prefect_calibration.config import Monitor
from prefect_calibration.core.readings import Check
from prefect_calibration.core.series import Series
from prefect_calibration.engine.host import Host
from prefect_calibration.results.store import Store
from prefect_calibration.sources.source import Source
from prefect_calibration.storage.database import Database, Stored
from prefect_calibration.timeline.windows import TallyCache, Timelines


class Job:
    """A monitor with its adapters, each opened once and on first use.

    Args:
        alerts: if false, nothing is sent, and what is found never will be.
        database: a store to use in place of the monitor's own.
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
        self.source = Source(monitor, keeps=True)
        self.tallies = TallyCache()
        self.scanned: set[Series] = set()  # The segments that it has read in search of a cause.
        self._database = database

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.source.close()
        if self._database:
            self._database.close()

    @property
    def database(self) -> Database:
        self._database = self._database or Database.of(self.monitor, keeps=True)
        return self._database

    @cached_property
    def store(self) -> Store:
        return self.store_as_of(None)

    def store_as_of(self, day: date | None) -> Store:
        """Return the results as they stood at the start of a day, or else as they stand now."""
        store = Store(self.monitor, self.database, as_of=day)
        store.tallies = self.tallies
        return store

    def timelines(self, stored: Stored, checks: Mapping[date, Check] | None = None) -> Timelines:
        """Return the windows to judge, whose tallies are loaded only once in a run."""
        return Timelines.to_judge(stored, self.tallies, checks)

    def reading(self) -> AbstractContextManager[Stored]:
        return self.database.reading(self.monitor)

    def writing(self) -> AbstractContextManager[Stored]:
        return self.database.writing(self.monitor)
