"""Tests differences between two models on the same rows, and among independent estimates."""

from collections.abc import Iterable, Iterator, Mapping
from math import erfc, hypot, log, sqrt
from typing import Any, NamedTuple, TypeVar

import numpy as np

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.discrimination import placements
from prefect_calibration.stats.logistic import one_class
from prefect_calibration.stats.sampling import is_weighted, variance

LEAST_WEEKS = 4
"""With rows in them. Fewer cannot show how much days and weeks move a difference by themselves."""
CHANCE = 0.05
"""That a difference of 0 is ever called sure in one direction, however often it is looked at."""
SHARPEST_AT = 4
"""In weeks. It tunes the boundary of `Difference.is_sure` to be lowest after half a year."""
MOST_LIKENESS = 0.8

Terms = Mapping[str, tuple[Any, Any]]
"""For each metric, a row's difference at an outcome of 0, and what each unit of outcome adds."""
Sums = Mapping[str, Floats]
"""The columns of `row_parts` and `row_products`, summed by day, and `day`."""

K = TypeVar("K")


def row_parts(terms: Terms, sums: Mapping[str, Any]) -> dict[str, Any]:
    """Each row's weighted differences, from what it adds to a tally. For arrays and for SQL."""
    rows = sums.get("rows", 1.0)
    weight, total = sums.get("weight", rows), sums["total"]
    parts = {name: fixed * weight + each * total for name, (fixed, each) in terms.items()}
    return {"rows": rows, "size": sums.get("population", rows), **parts}


def row_products(parts: Mapping[str, Any]) -> dict[str, Any]:
    """With what their variances need."""
    found = dict(parts)
    for name in parts.keys() - {"rows"}:
        found[f"{name} by size"] = parts[name] * parts["size"]
        found[f"{name} squared"] = parts[name] * parts[name]
    return dict(sorted(found.items()))


def joined(windows: Iterable[Mapping[str, Any]]) -> dict[str, Floats]:
    """The days of several windows, with the columns that all of them have."""
    parts = [each for each in windows if len(each["day"])]
    names = [name for name in (parts[0] if parts else ()) if all(name in each for each in parts)]
    return {name: np.concatenate([each[name] for each in parts]).astype(float) for name in names}


class Difference(NamedTuple):
    """`weeks` are those with rows. `freedom` is of `se`."""

    value: float
    se: float
    freedom: float
    weeks: int

    @property
    def estimate(self) -> Estimate:
        from scipy.special import stdtrit

        reach = float(stdtrit(self.freedom, 0.975)) * self.se
        return Estimate(self.value, self.se, self.value - reach, self.value + reach).finite()

    @property
    def is_sure(self) -> bool:
        """Beyond Robbins's normal-mixture boundary, which holds at all times at once."""
        from scipy.special import ndtr, stdtrit

        if self.weeks < LEAST_WEEKS:
            return False
        grown = 1 + self.weeks / SHARPEST_AT
        z = sqrt(grown / (grown - 1) * (log(grown) - 2 * log(2 * CHANCE)))
        return abs(self.value) > self.se * float(stdtrit(self.freedom, ndtr(z)))


def of_rows(sums: Sums, name: str) -> Estimate:
    """For independent rows. Without weights, that is the paired t-test's estimate and error."""
    mean, spread = _by_rows(sums, name)
    return Estimate.wald(mean, sqrt(spread)).finite()


def over_days(sums: Sums, name: str, repeats: float = 1.0) -> Difference:
    """The variance is the largest that rows, days or weeks show, plus what repeated people add.

    Args:
        repeats: by how much people who are scored again multiply the variance of rows.
    """
    mean, by_rows = _by_rows(sums, name)
    strays = (sums[name] - mean * sums["size"]) / sums["size"].sum()
    day = sums["day"] - sums["day"].min()
    by_week = np.bincount(np.unique(day // 7, return_inverse=True)[1], strays).astype(float)
    spread = max([by_rows, *_of_runs(strays), *_of_runs(by_week)]) + (repeats - 1) * by_rows
    freedom = min(len(day) - 1, len(by_week) + 2) if len(day) > 1 else np.inf
    return Difference(mean, sqrt(spread), freedom, len(by_week))


def _by_rows(sums: Sums, name: str) -> tuple[float, float]:
    total = {key: float(column.sum()) for key, column in sums.items()}
    mean, units = total[name] / total["size"], total["units"]
    squares = total[f"{name} squared"] - 2 * mean * total[f"{name} by size"]
    squares = max(squares + mean**2 * total["size squared"], 0)
    return mean, squares / total["size"] ** 2 * units / max(units - 1, 1)


def _of_runs(strays: Floats) -> Iterator[float]:
    """The variance of a sum of consecutive days or weeks, each of which is like the one before."""
    count, squares = len(strays), float(strays @ strays)
    if count > 1 and squares:
        # Strays that sum to zero look less alike than they are.
        likeness = float(strays[1:] @ strays[:-1]) / squares
        likeness = float(np.clip(likeness + (1 + 3 * likeness) / count, 0, MOST_LIKENESS))
        yield squares * count / (count - 1) * (1 + likeness) / (1 - likeness)


def auc_difference(rows: Tally, other: Floats) -> Estimate:
    """The AUC of the predictions `other`, less that of the rows' own, with DeLong's error."""
    if reason := one_class(rows.weight, rows.total):
        return Estimate(reason=reason)
    events, others = rows.total, rows.weight - rows.total
    of_event, of_other = _places(other, events, others) - _places(rows.prediction, events, others)
    change = float(events @ of_event / events.sum())
    of_event, of_other = (of_event - change) / events.sum(), (of_other - change) / others.sum()
    if is_weighted(rows):
        return Estimate.wald(change, sqrt(variance(rows, of_event, of_other))).finite()
    parts = (
        count @ each**2 * count.sum() / max(count.sum() - 1, 1)
        for count, each in ((events, of_event), (others, of_other))
    )
    return Estimate.wald(change, sqrt(sum(parts))).finite()


def _places(prediction: Floats, events: Floats, others: Floats) -> Floats:
    """Return each row's placement, were it an event and were it not."""
    rank = np.unique(prediction, return_inverse=True)[1]
    counts = (np.bincount(rank, each).astype(float) for each in (events, others))
    return np.array(placements(*counts))[:, rank]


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
