"""The user's database, which is only ever read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.secrets import reveal
from prefect_calibration.connections import database_errors, database_url, open_engine
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.readings import Reading
from prefect_calibration.sources import survey
from prefect_calibration.sources.dialects import dialect_for
from prefect_calibration.sources.extent import Extent, find_extent, refuse_rounded_ids
from prefect_calibration.sources.features import with_features
from prefect_calibration.sources.layout import Layout, find_layout, outcome_ids
from prefect_calibration.sources.repeats import as_if_keyed
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.tallies import read_tallies
from prefect_calibration.windows import Window


def source_url(monitor: Monitor) -> sa.URL:
    return database_url(reveal(monitor.source, "source"), "source", monitor.folder)


class Source:
    """A monitor's predictions and outcomes. Pass `layout` to skip looking it up again."""

    def __init__(self, monitor: Monitor, layout: Layout | None = None) -> None:
        self.monitor = monitor
        self.url = source_url(monitor)
        self.engine = open_engine(self.url, "source")
        if self.engine.name == "sqlite" and not Path(str(self.url.database)).is_file():
            raise InputError(f"source: there is no file {self.url.database}.")
        self.dialect = dialect_for(self.engine.name, monitor.zone)
        if layout is None:
            with self.connect() as connection:
                layout = find_layout(connection, self.dialect, monitor)
        self.rows = Rows(monitor, self.dialect, layout)

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """A connection that cannot write, and is never committed."""
        with database_errors("source", self.url), self.engine.connect() as connection:
            self.dialect.prepare(connection, self.monitor.reads.timeout)
            yield connection

    def extent(self) -> Extent:
        with self.connect() as connection:
            refuse_rounded_ids(connection, self.rows)
            return find_extent(connection, self.rows)

    def batches(self, windows: Sequence[Window]) -> list[list[survey.Size]]:
        """The windows, in groups that `read` takes."""
        with self.connect() as connection:
            return survey.batches(survey.find_sizes(connection, self.rows, windows))

    def shortcut(self) -> Layout | None:
        """A layout that spares `read` its search for repeated ids. Ask for it after `batches`."""
        try:
            with self.connect() as connection:
                layout = as_if_keyed(connection, self.rows)
        except CalibrationError:
            # Such as a timeout. The reads do not depend on this.
            return None
        return None if layout == self.rows.layout else layout

    def read(self, batch: Sequence[survey.Size], shortcut: Layout | None = None) -> list[Reading]:
        with self.connect() as connection:
            if self._joins_on_serial_keys:
                self.dialect.prefer_merge_join(connection)
            if shortcut:
                rows = replace(self.rows, layout=shortcut)
                readings = read_tallies(connection, rows, batch)
                # Other counts mean that the tables have changed, and may now repeat an id.
                if [each.profile.predictions for each in readings] == [s.rows for s in batch]:
                    return with_features(connection, rows, readings)
            return with_features(connection, self.rows, read_tallies(connection, self.rows, batch))

    @property
    def _joins_on_serial_keys(self) -> bool:
        """Whether both tables have a whole-number key, in whose order such tables are filled."""
        layout = self.rows.layout
        sides = [
            (layout.predictions, self.monitor.predictions.id),
            (layout.outcomes, outcome_ids(self.monitor)),
        ]
        return all(
            table and table.ids_are_unique and list(table.holds(ids)) == ["integer"]
            for table, ids in sides
        )
