"""Sums of the monitor's features in each series' top tenth of risk and in the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import cache
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.readings import FeatureSums, Reading
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, RARE, Series, plain_text
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import NUMBERS, Expression
from prefect_calibration.sources.bins import chosen, parts
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.values import finite
from prefect_calibration.stats.features import MAX_LEVELS, top_decile_cut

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
    for group, key, side, found in _read(connection, rows, filled):
        if key[0] == group[1].column:
            continue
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
    connection: sa.Connection, rows: Rows, readings: Sequence[Reading]
) -> Iterator[tuple[Group, tuple[str, str | None], int, Sequence[Any] | None]]:
    """A group, a feature and level, 0 for the top or 1 for the rest, and count, sum and squares.

    Those are None where a feature has too many levels. Numbers take one scan, and text another.
    """
    names, columns = rows.monitor.features, rows.monitor.segments
    numbers = [name for name in names if rows.layout.predictions.columns[name][1] in NUMBERS]

    @cache
    def series(cut: int, value: str | None) -> Series:
        return Series.of(columns[cut], value) if cut < len(columns) else EVERYONE

    if numbers:
        each, values = _each_row(rows, readings, numbers)
        moments = [f for c in values for f in (_count(c), _sum(c), _sum(c * c))]
        c = _by_series(each, len(columns), [], moments).c
        keys = list(c)[:4]
        query = sa.select(*keys, *map(_sum, list(c)[4:])).group_by(*keys)
        for start, cut, value, side, *found in connection.execute(query):
            for i, name in enumerate(numbers):
                yield (start, series(cut, value)), (name, None), side, found[3 * i : 3 * i + 3]
    if texts := [name for name in names if name not in numbers]:
        each, values = _each_row(rows, readings, texts)
        part = parts("part", len(texts))
        crossed = sa.select(
            *list(each.c)[: -len(texts)], part, chosen(part, values).label("level_name")
        )
        each = crossed.join_from(each, part.table, sa.true()).subquery()
        query = _levels(_by_series(each, len(columns), list(each.c)[-2:], [_count()]))
        for start, cut, value, place, level, *counts in connection.execute(query):
            group, key = (start, series(cut, value)), (texts[place], plain_text(level))
            for side, count in enumerate(counts):
                yield group, key, side, None if count is None else [count] * 3


def _each_row(
    rows: Rows, readings: Sequence[Reading], features: Sequence[str]
) -> tuple[sa.Subquery, list[Any]]:
    """Columns: the window's start; the segments; for each of those and then for everyone, 0 in the
    top tenth, 1 in the rest and NULL in a small segment; and the features, which are also returned.
    """
    dialect = rows.dialect
    joined = rows.during(Window(readings[0].window.start, readings[-1].window.end))

    def by_window(choices: Sequence[Any]) -> Any:
        starts: list[date] = [reading.window.start for reading in readings]
        literals = map(sa.literal, choices)
        return dialect.by_day(rows.time(joined), list(zip(starts, literals, strict=True)))

    start = by_window([reading.window.start.toordinal() for reading in readings])
    cut = by_window([top_decile_cut(reading.tallies[EVERYONE]) for reading in readings])
    segments = [dialect.text(rows.carried(joined, name)) for name in rows.monitor.segments]
    values = [
        finite(dialect.number(each)) if each.holds in NUMBERS else dialect.text(each)
        for each in (rows.carried(joined, name) for name in features)
    ]
    usable = dialect.once(
        sa.select(
            joined.c.prediction,
            start.label("start"),
            *(segment.label(f"segment_{i}") for i, segment in enumerate(segments)),
            sa.case((joined.c.prediction < cut, 1), else_=0).label("rest"),
            *(value.label(f"feature_{i}") for i, value in enumerate(values)),
        ).where(joined.c.state == 0)
    )
    prediction, window, *columns = usable.c
    cuts, kept = columns[: len(segments)], columns[len(segments) :]
    sides = [_side(prediction, [window, each]).label(f"rest_{i}") for i, each in enumerate(cuts)]
    each = sa.select(window, *cuts, *sides, *kept).subquery()
    return each, list(each.c)[-len(features) :]


def _side(prediction: Expression, group: Sequence[Expression]) -> Expression:
    """0 in the top tenth of the row's group, 1 in the rest, and NULL if the group is small."""
    # Redshift has no running count that takes tied rows together.
    place = sa.func.rank().over(partition_by=group, order_by=prediction.desc())
    size = _count().over(partition_by=group)
    return sa.case((size >= LEAST_SEGMENT, sa.case(((place - 1) * 10 < size, 0), else_=1)))


def _by_series(
    each: sa.Subquery, cuts: int, keys: Sequence[Any], sums: Sequence[Expression]
) -> sa.Subquery:
    """Columns: start, cut, segment, rest, then `keys` and `sums`, which must still be added up.

    One scan groups the rows by all `cuts` segment columns. Each group then stands once for each
    column, and once more for everyone.
    """
    shared = [*list(each.c)[: 2 + 2 * cuts], *keys]
    labelled = (total.label(f"sum_{i}") for i, total in enumerate(sums))
    fine = sa.select(*shared, *labelled).group_by(*shared).subquery()
    start, *columns = fine.c
    cut = parts("cut", cuts + 1)
    segment = chosen(cut, columns[:cuts]) if cuts else sa.literal("")
    rest = chosen(cut, columns[cuts : 2 * cuts + 1])
    own = sa.select(
        start, cut, segment.label("segment"), rest.label("rest"), *columns[2 * cuts + 1 :]
    )
    return own.join_from(fine, cut.table, sa.true()).where(rest.is_not(None)).subquery()


def _levels(by_series: sa.Subquery) -> "sa.Select[*tuple[Any, ...]]":
    """Each group's levels with their counts; one row of NULLs where a feature has too many.

    Levels that few people share are not named.
    """
    c = by_series.c
    keys = [c.start, c.cut, c.segment, c.part]
    counted = (
        sa.select(*keys, c.level_name)
        .add_columns(_sum((1 - c.rest) * c.sum_0).label("in_top"))
        .add_columns(_sum(c.rest * c.sum_0).label("in_rest"))
        .add_columns(sa.func.count().over(partition_by=keys).label("levels"))
        .group_by(*keys, c.level_name)
        .subquery()
    )
    c = counted.c
    is_few = c.levels <= MAX_LEVELS
    is_named = c.level_name.is_(None) | (c.in_top + c.in_rest >= LEAST_GROUP)
    name = sa.case((is_few & is_named, c.level_name), (is_few, RARE)).label("level_name")
    counts = [sa.case((is_few, c[key])).label(key) for key in ("in_top", "in_rest")]
    *keys, in_top, in_rest = sa.select(*list(c)[:4], name, *counts).subquery().c
    return sa.select(*keys, _sum(in_top), _sum(in_rest)).group_by(*keys)
