"""When each version of a model was in use, and what the scores that were served come to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from itertools import pairwise
from typing import NamedTuple

from prefect_calibration.core.series import LEAST_GROUP
from prefect_calibration.core.verdicts import ALARMS, Verdict
from prefect_calibration.drift.silence import LEAST_MISSED
from prefect_calibration.text.labels import STATUSES, in_sentence

STRAGGLERS = 0.05
"""Of the rows that a version's share would give it. A few retried calls do not keep it in use."""


class Spell(NamedTuple):
    """The windows in which a version was in use. It was found replaced in the one from `end`."""

    start: date
    end: date = date.max

    def holds(self, day: date) -> bool:
        return self.start <= day < self.end


class Share(NamedTuple):
    """A version's rows in one window of a segment, and those of all versions.

    Attributes:
        is_sound: the window passed the gate. A load that stopped half way replaces nothing.
        is_ruled_out: the version has been replaced in all segments together.
    """

    start: date
    rows: int
    total: int
    is_sound: bool = True
    is_ruled_out: bool = False


def spells(shares: Iterable[Share]) -> list[Spell]:
    """A version is replaced once others have scored `LEAST_MISSED` rows that it would have had.

    It is not in use, and so not named, until it has itself scored `LEAST_GROUP`.

    >>> days = [date(2025, 1, day) for day in range(1, 7)]
    >>> found = spells(map(Share, days, [90, 0, 40, 1, 0, 80], [90, 0, 90, 90, 90, 90]))
    >>> [(each.start.day, each.end.day) for each in found]
    [(1, 4), (6, 31)]
    """
    found: list[Spell] = []
    usual = missed = ever = 0.0
    for start, rows, total, is_sound, is_ruled_out in shares:
        is_open = bool(found) and found[-1].end == date.max
        is_used = rows > 0 and rows >= min(LEAST_GROUP, STRAGGLERS * usual * total)
        ever += rows
        if is_used and ever >= LEAST_GROUP and not is_ruled_out:
            if not is_open:
                found.append(Spell(start))
                usual = 0.0
            usual, missed = max(usual, rows / total), 0.0
        elif is_open:
            missed += (usual * total - rows) * is_sound
            if is_ruled_out or missed >= LEAST_MISSED:
                found[-1] = Spell(found[-1].start, start)
    return found


def together(own: Verdict, by_version: Mapping[str, tuple[int, Verdict]]) -> Verdict:
    """The verdict on the scores as served, from each version's rows and verdict in that window.

    It is the worst of the findings. Without one, it is that of the version with most rows.
    """

    def weight(name: str) -> tuple[int, int]:
        rows, verdict = by_version[name]
        is_finding = verdict.status in (*ALARMS, "watch")
        is_finding |= verdict.status == "bad_data" and rows >= LEAST_GROUP
        return list(STATUSES).index(verdict.status) if is_finding else len(STATUSES), -rows

    if not by_version:
        return replace(own, reasons=["Too little data to judge yet."])
    first, *others = names = sorted(sorted(by_version), key=weight)
    lead = by_version[first][1]
    reasons = [f"Version {first}: {lead.reasons[0]}", *lead.reasons[1:]]
    reasons += [f"Version {name}: {_label(by_version[name][1])}." for name in others]
    statuses = {name: by_version[name][1].status for name in sorted(names)}
    details = {**lead.details, "version": first, "versions": statuses}
    return replace(own, status=lead.status, reasons=reasons, details=details)


def _label(verdict: Verdict) -> str:
    return in_sentence(STATUSES[verdict.status])


def holding(spells: Sequence[Spell], day: date) -> Spell | None:
    return next((spell for spell in spells if spell.holds(day)), None)


def arrivals(served: Sequence[Verdict]) -> list[tuple[date, str]]:
    """The window in which each version came into use or came back, from the verdicts on `all`."""
    known = [(v.window.start, v.details["versions"]) for v in served if "versions" in v.details]
    return [
        (day, name)
        for (_, before), (day, now) in pairwise(known)
        for name in now
        if name not in before
    ]
