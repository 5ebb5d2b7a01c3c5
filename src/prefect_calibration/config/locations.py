"""Finds a monitor's settings in a file or a Prefect block, and merges those that it extends.

The location of a monitor is a `Path`. The path `calibration-monitor/NAME` stands for a block.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from prefect_calibration.config.file import (
    MAX_BYTES,
    expand_variables,
    parse_public_settings,
    parse_readable_settings,
    parse_settings,
)
from prefect_calibration.config.values import expand_env_vars, expand_home
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.server.blocks import MONITOR_BLOCK_TYPE, block_fields

MAX_EXTENDED = 10
"""The length of the longest chain of files that a monitor may extend."""
PATH_SETTINGS = ("source", "store", "report", "reference.file", "quality.suite")
"""The settings that may hold a relative path."""
_LIST_SETTINGS = ("alerts", "exclude")
"""The settings that are lists, even if their only entry is written as a plain mapping."""


class Document(NamedTuple):
    """Holds the settings that one file or block contains, as they are written."""

    location: Path
    settings: dict[str, Any]

    @property
    def folder(self) -> Path:
        """The folder that holds the file. For a block, it is the working directory."""
        # Symbolic links are not resolved, so that repointing one does not move the store.
        return Path.cwd() if is_block(self.location) else self.location.absolute().parent

    @property
    def base(self) -> Path | None:
        """The location that the setting `extends` names, or None if it is not set."""
        if (given := self.settings.get("extends")) is None:
            return None
        if not isinstance(given, str) or not given.strip():
            raise InputError("extends: give the path of one file, or calibration-monitor/NAME.")
        path = expand_home(Path(expand_env_vars(given, "extends")))
        return path if is_block(path) or is_block(self.location) else self.location.parent / path


class MergedSettings(NamedTuple):
    """Holds a monitor's own settings merged with those that it extends.

    Attributes:
        values: The settings, with `folder` as an absolute path.
        folders: For each of `PATH_SETTINGS` that is set, the folder in which its path starts.
    """

    values: dict[str, Any]
    folders: dict[str, Path]


def is_block(location: Path) -> bool:
    """Return whether a location names a block. An existing file of that name takes precedence."""
    pattern = f"{MONITOR_BLOCK_TYPE}/[a-z0-9-]+"
    return bool(re.fullmatch(pattern, location.as_posix())) and not location.exists()


def absolute(location: Path) -> Path:
    """Return the absolute path of a file, or the name of a block unchanged."""
    return location if is_block(location) else location.absolute()


def read_documents(location: Path) -> list[Document]:
    """Read a monitor's file or block, followed by each one that it extends."""
    return with_bases(_read_document(location))


def with_bases(document: Document) -> list[Document]:
    """Return a document followed by each one that it extends, directly or through others.

    Raises:
        InputError: If one of them is missing or invalid, or they extend each other in a cycle.
    """
    chain = [document]
    while True:
        with naming(chain[-1].location):
            if (base := chain[-1].base) is None:
                return chain
        with naming(document.location), naming("extends"):
            if _identity(base) in (_identity(each.location) for each in chain):
                cycle = " extends ".join(map(str, [*(each.location for each in chain), base]))
                raise InputError(f"there is a cycle: {cycle}. Remove one of these links.")
            if len(chain) > MAX_EXTENDED:
                raise InputError(f"a monitor may extend a chain of at most {MAX_EXTENDED} files.")
            chain.append(_read_document(base))


def merge(chain: list[Document]) -> MergedSettings:
    """Merge a monitor's document with those that it extends, which follow it in `chain`.

    Mappings merge, and lists and other values replace what is inherited. The name is never
    inherited, because two monitors with one name would overwrite each other's results.
    """
    values: dict[str, Any] = {}
    folders: dict[str, Path] = {}
    chosen_folder = None
    for document in reversed(chain):
        if "folder" in document.settings:
            given = expand_variables(document.settings["folder"], "folder")
            chosen_folder = given and document.folder / expand_home(Path(str(given)))
        folder = chosen_folder or document.folder
        folders |= {key: folder for key in PATH_SETTINGS if _is_set(document.settings, key)}
        replaced = {"name", *(key for key in _LIST_SETTINGS if key in document.settings)}
        inherited = {key: value for key, value in values.items() if key not in replaced}
        values = _merged(inherited, document.settings) | {"extends": None, "folder": folder}
    return MergedSettings(
        values, {key: each for key, each in folders.items() if _is_set(values, key)}
    )


def refuse_shared_report(chain: list[Document]) -> None:
    """Raise an error if a monitor inherits one report file, which its siblings would overwrite."""
    writer = next((each for each in chain if "report" in each.settings), chain[0])
    report = writer.settings.get("report")
    file = report.get("path") if isinstance(report, dict) else report
    if writer is not chain[0] and str(file).lower().endswith((".html", ".htm")):
        raise InputError(
            f"report: every monitor that extends {writer.location} would write the same file. Name "
            "a folder there, as in `report: reports/`, or a storage block without a path."
        )


def _merged(inherited: Any, own: Any) -> Any:
    if not (isinstance(inherited, dict) and isinstance(own, dict)):
        return own
    return inherited | {key: _merged(inherited.get(key), value) for key, value in own.items()}


def _is_set(settings: Any, dotted_key: str) -> bool:
    for key in dotted_key.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings is not None


def recover_settings(location: Path, keys: Collection[str]) -> MergedSettings:
    """Return as many of the settings in `keys` as can be recovered from a broken monitor.

    A setting that cannot be parsed is left out. A setting whose value is unknown is None. That is
    so if it uses an unset environment variable, or may be in an extended file that is unreadable.
    """
    chain, base = [Document(location, {})], None
    unknown = dict.fromkeys(keys)
    with suppress(CalibrationError):
        chain = [_read_leniently(location)]
        while (base := chain[-1].base) and len(chain) <= MAX_EXTENDED:
            chain.append(_read_leniently(base))
        unknown = unknown if base else {}
    try:
        merged = merge(chain)
    except InputError:
        # The folder is unknown, so a store at a relative path cannot be found.
        merged = merge([each._replace(settings=each.settings | {"folder": None}) for each in chain])
        merged.values["store"] = None
    recovered = unknown
    for key in merged.values.keys() & keys:
        try:
            recovered |= expand_variables({key: merged.values[key]})
        except InputError:
            recovered[key] = None
    return merged._replace(values=recovered)


def find_monitors(given: Iterable[str | Path]) -> list[Path]:
    """Return the locations of the monitors in a list of files, folders and blocks.

    A folder stands for the YAML files that it holds directly. A file of shared settings is left
    out. That is a file without a name, which another of the monitors extends.
    """
    locations: list[Path] = []
    for path in map(Path, given):
        locations += _yaml_files_in(path) if path.is_dir() else [path]
    locations = list({absolute(each): each for each in locations}.values())
    if len(locations) < 2:
        return locations
    nameless, extended = set(), set()
    for location in locations:
        with suppress(CalibrationError):
            document = _read_leniently(location)
            nameless |= set() if document.settings.get("name") else {_identity(location)}
            extended |= {_identity(base)} if (base := document.base) else set()
    monitors = [each for each in locations if _identity(each) not in nameless & extended]
    return monitors or locations


def _yaml_files_in(folder: Path) -> list[Path]:
    files = sorted(
        each for each in folder.glob("[!.]*") if each.suffix.lower() in (".yml", ".yaml")
    )
    if not files:
        raise InputError(f"{folder}: this folder holds no file that ends in .yml or .yaml.")
    return files


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Put the name of a file or a setting before the text of any `InputError` in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def _identity(location: Path) -> str:
    """Return a text that is the same for all the paths that lead to one file or block."""
    return os.path.realpath(location)


def _read_document(location: Path) -> Document:
    parse = parse_public_settings if is_block(location) else parse_settings
    with naming(location):
        return Document(location, parse(_read_bytes(location)))


def _read_leniently(location: Path) -> Document:
    return Document(location, parse_readable_settings(_read_bytes(location)))


def _read_bytes(location: Path) -> bytes:
    """Return the YAML in a file or a block, cut off one byte past the limit on its size."""
    if is_block(location):
        return str(block_fields(location.as_posix()).get("settings") or "").encode()
    try:
        with location.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}.") from None
