"""The query that groups a batch's rows into cells."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import sqlalchemy as sa

from prefect_calibration.core.tally import SCATTER
from prefect_calibration.dialects.standard import Expression, as_double, double
from prefect_calibration.sources import classes
from prefect_calibration.sources.aggregate import Aggregate, Columns, Joined, indexed, integer
from prefect_calibration.sources.follow_up import in_steps
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.survey import Size
from prefect_calibration.sources.values import SMALLEST
from prefect_calibration.stats.grid import THRESHOLD_SLACK, Grid

GROUPED_COLUMNS = ("state", "prediction", "outcome", "size_", classes.RISK)


def tally_query(rows: Rows, batch: Sequence[Size]) -> Aggregate:
    """Count and sum by day, version, segment, state and cell, for each segment column in turn."""
    monitor, joined = rows.monitor, Joined(rows, [size.window for size in batch])
    is_exact = not any(size.grids for size in batch)
    if not is_exact:
        # A place on a grid uses its axis twice, and a logarithm is dear.
        line = partial(monitor.family.link.line, maths=rows.dialect.maths)
        axes = monitor.family.axes(as_double(joined.c.prediction), joined.c.outcome, line)
        joined = joined.including(indexed("axis", axes))
    # Exact risks and outcomes are the same for every class, so one query's cells serve them all.
    serves_all_classes = is_exact and bool(monitor.predictions.classes)
    if serves_all_classes:
        cell, keys, values = {}, classes.shared_keys(joined.table), joined.columns("state")
    else:
        cell, keys = _cell_keys(joined, batch), _follow_up_keys(joined, batch)
        values = joined.columns(*GROUPED_COLUMNS)
    if name := monitor.predictions.version:
        keys["version"] = joined.text(name)
    segments = joined.segments()
    columns = {"day": joined.day(), **cell, **keys, **segments, **values}
    each = joined.select(columns, is_shared=len(segments) > 1)

    sums: Columns = {"size": sa.func.count()}
    if not serves_all_classes:
        sums = cell_sums(rows, each.table, centre_of(batch), is_exact=is_exact)
    reported = ["day", "state", *keys]
    if not segments:
        return each.group(reported, {"part": integer(0), **sums}, by=[*cell])
    first, *others = (
        each.group(
            reported, {"part": integer(i), "segment": each.c[name], **sums}, by=[*cell, name]
        )
        for i, name in enumerate(segments)
    )
    return first.union(*others)


def _cell_keys(joined: Joined, batch: Sequence[Size]) -> dict[str, Expression]:
    """Each window is grouped on its own grids, which neighbours often share."""
    stretches = [
        (next(sizes).window.start, _cell(joined.source_rows, joined.table, grids))
        for grids, sizes in groupby(batch, lambda size: size.grids)
    ]
    choices = ([(day, keys[i]) for day, keys in stretches] for i in range(len(stretches[0][1])))
    return indexed("cell", (joined.dialect.by_day(joined.time, each) for each in choices))


def _follow_up_keys(joined: Joined, batch: Sequence[Size]) -> dict[str, Expression]:
    within = joined.source_rows.monitor.outcomes.within
    if not (within and "ended" in joined.c):
        return {}
    rounded = in_steps(joined.dialect, joined.table, within)
    ends = [
        (next(sizes).window.start, rounded if is_large else joined.c.ended)
        for is_large, sizes in groupby(batch, lambda size: bool(size.grids))
    ]
    return {"ended": joined.dialect.by_day(joined.time, ends), "censored": joined.c.censored}


def _cell(rows: Rows, joined: sa.FromClause, grids: tuple[Grid, ...]) -> list[Expression]:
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
) -> dict[str, Expression]:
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
    return sums
