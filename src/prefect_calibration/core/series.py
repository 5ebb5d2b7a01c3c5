"""Defines a series, the rows that are judged together, and how series are named and sorted."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.serialization import short_hash

ALL = "all"
"""The name of the segment that contains every row. Other segments are named `column=value`."""
MISSING_LABEL = "(missing)"
"""The label that stands for a missing value in the name of a segment or model version."""
RARE_LABEL = "(rare)"
"""The label that replaces a feature's category, or a model version, that too few rows share."""
MIN_GROUP_SIZE = 10
"""The smallest group whose label the store keeps, and the default of `privacy.min_group`."""
MAX_SEGMENT_VALUES = 200
_LONGEST_NAME = 200

# These patterns match escape sequences, since unprintable characters are escaped in a series' name.
_BLANKS = re.compile(r"(\s|\\[tnr]|\\xa0|\\u200[0-9a]|\\u202f|\\u3000)+")
_INVISIBLE = re.compile(r"\\u200[b-f]|\\ufeff|\\xad")
_WHOLE_FLOAT = re.compile(r"(?<==)(-?\d+)\.0$")
_LONG_DECIMAL = re.compile(r"(?<==)-?\d{1,7}\.\d{7,20}$")

K = TypeVar("K")


@dataclass(frozen=True)
class Series:
    """Identifies the rows that are judged together: one segment, for one model and one class.

    Attributes:
        segment: The segment's name, which is `all` or `column=value`.
        column: The column that defines the segment, or None for `all`.
        model: The name of a model version or of a challenger's column. None means the served
            scores, whichever model version produced them.
        target: The class, or None unless the model is multiclass.
        is_challenger: Whether `model` is a challenger. A challenger is measured and compared with
            the champion, but gets no verdicts.
    """

    segment: str = ALL
    column: str | None = None
    model: str | None = None
    target: str | None = None
    is_challenger: bool = False

    @classmethod
    def of(cls, column: str, value: str | None) -> "Series":
        """Return the series of the segment in which `column` has `value`."""
        return cls(printable_text(f"{column}={printable_text(value)}"), column)

    @cached_property
    def name(self) -> str:
        """The name that identifies the series in messages and in the store.

        Do not parse the name. Read the model, class and segment from the attributes instead.

        >>> Series.of("ward", " 3").name, Series(model="v2").name
        ('ward=3', 'v2 / all')
        """
        model = f"challenger {self.model}" if self.is_challenger else self.model
        return printable_text(" / ".join(filter(None, (model, self.target, self.segment))))

    @property
    def value(self) -> str:
        """The value in the segment's name, such as `East` for `hospital=East`."""
        return self.segment.removeprefix(f"{self.column}=")

    @property
    def is_overall(self) -> bool:
        """Whether the series' segment is `all`, whatever its model and class."""
        return self.column is None

    @cached_property
    def overall(self) -> "Series":
        """The series with the same model and class as this one, but for the segment `all`."""
        return replace(self, segment=ALL, column=None)

    @property
    def has_real_labels(self) -> bool:
        """Whether the segment's value and the model version are real values from the source.

        It is false if either is the placeholder `(missing)`. It is also false if the model version
        is `(rare)`, the placeholder for versions that have too few rows to be named.
        """
        return self.segment != f"{self.column}={MISSING_LABEL}" and self.version not in (
            MISSING_LABEL,
            RARE_LABEL,
        )

    @property
    def version(self) -> str | None:
        """The model version, or None if the series is a challenger's or covers all versions."""
        return None if self.is_challenger else self.model

    @cached_property
    def served(self) -> "Series":
        """The series with this one's segment and class, but covering all model versions."""
        return replace(self, model=None) if self.version else self

    def with_model_of(self, other: "Series") -> "Series":
        """Return the series that has this series' segment, and the model and class of `other`.

        The model is a model version or a challenger. If `other` has no model, this series keeps
        its own model.
        """
        model = other.model or self.model
        return replace(other, segment=self.segment, column=self.column, model=model)


OVERALL = Series()
"""The series of all rows with their served scores. A window's overall counts describe it."""


class SegmentNames:
    """Maps each value of a segment column to its series, merging different spellings of a value.

    Values that differ only in letter case, spacing, Unicode form, a final `.0` or the rounding
    error of a float32 belong to one segment. The constructor takes the series that the store
    already has, and their segments keep their stored spellings. A new segment takes the first
    spelling seen. All code that reads rows uses this class, so that a segment has the same name
    everywhere.

    >>> names = SegmentNames([Series.of("site", "East")])
    >>> [names.of("site", value).name for value in ("EAST ", "west", "West", None)]
    ['site=East', 'site=west', 'site=west', 'site=(missing)']
    """

    def __init__(self, known: Iterable[Series] = ()) -> None:
        segments = {Series(each.segment, each.column) for each in known}
        # Spellings that a store already keeps apart stay apart.
        self._exact = {each: each for each in segments}
        self._by_normalised_name: dict[str, Series] = {}
        for each in sorted(segments, key=lambda each: each.name):
            self._by_normalised_name.setdefault(_normalised(each.segment), each)

    def of(self, column: str, value: str | None) -> Series:
        """Return the series for a column's value, and remember the spelling if it is new."""
        series = Series.of(column, value)
        if series not in self._exact:
            self._exact[series] = self._by_normalised_name.setdefault(
                _normalised(series.segment), series
            )
        return self._exact[series]

    def split(self, column: str, values: Sequence[str | None]) -> dict[Series, NDArray[np.intp]]:
        """Group a column's values by segment, and return each segment's indices into `values`.

        A new segment is named after its most common spelling.
        """
        counts = Counter(values)
        for value in sorted(counts, key=lambda value: (-counts[value], value or "")):
            self.of(column, value)
        return group_indices(values, partial(self.of, column))


def group_indices(
    values: Sequence[str | None], key: Callable[[str | None], K]
) -> dict[K, NDArray[np.intp]]:
    """Group values by `key(value)`, and return each group's indices into `values`.

    `key` is called only once for each distinct value.
    """
    code_by_key: dict[K, int] = {}
    code_by_value = {
        v: code_by_key.setdefault(key(v), len(code_by_key)) for v in dict.fromkeys(values)
    }
    codes = np.fromiter(map(code_by_value.__getitem__, values), np.int32, len(values))
    order = np.argsort(codes, kind="stable")
    ends = np.cumsum(np.bincount(codes, minlength=len(code_by_key)))
    return dict(zip(code_by_key, np.split(order, ends[:-1]), strict=False))


def canonical_series(series: Series) -> Series:
    """Return a key that is the same for all spellings of a series' segment."""
    return replace(series, segment=_normalised(series.segment))


def _normalised(segment: str) -> str:
    """Return a segment's name in the form that all its equivalent spellings share."""
    text = _BLANKS.sub(" ", _INVISIBLE.sub("", segment))
    text = _LONG_DECIMAL.sub(lambda match: repr(undo_float32(float(match[0]))), text)
    return _WHOLE_FLOAT.sub(r"\1", normalize("NFKC", text).casefold().strip())


def undo_float32(value: float) -> float:
    """Return the decimal that a value stood for, if it has passed through single precision.

    >>> undo_float32(0.30000001192092896), undo_float32(0.30000001)
    (0.3, 0.30000001)
    """
    if not abs(value) < 1e38:
        return value
    single = np.float32(value)
    return float(str(single)) if abs(float(single) - value) <= 1e-14 * abs(value) else value


def group_versions(all_series: Iterable[Series]) -> dict[Series, list[Series]]:
    """Group series that differ only in their model version.

    Each group's key is the series with the same segment and class, but no version. For example,
    `v1 / all` and `v2 / all` are listed under `all`. Series without a version are in no group.
    """
    groups: dict[Series, list[Series]] = {}
    for series in all_series:
        if series.version:
            groups.setdefault(series.served, []).append(series)
    return groups


def natural_sort_key(name: str) -> tuple[object, ...]:
    """Return a natural sort key, which orders numbers in names by value and `(missing)` last.

    >>> names = ["g=10", "g=(missing)", "g=B2", "g=9", "g=-1", "g=0.5", "g=b10"]
    >>> sorted(names, key=natural_sort_key)
    ['g=-1', 'g=0.5', 'g=9', 'g=10', 'g=B2', 'g=b10', 'g=(missing)']
    """
    parts = re.split(
        r"((?:(?<==)-)?[0-9]+(?:\.[0-9]+)?)", name.replace(MISSING_LABEL, "\U0010ffff")
    )
    return [float(part) if i % 2 else part.casefold() for i, part in enumerate(parts)], name


def printable_text(value: str | None) -> str:
    r"""Return a user's value as one printable line of at most 200 characters.

    Unprintable characters are escaped. A longer value is cut and ends in a hash, so that different
    values stay different. An empty value or None becomes `(missing)`.

    >>> print(printable_text(None), printable_text(" a\nb "))
    (missing) a\nb
    """
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in (value or "").strip())
    if len(text) > _LONGEST_NAME:
        text = f"{text[: _LONGEST_NAME - 11]}...{short_hash(text, 8)}"
    return text or MISSING_LABEL
