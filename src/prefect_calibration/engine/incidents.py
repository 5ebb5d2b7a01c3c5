"""Stores the incidents that judging has found, and queues what people must be told of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.maturity import mature_before
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.evidence import Ending
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.series import EVERYONE
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import Window, utc_now, window_of
from prefect_calibration.engine.job import Job
from prefect_calibration.incidents.ledger import (
    WITHDRAWN,
    Ledger,
    identify,
    with_known_cause,
    with_new_id,
    withdraw,
    without_repeats_of_recent,
)
from prefect_calibration.incidents.notifications import incident_news, recent_news
from prefect_calibration.storage.database import Stored
from prefect_calibration.text.figures import listed
from prefect_calibration.timeline.windows import Timelines


def record_incidents(
    job: Job,
    timelines: Timelines,
    found: Sequence[Incident],
    judged_after: Mapping[str, date],
    known: date,
) -> list[Finding]:
    """Reconcile the incidents that were `found` with the stored ones, and return the news.

    Args:
        judged_after: For each series, the start of the last window whose verdict still stands.
        known: The start of the last window that had been judged before.
    """
    stored, judgements = timelines.stored, timelines.stored.judgements
    latest = timelines.windows[-1].window
    reached = date.max if latest.end >= mature_before(job.monitor) else latest.start
    every = judgements.incidents()
    before = [each for each in every if not each.is_recent]
    found = without_repeats_of_recent(found, every, latest, job.monitor.window)
    # One that was over when its windows were set aside is no news when they come back.
    over = {(each.id, each.closed) for each in before if each.withdrawn}
    endings = _end_with_their_reference(stored, before)
    stored.outbox.add(endings, muted=not job.alerts)
    _reconcile(stored, before, found, judged_after, reached)
    incidents = [
        each
        for each in judgements.incidents()
        if each.withdrawn or (each.id, each.closed) not in over
        if judgements.since <= each.opened <= reached
    ]
    news = [
        replace(each, details={**each.details, "judged_before": latest.end.isoformat()})
        for each in incident_news(incidents, stored.outbox.told(), known, reached)
    ]
    stored.outbox.add(news, muted=not job.alerts)
    return endings + news


def record_recent_incidents(job: Job, stored: Stored, ledger: Ledger) -> list[Finding]:
    """Store what the detectors of recent days have changed in the ledger, and return the news."""
    before, incidents = stored.judgements.incidents(), ledger.incidents
    in_use, now = {each.id for each in incidents}, utc_now()
    incidents = [i if i.id else with_new_id(job.monitor.name, i, in_use, now) for i in incidents]
    stored.judgements.save_incidents([each for each in incidents if each not in before])
    news = recent_news(incidents, stored.outbox.told())
    stored.outbox.add(news, muted=not job.alerts)
    return news


def _end_with_their_reference(stored: Stored, incidents: Sequence[Incident]) -> list[Finding]:
    """Close the incidents that were open when the present reference began."""
    since = stored.judgements.since
    left = [each for each in incidents if each.opened < since and each.closed is None]
    if not left:
        return []
    ledger = Ledger(AlarmRule.for_monitor(stored.monitor), left)
    for incident in left:
        ledger.close(incident, since, Ending("reference_replaced"))
    stored.judgements.save_incidents(ledger.incidents)
    topics = {each.topic for each in left}
    told = {topic: each for topic, each in stored.outbox.told().items() if topic in topics}
    news = incident_news(ledger.incidents, told, date.max)
    return [replace(each, is_correction=False) for each in news]


def _reconcile(
    stored: Stored,
    before: Sequence[Incident],
    found: Sequence[Incident],
    judged_after: Mapping[str, date],
    reached: date,
) -> None:
    """Store what was found under its lasting id, and withdraw what was not found again."""
    monitor, judgements = stored.monitor, stored.judgements
    own = {incident.id: incident for incident in before}
    earlier: list[Incident] = []
    others: list[Incident] = []
    for incident in before:
        is_over = (incident.closed or date.max) <= judged_after.get(incident.segment, date.min)
        is_judged = judgements.since <= incident.opened <= reached
        if incident.opened < judgements.since:
            # It keeps its id to itself: no later incident is the same one.
            incident = replace(incident, closed=incident.opened)
        (earlier if is_judged and not is_over else others).append(incident)
    if found:
        others += [each for each in judgements.incidents_elsewhere() if each.id not in own]

    current = []
    for each in identify(monitor.name, found, earlier, others, utc_now()):
        stands_before = window_of(judged_after[each.segment], monitor.window).end
        current.append(with_known_cause(each, own.get(each.id), stands_before))
    kept = {each.id for each in current}
    gone = [withdraw(each, _why_gone(stored, each)) for each in earlier if each.id not in kept]
    judgements.save_incidents([each for each in current + gone if each != own.get(each.id)])
    today = datetime.now(monitor.zone).date()
    for each in gone:
        if each.withdrawn and not own[each.id].withdrawn:
            stored.decisions.add(Decision("withdrawn", today, each.withdrawn, incident=each.id))


def _why_gone(stored: Stored, incident: Incident) -> str:
    """Say why an incident was not found again."""
    if not (changed := incident.evidence.outdated_by):
        return WITHDRAWN
    monitor, series = stored.monitor, stored.readings.series.get(incident.segment, EVERYONE)
    rested_on = Window(incident.since, window_of(incident.opened, monitor.window).end)
    for each in monitor.exclude if "exclude" in changed else ():
        is_spared = each.is_cut_by(series.column) and each.segment != series.segment
        if each.touches(rested_on) and not is_spared:
            return f"This finding no longer holds, as it rested on excluded rows: {each.why}"
    return f"This finding no longer holds, after a change to the settings: {listed(changed)}."
