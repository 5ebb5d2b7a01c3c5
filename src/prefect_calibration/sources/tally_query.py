"""The query that groups a batch's rows into cells."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.tally import SCATTER
from prefect_calibration.core.windows import Window, each_day
from prefect_calibration.dialects.standard import Expression, Query, as_double, double
from prefect_calibration.sources import classes
from prefect_calibration.sources.follow_up import in_steps
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.survey import Size
from prefect_calibration.sources.values import SMALLEST
from prefect_calibration.stats.grid import THRESHOLD_SLACK, Grid

GROUPED_COLUMNS = ("state", "prediction", "outcome", "size_", classes.RISK)


def tally_query(rows: Rows, batch: Sequence[Size]) -> Query:
    """Counts and sums by day, version, segment, state and cell, for each segment column in turn."""
    monitor, dialect = rows.monitor, rows.dialect
    span = Window(batch[0].window.start, batch[-1].window.end)
    joined = rows.during(span)
    is_exact = not any(size.grids for size in batch)
    if not is_exact:
        # A place on a grid uses its axis twice, and a logarithm is dear.
        line = partial(monitor.family.link.line, maths=dialect.maths)
        axes = monitor.family.axes(as_double(joined.c.prediction), joined.c.outcome, line)
        joined = dialect.once(
            sa.select(joined, *(a.label(f"axis_{i}") for i, a in enumerate(axes)))
        )
    time = rows.time(joined)
    days = each_day(span)
    stretches = [
        (next(sizes).window.start, _cell(rows, joined, grids))
        for grids, sizes in groupby(batch, lambda size: size.grids)
    ]
    cell = [
        dialect.by_day(time, [(start, keys[i]) for start, keys in stretches]).label(f"cell_{i}")
        for i in range(len(stretches[0][1]))
    ]
    segments = [
        dialect.text(rows.carried(joined, name)).label(f"segment_{i}")
        for i, name in enumerate(monitor.segments)
    ]
    if (within := monitor.outcomes.within) and "ended" in joined.c:
        rounded = in_steps(dialect, joined, within)
        ends = [
            (next(sizes).window.start, rounded if is_large else joined.c.ended)
            for is_large, sizes in groupby(batch, lambda size: bool(size.grids))
        ]
        cell += [dialect.by_day(time, ends).label("ended"), joined.c.censored.label("censored")]
    is_shared = is_exact and bool(monitor.predictions.classes)
    if is_shared:
        cell = classes.shared_keys(joined)
    if name := monitor.predictions.version:
        cell.append(dialect.text(rows.carried(joined, name)).label("version"))
    kept = [
        column
        for column in joined.c
        if column.name.startswith("state" if is_shared else GROUPED_COLUMNS)
    ]
    keyed = sa.select(dialect.day(time, days).label("day"), *cell, *segments, *kept)
    each = keyed.cte("calibration_rows") if len(segments) > 1 else dialect.once(keyed)
    keys = [each.c.day, each.c.state, *(each.c[key.name] for key in cell)]
    if is_shared:
        summed = [*keys[2:], sa.func.count().label("size")]
    else:
        summed = [key for key in keys if key.name in ("version", "ended", "censored")]
        summed += cell_sums(rows, each, centre_of(batch), is_exact=is_exact)
    parts = [
        sa.select(sa.literal_column(str(i)).label("part"), each.c.day, each.c.state)
        .add_columns(*(column.label("segment") for column in segment))
        .add_columns(*summed)
        .group_by(*keys, *segment)
        for i, segment in enumerate([[each.c[column.name]] for column in segments] or [[]])
    ]
    return sa.union_all(*parts) if len(parts) > 1 else parts[0]


def _cell(rows: Rows, joined: sa.Subquery, grids: tuple[Grid, ...]) -> list[Expression]:
    """What the rows of one cell share: their exact values, or a place on the grids."""
    family, dialect = rows.monitor.family, rows.dialect
    prediction = as_double(joined.c.prediction)
    if not grids:
        return list(family.axes(prediction, joined.c.outcome, lambda value: value))
    keys = [
        dialect.floor(grid.position(joined.c[f"axis_{i}"], lambda x: as_double(sa.func.abs(x))))
        for i, grid in enumerate(grids)
    ]
    # Both rise with the prediction, so their sum changes wherever either does.
    sides = [
        (prediction < threshold - THRESHOLD_SLACK, i)
        for i, threshold in enumerate(rows.monitor.thresholds)
    ]
    if sides:
        keys[0] += sa.case(*sides, else_=len(sides))
    return keys


def centre_of(batch: Sequence[Size]) -> float:
    """A typical prediction, about which squares are summed."""
    return max(batch, key=lambda size: size.rows).mean


def cell_sums(
    rows: Rows, each: sa.FromClause, centre: float, *, is_exact: bool = False
) -> list[sa.Label[Any]]:
    """If the cells are exact, each has one prediction: its first key, and its `lowest`."""
    prediction, outcome = each.c.prediction, each.c.outcome
    added = rows.sums(each) | classes.sums(rows.monitor, rows.dialect, each)
    weight = added.get("weight", added.get("rows"))

    def weighted(value: Expression) -> Expression:
        # PostgreSQL raises an error where a product underflows. Oracle has no constant 1e-200.
        is_seen = as_double(sa.func.abs(value)) * double(1 / SMALLEST) > SMALLEST
        return value if weight is None else sa.case((is_seen, value), (~is_seen, 0.0)) * weight

    sums: dict[str, Expression] = {
        "size": sa.func.count(),
        "lowest": each.c.cell_0 if is_exact else sa.func.min(prediction),
        **{f"sum_{name}": sa.func.sum(column) for name, column in added.items()},
    }
    if not is_exact:
        sums |= {"highest": sa.func.max(prediction), "predicted": sa.func.sum(weighted(prediction))}
    if SCATTER[0] in rows.monitor.family.sums:
        # Squares of small differences keep the digits that squares of large values lose.
        offset, error = prediction - centre, outcome - prediction
        products = {"xx": offset * offset, "xe": offset * error, "ee": error * error}
        sums |= {name: sa.func.sum(weighted(product)) for name, product in products.items()}
    return [column.label(name) for name, column in sums.items()]
