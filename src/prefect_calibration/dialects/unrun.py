"""Databases on which the tests cannot run. Their SQL is only parsed; see docs/databases.md."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from importlib import import_module
from itertools import pairwise
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy import exc

from prefect_calibration.dialects.mysql import zone_offsets
from prefect_calibration.dialects.postgresql import HOLDS_BY_OID
from prefect_calibration.dialects.standard import (
    Diagnosis,
    Dialect,
    Expression,
    Holds,
    Typed,
    as_double,
    double,
)
from prefect_calibration.dialects.warehouse import Warehouse


class Snowflake(Warehouse):
    types: ClassVar[Mapping[str, Holds]] = {
        "0": "decimal",
        "1": "float8",
        "2": "text",
        "3": "date",
        "4|8": "naive",
        "6|7": "aware",
        "13": "boolean",
    }
    session = (
        "ALTER SESSION SET STATEMENT_TIMEOUT_IN_SECONDS = SECONDS",
        # An account's own formats would apply to constants too.
        "ALTER SESSION SET TIMESTAMP_INPUT_FORMAT = 'AUTO'",
        "ALTER SESSION SET DATE_INPUT_FORMAT = 'AUTO'",
    )
    is_like = "REGEXP_LIKE({0}, {1})"
    text_to_naive = "TRY_TO_TIMESTAMP_NTZ({0})"
    text_to_aware = "TRY_TO_TIMESTAMP_TZ({0} || ' ' || {1})"
    to_wall = "CAST(CONVERT_TIMEZONE('ZONE', {0}) AS TIMESTAMP_NTZ)"
    naive_to_milliseconds = "DATE_PART(EPOCH_MILLISECOND, CAST({0} AS TIMESTAMP_NTZ))"
    aware_to_milliseconds = "DATE_PART(EPOCH_MILLISECOND, {0})"
    to_days = "DATEDIFF(DAY, DATE '1970-01-01', CAST({0} AS DATE))"
    edges: ClassVar[Mapping[str, str]] = {
        "date": "DATE '{0}'",
        "naive": "CAST('{0}' AS TIMESTAMP_NTZ)",
        "aware": "CAST('{0}+00:00' AS TIMESTAMP_TZ)",
    }


class BigQuery(Warehouse):
    partitions_by_floats = False
    types: ClassVar[Mapping[str, Holds]] = {
        "INTEGER|INT64": "integer",
        "(BIG)?NUMERIC": "decimal",
        "FLOAT(64)?": "float8",
        "BOOL(EAN)?": "boolean",
        "STRING": "text",
        "DATE": "date",
        "DATETIME": "naive",
        "TIMESTAMP": "aware",
    }
    to_text = "CAST({0} AS STRING)"
    to_double = "CAST({0} AS FLOAT64)"
    to_integer = "CAST({0} AS INT64)"
    text_to_double = "SAFE_CAST(TRIM({0}) AS FLOAT64)"
    text_to_whole = "SAFE_CAST(TRIM({0}) AS BIGNUMERIC)"
    is_like = "REGEXP_CONTAINS({0}, {1})"
    text_to_naive = "SAFE_CAST({0} AS DATETIME)"
    text_to_aware = "SAFE_CAST({0} || {1} AS TIMESTAMP)"
    to_wall = "DATETIME({0}, 'ZONE')"
    naive_to_milliseconds = "UNIX_MILLIS(TIMESTAMP({0}, 'UTC'))"
    aware_to_milliseconds = "UNIX_MILLIS({0})"
    to_days = "UNIX_DATE(CAST({0} AS DATE))"
    edges: ClassVar[Mapping[str, str]] = {**Warehouse.edges, "naive": "DATETIME '{0}'"}

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        # It has no session, so each query carries its limit.
        configure = import_module("google.cloud.bigquery").QueryJobConfig
        limit = timeout // timedelta(milliseconds=1)
        connection.execution_options(job_config=configure(job_timeout_ms=limit))

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        if "Job timed out" in str(error.orig):
            return Diagnosis("timeout", "the job timed out")
        return super().diagnose(error)


class Redshift(Warehouse):
    types: ClassVar[Mapping[str, Holds]] = {str(oid): holds for oid, holds in HOLDS_BY_OID.items()}
    session = ("SET statement_timeout TO SECONDS000",)
    to_double = "CAST({0} AS DOUBLE PRECISION)"
    text_to_double = "TRY_CAST(TRIM({0}) AS DOUBLE PRECISION)"
    is_like = "{0} ~ {1}"
    part = "SUBSTRING"
    text_to_naive = "TRY_CAST({0} AS TIMESTAMP)"
    text_to_aware = "TRY_CAST({0} || {1} AS TIMESTAMPTZ)"
    to_wall = "{0} AT TIME ZONE 'ZONE'"
    naive_to_milliseconds = "DATEDIFF(MILLISECOND, TIMESTAMP '1970-01-01', CAST({0} AS TIMESTAMP))"
    aware_to_milliseconds = "DATEDIFF(MILLISECOND, TIMESTAMP '1970-01-01', {0} AT TIME ZONE 'UTC')"
    to_days = "DATEDIFF(DAY, DATE '1970-01-01', CAST({0} AS DATE))"
    edges: ClassVar[Mapping[str, str]] = {**Warehouse.edges, "aware": "TIMESTAMPTZ '{0}+00:00'"}

    def sqlstate(self, error: Any) -> str | None:
        fields = next(iter(error.args), None)
        return fields.get("C") if isinstance(fields, dict) else getattr(error, "pgcode", None)


class Oracle(Warehouse):
    types: ClassVar[Mapping[str, Holds]] = {
        "DB_TYPE_NUMBER": "decimal",
        "DB_TYPE_BINARY_FLOAT": "float4",
        "DB_TYPE_BINARY_DOUBLE": "float8",
        "DB_TYPE_BOOLEAN": "boolean",
        "DB_TYPE_N?(VAR)?CHAR": "text",
        "DB_TYPE_(DATE|TIMESTAMP)": "naive",
        "DB_TYPE_TIMESTAMP_L?TZ": "aware",
    }
    session = (
        "ALTER SESSION SET NLS_NUMERIC_CHARACTERS = '.,' TIME_ZONE = 'ZONE'",
        "SET TRANSACTION READ ONLY",
    )
    to_text = "TO_CHAR({0})"
    to_double = "CAST({0} AS BINARY_DOUBLE)"
    to_integer = "CAST({0} AS NUMBER(38))"
    text_to_double = "CAST(TRIM({0}) AS BINARY_DOUBLE DEFAULT NULL ON CONVERSION ERROR)"
    text_to_whole = "CAST(TRIM({0}) AS NUMBER DEFAULT NULL ON CONVERSION ERROR)"
    is_like = "REGEXP_LIKE({0}, {1})"
    text_to_naive = (
        "CAST({0} AS TIMESTAMP DEFAULT NULL ON CONVERSION ERROR, 'YYYY-MM-DD HH24:MI:SS.FF')"
    )
    text_to_aware = f"FROM_TZ({text_to_naive}, {{1}})"
    to_wall = "CAST({0} AT TIME ZONE 'ZONE' AS TIMESTAMP)"
    naive_to_milliseconds = "ROUND((CAST({0} AS DATE) - DATE '1970-01-01') * 86400000)"
    aware_to_milliseconds = naive_to_milliseconds.format("SYS_EXTRACT_UTC({0})")
    to_days = "TRUNC({0}) - DATE '1970-01-01'"
    edges: ClassVar[Mapping[str, str]] = {**Warehouse.edges, "aware": "TIMESTAMP '{0} +00:00'"}

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        super().prepare(connection, timeout)
        driver: Any = connection.connection.driver_connection
        driver.call_timeout = timeout // timedelta(milliseconds=1)

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        code = getattr(next(iter(getattr(error.orig, "args", ())), None), "full_code", None)
        if code in ("DPY-4024", "DPI-1067", "ORA-03156"):
            return Diagnosis("timeout", code)
        return super().diagnose(error)


class SQLServer(Warehouse):
    """It has no regular expressions, so its own parser reads text."""

    # Some drivers report a DATETIMEOFFSET as text.
    sorts_written_times = False
    # Its drivers describe a column too vaguely, so one value is fetched.
    holds, id_holds = Dialect.holds, Dialect.id_holds
    # The usual collation would take `a` and `A` for one value.
    to_text = "CAST({0} AS NVARCHAR(400)) COLLATE Latin1_General_BIN2"
    to_double = "CAST({0} AS FLOAT)"
    # Empty text would be read as 0, or as the first day of 1900.
    text_to_double = "TRY_CAST(NULLIF(TRIM({0}), '') AS FLOAT)"
    text_to_whole = "TRY_CAST(NULLIF(TRIM({0}), '') AS DECIMAL(38, 0))"
    naive_to_milliseconds = "DATEDIFF_BIG(MILLISECOND, CAST('1970-01-01' AS DATETIME2), {0})"
    # Editions of its manual disagree on whether DATEDIFF_BIG heeds an offset, so there is none.
    aware_to_milliseconds = naive_to_milliseconds.format("CAST(SWITCHOFFSET({0}, 0) AS DATETIME2)")
    to_days = "DATEDIFF(DAY, CAST('1970-01-01' AS DATE), {0})"
    edges: ClassVar[Mapping[str, str]] = {
        "date": "CAST('{0}' AS DATE)",
        "naive": "CAST('{0}' AS DATETIME2)",
        "aware": "CAST('{0} +00:00' AS DATETIMEOFFSET)",
    }

    def sqlstate(self, error: Any) -> str | None:
        code = next(iter(error.args), None)
        return code if isinstance(code, str) and len(code) == 5 else None

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        if connection.dialect.driver == "pyodbc":
            driver: Any = connection.connection.driver_connection
            driver.timeout = round(timeout.total_seconds())

    def ln(self, value: Expression) -> Expression:
        return sa.func.log(value, type_=sa.Double)

    def clip(self, value: Expression, low: float, high: float) -> Expression:
        # LEAST and GREATEST came only in 2022.
        bounds = (value < double(low), double(low)), (value > double(high), double(high))
        return as_double(sa.case(*bounds, else_=value))

    def clock(self, column: Typed) -> Expression:
        if column.holds != "text":
            return column.sql
        text = sa.func.trim(column.sql)
        instant = self.sql("TRY_CAST(REPLACE({0}, ' UTC', 'Z') AS DATETIMEOFFSET)", text)
        return sa.case(
            (~text.like(sa.literal_column("'[0-9][0-9][0-9][0-9]-__-__%'")), sa.null()),
            (
                sa.func.substring(text, 12, 40).like(sa.literal_column("'%[^0-9:.]%'")),
                self.on_wall(Typed(instant, "aware")).sql,
            ),
            else_=self.sql("TRY_CAST({0} AS DATETIME2)", text),
        )

    def by_day(self, column: Typed, choices: Sequence[tuple[date, Any]]) -> Any:
        # Halving would nest CASE deeper than the ten levels that it allows.
        clock = self.clock(column)
        earlier = [
            (clock < self.edge(end, column.holds), choice)
            for (_, choice), (end, _) in pairwise(choices)
        ]
        return sa.case(*earlier, else_=choices[-1][1]) if earlier else choices[0][1]

    def on_wall(self, column: Typed) -> Typed:
        # AT TIME ZONE takes only the names that Windows has for zones.
        starts, offsets = zone_offsets(self.zone, date.today().year + 2)
        seconds = self.aware_to_milliseconds.replace("MILLISECOND", "SECOND")
        changes: Sequence[tuple[int, int]] = list(zip(starts, offsets, strict=True))[:0:-1]
        tests = " ".join(f"WHEN {seconds} >= {start} THEN {to // 60}" for start, to in changes)
        minutes = f"CASE {tests} ELSE {offsets[0] // 60} END" if changes else offsets[0] // 60
        return Typed(
            self.sql(f"CAST(SWITCHOFFSET({{0}}, {minutes}) AS DATETIME2)", column.sql), "naive"
        )

    def _read(self, column: Typed, pattern: str, template: str) -> Expression:
        return self.sql(template, self.text(column))
