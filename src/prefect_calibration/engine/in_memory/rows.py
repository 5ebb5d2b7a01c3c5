"""Which rows of a sample in memory can be used. A few bad ones are left out, and many refused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.faults import UNKNOWN_OUTCOME, bad_only
from prefect_calibration.core.tally import Floats
from prefect_calibration.errors import InputError
from prefect_calibration.families.base import Family
from prefect_calibration.families.scales import Scale
from prefect_calibration.sources.columns import (
    are_classes,
    as_events,
    as_numbers,
    is_among,
    stray_outcomes,
)
from prefect_calibration.sources.weights import LEAST, MOST, MOST_COUNTED, size_faults
from prefect_calibration.stats.censoring import Flags, is_out_of_reach
from prefect_calibration.text.left_out import (
    END_FAULTS,
    OUT_OF_REACH,
    PREDICTED_CLASSES,
    SIZE_FAULTS,
    WHOLE_EVENTS,
)

# Squares of larger values, and their squares, would overflow.
_LARGEST = 1e70
_CORRECT = "Correct or remove those rows."
_NOT_A_NUMBER = f"are not numbers, or are infinite or beyond 1e70. {_CORRECT}"
_NO_ENDING = (
    "are neither the event nor the mark of a censored row. Name competing events with competing; "
    "for labels other than 0/1, true/false or yes/no, set event."
)


class RowFault(NamedTuple):
    rows: NDArray[np.bool_]
    column: str
    describe: Callable[[], str]


class FollowUp(NamedTuple):
    """For how long each row was followed, and the outcomes that rule the event out."""

    time: Floats
    horizon: float
    competing: Sequence[object] = ()


@dataclass(frozen=True, eq=False)
class UsableRows:
    """`kept` is true for each given row that is among them; `left_out` counts the others.

    `follow_up` is when each row left, in horizons, and whether it was censored.
    """

    outcome: Floats
    prediction: Floats
    kept: NDArray[np.bool_]
    missing_outcomes: int
    left_out: dict[str, int]
    sizes: Mapping[str, Floats] = field(default_factory=dict)
    follow_up: tuple[Floats, Flags] | None = None

    def __getitem__(self, at: NDArray[Any] | slice) -> "UsableRows":
        """Some of the rows. The counts stay those of all."""
        return replace(
            self,
            outcome=self.outcome[at],
            prediction=self.prediction[at],
            sizes={name: size[at] for name, size in self.sizes.items()},
            follow_up=self.follow_up and (self.follow_up[0][at], self.follow_up[1][at]),
        )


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
    sizes: Mapping[str, Floats] | None = None,
    follow_up: FollowUp | None = None,
) -> UsableRows:
    """Raises an `InputError` where too many rows are bad, with their count and the first."""
    sizes = {name: _size(size, is_count=name == "count") for name, size in (sizes or {}).items()}
    is_censored = np.zeros(len(outcomes), bool)
    if follow_up:
        outcome, is_censored = _at_the_horizon(outcomes, event, follow_up)
    elif "count" in sizes:
        outcome = as_numbers(outcomes)
        outcome = np.where(
            (outcome < 0) | (outcome > np.floor(outcome)) | (outcome > MOST_COUNTED),
            np.inf,
            outcome,
        )
    else:
        outcome = as_events(outcomes, event) if family.has_events else as_numbers(outcomes)
    score = as_numbers(scores)
    is_known = ~np.isnan(outcome)
    if not is_known.any():
        raise InputError(f"{names[0]}: no row has an outcome ({len(outcome):,} are missing).")
    least, most = max(family.outcomes.low, -_LARGEST), min(family.outcomes.high, _LARGEST)
    is_stray, is_unscored = (outcome < least) | (outcome > most), np.isnan(score)
    is_valid = (score > -_LARGEST) & (score < _LARGEST)
    if not scale.is_line:
        is_valid &= scale.allows(score)
    stray = partial(stray_outcomes, outcomes, event) if family.has_events else _NOT_A_NUMBER.format
    if family.outcomes.low == 0:
        stray = f"are not {family.outcomes.valid}.".format
    if "count" in sizes:
        stray = f"are not {WHOLE_EVENTS}.".format
    elif follow_up:
        stray = _NO_ENDING.format
    faults = {
        "bad_outcome": RowFault(is_stray, names[0], stray),
        "no_score": RowFault(
            is_unscored & is_known & ~is_stray, names[1], lambda: f"are missing. {_CORRECT}"
        ),
        "bad_score": RowFault(
            ~(is_valid | is_unscored | is_stray) & is_known,
            names[1],
            lambda: impossible(score[is_known & ~is_unscored], scale),
        ),
    }
    kept = is_known & is_valid & ~is_stray
    for why, fault in _further_faults(outcome, sizes, follow_up).items():
        faults[why] = fault._replace(rows=fault.rows & kept)
        kept &= ~fault.rows
    # As in a monitor, a summed row counts as the rows that it stands for.
    count = np.broadcast_to(1.0, kept.shape)
    if "count" in sizes:
        count = np.fmax(np.maximum(sizes["count"], 1), np.where(is_stray, 0, outcome))
    counts = {
        why: int(count[fault.rows].sum()) for why, fault in faults.items() if fault.rows.any()
    }
    bad = sum(bad_only(counts).values())
    if bad or not kept.any():
        allowance = family.allowance("max_bad_rows", max_bad_rows)
        excess = allowance.too_many(bad, count.sum()) or (None if kept.any() else "No row is left.")
        if family.sides and not excess:
            is_bad = np.logical_or.reduce([faults[why].rows for why in bad_only(counts)])
            # An amount above 0 is one event.
            events = np.where(
                is_stray, UNKNOWN_OUTCOME * count, np.minimum(np.ceil(outcome), count)
            )
            excess = allowance.too_telling(
                bad, events[is_bad].sum(), count[kept].sum(), events[kept].sum()
            )
        if excess:
            raise InputError(" ".join([*(described(faults[why], lines) for why in counts), excess]))
    if not kept.all():
        outcome, score = outcome[kept], score[kept]
        sizes = {name: size[kept] for name, size in sizes.items()}
    if not (scale.is_line or scale.low <= score.min() <= score.max() <= scale.high):
        score = np.clip(score, scale.low, scale.high)
    prediction = scale.prediction(score)
    if family.has_events and are_classes(prediction):
        raise InputError(f"{names[1]}: {PREDICTED_CLASSES}")
    ends = None
    if follow_up:
        time = follow_up.time[kept]
        ends = np.minimum(time / follow_up.horizon, 1), is_censored[kept]
        if is_out_of_reach(*ends):
            evidence = f"it is {follow_up.horizon:g}, and the longest follow-up is {time.max():g}"
            raise InputError(f"horizon: {evidence}: {OUT_OF_REACH}")
    return UsableRows(outcome, prediction, kept, int(count[~is_known].sum()), counts, sizes, ends)


def _size(given: Floats, *, is_count: bool) -> Floats:
    """As `sources.values.size` reads it."""
    is_valid = (given >= 0) & (given <= (MOST_COUNTED if is_count else MOST))
    if is_count:
        is_valid &= given == np.floor(given)
    return np.where(is_valid, np.where(given < LEAST, 0.0, given), -1.0)


def _at_the_horizon(
    outcomes: NDArray[Any], event: object, follow_up: FollowUp
) -> tuple[Floats, Flags]:
    """Whether the event came by the horizon, and who was lost before it."""
    if is_among(np.array([named := 1 if event is None else event]), follow_up.competing)[0]:
        raise InputError(f"competing lists {named!r}, which is the event.")
    competes = is_among(outcomes, follow_up.competing)
    outcome = np.zeros(len(outcomes))
    outcome[~competes] = as_events(outcomes[~competes], event)
    is_censored = (follow_up.time < follow_up.horizon) & ~competes & ~(outcome > 0)
    outcome[is_censored | ((follow_up.time > follow_up.horizon) & (outcome == 1))] = 0
    return outcome, is_censored


def _further_faults(
    outcome: Floats, sizes: Mapping[str, Floats], follow_up: FollowUp | None
) -> dict[str, RowFault]:
    faults = {}
    for why, rows in size_faults(sizes, outcome).items():
        name, text = SIZE_FAULTS.get(why, (" or ".join(sizes), "0, and count for nothing"))
        faults[why] = RowFault(rows, name, f"are {text}.".format)
    if follow_up:
        found = {"no_end": ~np.isfinite(follow_up.time), "early_end": follow_up.time < 0}
        faults |= {
            why: RowFault(rows, "follow_up", f"are {END_FAULTS[why]}.".format)
            for why, rows in found.items()
        }
    return faults


def described(fault: RowFault, lines: Sequence[int] | None) -> str:
    at = np.flatnonzero(fault.rows)
    place = f"in row {at[0] + 1:,}" if lines is None else f"on line {lines[int(at[0])]}"
    count = f"{len(at):,} of {len(fault.rows):,} values"
    return f"{fault.column}: {count} {fault.describe()} The first is {place}."


def impossible(scores: Floats, scale: Scale) -> str:
    """What is wrong with the scores, and the cure. The scale is never guessed."""
    scores = scores[np.abs(scores) < _LARGEST]
    if scale.is_line or scale.allows(scores).all():
        return _NOT_A_NUMBER
    low, high = scores.min(), scores.max()
    if scale.high > scale.unit:
        return f"are not {scale.valid}."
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
