"""Records to and from the types of JSON."""

import hashlib
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import PlainSerializer, TypeAdapter

T = TypeVar("T")
Moment = Annotated[datetime, PlainSerializer(lambda moment: moment.isoformat() + "Z")]
"""A time in UTC, held without a zone."""

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def to_plain(record: Any, exclude: Any = None) -> Any:
    """A dataclass as dictionaries and lists, with dates as ISO text."""
    return _adapter(type(record)).dump_python(record, mode="json", exclude=exclude)


def from_plain(kind: type[T], plain: Any) -> T:
    """The inverse of `to_plain`. Keys that `kind` lacks are ignored."""
    record: T = _adapter(kind).validate_python(plain)
    return record


def digest(value: object, length: int = 16) -> str:
    """It changes whenever the value's `repr` does."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]
