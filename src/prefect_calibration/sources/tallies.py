"""The tally query, and the readings made from its cells."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from prefect_calibration.drift.records import ALL
from prefect_calibration.readings import Profile, Reading
from prefect_calibration.sources.dialects.standard import Dialect, Expression, as_double
from prefect_calibration.sources.rows import STATES, Rows
from prefect_calibration.sources.survey import Size
from prefect_calibration.stats.columns import plain_label
from prefect_calibration.stats.kinds import KINDS, LOGIT_CLIP, THRESHOLD_SLACK, Grid
from prefect_calibration.stats.tally import Floats, Tally
from prefect_calibration.windows import Window

MISSING = "(missing)"
MAX_LABELS = 5
_MAX_NAME = 200
_GROUPED_COLUMNS = ("state", "prediction", "outcome", "label")


def span_of(batch: Sequence[Size]) -> Window:
    return Window(batch[0].window.start, batch[-1].window.end)


def tally_query(rows: Rows, batch: Sequence[Size]) -> sa.Executable:
    """Counts and sums by day, segment, state and cell, for each segment column in turn."""
    monitor, dialect, span = rows.monitor, rows.dialect, span_of(batch)
    joined = rows.during(span)
    if any(size.grids for size in batch):
        # A place on a grid uses its axis twice, and a logarithm is dear.
        axes = KINDS[monitor.kind].axes(
            as_double(joined.c.prediction), joined.c.outcome, partial(_logit, dialect)
        )
        joined = dialect.once(
            sa.select(joined, *(a.label(f"axis_{i}") for i, a in enumerate(axes)))
        )
    time = rows.time(joined)
    days = [span.start + timedelta(days=i) for i in range((span.end - span.start).days)]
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
    kept = [column for column in joined.c if column.name in _GROUPED_COLUMNS]
    keyed = sa.select(dialect.day(time, days).label("day"), *cell, *segments, *kept)
    each = keyed.cte("calibration_rows") if len(segments) > 1 else dialect.once(keyed)
    keys = [each.c.day, each.c.state, *(each.c[key.name] for key in cell)]
    parts = [
        sa.select(sa.literal_column(str(i)).label("part"), each.c.day, each.c.state)
        .add_columns(*(column.label("segment") for column in segment))
        .add_columns(*_sums(each, KINDS[monitor.kind].moments, _centre(batch)))
        .group_by(*keys, *segment)
        for i, segment in enumerate([[each.c[column.name]] for column in segments] or [[]])
    ]
    return sa.union_all(*parts) if len(parts) > 1 else parts[0]


def _logit(dialect: Dialect, value: Expression) -> Expression:
    low, high = LOGIT_CLIP / (1 - LOGIT_CLIP), (1 - LOGIT_CLIP) / LOGIT_CLIP
    odds = sa.case(
        (value < LOGIT_CLIP, low), (value > 1 - LOGIT_CLIP, high), else_=value / (1.0 - value)
    )
    return dialect.ln(odds)


def _cell(rows: Rows, joined: sa.Subquery, grids: tuple[Grid, ...]) -> list[Expression]:
    """What the rows of one cell share: their exact values, or a place on the grids."""
    kind, dialect = KINDS[rows.monitor.kind], rows.dialect
    prediction = as_double(joined.c.prediction)
    if not grids:
        return list(kind.axes(prediction, joined.c.outcome, lambda value: value))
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


def _centre(batch: Sequence[Size]) -> float:
    return max(batch, key=lambda size: size.rows).mean


def _sums(each: sa.FromClause, moments: int, centre: float) -> list[sa.Label[Any]]:
    prediction, outcome = each.c.prediction, each.c.outcome
    sums = {
        "size": sa.func.count(),
        "lowest": sa.func.min(prediction),
        "highest": sa.func.max(prediction),
        "predicted": sa.func.sum(prediction),
        "observed": sa.func.sum(outcome),
    }
    if moments:
        # Squares of small differences keep the digits that squares of large values lose.
        offset, error = prediction - centre, outcome - prediction
        products = {"xx": offset * offset, "xe": offset * error, "ee": error * error}
        sums |= {name: sa.func.sum(product) for name, product in products.items()}
    if "label" in each.c:
        sums |= {"first_label": sa.func.min(each.c.label), "last_label": sa.func.max(each.c.label)}
    return [column.label(name) for name, column in sums.items()]


def read_tallies(connection: sa.Connection, rows: Rows, batch: Sequence[Size]) -> list[Reading]:
    if not any(size.rows for size in batch):
        return [Reading(size.window, Profile(), {ALL: Tally.of([], [])}) for size in batch]
    columns = _fetch(connection.execute(tally_query(rows, batch)))
    readings = []
    for size in batch:
        start, end = size.window.start.toordinal(), size.window.end.toordinal()
        inside = (columns["day"] >= start) & (columns["day"] < end)
        cells = {name: column[inside] for name, column in columns.items()}
        readings.append(_reading(rows, size, cells, _centre(batch)))
    return readings


def _fetch(result: sa.CursorResult[Any]) -> dict[str, NDArray[Any]]:
    """The result's columns. Rows are Python objects only a few thousand at a time."""
    types = {
        k: object if k == "segment" or k.endswith("label") else float for k in list(result.keys())
    }
    parts = {name: [np.empty(0, holds)] for name, holds in types.items()}
    for some in result.partitions(5000):
        for (name, holds), column in zip(types.items(), zip(*some, strict=True), strict=True):
            parts[name].append(np.array(column, holds))
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def _reading(rows: Rows, size: Size, cells: dict[str, NDArray[Any]], centre: float) -> Reading:
    tally, state = _tally(cells, centre), cells["state"]
    members = {ALL: np.flatnonzero(cells["part"] == 0), **_segments(rows, cells)}
    tallies = {name: _sorted(tally[at[state[at] == 0]]) for name, at in members.items()}
    counts = {
        name: np.bincount(state[at].astype(int), tally.rows[at], len(STATES)).astype(int).tolist()
        for name, at in members.items()
    }
    days = []
    if rows.monitor.outcomes.missing == "no_event":
        daily = tallies[ALL].merged()
        days = np.column_stack([daily.day, daily.total, daily.rows * daily.prediction]).tolist()
    profile = Profile(
        **dict(zip(STATES, counts.pop(ALL), strict=True)),
        no_id=size.no_id,
        labels=_labels(cells),
        segments={name: [sum(count), count[-1]] for name, count in counts.items()},
        days=days,
    )
    return Reading(size.window, profile, tallies)


def _tally(cells: dict[str, Floats], centre: float) -> Tally:
    size, lowest, highest = cells["size"], cells["lowest"], cells["highest"]
    # A mean of equal scores can be off in its last digit, which would split a tie.
    prediction = np.clip(cells["predicted"] / size, lowest, highest)
    scatter = np.zeros((0, len(size)))
    if "xx" in cells:
        offset, error = prediction - centre, cells["observed"] / size - prediction
        xx = np.where(lowest < highest, np.maximum(cells["xx"] - size * offset**2, 0), 0)
        xe = np.where(lowest < highest, cells["xe"] - size * offset * error, 0)
        ee = np.where(size > 1, np.maximum(cells["ee"] - size * error**2, 0), 0)
        scatter = np.array([xx, xx + xe, np.maximum(xx + 2 * xe + ee, 0)])
    return Tally(cells["day"].astype(np.int64), prediction, size, cells["observed"], scatter)


def _sorted(tally: Tally) -> Tally:
    """The same cells in the same order, whatever order the database gave them in."""
    return tally[np.lexsort((tally.total, tally.rows, tally.prediction, tally.day))]


def _segments(rows: Rows, cells: dict[str, NDArray[Any]]) -> dict[str, NDArray[np.intp]]:
    """The cells of each segment."""
    by_value = defaultdict(list)
    for i, key in enumerate(zip(cells["part"].tolist(), cells.get("segment", ()), strict=False)):
        by_value[key].append(i)
    by_name: dict[str, list[int]] = defaultdict(list)
    for (part, value), members in by_value.items():
        by_name[plain_text(f"{rows.monitor.segments[int(part)]}={plain_text(value)}")] += members
    return {name: np.array(by_name[name]) for name in sorted(by_name)}


def plain_text(value: str | None) -> str:
    r"""A user's value as one printable line of bounded length.

    >>> print(plain_text(None), plain_text(" a\nb "))
    (missing) a\nb
    """
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in (value or "").strip())
    if len(text) > _MAX_NAME:
        text = f"{text[: _MAX_NAME - 11]}...{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return text or MISSING


def _labels(cells: dict[str, NDArray[Any]]) -> list[str]:
    seen = {*cells.get("first_label", ()), *cells.get("last_label", ())} - {None}
    labels = sorted({plain_text(plain_label(label))[:40] for label in seen})
    # So many labels may be free text or identifiers, which are never kept.
    return labels if len(labels) <= MAX_LABELS else ["(many)", "(others)"]
