"""Sums of the monitor's features in the top tenth of risk and in the rest."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.readings import FeatureSums, Reading
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, plain_text
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import NUMBERS, Expression
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.values import finite
from prefect_calibration.stats.features import MAX_LEVELS, top_decile_cut

RARE = "(rare)"
Sums = dict[tuple[str, str | None], list[list[float]]]
_count, _sum = sa.func.count, sa.func.sum


def with_features(connection: sa.Connection, rows: Rows, batch: Sequence[Reading]) -> list[Reading]:
    """The readings of consecutive windows, each with its feature sums."""
    filled = [reading for reading in batch if reading.profile.usable]
    # A model with classes has no one top tenth.
    if not (filled and rows.monitor.features) or rows.monitor.predictions.classes:
        return list(batch)
    holds = rows.layout.predictions.columns
    is_numeric = {name: holds[name][1] in NUMBERS for name in rows.monitor.features}
    each = _each_row(rows, filled, is_numeric)
    columns = dict(zip(is_numeric, list(each.c)[2:], strict=True))
    sums: dict[int, Sums] = defaultdict(lambda: defaultdict(lambda: [[0, 0, 0], [0, 0, 0]]))
    too_varied = defaultdict(list)

    numeric = {name: column for name, column in columns.items() if is_numeric[name]}
    if numeric:
        moments = [f for c in numeric.values() for f in (_count(c), _sum(c), _sum(c * c))]
        query = sa.select(each.c.start, each.c.rest, *moments).group_by(each.c.start, each.c.rest)
        for start, rest, *found in connection.execute(query):
            for i, name in enumerate(numeric):
                sums[start][name, None][rest] = [float(x or 0) for x in found[3 * i : 3 * i + 3]]
    for name, column in columns.items():
        if not is_numeric[name]:
            for start, level, top, rest in connection.execute(_levels(each, column)):
                if top is None:
                    too_varied[start].append(name)
                    continue
                for group, count in zip(
                    sums[start][name, plain_text(level)], (top, rest), strict=True
                ):
                    group[:] = [group[0] + float(count)] * 3

    def described(reading: Reading) -> FeatureSums:
        start = reading.window.start.toordinal()
        items = sorted(sums[start].items(), key=lambda item: (item[0][0], item[0][1] or ""))
        return {
            "sums": [
                {"feature": name, "level": level, "top": top, "rest": rest}
                for (name, level), (top, rest) in items
            ],
            "too_varied": too_varied[start],
        }

    return [replace(reading, features=described(reading)) for reading in batch]


def _each_row(rows: Rows, readings: Sequence[Reading], is_numeric: dict[str, bool]) -> sa.CTE:
    """Columns: the window's start, 0 for the top tenth or 1 for the rest, then each feature."""
    dialect = rows.dialect
    joined = rows.during(Window(readings[0].window.start, readings[-1].window.end))

    def by_window(choices: Sequence[Any]) -> Any:
        starts: list[date] = [reading.window.start for reading in readings]
        literals = map(sa.literal, choices)
        return dialect.by_day(rows.time(joined), list(zip(starts, literals, strict=True)))

    start = by_window([reading.window.start.toordinal() for reading in readings])
    cut = by_window([top_decile_cut(reading.tallies[EVERYONE]) for reading in readings])
    features = [
        (finite(dialect.number(column)) if numeric else dialect.text(column)).label(f"feature_{i}")
        for i, (name, numeric) in enumerate(is_numeric.items())
        for column in [rows.carried(joined, name)]
    ]
    rest = sa.case((joined.c.prediction < cut, 1), else_=0)
    usable = sa.select(start.label("start"), rest.label("rest"), *features)
    return usable.where(joined.c.state == 0).cte("calibration_rows")


def _levels(each: sa.CTE, column: Expression) -> "sa.Select[*tuple[Any, ...]]":
    """Each window's levels with their counts; one row of NULLs where it has too many.

    Levels that few people share are not named.
    """
    counted = (
        sa.select(each.c.start, column.label("level_name"))
        .add_columns(_sum(1 - each.c.rest).label("in_top"), _sum(each.c.rest).label("in_rest"))
        .add_columns(sa.func.count().over(partition_by=each.c.start).label("levels"))
        .group_by(each.c.start, column)
        .subquery()
    )
    is_few = counted.c.levels <= MAX_LEVELS
    is_named = counted.c.level_name.is_(None) | (
        counted.c.in_top + counted.c.in_rest >= LEAST_GROUP
    )
    name = sa.case((is_few & is_named, counted.c.level_name), (is_few, RARE))
    counts = [sa.case((is_few, counted.c[key])).label(key) for key in ("in_top", "in_rest")]
    shown = sa.select(counted.c.start, name.label("level_name"), *counts).subquery()
    keys = shown.c.start, shown.c.level_name
    return sa.select(*keys, _sum(shown.c.in_top), _sum(shown.c.in_rest)).group_by(*keys)
