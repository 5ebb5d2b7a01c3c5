"""A trial of a monitor that stores nothing and needs no Prefect."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from prefect_calibration.config import Monitor
from prefect_calibration.config.secrets import reveal
from prefect_calibration.connections import shown
from prefect_calibration.drift.records import ALL, Period
from prefect_calibration.drift.reference import reference_problem
from prefect_calibration.drift.rule import Rule
from prefect_calibration.errors import InputError
from prefect_calibration.sources.advice import missing_indexes
from prefect_calibration.sources.source import Source
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.storage.database import Database
from prefect_calibration.tasks.maturity import mature_windows
from prefect_calibration.tasks.reference import why_most_failed
from prefect_calibration.windows import Window

_WINDOWS_WITHOUT_REFERENCE = 8


def trial(monitor: Monitor) -> Iterator[str]:
    """Lines on what was found. Raises what a first run would raise."""
    for i, destination in enumerate(monitor.alerts):
        if address := destination.url or destination.webhook:
            reveal(address, f"alerts.{i}")
    database = Database(monitor)
    state = "found" if database.format() else "will be created by the first run"
    yield f"Store: {shown(database.url)} ({state})."
    source = Source(monitor)
    yield f"Source: {shown(source.url)} has every table and column."
    extent = source.extent()
    yield from extent.notes()
    yield from missing_indexes(source)
    start = monitor.reference.start if monitor.reference else extent.first_day
    windows = mature_windows(monitor, start, datetime.now(UTC)) if start else []
    yield f"Windows old enough to be judged: {len(windows):,}."
    with_rows = [window for window in windows if extent.first_day and extent.first_day < window.end]
    # A reference that was stored and then purged from the source is no fault.
    if not database.format() or with_rows == windows:
        yield from _try_first_windows(source, windows)


def _try_first_windows(source: Source, windows: Sequence[Window]) -> Iterator[str]:
    from prefect_calibration.quality.gate import find_problems

    monitor = source.monitor
    reference = monitor.reference
    first = [window for window in windows if reference and window.end <= reference.before]
    first = first or list(windows[:_WINDOWS_WITHOUT_REFERENCE])
    kind, profiles, tallies = KINDS[monitor.kind], {}, {}
    for batch in source.batches(first):
        for reading in source.read(batch):
            profiles[reading.window] = reading.profile
            tallies[reading.window] = kind.coarsened(reading.tallies[ALL])
    problems = find_problems(monitor, profiles)
    periods = [Period(w, tallies[w], problems.get(w.start, {}).get(ALL, ())) for w in first]
    problem = None
    if reference and first and first[-1].end == reference.before:
        problem = reference_problem(Rule.for_monitor(monitor, segments=1), periods)
    if (problem or not reference) and (reason := why_most_failed(periods) or problem):
        raise InputError(reason)
    usable = sum(profile.usable for profile in profiles.values())
    yield f"The first {len(first)} hold {usable:,} predictions with an outcome."
    for period in periods:
        yield from (f"The window from {period.window.start}: {text}" for text in period.problems)
