"""Defines the entries of a monitor's append-only log of decisions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal, NamedTuple, Self

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.serialization import UtcDatetime
from prefect_calibration.core.windows import Window

RecalibrationState = Literal["shadow", "ready", "rejected", "active", "retired"]
"""The states through which a recalibration can pass.

`shadow` means on trial, `ready` means awaiting approval, and `active` means live.
"""

IncidentDecision = Literal["acknowledged", "raised", "withdrawn"]
"""The kinds of decision about an incident.

`raised` means that an acknowledged incident was announced again.
"""

LoggedScores = Literal["raw", "corrected"]
"""Which scores the predictions table holds while a recalibration is live."""

AUTOMATIC_ACTOR = "approval: auto"
"""The actor that is recorded when a run approves or retires a recalibration by itself."""


class Approver(NamedTuple):
    """Says who makes a decision about a recalibration, from which day it applies, and why."""

    name: str
    day: date
    note: str | None = None

    def decide(
        self, state: RecalibrationState, number: int, reason: str, **details: Any
    ) -> "Decision":
        """Return the decision that puts a recalibration in a new state, with the note added."""
        if self.note:
            reason, details["note"] = f"{reason} Note: {self.note}", self.note
        return Decision(state, self.day, reason, self.name, number, details=details)


@dataclass(frozen=True)
class TrialResult:
    """Records how a candidate recalibration performed on the windows of its trial.

    The recalibration's coefficients stay fixed during the trial.

    Attributes:
        span: The days of the trial.
        before: The metrics of the scores that were served on those days.
        after: The metrics of the same rows with the candidate applied.
        loss: The name of the metric that decides the trial: `log_loss`, or `rmse` for regression.
        gain: How much the candidate reduces the mean log loss or, for a regression, the mean
            squared error. It is positive if the candidate is better.
        thresholds: The candidate's effect at each decision threshold, as one dictionary each. The
            key `threshold` holds the threshold itself. `up` is the share of cases that the
            candidate newly flags, and `down` the share that it no longer flags. `flagged_before`
            and `flagged_after` are the shares flagged without and with the candidate.
            `net_benefit_before` and `net_benefit_after` are the net benefits from decision curve
            analysis.
        is_exact: Whether the figures were computed from the source's rows. If not, they come from
            groups of similar scores, and the metrics that cannot be had from those are null.
        grades: If the raw scores take only a few values, each such value and its corrected one.
    """

    span: Window
    before: Panel
    after: Panel
    loss: str
    gain: Estimate
    thresholds: list[dict[str, float]]
    is_exact: bool = False
    grades: list[tuple[float, float]] = field(default_factory=list)

    def at(self, thresholds: Collection[float]) -> Self:
        """Return the result with the effects at the given decision thresholds only."""
        kept = [row for row in self.thresholds if row["threshold"] in thresholds]
        return replace(self, thresholds=kept)


@dataclass(frozen=True)
class Decision:
    """Records one decision about a monitor, made by a person or by a run.

    A monitor keeps its decisions in an append-only log.

    Attributes:
        kind: What was decided. For a recalibration, this is its new state: `shadow` (on trial),
            `ready`, `rejected`, `active` (live) or `retired`. For an incident, it is
            `acknowledged`, `raised` (announced again after an acknowledgement) or `withdrawn`. For
            the monitor itself, it is `reference` (a run chose the reference), or `settings` or
            `source` (a run first saw new settings or a new source).
        day: The first day on which the decision applies. If a run proposed a recalibration or ended
            its trial, this is the day after the last window on which it based the decision.
        reason: The explanation, in sentences. For an acknowledgement, it is the person's note.
        actor: The name of the person who decided. It is the text `approval: auto` if a run approved
            or retired a recalibration by itself, and None for a run's other decisions.
        version: The recalibration's number, or None if the decision is not about a recalibration.
        logged: Whether the predictions table holds `raw` or `corrected` scores while the
            recalibration is live. It is set only if `kind` is `active`.
        evidence: The result of the recalibration's trial, if the decision rests on one.
        details: Additional JSON data, such as the `note` of the person who decided.
        recorded_at: The time in UTC at which the decision was stored, or None until then.
        incident: The incident's id, or None if the decision is not about an incident.
    """

    kind: RecalibrationState | Literal["reference", "settings", "source"] | IncidentDecision
    day: date
    reason: str
    actor: str | None = None
    version: int | None = None
    logged: LoggedScores | None = None
    evidence: TrialResult | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    recorded_at: UtcDatetime | None = None
    incident: str | None = None

    def __repr__(self) -> str:
        subject = "" if self.version is None else f" for recalibration {self.version}"
        return f"<Decision of {self.day}: {self.kind}{subject}>"

    @property
    def note(self) -> str | None:
        """What the person who decided about a recalibration wrote, if anything."""
        note: str | None = self.details.get("note")
        return note

    @property
    def is_automatic(self) -> bool:
        """Whether a run approved or retired the recalibration, without a person."""
        return self.actor == AUTOMATIC_ACTOR

    @property
    def person(self) -> str | None:
        """The name of the person who made the decision, or None if a run made it."""
        return None if self.is_automatic else self.actor
