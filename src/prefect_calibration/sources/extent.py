"""What a run first finds out about the source as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from prefect_calibration.core.faults import Undated
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import (
    ANY_OFFSET,
    EARLIEST,
    Dialect,
    Expression,
    Typed,
    written,
)
from prefect_calibration.errors import InputError
from prefect_calibration.sources.layout import outcome_ids
from prefect_calibration.sources.rows import Rows
from prefect_calibration.text.left_out import without_a_window

_FURTHEST_AHEAD = timedelta(days=366)
_MARGIN = timedelta(weeks=4)
"""At each end of a table, where rows come and go, every run parses the times."""
_EXACT_BITS = {"float4": 24, "float8": 53}


@dataclass(frozen=True)
class Extent:
    """What holds for the source as a whole.

    Attributes:
        first_day, last_day: those of the predictions, if there are any.
        undated: predictions whose time is missing, unreadable or impossible.
        readable: where times are text, past days among which none is unreadable.
        last_event: with `missing: no_event` and `outcomes.time`, the day of the newest row.
        outcome_rows: with `missing: no_event` and no such time, how many outcomes there are.
    """

    first_day: date | None
    last_day: date | None
    undated: Undated
    readable: Window | None = None
    last_event: date | None = None
    outcome_rows: int | None = None

    def notes(self) -> Iterator[str]:
        if self.first_day is None:
            yield "The source holds no predictions."
        if self.undated.count:
            yield without_a_window(self.undated)


class _Times(NamedTuple):
    """Of a column. `is_readable` says whether all text that sorts among the settled days is."""

    first: date | None
    last: date | None
    undated: Undated
    is_readable: bool = False


def find_extent(
    connection: sa.Connection, rows: Rows, today: date, readable: Window | None = None
) -> Extent:
    """`readable` is that of an earlier extent. Its rows are passed over, which an index can do."""
    monitor, dialect, layout = rows.monitor, rows.dialect, rows.layout
    time = layout.predictions.column(layout.predictions.open(), monitor.predictions.time)
    look = partial(_times, connection, dialect, time, settled=today - _MARGIN)
    times = look(passed_over=readable)
    if readable and not (_starts_before(times, readable) and _ends_after(times, readable)):
        times = look()
    first, last, undated, is_readable = times
    if undated.count and first is None:
        raise InputError(
            f"{without_a_window(undated)} That leaves none of the values of "
            f"{monitor.predictions.time!r}. Convert it in predictions.query."
        )
    extent = Extent(first, last, undated)
    if first and last and is_readable and first + _MARGIN < (end := min(last, today) - _MARGIN):
        extent = replace(extent, readable=Window(first + _MARGIN, end))
    if monitor.outcomes.missing != "no_event":
        return extent
    table = layout.outcomes or layout.predictions
    if not monitor.outcomes.time:
        counted = table.column(table.open(), monitor.outcomes.value or outcome_ids(monitor)[0])
        count = connection.scalar(sa.select(sa.func.count(counted.sql)))
        return replace(extent, outcome_rows=count)
    time = table.column(table.open(), monitor.outcomes.time)
    look = partial(_times, connection, dialect, time, latest=table.before)
    events = look(passed_over=extent.readable)
    if extent.readable and not _ends_after(events, extent.readable):
        events = look()
    return replace(extent, last_event=events.last)


def _starts_before(times: _Times, span: Window) -> bool:
    return (times.first or date.max) < span.start - ANY_OFFSET


def _ends_after(times: _Times, span: Window) -> bool:
    return (times.last or date.min) > span.end + ANY_OFFSET


def _times(
    connection: sa.Connection,
    dialect: Dialect,
    time: Typed,
    *,
    latest: date | None = None,
    settled: date = EARLIEST,
    passed_over: Window | None = None,
) -> _Times:
    latest = latest or date.today() + _FURTHEST_AHEAD
    low, high = (dialect.edge(day, time.holds) for day in (EARLIEST, latest))
    clock, is_readable = dialect.clock(time), False
    if time.holds == "text":
        clock, is_settled = _parsed_once(dialect, time, settled, passed_over).c
        real = sa.case((clock.between(low, high), clock))
        stray = clock.is_(None) & (is_settled == 1)
        counted = _counts(stray, *_faults(clock, low, high))
        everything = sa.select(sa.func.min(real), sa.func.max(real), *counted)
        first, last, strays, *counts = connection.execute(everything).one()
        is_readable = dialect.sorts_written_times and not strays
    else:
        # An index on time answers each of these without a scan.
        ends = sa.select(sa.func.min(clock), sa.func.max(clock)).where(clock.between(low, high))
        first, last = connection.execute(ends).one()
        faults = _faults(clock, low, high)
        counts = list(connection.execute(sa.select(*_counts(*faults)).where(sa.or_(*faults))).one())
    first, last = (end and dialect.day_of(end, time.holds) for end in (first, last))
    return _Times(first, last, Undated(*map(int, counts)), is_readable)


def _parsed_once(
    dialect: Dialect, time: Typed, settled: date, passed_over: Window | None
) -> sa.Subquery:
    """Each text as a time, and 1 if it sorts among the days before `settled`."""
    is_settled: Expression = sa.false()
    wanted = []
    if dialect.sorts_written_times:
        is_settled = time.sql.between(written(EARLIEST), written(settled))
        if passed_over:
            start, end = written(passed_over.start), written(passed_over.end)
            wanted.append(time.sql.is_(None) | (time.sql < start) | (time.sql >= end))
    flag = sa.case((is_settled, 1), else_=0).label("settled")
    return dialect.once(sa.select(dialect.clock(time).label("clock"), flag).where(*wanted))


def _faults(clock: Expression, low: Any, high: Any) -> tuple[Expression, ...]:
    """In the order of `Undated`."""
    return clock.is_(None), clock < low, clock > high


def _counts(*tests: Expression) -> list[Expression]:
    return [sa.func.count(sa.case((test, 1))) for test in tests]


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
