"""What the alarm rule takes and gives. Plain data, cheap to import."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal

from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.tally import Tally
from prefect_calibration.windows import Window

Status = Literal[
    "reference", "ok", "watch", "drift", "miscalibrated", "too_few_events", "no_data", "bad_data"
]
IncidentKind = Literal["drift", "miscalibrated", "no_data", "bad_data"]

ALL = "all"
"""The segment that holds every row. The others are named `column=value`."""


@dataclass(frozen=True)
class Period:
    """One segment in one window.

    Attributes:
        tally: daily cells, through the recalibration that was live. Empty when there are none.
        problems: why the window failed the quality gate; empty when it passed.
        others_have_rows: whether the segment `all` has rows in this window. Only then is an empty
            segment's silence its own.
    """

    window: Window
    tally: Tally
    problems: Sequence[str] = ()
    metrics: Mapping[str, Estimate] = field(default_factory=dict)
    others_have_rows: bool = False

    @property
    def is_usable(self) -> bool:
        return len(self.tally) > 0 and not self.problems


@dataclass(frozen=True)
class Rebase:
    """A recalibration that went live, or was rolled back, on the day `live_from`.

    Attributes:
        periods: the new reference: the map's fitting and shadow windows, as the map would have
            scored them. Empty when no map is live any more, which restores the first reference.
    """

    live_from: date
    periods: Sequence[Period]


@dataclass(frozen=True)
class Verdict:
    """The judgement of one segment in one window.

    Attributes:
        reasons: plain sentences; the first is the headline.
        details: the figures behind them, as JSON.
        memory: JSON from which judging resumes at the next window.
    """

    window: Window
    status: Status
    reasons: Sequence[str]
    details: Mapping[str, Any] = field(default_factory=dict)
    memory: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Incident:
    """A stretch of windows in which something was wrong. Dates are window starts.

    Attributes:
        indicator: `level`, `slope`, `shape`, `limit:METRIC`, `volume` or `quality`.
        since: the window in which the change seems to have begun.
        summary: the finding when it opened, as sentences for a clinician.
        ending: how it ended, likewise.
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

    @property
    def topic(self) -> str:
        """What people are told about. A topic has at most one open incident."""
        subject = self.indicator if self.indicator.startswith("limit:") else self.kind
        return f"{subject} {self.segment}"
