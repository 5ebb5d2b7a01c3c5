"""When each row's follow-up ended, and why: an event, a competing event, loss or the horizon."""

from datetime import timedelta
from math import ceil
from typing import NamedTuple

import sqlalchemy as sa

from prefect_calibration.core.tally import Floats
from prefect_calibration.dialects.standard import Arrays, Dialect, Expression, as_double, double
from prefect_calibration.stats.censoring import Flags

DAY = 86_400_000
UNTIMED = 1e18
"""Stands for the time of a competing event that has none."""
STEPS = 32
"""A window that is read on a grid has its follow-up cut into at most this many."""


class EndOfFollowUp(NamedTuple):
    """`ended` is in milliseconds since the prediction, up to the horizon; `censored` is 0 or 1."""

    outcome: Expression
    ended: Expression
    censored: Expression
    faults: dict[str, Expression]


def time_of_day(moment: Expression) -> Expression:
    return sa.cast(moment, sa.BigInteger) % DAY


def ending(
    dialect: Dialect, rows: sa.Subquery, outcome: Expression, within: timedelta
) -> EndOfFollowUp:
    """`outcome` is that by the horizon, as if nobody were lost."""
    c, horizon = rows.c, within / timedelta(milliseconds=1)
    ends: list[tuple[Expression, Expression]] = [(c.outcome == 1.0, c.event_time)]
    if "competing_time" in c:
        time = sa.case((c.competing_time < UNTIMED, c.competing_time), else_=c.followed)
        is_later = (c.outcome == 1.0) & (c.event_time <= sa.func.coalesce(time, UNTIMED))
        competed = c.competing_time.is_not(None) & (sa.case((is_later, 1), else_=0) == 0)
        ends.insert(0, (competed, time))
        outcome = sa.case((competed, 0.0), else_=outcome)
    end = sa.case(*ends, else_=c.followed)
    # Midnight stands for a date, and follow-up to a date is counted in whole days.
    waited = end - c.moment + sa.case((time_of_day(end) == 0, time_of_day(c.moment)), else_=0)
    censored = sa.case(*((test, 0) for test, _ in ends), (waited < horizon, 1), else_=0)
    outcome = sa.case((censored == 1, 0.0), else_=outcome)
    faults = {"no_end": end.is_(None) & outcome.is_not(None), "early_end": waited < 0}
    return EndOfFollowUp(outcome, as_double(dialect.clip(waited, 0.0, horizon)), censored, faults)


def in_steps(dialect: Dialect, rows: sa.FromClause, within: timedelta) -> Expression:
    """`ended` on a grid. As in a life table, a loss goes to the nearest edge and an event to the
    next. A step of an odd number of days splits dates evenly, and one of a day changes none."""
    days, horizon = within / timedelta(days=1), within / timedelta(milliseconds=1)
    step = double((ceil(days / STEPS) | 1) * DAY if days > 1 and not days % 1 else horizon / STEPS)
    position = sa.case(
        (rows.c.censored == 1, rows.c.ended / step + 0.5), else_=(rows.c.ended - 1) / step + 1
    )
    edge = (dialect.floor(position) - dialect.floor(double(0))) * step
    # An event in the last step is not someone who reached the horizon.
    short = sa.case((rows.c.censored == 1, double(horizon)), else_=double(horizon - 1))
    return as_double(
        sa.case((rows.c.ended >= horizon, double(horizon)), (edge >= horizon, short), else_=edge)
    )


def ends_of(cells: Arrays, within: timedelta) -> tuple[Floats, Flags]:
    """When each cell's rows left, in horizons, and whether they were censored."""
    ended = cells["ended"] / (within / timedelta(milliseconds=1))
    # Whoever is rounded up to the horizon has reached it.
    return ended, (cells["censored"] == 1) & (ended < 1)
