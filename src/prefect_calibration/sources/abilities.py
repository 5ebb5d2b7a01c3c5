"""Refusing a setting that the database cannot serve. Where it has no dialect, the SQL is tried."""

from collections.abc import Iterator

import sqlalchemy as sa

from prefect_calibration.dialects.connector import Connector
from prefect_calibration.dialects.standard import Expression
from prefect_calibration.errors import InputError
from prefect_calibration.sources import values
from prefect_calibration.sources.layout import outcome_ids
from prefect_calibration.sources.rows import Rows


def refuse_what_it_lacks(connection: sa.Connection, connector: Connector, rows: Rows) -> None:
    for key, name in () if rows.dialect.partitions_by_floats else _float_ids(rows):
        raise InputError(
            f"{key}: {name!r} is a floating-point column, by which "
            f"{connector.url.get_backend_name()} cannot group rows. Cast it to an integer or to "
            "text in a query."
        )
    for key, need, expression in () if rows.dialect.is_known else _needs(rows):
        try:
            with connector.explained(connector.key):
                connection.execute(sa.select(expression).where(sa.false())).close()
        except InputError as error:
            raise InputError(
                f"{key}: {connector.url.get_backend_name()} does not take the standard SQL for "
                f"{need}. Do without this setting, or do its work in a query. ({error})"
            ) from None


def _float_ids(rows: Rows) -> Iterator[tuple[str, str]]:
    monitor, layout = rows.monitor, rows.layout
    for key, table, names in (
        ("predictions.id", layout.predictions, monitor.predictions.id),
        ("predictions.person", layout.predictions, monitor.predictions.person),
        ("outcomes.id", layout.outcomes, outcome_ids(monitor)),
    ):
        if table:
            yield from ((key, name) for name in names if table.holds([name]) == ["float8"])


def _needs(rows: Rows) -> Iterator[tuple[str, str, Expression]]:
    monitor, dialect, scores = rows.monitor, rows.dialect, rows.layout.predictions
    time = scores.column(scores.open(), monitor.predictions.time)
    value = scores.column(scores.open(), monitor.predictions.value)
    yield "predictions.time", "reading this column as a time", dialect.clock(time)
    yield "predictions.value", "reading this column as a number", dialect.number(value)
    yield "predictions.scale", "this scale", values.score(dialect, monitor, value)
    if monitor.outcomes.time:
        table = rows.layout.outcomes or scores
        moment = dialect.milliseconds(table.column(table.open(), monitor.outcomes.time))
        key = "outcomes.time" if monitor.outcomes.within is None else "outcomes.within"
        yield key, "a time as a number", moment
    for key, is_set in (("predictions.id", rows.is_ranked), ("features", monitor.features)):
        if is_set:
            yield key, "window functions", sa.func.row_number().over(order_by=time.sql)
