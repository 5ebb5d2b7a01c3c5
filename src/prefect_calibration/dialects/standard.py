"""Defines the base dialect, which writes standard SQL, and the helpers that all dialects share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias
from zoneinfo import ZoneInfo

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray
from sqlalchemy import exc

from prefect_calibration.core.windows import midnight
from prefect_calibration.families.scales import MathFunctions

Expression = sa.ColumnElement[Any]
Query: TypeAlias = "sa.Select[*tuple[Any, ...]] | sa.CompoundSelect[*tuple[Any, ...]]"
QueryRunner = Callable[[Sequence["Query"]], Iterable[Sequence[Sequence[Any]]]]
"""A function that runs several queries and returns the rows of each query."""
Arrays = dict[str, NDArray[Any]]
"""The result of a query as one NumPy array for each column, by column name."""
NumericType = Literal["integer", "decimal", "float4", "float8"]
ColumnType = Literal[NumericType, "boolean", "text", "mixed", "date", "naive", "aware", "other"]
"""The type of a column's values, in terms that are the same for every database.

`naive` is a timestamp without a time zone, and `aware` is a timestamp with one. `mixed` is an
SQLite id column that contains both numbers and text.
"""

BLANKS = "\t\r\n\N{NO-BREAK SPACE}"
"""The characters that count as a space in a label."""
EARLIEST_VALID_DAY = date(1970, 1, 3)
"""The earliest valid day. Earlier times are taken to be placeholders, such as Unix time 0."""
EARLIEST_VALID_MILLISECOND = 2 * 86_400_000
"""The start of the day `EARLIEST_VALID_DAY`, in milliseconds since the start of 1970."""
TIME_ZONE_MARGIN = timedelta(days=2)
"""A margin that exceeds the difference between any two time zones.

The date written in a timestamp is less than this far from the same moment's date in any zone.
"""

NUMERIC_TYPES: frozenset[ColumnType] = frozenset({"integer", "decimal", "float4", "float8"})
TIME_TYPES: frozenset[ColumnType] = frozenset({"date", "naive", "aware"})

NUMBER_PATTERN = r"^\s*[-+]?([0-9]{1,40}\.?[0-9]*|\.[0-9]+)([eE][-+]?[012]?[0-9]{1,2})?\s*$"
WHOLE_NUMBER_PATTERN = r"^\s*[-+]?[0-9]{1,60}(\.0*)?\s*$"
TIME_PATTERN = (
    r"^\s*[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
    r"([T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?"
)
"""An incomplete regular expression for an ISO 8601 date and time, without the time zone.

The group around the time of day is left open, so that a zone can be added inside it. A pattern that
extends this one must close the group.
"""
ZONED_TIME_PATTERN = TIME_PATTERN + r"\s*(Z|UTC|[-+](0[0-9]|1[0-5])(:?[0-5][0-9])?)?)?\s*$"
"""A regular expression for an ISO 8601 date, with an optional time of day and time zone."""
ASCII_TIME_PATTERN = ZONED_TIME_PATTERN.replace(r"\s", r"[\t-\r\x20]")
"""A variant of `ZONED_TIME_PATTERN` that allows only ASCII whitespace.

Casts refuse other Unicode whitespace. Text that starts with such whitespace also sorts outside the
text bounds by which a query selects a window's rows.
"""

WITHHELD = "Its text is withheld, as it may quote a row"
CONNECT_SECONDS = 10
LOCK_SECONDS = 60
IDLE_TRANSACTION_SECONDS = 600
"""The idle time after which the server ends a write transaction, in case its client has died."""
MIGRATION_LOCK = 0x63616C69
"""The key of the database lock that a process holds while it migrates the store."""
ErrorCategory = Literal["transient", "timeout", "refused", "broken", "input"]
"""The category of a database error, which decides how it is reported and whether it is retried.

- `transient`: A later attempt may succeed. This is the only category that is retried.
- `timeout`: A query exceeded its time limit.
- `refused`: The database refused the login or a permission.
- `broken`: The database itself failed, for example because its disk is full.
- `input`: The user's settings, query or data caused the error.
"""
_COLUMN_TYPE_BY_PYTHON_TYPE: dict[type, ColumnType] = {
    bool: "boolean",
    int: "integer",
    float: "float8",
    Decimal: "decimal",
    str: "text",
    date: "date",
}


@dataclass(frozen=True)
class TypedColumn:
    """Pairs the SQL expression of a column (`sql`) with the type of its values (`column_type`)."""

    sql: Expression
    column_type: ColumnType


class KeyColumns(NamedTuple):
    """Names a table and the id columns that are expected to identify its rows."""

    schema: str | None
    table: str
    ids: list[str]


class Diagnosis(NamedTuple):
    """Describes a database error in a form that is safe to show.

    Attributes:
        category: The category of the error.
        cause: A description of the error, which never contains a value from a row.
    """

    category: ErrorCategory
    cause: str


def driver_message(error: exc.DBAPIError) -> str:
    """Return the first line of the database's own error message.

    A message can quote a row, so call this only for errors whose message is known to be safe.
    """
    arguments = [str(argument) for argument in getattr(error.orig, "args", ())]
    return ((arguments or [""])[-1].strip() or type(error.orig).__name__).splitlines()[0]


def redacted_message(name: str) -> str:
    """Return a description that names a database error without quoting the database's message."""
    return f"the database reported {name}. {WITHHELD}"


def date_text_literal(day: date) -> Expression:
    """Return a day as an SQL text literal such as '2025-03-31', for comparison with text times.

    In text order, '2025-03-31' comes after '2025-03-30T23:59' and before '2025-03-31T00:00'. It can
    therefore stand for the start of that day.
    """
    return sa.literal_column(f"'{day}'", sa.String)


def as_double(expression: Any) -> Expression:
    """Mark an expression as a double, so that SQLAlchemy adds no cast when it is divided."""
    return sa.type_coerce(expression, sa.Double)


def double_literal(value: float) -> Expression:
    """Return a number as an SQL literal of type double.

    The literal always has an exponent, as in 0.5e0. Without one, MySQL and SQL Server would read it
    as a decimal.
    """
    text = repr(float(value))
    text = text if "e" in text else f"{text.removesuffix('.0')}e0"
    return sa.literal_column(f"({text})" if text.startswith("-") else text, sa.Double)


class Dialect:
    """Holds the SQL, connection settings and error codes of one database system.

    This base class writes standard SQL, and is used for any database that has no subclass. Its
    conversions, such as text to number, are plain casts, which may fail on a malformed value. The
    subclasses' conversions give NULL for such a value.

    Attributes:
        zone: The monitor's time zone, in which times are assigned to days.
    """

    joins_without_index = False
    """Whether a join is fast when neither table has an index. In MariaDB it is quadratic."""
    enforces_keys = False
    """Whether the database enforces unique keys. Some warehouses only record them."""
    has_case_insensitive_tables = False
    """Whether a query finds a table whatever the letter case of its name.

    If so, the exact spelling must be looked up, because the table's keys are listed under it.
    """
    is_supported = False
    """Whether the database has a dialect of its own.

    If not, the SQL that each setting needs is first tried out on the database.
    """
    partitions_by_floats = True
    """Whether an SQL window function can partition rows by a floating-point column."""
    runs_scripts = False
    """Whether the database may run several statements that are sent as one, even if they write."""
    can_filter_time_text = False
    """Whether times that are stored as text can be filtered by comparing the unparsed text.

    This requires that the text of every time that `comparable_time` can parse sorts by its date.
    """
    runs_one_query_at_a_time = False
    """Whether queries must run one at a time, because each may need all the database's memory."""
    fetches_faster_than_it_groups = False
    """Whether to fetch a small window's rows without grouping those that have the same score.

    This suits only a database that runs in this process, so that no row crosses a network.
    """
    max_join_rows = inf
    """The most rows that one query may join, because a larger join would not fit in memory."""
    unwrapped_error_names: tuple[str, ...] = ()
    """The names of the driver's exception classes that SQLAlchemy does not wrap in `DBAPIError`."""

    def __init__(self, zone: ZoneInfo) -> None:
        self.zone = zone

    @property
    def is_utc(self) -> bool:
        return self.zone.utcoffset(None) == timedelta(0)

    def resolve_url(self, url: sa.URL, key: str, folder: Path) -> sa.URL:
        """Return the URL to connect to, with any relative file path resolved against `folder`.

        Args:
            key: The name of the setting that gave the URL, for use in error messages.
        """
        return url

    def file_path(self, url: sa.URL) -> Path | None:
        """Return the path of the database's file, or None if the database is not a file."""
        return None

    def connect_args(self, url: sa.URL) -> dict[str, Any]:
        """Return the driver's connection arguments, such as a default connection timeout."""
        supports_timeout = url.get_driver_name() in ("psycopg", "psycopg2", "pymysql")
        needs_timeout = supports_timeout and "connect_timeout" not in url.query
        return {"connect_timeout": CONNECT_SECONDS} if needs_timeout else {}

    def configure(self, engine: sa.Engine) -> None:
        """Adapt a new engine to the limits of the database."""

    def url_without_login(self, url: sa.URL) -> str:
        """Return a URL that names only the driver, for a library that is given its connections."""
        # Great Expectations does not know MariaDB by that name.
        return url.drivername.replace("mariadb", "mysql") + "://"

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        """Return the category of a database error, with a description that is safe to show.

        Subclasses classify an error by its code where they can. They avoid its message, which
        depends on the server's language and may quote a row.
        """
        if error.statement is None and isinstance(error, exc.OperationalError | exc.InterfaceError):
            return Diagnosis("transient", driver_message(error))
        category: ErrorCategory = "transient" if error.connection_invalidated else "input"
        return Diagnosis(category, redacted_message(type(error.orig).__name__))

    def begin_reading(self, connection: sa.Connection) -> None:
        """Begin a transaction in which every query sees the same snapshot of the store."""

    def begin_writing(self, connection: sa.Connection) -> None:
        """Begin a write transaction on the store.

        The base class does nothing. The SQLite dialect takes the write lock at once. The PostgreSQL
        and MySQL dialects set an idle timeout, so that the server releases the locks if this
        process dies.
        """

    @contextmanager
    def migration_lock(self, connection: sa.Connection) -> Iterator[None]:
        """Hold a lock that stops other processes from migrating the store's schema.

        Use this in a `with` statement, at the end of which the transaction is committed. The base
        class takes no lock.
        """
        yield
        connection.commit()

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        """Make the connection read-only, and limit how long a query may run."""

    def prefer_merge_join(self, connection: sa.Connection) -> None:
        """Ask the query planner for a merge join, which reads both tables in key order."""

    def fetch_arrays(
        self, connection: sa.Connection, query: Query, text_names: Collection[str]
    ) -> Arrays:
        """Run a query with a large result, and return one NumPy array for each column.

        The rows may come in any order.

        Args:
            text_names: The names of the text columns. All other columns are returned as floats.
        """
        result = connection.execute(query)
        types = {name: object if name in text_names else float for name in list(result.keys())}
        tuples = map(tuple, chain.from_iterable(result.partitions(5000)))
        rows = np.fromiter(tuples, list(types.items()))
        return {name: rows[name] for name in types}

    def guarantees_unique_key(self, connection: sa.Connection, key: KeyColumns) -> bool:
        """Return whether the database guarantees that a table's integer ids are unique."""
        return False

    def detect_type(
        self, connection: sa.Connection, column: Expression, type_code: Any
    ) -> ColumnType:
        """Return the type of a column's values.

        The base class finds the type by fetching one value.

        Args:
            type_code: The column's type code in the DB-API cursor's description.
        """
        value = connection.scalar(sa.select(column).where(column.is_not(None)).limit(1))
        if isinstance(value, datetime):
            return "aware" if value.tzinfo else "naive"
        return _COLUMN_TYPE_BY_PYTHON_TYPE.get(type(value), "other")

    def detect_id_type(
        self, connection: sa.Connection, column: Expression, type_code: Any
    ) -> ColumnType:
        """Return the type of an id column's values, without fetching any id.

        Args:
            type_code: The column's type code in the DB-API cursor's description.
        """
        return _COLUMN_TYPE_BY_PYTHON_TYPE.get(type_code, "other")

    def cancel(self, engine: sa.Engine, driver_connection: Any) -> None:
        """Ask the server to stop a connection's running query, if the driver has a way to do so."""
        if hasattr(driver_connection, "cancel"):
            driver_connection.cancel()

    def as_text(self, column: TypedColumn) -> Expression:
        """Return SQL that converts a column to text."""
        return sa.cast(column.sql, sa.String(400))

    def normalise_text(self, text: Expression) -> Expression:
        """Return SQL for text in lower case and trimmed, with a space for each of `BLANKS`."""
        for blank in BLANKS:
            text = sa.func.replace(text, blank, " ")
        return sa.func.lower(sa.func.trim(text))

    def as_number(self, column: TypedColumn) -> Expression:
        """Return SQL that converts a column to a double."""
        return sa.cast(column.sql, sa.Double)

    def as_exact_integer(self, column: TypedColumn) -> Expression:
        """Return SQL that converts a text column to an exact integer, even a very large one."""
        return sa.cast(column.sql, sa.Numeric(38, 0))

    def ln(self, value: Expression) -> Expression:
        return sa.func.ln(value, type_=sa.Double)

    def clip(self, value: Expression, low: float, high: float) -> Expression:
        floor = sa.func.greatest(value, double_literal(low), type_=sa.Double)
        return sa.func.least(floor, double_literal(high), type_=sa.Double)

    @property
    def maths(self) -> MathFunctions:
        """The SQL forms of the logarithm, exponential and clipping functions."""
        return MathFunctions(self.ln, lambda value: sa.func.exp(value, type_=sa.Double), self.clip)

    def floor(self, value: Expression) -> Expression:
        """Return SQL for floor(value) + c, where c is a constant that depends on the dialect.

        The constant is 0 except in SQLite, and makes no difference when rows are grouped by the
        result. To get the true floor in any dialect, compute `floor(value) - floor(0)`.
        """
        return sa.func.floor(value)

    def materialized_subquery(self, rows: sa.Select[Any]) -> sa.Subquery:
        """Wrap a query as a subquery whose columns are computed once, and not at every use."""
        return rows.subquery()

    def nestable_subquery(self, rows: sa.Select[Any]) -> sa.Subquery:
        """Wrap a deeply nested query as a subquery that can safely be nested further.

        SQLite's parser fails on SQL that is nested too deeply, so its dialect uses a common table
        expression. The others use a plain subquery.
        """
        return rows.subquery()

    def comparable_time(self, column: TypedColumn) -> Expression:
        """Return SQL for a time column that can be compared with the result of `day_start`.

        Times that are stored as text are parsed.
        """
        return sa.cast(column.sql, sa.DateTime) if column.column_type == "text" else column.sql

    def parse_time(self, column: TypedColumn) -> TypedColumn:
        """Return a time column with any text parsed, so that later uses need not parse it again."""
        return (
            TypedColumn(self.comparable_time(column), "naive")
            if column.column_type == "text"
            else column
        )

    def day_start(self, day: date, column_type: ColumnType) -> Any:
        """Return the start of a day, as a value to compare with the SQL from `comparable_time`.

        Args:
            column_type: The type of the time column with which the value will be compared.
        """
        if column_type == "aware":
            return midnight(day, self.zone)
        return day if column_type == "date" else datetime.combine(day, time())

    def day_of(self, value: Any, column_type: ColumnType) -> date:
        """Return the day on which a fetched time falls, in the monitor's time zone.

        Args:
            value: A value that the database returned for the SQL of `comparable_time`.
            column_type: The type of the time column that the value came from.
        """
        if isinstance(value, datetime):
            return (value.astimezone(self.zone) if value.tzinfo else value).date()
        assert isinstance(value, date)
        return value

    def to_local_time(self, column: TypedColumn) -> TypedColumn:
        """Convert a column of timestamps with a time zone to local times in the monitor's zone."""
        local = column.sql.op("AT TIME ZONE")(self.zone.key)
        return TypedColumn(sa.cast(local, sa.DateTime), "naive")

    def epoch_milliseconds(self, column: TypedColumn) -> Expression:
        """Return SQL for a time column as the number of milliseconds since the start of 1970."""
        return sa.func.round(sa.extract("epoch", self.comparable_time(column)) * 1000)

    def roughly_during(self, column: TypedColumn, start: date, end: date) -> Expression:
        """Return a cheap SQL condition that is true for every time with `start` <= time < `end`.

        If the times are stored as text, the condition may avoid parsing them, and is then also true
        for a few times outside that range. Use `during` for the exact condition.
        """
        if column.column_type == "text" and self.can_filter_time_text:
            # Bounds on the unparsed text can use an index, or partitions that are named by day.
            # Text with leading whitespace sorts before '!', so it is selected separately.
            is_near = column.sql.between(
                date_text_literal(start - TIME_ZONE_MARGIN),
                date_text_literal(end + TIME_ZONE_MARGIN),
            )
            return is_near | (column.sql < sa.literal_column("'!'"))
        clock, holds = self.comparable_time(column), column.column_type
        return sa.and_(clock >= self.day_start(start, holds), clock < self.day_start(end, holds))

    def during(self, column: TypedColumn, start: date, end: date) -> Expression:
        """Return an SQL condition that is true if and only if `start` <= time < `end`."""
        is_near = self.roughly_during(column, start, end)
        if column.column_type == "text" and self.can_filter_time_text:
            return is_near & self.day_ordinal(column, ()).between(
                start.toordinal(), end.toordinal() - 1
            )
        return is_near

    def choose_by_day(self, column: TypedColumn, choices: Sequence[tuple[date, Any]]) -> Any:
        """Return an SQL CASE expression that picks a value according to the day of a time column.

        The expression is a binary search, so it mentions the column many times. If the column holds
        text, pass it through `parse_time` first.

        Args:
            choices: Pairs of (day, value), in date order. Each value applies from its day until the
                day of the next pair. The first value also applies to all earlier times.
        """
        if len(choices) == 1:
            return choices[0][1]
        half = len(choices) // 2
        is_earlier = self.comparable_time(column) < self.day_start(
            choices[half][0], column.column_type
        )
        return sa.case(
            (is_earlier, self.choose_by_day(column, choices[:half])),
            else_=self.choose_by_day(column, choices[half:]),
        )

    def day_ordinal(self, column: TypedColumn, range_starts: Sequence[date]) -> Expression:
        """Return SQL that dates each time well enough to tell which range of days it is in.

        The SQL gives a `date.toordinal()` number. Depending on the dialect and the column's type,
        this is either the time's own day or the first day of its range. For example, if the ranges
        start on Mondays, a Wednesday gives either that Wednesday or the Monday before it. To be
        sure of getting the time's own day, list every day in `range_starts`.

        Args:
            range_starts: The first day of each range, such as each window, in date order.
        """
        choices = [
            (day, sa.literal_column(str(day.toordinal()), sa.Integer)) for day in range_starts
        ]
        chosen: Expression = self.choose_by_day(column, choices)
        return chosen
