"""Reads Prefect blocks, and reads and writes files through storage blocks."""

import asyncio
import inspect
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.server.client import api_client

MONITOR_BLOCK_TYPE = "calibration-monitor"
"""The slug of the type of block that holds a monitor's settings."""

_BUCKET_URLS = {
    "s3-bucket": "s3://{0.bucket_name}/{0.bucket_folder}",
    "gcs-bucket": "gs://{0.bucket}/{0.bucket_folder}",
}


def block_fields(name: str) -> dict[str, Any]:
    """Fetch the fields of the block `type-slug/name`, including its secrets.

    They are read as plain data, so that the package that defines the block need not be installed.
    """
    slug, _, own_name = name.partition("/")
    with api_client() as client:
        from prefect.exceptions import ObjectNotFound

        try:
            return client.read_block_document_by_name(own_name, slug, include_secrets=True).data
        except ObjectNotFound:
            raise InputError(
                f"the Prefect server has no block {name}. `prefect block ls` lists those that it "
                "has."
            ) from None


def load_block(name: str) -> Any:
    """Load the block `type-slug/name` as an instance of its own class."""
    try:
        with api_client():
            from prefect.blocks.core import Block

            return result_of(Block.load(name))
    except ValueError:
        raise InputError(
            "the Prefect server has no usable block of this name. Give it as type/name, the "
            "slug that `prefect block ls` shows."
        ) from None
    except KeyError:
        raise InputError("the package that defines this type of block is not installed.") from None


def result_of(call: Any) -> Any:
    """Return the result of a call to a block's method, which may be synchronous or not."""
    return asyncio.run(call) if inspect.iscoroutine(call) else call


class StorageBlock:
    """A Prefect block that stores files, such as an S3 bucket. It is loaded on first use."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def block(self) -> Any:
        try:
            block = load_block(self.name)
        except InputError as error:
            raise InputError(f"report: {self.name}: {error}") from None
        if not hasattr(block, "write_path"):
            raise InputError(
                f"report: {self.name} is not a storage block. Name one that can write files, such "
                "as a remote-file-system, s3-bucket or gcs-bucket block."
            )
        return block


@dataclass(frozen=True)
class BlockPath:
    """The path of a file or folder in a storage block. Its members are named as `Path`'s are."""

    storage: StorageBlock
    path: PurePosixPath

    def __str__(self) -> str:
        return f"{self.path} in {self.storage.name}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix

    def with_stem(self, stem: str) -> Self:
        return replace(self, path=self.path.with_stem(stem))

    def is_dir(self) -> bool:
        """Return False, because a block cannot be asked, and object stores have no folders."""
        return False

    def read_bytes(self) -> bytes:
        """Return the file's contents, or raise an `OSError` if it cannot be read."""
        block = self.storage.block
        try:
            return bytes(result_of(block.read_path(str(self.path))))
        except Exception as error:
            # Each type of block has its own error for a missing file.
            raise OSError from error

    def write_bytes(self, content: bytes) -> None:
        block = self.storage.block
        try:
            result_of(block.write_path(str(self.path), content))
        except Exception as error:
            # The text of the error may contain the block's credentials.
            raise CalibrationError(
                f"report: cannot write {self} ({type(error).__name__}). Check the block's address "
                "and credentials, and that the package for its type of storage is installed."
            ) from None

    def as_uri(self) -> str:
        """Return the file's URL without credentials, or "" if the type of block has no URLs."""
        block = self.storage.block
        slug, base = block.get_block_type_slug(), str(getattr(block, "basepath", None) or "")
        if slug == "local-file-system":
            return (Path(base).expanduser().absolute() / self.path).as_uri()
        base = _BUCKET_URLS[slug].format(block) if slug in _BUCKET_URLS else base
        base = re.sub(r"(?<=://)[^/]*:[^/]*@|\?.*", "", base)
        return f"{base.rstrip('/')}/{self.path}" if "://" in base else ""
