"""A feature's values in a few groups, which are cut once, from the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.series import plain_text
from prefect_calibration.core.tally import Tally

MISSING, BELOW, ABOVE, FIRST = range(4)
"""The numbers of the bins. Those of the reference's own range, or levels, start at `FIRST`."""
OTHER = ABOVE
"""Text that is none of the levels."""


@dataclass(frozen=True)
class Bins:
    """The bins of a number, or of text.

    Attributes:
        edges: the low end of the reference's range, then the high end of each bin, which it
            includes. Empty where the reference had too few values: any value is then `OTHER`.
        levels: None for a number.
        is_whole: the reference held only whole numbers.
        commonest: a number's commonest value and how many people have it, if ten do.
    """

    edges: tuple[float, ...] = ()
    levels: tuple[str, ...] | None = None
    is_whole: bool = False
    commonest: tuple[float, int] | None = None

    @classmethod
    def at(cls, values: Sequence[float], *, is_whole: bool = False) -> Self:
        """Bins that end at ascending values, rounded outwards to what tells them apart.

        >>> Bins.at([0.4137, 0.8621, 0.9912, 6.31]).edges
        (0.4, 0.87, 1.0, 7.0)
        """
        exact = [Decimal(f"{value:.12g}") for value in values]
        distinct = sorted(set(exact))
        gaps = [high - low for low, high in pairwise(distinct)]

        def rounded(value: Decimal, way: str) -> float:
            place = distinct.index(value)
            room = min(gaps[max(place - 1, 0) : place + 1], default=None)
            if room is None:
                return float(value)
            step = Decimal(1).scaleb(max((room / 2).adjusted(), 0 if is_whole else -400))
            return float((value / step).to_integral_value(way) * step) + 0.0

        if not exact:
            return cls()
        highs = sorted({rounded(value, ROUND_CEILING) for value in exact[1:]})
        return cls((rounded(exact[0], ROUND_FLOOR), *highs), is_whole=is_whole)

    def __len__(self) -> int:
        return FIRST + (max(len(self.edges) - 1, 0) if self.levels is None else len(self.levels))

    def label(self, first: int, last: int | None = None) -> str:
        """A bin, or a number's bins from `first` to `last` in the order of their values.

        >>> bins = Bins((18, 40, 65, 90), is_whole=True)
        >>> [bins.label(each) for each in (BELOW, FIRST, FIRST + 1, ABOVE, MISSING)]
        ['below 18', '18 to 40', '41 to 65', 'above 90', 'missing']
        >>> bins.label(BELOW, FIRST), bins.label(FIRST + 1, ABOVE)
        ('up to 40', 'above 40')
        """
        last = first if last is None else last
        if first == MISSING:
            return "missing"
        if self.levels is not None:
            return "other" if first == OTHER else plain_text(self.levels[first - FIRST])
        if not self.edges or (first, last) == (BELOW, ABOVE):
            return "present"
        if last == BELOW:
            return f"below {_number(self.edges[0])}"
        high = self.edges[-1 if last == ABOVE else last - FIRST + 1]
        if first == BELOW:
            return f"up to {_number(high)}"
        low = high if first == ABOVE else self.edges[first - FIRST]
        if last == ABOVE:
            return f"{_number(low)} or more" if first == FIRST else f"above {_number(low)}"
        low += self.is_whole and first != FIRST
        return _number(high) if low == high else f"{_number(low)} to {_number(high)}"

    @property
    def in_order(self) -> list[int]:
        """The bins as they are shown: by value, with the missing ones last."""
        below = [BELOW] if self.edges else []
        return [*below, *range(FIRST, len(self)), ABOVE, MISSING]


def keyed(cells: Tally, **keys: NDArray[Any]) -> Tally:
    """Cells of one day, merged by `keys`, which become further columns."""
    distinct = np.unique(np.column_stack(list(keys.values())), axis=0).T.astype(np.float64)
    merged = cells.merged(*keys.values())
    return replace(merged, sums={**merged.sums, **dict(zip(keys, distinct, strict=True))})


def _number(value: float) -> str:
    return f"{value:,.12g}" if abs(value) >= 10_000 else f"{value:.12g}"
