"""The end of a run: everyone is told, or the run fails."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from prefect_calibration.config import Monitor
from prefect_calibration.errors import CalibrationError
from prefect_calibration.routes import Waiting
from prefect_calibration.tasks.deliver import deliver_alerts
from prefect_calibration.tasks.events import emit_undelivered
from prefect_calibration.tasks.runs import finish_run, note_health, start_run


class UnfinishedError(CalibrationError):
    """The results are stored, but an alert or the report did not get out."""


def announce(monitor: Monitor) -> None:
    """Make one alert of what has been found, and deliver it along with any that still wait."""
    if waiting := deliver_alerts(monitor):
        emit_undelivered(monitor, waiting)
        raise UnfinishedError(_undelivered(waiting))


def announce_without_prefect(monitor: Monitor, failure: str) -> None:
    """Record and tell that no flow could run, as far as that is possible without a server."""
    with suppress(CalibrationError):
        run = start_run.fn(monitor, datetime.now(UTC))
        finish_run.fn(monitor, run, failure, [])
        note_health.fn(monitor, failure)
        deliver_alerts.fn(monitor)


def reason(error: Exception) -> str:
    """Why a run failed. Only our own errors are known to hold no secret."""
    if isinstance(error, CalibrationError):
        return str(error)
    return f"An unexpected {type(error).__name__}. The run's log in Prefect has the details."


def _undelivered(waiting: Sequence[Waiting]) -> str:
    oldest = {each.destination: each for each in reversed(waiting)}
    sentences = [each.sentence for each in reversed(oldest.values())]
    return " ".join([*sentences, "The results are stored, and the next run will try again."])
