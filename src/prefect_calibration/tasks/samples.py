"""Defines the tasks that measure one sample, such as a new model's validation set."""

from dataclasses import replace
from typing import Any

from prefect.artifacts import create_markdown_artifact

from prefect_calibration.core.panel import Panel
from prefect_calibration.core.serialization import slug
from prefect_calibration.errors import GateError
from prefect_calibration.samples.measure import measure
from prefect_calibration.tasks.steps import as_task


@as_task
def measure_calibration(
    data: Any, scores: Any = None, *, name: str = "sample", **options: Any
) -> Panel:
    """Measure the calibration of a sample, and leave an artifact with its verdict and metrics.

    Args:
        data: A pandas or Polars data frame, or else the outcomes.
        scores: The scores, unless you passed a frame.
        name: What the sample is called. The artifact's key is `calibration-sample-NAME`.
        **options: Any option of `measure`, such as `prediction`, `outcome` or `reference`.

    Returns:
        The metrics and tables of the sample, with its verdict. It holds none of the rows.

    Raises:
        InputError: If a column or option cannot be used, or too many rows are bad.

    Examples:
        >>> import pandas as pd
        >>> frame = pd.read_csv("scores.csv")
        >>> measure_calibration(frame, prediction="risk", outcome="readmitted").rows
        39000
    """
    # Importing Matplotlib here keeps it out of the processes that only serve flows.
    from prefect_calibration.report.artifact import sample_summary_page

    panel = _without_rows(measure(data, scores, **options))
    key = f"calibration-sample-{slug(name)}"
    create_markdown_artifact(sample_summary_page(name, panel), key=key)
    return panel


@as_task
def check_calibration(
    data: Any, scores: Any = None, *, name: str = "sample", **options: Any
) -> Panel:
    """Measure a sample as `measure_calibration` does, and fail unless the model passes the gate.

    The model passes if the sample shows it to be calibrated, and meets any `limits`. A sample that
    is too small to tell does not pass. The artifact is left in either case.

    Args:
        data: A pandas or Polars data frame, or else the outcomes.
        scores: The scores, unless you passed a frame.
        name: What the sample is called. The artifact's key is `calibration-sample-NAME`.
        **options: Any option of `measure`, such as `prediction`, `outcome` or `limits`.

    Returns:
        The metrics and tables of the sample, if it passes.

    Raises:
        GateError: If the model does not pass.
        InputError: If a column or option cannot be used, or too many rows are bad.

    Examples:
        >>> import pandas as pd
        >>> frame = pd.read_csv("scores.csv")
        >>> check_calibration(frame, prediction="risk", outcome="readmitted", limits="auc>=0.9")
        Traceback (most recent call last):
        prefect_calibration.errors.GateError: sample did not pass the gate. ...
    """
    from prefect_calibration.report.one_sample import summarise

    panel = measure_calibration.fn(data, scores, name=name, **options)
    if not (panel.verdict and panel.verdict.passed):
        # The message goes into Prefect's logs, so it uses the text that suppresses small groups.
        raise GateError(" ".join([f"{name} did not pass the gate.", *summarise(panel).reasons]))
    return panel


def _without_rows(panel: Panel) -> Panel:
    """Return a panel without the rows that a small regression keeps for its chart."""
    return replace(
        panel,
        tables={name: table for name, table in panel.tables.items() if name != "points"},
        segments={name: _without_rows(each) for name, each in panel.segments.items()},
        reference=panel.reference and _without_rows(panel.reference),
    )
