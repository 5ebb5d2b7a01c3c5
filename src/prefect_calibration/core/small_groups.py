"""Holds the size below which a group of people is too small to describe in a report or alert.

A monitor chooses the size with `privacy.min_group`. Every chart and table depends on it, so it is
set once around the code that writes an output, and not passed from call to call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prefect_calibration.core.series import MIN_GROUP_SIZE

_min_group = ContextVar("min_group", default=MIN_GROUP_SIZE)


@contextmanager
def using_min_group(size: int) -> Iterator[None]:
    """Treat groups of fewer than `size` people as small, inside the `with` block."""
    token = _min_group.set(size)
    try:
        yield
    finally:
        _min_group.reset(token)


def min_group() -> int:
    """Return the smallest number of people whose figures may be shown."""
    return _min_group.get()


def is_small(people: float) -> bool:
    """Return whether a count of people is above zero, but too low to be shown."""
    return 0 < people < min_group()


def too_few() -> str:
    """Return the words for a small group, which name the setting that defines it.

    >>> too_few()
    'fewer than 10 people (privacy.min_group)'
    """
    return f"fewer than {min_group():,} people (privacy.min_group)"


def small_group_note(template: str) -> str:
    """Return a note on how small groups are treated, or "" if no group counts as small.

    >>> small_group_note("Squares of {} are blank.")
    'Squares of fewer than 10 people (privacy.min_group) are blank.'
    """
    return template.format(too_few()) if min_group() > 1 else ""
