"""Finds the files that a source names, and builds the DuckDB query that reads each table."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

from prefect_calibration.config import Monitor
from prefect_calibration.config.values import expand_home
from prefect_calibration.core.embedded_duckdb import quote_identifier
from prefect_calibration.errors import InputError, TransientError, suggest
from prefect_calibration.sources.files.cells import (
    NumberFormat,
    RequestedColumns,
    TextCells,
    is_present,
    positions_of,
    trimmed_column,
)
from prefect_calibration.sources.files.dates import as_iso_text
from prefect_calibration.sources.files.remote import ADDRESS, FilePath, RemotePath, RowFetcher
from prefect_calibration.sources.files.text import (
    PARQUET_SUFFIXES,
    CsvFormat,
    TextTable,
    describe_parse_error,
    detect_csv_format,
    path_list_literal,
)

DATA_FILE = re.compile(r"\.(parquet|pq|csv|tsv|txt)(\.gz)?$", re.I)
_TABLE_FORMATS = {
    "_delta_log": ("a Delta", "delta_scan"),
    "metadata/[v0-9][0-9]*.metadata.json*": ("an Iceberg", "iceberg_scan"),
    ".hoodie": ("a Hudi", None),
    "manifest/manifest-list-*": ("a Paimon", None),
}
"""The name of each table format and DuckDB's function for it, by a pattern for its metadata."""

TIME_SETTING_SUFFIXES = (".time", ".recorded", ".followed_until")
_TEXT_SETTINGS = ("id", "person", "version", "segments", *TIME_SETTING_SUFFIXES)
"""The suffixes of the settings whose columns are kept as text, and not parsed as numbers."""
_SCORE_SETTINGS = ("predictions.value", "predictions.challengers")
_NUMERIC_TYPES = r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*"


@dataclass(frozen=True)
class Files:
    """Represents a source that consists of files, either local or in object storage.

    Attributes:
        location: The path or URL of a file, a folder or a glob.
        fetch: The function through which DuckDB lists and downloads files that are not local.
    """

    location: str
    fetch: RowFetcher | None = None

    @classmethod
    def from_source(cls, source: str, folder: Path) -> "Files | None":
        """Return the files that the `source` setting names, or None if it is a database URL.

        A relative path is resolved against `folder`. A missing path raises an `InputError`.
        """
        if ADDRESS.match(source):
            return cls(source)
        if "://" in source:
            return None
        path = folder / expand_home(Path(source))
        # Any other text may be a mistyped URL with a password, so the message does not quote it.
        is_path = DATA_FILE.search(source) or source.endswith(("/", "/*", "/**", ".duckdb"))
        if not (is_path or _exists(path)):
            raise InputError(
                f"source: this is neither a file or folder in {folder}, nor a database URL such "
                "as postgresql://user:password@host/database or sqlite:///file.db."
            )
        if not (_exists(path) or "*" in source or "[" in source):
            raise InputError(f"source: there is no file or folder {path}.")
        return cls(str(path))

    def __str__(self) -> str:
        """Return the location, without any credentials or query string that a URL may contain."""
        return (
            re.sub(r"(?<=://)[^/]*@|\?.*", "", self.location) if self.is_remote else self.location
        )

    @property
    def is_remote(self) -> bool:
        return bool(ADDRESS.match(self.location))

    @property
    def database_kind(self) -> str | None:
        """The kind of database file that the source is: `sqlite`, `duckdb`, or None if neither."""
        magic = b""
        with suppress(OSError), Path(self.location).open("rb") as file:
            magic = file.read(16)
        return (
            "sqlite"
            if magic == b"SQLite format 3\0"
            else "duckdb"
            if magic[8:12] == b"DUCK"
            else None
        )

    @property
    def folder(self) -> FilePath:
        """The folder against which the `table` setting is resolved."""
        path = self._path
        if isinstance(path, RemotePath):
            folders = (each for each in (path, *path.parents) if not re.search(r"[*\[]", str(each)))
            return next(each for each in folders if not DATA_FILE.search(each.name))
        return next(each for each in (path, *path.parents) if each.is_dir())

    @property
    def _path(self) -> FilePath:
        if self.is_remote:
            assert self.fetch
            return RemotePath.parse(self.location, self.fetch)
        return Path(self.location)

    def tables(self) -> list[str]:
        """Return the names of the data files and subfolders that the `table` setting can name."""
        entries = (path for path in self.folder.iterdir() if path.name[0] not in "._")
        return sorted(path.name for path in entries if DATA_FILE.search(path.name) or path.is_dir())

    def paths(self, table: str | None, key: str) -> list[FilePath]:
        """Return the data files of one table, or raise an `InputError` if they are unsuitable.

        Args:
            table: A file, folder or glob within the source, or None for the whole source. A file's
                extension may be omitted.
            key: The setting to name in error messages.
        """
        folder = self.folder
        pattern = table or "/".join(self._path.parts[len(folder.parts) :]) or "."
        if Path(pattern).is_absolute() and not self.is_remote:
            folder = Path(Path(pattern).anchor)
            pattern = str(Path(pattern).relative_to(folder))
        matches: list[FilePath] = [folder / pattern]
        is_exact = _exists(folder / pattern)
        if not is_exact:
            if any("**" in part and part != "**" for part in pattern.split("/")):
                raise InputError(f"{key}: ** must stand alone in a glob, as in '**/*.parquet'.")
            matches = [*folder.glob(pattern)] or [
                folder / name for name in self.tables() if DATA_FILE.sub("", name) == pattern
            ]
        paths = listed = matches
        if not (is_exact and matches[0].is_file()):
            listed = [f for each in matches for f in (each.rglob("*") if each.is_dir() else [each])]
            found = {file for file in listed if _is_data_file(file, folder)}
            paths = sorted(found, key=lambda path: path.parts)
        if not paths:
            names = self.tables()
            suggestion = suggest(
                pattern, names if "." in pattern else (DATA_FILE.sub("", n) for n in names)
            )
            raise InputError(
                f"{key}: no Parquet or CSV file in {folder} matches {pattern!r}. {suggestion}"
            )
        _refuse_table_formats(paths, listed, key)
        if len({path.suffix.lower() in PARQUET_SUFFIXES for path in paths}) > 1:
            raise InputError(
                f"{key}: {pattern!r} has both Parquet and text files. Choose with a glob such as "
                "'**/*.parquet'."
            )
        return paths

    def partitions(self, paths: Sequence[FilePath], key: str) -> tuple[str, ...]:
        """Return the Hive partition columns of the files, such as `site` for `site=north/`.

        If the files are partitioned differently, raise an `InputError` that names the setting
        `key`.
        """
        parent_folders = set(self.folder.parts)
        path_by_columns = {
            tuple(
                p.partition("=")[0]
                for p in path.parent.parts
                if "=" in p and p not in parent_folders
            ): path
            for path in paths
        }
        if len(path_by_columns) > 1:
            first, second, *_ = path_by_columns.values()
            raise InputError(
                f"{key}: {first} and {second} are not partitioned by the same columns."
            )
        return next(iter(path_by_columns))


def check_unambiguous_paths(query: str, folder: Path, key: str) -> None:
    """Raise an `InputError` if DuckDB would read the wrong file for a path in the user's query.

    A relative path is meant to refer to `folder`, but DuckDB looks in the working directory first.
    The error is raised if the path matches a file in `folder` and a different one in that
    directory.
    """
    cwd = Path.cwd()
    for _, name in re.findall(r"""(['"])(.*?)\1""", query):
        is_path = DATA_FILE.search(name) or "/*" in name
        if (
            is_path
            and (intended := _glob_matches(folder, name))
            and _glob_matches(cwd, name) - intended
        ):
            raise InputError(
                f"{key}: {name!r} is both in {folder} and in the working directory, {cwd}, "
                "whose file would be read. Write the whole path in the query."
            )


def _glob_matches(folder: Path, pattern: str) -> set[Path]:
    """Return the paths in `folder` that match a glob. An absolute or invalid glob has none."""
    try:
        return {path.resolve() for path in folder.glob(pattern)}
    except (NotImplementedError, ValueError, OSError):
        return set()


def _is_data_file(file: FilePath, folder: FilePath) -> bool:
    """Return whether a path below `folder` is a data file, and is not hidden.

    A file is hidden if its name, or that of a folder on the way, starts with a dot or an
    underscore. Programs that write data use such names for unfinished files and for metadata. A
    partition such as `_day=1/` is not hidden.
    """
    folders = (each for each in file.parts[len(folder.parts) : -1] if each != "..")
    is_hidden = file.name.startswith((".", "_")) or any(
        each[0] == "." or (each[0] == "_" and "=" not in each) for each in folders
    )
    return not is_hidden and bool(DATA_FILE.search(file.name)) and file.is_file()


def _refuse_table_formats(paths: Sequence[FilePath], listed: Sequence[FilePath], key: str) -> None:
    """Raise an `InputError` if data files belong to a table whose metadata says which are current.

    Each search of object storage is a request. So the search covers only the folders above the
    first and the last file, and those in which the listing showed a folder of metadata.

    Args:
        listed: Everything that was listed to find the data files, hidden or not.
    """
    metadata_folders = {pattern.partition("/")[0] for pattern in _TABLE_FORMATS}
    suspects = (each.parent.parent for each in listed if each.parent.name in metadata_folders)
    for folder in dict.fromkeys([*paths[0].parents, *paths[-1].parents, *suspects]):
        for pattern, (name, function) in _TABLE_FORMATS.items():
            if _has_match(folder, pattern):
                remedy = (
                    f"Read it in a query, with DuckDB's {function}" if function else "Export it"
                )
                raise InputError(
                    f"{key}: {folder} is {name} table, whose files also hold deleted rows. "
                    f"{remedy}."
                )


def _has_match(folder: FilePath, pattern: str) -> bool:
    # An account may be forbidden to list the folders above its own.
    with suppress(OSError, InputError, TransientError):
        return any(folder.glob(pattern))
    return False


def _exists(path: FilePath) -> bool:
    """Return whether a path exists, treating an error from the operating system as "no"."""
    try:
        return path.exists()
    except OSError:
        return False


def files_query(
    connection: sa.Connection,
    monitor: Monitor,
    files: Files,
    key: str,
    table: str | None,
    wanted: RequestedColumns,
) -> str:
    """Return the DuckDB query that reads one table from the source's files.

    The query lists the files that exist at this moment, so that all the queries of a run read
    the same files.

    Args:
        key: The setting to name in error messages.
        table: A file, folder or glob within the source, or None for the whole source.
        wanted: The columns that the monitor needs, as pairs of a setting and a column name.
    """
    paths = files.paths(table, key)
    builder = _FileQueryBuilder(connection, monitor, key, files.partitions(paths, key))
    return (builder.parquet if paths[0].suffix.lower() in PARQUET_SUFFIXES else builder.text)(
        paths, wanted
    )


@dataclass(frozen=True)
class _FileQueryBuilder:
    """Builds the DuckDB query that reads one table from Parquet or delimited text files.

    Attributes:
        key: The setting to name in error messages.
        partitions: The names of the table's Hive partition columns.
    """

    connection: sa.Connection
    monitor: Monitor
    key: str
    partitions: tuple[str, ...]

    def parquet(self, paths: Sequence[FilePath], wanted: RequestedColumns) -> str:
        """Return the query that reads Parquet files as one table.

        Raise an `InputError` if a requested column has incompatible types in different files.
        """
        schemas: dict[tuple[tuple[str, str], ...], FilePath] = {}
        for path in paths:
            with self._errors_naming(path):
                query = f"FROM read_parquet({path_list_literal([path])}, hive_partitioning = false)"
                described = self.connection.exec_driver_sql(f"DESCRIBE {query}")
                schemas.setdefault(tuple((row[0], row[1]) for row in described), path)
        for setting, name in wanted:
            type_groups = {
                _type_group({n.lower(): dtype for n, dtype in schema}.get(name.lower())): path
                for schema, path in schemas.items()
            }
            type_groups.pop('"NULL"', None)
            if len(type_groups) > 1 and not positions_of(name, self.partitions):
                clash = " and ".join(
                    f"{group} in {path}" for group, path in list(type_groups.items())[:2]
                )
                raise InputError(
                    f"{setting}: the files' columns differ: {name!r} is {clash}. Write them alike, "
                    f"or narrow {self.key}."
                )
        table = (
            f"read_parquet({path_list_literal(paths)}, union_by_name = {len(schemas) > 1}, "
            f"hive_partitioning = {bool(self.partitions)})"
        )
        numbered = f"(SELECT row_number() OVER () AS ordinality, * FROM {table})"
        cells = TextCells(numbered, self._fetch_row, lambda row: f"row {row:,}", True)
        texts = {name.lower() for schema in schemas for name, dtype in schema if dtype == "VARCHAR"}
        with self._errors_naming(paths[0] if len(paths) == 1 else paths[0].parent):
            times = {
                quote_identifier(name): self._times(cells, quote_identifier(name), key, name)
                for key, name in wanted
                if key.endswith(TIME_SETTING_SUFFIXES) and name.lower() in texts
            }
        rewritten = ", ".join(f"{sql} AS {name}" for name, sql in times.items() if sql != name)
        return f"SELECT * {rewritten and f'REPLACE ({rewritten}) '}FROM {table}"

    def text(self, paths: Sequence[FilePath], wanted: RequestedColumns) -> str:
        """Return the query that reads delimited text files as one table.

        The files may differ in format, for example in their delimiter or the order of their
        columns.
        """
        wanted = [(key, name) for key, name in wanted if not positions_of(name, self.partitions)]
        paths_by_format: dict[CsvFormat, list[FilePath]] = defaultdict(list)
        for path in paths:
            with self._errors_naming(path):
                paths_by_format[detect_csv_format(path, wanted, may_be_growing=True)].append(path)
        parts = (
            self._query_for_format(csv_format, files, wanted)
            for csv_format, files in paths_by_format.items()
        )
        return " UNION ALL BY NAME ".join(parts)

    def _query_for_format(
        self, csv_format: CsvFormat, paths: list[FilePath], wanted: RequestedColumns
    ) -> str:
        """Return the query that reads delimited text files that all have the same format."""
        header, table = csv_format.header, TextTable(csv_format, paths, self._fetch_row)
        used = list(zip(wanted, map(trimmed_column, header.positions), strict=True))
        with self._errors_naming(paths[0] if len(paths) == 1 else paths[0].parent):
            cells = table.check_rows()
            columns = self._typed_columns(cells, used)
            # The user's suite may refer to columns that the monitor does not use.
            taken = {name.lower() for name in (*columns, *self.partitions, "")}
            for i, heading in enumerate(header.cells if self.monitor.quality.suite else ()):
                if i not in header.positions and (name := heading.strip()).lower() not in taken:
                    is_text = cells.has_labels(trimmed_column(i), NumberFormat())
                    columns[name] = (
                        trimmed_column(i) if is_text else NumberFormat().number(trimmed_column(i))
                    )
                    taken.add(name.lower())
        selected = [f"{sql} AS {quote_identifier(name)}" for name, sql in columns.items()]
        selected += map(quote_identifier, self.partitions)
        return f"SELECT {', '.join(selected)} FROM {table.data_rows(hive=bool(self.partitions))}"

    def _typed_columns(
        self, cells: TextCells, used: Sequence[tuple[tuple[str, str], str]]
    ) -> dict[str, str]:
        """Return SQL for each column that the monitor uses, parsing numeric columns as numbers.

        Each item of `used` is ((setting, column name), SQL for the column's text).
        """
        numeric = {cell: name for (key, name), cell in used if not key.endswith(_TEXT_SETTINGS)}
        remedy = "Write its numbers without a thousands mark, in a file separated by commas."
        formats = dict(zip(numeric, cells.detect_formats(numeric, None, remedy), strict=True))
        features = {cell for (key, _), cell in used if key == "features"}
        scores = {cell for (key, _), cell in used if key in _SCORE_SETTINGS}
        columns = {name: cell for (_, name), cell in used}
        for cell, number_format in formats.items():
            in_percent = self.monitor.predictions.scale == "percent" and cell in scores
            number = number_format.number(cell)
            mostly_numeric_query = f"SELECT 2 * count({number}) > count(*) FROM {cells.table}"
            if cell not in features:
                columns[numeric[cell]] = cells.values(cell, number_format, in_percent=in_percent)
            elif (
                not number_format.decimal_mark
                or self._fetch_row(f"{mostly_numeric_query} WHERE {is_present(cell)}")[0]
            ):
                columns[numeric[cell]] = number
        for (key, name), cell in used:
            if key.endswith(TIME_SETTING_SUFFIXES):
                columns[name] = self._times(cells, cell, key, name)
        return columns

    def _times(self, cells: TextCells, column: str, key: str, name: str) -> str:
        """Return SQL that rewrites the text of the time column that the setting `key` names."""
        section = key.partition(".")[0]
        given = getattr(self.monitor, section).time_format
        return as_iso_text(cells, column, name, given, f"{section}.time_format")

    def _fetch_row(self, query: str) -> Sequence[Any]:
        return self.connection.exec_driver_sql(query).one()

    @contextmanager
    def _errors_naming(self, path: FilePath) -> Iterator[None]:
        """Re-raise input and parsing errors as an `InputError` naming the setting and `path`."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.key}: {path}: {error}") from None
        except exc.DBAPIError as error:
            if type(error.orig).__name__ in ("InterruptException", "OutOfMemoryException"):
                raise
            raise InputError(f"{self.key}: {path}: {describe_parse_error(error, path)}") from None


def _type_group(column_type: str | None) -> str:
    """Return the name of the group of compatible types to which a DuckDB column type belongs.

    Types in one group, such as all the numeric types, can be combined without changing their
    meaning. A missing column, given as None, has the group "absent".
    """
    if column_type is None:
        return "absent"
    return (
        "a number"
        if re.fullmatch(_NUMERIC_TYPES, column_type)
        else re.sub(r"_[MN]?S$", "", column_type)
    )
