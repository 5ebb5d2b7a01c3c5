"""A model with classes. Each class is read against the rest, on the same rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.readings import Reading
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.dialects.standard import Dialect, Expression, as_double, double
from prefect_calibration.stats.classes import class_sums, named, stacked, sums_to_one
from prefect_calibration.stats.logistic import LOGIT_CLIP

RISK = "risk_"
"""With a class's place, the name of its column in the joined rows."""
FIRST_CODE = 2.0
"""An outcome's code is this plus the place of its class. 1 would pass for an event with a time."""


def is_unsound(rows: sa.FromClause) -> Expression:
    """Whether a risk is missing or impossible, or they do not sum to 1."""
    unsound: Expression = sa.case((sums_to_one(reduce(add, _risks(rows))), 0), else_=1) == 1
    return unsound


def own_outcome(monitor: Monitor, code: Expression) -> Expression:
    return sa.case((code == FIRST_CODE + _own(monitor), 1.0), (code.is_not(None), 0.0))


def sums(monitor: Monitor, dialect: Dialect, rows: sa.FromClause) -> dict[str, Expression]:
    if not monitor.predictions.classes:
        return {}
    maths = dialect.maths
    return class_sums(
        _own(monitor),
        rows.c.outcome,
        _risks(rows),
        lambda risk: maths.exp(maths.ln(risk) * double(0.5)),
        lambda test, yes, no: as_double(sa.case((test, yes), else_=no)),
    )


def floored(rows: sa.FromClause) -> list[sa.Label[Any]]:
    """The risks, so that each has a logarithm and PostgreSQL can square it."""
    return [
        as_double(sa.case((risk < LOGIT_CLIP, double(LOGIT_CLIP)), else_=risk)).label(risk.name)
        for risk in _risks(rows)
    ]


def completed(monitor: Monitor, tally: Tally) -> Tally:
    """What the database summed, as a map can take it."""
    names = [name for name, _ in monitor.predictions.classes]
    return named(tally, _own(monitor), names) if names else tally


def with_all_classes(monitor: Monitor, reading: Reading) -> Reading:
    """Each segment's own series takes the cells of all its classes."""
    names = [name for name, _ in monitor.predictions.classes]
    if not (names and reading.profile.predictions):
        return reading
    tallies, stakes = dict(reading.tallies), dict(reading.profile.at_stake)
    for series in [each for each in tallies if each.target is None]:
        parts = [series.within(Series(target=name)) for name in names]
        tallies |= {part: named(tallies[part], i, names) for i, part in enumerate(parts)}
        tallies[series] = stacked([tallies[part] for part in parts])
        if found := [stakes.pop(part.name) for part in parts if part.name in stakes]:
            stakes[series.name] = max(found, key=_share_lost)
    return replace(reading, tallies=tallies, profile=replace(reading.profile, at_stake=stakes))


def _share_lost(stake: Sequence[float]) -> float:
    _, lost, _, kept = stake
    return lost / (lost + kept + 1)


def _risks(rows: sa.FromClause) -> list[Expression]:
    return [column for column in rows.c if column.name.startswith(RISK)]


def _own(monitor: Monitor) -> int:
    settings = monitor.predictions
    return [column for _, column in settings.classes].index(settings.value)
