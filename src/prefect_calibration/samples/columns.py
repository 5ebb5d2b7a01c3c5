"""Turns the columns that a user passes to `measure` into arrays."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.labels import MISSING, plain_label
from prefect_calibration.core.named import by_name, has_names
from prefect_calibration.core.series import MAX_SEGMENT_VALUES, SegmentNames, natural, plain_text
from prefect_calibration.core.tally import Floats
from prefect_calibration.errors import InputError
from prefect_calibration.stats import classes

_NULLS = ("nan", "NaN", "<NA>", "NaT")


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


def numbers_or_text(column: NDArray[Any]) -> NDArray[Any]:
    """Return floats with NaN for a missing value, or else text with None for one."""
    if column.dtype.kind in "biuf":
        return column.astype(np.float64, copy=False)
    values = column.tolist()
    distinct = dict.fromkeys(values)
    if all(isinstance(value, Real | Decimal | np.bool_) or _is_null(value) for value in distinct):
        numbers = {value: np.nan if _is_null(value) else float(value) for value in distinct}
        return np.fromiter(map(numbers.__getitem__, values), np.float64, len(values))
    return np.array(as_text(values), dtype=object)


def as_numbers(column: NDArray[Any]) -> Floats:
    """Return floats, with NaN for what is missing and infinity for what is no number."""
    if (column := numbers_or_text(column)).dtype != object:
        return column

    def number(text: str | None) -> float:
        try:
            return np.nan if text is None or text.strip().lower() in MISSING else float(text)
        except ValueError:
            return np.inf

    return np.fromiter(map(number, column.tolist()), np.float64, len(column))


def as_text(values: Sequence[Any]) -> list[str | None]:
    """Write each value as text, and give None for one that is missing."""
    texts = {value: None if _is_null(value) else str(value) for value in dict.fromkeys(values)}
    return list(map(texts.__getitem__, values))


def labels_in(column: NDArray[Any]) -> list[tuple[str, int]]:
    """Count each label that is not a missing value, the commonest first."""
    counts: Counter[str] = Counter()
    for value, count in Counter(column.tolist()).items():
        if label := label_of(value):
            counts[label] += count
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def label_of(value: Any) -> str:
    """Return one spelling for the values that mean the same, and nothing for a missing one."""
    text = str(value).strip().lower()
    return "" if _is_null(value) or text in MISSING else plain_label(text)


def segment_rows(given: Any, kept: NDArray[np.bool_]) -> dict[str, NDArray[np.intp]]:
    """Return each segment's places among the rows that were kept, in natural order.

    Args:
        given: A column, or several by name, as in a dictionary or a data frame.
    """
    found: dict[str, NDArray[np.intp]] = {}
    names = SegmentNames()
    for name, column in by_name(given, "segment").items():
        values = np.asarray(column, dtype=object)
        if values.shape != kept.shape:
            raise InputError(f"segment: {name!r} needs one value for each of {len(kept):,} rows.")
        texts = as_text(values[kept].tolist())
        # Whole numbers lose the decimals that a column with gaps gives them.
        plain = {text: text and re.sub(r"^(-?\d+)\.0$", r"\1", text) for text in set(texts)}
        segments = names.split(name, list(map(plain.__getitem__, texts)))
        if len(segments) > MAX_SEGMENT_VALUES:
            raise InputError(
                f"segment: {name!r} has more than {MAX_SEGMENT_VALUES} values, which is the "
                "limit. Group them into bands."
            )
        found |= {
            each.name: segments[each] for each in sorted(segments, key=lambda s: natural(s.name))
        }
    return found


def _is_null(value: Any) -> bool:
    """Recognise None, NaN, and the NA and NaT of pandas, but no text such as `None`."""
    return value is None or (not isinstance(value, str) and str(value) in _NULLS)


def class_columns(given: Any, outcomes: NDArray[Any], name: str) -> dict[str, Any]:
    """Each class's column. A data frame's may share a prefix, such as `p_`. Those of an array are
    the classes 0, 1, 2 and so on, or else the outcomes in sorted order, as in scikit-learn."""
    labels = [value for value in dict.fromkeys(outcomes.tolist()) if label_of(value)]
    found = set(map(label_of, labels))
    if has_names(given):
        named = by_name(given)
        names, columns = list(named), list(named.values())
        if found.isdisjoint(map(label_of, names)):
            names = _without_prefix(names)
    else:
        table = np.asarray(given, dtype=object if isinstance(given, list) else None)
        if table.ndim != 2:
            raise InputError(f"{name}: give a column of risks for each class.")
        names, columns = [str(place) for place in range(table.shape[1])], list(table.T)
        if not found <= set(names):
            if len(labels) != len(names):
                raise InputError(
                    f"{name} has {len(names)} columns, and there are {len(labels):,} outcomes. "
                    "Say which is which, as in {'low': p[:, 0], 'high': p[:, 1]}."
                )
            is_text = any(isinstance(label, str) for label in labels)
            names = [str(label) for label in sorted(labels, key=str if is_text else None)]
    if problem := classes.naming_problem(names):
        raise InputError(f"{name}: {problem}.")
    return dict(zip(map(plain_text, names), columns, strict=True))


def _without_prefix(names: list[str]) -> list[str]:
    """
    >>> _without_prefix(["p_of_low", "p_of_very_low"])
    ['low', 'very_low']
    """
    while all("_" in name for name in names) and len({n.partition("_")[0] for n in names}) == 1:
        names = [name.partition("_")[2] for name in names]
    return names
