"""A monitor's tables where the source is a file or a folder: for each, a query for DuckDB."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

from prefect_calibration.config import Monitor
from prefect_calibration.core.embedded import literal, quoted
from prefect_calibration.errors import InputError
from prefect_calibration.sources.files.cells import Cells, Notation, is_present, trimmed
from prefect_calibration.sources.files.header import Wanted, positions_of
from prefect_calibration.sources.files.places import DATA_FILE, Files
from prefect_calibration.sources.files.text import (
    PARQUET,
    Form,
    TextTable,
    find_form,
    listed,
    parsing_fault,
)

_STAY_TEXT = ("id", "person", "time", "recorded", "followed_until", "version", "segments")
"""The ends of the settings whose columns are not read as numbers."""
_SCORES = ("predictions.value", "predictions.challengers")
_ALIKE = r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*"


def files_query(
    connection: sa.Connection,
    monitor: Monitor,
    files: Files,
    key: str,
    table: str | None,
    wanted: Wanted,
) -> str:
    """Of the files that there are now, so that all of a run's queries read the same ones."""
    if files.is_remote:
        address = f"{files.place.rstrip('/')}/{table}" if table else files.place
        if not (suffix := DATA_FILE.search(address.partition("?")[0])):
            address = f"{address.rstrip('/')}/**/*.parquet"
        reader = "read_csv" if suffix and suffix[0].lower() not in PARQUET else "read_parquet"
        return f"SELECT * FROM {reader}({literal(address)}, union_by_name = true)"
    paths = files.paths(table, key)
    reading = _Reader(connection, monitor, key, files.partitions(paths, key))
    return (reading.parquet if paths[0].suffix.lower() in PARQUET else reading.text)(paths, wanted)


@dataclass(frozen=True)
class _Reader:
    connection: sa.Connection
    monitor: Monitor
    key: str
    partitions: tuple[str, ...]

    def parquet(self, paths: Sequence[Path], wanted: Wanted) -> str:
        schemas: dict[tuple[tuple[str, str], ...], Path] = {}
        for path in paths:
            with self._about(path):
                nothing = f"FROM read_parquet({listed([path])}, hive_partitioning = false)"
                described = self.connection.exec_driver_sql(f"DESCRIBE {nothing}")
                schemas.setdefault(tuple((row[0], row[1]) for row in described), path)
        for setting, name in wanted:
            sorts = {
                _sort({n.lower(): holds for n, holds in schema}.get(name.lower())): path
                for schema, path in schemas.items()
            }
            sorts.pop('"NULL"', None)
            if len(sorts) > 1 and not positions_of(name, self.partitions):
                both = " and ".join(f"{sort} in {path}" for sort, path in list(sorts.items())[:2])
                raise InputError(
                    f"{setting}: the files' columns differ: {name!r} is {both}. Write them alike, "
                    f"or narrow {self.key}."
                )
        return (
            f"SELECT * FROM read_parquet({listed(paths)}, union_by_name = {len(schemas) > 1}, "
            f"hive_partitioning = {bool(self.partitions)})"
        )

    def text(self, paths: Sequence[Path], wanted: Wanted) -> str:
        wanted = [(key, name) for key, name in wanted if not positions_of(name, self.partitions)]
        forms: dict[Form, list[Path]] = defaultdict(list)
        for path in paths:
            with self._about(path):
                forms[find_form(path, wanted, may_be_growing=True)].append(path)
        parts = (self._of_one_form(form, some, wanted) for form, some in forms.items())
        return " UNION ALL BY NAME ".join(parts)

    def _of_one_form(self, form: Form, paths: list[Path], wanted: Wanted) -> str:
        header, table = form.header, TextTable(form, paths, self._ask)
        used = list(zip(wanted, map(trimmed, header.positions), strict=True))
        with self._about(paths[0] if len(paths) == 1 else paths[0].parent):
            cells = table.checked()
            columns = self._columns(cells, used)
            # The other columns are for the user's suite.
            taken = {name.lower() for name in (*columns, *self.partitions, "")}
            for i, heading in enumerate(header.cells if self.monitor.quality.suite else ()):
                if i not in header.positions and (name := heading.strip()).lower() not in taken:
                    is_text = cells.has_labels(trimmed(i), Notation())
                    columns[name] = trimmed(i) if is_text else Notation().number(trimmed(i))
                    taken.add(name.lower())
        chosen = [f"{sql} AS {quoted(name)}" for name, sql in columns.items()]
        chosen += map(quoted, self.partitions)
        return f"SELECT {', '.join(chosen)} FROM {table.cases(hive=bool(self.partitions))}"

    def _columns(self, cells: Cells, used: Sequence[tuple[tuple[str, str], str]]) -> dict[str, str]:
        """SQL for each column that the monitor names, typed as a database would have it."""
        numeric = {cell: name for (key, name), cell in used if not key.endswith(_STAY_TEXT)}
        cure = "Write its numbers without a thousands mark, in a file separated by commas."
        notations = dict(zip(numeric, cells.notations(numeric, None, cure), strict=True))
        features = {cell for (key, _), cell in used if key == "features"}
        scores = {cell for (key, _), cell in used if key in _SCORES}
        columns = {name: cell for (_, name), cell in used}
        for cell, notation in notations.items():
            in_percent = self.monitor.predictions.scale == "percent" and cell in scores
            number = notation.number(cell)
            is_mostly = f"SELECT 2 * count({number}) > count(*) FROM {cells.table}"
            if cell not in features:
                columns[numeric[cell]] = cells.values(cell, notation, in_percent=in_percent)
            elif not notation.mark or self._ask(f"{is_mostly} WHERE {is_present(cell)}")[0]:
                columns[numeric[cell]] = number
        return columns

    def _ask(self, query: str) -> Sequence[Any]:
        return self.connection.exec_driver_sql(query).one()

    @contextmanager
    def _about(self, path: Path) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.key}: {path}: {error}") from None
        except exc.DBAPIError as error:
            if type(error.orig).__name__ in ("InterruptException", "OutOfMemoryException"):
                raise
            raise InputError(f"{self.key}: {path}: {parsing_fault(error, path)}") from None


def _sort(holds: str | None) -> str:
    """Types of one sort are widened to each other without loss of meaning."""
    if holds is None:
        return "absent"
    return "a number" if re.fullmatch(_ALIKE, holds) else re.sub(r"_[MN]?S$", "", holds)
