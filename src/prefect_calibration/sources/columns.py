"""Turns the columns that a user passes into numbers, or says what is wrong with them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.labels import MISSING, plain_label
from prefect_calibration.core.series import LEAST_GROUP
from prefect_calibration.core.tally import Floats
from prefect_calibration.errors import InputError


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


def as_numbers(column: NDArray[Any]) -> Floats:
    """Floats, with NaN for what is missing and infinity for what is no number."""
    if column.dtype.kind in "biuf":
        return column.astype(np.float64, copy=False)

    def number(value: Any) -> float:
        try:
            return float(value) if _text(value) else np.nan
        except (TypeError, ValueError):
            return np.inf

    return _translated(column, number)


def as_events(column: NDArray[Any], event: object) -> Floats:
    """1 for an event, 0 for none, NaN for a missing outcome and infinity for a stray one.

    Beside `event`, the commonest other label is the non-event.
    """
    if column.dtype.kind in "biuf" and event is None:
        values, is_plain = column.astype(np.float64, copy=False), (column == 0) | (column == 1)
        return values if is_plain.all() else np.where(is_plain | np.isnan(values), values, np.inf)
    wanted, other = "1", "0"
    if _text(event):
        wanted = plain_label(_text(event))
        other = next((label for label, _ in _labels(column) if label != wanted), wanted)
    meanings = {"": np.nan, other: 0.0, wanted: 1.0}
    return _translated(column, lambda value: meanings.get(plain_label(_text(value)), np.inf))


def is_among(column: NDArray[Any], labels: Iterable[object]) -> NDArray[np.bool_]:
    if not (wanted := {plain_label(_text(label)) for label in labels}):
        return np.zeros(len(column), bool)
    return _translated(column, lambda value: plain_label(_text(value)) in wanted).astype(bool)


def as_places(column: NDArray[Any], classes: Sequence[str]) -> Floats:
    """Each outcome's place among the classes; NaN if it is missing, infinity if it is stray."""
    places = {"": np.nan} | {plain_label(_text(name)): i for i, name in enumerate(classes)}
    return _translated(column, lambda value: places.get(plain_label(_text(value)), np.inf))


def stray_outcomes(column: NDArray[Any], event: object) -> str:
    """What the outcomes that `as_events` cannot place are not, and the cure. None is quoted."""
    labels = _labels(column)
    if _text(event) and plain_label(_text(event)) not in dict(labels):
        shared = [repr(label[:40]) for label, count in labels if count >= LEAST_GROUP]
        named = f", which are {' and '.join(shared)}" if len(shared) == len(labels) == 2 else ""
        return f"cannot be placed: the event {event!r} is not among the outcomes{named}."
    if len(labels) <= 2:
        return "are not 0/1, true/false or yes/no. Set event to the one that is the event."
    return (
        f"are stray: a binary outcome has two values, but there are {len(labels):,}. Leave unknown "
        "outcomes empty. For labels other than 0/1, true/false or yes/no, set event. If the "
        "outcome is a quantity, set kind to regression. If each row is a sum of cases, set count. "
        "If these are the predictions, swap the two."
    )


def are_classes(risks: Floats) -> bool:
    """Whether they are all 0 or 1, with some of each."""
    return bool(
        len(risks) and risks[0] in (0, 1) and np.ptp(risks) == 1 and np.isin(risks, (0, 1)).all()
    )


def _labels(column: NDArray[Any]) -> list[tuple[str, int]]:
    """Each label with its count, the commonest first."""
    counts: Counter[str] = Counter()
    for value, count in Counter(column.tolist()).items():
        if text := _text(value):
            counts[plain_label(text)] += count
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def _text(value: Any) -> str:
    """In lower case and without padding. Empty where the value is missing."""
    text = str(value).strip().lower()
    return "" if value is None or text in MISSING else text


def _translated(column: NDArray[Any], meaning: Callable[[Any], float]) -> Floats:
    values = column.tolist()
    meanings = {value: meaning(value) for value in dict.fromkeys(values)}
    return np.fromiter(map(meanings.__getitem__, values), np.float64, len(values))
