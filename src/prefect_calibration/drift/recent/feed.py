"""Predictions that stop, thin out or go bad, found within days."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from itertools import groupby, pairwise, takewhile
from math import sqrt
from statistics import median, median_low
from typing import NamedTuple

from prefect_calibration.core.days import Day
from prefect_calibration.core.faults import STEADY_VOLUME
from prefect_calibration.core.series import ALL, EVERYONE, LEAST_GROUP, Series
from prefect_calibration.core.verdicts import IncidentKind
from prefect_calibration.core.windows import is_same_season
from prefect_calibration.drift.recent.scene import Scene
from prefect_calibration.drift.silence import LEAST_MISSED
from prefect_calibration.text.figures import day as day_name

USUAL_DAYS = 56
_THIN_DAYS = 3
"""Two can be Christmas."""
_LOOK_BACKS = (1, 2, 3, 7, 14, 28)
_ROWS_TO_CLEAR = 300

Describe = Callable[[Mapping[str, int], int], Sequence[str]]
"""Sentences on the bad rows, by reason, among so many predictions."""


class FeedFault(NamedTuple):
    since: date
    problems: Sequence[str]


def is_batched(days: Sequence[Day], name: str = ALL) -> bool:
    """Whether it is scored so rarely that one day's rows must suffice."""
    scored = [day.day for day in days if day.size(name)]
    return len(scored) > 1 and median((b - a).days for a, b in pairwise(scored)) > 3


def look_at_silence(scene: Scene, reference: Sequence[Day]) -> None:
    open_ones = scene.open_ones("no_data")
    for name, incident in open_ones.items():
        again = (day.day for day in scene.days if day.day >= incident.since and day.size(name))
        if first := next(again, None):
            ending = f"Predictions are arriving again, as of {day_name(first)}."
            scene.end(incident, ending, "recovered")
        elif scene.last < incident.since:
            scene.end(incident, "The predictions were only loaded late.", "recovered")
    for series in scene.series:
        if series.name in open_ones or series.whole != EVERYONE:
            continue
        # A segment's silence is its own only while other rows arrive.
        days = [
            day
            for day in scene.days
            if series.is_whole or day.size()
            if (cut := scene.cut(series, day.day)) is None or cut.rest
        ]
        missed = _missed(days, series.name, reference)
        if not missed or _is_known(scene, "no_data", series, min(missed)):
            continue
        summary = (
            f"Predictions have stopped: there are none from {day_name(min(missed))} on, where the "
            f"weeks before suggest about {sum(missed.values()):,} by the end of "
            f"{day_name(scene.last)}."
        )
        if scene.monitor.predictions.delay is None and series.is_whole:
            summary += " If they are only loaded late, set predictions.delay."
        figures = {"rows": 0, "expected_rows": sum(missed.values())}
        scene.open("no_data", series, "daily_volume", min(missed), summary, **figures)


def _missed(days: Sequence[Day], name: str, reference: Sequence[Day]) -> dict[date, int]:
    """The rows that were due on each of the latest days, if their absence is more than a pause."""
    scored = [place for place, day in enumerate(days) if day.size(name)]
    if not scored or scored[-1] == len(days) - 1:
        return {}
    before = days[scored[0] : scored[-1] + 1]
    usual = [
        median_low([d.size(name) for d in before[-USUAL_DAYS:] if d.day.weekday() == at] or [0])
        for at in range(7)
    ]

    def pauses(known: Sequence[Day]) -> list[list[Day]]:
        due = (day for day in known if usual[day.day.weekday()])
        return [list(run) for has, run in groupby(due, lambda d: d.size(name) > 0) if not has]

    has_seasons = len(reference) >= 364
    closed = [d.day for run in pauses(reference) if has_seasons and len(run) > 2 for d in run]
    missed = {
        day.day: usual[day.day.weekday()]
        for day in days[scored[-1] + 1 :]
        if usual[day.day.weekday()] and not any(is_same_season(day.day, each) for each in closed)
    }
    # The longest pause may have been an outage. A model that rests at all has holidays.
    lengths = sorted(map(len, pauses(before)))
    patience = max([3 if lengths or not all(usual) else 2, *(n + 1 for n in lengths[:-1])])
    return missed if len(missed) >= patience and sum(missed.values()) >= LEAST_MISSED else {}


def _is_known(scene: Scene, kind: IncidentKind, series: Series, since: date) -> bool:
    """Whether the mature windows have an incident open for the same stretch."""
    return series.name in scene.open_ones(kind, recent=False) and since <= scene.mature_before


def look_at_quality(scene: Scene, describe: Describe, suite: Mapping[str, FeedFault]) -> None:
    """`suite` has the series that fail the user's suite on the latest days."""
    served = [series for series in scene.series if series.whole == EVERYONE]
    faults = {
        series: fault
        for series in served
        if (
            fault := _bad_rows(scene, series, describe)
            or _thin(scene, series)
            or (None if scene.cut(series, scene.last) else suite.get(series.name))
        )
    }
    open_ones = scene.open_ones("bad_data")
    for series in served:
        incident = open_ones.get(series.name)
        if incident and series not in faults and _is_clear(scene, series):
            ending = f"The data passes the quality checks again, as of {day_name(scene.last)}."
            scene.end(incident, ending, "recovered")
    for series in _to_blame(scene, faults):
        since, problems = faults[series]
        if series.name not in open_ones and not _is_known(scene, "bad_data", series, since):
            headline = f"Since {day_name(since)} the predictions have failed the quality checks."
            summary = " ".join([headline, *problems])
            scene.open("bad_data", series, "daily_quality", since, summary, problems=list(problems))


def _to_blame(scene: Scene, faults: Mapping[Series, FeedFault]) -> list[Series]:
    """The segments of the column that confines the fault best, or else all cases together."""
    if ALL in scene.open_ones("bad_data") or not faults:
        return []
    since = min(fault.since for fault in faults.values())
    days = [day for day in scene.days if day.day >= since]
    by_column: dict[str | None, list[Series]] = {}
    for series in faults:
        by_column.setdefault(series.column, []).append(series)

    def share(group: Sequence[Series]) -> float:
        rows = sum(day.size(each.name) for day in scene.days for each in group)
        return rows / max(sum(day.size() for day in scene.days), 1)

    def confines(group: Sequence[Series]) -> bool:
        rows = sum(day.size() - sum(day.size(each.name) for each in group) for day in days)
        bad = sum(day.bad() - sum(day.bad(each.name) for each in group) for day in days)
        allowed = rows * scene.monitor.quality.max_bad_rows
        return share(group) < 0.9 and bad <= allowed + 2 * sqrt(allowed)

    groups = [group for column, group in by_column.items() if column and confines(group)]
    if groups:
        return min(groups, key=share)
    # While a segment is silent or faulty, all cases together only repeat that.
    is_echo = not any(day.bad() for day in days) and scene.open_ones("no_data")
    return [EVERYONE] if EVERYONE in faults and not is_echo else []


def _bad_rows(scene: Scene, series: Series, describe: Describe) -> FeedFault | None:
    name, allowed = series.name, scene.monitor.quality.max_bad_rows
    start = scene.last_ending("bad_data", name)
    days = [day for day in scene.days_of(series) if day.size(name) and day.day > start]

    def is_over(day: Day) -> bool:
        return day.bad(name) > allowed * day.size(name)

    if not (days and is_over(days[-1])):
        return None
    least = 1 if is_batched(scene.days, name) else 2
    for length in _LOOK_BACKS:
        latest = days[-length:]
        rows, bad = (sum(count(day, name) for day in latest) for count in (Day.size, Day.bad))
        is_sure = bad > rows * allowed + 4 * sqrt(rows * allowed) + 2 and rows >= LEAST_GROUP
        if is_sure and sum(map(is_over, latest)) >= least:
            since = min(next(filter(is_over, latest)).day, _run_start(days, is_over))
            faulty = [day for day in days if day.day >= since]
            counts = sum((Counter(day.faults.get(name, {})) for day in faulty), Counter[str]())
            return FeedFault(since, describe(counts, sum(day.size(name) for day in faulty)))
    return None


def _run_start(days: Sequence[Day], holds: Callable[[Day], bool]) -> date:
    return list(takewhile(holds, reversed(days)))[-1].day


def _is_clear(scene: Scene, series: Series) -> bool:
    """A small day can be free of bad rows by luck, so it takes enough rows or a week."""
    rows = bad = 0
    scored = [day for day in scene.days_of(series) if day.size(series.name)]
    for day in reversed(scored[-7:]):
        rows, bad = rows + day.size(series.name), bad + day.bad(series.name)
        if rows >= _ROWS_TO_CLEAR:
            break
    return rows > 0 and bad <= rows * scene.monitor.quality.max_bad_rows


def _thin(scene: Scene, series: Series) -> FeedFault | None:
    """Against the same weekday of the last five weeks, so a lasting drop becomes the new normal."""
    sizes = {day.day.toordinal(): day.size(series.name) for day in scene.days_of(series)}
    thin: list[tuple[int, int, float]] = []
    for day in sorted(sizes, reverse=True):
        usual = median([sizes[at] for at in range(day - 35, day, 7) if at in sizes] or [0])
        if usual < STEADY_VOLUME and day > max(sizes) - 7 * _THIN_DAYS:
            continue
        if sizes[day] >= usual * scene.monitor.quality.min_volume:
            break
        thin.append((day, sizes[day], usual))
    # Days without any rows are a silence.
    if sum(rows > 0 for _, rows, _ in thin) < _THIN_DAYS or not thin[0][1]:
        return None
    _, rows, usual = map(sum, zip(*thin, strict=True))
    reason = (
        f"quality.min_volume: {rows:,} predictions where about {usual:,.0f} are usual. Check that "
        "the table is fully loaded, or set predictions.delay if its rows come late."
    )
    return FeedFault(date.fromordinal(thin[-1][0]), [reason])
