"""A series: the rows that are judged together."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

ALL = "all"
"""The segment that holds every row. The others are named `column=value`."""
NO_VALUE = "(missing)"
LEAST_GROUP = 10
"""Groups of fewer people are not described."""
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Series:
    """One model's predictions of one target, in one segment.

    Attributes:
        column: the one that the segment is cut by; None for `all`.
        model: None for the monitor's only model.
        target: None where there is only one outcome to predict.
    """

    segment: str = ALL
    column: str | None = None
    model: str | None = None
    target: str | None = None

    @classmethod
    def of(cls, column: str, value: str | None) -> "Series":
        return cls(plain_text(f"{column}={plain_text(value)}"), column)

    @cached_property
    def name(self) -> str:
        """What people and the store know it by. It is never parsed.

        >>> Series.of("ward", " 3").name, Series(model="v2").name
        ('ward=3', 'v2 / all')
        """
        return plain_text(" / ".join(filter(None, (self.model, self.target, self.segment))))

    @property
    def is_whole(self) -> bool:
        return self.column is None


EVERYONE = Series()


def plain_text(value: str | None) -> str:
    r"""A user's value as one printable line of bounded length.

    >>> print(plain_text(None), plain_text(" a\nb "))
    (missing) a\nb
    """
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in (value or "").strip())
    if len(text) > _LONGEST_NAME:
        text = f"{text[: _LONGEST_NAME - 11]}...{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return text or NO_VALUE
