"""Errors whose text is the whole message: the key, the evidence and the cure."""

from collections.abc import Iterable
from difflib import get_close_matches


class CalibrationError(Exception):
    """The work failed for a reason outside the user's input. The command exits with 1."""


class InputError(CalibrationError, ValueError):
    """The monitor, a table or a file cannot be used as it is. The command exits with 2."""


class TransientError(CalibrationError):
    """A database is unreachable or busy, so trying again may work."""


class ServerError(CalibrationError):
    """Prefect's server cannot be used."""


class UnfinishedError(CalibrationError):
    """The results are stored, but an alert or the report did not get out."""


def reason_for(error: Exception) -> str:
    """Why a run failed. Only our own errors are known to hold no secret."""
    if isinstance(error, CalibrationError):
        return str(error)
    return f"An unexpected {type(error).__name__}. The run's log has the details."


def suggest(name: str, known: Iterable[str]) -> str:
    """Name the nearest of `known`, or list them when none is near.

    >>> suggest("rsik", ["id", "risk"])
    "Did you mean 'risk'?"
    """
    by_lower_case = {option.lower(): option for option in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    options = list(by_lower_case.values())
    more = ", ..." if len(options) > 20 else "."
    return f"Choose from: {', '.join(options[:20])}{more}" if options else "There are none."
