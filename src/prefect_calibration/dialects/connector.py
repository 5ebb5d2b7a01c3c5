"""Opening a database, and saying what went wrong without showing a password or a row."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from json import JSONEncoder
from pathlib import Path
from threading import RLock
from typing import Any
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from sqlalchemy import exc

from prefect_calibration.dialects import UTC_ZONE, dialect_for
from prefect_calibration.errors import CalibrationError, InputError, TransientError

# Prefect's connector blocks often name an async driver. SQLAlchemy's `mysql` asks the server which
# of the two it is, while its `mariadb` refuses MySQL.
_DRIVERS = {
    **dict.fromkeys(("postgres", "postgresql"), "postgresql+psycopg"),
    **dict.fromkeys(("postgresql+asyncpg", "postgresql+psycopg_async"), "postgresql+psycopg"),
    **dict.fromkeys(("mysql", "mysql+aiomysql", "mysql+asyncmy"), "mysql+pymysql"),
    "sqlite+aiosqlite": "sqlite",
}

_EXTRAS = {"psycopg": "postgres", "pymysql": "mysql"}


def database_url(text: str, key: str, folder: Path) -> sa.URL:
    """Parse a URL. A relative SQLite path starts at `folder`."""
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
    return dialect_for(url.get_backend_name()).located(url, key, folder)


def _quotes(error: Exception, name: str) -> bool:
    return f"'{name}'" in str(error).replace('"', "'")


_CHECK_RIGHTS = "Check the URL and the account's rights."
_STORES = ("sqlite", "postgresql", "mysql", "mariadb")
_TERSE: dict[str, Any] = {"json_serializer": JSONEncoder(separators=(",", ":")).encode}
"""The spaces in JSON would take a tenth of what it does in a store."""


class Connector:
    """The way to the database that the setting `key` names.

    Args:
        keeps: connections stay open for the next use, until `close`.
    """

    def __init__(
        self, url: sa.URL, key: str, zone: ZoneInfo = UTC_ZONE, *, keeps: bool = False
    ) -> None:
        self.url, self.key = url, key
        self.dialect = dialect_for(url.get_backend_name(), zone)
        self._turn = RLock() if self.dialect.takes_turns else nullcontext()
        self.file = self.dialect.file(url)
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
                **(_TERSE if key == "store" and url.get_backend_name() in _STORES else {}),
                connect_args=self.dialect.connect_args(url),
                **(pool if keeps else {"poolclass": sa.NullPool}),
            )
        except exc.NoSuchModuleError:
            raise InputError(
                f"{key}: SQLAlchemy knows no database called {url.drivername!r}. "
                "Check the start of the URL, or install its dialect."
            ) from None
        except ImportError as error:
            driver = url.get_driver_name()
            extra = _EXTRAS.get(driver)
            cure = f"pip install 'prefect-calibration[{extra}]'" if extra else "install it"
            missing = error.name or driver
            raise InputError(f"{key}: the driver {missing} is missing: {cure}.") from None

    def __str__(self) -> str:
        """The URL without its user, password and options, any of which may be secret."""
        url = self.url
        place = f"{url.host or ''}{f':{url.port}' if url.port else ''}"
        return f"{url.get_backend_name()}://{place}/{url.database or ''}"

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        with self._turn, self.explained(self.key), self._opened() as connection:
            yield connection

    def _opened(self) -> sa.Connection:
        try:
            return self.engine.connect()
        except (TypeError, exc.ProgrammingError) as error:
            if not (unknown := [name for name in self.url.query if _quotes(error, name)]):
                raise
            raise InputError(
                f"{self.key}: the driver {self.url.get_driver_name()} has no option "
                f"{unknown[0]!r}. Remove it from the URL, or give the driver's own name for it."
            ) from None

    @contextmanager
    def explained(self, key: str, if_refused: str = _CHECK_RIGHTS) -> Iterator[None]:
        """Raise the database's error as one of ours, so that only passing faults are retried."""
        try:
            yield
        except exc.DBAPIError as error:
            raise self._translated(error, key, if_refused) from None
        except Exception as error:
            if not any(each.__name__ in self.dialect.other_errors for each in type(error).__mro__):
                raise
            raise self._translated(exc.DBAPIError(None, None, error), key, if_refused) from None

    def _translated(self, error: exc.DBAPIError, key: str, if_refused: str) -> CalibrationError:
        trouble, cause = self.dialect.diagnose(error)
        if self.url.password:
            cause = re.sub(rf"(?<!\w){re.escape(self.url.password)}(?!\w)", "***", cause)
        said = f"{key}: {self}: {cause.rstrip('.')}."
        return {
            "timeout": CalibrationError(
                f"{key}: a query ran longer than reads.timeout allows. Index the time and id "
                "columns, or raise reads.timeout."
            ),
            "refused": InputError(f"{said} {if_refused}"),
            "broken": CalibrationError(said),
            "passing": TransientError(
                f"{said} Check that the database is up and not held by another job."
            ),
            "input": InputError(said),
        }[trouble]
