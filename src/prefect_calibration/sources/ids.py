"""Ids in a form that joins, whatever type each table keeps them in; and whether any repeats."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import NUMBERS, Dialect, Expression, Holds, Typed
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
    connection: sa.Connection, monitor: Monitor, dialect: Dialect, layout: Layout, once_each: bool
) -> Layout:
    """The layout, with `ids_are_unique` wherever that holds just now. It scans whole tables.

    Args:
        once_each: an id may have only one score.
    """
    predictions, outcomes = layout.predictions, layout.outcomes
    is_open = once_each and not predictions.is_looked_at
    if is_open and (predictions.ids_are_unique or dialect.joins_without_index):
        predictions = _looked_at(connection, dialect, predictions, monitor.predictions.id)
    if outcomes and not outcomes.ids_are_unique and dialect.joins_without_index:
        outcomes = _looked_at(connection, dialect, outcomes, outcome_ids(monitor))
    return Layout(predictions, outcomes)


def with_key_checked(
    connection: sa.Connection, monitor: Monitor, dialect: Dialect, layout: Layout, span: Window
) -> Layout:
    """The layout without the predictions' key, if an id that is scored in `span` belies it."""
    table, names = layout.predictions, monitor.predictions.id
    if table.is_looked_at or not table.ids_are_unique:
        return layout
    scored = scored_ids(monitor, dialect, table, span, table.holds(names))
    return replace(layout, predictions=_looked_at(connection, dialect, table, names, scored))


def _looked_at(
    connection: sa.Connection,
    dialect: Dialect,
    table: SourceTable,
    names: Sequence[str],
    among: sa.Subquery | None = None,
) -> SourceTable:
    alias = table.open()
    keys = join_keys(dialect, [table.column(alias, name) for name in names], table.holds(names))
    every = sa.select(*numbered(keys)).where(*(key.is_not(None) for key in keys))
    if among is not None:
        every = every.select_from(alias.join(among, all_equal(keys, list(among.c))))
    ids = every.subquery()
    repeated = sa.select(sa.literal(1)).group_by(*ids.c).having(sa.func.count() > 1)
    found = connection.scalar(repeated.select_from(ids).limit(1))
    return replace(table, ids_are_unique=found is None, is_looked_at=True)
