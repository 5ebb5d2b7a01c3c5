"""Recording that a run began and how it ended."""

from collections.abc import Sequence
from datetime import date, datetime

from prefect_calibration.config import Monitor
from prefect_calibration.config.maturity import mature_before
from prefect_calibration.config.routes import on_record
from prefect_calibration.config.sections import PERFECT, DateRange
from prefect_calibration.core.decisions import Decision
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.outage import remembered_outage
from prefect_calibration.results.store import Status
from prefect_calibration.storage.database import Stored
from prefect_calibration.storage.handover import Handover
from prefect_calibration.storage.runs import Run, shown_settings
from prefect_calibration.storage.scope import has_same_extras


def start_run(job: Job, as_of: datetime) -> Run:
    """Create or migrate the store, and enter the run."""
    monitor = job.monitor
    job.database.enter(monitor)
    outage = remembered_outage(job)
    settings = {**shown_settings(monitor), "alerts": on_record(monitor)}
    with job.writing() as stored:
        if stored.runs.latest() is None:
            job.host.log.info(
                "The store has no earlier run of this monitor: its history starts here."
            )
        _enter(stored)
        if settings != stored.decisions.latest_details("settings"):
            today, reason = datetime.now(monitor.zone).date(), "A run first saw these settings."
            stored.decisions.add(Decision("settings", today, reason, details=settings))
        run = stored.runs.start(job.host.run_id(), as_of)
        if outage:
            stored.outbox.adopt(outage.alert, outage.errors)
    if outage:
        job.host.keep_outage(monitor, None)
    return run


def enter_settings(job: Job) -> None:
    with job.writing() as stored:
        _enter(stored)


def _enter(stored: Stored) -> None:
    if stored.runs.follows_other_settings():
        Handover(stored.judgements).take_over()
    before = stored.runs.enter_settings()
    if before and not has_same_extras(before, stored.monitor):
        # The series share the false alarms, and the reference is measured at each threshold.
        stored.judgements.outdate()


def earlier_reference(job: Job, as_of: datetime) -> Monitor | None:
    """The monitor with its earlier reference, if windows before the new one are still to judge."""
    monitor = job.monitor
    if not monitor.reference:
        return None
    with job.reading() as stored:
        earlier = Handover(stored.judgements).unfinished(mature_before(monitor, as_of))
    if earlier is None:
        return None
    given, until = earlier["reference"], min(monitor.reference.start, monitor.until or date.max)
    reference = given and (PERFECT if given == PERFECT.value else DateRange.model_validate(given))
    return monitor.model_copy(update={"reference": reference, "until": until})


def finish_run(job: Job, run: Run, failure: str | None, notes: Sequence[str]) -> None:
    with job.writing() as stored:
        stored.runs.finish(run, failure, notes)


def publish_summary(job: Job, as_of: date | None) -> Status:
    store = job.store_as_of(as_of)
    status = store.status()
    job.host.publish(store, status)
    return status
