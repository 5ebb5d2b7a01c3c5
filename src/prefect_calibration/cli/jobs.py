"""Runs monitors for the command line, one after another or in parallel processes.

A failed run returns its error instead of raising it, so that the other monitors still run.

Prefect's ProcessPoolTaskRunner is not used, because it waits for ever on a task that ends in
SystemExit or KeyboardInterrupt.
"""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from datetime import date
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from threading import Thread
from typing import cast

from prefect_calibration.cli.terminal import handle_stop_signal, hosting_context, prepare_process
from prefect_calibration.config import Monitor
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.pipeline import record_failed_run, run_monitor
from prefect_calibration.errors import CalibrationError, ServerError, UnfinishedError
from prefect_calibration.results.store import Status, Store

_PROCESS_DIED_MESSAGE = (
    "The run's process died, perhaps for lack of memory. The next run will catch up."
)


@dataclass(frozen=True)
class RunResult:
    """The result of running one monitor: its status, the error that stopped it, or both.

    Both are set if the run judged its windows, but failed to send an alert or write the report.
    """

    monitor: Monitor
    status: Status | None = None
    error: CalibrationError | None = None


@dataclass(frozen=True)
class RunOptions:
    """Holds the options of the `run` command, and runs a monitor with them.

    Attributes:
        as_of: If set, the run takes the start of this day as the current time.
        since: If set, the windows from this day on are read from the source again, even if they are
            already stored.
        alerts: Whether to send alerts. If false, the run's findings are never sent.
        prefect: Whether to force the run to be a Prefect flow. If false, it is a flow only if the
            monitor's settings need Prefect or a Prefect server is configured.
        verbose: Whether to print each step of the run, and then the whole status.
    """

    as_of: date | None = None
    since: date | None = None
    alerts: bool = True
    prefect: bool = False
    verbose: bool = False

    def run(self, monitor: Monitor) -> RunResult:
        """Run one monitor, and return any error in the result instead of raising it."""
        try:
            return RunResult(monitor, self._run_and_get_status(monitor))
        except UnfinishedError as error:
            return RunResult(monitor, Store(monitor, as_of=self.as_of).status(), error)
        except ServerError as error:
            return self.report_failure(monitor, error)
        except CalibrationError as error:
            return RunResult(monitor, error=error)
        except Exception:
            traceback.print_exc()
            return RunResult(monitor, error=CalibrationError("failed unexpectedly."))

    def report_failure(self, monitor: Monitor, error: CalibrationError) -> RunResult:
        """Send the failure alert for a run that could not send its own, and return a failed result.

        This is needed if the run's process died, or if the Prefect server could not be reached.
        """
        if self.alerts and monitor.alerts:
            with Job(monitor) as job:
                record_failed_run(job, str(error))
        return RunResult(monitor, error=error)

    def _run_and_get_status(self, monitor: Monitor) -> Status:
        """Run one monitor, directly or as a Prefect flow, and return its status."""
        with (
            hosting_context(monitor, self.prefect, verbose=self.verbose) as flows,
            Job(monitor, alerts=self.alerts) as job,
        ):
            if flows:
                return cast(
                    Status, flows.monitor_calibration(monitor, self.as_of, self.since, self.alerts)
                )
            return run_monitor(job, self.as_of, self.since)


def run_all(
    monitors: Sequence[Monitor], options: RunOptions, processes: int
) -> Generator[RunResult, None, None]:
    """Run the monitors in up to `processes` processes, and yield each result as its run ends."""
    processes = min(len(monitors), processes)
    if processes <= 1:
        yield from map(options.run, monitors)
        return
    # An interrupted command leaves semaphores behind, and Python warns when it removes them.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    idle_pools: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()

    def run_in_process(monitor: Monitor) -> RunResult | Monitor:
        """Run a monitor in an idle worker process, and return the result.

        If the process dies, return the monitor itself, so that the caller can report the failure.
        """
        pool = idle_pools.get()
        try:
            return pool.submit(options.run, monitor).result()
        except BrokenExecutor:
            pool = _single_process_pool()
            return monitor
        finally:
            idle_pools.put(pool)

    for _ in range(processes):
        idle_pools.put(_single_process_pool())
    threads = ThreadPoolExecutor(processes)
    try:
        for future in as_completed(
            [threads.submit(run_in_process, monitor) for monitor in monitors]
        ):
            if isinstance(result := future.result(), Monitor):
                result = options.report_failure(result, CalibrationError(_PROCESS_DIED_MESSAGE))
            yield result
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _single_process_pool() -> ProcessPoolExecutor:
    """Create a process pool with a single worker.

    Each worker has its own pool, because a worker that dies fails all the work in its pool.
    """
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initialise_worker)


def initialise_worker() -> None:
    """Initialise a worker process, so that it ignores Ctrl-C and exits when its parent does."""
    prepare_process()
    # Ctrl-C is sent to every process, but the parent decides when its workers stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, handle_stop_signal)
    Thread(target=_exit_with_parent, args=[multiprocessing.parent_process()], daemon=True).start()


def _exit_with_parent(parent: BaseProcess) -> None:
    """Wait for the parent process to end, and then exit this process.

    Otherwise a worker whose parent was killed would wait for work for ever.
    """
    parent.join()
    os._exit(1)
