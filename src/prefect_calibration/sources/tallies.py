"""Each window's reading, made from the cells that the tally query returns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from prefect_calibration.core.faults import (
    LEFT_OUT,
    PASSED_OVER,
    ROW_STATES,
    are_classes,
    at_stake,
)
from prefect_calibration.core.readings import Profile, Reading
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, Series, places_by, plain_text
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.dialects.standard import Arrays
from prefect_calibration.sources import classes
from prefect_calibration.sources.follow_up import ends_of
from prefect_calibration.sources.labels import label_digest
from prefect_calibration.sources.people import noting
from prefect_calibration.sources.rows import NonEvent, Rows
from prefect_calibration.sources.survey import Size
from prefect_calibration.sources.tally_query import centre_of, tally_query
from prefect_calibration.sources.versions import without_rare_versions
from prefect_calibration.stats.censoring import is_out_of_reach, uncensored
from prefect_calibration.stats.repeats import Repeats


def read_cells(connection: sa.Connection, rows: Rows, batch: Sequence[Size]) -> Arrays:
    if not any(size.rows for size in batch):
        return {}
    cells = tally_query(rows, batch).arrays(connection, "segment", "version")
    return without_rare_versions(connection, rows, cells)


def readings_of(rows: Rows, batch: Sequence[Size], columns: Arrays) -> tuple[list[Reading], bool]:
    """Also returns whether each window's join gave as many rows as the survey counted."""
    if not columns:
        return [
            Reading(size.window, Profile(), {EVERYONE: Tally.of([], [])}) for size in batch
        ], True
    if classes.CODE in columns:
        columns = classes.own_cells(rows.monitor, columns)
    readings, adds_up = [], True
    for size in batch:
        start, end = size.window.start.toordinal(), size.window.end.toordinal()
        inside = np.flatnonzero((columns["day"] >= start) & (columns["day"] < end))
        cells = {name: column[inside] for name, column in columns.items()}
        adds_up &= cells["size"][cells["part"] == 0].sum() + size.no_id == size.rows
        chosen = cells["state"] != ROW_STATES.index(PASSED_OVER)
        passed_over = int(cells["size"][~chosen & (cells["part"] == 0)].sum())
        cells = {name: column[chosen] for name, column in cells.items()}
        reading = _reading(rows, size, cells, centre_of(batch))
        reading = replace(reading, profile=replace(reading.profile, passed_over=passed_over))
        if rows.monitor.predictions.repeats in ("last", "highest"):
            reading = noting(reading, Repeats(passed_over=passed_over / max(size.rows, 1)))
        readings.append(reading)
    return readings, bool(adds_up)


def _reading(rows: Rows, size: Size, cells: dict[str, NDArray[Any]], centre: float) -> Reading:
    tally, state = tally_of(cells, centre), cells["state"]
    # The same cells in the same order, whatever order the database gave them in.
    order = np.lexsort((tally.total, tally.rows, tally.prediction, tally.day))
    members = {EVERYONE: order[cells["part"][order] == 0], **_segments(rows, cells, order)}
    members |= _versions(cells, members)
    tallies = {name: tally[at[state[at] == 0]] for name, at in members.items()}
    out_of_reach = {}
    if (within := rows.monitor.outcomes.within) and "ended" in cells:
        ends, are_censored = ends_of(cells, within)
        for series, at in members.items():
            usable = at[state[at] == 0]
            ended, is_censored = ends[usable], are_censored[usable]
            if is_out_of_reach(ended, is_censored):
                out_of_reach[series.name] = int(tally.rows[usable][is_censored].sum())
                tallies[series] = Tally.of([], [])
            elif len(usable):
                weighted = uncensored(tallies[series], ended, is_censored)
                tallies[series] = weighted.merged(weighted.prediction)
    counts = {
        series: {
            ROW_STATES[place]: int(count)
            for place, count in enumerate(np.bincount(state[at].astype(int), tally.rows[at]))
            if count
        }
        for series, at in members.items()
    }
    whole, scores = counts.pop(EVERYONE), tallies[EVERYONE]
    has_events = rows.monitor.family.has_events
    stakes = {
        series.name: at_stake(
            state[at], tally.rows[at], tally.events[at], size.no_id * (series == EVERYONE)
        )
        for series, at in members.items()
        if rows.monitor.family.sides and (size.no_id or state[at].any())
    }
    faults = {
        series.name: {why: n for why, n in count.items() if why in LEFT_OUT}
        for series, count in counts.items()
    }
    label = rows.non_events.get(size.window.start, NonEvent()).label
    days = []
    if rows.monitor.outcomes.missing == "no_event":
        daily = tallies[EVERYONE].merged()
        per_weight = daily.rows.sum() / (daily.weight.sum() or 1)
        # An amount does not say how many rows should have one, so a low share stands in.
        due = (
            daily.expected * per_weight
            if has_events
            else np.minimum(daily.expected, daily.rows / 100)
        )
        days = np.column_stack([daily.day, daily.events, due]).tolist()
    profile = Profile(
        **whole,  # type: ignore[arg-type]
        no_id=size.no_id,
        labels=[] if label is None else [label_digest(label)],
        segments={s.name: [sum(n.values()), n.get("no_outcome", 0)] for s, n in counts.items()},
        days=days,
        out_of_reach=out_of_reach,
        segment_faults={name: count for name, count in faults.items() if count},
        at_stake={name: stake for name, stake in stakes.items() if stake[0]},
        are_classes=has_events
        and whole.get("usable", 0) >= LEAST_GROUP
        and are_classes(scores.prediction),
    )
    return Reading(size.window, profile, tallies)


def tally_of(cells: dict[str, Floats], centre: float) -> Tally:
    sums = {name[4:]: column for name, column in cells.items() if name.startswith("sum_")}
    rows, total = sums.pop("rows", cells["size"]), sums.pop("total")
    size, lowest = sums.get("weight", rows), cells["lowest"]
    prediction, highest = lowest, cells.get("highest", lowest)
    if "predicted" in cells:
        # A mean of equal scores can be off in its last digit, which would split a tie.
        prediction = np.clip(cells["predicted"] / size, lowest, highest)
    if "xx" in cells:
        offset, error = prediction - centre, total / size - prediction
        xx = np.where(lowest < highest, np.maximum(cells["xx"] - size * offset**2, 0), 0)
        xe = np.where(lowest < highest, cells["xe"] - size * offset * error, 0)
        ee = np.where(rows > 1, np.maximum(cells["ee"] - size * error**2, 0), 0)
        sums |= {"xx": xx, "xy": xx + xe, "yy": np.maximum(xx + 2 * xe + ee, 0)}
    return Tally(cells["day"].astype(np.int64), prediction, rows, total, sums)


def _versions(
    cells: dict[str, NDArray[Any]], members: dict[Series, NDArray[np.intp]]
) -> dict[Series, NDArray[np.intp]]:
    """Each version's part of the cells of each series."""
    if "version" not in cells:
        return {}
    versions = cells["version"]
    return {
        replace(series, model=name): at[places]
        for series, at in members.items()
        for name, places in sorted(places_by(versions[at].tolist(), plain_text).items())
    }


def _segments(
    rows: Rows, cells: dict[str, NDArray[Any]], order: NDArray[np.intp]
) -> dict[Series, NDArray[np.intp]]:
    """The cells of each segment, in `order`."""
    members: dict[Series, NDArray[np.intp]] = {}
    for part, column in enumerate(rows.monitor.segments):
        at = order[cells["part"][order] == part]
        segments = rows.names.split(column, cells["segment"][at].tolist())
        members |= {series: at[places] for series, places in segments.items()}
    return dict(sorted(members.items(), key=lambda member: member[0].name))
