"""Defines the dialect for Oracle."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy import exc

from prefect_calibration.dialects.standard import (
    ColumnType,
    Diagnosis,
    ErrorCategory,
    driver_message,
    redacted_message,
)
from prefect_calibration.dialects.warehouse import TemplateDialect

# The texts of these errors are safe to show, because they quote only names.
_CODES_BY_CATEGORY: dict[ErrorCategory, str] = {
    "timeout": "DPY-4024|DPI-1067|ORA-03156",
    # A wrong password, a missing right, and a locked or expired account.
    "refused": "ORA-(01017|01031|01045|41900|2800[01])|DPY-4001",
    # A lost connection, a busy listener, a database that is starting or stopping, and a conflict.
    "transient": "DPY-(4011|600[05])|ORA-(0311[34]|03135|12170|125(16|19|20|28|37|41)|0103[34]"
    "|01089|000(18|20|54|60)|01555)",
    # A lack of temporary space or memory, and a profile's limit on resources.
    "broken": "ORA-(01652|0403[016]|0239[1-5])",
    # A mistake in a query or a name, a write in a read-only transaction, and an unknown service.
    "input": r"ORA-(009\d\d|01456|12154|12505|12514)|DPY-(4000|600[13])",
}


class Oracle(TemplateDialect):
    """The dialect for an Oracle source."""

    type_patterns: ClassVar[Mapping[str, ColumnType]] = {
        "DB_TYPE_NUMBER": "decimal",
        "DB_TYPE_BINARY_FLOAT": "float4",
        "DB_TYPE_BINARY_DOUBLE": "float8",
        "DB_TYPE_BOOLEAN": "boolean",
        "DB_TYPE_N?(VAR)?CHAR": "text",
        "DB_TYPE_(DATE|TIMESTAMP)": "naive",
        "DB_TYPE_TIMESTAMP_L?TZ": "aware",
    }
    session_statements = (
        "ALTER SESSION SET NLS_NUMERIC_CHARACTERS = '.,' TIME_ZONE = 'ZONE'",
        "SET TRANSACTION READ ONLY",
    )
    to_text = "TO_CHAR({0})"
    to_double = "CAST({0} AS BINARY_DOUBLE)"
    to_integer = "CAST({0} AS NUMBER(38))"
    text_to_double = "CAST(TRIM({0}) AS BINARY_DOUBLE DEFAULT NULL ON CONVERSION ERROR)"
    text_to_exact_integer = "CAST(TRIM({0}) AS NUMBER DEFAULT NULL ON CONVERSION ERROR)"
    regex_match = "REGEXP_LIKE({0}, {1})"
    text_to_naive = (
        "CAST({0} AS TIMESTAMP DEFAULT NULL ON CONVERSION ERROR, 'YYYY-MM-DD HH24:MI:SS.FF')"
    )
    text_to_aware = f"FROM_TZ({text_to_naive}, {{1}})"
    aware_to_local = "CAST({0} AT TIME ZONE 'ZONE' AS TIMESTAMP)"
    naive_to_milliseconds = "ROUND((CAST({0} AS DATE) - DATE '1970-01-01') * 86400000)"
    aware_to_milliseconds = naive_to_milliseconds.format("SYS_EXTRACT_UTC({0})")
    to_days = "TRUNC({0}) - DATE '1970-01-01'"
    day_start_literals: ClassVar[Mapping[str, str]] = {
        **TemplateDialect.day_start_literals,
        "aware": "TIMESTAMP '{0} +00:00'",
    }

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        super().prepare(connection, timeout)
        driver: Any = connection.connection.driver_connection
        driver.call_timeout = timeout // timedelta(milliseconds=1)

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        code = getattr(next(iter(getattr(error.orig, "args", ())), None), "full_code", None)
        if not code:
            return super().diagnose(error)
        for category, pattern in _CODES_BY_CATEGORY.items():
            if re.fullmatch(pattern, code):
                return Diagnosis(category, driver_message(error))
        is_lost = error.connection_invalidated
        return Diagnosis("transient" if is_lost else "input", redacted_message(code))
