"""Each challenger's differences from the scores that were served, summed by day."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.readings import Reading
from prefect_calibration.core.series import plain_text
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import Expression, as_double, double
from prefect_calibration.sources import values
from prefect_calibration.sources.aggregate import Aggregate, Joined, indexed
from prefect_calibration.sources.rows import Rows
from prefect_calibration.stats.paired import row_parts, row_products

_LEAST, _MOST = 1e-40, 1e50
"""PostgreSQL raises an error where a product underflows or overflows."""


def with_pairs(connection: sa.Connection, rows: Rows, batch: Sequence[Reading]) -> list[Reading]:
    """Consecutive readings, each with the sums over its usable rows that a challenger scored."""
    if not (rows.monitor.predictions.challengers and any(r.profile.usable for r in batch)):
        return list(batch)
    windows, found = [reading.window for reading in batch], {}
    for column in rows.monitor.predictions.challengers:
        names, query = _query(rows, windows, column)
        found[plain_text(column)] = sorted(map(tuple, query.rows(connection)))

    def within(days: Sequence[Sequence[Any]], window: Window) -> dict[str, list[float]]:
        own = [day for day in days if window.start.toordinal() <= day[0] < window.end.toordinal()]
        return {name: [float(day[i]) for day in own] for i, name in enumerate(names)}

    return [
        replace(each, profile=replace(each.profile, pairs=pairs))
        for each in batch
        for pairs in [{name: within(days, each.window) for name, days in found.items()}]
    ]


def _query(rows: Rows, windows: Sequence[Window], column: str) -> tuple[list[str], Aggregate]:
    """Return the names of one challenger's daily sums, and their query."""
    monitor, joined = rows.monitor, Joined(rows, windows)
    other = values.score(rows.dialect, monitor, joined.column(column))
    columns = {
        "day": joined.day(),
        "other": other,
        **joined.columns("prediction", "outcome", "size_"),
    }
    scored = joined.select(columns, joined.is_usable)
    # Each step has a query of its own, as the next uses its results many times.
    tamed = {name: _tame(scored.c[name], _LEAST, _MOST) for name in ("prediction", "other")}
    scored = scored.select(scored.columns() | tamed, scored.c.other.is_not(None))
    own, other = scored.c.prediction, scored.c.other
    terms = monitor.family.differences(own, other, monitor.thresholds, rows.dialect.maths, _one_if)
    parts = row_parts(terms, rows.sums(scored.table))
    raw = scored.select({"day": scored.c.day, **indexed("part", map(_number, parts.values()))})
    tamed = {name: _tame(x, _LEAST**3, _MOST**2) for name, x in raw.columns("part_").items()}
    each = raw.select({"day": raw.c.day, **tamed})
    products = row_products(dict(zip(parts, each.columns("part_").values(), strict=True)))
    sums = {"units": sa.func.count(), **indexed("sum", map(sa.func.sum, products.values()))}
    return ["day", "units", *products], each.group(["day"], sums)


def _number(part: Any) -> Expression:
    return double(part) if isinstance(part, float) else as_double(part)


def _one_if(condition: Expression) -> Expression:
    return as_double(sa.case((condition, 1.0), else_=0.0))


def _tame(number: Expression, least: float, most: float) -> Expression:
    size, sign = sa.func.abs(number), sa.case((number < 0, -1.0), else_=1.0)
    return as_double(sa.case((size < least, 0.0), (size > most, sign * most), else_=number))
