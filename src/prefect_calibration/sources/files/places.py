"""Which files a source and its `table` name."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prefect_calibration.config.values import from_home
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.sources.files.text import PARQUET

DATA_FILE = re.compile(r"\.(parquet|pq|csv|tsv|txt)(\.gz)?$", re.I)
_REMOTE = re.compile(r"(s3[an]?|r2|gs|gcs|az|azure|abfss|https?)://", re.I)


@dataclass(frozen=True)
class Files:
    """`source`: a file, a folder, a glob, or the address of one of these in object storage."""

    place: str

    @classmethod
    def named(cls, source: str, folder: Path) -> "Files | None":
        """None if `source` is a database's URL."""
        if _REMOTE.match(source):
            return cls(source)
        if "://" in source:
            return None
        path = folder / from_home(Path(source))
        # Other text may be a mistyped URL, with a password in it.
        if not (DATA_FILE.search(source) or source.endswith(("/", ".duckdb")) or _exists(path)):
            raise InputError(
                f"source: this is no file or folder in {folder}, and no database URL such as "
                "postgresql://user:password@host/database or sqlite:///file.db."
            )
        if not (_exists(path) or "*" in source):
            raise InputError(f"source: there is no file or folder {path}.")
        return cls(str(path))

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.place) if self.is_remote else self.place

    @property
    def is_remote(self) -> bool:
        return bool(_REMOTE.match(self.place))

    @property
    def database(self) -> str | None:
        """The database whose own file this is, if any."""
        start = b""
        with suppress(OSError), Path(self.place).open("rb") as file:
            start = file.read(16)
        return (
            "sqlite"
            if start == b"SQLite format 3\0"
            else "duckdb"
            if start[8:12] == b"DUCK"
            else None
        )

    @property
    def folder(self) -> Path:
        """Where `table` starts, and the paths in a `query`."""
        path = Path(self.place)
        return next(each for each in (path, *path.parents) if each.is_dir())

    def tables(self) -> list[str]:
        """What `table` may be, short of a glob."""
        inside = sorted(path for path in self.folder.iterdir() if path.name[0] not in "._")
        return [path.name for path in inside if path.is_dir() or DATA_FILE.search(path.name)]

    def paths(self, table: str | None, key: str) -> list[Path]:
        folder = self.folder
        pattern = table or str(Path(self.place).relative_to(folder))
        if Path(pattern).is_absolute():
            folder = Path(Path(pattern).anchor)
            pattern = str(Path(pattern).relative_to(folder))
        if _exists(folder / pattern):
            found = [folder / pattern]
        else:
            found = [*folder.glob(pattern)] or [
                folder / name for name in self.tables() if DATA_FILE.sub("", name) == pattern
            ]
        is_exact = found == [folder / pattern] and found[0].is_file()
        paths = found if is_exact else sorted({f for path in found for f in _inside(path, folder)})
        if not paths:
            names = self.tables()
            near = suggest(
                pattern, names if "." in pattern else (DATA_FILE.sub("", n) for n in names)
            )
            raise InputError(
                f"{key}: no Parquet or CSV file in {folder} matches {pattern!r}. {near}"
            )
        if len({path.suffix.lower() in PARQUET for path in paths}) > 1:
            raise InputError(
                f"{key}: {pattern!r} has both Parquet and text files. Choose with a glob such as "
                "'**/*.parquet'."
            )
        if any((parent / "_delta_log").is_dir() for parent in paths[0].parents):
            raise InputError(
                f"{key}: {pattern!r} is a Delta table, whose files also hold deleted rows. Read it "
                "in a query, with DuckDB's delta_scan."
            )
        return paths

    def partitions(self, paths: Sequence[Path], key: str) -> tuple[str, ...]:
        """The columns that Hive's folder names hold, as in `site=north/`."""
        above = set(self.folder.parts)
        found = {
            tuple(
                p.partition("=")[0] for p in path.parent.parts if "=" in p and p not in above
            ): path
            for path in paths
        }
        if len(found) > 1:
            one, other, *_ = found.values()
            raise InputError(f"{key}: {one} and {other} are not partitioned by the same columns.")
        return next(iter(found))


def refuse_two_meanings(query: str, folder: Path, key: str) -> None:
    """DuckDB looks for a query's files in the working directory before it looks in `folder`."""
    here = Path.cwd()
    for _, name in re.findall(r"""(['"])(.*?)\1""", query):
        is_path = DATA_FILE.search(name) or "/*" in name
        if is_path and (meant := _matches(folder, name)) and _matches(here, name) - meant:
            raise InputError(
                f"{key}: {name!r} is both in {folder} and in the working directory, {here}, "
                "whose file would be read. Write the whole path in the query."
            )


def _matches(folder: Path, pattern: str) -> set[Path]:
    """Empty for a whole path, or for text that is no pattern."""
    try:
        return {path.resolve() for path in folder.glob(pattern)}
    except (NotImplementedError, ValueError, OSError):
        return set()


def _inside(path: Path, folder: Path) -> Iterator[Path]:
    """Writers keep unfinished files and their own notes under names that start with . or _"""
    for file in path.rglob("*") if path.is_dir() else [path]:
        is_hidden = any(
            part[0] in "._" and part != ".." and "=" not in part
            for part in file.relative_to(folder).parts
        )
        if not is_hidden and DATA_FILE.search(file.name) and file.is_file():
            yield file


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False
