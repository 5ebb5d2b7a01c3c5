"""`backtest`: a monitor's whole run on a frame or a file, in memory."""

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
from prefect_calibration.config.file import explain
from prefect_calibration.core.windows import window_of, windows_between
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.pipeline import run_monitor
from prefect_calibration.engine.report import gather, save_report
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
    """What a monitor would have found. In a notebook it shows its report."""

    def save_report(self, path: str | Path) -> None:
        save_report(self, Path(path))

    def __repr__(self) -> str:
        from prefect_calibration.report.verdict import summarise

        summary = summarise(gather(self, self.status()))
        return "\n".join([f"{summary.headline}.", *summary.reasons])

    def _repr_html_(self) -> str:
        from prefect_calibration.report.monitor import monitor_page

        # In a frame of its own, the report's style sheet leaves the notebook alone.
        page = monitor_page(gather(self, self.status())).html()
        page = escape(page.replace("<head>", '<head><base href="about:srcdoc">', 1))
        look = "width: 100%; height: 900px; border: 0; background: white"
        return f'<iframe title="Calibration report" style="{look}" srcdoc="{page}"></iframe>'


def backtest(
    data: Any,
    *,
    time: str,
    prediction: str | Mapping[Any, str],
    outcome: str,
    delay: str | int | timedelta = 0,
    **settings: Any,
) -> Backtest:
    """Judge past predictions window by window, as a monitor would have.

    Nothing is stored, and nobody is alerted.

    Args:
        data: a pandas or Polars frame, or the path of a Parquet or CSV file or folder.
        time: the column that says when each prediction was made.
        prediction: the column of predictions or, with `kind="multiclass"`, each class's.
        outcome: the column of outcomes.
        delay: how long outcomes take to be complete, such as `"30 days"`.
        settings: any of a monitor's, such as `window="month"` or `outcomes={"event": "died"}`.
            Unless given, `until` is where the data end.

    Raises:
        InputError: for data or settings that cannot be used as they are. It is a `ValueError`.
    """
    is_path = isinstance(data, str | PathLike)
    given = {key: settings.get(key) or {} for key in ("predictions", "outcomes")}
    for key in ("source", *(key for key in given if not isinstance(given[key], Mapping))):
        if key in settings:
            raise InputError(f"{key}: give the data first, and a section as a dictionary.")
    table = {} if is_path or "query" in given["predictions"] else {"table": "data"}
    settings = {
        "name": Path(data).name.partition(".")[0].strip()[:100] or "data" if is_path else "data",
        **settings,
        "source": fspath(data) if is_path else "duckdb://",
        "predictions": {**table, **given["predictions"], "time": time, "value": prediction},
        "outcomes": {"delay": delay, **given["outcomes"], "value": outcome},
    }
    try:
        monitor = Monitor.model_validate(settings)
    except ValidationError as error:
        raise InputError(_as_called(explain(error))) from None
    source = Source(monitor, keeps=True)
    try:
        if not is_path:
            _lend(source, _readable(data))
        source.monitor = monitor.model_copy(update={"until": monitor.until or _end(source)})
        job = Job(source.monitor, alerts=False, database=Database.in_memory())
        job.source = source
        run = run_monitor(job).last_run
    except InputError as error:
        raise InputError(_as_called(str(error))) from None
    finally:
        source.close()
    for note in run.notes if run else ():
        # Such as rows that are in no window. A notebook shows no log.
        warnings.warn(_as_called(note), stacklevel=2)
    return Backtest(job.monitor, job.database)


def _as_called(message: str) -> str:
    """With the arguments that stand for a monitor's keys."""
    keys = "|".join(map(re.escape, _ARGUMENTS))
    return re.sub(rf"(?<!\S)({keys})", lambda key: _ARGUMENTS[key[0]], message)


def _readable(frame: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):
        levels = [name for name in frame.index.names if name and name not in frame]
        frame = (frame.reset_index(levels) if levels else frame).rename(columns=str)
        if frame.columns.has_duplicates:
            twice = frame.columns[frame.columns.duplicated()][0]
            raise InputError(f"data: several columns are named {twice!r}. Rename all but one.")
        periods = [name for name in frame if isinstance(frame[name].dtype, pandas.PeriodDtype)]
        # DuckDB has no type for these, such as the bands of `pandas.cut`.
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
    return _Stream(frame)


class _Stream:
    """Shows DuckDB only Arrow's own interface, so that it needs no PyArrow."""

    def __init__(self, frame: Any) -> None:
        self.__arrow_c_stream__ = frame.__arrow_c_stream__


def _lend(source: Source, frame: Any) -> None:
    """Each connection reads the frame where it lies."""

    def register(session: Any, _: object) -> None:
        session.database.register("data", frame)

    sa.event.listen(source.connector.engine, "connect", register)


def _end(source: Source) -> date:
    """Of the last window, unless the data stop so early in it that it would fail for volume."""
    monitor, last = source.monitor, source.extent().last_day
    if last is None:
        raise InputError("data: there are no rows.")
    window = window_of(last, monitor.window)
    start = window.start - _USUAL_WINDOWS * (window.end - window.start)
    recent = list(
        windows_between(window_of(start, monitor.window).start, window.end, monitor.window)
    )
    *earlier, rows = (size.rows for batch in source.batches(recent) for size in batch)
    is_cut = last + timedelta(days=1) < window.end
    return (
        window.start
        if is_cut and rows < monitor.quality.min_volume * median(earlier)
        else window.end
    )
