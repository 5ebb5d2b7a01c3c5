"""Checks and writes report files. It imports no charting library, so it loads quickly."""

import os
import shutil
from pathlib import Path
from uuid import uuid4

from prefect_calibration.errors import InputError
from prefect_calibration.server.blocks import BlockPath

ReportPath = Path | BlockPath
"""A file or folder on a disk, or in a Prefect storage block."""
DEFAULT_SITE_FOLDER = "calibration-site"
_HEAD_BYTES = 1000


def has_content_hash(path: ReportPath, content_hash: str) -> bool:
    """Return whether the file is a report that was built from inputs with the given hash.

    Each report embeds a hash of its inputs, so a match means that the report is up to date.
    """
    try:
        return f'<meta name="stamp" content="{content_hash}">'.encode() in _read_head(path)
    except OSError:
        return False


def holds_non_report(path: ReportPath) -> bool:
    """Return whether the path is a directory, or a file that is not a report from this package."""
    try:
        return b'<meta name="stamp"' not in _read_head(path)
    except OSError:
        return path.is_dir()


def _read_head(path: ReportPath) -> bytes:
    if isinstance(path, BlockPath):
        return path.read_bytes()[:_HEAD_BYTES]
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def require_html(path: ReportPath) -> None:
    """Raise `InputError` if the path is a directory, or does not end in .html or .htm.

    This keeps a mistyped path from overwriting the data, the store or the monitor's settings.
    """
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"report: {path} is not a file that ends in .html. Choose one that is.")


def save(html: str, path: ReportPath) -> None:
    """Write a report. On a disk the write is atomic, so that nobody reads half of a file."""
    require_html(path)
    if isinstance(path, BlockPath):
        path.write_bytes(html.encode(errors="replace"))
        return
    target = path.resolve()
    temporary = target.with_name(f".{uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("w", encoding="utf-8", errors="replace") as file:
                if target.is_file():
                    shutil.copymode(target, temporary)
                file.write(html)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"report: cannot write {path}: {error.strerror}.") from None
