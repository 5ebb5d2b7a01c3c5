"""What is left of a broken monitor file: enough to tell its destinations that it is broken."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from prefect_calibration.config import Monitor
from prefect_calibration.config.file import legible_settings
from prefect_calibration.config.sections import Destination
from prefect_calibration.config.values import from_home

# The source and Dask are never opened. They decide whether Prefect hosts the monitor's runs.
_KEPT = ("name", "store", "source", "reads", "report_url")
_NOTHING_TO_READ = {
    "source": "sqlite://",
    "predictions": {"table": "none", "time": "none", "value": "none"},
    "outcomes": {"value": "none", "delay": 0},
}


@dataclass(frozen=True)
class Addressee:
    """`monitor` can only send. `is_whole` if its name, store and destinations are the file's."""

    monitor: Monitor
    is_whole: bool


def addressee(path: Path) -> Addressee | None:
    """None if no destination can be read."""
    written = legible_settings(path, (*_KEPT, "folder", "alerts"))
    folder = path.absolute().parent / from_home(Path(str(written.get("folder") or "")))
    kept: dict[str, Any] = {}
    base = {**_NOTHING_TO_READ, "name": "monitor", "folder": folder}
    # The file's own name stands in for one that cannot be read.
    for key, value in [("name", path.stem), *((key, written.get(key)) for key in _KEPT)]:
        with suppress(ValidationError):
            if value is not None:
                Monitor.model_validate({**base, key: value})
                kept[key] = value
    listed = written.get("alerts") or []
    listed, alerts = listed if isinstance(listed, list) else [listed], []
    for each in listed:
        with suppress(ValidationError):
            alerts.append(Destination.model_validate(each))
    if not alerts:
        return None
    monitor = Monitor.model_validate(base | kept).model_copy(update={"alerts": tuple(alerts)})
    has_place = all(key in kept for key in written.keys() & {"store"}) and "name" in written
    is_named = kept.get("name") == written.get("name")
    return Addressee(monitor, has_place and is_named and len(alerts) == len(listed))
