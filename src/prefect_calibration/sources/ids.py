"""Ids in a form that joins, whatever type each table keeps them in; and whether any repeats."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import (
    NUMBERS,
    Ask,
    Dialect,
    Expression,
    Holds,
    Query,
    Typed,
)
from prefect_calibration.sources import values
from prefect_calibration.sources.layout import Layout, SourceTable, outcome_ids


def join_keys(dialect: Dialect, ids: Sequence[Typed], others: Sequence[Holds]) -> list[Expression]:
    """`ids`, ready to be compared with columns that hold `others`."""
    keys = []
    for column, other in zip(ids, others, strict=True):
        both = {column.holds, other}
        if column.holds == "mixed" or (column.holds == "text" and other in {*NUMBERS, "mixed"}):
            keys.append(dialect.whole_number(column))
        elif len(both) == 2 and "text" in both and not both & {*NUMBERS, "mixed"}:
            keys.append(values.label(dialect, column))
        else:
            keys.append(column.sql)
    return keys


def scored_ids(
    monitor: Monitor,
    dialect: Dialect,
    predictions: SourceTable,
    span: Window,
    others: Sequence[Holds],
) -> sa.Subquery:
    """The join keys of the ids that have a score in `span`, each once."""
    alias, settings = predictions.open(), monitor.predictions
    keys = join_keys(dialect, [predictions.column(alias, name) for name in settings.id], others)
    during = dialect.during(predictions.column(alias, settings.time), span.start, span.end)
    return sa.select(*numbered(keys)).where(during).distinct().subquery()


def numbered(keys: Sequence[Expression]) -> list[sa.Label[object]]:
    return [key.label(f"key_{i}") for i, key in enumerate(keys)]


def all_equal(keys: Sequence[Expression], others: Sequence[Expression]) -> Expression:
    return sa.and_(*(key == other for key, other in zip(keys, others, strict=True)))


def as_if_keyed(
    ask: Ask, monitor: Monitor, dialect: Dialect, layout: Layout, once_each: bool
) -> Layout:
    """The layout, with `ids_are_unique` wherever that holds just now. It scans whole tables.

    Args:
        once_each: an id may have only one score.
    """
    predictions, outcomes, queries = layout.predictions, layout.outcomes, {}
    is_open = once_each and not predictions.is_looked_at
    if is_open and (predictions.ids_are_unique or dialect.joins_without_index):
        queries["predictions"] = _repeats(dialect, predictions, monitor.predictions.id)
    if outcomes and not outcomes.ids_are_unique and dialect.joins_without_index:
        queries["outcomes"] = _repeats(dialect, outcomes, outcome_ids(monitor))
    answers = zip(queries, ask([*queries.values()]), strict=True)
    return replace(layout, **{k: _looked_at(getattr(layout, k), found) for k, found in answers})


def with_key_checked(
    connection: sa.Connection, monitor: Monitor, dialect: Dialect, layout: Layout, span: Window
) -> Layout:
    """The layout without the predictions' key, if an id that is scored in `span` belies it."""
    table, names = layout.predictions, monitor.predictions.id
    if table.is_looked_at or not table.ids_are_unique:
        return layout
    scored = scored_ids(monitor, dialect, table, span, table.holds(names))
    found = connection.execute(_repeats(dialect, table, names, scored)).all()
    return replace(layout, predictions=_looked_at(table, found))


def _looked_at(table: SourceTable, repeats: Sequence[object]) -> SourceTable:
    return replace(table, ids_are_unique=not repeats, is_looked_at=True)


def _repeats(
    dialect: Dialect, table: SourceTable, names: Sequence[str], among: sa.Subquery | None = None
) -> Query:
    """It gives a row if any id repeats."""
    alias = table.open()
    keys = join_keys(dialect, [table.column(alias, name) for name in names], table.holds(names))
    every = sa.select(*numbered(keys)).where(*(key.is_not(None) for key in keys))
    if among is not None:
        every = every.where(sa.tuple_(*keys).in_(sa.select(among)))
    ids, count = every.subquery(), sa.func.count()
    if table.holds(names) == ["integer"]:
        # Whole numbers sort several times quicker than they group.
        extra = sa.select((count - sa.func.count(ids.c[0].distinct())).label("extra")).subquery()
        return sa.select(extra).where(extra.c.extra > 0)
    return sa.select(count).select_from(ids).group_by(*ids.c).having(count > 1).limit(1)
