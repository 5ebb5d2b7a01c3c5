"""Telling users where `exclude` takes out more than they meant, or nothing at all."""

from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta

from prefect_calibration.config import Monitor
from prefect_calibration.core.series import ALL, SegmentNames, Series
from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.engine.job import Job
from prefect_calibration.errors import suggest
from prefect_calibration.sources.source import Source
from prefect_calibration.text.figures import days


def reach_of_exclusions(monitor: Monitor) -> Iterator[str]:
    """Those that take out more than they name."""
    for number, each in enumerate(monitor.exclude):
        last = window_of(each.before - timedelta(days=1), monitor.window)
        taken = Window(window_of(each.start, monitor.window).start, last.end)
        if taken != Window(each.start, each.before):
            yield f"exclude.{number} takes out whole {monitor.window}s: {days(taken)}."
        others = [column for column in monitor.segments if not each.is_cut_by(column)]
        if others and each.segment != ALL:
            yield f"exclude.{number} also takes out the segments of {', '.join(others)} then."


def unknown_exclusions(job: Job) -> list[str]:
    """Notes on segments in `exclude` that the store has never seen, and that may be misspelt."""
    if all(each.segment == ALL for each in job.monitor.exclude):
        return []
    with job.reading() as stored:
        return _unknown(job.monitor, stored.readings.series.values())


def unknown_in_source(
    source: Source, windows: Sequence[Window], known: Collection[Series]
) -> list[str]:
    """The same before a run. A segment that is not `known` is looked for where it is excluded."""
    seen, source.names = set(known), SegmentNames(known)
    for each in source.monitor.exclude:
        if each.segment not in {ALL, *(series.segment for series in seen)}:
            for batch in source.batches(list(filter(each.touches, windows))):
                seen.update(*(read.tallies for read in source.read(batch)))
    return _unknown(source.monitor, seen)


def _unknown(monitor: Monitor, known: Collection[Series]) -> list[str]:
    names = sorted({ALL, *(series.segment for series in known)})
    return [
        f"exclude.{number}.segment: there is no segment {each.segment!r} so far, so it excludes "
        f"nothing. {suggest(each.segment, names)}"
        for number, each in enumerate(monitor.exclude)
        if each.segment not in names
    ]
