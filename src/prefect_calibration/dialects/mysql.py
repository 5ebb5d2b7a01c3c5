"""Defines the dialect for MySQL and MariaDB."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from sqlalchemy import exc
from sqlalchemy.dialects import mysql

from prefect_calibration.dialects import standard
from prefect_calibration.dialects.standard import (
    ASCII_TIME_PATTERN,
    MIGRATION_LOCK,
    NUMBER_PATTERN,
    NUMERIC_TYPES,
    TIME_PATTERN,
    WHOLE_NUMBER_PATTERN,
    ColumnType,
    Diagnosis,
    Dialect,
    ErrorCategory,
    Expression,
    TypedColumn,
    as_double,
    driver_message,
    redacted_message,
)
from prefect_calibration.errors import TransientError

_COLUMN_TYPE_BY_FIELD_TYPE: dict[int, ColumnType] = {
    **dict.fromkeys((1, 2, 3, 8, 9, 13), "integer"),
    **dict.fromkeys((15, 247, 249, 250, 251, 252, 253, 254), "text"),
    0: "decimal",
    4: "float4",
    5: "float8",
    7: "aware",
    10: "date",
    12: "naive",
    16: "boolean",
    246: "decimal",
}
_ZERO = sa.literal_column("0e0", sa.Double)
_SECOND: Expression = sa.literal_column("SECOND")
_DAY_NUMBER_OF_ORDINAL_0 = 365


# Each key is an error number. The messages of these errors are safe to show, because they quote
# only names.
_ERROR_CATEGORIES: dict[int, ErrorCategory] = {
    **dict.fromkeys(
        (1040, 1053, 1205, 1213, 1927, 2002, 2003, 2005, 2006, 2013, 4031), "transient"
    ),
    **dict.fromkeys((1969, 3024), "timeout"),
    **dict.fromkeys((1044, 1045, 1049, 1130, 1142, 1143, 1227, 1698), "refused"),
    **dict.fromkeys((1021, 1030, 1037, 1041, 1114), "broken"),
    **dict.fromkeys((1046, 1052, 1054, 1060, 1064, 1109, 1146, 1305, 1792), "input"),
}


class MySQL(Dialect):
    """The dialect for MySQL and MariaDB, which can be a source or a store."""

    enforces_keys = is_supported = can_filter_time_text = True

    def cancel(self, engine: sa.Engine, driver_connection: Any) -> None:
        with engine.connect() as connection:
            connection.exec_driver_sql(f"KILL QUERY {driver_connection.thread_id():d}")

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        code = next(iter(getattr(error.orig, "args", ())), None)
        if code in _ERROR_CATEGORIES:
            return Diagnosis(_ERROR_CATEGORIES[code], driver_message(error))
        if isinstance(code, int) and code and error.statement and not error.connection_invalidated:
            return Diagnosis("input", redacted_message(f"error {code}"))
        return super().diagnose(error)

    def begin_writing(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(f"SET wait_timeout = {standard.IDLE_TRANSACTION_SECONDS}")

    @contextmanager
    def migration_lock(self, connection: sa.Connection) -> Iterator[None]:
        # Each schema change commits implicitly, so the lock must outlast transactions.
        name = str(MIGRATION_LOCK)
        if not connection.scalar(sa.select(sa.func.get_lock(name, standard.LOCK_SECONDS))):
            raise TransientError("store: another process is migrating it. Try again.")
        try:
            yield
            connection.commit()
        finally:
            # Discarding the connection releases the lock.
            connection.invalidate()

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        seconds = round(timeout.total_seconds())
        is_mariadb = getattr(connection.dialect, "is_mariadb", False)
        limit = (
            f"max_statement_time={seconds}" if is_mariadb else f"max_execution_time={seconds}000"
        )
        # Named time zones need tables that few servers load, so TIMESTAMP columns are read in UTC.
        connection.exec_driver_sql(f"SET time_zone='+00:00', {limit}")
        # The whole session is read-only, because a statement such as DROP would end a single
        # read-only transaction and then run.
        connection.exec_driver_sql("SET SESSION TRANSACTION READ ONLY")

    def detect_type(
        self, connection: sa.Connection, column: Expression, type_code: Any
    ) -> ColumnType:
        return _COLUMN_TYPE_BY_FIELD_TYPE.get(type_code, "other")

    detect_id_type = detect_type

    def as_text(self, column: TypedColumn) -> Expression:
        value = column.sql.op("+")(0) if column.column_type == "boolean" else column.sql
        # The default collation would treat `a`, `A` and `ä` as the same value.
        return sa.cast(value, mysql.CHAR(charset="utf8mb4")).collate("utf8mb4_bin")

    def as_number(self, column: TypedColumn) -> Expression:
        if column.column_type in NUMERIC_TYPES - {"float4"} or column.column_type == "boolean":
            return as_double(column.sql) + _ZERO
        text = self.as_text(column)
        from_text = as_double(text) + _ZERO
        if column.column_type == "float4":
            # Converting through text keeps 0.1 as 0.1, whereas a direct cast gives 0.10000000149.
            # The text has only six digits, so it is used only if it converts back to the same
            # value.
            round_trips = sa.cast(text, mysql.FLOAT()) == column.sql
            return sa.case((round_trips, from_text), else_=as_double(column.sql) + _ZERO)
        return sa.case((text.regexp_match(NUMBER_PATTERN), from_text))

    def as_exact_integer(self, column: TypedColumn) -> Expression:
        is_whole = column.sql.regexp_match(WHOLE_NUMBER_PATTERN)
        return sa.case((is_whole, sa.cast(column.sql, sa.Numeric(65, 0))))

    def comparable_time(self, column: TypedColumn) -> Expression:
        if column.column_type != "text":
            return column.sql
        # A cast would discard a UTC offset without applying it, so the offset is parsed separately.
        text, naive_pattern = sa.func.trim(column.sql), TIME_PATTERN + ")?"
        naive_time = sa.cast(sa.func.regexp_substr(text, naive_pattern), mysql.DATETIME(fsp=6))
        zone = sa.func.replace(sa.func.regexp_replace(text, naive_pattern + r"\s*", ""), ":", "")
        offset_hhmmss = sa.func.concat(sa.func.rpad(zone, 5, "0"), "00")
        offset = sa.case(
            (zone.in_(("Z", "UTC")), 0), else_=sa.func.time_to_sec(offset_hhmmss + _ZERO)
        )
        local_time = self._from_utc(sa.func.timestampadd(_SECOND, -offset, naive_time))
        return sa.case(
            (~text.regexp_match(ASCII_TIME_PATTERN), sa.null()),
            # Adding 0 seconds turns an impossible day such as 30 February into NULL. A cast does
            # not.
            (zone == "", sa.func.timestampadd(_SECOND, 0, naive_time)),
            else_=local_time,
        )

    def day_ordinal(self, column: TypedColumn, range_starts: Sequence[date]) -> Expression:
        if column.column_type == "aware":
            return super().day_ordinal(column, range_starts)
        return sa.func.to_days(self.comparable_time(column)) - _DAY_NUMBER_OF_ORDINAL_0

    def day_start(self, day: date, column_type: ColumnType) -> Any:
        edge = super().day_start(day, column_type)
        return edge.replace(tzinfo=None) if column_type == "aware" else edge

    def day_of(self, value: Any, column_type: ColumnType) -> date:
        return super().day_of(
            value.replace(tzinfo=UTC) if column_type == "aware" else value, column_type
        )

    def to_local_time(self, column: TypedColumn) -> TypedColumn:
        return TypedColumn(self._from_utc(column.sql), "naive")

    def epoch_milliseconds(self, column: TypedColumn) -> Expression:
        unit: Expression = sa.literal_column("MICROSECOND")
        return sa.func.timestampdiff(unit, "1970-01-01", self.comparable_time(column)).op("DIV")(
            1000
        )

    def _from_utc(self, moment: Expression) -> Expression:
        """Return SQL that converts a UTC time to local time in the monitor's zone.

        This replaces CONVERT_TZ, which needs time zone tables that the server may not have.
        """
        if self.is_utc:
            return moment
        starts, offsets = zone_offsets(self.zone, date.today().year + 2)
        seconds = sa.func.timestampdiff(_SECOND, "1970-01-01", moment)
        index = sa.func.interval(seconds, _comma_separated(starts))
        return sa.func.timestampadd(_SECOND, sa.func.elt(index, _comma_separated(offsets)), moment)


def _comma_separated(numbers: Sequence[int]) -> Expression:
    return sa.literal_column(", ".join(map(str, numbers)))


@cache
def zone_offsets(zone: ZoneInfo, last_year: int) -> tuple[list[int], list[int]]:
    """Return every change of a time zone's UTC offset, from 1970 to the end of `last_year`.

    Returns:
        Two lists of equal length. The first holds the Unix time at which each offset begins,
            starting with 0. The second holds the offsets, in seconds.
    """

    def offset_at(second: int) -> int:
        return int(
            (datetime.fromtimestamp(second, zone).utcoffset() or timedelta()).total_seconds()
        )

    starts, week = [0], 7 * 86_400
    for start in range(0, (last_year - 1969) * 366 * 86_400, week):
        if (old_offset := offset_at(start)) != offset_at(start + week):
            seconds = range(start, start + week + 1)
            starts.append(
                start + bisect_left(seconds, True, key=lambda s: offset_at(s) != old_offset)
            )
    return starts, [offset_at(start) for start in starts]
