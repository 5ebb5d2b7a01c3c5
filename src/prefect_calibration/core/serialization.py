"""Converts the package's records to and from JSON-compatible values, and computes hashes."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime
from functools import cache
from typing import Annotated, Any, TypeVar

T = TypeVar("T")


class _UtcSerializer:
    """Tells Pydantic to serialise a naive datetime as ISO text that ends in `Z`.

    Pydantic's own `PlainSerializer` could do this, but would have to be imported with this module.
    This class imports it on first use, so that `measure` can run without importing Pydantic.
    """

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import PlainSerializer

        serializer = PlainSerializer(lambda moment: moment.isoformat() + "Z")
        return serializer.__get_pydantic_core_schema__(source, handler)


UtcDatetime = Annotated[datetime, _UtcSerializer()]
"""A naive datetime whose value is in UTC."""


def _new_adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


_adapter: Callable[[Any], Any] = cache(_new_adapter)


def to_plain(record: Any, exclude: Any = None) -> Any:
    """Convert a dataclass to JSON-compatible dictionaries and lists, with dates as ISO text."""
    return _adapter(type(record)).dump_python(record, mode="json", exclude=exclude)


def from_plain(kind: type[T], plain: Any) -> T:
    """Build an instance of the class `kind` from `to_plain` output, ignoring unknown keys."""
    record: T = _adapter(kind).validate_python(plain)
    return record


def short_hash(value: object, length: int = 16) -> str:
    """Return a truncated SHA-256 hex hash of a string, or of any other value's `repr`.

    Stores contain these hashes, so the method must never change.
    """
    text = value if isinstance(value, str) else repr(value)
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:length]


def content_hash(value: object) -> str:
    """Return a hash of a value's full contents, including nested dataclasses and containers.

    Hashing the value's `repr` would miss changes, because result classes shorten and round theirs.

    >>> from prefect_calibration.core.panel import Estimate
    >>> content_hash([Estimate(0.123456)]) == content_hash([Estimate(0.123457)])
    False
    """
    return short_hash(_expand(value), 32)


def _expand(value: object) -> object:
    if is_dataclass(value):
        # Fields that are left out of the default repr are bulky, and follow from the others.
        return [_expand(getattr(value, each.name)) for each in fields(value) if each.repr]
    if isinstance(value, Mapping):
        return [(key, _expand(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_expand(item) for item in value]
    return value


def slug(name: str) -> str:
    """Convert a monitor's name to a valid Prefect key, of lower-case letters, digits and hyphens.

    A name that has to change gets a hash as a suffix, so that different names stay different.

    >>> slug("covid-test"), slug("Sepsis / ICU")
    ('covid-test', 'sepsis-icu-ccc98bd8')
    """
    plain = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
    if plain == name:
        return name
    return f"{plain}-{short_hash(name, 8)}".lstrip("-")
