"""Defines the dialect for SQLite, in which any column can hold any type and times are text."""

import math
import sqlite3
import time
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path
from string import whitespace
from threading import local
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray
from pydantic_core import from_json
from sqlalchemy import exc

from prefect_calibration.dialects import standard
from prefect_calibration.dialects.standard import (
    BLANKS,
    TIME_ZONE_MARGIN,
    Arrays,
    ColumnType,
    Diagnosis,
    Dialect,
    ErrorCategory,
    Expression,
    Query,
    TypedColumn,
    as_double,
    date_text_literal,
    double_literal,
    driver_message,
    redacted_message,
)
from prefect_calibration.errors import InputError

_JULIAN_DAY_OF_ORDINAL_0 = 1721424.5
_JULIAN_DAY_OF_1970 = 2440587.5
_SAMPLE_ROWS = 1000
_FLOOR_OFFSET = 2**20
"""A constant that makes a value positive, so that truncating it to an integer rounds it down."""
# SQLite would read 30 February as a day in March, so these days are parsed in Python.
_POSSIBLY_INVALID_DAYS = ("02-29", "02-30", "02-31", "04-31", "06-31", "09-31", "11-31")


# Each key is a primary result code. The messages of these errors are fixed, so they are safe to
# show.
_ERROR_CATEGORIES: dict[int, ErrorCategory] = {
    **dict.fromkeys((sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED), "transient"),
    **dict.fromkeys((sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR), "broken"),
    **dict.fromkeys((sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOMEM), "broken"),
    **dict.fromkeys((sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN), "input"),
    sqlite3.SQLITE_NOTADB: "input",
    sqlite3.SQLITE_INTERRUPT: "timeout",
}
# All errors in a query's SQL share one result code, so they are told apart by their messages. The
# messages with these prefixes are never translated, and quote only names.
_SAFE_MESSAGE_PREFIXES = (
    "no such ",
    "near ",
    "ambiguous ",
    "incomplete ",
    "misuse ",
    "wrong number ",
)
_CALLBACK_FAILED = ("interrupted", "user-defined function raised exception")


def _json_number(number: Expression) -> Expression:
    """Return SQL that writes a number as JSON with all its digits, and NULL as NaN."""
    whole = sa.cast(number, sa.Integer)
    return sa.case(
        (whole == number, whole),
        (number.is_not(None), sa.func.printf(sa.literal_column("'%!.17e'"), number)),
        else_=sa.literal_column("'NaN'"),
    )


def _parse_json(numbers: str | None) -> NDArray[np.float64]:
    """Parse the values of `_json_number`, joined by commas. None stands for no rows."""
    return np.array(from_json(f"[{numbers or ''}]".replace("Inf", "Infinity")), dtype=float)


def _hex_literal(text: Expression) -> Expression:
    """Return SQL that writes text as X'...' or NULL, which has no commas and no invalid bytes."""
    return sa.func.quote(sa.cast(text, sa.BLOB))


def _parse_hex_literals(literals: str | None, encoding: str) -> NDArray[np.object_]:
    """Parse the values of `_hex_literal`, joined by commas, into strings and None."""
    values = literals.split(",") if literals else []
    texts = {
        each: bytes.fromhex(each[2:-1]).decode(encoding, "backslashreplace")
        for each in set(values) - {"NULL"}
    }
    return np.fromiter(map(texts.get, values), object, len(values))


class SQLite(Dialect):
    """The dialect for SQLite, which can be a source or a store.

    SQLite has no type for times. To compare a time with the start of a day, this dialect therefore
    converts both to day numbers, as given by `date.toordinal()`.
    """

    joins_without_index = enforces_keys = has_case_insensitive_tables = is_supported = True
    can_filter_time_text = fetches_faster_than_it_groups = True
    unwrapped_error_names = ("DatabaseError",)

    def __init__(self, zone: ZoneInfo) -> None:
        super().__init__(zone)
        self._deadline = local()

    def resolve_url(self, url: sa.URL, key: str, folder: Path) -> sa.URL:
        if url.database in (None, "", ":memory:"):
            raise InputError(f"{key}: name a file, as in sqlite:///file.db.")
        path = Path(str(url.database).removeprefix("file:")).expanduser()
        return url.set(database=str(folder / path), query={})

    def file_path(self, url: sa.URL) -> Path | None:
        return Path(url.database) if url.database else None

    def connect_args(self, url: sa.URL) -> dict[str, Any]:
        return {"timeout": standard.LOCK_SECONDS, "check_same_thread": False}

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        cause = driver_message(error)
        if cause in _CALLBACK_FAILED and time.monotonic() < getattr(self._deadline, "at", 0):
            # No value makes this class's Python callbacks fail. A failure before the deadline is
            # therefore a Ctrl-C that arrived during a callback, and that SQLite swallowed.
            raise KeyboardInterrupt
        if category := _ERROR_CATEGORIES.get(getattr(error.orig, "sqlite_errorcode", 0) & 0xFF):
            return Diagnosis(category, cause)
        return Diagnosis(
            "input",
            cause if cause.startswith(_SAFE_MESSAGE_PREFIXES) else redacted_message("an error"),
        )

    def begin_reading(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    def begin_writing(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        connection.exec_driver_sql("PRAGMA query_only = ON")
        # A helper thread takes about a third off the time of a large GROUP BY.
        connection.exec_driver_sql("PRAGMA threads = 1")
        database = connection.connection.driver_connection
        assert isinstance(database, sqlite3.Connection)
        self._deadline.at = time.monotonic() + timeout.total_seconds()
        database.set_progress_handler(lambda: time.monotonic() > self._deadline.at, 1_000_000)
        database.text_factory = partial(str, encoding="utf-8", errors="backslashreplace")
        encoding = connection.exec_driver_sql("PRAGMA encoding").scalar_one()
        wall_clock = partial(self._parse_local_time, encoding)
        database.create_function("wall_clock", 1, wall_clock, deterministic=True)
        normalise_text = partial(_normalise_text, encoding)
        database.create_function("normalise_text", 1, normalise_text, deterministic=True)
        if not connection.scalar(sa.func.sqlite_compileoption_used("ENABLE_MATH_FUNCTIONS")):
            database.create_function("ln", 1, lambda x: x if x is None else math.log(x))
            database.create_function("exp", 1, lambda x: x if x is None else math.exp(x))

    def fetch_arrays(
        self, connection: sa.Connection, query: Query, text_names: Collection[str]
    ) -> Arrays:
        # The driver takes the GIL for every row, which stalls the thread that computes the panels.
        # So each column is fetched as one piece of text.
        columns = query.cte().c
        lists = (
            sa.func.group_concat(
                _hex_literal(each) if each.name in text_names else _json_number(each)
            )
            for each in columns
        )
        encoding = connection.exec_driver_sql("PRAGMA encoding").scalar_one()
        texts = connection.execute(sa.select(*lists)).one()
        return {
            name: _parse_hex_literals(text, encoding) if name in text_names else _parse_json(text)
            for name, text in zip(columns.keys(), texts, strict=True)
        }

    def detect_type(
        self, connection: sa.Connection, column: Expression, type_code: Any
    ) -> ColumnType:
        sample = sa.select(sa.func.typeof(column)).where(column.is_not(None)).limit(_SAMPLE_ROWS)
        types = Counter(connection.scalars(sample))
        # A numeric column that was loaded from a file has text such as '' or 'NA' for its missing
        # values, so a small share of numbers is enough.
        if types["integer"] + types["real"] > types.total() / 20:
            return "float8" if types["real"] else "integer"
        return "text"

    def detect_id_type(
        self, connection: sa.Connection, column: Expression, type_code: Any
    ) -> ColumnType:
        # Numbers sort before text, so the minimum and maximum show whether the column has both.
        lowest_is_number, highest_is_number = (
            connection.scalar(sa.select(sa.func.typeof(extreme(column)))) in ("integer", "real")
            for extreme in (sa.func.min, sa.func.max)
        )
        return (
            "mixed"
            if lowest_is_number != highest_is_number
            else self.detect_type(connection, column, type_code)
        )

    def as_text(self, column: TypedColumn) -> Expression:
        value = column.sql
        if column.column_type == "float8":
            # A data frame with missing values turns integers into floats, so write 3.0 as '3'.
            whole = sa.cast(value, sa.Integer)
            value = sa.case((whole == value, whole), else_=value)
        return sa.cast(value, sa.Text).collate("BINARY")

    def normalise_text(self, text: Expression) -> Expression:
        # SQLite changes the case of ASCII letters only, so Python handles any other text.
        is_unusual = text.bool_op("GLOB")("*[^ -~]*")
        in_python = sa.func.normalise_text(sa.cast(text, sa.LargeBinary))
        return sa.case((is_unusual, in_python), else_=sa.func.lower(sa.func.trim(text)))

    def as_number(self, column: TypedColumn) -> Expression:
        # The comparison turns well-formed text into a number, and leaves other text unequal.
        is_number = sa.cast(column.sql, sa.REAL) == column.sql
        return as_double(sa.case((is_number, sa.cast(column.sql, sa.REAL))))

    def as_exact_integer(self, column: TypedColumn) -> Expression:
        number = sa.cast(column.sql, sa.Numeric)
        return sa.case((number == column.sql, number), else_=column.sql)

    def clip(self, value: Expression, low: float, high: float) -> Expression:
        return sa.func.min(
            sa.func.max(value, double_literal(low)), double_literal(high), type_=sa.Double
        )

    def floor(self, value: Expression) -> Expression:
        return sa.cast(value + _FLOOR_OFFSET, sa.Integer)

    def materialized_subquery(self, rows: sa.Select[Any]) -> sa.Subquery:
        # An offset stops SQLite from copying the subquery's expressions into each use.
        return self.nestable_subquery(rows.offset(0))

    def nestable_subquery(self, rows: sa.Select[Any]) -> sa.Subquery:
        # SQLite's parser has a small stack. A CTE moves the subquery to the top of the statement,
        # which reduces the nesting.
        return sa.select(rows.cte()).subquery()

    def comparable_time(self, column: TypedColumn) -> Expression:
        return sa.cast(
            self.parse_time(column).sql - double_literal(_JULIAN_DAY_OF_ORDINAL_0), sa.Integer
        )

    def parse_time(self, column: TypedColumn) -> TypedColumn:
        """Return a time column as Julian day numbers, in the local time of the monitor's zone.

        SQLite parses the common formats itself. All other values go to a slower Python function.
        """
        if column.column_type == "naive":
            return column
        value = column.sql
        is_common_form = [
            sa.func.substr(value, 8, 3).between("-01", "-28")
            | (value.like("____-%") & sa.func.substr(value, 6, 5).not_in(_POSSIBLY_INVALID_DAYS)),
            # SQLite would round 23:59:59.9999 up into the next day.
            sa.func.instr(value, "59.999") == 0,
        ]
        if not self.is_utc:
            is_common_form.append(~sa.func.substr(value, 17).bool_op("GLOB")("*[^0-9:.]*"))
        parsed_in_sql = sa.case((sa.and_(*is_common_form), sa.func.julianday(value)))
        # The value is passed as bytes, because Python's driver fails on text that is not UTF-8.
        parsed_in_python = sa.func.julianday(sa.func.wall_clock(sa.cast(value, sa.BLOB)))
        # After an outer join to a table of events, most times are NULL, and must not reach Python.
        parsed = sa.case((value.is_not(None), sa.func.coalesce(parsed_in_sql, parsed_in_python)))
        return TypedColumn(as_double(parsed), "naive")

    def day_start(self, day: date, column_type: ColumnType) -> Any:
        return day.toordinal()

    def day_of(self, value: Any, column_type: ColumnType) -> date:
        return date.fromordinal(value)

    def epoch_milliseconds(self, column: TypedColumn) -> Expression:
        return sa.func.round((self.parse_time(column).sql - _JULIAN_DAY_OF_1970) * 86_400_000)

    def roughly_during(self, column: TypedColumn, start: date, end: date) -> Expression:
        if column.column_type != "text":
            return super().roughly_during(column, start, end)
        # Text with leading whitespace sorts before all dates, and text stored as a BLOB sorts after
        # them. Both get closed ranges, because with open ranges the planner would expect many rows
        # and ignore the index.
        ranges = [
            (
                date_text_literal(start - TIME_ZONE_MARGIN),
                date_text_literal(end + TIME_ZONE_MARGIN),
            ),
            (sa.literal_column("''"), sa.literal_column("'!'")),
            (sa.literal_column("x''"), sa.literal_column("x'ff'")),
        ]
        return sa.or_(*(column.sql.between(low, high) for low, high in ranges))

    def day_ordinal(self, column: TypedColumn, range_starts: Sequence[date]) -> Expression:
        return self.comparable_time(column)

    def _parse_local_time(self, encoding: str, stored: bytes | None) -> str | None:
        """Parse a stored ISO 8601 time, and return it as local time in the monitor's zone.

        SQLite calls this as the SQL function `wall_clock`. The result is ISO text without a zone,
        or None if the value is not a time that starts with YYYY-MM-DD.
        """
        text = (stored or b"").decode(encoding, "replace").strip(whitespace)
        try:
            moment = datetime.fromisoformat(text.replace(" UTC", "Z"))
            if moment.tzinfo:
                moment = moment.astimezone(self.zone).replace(tzinfo=None)
        except (ValueError, OverflowError):
            return None
        # Other ISO formats, such as 20200504, would sort outside the text bounds of their window.
        sorts_by_date = text[4:8:3] == "--"
        return moment.isoformat(timespec="milliseconds") if sorts_by_date else None


def _normalise_text(encoding: str, stored: bytes) -> str:
    """Return stored text as `Dialect.normalise_text` describes. SQLite calls this function."""
    text = stored.decode(encoding, "backslashreplace")
    for blank in BLANKS:
        text = text.replace(blank, " ")
    return text.strip(" ").lower()
