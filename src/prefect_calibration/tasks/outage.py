"""Telling people that the monitor cannot run when its store, and so its outbox, is out of reach.

A Prefect variable then remembers who was told. The next run that reaches the store moves that
into the outbox.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast
from uuid import uuid4

from prefect.runtime import flow_run
from prefect.variables import Variable

from prefect_calibration.alerts.destinations import open_channel
from prefect_calibration.alerts.message import compose
from prefect_calibration.config import Monitor
from prefect_calibration.drift.findings import health_news
from prefect_calibration.routes import Alert, routes
from prefect_calibration.storage.tables import now
from prefect_calibration.tasks.common import database_task, logger, slug

_LONGEST_TEXT = 1_000


@dataclass(frozen=True)
class Outage:
    """`errors` has how the last send to each destination ended: None if it arrived."""

    id: str
    began: str
    text: str
    errors: dict[str, str | None]

    @property
    def alert(self) -> Alert:
        return Alert(self.id, datetime.fromisoformat(self.began), health_news(self.text, {}))


@database_task
def report_outage(monitor: Monitor, failure: str) -> None:
    """Try once each destination that has not yet heard of this outage."""
    outage = remembered_outage(monitor) or Outage(
        str(uuid4()), now().isoformat(), failure[:_LONGEST_TEXT], {}
    )
    for route in routes(monitor):
        share = route.share_of(outage.alert, latest={})
        if share and outage.errors.get(route.key, "untried"):
            error = outage.errors[route.key] = open_channel(route).send(compose(monitor, share))
            ending = f": {error}" if error else "."
            logger().warning(f"{'Could not tell' if error else 'Told'} {route.setting}{ending}")
            if flow_run.id:
                Variable.set(_variable(monitor), vars(outage), overwrite=True)


def remembered_outage(monitor: Monitor) -> Outage | None:
    stored = Variable.get(_variable(monitor)) if flow_run.id and monitor.alerts else None
    return Outage(**cast(dict[str, Any], stored)) if stored else None


def forget_outage(monitor: Monitor) -> None:
    Variable.unset(_variable(monitor))


def _variable(monitor: Monitor) -> str:
    return f"calibration-outage-{slug(monitor.name)}"
