"""How much the rows of one person go together. The database sums over people, and names none."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from math import ceil

import sqlalchemy as sa

from prefect_calibration.core.readings import Reading
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import Expression, Typed, as_double
from prefect_calibration.sources.aggregate import Aggregate, Joined, indexed, integer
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
        {int(start): [float(x or 0) for x in sums] for start, *sums in query.rows(connection)}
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


def _errors(rows: Rows, windows: Sequence[Window]) -> Aggregate:
    """Sum, for each window, the squares and products of the errors e and of e times the score x.

    The first three add up each person's rows before squaring, and the last three go row by row.
    """
    joined = Joined(rows, windows)
    people = indexed(
        "person", (joined.column(name).sql for name in rows.monitor.predictions.people)
    )
    prediction, added = as_double(joined.c.prediction), rows.sums(joined.table)
    error = added["total"] - prediction * added.get("weight", added.get("rows", 1))
    if "censored" in joined.c:
        error *= 1 - joined.c.censored
    line = rows.monitor.family.link.line(prediction, rows.dialect.maths)
    each = joined.select(
        {"start": _start(rows, joined.time, windows), "e": error, "x": line, **people},
        joined.is_usable,
        *(column.is_not(None) for column in people.values()),
    )
    e, ex = each.c.e, each.c.e * each.c.x
    sums = indexed("sum", map(sa.func.sum, (e, ex, e * e, e * ex, ex * ex)))
    person = each.group(["start"], sums, by=[*people])
    e, ex, *by_row = person.columns("sum_").values()
    products = e * e, e * ex, ex * ex, *by_row
    return person.group(["start"], indexed("total", map(sa.func.sum, products)))


def _design_effects(*sums: float) -> tuple[float, float]:
    """The cluster-robust variances of level and slope over those of independent rows, less 1."""
    by_person, by_row = sums[:3], sums[3:]
    if by_row[0] <= 0:
        return 0.0, 0.0
    centre = by_row[1] / by_row[0]
    slope, alone = (xx - 2 * centre * x + centre**2 * one for one, x, xx in (by_person, by_row))
    is_spread = alone > 1e-9 * by_row[2]
    return max(by_person[0] / by_row[0] - 1, 0), max(slope / alone - 1, 0) if is_spread else 0.0


def _gaps(rows: Rows, windows: Sequence[Window]) -> Aggregate:
    """For each window: its scores, how many follow another within the horizon, and the sum of those
    gaps, in days and in horizons."""
    settings, outcomes, dialect = rows.monitor.predictions, rows.monitor.outcomes, rows.dialect
    horizon = (outcomes.within or max(outcomes.delay, timedelta(days=1))) / timedelta(days=1)
    span = Window(windows[0].start - timedelta(days=ceil(horizon)), windows[-1].end)
    if settings.repeats in (None, "all"):
        # Every score counts, so the earlier ones need not be joined to their outcomes.
        table = rows.layout.predictions
        source = Aggregate(dialect, alias := table.open())
        time, *people = (table.column(alias, name) for name in (settings.time, *settings.people))
        counts = dialect.during(time, span.start, span.end)
    else:
        source = joined = Joined(rows, [span])
        time, people = joined.time, [joined.column(name) for name in settings.people]
        counts = joined.is_usable
    keys, moment = [column.sql for column in people], as_double(dialect.milliseconds(time))
    earlier = sa.func.lag(moment).over(partition_by=keys, order_by=moment)
    # Scores from before the first window are there only to be the earlier ones.
    start = _start(rows, time, [span, *windows])
    columns = {"start": start, "gap": (moment - earlier) / DAY}
    scores = source.select(columns, counts, *(key.is_not(None) for key in keys))
    gap = sa.case((scores.c.gap < horizon, scores.c.gap))
    sums = sa.func.count(), sa.func.count(gap), sa.func.sum(gap), sa.func.sum(gap / horizon)
    return scores.group(["start"], indexed("sum", sums))


def _overlap(scores: float, repeated: float, days: float, horizons: float) -> tuple[float, float]:
    """How often a stretch of time at risk is counted again, and the mean gap in days."""
    return scores / max(scores - repeated + horizons, 1) - 1, days / max(repeated, 1)


def _start(rows: Rows, time: Typed, windows: Sequence[Window]) -> Expression:
    starts = [(w.start, integer(w.start.toordinal())) for w in windows]
    start: Expression = rows.dialect.by_day(time, starts)
    return start
