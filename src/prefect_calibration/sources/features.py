"""Builds and runs the queries that summarise a monitor's features.

The queries do three jobs:

- They sum each feature separately over the highest-scoring tenth of the rows and over the rest.
- They choose each feature's bins, and count the rows in each bin.
- They tally the scores and outcomes in each bin, for the search for an incident's cause.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from math import isclose
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.row_states import PASSED_OVER, ROW_STATES
from prefect_calibration.core.series import (
    MIN_GROUP_SIZE,
    OVERALL,
    RARE_LABEL,
    Series,
    printable_text,
)
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.window_data import (
    Bins,
    FeatureSums,
    WindowData,
    merge_by_keys,
)
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import (
    NUMERIC_TYPES,
    Arrays,
    Dialect,
    Expression,
    double_literal,
)
from prefect_calibration.sources.aggregate import (
    Aggregate,
    JoinedRows,
    column_at,
    integer_literal,
    numbered_columns,
    range_column,
    with_non_event_labels,
)
from prefect_calibration.sources.groups import (
    bin_number_columns,
    feature_value,
    group_keys,
    interval_index,
    text_group_keys,
    with_group_codes,
)
from prefect_calibration.sources.outcomes import follow_up_of_cells, rounded_follow_up
from prefect_calibration.sources.rows import RowQuery
from prefect_calibration.sources.tallies import (
    GROUPED_COLUMNS,
    are_exact,
    cell_sums,
    tally_from_cells,
)
from prefect_calibration.sources.values import safe_to_square
from prefect_calibration.stats.censoring import is_horizon_unreached, with_censoring_weights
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

QUANTILES = 10
"""The number of quantile bins into which a numeric feature is cut."""
MAX_CATEGORY_BINS = 20
"""The maximum number of a text feature's categories that get a bin of their own."""
BinCounts = dict[Series, dict[str, Floats]]
"""Holds row counts by series and then by feature, in arrays with the axes (period, bin)."""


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


def choose_bins(
    connection: sa.Connection, rows: RowQuery, span: Window, features: Sequence[str]
) -> dict[str, Bins]:
    """Choose the bins of each feature from the predictions made in `span`.

    A numeric feature is cut at its deciles, and a text feature gets a bin for each common category.

    For privacy, no category with fewer than ten people is fetched, and no minimum or maximum. A
    numeric feature's outer bin edges are instead its 10th lowest and 10th highest values, counting
    people and not rows.
    """
    columns = rows.layout.predictions.columns
    numbers = [name for name in features if columns[name].column_type in NUMERIC_TYPES]
    texts = [name for name in features if name not in numbers]
    bins: dict[str, Bins] = {}
    if numbers:
        edge_rows = _group_by_feature(
            connection.execute(_bin_edges_query(rows.dialect, _value_counts(rows, span, numbers)))
        )
        bins |= {
            name: _numeric_bins(sorted(edge_rows[index])) for index, name in enumerate(numbers)
        }
    if texts:
        categories = _group_by_feature(
            connection.execute(_common_categories_query(_value_counts(rows, span, texts)))
        )
        for index, name in enumerate(texts):
            bins[name] = Bins(levels=tuple(sorted(category for (category,) in categories[index])))
    return {name: bins[name] for name in features}


def count_bins(
    connection: sa.Connection, rows: RowQuery, bins: Mapping[str, Bins], windows: Sequence[Window]
) -> BinCounts:
    """Count the predictions in each bin of each feature, for every series and window.

    A prediction is counted whether or not it has an outcome.
    """
    if not bins:
        return {}
    joined, columns = JoinedRows(rows, windows), rows.monitor.segments
    per_row = joined.select(
        {"period": joined.window_index(), **bin_number_columns(joined, bins), **joined.segments()},
        joined.c.state != ROW_STATES.index(PASSED_OVER),
    )
    per_row = per_row.unpivot("part", bin=[*per_row.columns("bin_").values()])
    keys = ["period", "part", "bin"]
    if columns:
        per_row = per_row.unpivot("cut", segment=[*per_row.columns("segment_").values()])
        keys += ["cut", "segment"]
    result = per_row.group(keys, {"size": sa.func.count()}).fetch_arrays(connection, "segment")
    period, feature, bin_number = (result[key].astype(int) for key in keys[:3])

    column_index = result.get("cut", np.zeros(len(period)))
    members = {OVERALL: np.flatnonzero(column_index == 0)} if len(period) else {}
    for number, column in enumerate(columns):
        indexes = np.flatnonzero(column_index == number)
        segments = rows.names.split(column, result["segment"][indexes].tolist())
        members |= {series: indexes[positions] for series, positions in segments.items()}
    counts: BinCounts = {}
    for series, cells in members.items():
        table = np.zeros((len(bins), len(windows), max(map(len, bins.values()))))
        np.add.at(table, (feature[cells], period[cells], bin_number[cells]), result["size"][cells])
        counts[series] = {name: table[i, :, : len(bins[name])] for i, name in enumerate(bins)}
    return counts


def _value_counts(rows: RowQuery, span: Window, features: Sequence[str]) -> sa.Subquery:
    """Return a subquery that counts the people with each value of each feature during `span`.

    The columns are the feature's index in `features`, the value, and the number of people. If the
    monitor does not identify people, each row counts as one person.
    """
    dialect, table, settings = rows.dialect, rows.layout.predictions, rows.monitor.predictions
    alias, feature_index = table.new_alias(), range_column(len(features), "part")
    columns = [table.column(alias, name) for name in features]
    values = [
        feature_value(dialect, column, is_number=column.column_type in NUMERIC_TYPES)
        for column in columns
    ]
    people = [table.column(alias, name).sql for name in settings.person_columns]
    per_row = (
        sa.select(feature_index, column_at(feature_index, values).label("feature_value"))
        .add_columns(*(column.label(f"person_{i}") for i, column in enumerate(people)))
        .select_from(alias.join(feature_index.table, sa.true()))
        .where(dialect.during(table.column(alias, settings.time), span.start, span.end))
    )
    per_person = dialect.materialized_subquery(per_row.distinct() if people else per_row)
    keys = per_person.c.part, per_person.c.feature_value
    counted = sa.select(*keys, sa.func.count().label("people"))
    return counted.where(per_person.c.feature_value.is_not(None)).group_by(*keys).subquery()


def _bin_edges_query(dialect: Dialect, value_counts: sa.Subquery) -> "sa.Select[*tuple[Any, ...]]":
    """Build the query that finds the bin edges and the most common value of each numeric feature.

    Each result row describes one value of one feature, in these columns:

    1. The feature's index.
    2. The value.
    3. Whether the value is the lower edge of the first bin.
    4. Whether the value is the upper edge of a bin.
    5. The number of people with the value if it is the most common one, and otherwise 0.
    6. Whether the feature has any value that is not a whole number.
    """
    feature_index, value, people = value_counts.c
    # A dialect's floor may add a constant offset, so subtract its floor of 0.
    fraction = sa.case(
        (dialect.floor(value) - dialect.floor(double_literal(0)) == value, 0), else_=1
    )
    ranked = sa.select(
        *value_counts.c,
        sa.func.sum(people)
        .over(partition_by=feature_index, order_by=value, rows=(None, 0))
        .label("up_to"),
        sa.func.sum(people).over(partition_by=feature_index).label("everyone"),
        sa.func.count().over(partition_by=feature_index).label("kinds"),
        sa.func.row_number()
        .over(partition_by=feature_index, order_by=[people.desc(), value])
        .label("place"),
        sa.func.max(fraction).over(partition_by=feature_index).label("has_fractions"),
    ).subquery()
    c = ranked.c
    below, min_people = c.up_to - c.people, integer_literal(MIN_GROUP_SIZE)
    is_lowest = (below < min_people) & (c.up_to >= min_people)
    is_highest = (c.everyone - c.up_to < min_people) & (c.everyone - below >= min_people)
    is_quantile = sa.or_(
        (c.kinds <= QUANTILES) & (c.people >= min_people),
        *(
            (below * QUANTILES < c.everyone * i) & (c.up_to * QUANTILES >= c.everyone * i)
            for i in range(1, QUANTILES)
        ),
    )
    ends_a_bin = is_highest | (
        is_quantile & (c.up_to >= min_people) & (c.everyone - below >= min_people)
    )
    flags = (sa.case((test, 1), else_=0) for test in (is_lowest, ends_a_bin))
    is_mode = (c.place == 1) & (c.people >= min_people)
    mode_people = sa.case((is_mode, c.people), else_=0)
    return sa.select(c.part, c.feature_value, *flags, mode_people, c.has_fractions).where(
        is_lowest | ends_a_bin | is_mode, c.everyone >= 2 * MIN_GROUP_SIZE
    )


class _EdgeRow(NamedTuple):
    """Describes one value of a numeric feature that is a bin edge or the feature's mode.

    The fields are the result columns of `_bin_edges_query`, without the first (the feature's
    index).

    Attributes:
        is_lowest: Whether the value is the lower edge of the first bin.
        ends_a_bin: Whether the value is the upper edge of a bin.
        mode_count: The number of people with the value if it is the mode, and otherwise 0.
        has_fractions: Whether the feature has any value that is not a whole number.
    """

    value: Any
    is_lowest: Any
    ends_a_bin: Any
    mode_count: Any
    has_fractions: Any


def _numeric_bins(edge_rows: Sequence[Sequence[Any]]) -> Bins:
    """Build the bins of one numeric feature from the edges and the mode that the database found.

    Args:
        edge_rows: The feature's result rows from `_bin_edges_query`, sorted by value. Their first
            column, which is the feature's index, must have been removed.
    """
    rows = [_EdgeRow._make(row) for row in edge_rows]
    low = [float(row.value) for row in rows if row.is_lowest]
    highs = [float(row.value) for row in rows if row.ends_a_bin]
    mode = next(((float(row.value), int(row.mode_count)) for row in rows if row.mode_count), None)
    bins = Bins.from_edges([*low, *highs], is_whole=bool(rows) and not rows[0].has_fractions)
    return replace(bins, commonest=mode)


def _common_categories_query(value_counts: sa.Subquery) -> "sa.Select[*tuple[Any, ...]]":
    """Build the query for each text feature's most common categories, omitting small groups.

    Each result row holds the feature's index and one category.
    """
    feature_index, value, people = value_counts.c
    rank = sa.func.row_number().over(partition_by=feature_index, order_by=[people.desc(), value])
    ranked = (
        sa.select(feature_index, value, rank.label("place"))
        .where(people >= MIN_GROUP_SIZE)
        .subquery()
    )
    return sa.select(ranked.c.part, ranked.c.feature_value).where(
        ranked.c.place <= MAX_CATEGORY_BINS
    )


def _group_by_feature(result: Iterable[Sequence[Any]]) -> dict[int, list[tuple[Any, ...]]]:
    """Group result rows by their first value, which is a feature's index, and drop that value."""
    grouped = defaultdict(list)
    for feature_index, *values in result:
        grouped[int(feature_index)].append(tuple(values))
    return grouped


class WindowRange(NamedTuple):
    """Selects the consecutive windows and the segments whose rows are searched for a cause.

    Attributes:
        members: The series whose rows are included. Their segments must all be defined by the same
            column, as `hospital=East` and `hospital=West` are.
    """

    windows: Sequence[Window]
    members: Collection[Series]


def tally_bins(
    connection: sa.Connection,
    rows: RowQuery,
    selection: WindowRange,
    bins: Mapping[str, Bins],
    bands: Sequence[float],
) -> Tally:
    """Tally the usable rows of `selection` in each bin of each feature, split by band of score.

    The search for an incident's cause uses this tally to compare the calibration of the bins. Every
    row appears in it once for each feature.

    Args:
        bins: The bins of each feature, by the feature's name.
        bands: The scores at which one band ends and the next begins, in ascending order.

    Returns:
        A tally whose cells are identified by three extra columns: `feature` (the feature's position
        in `bins`), `bin` and `band`. Days are not told apart, so the `day` of every cell is the
        first day of the selection.
    """
    rows = with_non_event_labels(connection, rows, selection.windows)
    series = next(iter(selection.members))
    joined = JoinedRows(rows, selection.windows)
    members = {member.segment for member in selection.members}
    keys, conditions = {"band": interval_index(joined.c.prediction, bands)}, [joined.is_usable]
    if column := series.column:
        keys["segment"] = value = joined.text(column)
        if excluded := _values_outside_segments(connection, rows, joined.span, column, members):
            conditions.append(value.is_(None) | value.not_in(excluded))
    keys |= group_keys(joined)
    if series.model and (version := rows.monitor.predictions.version):
        keys["version"] = joined.text(version)
    if within := rows.monitor.outcomes.within if "ended" in joined.c else None:
        keys |= {
            "ended": rounded_follow_up(rows.dialect, joined.table, within),
            "censored": joined.c.censored,
        }
    per_row = joined.select(
        bin_number_columns(joined, bins) | keys | joined.columns(*GROUPED_COLUMNS), *conditions
    )
    per_row = per_row.unpivot("feature", bin=[*per_row.columns("bin_").values()])
    centre = bands[len(bands) // 2]
    query = per_row.group(["feature", "bin", *keys], cell_sums(rows, per_row.table, centre))
    cells = query.fetch_arrays(connection, "segment", "version", *text_group_keys(rows))

    is_selected = np.ones(len(cells["bin"]), dtype=bool)
    if column:
        is_member = (rows.names.of(column, value).segment in members for value in cells["segment"])
        is_selected &= np.fromiter(is_member, bool)
    if "version" in cells:
        is_selected &= np.fromiter(
            (printable_text(each) == series.model for each in cells["version"]), bool
        )
    cells["day"] = np.full(len(is_selected), joined.span.start.toordinal())
    return Tally.sum(
        _feature_tally(
            rows, {name: each[in_feature] for name, each in cells.items()}, centre, within
        )
        for feature_index in range(len(bins))
        if (in_feature := is_selected & (cells["feature"] == feature_index)).any()
    )


def _values_outside_segments(
    connection: sa.Connection, rows: RowQuery, span: Window, column: str, segments: Collection[str]
) -> list[str]:
    """Return the values of a segment column, seen during `span`, that are not in `segments`.

    A query can exclude these values in order to read only the rows of `segments`.
    """
    table = rows.layout.predictions
    alias = table.new_alias()
    time = table.column(alias, rows.monitor.predictions.time)
    query = sa.select(rows.dialect.as_text(table.column(alias, column))).distinct()
    values = connection.scalars(query.where(rows.dialect.during(time, span.start, span.end)))
    return [
        value for value in values if value and rows.names.of(column, value).segment not in segments
    ]


def _feature_tally(
    rows: RowQuery, cells: dict[str, Floats], centre: float, within: timedelta | None
) -> Tally:
    """Build one feature's tally, with a cell for each pair of a feature bin and a score band.

    Args:
        cells: The sums that the database returned for this feature.
        centre: The value that the query subtracted from the scores before squaring them.
        within: The horizon, or None if the monitor does not allow for censoring. If it is given,
            the cells get inverse-probability-of-censoring weights.
    """
    tally = with_group_codes(rows, cells, tally_from_cells(cells, centre))
    if within:
        ended, is_censored = follow_up_of_cells(cells, within)
        if is_horizon_unreached(ended, is_censored):
            return tally[:0]
        tally = with_censoring_weights(tally, ended, is_censored)
    keys = {name: cells[name] for name in ("feature", "bin", "band")}
    return merge_by_keys(tally, *tally.groups.values(), **keys)
