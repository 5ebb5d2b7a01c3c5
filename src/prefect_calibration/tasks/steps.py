"""Wraps functions, such as the engine's steps, as Prefect tasks with a name and a retry policy."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State

from prefect_calibration.engine.job import RETRY_SECONDS
from prefect_calibration.errors import TransientError
from prefect_calibration.server.client import ensure_server

P = ParamSpec("P")
R = TypeVar("R")


class _TaskWithServer(Task[P, R]):
    """A task that starts this package's temporary Prefect server if it is called without one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ensure_server():
            return super().__call__(*args, **kwargs)


def as_task(step: Callable[P, R]) -> Task[P, R]:
    """Wrap a function as a Prefect task that retries only on `TransientError`.

    The task is never cached and its result is never persisted, so no rows reach Prefect's storage.
    """
    return _TaskWithServer(
        step,
        name=step.__name__.replace("_", "-"),
        retries=len(RETRY_SECONDS),
        retry_delay_seconds=RETRY_SECONDS,
        retry_condition_fn=_is_transient,
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def _is_transient(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)
