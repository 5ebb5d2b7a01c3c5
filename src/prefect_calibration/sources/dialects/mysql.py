"""MySQL and MariaDB."""

from datetime import UTC, date, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from prefect_calibration.sources.dialects.standard import (
    NUMBER_PATTERN,
    NUMBERS,
    TIME_PATTERN,
    WHOLE_NUMBER_PATTERN,
    Dialect,
    Expression,
    Holds,
    Typed,
    as_double,
)

_HOLDS_BY_FIELD_TYPE: dict[int, Holds] = {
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


class MySQL(Dialect):
    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        seconds = round(timeout.total_seconds())
        is_mariadb = getattr(connection.dialect, "is_mariadb", False)
        limit = (
            f"max_statement_time={seconds}" if is_mariadb else f"max_execution_time={seconds}000"
        )
        # Named zones need tables that few servers load, so TIMESTAMP columns are read in UTC.
        connection.exec_driver_sql(f"SET time_zone='+00:00', {limit}")
        connection.exec_driver_sql("START TRANSACTION READ ONLY")

    def holds(self, connection: sa.Connection, column: Expression, type_code: Any) -> Holds:
        return _HOLDS_BY_FIELD_TYPE.get(type_code, "other")

    id_holds = holds

    def text(self, column: Typed) -> Expression:
        value = column.sql.op("+")(0) if column.holds == "boolean" else column.sql
        # The usual collation would take `a`, `A` and `ä` for one value.
        return sa.cast(value, mysql.CHAR(charset="utf8mb4")).collate("utf8mb4_bin")

    def number(self, column: Typed) -> Expression:
        if column.holds in NUMBERS - {"float4"} or column.holds == "boolean":
            return as_double(column.sql) + _ZERO
        # Through text, a FLOAT of 0.1 stays 0.1 and does not widen to 0.10000000149.
        text = self.text(column)
        return sa.case((text.regexp_match(NUMBER_PATTERN), as_double(text) + _ZERO))

    def whole_number(self, column: Typed) -> Expression:
        is_whole = column.sql.regexp_match(WHOLE_NUMBER_PATTERN)
        return sa.case((is_whole, sa.cast(column.sql, sa.Numeric(65, 0))))

    def clock(self, column: Typed) -> Expression:
        if column.holds != "text":
            return column.sql
        # A cast drops an offset without applying it, so only a zone that changes nothing is read.
        zone = r"(Z|\+00(:?00)?)?" if self.is_utc else ""
        is_time = column.sql.regexp_match(TIME_PATTERN + zone + r")?\s*$")
        return sa.case((is_time, sa.cast(column.sql, mysql.DATETIME(fsp=6))))

    def edge(self, day: date, holds: Holds) -> Any:
        edge = super().edge(day, holds)
        return edge.replace(tzinfo=None) if holds == "aware" else edge

    def day_of(self, clock: Any, holds: Holds) -> date:
        return super().day_of(clock.replace(tzinfo=UTC) if holds == "aware" else clock, holds)

    def on_wall(self, column: Typed) -> Typed:
        if self.is_utc:
            return Typed(column.sql, "naive")
        return Typed(sa.func.convert_tz(column.sql, "+00:00", self.zone.key), "naive")

    def milliseconds(self, column: Typed) -> Expression:
        unit: Expression = sa.literal_column("MICROSECOND")
        return sa.func.timestampdiff(unit, "1970-01-01", self.clock(column)).op("DIV")(1000)
