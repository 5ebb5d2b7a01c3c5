"""Opens the source, and looks up the monitor's tables and the types of their columns."""

import csv
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import Relation
from prefect_calibration.dialects import UTC_ZONE
from prefect_calibration.dialects.connector import Connector, database_url
from prefect_calibration.dialects.standard import (
    TIME_TYPES,
    ColumnType,
    Dialect,
    KeyColumns,
    TypedColumn,
)
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.sources.files.cells import check_unambiguous_column
from prefect_calibration.sources.files.tables import (
    TIME_SETTING_SUFFIXES,
    Files,
    check_unambiguous_paths,
    files_query,
)
from prefect_calibration.sources.files.text import PARQUET_SUFFIXES, detect_csv_format

_CLOSING_SEMICOLON = re.compile(r";(?>[\s;]|--[^\n']*|/\*.*?\*/)*$", re.S)
_QUOTED_OR_COMMENT = re.compile(r"""(['"`])(?:\\.|(?!\1)[^\\])*\1|--[^\n]*|/\*.*?\*/""", re.S)


class FileConnector(Connector):
    """Connects to an empty DuckDB database, whose queries read the source's data files."""

    def __init__(self, files: Files, folder: Path, zone: ZoneInfo, *, pooled: bool) -> None:
        self.files = replace(files, fetch=self._fetch)
        search_path = folder if files.is_remote else Path(str(files.folder))
        url = database_url("duckdb://", "source", search_path)
        super().__init__(url, "source", zone, pooled=pooled)

    def _fetch(self, query: str) -> Sequence[Sequence[Any]]:
        with self.connect() as connection:
            return connection.exec_driver_sql(query).all()

    def __str__(self) -> str:
        return str(self.files)


def open_source(
    source: str,
    folder: Path,
    zone: ZoneInfo = UTC_ZONE,
    *,
    pooled: bool = False,
    connect_args: Mapping[str, Any] | None = None,
) -> Connector:
    """Return a connector for a source, which is a database URL or the location of files.

    A relative path is resolved against `folder`. A missing file raises an `InputError`, and is
    never created.
    """
    files = Files.from_source(source, folder)
    if connect_args and (
        source.startswith("duckdb") or (files and files.database_kind != "sqlite")
    ):
        raise InputError("connect_args: DuckDB and data files take none. Remove the setting.")
    if files and not files.database_kind:
        return FileConnector(files, folder, zone, pooled=pooled)
    if files:
        url = database_url(f"{files.database_kind}:///file", "source", folder).set(
            database=files.location
        )
    else:
        url = database_url(source, "source", folder)
    connector = Connector(url, "source", zone, pooled=pooled, connect_args=connect_args)
    if connector.file and not connector.file.is_file():
        raise InputError(f"source: there is no file {connector.file}.")
    return connector


class SourceColumn(NamedTuple):
    """Holds a column's name as the database spells it, and the type of its values."""

    exact_name: str
    column_type: ColumnType


@dataclass(frozen=True)
class SourceTable:
    """Describes one table or query of the source: its name, column types, keys and indexes.

    Attributes:
        columns: The exact name and the type of each column that the monitor uses, keyed by the
            column's name in the settings.
        name: The table's name, or None if the rows come from the SQL text in `query`.
        ids_are_unique: Whether the ids are believed to be unique, because the table declares a
            unique key or because a scan found no repeats.
        indexed: The first column of each index, or None if the indexes cannot be known.
        ids_are_verified: Whether `ids_are_unique` has been verified, by a scan in this run or by a
            guarantee from the database. A declared key alone is not enough, as it may not hold.
        before: A cut-off day, used to simulate a run on a past date. Rows that arrived on or after
            this day are hidden. None hides nothing.
    """

    columns: Mapping[str, SourceColumn]
    name: str | None = None
    schema: str | None = None
    query: str | None = None
    ids_are_unique: bool = False
    indexed: frozenset[str] | None = None
    ids_are_verified: bool = False
    before: date | None = None

    def new_alias(self, names: Sequence[str] = ()) -> sa.FromClause:
        """Return a new SQL alias of this table or query, to select from.

        The alias has the columns in `names`, or by default all the columns that the monitor uses.
        """
        exact_names = dict.fromkeys(names or [name for name, _ in self.columns.values()])
        columns: list[sa.ColumnClause[Any]] = [
            sa.column(sa.quoted_name(n, True)) for n in exact_names
        ]
        if self.name:
            return sa.table(self.name, *columns, schema=self.schema).alias()
        body = re.sub(_CLOSING_SEMICOLON, "", str(self.query))
        # The newline stops a trailing SQL comment from swallowing the closing bracket.
        return sa.text(body.replace(":", r"\:") + "\n").columns(*columns).subquery()

    def type_codes(self, connection: sa.Connection) -> dict[str, Any]:
        """Return the database driver's type code for every column, without reading any rows."""
        empty_query = sa.select(sa.text("*")).select_from(self.new_alias()).where(sa.false())
        with connection.execute(empty_query) as result:
            return {entry[0]: entry[1] for entry in result.cursor.description}

    def column(self, alias: sa.FromClause, name: str) -> TypedColumn:
        """Return the column of `alias` that the monitor calls `name`, together with its type."""
        exact_name, column_type = self.columns[name]
        return TypedColumn(alias.c[exact_name], column_type)

    def has_index_on(self, name: str) -> bool:
        """Return whether the table is known to have an index that starts with this column."""
        return self.columns[name].exact_name in (self.indexed or ())

    def column_types(self, names: Sequence[str]) -> list[ColumnType]:
        """Return the type of each named column."""
        return [self.columns[name].column_type for name in names]


@dataclass(frozen=True)
class Layout:
    """Describes the source's predictions table and outcomes table.

    Attributes:
        outcomes: The outcomes table, or None if the outcome is a column of the predictions table.
    """

    predictions: SourceTable
    outcomes: SourceTable | None

    def as_of(self, day: date | None) -> "Layout":
        """Return a copy in which both tables hide the rows that arrived on or after `day`."""
        outcomes = self.outcomes and replace(self.outcomes, before=day)
        return Layout(replace(self.predictions, before=day), outcomes)

    def without_keys(self) -> "Layout":
        """Return a copy in which neither table's ids are assumed to be unique."""
        return Layout(
            replace(self.predictions, ids_are_unique=False),
            self.outcomes and replace(self.outcomes, ids_are_unique=False),
        )


def outcome_ids(monitor: Monitor) -> tuple[str, ...]:
    """Return the id columns of the outcomes table, which default to those of the predictions."""
    return monitor.outcomes.id or monitor.predictions.id


def find_layout(
    connection: sa.Connection, connector: Connector, monitor: Monitor, *, is_dated: bool = True
) -> Layout:
    """Look up the monitor's tables and columns in the source, and return their descriptions.

    Args:
        is_dated: Whether to look up the column `predictions.time`, which a validation set may lack.

    Raises:
        InputError: A table or column is missing, or is unsuitable for its setting.
    """
    predictions, outcomes = monitor.predictions, monitor.outcomes
    prediction_columns = [
        *(("predictions.id", name) for name in predictions.id),
        *([("predictions.time", predictions.time)] if is_dated else []),
        ("predictions.value", predictions.value),
        *(
            (
                f"predictions.{'challengers' if series.is_challenger else 'value'}",
                score_monitor.predictions.value,
            )
            for series, score_monitor in monitor.additional_scores.items()
        ),
        *(("predictions.person", name) for name in predictions.person),
        *(("predictions.treated", name) for name in filter(None, [predictions.treated])),
        *((f"predictions.{key}", name) for key, name in predictions.size_columns.items()),
        *(("predictions.version", name) for name in filter(None, [predictions.version])),
        *(("segments", name) for name in monitor.segments),
        *(("features", name) for name in monitor.features),
    ]
    outcome_columns = [
        (key, name)
        for key, name in (
            ("outcomes.value", outcomes.value),
            ("outcomes.time", outcomes.time),
            ("outcomes.recorded", outcomes.recorded),
        )
        if name
    ]
    follow_up_columns = [
        ("outcomes.followed_until", name) for name in filter(None, [outcomes.followed_until])
    ]
    describe_predictions = partial(
        _describe_table, connection, connector, monitor, "predictions", predictions
    )
    describe_outcomes = partial(
        _describe_table, connection, connector, monitor, "outcomes", outcomes
    )
    if not outcomes.is_set:
        return Layout(
            describe_predictions(prediction_columns + follow_up_columns + outcome_columns), None
        )
    outcome_columns = [("outcomes.id", name) for name in outcome_ids(monitor)] + outcome_columns
    table = describe_predictions(prediction_columns)
    try:
        return Layout(table, describe_outcomes(follow_up_columns + outcome_columns))
    except InputError:
        # If the outcomes table lists only events, the end of follow-up is a column of the
        # predictions table.
        with suppress(InputError):
            if follow_up_columns:
                return Layout(
                    describe_predictions(prediction_columns + follow_up_columns),
                    describe_outcomes(outcome_columns),
                )
        raise


def column_names(
    connection: sa.Connection,
    connector: Connector,
    monitor: Monitor,
    known: Sequence[tuple[str, str]],
) -> list[str]:
    """Return the names of all the columns of the predictions table, used by the monitor or not.

    Args:
        known: Columns that the table must have, as pairs of a setting's key and a column name. They
            show which line of a text file is its header.
    """
    relation = monitor.predictions
    if isinstance(connector, FileConnector) and not relation.query:
        paths = connector.files.paths(relation.table, "predictions.table")
        if paths[0].suffix.lower() not in PARQUET_SUFFIXES:
            header = detect_csv_format(paths[0], known).header
            partitions = connector.files.partitions(paths, "predictions.table")
            return [*(name.strip() for name in header.cells), *partitions]
    table = _describe_table(connection, connector, monitor, "predictions", relation, known)
    return list(table.type_codes(connection))


def _describe_table(
    connection: sa.Connection,
    connector: Connector,
    monitor: Monitor,
    section: str,
    relation: Relation,
    wanted: Sequence[tuple[str, str]],
) -> SourceTable:
    """Look up one table or query in the source, and describe its columns, keys and indexes.

    Args:
        section: The section of the settings, which is `predictions` or `outcomes`.
        relation: The settings of that section, which name the table or query.
        wanted: The columns to look up, as pairs of a setting's key and a column name.
    """
    setting = f"{section}.{'query' if relation.query else 'table'}" if relation.is_set else "source"
    dialect = connector.dialect
    if relation.time_format and (relation.query or not isinstance(connector, FileConnector)):
        raise InputError(
            f"{section}.time_format applies only to a table in CSV or Parquet files. Remove it, "
            f"and convert the column in {section}.query."
        )
    with connector.translate_errors(setting):
        inspector = sa.inspect(connection)
        schema, name, query = None, None, relation.query
        if isinstance(connector, FileConnector) and not query:
            query = files_query(
                connection, monitor, connector.files, setting, relation.table, wanted
            )
        elif relation.table:
            schema, name = _locate_table(inspector, dialect, setting, relation.table)
        elif not query:
            raise InputError(f"{section}: give the table, or the query, that holds the {section}.")
        elif connector.url.get_backend_name() == "duckdb":
            check_unambiguous_paths(query, Path(str(connector.url.query["folder"])), setting)
        elif dialect.runs_scripts and ";" in _QUOTED_OR_COMMENT.sub("", query).rstrip("; \t\r\n"):
            raise InputError(f"{setting}: give one SELECT statement, and not several.")
        untyped_table = SourceTable({}, name, schema, query)
        type_codes = untyped_table.type_codes(connection)
        columns = {}
        for key, requested in wanted:
            check_unambiguous_column(key, requested, list(type_codes))
            exact_name = _match_name(requested, list(type_codes))
            if exact_name is None:
                owner = "the query" if relation.query else relation.table or connector
                raise InputError(
                    f"{key}: {owner} has no column {requested!r}. {suggest(requested, type_codes)}"
                )
            detect_type = dialect.detect_id_type if key.endswith(".id") else dialect.detect_type
            column_type = detect_type(
                connection,
                untyped_table.new_alias([exact_name]).c[exact_name],
                type_codes[exact_name],
            )
            if key.endswith(TIME_SETTING_SUFFIXES) and column_type not in {*TIME_TYPES, "text"}:
                raise InputError(
                    f"{key}: {requested!r} holds no dates or timestamps. If it counts seconds or "
                    f"days, convert it in {section}.query."
                )
            # One column can be both an id and the time, as in a key of patient and day. The type
            # detected for the time then replaces the type detected for the id.
            if requested not in columns or key.endswith(TIME_SETTING_SUFFIXES):
                columns[requested] = SourceColumn(exact_name, column_type)
        if name is None:
            return SourceTable(columns, query=query)
        ids = {columns[requested].exact_name for key, requested in wanted if key.endswith(".id")}
        can_reflect = dialect.enforces_keys and "." not in (schema or "")
        keys = _keys_and_indexes(inspector, name, schema) if can_reflect else None
        has_key = any(is_unique and set(key) <= ids for key, is_unique in keys or ())
        # Only integer keys are trusted, because a change of the system's collation can corrupt an
        # index on text.
        has_integer_ids = all(
            column_type == "integer"
            for exact_name, column_type in columns.values()
            if exact_name in ids
        )
        id_key = KeyColumns(schema, name, sorted(ids))
        return SourceTable(
            columns,
            name,
            schema,
            ids_are_unique=has_key,
            ids_are_verified=has_key
            and has_integer_ids
            and dialect.guarantees_unique_key(connection, id_key),
            indexed=None if keys is None else frozenset(key[0] for key, _ in keys),
        )


def _match_name(requested: str, names: Sequence[str]) -> str | None:
    """Return the entry of `names` that matches `requested`, or None if there is no clear match.

    An exact match is preferred. A match that ignores letter case counts if it is the only one.
    """
    matches = [name for name in names if name.lower() == requested.lower()]
    return requested if requested in names else matches[0] if len(matches) == 1 else None


def _locate_table(
    inspector: sa.Inspector, dialect: Dialect, key: str, requested: str
) -> tuple[str | None, str]:
    """Return the schema and the exact name of the table or view that the user requested.

    If it does not exist, raise an `InputError` that names the setting `key`.
    """
    *prefix, name = next(csv.reader([requested], delimiter="."))
    schema = ".".join(prefix) or None
    if prefix[1:] and not inspector.dialect.requires_name_normalize:
        # SQLAlchemy has no notion of a catalogue, and would quote it and the schema as one name.
        parts = map(inspector.dialect.identifier_preparer.quote, prefix)
        return sa.quoted_name(".".join(parts), False), sa.quoted_name(name, True)
    if schema:
        schemas = inspector.get_schema_names()
        if inspector.has_table(requested):
            return None, requested
        if len(prefix) == 1 and not (schema := _match_name(schema, schemas)):
            raise InputError(
                f"{key}: there is no schema {prefix[0]!r}. {suggest(prefix[0], schemas)}"
            )
    if dialect.has_case_insensitive_tables or not inspector.has_table(name, schema):
        names = inspector.get_table_names(schema) + inspector.get_view_names(schema)
        if (exact_name := _match_name(name, names)) is None:
            raise InputError(f"{key}: there is no table {requested!r}. {suggest(name, names)}")
        name = exact_name
    if inspector.dialect.requires_name_normalize:
        return schema, name
    return schema and sa.quoted_name(schema, True), sa.quoted_name(name, True)


def _keys_and_indexes(
    inspector: sa.Inspector, name: str, schema: str | None
) -> list[tuple[list[str], bool]] | None:
    """Return a table's keys and indexes, or None if the table is a view.

    Each item is a pair: the column names, and whether their values must be unique in the whole
    table. A unique index with a WHERE clause covers only some rows, so it gives False.
    """
    if _match_name(name, inspector.get_view_names(schema)):
        return None
    keys = [(inspector.get_pk_constraint(name, schema)["constrained_columns"], True)]
    keys += [(c["column_names"], True) for c in inspector.get_unique_constraints(name, schema)]
    for index in inspector.get_indexes(name, schema):
        is_partial = any(option.endswith("_where") for option in index.get("dialect_options", {}))
        keys.append(([str(c) for c in index["column_names"]], index["unique"] and not is_partial))
    return [(columns, is_unique) for columns, is_unique in keys if columns]
