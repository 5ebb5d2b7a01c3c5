"""Ids in a form that joins, whatever type each table keeps them in."""

from collections.abc import Sequence

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.sources import values
from prefect_calibration.sources.dialects.standard import NUMBERS, Dialect, Expression, Holds, Typed
from prefect_calibration.sources.layout import Table
from prefect_calibration.windows import Window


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
    monitor: Monitor, dialect: Dialect, predictions: Table, span: Window, others: Sequence[Holds]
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
