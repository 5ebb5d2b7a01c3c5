"""Provides what all the flows share: their decorator, their parameters' types and their job."""

from collections.abc import Callable
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.runtime import flow_run
from pydantic import Field, InstanceOf, WithJsonSchema

from prefect_calibration.config import Monitor
from prefect_calibration.flows.host import InterruptibleTaskRunner
from prefect_calibration.server.client import ensure_server

P = ParamSpec("P")
R = TypeVar("R")


def title(text: str) -> Any:
    """Return the annotation that gives a flow's parameter a title in Prefect's forms."""
    # Prefect overwrites a field's own title with the parameter's name.
    return Field(json_schema_extra={"title": text})


MonitorOrPath = Annotated[
    InstanceOf[Monitor] | Path | str, WithJsonSchema({"type": "string"}), title("Monitor")
]
"""A monitor or its location. A deployment takes only a location, as its parameters are public."""


def optional(label: str, **schema: Any) -> WithJsonSchema:
    """Return the schema of a parameter that may be None, for which a form shows an input.

    With Pydantic's own schema, Prefect's form opens on the words "Property is type None".
    """
    return WithJsonSchema(
        {"anyOf": [{"title": label, **schema}, {"title": "Not set", "enum": [None]}]}
    )


OptionalText = Annotated[str | None, optional("Text", type="string")]
OptionalDay = Annotated[date | None, optional("Date", type="string", format="date")]


def as_monitor(monitor: MonitorOrPath) -> Monitor:
    return monitor if isinstance(monitor, Monitor) else Monitor.from_file(monitor)


def monitor_name() -> str:
    """Return the name of the monitor that was passed to the current flow run."""
    given = flow_run.parameters["monitor"]
    try:
        return as_monitor(given).name
    except ValueError:
        # The flow itself will say what is wrong with the file.
        return Path(given).stem


def dated_name(subject: str | None = None) -> str:
    """Return a name for the current flow run, such as `readmission as of 2025-09-01`."""
    day = flow_run.parameters.get("as_of") or datetime.now(UTC)
    return f"{subject or monitor_name()} as of {day:%Y-%m-%d}"


class _FlowWithServer(Flow[P, R]):
    """A flow that starts this package's temporary Prefect server if no server is configured.

    Prefect's own temporary server is not used, because it has no password.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ensure_server():
            return super().__call__(*args, **kwargs)


def flow(run_name: Callable[[], str] = dated_name) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Return a decorator that makes a function one of this package's flows."""

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        return _FlowWithServer(
            function,
            function.__name__.replace("_", "-"),
            flow_run_name=run_name,
            # Prefect's UI shows the description, and the rest of the docstring is for programmers.
            description=(function.__doc__ or "").partition("\n")[0],
            task_runner=InterruptibleTaskRunner(),
            persist_result=False,
        )

    return decorate
