"""Defines the dialect for Snowflake."""

from collections.abc import Mapping
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy import exc

from prefect_calibration.dialects.standard import ColumnType, Diagnosis, ErrorCategory
from prefect_calibration.dialects.warehouse import TemplateDialect

_CATEGORY_BY_CODE: dict[int, ErrorCategory] = {
    630: "timeout",
    606: "input",  # No warehouse is selected.
    2003: "input",  # The object does not exist, or the role may not see it.
    3001: "refused",
    90073: "broken",  # A resource monitor has suspended the warehouse.
    390111: "transient",  # The session has ended.
    390114: "transient",  # The session's token has expired.
}
_NOT_IN_URL = {"private_key", "private_key_file", "private_key_file_pwd", "token_file_path"}


class Snowflake(TemplateDialect):
    """The dialect for a Snowflake source."""

    runs_scripts = True
    type_patterns: ClassVar[Mapping[str, ColumnType]] = {
        "0": "decimal",
        "1": "float8",
        "2": "text",
        "3": "date",
        "4|8": "naive",
        "6|7": "aware",
        "13": "boolean",
    }
    session_statements = (
        "ALTER SESSION SET STATEMENT_TIMEOUT_IN_SECONDS = SECONDS",
        # An account's custom input formats would otherwise apply to this dialect's literals too.
        "ALTER SESSION SET TIMESTAMP_INPUT_FORMAT = 'AUTO'",
        "ALTER SESSION SET DATE_INPUT_FORMAT = 'AUTO'",
    )
    regex_match = "REGEXP_LIKE({0}, {1})"
    text_to_naive = "TRY_CAST({0} AS TIMESTAMP_NTZ)"
    text_to_aware = "TRY_CAST({0} || {1} AS TIMESTAMP_TZ)"
    aware_to_local = "CAST(CONVERT_TIMEZONE('ZONE', {0}) AS TIMESTAMP_NTZ)"
    naive_to_milliseconds = "DATE_PART(EPOCH_MILLISECOND, CAST({0} AS TIMESTAMP_NTZ))"
    aware_to_milliseconds = "DATE_PART(EPOCH_MILLISECOND, {0})"
    to_days = "DATEDIFF(DAY, DATE '1970-01-01', CAST({0} AS DATE))"
    day_start_literals: ClassVar[Mapping[str, str]] = {
        "date": "DATE '{0}'",
        "naive": "CAST('{0}' AS TIMESTAMP_NTZ)",
        "aware": "CAST('{0}+00:00' AS TIMESTAMP_TZ)",
    }

    def takes_in_url(self, option: str) -> bool:
        return option not in _NOT_IN_URL

    def connect_args(self, url: sa.URL) -> dict[str, Any]:
        # For its statistics, the driver would otherwise call each cloud's metadata service.
        return {"platform_detection_timeout_seconds": 0.0}

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        cause: Any = error.orig
        # The first line of a compilation error is only its position.
        text = " ".join(str(cause).split())
        if category := _CATEGORY_BY_CODE.get(getattr(cause, "errno", 0)):
            return Diagnosis(category, text)
        # A refused login has the SQLSTATE of a failed connection, but another class.
        if error.statement is None and self.sqlstate(cause) == "08001":
            is_outage = isinstance(error, exc.OperationalError) or "Service is unavailable" in text
            return Diagnosis("transient" if is_outage else "refused", text)
        found = super().diagnose(error)
        return found._replace(cause=text) if str(self.sqlstate(cause)).startswith("42") else found
