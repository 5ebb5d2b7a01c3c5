"""Connects to a database, and reports its errors without revealing a password or a row."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from json import JSONEncoder
from pathlib import Path
from threading import RLock
from typing import Any
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from sqlalchemy import exc

from prefect_calibration.core.secret_names import secret_arguments
from prefect_calibration.dialects import UTC_ZONE, dialect_for
from prefect_calibration.dialects.standard import WITHHELD
from prefect_calibration.errors import CalibrationError, InputError, TransientError

# Prefect's connector blocks often name an async driver, which is replaced by a synchronous one.
# MariaDB URLs use SQLAlchemy's `mysql` dialect, which works with both servers, because its
# `mariadb` dialect refuses a MySQL server.
_DRIVERS = {
    **dict.fromkeys(("postgres", "postgresql"), "postgresql+psycopg"),
    **dict.fromkeys(("postgresql+asyncpg", "postgresql+psycopg_async"), "postgresql+psycopg"),
    **dict.fromkeys(("mysql", "mysql+aiomysql", "mysql+asyncmy"), "mysql+pymysql"),
    "sqlite+aiosqlite": "sqlite",
}

WITHHELD_LOG = logging.Logger("withheld")
"""Receives the error texts that messages withhold.

It is outside the tree of loggers, so that neither Prefect nor the user's logging can record them.
"""
WITHHELD_LOG.addHandler(logging.NullHandler())
SHOW_WITHHELD = "To see the text on your terminal, use 'prefect-calibration --show-errors COMMAND'."

_PIP_EXTRA_BY_DRIVER = {"psycopg": "postgres", "pymysql": "mysql"}


def database_url(text: str, key: str, folder: Path) -> sa.URL:
    """Parse a database URL, replacing well-known async drivers with synchronous ones.

    Args:
        key: The name of the setting that gave the URL, for use in error messages.
        folder: The folder against which a relative path to a database file is resolved.
    """
    try:
        url = sa.make_url(text)
    except (exc.ArgumentError, ValueError):
        raise InputError(
            f"{key}: not a database URL such as postgresql://user:password@host/database "
            "or sqlite:///file.db."
        ) from None
    if "@" in f"{url.host}" or (url.host and "@" in f"{url.database}"):
        raise InputError(f"{key}: write an @ in the password as %40, and a / as %2F.")
    name = re.sub("^mariadb", "mysql", url.drivername)
    url = url.set(drivername=_DRIVERS.get(name, name))
    return dialect_for(url.get_backend_name()).resolve_url(url, key, folder)


def _mentions_option(error: Exception, name: str) -> bool:
    """Return whether an error's message contains the option `name` in quotation marks."""
    return f"'{name}'" in str(error).replace('"', "'")


_CHECK_RIGHTS = "Check the URL and the account's rights."
_STORE_BACKENDS = ("sqlite", "postgresql", "mysql", "mariadb")
_COMPACT_JSON: dict[str, Any] = {"json_serializer": JSONEncoder(separators=(",", ":")).encode}
"""Engine options that write JSON without spaces, which would take up a tenth of the stored JSON."""


class Connector:
    """Opens connections to one database, and translates its errors into this package's errors.

    Args:
        key: The name of the setting that gave the URL, such as `source` or `store`.
        zone: The monitor's time zone.
        pooled: Whether to keep connections open in a pool for reuse, until `close` is called.
        connect_args: The user's arguments for the driver, which may hold secrets.
    """

    def __init__(
        self,
        url: sa.URL,
        key: str,
        zone: ZoneInfo = UTC_ZONE,
        *,
        pooled: bool = False,
        connect_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.url, self.key, self.connect_args = url, key, dict(connect_args or {})
        self.dialect = dialect_for(url.get_backend_name(), zone)
        self._query_lock = RLock() if self.dialect.runs_one_query_at_a_time else nullcontext()
        self.file = self.dialect.file_path(url)
        pool: dict[str, Any] = {
            "poolclass": sa.QueuePool,
            "max_overflow": -1,
            "pool_pre_ping": True,
        }
        try:
            if url.get_dialect().is_async:
                raise InputError(
                    f"{key}: {url.get_driver_name()} is an async driver. Name a plain one, or "
                    f"start the URL with {url.get_backend_name()}://."
                )
            self.engine = sa.create_engine(
                url,
                hide_parameters=True,
                **(
                    _COMPACT_JSON
                    if key == "store" and url.get_backend_name() in _STORE_BACKENDS
                    else {}
                ),
                connect_args=self.dialect.connect_args(url) | self.connect_args,
                **(pool if pooled else {"poolclass": sa.NullPool}),
            )
        except exc.NoSuchModuleError:
            raise InputError(
                f"{key}: SQLAlchemy knows no database called {url.drivername!r}. "
                "Check the start of the URL, or install its dialect."
            ) from None
        except ImportError as error:
            driver = url.get_driver_name()
            extra = _PIP_EXTRA_BY_DRIVER.get(driver)
            remedy = f"pip install 'prefect-calibration[{extra}]'" if extra else "install it"
            missing = error.name or driver
            raise InputError(f"{key}: the driver {missing} is missing: {remedy}.") from None
        except CalibrationError:
            raise
        except Exception as error:
            # Some dialects load their credentials when the engine is created.
            raise self._unusable_settings(error) from None
        self.dialect.configure(self.engine)
        self._in_use: dict[int, Any] = {}
        sa.event.listen(self.engine, "invalidate", self._cancel_if_interrupted)

    def __str__(self) -> str:
        """Return the URL without its user, password and options, any of which may be secret."""
        url = self.url
        address = f"{url.host or ''}{f':{url.port}' if url.port else ''}"
        return f"{url.get_backend_name()}://{address}/{url.database or ''}"

    def close(self) -> None:
        """Cancel the queries that other threads are still running, and close the connections."""
        for driver_connection in list(self._in_use.values()):
            self._cancel(driver_connection)
        self.engine.dispose()

    def _cancel_if_interrupted(self, driver_connection: Any, _: Any, error: Any) -> None:
        """Cancel a connection's query before SQLAlchemy discards the connection on Ctrl-C."""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self._cancel(driver_connection)

    def _cancel(self, driver_connection: Any) -> None:
        # A server goes on with a query after its client has gone. If cancelling fails, there is
        # still `reads.timeout`.
        with suppress(Exception):
            self.dialect.cancel(self.engine, driver_connection)

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """Open a connection for a `with` statement, and close it afterwards.

        A database error inside the `with` statement is re-raised as one of this package's errors.
        If the dialect allows only one query at a time, this method first waits until no other
        thread is using a connection.
        """
        with (
            self._query_lock,
            self.translate_errors(self.key),
            self._open_connection() as connection,
        ):
            self._in_use[id(connection)] = connection.connection.dbapi_connection
            try:
                yield connection
            finally:
                del self._in_use[id(connection)]

    def _open_connection(self) -> sa.Connection:
        """Open a connection, and raise `InputError` if the driver rejects an option."""
        try:
            return self.engine.connect()
        except (
            TypeError,
            ValueError,
            AttributeError,
            FileNotFoundError,
            exc.ProgrammingError,
        ) as error:
            options = {"the URL": self.url.query, "connect_args": self.connect_args}
            for place, names in options.items():
                if unknown := [name for name in names if _mentions_option(error, name)]:
                    raise InputError(
                        f"{self.key}: the driver {self.url.get_driver_name()} has no option "
                        f"{unknown[0]!r}. Remove it from {place}, or give the driver's own name "
                        "for it."
                    ) from None
            if isinstance(error, exc.ProgrammingError):
                raise
            raise self._unusable_settings(error) from None

    def _unusable_settings(self, error: Exception) -> InputError:
        """Return the error for a driver that could not make use of its credentials or options."""
        WITHHELD_LOG.error("%s: %s", self.key, self._masked(str(error)))
        given = f"connect_args ({', '.join(self.connect_args)})" if self.connect_args else "the URL"
        return InputError(
            f"{self.key}: {self}: the driver cannot use its credentials or options "
            f"({type(error).__name__}). Check {given}, and any key file and its passphrase. "
            f"{SHOW_WITHHELD}"
        )

    def _masked(self, text: str) -> str:
        """Return text with the password, and any secret among `connect_args`, replaced by stars."""
        arguments = (value for _, value in secret_arguments(self.connect_args))
        for secret in filter(None, [self.url.password, *arguments]):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text

    @contextmanager
    def translate_errors(self, key: str, if_refused: str = _CHECK_RIGHTS) -> Iterator[None]:
        """Re-raise a database error inside a `with` statement as one of this package's errors.

        A temporary failure, such as a lost connection, becomes a `TransientError`. That is the only
        type of error that callers retry.

        Args:
            key: The name of the setting with which the error message starts.
            if_refused: The advice to add if the database refuses a login or a permission.
        """
        try:
            yield
        except exc.DBAPIError as error:
            raise self._translate_error(error, key, if_refused) from None
        except Exception as error:
            if not any(
                base.__name__ in self.dialect.unwrapped_error_names for base in type(error).__mro__
            ):
                raise
            raise self._translate_error(
                exc.DBAPIError(None, None, error), key, if_refused
            ) from None

    def _translate_error(
        self, error: exc.DBAPIError, key: str, if_refused: str
    ) -> CalibrationError:
        """Convert a database error to one of this package's errors, with the password masked."""
        category, cause = self.dialect.diagnose(error)
        message = f"{key}: {self}: {self._masked(cause).rstrip('.')}."
        if cause.endswith(WITHHELD):
            WITHHELD_LOG.error("%s: %s", key, self._masked(str(error.orig)))
            message += f" {SHOW_WITHHELD}"
        return {
            "timeout": CalibrationError(
                f"{key}: a query ran longer than reads.timeout allows. Index the time and id "
                "columns, or raise reads.timeout."
            ),
            "refused": InputError(f"{message} {if_refused}"),
            "broken": CalibrationError(message),
            "transient": TransientError(
                f"{message} Check that the database is up and not held by another job."
            ),
            "input": InputError(message),
        }[category]
