"""Opening a database, and saying what went wrong without showing a password or a row."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

from prefect_calibration.errors import CalibrationError, InputError, TransientError

CONNECT_SECONDS = 10
LOCK_SECONDS = 60

_DRIVERS = {
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
}
_EXTRAS = {"psycopg": "postgres", "pymysql": "mysql"}

_TIMED_OUT = re.compile(r"statement timeout|^interrupted$|max_statement_time|execution time", re.I)
_REFUSED = re.compile(
    r"authentication failed|access denied|no password supplied|unknown database"
    r"|(database|role) \".*\" does not exist|permission denied|command denied",
    re.I,
)
_PASSING = re.compile(
    r"is locked|deadlock|lock wait|could not serialize|connect|gone away|shut(ting )?down"
    r"|starting up|recovery|resolve host|timeout expired",
    re.I,
)
# In any other message, what is quoted may be a row's value.
_QUOTES_NAMES = re.compile(
    r"does(n't| not) exist|^unknown (column|table|database)|^syntax error|^near |SQL syntax"
    r"|ambiguous|^duplicate column|denied|^connection|^can't connect|resolve host"
    r"|^could not (extend|write)",
    re.I,
)
_BROKEN = re.compile(
    r"is full|no space left|disk i/o|malformed|could not extend|out of memory", re.I
)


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
    url = url.set(drivername=_DRIVERS.get(url.drivername, url.drivername))
    if url.get_backend_name() != "sqlite":
        return url
    if url.database in (None, "", ":memory:"):
        raise InputError(f"{key}: name a file, as in sqlite:///file.db.")
    path = Path(str(url.database).removeprefix("file:")).expanduser()
    return url.set(database=str(folder / path), query={})


def shown(url: sa.URL) -> str:
    """The URL without its user, password and options, any of which may be secret."""
    place = f"{url.host or ''}{f':{url.port}' if url.port else ''}"
    return f"{url.get_backend_name()}://{place}/{url.database or ''}"


def open_engine(url: sa.URL, key: str) -> sa.Engine:
    """An engine that keeps no connection open and puts no bound value in an error."""
    try:
        driver = url.get_driver_name()
        waits: dict[str, Any] = {}
        if url.get_backend_name() == "sqlite":
            waits = {"timeout": LOCK_SECONDS}
        elif driver in ("psycopg", "psycopg2", "pymysql") and "connect_timeout" not in url.query:
            waits = {"connect_timeout": CONNECT_SECONDS}
        return sa.create_engine(
            url, poolclass=sa.NullPool, hide_parameters=True, connect_args=waits
        )
    except exc.NoSuchModuleError:
        raise InputError(
            f"{key}: SQLAlchemy knows no database called {url.drivername!r}. "
            "Check the start of the URL, or install its dialect."
        ) from None
    except ImportError as error:
        extra = _EXTRAS.get(driver)
        cure = f"pip install 'prefect-calibration[{extra}]'" if extra else "install it"
        raise InputError(f"{key}: the driver {error.name or driver} is missing: {cure}.") from None


@contextmanager
def database_errors(key: str, url: sa.URL) -> Iterator[None]:
    """Raise a database's error as one of ours, so that only passing faults are retried."""
    try:
        yield
    except exc.DBAPIError as error:
        raise _translated(error, key, url) from None


def _translated(error: exc.DBAPIError, key: str, url: sa.URL) -> CalibrationError:
    arguments = [str(argument) for argument in getattr(error.orig, "args", ())]
    cause = ((arguments or [""])[-1].strip() or type(error.orig).__name__).splitlines()[0]
    if isinstance(error, exc.DataError | exc.IntegrityError) or not _QUOTES_NAMES.search(cause):
        cause = re.sub(r"(?<!\w)[\"'].*", "(value hidden)", cause)
    if url.password:
        cause = re.sub(rf"(?<!\w){re.escape(url.password)}(?!\w)", "***", cause)
    cause = cause.rstrip(".")
    said = f"{key}: {shown(url)}: {cause}."
    if _TIMED_OUT.search(cause):
        return CalibrationError(
            f"{key}: a query ran longer than reads.timeout allows. Index the time and id "
            "columns, or raise reads.timeout."
        )
    if _REFUSED.search(cause):
        return InputError(f"{said} Check the URL and the account's rights.")
    if _BROKEN.search(cause):
        return CalibrationError(said)
    is_operational = isinstance(error, exc.OperationalError | exc.InterfaceError)
    if error.connection_invalidated or (is_operational and _PASSING.search(cause)):
        return TransientError(f"{said} Check that the database is up and not held by another job.")
    return InputError(said)
