"""Sums of the monitor's features in each series' top tenth of risk and in the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.readings import FeatureSums, Reading
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, Series, plain_text
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import NUMBERS
from prefect_calibration.sources.bins import chosen, parts
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.values import finite
from prefect_calibration.stats.features import MAX_LEVELS, top_decile_cut

RARE = "(rare)"
LEAST_SEGMENT = 10 * LEAST_GROUP
"""Rows in a window. A smaller segment's top tenth would be too few to leave the database."""
Sums = dict[tuple[str, str | None], list[list[float]]]
Group = tuple[int, Series]
"""A window's start, and a series."""
_count, _sum = sa.func.count, sa.func.sum


def with_features(connection: sa.Connection, rows: Rows, batch: Sequence[Reading]) -> list[Reading]:
    """The readings of consecutive windows, each with its feature sums."""
    filled, monitor = [reading for reading in batch if reading.profile.usable], rows.monitor
    # With classes, no one score ranks the rows.
    if not (filled and monitor.features) or monitor.family.has_classes:
        return list(batch)
    sums: dict[Group, Sums] = defaultdict(lambda: defaultdict(lambda: [[0, 0, 0], [0, 0, 0]]))
    too_varied: dict[Group, list[str]] = defaultdict(list)
    for column in (None, *monitor.segments):
        for group, key, side, found in _read(connection, rows, filled, column):
            if found is None:
                too_varied[group].append(key[0])
            else:
                own = sums[group][key]
                own[side] = [a + float(b or 0) for a, b in zip(own[side], found, strict=True)]

    def of(group: Group) -> FeatureSums:
        items = sorted(sums[group].items(), key=lambda item: (item[0][0], item[0][1] or ""))
        return {
            "sums": [
                {"feature": name, "level": level, "top": top, "rest": rest}
                for (name, level), (top, rest) in items
            ],
            "too_varied": sorted(set(too_varied[group])),
        }

    def described(reading: Reading) -> FeatureSums:
        start = reading.window.start.toordinal()
        found = of((start, EVERYONE))
        segments = [each for each in reading.tallies if each.column and (start, each) in sums]
        if segments:
            found["segments"] = {each.name: of((start, each)) for each in segments}
        return found

    return [replace(reading, features=described(reading)) for reading in batch]


def _read(
    connection: sa.Connection, rows: Rows, readings: Sequence[Reading], column: str | None
) -> Iterator[tuple[Group, tuple[str, str | None], int, Sequence[Any] | None]]:
    """A group, a feature and level, 0 for the top or 1 for the rest, and count, sum and squares.

    Those are None where a feature has too many levels. Numbers take one scan, and text another.
    """
    holds = rows.layout.predictions.columns
    names = [name for name in rows.monitor.features if name != column]
    numbers = [name for name in names if holds[name][1] in NUMBERS]

    def group(start: int, value: str | None) -> Group:
        return start, Series.of(column, value) if column else EVERYONE

    if numbers:
        each = _each_row(rows, readings, column, numbers)
        keys, values = list(each.c)[:3], list(each.c)[3:]
        moments = [f for c in values for f in (_count(c), _sum(c), _sum(c * c))]
        query = sa.select(*keys, *moments).group_by(*keys)
        for start, value, side, *found in connection.execute(query):
            for i, name in enumerate(numbers):
                yield group(start, value), (name, None), side, found[3 * i : 3 * i + 3]
    if texts := [name for name in names if name not in numbers]:
        query = _levels(_each_row(rows, readings, column, texts))
        for start, value, part, level, *counts in connection.execute(query):
            for side, count in enumerate(counts):
                key = texts[part], plain_text(level)
                yield group(start, value), key, side, None if count is None else [count] * 3


def _each_row(
    rows: Rows, readings: Sequence[Reading], column: str | None, features: Sequence[str]
) -> sa.Subquery:
    """Columns: the window's start, the segment, 0 for its top tenth or 1 for the rest, then each
    feature."""
    dialect = rows.dialect
    joined = rows.during(Window(readings[0].window.start, readings[-1].window.end))

    def by_window(choices: Sequence[Any]) -> Any:
        starts: list[date] = [reading.window.start for reading in readings]
        literals = map(sa.literal, choices)
        return dialect.by_day(rows.time(joined), list(zip(starts, literals, strict=True)))

    start = by_window([reading.window.start.toordinal() for reading in readings]).label("start")
    values = [
        finite(dialect.number(each)) if each.holds in NUMBERS else dialect.text(each)
        for each in (rows.carried(joined, name) for name in features)
    ]
    named = [value.label(f"feature_{i}") for i, value in enumerate(values)]
    if column is None:
        cut = by_window([top_decile_cut(reading.tallies[EVERYONE]) for reading in readings])
        rest = sa.case((joined.c.prediction < cut, 1), else_=0).label("rest")
        everyone = sa.select(start, sa.literal("").label("segment"), rest, *named)
        return dialect.once(everyone.where(joined.c.state == 0))
    segment = dialect.text(rows.carried(joined, column)).label("segment")
    usable = sa.select(start, segment, joined.c.prediction, *named).where(joined.c.state == 0)
    c = usable.subquery().c
    keys, kept = [c.start, c.segment], list(c)[3:]
    ranked = sa.select(
        *keys,
        # Redshift has no running count that takes tied rows together.
        sa.func.rank().over(partition_by=keys, order_by=c.prediction.desc()).label("place"),
        _count().over(partition_by=keys).label("everyone"),
        *kept,
    ).subquery()
    c = ranked.c
    rest = sa.case(((c.place - 1) * 10 < c.everyone, 0), else_=1).label("rest")
    large = sa.select(c.start, c.segment, rest, *list(c)[4:]).where(c.everyone >= LEAST_SEGMENT)
    return large.subquery()


def _levels(each: sa.Subquery) -> "sa.Select[*tuple[Any, ...]]":
    """Each group's levels with their counts; one row of NULLs where a feature has too many.

    Levels that few people share are not named.
    """
    columns = list(each.c)
    part = parts("part", len(columns) - 3)
    crossed = sa.select(*columns[:3], part, chosen(part, columns[3:]).label("level_name"))
    c = crossed.join_from(each, part.table, sa.true()).subquery().c
    keys = [c.start, c.segment, c.part]
    counted = (
        sa.select(*keys, c.level_name)
        .add_columns(_sum(1 - c.rest).label("in_top"), _sum(c.rest).label("in_rest"))
        .add_columns(sa.func.count().over(partition_by=keys).label("levels"))
        .group_by(*keys, c.level_name)
        .subquery()
    )
    c = counted.c
    is_few = c.levels <= MAX_LEVELS
    is_named = c.level_name.is_(None) | (c.in_top + c.in_rest >= LEAST_GROUP)
    name = sa.case((is_few & is_named, c.level_name), (is_few, RARE)).label("level_name")
    counts = [sa.case((is_few, c[key])).label(key) for key in ("in_top", "in_rest")]
    c = sa.select(c.start, c.segment, c.part, name, *counts).subquery().c
    keys = [c.start, c.segment, c.part, c.level_name]
    return sa.select(*keys, _sum(c.in_top), _sum(c.in_rest)).group_by(*keys)
