"""An incident's three dates, and who owns it."""

from collections.abc import Iterable

from prefect_calibration.core.verdicts import ALARMS, Acknowledgement, Incident
from prefect_calibration.core.windows import Cadence
from prefect_calibration.text.figures import day, in_window, window_name


def timing(incident: Incident, cadence: Cadence) -> str:
    """When the change began, the window that showed it, and the day on which a run found it."""
    run = f", by the run of {day(incident.found_at.date())}" if incident.found_at else ""
    unit = "day" if incident.is_recent else cadence
    began, shown = (in_window(start, unit) for start in (incident.since, incident.opened))
    return f"It seems to have begun {began}, and was found {shown}{run}."


def ownership(owned: Acknowledgement) -> str:
    until = f", until {day(owned.until)}" if owned.until else ""
    return f"Acknowledged by {owned.by} on {day(owned.at.date())}{until}: {owned.note}"


def owners(incidents: Iterable[Incident]) -> str | None:
    """Who has acknowledged these, and how many of them if not all."""
    owned = [each.acknowledged for each in incidents]
    names = [each.by for each in owned if each]
    share = f" ({len(names)} of {len(owned)})" if len(names) < len(owned) else ""
    return ", ".join(dict.fromkeys(names)) + share if names else None


def still_open(incidents: Iterable[Incident], cadence: Cadence) -> list[str]:
    """Remind readers of open faults of the model, in a window that could not be judged."""
    return [
        f"The incident about {incident.indicator.replace(':', ' on ')}, opened for "
        f"{window_name(incident.opened, cadence)}, is still open."
        for incident in sorted(incidents, key=lambda each: each.subject)
        if incident.kind in ALARMS
    ]
