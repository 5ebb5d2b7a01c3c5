"""Stores incidents and their acknowledgements, and queues the findings about them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.monitor import mature_before
from prefect_calibration.config.values import as_remark
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.evidence import (
    CalibrationEvidence,
    DiscriminationEvidence,
    Ending,
    LimitEvidence,
)
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.series import OVERALL, Series
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, Acknowledgement, Incident
from prefect_calibration.core.windows import Window, utc_now, window_of
from prefect_calibration.detectors.calibration.reference_fit import ReferenceFits
from prefect_calibration.detectors.calibration.score_test import (
    Deterioration,
    find_calibration_deterioration,
    find_metric_deterioration,
)
from prefect_calibration.detectors.look_back_sums import MAX_LOOK_BACK
from prefect_calibration.engine.job import Job
from prefect_calibration.errors import InputError
from prefect_calibration.incidents.ledger import (
    DEFAULT_WITHDRAWAL_REASON,
    Ledger,
    assign_ids,
    with_known_cause,
    with_new_id,
    withdraw,
    without_repeats_of_recent,
)
from prefect_calibration.incidents.notifications import (
    finding_of,
    incident_findings,
    recent_incident_findings,
)
from prefect_calibration.recalibration.approval import resolve_approver
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.text.formatting import format_day, format_number, in_window, join_names
from prefect_calibration.timeline.periods import Period
from prefect_calibration.timeline.windows import TimelineBuilder

MAX_LISTED_INCIDENTS = 20
"""The largest number of open incidents that an error message lists."""


def record_incidents(
    job: Job,
    timelines: TimelineBuilder,
    detected: Sequence[Incident],
    judged_after: Mapping[str, date],
    previously_judged: date,
) -> list[Finding]:
    """Store the incidents just detected in mature windows, and queue and return their findings.

    An incident that was already stored keeps its id when it is detected again. It is withdrawn if
    its windows have just been judged again and it was not detected this time.

    Args:
        judged_after: For each series name, the start of the last window that kept its old verdict.
            All later windows have just been judged.
        previously_judged: The start of the last window that had been judged before this run.
    """
    stored, verdict_store = timelines.stored, timelines.stored.verdicts
    latest_window = timelines.windows[-1].window
    judged_up_to = (
        date.max if latest_window.end >= mature_before(job.monitor) else latest_window.start
    )
    stored_incidents = verdict_store.incidents()
    stored_mature = [each for each in stored_incidents if not each.is_recent]
    detected = without_repeats_of_recent(
        detected, stored_incidents, latest_window, job.monitor.window
    )
    # An incident that had ended before its verdicts were removed is not announced again when its
    # windows are judged once more.
    ended_before = {(each.id, each.closed) for each in stored_mature if each.withdrawn}
    endings = _close_under_old_reference(stored, stored_mature)
    stored.outbox.add(endings, muted=not job.alerts)
    _reconcile(stored, stored_mature, detected, judged_after, judged_up_to)
    incidents = [
        each
        for each in verdict_store.incidents()
        if each.withdrawn or (each.id, each.closed) not in ended_before
        if verdict_store.reference_start <= each.opened <= judged_up_to
    ]
    findings = [
        replace(each, details={**each.details, "judged_before": latest_window.end.isoformat()})
        for each in incident_findings(
            incidents, stored.outbox.latest_findings(), previously_judged, judged_up_to
        )
    ]
    stored.outbox.add(findings, muted=not job.alerts)
    return endings + findings


def record_recent_incidents(job: Job, stored: StoreTransaction, ledger: Ledger) -> list[Finding]:
    """Store the ledger's new and changed incidents of recent days, and queue their findings.

    Returns:
        The findings that were queued.
    """
    stored_incidents, incidents = stored.verdicts.incidents(), ledger.incidents
    used_ids, now = {each.id for each in incidents}, utc_now()
    incidents = [i if i.id else with_new_id(job.monitor.name, i, used_ids, now) for i in incidents]
    stored.verdicts.save_incidents([each for each in incidents if each not in stored_incidents])
    findings = recent_incident_findings(incidents, stored.outbox.latest_findings())
    stored.outbox.add(findings, muted=not job.alerts)
    return findings


def _close_under_old_reference(
    stored: StoreTransaction, incidents: Sequence[Incident]
) -> list[Finding]:
    """Close the incidents that opened before the current reference began, and are still open.

    They were found against an earlier reference, which no longer applies. Return the findings that
    announce their end.
    """
    reference_start = stored.verdicts.reference_start
    still_open = [
        each for each in incidents if each.opened < reference_start and each.closed is None
    ]
    if not still_open:
        return []
    ledger = Ledger(AlarmRule.for_monitor(stored.monitor), still_open)
    for incident in still_open:
        ledger.close(incident, reference_start, Ending("reference_replaced"))
    stored.verdicts.save_incidents(ledger.incidents)
    topics = {each.topic for each in still_open}
    notified = {
        topic: each for topic, each in stored.outbox.latest_findings().items() if topic in topics
    }
    findings = incident_findings(ledger.incidents, notified, date.max)
    return [replace(each, is_correction=False) for each in findings]


def _reconcile(
    stored: StoreTransaction,
    stored_incidents: Sequence[Incident],
    detected: Sequence[Incident],
    judged_after: Mapping[str, date],
    judged_up_to: date,
) -> None:
    """Store the detected incidents, and withdraw the stored incidents that were not detected again.

    A stored incident that is detected again keeps its id.

    Args:
        judged_after: For each series name, the start of the last window that kept its old verdict.
            All later windows have just been judged.
        judged_up_to: The start of the last window judged so far, or `date.max` if every mature
            window has been judged. A stored incident that opened after this day is not withdrawn,
            since it may yet be detected again.
    """
    monitor, verdict_store = stored.monitor, stored.verdicts
    stored_by_id = {incident.id: incident for incident in stored_incidents}
    rejudged: list[Incident] = []
    others: list[Incident] = []
    for incident in stored_incidents:
        is_over = (incident.closed or date.max) <= judged_after.get(incident.segment, date.min)
        is_judged = verdict_store.reference_start <= incident.opened <= judged_up_to
        if incident.opened < verdict_store.reference_start:
            # The incident belongs to an earlier reference. Giving it no duration stops a later
            # incident from overlapping it and taking its id.
            incident = replace(incident, closed=incident.opened)
        (rejudged if is_judged and not is_over else others).append(incident)
    if detected:
        others += [
            each
            for each in verdict_store.incidents_of_other_histories()
            if each.id not in stored_by_id
        ]

    current = []
    for each in assign_ids(monitor.name, detected, rejudged, others, utc_now()):
        unchanged_before = window_of(judged_after[each.segment], monitor.window).end
        current.append(with_known_cause(each, stored_by_id.get(each.id), unchanged_before))
    current_ids = {each.id for each in current}
    withdrawn = [
        withdraw(each, _withdrawal_reason(stored, each))
        for each in rejudged
        if each.id not in current_ids
    ]
    verdict_store.save_incidents(
        [each for each in current + withdrawn if each != stored_by_id.get(each.id)]
    )
    today = datetime.now(monitor.zone).date()
    for each in withdrawn:
        if each.withdrawn and not stored_by_id[each.id].withdrawn:
            stored.decisions.add(Decision("withdrawn", today, each.withdrawn, incident=each.id))


def _withdrawal_reason(stored: StoreTransaction, incident: Incident) -> str:
    """Return the sentence that explains why a stored incident is being withdrawn.

    The sentence names the exclusion or the changed settings that are responsible, if there are any.
    """
    if not (changed_settings := incident.evidence.outdated_by):
        return DEFAULT_WITHDRAWAL_REASON
    monitor, series = stored.monitor, stored.windows.series.get(incident.segment, OVERALL)
    evidence_span = Window(incident.since, window_of(incident.opened, monitor.window).end)
    if "exclude" in changed_settings:
        for exclusion in monitor.exclude:
            is_spared = (
                exclusion.is_segment_of(series.column) and exclusion.segment != series.segment
            )
            if exclusion.overlaps(evidence_span) and not is_spared:
                return (
                    "This finding no longer holds, because it depended on rows that are now "
                    f"excluded: {exclusion.why}"
                )
    return (
        "This finding no longer holds, after a change to the settings: "
        f"{join_names(changed_settings)}."
    )


def acknowledge_incidents(
    job: Job,
    incident_ids: Sequence[str] | None,
    note: str,
    by: str | None = None,
    until: date | None = None,
) -> list[Incident]:
    """Record that someone is dealing with some open incidents, and return the updated incidents.

    A new acknowledgement supersedes an earlier one, but the log of decisions keeps both. If one of
    the ids is not that of an open incident, nothing is recorded.

    Args:
        incident_ids: The ids of the incidents, or None for all that are open.
        until: The last day on which the acknowledgement holds, or None if it does not expire.
    """
    actor, today, _ = resolve_approver(job.monitor, None, by)
    try:
        note = as_remark(note)
    except ValueError as error:
        raise InputError(f"--note: {error}.") from None
    job.store.require_a_run()
    with job.writing() as stored:
        run = stored.runs.latest()
        verdict_store = stored.verdicts.for_last_run()
        current_day = today
        if run and run.started_at - run.as_of > timedelta(days=1):
            # The last run replayed the past, so `until` is compared with that run's date.
            current_day = run.as_of.date()
        if until and until < current_day:
            raise InputError(f"--until: {until} has passed. Give a later day, or leave it out.")
        known = verdict_store.incidents()
        chosen = [each for each in known if each.closed is None]
        if incident_ids is not None:
            distinct_ids = dict.fromkeys(each.strip().lower() for each in incident_ids)
            chosen = [_find_open_incident(known, each) for each in distinct_ids]
        if not chosen:
            raise InputError("There is no open incident to acknowledge.")
        for incident in chosen:
            details = {
                "until": until and until.isoformat(),
                "judged_before": (verdict_store.latest_end() or incident.opened).isoformat(),
            }
            stored.decisions.add(
                Decision("acknowledged", today, note, actor, details=details, incident=incident.id)
            )
        return stored.decisions.with_acknowledgements(chosen)


def _find_open_incident(incidents: Sequence[Incident], incident_id: str) -> Incident:
    """Return the open incident with this id, or raise an error that lists the open incidents."""
    incident = next((each for each in incidents if each.id == incident_id), None)
    if incident and incident.closed is None:
        return incident
    problem = f"There is no incident {incident_id!r}."
    if incident:
        problem = (
            f"The incident {incident_id} {'was withdrawn' if incident.withdrawn else 'has ended'}."
        )
    open_labels = [f"{i.id} ({i.kind} in {i.segment})" for i in incidents if i.closed is None]
    if len(open_labels) > MAX_LISTED_INCIDENTS:
        open_labels[MAX_LISTED_INCIDENTS:] = [
            f"and {len(open_labels) - MAX_LISTED_INCIDENTS} more, which `incidents` lists"
        ]
    raise InputError(f"{problem} Open incidents: {', '.join(open_labels) or 'none'}.")


def has_acknowledged(job: Job) -> bool:
    """Return whether any open incident is acknowledged."""
    with job.reading() as stored:
        return bool(_acknowledged_incidents(stored))


def raise_again(job: Job, as_of: datetime) -> None:
    """Announce again each acknowledged incident that has worsened or whose acknowledgement expired.

    An acknowledgement expires after its `until` day. Announcing the incident again ends the
    acknowledgement in either case.
    """
    monitor, today = job.monitor, as_of.astimezone(job.monitor.zone).date()
    with job.writing() as stored:
        timelines = job.timeline_builder(stored)
        for incident, ack in _acknowledged_incidents(stored):
            who_and_when = f"{ack.by} acknowledged it on {format_day(ack.at.date())}"
            if deterioration := _find_deterioration(timelines, incident, ack.judged_before):
                reason = (
                    f"It has clearly worsened since {who_and_when}: {deterioration.figure} was "
                    f"{format_number(deterioration.before)}, and is "
                    f"{format_number(deterioration.after)} "
                    f"{in_window(deterioration.window, monitor.window)}."
                )
            elif ack.until and ack.until < today:
                reason = f"It is still open, and {who_and_when} only until {format_day(ack.until)}."
            else:
                continue
            stored.decisions.add(Decision("raised", today, reason, incident=incident.id))
            finding = finding_of(replace(incident, acknowledged=None), "opened")
            details = {**finding.details, "raised": reason, "text": f"{reason} {incident.summary}"}
            stored.outbox.add([replace(finding, details=details)], muted=not job.alerts)
            job.host.log.warning(f"Incident raised again ({incident.segment}): {reason}")


def _acknowledged_incidents(stored: StoreTransaction) -> list[tuple[Incident, Acknowledgement]]:
    """Return each open, acknowledged incident together with its acknowledgement."""
    still_open = [each for each in stored.verdicts.incidents() if each.closed is None]
    incidents = stored.decisions.with_acknowledgements(still_open)
    return [(each, each.acknowledged) for each in incidents if each.acknowledged]


def _find_deterioration(
    timelines: TimelineBuilder, incident: Incident, judged_before: date
) -> Deterioration | None:
    """Return how an incident has worsened since it was acknowledged, or None if it has not.

    Only `drift` and `miscalibrated` incidents can worsen. An incident of missing or bad data is
    already as bad as it can be.

    Args:
        judged_before: The end of the last window that had been judged at the time of the
            acknowledgement.
    """
    incident_series = timelines.stored.windows.series.get(incident.segment)
    if not incident_series or incident.kind not in CALIBRATION_KINDS:
        return None
    # One incident stands for all classes, so it worsens if any class does.
    labels = timelines.monitor.predictions.classes if incident.evidence.target else ()
    class_series = [replace(incident_series, target=label) for label, _ in labels]
    for series in class_series or [incident_series]:
        periods = timelines.periods(series, Window(incident.opened, date.max))
        usable = [period for period in periods if period.is_usable]
        before = [period for period in usable if period.window.end <= judged_before]
        before, after = before[-MAX_LOOK_BACK:], usable[len(before) :]
        if (
            before
            and after
            and (deterioration := _test_deterioration(timelines, incident, series, before, after))
        ):
            class_suffix = f" for the class {series.target}" if series.target else ""
            return deterioration._replace(figure=deterioration.figure + class_suffix)
    return None


def _test_deterioration(
    timelines: TimelineBuilder,
    incident: Incident,
    series: Series,
    before: Sequence[Period],
    after: Sequence[Period],
) -> Deterioration | None:
    """Test whether an incident's indicator is significantly worse in `after` than in `before`.

    Args:
        before: The usable windows up to the acknowledgement.
        after: The usable windows since the acknowledgement.

    Returns:
        The deterioration, or None if there is none or it cannot be tested.
    """
    rule, evidence = AlarmRule.for_monitor(timelines.monitor), incident.evidence
    if isinstance(evidence, DiscriminationEvidence):
        reference_value = evidence.reference_ranking
        return find_metric_deterioration(
            rule,
            rule.family.discrimination_metric,
            -1,
            reference_value,
            before,
            after[-MAX_LOOK_BACK:],
        )
    if isinstance(evidence, LimitEvidence) and (limit := rule.limits.get(evidence.metric)):
        is_high = limit.max is not None and (evidence.value or 0) > limit.max
        is_high |= bool(limit.max_rise and (evidence.change or 0) > limit.max_rise)
        sign, reference_value = 1 if is_high else -1, evidence.reference
        return find_metric_deterioration(
            rule, evidence.metric, sign, reference_value, before, after[-MAX_LOOK_BACK:]
        )
    reference = timelines.stored.verdicts.reference()
    if not reference or not isinstance(evidence, CalibrationEvidence):
        return None
    # The test compares with perfect calibration. The overall reference supplies only the scale of
    # the scores and the size of chance variation.
    overall, start = replace(series.overall, model=None), after[0].start
    timeline = timelines.timeline(rule, overall, reference, Window(start, start))
    baseline = ReferenceFits(timeline).on(start)
    return find_calibration_deterioration(baseline, before, after) if baseline else None
