"""What a run first finds out about the source as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.errors import InputError
from prefect_calibration.dialects.standard import EARLIEST, LATEST, Dialect, Typed
from prefect_calibration.sources.layout import outcome_ids
from prefect_calibration.sources.rows import Rows

_EXACT_BITS = {"float4": 24, "float8": 53}


@dataclass(frozen=True)
class Extent:
    """What holds for the source as a whole.

    Attributes:
        first_day: the day of the earliest prediction, if there is one.
        undated: predictions whose time is missing or unreadable, and so in no window.
        last_event: with `missing: no_event` and `outcomes.time`, the day of the newest row.
        outcome_rows: with `missing: no_event` and no such time, how many outcomes there are.
    """

    first_day: date | None
    undated: int
    last_event: date | None = None
    outcome_rows: int | None = None

    def notes(self) -> Iterator[str]:
        if self.first_day is None:
            yield "The source holds no predictions."
        if self.undated:
            yield (
                f"predictions.time: {self.undated:,} predictions have a missing or unreadable "
                "time, and are in no window."
            )


def find_extent(connection: sa.Connection, rows: Rows) -> Extent:
    monitor, dialect, layout = rows.monitor, rows.dialect, rows.layout
    time = layout.predictions.column(layout.predictions.open(), monitor.predictions.time)
    first_day, undated = _extreme_day(connection, dialect, time, sa.func.min)
    if undated and first_day is None:
        raise InputError(
            f"predictions.time: none of the {undated:,} values of {monitor.predictions.time!r} "
            "is a time such as 2025-03-31 or 2025-03-31 14:05:00. Convert it in predictions.query."
        )
    if monitor.outcomes.missing != "no_event":
        return Extent(first_day, undated)
    table = layout.outcomes or layout.predictions
    if monitor.outcomes.time:
        time = table.column(table.open(), monitor.outcomes.time)
        return Extent(first_day, undated, _extreme_day(connection, dialect, time, sa.func.max)[0])
    counted = table.column(table.open(), monitor.outcomes.value or outcome_ids(monitor)[0])
    count = connection.scalar(sa.select(sa.func.count(counted.sql)))
    return Extent(first_day, undated, outcome_rows=count)


def _extreme_day(
    connection: sa.Connection, dialect: Dialect, time: Typed, extreme: Any
) -> tuple[date | None, int]:
    """The first or last day, and how many rows have no real time."""
    earliest, latest = (dialect.edge(day, time.holds) for day in (EARLIEST, LATEST))
    clock = dialect.clock(time)
    if time.holds == "text":
        # Every row must be parsed, so that is done once for both answers.
        clock = dialect.once(sa.select(clock.label("clock"))).c.clock
        real = sa.case((clock.between(earliest, latest), clock))
        both = sa.select(extreme(real), sa.func.count() - sa.func.count(real))
        found, undated = connection.execute(both).one()
    else:
        # An index on time answers each of these without a scan.
        found = connection.scalar(sa.select(extreme(clock)).where(clock.between(earliest, latest)))
        is_undated = clock.is_(None) | (clock < earliest) | (clock > latest)
        undated = connection.scalar(sa.select(sa.func.count()).where(is_undated))
    return None if found is None else dialect.day_of(found, time.holds), int(undated)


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
