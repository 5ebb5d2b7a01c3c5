"""Defines `Source`, which gives read-only access to the user's database or files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from functools import cached_property
from math import inf
from typing import Any, TypeVar

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.secrets import resolve_source
from prefect_calibration.core.series import ALL, OVERALL, SegmentNames, Series, printable_text
from prefect_calibration.core.threads import map_in_threads
from prefect_calibration.core.window_data import Bins, WindowData
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.connector import Connector
from prefect_calibration.dialects.standard import (
    Arrays,
    Dialect,
    Expression,
    Query,
    as_double,
    double_literal,
)
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.sources import survey, values
from prefect_calibration.sources.aggregate import (
    Aggregate,
    JoinedRows,
    numbered_columns,
    with_non_event_labels,
)
from prefect_calibration.sources.ambiguity import require_event_ids, require_unambiguous_outcomes
from prefect_calibration.sources.classes import OUTCOME_CODE_COLUMN, with_pooled_classes
from prefect_calibration.sources.completeness import read_undated_excess, with_report_ages
from prefect_calibration.sources.features import with_feature_sums
from prefect_calibration.sources.layout import Layout, find_layout, open_source, outcome_ids
from prefect_calibration.sources.outcomes import with_key_checked, with_unique_ids_checked
from prefect_calibration.sources.rows import RowQuery
from prefect_calibration.sources.survey import SourceSummary, check_id_precision, summarise_source
from prefect_calibration.sources.tallies import read_cells, split_into_windows, with_repeat_effects
from prefect_calibration.stats.paired import row_differences, with_variance_products

T = TypeVar("T")
_MIN_SCORE_MAGNITUDE, _MAX_SCORE_MAGNITUDE = 1e-40, 1e50
"""The bounds on a score's magnitude when a challenger is compared with the champion.

PostgreSQL raises an error if a product underflows or overflows.
"""
R = TypeVar("R")
_MIN_ROWS_TO_SORT = 500_000
"""The number of rows above which a merge join is worth sorting the tables for."""


def check_database_support(connection: sa.Connection, connector: Connector, rows: RowQuery) -> None:
    """Raise an `InputError` if a setting needs SQL that the source's database does not support.

    If this package has no dialect for the database, each SQL construct that the settings need is
    tried out in a query that returns no rows.
    """
    if not rows.dialect.partitions_by_floats and (found := next(_float_id_columns(rows), None)):
        key, name = found
        raise InputError(
            f"{key}: {name!r} is a floating-point column, by which "
            f"{connector.url.get_backend_name()} cannot group rows. Cast it to an integer or to "
            "text in a query."
        )
    if rows.dialect.is_supported:
        return
    for key, purpose, expression in _required_sql(rows):
        try:
            with connector.translate_errors(connector.key):
                connection.execute(sa.select(expression).where(sa.false())).close()
        except InputError as error:
            raise InputError(
                f"{key}: {connector.url.get_backend_name()} does not take the standard SQL for "
                f"{purpose}. Do without this setting, or do its work in a query. ({error})"
            ) from None


def _float_id_columns(rows: RowQuery) -> Iterator[tuple[str, str]]:
    """Yield (setting, column name) for each floating-point column that holds row or person ids."""
    monitor, layout = rows.monitor, rows.layout
    for key, table, names in (
        ("predictions.id", layout.predictions, monitor.predictions.id),
        ("predictions.person", layout.predictions, monitor.predictions.person),
        ("outcomes.id", layout.outcomes, outcome_ids(monitor)),
    ):
        if table:
            yield from ((key, name) for name in names if table.column_types([name]) == ["float8"])


def _required_sql(rows: RowQuery) -> Iterator[tuple[str, str, Expression]]:
    """Yield the SQL constructs that the monitor's settings require of the database.

    Each item holds the setting's key, the construct's purpose in words, and a sample expression.
    """
    monitor, dialect, predictions = rows.monitor, rows.dialect, rows.layout.predictions
    time = predictions.column(predictions.new_alias(), monitor.predictions.time)
    value = predictions.column(predictions.new_alias(), monitor.predictions.value)
    yield "predictions.time", "reading this column as a time", dialect.comparable_time(time)
    yield "predictions.value", "reading this column as a number", dialect.as_number(value)
    yield "predictions.scale", "this scale", values.score(dialect, monitor, value)
    if monitor.outcomes.time:
        table = rows.layout.outcomes or predictions
        milliseconds = dialect.epoch_milliseconds(
            table.column(table.new_alias(), monitor.outcomes.time)
        )
        key = "outcomes.time" if monitor.outcomes.within is None else "outcomes.within"
        yield key, "a time as a number", milliseconds
    for key, is_set in (("predictions.id", rows.must_rank_scores), ("features", monitor.features)):
        if is_set:
            yield key, "window functions", sa.func.row_number().over(order_by=time.sql)


def with_additional_score(
    window_data: WindowData, overall: Series, additional: WindowData
) -> WindowData:
    """Add the tallies and row counts of a challenger, or of one class, to a window's data.

    Each challenger and each class has its own score column, which is read separately.

    Args:
        window_data: The window's data so far.
        overall: The series of that challenger or class for the segment `all`.
        additional: The same window, read with that challenger's or class's score column. Its series
            are named by segment alone, so they are renamed to include the challenger or class.
    """
    base_counts, additional_counts = window_data.row_counts, additional.row_counts
    if not additional_counts.predictions:
        return window_data
    series = {each.name: each.with_model_of(overall) for each in additional.tallies}

    def rename_series(by_name: Mapping[str, T]) -> dict[str, T]:
        return {series[name].name: item for name, item in by_name.items() if item}

    segment_sizes = {
        ALL: [additional_counts.predictions, additional_counts.missing_outcomes_in(OVERALL)],
        **additional_counts.segments,
    }
    left_out = {ALL: additional_counts.left_out_of(ALL), **additional_counts.segment_faults}
    merged = replace(
        base_counts,
        segments={**base_counts.segments, **rename_series(segment_sizes)},
        segment_faults={**base_counts.segment_faults, **rename_series(left_out)},
        at_stake={**base_counts.at_stake, **rename_series(additional_counts.at_stake)},
    )
    tallies = {series[each.name]: tally for each, tally in additional.tallies.items()}
    return replace(window_data, row_counts=merged, tallies={**window_data.tallies, **tallies})


def with_challenger_sums(
    connection: sa.Connection, rows: RowQuery, batch: Sequence[WindowData]
) -> list[WindowData]:
    """Return the windows with the daily sums that compare each challenger with the champion.

    The sums cover the usable rows that the challenger also scored. The windows in `batch` must be
    consecutive.
    """
    if not (rows.monitor.predictions.challengers and any(data.row_counts.usable for data in batch)):
        return list(batch)
    windows, daily_sums = [window_data.window for window_data in batch], {}
    for column in rows.monitor.predictions.challengers:
        names, query = _challenger_query(rows, windows, column)
        daily_sums[printable_text(column)] = sorted(map(tuple, query.fetch_rows(connection)))

    def sums_in_window(days: Sequence[Sequence[Any]], window: Window) -> dict[str, list[float]]:
        window_days = [
            day for day in days if window.start.toordinal() <= day[0] < window.end.toordinal()
        ]
        return {name: [float(day[i]) for day in window_days] for i, name in enumerate(names)}

    result = []
    for data in batch:
        pairs = {name: sums_in_window(days, data.window) for name, days in daily_sums.items()}
        result.append(replace(data, row_counts=replace(data.row_counts, pairs=pairs)))
    return result


def _challenger_query(
    rows: RowQuery, windows: Sequence[Window], column: str
) -> tuple[list[str], Aggregate]:
    """Build the query that compares the challenger in `column` with the champion, day by day.

    For each metric and each row that both models scored, let d be the difference between the two
    models' values, such as their squared errors. The query sums d by day. It also sums d * d and d
    * (sampling weight), which give the variance of the mean difference.

    Returns:
        The names of the query's result columns, and the query.
    """
    monitor, joined = rows.monitor, JoinedRows(rows, windows)
    challenger = values.score(rows.dialect, monitor, joined.column(column))
    columns = {
        "day": joined.day(),
        "other": challenger,
        **joined.columns("prediction", "outcome", "size_"),
    }
    scored = joined.select(columns, joined.is_usable)
    # Each step is a separate subquery, because the next step uses its results many times.
    bounded = {
        name: _limit_magnitude(scored.c[name], _MIN_SCORE_MAGNITUDE, _MAX_SCORE_MAGNITUDE)
        for name in ("prediction", "other")
    }
    scored = scored.select(scored.columns() | bounded, scored.c.other.is_not(None))
    champion, challenger = scored.c.prediction, scored.c.other
    terms = monitor.family.paired_differences(
        champion, challenger, monitor.thresholds, rows.dialect.maths, _indicator
    )
    parts = row_differences(terms, rows.sums(scored.table))
    unbounded = scored.select(
        {"day": scored.c.day, **numbered_columns("part", map(_as_sql_double, parts.values()))}
    )
    bounded = {
        name: _limit_magnitude(x, _MIN_SCORE_MAGNITUDE**3, _MAX_SCORE_MAGNITUDE**2)
        for name, x in unbounded.columns("part_").items()
    }
    per_row = unbounded.select({"day": unbounded.c.day, **bounded})
    products = with_variance_products(
        dict(zip(parts, per_row.columns("part_").values(), strict=True))
    )
    sums = {
        "units": sa.func.count(),
        **numbered_columns("sum", map(sa.func.sum, products.values())),
    }
    return ["day", "units", *products], per_row.group(["day"], sums)


def _as_sql_double(value: Any) -> Expression:
    return double_literal(value) if isinstance(value, float) else as_double(value)


def _indicator(condition: Expression) -> Expression:
    """Return SQL that is 1.0 where the condition holds, and 0.0 elsewhere."""
    return as_double(sa.case((condition, 1.0), else_=0.0))


def _limit_magnitude(number: Expression, smallest: float, largest: float) -> Expression:
    """Return SQL that rounds a magnitude below `smallest` to 0, and caps one above `largest`."""
    magnitude, sign = sa.func.abs(number), sa.case((number < 0, -1.0), else_=1.0)
    return as_double(
        sa.case((magnitude < smallest, 0.0), (magnitude > largest, sign * largest), else_=number)
    )


def _read_additional_score(
    connection: sa.Connection, rows: RowQuery, batch: Sequence[survey.WindowSize], cells: Arrays
) -> list[WindowData]:
    """Read a batch of windows for a challenger, or for one class of a multiclass model.

    Args:
        rows: The row query for that challenger's or class's score column.
        cells: The cells from the first read of this batch. If they hold the exact scores of every
            class, they are reused. Otherwise, the source is queried again.
    """
    if OUTCOME_CODE_COLUMN not in cells:
        windows = [size.window for size in batch]
        batch = survey.find_window_sizes(
            lambda queries: [connection.execute(query).all() for query in queries],
            rows,
            windows,
            is_rough=batch[0].is_rough,
        )
        rows = with_non_event_labels(connection, rows, windows)
        cells = read_cells(connection, rows, batch)
    return with_repeat_effects(connection, rows, split_into_windows(rows, batch, cells)[0])


class Source:
    """Reads a monitor's predictions and outcomes from the user's database or files.

    No connection is opened until one is needed.

    Attributes:
        pooled: Whether connections stay open for reuse until `close` is called.
        checked_layout: The descriptions of the source's tables, updated to say whether their ids
            are unique. It is None until `check_unique_ids` has had something to update.
        names: The lookup from a segment column's values to their series. It merges different
            spellings of a value, and prefers the spelling that the store already uses.
        group_bins: The bins of each feature in `recalibration.by`.
    """

    checked_layout: Layout | None = None

    def __init__(self, monitor: Monitor, *, pooled: bool = False) -> None:
        self.monitor, self.pooled, self.names = monitor, pooled, SegmentNames()
        self.group_bins: Mapping[str, Bins] = {}

    def hide_rows_from(self, day: date | None) -> None:
        """Hide the rows that arrived on or after `day`, to simulate a run on that past date."""
        self.layout, self.checked_layout = self.layout.as_of(day), None

    @property
    def replay_day(self) -> date | None:
        """The day that was passed to `hide_rows_from`, or None if no rows are hidden."""
        return self.layout.predictions.before

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, which leaves out the database connection.

        A worker on another machine opens the source itself, with its own secrets.
        """
        return {
            "monitor": self.monitor,
            "pooled": False,
            "layout": self.layout,
            "names": self.names,
            "group_bins": self.group_bins,
        }

    @cached_property
    def connector(self) -> Connector:
        monitor = self.monitor
        source, arguments = resolve_source(monitor.source, monitor.connect_args)
        folder = monitor.folder_of("source")
        return open_source(source, folder, monitor.zone, pooled=self.pooled, connect_args=arguments)

    @property
    def dialect(self) -> Dialect:
        return self.connector.dialect

    @cached_property
    def layout(self) -> Layout:
        """The descriptions of the predictions and outcomes tables, looked up on first use."""
        with self.connect() as connection:
            return find_layout(connection, self.connector, self.monitor)

    @property
    def row_query(self) -> RowQuery:
        """The query builder that joins predictions to outcomes and applies the row rules."""
        return RowQuery(
            self.monitor, self.dialect, self.layout, names=self.names, group_bins=self.group_bins
        )

    def close(self) -> None:
        if "connector" in vars(self):
            self.connector.close()

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """Open a read-only connection with the monitor's query timeout. It is never committed."""
        with self.connector.connect() as connection:
            self.dialect.prepare(connection, self.monitor.reads.timeout)
            yield connection

    def summarise(self, today: date | None = None, readable: Window | None = None) -> SourceSummary:
        """Check that the source can be read, and return a summary that includes its date range.

        Args:
            today: The day of the run. The default is the current date.
            readable: A span whose prediction times an earlier run has already parsed without error.
                The checks leave out its rows.
        """
        rows = self.row_query
        with self.connect() as connection:
            check_database_support(connection, self.connector, rows)
            check_id_precision(connection, rows)
            require_event_ids(connection, rows, readable.end if readable else None)
            return summarise_source(connection, rows, today or date.today(), readable)

    def undated_excess(self) -> dict[str, float]:
        """Estimate, by series name, how many events belong to predictions without a valid time.

        A negative number counts non-events. See `read_undated_excess`.
        """
        with self.connect() as connection:
            return read_undated_excess(connection, self.row_query)

    def batches(
        self, windows: Sequence[Window], *, is_rough: bool = False
    ) -> list[list[survey.WindowSize]]:
        """Plan the reading of the windows, and return the batches to pass to `read`.

        The plan gives each window's row count and, for a large window, the grid on which `read`
        will group its scores into cells.

        Args:
            is_rough: Whether to plan coarse grids. They make `read` cheaper, and are enough if the
                caller needs only the distribution of the scores.
        """
        return self.group(
            survey.find_window_sizes(self._run_queries, self.row_query, windows, is_rough=is_rough)
        )

    def group(self, sizes: Sequence[survey.WindowSize]) -> list[list[survey.WindowSize]]:
        """Group windows whose sizes are known into batches, each of which one query reads."""
        max_rows = self.dialect.max_join_rows if self.layout.outcomes else inf
        is_indexed = self.layout.predictions.has_index_on(self.monitor.predictions.time)
        if is_indexed and not any(size.grids for size in sizes):
            # With an index, extra queries cost little, and smaller batches let the first windows be
            # measured sooner.
            max_rows = survey.BATCH_CELLS // 2
        return survey.group_into_batches(sizes, max_rows)

    def map_concurrently(self, read: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Apply `read` to the items in parallel threads, and yield the results in order.

        The setting `reads.concurrency` limits the number of threads.
        """
        threads = (
            1
            if self.dialect.runs_one_query_at_a_time
            else min(self.monitor.reads.concurrency, len(items))
        )
        return map_in_threads(read, items, threads) if threads > 1 else map(read, items)

    def _run_queries(self, queries: Sequence[Query]) -> Iterator[Sequence[Sequence[Any]]]:
        """Run the queries in parallel on separate connections, and yield each query's rows."""

        def fetch(query: Query) -> Sequence[Sequence[Any]]:
            with self.connect() as connection:
                return connection.execute(query).all()

        return self.map_concurrently(fetch, queries)

    def check_unique_ids(self) -> Layout | None:
        """Scan the tables for repeated ids once, so that `read` need not search in every batch.

        Call this method just before the calls to `read`, because new rows can make its result out
        of date.

        Returns:
            The descriptions of the tables, updated to say whether their ids are unique. Pass them
            to `read` as `shortcut`. The result is None if the scan failed or there was no update.
        """
        rows = self.row_query
        try:
            layout = with_unique_ids_checked(
                self._run_queries,
                rows.monitor,
                rows.dialect,
                rows.layout,
                rows.has_one_score_per_id,
            )
        except CalibrationError:
            # The scan only saves time, so the reads can go ahead after a failure such as a timeout.
            return None
        self.checked_layout = None if layout == self.layout else layout
        return self.checked_layout

    def read(
        self, batch: Sequence[survey.WindowSize], shortcut: Layout | None = None
    ) -> list[WindowData]:
        """Read one batch of consecutive windows, and return each window's row counts and tallies.

        Args:
            batch: One of the batches that `batches` returned.
            shortcut: The result of `Source.check_unique_ids`, which saves a search for repeated
                ids.
        """
        layout, windows = shortcut or self.layout, [size.window for size in batch]
        with self.connect() as connection:
            if self._suits_merge_join(sum(size.rows for size in batch)):
                self.dialect.prefer_merge_join(connection)
            if self.row_query.has_one_score_per_id:
                span = Window(windows[0].start, windows[-1].end)
                layout = with_key_checked(connection, self.monitor, self.dialect, layout, span)
            # If the join's row counts differ from the survey's, then an id repeats despite the
            # tables' keys. In that case, read again without trusting the keys.
            for attempt in (layout, layout.without_keys()):
                rows = with_non_event_labels(
                    connection, replace(self.row_query, layout=attempt), windows
                )
                cells = read_cells(connection, rows, batch)
                results, counts_match = split_into_windows(rows, batch, cells)
                if counts_match or attempt == attempt.without_keys():
                    break
            require_unambiguous_outcomes(connection, rows, results)
            main_results = results = with_feature_sums(
                connection, rows, with_repeat_effects(connection, rows, results), cells
            )
            results = with_challenger_sums(connection, rows, results)
            results = with_report_ages(connection, rows, results)
            for overall, monitor in self.monitor.additional_scores.items():
                additional_results = main_results
                if monitor.predictions != self.monitor.predictions:
                    additional_rows = replace(self.row_query, monitor=monitor, layout=attempt)
                    additional_results = _read_additional_score(
                        connection, additional_rows, batch, cells
                    )
                results = [
                    with_additional_score(data, overall, additional)
                    for data, additional in zip(results, additional_results, strict=True)
                ]
            return [with_pooled_classes(self.monitor, data) for data in results]

    def _suits_merge_join(self, row_count: int) -> bool:
        """Return whether a merge join is likely to be the fastest way to join outcomes by id.

        A merge join reads both tables in order of id. That is fast if each table's id is a single
        integer column, because rows are usually stored in the order of such an id. The result is
        False for any other kind of id.

        If a table has no unique key on its id, the database has to sort it first. The result is
        then True only if `row_count`, the number of predictions to read, is large enough to repay
        the sort.
        """
        layout = self.layout
        tables = [
            (layout.predictions, self.monitor.predictions.id),
            (layout.outcomes, outcome_ids(self.monitor)),
        ]
        return all(
            table
            and table.column_types(ids) == ["integer"]
            and (
                table.ids_are_unique
                or (table.indexed is not None and row_count > _MIN_ROWS_TO_SORT)
            )
            for table, ids in tables
        )
