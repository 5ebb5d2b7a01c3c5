"""Takes two columns from delimited text, as spreadsheets, databases and R write it."""

import csv
import gzip
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from prefect_calibration.core.errors import InputError
from prefect_calibration.sources.file_columns import (
    HEADER_ROWS,
    Header,
    TextColumns,
    find_header,
    no_header,
    take_columns,
)

DELIMITERS = ",;\t|"
MAX_LINE = 1_000_000


def read_text(path: Path, names: Sequence[str]) -> TextColumns:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    # Only two columns are used, so a stray byte in another must not stop the reading.
    with opener(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = _bounded_lines(file)
        head = list(islice(lines, HEADER_ROWS))
        # The delimiter is the one that makes a header of some line.
        readings = {each: [_split(line, each) for line in head] for each in DELIMITERS}
        if _is_spaced(head):
            readings[" "] = [_split(head[0], " ")]
        for delimiter, rows in readings.items():
            if header := find_header(rows, names):
                below = head[header.line :]
                if below and _has_row_name(below[0], delimiter, header):
                    shifted = tuple(position + 1 for position in header.positions)
                    header = Header(header.line, ["", *header.cells], shifted)
                records = _records(chain(below, lines), delimiter, header)
                return take_columns(records, header, prefers_point=delimiter in ", ")
    if any("\0" in line for line in head):
        raise InputError("is not UTF-8 text. Save it as CSV UTF-8, .xlsx or .parquet.")
    raise no_header(chain.from_iterable(readings.values()), names)


def _is_spaced(head: Sequence[str]) -> bool:
    """Whether the first line is a header separated by spaces, and not the words of a title."""
    if len(head) < 2 or set(head[0]) & set(DELIMITERS):
        return False
    return 1 < len(_split(head[0], " ")) <= len(_split(head[1], " "))


def _has_row_name(line: str, delimiter: str, header: Header) -> bool:
    """R's write.table puts a row's number first, in quotes, and gives it no heading.

    It quotes no other number, which tells it from a file that quotes every field.
    """
    fields = _split(line, delimiter)
    has_one_more = len(fields) == len(header.cells) + 1 and fields[-1].strip() != ""
    return has_one_more and bool(re.match(r'"\d+"', line)) and line.count('"') < 2 * len(fields)


def _records(
    lines: Iterable[str], delimiter: str, header: Header
) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line number. One whose values may have shifted is refused."""
    # Without `strict`, a quote that is never closed would swallow the rest of the file.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, width = header.line + 1, len(header.cells)
    try:
        for row in reader:
            if len(row) != width:
                _check_width(row, width, delimiter, line)
            yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}. Check its quotation marks.") from None


def _check_width(row: list[str], width: int, delimiter: str, line: int) -> None:
    if "".join(row[width:]).strip():
        example = "a date and time" if delimiter == " " else "0,5"
        cure = f"Put quotation marks around values that hold the delimiter, such as {example}."
        if len(row) == width + 1:
            cure += " If rows begin with R's row names, write them with row.names = FALSE."
    elif delimiter == " " and len(row) < width and any(row):
        cure = "Between spaces an empty value cannot be placed. Write it as NA."
    else:
        return
    raise InputError(f"line {line} has {len(row)} fields, where {width} are expected. {cure}")


def _bounded_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise InputError(f"a line has {MAX_LINE:,} characters or more. Is this a table?")
        yield line


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
