"""The report's file. This module is cheap to import."""

import os
import shutil
from pathlib import Path
from uuid import uuid4

from prefect_calibration.errors import InputError


def has_stamp(path: Path, stamp: str) -> bool:
    """Whether the file is a report that was made from what `stamp` names."""
    try:
        with path.open("rb") as file:
            return f'<meta name="stamp" content="{stamp}">'.encode() in file.read(1000)
    except OSError:
        return False


def is_foreign(path: Path) -> bool:
    """Whether something that is not a report has this name."""
    try:
        with path.open("rb") as file:
            return b'<meta name="stamp"' not in file.read(1000)
    except OSError:
        return path.is_dir()


def require_html(path: Path) -> None:
    """A slip of the hand must not overwrite the data, the store or the monitor."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"report: {path} is not a file that ends in .html. Choose one that is.")


def save(html: str, path: Path) -> None:
    """Replace the file in one step, so that a reader never sees half of it."""
    require_html(path)
    target = path.resolve()
    draft = target.with_name(f".{uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding="utf-8", errors="replace") as file:
                if target.is_file():
                    shutil.copymode(target, draft)
                file.write(html)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"report: cannot write {path}: {error.strerror}.") from None
