"""Builds the queries that aggregate the source's rows, so that only sums leave the database."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import sqlalchemy as sa

from prefect_calibration.core.row_states import (
    EVENT_STRINGS,
    NON_EVENT_STRINGS,
    ROW_STATES,
    normalise_label,
)
from prefect_calibration.core.serialization import short_hash
from prefect_calibration.core.series import MIN_GROUP_SIZE, OVERALL, Series, printable_text
from prefect_calibration.core.windows import Window, each_day
from prefect_calibration.dialects.standard import Arrays, Dialect, Expression, Query, TypedColumn
from prefect_calibration.sources import values
from prefect_calibration.sources.rows import NonEvent, RowQuery

Columns = Mapping[str, Expression]


class Aggregate:
    """Builds an SQL query step by step. Each step returns a new `Aggregate` on top of the last."""

    def __init__(self, dialect: Dialect, query: "sa.FromClause | Query") -> None:
        self.dialect, self.query = dialect, query

    @cached_property
    def table(self) -> sa.FromClause:
        """The query as a FROM clause, from which the next step selects."""
        return self.query if isinstance(self.query, sa.FromClause) else self.query.subquery()

    @property
    def c(self) -> Any:
        """The query's columns, which the next step can use."""
        return self.table.c

    def columns(self, *prefixes: str) -> dict[str, Expression]:
        """Return the query's columns whose names start with one of `prefixes` (by default, all)."""
        return {column.name: column for column in self.c if column.name.startswith(prefixes or "")}

    def select(self, columns: Columns, *where: Expression, is_shared: bool = False) -> "Aggregate":
        """Add a step that filters the rows and computes `columns` for each row.

        Each column is computed once, however often later steps use it.

        Args:
            is_shared: Whether several queries will group these rows. If so, the step becomes a
                common table expression, so that the rows are scanned only once.
        """
        query = sa.select(*_labelled(columns)).select_from(self.table).where(*where)
        subquery = (
            query.cte("calibration_rows")
            if is_shared
            else self.dialect.materialized_subquery(query)
        )
        return Aggregate(self.dialect, subquery)

    def unpivot(self, index: str, **groups: Sequence[Expression]) -> "Aggregate":
        """Add a step that unpivots groups of columns from wide to long format.

        For example, `unpivot("i", value=[a, b])` turns the row (a=5, b=7) into the two rows (i=0,
        value=5) and (i=1, value=7). One scan of the table can then aggregate both `a` and `b`. A
        group that is shorter than the others is padded with NULL.

        Args:
            index: The name of a new column, which says which column of its group a value came from.
            groups: The columns to unpivot, keyed by the name of the column that replaces them.
        """
        position = range_column(max(map(len, groups.values())), index)
        stacked = {column.name for group in groups.values() for column in group}
        other_columns = {
            name: column for name, column in self.columns().items() if name not in stacked
        }
        picked = {name: column_at(position, group) for name, group in groups.items()}
        query = sa.select(position, *_labelled(picked | other_columns))
        return Aggregate(self.dialect, query.join_from(self.table, position.table, sa.true()))

    def project(self, names: Sequence[str], columns: Columns) -> "Aggregate":
        """Add a last step that returns each row, with the columns in `names` and `columns`."""
        query = sa.select(*(self.c[name] for name in names), *_labelled(columns))
        return Aggregate(self.dialect, query.select_from(self.table))

    def group(
        self, keys: Sequence[str], sums: Columns, *where: Expression, by: Sequence[str] = ()
    ) -> "Aggregate":
        """Add a step that filters the rows with `where`, and then groups them by `keys` and `by`.

        The result has the columns in `keys` and the aggregates in `sums`, but not the columns in
        `by`.
        """
        query = sa.select(*(self.c[key] for key in keys), *_labelled(sums)).select_from(self.table)
        query = query.where(*where).group_by(*(self.c[key] for key in (*keys, *by)))
        return Aggregate(self.dialect, query)

    def union(self, *others: "Aggregate") -> "Aggregate":
        """Combine this query with the others, using UNION ALL."""
        queries: list[Any] = [each.query for each in (self, *others)]
        return Aggregate(self.dialect, sa.union_all(*queries)) if others else self

    def fetch_arrays(self, connection: sa.Connection, *text_columns: str) -> Arrays:
        """Fetch a large result as one array per column. All but `text_columns` hold floats."""
        return self.dialect.fetch_arrays(connection, self._statement, text_columns)

    def fetch_rows(self, connection: sa.Connection) -> Sequence[Sequence[Any]]:
        """Fetch a small result as a list of rows."""
        return connection.execute(self._statement).all()

    @property
    def _statement(self) -> Query:
        return sa.select(self.query) if isinstance(self.query, sa.FromClause) else self.query


class JoinedRows(Aggregate):
    """Starts a query from the predictions of consecutive windows, joined to their outcomes.

    Each row has a `state` from the row rules, and rows that are not usable are still present.
    `RowQuery.rows_in` describes the columns. Most methods return SQL expressions by which the rows
    can be grouped, such as the day or the segment.
    """

    def __init__(self, rows: RowQuery, windows: Sequence[Window]) -> None:
        self.row_query, self.windows = rows, windows
        self.span = Window(windows[0].start, windows[-1].end)
        super().__init__(rows.dialect, rows.rows_in(self.span))

    def with_columns(self, columns: Columns) -> Self:
        """Return a copy with additional columns, each computed once for later steps to reuse."""
        extended = copy(self)
        extended.query = extended.table = self.select(self.columns() | dict(columns)).table
        return extended

    @property
    def is_usable(self) -> Expression:
        """The SQL condition that a row has passed the row rules."""
        is_usable: Expression = self.c.state == ROW_STATES.index("usable")
        return is_usable

    @property
    def time(self) -> TypedColumn:
        """The column that holds the time of the prediction."""
        return self.row_query.time(self.table)

    def column(self, name: str) -> TypedColumn:
        """Return a segment, feature, model version, person or challenger column by its name."""
        return self.row_query.source_column(self.table, name)

    def text(self, name: str) -> Expression:
        """Return SQL for a named source column, such as a segment column, converted to text."""
        return self.dialect.as_text(self.column(name))

    def segments(self) -> dict[str, Expression]:
        """Return SQL for each segment column as text, named `segment_0`, `segment_1` and so on."""
        return numbered_columns("segment", map(self.text, self.row_query.monitor.segments))

    def labels(self) -> dict[str, Expression]:
        """Return SQL for the text of each segment column, and then of any model version column."""
        version = self.row_query.monitor.predictions.version
        return self.segments() | ({"version": self.text(version)} if version else {})

    def series_containing(self, labels: Sequence[str | None]) -> list[Series]:
        """Return every series that a row belongs to, given its values of `labels()`."""
        segments = self.row_query.monitor.segments
        unversioned = [OVERALL, *map(self.row_query.names.of, segments, labels)]
        versions = [printable_text(version) for version in labels[len(segments) :]]
        return unversioned + [
            replace(series, model=version) for series in unversioned for version in versions
        ]

    def day(self) -> Expression:
        """Return SQL for the day of the prediction, numbered as by `date.toordinal()`."""
        return self.dialect.day_ordinal(self.time, each_day(self.span))

    def by_window(self, per_window: Iterable[Expression]) -> Expression:
        """Return SQL that picks the value for each row's window, given one value per window."""
        choices = list(zip((window.start for window in self.windows), per_window, strict=True))
        value: Expression = self.dialect.choose_by_day(self.time, choices)
        return value

    def window_index(self) -> Expression:
        """Return SQL for the index of each row's window in `windows`."""
        return self.by_window(map(integer_literal, range(len(self.windows))))


def numbered_columns(name: str, columns: Iterable[Expression]) -> dict[str, Expression]:
    """Return the columns under the names `NAME_0`, `NAME_1` and so on, where NAME is `name`.

    Generated names are safe in SQL, whereas a user's column names may contain anything.
    """
    return {f"{name}_{index}": column for index, column in enumerate(columns)}


def integer_literal(number: int) -> Expression:
    """Return an integer as an SQL literal, as some databases cannot group by a bound parameter."""
    return sa.literal_column(str(number), sa.Integer)


def range_column(count: int, name: str) -> Any:
    """Build a subquery of the integers from 0 to `count` - 1, and return its only column."""
    numbers = [sa.select(integer_literal(i).label(name)) for i in range(count)]
    return (sa.union_all(*numbers) if count > 1 else numbers[0]).subquery().c[name]


def column_at(index: Expression, columns: Sequence[Expression]) -> Expression:
    """Return SQL for `columns[index]`, where the index can differ from row to row."""
    return sa.case(*((integer_literal(i), column) for i, column in enumerate(columns)), value=index)


def _labelled(columns: Columns) -> list[sa.Label[Any]]:
    return [column.label(name) for name, column in columns.items()]


def with_non_event_labels(
    connection: sa.Connection, rows: RowQuery, windows: Sequence[Window]
) -> RowQuery:
    """Return a copy of `rows` that records which outcome label means "no event" in each window.

    The setting `outcomes.event` names the label of an event, such as "died". A window's most common
    other label, such as "survived", is taken to mean no event. The row rules then treat a row with
    any third label as a bad row.

    For privacy, only that one label is fetched, and only if at least ten rows have it. If
    `outcomes.event` is not set, `rows` is returned unchanged.
    """
    if rows.monitor.outcomes.event is None or not rows.monitor.outcomes.value:
        return rows
    joined = JoinedRows(replace(rows, has_labels=True), windows)
    per_row = joined.select(
        {"window_number": joined.window_index(), "label": joined.c.label},
        joined.is_usable,
        joined.c.label.is_not(None),
    )
    # Normalising a label is slow, so it is done once for each spelling and not for each row.
    per_spelling = per_row.group(["window_number", "label"], {"size": sa.func.count()})
    text = values.label(rows.dialect, TypedColumn(per_spelling.c.label, "text"))
    normalised = sa.case(
        (text.in_(NON_EVENT_STRINGS), "no"), (text.in_(EVENT_STRINGS), "yes"), else_=text
    )
    counted = per_spelling.select(per_spelling.columns() | {"label": normalised})
    count, window, label = sa.func.sum(counted.c.size), counted.c.window_number, counted.c.label
    sums = {
        "shared": sa.case((count >= MIN_GROUP_SIZE, label)),
        "labels": sa.func.count().over(partition_by=window),
        "place": sa.func.row_number().over(partition_by=window, order_by=[count.desc(), label]),
    }
    ranked = counted.group(["window_number"], sums, by=["label"])
    most_common = ranked.select(ranked.columns(), ranked.c.place == 1).fetch_rows(connection)
    non_events = {
        i: NonEvent(label, has_other_labels=labels > 1) for i, label, labels, _ in most_common
    }
    return replace(
        rows,
        non_events={w.start: non_events.get(i, NonEvent()) for i, w in enumerate(windows)},
        has_labels=any(each.has_other_labels for each in non_events.values()),
    )


def label_hash(label: str) -> str:
    """Return a short hash of an outcome label, so that labels can be compared but not stored."""
    return short_hash(printable_text(normalise_label(label))[:40], 8)
