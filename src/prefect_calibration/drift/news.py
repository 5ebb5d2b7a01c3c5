"""Deciding what people must be told, given what they were told before."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Literal

from prefect_calibration.core.findings import MONITOR, Finding
from prefect_calibration.core.plain import to_plain
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.text.headline import worst_open

WITHDRAWN = "With the data or settings as they are now, this finding no longer holds."


def health_news(failure: str | None, told: Mapping[str, Finding]) -> list[Finding]:
    """That the monitor cannot run, or that it runs again: each is said once."""
    was_failing = MONITOR in told and told[MONITOR].event == "failed"
    if failure and not was_failing:
        return [Finding(MONITOR, "failed", {"text": failure})]
    if was_failing and not failure:
        text = "The cause is gone, and the windows that were due have been judged."
        return [Finding(MONITOR, "recovered", {"text": text})]
    return []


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
    by_topic, why = defaultdict(list), {}
    mature = (incident for incident in incidents if not incident.is_recent)
    for incident in sorted(mature, key=lambda incident: incident.opened):
        if incident.withdrawn:
            why[incident.id] = incident.withdrawn
        else:
            by_topic[incident.topic].append(incident)
    believed = {
        topic for topic, each in told.items() if each.event == "opened" and not each.is_recent
    }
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
            reason = why.get(told[topic].details.get("id", ""), WITHDRAWN)
            found.append(_withdrawal(told[topic], earlier, reason))
    return found


def with_headline(
    findings: Iterable[Finding], incidents: Iterable[Incident], **more: str
) -> list[Finding]:
    """With the worst of what is open, which their alert says first."""
    worst = worst_open(incidents)
    standing = {"headline": worst and worst._asdict(), **more}
    return [replace(each, details={**each.details, **standing}) for each in findings]


def finding_of(incident: Incident, event: Literal["opened", "closed"]) -> Finding:
    text = incident.summary if event == "opened" else incident.ending
    return Finding(incident.topic, event, {**to_plain(incident), "text": text})


def taken_back(told: Finding, reason: str = WITHDRAWN) -> Finding:
    return Finding(told.topic, "closed", {**told.details, "text": reason, "withdrawn": reason})


def _changes(incident: Incident) -> Iterator[tuple[date, Finding]]:
    yield incident.opened, finding_of(incident, "opened")
    if incident.closed:
        yield incident.closed, finding_of(incident, "closed")


def _withdrawal(told: Finding, earlier: list[Finding], reason: str) -> Finding:
    ended = earlier and earlier[-1].details["closed"] > told.details["opened"]
    return replace(earlier[-1] if ended else taken_back(told, reason), is_correction=True)


def replaced_openings(incidents: Sequence[Incident], told: Mapping[str, Finding]) -> list[Finding]:
    """Where a later incident has taken the place of the one that was told, the news of both."""
    found = []
    for incident in incidents:
        last = told.get(incident.topic)
        is_stale = last and last.details.get("opened") != incident.opened.isoformat()
        if last and is_stale and incident.closed is None:
            earlier = [each for each in incidents if each.topic == incident.topic and each.closed]
            found += news(earlier, {last.topic: last}, date.max) + news([incident], {}, date.max)
    return found
