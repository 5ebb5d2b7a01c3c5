"""Telling a monitor's destinations, once, that its store or its file cannot be used."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from uuid import uuid4

from prefect_calibration.alerts.destinations import open_channel
from prefect_calibration.alerts.message import compose
from prefect_calibration.config.addressee import Addressee
from prefect_calibration.config.routes import routes
from prefect_calibration.core.findings import MONITOR, Alert
from prefect_calibration.core.windows import utc_now
from prefect_calibration.engine.deliver import deliver_alerts, note_health
from prefect_calibration.engine.host import Host
from prefect_calibration.engine.job import Job
from prefect_calibration.errors import CalibrationError
from prefect_calibration.incidents.notifications import health_news

_LONGEST_TEXT = 1_000


@dataclass(frozen=True)
class Outage:
    """That the store, and so its outbox, is out of reach or unknown. The host remembers it.

    `errors` has how the last send to each destination ended: None if it arrived.
    """

    id: str
    began: str
    text: str
    errors: dict[str, str | None]

    @property
    def alert(self) -> Alert:
        return Alert(self.id, datetime.fromisoformat(self.began), health_news(self.text, {}))


def report_outage(job: Job, failure: str) -> None:
    """Try once each destination that has not yet heard of this outage."""
    monitor = job.monitor
    outage = remembered_outage(job) or Outage(
        str(uuid4()), utc_now().isoformat(), failure[:_LONGEST_TEXT], {}
    )
    for route in routes(monitor):
        share = route.share_of(outage.alert, latest={})
        if share and outage.errors.get(route.key, "untried"):
            error = outage.errors[route.key] = open_channel(route).send(compose(monitor, share))
            ending = f": {error}" if error else "."
            job.host.log.warning(f"{'Could not tell' if error else 'Told'} {route.setting}{ending}")
            job.host.keep_outage(monitor, vars(outage))


def remembered_outage(job: Job) -> Outage | None:
    kept = job.host.recall_outage(job.monitor) if job.monitor.alerts else None
    return Outage(**kept) if kept else None


def report_broken_file(addressee: Addressee, host: Host, failure: str) -> None:
    """Once: the store remembers it or, where the file does not say which that is, the host."""
    with Job(addressee.monitor, host) as job:
        with suppress(CalibrationError):
            if addressee.is_whole and not remembered_outage(job) and _can_use_outbox(job):
                note_health(job, failure)
                deliver_alerts(job, failure=failure)
                return
        report_outage(job, failure)


def _can_use_outbox(job: Job) -> bool:
    if not job.database.exists():
        return False
    with job.reading() as stored:
        # It would drop what waits for a destination that the mistake has hidden.
        return stored.runs.latest() is not None and stored.outbox.topics_waiting() <= {MONITOR}
