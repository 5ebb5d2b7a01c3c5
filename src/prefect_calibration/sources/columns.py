"""Turns the columns that a user passes into numbers, or says what is wrong with them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.errors import InputError
from prefect_calibration.core.tally import Floats
from prefect_calibration.families.scales import Scale

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n", "."})
"""How a missing value is written, in lower case."""

YES = ("1", "1.0", "true", "t", "yes", "y")
NO = ("0", "0.0", "false", "f", "no", "n")
"""How an event and its absence are written, in lower case. The SQL reads the same lists."""


def as_column(given: Any, name: str) -> NDArray[Any]:
    """A list, an array, or a pandas or Polars column, as an array of one dimension."""
    if np.ma.isMaskedArray(given):
        given = given.tolist()
    elif hasattr(given, "to_pylist") and getattr(given, "null_count", None):
        given = given.to_pylist()  # Converted directly, an Arrow category's nulls become labels.
    try:
        column = np.asarray(given)
    except ValueError:
        raise InputError(f"{name}: expected one value per row, but got nested lists.") from None
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        cure = " From predict_proba, pass [:, 1]." if column.shape[1:] == (2,) else ""
        raise InputError(f"{name}: expected one value per row, but got shape {column.shape}.{cure}")
    if column.dtype.kind not in "biufOUT":
        raise InputError(f"{name}: expected numbers or labels, but got {column.dtype} values.")
    if len(column) and np.ndim(column[0]):
        raise InputError(f"{name}: expected one value per row, but got nested lists.")
    return column


def as_numbers(column: NDArray[Any], name: str) -> Floats:
    """Floats, with NaN for what is missing."""
    if column.dtype.kind in "biuf":
        return column.astype(np.float64, copy=False)

    def number(value: Any) -> float:
        try:
            return float(value) if _text(value) else np.nan
        except (TypeError, ValueError):
            raise InputError(
                f"{name}: {str(value)[:40]!r} is not a number. Correct it or leave it empty."
            ) from None

    return _translated(column, number)


def as_events(column: NDArray[Any], event: object, name: str) -> Floats:
    """1 for an event, 0 for none, and NaN for a missing outcome."""
    if column.dtype.kind in "biuf" and event is None:
        values = column.astype(np.float64, copy=False)
        if ((values == 0) | (values == 1) | np.isnan(values)).all():
            return values
    written = sorted({_text(value) for value in set(column.tolist())} - {""})
    labels, wanted = set(map(plain_label, written)), plain_label(_text(event) or "1")
    found = ", ".join(repr(text[:40]) for text in written[:6]) + ", ..." * (len(written) > 6)
    if len(labels) > 2:
        raise InputError(
            f"{name}: a binary outcome has two values, but there are {len(labels):,}: {found}. "
            "Leave unknown outcomes empty. If the outcome is a quantity, set kind to regression. "
            "If these are the predictions, swap the two."
        )
    if not _text(event) and not labels <= {"0", "1"}:
        raise InputError(
            f"{name}: the outcomes are {found}, not 0/1, true/false or yes/no. "
            "Set event to the one that is the event."
        )
    if wanted not in labels and len(labels) == 2:
        raise InputError(f"event: {event!r} is not among the outcomes, which are {found}.")
    meanings = {"": np.nan} | {text: float(plain_label(text) == wanted) for text in written}
    return _translated(column, lambda value: meanings[_text(value)])


def as_predictions(scores: Floats, scale: Scale, name: str) -> Floats:
    """Finite scores as mean outcomes. The scale is never guessed."""
    low, high = scores.min(), scores.max()
    if scale.is_line or (low >= scale.low and high <= scale.high):
        predictions: Floats = scale.prediction(scores)
        return predictions
    outside = np.count_nonzero((scores < scale.low) | (scores > scale.high))
    if scale.name == "probability" and low >= 0 and high <= 100:
        cure = "If they are percentages, set scale to percent."
    else:
        cure = (
            "If they are log-odds, set scale to logit; if they are quantities, set kind to "
            "regression; if they are codes for a missing score, remove those rows."
        )
    raise InputError(
        f"{name}: predictions lie between {scale.low:g} and {scale.high:g}, but {outside:,} of "
        f"{len(scores):,} do not; they run from {low:.10g} to {high:.10g}. {cure}"
    )


def plain_label(text: str) -> str:
    """One spelling for lower-case labels that mean the same.

    >>> [plain_label(text) for text in ("2.0", "no", "t", "alive")]
    ['2', '0', '1', 'alive']
    """
    with suppress(ValueError):
        return f"{float(text) + 0.0:.15g}"  # Adding 0 turns -0 into 0.
    return "1" if text in YES else "0" if text in NO else text


def _text(value: Any) -> str:
    """In lower case and without padding. Empty where the value is missing."""
    text = str(value).strip().lower()
    return "" if value is None or text in MISSING else text


def _translated(column: NDArray[Any], meaning: Callable[[Any], float]) -> Floats:
    values = column.tolist()
    meanings = {value: meaning(value) for value in dict.fromkeys(values)}
    return np.fromiter(map(meanings.__getitem__, values), np.float64, len(values))
