"""Reading the planned windows from the source, measuring them, and storing what has changed."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from prefect_calibration.config import Monitor
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.readings import Reading
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.purge import Purges
from prefect_calibration.sources.layout import Layout
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.survey import Size


def read_windows(source: Source, batch: Sequence[Size], shortcut: Layout | None) -> list[Reading]:
    """It needs nothing but the source, so it can run on another machine."""
    return source.read(batch, shortcut)


def store_windows(
    job: Job, readings: Sequence[Reading], first_day: date | None, since: date | None
) -> tuple[list[date], list[date]]:
    """Each window is stored in a transaction of its own, so a killed run keeps what it did.

    Returns:
        The starts of the windows that got a revision, and of those whose rows the source has lost.
    """
    with job.reading() as stored:
        known = stored.readings.windows()
        changes = [(r, change) for r in readings if (change := stored.readings.change(r))]
    purges = Purges(job.source, known, {r.window: r.profile for r in readings}, first_day, since)
    saved, purged = [], []
    for reading, change in changes:
        start = reading.window.start
        if start in known and purges.explain(reading.window):
            purged.append(start)
            continue
        measured = {series: _measured(job.monitor, reading, series) for series in change.series}
        with job.writing() as stored:
            is_added = stored.readings.add(reading, change, measured)
        if is_added:
            saved.append(start)
            for series, (tally, _) in measured.items():
                job.tallies.keep(series, start, change.revision + 1, tally)
    if read_again := [r.window.start for r in readings if r.window.start in known]:
        with job.writing() as stored:
            stored.readings.mark_read(read_again)
    return saved, purged


def _measured(monitor: Monitor, reading: Reading, series: Series) -> tuple[Tally, Panel]:
    """The tally at the size in which it is stored, and the panel of its exact values."""
    family, tally = monitor.family, reading.tallies[series]
    panel = family.panel(tally, monitor.thresholds)
    panel = replace(panel, missing_outcomes=reading.profile.missing_in(series))
    return family.coarsened(tally, monitor.thresholds), panel
