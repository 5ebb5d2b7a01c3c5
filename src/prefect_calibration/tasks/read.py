"""Reading a batch of windows from the source, measuring them, and storing those that changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

from prefect_calibration.config import Monitor
from prefect_calibration.drift.records import ALL
from prefect_calibration.readings import Reading
from prefect_calibration.sources.layout import Layout
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.survey import Size
from prefect_calibration.stats.compute import compute_panel
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.stats.panel import Panel
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.readings import Readings
from prefect_calibration.tasks.common import database_task
from prefect_calibration.tasks.purge import Purges


@dataclass(frozen=True)
class Outcome:
    """Window starts: those stored as a new revision, and those whose rows the source has lost."""

    saved: list[date]
    purged: list[date]


@database_task
def read_windows(
    monitor: Monitor,
    layout: Layout,
    shortcut: Layout | None,
    batch: Sequence[Size],
    first_day: date | None,
    since: date | None,
) -> Outcome:
    """Each window is stored in a transaction of its own, so a killed run keeps what it did."""
    source = Source(monitor, layout)
    readings = source.read(batch, shortcut)
    database = Database(monitor)
    with database.reading() as connection:
        stored = Readings(connection, monitor).windows()
        changed = [r for r in readings if not Readings(connection, monitor).holds(r)]
    purges = Purges(source, stored, {r.window: r.profile for r in readings}, first_day, since)
    outcome = Outcome([], [])
    for reading in changed:
        window = reading.window
        if window.start in stored and purges.explain(window):
            outcome.purged.append(window.start)
            continue
        panels = _panels(monitor, reading)
        with database.writing() as connection:
            # Another run may have stored the same in the meantime.
            if not Readings(connection, monitor).holds(reading):
                Readings(connection, monitor).add(reading, panels)
                outcome.saved.append(window.start)
    if read_again := [size.window.start for size in batch if size.window.start in stored]:
        with database.writing() as connection:
            Readings(connection, monitor).mark_read(read_again)
    return outcome


def _panels(monitor: Monitor, reading: Reading) -> dict[str, Panel]:
    missing = {name: counts[1] for name, counts in reading.profile.segments.items()}
    missing[ALL] = reading.profile.no_outcome
    return {
        segment: replace(
            compute_panel(tally, KINDS[monitor.kind], thresholds=monitor.thresholds),
            missing_outcomes=missing[segment],
        )
        for segment, tally in reading.tallies.items()
    }
