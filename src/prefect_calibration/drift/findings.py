"""Deciding what people must be told, given what they were told before."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Literal

from prefect_calibration.drift.records import Incident

Event = Literal["opened", "closed", "ready", "failed", "recovered"]

MONITOR = "monitor"
"""The topic of the monitor's own failures."""

_WITHDRAWN = "With the data or settings as they are now, this finding no longer holds."


@dataclass(frozen=True)
class Finding:
    """One piece of news.

    Attributes:
        topic: what it is about; an incident's opening and closing share one.
        details: JSON. `text` says it in sentences; an incident adds its own fields.
        is_correction: it puts right what was said, and reports nothing that has just happened.
    """

    topic: str
    event: Event
    details: Mapping[str, Any]
    is_correction: bool = False

    @property
    def subject(self) -> str:
        """The word for it in a destination's `when`: an incident's kind, `ready` or `failed`."""
        return "failed" if self.topic == MONITOR else str(self.details.get("kind", "ready"))

    @property
    def is_ending(self) -> bool:
        return self.event in ("closed", "recovered")

    def to_dict(self) -> dict[str, Any]:
        return {**self.details, "topic": self.topic, "event": self.event}


def health_news(failure: str | None, told: Mapping[str, Finding]) -> list[Finding]:
    """That the monitor cannot run, or that it runs again: each is said once."""
    was_failing = MONITOR in told and told[MONITOR].event == "failed"
    if failure and not was_failing:
        return [Finding(MONITOR, "failed", {"text": failure})]
    if was_failing and not failure:
        text = "The cause is gone, and the windows that were due have been judged."
        return [Finding(MONITOR, "recovered", {"text": text})]
    return []


def incident_as_json(incident: Incident) -> dict[str, Any]:
    return {k: v.isoformat() if isinstance(v, date) else v for k, v in vars(incident).items()}


def news(
    incidents: Iterable[Incident],
    told: Mapping[str, Finding],
    known: date,
    reached: date = date.max,
) -> list[Finding]:
    """Findings that bring people from what they were last told on each topic to the present.

    `known` is the start of the last window that had been judged before. Whatever opened or
    closed later is news. Replayed windows matter only where they change what is open.
    `reached` is the start of the last window judged now. An incident that was found after it is
    not withdrawn: a history that is being judged anew has yet to get there.
    """
    by_topic = defaultdict(list)
    for incident in sorted(incidents, key=lambda incident: incident.opened):
        by_topic[incident.topic].append(incident)
    believed = {topic for topic, finding in told.items() if finding.event == "opened"}
    found = []
    for topic in sorted({*by_topic, *believed}):
        changes = [change for incident in by_topic[topic] for change in _changes(incident)]
        earlier = [finding for day, finding in changes if day <= known]
        later = [finding for day, finding in changes if day > known]
        was_open = bool(earlier) and earlier[-1].event == "opened"
        if was_open == (topic in believed):
            found += later
        elif later:
            # The correction and the next change would cancel out.
            found += later[1:]
        elif was_open:
            found.append(replace(earlier[-1], is_correction=True))
        elif told[topic].details["opened"] <= reached.isoformat():
            found.append(_withdrawal(told[topic], earlier))
    return found


def _changes(incident: Incident) -> list[tuple[date, Finding]]:
    details = incident_as_json(incident)
    opened = Finding(incident.topic, "opened", {**details, "text": incident.summary})
    if incident.closed is None:
        return [(incident.opened, opened)]
    closed = Finding(incident.topic, "closed", {**details, "text": incident.ending})
    return [(incident.opened, opened), (incident.closed, closed)]


def _withdrawal(told: Finding, earlier: list[Finding]) -> Finding:
    ended = earlier and earlier[-1].details["closed"] > told.details["opened"]
    details = earlier[-1].details if ended else {**told.details, "text": _WITHDRAWN}
    return Finding(told.topic, "closed", details, is_correction=True)
