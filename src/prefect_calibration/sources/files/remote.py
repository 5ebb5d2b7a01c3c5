"""Gives a file in object storage the methods of a local path, so that the same code reads both."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from glob import escape
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any

from prefect_calibration.core.embedded_duckdb import sql_literal

ADDRESS = re.compile(r"((?:s3[an]?|r2|gs|gcs|az|azure|abfss|https?)://[^/?]*)([^?]*)(.*)", re.I)
"""Splits an address into its scheme and bucket, its path, and its query string."""

RowFetcher = Callable[[str], Sequence[Sequence[Any]]]
"""A function that runs an SQL query in DuckDB, and returns the rows."""


@dataclass(frozen=True, order=True)
class RemotePath:
    """A path in object storage or on a web server, which DuckDB lists and reads.

    Attributes:
        root: The scheme and the bucket or host, such as `s3://lake`.
        options: The address's query string, which may hold a secret.
        is_listed: Whether the path came from a listing, and so is known to be a file.
    """

    root: str
    path: PurePosixPath
    options: str = field(repr=False, compare=False)
    fetch: RowFetcher = field(repr=False, compare=False)
    is_listed: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, address: str, fetch: RowFetcher) -> "RemotePath":
        match = ADDRESS.match(address)
        assert match
        return cls(match[1], PurePosixPath("/", match[2]), match[3], fetch)

    def __str__(self) -> str:
        """Return the address without its credentials and query string, so that it can be shown."""
        return f"{re.sub('(?<=://).*@', '', self.root)}{self.path}"

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, path=self.path / name, is_listed=False)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def parts(self) -> tuple[str, ...]:
        return self.path.parts

    @property
    def parent(self) -> "RemotePath":
        return replace(self, path=self.path.parent, is_listed=False)

    @property
    def parents(self) -> list["RemotePath"]:
        return [replace(self, path=each, is_listed=False) for each in self.path.parents]

    @property
    def is_web_address(self) -> bool:
        """Whether the path is on a web server, which cannot list its files."""
        return self.root.lower().startswith("http")

    def address(self, pattern: str = "") -> str:
        """Return the address to give to DuckDB, optionally followed by a glob pattern."""
        path = str(self.path) if self.is_web_address else escape(str(self.path))
        return f"{self.root}{PurePosixPath(path, pattern)}{self.options}"

    def glob(self, pattern: str) -> list["RemotePath"]:
        """Return the files that match a pattern, and the files within the folders that do."""
        return self._list(pattern) + ([] if "**" in pattern else self._list(f"{pattern}/**"))

    def rglob(self, pattern: str) -> list["RemotePath"]:
        return self._list(f"**/{pattern}")

    def iterdir(self) -> list["RemotePath"]:
        depth = len(self.parts)
        children = {each.parts[depth]: len(each.parts) == depth + 1 for each in self.rglob("*")}
        return [replace(self / name, is_listed=is_file) for name, is_file in children.items()]

    def is_file(self) -> bool:
        # Object storage has no folders, so a name without an extension is taken for a prefix.
        return self.is_listed or self.is_web_address or bool(self.suffix and self._siblings())

    def is_dir(self) -> bool:
        return not self.is_file()

    def exists(self) -> bool:
        return self.is_file() or bool(self._list("**"))

    def open(self, mode: str) -> BytesIO:
        """Download the whole file, and return its content for reading."""
        ((content,),) = self.fetch(f"SELECT content FROM read_blob({sql_literal(self.address())})")
        return BytesIO(content)

    def _siblings(self) -> list["RemotePath"]:
        """Return a list with this file if it exists. DuckDB checks that only for a pattern."""
        found = self.parent._list(escape(self.name) + "*")
        return [each for each in found if each == self]

    def _list(self, pattern: str) -> list["RemotePath"]:
        if self.is_web_address:
            return []
        rows = self.fetch(f"SELECT file FROM glob({sql_literal(self.address(pattern))})")
        paths = (address.removesuffix(self.options).split("/", 3)[3] for (address,) in rows)
        return [replace(self, path=PurePosixPath("/", each), is_listed=True) for each in paths]


FilePath = Path | RemotePath
