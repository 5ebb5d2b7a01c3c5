"""What people are told of recent days, and are then not told again of mature windows."""

from collections.abc import Mapping, Sequence
from datetime import date

from prefect_calibration.core.findings import Finding
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import DAY, Cadence, Window, window_of
from prefect_calibration.drift.news import finding_of, taken_back


def recent_news(incidents: Sequence[Incident], told: Mapping[str, Finding]) -> list[Finding]:
    """What brings people from what they were last told of recent days to the present."""
    own = {each.id: each for each in incidents if each.is_recent}
    believed = {
        each.details["id"]: each
        for each in told.values()
        if each.event == "opened" and each.is_recent
    }
    endings = [
        finding_of(own[id_], "closed") if id_ in own else taken_back(finding)
        for id_, finding in believed.items()
        if id_ not in own or own[id_].closed
    ]
    fresh = (each for each in own.values() if each.closed is None and each.id not in believed)
    return endings + [finding_of(each, "opened") for each in fresh]


def not_yet_told(
    found: Sequence[Incident], known: Sequence[Incident], latest: Window, cadence: Cadence
) -> list[Incident]:
    """The mature windows' incidents, without the stops and bad data that were found at the time.

    Args:
        latest: the last window that has been judged.
    """

    def is_told(incident: Incident, by: Incident) -> bool:
        # Its first and last faulty window. One that the earlier finding misses has another cause.
        first = window_of(incident.opened, cadence)
        last = window_of(incident.closed - DAY, cadence) if incident.closed else latest
        is_alike = (by.kind, by.segment) == (incident.kind, incident.segment)
        return is_alike and by.since < first.end and last.start <= (by.closed or date.max)

    recent = [each for each in known if each.is_recent and not each.withdrawn]
    return [each for each in found if not any(is_told(each, by) for by in recent)]
