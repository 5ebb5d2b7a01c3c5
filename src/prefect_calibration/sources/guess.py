"""Guesses from names, types and values where a source holds the predictions and the outcomes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.embedded_duckdb import quote_identifier
from prefect_calibration.dialects.connector import Connector
from prefect_calibration.dialects.standard import NUMERIC_TYPES, TIME_TYPES, ColumnType
from prefect_calibration.errors import InputError
from prefect_calibration.sources.files.cells import likeliest_header
from prefect_calibration.sources.files.remote import FilePath
from prefect_calibration.sources.files.tables import Files
from prefect_calibration.sources.files.text import (
    PARQUET_SUFFIXES,
    detect_csv_format,
    first_rows,
    path_list_literal,
)
from prefect_calibration.sources.guess_values import SampledColumns, ValueGuess, guess_from_values
from prefect_calibration.sources.layout import FileConnector, SourceTable

MAX_TABLES = 30
"""The maximum number of tables, and of additional schemas, that are inspected."""
MAX_FEATURES = 50
SAMPLE_ROWS, MAX_SAMPLED_COLUMNS = 10_000, 200
"""The numbers of a table's first rows and columns whose values are looked at."""

ColumnTypes = Mapping[str, ColumnType]

# Each tuple holds patterns for the words in a table's or column's name, with the strongest hint
# first.
_SCORE_WORDS = (
    "pred(ict(ion|ed)s?)?|risks?|prob[a-z]*|scores?|y?hat",
    "pd|p|forecasts?|estimates?",
)
_OUTCOME_WORDS = (
    "outcomes?|labels?|actuals?|observed|truth|true|targets?",
    "events?|results?|y|died|dead|death|readmi[a-z]*|default(ed)?|churn(ed)?|fraud|claimed",
)
_TIME_WORDS = (
    "scored|scoring|predicted|prediction",
    "created|time(stamp)?|date(time)?|ts|dt|day|at",
)
_ID_WORDS = ("id|uuid|key", "number|no|nr|mrn")
_SYSTEM_NAMES = r"information_schema|pg_.*|mysql|sys|performance_schema|calibration_.*"
"""The pattern for the names of system schemas, and of this package's own tables."""
_TYPE_BY_PATTERN: dict[str, ColumnType] = {
    r"\d{4}-\d\d-\d\d.*": "naive",
    r"-?\d+": "integer",
    r"-?\d*[.,]\d+(e.*|%)?": "float8",
}


@dataclass(frozen=True)
class TableGuess:
    """Holds a table's name, and the best guesses at its id, time and value columns.

    A guess is None if no column looks suitable.

    Attributes:
        table: The table's name, or None if the source's files form a single table.
        columns: The type of every column of the table, by name.
        value: The column that holds the score or the outcome. For a multiclass model's scores, it
            is the column of each class.
        settings: Any other settings that the values suggest, such as `scale` or `event`.
    """

    table: str | None
    columns: ColumnTypes
    id: str | None = None
    time: str | None = None
    value: str | Mapping[str, str] | None = None
    settings: Mapping[str, str] = field(default_factory=dict)


class Guess(NamedTuple):
    """Holds the guesses at a source's tables, and at the kind of model.

    Both guesses name the same table if the outcomes do not seem to have a table of their own.
    """

    predictions: TableGuess
    outcomes: TableGuess
    kind: str = "binary"


def guess_tables(connector: Connector) -> Guess:
    """Guess which tables and columns of a source hold the predictions and the outcomes.

    Names choose the tables. The values in their first rows then confirm or correct the columns.
    """
    with connector.connect() as connection:
        connector.dialect.prepare(connection, timedelta(minutes=1))
        tables = dict(_list_tables(connection, connector))
    if not tables:
        raise InputError(f"source: {connector} has no table that can be read.")
    predictions, outcomes = _guess_from_names(tables)
    columns = _sample_columns(connector, predictions)
    guess = guess_from_values(
        columns,
        partial(_name_rank, patterns=_SCORE_WORDS),
        partial(_name_rank, patterns=_OUTCOME_WORDS),
    )
    is_joined = outcomes.table != predictions.table
    if is_joined and not isinstance(guess.prediction, Mapping):
        guess = ValueGuess()
    if not guess.prediction and predictions.value not in columns.risks and len(columns.risks) == 1:
        is_named = _name_rank(str(predictions.value), _SCORE_WORDS)
        guess = guess if is_named else replace(guess, prediction=next(iter(columns.risks)))
    scale, event = ({key: x} if (x := getattr(guess, key)) else {} for key in ("scale", "event"))
    predictions = replace(predictions, value=guess.prediction or predictions.value, settings=scale)
    if not is_joined:
        outcomes = replace(outcomes, value=guess.outcome or outcomes.value, settings=event)
    elif not outcomes.value:
        binary = {name for name, *_ in _sample_columns(connector, outcomes).events()}
        outcomes = replace(outcomes, value=binary.pop() if len(binary) == 1 else None)
    return Guess(predictions, outcomes, guess.kind)


def shared_features(first: Guess, second: Guess) -> list[str]:
    """Return the columns that two tables of predictions share, and that seem to be model inputs."""
    used: set[str | None] = set()
    for table in (*first[:2], *second[:2]):
        values = table.value.values() if isinstance(table.value, Mapping) else [table.value]
        used |= {table.id, table.time, *values}
    return [
        name
        for name, dtype in first.predictions.columns.items()
        if name in second.predictions.columns and name not in used and dtype not in TIME_TYPES
        if not _name_rank(name, (*_ID_WORDS[:1], "pred(ict(ion|ed)s?)?|version"))
    ][:MAX_FEATURES]


def _sample_columns(connector: Connector, table: TableGuess) -> SampledColumns:
    """Fetch the first rows of a table. They are used only to guess, and are not kept."""
    names = [name for name, dtype in table.columns.items() if name and dtype not in TIME_TYPES]
    names, rows = names[:MAX_SAMPLED_COLUMNS], []
    with suppress(InputError), connector.connect() as connection:
        connector.dialect.prepare(connection, timedelta(minutes=1))
        if names:
            alias = _readable_table(connector, table.table, names).new_alias(names)
            rows = list(connection.execute(sa.select(alias).limit(SAMPLE_ROWS)))
    return SampledColumns(
        {name: np.array([row[i] for row in rows], object) for i, name in enumerate(names)}
    )


def _readable_table(connector: Connector, name: str | None, columns: Sequence[str]) -> SourceTable:
    """Return a table of the source by its name, or the first file of a table of files."""
    if not isinstance(connector, FileConnector):
        schema, _, table = str(name).rpartition(".")
        return SourceTable({}, table, schema or None)
    path = connector.files.paths(name, "source")[:1]
    if path[0].suffix.lower() in PARQUET_SUFFIXES:
        return SourceTable({}, query=f"FROM read_parquet({path_list_literal(path)})")
    partitions = connector.files.partitions(path, "source")
    wanted = [("source", each) for each in columns if each not in partitions]
    csv_format = detect_csv_format(path[0], wanted)
    cells = (
        f"c{position} AS {quote_identifier(each)}"
        for (_, each), position in zip(wanted, csv_format.header.positions, strict=True)
    )
    rows = csv_format.rows(path, hive=bool(partitions))
    selected = ", ".join([*cells, *map(quote_identifier, partitions)])
    return SourceTable({}, query=f"SELECT {selected} FROM {rows}")


def _guess_from_names(tables: Mapping[str | None, ColumnTypes]) -> tuple[TableGuess, TableGuess]:
    """Return the tables and columns whose names best suggest predictions, and outcomes."""
    predictions = max(
        (_guess_prediction_columns(table, columns) for table, columns in tables.items()),
        key=lambda candidate: (
            bool(candidate.time),
            bool(candidate.value),
            _name_rank(candidate.table or "", _SCORE_WORDS),
        ),
    )
    used = (predictions.time, predictions.value)
    candidates = [
        _guess_outcome_columns(t, columns, predictions)
        for t, columns in tables.items()
        if t != predictions.table
    ]
    separate_table = max(
        (candidate for candidate in candidates if candidate.id),
        key=lambda candidate: (
            _name_rank(str(candidate.table), _OUTCOME_WORDS),
            bool(candidate.value),
        ),
        default=None,
    )
    outcome_column = _best_named_column(
        {n: h for n, h in predictions.columns.items() if n not in used and h not in TIME_TYPES},
        _OUTCOME_WORDS,
    )
    if (
        separate_table
        and not outcome_column
        and (separate_table.value or _name_rank(str(separate_table.table), _OUTCOME_WORDS))
    ):
        return predictions, separate_table
    return predictions, TableGuess(predictions.table, predictions.columns, value=outcome_column)


def _guess_prediction_columns(table: str | None, columns: ColumnTypes) -> TableGuess:
    """Guess the id, time and score columns of a table, supposing that it holds the predictions."""
    times = {name: dtype for name, dtype in columns.items() if dtype in TIME_TYPES}
    texts = {name: dtype for name, dtype in columns.items() if dtype == "text"}
    time = (
        _best_named_column(times, _TIME_WORDS)
        or next(iter(times), None)
        or _best_named_column(texts, _TIME_WORDS[1:])
    )
    numbers = {
        name: dtype
        for name, dtype in columns.items()
        if dtype in NUMERIC_TYPES
        and not _name_rank(name, _ID_WORDS[:1])
        and not _name_rank(name, _OUTCOME_WORDS[:1])
    }
    fractions = {name: dtype for name, dtype in numbers.items() if dtype != "integer"}
    only_fraction = next(iter(fractions)) if len(fractions) == 1 else None
    value = (
        _best_named_column(fractions, _SCORE_WORDS)
        or _best_named_column(numbers, _SCORE_WORDS)
        or only_fraction
    )
    return TableGuess(table, columns, _best_named_column(columns, _ID_WORDS), time, value)


def _guess_outcome_columns(
    table: str | None, columns: ColumnTypes, predictions: TableGuess
) -> TableGuess:
    """Guess the id and outcome columns of a table, supposing that it holds the outcomes.

    A column can be guessed as the id only if the predictions table has a column of the same name.
    """
    prediction_names = {name.lower() for name in predictions.columns}
    shared = {name: dtype for name, dtype in columns.items() if name.lower() in prediction_names}
    candidates = {
        n: h
        for n, h in columns.items()
        if h not in TIME_TYPES and not _name_rank(n, (*_ID_WORDS, *_TIME_WORDS[1:]))
    }
    only_candidate = next(iter(candidates)) if len(candidates) == 1 else None
    return TableGuess(
        table,
        columns,
        _best_named_column(shared, _ID_WORDS),
        value=_best_named_column(candidates, _OUTCOME_WORDS) or only_candidate,
    )


def _best_named_column(columns: ColumnTypes, patterns: tuple[str, ...]) -> str | None:
    """Return the column whose name best matches the patterns, or None if no name matches."""
    matching = (name for name in columns if _name_rank(name, patterns))
    return max(matching, key=lambda name: _name_rank(name, patterns), default=None)


def _name_rank(name: str, patterns: tuple[str, ...]) -> int:
    """Return how strongly the words of a name match the patterns, or 0 if no word matches.

    A match with an earlier pattern gives a higher number.
    """
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    ranks = (len(patterns) - i for i, p in enumerate(patterns) for w in words if re.fullmatch(p, w))
    return max(ranks, default=0)


def _list_tables(
    connection: sa.Connection, connector: Connector
) -> Iterator[tuple[str | None, ColumnTypes]]:
    """Yield the name and column types of each readable table that might hold the monitor's data."""
    if isinstance(connector, FileConnector):
        yield from _list_file_tables(connection, connector, connector.files)
        return
    inspector = sa.inspect(connection)
    default_schema = inspector.default_schema_name
    # In MySQL, the other schemas are separate databases, so they are not searched.
    other_schemas = [] if default_schema == connector.url.database else inspector.get_schema_names()
    other_schemas = [
        s
        for s in other_schemas
        if s not in (default_schema, "main") and not re.fullmatch(_SYSTEM_NAMES, s, re.I)
    ]
    tables = {
        f"{schema}.{name}" if schema else name: SourceTable({}, name, schema)
        for schema in [None, *other_schemas[:MAX_TABLES]]
        for name in inspector.get_table_names(schema) + inspector.get_view_names(schema)
        if not re.fullmatch(_SYSTEM_NAMES, name)
    }
    for name in _likeliest_tables(list(tables)):
        # A permission error ends the transaction, so each table gets its own connection.
        with suppress(InputError), connector.connect() as table_connection:
            connector.dialect.prepare(table_connection, timedelta(minutes=1))
            yield name, _column_types(table_connection, connector, tables[name])


def _list_file_tables(
    connection: sa.Connection, connector: Connector, files: Files
) -> Iterator[tuple[str | None, ColumnTypes]]:
    """Yield the name and column types of each table that the source's local files form.

    The name is None if all the files form a single table.
    """
    if files.is_remote:
        raise InputError(
            "source: init looks only at databases and local files. Run it without one."
        )
    names: list[str | None] = [None]
    if Path(files.location).is_dir():
        # Files whose names differ only in their digits are taken to be parts of one table.
        entries = {name for name in files.tables() if "=" not in name}
        names = [*_likeliest_tables(sorted({_as_glob(name, entries) for name in entries}))] or [
            None
        ]
    for name in names:
        try:
            paths = files.paths(name, "source")
            if paths[0].suffix.lower() in PARQUET_SUFFIXES:
                table = SourceTable({}, query=f"FROM read_parquet({path_list_literal(paths[:1])})")
                with connector.translate_errors("source"):
                    yield name, _column_types(connection, connector, table)
            else:
                partition_columns: ColumnTypes = dict.fromkeys(
                    files.partitions(paths, "source"), "text"
                )
                yield name, {**partition_columns, **_text_column_types(paths[0])}
        except InputError:
            if len(names) == 1:
                raise


def _as_glob(name: str, names: set[str]) -> str:
    """Return a glob that matches a file name and the other numbered files of the same table.

    For example, `part-01.csv` becomes `part-*.csv` if `names` also contains `part-02.csv`. If no
    other name differs from `name` only in its numbers, `name` is returned unchanged.
    """

    def pattern(name: str) -> str:
        return re.sub(r"\d[\da-f_-]*\d|\d", "*", name)

    return pattern(name) if sum(pattern(each) == pattern(name) for each in names) > 1 else name


def _likeliest_tables(names: list[str]) -> list[str]:
    """Return up to `MAX_TABLES` table names, with any that suggest scores or outcomes first."""
    return sorted(
        names, key=lambda name: -_name_rank(name, _SCORE_WORDS) - _name_rank(name, _OUTCOME_WORDS)
    )[:MAX_TABLES]


def _column_types(
    connection: sa.Connection, connector: Connector, table: SourceTable
) -> ColumnTypes:
    return {
        name: connector.dialect.detect_type(connection, table.new_alias([name]).c[name], code)
        for name, code in table.type_codes(connection).items()
    }


def _text_column_types(path: FilePath) -> dict[str, ColumnType]:
    """Infer the type of each column of a delimited text file from the file's first rows."""
    splits = first_rows(path).values()
    header = likeliest_header(chain.from_iterable(splits))
    rows = next(rows for rows in splits if header in rows)
    columns: dict[str, ColumnType] = {}
    for i, name in enumerate(header):
        cells = [
            cell.strip() for row in rows[rows.index(list(header)) + 1 :] for cell in row[i : i + 1]
        ]
        matching_types = (
            h for p, h in reversed(_TYPE_BY_PATTERN.items()) for c in cells if re.fullmatch(p, c)
        )
        columns[name.strip()] = next(matching_types, "text")
    return columns
