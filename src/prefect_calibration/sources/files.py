"""Reads a prediction and an outcome column from a text, Parquet or Excel file."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.errors import InputError
from prefect_calibration.sources.columns import as_column
from prefect_calibration.sources.file_columns import TextColumns, find_header, no_header
from prefect_calibration.sources.file_numbers import read_numbers
from prefect_calibration.sources.file_text import read_text
from prefect_calibration.sources.file_workbook import read_workbook

MAX_PARQUET_ROWS = 100_000_000


@dataclass(frozen=True, eq=False)
class Pairs:
    """Two columns, ready for `measure`. `had_percent_signs`: 12.5% was read as 0.125."""

    predictions: NDArray[Any]
    outcomes: NDArray[Any]
    had_percent_signs: bool = False


def read_sample(
    path: Path,
    prediction: str = "prediction",
    outcome: str = "outcome",
    *,
    has_events: bool = True,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Pairs:
    """Read two named columns. The file's suffix gives its format.

    Args:
        has_events: the outcomes may be labels.
        decimal: `.` or `,`, for a file whose numbers could be read either way.
        sheet: for a workbook in which several sheets have the columns.
    """
    names, suffix = (prediction, outcome), path.suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path, names)
        if suffix in (".xlsx", ".xlsm"):
            columns = read_workbook(path, names, sheet)
        else:
            columns = read_text(path, names)
        return _sample(columns, names, has_events, decimal)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {error}.") from None


def _sample(
    columns: TextColumns, names: Sequence[str], has_events: bool, decimal: str | None
) -> Pairs:
    # Beside a column with decimal commas, 1.250 may well be in the thousands.
    has_commas = any("," in "".join(cells) for cells in (columns.predictions, columns.outcomes))
    prefers_point = columns.prefers_point and not has_commas

    def numbers(cells: list[str], name: str) -> tuple[NDArray[Any], bool]:
        return read_numbers(cells, columns.lines, name, decimal, prefers_point)

    predictions, percent = numbers(columns.predictions, names[0])
    try:
        outcomes, outcome_percent = numbers(columns.outcomes, names[1])
    except InputError:
        if not has_events:
            raise
        # They are labels, such as yes and no.
        return Pairs(predictions, np.array(columns.outcomes, dtype=object), percent)
    if not has_events and percent != outcome_percent:
        raise InputError("only one of the two columns has percent signs. Write both alike.")
    return Pairs(predictions, outcomes, percent)


def _read_parquet(path: Path, names: Sequence[str]) -> Pairs:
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
            return Pairs(
                as_column(table[chosen[0]], names[0]), as_column(table[chosen[1]], names[1])
            )
    except ArrowException as error:
        raise InputError(f"is not a readable Parquet file: {error}") from None
