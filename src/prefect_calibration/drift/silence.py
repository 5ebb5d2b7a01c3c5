"""Predictions that stop arriving, and data that stays bad."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from statistics import fmean

from prefect_calibration.drift.ledger import Ledger
from prefect_calibration.drift.records import ALL, Incident, Period
from prefect_calibration.drift.rule import Rule
from prefect_calibration.windows import window_name

LEAST_MISSED = 20
"""Rows that should have come. Fewer can stay away by chance."""

BAD_WINDOWS = 2
"""One bad window is reported. This many, with no good one between, are an incident."""


class Silence:
    """Knows from the reference how many rows to expect, and which gaps are usual."""

    def __init__(self, rule: Rule, reference: Sequence[Period], ledger: Ledger) -> None:
        self.rule, self.ledger = rule, ledger
        volumes = defaultdict(list)
        for period in reference:
            if not period.problems:
                volumes[self._slot(period)].append(float(period.tally.rows.sum()))
        self.usual = {slot: fmean(rows) for slot, rows in volumes.items()}
        run = longest = 0
        for period in reference:
            run = 0 if len(period.tally) or period.problems else run + (self._due(period) > 0)
            longest = max(longest, run)
        # One empty day is a holiday.
        self.patience = max(2 * longest + 1, 2 if rule.cadence == "day" else 1)

    def check(self, period: Period) -> list[str]:
        """Open and close incidents, and say why an unusable window cannot be judged."""
        day = period.window.start
        if not period.problems and not len(period.tally):
            return self._empty(period)
        self._close("no_data", day, "Predictions are arriving again")
        if period.problems:
            return self._bad(period)
        self._close("bad_data", day, "The data passes the quality checks again")
        return []

    def _empty(self, period: Period) -> list[str]:
        ledger, day, due = self.ledger, period.window.start, self._due(period)
        reasons = [f"There are no predictions for {self._name(day)}."]
        if not due:
            usual = ["The reference had none on this day of the week either."]
            return reasons + (usual if any(self.usual.values()) else [])
        if ledger.segment != ALL and not period.others_have_rows:
            return reasons
        since, windows, missed = ledger.notes.get("no_data", (day.isoformat(), 0, 0.0))
        windows, missed = windows + 1, missed + due
        ledger.notes["no_data"] = [since, windows, missed]
        if windows < self.patience or missed < LEAST_MISSED:
            return reasons
        start = date.fromisoformat(since)
        summary = (
            f"Predictions have stopped: there are none from {self._name(start)} on, where the "
            f"reference suggests about {missed:,.0f} by the end of {self._name(day)}."
        )
        details = {"indicator": "volume", "since": since, "rows": 0, "expected_rows": missed}
        incident = Incident(
            "no_data", ledger.segment, "volume", day, start, summary, details=details
        )
        ledger.open.setdefault("no_data", incident)
        return [summary]

    def _bad(self, period: Period) -> list[str]:
        ledger, day = self.ledger, period.window.start
        headline = f"The data for {self._name(day)} failed the quality checks, so it is not judged."
        since, windows = ledger.notes.get("bad_data", (day.isoformat(), 0))
        ledger.notes["bad_data"] = [since, windows + 1]
        if ledger.segment == ALL and windows + 1 >= BAD_WINDOWS:
            start = date.fromisoformat(since)
            headline = (
                f"Since {self._name(start)} the data has failed the quality checks, so "
                "calibration is not being judged."
            )
            summary = " ".join([headline, *period.problems])
            details = {"indicator": "quality", "since": since, "problems": list(period.problems)}
            incident = Incident("bad_data", ALL, "quality", day, start, summary, details=details)
            ledger.open.setdefault("bad_data", incident)
        return [headline, *period.problems]

    def _close(self, key: str, day: date, news: str) -> None:
        if key in self.ledger.notes:
            self.ledger.close(key, day, f"{news}, as of {self._name(day)}.")

    def _slot(self, period: Period) -> int:
        return period.window.start.weekday() if self.rule.cadence == "day" else 0

    def _due(self, period: Period) -> float:
        """The rows to expect. A weekday that the reference lacks is taken for a usual day."""
        slot = self._slot(period)
        return self.usual[slot] if slot in self.usual else fmean(self.usual.values() or [0])

    def _name(self, day: date) -> str:
        return window_name(day, self.rule.cadence)
