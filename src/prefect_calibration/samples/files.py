"""Reads the columns that the `measure` command needs from a text, Parquet or Excel file."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import duckdb
import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core import embedded_duckdb as embedded
from prefect_calibration.core.columns import as_column
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.sources.files.cells import (
    Header,
    RequestedColumns,
    TextCells,
    check_unambiguous_column,
    find_header,
    is_data_row,
    missing_columns_error,
    positions_of,
    trimmed_column,
)
from prefect_calibration.sources.files.text import (
    PARQUET_SUFFIXES,
    TextTable,
    describe_parse_error,
    detect_csv_format,
    looks_like_data,
    path_list_literal,
)
from prefect_calibration.sources.files.workbook import (
    WORKBOOK_SUFFIXES,
    read_workbook,
    workbook_headings,
)

MAX_ROWS = 10_000_000
"""The maximum number of rows in a text file."""
MAX_PARQUET_ROWS = 100_000_000
_CLASS_OPTION_PREFIX = "--prediction for "
_DECIMAL_MARK_HINT = "Give the decimal mark: --decimal . or --decimal ,"

Session = duckdb.DuckDBPyConnection


class _LoadedTable(NamedTuple):
    """Describes a text file or worksheet that has been loaded into the DuckDB view `cases`.

    Attributes:
        header: The header row, with the positions of the requested columns.
        cells: The object that converts the loaded text to values.
        line_of: A function that takes a row's position among the parsed rows, counted from 1, and
            returns its line number in the file.
    """

    header: Header
    cells: TextCells
    line_of: Callable[[int], int]


@dataclass(frozen=True, eq=False)
class _LineNumbers(Sequence[int]):
    """A lazy sequence of each row's line number in its file.

    A line is located only when an error message needs it.

    Attributes:
        numbers: Each row's number among the parsed rows, counted from 1.
        line_of: A function from such a number to the line in the file.
    """

    numbers: NDArray[Any]
    line_of: Callable[[int], int]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return self.line_of(int(self.numbers[index]))


@dataclass(frozen=True, eq=False)
class FileColumns:
    """Holds the columns that were read from a file for the `measure` command.

    Attributes:
        columns: Each column, keyed by the command-line option that named it, such as `--outcome`. A
            column holds either text, or numbers with NaN for a missing value.
        lines: Each row's line number in the file, or None for a Parquet file.
        percent_options: The options whose columns had percent signs, so that 12.5% was read as
            0.125.
        segment_columns: The segment columns by name, as unconverted text.
    """

    columns: dict[str, NDArray[Any]]
    lines: Sequence[int] | None = None
    percent_options: Collection[str] = ()
    segment_columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def predictions(self) -> Any:
        """The prediction column or, for a multiclass model, the columns by class label."""
        return self.columns.get("--prediction", self._by_class)

    @property
    def _by_class(self) -> dict[str, NDArray[Any]]:
        return {
            k.removeprefix(_CLASS_OPTION_PREFIX): c
            for k, c in self.columns.items()
            if k.startswith(_CLASS_OPTION_PREFIX)
        }

    @property
    def outcomes(self) -> NDArray[Any]:
        return self.columns["--outcome"]

    @property
    def had_percent_signs(self) -> bool:
        """Whether any prediction column was written with percent signs."""
        return any(option.startswith("--prediction") for option in self.percent_options)


def read_sample(
    path: Path,
    prediction: str = "prediction",
    outcome: str = "outcome",
    *,
    has_events: bool = True,
    has_classes: bool = False,
    numeric_columns: RequestedColumns = (),
    segment_names: Sequence[str] = (),
    decimal: str | None = None,
    sheet: str | None = None,
) -> FileColumns:
    """Read the prediction column, the outcome column and any additional columns from a file.

    Args:
        prediction: The prediction column's name. If `has_classes`, it is a pattern such as `p_*`.
        has_events: Whether the outcome is binary. An outcome that is an amount must be in the same
            unit as the prediction, so it is an error if only one of the two has percent signs.
        has_classes: Whether the model is multiclass.
        numeric_columns: Additional numeric columns, as (command-line option, column name) pairs.
        segment_names: The names of the segment columns, which are read as text.
        decimal: The decimal mark, `.` or `,`, for a file whose numbers are ambiguous.
        sheet: The sheet to read, for a workbook in which several sheets have the columns.
    """
    wanted = [("--prediction", prediction), ("--outcome", outcome), *numeric_columns]
    if has_classes:
        wanted[:1] = _class_columns(path, prediction, outcome, sheet)
    columns = read_columns(path, wanted, segment_names=segment_names, decimal=decimal, sheet=sheet)
    if not has_events and columns.had_percent_signs != ("--outcome" in columns.percent_options):
        raise InputError(
            f"{path}: only one of the two columns has percent signs. Write both alike."
        )
    return columns


def _class_columns(path: Path, pattern: str, outcome: str, sheet: str | None) -> RequestedColumns:
    """Find a multiclass model's score columns by a pattern such as `p_*`, where `*` is the label.

    Returns:
        A pair for each matching column, such as ("--prediction for low", "p_low"). The second item
        is the column's name. The first identifies the column in error messages and in
        `FileColumns`.
    """
    if pattern.count("*") != 1:
        raise InputError(
            f"--prediction: {pattern!r} is not a pattern. Write one with a * for the label, as in "
            "'p_*' for the columns p_low and p_high."
        )
    suffix, outcome_column = path.suffix.lower(), [("--outcome", outcome)]
    with _duckdb_session(path) as session:
        if suffix in PARQUET_SUFFIXES:
            names: Sequence[str] = session.sql(
                f"FROM read_parquet({path_list_literal([path])})"
            ).columns
        elif suffix in WORKBOOK_SUFFIXES:
            names = workbook_headings(path, outcome_column, sheet)
        else:
            names = detect_csv_format(path, outcome_column).header.cells
    regex = re.compile("(.+)".join(map(re.escape, pattern.split("*"))), re.I)
    others = (name for name in names if not positions_of(outcome, [name]))
    matches = [
        (_CLASS_OPTION_PREFIX + m[1], name)
        for name in others
        if (m := regex.fullmatch(name.strip()))
    ]
    if not matches:
        raise InputError(f"--prediction: no column matches {pattern!r}. {suggest(pattern, names)}")
    return matches


def read_columns(
    path: Path,
    wanted: RequestedColumns,
    *,
    segment_names: Sequence[str] = (),
    decimal: str | None = None,
    sheet: str | None = None,
) -> FileColumns:
    """Read named columns from a file, whose format is chosen by its suffix.

    Args:
        wanted: The columns to read as numbers where possible, as (command-line option, column name)
            pairs.
        segment_names: The names of the segment columns, which are read as text.
        decimal: The decimal mark, `.` or `,`, for a file whose numbers are ambiguous.
        sheet: The sheet to read, for a workbook in which several sheets have the columns.
    """
    suffix = path.suffix.lower()
    all_wanted = [*wanted, *(("--segment", name) for name in segment_names)]
    with _duckdb_session(path) as session:
        if suffix in PARQUET_SUFFIXES:
            return _read_parquet(session, path, all_wanted, len(wanted))
        if suffix in WORKBOOK_SUFFIXES:
            header, cells, line_of = _load_workbook(session, path, all_wanted, sheet)
        else:
            header, cells, line_of = _load_text(session, path, all_wanted)
        _check_distinct_columns(header, wanted)
        names = {f"c{i}": name for i, (_, name) in zip(header.positions, wanted, strict=False)}
        notations = cells.detect_formats(names, decimal, _DECIMAL_MARK_HINT)
        selected = list(map(cells.values, names, notations))
        in_percent = [o for (o, _), n in zip(wanted, notations, strict=True) if n.has_percent_signs]
        selected += [f"coalesce(c{i}, '')" for i in header.positions[len(wanted) :]]
        row_numbers, *columns = _fetch_columns(
            session, f"SELECT ordinality, {', '.join(selected)} FROM cases"
        )
    if not len(row_numbers):
        raise InputError(f"{path}: there are no rows below the header.")
    by_option = {option: column for (option, _), column in zip(wanted, columns, strict=False)}
    text_columns = dict(zip(segment_names, columns[len(wanted) :], strict=True))
    return FileColumns(by_option, _LineNumbers(row_numbers, line_of), in_percent, text_columns)


@contextmanager
def _duckdb_session(path: Path) -> Iterator[Session]:
    """Yield a temporary DuckDB connection, and report errors as an `InputError` naming the file."""
    try:
        with TemporaryDirectory() as scratch, embedded.connect(Path(scratch)) as session:
            yield session
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except duckdb.Error as error:
        raise InputError(f"{path}: {describe_parse_error(error, path)}") from None


def _load_text(session: Session, path: Path, wanted: RequestedColumns) -> _LoadedTable:
    """Load the wanted columns of a delimited text file into the DuckDB view `cases`."""
    csv_format = detect_csv_format(path, wanted)
    table = TextTable(csv_format, [path], partial(_fetch_row, session))
    rows = csv_format.rows([path])
    # A limit makes DuckDB use only one thread, so it is set only if the file could exceed it.
    if csv_format.lines > MAX_ROWS:
        rows = f"(FROM {rows} LIMIT {MAX_ROWS + 1})"
    empty = _parse_rows(session, rows, csv_format.header, csv_format.has_wrong_field_count)
    if _fetch_row(session, "SELECT count(*) FROM parsed")[0] > MAX_ROWS:
        raise InputError(f"has over {MAX_ROWS:,} rows. Save it as Parquet.")
    _keep_rows(session, table.records_among(empty))
    return _LoadedTable(csv_format.header, table.check_rows("cases"), table.line_number)


def _load_workbook(
    session: Session, path: Path, wanted: RequestedColumns, sheet: str | None
) -> _LoadedTable:
    """Load the wanted columns of an Excel worksheet into the DuckDB view `cases`."""
    header, rows = read_workbook(path, wanted, sheet)
    columns = {f"c{i}": np.array([row[i] for row in rows], object) for i in set(header.positions)}
    session.register("sheet", columns)
    empty = _parse_rows(
        session, "(SELECT nullif(COLUMNS('^c')::VARCHAR, '') FROM sheet)", header, "false"
    )
    _keep_rows(session, (number for number in empty if looks_like_data(rows[number - 1])))
    cells = TextCells(
        "cases", partial(_fetch_row, session), lambda n: f"line {header.row + n}", True
    )
    return _LoadedTable(header, cells, lambda number: header.row + number)


def _parse_rows(session: Session, rows: str, header: Header, is_misshapen: str) -> set[int]:
    """Load a file's requested columns into DuckDB, as the table `parsed` and the view `cases`.

    The table has every row. The view numbers the rows, and omits empty rows and repeated headers.

    Args:
        rows: The SQL table expression that gives the file's rows.
        is_misshapen: The SQL condition that is true for a row with the wrong number of fields.

    Returns:
        The numbers, counted from 1, of the rows in which every requested column is empty.
    """
    positions = set(header.positions)
    cells = ", ".join(f"{trimmed_column(i)} AS c{i}" for i in positions)
    # The view numbers the rows, because numbering them while loading would limit DuckDB to one
    # thread.
    session.execute(
        f"CREATE TABLE parsed AS SELECT {cells}, {is_misshapen} AS is_misshapen, "
        f"{is_data_row(header)} AS is_a_case FROM {rows}; "
        "CREATE VIEW cases AS SELECT (rowid + 1)::INT AS ordinality, * FROM parsed WHERE is_a_case"
    )
    is_empty = " AND ".join(f"c{i} IS NULL" for i in positions)
    empty_rows = session.execute(f"SELECT rowid + 1 FROM parsed WHERE NOT is_a_case AND {is_empty}")
    return {number for (number,) in empty_rows.fetchall()}


def _keep_rows(session: Session, row_numbers: Iterable[int]) -> None:
    """Put rows that were omitted as empty back into the DuckDB view `cases`.

    These rows have no score and no outcome, but their other fields show that they are real cases.
    They must be in the view so that they are reported as left out.
    """
    if kept := list(row_numbers):
        update = "UPDATE parsed SET is_a_case = true WHERE rowid + 1 IN (SELECT unnest(?))"
        session.execute(update, [kept])


def _read_parquet(
    session: Session, path: Path, wanted: RequestedColumns, value_count: int
) -> FileColumns:
    """Read the wanted columns of a Parquet file.

    Args:
        value_count: How many columns at the start of `wanted` hold scores, outcomes or other
            numbers. The remaining columns define segments, and are read as text.
    """
    table = f"read_parquet({path_list_literal([path])}, hive_partitioning = false)"
    if _fetch_row(session, f"SELECT count(*) FROM {table}")[0] > MAX_PARQUET_ROWS:
        raise InputError(f"has over {MAX_PARQUET_ROWS:,} rows. Measure a part of it.")
    header_rows = [session.sql(f"FROM {table}").columns]
    for option, name in wanted:
        check_unambiguous_column(option, name, header_rows[0])
    if (header := find_header(header_rows, wanted)) is None:
        raise missing_columns_error(header_rows, wanted)
    _check_distinct_columns(header, wanted[:value_count])
    selected = [f"#{i + 1}" for i in header.positions]
    selected[value_count:] = [
        f"coalesce({column}::VARCHAR, '')" for column in selected[value_count:]
    ]
    named = (f"{column} AS c{i}" for i, column in enumerate(selected))
    columns = [
        *zip(
            wanted, _fetch_columns(session, f"SELECT {', '.join(named)} FROM {table}"), strict=True
        )
    ]
    return FileColumns(
        {key: as_column(column, name) for (key, name), column in columns[:value_count]},
        segment_columns={name: column for (_, name), column in columns[value_count:]},
    )


def _check_distinct_columns(header: Header, wanted: RequestedColumns) -> None:
    """Raise an `InputError` if two command-line options name the same column."""
    for (option, _), position in zip(wanted, header.positions, strict=False):
        if (first := wanted[header.positions.index(position)][0]) != option:
            raise InputError(f"{first} and {option} name the same column.")


def _fetch_row(session: Session, query: str) -> tuple[Any, ...]:
    return session.execute(query).fetchall()[0]


def _fetch_columns(session: Session, query: str) -> list[Any]:
    """Run a query and return its columns as arrays, with NaN for nulls in numeric columns."""
    columns: list[Any] = list(session.execute(query).fetchnumpy().values())
    return [
        np.ma.filled(column.astype(np.result_type(column, np.float32)), np.nan)
        if np.ma.isMaskedArray(column) and column.dtype.kind in "biuf"
        else column
        for column in columns
    ]
