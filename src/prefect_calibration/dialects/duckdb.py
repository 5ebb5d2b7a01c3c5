"""Defines the dialect for DuckDB, which also reads Parquet files, CSV files and data frames."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import sqlalchemy as sa
from sqlalchemy import exc
from sqlalchemy.dialects import registry

from prefect_calibration.core.embedded_duckdb import MEMORY_LIMIT
from prefect_calibration.dialects.standard import (
    Arrays,
    ColumnType,
    Diagnosis,
    Dialect,
    Expression,
    Query,
    TypedColumn,
    driver_message,
    redacted_message,
)
from prefect_calibration.dialects.warehouse import TemplateDialect
from prefect_calibration.errors import InputError

DRIVER = "duckdb+embedded"
registry.register(DRIVER.replace("+", "."), f"{__name__}_driver", "Driver")

_SAFE_ERROR_CLASSES = (
    "BinderException",
    "CatalogException",
    "ParserException",
    "PermissionException",
)
"""The DuckDB exceptions whose messages quote only names, and never a value from a row."""


class DuckDB(TemplateDialect):
    """The dialect for DuckDB, which can be a source but not a store."""

    joins_without_index = has_case_insensitive_tables = runs_one_query_at_a_time = True
    max_join_rows = 4e6
    unwrapped_error_names = ("DatabaseError",)
    type_patterns: ClassVar[Mapping[str, ColumnType]] = {
        "U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?": "integer",
        "DECIMAL.*": "decimal",
        "FLOAT": "float4",
        "DOUBLE": "float8",
        "BOOLEAN": "boolean",
        "VARCHAR|ENUM.*": "text",
        "DATE": "date",
        "TIMESTAMP( WITH TIME ZONE|TZ.*)": "aware",
        "TIMESTAMP(_.*)?": "naive",
    }
    session_statements = (
        "SET TimeZone = 'ZONE'; SET Calendar = 'gregorian'; SET max_execution_time = SECONDS000",
    )
    regex_match = "REGEXP_MATCHES({0}, {1})"
    text_to_naive = "TRY_CAST({0} AS TIMESTAMP)"
    text_to_aware = "TRY_CAST({0} || {1} AS TIMESTAMPTZ)"
    aware_to_local = "CAST({0} AS TIMESTAMP)"
    # EPOCH_MS fails on nanoseconds, in which pandas often writes its times.
    naive_to_milliseconds = "EPOCH_MS(CAST({0} AS TIMESTAMP))"
    aware_to_milliseconds = "EPOCH_MS(CAST({0} AS TIMESTAMPTZ))"
    to_days = "CAST({0} AS DATE) - DATE '1970-01-01'"
    day_start_literals: ClassVar[Mapping[str, str]] = {
        **TemplateDialect.day_start_literals,
        "aware": "TIMESTAMPTZ '{0}+00:00'",
    }

    def resolve_url(self, url: sa.URL, key: str, folder: Path) -> sa.URL:
        """Return a URL for this package's DuckDB driver, with its path resolved against `folder`.

        A URL without a path opens an empty database in memory. The result also carries `folder`, so
        that the user's SQL can name data files by paths relative to it.
        """
        if key == "store":
            raise InputError("store: DuckDB can only be read. Use SQLite, PostgreSQL or MySQL.")
        is_file = url.database not in (None, "", ":memory:")
        path = str(folder / Path(str(url.database)).expanduser()) if is_file else None
        if url.host:
            raise InputError(f"{key}: write three slashes, as in duckdb:///file.duckdb.")
        return sa.URL.create(DRIVER, database=path, query={"folder": str(folder)})

    def file_path(self, url: sa.URL) -> Path | None:
        return Path(url.database) if url.database else None

    def diagnose(self, error: exc.DBAPIError) -> Diagnosis:
        # DuckDB has no error codes, but its messages are always in English and can be matched.
        error_class, cause = type(error.orig).__name__, driver_message(error)
        if missing := re.search(r"required extension '(\w+)", cause):
            return Diagnosis(
                "input",
                f"this needs DuckDB's extension {missing[1]}, which is never downloaded for you. "
                f"Run: python -c \"import duckdb; duckdb.install_extension('{missing[1]}')\"",
            )
        if error_class == "InterruptException":
            return Diagnosis("timeout", cause)
        if "Query interrupted" in cause:
            raise KeyboardInterrupt
        if error_class == "OutOfMemoryException":
            return Diagnosis("broken", f"a query needs over {MEMORY_LIMIT}, or the disk is full")
        if error_class == "ResourceInUseException":
            return Diagnosis("input", "this process has the file open for writing. Close it first")
        if error_class in ("IOException", "HTTPException"):
            is_transient = "lock" in cause or error_class == "HTTPException"
            return Diagnosis("transient" if is_transient else "input", cause.partition("?")[0])
        if error_class in _SAFE_ERROR_CLASSES or "read-only mode" in cause:
            return Diagnosis("input", cause)
        return Diagnosis("input", redacted_message(error_class))

    def fetch_arrays(
        self, connection: sa.Connection, query: Query, text_names: Collection[str]
    ) -> Arrays:
        rows = query.subquery()
        selected = (
            c if c.name in text_names else sa.cast(c, sa.Double).label(c.name) for c in rows.c
        )
        with connection.execute(sa.select(*selected)) as result:
            cursor: Any = result.cursor
            columns = cursor.fetchnumpy()
        for name in columns.keys() & text_names:
            columns[name] = np.array(columns[name].tolist(), object)
        return {name: np.ma.filled(column, np.nan) for name, column in columns.items()}

    def comparable_time(self, column: TypedColumn) -> Expression:
        if column.column_type != "text":
            return column.sql
        # Every time in a CSV file is text, and nearly all of them can be cast directly.
        text = self.as_text(column)
        is_plain = self._matches(text, "^[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9:.]{5,15})?$")
        plain = self.fill_template(self.text_to_naive, text)
        # DuckDB's TRIM also removes a leading no-break space. Text that starts with one sorts
        # outside the text bounds of every window, so the comparison with ':' makes it NULL.
        return sa.case(
            (is_plain, plain), (text < sa.literal_column("':'"), super().comparable_time(column))
        )

    def day_ordinal(self, column: TypedColumn, range_starts: Sequence[date]) -> Expression:
        # Comparing a time with the start of each day is much faster than converting its time zone.
        implementation = (
            Dialect.day_ordinal if column.column_type == "aware" else TemplateDialect.day_ordinal
        )
        return implementation(self, column, range_starts)
