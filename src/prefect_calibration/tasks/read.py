"""Reading a batch of windows from the source, measuring them, and storing those that changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

from prefect_calibration.config import Monitor
from prefect_calibration.drift.records import ALL
from prefect_calibration.readings import Profile, Reading
from prefect_calibration.sources.layout import Layout
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.survey import Size
from prefect_calibration.sources.tallies import span_of
from prefect_calibration.stats.compute import compute_panel
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.stats.panel import Panel
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.readings import Readings
from prefect_calibration.tasks.common import database_task

_LOSS_THAT_IS_A_PURGE = 0.1


@dataclass(frozen=True)
class Outcome:
    """Window starts: those stored as a new revision, and those whose rows the source has lost."""

    saved: list[date]
    purged: list[date]


@database_task
def read_windows(
    monitor: Monitor,
    layout: Layout,
    batch: Sequence[Size],
    first_day: date | None,
    since: date | None,
) -> Outcome:
    """Each window is stored in a transaction of its own, so a killed run keeps what it did."""
    readings = Source(monitor, layout).read(batch)
    database = Database(monitor)
    with database.reading() as connection:
        stored = Readings(connection, monitor).windows(span_of(batch))
        changed = [r for r in readings if not Readings(connection, monitor).holds(r)]
    outcome = Outcome([], [])
    for reading in changed:
        window = reading.window
        is_oldest = first_day is None or window.start <= first_day
        is_asked_for = since is not None and since < window.end
        before = stored.get(window.start)
        if before and is_purged(before.profile, reading.profile, is_oldest, is_asked_for):
            outcome.purged.append(window.start)
            continue
        panels = _panels(monitor, reading)
        with database.writing() as connection:
            # Another run may have stored the same in the meantime.
            if not Readings(connection, monitor).holds(reading):
                Readings(connection, monitor).add(reading, panels)
                outcome.saved.append(window.start)
    if stored:
        with database.writing() as connection:
            Readings(connection, monitor).mark_read(list(stored))
    return outcome


def is_purged(before: Profile, after: Profile, is_oldest: bool, is_asked_for: bool) -> bool:
    """Whether a window's rows were deleted for their age, and not to correct them."""
    if before.predictions and not after.predictions:
        return True
    # A row that has gone wrong is still there, and is the gate's business.
    known_before, known_after = (p.predictions - p.no_outcome - p.repeated for p in (before, after))
    lost = max(
        (known_before - known_after) / max(known_before, 1),
        # Retracting one or two events is a correction, however few there were.
        (before.events - after.events - 2) / max(before.events, 1),
    )
    if is_asked_for:
        return is_oldest and after.predictions < before.predictions and not before.repeated
    return lost > _LOSS_THAT_IS_A_PURGE or (is_oldest and known_after < known_before)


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
