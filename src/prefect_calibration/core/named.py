"""Columns that a caller gives by name."""

from collections.abc import Mapping
from typing import Any


def has_names(given: Any) -> bool:
    """Whether it is a mapping or a data frame."""
    return isinstance(given, Mapping) or hasattr(given, "columns")


def by_name(given: Any, unnamed: str = "") -> dict[str, Any]:
    """Those of a mapping or a data frame. A single column goes by its own name, or `unnamed`.

    >>> by_name({1: [0.2]}), by_name([0.2], "challenger"), by_name(None)
    ({'1': [0.2]}, {'challenger': [0.2]}, {})
    """
    if has_names(given):
        return {str(key): given[key] for key in getattr(given, "columns", given)}
    return {} if given is None else {str(getattr(given, "name", None) or unnamed): given}
