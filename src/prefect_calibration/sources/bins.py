"""Builds and runs the queries that cut a monitor's features into bins and summarise each bin.

A bin's row count shows whether the inputs have shifted. Its scores and outcomes are tallied for the
search for an incident's cause.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.row_states import PASSED_OVER, ROW_STATES
from prefect_calibration.core.series import MIN_GROUP_SIZE, OVERALL, Series, printable_text
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.window_data import Bins, merge_by_keys
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import NUMERIC_TYPES, Dialect, double_literal
from prefect_calibration.sources.aggregate import (
    Aggregate,
    JoinedRows,
    column_at,
    integer_literal,
    range_column,
    with_non_event_labels,
)
from prefect_calibration.sources.classes import label_class_tally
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
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.tallies import GROUPED_COLUMNS, cell_sums, tally_from_cells
from prefect_calibration.stats.censoring import is_horizon_unreached, with_censoring_weights

QUANTILES = 10
"""The number of quantile bins into which a numeric feature is cut."""
MAX_CATEGORY_BINS = 20
"""The maximum number of a text feature's categories that get a bin of their own."""
BinCounts = dict[Series, dict[str, Floats]]
"""Holds row counts by series and then by feature, in arrays with the axes (period, bin)."""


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
    source: Source, selection: WindowRange, bins: Mapping[str, Bins], bands: Sequence[float]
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
    series, windows = next(iter(selection.members)), selection.windows
    members, column = {member.segment for member in selection.members}, series.column
    monitor = source.monitor.additional_scores.get(series.overall, source.monitor)
    monitor = monitor.model_copy(update={"features": source.monitor.features})
    rows = replace(source.row_query, monitor=monitor)
    with source.connect() as connection:
        rows = with_non_event_labels(connection, rows, windows)
        joined = JoinedRows(rows, windows)
        excluded = _values_outside_segments(connection, joined, column, members) if column else []
        query = _bin_cells_query(joined, series, excluded, bins, bands)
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
    tally = Tally.sum(
        _feature_tally(rows, {name: each[in_feature] for name, each in cells.items()}, bands)
        for feature_index in range(len(bins))
        if (in_feature := is_selected & (cells["feature"] == feature_index)).any()
    )
    return label_class_tally(monitor, tally)


def _bin_cells_query(
    joined: JoinedRows,
    series: Series,
    excluded: Sequence[str],
    bins: Mapping[str, Bins],
    bands: Sequence[float],
) -> Aggregate:
    """Build the query that sums the usable rows by feature, bin and band of score.

    The rows are also grouped by the segment column and the model version of `series`, if it has
    them, so that the caller can select its cells.

    Args:
        excluded: The values of the segment column whose rows are not needed.
    """
    rows = joined.row_query
    keys, conditions = {"band": interval_index(joined.c.prediction, bands)}, [joined.is_usable]
    if series.column:
        keys["segment"] = value = joined.text(series.column)
        if excluded:
            conditions.append(value.is_(None) | value.not_in(excluded))
    keys |= group_keys(joined)
    if series.model and (version := rows.monitor.predictions.version):
        keys["version"] = joined.text(version)
    if "ended" in joined.c and (within := rows.monitor.outcomes.within):
        keys |= {
            "ended": rounded_follow_up(rows.dialect, joined.table, within),
            "censored": joined.c.censored,
        }
    per_row = joined.select(
        bin_number_columns(joined, bins) | keys | joined.columns(*GROUPED_COLUMNS), *conditions
    )
    per_row = per_row.unpivot("feature", bin=[*per_row.columns("bin_").values()])
    return per_row.group(["feature", "bin", *keys], cell_sums(rows, per_row.table, _centre(bands)))


def _centre(bands: Sequence[float]) -> float:
    """Return the typical score that the query subtracts from the scores before squaring them."""
    return bands[len(bands) // 2]


def _values_outside_segments(
    connection: sa.Connection, joined: JoinedRows, column: str, segments: Collection[str]
) -> list[str]:
    """Return the values of a segment column, seen in the windows, that are not in `segments`.

    A query can exclude these values in order to read only the rows of `segments`.
    """
    rows, span = joined.row_query, joined.span
    table = rows.layout.predictions
    alias = table.new_alias()
    time = table.column(alias, rows.monitor.predictions.time)
    query = sa.select(rows.dialect.as_text(table.column(alias, column))).distinct()
    values = connection.scalars(query.where(rows.dialect.during(time, span.start, span.end)))
    return [
        value for value in values if value and rows.names.of(column, value).segment not in segments
    ]


def _feature_tally(rows: RowQuery, cells: dict[str, Floats], bands: Sequence[float]) -> Tally:
    """Build one feature's tally, with a cell for each pair of a feature bin and a score band.

    If the monitor allows for censoring, the cells get inverse-probability-of-censoring weights.

    Args:
        cells: The sums that the database returned for this feature.
    """
    tally = with_group_codes(rows, cells, tally_from_cells(cells, _centre(bands)))
    if "ended" in cells and (within := rows.monitor.outcomes.within):
        ended, is_censored = follow_up_of_cells(cells, within)
        if is_horizon_unreached(ended, is_censored):
            return tally[:0]
        tally = with_censoring_weights(tally, ended, is_censored)
    keys = {name: cells[name] for name in ("feature", "bin", "band")}
    return merge_by_keys(tally, *tally.groups.values(), **keys)
