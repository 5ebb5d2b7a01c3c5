"""Running several monitors at once, on Prefect's process pool."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from multiprocessing.process import BaseProcess

from prefect import get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture, as_completed
from prefect.settings import temporary_settings
from prefect.task_runners import ProcessPoolTaskRunner

from prefect_calibration.cli.job import Ending, Job
from prefect_calibration.cli.process import prepare_process
from prefect_calibration.errors import CalibrationError
from prefect_calibration.server import ServerError, connect

_DIED = "The run's process died, perhaps for lack of memory. The next run will catch up."


def run_at_once(jobs: Sequence[Job], processes: int) -> Iterator[Ending]:
    """Each job's ending, as it comes."""
    try:
        connect()
    except ServerError as error:
        yield from (job.abandoned(error) for job in jobs)
        return
    # A command that is stopped leaves semaphores, which Python removes with a warning.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    # Without its address, each process would start a temporary server of its own.
    with temporary_settings({"api.url": str(get_client(sync_client=True).api_url)}):
        yield from _run_in_processes(deque(jobs), processes)


def _run_in_processes(waiting: deque[Job], processes: int) -> Iterator[Ending]:
    idle: list[ProcessPoolTaskRunner] = []
    running: dict[PrefectFuture[Ending], tuple[Job, ProcessPoolTaskRunner]] = {}
    with ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < processes:
                # A process that dies breaks its pool, so each has a pool to itself.
                runner = idle.pop() if idle else stack.enter_context(_one_process())
                job = waiting.popleft()
                running[runner.submit(_run_monitor, {"job": job})] = job, runner
            done = next(iter(as_completed(list(running))))
            job, runner = running.pop(done)
            try:
                yield done.result()
            except BrokenExecutor:
                yield job.abandoned(CalibrationError(_DIED))
            else:
                idle.append(runner)


@task(name="run-monitor", cache_policy=NO_CACHE, persist_result=False)
def _run_monitor(job: Job) -> Ending:
    return job.run()


def _one_process() -> ProcessPoolTaskRunner:
    return ProcessPoolTaskRunner(max_workers=1, initializer=_start_process)


def _start_process() -> None:
    prepare_process()
    # Ctrl-C reaches every process. The command decides what becomes of this one.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()


def _end_with(parent: BaseProcess) -> None:
    """A pool's process would outlive a command that was killed, and wait for work forever."""
    parent.join()
    os._exit(1)
