"""A sample in memory: the columns that a user gave, and what the row rules made of them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from math import sqrt
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.faults import MISSING, plain_label
from prefect_calibration.core.plain import by_name, has_names
from prefect_calibration.core.series import MAX_SEGMENT_VALUES, SegmentNames, natural, plain_text
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.errors import InputError
from prefect_calibration.families.base import Family
from prefect_calibration.families.scales import LARGEST, Scale
from prefect_calibration.sources.weights import LEAST, MOST, row_sums
from prefect_calibration.stats import classes
from prefect_calibration.stats.censoring import is_out_of_reach, uncensored
from prefect_calibration.stats.grid import EXACT_LIMIT, Grid, on_grid

_NULLS = ("nan", "NaN", "<NA>", "NaT")

Column = NDArray[Any]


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


class FollowUp(NamedTuple):
    """For how long each row was followed, and the outcomes that rule the event out."""

    time: Floats
    horizon: float
    competing: Sequence[object] = ()


@dataclass(frozen=True, eq=False)
class Sample:
    """The columns that `measure` was given, each as numbers or as text.

    Attributes:
        scores: One column or, for a model with classes, one for each of `classes`.
        sizes: The weights, counts or exposures, by the name of their setting.
    """

    family: Family
    scale: Scale
    outcomes: Column
    scores: Sequence[Column]
    classes: Sequence[str] = ()
    event: object = None
    sizes: Mapping[str, Column] = field(default_factory=dict)
    follow_up: FollowUp | None = None
    challengers: Mapping[str, Column] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class SampleRows:
    """What the row rules made of each row of a sample.

    Attributes:
        state: The row's place in `STATES`.
        outcome: The outcome as a number or, for a model with classes, the place of its class.
        predictions: One row for each column of scores.
        challengers: Their predictions, with NaN where one has no valid score.
        ended, is_censored: With follow-up, when the row left, in horizons, and whether it was lost.
    """

    state: Floats
    outcome: Floats
    predictions: Floats
    sizes: Mapping[str, Floats] = field(default_factory=dict)
    challengers: Mapping[str, Floats] = field(default_factory=dict)
    ended: Floats | None = None
    is_censored: NDArray[np.bool_] | None = None

    @property
    def prediction(self) -> Floats:
        first: Floats = self.predictions[0]
        return first

    @property
    def counts(self) -> Floats:
        """The number of cases that each row stands for."""
        return self.sizes.get("count", np.broadcast_to(1.0, self.state.shape))

    def __getitem__(self, at: NDArray[Any]) -> "SampleRows":
        return SampleRows(
            self.state[at],
            self.outcome[at],
            self.predictions[:, at],
            {name: size[at] for name, size in self.sizes.items()},
            {name: scores[at] for name, scores in self.challengers.items()},
            None if self.ended is None else self.ended[at],
            None if self.is_censored is None else self.is_censored[at],
        )


def clean_rows(sample: Sample) -> SampleRows | None:
    """Take plain numbers as they are, if no row rule could apply to any of them.

    That spares most samples the time that it takes to start DuckDB.
    """
    family, scale, sizes = sample.family, sample.scale, sample.sizes
    if sample.classes or sample.follow_up or sample.event is not None or "count" in sizes:
        return None
    (score,), outcome = sample.scores, sample.outcomes
    others = sample.challengers.values()
    if any(each.dtype == object for each in (outcome, score, *sizes.values(), *others)):
        return None
    is_clean = _lies_within(outcome, family.outcomes.low, family.outcomes.high)
    if family.has_events:
        is_clean = bool(((outcome == 0) | (outcome == 1)).all())
    scores = score, *(each[~np.isnan(each)] for each in others)
    is_clean &= all(_lies_within(each, scale.low, scale.high) for each in scores)
    if not (is_clean and all(_lies_within(each, LEAST, MOST) for each in sizes.values())):
        return None
    challengers = {name: scale.prediction(each) for name, each in sample.challengers.items()}
    state = np.broadcast_to(0.0, outcome.shape)
    return SampleRows(state, outcome, scale.prediction(score)[None], sizes, challengers)


def _lies_within(values: Floats, low: float, high: float) -> bool:
    """NaN does not."""
    return bool(len(values)) and bool(
        max(low, -LARGEST) <= values.min() <= values.max() <= min(high, LARGEST)
    )


def sample_tally(
    family: Family, rows: SampleRows, thresholds: Sequence[float], *, exact: bool
) -> Tally:
    """Tally usable rows, on a fine grid if there are many. None count if all were lost early."""
    prediction, outcome = rows.prediction, rows.outcome
    sums = row_sums(family, outcome, rows.sizes)
    each = Tally.of(prediction, sums.pop("total"), rows=sums.pop("rows", 1.0))
    each = replace(each, sums=sums)
    if rows.ended is not None and rows.is_censored is not None:
        if is_out_of_reach(rows.ended, rows.is_censored):
            return Tally.of([], [])
        each = uncensored(each, rows.ended, rows.is_censored)
    if exact or len(outcome) <= EXACT_LIMIT:
        scatter = {name: np.zeros(len(each)) for name in family.sums}
        return replace(each, sums={**scatter, **each.sums})
    mean = float(prediction.mean())
    offsets = prediction - mean
    fitting = family.grids(len(offsets), mean, sqrt(offsets @ offsets / len(offsets)))
    grids = [
        replace(grid, cells=max(grid.cells, fewest))
        for grid, fewest in zip(fitting, family.memory_cells, strict=True)
    ]
    added = {"total": each.total, **each.sums}
    if "count" in rows.sizes:
        added["rows"] = each.rows
    return on_grid(prediction, outcome, family.cuts, grids, thresholds, family.sums, added)


def class_tally(family: Family, rows: SampleRows, names: Sequence[str], *, exact: bool) -> Tally:
    """Tally each class against the rest, and stack those tallies."""
    parts = []
    for own, prediction in enumerate(rows.predictions):
        outcome = (rows.outcome == own).astype(np.float64)
        sums = classes.class_sums(own, outcome, list(rows.predictions), np.sqrt, np.where)
        tally = replace(Tally.of(prediction, outcome), sums=sums)
        if not exact and len(outcome) > EXACT_LIMIT:
            (grid,) = family.grids(len(outcome), float(prediction.mean()), float(prediction.std()))
            fine = Grid(grid.centre, grid.reach, max(grid.cells, *family.memory_cells))
            tally = on_grid(prediction, outcome, family.cuts, [fine], row_sums=sums)
        parts.append(classes.named(tally, own, list(names)))
    return classes.stacked(parts)
