"""One monitor's run for a command. However it ends, it raises nothing."""

import traceback
from dataclasses import dataclass
from datetime import date

from prefect_calibration.cli.process import progress
from prefect_calibration.config import Monitor
from prefect_calibration.errors import CalibrationError
from prefect_calibration.server import ServerError, connected
from prefect_calibration.storage.status import Status
from prefect_calibration.storage.store import Store


@dataclass(frozen=True)
class Ending:
    """A run whose alert or report did not get out has both a status and an error."""

    monitor: Monitor
    status: Status | None = None
    error: CalibrationError | None = None


@dataclass(frozen=True)
class Job:
    monitor: Monitor
    as_of: date | None
    since: date | None
    alerts: bool

    def run(self) -> Ending:
        try:
            with progress(f"{self.monitor.name}: "):
                return self._run_flow()
        except CalibrationError as error:
            return Ending(self.monitor, error=error)
        except Exception:
            traceback.print_exc()
            return Ending(self.monitor, error=CalibrationError("failed unexpectedly."))

    def abandoned(self, error: CalibrationError) -> Ending:
        """End a run whose flow cannot itself tell anyone."""
        from prefect_calibration.flows.announce import announce_without_prefect

        if self.alerts and self.monitor.alerts:
            announce_without_prefect(self.monitor, str(error))
        return Ending(self.monitor, error=error)

    def _run_flow(self) -> Ending:
        from prefect_calibration.flows import monitor_calibration
        from prefect_calibration.flows.announce import UnfinishedError

        monitor = self.monitor
        try:
            with connected():
                status = monitor_calibration(monitor, self.as_of, self.since, self.alerts)
        except UnfinishedError as error:
            return Ending(monitor, Store(monitor).status(), error)
        except ServerError as error:
            return self.abandoned(error)
        return Ending(monitor, status)
