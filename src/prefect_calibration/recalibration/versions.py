"""The record of a monitor's maps. It is only ever added to."""

from dataclasses import dataclass, field, replace
from datetime import date, datetime
from typing import Any, Literal, NamedTuple, Self

from prefect_calibration.recalibration.map import Recalibration, Scale, Step
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.panel import Panel
from prefect_calibration.windows import Window

State = Literal["shadow", "ready", "rejected", "active", "retired"]
Method = Literal["intercept", "intercept_and_slope", "cubic"]
Logged = Literal["raw", "corrected"]

AUTOMATIC = "approval: auto"
"""Who approved a map, when nobody did."""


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
            "approved_by": approval and approval.actor,
            "approved_at": approval and _iso(approval.recorded_at),
            "live": [{"from": _iso(start), "before": _iso(end)} for start, end in self.live],
            "changes": [
                {k: _iso(v) for k, v in vars(change).items() if k not in ("version", "evidence")}
                for change in self.changes
            ],
        }


class Switch(NamedTuple):
    """From `day` on `version` is live, or no map is."""

    day: date
    version: Version | None
    logged: Logged | None


@dataclass
class Register:
    """Every version, oldest first.

    Attributes:
        scale: of the monitor's predictions.
        changes: of all versions, in the order in which they were made.
        examined: the start of the last window that has been looked at.
        note: what is being waited for, or why nothing was proposed.
    """

    scale: Scale = "probability"
    versions: list[Version] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    examined: date | None = None
    note: str | None = None

    def __getitem__(self, number: int) -> Version:
        return self.versions[number - 1]

    def record(self, change: Change) -> None:
        self.changes.append(change)
        version = self[change.version]
        self.versions[change.version - 1] = replace(version, changes=(*version.changes, change))

    @property
    def active(self) -> Version | None:
        return next((version for version in self.versions if version.state == "active"), None)

    @property
    def candidate(self) -> Version | None:
        """The version in the shadow or ready. There is at most one."""
        return next((v for v in self.versions if v.state in ("shadow", "ready")), None)

    @property
    def switches(self) -> list[Switch]:
        """The days on which the live map changed. Of several changes on a day, the last counts."""
        by_day = {}
        for change in self.changes:
            if change.state == "active":
                by_day[change.day] = Switch(change.day, self[change.version], change.logged)
            elif change.state == "retired":
                by_day[change.day] = Switch(change.day, None, None)
        switches = [Switch(date.min, None, None)]
        for switch in by_day.values():
            if switch.version is not switches[-1].version or switch.logged != switches[-1].logged:
                switches.append(switch)
        return switches[1:]

    def live_on(self, day: date) -> Version | None:
        return next((s.version for s in reversed(self.switches) if s.day <= day), None)

    def active_map(self, on: date | None = None) -> Recalibration:
        """The map that is live now, or was on a day. With none, one that changes nothing."""
        version = self.live_on(on or date.max)
        return version.map if version else Recalibration(scale=self.scale)


def _span(span: Window) -> dict[str, str]:
    return {"from": span.start.isoformat(), "before": span.end.isoformat()}


def _iso(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat() + "Z"
    return value.isoformat() if isinstance(value, date) else value
