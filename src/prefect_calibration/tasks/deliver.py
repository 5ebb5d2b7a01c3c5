"""Sealing a run's findings into one alert, and sending what the outbox holds."""

import time
from collections.abc import Mapping

from prefect_calibration.alerts.destinations import Channel, open_channel
from prefect_calibration.alerts.message import compose
from prefect_calibration.config import Monitor
from prefect_calibration.routes import Route, Waiting, routes
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.outbox import Outbox
from prefect_calibration.tasks.common import database_task, logger
from prefect_calibration.tasks.events import emit_findings

BACK_OFF_SECONDS = (1.0, 4.0)


@database_task
def deliver_alerts(monitor: Monitor) -> list[Waiting]:
    """Returns what could not be delivered, which the next run tries again."""
    database = Database(monitor)
    with database.writing() as connection:
        outbox = Outbox(connection, monitor)
        alert, waiting = outbox.seal(), outbox.settle()
    if alert:
        emit_findings(monitor, alert)
    for pause in (0, *BACK_OFF_SECONDS):
        if not waiting:
            break
        time.sleep(pause)
        for route in routes(monitor):
            seen = {each.alert_id: each for each in waiting if each.destination == route.setting}
            if seen:
                _send_owed(database, route, open_channel(route), seen)
        with database.writing() as connection:
            waiting = Outbox(connection, monitor).settle()
    return waiting


def _send_owed(
    database: Database, route: Route, channel: Channel, seen: Mapping[str | None, Waiting]
) -> None:
    """Send a destination its alerts in order, up to the first that fails.

    Each is sent under the monitor's lock. So two runs cannot both send it, and a run that is
    killed leaves no claim behind.
    """
    while True:
        with database.writing() as connection:
            outbox = Outbox(connection, database.monitor)
            if not (owed := outbox.owed(route)):
                return
            alert, state = owed[0]
            # Another run has just tried. Runs that overlap share their attempts.
            if state.attempts > seen.get(alert.id, state).attempts:
                return
            message = compose(database.monitor, alert)
            error = channel.send(message)
            outbox.record(alert.id, route.key, error)
        if error:
            logger().warning(f"Could not send to {route.setting}: {error}")
            return
        logger().info(f"Sent to {route.setting}: {message.title}")
