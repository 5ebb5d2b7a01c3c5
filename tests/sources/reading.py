"""Reading a site's tables without running its monitor."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

from prefect_calibration.core.windows import windows_between
from prefect_calibration.quality.checks import find_problems
from prefect_calibration.sources.source import Source
from tests.site import START, week

HANGS = "SELECT max(a.id + b.id + c.id + d.id + e.id + f.id) FROM " + ", ".join(
    f"scores {name}" for name in "abcdef"
)


def query(site, text):
    site.set(predictions={"table": None, "query": text})


def read(site, weeks=2, start=START, before=None):
    """Where the tables allow the shortcut, it must give the same."""
    source = Source(site.monitor)
    source.summarise()
    windows = list(windows_between(start, before or week(weeks), source.monitor.window))
    batches, shortcut = source.batches(windows), source.check_unique_ids()
    readings = [reading for batch in batches for reading in source.read(batch)]
    if shortcut:
        quick = [reading for batch in batches for reading in source.read(batch, shortcut)]
        assert [each.row_counts for each in quick] == [each.row_counts for each in readings]
        assert [row[0] for row in cells(quick)] == [row[0] for row in cells(readings)]
        assert np.array(pairs(quick), float) == pytest.approx(np.array(pairs(readings), float))
    return readings


def cells(readings, segment="all"):
    """(day, prediction, outcome) of every usable row, sorted."""
    return sorted(
        (date.fromordinal(day), prediction, total / rows)
        for reading in readings
        for series, tally in reading.tallies.items()
        if series.name == segment
        for day, prediction, rows, total in _rows_of(tally, is_binary=not tally.sums)
    )


def _rows_of(tally, is_binary):
    for day, prediction, rows, total in zip(
        tally.day, tally.prediction, tally.rows, tally.total, strict=True
    ):
        for i in range(int(rows)):
            yield (day, prediction, 1, i < total) if is_binary else (day, prediction, rows, total)


def pairs(readings):
    return sorted((prediction, outcome) for _, prediction, outcome in cells(readings))


def assert_reads_as(site, frame, **options):
    """The site's usable rows are exactly those of a clean `stream`."""
    readings = read(site, **options)
    assert_holds(readings, frame)
    assert sum(reading.row_counts.predictions for reading in readings) == len(frame)


def assert_holds(readings, frame, segment="all"):
    found = cells(readings, segment)
    days = pd.to_datetime(frame["at"]).dt.date
    expected = sorted(zip(days, frame.risk, frame.died, strict=True))
    assert [row[0] for row in found] == [row[0] for row in expected]
    numbers = np.array([row[1:] for row in found], dtype=float)
    assert numbers == pytest.approx(np.array([row[1:] for row in expected], float), rel=1e-12)


def reasons(site, **options):
    """The problems that the quality checks find in the windows, as one text."""
    row_counts = {reading.window: reading.row_counts for reading in read(site, **options)}
    found = find_problems(site.monitor, row_counts).values()
    return " ".join(reason for window in found for each in window.values() for reason in each)


def source_is(site, *names):
    """Whether the site's source is one of these databases."""
    return site.engine.name in names
