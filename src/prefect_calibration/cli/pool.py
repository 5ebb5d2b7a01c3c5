"""Running several monitors' flows at once, each in a process of its own.

Prefect's ProcessPoolTaskRunner is not used: it waits for ever on a task that ends in SystemExit or
KeyboardInterrupt.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from multiprocessing.process import BaseProcess

from prefect_calibration.cli.job import Ending, Job
from prefect_calibration.cli.process import prepare_process
from prefect_calibration.errors import CalibrationError
from prefect_calibration.server import ServerError, has_temporary_server, shared_url

_DIED = "The run's process died, perhaps for lack of memory. The next run will catch up."


def run_at_once(jobs: Sequence[Job], processes: int) -> Iterator[Ending]:
    """Each job's ending, as it comes."""
    try:
        url = shared_url()
    except ServerError as error:
        yield from (job.abandoned(error) for job in jobs)
        return
    if has_temporary_server():
        # These are refused here. A child would take the server for one that Dask can reach.
        yield from (job.run() for job in jobs if job.monitor.reads.dask)
        jobs = [job for job in jobs if not job.monitor.reads.dask]
    # A command that is stopped leaves semaphores, which Python removes with a warning.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    yield from _run_in_processes(deque(jobs), processes, url)


def _run_in_processes(waiting: deque[Job], processes: int, url: str) -> Iterator[Ending]:
    idle: list[ProcessPoolExecutor] = []
    running: dict[Future[Ending], tuple[Job, ProcessPoolExecutor]] = {}
    with ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < processes:
                process = idle.pop() if idle else stack.enter_context(_one_process(url))
                job = waiting.popleft()
                running[process.submit(job.run)] = job, process
            done = next(as_completed(running))
            job, process = running.pop(done)
            if done.exception():
                yield job.abandoned(CalibrationError(_DIED))
            else:
                idle.append(process)
                yield done.result()


def _one_process(url: str) -> ProcessPoolExecutor:
    """A process that dies fails all the work in its pool, so each has a pool to itself."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_process, (url,))


def _start_process(url: str) -> None:
    os.environ["PREFECT_API_URL"] = url
    prepare_process()
    # Ctrl-C reaches every process. The command decides what becomes of this one.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()


def _end_with(parent: BaseProcess) -> None:
    """A pool's process would outlive a command that was killed, and wait for work for ever."""
    parent.join()
    os._exit(1)
