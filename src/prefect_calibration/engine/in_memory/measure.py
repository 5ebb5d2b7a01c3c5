"""The whole panel for one sample held in memory."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

from prefect_calibration.core.faults import MAX_BAD_ROWS, bad_only
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.tally import Floats
from prefect_calibration.engine.in_memory.challengers import (
    challenger_columns,
    compared,
    predictions,
)
from prefect_calibration.engine.in_memory.classes import class_columns, measure_classes
from prefect_calibration.engine.in_memory.rows import FollowUp, usable_rows
from prefect_calibration.engine.in_memory.segments import segment_rows
from prefect_calibration.engine.in_memory.tally import sample_tally
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family
from prefect_calibration.sources.columns import as_column, as_numbers
from prefect_calibration.stats.draft import DRAWN_DIGITS, rounded
from prefect_calibration.stats.grades import as_segment
from prefect_calibration.stats.thresholds import DEFAULT_THRESHOLDS

MAX_THRESHOLDS = 20
MAX_POINTS = 500
"""A regression sample of up to this many rows keeps them, to be drawn as points."""


def measure(
    y_true: Any,
    y_pred: Any,
    *,
    kind: str = "binary",
    thresholds: Sequence[float] = DEFAULT_THRESHOLDS,
    event: object = None,
    scale: str = "probability",
    weight: Any = None,
    count: Any = None,
    exposure: Any = None,
    follow_up: Any = None,
    horizon: float | None = None,
    competing: Any = None,
    segment: Any = None,
    challenger: Any = None,
    fitted: bool = False,
    exact: bool = False,
    max_bad_rows: float = MAX_BAD_ROWS,
    names: tuple[str, str] = ("y_true", "y_pred"),
    lines: Sequence[int] | None = None,
) -> Panel:
    """Judge predictions against their outcomes.

    Args:
        y_true: the outcomes, as a list, an array, or a pandas or Polars column. Binary ones are
            0/1, true/false, t/f, yes/no or y/n. Missing ones are counted and left out.
        y_pred: the predictions, in the same order. For `multiclass`, a column for each class: a
            dictionary or data frame by label, or an array as `predict_proba` gives it.
        kind: `binary` for risks, `regression` for quantities, `rate` for counts and costs, or
            `multiclass`.
        thresholds: the risks at or above which someone would act.
        event: the outcome that is the event, for other labels such as `died` and `alive`.
        scale: `probability`, `percent` or `logit`.
        weight: each row's sampling weight: one over its chance of being in the sample.
        count: how many cases each row stands for. Its outcome is then their number of events.
        exposure: for a rate, the amount that each prediction is per unit of.
        follow_up: the time to each row's event or, where it had none, to its last contact.
        horizon: the time by which the risks apply, in the same unit.
        competing: the outcome, or several, after which the event cannot happen.
        segment: a column, or several by name. Each of its values gets a panel in `segments`.
        challenger: another model's predictions, or several by name. Each is compared with `y_pred`
            on the rows that it scores, in `challengers`.
        fitted: the model was fitted on these rows, so Hosmer-Lemeshow has g - 2 degrees of freedom.
        exact: do not group a sample of over 50,000 rows on a fine grid. Slower.
        max_bad_rows: the share of rows that may be left out, and counted, for a missing or
            impossible score or a stray outcome.
        names: what error messages call the outcomes and the predictions.
        lines: each row's line in a file, for those messages.

    Raises:
        InputError: for values that cannot be used as they are. It is a `ValueError`.

    >>> panel = measure([0, 0, 1, 0, 1, None], [0.1, 0.3, 0.4, 0.5, 0.7, 0.2])
    >>> panel.rows, panel.events, panel.missing_outcomes
    (5, 2, 1)
    >>> round(panel.metrics["auc"].value, 3)
    0.833
    """
    family = family_for(kind, scale, event)
    has_events, written = family.has_events, family.scales[scale]
    thresholds = _checked_thresholds(thresholds) if has_events else ()
    outcomes = as_column(y_true, names[0])
    if not 0 <= max_bad_rows <= 1:
        raise InputError(f"max_bad_rows: {max_bad_rows:g} is not a share. Write 5% as 0.05.")
    if family.has_classes:
        beside = {"weight": weight, "count": count, "exposure": exposure, "event": event}
        beside |= {"follow_up": follow_up, "horizon": horizon, "competing": competing or None}
        beside["challenger"] = challenger_columns(challenger) or None
        beside["thresholds"] = None if thresholds == [*DEFAULT_THRESHOLDS] else thresholds
        for name in (name for name, given in beside.items() if given is not None):
            raise InputError(f"{name} does not apply to a {kind} model. Remove it.")
        columns = class_columns(y_pred, outcomes, names[1])
        for column in columns.values():
            _check_pairing(y_true, column, len(outcomes), len(as_column(column, names[1])))
        return measure_classes(
            family,
            written,
            outcomes,
            columns,
            segment=segment,
            fitted=fitted,
            exact=exact,
            max_bad_rows=max_bad_rows,
            names=names,
            lines=lines,
        )
    scores = as_column(y_pred, names[1])
    _check_pairing(y_true, y_pred, len(outcomes), len(scores))
    sizes = _sizes(family, y_true, weight=weight, count=count, exposure=exposure)
    followed = _follow_up(family, y_true, follow_up, horizon, competing)
    if "count" in sizes and (followed or event is not None):
        raise InputError(
            f"count cannot be combined with {'follow_up' if followed else 'event'}, which "
            "describes one case. Remove it, or use the rows before they are summed."
        )
    usable = usable_rows(
        outcomes,
        scores,
        family,
        written,
        event=event,
        max_bad_rows=max_bad_rows,
        names=names,
        lines=lines,
        sizes=sizes,
        follow_up=followed,
    )
    outcome, prediction, missing = usable.outcome, usable.prediction, usable.missing_outcomes
    if scores.dtype == np.float32:
        _move_onto(thresholds, prediction, written.unit)

    members = segment_rows(segment, usable.kept)
    samples = chain([usable], (usable[rows] for rows in members.values()))
    tallies = [sample_tally(family, each, thresholds, exact=exact) for each in samples]
    panel, *parts = family.panels(tallies, thresholds, fitted=fitted)
    panel.segments.update(zip(members, map(as_segment, parts), strict=True))
    for name, column in challenger_columns(challenger).items():
        other = predictions(name, _beside(y_true, column, name)[usable.kept], written, max_bad_rows)
        if as_column(column, name).dtype == np.float32:
            _move_onto(thresholds, other, written.unit)
        panel.challengers[name] = compared(name, family, usable, other, thresholds, exact=exact)
    if family.has_units and len(outcome) <= MAX_POINTS:
        order = np.lexsort((outcome, prediction))
        points = {
            "predicted": rounded(prediction[order], DRAWN_DIGITS),
            "observed": rounded(outcome[order], DRAWN_DIGITS),
        }
        panel = replace(panel, tables={**panel.tables, "points": points})
    notes = list(panel.notes)
    if missing and panel.events == panel.rows:
        notes.append("Every known outcome is an event. If empty means no event, fill in 0 there.")
    if scale == "percent" and prediction.max() <= 0.01:
        notes.append("No risk is above 1%. If the scores are probabilities, do not set scale.")
    return replace(
        panel,
        missing_outcomes=missing,
        bad_rows=sum(bad_only(usable.left_out).values()),
        left_out=usable.left_out,
        notes=tuple(notes),
    )


def _sizes(family: Family, y_true: Any, **given: Any) -> dict[str, Floats]:
    suits = {"weight": True, "count": family.has_events, "exposure": family.has_exposure}
    sizes = {name: _beside(y_true, size, name) for name, size in given.items() if size is not None}
    for name in sizes:
        if not suits[name]:
            raise InputError(f"{name} does not apply to a {family.name} model. Remove it.")
    return sizes


def _follow_up(
    family: Family, y_true: Any, time: Any, horizon: float | None, competing: Any
) -> FollowUp | None:
    labels = [] if competing is None else np.ravel(competing).tolist()
    if time is None and horizon is None and not labels:
        return None
    if not family.has_events:
        raise InputError(f"follow_up does not apply to a {family.name} model. Remove it.")
    if time is None or horizon is None:
        raise InputError(
            "Censoring and competing events need both follow_up, the time to each row's event or "
            "last contact, and horizon, the time by which the risk applies, in the same unit."
        )
    if not (isinstance(horizon, Real) and 0 < horizon < np.inf):
        raise InputError(f"horizon: give a number above 0, in follow_up's unit, not {horizon!r}.")
    return FollowUp(_beside(y_true, time, "follow_up"), float(horizon), labels)


def _beside(y_true: Any, given: Any, name: str) -> Floats:
    column = as_column(given, name)
    _check_pairing(y_true, given, len(y_true), len(column), name)
    return as_numbers(column)


def family_for(kind: str, scale: str, event: object) -> Family:
    scales = dict.fromkeys(name for family in FAMILIES.values() for name in family.scales)
    for key, given, known in (("kind", kind, tuple(FAMILIES)), ("scale", scale, tuple(scales))):
        if given not in known:
            raise InputError(f"{key}: {given!r} is unknown. {suggest(str(given), known)}")
    family = FAMILIES[kind]
    if scale not in family.scales or (event is not None and not family.has_events):
        given = "event" if scale in family.scales else f"scale {scale!r}"
        raise InputError(f"{given} does not apply to a {kind} model. Remove it.")
    return family


def _checked_thresholds(given: Sequence[float]) -> list[float]:
    thresholds = np.unique(as_numbers(np.ravel(given)))
    if len(thresholds) > MAX_THRESHOLDS:
        raise InputError(f"thresholds: give at most {MAX_THRESHOLDS}, not {len(thresholds):,}.")
    for threshold in thresholds:
        if not 0 <= threshold < 1:
            raise InputError(
                f"thresholds: {threshold:g} is not a risk between 0 and 1. Write 20% as 0.2."
            )
    return [float(threshold) for threshold in thresholds]


def _check_pairing(
    y_true: Any, y_pred: Any, outcomes: int, predictions: int, name: str = "y_pred"
) -> None:
    if outcomes != predictions:
        raise InputError(
            f"y_true has {outcomes:,} values and {name} has {predictions:,}. They must pair up."
        )
    left, right = getattr(y_true, "index", None), getattr(y_pred, "index", None)
    if left is None or right is None or not (hasattr(left, "isin") and hasattr(right, "isin")):
        return
    if not left.equals(right) and left.isin(right).all():
        raise InputError(
            f"y_true and {name} have the same index in different orders. Pair them by label with "
            f"{name}.loc[y_true.index], or by position with {name}.to_numpy()."
        )


def _move_onto(thresholds: Sequence[float], widened: Floats, unit: float) -> None:
    """In single precision 0.7 is 0.69999999, which would fall short of a threshold of 0.7."""
    for threshold in thresholds:
        widened[widened == float(np.float32(threshold * unit)) / unit] = threshold
