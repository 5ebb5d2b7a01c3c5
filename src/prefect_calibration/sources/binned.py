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
from prefect_calibration.sources.aggregate import Joined
from prefect_calibration.sources.bins import bins_of, place_among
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
    rows, series = with_non_events(connection, rows, piece.windows), next(iter(piece.members))
    joined, members = Joined(rows, piece.windows), {member.segment for member in piece.members}
    keys, wanted = {"band": place_among(joined.c.prediction, bands)}, [joined.is_usable]
    if column := series.column:
        keys["segment"] = value = joined.text(column)
        if others := _other_values(connection, rows, joined.span, column, members):
            wanted.append(value.is_(None) | value.not_in(others))
    if series.model and (version := rows.monitor.predictions.version):
        keys["version"] = joined.text(version)
    if within := rows.monitor.outcomes.within if "ended" in joined.c else None:
        keys |= {
            "ended": in_steps(rows.dialect, joined.table, within),
            "censored": joined.c.censored,
        }
    each = joined.select(bins_of(joined, bins) | keys | joined.columns(*GROUPED_COLUMNS), *wanted)
    each, centre = (
        each.stack("feature", bin=[*each.columns("bin_").values()]),
        bands[len(bands) // 2],
    )
    query = each.group(["feature", "bin", *keys], cell_sums(rows, each.table, centre))
    cells = query.arrays(connection, "segment", "version")

    counts = np.ones(len(cells["bin"]), dtype=bool)
    if column:
        found = (rows.names.of(column, value).segment in members for value in cells["segment"])
        counts &= np.fromiter(found, bool)
    if "version" in cells:
        counts &= np.fromiter((plain_text(each) == series.model for each in cells["version"]), bool)
    cells["day"] = np.full(len(counts), joined.span.start.toordinal())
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
    return [value for value in found if value and rows.names.of(column, value).segment not in names]


def _merged(cells: dict[str, Floats], centre: float, within: timedelta | None) -> Tally:
    """The cells of one feature, weighted for censoring as a window's are."""
    tally = tally_of(cells, centre)
    if within:
        ended, is_censored = ends_of(cells, within)
        if is_out_of_reach(ended, is_censored):
            return tally[:0]
        tally = uncensored(tally, ended, is_censored)
    return keyed(tally, **{name: cells[name] for name in ("feature", "bin", "band")})
