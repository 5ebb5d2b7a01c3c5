"""Opens a store, migrates it to the current format, and provides transactions on it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Self

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from prefect_calibration.config import Monitor
from prefect_calibration.config.secrets import resolve_secret
from prefect_calibration.core.serialization import from_plain
from prefect_calibration.core.series import Series
from prefect_calibration.core.windows import utc_now
from prefect_calibration.dialects.connector import Connector, database_url
from prefect_calibration.errors import InputError
from prefect_calibration.storage import tables
from prefect_calibration.storage.decisions import DecisionRepository
from prefect_calibration.storage.outbox import Outbox
from prefect_calibration.storage.runs import RunRepository
from prefect_calibration.storage.tables import history_keys
from prefect_calibration.storage.validation_sets import ValidationRepository
from prefect_calibration.storage.verdicts import VerdictRepository
from prefect_calibration.storage.windows import BinRepository, DayRepository, WindowRepository

DEFAULT_STORE = "sqlite:///calibration.db"
# Alembic keeps the running migration in a global variable, so only one thread may migrate at a
# time.
_MIGRATION_THREAD_LOCK = Lock()
_RIGHTS_TO_MIGRATE = (
    "This release must first create or upgrade the store's tables. Run it once with an account "
    "that may create, alter and drop the store's tables and views."
)


class StoreTransaction:
    """Gives access to one monitor's stored data, under its current settings, in one transaction.

    Each attribute is a repository, which reads and writes one part of that data.

    Attributes:
        windows: The windows, with their tallies and panels.
        verdicts: The quality check results, reference, verdicts and incidents.
        days: The recent days.
        decisions: The log of decisions, and the recalibrations.
        outbox: The findings, alerts and deliveries.
        runs: The runs and their settings.
        feature_bins: The bins of each feature, and the tallies that are grouped by those bins.
        validation_sets: The sums of the validation sets.
    """

    def __init__(self, connection: sa.Connection, monitor: Monitor) -> None:
        self.connection, self.monitor = connection, monitor
        scope = connection, monitor, history_keys(connection, monitor)
        self.windows, self.verdicts = WindowRepository(*scope), VerdictRepository(*scope)
        self.days = DayRepository(*scope)
        self.decisions = DecisionRepository(*scope)
        self.outbox = Outbox(*scope)
        self.runs = RunRepository(*scope)
        self.feature_bins = BinRepository(*scope)
        self.validation_sets = ValidationRepository(*scope)

    def series_by_name(self) -> dict[str, Series]:
        """Return the series of the stored windows, and those that only the recent days have."""
        recent = (from_plain(Series, each) for each in self.days.saved_state().get("series", ()))
        return {each.name: each for each in recent} | self.windows.series


def store_url(monitor: Monitor, folder: Path | None = None) -> sa.URL:
    """Return the URL of a monitor's store.

    Args:
        folder: The folder in which a relative path starts, in place of the monitor's own.
    """
    text = resolve_secret(monitor.store, "store") if monitor.store else DEFAULT_STORE
    return database_url(text, "store", folder or monitor.folder_of("store"))


class Database:
    """Manages the database of a store, which any number of monitors can share."""

    def __init__(self, connector: Connector) -> None:
        self.connector = connector

    @classmethod
    def for_monitor(cls, monitor: Monitor, *, pooled: bool = False) -> Self:
        """Return the store that a monitor's settings name, without connecting to it yet.

        Args:
            pooled: Whether to keep connections open in a pool for reuse, until `close` is called.
        """
        return cls(Connector(store_url(monitor), "store", pooled=pooled))

    @classmethod
    def in_memory(cls) -> Self:
        """Create an empty store in memory, which lasts until it is closed.

        The store supports only one transaction at a time.
        """
        database = cls(Connector(sa.make_url("sqlite://"), "store", pooled=True))
        with database._write_transaction() as connection:
            tables.metadata.create_all(connection)
            connection.exec_driver_sql(
                f"CREATE TABLE {tables.VERSION_TABLE} AS SELECT '{tables.FORMAT}' AS version_num"
            )
        return database

    def close(self) -> None:
        self.connector.close()

    def format(self) -> str | None:
        """Return the store's format number, or None if the store has not been created.

        Raises:
            InputError: The format is newer than this release, or the store's folder is missing.
        """
        if (file := self.connector.file) and not file.exists():
            if not file.parent.is_dir():
                raise InputError(f"store: there is no folder {file.parent}. Create it first.")
            return None
        with self.connector.connect() as connection:
            return self._read_format(connection)

    def exists(self) -> bool:
        """Return whether the store has been created, and migrate it if its format is old."""
        if (number := self.format()) not in (None, tables.FORMAT):
            self._migrate()
        return number is not None

    def register_monitor(self, monitor: Monitor) -> None:
        """Create or migrate the store, and add the monitor to the table `monitors` if it is new.

        Call this before the monitor's first write transaction. Such a transaction locks the
        monitor's row in that table, so the row must exist.
        """
        if not self.exists():
            self._migrate()
        monitor_query = sa.select(tables.monitors).where(tables.monitors.c.monitor == monitor.name)
        with self._write_transaction() as connection, suppress(IntegrityError):
            if not connection.execute(monitor_query).first():
                row = tables.monitors.insert().values(history_keys(connection, monitor))
                connection.execute(row.values(updated_at=utc_now()))

    @contextmanager
    def reading(self, monitor: Monitor) -> Iterator[StoreTransaction]:
        """Open a transaction for reading, in which every query sees the same snapshot."""
        with self.connector.connect() as connection:
            self.connector.dialect.begin_reading(connection)
            yield StoreTransaction(connection, monitor)

    @contextmanager
    def writing(self, monitor: Monitor) -> Iterator[StoreTransaction]:
        """Open a transaction that holds the monitor's lock, and commit it if the block succeeds.

        The database releases the lock if the process is killed.
        """
        with self._write_transaction() as connection:
            lock = tables.monitors.update().where(tables.monitors.c.monitor == monitor.name)
            # This update takes the lock but changes no value, so a transaction that writes nothing
            # else need not wait for the disk.
            connection.execute(lock.values(updated_at=tables.monitors.c.updated_at))
            yield StoreTransaction(connection, monitor)

    @contextmanager
    def _write_transaction(self) -> Iterator[sa.Connection]:
        with self.connector.connect() as connection:
            self.connector.dialect.begin_writing(connection)
            yield connection
            connection.commit()

    def _read_format(self, connection: sa.Connection) -> str | None:
        """Return the store's format number or None, and raise `InputError` if it is too new."""
        if not sa.inspect(connection).has_table(tables.VERSION_TABLE):
            return None
        version = sa.table(tables.VERSION_TABLE, sa.column("version_num"))
        number: str | None = connection.scalar(sa.select(version))
        if number is not None and not (
            len(number) == len(tables.FORMAT) and number <= tables.FORMAT
        ):
            raise InputError(
                f"store: {self.connector} has format {number}, which is newer than this program "
                f"({tables.FORMAT}). Nothing was changed. Upgrade prefect-calibration."
            )
        return number

    def _migrate(self) -> None:
        """Create the store's tables, or upgrade them to the current format, under a lock."""
        from alembic import command
        from alembic.config import Config

        if (file := self.connector.file) and not file.exists():
            # SQLite gives its journal file the same permissions. If the file cannot be created, the
            # attempt to connect reports why.
            with suppress(OSError):
                file.touch(mode=0o600)
        config = Config()
        config.set_main_option("script_location", "prefect_calibration.storage:migrations")
        with (
            _MIGRATION_THREAD_LOCK,
            self._write_transaction() as connection,
            self.connector.translate_errors("store", _RIGHTS_TO_MIGRATE),
            self.connector.dialect.migration_lock(connection),
        ):
            if self._read_format(connection) != tables.FORMAT:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
