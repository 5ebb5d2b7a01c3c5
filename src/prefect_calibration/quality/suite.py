"""Running the user's own suite inside the source database. Only counts come back."""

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
    # It imports PySpark wherever that is installed, although no suite here uses it.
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
_STAND_IN = "calibration_rows_to_check"
# Its context is one for the whole process, and threads that share it get each other's results.
_ONE_AT_A_TIME = Lock()


def suite_failures(
    file: SuiteFile,
    connector: Connector,
    prepare: Callable[[sa.Connection], None],
    queries: Mapping[Key, sa.Select[Any]],
) -> dict[Key, list[str]]:
    """Why the rows of each query fail the suite. `prepare` is called on every transaction."""
    found, engine = {}, connector.engine
    with quiet_context() as context, connector.explained("quality.suite"), ExitStack() as lent:
        suite = ExpectationSuite("suite", [_expectation(item) for item in file.expectations])
        settings = SQLDatasource(
            name="source",
            # It does not know MariaDB by that name, and is not given the password.
            connection_string=engine.url.drivername.replace("mariadb", "mysql") + "://",
            kwargs={"creator": lambda: _connect(engine, lent), "hide_parameters": True},
        )
        source = context.data_sources.add_sql(settings)
        asset = source.add_query_asset("rows", f"SELECT * FROM {_STAND_IN}")
        whole = asset.add_batch_definition_whole_table("whole")
        relay = _Relay(source.get_execution_engine().engine, prepare)
        try:
            for key, query in queries.items():
                relay.columns = [column.name for column in query.selected_columns]
                _refuse_unknown_columns(file, relay.columns)
                relay.rows = str(query.compile(engine, compile_kwargs={"literal_binds": True}))
                results = whole.get_batch().validate(suite, result_format=_COUNTS_ONLY).results
                if relay.error:
                    raise relay.error
                found[key] = sorted(_reason(result) for result in results if not result.success)
        finally:
            source.get_execution_engine().close()
    return found


class _Relay:
    """Sits between Great Expectations and the database.

    It puts the query in at the last moment, since each time that Great Expectations compiles
    SQL text it doubles percent signs and takes colons for parameters. And it keeps the
    database's error, which Great Expectations would turn into text that may show a row.
    """

    def __init__(self, engine: sa.Engine, prepare: Callable[[sa.Connection], None]) -> None:
        self.rows = ""
        self.columns: list[str] = []
        self.error: BaseException | None = None
        sa.event.listen(engine, "begin", prepare)
        sa.event.listen(engine, "before_cursor_execute", self._fill_in, retval=True, named=True)
        sa.event.listen(engine, "handle_error", self._keep)

    def _fill_in(self, statement: str, parameters: Any, **_: Any) -> tuple[str, Any]:
        # After one query has timed out, the others need not.
        if self.error:
            raise self.error
        if "information_schema_columns_table" in statement:
            # On Trino it looks for a query's columns in the catalog, which has only tables'.
            return "VALUES " + ", ".join(["('', '', ?, '')"] * len(self.columns)), self.columns
        return statement.replace(_STAND_IN, f"({self.rows}) checked"), parameters

    def _keep(self, failure: sa.ExceptionContext) -> None:
        self.error = self.error or failure.sqlalchemy_exception


def _connect(engine: sa.Engine, lent: ExitStack) -> Any:
    """It leaves some connections open, and one to a DuckDB file would keep writers out."""
    connection = engine.raw_connection()
    connection.detach()
    lent.callback(_close, connection.dbapi_connection)
    return connection.dbapi_connection


def _close(connection: Any) -> None:
    # Some drivers object to being closed twice.
    with suppress(Exception):
        connection.close()


def _expectation(item: dict[str, Any]) -> Any:
    settings = {**item["kwargs"], "result_format": _COUNTS_ONLY, "batch_id": None}
    try:
        return ExpectationConfiguration(item["type"], settings).to_domain_obj()
    except (GreatExpectationsError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"quality.suite: {item['type']} cannot be used: {cause}") from None


def _refuse_unknown_columns(file: SuiteFile, known: list[str]) -> None:
    for item in file.expectations:
        is_about_names = item["type"].startswith(("expect_table_", "expect_column_to_exist"))
        for name in () if is_about_names else columns_of(item["kwargs"]):
            if str(name).lower() not in map(str.lower, known):
                raise InputError(
                    f"quality.suite: {item['type']} names the column {name!r}, which the "
                    f"predictions do not have. {suggest(str(name), known)}"
                )


def _reason(result: ExpectationValidationResult) -> str:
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
    # An observed value, such as a maximum, may be some row's own.
    count, rows = result.result.get("unexpected_count"), result.result.get("element_count")
    extent = f" for {count:,.0f} of {rows:,.0f} rows" if count and rows else ""
    return f"quality.suite: {name} failed{extent}."


@contextmanager
def quiet_context() -> Iterator[EphemeralDataContext]:
    """A context in memory that shows no progress bar, logs nothing and reports no usage."""
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    # Its log repeats the database's errors, which may show a row's value.
    log = logging.getLogger("great_expectations")
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using a generic SQLDatasource")
        level = log.level
        log.setLevel(logging.CRITICAL + 1)
        try:
            yield gx.get_context(project_config=config, mode="ephemeral")
        finally:
            log.setLevel(level)
