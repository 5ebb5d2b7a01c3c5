"""One series' tally by feature, bin and band of the score, from one scan."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.bins import Bins
from prefect_calibration.core.series import Series, plain_text
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.sources.bins import bins_of, chosen, parts, place_among
from prefect_calibration.sources.labels import with_non_events
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.tallies import fetch_cells, tally_of
from prefect_calibration.sources.tally_query import GROUPED_COLUMNS, cell_sums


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
    joined = rows.during(span)
    version = rows.monitor.predictions.version if series.model else None
    texts = [
        dialect.text(rows.carried(joined, column)).label(name)
        for name, column in (("segment", series.column), ("version", version))
        if column
    ]
    kept = [column for column in joined.c if column.name.startswith(GROUPED_COLUMNS)]
    band = place_among(joined.c.prediction, bands).label("band")
    usable = dialect.once(
        sa.select(*bins_of(rows, joined, bins), band, *texts, *kept).where(joined.c.state == 0)
    )
    feature, columns = parts("feature", len(bins)), list(usable.c)
    place = chosen(feature, columns[: len(bins)]).label("bin")
    crossed = sa.select(feature, place, *columns[len(bins) :])
    each = crossed.join_from(usable, feature.table, sa.true()).subquery()
    keys, centre = list(each.c)[: 3 + len(texts)], bands[len(bands) // 2]
    query = sa.select(*keys, *cell_sums(rows, each, centre)).group_by(*keys)
    cells = fetch_cells(connection.execute(query))

    counts = np.ones(len(cells["bin"]), dtype=bool)
    if series.column:
        names = {member.segment for member in piece.members}
        counts &= [Series.of(series.column, value).segment in names for value in cells["segment"]]
    if version:
        counts &= [plain_text(value) == series.model for value in cells["version"]]
    order = np.lexsort((cells["size"], cells["band"], cells["bin"], cells["feature"]))
    cells = {name: column[order[counts[order]]] for name, column in cells.items()}
    tally = tally_of({**cells, "day": np.full(counts.sum(), span.start.toordinal())}, centre)
    places = {name: cells[name] for name in ("feature", "bin", "band")}
    return replace(tally, sums={**tally.sums, **places})
