"""Cutting features into bins, and sums by bin. Each query takes all features in one scan."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.bins import ABOVE, BELOW, FIRST, MISSING, OTHER, Bins
from prefect_calibration.core.faults import PASSED_OVER, ROW_STATES
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, Series
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import NUMBERS, Dialect, Expression, Typed, double
from prefect_calibration.sources.aggregate import Joined, column_at, indexed, integer, numbers_below
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.values import finite

QUANTILES = 10
MOST_LEVELS = 20

Counts = dict[Series, dict[str, Floats]]
"""For each series and feature: its rows, with an axis of periods and one of bins."""


def cut_bins(
    connection: sa.Connection, rows: Rows, span: Window, features: Sequence[str]
) -> dict[str, Bins]:
    """From the predictions of `span`. No level is fetched that fewer than ten people share, and
    a number's range leaves out the nine lowest and highest."""
    holds = rows.layout.predictions.columns
    numbers = [name for name in features if holds[name][1] in NUMBERS]
    texts = [name for name in features if name not in numbers]
    found: dict[str, Bins] = {}
    if numbers:
        cuts = _by_part(connection.execute(_quantiles(rows.dialect, _values(rows, span, numbers))))
        found |= {name: _bins_at(sorted(cuts[part])) for part, name in enumerate(numbers)}
    if texts:
        levels = _by_part(connection.execute(_commonest(_values(rows, span, texts))))
        for part, name in enumerate(texts):
            found[name] = Bins(levels=tuple(sorted(level for (level,) in levels[part])))
    return {name: found[name] for name in features}


def count_bins(
    connection: sa.Connection, rows: Rows, bins: Mapping[str, Bins], windows: Sequence[Window]
) -> Counts:
    """Count the predictions of every series in each bin, whether or not they have an outcome."""
    if not bins:
        return {}
    joined, columns = Joined(rows, windows), rows.monitor.segments
    each = joined.select(
        {"period": joined.window(), **bins_of(joined, bins), **joined.segments()},
        joined.c.state != ROW_STATES.index(PASSED_OVER),
    )
    each, keys = each.stack("part", bin=[*each.columns("bin_").values()]), ["period", "part", "bin"]
    if columns:
        each = each.stack("cut", segment=[*each.columns("segment_").values()])
        keys += ["cut", "segment"]
    found = each.group(keys, {"size": sa.func.count()}).arrays(connection, "segment")
    period, feature, place = (found[key].astype(int) for key in keys[:3])

    cut = found.get("cut", np.zeros(len(period)))
    members = {EVERYONE: np.flatnonzero(cut == 0)} if len(period) else {}
    for number, column in enumerate(columns):
        at = np.flatnonzero(cut == number)
        segments = rows.names.split(column, found["segment"][at].tolist())
        members |= {series: at[places] for series, places in segments.items()}
    counts: Counts = {}
    for series, cells in members.items():
        table = np.zeros((len(bins), len(windows), max(map(len, bins.values()))))
        np.add.at(table, (feature[cells], period[cells], place[cells]), found["size"][cells])
        counts[series] = {name: table[i, :, : len(bins[name])] for i, name in enumerate(bins)}
    return counts


def bins_of(joined: Joined, bins: Mapping[str, Bins]) -> dict[str, Expression]:
    """Return each row's bin of each feature, as `bin_0`, `bin_1` and so on."""
    places = (_bin(joined.dialect, joined.column(name), own) for name, own in bins.items())
    return indexed("bin", places)


def place_among(value: Expression, edges: Sequence[float], first: int = 0) -> Expression:
    """`first` plus the number of `edges` that lie below the value, found by halving."""
    if not edges:
        return integer(first)
    half = len(edges) // 2
    return sa.case(
        (value <= double(edges[half]), place_among(value, edges[:half], first)),
        else_=place_among(value, edges[half + 1 :], first + half + 1),
    )


def _value(dialect: Dialect, column: Typed, *, is_number: bool) -> Expression:
    if is_number:
        return finite(dialect.number(column))
    return sa.func.nullif(sa.func.trim(dialect.text(column)), "", type_=sa.String)


def _bin(dialect: Dialect, column: Typed, bins: Bins) -> Expression:
    value = _value(dialect, column, is_number=bins.levels is None)
    cases = [(value == level, integer(i)) for i, level in enumerate(bins.levels or (), FIRST)]
    if edges := bins.edges:
        # Cheaper than `value`, and the same wherever that lies in the range.
        number = dialect.number(column)
        is_inside = number.between(double(edges[0]), double(edges[-1]))
        cases = [
            (is_inside, place_among(number, edges[1:-1], FIRST)),
            (value < double(edges[0]), integer(BELOW)),
        ]
    rest = ABOVE if edges else OTHER
    return sa.case(*cases, (value.is_(None), integer(MISSING)), else_=integer(rest))


def _values(rows: Rows, span: Window, features: Sequence[str]) -> sa.Subquery:
    """Columns: a feature's place in `features`, one of its values, and the people who have it."""
    dialect, table, settings = rows.dialect, rows.layout.predictions, rows.monitor.predictions
    alias, part = table.open(), numbers_below(len(features), "part")
    columns = [table.column(alias, name) for name in features]
    values = [_value(dialect, column, is_number=column.holds in NUMBERS) for column in columns]
    people = [table.column(alias, name).sql for name in settings.people]
    each = (
        sa.select(part, column_at(part, values).label("feature_value"))
        .add_columns(*(column.label(f"person_{i}") for i, column in enumerate(people)))
        .select_from(alias.join(part.table, sa.true()))
        .where(dialect.during(table.column(alias, settings.time), span.start, span.end))
    )
    single = dialect.once(each.distinct() if people else each)
    keys = single.c.part, single.c.feature_value
    counted = sa.select(*keys, sa.func.count().label("people"))
    return counted.where(single.c.feature_value.is_not(None)).group_by(*keys).subquery()


def _quantiles(dialect: Dialect, values: sa.Subquery) -> "sa.Select[*tuple[Any, ...]]":
    """Columns: part, value, whether it is the lowest, whether it ends a bin, its people if it is
    the commonest, and whether any value has a fraction."""
    part, value, people = values.c
    # A dialect's floor may count from any origin.
    fraction = sa.case((dialect.floor(value) - dialect.floor(double(0)) == value, 0), else_=1)
    ranked = sa.select(
        *values.c,
        sa.func.sum(people).over(partition_by=part, order_by=value, rows=(None, 0)).label("up_to"),
        sa.func.sum(people).over(partition_by=part).label("everyone"),
        sa.func.count().over(partition_by=part).label("kinds"),
        sa.func.row_number()
        .over(partition_by=part, order_by=[people.desc(), value])
        .label("place"),
        sa.func.max(fraction).over(partition_by=part).label("has_fractions"),
    ).subquery()
    c = ranked.c
    below, least = c.up_to - c.people, integer(LEAST_GROUP)
    is_lowest = (below < least) & (c.up_to >= least)
    is_highest = (c.everyone - c.up_to < least) & (c.everyone - below >= least)
    is_cut = sa.or_(
        (c.kinds <= QUANTILES) & (c.people >= least),
        *(
            (below * QUANTILES < c.everyone * i) & (c.up_to * QUANTILES >= c.everyone * i)
            for i in range(1, QUANTILES)
        ),
    )
    ends_a_bin = is_highest | (is_cut & (c.up_to >= least) & (c.everyone - below >= least))
    flags = (sa.case((test, 1), else_=0) for test in (is_lowest, ends_a_bin))
    is_commonest = (c.place == 1) & (c.people >= least)
    sharing = sa.case((is_commonest, c.people), else_=0)
    return sa.select(c.part, c.feature_value, *flags, sharing, c.has_fractions).where(
        is_lowest | ends_a_bin | is_commonest, c.everyone >= 2 * LEAST_GROUP
    )


def _bins_at(cuts: Sequence[Sequence[Any]]) -> Bins:
    low = [float(value) for value, is_lowest, *_ in cuts if is_lowest]
    highs = [float(value) for value, _, ends_a_bin, *_ in cuts if ends_a_bin]
    commonest = next(((float(cut[0]), int(cut[3])) for cut in cuts if cut[3]), None)
    bins = Bins.at([*low, *highs], is_whole=bool(cuts) and not cuts[0][-1])
    return replace(bins, commonest=commonest)


def _commonest(values: sa.Subquery) -> "sa.Select[*tuple[Any, ...]]":
    part, value, people = values.c
    place = sa.func.row_number().over(partition_by=part, order_by=[people.desc(), value])
    ranked = sa.select(part, value, place.label("place")).where(people >= LEAST_GROUP).subquery()
    return sa.select(ranked.c.part, ranked.c.feature_value).where(ranked.c.place <= MOST_LEVELS)


def _by_part(found: Iterable[Sequence[Any]]) -> dict[int, list[tuple[Any, ...]]]:
    grouped = defaultdict(list)
    for part, *rest in found:
        grouped[int(part)].append(tuple(rest))
    return grouped
