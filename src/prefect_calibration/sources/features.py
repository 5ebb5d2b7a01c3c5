"""Builds and runs the queries that sum each feature over the highest-scoring tenth of the rows.

The other rows are summed too, so that a report can show how the two groups differ.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import isclose
from operator import itemgetter
from typing import Any

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.series import (
    MIN_GROUP_SIZE,
    OVERALL,
    RARE_LABEL,
    Series,
    printable_text,
)
from prefect_calibration.core.window_data import FeatureSums, WindowData
from prefect_calibration.dialects.standard import NUMERIC_TYPES, Arrays, Expression, double_literal
from prefect_calibration.sources.aggregate import (
    Aggregate,
    JoinedRows,
    integer_literal,
    numbered_columns,
)
from prefect_calibration.sources.rows import RowQuery
from prefect_calibration.sources.tallies import are_exact
from prefect_calibration.sources.values import safe_to_square
from prefect_calibration.stats.features import MAX_CATEGORIES, top_decile_cut

MIN_SEGMENT_ROWS = 10 * MIN_GROUP_SIZE
"""The minimum number of rows that a segment needs in a window for its features to be summed.

The top tenth of a smaller segment would be a small group, whose sums must not be fetched.
"""
SumsByFeature = dict[tuple[str, str | None], list[list[float]]]
"""Holds the count, sum and sum of squares of each feature, by feature name and category.

Each value has two lists: one for the top tenth of the scores, and one for the other rows. The
category is None for a numeric feature.
"""
WindowSeries = tuple[int, Series]
"""Identifies one series in one window, as (ordinal of the window's first day, series)."""
Marker = Callable[[Aggregate, Expression], Expression]
"""Builds the SQL that marks each segment's top tenth of rows, given the rows and a segment column.

The SQL is 0 for a row in the highest-scoring tenth of its segment in its window, and otherwise 1.
It is NULL if the segment has fewer than `MIN_SEGMENT_ROWS` rows in that window.
"""
_count, _sum = sa.func.count, sa.func.sum


def with_feature_sums(
    connection: sa.Connection, rows: RowQuery, batch: Sequence[WindowData], cells: Arrays
) -> list[WindowData]:
    """Return the windows with the count, sum and sum of squares of each feature added.

    The sums are taken separately for the highest-scoring tenth of the rows and for the rest, so
    that a report can show how the two differ. The windows in `batch` must be consecutive.

    Args:
        cells: The cells from which the windows' tallies were built.
    """
    # Test the tally and not the row count, because the tally is empty if all the usable rows were
    # censored.
    non_empty = [data for data in batch if len(data.tallies.get(OVERALL, ()))]
    monitor = rows.monitor
    # A multiclass model has no single score by which to rank the rows.
    if not (non_empty and monitor.features) or monitor.family.has_classes:
        return list(batch)
    sums: dict[WindowSeries, SumsByFeature] = defaultdict(
        lambda: defaultdict(lambda: [[0, 0, 0], [0, 0, 0]])
    )
    too_varied: dict[WindowSeries, list[str]] = defaultdict(list)
    markers = [_choose_marker(rows, non_empty, cells, i) for i in range(len(monitor.segments))]
    for group, key, side, moments in _read_feature_sums(connection, rows, non_empty, markers):
        if key[0] == group[1].column:
            continue
        if moments is None:
            too_varied[group].append(key[0])
        else:
            totals = sums[group][key]
            totals[side] = [a + float(b or 0) for a, b in zip(totals[side], moments, strict=True)]

    _drop_small_groups(sums)

    def sums_of_group(group: WindowSeries) -> FeatureSums:
        items = sorted(sums[group].items(), key=lambda item: (item[0][0], item[0][1] or ""))
        return {
            "sums": [
                {"feature": name, "level": category, "top": top, "rest": rest}
                for (name, category), (top, rest) in items
            ],
            "too_varied": sorted(set(too_varied[group])),
        }

    def sums_of_window(window_data: WindowData) -> FeatureSums:
        start = window_data.window.start.toordinal()
        feature_sums = sums_of_group((start, OVERALL))
        segments = [
            series for series in window_data.tallies if series.column and (start, series) in sums
        ]
        if segments:
            feature_sums["segments"] = {
                series.name: sums_of_group((start, series)) for series in segments
            }
        return feature_sums

    return [replace(window_data, features=sums_of_window(window_data)) for window_data in batch]


def _drop_small_groups(sums: Mapping[WindowSeries, SumsByFeature]) -> None:
    """Delete the sums of each numeric feature from which a few people's values could be read.

    That is so if the sums of the top tenth or of the rest reveal values. It is also so if the
    segments of one column hold all but 1 to 9 of the window's values, because those could be found
    by subtraction. The smallest segment's sums are then deleted too.
    """
    by_column: dict[tuple[int, str | None, str], list[SumsByFeature]] = defaultdict(list)
    for (start, series), features in sums.items():
        for name in [name for name, category in features if category is None]:
            if any(_reveals_values(*moments) for moments in features[name, None]):
                del features[name, None]
            elif series.column:
                by_column[start, series.column, name].append(features)
    for (start, _, name), segments in by_column.items():
        overall, *counts = (
            sum(count for count, *_ in each.get((name, None), ()))
            for each in (sums[start, OVERALL], *segments)
        )
        if 0 < overall - sum(counts) < MIN_GROUP_SIZE:
            del segments[int(np.argmin([count or np.inf for count in counts]))][name, None]


def _reveals_values(count: float, total: float, squares: float) -> bool:
    """Return whether sums cover 1 to 9 values, or a single value among zeros that is not just 1.

    >>> _reveals_values(50, 7.5, 56.25), _reveals_values(50, 1, 1), _reveals_values(50, 7.5, 30)
    (True, False, False)
    """
    return 0 < count < MIN_GROUP_SIZE or (total not in (0, 1) and isclose(total**2, squares))


def _read_feature_sums(
    connection: sa.Connection,
    rows: RowQuery,
    batch: Sequence[WindowData],
    markers: Sequence[Marker],
) -> Iterator[tuple[WindowSeries, tuple[str, str | None], int, Sequence[Any] | None]]:
    """Yield the sums of each feature, for the highest-scoring tenth of the rows and for the rest.

    A text feature is summed as one 0/1 variable for each of its categories. All the numeric
    features are read with one scan of the table, and all the text features with another.

    Yields:
        Tuples with these four items:

        - The pair (first day of the window as a date ordinal, series).
        - The pair (feature name, category). The category is None for a numeric feature.
        - 0 for the highest-scoring tenth of the rows, or 1 for the rest.
        - The count, sum and sum of squares, or None if the feature has too many categories.
    """
    names, columns = rows.monitor.features, rows.monitor.segments
    numbers = [
        name for name in names if rows.layout.predictions.columns[name].column_type in NUMERIC_TYPES
    ]

    @cache
    def series_for(column_index: int, value: str | None) -> Series:
        return (
            rows.names.of(columns[column_index], value) if column_index < len(columns) else OVERALL
        )

    if numbers:
        per_row = _select_feature_rows(rows, batch, markers, numbers)
        moments = [
            f
            for c in per_row.columns("feature_").values()
            for f in (_count(c), _sum(c), _sum(c * c))
        ]
        by_series = _group_by_series(per_row, [], moments)
        totals = numbered_columns("total", map(_sum, by_series.columns("sum_").values()))
        query = by_series.group(["start", "cut", "segment", "rest"], totals)
        for start, column_index, value, side, *sums in query.fetch_rows(connection):
            for i, name in enumerate(numbers):
                yield (
                    (start, series_for(column_index, value)),
                    (name, None),
                    side,
                    sums[3 * i : 3 * i + 3],
                )
    if texts := [name for name in names if name not in numbers]:
        per_row = _select_feature_rows(rows, batch, markers, texts)
        per_row = per_row.unpivot("part", level_name=[*per_row.columns("feature_").values()])
        query = _count_categories(_group_by_series(per_row, ["part", "level_name"], [_count()]))
        for start, column_index, value, feature_index, category, *counts in query.fetch_rows(
            connection
        ):
            group = (start, series_for(column_index, value))
            key = (texts[feature_index], printable_text(category))
            for side, count in enumerate(counts):
                yield group, key, side, None if count is None else [count] * 3


def _select_feature_rows(
    rows: RowQuery,
    batch: Sequence[WindowData],
    markers: Sequence[Marker],
    features: Sequence[str],
) -> Aggregate:
    """Select each usable row's window, segments and features, and mark the highest scores.

    A row belongs to several segments, so it gets several marks: `rest_0`, `rest_1` and so on. There
    is one for each segment column, and a last one for the segment `all`. See `Marker`.
    """
    dialect, joined = rows.dialect, JoinedRows(rows, [data.window for data in batch])
    cutoff = joined.by_window(sa.literal(top_decile_cut(each.tallies[OVERALL])) for each in batch)
    values = (
        safe_to_square(dialect.as_number(each))
        if each.column_type in NUMERIC_TYPES
        else dialect.as_text(each)
        for each in map(joined.column, features)
    )
    columns = {
        "prediction": joined.c.prediction,
        "start": joined.by_window(integer_literal(each.window.start.toordinal()) for each in batch),
        "of_all_rows": sa.case((joined.c.prediction < cutoff, 1), else_=0),
    }
    usable = joined.select(
        columns | joined.segments() | numbered_columns("feature", values), joined.is_usable
    )
    segments = usable.columns("segment_").values()
    marks = [mark(usable, segment) for mark, segment in zip(markers, segments, strict=True)]
    carried = usable.columns("start", "segment_", "feature_")
    return usable.select(carried | numbered_columns("rest", [*marks, usable.c.of_all_rows]))


def _choose_marker(
    rows: RowQuery, batch: Sequence[WindowData], cells: Arrays, column: int
) -> Marker:
    """Return the fastest way to mark the top tenth of each segment of one segment column.

    Comparing each score with a cutoff is much faster than ranking the rows in SQL. It needs tallies
    that have every distinct score and count table rows, and values that can be written as literals.
    """
    spellings: dict[Series, list[str | None]] = defaultdict(list)
    for value in sorted(set(cells["segment"][cells["part"] == column]), key=str):
        spellings[rows.names.of(rows.monitor.segments[column], value)].append(value)
    # Bytes that are not valid text are fetched as escapes, which would match no row.
    has_escapes = any("\\x" in (value or "") for values in spellings.values() for value in values)
    if has_escapes or not are_exact(cells) or rows.monitor.predictions.count:
        return partial(_mark_by_rank, [values for values in spellings.values() if len(values) > 1])
    cutoffs = [(values, _top_decile_cutoffs(batch, series)) for series, values in spellings.items()]
    return partial(_mark_by_cutoff, cutoffs)


def _is_spelt(segment: Expression, spellings: Sequence[str | None]) -> Expression:
    """Return SQL that is true if a segment column has one of these values. None matches NULL."""
    return sa.or_(*(segment == value for value in spellings))


def _mark_by_rank(
    synonyms: Sequence[Sequence[str | None]], usable: Aggregate, segment: Expression
) -> Expression:
    """Mark each segment's top tenth by ranking its rows. See `Marker`.

    Args:
        synonyms: The spellings of each segment that the source writes in several ways.
    """
    if synonyms:
        merged = (
            (_is_spelt(segment, each), next(v for v in each if v is not None)) for each in synonyms
        )
        segment = sa.case(*merged, else_=segment)
    group = [usable.c.start, segment]
    # Use a rank, because Redshift has no running count that treats tied rows alike.
    rank = sa.func.rank().over(partition_by=group, order_by=usable.c.prediction.desc())
    size = _count().over(partition_by=group)
    return sa.case((size >= MIN_SEGMENT_ROWS, sa.case(((rank - 1) * 10 < size, 0), else_=1)))


def _top_decile_cutoffs(batch: Sequence[WindowData], series: Series) -> dict[int, float]:
    """Return the score at which a segment's top tenth of rows starts, by the window's first day.

    A window in which the segment has fewer than `MIN_SEGMENT_ROWS` rows is left out.
    """
    tallies = {data.window.start.toordinal(): data.tallies.get(series) for data in batch}
    return {
        start: top_decile_cut(replace(tally, sums={}))
        for start, tally in tallies.items()
        if tally and tally.rows.sum() >= MIN_SEGMENT_ROWS
    }


def _mark_by_cutoff(
    cutoffs: Sequence[tuple[Sequence[str | None], Mapping[int, float]]],
    usable: Aggregate,
    segment: Expression,
) -> Expression:
    """Mark each segment's top tenth by comparing each score with a cutoff. See `Marker`.

    Args:
        cutoffs: The spellings of each segment, and its cutoffs by the window's first day.
    """
    cases = []
    for spellings, own in filter(itemgetter(1), cutoffs):
        # A database may parse a literal with an error in its last digit.
        by_start = (
            (integer_literal(start), double_literal(cutoff - abs(cutoff) * 1e-14))
            for start, cutoff in own.items()
        )
        cases.append((_is_spelt(segment, spellings), sa.case(*by_start, value=usable.c.start)))
    if not cases:
        return sa.cast(sa.null(), sa.Integer)
    cutoff = sa.case(*cases)
    return sa.case((usable.c.prediction < cutoff, 1), (usable.c.prediction >= cutoff, 0))


def _group_by_series(
    per_row: Aggregate, keys: Sequence[str], sums: Sequence[Expression]
) -> Aggregate:
    """Build a query that computes subtotals for all segments with a single scan of the rows.

    The rows are first grouped by all the segment columns together, such as hospital and sex. Each
    group is then output once for every segment that contains it, such as `hospital=East`, `sex=F`
    and `all`. To get the total of a segment, the caller must add up its groups.

    Args:
        per_row: The result of `_select_feature_rows`.
        keys: The names of any further columns to group by.
        sums: The aggregates to compute for each group.

    Returns:
        A query with the `keys`, the `sums` (named `sum_0`, `sum_1` and so on) and these columns:

        - `start` is the first day of the window, as a date ordinal.
        - `cut` is the index of a segment column. For `all`, it is the number of segment columns.
        - `segment` is the group's value in that segment column.
        - `rest` is 0 for the segment's highest-scoring tenth of rows, and 1 for its other rows.
    """
    grouped = per_row.group(
        [*per_row.columns("start", "segment_", "rest_"), *keys], numbered_columns("sum", sums)
    )
    segments = [*grouped.columns("segment_").values()] or [sa.literal("").label("none")]
    stacked = grouped.unpivot("cut", segment=segments, rest=[*grouped.columns("rest_").values()])
    return stacked.select(stacked.columns(), stacked.c.rest.is_not(None))


def _count_categories(by_series: Aggregate) -> Aggregate:
    """Build the query that counts the rows in each category of a text feature, for each series.

    The highest-scoring tenth of the rows and the other rows are counted separately. Categories with
    fewer than ten rows are merged into one category, `RARE_LABEL`. If a feature has more than
    `MAX_CATEGORIES` categories, it gets a single result row whose category and counts are NULL.
    """
    c, keys = by_series.c, ["start", "cut", "segment", "part"]
    sums = {
        "in_top": _sum((1 - c.rest) * c.sum_0),
        "in_rest": _sum(c.rest * c.sum_0),
        "levels": _count().over(partition_by=[c[key] for key in keys]),
    }
    counted = by_series.group([*keys, "level_name"], sums)
    c = counted.c
    is_within_limit = c.levels <= MAX_CATEGORIES
    is_named = c.level_name.is_(None) | (c.in_top + c.in_rest >= MIN_GROUP_SIZE)
    named = counted.select(
        {
            **{key: c[key] for key in keys},
            "level_name": sa.case(
                (is_within_limit & is_named, c.level_name), (is_within_limit, RARE_LABEL)
            ),
            **{key: sa.case((is_within_limit, c[key])) for key in ("in_top", "in_rest")},
        }
    )
    totals = {key: _sum(named.c[key]) for key in ("in_top", "in_rest")}
    return named.group([*keys, "level_name"], totals)
