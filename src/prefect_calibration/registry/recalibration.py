"""Defines the recalibration function, which serving code loads and applies to scores."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from prefect_calibration.core.columns import (
    as_column,
    as_numbers,
    columns_by_name,
    has_named_columns,
)
from prefect_calibration.core.offsets import Offset
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.errors import InputError
from prefect_calibration.families import scale_named
from prefect_calibration.families.base import Family
from prefect_calibration.stats.classes import sums_to_one
from prefect_calibration.stats.logistic import RecalibrationStep


@dataclass(frozen=True)
class Recalibration:
    """A function that turns a model's raw scores into corrected scores.

    It keeps the order of the scores, except that it may give some groups of rows an offset.

    Get one from `Store.active_map`, or load an exported one with `from_json`. Always apply it to
    raw scores, because it already includes any recalibration that it was fitted on top of.

    Attributes:
        steps: The transformations that are applied in turn on the link scale. With no steps, the
            recalibration leaves scores unchanged.
        scale: The scale of both the raw and the corrected scores: `probability`, `percent` or
            `logit` for risks, `amount` for a regression, and `rate` for a rate.
        version: The number of the recalibration in its monitor, or None if it has none.
        classes: For a multiclass model, the label and the column of each class.
        offsets: The amounts that are added on the link scale, before the steps, to the scores of
            some groups of rows.
        monitor: The name of the monitor that fitted it, or None.
        model_version: The model version whose scores it corrects, or None.

    Examples:
        >>> halved_odds = Recalibration.from_json(
        ...     '{"version": 1, "scale": "percent", "steps": [{"intercept": -0.693, "slope": 1}]}'
        ... )
        >>> halved_odds
        <Recalibration 1 (percent): intercept -0.693, slope 1>
        >>> halved_odds.apply([50, 20, None]).round(1)
        array([33.3, 11.1,  nan])
    """

    steps: tuple[RecalibrationStep, ...] = ()
    scale: str = "probability"
    version: int | None = None
    classes: tuple[tuple[str, str], ...] = ()
    offsets: tuple[Offset, ...] = ()
    monitor: str | None = field(default=None, compare=False)
    model_version: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        scale_named(self.scale)
        for step in self.steps:
            if not (np.isfinite(np.hstack([*step.to_dict().values()])).all() and step.spread > 0):
                raise InputError(f"steps: {step} needs finite numbers and a positive spread.")
            if len(step.shifts) != len(self.classes):
                raise InputError(f"steps: {step} needs one shift for each class.")
            if step.min_slope <= 0 or step.bounds[0] > step.bounds[1]:
                raise InputError(f"steps: {step} is not increasing, so it would change ranks.")
        if self.offsets and (
            self.classes or not np.isfinite([x.offset for x in self.offsets]).all()
        ):
            raise InputError("offsets: they must be finite numbers, and do not apply to classes.")

    @property
    def is_identity(self) -> bool:
        """Whether the recalibration leaves every score unchanged."""
        return not (self.steps or self.offsets)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the offsets need."""
        return list(dict.fromkeys(each.column for each in self.offsets))

    def __repr__(self) -> str:
        if self.is_identity:
            return "<Recalibration: leaves scores unchanged>"
        name = "Recalibration" if self.version is None else f"Recalibration {self.version}"
        return f"<{name} ({self.scale}): {self.describe()}>"

    def describe(self) -> str:
        """Return the recalibration's steps in a few words, such as "intercept -0.5, slope 1"."""
        steps = [
            f"intercept {step.intercept:.3g}, slope {step.slope:.3g}"
            + (", with a cubic bend" if step.square or step.cube else "")
            + (", kept within {:.3g} to {:.3g}".format(*step.bounds) if step.is_bounded else "")
            + (", with a shift for each class" if step.shifts else "")
            for step in self.steps
        ]
        steps = [f"offsets by {', '.join(self.columns)}"] * bool(self.offsets) + steps
        return "; then ".join(steps)

    def apply(self, predictions: ArrayLike, data: Any = None) -> Floats:
        """Return the corrected scores.

        Args:
            predictions: One raw score, or an array of them. For a multiclass model, give an array
                with one column for each class, in the order of `classes`. A dictionary or data
                frame also works, if its keys are the classes' labels or column names.
            data: A data frame or dictionary with the same rows, which holds the `columns` that the
                offsets need. It is not used if there are no offsets.

        Returns:
            An array of the same shape and on the same scale, with NaN for each missing score.
                The columns of a multiclass result are in the order of `classes`.

        Raises:
            InputError: If a score is impossible on this scale, if a row of class risks does not
                sum to 1, or if a binary model's scores come with both columns of `predict_proba`.
                Also if `data` lacks a column that is needed.

        Examples:
            >>> exported = '{"version": 1, "scale": "probability", "steps": [{"intercept": -0.5}]}'
            >>> Recalibration.from_json(exported).apply([0.1, 0.5]).round(3)
            array([0.063, 0.378])
        """
        scale = scale_named(self.scale)
        scores = self._class_matrix(predictions) if self.classes else _as_scores(predictions)
        low, high = scale.low, scale.high
        if (outside := scores[~(scale.allows(scores) | np.isnan(scores))]).size:
            value = f"{outside[0]:g}" if np.isfinite(outside[0]) else "a value is not a number, or"
            raise InputError(
                f"predictions: {value} is outside {low:g} to {high:g}. This recalibration "
                f"takes scores on the scale {self.scale!r}."
            )
        scores = np.clip(scores, low, high)
        if self.classes:
            totals = scores.sum(axis=-1) / scale.unit
            if not (sums_to_one(totals, len(self.classes)) | np.isnan(totals)).all():
                raise InputError(f"predictions: the risks of a row must sum to {scale.unit:g}.")
        elif high == scale.unit and _are_both_classes(scores / scale.unit):
            raise InputError(
                "predictions: these are the risks of both outcomes, but only the risk of the event "
                "can be corrected. From predict_proba, pass [:, 1]."
            )
        if self.is_identity:
            return scores[()]
        offsets = (
            self._offsets_of_rows(data, scores.size).reshape(scores.shape) if self.offsets else 0
        )
        corrected: Floats = scale.recalibrated(
            scores, lambda x: self.apply_to_linear_predictor(x + offsets)
        )
        return corrected

    def _offsets_of_rows(self, data: Any, row_count: int) -> Floats:
        """Return the total offset of each row of `data`."""
        given = columns_by_name(data) if has_named_columns(data) else {}
        named, total = {name.lower(): each for name, each in given.items()}, np.zeros(row_count)
        for name in self.columns:
            if name.lower() not in named:
                raise InputError(f"data: this recalibration needs the column {name!r}.")
            column = named[name.lower()]
            values = as_column([column] if np.ndim(column) == 0 else column, name)
            if len(values) != row_count:
                raise InputError(
                    f"data: {name} has {len(values):,} rows, for {row_count:,} scores."
                )
            for each in self.offsets:
                total += each.offset * each.matches_values(values) if each.column == name else 0
        return total

    def wrap(self, model: Any) -> Any:
        """Return a scikit-learn estimator that gives a fitted model's corrected predictions.

        The estimator can be pickled. If there are offsets, its input must be a data frame that has
        their `columns`. The wrapped model gets only the columns that it was fitted on.

        Args:
            model: A fitted classifier or, for a regression or a rate, a fitted regressor.

        Raises:
            InputError: If the model is not of the kind that this recalibration corrects.

        Examples:
            >>> from sklearn.dummy import DummyClassifier
            >>> model = DummyClassifier().fit([[0], [0]], [0, 1])
            >>> exported = '{"version": 1, "scale": "probability", "steps": [{"intercept": -0.5}]}'
            >>> Recalibration.from_json(exported).wrap(model).predict_proba([[0]]).round(3)
            array([[0.622, 0.378]])
        """
        # The module is imported by name because it imports this one, and needs scikit-learn.
        return import_module(f"{__package__}.estimators").wrap(self, model)

    def applied_to(self, family: Family, tally: Tally) -> Tally:
        """Return a tally of raw scores with its scores corrected."""
        moved = self._with_offsets(family, tally, 1)
        return family.recalibrated(moved, self.apply_to_linear_predictor) if self.steps else moved

    def undone_in(self, family: Family, tally: Tally) -> Tally:
        """Return a tally of corrected scores with its raw scores restored."""
        if self.classes:
            for step in reversed(self.steps):
                shifts = tuple(-each / step.slope for each in step.shifts)
                tally = family.recalibrated(
                    tally, RecalibrationStep(0, 1 / step.slope, shifts=shifts)
                )
            return tally
        limit = 5 * (np.abs(linear := family.linear_predictor(tally)).max() + np.ptp(linear)) or 1
        grid = np.linspace(-limit, limit, 20_001)
        corrected = self.apply_to_linear_predictor(grid)
        # A bounded recalibration is flat beyond its bounds, where it has no inverse.
        rises = np.diff(corrected) > 0
        if (is_kept := np.append(rises, False) | np.append(False, rises)).any():
            tally = family.recalibrated(
                tally, lambda x: np.interp(x, corrected[is_kept], grid[is_kept])
            )
        return self._with_offsets(family, tally, -1)

    def _with_offsets(self, family: Family, tally: Tally, sign: int) -> Tally:
        if not (self.offsets and len(tally)):
            return tally
        total = sum(x.offset * x.matches_codes(tally.group_codes(x.column)) for x in self.offsets)
        return family.recalibrated(tally, lambda x: x + sign * total)

    def _class_matrix(self, given: Any) -> Floats:
        """Return multiclass scores as an array whose last axis follows the order of `classes`."""
        labels, columns = zip(*self.classes, strict=True)
        if has_named_columns(given):
            named = {name.lower(): column for name, column in columns_by_name(given).items()}
            names = [[name.lower() for name in each] for each in (columns, labels)]
            if not (wanted := next((each for each in names if named.keys() >= {*each}), None)):
                raise InputError(f"predictions: give the columns {', '.join(columns)}.")
            given = np.stack([_as_scores(named[name]) for name in wanted], axis=-1)
        rows = _as_scores(given)
        if rows.shape[-1:] != (len(labels),):
            raise InputError(f"predictions: give each row a risk of {', '.join(labels)}, in order.")
        return rows

    def apply_to_linear_predictor(self, x: Floats) -> Floats:
        """Apply the steps to linear predictors, such as logits."""
        for step in self.steps:
            x = step(x)
        return x

    def then(self, step: RecalibrationStep) -> Self:
        """Return a recalibration that applies this one and then `step`."""
        last = self.steps[-1].then(step) if self.steps else (step,)
        return replace(self, steps=(*self.steps[:-1], *last))

    def to_dict(self) -> dict[str, Any]:
        """Return the recalibration as a dictionary of JSON types.

        Examples:
            >>> Recalibration().to_dict()
            {'version': None, 'scale': 'probability', 'steps': []}
        """
        # The offsets are written as a first step. A release that knows no offsets then refuses the
        # JSON, where it would have ignored another key.
        steps = [{"offsets": [each.to_dict() for each in self.offsets]}] if self.offsets else []
        steps += [step.to_dict() for step in self.steps]
        names = {"monitor": self.monitor, "model_version": self.model_version}
        classes = [{"label": label, "column": column} for label, column in self.classes]
        plain = {"version": self.version, "scale": self.scale, "steps": steps}
        return (names if self.monitor else {}) | plain | ({"classes": classes} if classes else {})

    @classmethod
    def from_dict(cls, given: Mapping[str, Any]) -> Self:
        """Rebuild a recalibration from the result of `to_dict`."""
        steps, offsets = list(given["steps"]), []
        if steps and "offsets" in steps[0]:
            offsets = [Offset(**each) for each in steps.pop(0)["offsets"]]
        return cls(
            tuple(RecalibrationStep(**step) for step in steps),
            given["scale"],
            given["version"],
            tuple((each["label"], each["column"]) for each in given.get("classes", ())),
            tuple(offsets),
            given.get("monitor"),
            given.get("model_version"),
        )

    def to_json(self) -> str:
        """Return the JSON text that `recalibration export` prints and `from_json` reads.

        Examples:
            >>> Recalibration.from_json(Recalibration().to_json())
            <Recalibration: leaves scores unchanged>
        """
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Load a recalibration from its exported JSON.

        Args:
            text: The output of `recalibration export` or of `to_json`.

        Returns:
            The recalibration, ready to apply.

        Raises:
            InputError: If the text is not such JSON, or the function is not increasing.

        Examples:
            >>> exported = '{"version": 2, "scale": "logit", "steps": [{"slope": 0.8}]}'
            >>> Recalibration.from_json(exported)
            <Recalibration 2 (logit): intercept 0, slope 0.8>
        """
        try:
            return cls.from_dict(json.loads(text))
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise InputError(
                f"This is not the JSON of `recalibration export` ({error!r})."
            ) from None


def _are_both_classes(risks: Floats) -> bool:
    """Return whether an array has two columns that sum to 1, as `predict_proba` returns."""
    totals = risks.sum(axis=1) if risks.shape[1:] == (2,) else np.empty(0)
    totals = totals[~np.isnan(totals)]
    return bool(len(totals) and np.allclose(totals, 1, atol=1e-3))


def _as_scores(given: Any) -> Floats:
    """Convert scores of any shape to an array of floats.

    A missing or masked value becomes NaN, and text that is not a number becomes infinity.
    """
    scores = np.asarray(given.tolist() if np.ma.isMaskedArray(given) else given)
    return as_numbers(scores.ravel()).reshape(scores.shape)
