"""What the tasks share: when they are tried again, where they log, and names in Prefect."""

import hashlib
import logging
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import MissingContextError

from prefect_calibration.errors import TransientError

P = ParamSpec("P")
R = TypeVar("R")

LOGGERS = ("prefect.flow_runs.calibration", "prefect.task_runs.calibration")
RETRY_SECONDS = [1.0, 3.0, 9.0]


def database_task(function: Callable[P, R]) -> Task[P, R]:
    """A task that is never cached, and is tried again only after a passing database fault."""
    return Task(
        function,
        name=function.__name__.replace("_", "-"),
        retries=len(RETRY_SECONDS),
        retry_delay_seconds=RETRY_SECONDS,
        retry_condition_fn=_is_transient,
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def _is_transient(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


def logger() -> "logging.Logger | logging.LoggerAdapter[logging.Logger]":
    """A child of Prefect's run logger, so that the command can show these lines alone."""
    try:
        return get_run_logger().getChild("calibration")  # type: ignore[union-attr]
    except MissingContextError:
        return logging.getLogger("prefect_calibration")


def slug(name: str) -> str:
    """A monitor's name as Prefect takes it for a key. Different names stay different.

    >>> slug("covid-test"), slug("Sepsis / ICU")
    ('covid-test', 'sepsis-icu-ccc98bd8')
    """
    plain = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
    if plain == name:
        return name
    return f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip("-")
