"""One version of a monitor's map: its evidence, and the states that it has been through."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, Literal, Self

from prefect_calibration.recalibration.map import Recalibration, Step
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.panel import Panel
from prefect_calibration.windows import Window

State = Literal["shadow", "ready", "rejected", "active", "retired"]
Method = Literal["intercept", "intercept_and_slope", "cubic"]
Logged = Literal["raw", "corrected"]

AUTOMATIC = "approval: auto"
"""Stored as the actor of a change that no person made."""


@dataclass(frozen=True)
class Evidence:
    """How a frozen map did on later windows. `before` is what was served then.

    Attributes:
        loss: the metric that decides: `log_loss`, or `rmse` for regression.
        gain: the fall in the mean log loss, or in the mean squared error.
        thresholds: for each `threshold`, the shares of people who cross it `up` and `down`,
            `flagged_before`, `flagged_after`, `net_benefit_before` and `net_benefit_after`.
    """

    span: Window
    before: Panel
    after: Panel
    loss: str
    gain: Estimate
    thresholds: list[dict[str, float]]

    def to_dict(self, *, tables: bool = False) -> dict[str, Any]:
        before, after = (
            {key: value for key, value in panel.to_dict().items() if tables or key != "tables"}
            for panel in (self.before, self.after)
        )
        parts = {"span": _span(self.span), "gain": dict(vars(self.gain))}
        return {**vars(self), **parts, "before": before, "after": after}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        span = Window(*(date.fromisoformat(stored["span"][key]) for key in ("from", "before")))
        before, after = Panel.from_dict(stored["before"]), Panel.from_dict(stored["after"])
        gain = Estimate(**stored["gain"])
        return cls(span, before, after, stored["loss"], gain, stored["thresholds"])


@dataclass(frozen=True)
class Change:
    """A version entering a state.

    Attributes:
        day: for `active` and `retired`, the first day on which that holds. Otherwise the day
            after the last window that was known.
        actor: who approved or rolled back.
        logged: for `active`, what the table holds while the map is live.
        recorded_at: UTC; None until it is stored.
    """

    version: int
    state: State
    day: date
    reason: str
    actor: str | None = None
    logged: Logged | None = None
    evidence: Evidence | None = None
    recorded_at: datetime | None = None

    @property
    def is_automatic(self) -> bool:
        return self.actor == AUTOMATIC

    @property
    def person(self) -> str | None:
        return None if self.is_automatic else self.actor

    def to_dict(self) -> dict[str, Any]:
        shown = {k: _iso(v) for k, v in vars(self).items() if k not in ("version", "evidence")}
        return {**shown, "actor": self.person}


@dataclass(frozen=True)
class Version:
    """A frozen map, and what became of it.

    Attributes:
        method: of `update`.
        map: from the model's own scores: the parent's map, then `update`.
        update: what was fitted, on the scores that were being served.
        parent: the version that was live then.
        subject: the kind of model and the column whose scores it corrects.
        incident: when the incident that it answers opened; None if there was none.
        is_forced: a person proposed it despite the doubts that would have declined it.
    """

    number: int
    method: Method
    map: Recalibration
    update: Step
    parent: int | None
    fitted_on: Window
    rows: int
    events: int | None
    subject: str
    incident: date | None
    is_forced: bool = False
    changes: tuple[Change, ...] = ()

    @property
    def state(self) -> State:
        return self.changes[-1].state

    @property
    def reason(self) -> str:
        """Why it is in its state, in sentences."""
        return self.changes[-1].reason

    @property
    def evidence(self) -> Evidence | None:
        """None until its time in the shadow is over."""
        return next((change.evidence for change in self.changes if change.evidence), None)

    @property
    def approval(self) -> Change | None:
        """The change that first made it live."""
        return next((change for change in self.changes if change.state == "active"), None)

    @property
    def live(self) -> list[tuple[date, date | None]]:
        """Its first day live and its first day no longer live, for each spell."""
        starts = [change.day for change in self.changes if change.state == "active"]
        ends = [change.day for change in self.changes if change.state == "retired"]
        spells = zip(starts, [*ends, None], strict=False)
        return [(start, end) for start, end in spells if start != end]

    def to_dict(self) -> dict[str, Any]:
        approval, evidence = self.approval, self.evidence
        return {
            "version": self.number,
            "state": self.state,
            "method": self.method,
            "reason": self.reason,
            "parent": self.parent,
            "incident": _iso(self.incident),
            "map": self.map.to_dict(),
            "update": dict(vars(self.update)),
            "fitted_on": {**_span(self.fitted_on), "rows": self.rows, "events": self.events},
            "evidence": evidence and evidence.to_dict(),
            "approval": approval and ("auto" if approval.is_automatic else "manual"),
            "approved_by": approval and approval.person,
            "approved_at": approval and _iso(approval.recorded_at),
            "live": [{"from": _iso(start), "before": _iso(end)} for start, end in self.live],
            "changes": [change.to_dict() for change in self.changes],
        }


def _span(span: Window) -> dict[str, str]:
    return {"from": span.start.isoformat(), "before": span.end.isoformat()}


def _iso(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat() + "Z"
    return value.isoformat() if isinstance(value, date) else value
