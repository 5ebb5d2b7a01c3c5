"""Surveys the source before it is read: its range of dates, and the size of each window.

A window's size decides whether it is read on a grid, and which windows are read in one query.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from math import ceil, inf, prod, sqrt
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.row_states import UndatedCounts
from prefect_calibration.core.series import MAX_SEGMENT_VALUES
from prefect_calibration.core.windows import Window, each_day
from prefect_calibration.dialects.standard import (
    EARLIEST_VALID_DAY,
    TIME_ZONE_MARGIN,
    Dialect,
    Expression,
    Query,
    QueryRunner,
    TypedColumn,
    date_text_literal,
)
from prefect_calibration.errors import InputError
from prefect_calibration.sources import values
from prefect_calibration.sources.layout import outcome_ids
from prefect_calibration.sources.outcomes import MAX_FOLLOW_UP_INTERVALS, MAX_TIME_AHEAD
from prefect_calibration.sources.rows import RowQuery
from prefect_calibration.stats.grid import EXACT_LIMIT, Grid
from prefect_calibration.text.left_out import describe_undated

_REPARSE_MARGIN = timedelta(weeks=4)
"""The period at each end of a table in which every run parses the times that are stored as text.

Rows are added and deleted at the ends, so an earlier run's check of them cannot be reused.
"""
_EXACT_BITS = {"float4": 24, "float8": 53}
"""The number of bits up to which each floating-point type stores integers exactly."""

BATCH_CELLS = 300_000
"""The approximate limit on the cells that one query returns, unless a single window has more."""
BATCH_DAYS = 371
"""The maximum number of days that the windows read by one query may cover."""
ROUGH_LIMIT, ROUGH_CELLS = 2000, 512
"""The limits for a coarse read, which needs only the distribution of the scores.

A window with more than `ROUGH_LIMIT` scores is read on a grid of at most `ROUGH_CELLS` cells.
"""
_MAX_SURVEY_WINDOWS, _MIN_WINDOWS_PER_QUERY = 400, 16
_TOO_MANY_SEGMENTS = (
    "segments: {!r} has more than {} values, which is the limit. Group them into bands in "
    "predictions.query, or leave the column out."
)
_TOO_MANY_VERSIONS = (
    "predictions.version: {!r} has more than {} values in use at once, which is the limit. Name "
    "the column that changes only when the model does, and not a request's id or time. Or group "
    "its values in predictions.query."
)


@dataclass(frozen=True)
class SourceSummary:
    """Summarises the whole source: its range of dates, and its predictions without a valid time.

    `last_event` and `outcome_rows` help to detect that outcomes are no longer being loaded. Both
    are None unless the setting `outcomes.missing` is `no_event`.

    Attributes:
        first_day: The day of the earliest prediction, or None if there are no predictions.
        last_day: The day of the latest prediction, or None if there are no predictions.
        undated: The counts of predictions whose time is missing, unreadable or impossible.
        readable: A past span in which every prediction time was parsed without error, so that the
            next run need not look at those times again.
        last_event: The day of the newest outcome row, if `outcomes.time` is set.
        outcome_rows: The number of outcome rows, if `outcomes.time` is not set.
    """

    first_day: date | None
    last_day: date | None
    undated: UndatedCounts
    readable: Window | None = None
    last_event: date | None = None
    outcome_rows: int | None = None

    def notes(self) -> Iterator[str]:
        """Yield a message if the source has no predictions, or has some without a valid time."""
        if self.first_day is None:
            yield "The source holds no predictions."
        if self.undated.count:
            yield describe_undated(self.undated)


class _TimeRange(NamedTuple):
    """Holds the first and last valid day of a time column, and the counts of its invalid times.

    Attributes:
        is_readable: Whether a later run can skip the column's old values. For a column of
            text, every value from before the last few weeks must have been parsed without error.
    """

    first: date | None
    last: date | None
    undated: UndatedCounts
    is_readable: bool = False


def summarise_source(
    connection: sa.Connection, rows: RowQuery, today: date, readable: Window | None = None
) -> SourceSummary:
    """Find the source's first and last days, and count its predictions without a valid time.

    Args:
        readable: A span whose prediction times an earlier run has already parsed without error. The
            query skips the rows of this span, so that a warehouse does not scan its partitions.
    """
    monitor, dialect, layout = rows.monitor, rows.dialect, rows.layout
    time = layout.predictions.column(layout.predictions.new_alias(), monitor.predictions.time)
    find_range = partial(
        _find_time_range, connection, dialect, time, settled=today - _REPARSE_MARGIN
    )
    if time.column_type != "text" and layout.predictions.has_index_on(monitor.predictions.time):
        # The index gives both ends at once, which a further condition could prevent.
        readable = None
    times = find_range(passed_over=readable)
    if readable and not (_starts_before(times, readable) and _ends_after(times, readable)):
        times = find_range()
    first, last, undated, is_readable = times
    if undated.count and first is None:
        raise InputError(
            f"{describe_undated(undated)} That leaves none of the values of "
            f"{monitor.predictions.time!r}. Convert it in predictions.query. For a file, you can "
            "instead give its format, such as '%d/%m/%y', in predictions.time_format."
        )
    summary = SourceSummary(first, last, undated)
    if (
        first
        and last
        and is_readable
        and first + _REPARSE_MARGIN < (end := min(last, today) - _REPARSE_MARGIN)
    ):
        summary = replace(summary, readable=Window(first + _REPARSE_MARGIN, end))
    if monitor.outcomes.missing != "no_event":
        return summary
    table = layout.outcomes or layout.predictions
    if not monitor.outcomes.time:
        counted = table.column(table.new_alias(), monitor.outcomes.value or outcome_ids(monitor)[0])
        count = connection.scalar(sa.select(sa.func.count(counted.sql)))
        return replace(summary, outcome_rows=count)
    time = table.column(table.new_alias(), monitor.outcomes.time)
    find_range = partial(_find_time_range, connection, dialect, time, latest=table.before)
    if time.column_type != "text" and table.has_index_on(monitor.outcomes.time):
        return replace(summary, last_event=find_range().last)
    events = find_range(passed_over=summary.readable)
    if summary.readable and not _ends_after(events, summary.readable):
        events = find_range()
    return replace(summary, last_event=events.last)


def _starts_before(times: _TimeRange, span: Window) -> bool:
    """Return whether the earliest time is more than `TIME_ZONE_MARGIN` before `span` starts."""
    return (times.first or date.max) < span.start - TIME_ZONE_MARGIN


def _ends_after(times: _TimeRange, span: Window) -> bool:
    """Return whether the latest time is more than `TIME_ZONE_MARGIN` after `span` ends."""
    return (times.last or date.min) > span.end + TIME_ZONE_MARGIN


def _find_time_range(
    connection: sa.Connection,
    dialect: Dialect,
    time: TypedColumn,
    *,
    latest: date | None = None,
    settled: date = EARLIEST_VALID_DAY,
    passed_over: Window | None = None,
) -> _TimeRange:
    """Find the first and last valid day of a time column, and count its invalid times.

    Args:
        latest: A time after the start of this day is invalid. The default is a year from today.
        settled: The rows from before this day are not expected to change. If all their times can be
            parsed, the result's `is_readable` is true, and a later run can skip them.
        passed_over: A span whose rows are skipped, because an earlier run has checked their times.
    """
    latest = latest or date.today() + MAX_TIME_AHEAD
    low, high = (dialect.day_start(day, time.column_type) for day in (EARLIEST_VALID_DAY, latest))
    clock, is_readable = dialect.comparable_time(time), True
    if time.column_type == "text":
        clock, is_settled = _parse_text_times(dialect, time, settled, passed_over).c
        valid_time = sa.case((clock.between(low, high), clock))
        is_unparsed = clock.is_(None) & (is_settled == 1)
        count_columns = _count_where(is_unparsed, *_undated_conditions(clock, low, high))
        query = sa.select(sa.func.min(valid_time), sa.func.max(valid_time), *count_columns)
        first, last, unparsed, *counts = connection.execute(query).one()
        is_readable = dialect.can_filter_time_text and not unparsed
    else:
        # With an index on the time column, neither of these queries scans the table.
        ends = sa.select(sa.func.min(clock), sa.func.max(clock)).where(clock.between(low, high))
        if passed_over:
            start, end = (
                dialect.day_start(day, time.column_type)
                for day in (passed_over.start, passed_over.end)
            )
            ends = ends.where((clock < start) | (clock >= end))
        first, last = connection.execute(ends).one()
        conditions = _undated_conditions(clock, low, high)
        counts = list(
            connection.execute(
                sa.select(*_count_where(*conditions)).where(sa.or_(*conditions))
            ).one()
        )
    first, last = (end and dialect.day_of(end, time.column_type) for end in (first, last))
    return _TimeRange(first, last, UndatedCounts(*map(int, counts)), is_readable)


def _parse_text_times(
    dialect: Dialect, time: TypedColumn, settled: date, passed_over: Window | None
) -> sa.Subquery:
    """Return a subquery that parses each value of a text time column once.

    Its column `clock` is the parsed time, or NULL if parsing failed. Its column `settled` is 1 if
    the text sorts as a date before the day `settled`, even if it cannot be parsed, and otherwise 0.
    The rows in the span `passed_over` are left out.

    Both `settled` and `passed_over` rely on comparing times as text. In a dialect that cannot do
    so, the column `settled` is always 0, and no row is left out.
    """
    is_settled: Expression = sa.false()
    conditions = []
    if dialect.can_filter_time_text:
        is_settled = time.sql.between(
            date_text_literal(EARLIEST_VALID_DAY), date_text_literal(settled)
        )
        if passed_over:
            start, end = date_text_literal(passed_over.start), date_text_literal(passed_over.end)
            conditions.append(time.sql.is_(None) | (time.sql < start) | (time.sql >= end))
    flag = sa.case((is_settled, 1), else_=0).label("settled")
    return dialect.materialized_subquery(
        sa.select(dialect.comparable_time(time).label("clock"), flag).where(*conditions)
    )


def _undated_conditions(time: Expression, low: Any, high: Any) -> tuple[Expression, ...]:
    """Return the SQL conditions that a time is unreadable, too early and too late, in that order.

    The order matches the fields of `UndatedCounts`.
    """
    return time.is_(None), time < low, time > high


def _count_where(*conditions: Expression) -> list[Expression]:
    """Return an SQL count of the rows that meet each condition."""
    return [sa.func.count(sa.case((condition, 1))) for condition in conditions]


def check_id_precision(connection: sa.Connection, rows: RowQuery) -> None:
    """Raise an `InputError` if a floating-point id column has values too large to store exactly.

    Such ids have lost their last digits, and would be joined to the wrong rows.
    """
    tables = [
        ("predictions", rows.layout.predictions, rows.monitor.predictions.id),
        ("outcomes", rows.layout.outcomes, outcome_ids(rows.monitor)),
    ]
    for section, table, names in tables:
        for name in names:
            if table is None or (bits := _EXACT_BITS.get(table.columns[name].column_type)) is None:
                continue
            is_rounded = sa.func.abs(table.column(table.new_alias(), name).sql) >= 2.0**bits
            if connection.scalar(sa.select(sa.literal(1)).where(is_rounded).limit(1)):
                raise InputError(
                    f"{section}.id: {name!r} is a floating-point column with ids above 2^{bits}, "
                    "whose last digits are lost. Load it again as integers or text."
                )


@dataclass(frozen=True)
class WindowSize:
    """Holds a window's row count, found before the window is read, and the plan for reading it.

    Attributes:
        rows: The number of predictions in the window.
        no_id: The number of those predictions whose id is NULL, if the settings require an id.
        mean: The mean of the valid scores.
        grids: The grids by which the rows will be grouped into cells. There is one for the scores,
            and a regression has a second for the residuals. A small window has none, and its rows
            are grouped by their exact values.
        cells: The estimated number of cells in the window's tallies, as a measure of their memory.
            It is scaled up to allow for the extra tallies of classes or challengers.
        is_rough: Whether the grids are to be coarse, which is cheaper and is enough to show the
            distribution of the scores.
    """

    window: Window
    rows: int = 0
    no_id: int = 0
    mean: float = 0.0
    grids: tuple[Grid, ...] = ()
    cells: int = 0
    is_rough: bool = False


def find_window_sizes(
    run_queries: QueryRunner, rows: RowQuery, windows: Sequence[Window], *, is_rough: bool = False
) -> list[WindowSize]:
    """Count each window's rows, and choose the grids on which a later read will group its scores.

    Args:
        is_rough: Whether to choose coarse grids. They make the read cheaper, and are enough if the
            caller needs only the distribution of the scores.
    """
    sizes = []
    for consecutive in _consecutive_runs(windows):
        for first in range(0, len(consecutive), _MAX_SURVEY_WINDOWS):
            sizes += _survey_windows(
                run_queries, rows, consecutive[first : first + _MAX_SURVEY_WINDOWS], is_rough
            )
    return sizes


def group_into_batches(
    sizes: Sequence[WindowSize], max_rows: float = inf
) -> list[list[WindowSize]]:
    """Group consecutive windows into batches, each of which is read with one scan of the table.

    A batch is limited to `max_rows` rows, `BATCH_CELLS` cells and `BATCH_DAYS` days. A window that
    exceeds a limit by itself gets its own batch.
    """
    result: list[list[WindowSize]] = []
    cells = rows = 0
    for size in sizes:
        cells, rows = cells + size.cells, rows + size.rows
        is_adjacent = bool(result) and result[-1][-1].window.end == size.window.start
        fits = is_adjacent and (size.window.end - result[-1][0].window.start).days <= BATCH_DAYS
        if not (fits and cells <= BATCH_CELLS and rows <= max_rows):
            result.append([])
            cells, rows = size.cells, size.rows
        result[-1].append(size)
    return result


def _consecutive_runs(windows: Sequence[Window]) -> Iterator[Sequence[Window]]:
    """Split the windows wherever there is a gap, and yield each group of consecutive windows."""
    first = 0
    for i, window in enumerate(windows, 1):
        if i == len(windows) or windows[i].start != window.end:
            yield windows[first:i]
            first = i


def _survey_windows(
    run_queries: QueryRunner, rows: RowQuery, windows: Sequence[Window], is_rough: bool
) -> list[WindowSize]:
    """Count the rows of consecutive windows, choose their grids, and estimate their cell counts.

    This function also registers the name of each new segment in `rows.names`.
    """
    monitor = rows.monitor
    window_by_day = {day.toordinal(): window for window in windows for day in each_day(window)}
    sums: dict[Window, Any] = defaultdict(lambda: np.zeros(5))
    segments = 0
    for i, name in enumerate(monitor.segments or [None]):
        groups = _fetch_group_counts(run_queries, rows, windows, name)
        if (value_count := len({value for _, value, *_ in groups})) > MAX_SEGMENT_VALUES:
            raise InputError(_TOO_MANY_SEGMENTS.format(name, MAX_SEGMENT_VALUES))
        segments += value_count
        if name:
            # A new segment is named with its most common spelling in its first window, so that the
            # name does not depend on how the windows are batched.
            counts: Counter[tuple[date, str | None]] = Counter()
            for day, value, count, *_ in groups:
                counts[window_by_day[day].start, value] += count
            for _, value in sorted(counts, key=lambda key: (key[0], -counts[key], key[1] or "")):
                rows.names.of(name, value)
        # Every segment column divides the same rows, so the first one gives the totals.
        if i == 0:
            for day, _, *numbers in groups:
                sums[window_by_day[day]] += [float(number or 0) for number in numbers]
    if column := monitor.predictions.version:
        groups = _fetch_group_counts(run_queries, rows, windows, column)
        in_use_at_once = max(Counter(day for day, *_ in groups).values(), default=1)
        if in_use_at_once > MAX_SEGMENT_VALUES:
            raise InputError(_TOO_MANY_VERSIONS.format(column, MAX_SEGMENT_VALUES))
        segments *= in_use_at_once
    sizes = []
    for window in windows:
        count, no_id, scored, total, squares = sums[window]
        mean = total / max(scored, 1)
        cells = count * max(len(monitor.segments), 1)
        grids: tuple[Grid, ...] = ()
        if scored > (ROUGH_LIMIT if is_rough else EXACT_LIMIT):
            sd = sqrt(max(squares / scored - mean**2, 0))
            grids = monitor.family.grids(scored, mean, sd)
            if is_rough:
                grids = tuple(replace(grid, cells=min(grid.cells, ROUGH_CELLS)) for grid in grids)
            days = (window.end - window.start).days
            follow_up_groups = 2 * MAX_FOLLOW_UP_INTERVALS if monitor.outcomes.followed_until else 1
            cells = min(
                cells, days * segments * follow_up_groups * prod(grid.cells for grid in grids)
            )
        cells *= _relative_cell_memory(monitor)
        sizes.append(
            WindowSize(window, int(count), int(no_id), float(mean), grids, int(cells), is_rough)
        )
    return sizes


def _relative_cell_memory(monitor: Monitor) -> float:
    """Estimate the factor by which classes or challengers increase the memory needed per cell.

    The factor is 1 for a monitor with neither. A multiclass model needs more because it has a tally
    for each class, and each of those has a column for every class. A challenger needs more because
    it has tallies of its own.
    """
    settings = monitor.predictions
    return (
        len(settings.classes) * (1 + len(settings.classes) / 8) or 1 + len(settings.challengers) / 2
    )


def _fetch_group_counts(
    run_queries: QueryRunner,
    rows: RowQuery,
    windows: Sequence[Window],
    column: str | None,
) -> list[Sequence[Any]]:
    """Fetch the row counts and score sums of the windows, by day and by the value of `column`.

    `_group_counts_query` describes the result rows. They are cut short only if some day has more
    than `MAX_SEGMENT_VALUES` values.
    """
    # With an index, the work can be split among parallel queries, because each reads only its own
    # windows.
    is_indexed = rows.layout.predictions.has_index_on(rows.monitor.predictions.time)
    per_query = ceil(len(windows) / (rows.monitor.reads.concurrency if is_indexed else 1))
    per_query = max(per_query, _MIN_WINDOWS_PER_QUERY)
    queries = [
        _group_counts_query(rows, windows[i : i + per_query], column)
        for i in range(0, len(windows), per_query)
    ]
    return [group for result in run_queries(queries) for group in result]


def _group_counts_query(rows: RowQuery, windows: Sequence[Window], column: str | None) -> Query:
    """Build the query that counts the predictions of the windows, by day and by value of `column`.

    Each result row has these columns:

    1. The day, as a date ordinal. Some dialects give the first day of the window instead.
    2. The value of `column`, or empty text if `column` is None.
    3. The number of rows.
    4. The number of rows without an id.
    5. The number of valid scores.
    6. The sum of those scores.
    7. The sum of their squares.
    """
    monitor, dialect, table = rows.monitor, rows.dialect, rows.layout.predictions
    alias = table.new_alias()
    time = table.column(alias, monitor.predictions.time)
    ids = [table.column(alias, name).sql for name in monitor.predictions.id if rows.needs_ids]
    lacks_id = sa.or_(sa.false(), *(column.is_(None) for column in ids))
    value: Expression = dialect.as_text(table.column(alias, column)) if column else sa.literal("")
    score = values.score(dialect, monitor, table.column(alias, monitor.predictions.value))
    start, end = windows[0].start, windows[-1].end
    per_row = dialect.materialized_subquery(
        sa.select(
            dialect.day_ordinal(time, [window.start for window in windows]).label("day"),
            value.label("segment"),
            sa.case((lacks_id, 1), else_=0).label("no_id"),
            score.label("score"),
        ).where(dialect.roughly_during(time, start, end))
    )
    # A score of 1e-200 would underflow when squared.
    square = sa.case(
        (
            sa.func.abs(per_row.c.score) > values.SMALLEST_MAGNITUDE,
            per_row.c.score * per_row.c.score,
        )
    )
    return (
        sa.select(per_row.c.day, per_row.c.segment, sa.func.count(), sa.func.sum(per_row.c.no_id))
        .add_columns(
            sa.func.count(per_row.c.score), sa.func.sum(per_row.c.score), sa.func.sum(square)
        )
        .where(per_row.c.day.between(start.toordinal(), end.toordinal() - 1))
        .group_by(per_row.c.day, per_row.c.segment)
        .limit((end - start).days * MAX_SEGMENT_VALUES + 1)
    )
