"""A stored result, as commands and charts take it."""

from dataclasses import dataclass
from typing import Any

from prefect_calibration.drift.records import Status, Verdict
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.panel import Panel
from prefect_calibration.windows import Window


@dataclass(frozen=True)
class Standing:
    """One segment's status in one window. `rows` have a known outcome."""

    window: Window
    status: Status
    rows: int
    missing_outcomes: int

    @property
    def cases(self) -> int:
        return self.rows + self.missing_outcomes


@dataclass(frozen=True)
class Result:
    """One segment in one window. `change` is each metric minus its value in the reference."""

    segment: str
    verdict: Verdict
    panel: Panel
    change: dict[str, Estimate]
    revision: int
    corrected: Panel | None = None

    @property
    def cases(self) -> int:
        return self.panel.rows + self.panel.missing_outcomes

    @property
    def judged(self) -> Panel:
        """The panel of the predictions as they were served."""
        return self.corrected or self.panel

    def to_dict(self, *, tables: bool = False) -> dict[str, Any]:
        panel = self.panel.to_dict()
        return {
            "window_start": self.verdict.window.start.isoformat(),
            "window_end": self.verdict.window.end.isoformat(),
            "segment": self.segment,
            "status": self.verdict.status,
            "reasons": list(self.verdict.reasons),
            **{key: value for key, value in panel.items() if tables or key != "tables"},
            "missing_share": self.panel.missing_outcomes / self.cases if self.cases else None,
            "change": {name: vars(estimate) for name, estimate in self.change.items()},
            "details": dict(self.verdict.details),
            "revision": self.revision,
        }
