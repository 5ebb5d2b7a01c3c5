"""Sums of the monitor's features in each series' top tenth of risk and in the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.readings import FeatureSums, Reading
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, RARE, Series, plain_text
from prefect_calibration.dialects.standard import NUMBERS, Expression
from prefect_calibration.sources.aggregate import Aggregate, Joined, indexed, integer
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
        return rows.names.of(columns[cut], value) if cut < len(columns) else EVERYONE

    if numbers:
        each = _each_row(rows, readings, numbers)
        moments = [
            f for c in each.columns("feature_").values() for f in (_count(c), _sum(c), _sum(c * c))
        ]
        by_series = _by_series(each, [], moments)
        totals = indexed("total", map(_sum, by_series.columns("sum_").values()))
        query = by_series.group(["start", "cut", "segment", "rest"], totals)
        for start, cut, value, side, *found in query.rows(connection):
            for i, name in enumerate(numbers):
                yield (start, series(cut, value)), (name, None), side, found[3 * i : 3 * i + 3]
    if texts := [name for name in names if name not in numbers]:
        each = _each_row(rows, readings, texts)
        each = each.stack("part", level_name=[*each.columns("feature_").values()])
        query = _levels(_by_series(each, ["part", "level_name"], [_count()]))
        for start, cut, value, place, level, *counts in query.rows(connection):
            group, key = (start, series(cut, value)), (texts[place], plain_text(level))
            for side, count in enumerate(counts):
                yield group, key, side, None if count is None else [count] * 3


def _each_row(rows: Rows, readings: Sequence[Reading], features: Sequence[str]) -> Aggregate:
    """Select each row's window, segments and features, and whether it is in the top tenth.

    The columns `rest_0`, `rest_1` and so on say that for each segment column, and then for all
    rows. They are 0 in the top tenth, 1 in the rest, and NULL in a small segment.
    """
    dialect, joined = rows.dialect, Joined(rows, [reading.window for reading in readings])
    cut = joined.by_window(sa.literal(top_decile_cut(each.tallies[EVERYONE])) for each in readings)
    values = (
        finite(dialect.number(each)) if each.holds in NUMBERS else dialect.text(each)
        for each in map(joined.column, features)
    )
    columns = {
        "prediction": joined.c.prediction,
        "start": joined.by_window(integer(each.window.start.toordinal()) for each in readings),
        "of_all_rows": sa.case((joined.c.prediction < cut, 1), else_=0),
    }
    usable = joined.select(
        columns | joined.segments() | indexed("feature", values), joined.is_usable
    )
    segments = usable.columns("segment_").values()
    sides = [_side(usable.c.prediction, [usable.c.start, each]) for each in segments]
    kept = usable.columns("start", "segment_", "feature_")
    return usable.select(kept | indexed("rest", [*sides, usable.c.of_all_rows]))


def _side(prediction: Expression, group: Sequence[Expression]) -> Expression:
    """0 in the top tenth of the row's group, 1 in the rest, and NULL if the group is small."""
    # Redshift has no running count that takes tied rows together.
    place = sa.func.rank().over(partition_by=group, order_by=prediction.desc())
    size = _count().over(partition_by=group)
    return sa.case((size >= LEAST_SEGMENT, sa.case(((place - 1) * 10 < size, 0), else_=1)))


def _by_series(each: Aggregate, keys: Sequence[str], sums: Sequence[Expression]) -> Aggregate:
    """Group the rows by every segment column at once, and repeat each group for each series.

    The columns are start, cut, segment, rest, `keys` and the `sums`, which must still be added up.
    `cut` is the place of the segment column, and one past the last for all rows.
    """
    fine = each.group([*each.columns("start", "segment_", "rest_"), *keys], indexed("sum", sums))
    segments = [*fine.columns("segment_").values()] or [sa.literal("").label("none")]
    stacked = fine.stack("cut", segment=segments, rest=[*fine.columns("rest_").values()])
    return stacked.select(stacked.columns(), stacked.c.rest.is_not(None))


def _levels(by_series: Aggregate) -> Aggregate:
    """Count each group's levels, or give one row of NULLs where a feature has too many.

    Levels that few people share are not named.
    """
    c, keys = by_series.c, ["start", "cut", "segment", "part"]
    sums = {
        "in_top": _sum((1 - c.rest) * c.sum_0),
        "in_rest": _sum(c.rest * c.sum_0),
        "levels": _count().over(partition_by=[c[key] for key in keys]),
    }
    counted = by_series.group([*keys, "level_name"], sums)
    c = counted.c
    is_few = c.levels <= MAX_LEVELS
    is_named = c.level_name.is_(None) | (c.in_top + c.in_rest >= LEAST_GROUP)
    named = counted.select(
        {
            **{key: c[key] for key in keys},
            "level_name": sa.case((is_few & is_named, c.level_name), (is_few, RARE)),
            **{key: sa.case((is_few, c[key])) for key in ("in_top", "in_rest")},
        }
    )
    totals = {key: _sum(named.c[key]) for key in ("in_top", "in_rest")}
    return named.group([*keys, "level_name"], totals)
