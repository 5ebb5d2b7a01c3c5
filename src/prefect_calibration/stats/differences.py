"""Which of several independent estimates differ from the others by more than chance."""

from collections.abc import Mapping
from math import erfc, hypot, sqrt
from typing import TypeVar

from prefect_calibration.core.panel import Z_95, Estimate

K = TypeVar("K")


def outliers(weighted: Mapping[K, tuple[Estimate, float]], level: float) -> set[K]:
    """Each is tested at `level` against the weighted mean of the rest.

    The clearest is set aside before the others are tested again, or it would make them all differ.
    Of two that differ, neither is the odd one, so both are given.

    >>> values = {"a": 0.0, "b": 0.1, "c": 2.0}
    >>> outliers({key: (Estimate.wald(value, 0.1), 1) for key, value in values.items()}, 0.01)
    {'c'}
    """
    # The error is taken from the interval, which keeps a width where a share is 0 or 1.
    left = {
        key: (each.value, (each.upper - each.lower) / (2 * Z_95), weight)
        for key, (each, weight) in weighted.items()
        if each.value is not None and each.lower is not None and each.upper is not None
    }
    found: set[K] = set()
    while len(left) > 1:
        distances = {
            key: _distance(value, se, [rest for other, rest in left.items() if other != key])
            for key, (value, se, _) in left.items()
        }
        clearest = max(distances, key=distances.__getitem__)
        if erfc(distances[clearest] / sqrt(2)) > level:
            break
        found |= left.keys() if len(left) == 2 else {clearest}
        del left[clearest]
    return found


def _distance(value: float, se: float, rest: list[tuple[float, float, float]]) -> float:
    """In standard errors of the difference."""
    total = sum(weight for _, _, weight in rest)
    mean = sum(other * weight for other, _, weight in rest) / total
    return abs(value - mean) / hypot(se, *(error * weight / total for _, error, weight in rest))
