"""Each window's reading, made from the cells that the tally query returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from prefect_calibration.core.readings import Profile, Reading
from prefect_calibration.core.series import EVERYONE, Series, plain_text
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.sources.columns import plain_label
from prefect_calibration.sources.rows import STATES, Rows
from prefect_calibration.sources.survey import Size
from prefect_calibration.sources.tally_query import centre_of, tally_query

MAX_LABELS = 5


def read_tallies(connection: sa.Connection, rows: Rows, batch: Sequence[Size]) -> list[Reading]:
    if not any(size.rows for size in batch):
        return [Reading(size.window, Profile(), {EVERYONE: Tally.of([], [])}) for size in batch]
    columns = _fetch(connection.execute(tally_query(rows, batch)))
    readings = []
    for size in batch:
        start, end = size.window.start.toordinal(), size.window.end.toordinal()
        inside = np.flatnonzero((columns["day"] >= start) & (columns["day"] < end))
        cells = {name: column[inside] for name, column in columns.items()}
        readings.append(_reading(rows, size, cells, centre_of(batch)))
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
    # The same cells in the same order, whatever order the database gave them in.
    order = np.lexsort((tally.total, tally.rows, tally.prediction, tally.day))
    members = {EVERYONE: order[cells["part"][order] == 0], **_segments(rows, cells, order)}
    tallies = {name: tally[at[state[at] == 0]] for name, at in members.items()}
    counts = {
        name: np.bincount(state[at].astype(int), tally.rows[at], len(STATES)).astype(int).tolist()
        for name, at in members.items()
    }
    days = []
    if rows.monitor.outcomes.missing == "no_event":
        daily = tallies[EVERYONE].merged()
        days = np.column_stack([daily.day, daily.total, daily.expected]).tolist()
    profile = Profile(
        **dict(zip(STATES, counts.pop(EVERYONE), strict=True)),
        no_id=size.no_id,
        labels=_labels(cells),
        segments={series.name: [sum(count), count[-1]] for series, count in counts.items()},
        days=days,
    )
    return Reading(size.window, profile, tallies)


def _tally(cells: dict[str, Floats], centre: float) -> Tally:
    size, lowest, highest = cells["size"], cells["lowest"], cells["highest"]
    # A mean of equal scores can be off in its last digit, which would split a tie.
    prediction = np.clip(cells["predicted"] / size, lowest, highest)
    sums = {}
    if "xx" in cells:
        offset, error = prediction - centre, cells["observed"] / size - prediction
        xx = np.where(lowest < highest, np.maximum(cells["xx"] - size * offset**2, 0), 0)
        xe = np.where(lowest < highest, cells["xe"] - size * offset * error, 0)
        ee = np.where(size > 1, np.maximum(cells["ee"] - size * error**2, 0), 0)
        sums = {"xx": xx, "xy": xx + xe, "yy": np.maximum(xx + 2 * xe + ee, 0)}
    return Tally(cells["day"].astype(np.int64), prediction, size, cells["observed"], sums)


def _segments(
    rows: Rows, cells: dict[str, NDArray[Any]], order: NDArray[np.intp]
) -> dict[Series, NDArray[np.intp]]:
    """The cells of each segment, in `order`."""
    members: dict[Series, NDArray[np.intp]] = {}
    for part, column in enumerate(rows.monitor.segments):
        at = order[cells["part"][order] == part]
        values = cells["segment"][at].tolist()
        # Values that differ only in their padding have one name.
        name_of = {value: Series.of(column, value) for value in set(values)}
        names = list(set(name_of.values()))
        place_of = {value: names.index(name) for value, name in name_of.items()}
        places = np.fromiter(map(place_of.get, values), np.int16, len(values))
        members |= {name: at[places == place] for place, name in enumerate(names)}
    return dict(sorted(members.items(), key=lambda member: member[0].name))


def _labels(cells: dict[str, NDArray[Any]]) -> list[str]:
    seen = {*cells.get("first_label", ()), *cells.get("last_label", ())} - {None}
    labels = sorted({plain_text(plain_label(label))[:40] for label in seen})
    # So many labels may be free text or identifiers, which are never kept.
    return labels if len(labels) <= MAX_LABELS else ["(many)", "(others)"]
