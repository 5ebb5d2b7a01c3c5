"""Detects data that stays bad, in windows that failed the quality checks and on recent days."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from itertools import takewhile
from math import sqrt
from statistics import median
from typing import Self

import numpy as np

from prefect_calibration.core.evidence import QualityEvidence
from prefect_calibration.core.faults import STEADY_VOLUME
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.verdicts import Detection
from prefect_calibration.detectors.base import Detector
from prefect_calibration.text.left_out import faulty_rows, low_volume
from prefect_calibration.timeline.days import DailyTimeline
from prefect_calibration.timeline.periods import Period, Timeline

_LOOK_BACKS = (1, 2, 3, 7, 14, 28)
_ROWS_TO_CLEAR = 300


class FailedWindows(Detector[Timeline]):
    """Reports each window that failed the quality checks, and opens `bad_data` if that lasts."""

    def check(self, now: int) -> list[Detection]:
        period = self.timeline.periods[now]
        if not period.problems:
            if len(period.tally):
                self.state.pop("bad_data", None)
                self.close(now, "bad_data")
            return []
        since, windows = self.state.get("bad_data", (period.start.isoformat(), 0))
        self.state["bad_data"] = [since, windows + 1]
        evidence = QualityEvidence(indicator="quality", problems=list(period.problems))
        if self.series == EVERYONE and windows + 1 >= TUNING.failed_windows:
            evidence = evidence.updated(since=date.fromisoformat(since))
            self.open(now, "bad_data", evidence)
        return [Detection("bad_data", evidence)]


class BadDays(Detector[DailyTimeline]):
    """Opens `bad_data` for many bad rows, a collapse in volume, or failures of the user's suite."""

    def check(self, now: int) -> list[Detection]:
        timeline = self.timeline
        if self.series.whole != EVERYONE:
            return []
        evidence = self._bad_rows() or self._low_volume()
        if timeline.periods and not timeline.periods[now].exclusion:
            evidence = evidence or timeline.suite_failures
        if evidence:
            return [Detection("bad_data", evidence)]
        if self.incident("daily_quality") and self._is_clear():
            self.close(now, "daily_quality")
        return []

    @classmethod
    def attribute(cls, found: Mapping[Self, list[Detection]], now: int) -> None:
        """Blame the segments of the column that confines the fault best, or else all rows."""
        whole = next(each for each in found if each.series == EVERYONE)
        faults = {each: own[0].evidence for each, own in found.items() if own}
        if not faults or whole.incident("daily_quality"):
            return
        since = min(evidence.since for evidence in faults.values())
        by_column: dict[str, list[Self]] = defaultdict(list)
        for each in faults:
            if each.series.column:
                by_column[each.series.column].append(each)

        def share(group: Sequence[Self]) -> float:
            return sum(each._count()[0] for each in group) / max(whole._count()[0], 1)

        def confines(group: Sequence[Self]) -> bool:
            rows, bad = np.subtract(
                whole._count(since), np.sum([e._count(since) for e in group], 0)
            )
            allowed = rows * whole.timeline.monitor.quality.max_bad_rows
            return share(group) < 0.9 and bool(bad <= allowed + 2 * sqrt(allowed))

        owners = min(filter(confines, by_column.values()), key=share, default=[])
        # While a segment is silent, the low volume of all rows only repeats that.
        is_echo = not whole._count(since)[1] and whole.ledger.open_incidents("daily_volume")
        if not owners and whole in faults and not is_echo:
            owners = [whole]
        for each in owners:
            # The mature windows may have an incident open for the same stretch.
            if not (
                each.incident("bad_data") and faults[each].since <= each.timeline.mature_before
            ):
                each.open(now, "bad_data", faults[each])

    def _count(self, since: date = date.min) -> tuple[int, int]:
        """Count all rows, and the bad ones, from a day on."""
        return _rows_and_bad([day for day in self.timeline.periods if day.start >= since])

    def _bad_rows(self) -> QualityEvidence | None:
        monitor = self.timeline.monitor
        allowed = monitor.quality.max_bad_rows
        start = self.ledger.last_closed(self.series.name, "daily_quality")
        days = [day for day in self.timeline.included if day.predictions and day.start > start]

        def is_over(day: Period) -> bool:
            return day.bad_rows > allowed * day.predictions

        if not (days and is_over(days[-1])):
            return None
        for length in _LOOK_BACKS:
            rows, bad = _rows_and_bad(days[-length:])
            over = [day.start for day in days[-length:] if is_over(day)]
            is_sure = bad > rows * allowed + 4 * sqrt(rows * allowed) + 2 and rows >= LEAST_GROUP
            if is_sure and len(over) >= (1 if self.timeline.is_batched else 2):
                since = min(over[0], list(takewhile(is_over, reversed(days)))[-1].start)
                faulty = [day for day in days if day.start >= since]
                counts = sum((Counter(day.left_out) for day in faulty), Counter[str]())
                problems = list(faulty_rows(monitor, counts, _rows_and_bad(faulty)[0]))
                return QualityEvidence(indicator="daily_quality", since=since, problems=problems)
        return None

    def _low_volume(self) -> QualityEvidence | None:
        """Compare with the same weekday of the last five weeks, so a lasting drop becomes usual."""
        sizes = {day.start.toordinal(): day.predictions for day in self.timeline.included}
        usual_of: dict[int, float] = {}
        for day in sorted(sizes, reverse=True):
            usual = median([sizes[at] for at in range(day - 35, day, 7) if at in sizes] or [0])
            if usual < STEADY_VOLUME and day > max(sizes) - 7 * TUNING.low_volume_days:
                continue
            if sizes[day] >= usual * self.timeline.monitor.quality.min_volume:
                break
            usual_of[day] = usual
        # Days without any rows are a stop, which is another detector's.
        rows = [sizes[day] for day in usual_of]
        if np.count_nonzero(rows) < TUNING.low_volume_days or not rows[0]:
            return None
        return QualityEvidence(
            indicator="daily_quality",
            since=date.fromordinal(min(usual_of)),
            problems=[low_volume(sum(rows), sum(usual_of.values()), may_be_late=True)],
        )

    def _is_clear(self) -> bool:
        """A small day can be free of bad rows by luck, so it takes enough rows or a week."""
        scored = [day for day in self.timeline.included if day.predictions]
        for length in range(1, 8):
            rows, bad = _rows_and_bad(scored[-length:])
            if rows >= _ROWS_TO_CLEAR:
                break
        return rows > 0 and bad <= rows * self.timeline.monitor.quality.max_bad_rows


def _rows_and_bad(days: Sequence[Period]) -> tuple[int, int]:
    return sum(day.predictions for day in days), sum(day.bad_rows for day in days)
