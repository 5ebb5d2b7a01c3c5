"""Groups a run's findings into one alert, and sends it to the destinations.

Alerts normally go through the outbox. An alert that the store is unreachable is sent directly.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime
from uuid import uuid4

from prefect_calibration.alerts.destinations import Channel, open_channel
from prefect_calibration.alerts.message import Message, compose
from prefect_calibration.alerts.sending import SEND_TIMEOUT_SECONDS, requested_pauses
from prefect_calibration.assessment.monitor import with_failure
from prefect_calibration.config.routes import FallbackMonitor, Route, is_in_segment, routes
from prefect_calibration.core.findings import (
    MONITOR_TOPIC,
    ONLY_FOR_PAGERS,
    Alert,
    Assessment,
    PendingDelivery,
)
from prefect_calibration.core.serialization import short_hash
from prefect_calibration.core.windows import utc_now
from prefect_calibration.engine.job import Host, Job
from prefect_calibration.errors import CalibrationError
from prefect_calibration.incidents.notifications import health_findings

BACK_OFF_SECONDS = (1.0, 4.0)
"""The pauses, in seconds, before each retry of the alerts that could not be sent."""
MAX_RETRY_AFTER_SECONDS = 300
"""The longest that a run waits when a destination asks it to. A longer wait is for the next run."""
CLAIM_SECONDS = SEND_TIMEOUT_SECONDS + 5
"""How long a run keeps the sole right to send one alert to one destination."""

_MAX_FAILURE_LENGTH = 1_000


def note_health(job: Job, failure: str | None) -> None:
    """Queue a finding if the monitor has just started to fail, or has just recovered."""
    with job.writing() as stored:
        stored.outbox.add(health_findings(failure, stored.outbox.latest_findings()), muted=False)


def deliver_alerts(
    job: Job, as_of: date | None = None, failure: str | None = None
) -> list[PendingDelivery]:
    """Group the new findings into an alert, and send every pending alert.

    Args:
        failure: Why the current run failed, if it did. It is passed in because the run's failure is
            not written to the store until after the alerts are sent.

    Returns:
        The deliveries that still failed after retries, which the next run tries again.
    """
    with job.reading() as stored:
        has_new_findings = stored.outbox.has_ungrouped_findings()
    assessment = _assessment_for_alert(job, as_of, failure) if has_new_findings else None
    with job.writing() as stored:
        alert = stored.outbox.create_alert(assessment)
        pending = stored.outbox.mark_delivered_alerts_done()
    _warn_of_unknown_segments(job)
    if alert and (unmuted := _without_muted_endings(alert)).findings:
        job.host.on_alert(job.monitor, unmuted)
    not_before: dict[str, float] = defaultdict(float)
    for pause in (0, *BACK_OFF_SECONDS):
        if not pending:
            break
        time.sleep(pause)
        for route in sorted(routes(job.monitor), key=lambda each: not_before[each.key]):
            deliveries = {
                each.alert_id: each for each in pending if each.destination == route.setting
            }
            wait = not_before[route.key] - time.monotonic()
            if deliveries and wait <= MAX_RETRY_AFTER_SECONDS:
                time.sleep(max(wait, 0))
                with requested_pauses() as pauses:
                    _send_pending(job, route, open_channel(route), deliveries, alert)
                if pauses:
                    not_before[route.key] = time.monotonic() + max(pauses)
        with job.writing() as stored:
            pending = stored.outbox.mark_delivered_alerts_done()
    return pending


def _without_muted_endings(alert: Alert) -> Alert:
    """Return an alert without the findings that are sent only to resolve a page."""
    kept = [each for each in alert.findings if not each.details.get(ONLY_FOR_PAGERS)]
    return replace(alert, findings=kept)


def _assessment_for_alert(job: Job, as_of: date | None, failure: str | None) -> Assessment | None:
    """Return the monitor's assessment to include in an alert, showing the run's failure if any.

    Return None if the run has failed and the assessment cannot be computed either.
    """
    try:
        assessment = job.store_as_of(as_of).status().assessment
    except Exception:
        # The error that failed the run can recur here, and must not block the alert about it.
        if failure:
            return None
        raise
    if failure and assessment.state != "failed":
        return with_failure(assessment, failure, utc_now().date())
    return assessment


def _warn_of_unknown_segments(job: Job) -> None:
    """Log a warning if a destination's `segments` setting names a segment that the store lacks.

    This is not an error, because the segment may be, for example, a hospital that has yet to start
    using the model.
    """
    requested = [(n, name) for n, each in enumerate(job.monitor.alerts) for name in each.segments]
    if not requested:
        return
    with job.reading() as stored:
        series_names = stored.windows.series
    for number, name in requested:
        if not any(is_in_segment(name, each) for each in series_names):
            job.host.log.warning(
                f"alerts.{number}.segments: there is no segment {name!r} so far, so nothing is "
                "sent about it. 'prefect-calibration history' shows those that there are."
            )


def _send_pending(
    job: Job,
    route: Route,
    channel: Channel,
    deliveries: Mapping[str | None, PendingDelivery],
    own: Alert | None,
) -> None:
    """Send one destination its pending alerts in order, stopping at the first failure.

    Before sending an alert, the run reserves it in the store for a short time, so that two runs do
    not both send it. No database lock is held during the send.

    Args:
        deliveries: By alert id, the delivery attempts that this run already knows of. If the store
            shows more, another run has just tried to send the alert, and this run stops.
        own: The alert that this run made, if any. Only that one may link to this run.
    """
    while True:
        with job.writing() as stored:
            if not (pending := stored.outbox.pending_for(route)):
                return
            alert, delivery = pending[0]
            # Another run has just tried this alert, and its attempt counts for both runs.
            if delivery.attempts > deliveries.get(alert.id, delivery).attempts:
                return
            is_claimed = stored.outbox.claim(alert.id, route.key, CLAIM_SECONDS)
        if not is_claimed:
            time.sleep(0.2)
            continue
        if channel.sender and not channel.is_pager:
            alert = _without_muted_endings(alert)
        if not alert.findings:
            with job.writing() as stored:
                stored.outbox.record_attempt(alert.id, route.key, None)
            continue
        run_url = job.host.run_url() if own and own.id == alert.id else None
        message = compose(job.monitor, replace(alert, run_url=run_url))
        error = _send_message(job, route, channel, message)
        incident_ids = dict.fromkeys(
            filter(None, (each.details.get("id") for each in alert.findings))
        )
        audit_record = {
            "to": route.setting,
            "title": message.title,
            "incidents": list(incident_ids),
        }
        with job.writing() as stored:
            stored.outbox.record_attempt(alert.id, route.key, error, audit_record)
        if error:
            job.host.log.warning(f"Could not send to {route.setting}: {error}")
            return
        job.host.log.info(f"Sent to {route.setting}: {message.title}")


def _send_message(job: Job, route: Route, channel: Channel, message: Message) -> str | None:
    """Send a message, and return the error text if that fails, or else None.

    For a service such as PagerDuty, the message is split into one part for each incident. Each part
    that arrives is recorded, so that a retry sends only the remaining parts.
    """
    if len(pages := channel.messages_for(message)) == 1:
        return channel.send(message)
    for page in pages:
        key = f"{route.key}/{short_hash(page.id)}"
        with job.writing() as stored:
            if stored.outbox.is_delivered(message.id, key):
                continue
        if error := channel.send(page):
            return error
        with job.writing() as stored:
            stored.outbox.record_attempt(message.id, key, None)
    return None


@dataclass(frozen=True)
class Outage:
    """Records that a monitor cannot use its store, and which destinations have been told so.

    Alerts are normally tracked in the outbox, but the outbox is part of the store. The host
    therefore keeps this record, in a file or a Prefect variable.

    Attributes:
        id: The id of the alert about the outage.
        began: The UTC time of the first failure, in ISO format.
        text: The error message.
        errors: By destination key, the error from the last attempt to send the alert, or None if
            the alert arrived.
    """

    id: str
    began: str
    text: str
    errors: dict[str, str | None]

    @property
    def alert(self) -> Alert:
        return Alert(self.id, datetime.fromisoformat(self.began), health_findings(self.text, {}))


def report_outage(job: Job, failure: str) -> None:
    """Tell the destinations that the store cannot be used, bypassing the outbox.

    Destinations that have already received this alert are skipped. Each of the others gets one
    attempt in each call.
    """
    monitor = job.monitor
    outage = saved_outage(job) or Outage(
        str(uuid4()), utc_now().isoformat(), failure[:_MAX_FAILURE_LENGTH], {}
    )
    for route in routes(monitor):
        routed_alert = route.filter_alert(outage.alert, latest={})
        if routed_alert and outage.errors.get(route.key, "untried"):
            error = outage.errors[route.key] = open_channel(route).send(
                compose(monitor, routed_alert)
            )
            ending = f": {error}" if error else "."
            job.host.log.warning(f"{'Could not tell' if error else 'Told'} {route.setting}{ending}")
            job.host.save_outage(monitor, vars(outage))


def saved_outage(job: Job) -> Outage | None:
    """Return the store outage that the host has on record for this monitor, if there is one."""
    record = job.host.load_outage(job.monitor) if job.monitor.alerts else None
    return Outage(**record) if record else None


def report_broken_file(fallback: FallbackMonitor, host: Host, failure: str) -> None:
    """Alert the destinations, only once, that the monitor's file cannot be loaded.

    The alert goes through the outbox if the readable part of the file identifies a usable store.
    Otherwise it is sent directly, and the host records that it was sent.
    """
    with Job(fallback.monitor, host) as job:
        with suppress(CalibrationError):
            if fallback.is_complete and not saved_outage(job) and _can_use_outbox(job):
                note_health(job, failure)
                deliver_alerts(job, failure=failure)
                return
        report_outage(job, failure)


def _can_use_outbox(job: Job) -> bool:
    """Return whether the outbox can safely carry an alert about a broken monitor file."""
    if not job.database.exists():
        return False
    with job.reading() as stored:
        # The mistake in the file may hide a destination. Using the outbox would then discard the
        # other alerts that are pending for that destination.
        return stored.runs.latest() is not None and stored.outbox.pending_topics() <= {
            MONITOR_TOPIC
        }
