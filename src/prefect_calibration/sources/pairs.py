"""Each challenger's differences from the scores that were served, summed by day."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.readings import Reading
from prefect_calibration.core.series import plain_text
from prefect_calibration.core.windows import Window, each_day
from prefect_calibration.dialects.standard import Expression, as_double, double
from prefect_calibration.sources import values
from prefect_calibration.sources.rows import Rows
from prefect_calibration.stats.paired import row_parts, row_products

_LEAST, _MOST = 1e-40, 1e50
"""PostgreSQL raises an error where a product underflows or overflows."""


def with_pairs(connection: sa.Connection, rows: Rows, batch: Sequence[Reading]) -> list[Reading]:
    """Consecutive readings, each with the sums over its usable rows that a challenger scored."""
    if not (rows.monitor.predictions.challengers and any(r.profile.usable for r in batch)):
        return list(batch)
    span, found = Window(batch[0].window.start, batch[-1].window.end), {}
    for column in rows.monitor.predictions.challengers:
        names, query = _query(rows, span, column)
        found[plain_text(column)] = sorted(map(tuple, connection.execute(query)))

    def within(days: Sequence[Sequence[Any]], window: Window) -> dict[str, list[float]]:
        own = [day for day in days if window.start.toordinal() <= day[0] < window.end.toordinal()]
        return {name: [float(day[i]) for day in own] for i, name in enumerate(names)}

    return [
        replace(each, profile=replace(each.profile, pairs=pairs))
        for each in batch
        for pairs in [{name: within(days, each.window) for name, days in found.items()}]
    ]


def _query(rows: Rows, span: Window, column: str) -> tuple[list[str], sa.Executable]:
    monitor, dialect, joined = rows.monitor, rows.dialect, rows.during(span)
    days = each_day(span)
    scored = dialect.once(
        sa.select(
            dialect.day(rows.time(joined), days).label("day"),
            values.score(dialect, monitor, rows.carried(joined, column)).label("other"),
            *(
                each
                for each in joined.c
                if each.name.startswith(("prediction", "outcome", "size_"))
            ),
        ).where(joined.c.state == 0)
    )
    # Each step has a query of its own, as the next uses its results many times.
    scores = (_tame(scored.c[name], _LEAST, _MOST).label(name) for name in ("prediction", "other"))
    rest = (each for each in scored.c if each.name not in ("prediction", "other"))
    scored = dialect.once(sa.select(*scores, *rest).where(scored.c.other.is_not(None)))
    own, other = scored.c.prediction, scored.c.other
    terms = monitor.family.differences(own, other, monitor.thresholds, dialect.maths, _one_if)
    parts = row_parts(terms, rows.sums(scored))
    labelled = (_number(part).label(f"part_{i}") for i, part in enumerate(parts.values()))
    day, *raw = dialect.once(sa.select(scored.c.day, *labelled)).c
    each = dialect.once(sa.select(day, *(_tame(x, _LEAST**3, _MOST**2).label(x.name) for x in raw)))
    tamed = list(each.c)[1:]
    products = row_products(dict(zip(parts, tamed, strict=True)))
    sums = sa.select(each.c.day, sa.func.count(), *map(sa.func.sum, products.values()))
    return ["day", "units", *products], sums.group_by(each.c.day)


def _number(part: Any) -> Expression:
    return double(part) if isinstance(part, float) else as_double(part)


def _one_if(condition: Expression) -> Expression:
    return as_double(sa.case((condition, 1.0), else_=0.0))


def _tame(number: Expression, least: float, most: float) -> Expression:
    size, sign = sa.func.abs(number), sa.case((number < 0, -1.0), else_=1.0)
    return as_double(sa.case((size < least, 0.0), (size > most, sign * most), else_=number))
