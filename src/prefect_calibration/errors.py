"""The errors that this package raises.

The text of each error is a complete message for the user. It says which setting is at fault, what
was found and how to fix it. It never contains a password or a row of data.

Examples:
    >>> from prefect_calibration import measure
    >>> try:
    ...     measure([0, 1], [0.2, 0.7], kind="regresion")
    ... except InputError as error:
    ...     print(error)
    kind: 'regresion' is unknown. Did you mean 'regression'?
"""

from collections.abc import Iterable
from difflib import get_close_matches


class CalibrationError(Exception):
    """The base class of this package's errors. A command that raises one exits with 1."""


class InputError(CalibrationError, ValueError):
    """A setting, table or file cannot be used. A command that raises this error exits with 2."""


class TransientError(CalibrationError):
    """A database is unreachable or busy, so a later attempt may succeed."""


class ServerError(CalibrationError):
    """The Prefect server cannot be reached, or it refused a request."""


class UnfinishedError(CalibrationError):
    """A run stored its results, but failed to deliver an alert or to write the report."""


class GateError(CalibrationError):
    """A model did not pass the gate of the task `check_calibration`."""


def safe_error_message(error: Exception) -> str:
    """Return a description of an error that is safe to store and to send in an alert.

    The text of another library's error is left out, because it could contain a secret.
    """
    if isinstance(error, CalibrationError):
        return str(error)
    return f"An unexpected {type(error).__name__}. The run's log has the details."


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of the known names, or else lists them.

    >>> suggest("rsik", ["id", "risk"])
    "Did you mean 'risk'?"
    """
    by_lower_case = {option.lower(): option for option in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    options = list(by_lower_case.values())
    more = ", ..." if len(options) > 20 else "."
    return f"Choose from: {', '.join(options[:20])}{more}" if options else "There are none."
