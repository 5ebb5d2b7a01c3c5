"""Spreading a run's reads over the flow's task runner, or over a Dask cluster."""

import sys
from collections import deque
from collections.abc import Iterator
from datetime import date
from typing import Any

from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from prefect_calibration.config import Monitor
from prefect_calibration.tasks.cluster import dask_runner
from prefect_calibration.tasks.common import logger
from prefect_calibration.tasks.plan import Plan
from prefect_calibration.tasks.read import Outcome, read_windows


class Threads(ThreadPoolTaskRunner[Any]):
    """Lets a run that is stopped end without waiting for its queries, which may take minutes."""

    def cancel_all(self) -> None:
        if not _is_stop(sys.exception()):
            super().cancel_all()

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        if not _is_stop(exc_value):
            super().__exit__(exc_type, exc_value, traceback)


def _is_stop(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, Exception)


def read_batches(monitor: Monitor, plan: Plan, since: date | None) -> list[Outcome]:
    reads, calls = monitor.reads, _calls(monitor, plan, since)
    if not (reads.dask and plan.batches):
        return _gather((read_windows.submit(**call) for call in calls), reads.concurrency)
    with dask_runner(reads.dask) as runner:
        futures = (runner.submit(read_windows, call) for call in calls)
        # A cluster without workers would hold the run for ever.
        return _gather(futures, reads.concurrency, reads.timeout.total_seconds())


def _gather(
    futures: Iterator[PrefectFuture[Outcome]], at_once: int, seconds: float | None = None
) -> list[Outcome]:
    """Take a future, which starts its read, only while fewer than `at_once` are running."""
    outcomes: list[Outcome] = []
    running: deque[PrefectFuture[Outcome]] = deque()
    try:
        for future in futures:
            running.append(future)
            if len(running) == at_once:
                outcomes.append(running.popleft().result(seconds))
        while running:
            outcomes.append(running.popleft().result(seconds))
    except TimeoutError:
        raise
    except Exception:
        # The run is not over while a read may still write to the store.
        for future in running:
            future.wait(seconds)
        raise
    return outcomes


def _calls(monitor: Monitor, plan: Plan, since: date | None) -> Iterator[dict[str, Any]]:
    """The parameters of each read, which is logged as it is taken."""
    total, started = sum(map(len, plan.batches)), 0
    for batch in plan.batches:
        started += len(batch)
        span = f"{batch[0].window.start} to {batch[-1].window.end}"
        logger().info(f"Reading {span} (windows: {started} of {total}).")
        yield {
            "monitor": monitor,
            "layout": plan.layout,
            "shortcut": plan.shortcut,
            "batch": batch,
            "first_day": plan.extent.first_day,
            "since": since,
        }
