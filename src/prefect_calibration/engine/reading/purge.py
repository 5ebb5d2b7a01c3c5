"""Telling rows that were deleted for their age from corrections, and from a load under way.

A purge takes the oldest rows first. So a small loss is a correction if an older window is still
whole; otherwise the stored window is kept.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from prefect_calibration.core.readings import Profile, StoredWindow
from prefect_calibration.core.windows import Window
from prefect_calibration.sources.source import Source

_LARGEST_CORRECTION = 0.1
# Deleting so few is a correction, however small the window.
_FEW = 2
_LARGEST_SLIP = 0.05
# A loss is measured on the fewest windows that had this many rows or events.
_ENOUGH = 20
_MOST_WINDOWS = 28

Amount = Callable[[Profile], float]
_AMOUNTS: tuple[Amount, Amount] = (lambda each: each.usable, lambda each: each.events)
"""In the order of `_losses`."""


@dataclass(frozen=True)
class Terms:
    """What decides whether a run takes what it has read.

    Attributes:
        first_day: of the source's predictions.
        since: the day from which the user asked for corrections.
        foreign: the starts of the windows that hold an earlier source's rows.
        first_new: the first window that has yet to be judged.
        settled_before: the windows before this day are not expected to change.
    """

    first_day: date | None
    since: date | None
    foreign: frozenset[date]
    first_new: Window | None
    settled_before: date
    planned_at: datetime


@dataclass
class Purges:
    """`present` has the windows that were just read. Others are read when they are needed."""

    source: Source
    stored: Mapping[date, StoredWindow]
    present: dict[Window, Profile]
    terms: Terms

    def explain(self, window: Window) -> bool:
        """Whether a purge may be why this stored window has changed."""
        monitor = self.source.monitor
        before, after = self.stored[window.start].profile, self.present[window]
        rows, events = _losses(before, after)
        if before.predictions and not after.predictions:
            return True
        if self._is_asked_for(window):
            is_emptied = rows == before.usable > 0 or events == before.events > _FEW
            return is_emptied or (self._is_cut(window) and rows > 0)
        if rows or events:
            is_large = any(
                lost > max(_FEW, _LARGEST_CORRECTION * had)
                for lost, had in ((rows, before.usable), (events, before.events))
            )
            # Outcomes may be purged by their own time, which is up to `delay` after the score's.
            older = self._older(window, monitor.outcomes.delay)
            return is_large or older is None or any(self._lost(older))
        if after.predictions > before.predictions and monitor.predictions.repeats:
            # With an id's earlier scores gone, a later one takes their place.
            older = self._older(window, timedelta())
            return older is not None and any(self._lost(older))
        return False

    def is_loading(self, new: Window) -> bool:
        """Whether the windows before a new one have lost much, and not the oldest rows first."""
        earlier = [item for item in self.stored.values() if item.window.end <= new.start]
        if self._is_asked_for(new) or not earlier or not earlier[-1].profile.predictions:
            return False
        for i, amount in enumerate(_AMOUNTS):
            remaining = reversed(earlier[-_MOST_WINDOWS:])
            latest, older = _enough(remaining, amount), _enough(remaining, amount)
            had, lost = self._had_and_lost(latest, i)
            if lost <= max(_FEW, _LARGEST_CORRECTION * had):
                continue
            is_even = is_whole = not self._is_cut(latest[-1].window)
            if older:
                older_had, older_lost = self._had_and_lost(older, i)
                is_even = (1 - lost / had) / 2 < 1 - older_lost / older_had < 1 - _LARGEST_SLIP
            # A load in order of time leaves the older windows whole, and the new one empty.
            if is_even or (is_whole and 2 * amount(self.present[new]) < had / len(latest)):
                return True
        return False

    def casts_doubt(self, window: Window) -> bool:
        """Whether a settled window has changed so much that its first load was faulty."""
        before, after = self.stored[window.start].profile, self.present[window]
        return window.start < self.terms.settled_before and any(
            abs(amount(after) - amount(before)) > max(_FEW, _LARGEST_SLIP * amount(before))
            for amount in (*_AMOUNTS, lambda each: each.predictions)
        )

    def _is_asked_for(self, window: Window) -> bool:
        return (self.terms.since or date.max) < window.end

    def _is_cut(self, window: Window) -> bool:
        return window.start < (self.terms.first_day or date.min)

    def _had_and_lost(self, items: Sequence[StoredWindow], i: int) -> tuple[float, float]:
        had = sum(_AMOUNTS[i](item.profile) for item in items)
        return had, sum(self._lost(item)[i] for item in items)

    def _older(self, window: Window, gap: timedelta) -> StoredWindow | None:
        """The latest window that ended `gap` before this one began, and had something to lose."""
        only_events = self.source.monitor.outcomes.missing == "no_event"
        for item in reversed(list(self.stored.values())):
            had = item.profile.events if only_events else item.profile.usable
            if had and item.window.end + gap <= window.start:
                return item
        return None

    def _lost(self, item: StoredWindow) -> tuple[float, float]:
        if item.window not in self.present:
            self.present[item.window] = _profile(self.source, item.window)
        return _losses(item.profile, self.present[item.window])


def _enough(items: Iterator[StoredWindow], amount: Amount) -> list[StoredWindow]:
    """The next of `items` that had something, until they had enough."""
    taken, total = [], 0.0
    while total < _ENOUGH and (item := next(items, None)):
        taken += [item] if amount(item.profile) else []
        total += amount(item.profile)
    return taken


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
