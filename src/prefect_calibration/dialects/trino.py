"""Defines the dialect for Trino."""

from collections.abc import Mapping
from typing import ClassVar

from sqlalchemy import exc

from prefect_calibration.dialects.standard import (
    ColumnType,
    Diagnosis,
    ErrorCategory,
    redacted_message,
)
from prefect_calibration.dialects.warehouse import TemplateDialect

# Each key is Trino's name for an error. The messages of these errors are safe to show, because they
# quote only names.
_ERROR_CATEGORIES: dict[str, ErrorCategory] = {
    "EXCEEDED_TIME_LIMIT": "timeout",
    "PERMISSION_DENIED": "refused",
    **dict.fromkeys(("SYNTAX_ERROR", "TYPE_MISMATCH", "AMBIGUOUS_NAME"), "input"),
    **dict.fromkeys(("MISSING_SCHEMA_NAME", "MISSING_CATALOG_NAME"), "input"),
    **{
        f"{kind}_NOT_FOUND": "input"
        for kind in ("CATALOG", "SCHEMA", "TABLE", "COLUMN", "FUNCTION")
    },
    **dict.fromkeys(
        ("SERVER_STARTING_UP", "SERVER_SHUTTING_DOWN", "QUERY_QUEUE_FULL"), "transient"
    ),
    **dict.fromkeys(
        ("NO_NODES_AVAILABLE", "REMOTE_HOST_GONE", "CLUSTER_OUT_OF_MEMORY"), "transient"
    ),
}


class Trino(TemplateDialect):
    """The dialect for a Trino source."""

    unwrapped_error_names = ("HttpError",)
    type_patterns: ClassVar[Mapping[str, ColumnType]] = {
        "tinyint|smallint|integer|bigint": "integer",
        "decimal.*": "decimal",
        "real": "float4",
        "double": "float8",
        "boolean": "boolean",
        "(var)?char.*": "text",
        "date": "date",
        "timestamp.* with time zone": "aware",
        "timestamp.*": "naive",
    }
    session_statements = ("SET SESSION query_max_run_time = 'SECONDSs'",)
    float_to_text = "FORMAT('%s', {0})"
    regex_match = "REGEXP_LIKE({0}, {1})"
    text_to_naive = "TRY_CAST({0} AS TIMESTAMP(6))"
    text_to_aware = "TRY_CAST({0} || ' ' || {1} AS TIMESTAMP(6) WITH TIME ZONE)"
    aware_to_local = "CAST({0} AT TIME ZONE 'ZONE' AS TIMESTAMP(9))"
    naive_to_milliseconds = "DATE_DIFF('millisecond', TIMESTAMP '1970-01-01 00:00:00.000', {0})"
    aware_to_milliseconds = "DATE_DIFF('millisecond', TIMESTAMP '1970-01-01 00:00:00.000 UTC', {0})"
    to_days = "DATE_DIFF('day', DATE '1970-01-01', CAST({0} AS DATE))"

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        cause = error.orig
        if name := getattr(cause, "error_name", None):
            if category := _ERROR_CATEGORIES.get(name):
                return Diagnosis(category, getattr(cause, "message", name))
            is_input = getattr(cause, "error_type", None) == "USER_ERROR"
            return Diagnosis("input" if is_input else "broken", redacted_message(name))
        if str(cause).startswith(("error 401", "error 403")) or "Auth" in type(cause).__name__:
            return Diagnosis("refused", "the login was refused")
        # Trino is reached over HTTP, so an unreachable server is only noticed at the first query.
        return Diagnosis("transient", f"the server did not answer ({type(cause).__name__})")
