"""Reads a prediction and an outcome column from a text, Parquet or Excel file."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.errors import InputError, suggest
from prefect_calibration.sources.file_columns import (
    HEADER_ROWS,
    Columns,
    find_header,
    no_header,
    take_columns,
)
from prefect_calibration.sources.file_numbers import read_numbers
from prefect_calibration.sources.file_text import read_text
from prefect_calibration.stats.columns import as_column
from prefect_calibration.stats.kinds import KindName

MAX_PARQUET_ROWS = 100_000_000
MAX_WORKBOOK_BYTES = 1_000_000_000


@dataclass(frozen=True, eq=False)
class Sample:
    """Two columns, ready for `measure`. `had_percent_signs`: 12.5% was read as 0.125."""

    predictions: NDArray[Any]
    outcomes: NDArray[Any]
    had_percent_signs: bool = False


def read_sample(
    path: Path,
    prediction: str = "prediction",
    outcome: str = "outcome",
    *,
    kind: KindName = "binary",
    decimal: str | None = None,
    sheet: str | None = None,
) -> Sample:
    """Read two named columns. The file's suffix gives its format.

    Args:
        decimal: `.` or `,`, for a file whose numbers could be read either way.
        sheet: for a workbook in which several sheets have the columns.
    """
    names, suffix = (prediction, outcome), path.suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path, names)
        if suffix in (".xlsx", ".xlsm"):
            columns = _read_workbook(path, names, sheet)
        else:
            columns = read_text(path, names)
        return _sample(columns, names, kind, decimal)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {error}.") from None


def _sample(columns: Columns, names: Sequence[str], kind: KindName, decimal: str | None) -> Sample:
    def numbers(cells: list[str], name: str) -> tuple[NDArray[Any], bool]:
        return read_numbers(cells, columns.lines, name, decimal, columns.prefers_point)

    predictions, percent = numbers(columns.predictions, names[0])
    try:
        outcomes, outcome_percent = numbers(columns.outcomes, names[1])
    except InputError:
        if kind == "regression":
            raise
        # They are labels, such as yes and no.
        return Sample(predictions, np.array(columns.outcomes, dtype=object), percent)
    if kind == "regression" and percent != outcome_percent:
        raise InputError("only one of the two columns has percent signs. Write both alike.")
    return Sample(predictions, outcomes, percent)


def _read_workbook(path: Path, names: Sequence[str], wanted: str | None) -> Columns:
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError("unpacks to over 1 GB. Save the two columns as CSV or Parquet.")
        with (
            warnings.catch_warnings(action="ignore"),  # They concern styles, which are not read.
            closing(load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            return _read_sheets({sheet.title: sheet for sheet in book.worksheets}, names, wanted)
    except InputError:
        raise
    except (BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"is not a readable workbook ({error}). Save it again.") from None


def _read_sheets(sheets: dict[str, Any], names: Sequence[str], wanted: str | None) -> Columns:
    if wanted is not None:
        if wanted not in sheets:
            raise InputError(f"--sheet: there is no sheet {wanted!r}. {suggest(wanted, sheets)}")
        sheets = {wanted: sheets[wanted]}
    heads = {title: list(islice(_cells(sheet), HEADER_ROWS)) for title, sheet in sheets.items()}
    headers = {title: found for title, rows in heads.items() if (found := find_header(rows, names))}
    if not headers:
        raise no_header(chain.from_iterable(heads.values()), names)
    if len(headers) > 1:
        raise InputError(f"the sheets {list(headers)} all have the columns. Pick one with --sheet.")
    [(title, header)] = headers.items()
    rows = islice(enumerate(_cells(sheets[title]), 1), header.line, None)
    return take_columns(rows, header, prefers_point=True)


def _cells(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs record too small a size, which would drop rows.
    for row in sheet.iter_rows(values_only=True):
        yield ["" if value is None else str(value) for value in row]


def _read_parquet(path: Path, names: Sequence[str]) -> Sample:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            if file.metadata.num_rows > MAX_PARQUET_ROWS:
                raise InputError(f"has over {MAX_PARQUET_ROWS:,} rows. Measure a part of it.")
            stored = file.schema_arrow.names
            header = find_header([stored], names)
            if header is None:
                raise no_header([stored], names)
            chosen = [stored[position] for position in header.positions]
            table = file.read(chosen)
            return Sample(
                as_column(table[chosen[0]], names[0]), as_column(table[chosen[1]], names[1])
            )
    except ArrowException as error:
        raise InputError(f"is not a readable Parquet file: {error}") from None
