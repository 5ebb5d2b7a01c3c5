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
    """One segment in one window.

    Attributes:
        panel: of the scores as the table holds them.
        change: each metric minus its value in the reference, both of the scores as served.
        corrected: of the scores after the live map, where the table holds raw ones. The verdict
            is then about these.
        recalibration: the version that was live on the window's last day.
    """

    segment: str
    verdict: Verdict
    panel: Panel
    change: dict[str, Estimate]
    revision: int
    corrected: Panel | None = None
    recalibration: int | None = None

    @property
    def cases(self) -> int:
        return self.panel.rows + self.panel.missing_outcomes

    @property
    def judged(self) -> Panel:
        """The panel of the predictions as they were served."""
        return self.corrected or self.panel

    def to_dict(self, *, tables: bool = False) -> dict[str, Any]:
        def shown(panel: Panel) -> dict[str, Any]:
            return {key: part for key, part in panel.to_dict().items() if tables or key != "tables"}

        return {
            "window_start": self.verdict.window.start.isoformat(),
            "window_end": self.verdict.window.end.isoformat(),
            "segment": self.segment,
            "status": self.verdict.status,
            "reasons": list(self.verdict.reasons),
            **shown(self.panel),
            "corrected": self.corrected and shown(self.corrected),
            "recalibration": self.recalibration,
            "missing_share": self.panel.missing_outcomes / self.cases if self.cases else None,
            "change": {name: vars(estimate) for name, estimate in self.change.items()},
            "details": dict(self.verdict.details),
            "revision": self.revision,
        }
