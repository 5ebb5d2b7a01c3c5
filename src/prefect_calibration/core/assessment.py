"""The one answer to "how is this monitor, and what should I do?", which every output renders."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from prefect_calibration.core.series import ALL
from prefect_calibration.core.windows import Window


@dataclass(frozen=True)
class Assessment:
    """Where a monitor stands, now or over a period. Its sentences are fit to be published.

    Attributes:
        state: The same as `status`, unless nothing is known to be current. It is then `new`,
            `stopped`, `failed` or `unreadable`.
        headline: The state in a few words, without a final full stop.
        reasons: The sentences that support it. The first makes sense on its own.
        advice: What to do, the most urgent step first.
        warnings: Faults in the running of the monitor that do not change its state.
        since: The day from which the state has held.
        status, segment: The worst of the open incidents and of the latest verdict on all rows, and
            the series that it is about.
        incident: The id of the open incident that gave that status, if one did.
        is_recent: That incident was found on days that are not yet mature.
        window: The latest window that has been judged.
        span: The latest windows that have enough rows to be pooled and drawn.
        due: The day on which the next window can be judged, if there is a next one.
        ready: The number of the recalibration that awaits a decision.
        acknowledged_by: Who owns the open incidents, and how many of them if not all.
        is_acknowledged: All that is wrong has been acknowledged.
        error: Why the monitor cannot be read or run. It may name hosts, so it stays out of pages.
    """

    state: str
    headline: str
    reasons: Sequence[str]
    advice: Sequence[str] = ()
    warnings: Sequence[str] = ()
    since: date | None = None
    status: str | None = None
    segment: str = ALL
    incident: str | None = None
    is_recent: bool = False
    window: Window | None = None
    span: Window | None = None
    due: date | None = None
    ready: int | None = None
    acknowledged_by: str | None = None
    is_acknowledged: bool = False
    error: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the conclusion as `status --json` and an alert's payload give it."""
        return {
            "state": self.state,
            "since": self.since and self.since.isoformat(),
            "headline": self.headline,
            "reasons": list(self.reasons),
            "advice": list(self.advice),
            "warnings": list(self.warnings),
            "incident": self.incident,
        }
