"""The store's database: opening it, bringing it up to date, and its transactions."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from prefect_calibration.config import Monitor
from prefect_calibration.config.secrets import reveal
from prefect_calibration.connections import (
    LOCK_SECONDS,
    database_errors,
    database_url,
    open_engine,
    shown,
)
from prefect_calibration.errors import InputError, TransientError
from prefect_calibration.storage import tables

DEFAULT_STORE = "sqlite:///calibration.db"
ABANDONED_SECONDS = 600
"""A server ends a transaction that is silent for this long, as when its machine has died."""

_MIGRATION_LOCK = 0x63616C69
# Alembic keeps the running migration in a module-level variable.
_ONE_MIGRATION = Lock()


class Database:
    """Where one monitor's results are kept."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        text = reveal(monitor.store, "store") if monitor.store else DEFAULT_STORE
        self.url = database_url(text, "store", monitor.folder)
        self.engine = open_engine(self.url, "store")
        self._is_sqlite = self.engine.name == "sqlite"

    def format(self) -> str | None:
        """The store's format; None if it has not been created. Refuses one that is too new."""
        if self._is_sqlite and not Path(str(self.url.database)).exists():
            if not (folder := Path(str(self.url.database)).parent).is_dir():
                raise InputError(f"store: there is no folder {folder}. Create it first.")
            return None
        with self.reading() as connection:
            return self._format(connection)

    def bring_up_to_date(self) -> None:
        """Create or migrate the tables, and enter the monitor."""
        if self.format() != tables.FORMAT:
            self._migrate()
        with self._transaction() as connection, suppress(IntegrityError):
            if not connection.scalar(sa.select(sa.func.count()).where(self._is_this_monitor)):
                connection.execute(
                    tables.monitors.insert().values(
                        monitor=self.monitor.name,
                        fingerprint=self.monitor.fingerprint,
                        data_fingerprint=self.monitor.data_fingerprint,
                        updated_at=tables.now(),
                    )
                )

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A transaction that sees the store as it stood at one moment."""
        with database_errors("store", self.url), self.engine.connect() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN")
            elif self.engine.name == "postgresql":
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction that holds this monitor's lock. A killed run's lock ends with it."""
        with self._transaction() as connection:
            lock = tables.monitors.update().where(self._is_this_monitor)
            connection.execute(lock.values(updated_at=tables.now()))
            yield connection

    @property
    def _is_this_monitor(self) -> sa.ColumnElement[bool]:
        return tables.monitors.c.monitor == self.monitor.name

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        with database_errors("store", self.url), self.engine.begin() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif self.engine.name == "postgresql":
                limit = f"idle_in_transaction_session_timeout = '{ABANDONED_SECONDS}s'"
                connection.exec_driver_sql(f"SET LOCAL {limit}")
            elif self.engine.name in ("mysql", "mariadb"):
                connection.exec_driver_sql(f"SET wait_timeout = {ABANDONED_SECONDS}")
            yield connection

    def _format(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table(tables.VERSION_TABLE):
            return None
        version = sa.table(tables.VERSION_TABLE, sa.column("version_num"))
        found: str | None = connection.scalar(sa.select(version))
        if found is not None and not (len(found) == len(tables.FORMAT) and found <= tables.FORMAT):
            raise InputError(
                f"store: {shown(self.url)} has format {found}, which is newer than this program "
                f"({tables.FORMAT}). Nothing was changed. Upgrade prefect-calibration."
            )
        return found

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", "prefect_calibration.storage:migrations")
        with _ONE_MIGRATION, self._transaction() as connection:
            if self.engine.name == "postgresql":
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            elif self.engine.name in ("mysql", "mariadb"):
                lock = sa.func.get_lock(str(_MIGRATION_LOCK), LOCK_SECONDS)
                if not connection.scalar(sa.select(lock)):
                    raise TransientError("store: another process is migrating it. Try again.")
            if self._format(connection) != tables.FORMAT:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
