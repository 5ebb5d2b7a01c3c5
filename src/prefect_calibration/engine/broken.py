"""Telling a monitor's destinations that its file cannot be used."""

from contextlib import suppress

from prefect_calibration.config.addressee import Addressee
from prefect_calibration.core.errors import CalibrationError
from prefect_calibration.core.findings import MONITOR
from prefect_calibration.engine.deliver import deliver_alerts, remembered_outage, report_outage
from prefect_calibration.engine.host import Host
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.runs import note_health


def report_broken_file(addressee: Addressee, host: Host, failure: str) -> None:
    """Once: the store remembers it or, where the file does not say which that is, the host."""
    with Job(addressee.monitor, host) as job:
        with suppress(CalibrationError):
            if addressee.is_whole and not remembered_outage(job) and _can_use_outbox(job):
                note_health(job, failure)
                deliver_alerts(job)
                return
        report_outage(job, failure)


def _can_use_outbox(job: Job) -> bool:
    if not job.database.exists():
        return False
    with job.reading() as stored:
        # It would drop what waits for a destination that the mistake has hidden.
        return stored.runs.latest() is not None and stored.outbox.topics_waiting() <= {MONITOR}
