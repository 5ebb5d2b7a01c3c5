"""Groups each window's rows into the cells of its tallies.

If a person can be scored several times, that person's rows are correlated. This module also
estimates the resulting design effects, and stores them in the tallies.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import groupby
from math import ceil
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from prefect_calibration.core.row_states import (
    LEFT_OUT_STATES,
    PASSED_OVER,
    ROW_STATES,
    are_predicted_classes,
    count_lost_outcomes,
)
from prefect_calibration.core.series import (
    MIN_GROUP_SIZE,
    MISSING_LABEL,
    OVERALL,
    RARE_LABEL,
    Series,
    group_indices,
    printable_text,
)
from prefect_calibration.core.tally import SCATTER_COLUMNS, Floats, Tally
from prefect_calibration.core.window_data import RowCounts, WindowData
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import (
    Arrays,
    Expression,
    TypedColumn,
    as_double,
    double_literal,
)
from prefect_calibration.sources import classes
from prefect_calibration.sources.aggregate import (
    Aggregate,
    Columns,
    JoinedRows,
    integer_literal,
    label_hash,
    numbered_columns,
)
from prefect_calibration.sources.groups import group_keys, text_group_keys, with_group_codes
from prefect_calibration.sources.outcomes import (
    MILLISECONDS_PER_DAY,
    follow_up_of_cells,
    rounded_follow_up,
)
from prefect_calibration.sources.rows import NonEvent, RowQuery
from prefect_calibration.sources.survey import WindowSize
from prefect_calibration.sources.values import SMALLEST_MAGNITUDE
from prefect_calibration.stats.censoring import is_horizon_unreached, with_censoring_weights
from prefect_calibration.stats.grid import THRESHOLD_EPSILON, Grid
from prefect_calibration.stats.sampling import RepeatEffects

_REPEAT_EFFECT_DIGITS = 3
"""The number of decimal places to which the effects of repeated scores are rounded.

Rounding stops the order of a database's floating-point additions from creating a new revision.
"""

GROUPED_COLUMNS = ("state", "prediction", "outcome", "size_", classes.RISK_PREFIX)
"""The name prefixes of the row columns that a query needs in order to compute a cell's sums."""


def with_repeat_effects(
    connection: sa.Connection, rows: RowQuery, batch: Sequence[WindowData]
) -> list[WindowData]:
    """Return the windows with tallies that record the design effects of rescoring the same people.

    Each window's design effects are estimated once, from all its rows. The same values are recorded
    in the tallies of all its segments. The windows in `batch` must be consecutive.
    """
    if not (
        rows.monitor.predictions.person_columns and any(data.row_counts.usable for data in batch)
    ):
        return list(batch)
    windows = [data.window for data in batch]
    residual_sums, gap_sums = (
        {int(start): [float(x or 0) for x in sums] for start, *sums in query.fetch_rows(connection)}
        for query in (_residual_sums_query(rows, windows), _score_gaps_query(rows, windows))
    )

    def repeat_effects(start: int) -> RepeatEffects:
        if not (start in residual_sums and start in gap_sums):
            return RepeatEffects()
        # Each claim counts for only one of its policy's terms, so their follow-up cannot overlap.
        has_terms = rows.monitor.sums_outcomes and rows.monitor.predictions.repeats == "all"
        overlap = (
            (0.0, 0.0)
            if has_terms and rows.layout.outcomes
            else _follow_up_overlap(*gap_sums[start])
        )
        effects = *_design_effects(*residual_sums[start]), *overlap
        return RepeatEffects(*(round(effect, _REPEAT_EFFECT_DIGITS) for effect in effects))

    return [
        record_repeat_effects(data, repeat_effects(data.window.start.toordinal())) for data in batch
    ]


def record_repeat_effects(window_data: WindowData, repeats: RepeatEffects) -> WindowData:
    """Return a window's data with each field of `repeats` added as a column to every tally.

    The fields describe the effects of scoring a person more than once, such as the design effects.
    """
    tallies = {series: repeats.added_to(tally) for series, tally in window_data.tallies.items()}
    return replace(window_data, tallies=tallies)


def _residual_sums_query(rows: RowQuery, windows: Sequence[Window]) -> Aggregate:
    """Build the query for the sums from which the design effects of repeated scores are computed.

    For each row, let e be the weighted residual (outcome minus score), and x the score on the link
    scale. For each person, let E be the sum of e over that person's rows, and F the sum of e * x.

    The result has one row for each window. It holds the window's first day, and then six sums:

        over people:  sum(E * E), sum(E * F), sum(F * F)
        over rows:    sum(e * e), sum(e * e * x), sum(e * e * x * x)

    The first three give cluster-robust variances, with people as clusters. The last three give the
    variances that would hold if the rows were independent.
    """
    joined = JoinedRows(rows, windows)
    people = numbered_columns(
        "person", (joined.column(name).sql for name in rows.monitor.predictions.person_columns)
    )
    prediction, row_sums = as_double(joined.c.prediction), rows.sums(joined.table)
    residual = row_sums["total"] - prediction * row_sums.get("weight", row_sums.get("rows", 1))
    if "censored" in joined.c:
        residual *= 1 - joined.c.censored
    linear_predictor = rows.monitor.family.link.forward(prediction, rows.dialect.maths)
    per_row = joined.select(
        {
            "start": _window_start(rows, joined.time, windows),
            "e": residual,
            "x": linear_predictor,
            **people,
        },
        joined.is_usable,
        *(column.is_not(None) for column in people.values()),
    )
    e, ex = per_row.c.e, per_row.c.e * per_row.c.x
    sums = numbered_columns("sum", map(sa.func.sum, (e, ex, e * e, e * ex, ex * ex)))
    per_person = per_row.group(["start"], sums, by=[*people])
    e, ex, *by_row = per_person.columns("sum_").values()
    products = e * e, e * ex, ex * ex, *by_row
    return per_person.group(["start"], numbered_columns("total", map(sa.func.sum, products)))


def _design_effects(*sums: float) -> tuple[float, float]:
    """Return the design effects, minus 1, of a window's calibration intercept and slope.

    They measure how much scoring the same people repeatedly inflates each variance. With people as
    the clusters, each result is:

        max(cluster-robust variance / variance for independent rows - 1, 0)

    Args:
        sums: The window's six sums of products of residuals, from `_residual_sums_query`.
    """
    by_person, by_row = sums[:3], sums[3:]
    if by_row[0] <= 0:
        return 0.0, 0.0
    centre = by_row[1] / by_row[0]
    robust, naive = (
        exex - 2 * centre * eex + centre**2 * ee for ee, eex, exex in (by_person, by_row)
    )
    varies = naive > 1e-9 * by_row[2]
    return max(by_person[0] / by_row[0] - 1, 0), max(robust / naive - 1, 0) if varies else 0.0


def _score_gaps_query(rows: RowQuery, windows: Sequence[Window]) -> Aggregate:
    """Build the query that measures the gaps in time between consecutive scores of one person.

    Only gaps shorter than the horizon are counted, because only then can one event count for both
    scores. The result has one row for each window, with these columns:

    1. The window's first day, as a date ordinal.
    2. The number of scores.
    3. The number of counted gaps.
    4. Their total length, in days.
    5. That total divided by the length of the horizon.
    """
    settings, outcomes, dialect = rows.monitor.predictions, rows.monitor.outcomes, rows.dialect
    horizon = (outcomes.within or max(outcomes.delay, timedelta(days=1))) / timedelta(days=1)
    span = Window(windows[0].start - timedelta(days=ceil(horizon)), windows[-1].end)
    if settings.repeats in (None, "all"):
        # Every score counts, so the earlier ones need not be joined to their outcomes.
        table = rows.layout.predictions
        source = Aggregate(dialect, alias := table.new_alias())
        time, *people = (
            table.column(alias, name) for name in (settings.time, *settings.person_columns)
        )
        is_counted = dialect.during(time, span.start, span.end)
    else:
        source = joined = JoinedRows(rows, [span])
        time, people = joined.time, [joined.column(name) for name in settings.person_columns]
        is_counted = joined.is_usable
    keys, scored_at = [column.sql for column in people], as_double(dialect.epoch_milliseconds(time))
    previous = sa.func.lag(scored_at).over(partition_by=keys, order_by=scored_at)
    # Scores from before the first window are read only to supply the start of a gap.
    start = _window_start(rows, time, [span, *windows])
    columns = {"start": start, "gap": (scored_at - previous) / MILLISECONDS_PER_DAY}
    scores = source.select(columns, is_counted, *(key.is_not(None) for key in keys))
    gap = sa.case((scores.c.gap < horizon, scores.c.gap))
    sums = sa.func.count(), sa.func.count(gap), sa.func.sum(gap), sa.func.sum(gap / horizon)
    return scores.group(["start"], numbered_columns("sum", sums))


def _follow_up_overlap(
    scores: float, gaps: float, gap_days: float, gap_horizons: float
) -> tuple[float, float]:
    """Return how much the follow-up of repeated scores overlaps, and their mean gap in days.

    Each score is followed up for one horizon. If a person is scored again within that horizon, some
    time is followed up twice, and an event in that time is counted twice. The overlap is:

        (sum of the follow-up times of all scores) / (time covered by at least one score) - 1

    For example, two scores 15 days apart with a 30-day horizon give 60 / 45 - 1 = 0.33.

    Args:
        scores: The number of scores in the window.
        gaps: The number of scores made less than one horizon after the same person's previous
            score.
        gap_days: The total time between those scores and their previous scores, in days.
        gap_horizons: `gap_days` divided by the length of the horizon.
    """
    return scores / max(scores - gaps + gap_horizons, 1) - 1, gap_days / max(gaps, 1)


def _window_start(rows: RowQuery, time: TypedColumn, windows: Sequence[Window]) -> Expression:
    """Return SQL for the first day of the window that contains `time`, as a date ordinal."""
    starts = [(w.start, integer_literal(w.start.toordinal())) for w in windows]
    start: Expression = rows.dialect.choose_by_day(time, starts)
    return start


def pool_rare_versions(connection: sa.Connection, rows: RowQuery, cells: Arrays) -> Arrays:
    """Return the cells with `RARE_LABEL` in place of each model version that has under ten rows.

    What counts is a model version's number of rows in the whole predictions table, and not just in
    these cells. To save time, the table is queried only if some model version has under ten rows in
    these cells.
    """
    if not (column := rows.monitor.predictions.version):
        return cells
    versions, counts = cells["version"].tolist(), Counter[str]()
    names = {value: printable_text(value) for value in set(versions)}
    for value, size in zip(versions, (cells["size"] * (cells["part"] == 0)).tolist(), strict=True):
        counts[names[value]] += size
    if rare := {name for name, count in counts.items() if count < MIN_GROUP_SIZE} - {MISSING_LABEL}:
        table = rows.layout.predictions
        label = rows.dialect.as_text(table.column(table.new_alias(), column)).label("version")
        version = sa.select(label).subquery().c.version
        common = sa.select(version).group_by(version).having(sa.func.count() >= MIN_GROUP_SIZE)
        rare -= set(map(printable_text, connection.scalars(common)))
    relabelled = [RARE_LABEL if names[value] in rare else value for value in versions]
    return {**cells, "version": np.array(relabelled, dtype=object)}


def tally_query(rows: RowQuery, batch: Sequence[WindowSize]) -> Aggregate:
    """Build the query that groups the rows of consecutive windows into tally cells.

    Rows are grouped by day, model version, segment, score and row state (usable, or the reason for
    being left out). With several segment columns, the rows are grouped once for each column, and
    the results are concatenated. The result column `part` holds the index of the segment column
    that a cell was grouped by.
    """
    monitor, joined = rows.monitor, JoinedRows(rows, [size.window for size in batch])
    is_exact = not any(size.grids for size in batch)
    if not is_exact:
        # Compute each axis once, because a grid position uses its axis twice and a logarithm is
        # slow.
        linear_predictor = partial(monitor.family.link.forward, maths=rows.dialect.maths)
        axes = monitor.family.axis_values(
            as_double(joined.c.prediction), joined.c.outcome, linear_predictor
        )
        joined = joined.with_columns(numbered_columns("axis", axes))
    # Cells of exact risks and outcomes are the same for every class, so one query serves all the
    # classes.
    serves_all_classes = is_exact and bool(monitor.predictions.classes)
    if serves_all_classes:
        cell, keys, values = {}, classes.shared_keys(joined.table), joined.columns("state")
    else:
        cell, keys = _cell_keys(joined, batch), _follow_up_keys(joined, batch)
        values = joined.columns(*GROUPED_COLUMNS)
    if name := monitor.predictions.version:
        keys["version"] = joined.text(name)
    keys |= group_keys(joined)
    segments = joined.segments()
    columns = {"day": joined.day(), **cell, **keys, **segments, **values}
    per_row = joined.select(columns, is_shared=len(segments) > 1)

    is_grouped = not (is_exact and rows.dialect.fetches_faster_than_it_groups)
    sums: Columns = {"size": sa.func.count() if is_grouped else integer_literal(1)}
    if not serves_all_classes:
        centre = typical_prediction(batch)
        sums = cell_sums(rows, per_row.table, centre, is_exact=is_exact, is_grouped=is_grouped)
    reported = ["day", "state", *keys]

    def cells_by(part: int, segment: str | None) -> Aggregate:
        labels = {"part": integer_literal(part)} | (
            {"segment": per_row.c[segment]} if segment else {}
        )
        if not is_grouped:
            return per_row.project(reported, {**labels, **sums})
        return per_row.group(reported, {**labels, **sums}, by=[*cell, *filter(None, [segment])])

    first, *others = [cells_by(*each) for each in enumerate(segments)] or [cells_by(0, None)]
    return first.union(*others)


def _cell_keys(joined: JoinedRows, batch: Sequence[WindowSize]) -> dict[str, Expression]:
    """Return the GROUP BY keys that assign each row to a cell on the grids of the row's window."""
    # Consecutive windows that have the same grids share one expression.
    keys_by_start = [
        (next(sizes).window.start, _keys_on_grids(joined.row_query, joined.table, grids))
        for grids, sizes in groupby(batch, lambda size: size.grids)
    ]
    choices = (
        [(day, keys[i]) for day, keys in keys_by_start] for i in range(len(keys_by_start[0][1]))
    )
    return numbered_columns(
        "cell", (joined.dialect.choose_by_day(joined.time, key_choices) for key_choices in choices)
    )


def _follow_up_keys(joined: JoinedRows, batch: Sequence[WindowSize]) -> dict[str, Expression]:
    """Return the SQL keys that group rows by follow-up time and by whether they were censored.

    In a window that is large enough to have a grid, the follow-up time is rounded to limit the
    number of cells. The result is empty unless `outcomes.followed_until` is set.
    """
    within = joined.row_query.monitor.outcomes.within
    if not (within and "ended" in joined.c):
        return {}
    rounded = rounded_follow_up(joined.dialect, joined.table, within)
    ends = [
        (next(sizes).window.start, rounded if is_large else joined.c.ended)
        for is_large, sizes in groupby(batch, lambda size: bool(size.grids))
    ]
    return {"ended": joined.dialect.choose_by_day(joined.time, ends), "censored": joined.c.censored}


def _keys_on_grids(
    rows: RowQuery, joined: sa.FromClause, grids: tuple[Grid, ...]
) -> list[Expression]:
    """Return the GROUP BY keys that assign a row to a cell, from its position on each grid.

    There is a grid for the score, and a regression has a second grid for the residual. If `grids`
    is empty, the keys are the exact score and residual instead. Rows on opposite sides of a
    decision threshold always get different keys.
    """
    family, dialect = rows.monitor.family, rows.dialect
    prediction = as_double(joined.c.prediction)
    if not grids:
        return list(family.axis_values(prediction, joined.c.outcome, lambda value: value))
    keys = [
        dialect.floor(grid.position(joined.c[f"axis_{i}"], lambda x: as_double(sa.func.abs(x))))
        for i, grid in enumerate(grids)
    ]
    # The grid position and the number of thresholds reached both rise with the prediction, so their
    # sum changes wherever either of them does.
    threshold_cases = [
        (prediction < threshold - THRESHOLD_EPSILON, i)
        for i, threshold in enumerate(rows.monitor.thresholds)
    ]
    if threshold_cases:
        keys[0] += sa.case(*threshold_cases, else_=len(threshold_cases))
    return keys


def typical_prediction(batch: Sequence[WindowSize]) -> float:
    """Return the mean score of the batch's largest window.

    Queries subtract this value from the scores before squaring them, to avoid losing precision.
    """
    return max(batch, key=lambda size: size.rows).mean


def cell_sums(
    rows: RowQuery,
    per_row: sa.FromClause,
    centre: float,
    *,
    is_exact: bool = False,
    is_grouped: bool = True,
) -> dict[str, Expression]:
    """Return the SQL aggregates that summarise the rows of one cell, by result column name.

    Args:
        per_row: The subquery whose rows are grouped.
        centre: A typical score. It is subtracted from the scores before they are squared, to avoid
            losing precision.
        is_exact: Whether all the rows of a cell have the same score, which is in the column
            `cell_0` of `per_row`. If so, the result gives that score in place of the minimum,
            maximum and sum of the cell's scores.
        is_grouped: Whether the query has a GROUP BY. If not, every row is an exact cell of its own.
    """

    def total(value: Expression) -> Expression:
        return sa.func.sum(value) if is_grouped else value

    prediction, outcome = per_row.c.prediction, per_row.c.outcome
    row_sums = rows.sums(per_row) | classes.class_row_sums(rows.monitor, rows.dialect, per_row)
    weight = row_sums.get("weight", row_sums.get("rows"))

    def weighted(value: Expression) -> Expression:
        # Tiny values become 0, because PostgreSQL raises an error if a product underflows. The test
        # is scaled because Oracle cannot write the constant 1e-200.
        is_large_enough = (
            as_double(sa.func.abs(value)) * double_literal(1 / SMALLEST_MAGNITUDE)
            > SMALLEST_MAGNITUDE
        )
        return (
            value
            if weight is None
            else sa.case((is_large_enough, value), (~is_large_enough, 0.0)) * weight
        )

    sums: dict[str, Expression] = {
        "size": sa.func.count() if is_grouped else integer_literal(1),
        "lowest": per_row.c.cell_0 if is_exact else sa.func.min(prediction),
        **{f"sum_{name}": total(column) for name, column in row_sums.items()},
    }
    if not is_exact:
        sums |= {"highest": sa.func.max(prediction), "predicted": total(weighted(prediction))}
    if SCATTER_COLUMNS[0] in rows.monitor.family.scatter_columns:
        # Square the differences, because squaring large values would lose precision.
        offset, residual = prediction - centre, outcome - prediction
        products = {"xx": offset * offset, "xe": offset * residual, "ee": residual * residual}
        sums |= {name: total(weighted(product)) for name, product in products.items()}
    return sums


def read_cells(connection: sa.Connection, rows: RowQuery, batch: Sequence[WindowSize]) -> Arrays:
    """Fetch the tally cells of consecutive windows, as one array for each result column.

    The result is empty if the windows have no rows.
    """
    if not any(size.rows for size in batch):
        return {}
    cells = tally_query(rows, batch).fetch_arrays(
        connection, "segment", "version", *text_group_keys(rows)
    )
    return pool_rare_versions(connection, rows, cells)


def are_exact(cells: Arrays) -> bool:
    """Return whether each fetched cell holds one score, and not a range of scores on a grid."""
    return "highest" not in cells


def split_into_windows(
    rows: RowQuery, batch: Sequence[WindowSize], columns: Arrays
) -> tuple[list[WindowData], bool]:
    """Split the cells that were fetched for a batch into each window's row counts and tallies.

    Returns:
        A pair. The first item is the data of each window. The second is whether every window's
        number of rows equals the count in `batch`, which was taken without joining the outcomes. If
        not, the join has probably duplicated rows because an id is repeated.
    """
    if not columns:
        return [
            WindowData(size.window, RowCounts(), {OVERALL: Tally.of([], [])}) for size in batch
        ], True
    if classes.OUTCOME_CODE_COLUMN in columns:
        columns = classes.cells_for_class(rows.monitor, columns)
    results, counts_match = [], True
    for size in batch:
        start, end = size.window.start.toordinal(), size.window.end.toordinal()
        in_window = np.flatnonzero((columns["day"] >= start) & (columns["day"] < end))
        cells = {name: column[in_window] for name, column in columns.items()}
        counts_match &= cells["size"][cells["part"] == 0].sum() + size.no_id == size.rows
        is_chosen = cells["state"] != ROW_STATES.index(PASSED_OVER)
        passed_over = int(cells["size"][~is_chosen & (cells["part"] == 0)].sum())
        cells = {name: column[is_chosen] for name, column in cells.items()}
        window_data = _build_window_data(rows, size, cells, typical_prediction(batch))
        window_data = replace(
            window_data, row_counts=replace(window_data.row_counts, passed_over=passed_over)
        )
        if rows.monitor.predictions.repeats in ("last", "highest"):
            window_data = record_repeat_effects(
                window_data, RepeatEffects(passed_over=passed_over / max(size.rows, 1))
            )
        results.append(window_data)
    return results, bool(counts_match)


def _build_window_data(
    rows: RowQuery, size: WindowSize, cells: dict[str, NDArray[Any]], centre: float
) -> WindowData:
    """Build one window's row counts, and a tally for each of its series, from its fetched cells.

    If the monitor tracks follow-up, the tallies are weighted for censoring. `centre` is the value
    that the query subtracted from the predictions before squaring them.
    """
    tally, state = with_group_codes(rows, cells, tally_from_cells(cells, centre)), cells["state"]
    # Sort the cells, so that the result does not depend on the order in which the database returned
    # them.
    order = np.lexsort(
        (*tally.groups.values(), tally.total, tally.rows, tally.prediction, tally.day)
    )
    members = {OVERALL: order[cells["part"][order] == 0], **_cells_by_segment(rows, cells, order)}
    members |= _cells_by_version(cells, members)
    tallies = {name: tally[indexes[state[indexes] == 0]] for name, indexes in members.items()}
    out_of_reach = {}
    if (within := rows.monitor.outcomes.within) and "ended" in cells:
        end_times, are_censored = follow_up_of_cells(cells, within)
        for series, indexes in members.items():
            usable = indexes[state[indexes] == 0]
            ended, is_censored = end_times[usable], are_censored[usable]
            if is_horizon_unreached(ended, is_censored):
                out_of_reach[series.name] = int(tally.rows[usable][is_censored].sum())
                tallies[series] = Tally.of([], [])
            elif len(usable):
                weighted = with_censoring_weights(tallies[series], ended, is_censored)
                tallies[series] = weighted.merged(weighted.prediction, *weighted.groups.values())
    counts = {
        series: {
            ROW_STATES[state_index]: int(count)
            for state_index, count in enumerate(
                np.bincount(state[indexes].astype(int), tally.rows[indexes])
            )
            if count
        }
        for series, indexes in members.items()
    }
    overall_counts, overall_tally = counts.pop(OVERALL), tallies[OVERALL]
    has_events = rows.monitor.family.has_events
    at_stake_by_series = {
        series.name: count_lost_outcomes(
            state[indexes],
            tally.rows[indexes],
            tally.events[indexes],
            size.no_id * (series == OVERALL),
        )
        for series, indexes in members.items()
        if rows.monitor.family.outcome_groups and (size.no_id or state[indexes].any())
    }
    left_out = {
        series.name: {reason: n for reason, n in count.items() if reason in LEFT_OUT_STATES}
        for series, count in counts.items()
    }
    label = rows.non_events.get(size.window.start, NonEvent()).label
    days = []
    if rows.monitor.outcomes.missing == "no_event":
        daily = tallies[OVERALL].merged()
        rows_per_weight = daily.rows.sum() / (daily.weight.sum() or 1)
        # A predicted amount does not say how many rows should have a non-zero outcome, so assume at
        # most 1% of the rows.
        expected_events = (
            daily.expected * rows_per_weight
            if has_events
            else np.minimum(daily.expected, daily.rows / 100)
        )
        days = np.column_stack([daily.day, daily.events, expected_events]).tolist()
    row_counts = RowCounts(
        **overall_counts,  # type: ignore[arg-type]
        no_id=size.no_id,
        labels=[] if label is None else [label_hash(label)],
        segments={s.name: [sum(n.values()), n.get("no_outcome", 0)] for s, n in counts.items()},
        days=days,
        out_of_reach=out_of_reach,
        segment_faults={name: count for name, count in left_out.items() if count},
        at_stake={name: stake for name, stake in at_stake_by_series.items() if stake[0]},
        has_only_events="no_outcome" in overall_counts
        and bool((overall_tally.events >= overall_tally.rows).all()),
        are_classes=has_events
        and overall_counts.get("usable", 0) >= MIN_GROUP_SIZE
        and are_predicted_classes(overall_tally.prediction),
    )
    return WindowData(size.window, row_counts, tallies)


def tally_from_cells(cells: dict[str, Floats], centre: float) -> Tally:
    """Convert the columns of cell sums that the database returned into a tally.

    Args:
        centre: The value that the query subtracted from the scores before squaring them. Only a
            regression has such squares.
    """
    sums = {name[4:]: column for name, column in cells.items() if name.startswith("sum_")}
    rows, total = sums.pop("rows", cells["size"]), sums.pop("total")
    weight, lowest = sums.get("weight", rows), cells["lowest"]
    prediction, highest = lowest, cells.get("highest", lowest)
    if "predicted" in cells:
        # The mean of equal scores can be wrong in its last digit, which would split a tie.
        prediction = np.clip(cells["predicted"] / weight, lowest, highest)
    if "xx" in cells:
        # The query's squares and products are of (score - centre) and of the residual. A tally's
        # are about each cell's own mean score and mean outcome.
        offset, residual = prediction - centre, total / weight - prediction
        xx = np.where(lowest < highest, np.maximum(cells["xx"] - weight * offset**2, 0), 0)
        xe = np.where(lowest < highest, cells["xe"] - weight * offset * residual, 0)
        ee = np.where(rows > 1, np.maximum(cells["ee"] - weight * residual**2, 0), 0)
        sums |= {"xx": xx, "xy": xx + xe, "yy": np.maximum(xx + 2 * xe + ee, 0)}
    return Tally(cells["day"].astype(np.int64), prediction, rows, total, sums)


def _cells_by_version(
    cells: dict[str, NDArray[Any]], members: dict[Series, NDArray[np.intp]]
) -> dict[Series, NDArray[np.intp]]:
    """Split each series by model version, and return the cell indexes of each resulting series.

    `members` holds the cell indexes of the series to split. The result is empty if the monitor has
    no model version column.
    """
    if "version" not in cells:
        return {}
    versions = cells["version"]
    return {
        replace(series, model=name): indexes[positions]
        for series, indexes in members.items()
        for name, positions in sorted(
            group_indices(versions[indexes].tolist(), printable_text).items()
        )
    }


def _cells_by_segment(
    rows: RowQuery, cells: dict[str, NDArray[Any]], order: NDArray[np.intp]
) -> dict[Series, NDArray[np.intp]]:
    """Return the indexes of the cells that belong to each segment.

    `order` is a permutation of all the cell indexes. Each segment's indexes keep that order.
    """
    members: dict[Series, NDArray[np.intp]] = {}
    for part, column in enumerate(rows.monitor.segments):
        indexes = order[cells["part"][order] == part]
        segments = rows.names.split(column, cells["segment"][indexes].tolist())
        members |= {series: indexes[positions] for series, positions in segments.items()}
    return dict(sorted(members.items(), key=lambda member: member[0].name))
