"""The user's database or files, which are only ever read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from functools import cached_property
from math import inf
from typing import Any, TypeVar

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.secrets import reveal
from prefect_calibration.core.readings import Reading
from prefect_calibration.core.series import SegmentNames
from prefect_calibration.core.threads import in_threads
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.connector import Connector
from prefect_calibration.dialects.standard import Arrays, Dialect, Query
from prefect_calibration.errors import CalibrationError
from prefect_calibration.sources import survey
from prefect_calibration.sources.abilities import refuse_what_it_lacks
from prefect_calibration.sources.classes import CODE, with_all_classes
from prefect_calibration.sources.extent import (
    Extent,
    find_extent,
    refuse_rounded_ids,
)
from prefect_calibration.sources.features import with_features
from prefect_calibration.sources.further import with_further
from prefect_calibration.sources.ids import as_if_keyed, with_key_checked
from prefect_calibration.sources.labels import with_non_events
from prefect_calibration.sources.layout import Layout, find_layout, outcome_ids
from prefect_calibration.sources.opening import open_source
from prefect_calibration.sources.pairs import with_pairs
from prefect_calibration.sources.people import with_repeats
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.tallies import read_cells, readings_of

T = TypeVar("T")
R = TypeVar("R")

_MANY_ROWS = 500_000


def _read_further(
    connection: sa.Connection, rows: Rows, batch: Sequence[survey.Size], cells: Arrays
) -> list[Reading]:
    """Unless `cells` serve every class, another score column gets its own survey and grids."""
    if CODE not in cells:
        windows = [size.window for size in batch]
        batch = survey.find_sizes(
            lambda queries: [connection.execute(query).all() for query in queries],
            rows,
            windows,
            is_rough=batch[0].is_rough,
        )
        rows = with_non_events(connection, rows, windows)
        cells = read_cells(connection, rows, batch)
    return with_repeats(connection, rows, readings_of(rows, batch, cells)[0])


class Source:
    """A monitor's predictions and outcomes. Nothing is opened until it is needed.

    Attributes:
        looked_at: what `shortcut` found, if this run asked for it.
        names: gives the values of segment columns the series that the store knows.
    """

    looked_at: Layout | None = None

    def __init__(self, monitor: Monitor, *, keeps: bool = False) -> None:
        self.monitor, self.keeps, self.names = monitor, keeps, SegmentNames()

    def hide_from(self, day: date | None) -> None:
        """Leave out what came on that day or later, as a replay of the past must."""
        self.layout, self.looked_at = self.layout.as_of(day), None

    def __getstate__(self) -> dict[str, Any]:
        """Another machine opens the source for itself, with its own secrets."""
        return {"monitor": self.monitor, "keeps": False, "layout": self.layout, "names": self.names}

    @cached_property
    def connector(self) -> Connector:
        monitor = self.monitor
        source = reveal(monitor.source, "source")
        return open_source(source, monitor.folder, monitor.zone, keeps=self.keeps)

    @property
    def dialect(self) -> Dialect:
        return self.connector.dialect

    @cached_property
    def layout(self) -> Layout:
        with self.connect() as connection:
            return find_layout(connection, self.connector, self.monitor)

    @property
    def rows(self) -> Rows:
        return Rows(self.monitor, self.dialect, self.layout, names=self.names)

    def close(self) -> None:
        if "connector" in vars(self):
            self.connector.close()

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """A connection that cannot write, and is never committed."""
        with self.connector.connect() as connection:
            self.dialect.prepare(connection, self.monitor.reads.timeout)
            yield connection

    def extent(self, today: date | None = None, readable: Window | None = None) -> Extent:
        rows = self.rows
        with self.connect() as connection:
            refuse_what_it_lacks(connection, self.connector, rows)
            refuse_rounded_ids(connection, rows)
            return find_extent(connection, rows, today or date.today(), readable)

    def batches(
        self, windows: Sequence[Window], *, is_rough: bool = False
    ) -> list[list[survey.Size]]:
        """The windows, in groups that `read` takes."""
        sizes = survey.find_sizes(self._ask, self.rows, windows, is_rough=is_rough)
        most_rows = self.dialect.most_rows_joined if self.layout.outcomes else inf
        is_indexed = self.layout.predictions.has_index_on(self.monitor.predictions.time)
        if is_indexed and not any(size.grids for size in sizes):
            # More queries then cost little, and the first windows are measured sooner.
            most_rows = survey.BATCH_CELLS // 2
        return survey.batches(sizes, most_rows)

    def side_by_side(self, read: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """In order, with as many at once as `reads.concurrency` allows."""
        at_once = 1 if self.dialect.takes_turns else min(self.monitor.reads.concurrency, len(items))
        return in_threads(read, items, at_once) if at_once > 1 else map(read, items)

    def _ask(self, queries: Sequence[Query]) -> Iterator[Sequence[Sequence[Any]]]:
        def answer(query: Query) -> Sequence[Sequence[Any]]:
            with self.connect() as connection:
                return connection.execute(query).all()

        return self.side_by_side(answer, queries)

    def shortcut(self) -> Layout | None:
        """A layout that spares `read` its search for repeated ids. Ask for it after `batches`."""
        rows = self.rows
        try:
            layout = as_if_keyed(
                self._ask, rows.monitor, rows.dialect, rows.layout, rows.has_one_score_per_id
            )
        except CalibrationError:
            # Such as a timeout. The reads do not depend on this.
            return None
        self.looked_at = None if layout == self.layout else layout
        return self.looked_at

    def read(self, batch: Sequence[survey.Size], shortcut: Layout | None = None) -> list[Reading]:
        layout, windows = shortcut or self.layout, [size.window for size in batch]
        with self.connect() as connection:
            if self._merges_well(sum(size.rows for size in batch)):
                self.dialect.prefer_merge_join(connection)
            if self.rows.has_one_score_per_id:
                span = Window(windows[0].start, windows[-1].end)
                layout = with_key_checked(connection, self.monitor, self.dialect, layout, span)
            # Other counts than the survey's mean that an id repeats, whatever the keys say.
            for tried in (layout, layout.without_keys()):
                rows = with_non_events(connection, replace(self.rows, layout=tried), windows)
                cells = read_cells(connection, rows, batch)
                readings, adds_up = readings_of(rows, batch, cells)
                if adds_up or tried == tried.without_keys():
                    break
            own = readings = with_features(
                connection, rows, with_repeats(connection, rows, readings)
            )
            readings = with_pairs(connection, rows, readings)
            for whole, monitor in self.monitor.further_scores.items():
                others = own
                if monitor.predictions != self.monitor.predictions:
                    further = replace(self.rows, monitor=monitor, layout=tried)
                    others = _read_further(connection, further, batch, cells)
                readings = [
                    with_further(a, whole, b) for a, b in zip(readings, others, strict=True)
                ]
            return [with_all_classes(self.monitor, reading) for reading in readings]

    def _merges_well(self, rows: int) -> bool:
        """Tables are filled in the order of a whole-number id. Where it is no key they must be
        sorted, which pays only if many rows are read."""
        layout = self.layout
        sides = [
            (layout.predictions, self.monitor.predictions.id),
            (layout.outcomes, outcome_ids(self.monitor)),
        ]
        return all(
            table
            and table.holds(ids) == ["integer"]
            and (table.ids_are_unique or (table.indexed is not None and rows > _MANY_ROWS))
            for table, ids in sides
        )
