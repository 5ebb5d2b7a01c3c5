"""Defines the dialect for Databricks."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler

from prefect_calibration.dialects.standard import ColumnType, Expression
from prefect_calibration.dialects.warehouse import TemplateDialect


class _InlineValues(SQLCompiler):
    """Writes values into a statement, because Databricks takes at most 256 parameters."""

    def visit_bindparam(self, bindparam: Any, **options: Any) -> Any:  # type: ignore[override]
        if type(bindparam.effective_value) in (str, int, float):
            options["literal_execute"] = True
        return super().visit_bindparam(bindparam, **options)  # type: ignore[no-untyped-call]

    def render_literal_value(self, value: Any, type_: Any) -> str:
        if isinstance(value, float):
            return f"CAST('{value!r}' AS DOUBLE)"
        if isinstance(value, str):
            # Spark gives a meaning to backslashes and to ${...}, even between quotation marks.
            is_plain = re.fullmatch(r"[\w .,=/()-]*", value)
            return f"'{value}'" if is_plain else f"CAST(X'{value.encode().hex()}' AS STRING)"
        return str(value) if type(value) is int else super().render_literal_value(value, type_)


class Databricks(TemplateDialect):
    """The dialect for a Databricks source, which uses Spark SQL."""

    type_patterns: ClassVar[Mapping[str, ColumnType]] = {
        "tinyint|smallint|int|bigint": "integer",
        "decimal.*": "decimal",
        "float": "float4",
        "double": "float8",
        "boolean": "boolean",
        "string.*|(var)?char.*": "text",
        "date": "date",
        "timestamp": "aware",
        "timestamp_ntz": "naive",
    }
    session_statements = ("SET TIME ZONE 'ZONE'", "SET STATEMENT_TIMEOUT = SECONDS")
    to_text = "CAST({0} AS STRING)"
    regex_match = "{0} RLIKE {1}"
    text_to_naive = "TRY_CAST({0} AS TIMESTAMP_NTZ)"
    text_to_aware = "TRY_CAST({0} || {1} AS TIMESTAMP)"
    aware_to_local = "CAST({0} AS TIMESTAMP_NTZ)"
    naive_to_milliseconds = (
        "TIMESTAMPDIFF(MILLISECOND, TIMESTAMP_NTZ '1970-01-01', CAST({0} AS TIMESTAMP_NTZ))"
    )
    aware_to_milliseconds = "UNIX_MILLIS({0})"
    to_days = "UNIX_DATE(CAST({0} AS DATE))"
    day_start_literals: ClassVar[Mapping[str, str]] = {
        **TemplateDialect.day_start_literals,
        "naive": "TIMESTAMP_NTZ '{0}'",
    }

    def takes_in_url(self, option: str) -> bool:
        return option in ("http_path", "catalog", "schema")

    def connect_args(self, url: sa.URL) -> dict[str, Any]:
        return {"enable_telemetry": False}

    def configure(self, engine: sa.Engine) -> None:
        compiler = engine.dialect.statement_compiler
        engine.dialect.statement_compiler = type("Compiler", (_InlineValues, compiler), {})

    def sqlstate(self, error: Any) -> str | None:
        match = re.search(r"SQLSTATE: (\w{5})", str(error))
        return match[1] if match else None

    def detect_type(
        self, connection: sa.Connection, column: Expression, type_code: Any
    ) -> ColumnType:
        if type_code == "timestamp":
            # The driver reports timestamps with and without a zone under this one name, so ask the
            # server for the type. The query reads no row.
            type_code = connection.scalar(
                sa.select(sa.func.typeof(sa.func.max(column))).where(sa.false())
            )
        return super().detect_type(connection, column, type_code)
