"""Defines the dialect for Google BigQuery."""

import re
from collections.abc import Mapping
from datetime import timedelta
from importlib import import_module
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy import exc

from prefect_calibration.dialects.standard import (
    ColumnType,
    Diagnosis,
    ErrorCategory,
    redacted_message,
)
from prefect_calibration.dialects.warehouse import TemplateDialect

# The texts of these errors are safe to show, because they quote no value.
_CATEGORY_BY_REASON: dict[str, ErrorCategory] = {
    **dict.fromkeys(("accessDenied", "invalidUser", "blocked"), "refused"),
    **dict.fromkeys(("backendError", "internalError", "rateLimitExceeded"), "transient"),
    **dict.fromkeys(("jobBackendError", "jobInternalError", "jobRateLimitExceeded"), "transient"),
    **dict.fromkeys(("billingNotEnabled", "billingTierLimitExceeded"), "broken"),
    **dict.fromkeys(("bytesBilledLimitExceeded", "quotaExceeded", "resourcesExceeded"), "broken"),
    "tableUnavailable": "transient",
    "timeout": "timeout",
    "notFound": "input",
}
_CATEGORY_BY_CLASS: dict[str, ErrorCategory] = {
    **dict.fromkeys(("Unauthorized", "Forbidden", "RefreshError"), "refused"),
    **dict.fromkeys(("TooManyRequests", "InternalServerError", "BadGateway"), "transient"),
    **dict.fromkeys(("ServiceUnavailable", "GatewayTimeout", "TransportError"), "transient"),
    **dict.fromkeys(("ConnectionError", "ConnectTimeout", "ReadTimeout"), "transient"),
}


class BigQuery(TemplateDialect):
    """The dialect for a BigQuery source."""

    partitions_by_floats, runs_scripts = False, True
    unwrapped_error_names = ("GoogleAPIError", "GoogleAuthError", "RequestException")
    type_patterns: ClassVar[Mapping[str, ColumnType]] = {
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
    text_to_exact_integer = "SAFE_CAST(TRIM({0}) AS BIGNUMERIC)"
    regex_match = "REGEXP_CONTAINS({0}, {1})"
    text_to_naive = "SAFE_CAST({0} AS DATETIME)"
    text_to_aware = "SAFE_CAST({0} || {1} AS TIMESTAMP)"
    aware_to_local = "DATETIME({0}, 'ZONE')"
    naive_to_milliseconds = "UNIX_MILLIS(TIMESTAMP({0}, 'UTC'))"
    aware_to_milliseconds = "UNIX_MILLIS({0})"
    to_days = "UNIX_DATE(CAST({0} AS DATE))"
    day_start_literals: ClassVar[Mapping[str, str]] = {
        **TemplateDialect.day_start_literals,
        "naive": "DATETIME '{0}'",
    }

    def prepare(self, connection: sa.Connection, timeout: timedelta) -> None:
        # BigQuery has no session settings, so each query carries its own time limit.
        job_config_class = import_module("google.cloud.bigquery").QueryJobConfig
        timeout_ms = timeout // timedelta(milliseconds=1)
        connection.execution_options(job_config=job_config_class(job_timeout_ms=timeout_ms))

    def url_without_login(self, url: sa.URL) -> str:
        # Without this option, the dialect would make a client from the default credentials.
        return "bigquery://?user_supplied_client=True"

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        # The DB-API wraps the client's error, and a retry that gives up wraps it once more.
        cause: Any = error.orig
        cause = next((each for each in cause.args if isinstance(each, Exception)), cause)
        cause = getattr(cause, "cause", None) or cause
        if "Job timed out" in str(cause):
            return Diagnosis("timeout", "the job timed out")
        errors: list[dict[str, str]] = getattr(cause, "errors", [])
        details = next((each for each in errors if "reason" in each), {})
        reason, name = details.get("reason", ""), type(cause).__name__
        text = str(details.get("message") or getattr(cause, "message", cause)).partition("\n")[0]
        if category := _CATEGORY_BY_REASON.get(reason) or _CATEGORY_BY_CLASS.get(name):
            return Diagnosis(category, text)
        # An error in the text of a query gives its position. An error in a value does not.
        if reason == "invalidQuery" and re.search(r"\[at \d+:\d+\]|at \[\d+:\d+\]", text):
            return Diagnosis("input", text)
        return Diagnosis("input", redacted_message(reason or name))
