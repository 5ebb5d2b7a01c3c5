"""What a run first finds out about the source as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.errors import InputError
from prefect_calibration.core.faults import Undated
from prefect_calibration.dialects.standard import EARLIEST, Dialect, Typed
from prefect_calibration.sources.layout import outcome_ids
from prefect_calibration.sources.rows import Rows
from prefect_calibration.text.left_out import without_a_window

_FURTHEST_AHEAD = timedelta(days=366)
_EXACT_BITS = {"float4": 24, "float8": 53}


@dataclass(frozen=True)
class Extent:
    """What holds for the source as a whole.

    Attributes:
        first_day: the day of the earliest prediction, if there is one.
        undated: predictions whose time is missing, unreadable or impossible.
        last_event: with `missing: no_event` and `outcomes.time`, the day of the newest row.
        outcome_rows: with `missing: no_event` and no such time, how many outcomes there are.
    """

    first_day: date | None
    undated: Undated
    last_event: date | None = None
    outcome_rows: int | None = None

    def notes(self) -> Iterator[str]:
        if self.first_day is None:
            yield "The source holds no predictions."
        if self.undated.count:
            yield without_a_window(self.undated)


def find_extent(connection: sa.Connection, rows: Rows) -> Extent:
    monitor, dialect, layout = rows.monitor, rows.dialect, rows.layout
    time = layout.predictions.column(layout.predictions.open(), monitor.predictions.time)
    first_day, undated = _extreme_day(connection, dialect, time, sa.func.min)
    if undated.count and first_day is None:
        raise InputError(
            f"{without_a_window(undated)} That leaves none of the values of "
            f"{monitor.predictions.time!r}. Convert it in predictions.query."
        )
    if monitor.outcomes.missing != "no_event":
        return Extent(first_day, undated)
    table = layout.outcomes or layout.predictions
    if monitor.outcomes.time:
        time = table.column(table.open(), monitor.outcomes.time)
        last, _ = _extreme_day(connection, dialect, time, sa.func.max, table.before)
        return Extent(first_day, undated, last)
    counted = table.column(table.open(), monitor.outcomes.value or outcome_ids(monitor)[0])
    count = connection.scalar(sa.select(sa.func.count(counted.sql)))
    return Extent(first_day, undated, outcome_rows=count)


def find_last_day(connection: sa.Connection, rows: Rows) -> date | None:
    scores = rows.layout.predictions
    time = scores.column(scores.open(), rows.monitor.predictions.time)
    return _extreme_day(connection, rows.dialect, time, sa.func.max)[0]


def _extreme_day(
    connection: sa.Connection, dialect: Dialect, time: Typed, extreme: Any, last: date | None = None
) -> tuple[date | None, Undated]:
    """The first or last day, and how many rows have no real time."""
    last = last or date.today() + _FURTHEST_AHEAD
    earliest, latest = (dialect.edge(day, time.holds) for day in (EARLIEST, last))
    clock = dialect.clock(time)
    if time.holds == "text":
        # Every row must be parsed, so that is done once for both answers.
        clock = dialect.once(sa.select(clock.label("clock"))).c.clock
    faults = clock.is_(None), clock < earliest, clock > latest
    counted = [sa.func.count(sa.case((fault, 1))) for fault in faults]
    if time.holds == "text":
        real = sa.case((clock.between(earliest, latest), clock))
        found, *counts = connection.execute(sa.select(extreme(real), *counted)).one()
    else:
        # An index on time answers each of these without a scan.
        found = connection.scalar(sa.select(extreme(clock)).where(clock.between(earliest, latest)))
        counts = list(connection.execute(sa.select(*counted).where(sa.or_(*faults))).one())
    return None if found is None else dialect.day_of(found, time.holds), Undated(*map(int, counts))


def refuse_rounded_ids(connection: sa.Connection, rows: Rows) -> None:
    """Large ids kept as floating-point numbers have lost digits, and would join wrongly."""
    sides = [
        ("predictions", rows.layout.predictions, rows.monitor.predictions.id),
        ("outcomes", rows.layout.outcomes, outcome_ids(rows.monitor)),
    ]
    for section, table, names in sides:
        for name in names:
            if table is None or (bits := _EXACT_BITS.get(table.columns[name][1])) is None:
                continue
            is_rounded = sa.func.abs(table.column(table.open(), name).sql) >= 2.0**bits
            if connection.scalar(sa.select(sa.literal(1)).where(is_rounded).limit(1)):
                raise InputError(
                    f"{section}.id: {name!r} is a floating-point column with ids above 2^{bits}, "
                    "whose last digits are lost. Load it again as integers or text."
                )
