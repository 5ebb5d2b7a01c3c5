"""Predictions that stop arriving, and data that stays bad."""

from collections import defaultdict
from datetime import date
from functools import cached_property
from itertools import groupby
from statistics import fmean

from prefect_calibration.core.series import EVERYONE, LEAST_GROUP
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import WINDOWS_PER_YEAR, is_same_season
from prefect_calibration.drift.case import Case, Period
from prefect_calibration.drift.detector import Detector, Judgement, Memory
from prefect_calibration.drift.population import Population
from prefect_calibration.drift.reference import spans_a_year

LEAST_MISSED = 20
"""Rows that should have come. Fewer can stay away by chance."""

MOST_OFF_SEASONS = 3
"""In a year. More gaps than this are a rhythm of scoring, and no seasons."""

BAD_WINDOWS = 2
"""One bad window is reported. This many, with no good one between, are an incident."""


class Silence(Detector):
    """Knows from the reference how many rows to expect, and which gaps are usual."""

    def __init__(self, case: Case, memory: Memory, population: Population | None = None) -> None:
        super().__init__(case, memory, population)
        self.known = [p for p in case.reference or case.first_periods if not p.problems]
        self.has_seasons = spans_a_year(case.reference)
        volumes = defaultdict(list)
        for period in self.known:
            volumes[self._slot(period)].append(float(period.tally.rows.sum()))
        self.usual = {slot: fmean(rows) for slot, rows in volumes.items()}
        run = longest = 0
        for period in self.known:
            run = 0 if len(period.tally) else run + (self._due(period) > 0)
            longest = max(longest, run)
        # An incident would name a segment that only a few people are in.
        self.is_small = sum(period.tally.people.sum() for period in case.reference) < LEAST_GROUP
        # One empty day is a holiday.
        self.patience = max(2 * longest + 1, 2 if self.rule.cadence == "day" else 1)

    def step(self, now: int, so_far: Judgement) -> Judgement:
        period = self.case.periods[now]
        if not period.problems and not len(period.tally):
            return Judgement("no_data", self._empty(period), {})
        day = period.window.start
        self.memory.close(
            "no_data", day, f"Predictions are arriving again, as of {self._name(day)}."
        )
        return so_far

    def _empty(self, period: Period) -> list[str]:
        memory, day, due = self.memory, period.window.start, self._due(period)
        reasons = [f"There are no predictions for {self._name(day)}."]
        # Rows that stop are missed once, and not again for each model and target.
        if self.case.series.whole != EVERYONE:
            return reasons
        if self.known and day <= self.known[-1].window.start:
            return reasons
        if not due:
            when = (
                "at this time of year"
                if self.usual.get(self._slot(period))
                else "on this day of the week"
            )
            usual = [f"The reference had none {when} either."]
            return reasons + (usual if any(self.usual.values()) else [])
        if not self.case.series.is_whole and (self.is_small or not period.others_have_rows):
            return reasons
        since, windows, missed = memory.notes.get("no_data", (day.isoformat(), 0, 0.0))
        windows, missed = windows + 1, missed + due
        memory.notes["no_data"] = [since, windows, missed]
        if windows < self.patience or missed < LEAST_MISSED:
            return reasons
        start = date.fromisoformat(since)
        summary = (
            f"Predictions have stopped: there are none from {self._name(start)} on, where the "
            f"reference suggests about {missed:,.0f} by the end of {self._name(day)}."
        )
        details = {"indicator": "volume", "since": since, "rows": 0, "expected_rows": missed}
        incident = Incident(
            "no_data", memory.segment, "volume", day, start, summary, details=details
        )
        memory.open.setdefault("no_data", incident)
        return [summary]

    def _slot(self, period: Period) -> int:
        return period.window.start.weekday() if self.rule.cadence == "day" else 0

    def _due(self, period: Period) -> float:
        """The rows to expect. A weekday that the reference lacks is taken for a usual day."""
        slot = self._slot(period)
        if self._is_off_season(period):
            return 0.0
        return self.usual[slot] if slot in self.usual else fmean(self.usual.values() or [0])

    def _is_off_season(self, period: Period) -> bool:
        day = period.window.start
        return any(is_same_season(day, quiet) for quiet in self._off_season)

    @cached_property
    def _off_season(self) -> list[date]:
        """The empty windows of a year's reference, unless gaps are how this model is scored."""
        due = [period for period in self.known if self.usual[self._slot(period)]]
        gaps = [list(run) for is_empty, run in groupby(due, lambda p: not len(p.tally)) if is_empty]
        years = len(self.case.reference) / WINDOWS_PER_YEAR[self.rule.cadence]
        if not self.has_seasons or len(gaps) > MOST_OFF_SEASONS * years:
            return []
        return [period.window.start for gap in gaps for period in gap]


class BadData(Detector):
    """Reports the windows that failed the gate."""

    def step(self, now: int, so_far: Judgement) -> Judgement:
        period = self.case.periods[now]
        if period.problems:
            return Judgement("bad_data", self._bad(period), {})
        if len(period.tally):
            day = period.window.start
            ending = f"The data passes the quality checks again, as of {self._name(day)}."
            self.memory.close("bad_data", day, ending)
        return so_far

    def _bad(self, period: Period) -> list[str]:
        memory, day = self.memory, period.window.start
        headline = f"The data for {self._name(day)} failed the quality checks, so it is not judged."
        since, windows = memory.notes.get("bad_data", (day.isoformat(), 0))
        memory.notes["bad_data"] = [since, windows + 1]
        if self.case.series == EVERYONE and windows + 1 >= BAD_WINDOWS:
            start = date.fromisoformat(since)
            headline = (
                f"Since {self._name(start)} the data has failed the quality checks, so "
                "calibration is not being judged."
            )
            summary = " ".join([headline, *period.problems])
            details = {"indicator": "quality", "since": since, "problems": list(period.problems)}
            incident = Incident(
                "bad_data", memory.segment, "quality", day, start, summary, details=details
            )
            memory.open.setdefault("bad_data", incident)
        return [headline, *period.problems]
