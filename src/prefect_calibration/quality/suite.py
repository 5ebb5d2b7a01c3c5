"""Runs the user's Great Expectations suite inside the source database, fetching only counts."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from threading import Lock
from typing import Any, TypeVar

import sqlalchemy as sa

from prefect_calibration.dialects.connector import Connector
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.quality.suite_file import SuiteFile, columns_of

with warnings.catch_warnings():
    # Great Expectations imports PySpark if it is installed, although no suite here uses it.
    warnings.filterwarnings("ignore", module="pyspark")
    import great_expectations as gx
    from great_expectations import ExpectationSuite
    from great_expectations.core import ExpectationValidationResult
    from great_expectations.data_context import EphemeralDataContext
    from great_expectations.data_context.types.base import (
        DataContextConfig,
        InMemoryStoreBackendDefaults,
        ProgressBarsConfig,
    )
    from great_expectations.datasource.fluent import SQLDatasource
    from great_expectations.exceptions import GreatExpectationsError
    from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

Key = TypeVar("Key")

_COUNTS_ONLY = {"result_format": "BASIC", "partial_unexpected_count": 0}
_PLACEHOLDER_TABLE = "calibration_rows_to_check"
# Great Expectations has one context per process, and threads that share it get each other's
# results.
_CONTEXT_LOCK = Lock()


def suite_failures(
    file: SuiteFile,
    connector: Connector,
    prepare: Callable[[sa.Connection], None],
    queries: Mapping[Key, sa.Select[Any]],
) -> dict[Key, list[str]]:
    """Run the suite on the rows of each query, and return a message for each failed expectation.

    The result has the same keys as `queries`.

    Args:
        prepare: A function that is called with the connection at the start of every transaction.
    """
    failures, engine = {}, connector.engine
    with (
        quiet_context() as context,
        connector.translate_errors("quality.suite"),
        ExitStack() as open_connections,
    ):
        suite = ExpectationSuite("suite", [_build_expectation(item) for item in file.expectations])
        settings = SQLDatasource(
            name="source",
            connection_string=connector.dialect.url_without_login(engine.url),
            kwargs={"creator": lambda: _connect(engine, open_connections), "hide_parameters": True},
        )
        source = context.data_sources.add_sql(settings)
        asset = source.add_query_asset("rows", f"SELECT * FROM {_PLACEHOLDER_TABLE}")
        batch_definition = asset.add_batch_definition_whole_table("whole")
        interceptor = _QueryInterceptor(source.get_execution_engine().engine, prepare)
        try:
            for key, query in queries.items():
                interceptor.columns = [column.name for column in query.selected_columns]
                _require_known_columns(file, interceptor.columns)
                interceptor.query_sql = str(
                    query.compile(engine, compile_kwargs={"literal_binds": True})
                )
                results = (
                    batch_definition.get_batch().validate(suite, result_format=_COUNTS_ONLY).results
                )
                if interceptor.error:
                    raise interceptor.error
                failures[key] = sorted(
                    _failure_reason(result) for result in results if not result.success
                )
        finally:
            source.get_execution_engine().close()
    return failures


class _QueryInterceptor:
    """Intercepts the SQL that Great Expectations sends, and the errors that the database returns.

    Great Expectations alters the text of any query that it is given: it doubles percent signs, and
    mistakes colons for parameters. It is therefore given a dummy table name. This class replaces
    that name with the real query just before each statement is executed.

    Great Expectations would also turn a database error into text that may reveal a row. This class
    therefore keeps the first error, so that the caller can raise it safely.

    Attributes:
        query_sql: The SQL of the query that selects the rows to check.
        columns: The names of that query's columns.
        error: The first error that the database returned, if any.
    """

    def __init__(self, engine: sa.Engine, prepare: Callable[[sa.Connection], None]) -> None:
        self.query_sql = ""
        self.columns: list[str] = []
        self.error: BaseException | None = None
        sa.event.listen(engine, "begin", prepare)
        sa.event.listen(
            engine, "before_cursor_execute", self._substitute_query, retval=True, named=True
        )
        sa.event.listen(engine, "handle_error", self._record_error)

    def _substitute_query(self, statement: str, parameters: Any, **_: Any) -> tuple[str, Any]:
        """Return the statement and parameters to execute, with the real query substituted in."""
        # After one statement has failed, the others fail at once and do not wait for a timeout.
        if self.error:
            raise self.error
        if "information_schema_columns_table" in statement:
            # On Trino, Great Expectations looks up the query's columns in the catalogue, which
            # lists only the columns of tables.
            return "VALUES " + ", ".join(["('', '', ?, '')"] * len(self.columns)), self.columns
        return statement.replace(_PLACEHOLDER_TABLE, f"({self.query_sql}) checked"), parameters

    def _record_error(self, failure: sa.ExceptionContext) -> None:
        self.error = self.error or failure.sqlalchemy_exception


def _connect(engine: sa.Engine, open_connections: ExitStack) -> Any:
    """Open a DBAPI connection for Great Expectations, to be closed when `open_connections` exits.

    Great Expectations leaves some connections open, and an open connection to a DuckDB file would
    lock out writers.
    """
    connection = engine.raw_connection()
    connection.detach()
    open_connections.callback(_close, connection.dbapi_connection)
    return connection.dbapi_connection


def _close(connection: Any) -> None:
    # Some drivers raise an error if a connection is closed twice.
    with suppress(Exception):
        connection.close()


def _build_expectation(item: dict[str, Any]) -> Any:
    """Build a Great Expectations object from an entry of the suite, set to return only counts."""
    settings = {**item["kwargs"], "result_format": _COUNTS_ONLY, "batch_id": None}
    try:
        return ExpectationConfiguration(item["type"], settings).to_domain_obj()
    except (GreatExpectationsError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"quality.suite: {item['type']} cannot be used: {cause}") from None


def _require_known_columns(file: SuiteFile, known_columns: list[str]) -> None:
    """Raise `InputError` if an expectation tests the values of a column that does not exist."""
    for item in file.expectations:
        if item["type"].startswith(("expect_table_", "expect_column_to_exist")):
            # These test whether a column exists, so they may name one that does not.
            continue
        for name in columns_of(item["kwargs"]):
            if str(name).lower() not in map(str.lower, known_columns):
                raise InputError(
                    f"quality.suite: {item['type']} names the column {name!r}, which the "
                    f"predictions do not have. {suggest(str(name), known_columns)}"
                )


def _failure_reason(result: ExpectationValidationResult) -> str:
    """Return a sentence that says which expectation failed, and for how many rows.

    Raises:
        InputError: Great Expectations could not run the expectation at all.
    """
    config = result.expectation_config
    assert config is not None
    columns = ", ".join(columns_of(config.kwargs))
    name = f"{config.type} on {columns}" if columns else config.type
    details = result.exception_info or {}
    if details.get("raised_exception", bool(details)):
        raise InputError(
            f"quality.suite: Great Expectations cannot run {name} on a query in this database. "
            "Check its settings, or take it out of the suite."
        )
    # Only counts are reported, because an observed value such as a maximum may be one person's.
    count, rows = result.result.get("unexpected_count"), result.result.get("element_count")
    extent = f" for {count:,.0f} of {rows:,.0f} rows" if count and rows else ""
    return f"quality.suite: {name} failed{extent}."


@contextmanager
def quiet_context() -> Iterator[EphemeralDataContext]:
    """Yield an in-memory Great Expectations context without progress bars, logs or analytics.

    Only one thread at a time can hold the context.
    """
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    # The log of Great Expectations repeats the database's errors, which may show a row's value.
    log = logging.getLogger("great_expectations")
    with _CONTEXT_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using a generic SQLDatasource")
        level = log.level
        log.setLevel(logging.CRITICAL + 1)
        try:
            yield gx.get_context(project_config=config, mode="ephemeral")
        finally:
            log.setLevel(level)
