"""Which rows of a sample in memory can be used. A few bad ones are left out, and many refused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.errors import InputError
from prefect_calibration.core.faults import UNKNOWN_OUTCOME, Allowance
from prefect_calibration.core.tally import Floats
from prefect_calibration.families.base import Family
from prefect_calibration.families.scales import Scale
from prefect_calibration.sources.columns import (
    are_classes,
    as_events,
    as_numbers,
    stray_outcomes,
)
from prefect_calibration.text.left_out import PREDICTED_CLASSES

# Squares of larger values, and their squares, would overflow.
_LARGEST = 1e70
_CORRECT = "Correct or remove those rows."
_NOT_A_NUMBER = f"are not numbers, or are infinite or beyond 1e70. {_CORRECT}"


class _Fault(NamedTuple):
    rows: NDArray[np.bool_]
    column: str
    describe: Callable[[], str]


@dataclass(frozen=True, eq=False)
class UsableRows:
    """`kept` is true for each given row that is among them; `left_out` counts the bad ones."""

    outcome: Floats
    prediction: Floats
    kept: NDArray[np.bool_]
    missing_outcomes: int
    left_out: dict[str, int]


def usable_rows(
    outcomes: NDArray[Any],
    scores: NDArray[Any],
    family: Family,
    scale: Scale,
    *,
    event: object,
    max_bad_rows: float,
    names: tuple[str, str],
    lines: Sequence[int] | None,
) -> UsableRows:
    """Raises an `InputError` where too many rows are bad, with their count and the first."""
    outcome = as_events(outcomes, event) if family.has_events else as_numbers(outcomes)
    score = as_numbers(scores)
    is_known = ~np.isnan(outcome)
    if not is_known.any():
        raise InputError(f"{names[0]}: no row has an outcome ({len(outcome):,} are missing).")
    is_stray, is_unscored = np.abs(outcome) >= _LARGEST, np.isnan(score)
    is_valid = (np.abs(score) < _LARGEST) & (scale.is_line | scale.allows(score))
    stray = partial(stray_outcomes, outcomes, event) if family.has_events else _NOT_A_NUMBER.format
    faults = {
        "bad_outcome": _Fault(is_stray, names[0], stray),
        "no_score": _Fault(
            is_unscored & is_known & ~is_stray, names[1], lambda: f"are missing. {_CORRECT}"
        ),
        "bad_score": _Fault(
            ~(is_valid | is_unscored | is_stray) & is_known,
            names[1],
            lambda: _impossible(score[is_known & ~is_unscored], scale),
        ),
    }
    counts = {why: n for why, fault in faults.items() if (n := int(np.count_nonzero(fault.rows)))}
    kept = is_known & is_valid & ~is_stray
    if bad := sum(counts.values()):
        allowance = Allowance("max_bad_rows", max_bad_rows, family.tolerances(1, 1, 1)["level"])
        excess = allowance.too_many(bad, len(kept)) or (None if kept.any() else "No row is left.")
        if family.has_events and not excess:
            lost = outcome[is_known & ~kept]
            at_stake = float(np.where(np.isinf(lost), UNKNOWN_OUTCOME, lost).sum())
            excess = allowance.too_telling(bad, at_stake, kept.sum(), outcome[kept].sum())
        if excess:
            raise InputError(" ".join([*(_evidence(faults[why], lines) for why in counts), excess]))
    if not kept.all():
        outcome, score = outcome[kept], score[kept]
    if not scale.is_line:
        score = np.clip(score, scale.low, scale.high)
    prediction = scale.prediction(score)
    if family.has_events and are_classes(prediction):
        raise InputError(f"{names[1]}: {PREDICTED_CLASSES}")
    return UsableRows(outcome, prediction, kept, int(np.count_nonzero(~is_known)), counts)


def _evidence(fault: _Fault, lines: Sequence[int] | None) -> str:
    at = np.flatnonzero(fault.rows)
    place = f"in row {at[0] + 1:,}" if lines is None else f"on line {lines[int(at[0])]}"
    count = f"{len(at):,} of {len(fault.rows):,} values"
    return f"{fault.column}: {count} {fault.describe()} The first is {place}."


def _impossible(scores: Floats, scale: Scale) -> str:
    """What is wrong with the scores, and the cure. The scale is never guessed."""
    scores = scores[np.abs(scores) < _LARGEST]
    if scale.is_line or scale.allows(scores).all():
        return _NOT_A_NUMBER
    low, high = scores.min(), scores.max()
    cure = (
        "If they are log-odds, set scale to logit; if they are quantities, set kind to "
        "regression; if they are codes for a missing score, remove those rows."
    )
    if scale.name == "probability" and low >= 0 and high <= 100:
        cure = "If they are percentages, set scale to percent."
    return (
        f"do not lie between {scale.low:g} and {scale.high:g}; the scores run from {low:.10g} to "
        f"{high:.10g}. {cure}"
    )
