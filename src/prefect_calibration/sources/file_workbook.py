"""Takes two columns from the sheet of an Excel workbook that has them."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from prefect_calibration.core.errors import InputError, suggest
from prefect_calibration.sources.file_columns import (
    HEADER_ROWS,
    TextColumns,
    find_header,
    no_header,
    take_columns,
)

MAX_UNPACKED_BYTES = 1_000_000_000


def read_workbook(path: Path, names: Sequence[str], wanted: str | None) -> TextColumns:
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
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


def _read_sheets(sheets: dict[str, Any], names: Sequence[str], wanted: str | None) -> TextColumns:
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
