"""One series' tally by feature, bin and band of the score, from one scan."""

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.bins import Bins, keyed
from prefect_calibration.core.series import Series, plain_text
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.sources.bins import bins_of, chosen, parts, place_among
from prefect_calibration.sources.follow_up import ends_of, in_steps
from prefect_calibration.sources.labels import with_non_events
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.tallies import tally_of
from prefect_calibration.sources.tally_query import GROUPED_COLUMNS, cell_sums
from prefect_calibration.stats.censoring import is_out_of_reach, uncensored


class Piece(NamedTuple):
    """Consecutive windows, and the segments of one column whose rows count in them."""

    windows: Sequence[Window]
    members: Collection[Series]


def tally_bins(
    connection: sa.Connection,
    rows: Rows,
    piece: Piece,
    bins: Mapping[str, Bins],
    bands: Sequence[float],
) -> Tally:
    """The usable rows, once for each feature. The cells have the piece's first day, and the
    further columns `feature` (a place in `bins`), `bin` and `band`."""
    rows, dialect = with_non_events(connection, rows, piece.windows), rows.dialect
    span, series = Window(piece.windows[0].start, piece.windows[-1].end), next(iter(piece.members))
    joined, names = rows.during(span), {member.segment for member in piece.members}
    version = rows.monitor.predictions.version if series.model else None
    further = [
        dialect.text(rows.carried(joined, column)).label(name)
        for name, column in (("segment", series.column), ("version", version))
        if column
    ]
    within = rows.monitor.outcomes.within if "ended" in joined.c else None
    if within:
        further += [
            in_steps(dialect, joined, within).label("ended"),
            joined.c.censored.label("censored"),
        ]
    kept = [column for column in joined.c if column.name.startswith(GROUPED_COLUMNS)]
    band = place_among(joined.c.prediction, bands).label("band")
    wanted = [joined.c.state == 0]
    if series.column and (others := _other_values(connection, rows, span, series.column, names)):
        wanted.append(further[0].element.is_(None) | further[0].element.not_in(others))
    usable = dialect.once(
        sa.select(*bins_of(rows, joined, bins), band, *further, *kept).where(*wanted)
    )
    feature, columns = parts("feature", len(bins)), list(usable.c)
    place = chosen(feature, columns[: len(bins)]).label("bin")
    crossed = sa.select(feature, place, *columns[len(bins) :])
    each = crossed.join_from(usable, feature.table, sa.true()).subquery()
    keys, centre = list(each.c)[: 3 + len(further)], bands[len(bands) // 2]
    query = sa.select(*keys, *cell_sums(rows, each, centre)).group_by(*keys)
    cells = rows.dialect.arrays(connection, query, ("segment", "version"))

    counts = np.ones(len(cells["bin"]), dtype=bool)
    if series.column:
        counts &= np.isin([Series.of(series.column, x).segment for x in cells["segment"]], [*names])
    if version:
        counts &= np.isin([plain_text(value) for value in cells["version"]], [str(series.model)])
    cells["day"] = np.full(len(counts), span.start.toordinal())
    return Tally.sum(
        _merged({name: column[at] for name, column in cells.items()}, centre, within)
        for number in range(len(bins))
        if (at := counts & (cells["feature"] == number)).any()
    )


def _other_values(
    connection: sa.Connection, rows: Rows, span: Window, column: str, names: Collection[str]
) -> list[str]:
    """The column's values that belong to none of the segments `names`, so need not be summed."""
    table = rows.layout.predictions
    alias = table.open()
    time = table.column(alias, rows.monitor.predictions.time)
    query = sa.select(rows.dialect.text(table.column(alias, column))).distinct()
    found = connection.scalars(query.where(rows.dialect.during(time, span.start, span.end)))
    return [value for value in found if value and Series.of(column, value).segment not in names]


def _merged(cells: dict[str, Floats], centre: float, within: timedelta | None) -> Tally:
    """The cells of one feature, weighted for censoring as a window's are."""
    tally = tally_of(cells, centre)
    if within:
        ended, is_censored = ends_of(cells, within)
        if is_out_of_reach(ended, is_censored):
            return tally[:0]
        tally = uncensored(tally, ended, is_censored)
    return keyed(tally, **{name: cells[name] for name in ("feature", "bin", "band")})
