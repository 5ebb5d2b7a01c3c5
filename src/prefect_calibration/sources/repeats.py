"""Finding that a table without a key repeats no id, so that it can be joined as if it had one."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from prefect_calibration.sources.dialects.standard import Dialect
from prefect_calibration.sources.ids import join_keys, numbered
from prefect_calibration.sources.layout import Layout, Table, outcome_ids
from prefect_calibration.sources.rows import Rows


def as_if_keyed(connection: sa.Connection, rows: Rows) -> Layout:
    """The layout, with `ids_are_unique` wherever that holds just now. It scans whole tables."""
    monitor, dialect, layout = rows.monitor, rows.dialect, rows.layout
    # A repeat that arrives later shows as a row too many, unless `within` also drops rows.
    if not dialect.joins_without_index or monitor.outcomes.within is not None:
        return layout
    predictions, outcomes = layout.predictions, layout.outcomes
    if rows.is_ranked:
        predictions = _looked_at(connection, dialect, predictions, monitor.predictions.id)
    if outcomes and not outcomes.ids_are_unique:
        outcomes = _looked_at(connection, dialect, outcomes, outcome_ids(monitor))
    return Layout(predictions, outcomes)


def _looked_at(
    connection: sa.Connection, dialect: Dialect, table: Table, names: Sequence[str]
) -> Table:
    alias = table.open()
    keys = join_keys(dialect, [table.column(alias, name) for name in names], table.holds(names))
    ids = sa.select(*numbered(keys)).where(*(key.is_not(None) for key in keys)).subquery()
    repeated = sa.select(sa.literal(1)).group_by(*ids.c).having(sa.func.count() > 1)
    found = connection.scalar(repeated.select_from(ids).limit(1))
    return replace(table, ids_are_unique=found is None)
