"""The time axis that charts over time share, and what is marked along it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from prefect_calibration.core.tally import Floats
from prefect_calibration.core.verdicts import ALARMS, UNJUDGED, Incident, Result
from prefect_calibration.report.style import GREY, MUTED, PURPLE, RED


@dataclass(frozen=True)
class Marks:
    """What a chart marks beside its values. `changes` names each new map or model.

    Attributes:
        excluded: the first day of each such span, and the day after it.
        reference_from: the windows before this day were compared with an earlier reference.
    """

    incidents: Sequence[Incident] = ()
    changes: Sequence[tuple[date, str]] = ()
    notes: Sequence[tuple[date, str]] = ()
    excluded: Sequence[tuple[date, date]] = ()
    reference_from: date = date.min


def edges_of(results: Sequence[Result]) -> Floats:
    return _numbers([*(r.verdict.window.start for r in results), results[-1].verdict.window.end])


def middles_of(results: Sequence[Result]) -> Floats:
    edges = edges_of(results)
    return (edges[:-1] + edges[1:]) / 2


def draw_time_axis(ax: Axes, results: Sequence[Result], marks: Marks | None) -> None:
    """The time axis, unjudged windows, incidents and recalibrations."""
    edges, marks = edges_of(results), marks or Marks()
    unjudged, hatched = [], set(UNJUDGED) - {"excluded"}
    for is_unjudged, run in groupby(results, lambda result: result.verdict.status in hatched):
        windows = [result.verdict.window for result in run]
        if is_unjudged:
            unjudged.append((windows[0].start, windows[-1].end))
    _spans(ax, unjudged, 0, facecolor="none", edgecolor="#c9cfd6", hatch="////", label="Not judged")
    _spans(ax, marks.excluded, 0, facecolor=GREY, alpha=0.22, label="Excluded")
    _notes(ax, marks.notes, edges)
    end = results[-1].verdict.window.end
    incidents = [(i.opened, i.closed or end) for i in marks.incidents if i.kind in ALARMS]
    _spans(ax, incidents, 0, facecolor=RED, alpha=0.06)
    _spans(ax, incidents, 0.98, facecolor=RED, label="Incident")
    _changes(ax, marks.changes, edges)
    ax.set_xlim(edges[0], max(edges[-1], edges[0] + 4))
    locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    formats = ["%Y", "%b", "%d %b", "", "", ""]
    zeros = ["", "%Y", "%d %b", "%d %b", "", ""]
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(
        ConciseDateFormatter(locator, formats=formats, zero_formats=zeros, show_offset=False)  # type: ignore[no-untyped-call]
    )


def _changes(ax: Axes, changes: Sequence[tuple[date, str]], edges: Floats) -> None:
    """Each is a line with its name, which moves up a row where it would cover another."""
    letter, ends = (edges[-1] - edges[0]) / 42, [-np.inf] * 3
    look: dict[str, Any] = {"color": PURPLE, "parse_math": False}
    for when, name in sorted(changes):
        (x,) = _numbers([when])
        if edges[0] <= x <= edges[-1]:
            row = 0 if ends[0] <= x else ends.index(min(ends))
            ends[row] = x + letter * (len(name[:20]) + 1)
            ax.axvline(x, color=PURPLE, linewidth=1, linestyle="-.")
            place = ax.get_xaxis_transform()
            ax.annotate(name[:20], (x, 0), (3, 3 + 10 * row), place, "offset points", **look)


def _notes(ax: Axes, notes: Sequence[tuple[date, str]], edges: Floats) -> None:
    """Each is a line with its number, unless that would cover the number before."""
    room, last = (edges[-1] - edges[0]) / 25, -np.inf
    badge = {"boxstyle": "round,pad=0.22", "facecolor": "white", "edgecolor": MUTED, "lw": 0.6}
    look: dict[str, Any] = {"color": MUTED, "size": 7, "ha": "center", "va": "top", "bbox": badge}
    for number, (when, _) in enumerate(notes, 1):
        (x,) = _numbers([when])
        ax.axvline(x, color=MUTED, linewidth=0.6, zorder=0.7)
        if x - last >= room:
            ax.text(x, 0.99, str(number), transform=ax.get_xaxis_transform(), **look)
            last = x


def _spans(ax: Axes, spans: Sequence[tuple[date, date]], bottom: float, **look: Any) -> None:
    boxes = [[(a, bottom), (a, 1), (b, 1), (b, bottom)] for a, b in map(_numbers, spans)]
    if boxes:
        place = ax.get_xaxis_transform()
        ax.add_collection(
            PolyCollection(boxes, transform=place, linewidth=0, zorder=0.6, **look), autolim=False
        )


def _numbers(days: Iterable[date]) -> Floats:
    return np.asarray(date2num(list(days)), dtype=np.float64)  # type: ignore[no-untyped-call]
