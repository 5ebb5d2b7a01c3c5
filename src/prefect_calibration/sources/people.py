"""How much the rows of one person go together. The database sums over people, and names none."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from math import ceil
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.readings import Reading
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import Expression, Typed, as_double
from prefect_calibration.sources.follow_up import DAY
from prefect_calibration.sources.rows import Rows
from prefect_calibration.stats.repeats import Repeats

_DIGITS = 3
"""Few enough that the order in which a database adds makes no new revision."""


def with_repeats(connection: sa.Connection, rows: Rows, batch: Sequence[Reading]) -> list[Reading]:
    """Consecutive readings, whose tallies say how their people repeat. A segment's people are
    taken to repeat as everyone does."""
    if not (rows.monitor.predictions.people and any(each.profile.usable for each in batch)):
        return list(batch)
    windows = [reading.window for reading in batch]
    within, across = (
        {int(start): [float(x or 0) for x in sums] for start, *sums in connection.execute(query)}
        for query in (_errors(rows, windows), _gaps(rows, windows))
    )

    def repeats(start: int) -> Repeats:
        if not (start in within and start in across):
            return Repeats()
        figures = *_design_effects(*within[start]), *_overlap(*across[start])
        return Repeats(*(round(figure, _DIGITS) for figure in figures))

    return [noting(reading, repeats(reading.window.start.toordinal())) for reading in batch]


def noting(reading: Reading, repeats: Repeats) -> Reading:
    tallies = {series: repeats.added_to(tally) for series, tally in reading.tallies.items()}
    return replace(reading, tallies=tallies)


def _errors(rows: Rows, windows: Sequence[Window]) -> "sa.Select[*tuple[Any, ...]]":
    """For each window, the squares and products of errors e and of e times the score x: first with
    each person's rows added up, then row by row."""
    joined = rows.during(Window(windows[0].start, windows[-1].end))
    people = [rows.carried(joined, name).sql for name in rows.monitor.predictions.people]
    prediction = as_double(joined.c.prediction)
    added = rows.sums(joined)
    error = added["total"] - prediction * added.get("weight", added.get("rows", 1))
    if "censored" in joined.c:
        error *= 1 - joined.c.censored
    each = rows.dialect.once(
        sa.select(
            _start(rows, rows.time(joined), windows).label("start"),
            error.label("e"),
            rows.monitor.family.link.line(prediction, rows.dialect.maths).label("x"),
            *(column.label(f"person_{i}") for i, column in enumerate(people)),
        ).where(joined.c.state == 0, *(column.is_not(None) for column in people))
    )
    e, ex = each.c.e, each.c.e * each.c.x
    sums = (sa.func.sum(x).label(f"sum_{i}") for i, x in enumerate((e, ex, e * e, e * ex, ex * ex)))
    person = sa.select(each.c.start, *sums).group_by(each.c.start, *each.c[3:]).subquery()
    start, e, ex, *by_row = person.c
    products = e * e, e * ex, ex * ex, *by_row
    return sa.select(start, *map(sa.func.sum, products)).group_by(start)


def _design_effects(*sums: float) -> tuple[float, float]:
    """The cluster-robust variances of level and slope over those of independent rows, less 1."""
    by_person, by_row = sums[:3], sums[3:]
    if by_row[0] <= 0:
        return 0.0, 0.0
    centre = by_row[1] / by_row[0]
    slope, alone = (xx - 2 * centre * x + centre**2 * one for one, x, xx in (by_person, by_row))
    is_spread = alone > 1e-9 * by_row[2]
    return max(by_person[0] / by_row[0] - 1, 0), max(slope / alone - 1, 0) if is_spread else 0.0


def _gaps(rows: Rows, windows: Sequence[Window]) -> "sa.Select[*tuple[Any, ...]]":
    """For each window: its scores, how many follow another within the horizon, and the sum of those
    gaps, in days and in horizons."""
    settings, outcomes, dialect = rows.monitor.predictions, rows.monitor.outcomes, rows.dialect
    horizon = (outcomes.within or max(outcomes.delay, timedelta(days=1))) / timedelta(days=1)
    span = Window(windows[0].start - timedelta(days=ceil(horizon)), windows[-1].end)
    if settings.repeats in (None, "all"):
        # Every score counts, so the earlier ones need not be joined to their outcomes.
        table = rows.layout.predictions
        alias = table.open()
        time, *people = (table.column(alias, name) for name in (settings.time, *settings.people))
        counts = dialect.during(time, span.start, span.end)
    else:
        joined = rows.during(span)
        time, people = rows.time(joined), [rows.carried(joined, name) for name in settings.people]
        counts = joined.c.state == 0
    keys, moment = [column.sql for column in people], as_double(dialect.milliseconds(time))
    earlier = sa.func.lag(moment).over(partition_by=keys, order_by=moment)
    # Scores from before the first window are there only to be the earlier ones.
    start = _start(rows, time, [span, *windows])
    each = sa.select(start.label("start"), ((moment - earlier) / DAY).label("gap"))
    scores = each.where(counts, *(key.is_not(None) for key in keys)).subquery()
    gap = sa.case((scores.c.gap < horizon, scores.c.gap))
    sums = sa.func.count(), sa.func.count(gap), sa.func.sum(gap), sa.func.sum(gap / horizon)
    return sa.select(scores.c.start, *sums).group_by(scores.c.start)


def _overlap(scores: float, repeated: float, days: float, horizons: float) -> tuple[float, float]:
    """How often a stretch of time at risk is counted again, and the mean gap in days."""
    return scores / max(scores - repeated + horizons, 1) - 1, days / max(repeated, 1)


def _start(rows: Rows, time: Typed, windows: Sequence[Window]) -> Expression:
    starts = [(w.start, sa.literal_column(str(w.start.toordinal()), sa.Integer)) for w in windows]
    start: Expression = rows.dialect.by_day(time, starts)
    return start
