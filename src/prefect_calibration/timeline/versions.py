"""Works out when each version of a model was in use."""

from collections.abc import Iterable, Sequence
from datetime import date
from itertools import pairwise
from typing import NamedTuple

from prefect_calibration.core.series import LEAST_GROUP
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.verdicts import Verdict
from prefect_calibration.core.windows import Window


class Usage(NamedTuple):
    """A version's rows in one window of a segment, and the rows of all versions.

    Attributes:
        is_sound: The window passed the quality checks. A partial load replaces no version.
        is_ruled_out: The version has already been replaced in all segments together.
    """

    start: date
    rows: int
    total: int
    is_sound: bool = True
    is_ruled_out: bool = False


def spans_in_use(usage: Iterable[Usage]) -> list[Window]:
    """Return the spans in which a version was in use. One that goes on ends at `date.max`.

    A version comes into use once it has scored ten rows, so that a rare label is never named. It is
    replaced once other versions have scored the rows that it would have been expected to score.

    >>> days = [date(2025, 1, day) for day in range(1, 7)]
    >>> found = spans_in_use(map(Usage, days, [90, 0, 40, 1, 0, 80], [90, 0, 90, 90, 90, 90]))
    >>> [(each.start.day, each.end.day) for each in found]
    [(1, 4), (6, 31)]
    """
    found: list[Window] = []
    usual_share = missed = ever = 0.0
    for start, rows, total, is_sound, is_ruled_out in usage:
        is_open = bool(found) and found[-1].end == date.max
        stragglers = min(LEAST_GROUP, TUNING.straggler_share * usual_share * total)
        ever += rows
        if rows > 0 and rows >= stragglers and ever >= LEAST_GROUP and not is_ruled_out:
            if not is_open:
                found.append(Window(start, date.max))
                usual_share = 0.0
            usual_share, missed = max(usual_share, rows / total), 0.0
        elif is_open:
            missed += (usual_share * total - rows) * is_sound
            if is_ruled_out or missed >= TUNING.min_missed_rows:
                found[-1] = Window(found[-1].start, start)
    return found


def is_in_use(spans: Iterable[Window], day: date) -> bool:
    return any(day in span for span in spans)


def version_arrivals(served: Sequence[Verdict]) -> list[tuple[date, str]]:
    """Return the window in which each version arrived or came back, from the verdicts on `all`."""
    known = [
        (each.window.start, each.evidence.versions) for each in served if each.evidence.versions
    ]
    return [
        (day, name)
        for (_, before), (day, now) in pairwise(known)
        for name in now
        if name not in before
    ]
