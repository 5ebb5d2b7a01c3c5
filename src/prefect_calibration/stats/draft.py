"""A panel in the making, to which each family of statistics adds its part."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isfinite, log10
from typing import Any

from numpy.typing import NDArray

from prefect_calibration.core.panel import Estimate, Lists

DRAWN_DIGITS = 5
"""Significant digits of a table that is only drawn."""


@dataclass
class Draft:
    """Keeps NaN and infinity out, and tables small."""

    metrics: dict[str, Estimate] = field(default_factory=dict)
    tables: dict[str, Lists] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    auc_band: str | None = None
    clipped: int = 0
    unfitted: str | None = None
    """The reason for every metric that was never added."""

    def metric(self, name: str, estimate: Estimate | float) -> None:
        given = estimate if isinstance(estimate, Estimate) else Estimate(estimate)
        self.metrics[name] = given.finite()

    def undefined(self, names: Iterable[str], reason: str) -> None:
        self.metrics.update(dict.fromkeys(names, Estimate(reason=reason)))

    def table(self, name: str, digits: int = 8, /, **columns: NDArray[Any]) -> None:
        self.tables[name] = {key: rounded(column, digits) for key, column in columns.items()}


def rounded(column: NDArray[Any], digits: int) -> list[float | None]:
    """Whole numbers as they are; others with enough digits to tell near values apart.

    >>> import numpy as np
    >>> rounded(np.array([0.123456, 0.5, np.nan]), 3), rounded(np.array([0.100012, 0.100034]), 3)
    ([0.123, 0.5, None], [0.100012, 0.100034])
    """
    values = column.tolist()
    if all(value % 1 == 0 and abs(value) < 2**53 for value in values):
        return [int(value) for value in values]
    low, high = min(values), max(values)
    size, span = max(-low, high), high - low
    if 0 < span < size:
        digits = min(digits + int(log10(size / span)), 15)
    shortened = map(float, (f"%.{digits}g " * len(values) % tuple(values)).split())
    return [value if isfinite(value) else None for value in shortened]
