"""Recognising incidents when windows are judged again, so that each keeps its id for good."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date, datetime
from itertools import count

from prefect_calibration.core.plain import digest
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.drift.news import WITHDRAWN

OUTDATED_BY = "outdated_by"
"""In an inherited incident's details: the settings that have changed since it was judged."""


def identified(
    monitor: str,
    found: Sequence[Incident],
    earlier: Sequence[Incident],
    elsewhere: Sequence[Incident],
    now: datetime,
    why: Callable[[Incident], str] = lambda _: WITHDRAWN,
) -> list[Incident]:
    """The incidents just found, with their ids; then those that were not found again, withdrawn.

    Args:
        earlier: the incidents of the same windows, as they were last judged.
        elsewhere: the monitor's other incidents, also those under other settings.
        why: the reason for withdrawing one.
    """
    known = [*sorted(earlier, key=lambda each: bool(each.withdrawn)), *elsewhere]
    twins: dict[int, Incident] = {}
    # Late outcomes can move an incident by a few windows. People were told of that same one.
    for is_same in (_began_alike, _overlap):
        for place, incident in enumerate(found):
            taken = {twin.id for twin in twins.values()}
            fitting = (each for each in known if each.id not in taken and is_same(each, incident))
            if place not in twins and (twin := next(fitting, None)):
                twins[place] = twin
    in_use, standing = {each.id for each in known}, []
    for place, incident in enumerate(found):
        twin = twins.get(place) or replace(
            incident, id=_new_id(monitor, incident, in_use), found_at=now
        )
        standing.append(replace(incident, id=twin.id, found_at=twin.found_at))
    kept = {each.id for each in standing}
    return standing + [_withdrawn(each, why(each)) for each in earlier if each.id not in kept]


def with_ids(monitor: str, incidents: Sequence[Incident], now: datetime) -> list[Incident]:
    """For those of recent days, which are never found a second time."""
    in_use = {each.id for each in incidents}
    return [
        each if each.id else replace(each, id=_new_id(monitor, each, in_use), found_at=now)
        for each in incidents
    ]


def _began_alike(one: Incident, other: Incident) -> bool:
    return (one.topic, one.opened, one.indicator) == (other.topic, other.opened, other.indicator)


def _overlap(one: Incident, other: Incident) -> bool:
    ends = (each.closed or date.max for each in (one, other))
    return one.topic == other.topic and max(one.opened, other.opened) < min(ends)


def _new_id(monitor: str, incident: Incident, in_use: set[str]) -> str:
    """The same in a backfill as in daily runs."""
    names = (f"{monitor} {incident.topic} {incident.opened} {number}" for number in count())
    ids = (digest(name, 8) for name in names)
    return next(each for each in ids if each not in in_use)


def cut_off(incident: Incident, before: date) -> Incident:
    """The incident as it stands if only the windows before a day are judged."""
    if incident.withdrawn or (incident.closed or incident.opened) < before:
        return incident
    if incident.opened >= before:
        return _withdrawn(incident)
    return replace(incident, closed=None, ending=None)


def _withdrawn(incident: Incident, why: str = WITHDRAWN) -> Incident:
    if incident.withdrawn:
        return incident
    closed, ending = incident.closed or incident.opened, incident.ending or why
    details = {key: value for key, value in incident.details.items() if key != OUTDATED_BY}
    return replace(incident, closed=closed, ending=ending, withdrawn=why, details=details)
