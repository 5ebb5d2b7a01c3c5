"""Detects the format of delimited text files, and builds the DuckDB SQL that reads them.

The files may have been written by spreadsheets, databases or R.
"""

import csv
import glob
import gzip
import re
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from io import TextIOWrapper
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from prefect_calibration.core.embedded_duckdb import sql_literal
from prefect_calibration.errors import InputError
from prefect_calibration.sources.files.cells import (
    HEADER_ROWS,
    Header,
    RequestedColumns,
    TextCells,
    find_header,
    is_data_row,
    missing_columns_error,
)
from prefect_calibration.sources.files.remote import FilePath, RemotePath

PARQUET_SUFFIXES = (".parquet", ".pq")
DELIMITERS = ",;\t|"
MAX_LINE = 1_000_000
SUMMARY_LABEL = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean)( ?:| \(.*\))?", re.I
)
"""The pattern for the first field of a summary row, such as "Total" or "Average"."""
_ALL_BUT_QUOTE_AND_NEWLINE = bytes(set(range(256)) - set(b'"\n'))
_SPARE_COLUMNS = 3
"""The number of columns read beyond the header's width, to detect rows with too many fields."""


@dataclass(frozen=True)
class CsvFormat:
    """Describes the format of a delimited text file. Files with equal formats are read together.

    Attributes:
        has_open_quotes: Whether a line ends inside quotation marks, as when a value spans lines.
        lines: The number of lines in the file from which the format was detected.
    """

    delimiter: str
    header: Header
    has_open_quotes: bool
    has_mixed_line_ends: bool
    is_gzipped: bool
    lines: int = field(compare=False)

    @property
    def prefers_point(self) -> bool:
        """Whether to assume that the point in a value such as 1.234 is a decimal point.

        This is assumed if the file's delimiter is a comma or a space. Other delimiters are common
        in countries that use the point as a thousands separator.
        """
        return self.delimiter in ", "

    def rows(self, paths: Sequence[FilePath], *, hive: bool = False, numbered: bool = False) -> str:
        """Return SQL for a table of the files' rows, with text columns named `c0`, `c1` and so on.

        Args:
            hive: Whether to add the Hive partition columns from the folder names.
            numbered: Whether to add the column `ordinality`, which numbers the rows from 1.
        """
        width, ordinality = len(self.header.cells) + _SPARE_COLUMNS, " WITH ORDINALITY" * numbered
        read_call = (
            f"read_csv({path_list_literal(paths)}, auto_detect = false, header = false, "
            f"skip = {self.header.row}, compression = '{'gzip' if self.is_gzipped else 'none'}', "
            f"strict_mode = {not self.has_mixed_line_ends}, max_line_size = {MAX_LINE}, "
            f"hive_partitioning = {hive}, null_padding = true, "
            f"parallel = {not self.has_open_quotes}"
        )
        if self.delimiter == " ":
            # Fields may be separated by any number of spaces, so read whole lines and split them
            # with a regular expression.
            fields = """regexp_extract_all(whole_line, '"(?:[^"]|"")*"|[^ ]+')"""
            cells = ", ".join(f"""trim({fields}[{i + 1}], '"') AS c{i}""" for i in range(width))
            lines = f"{read_call}, delim = '\x1f', quote = '', columns = {{whole_line: 'VARCHAR'}})"
            return f"(SELECT *, {cells} FROM {lines}{ordinality})"
        columns = ", ".join(f"c{i}: 'VARCHAR'" for i in range(width))
        options = f"""delim = {sql_literal(self.delimiter)}, quote = '"', escape = '"' """
        return f"{read_call}, {options}, columns = {{{columns}}}){ordinality}"

    @property
    def has_wrong_field_count(self) -> str:
        """The SQL condition that a row has the wrong number of fields.

        The values of such a row may have shifted into other columns.
        """
        width = len(self.header.cells)
        spare = ", ".join(f"c{i}" for i in range(width, width + _SPARE_COLUMNS))
        is_short = f" OR c{width - 1} IS NULL" if self.delimiter == " " else ""
        return f"(if(coalesce({spare}) IS NULL, false, trim(concat({spare})) != ''){is_short})"

    def field_count_error(self, location: str, row: Sequence[str]) -> InputError:
        """Return the error for a row with the wrong number of fields, including the remedy."""
        fields, width = len(row), len(self.header.cells)
        example = "a date and time" if self.delimiter == " " else "0,5"
        remedy = f"Put quotation marks around values that hold the delimiter, such as {example}."
        if fields == width + 1:
            remedy += " If rows begin with R's row names, write them with row.names = FALSE."
        if fields < width:
            remedy = (
                "A file that is separated by spaces cannot have an empty value. Write it as NA."
            )
        return InputError(f"{location} has {fields} fields, where {width} are expected. {remedy}")

    def locate_row(
        self, paths: Sequence[FilePath], row_number: int
    ) -> tuple[FilePath, int, list[str]]:
        """Return the file, the line number and the fields of one row of the files.

        Args:
            row_number: The position of the row, counted from 1 and continuing from one file to the
                next. Only the non-empty rows below each file's header are counted.
        """
        rows = (
            (p, *row) for p in paths for row in _rows_below_header(p, self.delimiter, self.header)
        )
        return next(islice(rows, row_number - 1, None))


def path_list_literal(paths: Sequence[FilePath | str]) -> str:
    """Return the paths as a DuckDB list literal, escaped so that they are not read as globs."""
    addresses = (
        each.address() if isinstance(each, RemotePath) else glob.escape(str(each)) for each in paths
    )
    return f"[{', '.join(map(sql_literal, addresses))}]"


@contextmanager
def open_binary(path: FilePath) -> Iterator[IO[bytes]]:
    """Open a plain or gzipped file for reading bytes, and turn read errors into an `InputError`."""
    try:
        with path.open("rb") as file:
            content: Any = gzip.open(file) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
            yield content
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot be read: {cause}. Is it still being written?") from None


def first_rows(path: FilePath) -> dict[str, list[list[str]]]:
    """Return a file's first rows split into fields, once for each possible delimiter.

    The result is keyed by the delimiter.
    """
    with open_binary(path) as file:
        text = _as_text(file)
        head = list(islice(iter(lambda: text.readline(MAX_LINE), ""), HEADER_ROWS))
    if any(len(line) == MAX_LINE for line in head):
        raise InputError(f"a line has {MAX_LINE:,} characters or more. Is this a table?")
    if any("\0" in line for line in head[:1]):
        raise InputError("is not UTF-8 text. Save it as CSV UTF-8 or Parquet.")
    splits = {delimiter: _split_lines(head, delimiter) for delimiter in DELIMITERS}
    # A space is a possible delimiter only if the header is the first line, and that line does not
    # look like a title.
    spaced = _split_lines([line.strip() for line in head[:2]], " ")
    is_spaced = len(spaced) == 2 and 1 < len(spaced[0]) <= len(spaced[1])
    if is_spaced and not set(head[0]) & set(DELIMITERS):
        splits[" "] = spaced[:1]
    return splits


def detect_csv_format(
    path: FilePath, wanted: RequestedColumns, *, may_be_growing: bool = False
) -> CsvFormat:
    """Detect the format of a delimited text file, or raise an `InputError` if it is unreadable.

    The possible delimiters are tried in turn on the file's first lines. A delimiter is accepted if
    it splits one of those lines into fields that include all the column names in `wanted`. That
    line is the header.

    Args:
        may_be_growing: Whether another program may still be writing the file. If so, an incomplete
            last row is an error.
    """
    splits = first_rows(path)
    headers = {
        candidate: match
        for candidate, rows in splits.items()
        if (match := find_header(rows, wanted))
    }
    if not headers:
        raise missing_columns_error(chain.from_iterable(splits.values()), wanted)
    delimiter, header = next(iter(headers.items()))
    scan = _scan_file(path)
    data_lines = scan.head[header.row :]
    if data_lines and _has_row_name(data_lines[0], delimiter, header):
        shifted = tuple(position + 1 for position in header.positions)
        header = replace(header, cells=("", *header.cells), positions=shifted)
    if scan.has_open_quotes or scan.has_mixed_line_ends:
        # DuckDB reads such a file in a lenient mode, in which an unclosed quote swallows the rest
        # of the file. Parse the file strictly here to catch that.
        deque(_rows_below_header(path, delimiter, header), maxlen=0)
    last_rows = [next(iter(_split_lines([line], delimiter)), []) for line in scan.tail]
    is_truncated = not scan.tail[-1].endswith("\n") and len(last_rows[-1]) < len(header.cells)
    if may_be_growing and is_truncated:
        raise InputError("ends in the middle of a row. Is it still being written?")
    check_no_summary_row(last_rows, header, scan.lines)
    is_gzipped = path.suffix.lower() == ".gz"
    return CsvFormat(
        delimiter, header, scan.has_open_quotes, scan.has_mixed_line_ends, is_gzipped, scan.lines
    )


def check_no_summary_row(rows: Sequence[Sequence[str]], header: Header, last_line: int) -> None:
    """Raise an `InputError` if the last data row is a summary, such as a row of totals.

    Args:
        rows: The rows at the end of the file, in order.
        last_line: The line number of the last of those rows.
    """
    labels = [
        (row[0].strip(), last_line - lines_from_end)
        for lines_from_end, row in enumerate(rows[:-HEADER_ROWS:-1])
        if any("".join(row[i : i + 1]).strip() for i in header.positions)
    ]
    # If the row above has the same label, then the label is data, such as a ward named "Total".
    if labels[1:] and labels[0][0] != labels[1][0] and SUMMARY_LABEL.fullmatch(labels[0][0]):
        label, line = labels[0]
        raise InputError(f"line {line} is a summary ({label!r}), not a case. Remove it.")


def describe_parse_error(error: BaseException, path: FilePath) -> str:
    """Return a message that explains why DuckDB could not parse a file.

    DuckDB's own message is not shown, because it quotes the row's data.
    """
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return "is not a readable Parquet file. Is it still being written?"
    text = str(error)
    line = re.search(r"CSV Error on Line: (\d+)", text)
    causes = {
        "unterminated quote": "a value is badly quoted. Check its quotation marks.",
        "Expected Number of Columns": "there are more fields than the header has.",
        "nvalid unicode": "this is not UTF-8 text. Save it as CSV UTF-8 or Parquet.",
        "Maximum line size": f"a line has {MAX_LINE:,} characters or more. Is a quote not closed?",
        "": "cannot be read as a table. Check its quotation marks.",
    }
    cause = next(cause for marker, cause in causes.items() if marker in text)
    return f"line {line[1]}: {cause}" if line else cause


class _FileScan(NamedTuple):
    """Holds the results of one pass through a text file.

    Attributes:
        head: The start of the file, split into lines as far as a header could lie. Any further text
            that was read is the last item.
        tail: The last lines of the file, with their line endings.
        lines: The number of lines in the file.
        has_open_quotes: Whether a line ends inside quotation marks, as when a value spans lines.
    """

    head: list[str]
    tail: list[str]
    lines: int
    has_open_quotes: bool
    has_mixed_line_ends: bool


def _scan_file(path: FilePath) -> _FileScan:
    """Read through a text file to find its first and last lines, quoting and line endings.

    DuckDB must be told whether quoted values span lines and whether the line endings are mixed,
    because it cannot detect these itself.
    """
    head, tail, lines, has_open_quotes = "", "", 0, False
    with open_binary(path) as file:
        text = _as_text(file, newline=None)
        while chunk := text.read(MAX_LINE) + text.readline(MAX_LINE):
            quotes_and_newlines = chunk.encode().translate(None, _ALL_BUT_QUOTE_AND_NEWLINE)
            has_open_quotes |= b'"' in quotes_and_newlines.replace(b'""', b"")
            head = head or chunk
            tail = tail[-MAX_LINE:] + chunk
            lines += quotes_and_newlines.count(b"\n")
    head_and_tail = head.split("\n", HEADER_ROWS + 1), tail[-20_000:].splitlines(keepends=True)
    lines += not tail.endswith("\n")
    return _FileScan(*head_and_tail, lines, has_open_quotes, isinstance(text.newlines, tuple))


def _rows_below_header(
    path: FilePath, delimiter: str, header: Header
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the fields of each non-empty row below the header.

    This function parses in Python and is slow. It is used to check and locate rows, and never to
    load their values.
    """
    with open_binary(path) as file:
        text = _as_text(file)
        header_reader = _csv_reader(text, delimiter)
        deque(islice(header_reader, header.row), maxlen=0)
        reader, line = _csv_reader(text, delimiter, strict=True), header_reader.line_num + 1
        try:
            for fields in reader:
                if fields:
                    yield line, fields
                line = header_reader.line_num + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"line {line}: {error}. Check its quotation marks.") from None


def _has_row_name(line: str, delimiter: str, header: Header) -> bool:
    """Return whether a data line starts with a row name, as R's `write.table` writes it.

    R starts each data line with the row's number in quotation marks, such as `"1"`. The header has
    no name for this field, so it is one field shorter than the data lines.
    """
    fields = next(iter(_split_lines([line], delimiter)), [])
    has_one_more = len(fields) == len(header.cells) + 1 and fields[-1].strip() != ""
    # R leaves other numbers unquoted, so a line whose fields are all quoted does not count.
    return has_one_more and bool(re.match(r'"\d+"', line)) and line.count('"') < 2 * len(fields)


def _as_text(file: IO[bytes], newline: str | None = "") -> TextIOWrapper:
    # An invalid byte in an unused column must not stop the file from being read.
    return TextIOWrapper(file, encoding="utf-8-sig", errors="replace", newline=newline)


def _csv_reader(lines: Any, delimiter: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _split_lines(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    """Split lines into fields, or return an empty list if the lines cannot be parsed."""
    try:
        return list(_csv_reader(lines, delimiter))
    except csv.Error:
        return []


class TextTable:
    """Reads delimited text files of the same format as one DuckDB table.

    Both monitors and the command `measure` read text files through this class.

    Args:
        csv_format: The format that all the files share.
        fetch_row: A function that runs a query in DuckDB and returns its first row.
    """

    def __init__(
        self,
        csv_format: CsvFormat,
        paths: Sequence[FilePath],
        fetch_row: Callable[[str], Sequence[Any]],
    ) -> None:
        self.csv_format, self.paths, self.fetch_row = csv_format, paths, fetch_row

    def data_rows(self, *, hive: bool = False, numbered: bool = False) -> str:
        """Return SQL for a table of the data rows, without empty rows and repeated headers."""
        rows = self.csv_format.rows(self.paths, hive=hive, numbered=numbered)
        return f"(FROM {rows} WHERE {is_data_row(self.csv_format.header)})"

    def line_number(self, row_number: int) -> int:
        """Convert the number of a row in the combined table to its line number in its own file.

        Both numbers are counted from 1.
        """
        return self.csv_format.locate_row(self.paths, row_number)[1]

    def check_rows(self, table: str | None = None) -> TextCells:
        """Check that the rows can be read, and return an object that inspects their text columns.

        A row with the wrong number of fields raises an `InputError`. Every requested column is also
        read in full, so that DuckDB reports any invalid UTF-8 now and not in a later query.

        Args:
            table: A DuckDB table that already holds the files' data rows, to check instead of
                reading the files again. It needs two extra columns: `ordinality` numbers the rows,
                and `is_misshapen` is true for a row with the wrong number of fields.
        """
        csv_format = self.csv_format
        table = table or (
            f"(SELECT *, {csv_format.has_wrong_field_count} AS is_misshapen FROM "
            f"{self.data_rows(numbered=True)})"
        )
        # Counting the values forces DuckDB to decode them here, where an error can be attributed to
        # its file.
        counts = ", ".join(f"count(c{position})" for position in csv_format.header.positions)
        first_misshapen, *_ = self.fetch_row(
            f"SELECT min(ordinality) FILTER (is_misshapen), {counts} FROM {table}"
        )
        if first_misshapen:
            raise csv_format.field_count_error(
                self._describe_location(first_misshapen),
                csv_format.locate_row(self.paths, first_misshapen)[2],
            )
        return TextCells(table, self.fetch_row, self._describe_location, csv_format.prefers_point)

    def records_among(self, row_numbers: Collection[int]) -> Iterator[int]:
        """Yield those of `row_numbers` whose rows are real cases, and not notes or blank lines.

        Args:
            row_numbers: The numbers of the rows that are empty in every column that the user asked
                for. Such a row may be a case with missing values, or a note such as a footer. Its
                other columns show which it is.
        """
        header, delimiter = self.csv_format.header, self.csv_format.delimiter
        rows = (
            row for path in self.paths for _, row in _rows_below_header(path, delimiter, header)
        )
        for number, fields in enumerate(islice(rows, max(row_numbers, default=0)), 1):
            if number in row_numbers and looks_like_data(fields):
                yield number

    def _describe_location(self, row_number: int) -> str:
        """Describe a row's line for an error message, naming the file if there are several."""
        path, line, _ = self.csv_format.locate_row(self.paths, row_number)
        return f"{path.name}, line {line}" if self.paths[1:] else f"line {line}"


def looks_like_data(fields: Sequence[str]) -> bool:
    """Return whether a row looks like a data record, as opposed to a note such as a footer.

    It does if it has several non-empty fields. It also does if its only non-empty field contains a
    digit and no spaces, as an id or a date does.
    """
    filled = [field.strip() for field in fields if field.strip()]
    return len(filled) > 1 or any(re.fullmatch(r"\S*\d\S*", field) for field in filled)
