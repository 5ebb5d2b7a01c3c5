"""Runs a whole monitor on a data frame or a file, with a store that is kept in memory."""

import re
import sys
import warnings
from collections.abc import Mapping
from datetime import date, timedelta
from html import escape
from os import PathLike, fspath
from pathlib import Path
from statistics import median
from typing import Any

import sqlalchemy as sa
from pydantic import ValidationError

from prefect_calibration.config import Monitor
from prefect_calibration.config.file import format_validation_error
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.columns import has_named_columns
from prefect_calibration.core.windows import window_of, windows_between
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.pipeline import run_monitor
from prefect_calibration.engine.report import report_html, save_report
from prefect_calibration.errors import InputError
from prefect_calibration.results.store import Store
from prefect_calibration.sources.source import Source
from prefect_calibration.storage.database import Database

_USUAL_WINDOWS = 5
_ARGUMENTS = {
    "source:": "data:",
    "predictions.time": "time",
    "predictions.value": "prediction",
    "outcomes.value": "outcome",
    "outcomes.delay": "delay",
}


class Backtest(Store):
    """The results of `backtest`. It has all the methods of `Store`.

    Printing it gives a summary of the results, and a notebook displays its whole report.
    """

    def save_report(self, path: str | Path) -> None:
        """Write the results as a self-contained HTML report.

        Args:
            path: The file to write or replace. Its name must end in `.html`.

        Raises:
            InputError: If the name does not end in `.html`, or the file cannot be written.

        Examples:
            >>> columns = {"time": "scored_at", "prediction": "risk", "outcome": "readmitted"}
            >>> result = backtest("scores.csv", **columns)
            >>> result.save_report("backtest.html")
        """
        save_report(self, Path(path))

    def __repr__(self) -> str:
        assessment = self.status().assessment
        return "\n".join([f"{assessment.headline}.", assessment.summary, *assessment.reasons[1:]])

    def _repr_html_(self) -> str:
        # An iframe keeps the report's style sheet from restyling the notebook.
        page = report_html(self, self.status())
        page = escape(page.replace("<head>", '<head><base href="about:srcdoc">', 1))
        style = "width: 100%; height: 900px; border: 0; background: white"
        return f'<iframe title="Calibration report" style="{style}" srcdoc="{page}"></iframe>'


def backtest(
    data: Any,
    *,
    time: str,
    prediction: str | Mapping[Any, str],
    outcome: str,
    delay: str | int | timedelta = 0,
    reference: Any = None,
    **settings: Any,
) -> Backtest:
    """Judge past predictions window by window, as a monitor would have done.

    The results are kept in memory, and no alert is sent.

    Args:
        data: A pandas or Polars data frame, or the path of a Parquet or CSV file or folder.
        time: The column that says when each prediction was made.
        prediction: The column of scores. With `kind="multiclass"`, give a dictionary from each
            label to its column.
        outcome: The column of outcomes.
        delay: How long outcomes take to be complete, such as `"30 days"`. Windows that ended less
            than this long before today are not judged. By default, every window is judged.
        reference: A validation set, as a data frame or a path, with the same column names as
            `data`. Any value of a monitor's `reference` setting is accepted too.
        **settings: Any other settings of a monitor, such as `window="month"` or
            `outcomes={"event": "died"}`. By default, `until` is the end of the data.

    Returns:
        The verdicts, incidents and recalibrations, which you read as you would a `Store`.

    Raises:
        InputError: If the data or the settings cannot be used. It is a subclass of `ValueError`.

    Examples:
        >>> columns = {"time": "scored_at", "prediction": "risk", "outcome": "readmitted"}
        >>> backtest("scores.csv", **columns).incidents()
        [<Incident 2a032ad3: drift in all since 2025-08-04, open>]
    """
    is_path = isinstance(data, str | PathLike)
    given = {key: settings.get(key) or {} for key in ("predictions", "outcomes")}
    for key in ("source", *(key for key in given if not isinstance(given[key], Mapping))):
        if key in settings:
            raise InputError(f"{key}: give the data first, and a section as a dictionary.")
    table = {} if is_path or "query" in given["predictions"] else {"table": "data"}
    frames = {} if is_path else {"data": data}
    if isinstance(reference, str | PathLike) and reference != PERFECT.value:
        reference = {"file": fspath(reference)}
    elif has_named_columns(reference) and not isinstance(reference, Mapping):
        frames["validation"], reference = reference, {"query": "SELECT * FROM validation"}
    settings = {
        "reference": reference,
        "name": Path(data).name.partition(".")[0].strip()[:100] or "data" if is_path else "data",
        **settings,
        "source": fspath(data) if is_path else "duckdb://",
        "predictions": {**table, **given["predictions"], "time": time, "value": prediction},
        "outcomes": {"delay": delay, **given["outcomes"], "value": outcome},
    }
    try:
        monitor = Monitor.model_validate(settings)
    except ValidationError as error:
        raise InputError(_with_argument_names(format_validation_error(error))) from None
    source = Source(monitor, pooled=True)
    try:
        for name, frame in frames.items():
            _register_frame(source, name, _readable_by_duckdb(frame))
        source.monitor = monitor.model_copy(
            update={"until": monitor.until or _last_window_end(source)}
        )
        job = Job(source.monitor, alerts=False, database=Database.in_memory())
        job.source = source
        run = run_monitor(job).last_run
    except InputError as error:
        raise InputError(_with_argument_names(str(error))) from None
    finally:
        source.close()
    if run:
        for note in run.notes:
            # A notebook shows no log, so notes such as those on undated rows become warnings.
            warnings.warn(_with_argument_names(note), stacklevel=2)
    return Backtest(job.monitor, job.database)


def _with_argument_names(message: str) -> str:
    """Replace the names of settings in a message with the matching arguments of `backtest`."""
    keys = "|".join(map(re.escape, _ARGUMENTS))
    return re.sub(rf"(?<!\S)({keys})", lambda key: _ARGUMENTS[key[0]], message)


def _readable_by_duckdb(frame: Any) -> Any:
    """Convert a data frame to an object that DuckDB can query.

    For pandas, named index levels become columns, and types that DuckDB lacks are converted.
    """
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):
        levels = [name for name in frame.index.names if name and name not in frame]
        frame = (frame.reset_index(levels) if levels else frame).rename(columns=str)
        if frame.columns.has_duplicates:
            repeated = frame.columns[frame.columns.duplicated()][0]
            raise InputError(f"data: several columns are named {repeated!r}. Rename all but one.")
        periods = [name for name in frame if isinstance(frame[name].dtype, pandas.PeriodDtype)]
        # DuckDB has no type for intervals, such as those of `pandas.cut`, so they become text.
        bands = [
            name for name in frame if frame[name].dtype.name.startswith(("category", "interval"))
        ]
        return frame.assign(
            **{name: frame[name].dt.to_timestamp() for name in periods},
            **{name: frame[name].astype(object).map(str, na_action="ignore") for name in bands},
        )
    frame = (
        frame.collect() if hasattr(frame, "collect_schema") and hasattr(frame, "collect") else frame
    )
    if not hasattr(frame, "__arrow_c_stream__"):
        raise InputError(
            f"data: give a pandas or Polars frame or a path, not {type(frame).__name__}."
        )
    return _ArrowStream(frame)


class _ArrowStream:
    """Exposes only a frame's Arrow C stream, so that DuckDB can read it without PyArrow."""

    def __init__(self, frame: Any) -> None:
        self.__arrow_c_stream__ = frame.__arrow_c_stream__


def _register_frame(source: Source, name: str, frame: Any) -> None:
    """Make the frame available as the table `name` on every connection, without copying it."""

    def register(session: Any, _: object) -> None:
        session.database.register(name, frame)

    sa.event.listen(source.connector.engine, "connect", register)


def _last_window_end(source: Source) -> date:
    """Return the day on which the backtest ends, which is normally the end of the last window.

    If the data stop partway through the last window, it may have too few rows to pass the quality
    checks. Its start is then returned, so that the backtest leaves it out.
    """
    monitor, last = source.monitor, source.summarise().last_day
    if last is None:
        raise InputError("data: there are no rows.")
    window = window_of(last, monitor.window)
    start = window.start - _USUAL_WINDOWS * (window.end - window.start)
    recent = list(
        windows_between(window_of(start, monitor.window).start, window.end, monitor.window)
    )
    *earlier, rows = (size.rows for batch in source.batches(recent) for size in batch)
    is_unfinished = last + timedelta(days=1) < window.end
    return (
        window.start
        if is_unfinished and rows < monitor.quality.min_volume * median(earlier)
        else window.end
    )
