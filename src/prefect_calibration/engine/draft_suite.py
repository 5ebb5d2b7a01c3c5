"""Writing a Great Expectations suite from a monitor's reference. Nothing is stored."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.core.series import EVERYONE
from prefect_calibration.core.windows import Window, windows_between
from prefect_calibration.dialects.standard import NUMBERS
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.recent.expectation import usual_span
from prefect_calibration.engine.suite import run_suite
from prefect_calibration.errors import InputError
from prefect_calibration.quality.draft import Expectation, expectations
from prefect_calibration.quality.suite_file import SuiteFile
from prefect_calibration.sources.bins import count_bins, cut_bins
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.window_rows import prediction_columns
from prefect_calibration.text.figures import days

MOST_COLUMNS = 50
FEWEST_ROWS = 50
"""The shares that are allowed suit half a week's rows, or this many where that is more."""


class Drafted(NamedTuple):
    """`left_out` are the reasons why the reference itself failed some expectations."""

    suite: dict[str, Any]
    span: Window
    left_out: list[str]


def draft_suite(monitor: Monitor) -> Drafted:
    """For the features and segments or, without any, the columns that have no other part."""
    with Job(monitor) as job:
        span, columns = _reference(job), _columns(job)
    uncut = {"features": tuple(columns), "segments": ()}
    with Job(monitor.model_copy(update=uncut)) as job:
        drafted = list(_drafted(job.source, span))
        failures = run_suite(job.source, SuiteFile(drafted, ""), [span])[span] if drafted else []
    kept = [
        each
        for each in drafted
        if not any(f"{each['type']} on {each['kwargs']['column']} failed" in f for f in failures)
    ]
    if not kept:
        raise InputError(
            "features: the predictions have no column that a suite could describe. Add the "
            "model's inputs to the table or query, and list them."
        )
    meta = {"reference": f"from {span.start}, before {span.end}"}
    return Drafted({"name": monitor.name, "meta": meta, "expectations": kept}, span, failures)


def _drafted(source: Source, span: Window) -> Iterator[Expectation]:
    monitor, rows = source.monitor, source.rows
    windows = list(windows_between(span.start, span.end, monitor.window))
    with source.connect() as connection:
        bins = cut_bins(connection, rows, span, monitor.features)
        counts = count_bins(connection, rows, bins, windows)
    is_kept = np.array([not monitor.excludes_any_of(window) for window in windows])
    for name, own in bins.items():
        found = counts[EVERYONE][name][is_kept] if counts else np.zeros((0, 1))
        found = found[found.sum(axis=1) > 0]
        if not len(found):
            raise InputError(f"reference: there are no predictions in {days(span)}. Set another.")
        size = float(np.median(found.sum(axis=1)))
        weekly = size * min(7 / (windows[0].end - windows[0].start).days, 1)
        fewest = max(weekly / 2, min(size, FEWEST_ROWS))
        spelling, holds = source.layout.predictions.columns[name]
        drafted = expectations(spelling, own, found, fewest)
        # The values of a boolean or a date are not the text by which they were counted.
        yield from (
            drafted if holds in (*NUMBERS, "text") else (e for e in drafted if "null" in e["type"])
        )


def _reference(job: Job) -> Window:
    """Until one is chosen, or where there is none, the first windows stand for it."""
    monitor = job.monitor
    if monitor.reference:
        return Window(monitor.reference.start, monitor.reference.before)
    if job.database.exists():
        with job.reading() as stored:
            if (pinned := stored.judgements.reference()) and pinned.start < pinned.end:
                return pinned
    if (first := job.source.extent().first_day) is None:
        raise InputError("predictions: there are no rows to write a suite from.")
    return usual_span(monitor, None, first)


def _columns(job: Job) -> list[str]:
    monitor = job.monitor
    if listed := list(dict.fromkeys((*monitor.features, *monitor.segments))):
        return listed
    taken = {name.lower() for name in job.source.layout.predictions.columns}
    others = [name for name in prediction_columns(job.source) if name.lower() not in taken]
    return others[:MOST_COLUMNS] or [monitor.predictions.value]
