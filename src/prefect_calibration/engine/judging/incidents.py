"""Keeping the incidents that judging has found, and queueing what people must be told of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime

from prefect_calibration.config.maturity import mature_before
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.series import EVERYONE
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import Window, utc_now, window_of
from prefect_calibration.drift.identity import OUTDATED_BY, identified
from prefect_calibration.drift.news import WITHDRAWN, news, with_headline
from prefect_calibration.drift.recent.news import not_yet_told
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.judging.history import History
from prefect_calibration.storage.database import Stored
from prefect_calibration.text.figures import listed, window_name


def settle_incidents(
    job: Job,
    history: History,
    found: Sequence[Incident],
    judged_after: Mapping[str, date],
    known: date,
) -> list[Finding]:
    """Store the incidents that were `found`, and queue the news of them.

    Args:
        judged_after: for each series, the start of the last window whose verdict still stands.
        known: the start of the last window that had been judged before.
    """
    stored, judgements = history.stored, history.stored.judgements
    is_caught_up = history.span.end >= mature_before(job.monitor)
    reached = date.max if is_caught_up else history.items[-1].window.start
    every = judgements.incidents()
    before, recent = (
        [each for each in every if each.is_recent == is_it] for is_it in (False, True)
    )
    found = not_yet_told(found, recent, history.items[-1].window, job.monitor.window)
    # One that was over when its windows were set aside is no news when they come back.
    over = {(each.id, each.closed) for each in before if each.withdrawn}
    findings = _end_with_their_reference(stored, before, muted=not job.alerts)
    _save(stored, before, found, judged_after, reached)
    incidents = [
        each
        for each in judgements.incidents()
        if each.withdrawn or (each.id, each.closed) not in over
        if judgements.since <= each.opened <= reached
    ]
    fresh = news(incidents, stored.outbox.told(), known, reached)
    fresh = with_headline(fresh, [*incidents, *recent], judged_before=str(history.span.end))
    stored.outbox.add(fresh, muted=not job.alerts)
    return findings + fresh


def _end_with_their_reference(
    stored: Stored, incidents: Sequence[Incident], *, muted: bool
) -> list[Finding]:
    """Close those that were open when the present reference began."""
    since = stored.judgements.since
    left = [each for each in incidents if each.opened < since and each.closed is None]
    if not left:
        return []
    ending = (
        f"A new reference applies from {window_name(since, 'day')}, so the model is judged afresh "
        "from then on. That does not say that the fault is gone."
    )
    ended = [replace(each, closed=since, ending=ending) for each in left]
    stored.judgements.save_incidents(ended)
    topics = {each.topic for each in ended}
    findings = news(ended, {k: v for k, v in stored.outbox.told().items() if k in topics}, date.max)
    findings = [replace(each, is_correction=False) for each in findings]
    stored.outbox.add(findings, muted=muted)
    return findings


def _save(
    stored: Stored,
    before: Sequence[Incident],
    found: Sequence[Incident],
    judged_after: Mapping[str, date],
    reached: date,
) -> None:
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
    now = identified(monitor.name, found, earlier, others, utc_now(), lambda i: _why(stored, i))
    changed = [each for each in now if each != own.get(each.id)]
    judgements.save_incidents(changed)
    today = datetime.now(monitor.zone).date()
    for each in changed:
        if each.withdrawn and not own[each.id].withdrawn:
            stored.decisions.add(Decision("withdrawn", today, each.withdrawn, incident=each.id))


def _why(stored: Stored, incident: Incident) -> str:
    """Why an incident was not found again."""
    if not (changed := incident.details.get(OUTDATED_BY)):
        return WITHDRAWN
    monitor, series = stored.monitor, stored.readings.series.get(incident.segment, EVERYONE)
    rested_on = Window(incident.since, window_of(incident.opened, monitor.window).end)
    for each in monitor.exclude if "exclude" in changed else ():
        is_spared = each.is_cut_by(series.column) and each.segment != series.segment
        if each.touches(rested_on) and not is_spared:
            return f"This finding no longer holds, as it rested on excluded rows: {each.why}"
    return f"This finding no longer holds, after a change to the settings: {listed(changed)}."
