"""A sample in memory whose predictions are a risk for each class."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.faults import UNKNOWN_OUTCOME
from prefect_calibration.core.named import by_name, has_names
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import plain_text
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.engine.in_memory.rows import RowFault, described
from prefect_calibration.engine.in_memory.segments import segment_rows
from prefect_calibration.errors import InputError
from prefect_calibration.families.base import Family
from prefect_calibration.families.scales import Scale
from prefect_calibration.sources.columns import are_classes, as_column, as_numbers, as_places
from prefect_calibration.stats import classes
from prefect_calibration.stats.grid import EXACT_LIMIT, Grid, on_grid
from prefect_calibration.text.left_out import PREDICTED_CLASSES, no_class


def class_columns(given: Any, outcomes: NDArray[Any], name: str) -> dict[str, Any]:
    """Each class's column. A data frame's may share a prefix, such as `p_`. Those of an array are
    the classes 0, 1, 2 and so on, or else the outcomes in sorted order, as in scikit-learn."""
    labels = [*dict.fromkeys(outcomes[~np.isnan(as_places(outcomes, ()))].tolist())]
    if has_names(given):
        named = by_name(given)
        names, columns = list(named), list(named.values())
        if not np.isfinite(as_places(np.array(labels, object), names)).any():
            names = _without_prefix(names)
    else:
        table = np.asarray(given, dtype=object if isinstance(given, list) else None)
        if table.ndim != 2:
            raise InputError(f"{name}: give a column of risks for each class.")
        names, columns = [str(place) for place in range(table.shape[1])], list(table.T)
        if np.isinf(as_places(np.array(labels, object), names)).any():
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


def measure_classes(
    family: Family,
    scale: Scale,
    outcomes: NDArray[Any],
    columns: Mapping[str, Any],
    *,
    segment: Any,
    fitted: bool,
    exact: bool,
    max_bad_rows: float,
    names: tuple[str, str],
    lines: Sequence[int] | None,
) -> Panel:
    written = np.array([as_numbers(as_column(each, names[1])) for each in columns.values()])
    place = as_places(outcomes, list(columns))
    is_known = ~np.isnan(place)
    if not is_known.any():
        raise InputError(f"{names[0]}: no row has an outcome ({len(place):,} are missing).")
    risks = np.clip(scale.prediction(written), 0, 1)
    tests = {
        "bad_outcome": (np.isinf(place), names[0], f"are not {no_class(list(columns))}."),
        "no_score": (np.isnan(written).any(axis=0), names[1], "lack a class's risk. Fill it in."),
        "bad_score": (
            ~(scale.allows(written).all(axis=0) & classes.sums_to_one(risks.sum(axis=0))),
            names[1],
            f"are not {scale.valid.replace('predictions.scale', 'scale')}.",
        ),
    }
    kept, faults = is_known.copy(), {}
    for why, (rows, column, text) in tests.items():
        if (rows & kept).any():
            faults[why] = RowFault(rows & kept, column, text.__str__)
        kept &= ~rows
    left_out = {why: int(fault.rows.sum()) for why, fault in faults.items()}
    if excess := _excess(family, place, kept, len(columns), max_bad_rows):
        raise InputError(" ".join([*(described(each, lines) for each in faults.values()), excess]))
    risks, place = risks[:, kept], place[kept]
    if are_classes(risks.ravel()):
        raise InputError(f"{names[1]}: {PREDICTED_CLASSES}")

    def tally_of(rows: Any) -> Tally:
        parts = [
            classes.named(_tally(family, own, risks[:, rows], place[rows], exact), own, [*columns])
            for own in range(len(columns))
        ]
        return classes.stacked(parts)

    members = segment_rows(segment, kept)
    tallies = [tally_of(rows) for rows in (slice(None), *members.values())]
    whole, *of_segments = family.panels(tallies, (), fitted=fitted)
    # "An impossible score" alone would not say what to mend.
    causes = [f"{each.column}: some values {each.describe()}" for each in faults.values()]
    return replace(
        whole,
        notes=tuple(causes),
        segments=dict(zip(members, of_segments, strict=True)),
        missing_outcomes=int((~is_known).sum()),
        bad_rows=sum(left_out.values()),
        left_out=left_out,
    )


def _excess(
    family: Family, place: Floats, kept: NDArray[np.bool_], count: int, max_bad_rows: float
) -> str | None:
    """Why the bad rows cannot be left out, if they cannot."""
    lost = place[~np.isnan(place) & ~kept]
    allowance = family.allowance("max_bad_rows", max_bad_rows)
    found = [allowance.too_many(len(lost), len(kept)), None if kept.any() else "No row is left."]
    for own in range(count if kept.any() else 0):
        at_stake = (lost == own).sum() + UNKNOWN_OUTCOME * np.isinf(lost).sum()
        found.append(
            allowance.too_telling(len(lost), at_stake, kept.sum(), (place[kept] == own).sum())
        )
    return next(filter(None, found), None)


def _tally(family: Family, own: int, risks: Floats, place: Floats, exact: bool) -> Tally:
    prediction, outcome = risks[own], (place == own).astype(np.float64)
    sums = classes.class_sums(own, outcome, list(risks), np.sqrt, np.where)
    if exact or len(outcome) <= EXACT_LIMIT:
        return replace(Tally.of(prediction, outcome), sums=sums)
    (grid,) = family.grids(len(outcome), float(prediction.mean()), float(prediction.std()))
    fine = Grid(grid.centre, grid.reach, max(grid.cells, *family.memory_cells))
    return on_grid(prediction, outcome, family.cuts, [fine], row_sums=sums)
