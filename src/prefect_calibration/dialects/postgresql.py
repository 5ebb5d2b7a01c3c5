"""Defines the dialect for PostgreSQL."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, timedelta
from functools import reduce
from string import whitespace
from typing import Any

import numpy as np
import sqlalchemy as sa
from sqlalchemy import exc
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.sql.expression import Grouping

from prefect_calibration.dialects import standard
from prefect_calibration.dialects.standard import (
    ASCII_TIME_PATTERN,
    MIGRATION_LOCK,
    NUMBER_PATTERN,
    NUMERIC_TYPES,
    WHOLE_NUMBER_PATTERN,
    Arrays,
    ColumnType,
    Diagnosis,
    Dialect,
    ErrorCategory,
    Expression,
    KeyColumns,
    Query,
    TypedColumn,
    driver_message,
    redacted_message,
)

COLUMN_TYPE_BY_OID: dict[int, ColumnType] = {
    16: "boolean",
    20: "integer",
    21: "integer",
    23: "integer",
    25: "text",
    700: "float4",
    701: "float8",
    1042: "text",
    1043: "text",
    1082: "date",
    1114: "naive",
    1184: "aware",
    1700: "decimal",
}
"""The column type for each PostgreSQL type OID, which is the type code that a cursor reports."""


# Each key is an SQLSTATE or its first two characters. The messages of these errors are safe to
# show, because they quote only names.
_ERROR_CATEGORIES: dict[str, ErrorCategory] = {
    **dict.fromkeys(("08", "40001", "40P01", "53300", "55P03", "25P03"), "transient"),
    **dict.fromkeys(("57P01", "57P02", "57P03", "57P05"), "transient"),
    **dict.fromkeys(("28", "3D000", "42501"), "refused"),
    **dict.fromkeys(("53", "58"), "broken"),
    **dict.fromkeys(("25006", "3F000", "42601", "42701", "42702", "42703"), "input"),
    **dict.fromkeys(("42803", "42804", "42883", "42P01"), "input"),
    "57014": "timeout",
}
_FIRST_DAY: Expression = sa.literal_column("DATE '0001-01-01'", sa.Date)
# SQLAlchemy's reflection is not enough here. It also lists an index that failed to build, and a key
# that the table's inheritance children do not share.
_HAS_VALID_UNIQUE_INDEX = sa.text("""
    SELECT true FROM pg_index JOIN pg_class ON pg_class.oid = indrelid
    WHERE indrelid = to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:table)))
    AND indisunique AND indisvalid AND indpred IS NULL AND (relkind = 'p' OR NOT relhassubclass)
    AND CAST(indkey AS smallint[]) <@ ARRAY(
        SELECT attnum FROM pg_attribute WHERE attrelid = indrelid AND attname = ANY(:ids)
    )
""")
_REFUSED_LOGIN = re.compile(r"authentication failed|no password supplied|does not exist|denied")


def _set_locally(connection: sa.Connection, **settings: str) -> None:
    """Change PostgreSQL settings for the current transaction only.

    Session-wide settings would be unsafe behind a connection pooler such as PgBouncer, which gives
    the same session to other clients.
    """
    connection.execute(sa.select(*(sa.func.set_config(*each, True) for each in settings.items())))


class PostgreSQL(Dialect):
    """The dialect for PostgreSQL, which can be a source or a store."""

    joins_without_index = enforces_keys = is_supported = can_filter_time_text = True

    def connect_args(self, url: sa.URL) -> dict[str, Any]:
        # Behind a transaction pooler, a prepared statement is gone by the next transaction.
        unprepared = {"prepare_threshold": None} if url.get_driver_name() == "psycopg" else {}
        return super().connect_args(url) | unprepared

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        code = getattr(error.orig, "sqlstate", None) or getattr(error.orig, "pgcode", None)
        if code:
            if category := _ERROR_CATEGORIES.get(code) or _ERROR_CATEGORIES.get(code[:2]):
                return Diagnosis(category, driver_message(error))
            return Diagnosis(
                "input", redacted_message(f"{type(error.orig).__name__} (SQLSTATE {code})")
            )
        if not isinstance(error, exc.OperationalError):
            return super().diagnose(error)
        # A connection error has no SQLSTATE, so its message is matched. That message cannot quote a
        # row. If it is not in English, a refused login is treated as transient, which only costs a
        # few retries.
        cause = driver_message(error)
        return Diagnosis("refused" if _REFUSED_LOGIN.search(cause) else "transient", cause)

    def begin_reading(self, connection: sa.Connection) -> None:
        connection.execution_options(isolation_level="REPEATABLE READ")

    def begin_writing(self, connection: sa.Connection) -> None:
        limit = f"idle_in_transaction_session_timeout = '{standard.IDLE_TRANSACTION_SECONDS}s'"
        connection.exec_driver_sql(f"SET LOCAL {limit}")

    @contextmanager
    def migration_lock(self, connection: sa.Connection) -> Iterator[None]:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
        yield
        connection.commit()

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        _set_locally(
            connection,
            transaction_read_only="on",
            statement_timeout=f"{timeout.total_seconds():.0f}s",
            timezone=self.zone.key,
            extra_float_digits="1",
            # With the default of 4 MB, joins and grouping spill to disk.
            work_mem="64MB",
        )

    def prefer_merge_join(self, connection: sa.Connection) -> None:
        # The planner ignores the cost of cache misses in a hash table with millions of rows.
        # Parallel workers are turned off because, in a merge join, each would sort one whole table.
        _set_locally(connection, enable_hashjoin="off", max_parallel_workers_per_gather="0")

    def fetch_arrays(
        self, connection: sa.Connection, query: Query, text_names: Collection[str]
    ) -> Arrays:
        # The numbers are fetched as raw bytes, which avoids formatting each one, parsing it and
        # creating a Python object for it.
        rows, nan = query.subquery(), sa.cast(sa.literal_column("'NaN'"), sa.Double)
        text_columns = [column for column in rows.c if column.name in text_names]
        number_columns = [column for column in rows.c if column.name not in text_names]
        binary_columns: list[Expression] = [
            sa.func.float8send(sa.func.coalesce(sa.cast(column, sa.Double), nan))
            for column in number_columns
        ]
        packed = sa.func.string_agg(reduce(lambda a, b: a.op("||")(b), binary_columns), sa.null())
        groups = connection.execute(sa.select(packed, *text_columns).group_by(*text_columns)).all()
        blocks = [np.frombuffer(group[0] or b"", ">f8") for group in groups]
        values = np.concatenate([np.empty(0), *blocks]).reshape(-1, len(number_columns))
        arrays: Arrays = {
            column.name: values[:, i].copy() for i, column in enumerate(number_columns)
        }
        sizes = [len(block) // len(number_columns) for block in blocks]
        for i, label in enumerate(text_columns, 1):
            arrays[label.name] = np.array([group[i] for group in groups], object).repeat(sizes)
        return arrays

    def guarantees_unique_key(self, connection: sa.Connection, key: KeyColumns) -> bool:
        return bool(connection.scalar(_HAS_VALID_UNIQUE_INDEX, key._asdict()))

    def detect_type(
        self, connection: sa.Connection, column: Expression, type_code: Any
    ) -> ColumnType:
        return COLUMN_TYPE_BY_OID.get(type_code, "other")

    detect_id_type = detect_type

    def as_text(self, column: TypedColumn) -> Expression:
        return sa.cast(column.sql, sa.Text)

    def as_number(self, column: TypedColumn) -> Expression:
        if column.column_type == "boolean":
            return sa.cast(sa.cast(column.sql, sa.Integer), sa.Double)
        if column.column_type == "float4":
            # Converting through text keeps 0.1 as 0.1, whereas a direct cast gives 0.10000000149.
            return sa.cast(self.as_text(column), sa.Double)
        if column.column_type in NUMERIC_TYPES:
            return sa.cast(column.sql, sa.Double)
        return self._cast_if_matches(column, NUMBER_PATTERN, sa.Double())

    def as_exact_integer(self, column: TypedColumn) -> Expression:
        return self._cast_if_matches(column, WHOLE_NUMBER_PATTERN, sa.Numeric())

    def materialized_subquery(self, rows: sa.Select[Any]) -> sa.Subquery:
        # OFFSET 0 stops the planner from inlining the subquery. It also hides the column
        # statistics, from which the planner would expect one group for each row and sort all rows.
        return rows.offset(sa.literal_column("0")).subquery()

    def during(self, column: TypedColumn, start: date, end: date) -> Expression:
        is_inside = super().during(column, start, end)
        if column.column_type != "text":
            return is_inside
        # The planner would expect a range of parsed times to keep one row in 200, and would choose
        # a nested-loop join. COALESCE hides the range from it.
        return self.roughly_during(column, start, end) & sa.func.coalesce(is_inside, sa.false())

    def day_ordinal(self, column: TypedColumn, range_starts: Sequence[date]) -> Expression:
        if column.column_type != "aware":
            return (
                sa.type_coerce(
                    sa.cast(self.comparable_time(column), sa.Date) - _FIRST_DAY, sa.Integer
                )
                + 1
            )
        # Comparing a time with the start of each day is faster than converting its time zone.
        starts = [Dialect.day_start(self, day, column.column_type) for day in range_starts]
        ordinals = sa.literal([day.toordinal() for day in range_starts], ARRAY(sa.Integer))
        bounds = sa.literal(starts, ARRAY(sa.literal(starts[0]).type))
        return Grouping(ordinals)[sa.func.width_bucket(self.comparable_time(column), bounds)]

    def comparable_time(self, column: TypedColumn) -> Expression:
        if column.column_type != "text":
            return column.sql
        text = sa.func.btrim(column.sql, whitespace)
        first_of_month = sa.cast(sa.func.left(text, 8).concat("01"), sa.Date)
        day = first_of_month + (sa.cast(sa.func.substr(text, 9, 2), sa.Integer) - 1)
        # A cast fails on a day such as 30 February, which the pattern lets through.
        is_real_day = (sa.func.substr(text, 9, 2) <= "28") | (
            sa.extract("month", day) == sa.extract("month", first_of_month)
        )
        # The cast would round 23:59:59.9999999 up into the next day.
        rounded_down = sa.func.replace(column.sql, "59.999999", "59.999998")
        return sa.case(
            (~column.sql.regexp_match(ASCII_TIME_PATTERN) | text.startswith("0000"), sa.null()),
            (is_real_day, sa.cast(sa.cast(rounded_down, sa.DateTime(timezone=True)), sa.DateTime)),
        )

    def to_local_time(self, column: TypedColumn) -> TypedColumn:
        return TypedColumn(sa.cast(column.sql, sa.DateTime), "naive")

    def epoch_milliseconds(self, column: TypedColumn) -> Expression:
        return sa.func.round(
            sa.func.date_part("epoch", self.comparable_time(column), type_=sa.Double) * 1000
        )

    def day_start(self, day: date, column_type: ColumnType) -> Any:
        return sa.literal(super().day_start(day, column_type))

    def _cast_if_matches(
        self, column: TypedColumn, pattern: str, sql_type: sa.types.TypeEngine[Any]
    ) -> Expression:
        """Return SQL that casts a column's text if it matches `pattern`, and is NULL otherwise."""
        text = self.as_text(column)
        return sa.case((text.regexp_match(pattern), sa.cast(text, sql_type)))
