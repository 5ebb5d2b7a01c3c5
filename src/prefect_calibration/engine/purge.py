"""Telling rows that were deleted for their age from rows that were corrected.

A purge takes the oldest rows first. So a small loss is a correction if an older window is still
whole; otherwise the stored window is kept.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta

from prefect_calibration.core.readings import Profile, StoredWindow
from prefect_calibration.core.windows import Window
from prefect_calibration.sources.source import Source

_LARGEST_CORRECTION = 0.1
# Deleting so few is a correction, however small the window.
_FEW = 2


@dataclass
class Purges:
    """`present` has the windows that were just read. Others are read when they are needed."""

    source: Source
    stored: Mapping[date, StoredWindow]
    present: dict[Window, Profile]
    first_day: date | None
    since: date | None

    def explain(self, window: Window) -> bool:
        """Whether a purge may be why this stored window has changed."""
        monitor = self.source.monitor
        before, after = self.stored[window.start].profile, self.present[window]
        rows, events = _losses(before, after)
        if before.predictions and not after.predictions:
            return True
        if self.since is not None and self.since < window.end:
            is_cut = self.first_day is not None and window.start < self.first_day
            is_emptied = rows == before.usable > 0 or events == before.events > _FEW
            return is_emptied or (is_cut and rows > 0)
        if rows or events:
            is_large = any(
                lost > max(_FEW, _LARGEST_CORRECTION * had)
                for lost, had in ((rows, before.usable), (events, before.events))
            )
            # Outcomes may be purged by their own time, which is up to `delay` after the score's.
            older = self._older(window, monitor.outcomes.delay)
            return is_large or older is None or self._has_lost(older)
        if after.predictions > before.predictions and monitor.predictions.repeats:
            # With an id's earlier scores gone, a later one takes their place.
            older = self._older(window, timedelta())
            return older is not None and self._has_lost(older)
        return False

    def _older(self, window: Window, gap: timedelta) -> StoredWindow | None:
        """The latest window that ended `gap` before this one began, and had something to lose."""
        only_events = self.source.monitor.outcomes.missing == "no_event"
        for item in reversed(list(self.stored.values())):
            had = item.profile.events if only_events else item.profile.usable
            if had and item.window.end + gap <= window.start:
                return item
        return None

    def _has_lost(self, item: StoredWindow) -> bool:
        if item.window not in self.present:
            self.present[item.window] = _profile(self.source, item.window)
        return any(_losses(item.profile, self.present[item.window]))


def has_lost_rows(source: Source, item: StoredWindow) -> bool:
    """Whether the source now has less of a window than was stored."""
    present = _profile(source, item.window)
    return present.predictions < item.profile.predictions or any(_losses(item.profile, present))


def _profile(source: Source, window: Window) -> Profile:
    (batch,) = source.batches([window])
    return source.read(batch)[0].profile


def _losses(before: Profile, after: Profile) -> tuple[float, float]:
    """Usable rows, and rows of a table of events, that have gone from the source."""
    # A purge adds no event. A late one does, and with `within` it also takes scores out.
    if after.events > before.events:
        return 0, 0
    # A row that has gone wrong is still there, and is the gate's business.
    spoiled = max(_faulty(after) - _faulty(before), 0)
    rows, events = before.usable - after.usable, before.events - after.events
    return max(rows - spoiled, 0), max(events - spoiled, 0)


def _faulty(profile: Profile) -> int:
    return profile.predictions - profile.usable - profile.no_outcome
