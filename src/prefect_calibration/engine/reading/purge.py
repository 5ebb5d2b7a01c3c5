"""Decides whether a window that was read again may replace the stored one.

A re-read may add and change values, but it may not remove any. Retention jobs delete old rows or
blank their columns, and the store is then the only record of them. Only `--since` overrides this.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime

from prefect_calibration.core.readings import FeatureSums, Profile, StoredWindow
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, NO_VALUE, Series
from prefect_calibration.core.windows import Window
from prefect_calibration.sources.source import Source

_LOADING_LOSS = 0.1
"""A table may be in the middle of a load if the latest windows have lost more than this share."""
_LARGE_CHANGE = 0.05
_FEW = 2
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

    def protects(self, window: Window, known: Collection[Series]) -> bool:
        """Return whether the stored window must be kept, because the source has lost part of it."""
        before, after = self.stored[window.start].profile, self.present[window]
        if not self.is_asked_for(window):
            latest = self.stored[max(self.stored)].profile
            in_use = [s for s in known if before.predictions_in(s) or latest.predictions_in(s)]
            return has_lost_values(before, after, in_use)
        # Even on request, a window that a purge has emptied or cut through is not replaced.
        if (before.predictions and not after.predictions) or (before.usable and not after.usable):
            return True
        has_lost_all_events = before.events > _FEW and not after.events
        return has_lost_all_events or (self._is_cut(window) and after.usable < before.usable)

    def is_loading(self, new: Window) -> bool:
        """Whether the windows before a new one have lost much, and not the oldest rows first."""
        earlier = [item for item in self.stored.values() if item.window.end <= new.start]
        if self.is_asked_for(new) or not earlier or not earlier[-1].profile.predictions:
            return False
        for i, amount in enumerate(_AMOUNTS):
            remaining = reversed(earlier[-_MOST_WINDOWS:])
            latest, older = _enough(remaining, amount), _enough(remaining, amount)
            had, lost = self._had_and_lost(latest, i)
            if lost <= max(_FEW, _LOADING_LOSS * had):
                continue
            is_even = is_whole = not self._is_cut(latest[-1].window)
            if older:
                older_had, older_lost = self._had_and_lost(older, i)
                is_even = (1 - lost / had) / 2 < 1 - older_lost / older_had < 1 - _LARGE_CHANGE
            # A load in order of time leaves the older windows whole, and the new one empty.
            if is_even or (is_whole and 2 * amount(self.present[new]) < had / len(latest)):
                return True
        return False

    def casts_doubt(self, window: Window) -> bool:
        """Whether a settled window has changed so much that its first load was faulty."""
        before, after = self.stored[window.start].profile, self.present[window]
        return window.start < self.terms.settled_before and any(
            abs(amount(after) - amount(before)) > max(_FEW, _LARGE_CHANGE * amount(before))
            for amount in (*_AMOUNTS, lambda each: each.predictions)
        )

    def is_asked_for(self, window: Window) -> bool:
        return (self.terms.since or date.max) < window.end

    def _is_cut(self, window: Window) -> bool:
        return window.start < (self.terms.first_day or date.min)

    def _had_and_lost(self, items: Sequence[StoredWindow], i: int) -> tuple[float, float]:
        had = sum(_AMOUNTS[i](item.profile) for item in items)
        return had, sum(self._lost(item)[i] for item in items)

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


def has_lost_values(before: Profile, after: Profile, known: Collection[Series]) -> bool:
    """Return whether a window has fewer rows, outcomes or segment values than it had.

    Args:
        known: The series that are in use. A row that moves between two of them is a
            correction, whereas one that moves to another or a missing label has lost its value.
    """
    if before.passed_over > after.passed_over and after.predictions > before.predictions:
        # An id's chosen score is gone, and another of its scores has taken its place.
        return True
    # Under `repeats`, a later score moves an id to another window, and nothing is lost.
    moved = max(after.passed_over - before.passed_over, 0)
    lost: Counter[tuple[str | None, str | None]] = Counter()
    for series in known:
        if series.target or not series.has_labels:
            continue
        had, has = before.complete_in(series), after.complete_in(series)
        if had >= LEAST_GROUP + moved and not has:
            return True
        lost[series.column, "version" if series.version else series.model] += had - has
    return max([*lost.values(), before.events - after.events]) > moved


def has_lost_features(before: FeatureSums | None, after: FeatureSums | None, moved: int) -> bool:
    """Return whether a feature has lost more of its values than the `moved` rows explain."""
    lost: Counter[str] = Counter()
    for sign, features in ((1, before), (-1, after)):
        for each in features["sums"] if features else ():
            if each["level"] != NO_VALUE:
                lost[each["feature"]] += sign * round(each["top"][0] + each["rest"][0])
    uncounted = after["too_varied"] if after else ()
    return any(count > moved for name, count in lost.items() if name not in uncounted)


def has_lost_rows(source: Source, item: StoredWindow) -> bool:
    """Return whether the source now has fewer rows of a window, or fewer valid ones."""
    present = _profile(source, item.window)
    has_fewer = present.predictions < item.profile.predictions
    return has_fewer or has_lost_values(item.profile, present, [EVERYONE])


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
