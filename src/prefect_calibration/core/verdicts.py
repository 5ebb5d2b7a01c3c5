"""Verdicts and incidents, and a stored result as commands and charts take it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.plain import Moment
from prefect_calibration.core.series import Series
from prefect_calibration.core.windows import Window

Call = Literal[
    "reference",
    "ok",
    "watch",
    "drift",
    "miscalibrated",
    "too_few_events",
    "no_data",
    "bad_data",
    "excluded",
]
IncidentKind = Literal["drift", "miscalibrated", "no_data", "bad_data", "shift", "early"]
CalibrationKind = Literal["drift", "miscalibrated"]
ALARMS: tuple[CalibrationKind, ...] = ("drift", "miscalibrated")
RANKING = "ranking"
"""The indicator of scores that have stopped ranking the outcomes."""
RECENT = ("daily_volume", "daily_quality", "scores", "feature", "events")
"""The indicators of what is found before outcomes are mature."""
UNSOUND = ("bad_data", "excluded")
"""The figures of such a window describe a fault in the data, and not the model."""
UNJUDGED = (*UNSOUND, "no_data", "too_few_events")


@dataclass(frozen=True)
class Verdict:
    """The judgement of one segment in one window.

    Attributes:
        reasons: plain sentences; the first is the headline.
        details: the figures behind them, as JSON.
        memory: JSON from which judging resumes at the next window.
    """

    window: Window
    status: Call
    reasons: Sequence[str]
    details: Mapping[str, Any] = field(default_factory=dict)
    memory: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Acknowledgement:
    """That someone owns an incident.

    Attributes:
        until: the last day on which it holds, if it has one.
        judged_before: the end of the last window that had been judged by then.
    """

    by: str
    at: Moment
    note: str
    until: date | None
    judged_before: date


@dataclass(frozen=True)
class Incident:
    """A stretch of windows in which something was wrong. Dates are window starts.

    Attributes:
        indicator: `level`, `slope`, `shape`, `ranking`, `limit:METRIC`, `volume` or `quality`.
            Of recent days: `daily_volume`, `daily_quality`, `scores`, `feature` or `events`.
        since: the window in which the change seems to have begun.
        summary: the finding when it opened, as sentences for a clinician.
        ending: how it ended, likewise.
        id: short, and the same for as long as it is kept. Empty until it is stored.
        found_at: when a run first saw it.
        withdrawn: why it no longer stands, if later data or settings undid it. It is then closed.
        acknowledged: from the log of decisions. None once it has been raised again.
    """

    kind: IncidentKind
    segment: str
    indicator: str
    opened: date
    since: date
    summary: str
    closed: date | None = None
    ending: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    found_at: Moment | None = None
    withdrawn: str | None = None
    acknowledged: Acknowledgement | None = None

    @property
    def is_recent(self) -> bool:
        """Whether it was found on days that were not yet mature. Its dates are then days."""
        return self.indicator in RECENT

    @property
    def limited(self) -> str | None:
        """The metric, if this is about one of `drift.limits`."""
        return self.indicator.partition("limit:")[2] or None

    @property
    def topic(self) -> str:
        """What people are told about. A topic has at most one open incident."""
        is_its_own = self.indicator.startswith(("limit:", RANKING, "daily_"))
        return f"{self.indicator if is_its_own else self.kind} {self.segment}"


@dataclass(frozen=True)
class Standing:
    """One segment's status in one window. `rows` have a known outcome."""

    window: Window
    status: Call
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
        corrected: of the scores after the live map, where the table holds raw ones, or without
            an excluded segment. The verdict is then about these.
        recalibration: the version that was live on the window's last day.
    """

    series: Series
    verdict: Verdict
    panel: Panel
    change: dict[str, Estimate]
    revision: int
    corrected: Panel | None = None
    recalibration: int | None = None

    @property
    def segment(self) -> str:
        """The name of the series."""
        return self.series.name

    @property
    def cases(self) -> int:
        return self.panel.rows + self.panel.missing_outcomes

    @property
    def metrics(self) -> dict[str, Estimate]:
        """The panel's, and the PSI of the served scores against the reference."""
        index = self.verdict.details.get("psi")
        lacking = Estimate(reason="it needs 50 rows, and as many in a reference")
        return {**self.panel.metrics, "psi": lacking if index is None else Estimate(index)}

    @property
    def judged(self) -> Panel:
        """The panel of the predictions as they were served."""
        return self.corrected or self.panel

    def to_dict(self, *, tables: bool = False) -> dict[str, Any]:
        return {
            "window_start": self.verdict.window.start.isoformat(),
            "window_end": self.verdict.window.end.isoformat(),
            "segment": self.series.segment,
            "version": self.series.model,
            "class": self.series.target,
            "status": self.verdict.status,
            "reasons": list(self.verdict.reasons),
            **replace(self.panel, metrics=self.metrics).to_dict(tables=tables),
            "treated": self.panel.left_out.get("treated", 0),
            "corrected": self.corrected and self.corrected.to_dict(tables=tables),
            "recalibration": self.recalibration,
            "missing_share": self.panel.missing_outcomes / self.cases if self.cases else None,
            "change": {name: vars(estimate) for name, estimate in self.change.items()},
            "details": dict(self.verdict.details),
            "revision": self.revision,
        }
