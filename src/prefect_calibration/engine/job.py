"""What the steps of one run share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import date
from functools import cached_property
from typing import Self

from prefect_calibration.config import Monitor
from prefect_calibration.core.readings import StoredWindow
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.engine.host import Host
from prefect_calibration.sources.source import Source
from prefect_calibration.storage.database import Database, Stored
from prefect_calibration.storage.store import Store

MOST_NUMBERS_KEPT = 12_000_000
_EMPTY = Tally.of([], [])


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
        return Store(self.monitor, self.database)

    def reading(self) -> AbstractContextManager[Stored]:
        return self.database.reading(self.monitor)

    def writing(self) -> AbstractContextManager[Stored]:
        return self.database.writing(self.monitor)


class TallyCache:
    """The tallies that a run has stored or loaded. A revision never changes, so none goes stale."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Series, date, int], Tally] = {}
        self._numbers = 0

    def keep(self, series: Series, start: date, revision: int, tally: Tally) -> None:
        if self._numbers < MOST_NUMBERS_KEPT:
            self._kept[series, start, revision] = tally
            self._numbers += len(tally) * len(tally.columns)

    def get(self, stored: Stored, series: Series, windows: Sequence[StoredWindow]) -> list[Tally]:
        found = {
            item.window: self._kept.get((series, item.window.start, item.revision))
            for item in windows
        }
        if lacking := [item for item in windows if found[item.window] is None]:
            span = Window(lacking[0].window.start, lacking[-1].window.end)
            loaded = stored.readings.tallies(span, series)
            for item in lacking:
                tally = found[item.window] = loaded.get(item.window.start, _EMPTY)
                self.keep(series, item.window.start, item.revision, tally)
        return [tally or _EMPTY for tally in found.values()]
