"""What the flows' parameters share."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from prefect.runtime import flow_run
from pydantic import InstanceOf, WithJsonSchema

from prefect_calibration.config import Monitor

MonitorOrPath = Annotated[InstanceOf[Monitor] | Path | str, WithJsonSchema({"type": "string"})]
"""A deployment takes only a path: Prefect stores parameters in clear, passwords and all."""


def as_monitor(monitor: MonitorOrPath) -> Monitor:
    return monitor if isinstance(monitor, Monitor) else Monitor.from_file(monitor)


def run_name() -> str:
    """Such as `readmission as of 2025-09-01`."""
    given = flow_run.parameters
    try:
        name = as_monitor(given["monitor"]).name
    except ValueError:
        # The flow itself will say what is wrong with the file.
        name = Path(given["monitor"]).stem
    return f"{name} as of {given.get('as_of') or datetime.now(UTC):%Y-%m-%d}"
