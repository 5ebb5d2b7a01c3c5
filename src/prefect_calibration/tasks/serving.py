"""Defines the tasks that read a monitor's store from a flow that scores new cases."""

from pathlib import Path
from typing import Any

from prefect import get_run_logger

from prefect_calibration.config import Monitor
from prefect_calibration.core.columns import has_named_columns
from prefect_calibration.core.tally import Floats
from prefect_calibration.results.store import Status, Store
from prefect_calibration.samples.frames import FrameColumns
from prefect_calibration.tasks.steps import as_task


@as_task
def apply_recalibration(
    monitor: Monitor | str | Path, scores: Any, data: Any = None, *, version: str | None = None
) -> Floats:
    """Correct a model's raw scores with the monitor's live recalibration.

    Args:
        monitor: The path of a monitor file, `calibration-monitor/NAME`, or a `Monitor`.
        scores: The raw scores, or a data frame that has the column named in `predictions.value`.
        data: A data frame with the columns that `recalibration.by` lists, unless `scores` has them.
        version: The model version that made the scores, if the monitor sets `predictions.version`.

    Returns:
        An array of the corrected scores. They are unchanged if no recalibration is live.

    Raises:
        InputError: If a score is impossible, a column is missing, or the monitor has never run.

    Examples:
        >>> apply_recalibration("monitor.yml", [0.1, 0.5])
        array([0.1, 0.5])
    """
    store = Store(monitor)
    live = store.active_map(version=version)
    if has_named_columns(scores):
        data = scores if data is None else data
        if not live.classes:
            scores = FrameColumns(scores).column("scores", store.monitor.predictions.value)
    corrected = live.apply(scores, data)
    applied = "no recalibration" if live.is_identity else f"recalibration {live.version}"
    get_run_logger().info(f"{store.monitor.name}: applied {applied}.")
    return corrected


@as_task
def get_status(monitor: Monitor | str | Path) -> Status:
    """Return a monitor's current state from its store, without running the monitor.

    Args:
        monitor: The path of a monitor file, `calibration-monitor/NAME`, or a `Monitor`.

    Returns:
        The state, with the open incidents and the latest results.

    Raises:
        InputError: If the monitor has never run with its store. Otherwise a mistyped name would
            look like a monitor without drift.

    Examples:
        >>> get_status("monitor.yml").has_drift
        True
    """
    store = Store(monitor)
    store.require_a_run()
    return store.status()
