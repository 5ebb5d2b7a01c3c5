"""Calls the steps of a run in order.

The job's host runs each step, either as a Prefect task or as a plain function call.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import UTC, date, datetime
from typing import Any

from prefect_calibration.config import Monitor
from prefect_calibration.config.monitor import effective_now, mature_before, parse_reference
from prefect_calibration.config.routes import describe_destinations
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import DAY, Window
from prefect_calibration.engine.causes import explain_incidents, is_explanation_due
from prefect_calibration.engine.checks import check_quality, late_report_notes, unknown_exclusions
from prefect_calibration.engine.deliver import (
    deliver_alerts,
    note_health,
    report_outage,
    saved_outage,
)
from prefect_calibration.engine.incidents import (
    acknowledge_incidents,
    has_acknowledged,
    raise_again,
)
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.plan import ReadPlan, plan_doubtful, plan_reads
from prefect_calibration.engine.read import ReadResult, read_windows, store_windows, waiting_note
from prefect_calibration.engine.recalibrate import (
    advance_recalibration,
    is_recalibration_due,
    record_decision,
)
from prefect_calibration.engine.recent import watch_recent
from prefect_calibration.engine.report import write_report
from prefect_calibration.engine.source_identity import refuse_second_file, require_own_results
from prefect_calibration.engine.validation_set import update_validation_set
from prefect_calibration.engine.verdicts import compare_models, judge_windows
from prefect_calibration.errors import (
    CalibrationError,
    InputError,
    UnfinishedError,
    safe_error_message,
)
from prefect_calibration.recalibration.lifecycle import ProposalRequest
from prefect_calibration.registry.records import Registry
from prefect_calibration.results.store import Status
from prefect_calibration.sources.days import days_of_window
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.storage.runs import HistoryTransfer, Run, storable_settings
from prefect_calibration.storage.tables import has_same_segments_features_thresholds

_RECORDED_PREFIX = "This is recorded, but the"


def run_monitor(job: Job, as_of: date | None = None, since: date | None = None) -> Status:
    """Run a monitor once: read and judge what is new in the source, and send alerts.

    Args:
        as_of: A past day on which to pretend that the run takes place. The default is the present.
        since: The day from which to read the source again and replace the stored windows.

    Raises:
        UnfinishedError: The results are stored, but the report or an alert failed.
    """
    monitor, step = job.monitor, job.host.step
    moment = effective_now(monitor, as_of)
    with _reporting_outage(job):
        job.host.require_runnable(monitor)
        if since is None:
            refuse_second_file(job)
        run = step(start_run)(job, moment)
    notes: list[str] = []
    try:
        notes += _finish_earlier_reference(job, moment, since)
        notes += catch_up(job, moment, since)
        day = moment.astimezone(monitor.zone).date()
        if step(is_recalibration_due)(job, day):
            job.host.run_recalibration(job, day, recalibrate)
        if monitor.predictions.version or monitor.predictions.challengers:
            step(compare_models)(job)
        if has_acknowledged(job):
            step(raise_again)(job, moment)
    except Exception as error:
        _conclude_run(job, run, as_of, notes, failure=safe_error_message(error))
        raise
    status, errors = _conclude_run(job, run, as_of, notes)
    if job.alerts:
        job.host.on_checked(monitor, status)
    _raise_if_errors(errors)
    return status


def _finish_earlier_reference(job: Job, as_of: datetime, since: date | None) -> list[str]:
    """Finish judging against the old reference, after the user has moved the reference later.

    A new reference applies only from its own start. Any windows before that start which are still
    unjudged are therefore judged against the old reference.

    Returns:
        A list with one note for the user if the old reference could not be used, or else an empty
        list.
    """
    if (earlier_monitor := monitor_with_earlier_reference(job, as_of)) is None:
        return []
    try:
        with Job(earlier_monitor, job.host, alerts=job.alerts) as earlier_job:
            register_settings(earlier_job)
            catch_up(earlier_job, as_of, since, with_recent=False)
    except InputError as error:
        return [f"The earlier reference could not judge the windows up to the new one. {error}"]
    finally:
        register_settings(job)
    return []


def catch_up(
    job: Job, as_of: datetime, since: date | None, *, with_recent: bool = True
) -> list[str]:
    """Bring the store up to date: read, check and judge the windows, and search for causes.

    Args:
        since: The day from which to read the source again and replace the stored windows.
        with_recent: Whether to check the recent days as well.

    Returns:
        Notes for the user about the source.
    """
    step, log = job.host.step, job.host.log
    plan = step(plan_reads)(job, as_of, since)
    result = read_planned(job, plan)
    if result.needs_full_reread and not result.postponed_from:
        result += read_planned(job, step(plan_doubtful)(job, plan))
    notes = list(plan.source_summary.notes())
    if result.postponed_from:
        notes.append(waiting_note(job, result.postponed_from))
    elif purged := sorted(result.purged):
        notes.append(
            f"The source has lost rows or values of windows from {purged[0]} to {purged[-1]}, so "
            "their stored results are kept. If that was a correction, run with "
            f"--since {purged[0]}."
        )
    if job.monitor.validation_set is not None:
        notes += step(update_validation_set)(job, as_of, since)
    notes += unknown_exclusions(job) + late_report_notes(job)
    for note in notes:
        log.warning(note)
    log.info(f"New or changed windows: {len(result.saved)}.")
    span = plan.start and Window(
        plan.start, result.postponed_from or mature_before(job.monitor, as_of)
    )
    # The loop repeats only if another run changes a window between the checks and the verdicts.
    while span and (checks := step(check_quality)(job, span, plan.source_summary)):
        findings = step(judge_windows)(job, checks)
        _log_findings(job, findings or ())
        if findings is not None:
            break
    if with_recent and not result.postponed_from:
        _log_findings(job, step(watch_recent)(job, as_of, plan.source_summary, since))
    _explain_if_due(job)
    return notes


def _log_findings(job: Job, findings: Sequence[Finding]) -> None:
    for finding in findings:
        job.host.log.info(f"Incident {finding.event} ({finding.segment}): {finding.text}")


def read_planned(job: Job, plan: ReadPlan) -> ReadResult:
    """Read the plan's batches of windows from the source, and store each batch in order.

    Reading stops early if the source seems to be in the middle of a load.
    """

    def read_arguments() -> Iterator[dict[str, Any]]:
        total, started = sum(map(len, plan.batches)), 0
        for batch in plan.batches:
            started += len(batch)
            span = f"{batch[0].window.start} to {batch[-1].window.end}"
            job.host.log.info(
                f"Reading {span} (windows: {started} of {total}).",
                extra={"progress": (started - len(batch), total)},
            )
            yield {"source": job.source, "batch": batch, "shortcut": plan.checked_layout}

    result = ReadResult()
    if plan.batches:
        with closing(job.host.map(job.monitor, read_windows, read_arguments())) as batches:
            for batch in batches:
                result += job.host.step(store_windows)(job, batch, plan.policy)
                if result.postponed_from:
                    break
                for data in batch:
                    if any(data.window.end - DAY in span for span in plan.daily_spans):
                        job.days_read |= days_of_window(job.monitor, data)
                # A finished Prefect task holds its result in a reference cycle, so many batches
                # would stay in memory until Python's next full garbage collection.
                batch.clear()
    return result


def recalibrate(
    job: Job,
    as_of: date | None = None,
    request: ProposalRequest | None = None,
    *,
    deliver: bool = True,
) -> Registry:
    """Make the recalibration decisions that are due, and return the updated registry.

    Args:
        request: The user's explicit request to fit a candidate, if any.
        deliver: Whether to send alerts and write the report. If false, the caller must do both.
    """
    today = min(as_of or date.max, datetime.now(job.monitor.zone).date())
    _require_runnable(job)
    while job.host.step(advance_recalibration)(job, today, request):
        _explain_if_due(job)
    _explain_if_due(job)
    registry = job.store.recalibrations()
    if registry.note:
        job.host.log.info(f"Recalibration: {registry.note}")
    if deliver:
        job.host.on_decisions(job)
        _raise_if_errors(_try_delivery(job, as_of) + _try_report(job, _RECORDED_PREFIX))
    return registry


def decide_and_report(job: Job, decide: Callable[[Registry], Registry]) -> Registry:
    """Store a person's decision, update the causes and the report, and return the registry.

    Args:
        decide: A function that returns the registry with an approval, rejection or rollback added.
    """
    _require_runnable(job)
    job.host.step(record_decision)(job, decide)
    job.host.on_decisions(job)
    _explain_if_due(job)
    _raise_if_errors(_try_report(job, _RECORDED_PREFIX))
    return job.store.recalibrations()


def _require_runnable(job: Job) -> None:
    """Raise an error if the monitor cannot run on this host, or its name is taken in the store.

    The name is taken if the results stored under it belong to a different monitor.
    """
    job.host.require_runnable(job.monitor)
    require_own_results(job)


def acknowledge_and_report(
    job: Job, incident_ids: Sequence[str] | None, note: str, by: str | None, until: date | None
) -> list[Incident]:
    """Acknowledge some open incidents, or all if the ids are None, and rewrite the report."""
    _require_runnable(job)
    incidents = job.host.step(acknowledge_incidents)(job, incident_ids, note, by, until)
    job.host.on_decisions(job)
    _raise_if_errors(_try_report(job, _RECORDED_PREFIX))
    return incidents


def record_failed_run(job: Job, failure: str) -> None:
    """Record a failed run and send an alert about it, after a run died or could not start.

    Errors are ignored, since the store itself may be unavailable.
    """
    with suppress(CalibrationError):
        run = start_run(job, datetime.now(UTC))
        note_health(job, failure)
        finish_run(job, run, failure, [])
        deliver_alerts(job, failure=failure)


def _explain_if_due(job: Job) -> None:
    if is_explanation_due(job):
        with job.monitor.privacy.applied():
            job.host.step(explain_incidents)(job)


def _conclude_run(
    job: Job, run: Run, as_of: date | None, notes: list[str], failure: str | None = None
) -> tuple[Status, list[str]]:
    """Write the report, send alerts and record the end of the run.

    Args:
        failure: Why an earlier step of the run failed, if one did.

    Returns:
        The monitor's status, and the messages of all the errors in the run.
    """
    step = job.host.step
    errors = [failure] if failure else _try_report(job, as_of=as_of)
    if job.alerts:
        with _reporting_outage(job):
            step(note_health)(job, failure)
    job.host.on_decisions(job)
    errors += _try_delivery(job, as_of, failure)
    step(finish_run)(job, run, " ".join(errors) or None, notes)
    if errors:
        # The report is written again, so that its readers see that the run failed.
        _try_report(job)
    return step(publish_summary)(job, as_of), errors


def _try_delivery(job: Job, as_of: date | None, failure: str | None = None) -> list[str]:
    """Send new and pending alerts, and return error messages for any that were not delivered."""
    if not job.alerts or not (waiting := job.host.step(deliver_alerts)(job, as_of, failure)):
        return []
    job.host.on_undelivered(job.monitor, waiting)
    oldest_by_destination = {each.destination: each for each in reversed(waiting)}
    sentences = [each.sentence for each in reversed(oldest_by_destination.values())]
    return [*sentences, "The results are stored, and the next run will try again."]


def _try_report(job: Job, prefix: str = "The", as_of: date | None = None) -> list[str]:
    """Write the report if the monitor has one, and return a list of any error messages.

    Errors are returned instead of raised, because a failed report must not stop the alerts.

    Args:
        prefix: The words that come before "report was not written" in the error message.
    """
    try:
        if job.monitor.report:
            job.host.step(write_report)(job, as_of)
    except Exception as error:
        if not isinstance(error, CalibrationError):
            job.host.log.exception("The report failed.")
        return [f"{prefix} report was not written. {safe_error_message(error)}"]
    return []


def _raise_if_errors(errors: Sequence[str]) -> None:
    if errors:
        raise UnfinishedError(" ".join(errors))


@contextmanager
def _reporting_outage(job: Job) -> Iterator[None]:
    """Alert the destinations directly, without the outbox, if the enclosed code raises an error.

    Use this around the steps that must succeed before the outbox can be used. The error is
    re-raised.
    """
    try:
        yield
    except Exception as error:
        if job.alerts and job.monitor.alerts:
            job.host.step(report_outage)(job, safe_error_message(error))
        raise


def start_run(job: Job, as_of: datetime) -> Run:
    """Create or migrate the store, and record the start of the run and any change of settings.

    If an earlier run could not reach the store, it sent an alert about that without using the
    outbox. That alert is now added to the outbox, with a record of which destinations received it.
    """
    monitor = job.monitor
    job.database.register_monitor(monitor)
    outage = saved_outage(job)
    settings = {**storable_settings(monitor), "alerts": describe_destinations(monitor)}
    with job.writing() as stored:
        if stored.runs.latest() is None:
            job.host.log.info(
                "The store has no earlier run of this monitor: its history starts here."
            )
        _register_settings(stored)
        if settings != stored.decisions.latest_details("settings"):
            today, reason = datetime.now(monitor.zone).date(), "A run first saw these settings."
            stored.decisions.add(Decision("settings", today, reason, details=settings))
        run = stored.runs.start(job.host.run_id(), as_of)
        if outage:
            stored.outbox.import_alert(outage.alert, outage.errors)
    if outage:
        job.host.save_outage(monitor, None)
    return run


def register_settings(job: Job) -> None:
    """Record the job's settings in the store as the monitor's current settings."""
    with job.writing() as stored:
        _register_settings(stored)


def _register_settings(stored: StoreTransaction) -> None:
    """Record the monitor's current settings in the store.

    The store keeps a separate history for each fingerprint. If the fingerprint has changed, the
    incidents and verdicts that are still valid are copied from the old history to the new one.
    """
    if stored.runs.has_fingerprint_changed():
        HistoryTransfer(stored.verdicts).carry_over()
    previous_settings = stored.runs.record_settings()
    if previous_settings and not has_same_segments_features_thresholds(
        previous_settings, stored.monitor
    ):
        # All verdicts are out of date: the series share one false-alarm budget, and the reference
        # is measured at each decision threshold.
        stored.verdicts.invalidate_all()


def monitor_with_earlier_reference(job: Job, as_of: datetime) -> Monitor | None:
    """Return a copy of the monitor for judging the windows that precede a newly set reference.

    The copy uses the previous reference, and stops on the day on which the new reference starts.
    Return None if the user has not moved the reference later, or if all the windows before the new
    reference have already been judged.
    """
    monitor = job.monitor
    if not monitor.reference:
        return None
    with job.reading() as stored:
        earlier_settings = HistoryTransfer(stored.verdicts).unfinished_settings(
            mature_before(monitor, as_of)
        )
    if earlier_settings is None:
        return None
    setting = earlier_settings["reference"]
    until = min(monitor.reference.start, monitor.until or date.max)
    return monitor.model_copy(update={"reference": parse_reference(setting), "until": until})


def finish_run(job: Job, run: Run, failure: str | None, notes: Sequence[str]) -> None:
    """Record the end of the run, with its notes and any failure."""
    with job.writing() as stored:
        stored.runs.finish(run, failure, notes)


def publish_summary(job: Job, as_of: date | None) -> Status:
    """Publish a summary of the monitor's status through the host, and return that status."""
    store = job.store_as_of(as_of)
    status = store.status()
    job.host.publish(store, status)
    return status
