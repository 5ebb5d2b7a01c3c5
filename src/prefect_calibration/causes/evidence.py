"""Turns the result of the search for a cause into evidence that protects people's privacy.

No statistic in the evidence is based on fewer people than `privacy.min_group`, by default ten.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from prefect_calibration.causes.search import (
    RIDGE,
    BinnedColumn,
    CandidateCause,
    GroupError,
    SearchSettings,
    design_matrix,
    find_broken_bins,
    index_column,
    linear_predictor_of,
    with_positive_weight,
)
from prefect_calibration.core.evidence import Cause, CauseBin, GroupMeans, OtherRowsState
from prefect_calibration.core.small_groups import min_group
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.window_data import MISSING_BIN, Bins
from prefect_calibration.families.base import Family
from prefect_calibration.stats.logistic import FitError
from prefect_calibration.text.calibration import describe_bins, shift_text

MAX_TABLE_ROWS = 24
"""The approximate maximum number of rows in a cause's table. Smaller bins are merged."""


def cause_of(settings: SearchSettings, candidate: CandidateCause) -> Cause:
    """Build the evidence that describes a cause which the search has found.

    The evidence gives the cause's share of the rows, the mean score and mean outcome of its rows,
    and a table of these figures for each bin of its column. The means and the table are suppressed
    if the rows inside the cause, or those outside it, are a small group.
    """
    family, column, bin_indexes = settings.family, candidate.column, candidate.bin_indexes
    other_indexes = [index for index in column.bins.display_order if index not in bin_indexes]
    inside_residual, other_residual = candidate.inside.residual_sum, candidate.outside.residual_sum
    inside_cells = _cells_in_bins(column.current, bin_indexes)
    other_cells = _cells_in_bins(column.current, other_indexes)
    is_safe = not (_is_small(family, inside_cells) or _is_small(family, other_cells))
    predicted, observed = _rounded_means(inside_cells) if is_safe else (None, None)
    reference_share = float(column.shares(column.reference)[bin_indexes].sum())
    return Cause(
        column=column.name,
        is_segment=column.is_segment,
        values=describe_bins(column.bins, bin_indexes),
        broken_input=candidate.is_broken,
        accounts_for=round(
            1.0
            if inside_residual * other_residual <= 0
            else inside_residual / (inside_residual + other_residual),
            2,
        ),
        share=round(float(column.shares(column.current)[bin_indexes].sum()), 3),
        reference_share=round(reference_share, 3) if len(column.reference) else None,
        predicted=predicted,
        observed=observed,
        rest=_classify_other_rows(settings, candidate),
        bins=_cause_table(family, column, bin_indexes) if is_safe else [],
    )


def ungrouped_gain(family: Family, candidate: CandidateCause) -> float | None:
    """Return the value of `Cause.ungrouped_gain`, or None if it cannot be estimated."""
    cells = with_positive_weight(candidate.column.current)
    x, line = linear_predictor_of(family, cells), design_matrix(family, cells)
    is_inside = np.isin(index_column(cells, "bin"), candidate.bin_indexes)

    def gain(design: Floats) -> float:
        fitted = family.link.inverse(x + design @ family.fit(design, cells, x, RIDGE))
        return float(
            (family.losses(cells) - family.losses(replace(cells, prediction=fitted))).sum()
        )

    try:
        ungrouped, grouped = gain(line), gain(np.column_stack([line, is_inside]))
    except FitError:
        return None
    return round(min(max(ungrouped / grouped, 0), 1), 2) if grouped > 0 else None


def shift_cause(name: str, bins: Bins, reference_counts: Floats, current_counts: Floats) -> Cause:
    """Build the evidence that says which of a feature's bins gained rows in a shift.

    If some bins grew so abruptly that the feature's data is probably faulty, the cause names those
    bins. Otherwise it names the bins that gained most: those whose gain in share of the rows is at
    least a quarter of the largest gain.

    Args:
        name: The name of the feature.
        reference_counts: The row count of each bin in the reference.
        current_counts: The row count of each bin since the shift.
    """
    reference_shares = reference_counts / max(reference_counts.sum(), 1)
    current_shares = current_counts / max(current_counts.sum(), 1)
    broken_bins = find_broken_bins(bins, reference_shares, current_shares, None)
    gains = current_shares - reference_shares
    bin_indexes = broken_bins or [
        index for index in bins.display_order if gains[index] >= gains.max() / 4
    ]
    is_safe = (
        not 0
        < min(
            current_counts[bin_indexes].sum(),
            current_counts.sum() - current_counts[bin_indexes].sum(),
        )
        < min_group()
    )
    cause = Cause(
        column=name,
        is_segment=False,
        values=describe_bins(bins, bin_indexes),
        broken_input=bool(broken_bins),
        share=round(float(current_shares[bin_indexes].sum()), 3) if is_safe else None,
        reference_share=round(float(reference_shares[bin_indexes].sum()), 3),
    )
    return cause.updated(text=shift_text(cause))


def _classify_other_rows(
    settings: SearchSettings, candidate: CandidateCause
) -> OtherRowsState | None:
    """Say how well calibrated the rows outside a cause are.

    The result is the first of these that applies:

    - None: there are too few such rows.
    - `calibrated`: their distance from perfect calibration is significantly below the tolerance.
    - `unclear`: that distance is not significant, or its estimate is within the tolerance.
    - `unchanged`: the incident is a change since the reference, and these rows have not clearly
      changed.
    - `off`: any other case.
    """

    def is_negligible(error: GroupError) -> bool:
        return not error.is_significant or error.size < settings.tolerance

    if candidate.outside_from_perfect is None:
        return None
    if is_negligible(candidate.outside_from_perfect):
        is_proven = candidate.outside_from_perfect.max_size < settings.tolerance
        return "calibrated" if is_proven else "unclear"
    return "unchanged" if settings.is_change and is_negligible(candidate.outside) else "off"


def _cause_table(
    family: Family, column: BinnedColumn, bin_indexes: Sequence[int]
) -> list[CauseBin]:
    """Build a table of each bin's share, mean score and mean outcome, now and in the reference.

    Bins with too few rows to show are merged. If the merged bins are still a small group, their
    figures are suppressed.

    Args:
        bin_indexes: The bins that form the cause, which the table marks.
    """

    def group_means(tally: Tally, group: Sequence[int]) -> GroupMeans | None:
        cells = _cells_in_bins(tally, group)
        if _is_small(family, cells) or not cells.weight.sum():
            return None
        predicted, observed = _rounded_means(cells)
        share = round(float(cells.rows.sum() / tally.rows.sum()), 2)
        return GroupMeans(share=share, predicted=predicted, observed=observed)

    table = (
        CauseBin(
            values=describe_bins(column.bins, group),
            is_named=group[0] in bin_indexes,
            now=group_means(column.current, group),
            reference=group_means(column.reference, group),
        )
        for group in _merge_small_bins(family, column, bin_indexes)
    )
    return [row for row in table if row.now or row.reference]


def _merge_small_bins(
    family: Family, column: BinnedColumn, bin_indexes: Sequence[int]
) -> list[list[int]]:
    """Merge a column's small bins into groups that are large enough to show in a table.

    A bin inside the cause is never merged with a bin outside it. Adjacent bins are merged in
    preference to distant ones.

    Merely hiding a small bin would not protect privacy. A reader could recover its figures by
    subtracting the other bins from the total.

    Args:
        bin_indexes: The bins that form the cause.

    Returns:
        The bin indexes of each group.
    """
    rows = column.sum_by_bin(column.current, column.current.rows)
    combined_rows = rows + column.sum_by_bin(column.reference, column.reference.rows)
    filled = [
        index for index in column.bins.display_order if combined_rows[index] or index in bin_indexes
    ]
    min_rows = np.sort(rows)[-MAX_TABLE_ROWS:][0] if len(filled) > MAX_TABLE_ROWS else 0

    def is_small(group: list[int]) -> bool:
        current_cells = _cells_in_bins(column.current, group)
        return _is_small(family, current_cells) or bool(0 < current_cells.rows.sum() < min_rows)

    def needs_merging(group: list[int]) -> bool:
        """Return whether a group of bins is too small to show, either now or in the reference.

        As an exception, the result is False if the group is large enough now but had fewer than ten
        people in the reference. Such a group typically holds values beyond the reference's range,
        and merging it could hide its calibration error.
        """
        reference_cells = _cells_in_bins(column.reference, group)
        # A group that is left separate has only its figures for the reference suppressed.
        reference_matters = reference_cells.people.sum() >= min_group() or not rows[group].any()
        return is_small(group) or (bool(reference_matters) and _is_small(family, reference_cells))

    runs = [
        list(run)
        for _, run in groupby(filled, lambda index: (index in bin_indexes, index == MISSING_BIN))
    ]
    if column.bins.levels is not None:
        runs = [[index] for index in filled]
    groups: list[list[int]] = []
    for run in runs:
        run_groups: list[list[int]] = []
        for index in run:
            run_groups += [] if run_groups and needs_merging(run_groups[-1]) else [[]]
            run_groups[-1].append(index)
        while len(run_groups) > 1 and needs_merging(run_groups[-1]):
            run_groups[-2:] = [run_groups[-2] + run_groups[-1]]
        groups += run_groups
    for is_named in (True, False):
        side = [group for group in groups if (group[0] in bin_indexes) == is_named]
        pool = [group for group in side if is_small(group)]
        large = sorted(
            (candidate for candidate in side if candidate not in pool),
            key=lambda candidate: -rows[candidate].sum(),
        )
        while pool and large and is_small([index for group in pool for index in group]):
            pool.append(large.pop())
        if len(pool) > 1:
            groups = [group for group in groups if group not in pool]
            groups.append([index for index in filled if any(index in group for group in pool)])
    return groups


def _cells_in_bins(cells: Tally, bin_indexes: Sequence[int]) -> Tally:
    return cells[np.isin(cells.column("bin"), bin_indexes)]


def _is_small(family: Family, cells: Tally) -> bool:
    """Return whether the cells must be suppressed as a small group.

    That is so if any of three counts is from 1 to 9: the number of people, the number of events or
    the number of non-events. For a rate model, rows with a non-zero outcome count as events.
    """
    rows = cells.rows.sum()
    counts = [cells.people.sum(), family.tally_sample_size(cells)]
    if family.has_events:
        counts += [cells.events.sum(), rows - cells.events.sum()]
    return any(0 < round(count) < min_group() for count in counts)


def _rounded_means(cells: Tally) -> tuple[float, float]:
    """Return the mean score and the mean outcome, each rounded to four significant digits."""
    predicted, observed = (float(f"{mean:.4g}") for mean in cells.means)
    return predicted, observed
