"""Builds the one-versus-rest tallies of a multiclass model, and recalibrates them.

Each class has its own tally, whose score is the predicted risk of that class. Recalibrating that
score needs the risks of the other classes too, so each cell also holds the sum of each class's
risk. Further sums, of square roots and of squares, show how much those risks vary within the cell.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add, and_
from typing import Any

import numpy as np

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.row_states import MISSING_STRINGS, normalise_label
from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.stats.logistic import LOGIT_CLIP
from prefect_calibration.stats.sampling import scaled_down

MAX_CLASSES = 20
_RISK_PREFIX = "risk of "
_MOMENT_COLUMNS = {"rest_roots": 0.5, "rest_squares": 2.0}
_RATIO_PREFIX = "ratio of "
_STORED_RISK_SUMS = 640
"""The number of distinct sums of class risks that one class's stored tally may have."""
_RATIO_BITS = 12


def class_names_problem(names: Sequence[str]) -> str | None:
    """Return a message that says why these class names cannot be used, or None if they can."""
    if not 2 <= len(names) <= MAX_CLASSES:
        advice = "Join the rarest" if len(names) > 2 else "Give a column of risks for each"
        return f"a model has from 2 to {MAX_CLASSES} classes, not {len(names):,}. {advice}"
    labels = {normalise_label(name.strip().lower()) for name in names}
    if len(labels) < len(names) or labels & MISSING_STRINGS:
        return "each class needs a label of its own, and not one such as NA that means missing"
    return None


def risk_sum_tolerance(class_count: int) -> float:
    """Return how far a row's risks may be from summing to 1.

    It allows for rounding every risk to a whole percent, and is at least 0.02.
    """
    return max(0.02, 0.005 * class_count) + 1e-9


def sums_to_one(total: Any, class_count: int) -> Any:
    """Return whether a sum of class risks is close enough to 1, for an array or in SQL."""
    tolerance = risk_sum_tolerance(class_count)
    return (total >= 1 - tolerance) & (total <= 1 + tolerance)


def class_sums(
    class_index: int, outcome: Any, risks: Sequence[Any], sqrt: Callable[[Any], Any], where: Any
) -> dict[str, Any]:
    """Return what each row adds to the multiclass columns of one class's tally.

    These are the columns that a binary tally lacks. They serve recalibration, the multiclass Brier
    score, and the metrics of each row's highest-risk class. The columns `class_0`, `class_1` and so
    on hold the risk of each class.

    Works on arrays and on SQL expressions.

    Args:
        class_index: The index in `risks` of the class whose tally is being built.
        outcome: 1 if that class is the row's true class, and otherwise 0.
        risks: The predicted risk of each class.
        sqrt: The square root function for arrays or for SQL.
        where: A function that works like `numpy.where`.
    """
    other_risks = [risk for index, risk in enumerate(risks) if index != class_index]
    squares = reduce(add, (risk * risk for risk in other_risks))
    brier = squares + (1.0 - risks[class_index]) * (1.0 - risks[class_index])
    # If several classes tie for the highest risk, the first one counts as the top class.
    beats_other = [
        risks[class_index] > risk if i < class_index else risks[class_index] >= risk
        for i, risk in enumerate(other_risks)
    ]
    return {
        **{f"class_{index}": risk for index, risk in enumerate(risks)},
        "rest_roots": reduce(add, map(sqrt, other_risks)),
        "rest_squares": squares,
        "squared_brier": outcome * brier * brier,
        "likeliest": where(reduce(and_, beats_other), 1.0, 0.0),
        "came_true": where(reduce(and_, beats_other), outcome, 0.0),
    }


def with_class_names(tally: Tally, class_index: int, names: Sequence[str]) -> Tally:
    """Return one class's tally, with columns such as `class_0` renamed to `risk of <class name>`.

    The tally also gets the column `place`, equal to `class_index` * the cell's row count. Once the
    tallies of all classes are combined, `place` shows which class each cell came from.
    """
    new_names = {f"class_{index}": _RISK_PREFIX + name for index, name in enumerate(names)}
    sums = {new_names.get(name, name): column for name, column in tally.sums.items()}
    return replace(tally, sums={**sums, "place": tally.rows * class_index})


def combine_classes(parts: Sequence[Tally]) -> Tally:
    """Combine the tallies of all classes into one tally.

    Each row appears in every class's tally. All sums are therefore divided by the number of
    classes, so that a row counts once.
    """
    return scaled_down(Tally.sum(parts), len(parts))


def class_names_in(tally: Tally) -> list[str]:
    """Return the names of the model's classes, in order, from the tally's risk columns."""
    return [name.removeprefix(_RISK_PREFIX) for name in tally.sums if name.startswith(_RISK_PREFIX)]


def class_indices(tally: Tally) -> Ints:
    """Return a class index for each cell of a multiclass tally.

    It identifies the class whose predicted risk is that cell's score.
    """
    return np.rint(tally.column("place") / tally.rows).astype(np.int64)


def has_all_classes(tally: Tally) -> bool:
    """Return whether a tally holds all classes together, and not one class or none."""
    return bool(len(tally) and np.ptp(class_indices(tally)))


def split_classes(tally: Tally, names: Sequence[str]) -> dict[str, Tally]:
    """Split a tally of all classes into one tally per class name, reversing `combine_classes`.

    The result is empty if the tally holds only one class.
    """
    if not has_all_classes(tally):
        return {}
    class_index = class_indices(tally)
    parts = {
        name: scaled_down(tally[class_index == i], 1 / len(names)) for i, name in enumerate(names)
    }
    return {name: _round_counts(part) for name, part in parts.items()}


def without_recalibration_columns(tally: Tally) -> Tally:
    """Return a multiclass tally without the sums of class risks, which only recalibration needs."""
    sums = {name: each for name, each in tally.sums.items() if not _is_for_recalibration(name)}
    return replace(tally, sums=sums)


def _is_for_recalibration(column: str) -> bool:
    return column.startswith((_RISK_PREFIX, *_MOMENT_COLUMNS))


def with_banded_risks(tally: Tally) -> Tally:
    """Return one class's tally, with the risks of the other classes averaged over bands of cells.

    Each of K classes has a sum for every class in every cell, so a store would grow with K². After
    this step, the cells of one band of scores all divide the remaining risk among the other classes
    in the same proportions. The number of bands falls as K grows. A tally that has no more cells
    than bands is returned unchanged.
    """
    if not len(tally) or len(tally) <= (bands := _STORED_RISK_SUMS // len(class_names_in(tally))):
        return tally
    cells = tally[np.argsort(tally.prediction, kind="stable")]
    names = list(filter(_is_for_recalibration, cells.sums))
    sums, remaining = np.array([cells.sums[name] for name in names]), _remaining_risks(cells, names)
    band = np.arange(len(cells)) * bands // len(cells)
    starts = np.searchsorted(band, np.arange(bands))
    ratios = np.add.reduceat(sums, starts, axis=1) / np.add.reduceat(remaining, starts, axis=1)
    return _with_columns(cells, names, names, _round_ratios(ratios)[:, band] * remaining)


def to_risk_ratios(tally: Tally) -> Tally:
    """Replace banded sums of class risks by their ratios to the remaining risk, losing nothing.

    The ratios are constant within a band, so they compress far better than the sums. Any tally that
    did not come from `with_banded_risks` is returned unchanged.
    """
    if not (names := list(filter(_is_for_recalibration, tally.sums))):
        return tally
    sums, remaining = np.array([tally.sums[name] for name in names]), _remaining_risks(tally, names)
    ratios = _round_ratios(sums / remaining)
    if not np.array_equal(ratios * remaining, sums):
        return tally
    return _with_columns(tally, names, [_RATIO_PREFIX + name for name in names], ratios)


def from_risk_ratios(tally: Tally) -> Tally:
    """Reverse `to_risk_ratios`."""
    if not (stored := [name for name in tally.sums if name.startswith(_RATIO_PREFIX)]):
        return tally
    names = [name.removeprefix(_RATIO_PREFIX) for name in stored]
    ratios = np.array([tally.sums[name] for name in stored])
    return _with_columns(tally, stored, names, ratios * _remaining_risks(tally, names))


def _with_columns(tally: Tally, old: Sequence[str], new: Sequence[str], values: Floats) -> Tally:
    """Return the tally with the sums named `old` replaced by the rows of `values`, named `new`."""
    replacements = dict(zip(old, zip(new, values, strict=True), strict=True))
    return replace(tally, sums=dict(replacements.get(each[0], each) for each in tally.sums.items()))


def _remaining_risks(cells: Tally, columns: Sequence[str]) -> Floats:
    """Return each cell's sum of (1 - score), raised to the power of the risks in each column."""
    remaining = np.maximum(1 - cells.prediction, LOGIT_CLIP)
    by_power = {power: cells.rows * remaining**power for power in (1, *_MOMENT_COLUMNS.values())}
    return np.array([by_power[_MOMENT_COLUMNS.get(name, 1)] for name in columns])


def _round_ratios(ratios: Floats) -> Floats:
    """Round to `_RATIO_BITS` significant bits, which leaves most bytes of each number zero."""
    mantissa, exponent = np.frexp(ratios)
    rounded: Floats = np.ldexp(np.rint(mantissa * 2**_RATIO_BITS), exponent - _RATIO_BITS)
    return rounded


def _round_counts(tally: Tally) -> Tally:
    """Round the row and event counts, to remove the floating-point error left by rescaling."""
    return replace(tally, rows=tally.rows.round(6), total=tally.total.round(6))


def top_class_tally(parts: Mapping[str, Tally]) -> Tally:
    """Return a binary tally of each row's top class, which is the class with the highest risk.

    The score is the top class's risk, and the event is that the top class was the true class.
    `parts` holds the tally of each class.
    """
    combined = Tally.sum(parts.values())
    rows, correct = combined.column("likeliest").round(6), combined.column("came_true").round(6)
    share = rows / combined.rows
    sums = {name: column * share for name, column in combined.sums.items()}
    return Tally(combined.day, combined.prediction, rows, correct, sums)[rows > 0]


def multiclass_losses(parts: Mapping[str, Tally], inflation: float) -> dict[str, Estimate]:
    """Return the multiclass Brier score and log loss, with Wald intervals.

    The Brier score is summed over the classes. The log loss is the mean of -log(risk of the true
    class).

    Args:
        parts: The tally of each class.
        inflation: The design effect, which multiplies both variances.
    """
    combined = Tally.sum(parts.values())
    events, risk, rows = combined.total, combined.prediction, combined.total.sum()
    losses = -np.log(np.maximum(risk, LOGIT_CLIP))
    brier = events @ (1 - risk) ** 2 + (combined.rows - events) @ risk**2

    def mean(total: Any, squares: Any) -> Estimate:
        variance = np.maximum(squares - total**2 / rows, 0) / (rows - 1) / rows
        return Estimate.wald(total / rows, np.sqrt(variance * inflation)).finite()

    return {
        "brier": mean(brier, combined.column("squared_brier").sum()),
        "log_loss": mean(events @ losses, events @ losses**2),
    }


class Rescaling:
    """Applies a multiclass recalibration to the cells of a tally.

    With one factor for each class and one power for all classes, the recalibration is:

        new risk[k] = factor[k] * risk[k]^power / sum(factor[j] * risk[j]^power over classes j)

    Each cell's score is the risk of one class, called the cell's own class. For the other classes,
    a cell holds only sums over its rows. The result is therefore approximate, unless the cell has a
    single row.

    Args:
        tally: The cells of one class or of all classes.
        own_risk: Each cell's risk of its own class.

    Attributes:
        is_cell_class: A mask with axes (cell, class), which is true at each cell's own class.
        log_risks: The log of the mean risk, with axes (cell, class).
        within_cell_spread: Two measures of how much the other classes' risks vary between the rows
            of each cell. One is based on the square roots of those risks, and one on their squares.
    """

    def __init__(self, tally: Tally, own_risk: Floats) -> None:
        self.tally, names = tally, class_names_in(tally)
        self.is_cell_class = class_indices(tally)[:, None] == np.arange(len(names))
        means = np.array([tally.sums[_RISK_PREFIX + name] / tally.rows for name in names]).T
        self.log_risks = np.log(
            np.maximum(np.where(self.is_cell_class, own_risk[:, None], means), LOGIT_CLIP)
        )
        self.within_cell_spread = [
            np.log(
                tally.column(name)
                / tally.rows
                / self._sum_other_classes(np.exp(power * self.log_risks))
            )
            / (power - 1)
            for name, power in _MOMENT_COLUMNS.items()
        ]

    def risks(self, shifts: Floats, power: float) -> Floats:
        """Return the recalibrated risks, with axes (cell, class).

        The new risk of class k is proportional to exp(shifts[k]) * risk[k]^power.
        """
        logs = (
            shifts + power * self.log_risks + ~self.is_cell_class * self._jensen_gap(power)[:, None]
        )
        weights = np.exp(logs - logs.max(axis=1, keepdims=True))
        # With unequal factors, the other classes' total varies between a cell's rows. That raises
        # the mean risk of the class that the cell describes.
        other_share = self._sum_other_classes(weights) / weights.sum(axis=1)
        weights /= (1 + self._other_classes_variance(shifts, power))[:, None] ** (
            other_share[:, None] * ~self.is_cell_class
        )
        risks: Floats = weights / weights.sum(axis=1, keepdims=True)
        return risks

    def recalibrated(self, shifts: Floats, power: float) -> Tally:
        """Return the tally with its scores and its sums of class risks recalibrated.

        The new risk of class k is proportional to exp(shifts[k]) * risk[k]^power.
        """
        tally, risks = self.tally, self.risks(shifts, power)
        floored = np.maximum(risks, LOGIT_CLIP)
        sums = {
            _RISK_PREFIX + name: tally.rows * risks[:, i]
            for i, name in enumerate(class_names_in(tally))
        }
        for name, moment in _MOMENT_COLUMNS.items():
            jensen_gap = self._jensen_gap(moment * power) - moment * self._jensen_gap(power)
            sums[name] = tally.rows * self._sum_other_classes(floored**moment) * np.exp(jensen_gap)
        # The standard error of the Brier score needs individual rows, so it becomes unknown.
        sums["squared_brier"] = np.full(len(tally), np.nan)
        if np.allclose(self.within_cell_spread, 0, atol=1e-9):
            # All of a cell's rows have the same risks, so their new top class is known.
            is_top = risks.argmax(axis=1) == class_indices(tally)
            sums |= {"likeliest": tally.rows * is_top, "came_true": tally.total * is_top}
        return replace(tally, prediction=risks[self.is_cell_class], sums={**tally.sums, **sums})

    def _other_classes_variance(self, shifts: Floats, power: float) -> Floats:
        """Estimate variance(T) / mean(T)² over the rows of each cell.

        T is the other classes' part of the recalibration's denominator:

            T = sum(exp(shifts[k]) * risk[k]^power)

        The sum is over every class k except the one whose risk is the cell's score.
        """
        # A tally does not keep its rows, so the other classes' shares of their total risk are
        # assumed to follow a Dirichlet distribution.
        shares, factors = np.exp(power * self.log_risks) * ~self.is_cell_class, np.exp(shifts)
        shares /= shares.sum(axis=1, keepdims=True)
        squared_mean_shares = (shares**2).sum(axis=1)
        squares = squared_mean_shares * np.exp(
            self._jensen_gap(2 * power) - 2 * self._jensen_gap(power)
        )
        dispersion = np.clip(
            (squares - squared_mean_shares) / np.maximum(1 - squared_mean_shares, 1e-9), 0, 1
        )
        relative_variance: Floats = dispersion * (shares @ factors**2 / (shares @ factors) ** 2 - 1)
        return relative_variance

    def _sum_other_classes(self, values: Floats) -> Floats:
        """Sum a (cell, class) array over all classes but the one whose risk is the cell's score."""
        total: Floats = (values * ~self.is_cell_class).sum(axis=1)
        return total

    def _jensen_gap(self, power: float) -> Floats:
        """Estimate, for each cell, how far the mean of risk^power is from (mean risk)^power.

            gap = log(sum(mean(risk^power)) / sum(mean(risk)^power))

        The means are over the cell's rows. The sums are over every class except the one whose risk
        is the cell's score.
        """
        # The tally's columns give the exact gap at the powers 0.5 and 2. For other powers,
        # gap / (power - 1) is taken to be linear in log2(power).
        from_roots, from_squares = self.within_cell_spread
        gap: Floats = (power - 1) * np.maximum(
            from_roots + (from_squares - from_roots) * (np.log2(power) + 1) / 2, 0
        )
        return gap
