"""Each window's size, which decides how it is read and with which others."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from math import ceil, inf, prod, sqrt
from typing import Any

import numpy as np
import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.series import MAX_SEGMENT_VALUES
from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.dialects.standard import Ask, Expression, Query
from prefect_calibration.errors import InputError
from prefect_calibration.sources import values
from prefect_calibration.sources.follow_up import STEPS
from prefect_calibration.sources.rows import Rows
from prefect_calibration.stats.grid import EXACT_LIMIT, Grid

BATCH_CELLS = 300_000
"""About the most cells that one query returns, unless a single window has more."""
BATCH_DAYS = 371
ROUGH_LIMIT, ROUGH_CELLS = 2000, 512
"""Where only the spread of the scores is wanted: the most rows read exactly, and the grid."""


_SURVEY_WINDOWS, _FEWEST_SHARED = 400, 16
_TOO_MANY_SEGMENTS = (
    "segments: {}. Group them into bands in predictions.query, or leave the column out."
)
_TOO_MANY_VERSIONS = (
    "predictions.version: {}. Name the column that changes only when the model does, and not a "
    "run's id or date. Or group its values in predictions.query."
)


@dataclass(frozen=True)
class Size:
    """A window before it is read. Without `grids` it is grouped by exact values."""

    window: Window
    rows: int = 0
    no_id: int = 0
    mean: float = 0.0
    grids: tuple[Grid, ...] = ()
    cells: int = 0
    is_rough: bool = False


def find_sizes(
    ask: Ask, rows: Rows, windows: Sequence[Window], *, is_rough: bool = False
) -> list[Size]:
    sizes = []
    for stretch in _stretches(windows):
        for first in range(0, len(stretch), _SURVEY_WINDOWS):
            sizes += _sizes(ask, rows, stretch[first : first + _SURVEY_WINDOWS], is_rough)
    return sizes


def batches(sizes: Sequence[Size], most_rows: float = inf) -> list[list[Size]]:
    """Consecutive windows that one query reads together, so that it scans the table once."""
    found: list[list[Size]] = []
    cells = rows = 0
    for size in sizes:
        cells, rows = cells + size.cells, rows + size.rows
        is_next = bool(found) and found[-1][-1].window.end == size.window.start
        fits = is_next and (size.window.end - found[-1][0].window.start).days <= BATCH_DAYS
        if not (fits and cells <= BATCH_CELLS and rows <= most_rows):
            found.append([])
            cells, rows = size.cells, size.rows
        found[-1].append(size)
    return found


def _stretches(windows: Sequence[Window]) -> Iterator[Sequence[Window]]:
    first = 0
    for i, window in enumerate(windows, 1):
        if i == len(windows) or windows[i].start != window.end:
            yield windows[first:i]
            first = i


def _sizes(ask: Ask, rows: Rows, windows: Sequence[Window], is_rough: bool) -> list[Size]:
    monitor = rows.monitor
    sums: dict[Window, Any] = defaultdict(lambda: np.zeros(5))
    segments = 0
    for i, name in enumerate(monitor.segments or [None]):
        groups = _groups(ask, rows, windows, name, _TOO_MANY_SEGMENTS)
        segments += len({group[1] for group in groups})
        if name:
            # A new segment takes the commonest spelling of its first window, however it is batched.
            for _, value, *_ in sorted(groups, key=lambda g: (g[0], -g[2], g[1] or "")):
                rows.names.of(name, value)
        for day, _, *numbers in groups if i == 0 else ():
            sums[window_of(date.fromordinal(day), monitor.window)] += [
                float(number or 0) for number in numbers
            ]
    if column := monitor.predictions.version:
        groups = _groups(ask, rows, windows, column, _TOO_MANY_VERSIONS)
        segments *= max(Counter(group[0] for group in groups).values(), default=1)
    sizes = []
    for window in windows:
        count, no_id, scored, total, squares = sums[window]
        mean = total / max(scored, 1)
        cells = count * max(len(monitor.segments), 1)
        grids: tuple[Grid, ...] = ()
        if scored > (ROUGH_LIMIT if is_rough else EXACT_LIMIT):
            sd = sqrt(max(squares / scored - mean**2, 0))
            grids = monitor.family.grids(scored, mean, sd)
            if is_rough:
                grids = tuple(replace(grid, cells=min(grid.cells, ROUGH_CELLS)) for grid in grids)
            days = (window.end - window.start).days
            ends = 2 * STEPS if monitor.outcomes.followed_until else 1
            cells = min(cells, days * segments * ends * prod(grid.cells for grid in grids))
        cells *= _cost_of_a_cell(monitor)
        sizes.append(Size(window, int(count), int(no_id), float(mean), grids, int(cells), is_rough))
    return sizes


def _cost_of_a_cell(monitor: Monitor) -> float:
    """In memory, against a plain one. Each class has a tally, with a column for every class."""
    settings = monitor.predictions
    return (
        len(settings.classes) * (1 + len(settings.classes) / 8) or 1 + len(settings.challengers) / 2
    )


def _groups(
    ask: Ask, rows: Rows, windows: Sequence[Window], segment: str | None, refusal: str
) -> list[Sequence[Any]]:
    # With an index, each of several queries reads only its own share.
    is_shared = rows.layout.predictions.has_index_on(rows.monitor.predictions.time)
    share = ceil(len(windows) / (rows.monitor.reads.concurrency if is_shared else 1))
    share = max(share, _FEWEST_SHARED)
    queries = [_query(rows, windows[i : i + share], segment) for i in range(0, len(windows), share)]
    groups = [group for found in ask(queries) for group in found]
    if len({group[1] for group in groups}) > MAX_SEGMENT_VALUES:
        excess = f"{segment!r} has more than {MAX_SEGMENT_VALUES} values, which is the limit"
        raise InputError(refusal.format(excess))
    return groups


def _query(rows: Rows, windows: Sequence[Window], segment: str | None) -> Query:
    """Day, segment value, then the count of rows, missing ids and scores, and the scores' sums."""
    monitor, dialect, table = rows.monitor, rows.dialect, rows.layout.predictions
    alias = table.open()
    time = table.column(alias, monitor.predictions.time)
    ids = [table.column(alias, name).sql for name in monitor.predictions.id if rows.needs_ids]
    lacks_id = sa.or_(sa.false(), *(column.is_(None) for column in ids))
    value: Expression = dialect.text(table.column(alias, segment)) if segment else sa.literal("")
    score = values.score(dialect, monitor, table.column(alias, monitor.predictions.value))
    start, end = windows[0].start, windows[-1].end
    each = dialect.once(
        sa.select(
            dialect.day(time, [window.start for window in windows]).label("day"),
            value.label("segment"),
            sa.case((lacks_id, 1), else_=0).label("no_id"),
            score.label("score"),
        ).where(dialect.near(time, start, end))
    )
    # A score of 1e-200 would underflow when squared.
    square = sa.case((sa.func.abs(each.c.score) > values.SMALLEST, each.c.score * each.c.score))
    return (
        sa.select(each.c.day, each.c.segment, sa.func.count(), sa.func.sum(each.c.no_id))
        .add_columns(sa.func.count(each.c.score), sa.func.sum(each.c.score), sa.func.sum(square))
        .where(each.c.day.between(start.toordinal(), end.toordinal() - 1))
        .group_by(each.c.day, each.c.segment)
        .limit((end - start).days * MAX_SEGMENT_VALUES + 1)
    )
