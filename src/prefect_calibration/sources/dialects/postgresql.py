"""PostgreSQL."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.sql.expression import Grouping

from prefect_calibration.sources.dialects.standard import (
    NUMBER_PATTERN,
    NUMBERS,
    WHOLE_NUMBER_PATTERN,
    ZONED_TIME_PATTERN,
    Dialect,
    Expression,
    Holds,
    Typed,
)

_HOLDS_BY_OID: dict[int, Holds] = {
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


class PostgreSQL(Dialect):
    joins_without_index = True

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        settings = {
            "transaction_read_only": "on",
            "statement_timeout": f"{timeout.total_seconds():.0f}s",
            "timezone": self.zone.key,
            "extra_float_digits": "1",
            # With the usual 4 MB, joins and groups spill to disk.
            "work_mem": "64MB",
        }
        # Set for this transaction only, as a connection pooler requires.
        connection.execute(sa.select(*(sa.func.set_config(*s, True) for s in settings.items())))

    def prefer_merge_join(self, connection: sa.Connection) -> None:
        # The planner does not price the cache misses of a hash table with millions of rows.
        connection.execute(sa.select(sa.func.set_config("enable_hashjoin", "off", True)))

    def holds(self, connection: sa.Connection, column: Expression, type_code: Any) -> Holds:
        return _HOLDS_BY_OID.get(type_code, "other")

    id_holds = holds

    def text(self, column: Typed) -> Expression:
        return sa.cast(column.sql, sa.Text)

    def number(self, column: Typed) -> Expression:
        if column.holds == "boolean":
            return sa.cast(sa.cast(column.sql, sa.Integer), sa.Double)
        if column.holds == "float4":
            # Through text, 0.1 stays 0.1 and does not widen to 0.10000000149.
            return sa.cast(self.text(column), sa.Double)
        if column.holds in NUMBERS:
            return sa.cast(column.sql, sa.Double)
        return self._cast_if(column, NUMBER_PATTERN, sa.Double())

    def whole_number(self, column: Typed) -> Expression:
        return self._cast_if(column, WHOLE_NUMBER_PATTERN, sa.Numeric())

    def once(self, rows: sa.Select[Any]) -> sa.Subquery:
        # The offset also hides the columns' statistics, from which the planner would expect as
        # many groups as rows, and sort them all.
        return rows.offset(sa.literal_column("0")).subquery()

    def day(self, column: Typed, edges: Sequence[date]) -> Expression:
        starts = [Dialect.edge(self, day, column.holds) for day in edges]
        ordinals = sa.literal([day.toordinal() for day in edges], ARRAY(sa.Integer))
        bounds = sa.literal(starts, ARRAY(sa.literal(starts[0]).type))
        return Grouping(ordinals)[sa.func.width_bucket(self.clock(column), bounds)]

    def clock(self, column: Typed) -> Expression:
        if column.holds != "text":
            return column.sql
        text = sa.func.trim(column.sql)
        first_of_month = sa.cast(sa.func.left(text, 8).concat("01"), sa.Date)
        day = first_of_month + (sa.cast(sa.func.substr(text, 9, 2), sa.Integer) - 1)
        # A cast fails on a day such as 30 February, which the pattern lets through.
        return sa.case(
            (~column.sql.regexp_match(ZONED_TIME_PATTERN) | text.startswith("0000"), sa.null()),
            (
                sa.extract("month", day) == sa.extract("month", first_of_month),
                sa.cast(sa.cast(column.sql, sa.DateTime(timezone=True)), sa.DateTime),
            ),
        )

    def on_wall(self, column: Typed) -> Typed:
        return Typed(sa.cast(column.sql, sa.DateTime), "naive")

    def milliseconds(self, column: Typed) -> Expression:
        return sa.func.round(sa.func.date_part("epoch", self.clock(column), type_=sa.Double) * 1000)

    def edge(self, day: date, holds: Holds) -> Any:
        return sa.literal(super().edge(day, holds))

    def _cast_if(self, column: Typed, pattern: str, to: sa.types.TypeEngine[Any]) -> Expression:
        text = self.text(column)
        return sa.case((text.regexp_match(pattern), sa.cast(text, to)))
